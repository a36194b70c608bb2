"""The recipe and the gate's thresholds as a manifest (mining.json) announces them.

The values take the names that `turn/recipe.py` uses, so that a turn's can be held against them.
"""

from replay.document import Document
from replay.publishers.affine.turn.recipe import Stated

_LOSS = "training.loss."
_OPTIMIZER = "training.optimizer."
_GATE = "training.promotion_gate."

_FIELDS = {
    "head": "training.head.checkpoint",
    "lr": _OPTIMIZER + "learning_rate",
    "adam_eps": _OPTIMIZER + "eps",
    "weight_decay": _OPTIMIZER + "weight_decay",
    "tensor_cap": _OPTIMIZER + "tensor_relative_cap",
    "norm_cap": _OPTIMIZER + "global_update_norm_cap",
    "max_gradient_norm": _OPTIMIZER + "max_gradient_norm",
    "aggregation": _LOSS + "loss_agg_mode",
    "kl": _LOSS + "kl_coefficient",
    "reference": _LOSS + "kl_reference_checkpoint",
    "overlong_start": _LOSS + "overlong_soft_start",
    "overlong_end": _LOSS + "overlong_max_tokens",
    "loss_scale": _LOSS + "loss_scale",
    "clip_ratio": _LOSS + "clip_ratio",
    "dual_clip": _LOSS + "dual_clip",
    "overlong_penalty": _LOSS + "overlong_penalty",
    "derail_mask": _LOSS + "derail_mask",
    "derail_window": _LOSS + "derail_window",
    "derail_threshold": _LOSS + "derail_threshold",
    "derail_tail": _LOSS + "derail_tail",
    "token_budget": _LOSS + "execution.microbatch.token_budget",
    "max_rows": _LOSS + "execution.microbatch.max_rows",
}
_SAMPLED_GATE_FIELDS = {
    "cap_max": _GATE + "cap_hit_max",
    "pool": _GATE + "sample_pool",
    "z_min": _GATE + "z_min",
    "z_inclusive": _GATE + "z_inclusive",
    "min_tasks": _GATE + "min_tasks",
    "sample_size": _GATE + "sample_size",
}
_ROUND_GATE_FIELDS = {"z_min": _GATE + "heldout.bar_z", "z_inclusive": _GATE + "heldout.z_inclusive"}

LAGGING = ("token_budget", "max_rows", "loss_scale", "aggregation")
"""A manifest copies these from the turn before."""


def announced_values(manifest: Document, *, by_round: bool = False) -> dict[str, Stated]:
    """Each value that the manifest states, with the place where it does. Malformed ones are left out."""
    values = {}
    for name, path in _paths(manifest, by_round=by_round).items():
        value = manifest.hint(path)
        if value is not None:
            values[name] = Stated(value, manifest.where(path))
    return values


def malformed_values(manifest: Document, *, by_round: bool) -> list[str]:
    """Why each value that `announced_values` left out could not be read."""
    return manifest.faults_at(*_paths(manifest, by_round=by_round).values(), _GATE + "heldout.from_epoch")


def _paths(manifest: Document, *, by_round: bool) -> dict[str, str]:
    """Once turns are judged in rounds, a manifest keeps the earlier gate's thresholds beside the live ones."""
    rounds_from = manifest.hint(_GATE + "heldout.from_epoch")
    if rounds_from is not None and manifest.hint("training.epoch_index", rounds_from) < rounds_from:
        return _FIELDS if by_round else _FIELDS | _SAMPLED_GATE_FIELDS
    return _FIELDS | (_ROUND_GATE_FIELDS if by_round or rounds_from is not None else _SAMPLED_GATE_FIELDS)
