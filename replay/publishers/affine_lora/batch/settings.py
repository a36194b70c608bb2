"""A batch's training settings, and the part of it that is kept."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from replay.audit.preview.rules import Violation
from replay.document import Document
from replay.errors import UnknownRecipeError
from replay.publishers.affine_lora.batch.file import RefusedBatchError
from replay.publishers.affine_lora.params import Params
from replay.publishers.affine_lora.record import is_number
from replay.publishers.batch_shape import Batch, Group
from replay.wording import brief

_FIXED_RECIPE = {"method": "grpo-lora", "dropout": 0, "kl": 0}


@dataclass(frozen=True)
class StageSettings:
    """Under the names that a batch and a train report use."""

    lora_lr: float
    adam_eps: float
    steps: int
    """Passes over the stage's rows."""
    minibatches: int
    group_size: int
    sample_temperature: float
    sft_weight: float


@dataclass(frozen=True)
class Shape:
    """What only the top of a batch may set."""

    rank: int
    alpha: float
    global_norm_cap: float | None
    target_modules: list[str]


@dataclass(frozen=True)
class Stage:
    where: str
    settings: StageSettings
    groups: list[Group]


@dataclass(frozen=True)
class KeptBatch:
    """A batch as it is trained: with its settings filled in, and trimmed to the limits."""

    name: str
    is_staged: bool
    shape: Shape
    stages: list[Stage]
    trimmed: int
    """How many rollouts were cut off."""

    @property
    def groups(self) -> list[Group]:
        return [group for stage in self.stages for group in stage.groups]

    @property
    def rollouts(self) -> int:
        return sum(len(group.outputs) for group in self.groups)


_STAGE_KEYS = tuple(each.name for each in fields(StageSettings))


@dataclass(frozen=True)
class Sifted:
    """What is kept of a batch, which may be nothing. A setting that is refused has its default there."""

    kept: KeptBatch
    faults: list[Violation]


def keep(batch: Batch, params: Params) -> KeptBatch:
    """Raises RefusedBatchError for a setting out of range, too many stages, or a batch of which nothing is left."""
    sifted = sift(batch, params)
    if faults := [*sifted.faults, *trim_faults(sifted.kept)]:
        raise RefusedBatchError(f"{batch.name}: {faults[0].text}")
    return sifted.kept


def trim_faults(kept: KeptBatch) -> Iterator[Violation]:
    if not kept.stages:
        yield Violation("", "nothing is left of it within max_prompts and max_rollouts")


def sift(batch: Batch, params: Params) -> Sifted:
    for key, known in _FIXED_RECIPE.items():
        if params[f"recipe.{key}"] != known:
            other = brief(params[f"recipe.{key}"])
            raise UnknownRecipeError(f"{params.where(f'recipe.{key}')} is {other}, which this release does not know")
    faults = []
    if len(batch.stages) > params["max_stages"]:
        faults.append(Violation("", f"it has {len(batch.stages)} stages, and {params['max_stages']} are allowed"))
    bounds = {bound["key"]: bound for bound in params.each("recipe.miner_bounds")}
    top = _checked(batch.train, bounds, "train", faults)

    def setting(key: str, chosen: Mapping[str, Any]) -> Any:
        return chosen[key] if key in chosen else params[f"recipe.{key}"]

    cap = top.get("global_norm_cap", params.get("recipe.global_norm_cap"))
    shape = Shape(setting("rank", top), setting("alpha", top), cap, setting("target_modules", top))
    stage_bounds = {key: bound for key, bound in bounds.items() if key in _STAGE_KEYS}
    stages = []
    for stated, groups in zip(batch.stages, _trimmed(batch, params), strict=True):
        chosen = top | _checked(stated.train, stage_bounds, f"{stated.where}.train", faults)
        if groups:
            stages.append(Stage(stated.where, StageSettings(*(setting(key, chosen) for key in _STAGE_KEYS)), groups))
    stated_rollouts = sum(len(group.outputs) for group in batch.groups)
    kept_rollouts = sum(len(group.outputs) for stage in stages for group in stage.groups)
    return Sifted(KeptBatch(batch.name, batch.is_staged, shape, stages, stated_rollouts - kept_rollouts), faults)


def _trimmed(batch: Batch, params: Params) -> list[list[Group]]:
    """Each stage's groups, up to the first that would pass a limit."""
    prompts_left, rollouts_left = params["max_prompts"], params["max_rollouts"]
    kept: list[list[Group]] = [[] for _ in batch.stages]
    for groups, stage in zip(kept, batch.stages, strict=True):
        for group in stage.groups:
            prompts_left -= 1
            rollouts_left -= len(group.outputs)
            if prompts_left < 0 or rollouts_left < 0:
                return kept
            groups.append(group)
    return kept


def _checked(
    train: Mapping[str, Any], bounds: Mapping[str, Document], where: str, faults: list[Violation]
) -> dict[str, Any]:
    """The settings that are allowed. The others are added to the faults."""
    chosen: dict[str, Any] = {}
    for key, value in train.items():
        if complaint := _complaint(key, value, bounds):
            faults.append(Violation(f"{where}.{brief(key, 40)}", complaint))
        elif key == "target_modules":
            chosen[key] = [each for each in bounds[key]["choices"] if each in value]
        else:
            chosen[key] = value if value is None or bounds[key]["integer"] else float(value)
    return chosen


def _complaint(key: str, value: Any, bounds: Mapping[str, Document]) -> str | None:
    if key not in bounds:
        return f"may not be set there; use {', '.join(brief(each, 24) for each in bounds) or 'no setting'}"
    if key == "target_modules":
        return _complaint_of_targets(value, bounds[key]["choices"])
    if key == "global_norm_cap" and value is None:
        return None
    low, high, is_integer = bounds[key]["low"], bounds[key]["high"], bounds[key]["integer"]
    if not is_number(value) or (is_integer and type(value) is not int) or not low <= value <= high:
        wanted = f"{'a whole number' if is_integer else 'a number'} from {low:g} to {high:g}"
        return f"is {brief(repr(value), 40)}, and must be {wanted}"
    return None


def _complaint_of_targets(value: Any, choices: list[str]) -> str | None:
    if not isinstance(value, list) or not value or any(each not in choices for each in value):
        return f"must be a list of some of {', '.join(choices)}"
    if len(set(value)) < len(value):
        return "names a module twice"
    if "in_proj_z" in value and "in_proj_qkv" not in value:
        return "has in_proj_z without in_proj_qkv"
    return None
