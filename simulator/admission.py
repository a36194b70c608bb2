"""The coordinator's validator of a free file, written apart from the auditor's."""

from dataclasses import dataclass, field
from typing import Any

from simulator import uploads
from simulator.dispatch import KNOBS
from simulator.manifest import MAX_ROLLOUTS
from simulator.uploads import demand
from simulator.wire import Json

MAX_PROMPTS = 250
WORDS = {
    "adv_center": ("mean", "none", "group_norm"),
    "clamp_mode": ("per_tensor", "global_norm", "both"),
    "loss_agg": ("seq_mean", "token_mean"),
}
LARGEST = {"kl": 1.0, "lr": 1e-3, "step_mult": 8.0}
LARGEST_KNOB = 10.0
"""These bounds are made up. No file of the site states them."""


@dataclass(frozen=True)
class Decision:
    broken: set[str]
    """The rules that refuse the file. After a fault of shape, settings or text, no later rule is tried."""
    kept: list[Json] = field(default_factory=list)


def _is_allowed(name: str, value: Any) -> bool:
    if name in WORDS:
        return value in WORDS[name]
    if name == "adv_clip" and value is None:
        return True
    if name not in LARGEST | KNOBS or not uploads.is_real(value) or (name == "adam_eps" and value == 0):
        return False
    return 0 <= value <= LARGEST.get(name, LARGEST_KNOB)


def admit(raw: bytes, hotkey: str, tokenizer: Any, cap: int, max_rollouts: int = MAX_ROLLOUTS) -> Decision:
    """`cap` is the most tokens that an output may have."""
    try:
        file = uploads.decoded(raw)
        demand(isinstance(file, dict) and file.get("version") in ("affine-batch-v1", "affine-batch-v2"))
        optional = {"train"} if file["version"].endswith("2") else set()
        uploads.demand_object(file, {"version", "hotkey", "groups"}, optional)
        demand(isinstance(file["hotkey"], str) and isinstance(file.get("train", {}), dict))
        uploads.demand_groups(file["groups"])
        demand(all(_is_allowed(*setting) for setting in file.get("train", {}).items()), "settings")
        kept = file["groups"][:MAX_PROMPTS]
        while sum(len(group["rollouts"]) for group in kept) > max_rollouts:
            kept.pop()
        demand(kept, "trim")
        uploads.demand_clean_text(kept)
    except uploads.MalformedError as error:
        return Decision({error.args[0]})
    texts = [text for group in kept for text in uploads.outputs_of(group)]
    longest = max(len(tokenizer.encode(text, add_special_tokens=False).ids) for text in texts)
    faults = {"hotkey": file["hotkey"] != hotkey, "lengths": longest > cap}
    return Decision({rule for rule, is_broken in faults.items() if is_broken}, kept)
