"""The learning rate that a config declares for each step, by the schedules of transformers."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from replay.document import Document
from replay.errors import UnknownRecipeError
from replay.wording import brief

DEFAULT_TIMESCALE = 10_000
DEFAULT_END_RATE = 1e-7

Decay = Callable[[float, float, Mapping[str, Any]], float]
"""The share of the peak rate after warm-up: from the share of those steps done, the peak, and the keyword arguments."""


def _cosine(progress: float, peak: float, options: Mapping[str, Any]) -> float:
    least = options.get("min_lr", 0) / peak if "min_lr" in options else options.get("min_lr_rate", 0)
    wave = (1 + math.cos(2 * math.pi * options.get("num_cycles", 0.5) * progress)) / 2
    return least + (1 - least) * wave


def _cosine_with_restarts(progress: float, peak: float, options: Mapping[str, Any]) -> float:
    return (1 + math.cos(math.pi * (options.get("num_cycles", 1) * progress % 1))) / 2


def _polynomial(progress: float, peak: float, options: Mapping[str, Any]) -> float:
    least = options.get("lr_end", DEFAULT_END_RATE) / peak
    return least + (1 - least) * (1 - progress) ** options.get("power", 1)


_DECAYS: dict[str, Decay] = {
    "constant_with_warmup": lambda *_: 1.0,
    "linear": lambda progress, *_: 1 - progress,
    "cosine": _cosine,
    "cosine_with_min_lr": _cosine,
    "cosine_with_restarts": _cosine_with_restarts,
    "polynomial": _polynomial,
}


def warmup_steps(settings: Document, total: int) -> int:
    """transformers 4 has a separate ratio. In 5, a `warmup_steps` under 1 is one."""
    stated = settings.get("warmup_steps", 0)
    if stated >= 1:
        return int(stated)
    return math.ceil(total * (stated or settings.get("warmup_ratio", 0)))


def learning_rate(settings: Document, step: int, total: int) -> float:
    """For a step counted from 1. Raises UnknownRecipeError for a schedule that we do not implement."""
    kind = settings["lr_scheduler_type"]
    peak = settings["learning_rate"]
    options = {key: value for key, value in settings.get("lr_scheduler_kwargs", {}).items() if value is not None}
    done = step - 1
    warmup = warmup_steps(settings, total)
    has_plain_options = all(type(value) in (int, float) and value >= 0 for value in options.values())
    if kind not in (*_DECAYS, "constant", "inverse_sqrt") or not has_plain_options:
        raise UnknownRecipeError(f"lr_scheduler_type={brief(kind)} is not implemented, so the rate is not checked")
    if kind == "constant" or not peak:
        return peak
    if done < warmup:
        return peak * done / warmup
    if kind == "inverse_sqrt":
        timescale = options.get("timescale") or warmup or DEFAULT_TIMESCALE
        return peak / math.sqrt((done + timescale - warmup) / timescale)
    progress = min(1.0, (done - warmup) / max(1, total - warmup))
    return peak * _DECAYS[kind](progress, peak, options)
