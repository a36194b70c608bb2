"""The recipe and the thresholds as a manifest announces them, under the names that `recipe.py` uses."""

from replay.document import Document
from replay.publishers.affine.turn.recipe import Stated

_LOSS, _OPTIMIZER, _GATE = "training.loss.", "training.optimizer.", "training.promotion_gate."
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
    **{name: _LOSS + name for name in ("loss_scale", "clip_ratio", "dual_clip", "overlong_penalty")},
    **{f"derail_{name}": f"{_LOSS}derail_{name}" for name in ("mask", "window", "threshold", "tail")},
    **{name: f"{_LOSS}execution.microbatch.{name}" for name in ("token_budget", "max_rows")},
    "cap_max": _GATE + "cap_hit_max",
    "pool": _GATE + "sample_pool",
    **{name: _GATE + name for name in ("z_min", "z_inclusive", "min_tasks", "sample_size")},
}


def announced_values(manifest: Document) -> dict[str, Stated]:
    paths = {name: path for name, path in _FIELDS.items() if manifest.get(path) is not None}
    return {name: Stated(manifest[path], manifest.where(path)) for name, path in paths.items()}
