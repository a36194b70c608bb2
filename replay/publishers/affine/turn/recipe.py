"""The recipe as a turn states it, each value with its origin.

`training.config.settings` is stale: its learning rate and aggregation were overridden on the trainer. So a value
comes from there only when no other field gives it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from replay.document import Document
from replay.errors import InputError, MissingFieldError, UnknownRecipeError
from replay.publishers.affine import real_run
from replay.publishers.affine.turn.record import Turn
from replay.training.recipe import Derail, MinerStep, Objective, Overlong, Recipe, Support, Update
from replay.wording import brief

_SETTINGS, _SGD = "training.config.settings.", "training.optimizer.sgd."
FIELDS = {
    "version": _SGD + "version",
    "lr": _SGD + "sgd_lr",
    "adam_eps": _SGD + "adam_eps",
    "weight_decay": _SGD + "weight_decay",
    "tensor_cap": _SGD + "sgd_tensor_rel_cap",
    "norm_cap": _SGD + "sgd_update_norm_cap",
    "freeze": _SGD + "sgd_freeze",
    "max_gradient_norm": _SETTINGS + "max_gradient_norm",
    "aggregation": "training.loss_aggregation.loss_agg_mode",
    "loss_scale": "training.loss_aggregation.loss_scale",
    "kl": _SETTINGS + "kl_coefficient",
    "reference": _SETTINGS + "kl_reference_checkpoint",
    "clip_ratio": _SETTINGS + "clip_ratio",
    "dual_clip": _SETTINGS + "dual_clip",
    "overlong_start": _SETTINGS + "overlong_soft_start",
    "overlong_end": _SETTINGS + "overlong_max_tokens",
    "overlong_penalty": _SETTINGS + "overlong_penalty",
    **{f"derail_{name}": f"{_SETTINGS}derail_{name}" for name in ("mask", "window", "threshold", "tail")},
    **{name: f"training.support_renorm.settings.{name}" for name in ("temperature", "top_k", "top_p")},
}
SCALES = ("lm_head", "embed", "attn", "mlp", "early", "late")
MINER_DEFAULTS: dict[str, Any] = {
    "step_mult": 1,
    "clamp_mode": "per_tensor",
    "global_norm_cap": 1.0,
    "adv_center": "mean",
    "adv_clip": None,
    "loss_agg": "seq_mean",
    **{f"lr_scale_{name}": 1.0 for name in SCALES},
}
"""What a miner gets by saying nothing. A miner's kl, lr, adam_eps and weight_decay default to the trainer's."""
MINER_NAMES = ("kl", "lr", "adam_eps", "weight_decay", *MINER_DEFAULTS)
OVERRIDES = {"overlong_start": int, "overlong_end": int, "overlong_penalty": float, "kl": float, "also_capped": int}
FLAG = "--set"

_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    _SGD + "version": (real_run.SIGN_STEP, real_run.MASTER_STEP, real_run.DIRECTION_STEP),
    _SGD + "sgd_mode": ("fresh-adam",),
    "format": ("affine-batch-v1", "affine-batch-v2"),
    "training.status": ("updated",),
    "training.loss_aggregation.loss_agg_mode": ("seq-mean-token-mean",),
    "training.loss_aggregation.mode": ("seq-mean-token-mean",),
    "training.optimizer.weight_decay_policy": ("mcore-bias-and-1d-excluded-v1",),
    "training.support_renorm.version": ("v833i-support-renorm-v1",),
    "training.unresolved_filter.enabled": (False,),
    "training.masked_rollouts": (0,),
    _SETTINGS + "kl_type": ("low_var_kl",),
    _SETTINGS + "ppo_epochs": (1,),
    _SETTINGS + "entropy_coefficient": (0,),
    _SETTINGS + "normalize_advantage_std": (False,),
    _SETTINGS + "sampler_correction": ("none",),
}
_MINER_CHOICES = {
    "adv_center": ("mean", "none", "group_norm"),
    "clamp_mode": ("per_tensor", "global_norm", "both"),
    "loss_agg": ("seq_mean", "token_mean"),
}


@dataclass(frozen=True)
class Stated:
    value: Any
    origin: str

    @property
    def is_assumed(self) -> bool:
        """The value is ours or the user's, so the publisher cannot be held to it."""
        return self.origin in (real_run.TABLE, FLAG)


def parse_overrides(pairs: Mapping[str, Any]) -> dict[str, Any]:
    parsed = {}
    for name, text in pairs.items():
        if name not in OVERRIDES:
            raise InputError(f"{FLAG}: {brief(name)!r} cannot be set; choose from {', '.join(OVERRIDES)}")
        try:
            parsed[name] = OVERRIDES[name](text)
        except ValueError:
            parsed[name] = -1
        if not 0 <= parsed[name] < 1e9:
            raise InputError(f"{FLAG}: {name}={brief(text)} is not usable; give a number of 0 or more, as {name}=100")
    return parsed


