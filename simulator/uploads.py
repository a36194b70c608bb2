"""What both simulated validators ask of an uploaded file before they look at its content."""

import json
import math
from typing import Any

from simulator.wire import Json

MARKERS = ("<|im_start|>", "<|im_end|>", "<|endoftext|>")


class MalformedError(Exception):
    """Its argument names the rule. Nothing more is asked of such a file."""


def demand(holds: object, rule: str = "shape") -> None:
    if not holds:
        raise MalformedError(rule)


def decoded(raw: bytes) -> Any:
    try:
        return json.loads(raw.decode("utf-8"))
    except ValueError:
        raise MalformedError("file") from None


def is_real(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def demand_object(value: Any, needed: set[str], allowed: set[str] | None = None) -> None:
    demand(isinstance(value, dict) and needed <= set(value) <= needed | (allowed or set()))


def demand_items(value: Any) -> list[Any]:
    demand(isinstance(value, list) and value)
    return value


def demand_prompt(value: Any) -> None:
    demand(isinstance(value, str) and value.strip())


def demand_groups(groups: Any) -> None:
    for group in demand_items(groups):
        demand_object(group, {"prompt", "rollouts"})
        demand_prompt(group["prompt"])
        for rollout in demand_items(group["rollouts"]):
            demand_object(rollout, {"output", "reward"})
            demand(isinstance(rollout["output"], str) and is_real(rollout["reward"]))
    demand(len({group["prompt"] for group in groups}) == len(groups))


def outputs_of(item: Json) -> list[str]:
    """Of a group, or of an SFT row."""
    return [rollout["output"] for rollout in item.get("rollouts", [item])]


def demand_clean_text(items: list[Json]) -> None:
    for text in (text for item in items for text in (item["prompt"], *outputs_of(item))):
        has_surrogate = any(0xD800 <= ord(character) <= 0xDFFF for character in text)
        demand(not has_surrogate and not any(marker in text for marker in MARKERS), "text")
