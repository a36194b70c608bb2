"""One AdamW step from zero moments, capped per tensor and overall.

Each array line is one fp32 operation with fp32 constants, as in the trainer: fusing any two would change the bits.
"""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from replay.bf16 import Array
from replay.training.recipe import Update

CAP_MARGIN = 1 - 1e-6
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")


@dataclass(frozen=True)
class Norms:
    weight: float
    gradient: float
    """After clipping."""
    step: float
    """Of the uncapped AdamW step."""


@dataclass(frozen=True)
class StepPlan:
    factors: Mapping[str, float]
    """What multiplies each tensor's AdamW step or, in the direction rule, its gradient."""
    raw_norm: float
    """After the tensor caps, before the overall one."""
    cap_scale: float
    tensors_capped: int


def total_norm(tensor_norms: Iterable[float]) -> float:
    """The fp32 norm of the tensors' fp32 norms."""
    with np.errstate(over="ignore"):
        return float(np.float32(math.hypot(*(np.float32(norm) for norm in tensor_norms))))


def clip_factor(norm: float, rule: Update) -> np.float32:
    return min(np.float32(1), np.float32(rule.max_gradient_norm) / (np.float32(norm) + np.float32(1e-6)))


def is_decayed(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) >= 2 and not name.endswith("bias")


def adam_step(w: Array, g: Array, decayed: bool, rule: Update) -> Array:
    """With zero moments the betas cancel, and what is left is nearly the gradient's sign."""
    u = g / (np.abs(g) + np.float32(rule.eps))
    if decayed:
        u += np.float32(rule.weight_decay) * w
    u *= np.float32(rule.lr)
    return u


def stepped(w: Array, g: Array, decayed: bool, factor: float, rule: Update) -> Array:
    return w - np.float32(factor) * (g if rule.direction else adam_step(w, g, decayed, rule))


def layer_of(name: str) -> int | None:
    match = _LAYER.search(name)
    return int(match[1]) if match else None


def tensor_scales(names: Iterable[str], rule: Update) -> dict[str, float]:
    """Each trainable tensor's share of the step. A frozen one has 0, though it still counts in the clip norm."""
    layers = {name: layer_of(name) for name in names}
    depth = 1 + max((layer for layer in layers.values() if layer is not None), default=0)
    knobs = rule.miner.scales if rule.miner else {}
    scales = {}
    for name, layer in layers.items():
        half = "" if layer is None else "early" if layer < depth // 2 else "late"
        frozen = any(part in name for part in rule.freeze)
        scales[name] = 0.0 if frozen else knobs.get(_group_of(name), 1.0) * knobs.get(half, 1.0)
    return scales


def _group_of(name: str) -> str:
    if name.startswith("lm_head"):
        return "lm_head"
    marks = {"embed_tokens": "embed", ".self_attn.": "attn", ".linear_attn.": "attn", ".mlp.": "mlp"}
    return next((group for mark, group in marks.items() if mark in name), "")


def _cap_ratio(norms: Norms, rule: Update) -> float:
    if norms.step == 0 or norms.weight == 0:
        return 1.0
    return min(1.0, rule.tensor_cap * CAP_MARGIN * norms.weight / norms.step)


def step_size(norms: Norms, scale: float, rule: Update) -> float:
    """The norm of one tensor's change, before the overall cap. It never falls as the AdamW step grows."""
    if rule.miner is None:
        return scale * _cap_ratio(norms, rule) * norms.step
    miner, cap = rule.miner, rule.tensor_cap * CAP_MARGIN * norms.weight
    if miner.clamp_mode == "global_norm":
        return miner.step_mult * miner.lr_multiplier * scale * norms.step
    return miner.step_mult * min(miner.lr_multiplier * scale * min(norms.step, cap), cap)


def overall_cap(rule: Update) -> float:
    if rule.miner is None or rule.miner.clamp_mode == "per_tensor":
        return rule.norm_cap
    return min(rule.norm_cap, rule.miner.norm_cap)


def plan_step(norms: Mapping[str, Norms], rule: Update) -> StepPlan:
    scales = tensor_scales(norms, rule)
    sizes = {name: step_size(each, scales[name], rule) for name, each in norms.items()}
    raw = math.sqrt(math.fsum(size * size for size in sizes.values()))
    cap_scale = min(1.0, overall_cap(rule) / raw) if raw else 1.0
    factors = {}
    for name, each in norms.items():
        if rule.direction:
            factors[name] = cap_scale * sizes[name] / each.gradient if each.gradient else 0.0
        else:
            factors[name] = cap_scale * scales[name] * _cap_ratio(each, rule)
    capped = sum(scales[name] != 0 and _cap_ratio(each, rule) < 1 for name, each in norms.items())
    return StepPlan(factors, raw, cap_scale, capped)