def miner_settings(train: Document) -> dict[str, Stated]:
    """A `train` block of any file: some nest the knobs, and some do not."""
    paths = {name: path for name in MINER_NAMES for path in (name, f"knobs.{name}") if train.get(path) is not None}
    return {name: Stated(train[path], train.where(path)) for name, path in paths.items()}


def stated_values(
    turn: Turn, *, real: bool, overrides: Mapping[str, Any], miner_file: Document | None = None
) -> dict[str, Stated]:
    """The trainer's values under their own names, the miner's as miner.<name>, and `kl` as it was applied."""
    values = {name: Stated(turn[path], turn.where(path)) for name, path in FIELDS.items() if turn.get(path) is not None}
    train = turn.part("training.train_params")
    for block in (*([miner_file.part("train")] if miner_file else []), turn.part("dispatch.train"), train):
        values |= {f"miner.{name}": stated for name, stated in miner_settings(block).items()}
    if train.get("kl_applied") is not None:
        values["kl"] = Stated(train["kl_applied"], train.where("kl_applied"))
    elif real and turn.is_withheld and turn.get("decision.decided_at", 0) >= real_run.KL_REMOVED_AT:
        values["kl"] = Stated(0.0, real_run.TABLE)
    elif "miner.kl" in values:
        values["kl"] = values["miner.kl"]
    if real and turn.epoch >= real_run.UNSTATED_FROM_EPOCH:
        values |= {name: Stated(real_run.values_at(turn.epoch)[name], real_run.TABLE) for name in real_run.UNSTATED}
    return values | {name: Stated(value, FLAG) for name, value in overrides.items()}


class _Values:
    def __init__(self, turn: Turn, values: Mapping[str, Stated]) -> None:
        self._turn, self._values = turn, values

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            raise MissingFieldError(f"{self._turn.where(FIELDS[name])} is missing")
        return self._values[name].value

    def miner(self, name: str) -> Any:
        if stated := self._values.get(f"miner.{name}"):
            if stated.value not in _MINER_CHOICES.get(name, [stated.value]):
                raise _unknown(stated.origin, stated.value)
            return stated.value
        return MINER_DEFAULTS[name] if name in MINER_DEFAULTS else self[name]


def _unknown(where: str, value: Any) -> UnknownRecipeError:
    return UnknownRecipeError(f"{where} is {brief(repr(value))}, a recipe that this release does not implement")


def build_recipe(turn: Turn, stated: Mapping[str, Stated]) -> Recipe:
    for path, known in _IMPLEMENTED.items():
        if turn.get(path, known[0]) not in known:
            raise _unknown(turn.where(path), turn[path])
    for name in turn.get("training.train_params.knobs", {}):
        if name not in MINER_NAMES:
            raise _unknown(turn.where("training.train_params.knobs"), name)
    values = _Values(turn, stated)
    if "aggregation" not in stated:
        raise MissingFieldError(f"{turn.where(FIELDS['aggregation'])} is missing")
    if values["overlong_end"] <= values["overlong_start"]:
        raise _unknown(stated["overlong_end"].origin, values["overlong_end"])
    derail = values["derail_mask"] and Derail(
        values["derail_window"], values["derail_threshold"], values["derail_tail"]
    )
    return Recipe(
        Overlong(values["overlong_start"], values["overlong_end"], values["overlong_penalty"]),
        derail or None,
        _objective(turn, values),
        _update(turn, values),
        values["reference"] if values["kl"] else None,
    )


def _objective(turn: Turn, values: _Values) -> Objective:
    renormalised = turn.get("training.support_renorm") is not None or any(
        row.get("support_outside_tokens") is not None for row in turn.each("training.trajectories", optional=True)
    )
    return Objective(
        values["loss_scale"],
        values["kl"],
        values["clip_ratio"],
        values["dual_clip"],
        Support(values["temperature"], values["top_k"], values["top_p"]) if renormalised else None,
        values.miner("adv_center"),
        values.miner("adv_clip"),
        values.miner("loss_agg") == "token_mean",
    )


def _update(turn: Turn, values: _Values) -> Update:
    direction = values["version"] == real_run.DIRECTION_STEP
    if direction != (turn.sgd.get("sgd_direction", "normgrad" if direction else "") == "normgrad"):
        raise _unknown(turn.sgd.where("sgd_direction"), turn.sgd["sgd_direction"])
    miner = MinerStep(
        values.miner("lr") / values["lr"],
        values.miner("step_mult"),
        values.miner("clamp_mode"),
        values.miner("global_norm_cap"),
        {name: scale for name in SCALES if (scale := values.miner(f"lr_scale_{name}")) != 1},
    )
    if miner != MinerStep() and not direction:
        raise _unknown(turn.sgd.where("version"), f"{values['version']} with a miner's step settings")
    return Update(
        values["lr"],
        values.miner("adam_eps"),
        values.miner("weight_decay"),
        values["tensor_cap"],
        values["norm_cap"],
        values["max_gradient_norm"],
        master=values["version"] != real_run.SIGN_STEP,
        direction=direction,
        freeze=tuple(values["freeze"]),
        miner=None if miner == MinerStep() else miner,
    )
