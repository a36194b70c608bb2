"""The recipe as a turn states it, each value with its origin.

`training.config.settings` is stale: its learning rate and aggregation were overridden on the trainer. So a value
comes from there only when no other field gives it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from replay.document import Document
from replay.errors import InputError, UnknownRecipeError
from replay.publishers.affine import real_run
from replay.publishers.affine.turn.record import Turn
from replay.publishers.affine.turn.rewards import Overlong, Weighting
from replay.training.derail import Derail
from replay.training.losses.dual_clip import DualClipLoss, Support
from replay.training.optimizers.capped import CappedStep
from replay.training.optimizers.direction_step import DirectionStep, Sizing
from replay.training.optimizers.sign_step import SignStep
from replay.wording import brief

_SETTINGS = "training.config.settings."
_SGD = "training.optimizer.sgd."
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
MINER_CHOICES = {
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


@dataclass(frozen=True)
class Recipe:
    """How a batch becomes a step. No value has a default that a turn could get wrong."""

    overlong: Overlong
    weighting: Weighting
    loss: DualClipLoss
    optimizer: CappedStep
    has_master: bool
    reference_id: str | None
    """None when there is no KL term."""


def parse_overrides(pairs: Mapping[str, Any]) -> dict[str, Any]:
    """The user's `--set` values, as numbers."""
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
    paths = {name: path for name in MINER_NAMES for path in (name, f"knobs.{name}") if train.hint(path) is not None}
    return {name: Stated(train[path], train.where(path)) for name, path in paths.items()}


def stated_values(
    turn: Turn, epoch: int, *, real: bool, overrides: Mapping[str, Any], miner_file: Document | None = None
) -> dict[str, Stated]:
    """The trainer's values under their own names, the miner's as miner.<name>, and `kl` as it was applied."""
    values = {
        name: Stated(turn[path], turn.where(path)) for name, path in FIELDS.items() if turn.hint(path) is not None
    }
    train = turn.part("training.train_params")
    asked = [miner_file.part("train")] if miner_file else []
    for block in (*asked, turn.part("dispatch.train"), train):
        values |= {f"miner.{name}": stated for name, stated in miner_settings(block).items()}
    if train.hint("kl_applied") is not None:
        values["kl"] = Stated(train["kl_applied"], train.where("kl_applied"))
    elif real and turn.is_withheld and turn.hint("decision.decided_at", 0) >= real_run.KL_REMOVED_AT:
        values["kl"] = Stated(0.0, real_run.TABLE)
    elif "miner.kl" in values:
        values["kl"] = values["miner.kl"]
    if real and epoch >= real_run.UNSTATED_FROM_EPOCH:
        values |= {name: Stated(real_run.values_at(epoch)[name], real_run.TABLE) for name in real_run.UNSTATED}
    return values | {name: Stated(value, FLAG) for name, value in overrides.items()}


class _Values:
    def __init__(self, turn: Turn, values: Mapping[str, Stated]) -> None:
        self._turn = turn
        self._values = values

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            return self._turn[FIELDS[name]]  # Raises, and says whether it is missing or malformed.
        return self._values[name].value

    def miner(self, name: str) -> Any:
        if stated := self._values.get(f"miner.{name}"):
            if stated.value not in MINER_CHOICES.get(name, [stated.value]):
                raise _unknown(stated.origin, stated.value)
            return stated.value
        return MINER_DEFAULTS[name] if name in MINER_DEFAULTS else self[name]


def _unknown(where: str, value: Any) -> UnknownRecipeError:
    return UnknownRecipeError(f"{where} is {brief(repr(value))}, a recipe that this release does not implement")


def build_recipe(turn: Turn, stated: Mapping[str, Stated]) -> Recipe:
    """Raises UnknownRecipeError for a rule that we do not implement, and MissingFieldError for an absent value."""
    for path, known in _IMPLEMENTED.items():
        if turn.get(path, known[0]) not in known:
            raise _unknown(turn.where(path), turn[path])
    for block in ("dispatch.train", "training.train_params"):
        turn.get(block)  # Raises if a miner's setting is malformed, so that no default takes its place.
    for name in turn.get("training.train_params.knobs", {}):
        if name not in MINER_NAMES:
            raise _unknown(turn.where("training.train_params.knobs"), name)
    values = _Values(turn, stated)
    turn.require(FIELDS["aggregation"])
    if values["overlong_end"] <= values["overlong_start"]:
        raise _unknown(stated["overlong_end"].origin, values["overlong_end"])
    derail = None
    if values["derail_mask"]:
        derail = Derail(values["derail_window"], values["derail_threshold"], values["derail_tail"])
    return Recipe(
        overlong=Overlong(values["overlong_start"], values["overlong_end"], values["overlong_penalty"]),
        weighting=Weighting(
            loss_scale=values["loss_scale"],
            centering=values.miner("adv_center"),
            advantage_clip=values.miner("adv_clip"),
            token_mean=values.miner("loss_agg") == "token_mean",
        ),
        loss=DualClipLoss(
            kl=values["kl"],
            clip_ratio=values["clip_ratio"],
            dual_clip=values["dual_clip"],
            support=_support(turn, values),
            derail=derail,
        ),
        optimizer=_optimizer(turn, values),
        has_master=values["version"] != real_run.SIGN_STEP,
        reference_id=values["reference"] if values["kl"] else None,
    )


def _support(turn: Turn, values: _Values) -> Support | None:
    rows = turn.each("training.trajectories", optional=True)
    is_counted = any(row.has("support_outside_tokens") for row in rows)
    if not turn.has("training.support_renorm") and not is_counted:
        return None
    return Support(values["temperature"], values["top_k"], values["top_p"])


def _optimizer(turn: Turn, values: _Values) -> CappedStep:
    is_direction = values["version"] == real_run.DIRECTION_STEP
    stated_direction = turn.sgd.get("sgd_direction")
    if stated_direction is not None and is_direction != (stated_direction == "normgrad"):
        raise _unknown(turn.sgd.where("sgd_direction"), stated_direction)
    scales = {name: values.miner(f"lr_scale_{name}") for name in SCALES}
    sizing = Sizing(
        lr_multiplier=values.miner("lr") / values["lr"],
        step_mult=values.miner("step_mult"),
        clamp_mode=values.miner("clamp_mode"),
        norm_cap=values.miner("global_norm_cap"),
        scales={name: scale for name, scale in scales.items() if scale != 1},
    )
    is_resized = sizing != Sizing()
    if is_resized and not is_direction:
        raise _unknown(turn.sgd.where("version"), f"{values['version']} with a miner's step settings")
    settings = {
        "lr": values["lr"],
        "eps": values.miner("adam_eps"),
        "weight_decay": values.miner("weight_decay"),
        "tensor_cap": values["tensor_cap"],
        "norm_cap": values["norm_cap"],
        "max_gradient_norm": values["max_gradient_norm"],
        "freeze": tuple(values["freeze"]),
    }
    if is_direction:
        return DirectionStep(**settings, sizing=sizing if is_resized else None)
    return SignStep(**settings)
