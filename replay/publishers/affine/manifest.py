"""The recipe and the gate's thresholds as a manifest (mining.json) announces them.

The values take the names that `turn/recipe.py` uses, so that a turn's can be held against them.
"""

from replay.document import Document
from replay.publishers.affine.turn.recipe import Stated

_LOSS = "training.loss."
_OPTIMIZER = "training.optimizer."
_GATE = "training.promotion_gate."

# The manifest's microbatch.count and rank_tokens describe the turn before, so they are not here.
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
    "cap_max": _GATE + "cap_hit_max",
    "pool": _GATE + "sample_pool",
    "z_min": _GATE + "z_min",
    "z_inclusive": _GATE + "z_inclusive",
    "min_tasks": _GATE + "min_tasks",
    "sample_size": _GATE + "sample_size",
}


def announced_values(manifest: Document) -> dict[str, Stated]:
    """Each value that the manifest states, with the place where it does."""
    values = {}
    for name, path in _FIELDS.items():
        value = manifest.get(path)
        if value is not None:
            values[name] = Stated(value, manifest.where(path))
    return values
