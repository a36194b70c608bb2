"""A record described as a `PublishedStep`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from replay.audit.step import EarlierStep, OwnFindings, PublishedStep, Rewards, Trace, TracedMicroBatch, TracedRow
from replay.bf16 import Array
from replay.errors import InputError
from replay.findings import CANNOT_RUN, Attempt
from replay.hashing import digest
from replay.models.model import Model
from replay.publishers.trl import checks, schedule, weights
from replay.publishers.trl import format as files
from replay.publishers.trl.recipe import Recipe, unimplemented
from replay.publishers.trl.record import MicroBatch, Record
from replay.store.store import Store
from replay.training.optimizers.adamw import AdamW
from replay.training.plan import Plan, Stage
from replay.training.rows import Readout, Row, TokenRow
from replay.trust import CannotRunError

NORM_TOLERANCE = 1e-3
CPU_NORM_DRIFT = 1.5e-9
"""For each element of the largest tensor. torch's fp32 norm on a CPU reads 7% low at 1e8 of them."""
MOST_NORM_TOLERANCE = 0.5
UNSAMPLED = "that the model sampled these rollouts, and that the reward functions are right"
UNHASHED = "that each row has the tokens that were sampled and rewarded: the record lacks their hashes"
RECIPE_SETTINGS = (
    *("loss_type", "beta", "use_bias_correction_kl", "epsilon", "epsilon_high", "delta", "importance_sampling_level"),
    *("temperature", "scale_rewards", "reward_weights", "multi_objective_aggregation", "mask_truncated_completions"),
    *("num_generations", "num_iterations", "steps_per_generation", "gradient_accumulation_steps", "max_grad_norm"),
    *("optim", "learning_rate", "lr_scheduler_type", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay"),
)
PLACES = ("output_dir", "logging_dir", "run_name", "_name_or_path", "base_model_name_or_path", "resume_from_checkpoint")
"""Settings that only say where files are, and so differ between any two runs."""


def describe_step(
    folder: Path, bases: weights.BaseModels, store: Store, *, strict: bool = False
) -> PublishedStep[Trace]:
    """Only step.json and the batch are read now. With `strict`, the user vouches that the rules are those we know."""
    record = Record(folder)
    recipe = Recipe.of(record)
    models = weights.RecordedModels(recipe, bases)
    rate = Attempt(partial(_declared_rate, record))
    optimizer = Attempt(partial(_declared_optimizer, recipe, rate))
    earlier = Attempt(partial(_earlier_record, record))

    def policy() -> Model:
        _require_plain_masks(record)
        return models.policy()

    trace = Trace(
        number=record.step,
        settings=_settings(record),
        rows=list(_traced_rows(recipe)),
        micro_batches=[
            TracedMicroBatch(f"micro-batch {number}", each.loss / record.index["processes"])
            for number, each in enumerate(record.micro_batches)
        ],
        rewards=Attempt(partial(_rewards, recipe)),
        kl=record.settings["beta"],
        near_misses=cache(partial(_near_misses, recipe)),
        roundoff=max(each.roundoff for each in record.micro_batches),
        is_narrow=_is_narrow(record),
        readout=Readout(temperature=record.settings["temperature"]),
        trainables=models.trainables,
        model=Attempt(policy),
        model_doubt=recipe.model_doubt,
        reference=Attempt(models.reference),
        max_gradient_norm=recipe.max_gradient_norm,
        gradient_norm=record.index.get("optimizer.gradient_norm"),
        norm_tolerance=_norm_tolerance(record),
        gradient=partial(weights.gradient, record),
        optimizer=optimizer,
        used_optimizers=_used_optimizers(record),
        before=cache(partial(weights.trainer_state, record, files.WEIGHTS_BEFORE, files.MOMENTS_BEFORE)),
        after=cache(partial(weights.trainer_state, record, files.WEIGHTS_AFTER, files.MOMENTS_AFTER)),
        earlier=Attempt(lambda: _earlier_step(earlier())),
        expected_updates=None if record.index.get("resumed_after") else record.step - 1,
    )

    def own_findings() -> OwnFindings:
        own = [checks.batch(recipe), checks.optimizer_settings(record, optimizer, rate)]
        if _may_share_rows(record, earlier):
            own.append(checks.same_rollouts(record, earlier))
        not_checked = [UNSAMPLED] if checks.has_every_hash(record) else [UNSAMPLED, UNHASHED]
        assumption = (
            None if strict or not recipe.assumption else f"{recipe.assumption}; --strict judges it all the same"
        )
        return OwnFindings(own, not_checked=not_checked, sections=_sections(record), assumption=assumption)

    return PublishedStep(
        subject=f"step {record.step}",
        key=record.sha256,
        plan=Attempt(lambda: Plan(models.trainables, [_stage(recipe)])),
        evidence=trace,
        own_findings=own_findings,
        store=store,
    )


def obstacles(folder: Path) -> list[str]:
    """What will keep a step's audit from a pass, as far as step.json and the batch show. It never raises."""
    try:
        recipe = Recipe.of(Record(folder))
        rate = Attempt(partial(_declared_rate, recipe.record))
        parts: list[Attempt[Any]] = [
            Attempt(partial(_rewards, recipe)),
            Attempt(partial(_stage, recipe)),
            Attempt(partial(weights.architecture, recipe, recipe.record.index.part("model.config"))),
            Attempt(partial(_declared_optimizer, recipe, rate)),
            rate,
        ]
        return list(dict.fromkeys(str(part.error) for part in parts if part.error))
    except InputError as error:
        return [str(error)]


def _row(micro_batch: MicroBatch, row: int) -> Row:
    length = int(np.count_nonzero(micro_batch.mask_BT[row]))

    def own_tokens(values_BT: Array | None) -> Array | None:
        return None if values_BT is None else values_BT[row, :length]

    prompt = micro_batch.prompt_BP[row][micro_batch.prompt_mask_BP[row] != 0]
    return Row(
        tokens=TokenRow.of(prompt, micro_batch.completion_BT[row, :length]),
        advantage=float(micro_batch.advantages[row].ravel()[0]),
        origin=f"{micro_batch.origin}[{row}]",
        old_logp_K=own_tokens(micro_batch.old_BT),
        reference_K=own_tokens(micro_batch.reference_BT),
    )


def _traced_rows(recipe: Recipe) -> Iterator[TracedRow]:
    record = recipe.record
    for number, each in enumerate(record.micro_batches):
        slope_BT = each.slope_BT if each.logp_BT is not None and recipe.slopes_give_gradient else None
        for row in range(len(each.mask_BT)):
            yield TracedRow(
                name=checks.row_name(record, each, row),
                row=_row(each, row),
                micro_batch=number,
                logp_T=None if each.logp_BT is None else each.logp_BT[row],
                slope_T=None if slope_BT is None else slope_BT[row] / record.index["processes"],
                is_fresh=each.generation is not None and each.generation.step == record.step,
            )


def _require_plain_masks(record: Record) -> None:
    """Padding must stand before a prompt and after a completion, so that a row without it is the same sequence."""
    for each in record.micro_batches:
        is_binary = np.isin(each.mask_BT, (0, 1)).all() and np.isin(each.prompt_mask_BP, (0, 1)).all()
        has_holes = (np.diff(each.mask_BT) > 0).any() or (np.diff(each.prompt_mask_BP) < 0).any()
        if not is_binary or has_holes or not each.prompt_mask_BP[:, -1].all():
            unimplemented(["a mask with holes in it, or an empty prompt,"])


def _stage(recipe: Recipe) -> Stage:
    loss = recipe.loss()
    _require_plain_masks(recipe.record)
    rows = [_row(each, row) for each in recipe.micro_batches for row in range(len(each.mask_BT))]
    row_weights = [weight for each in recipe.micro_batches for weight in recipe.row_weights(each)]
    minibatch = [(number, weight) for number, weight in enumerate(row_weights) if len(rows[number].tokens.targets)]
    return Stage(rows, loss, AdamW(lr=0.0, max_gradient_norm=recipe.max_gradient_norm), [minibatch])


def _near_misses(recipe: Recipe) -> dict[str, Stage]:
    declared = _stage(recipe)
    stages = {}
    for name, other in recipe.near_misses().items():
        try:
            stages[name] = _stage(other)
        except CANNOT_RUN:
            continue  # This version of TRL has no such loss.
    on_policy = [replace(row, old_logp_K=None) for row in declared.rows]
    return stages | {"the old log-probs ignored, so that every ratio is 1": replace(declared, rows=on_policy)}


def _rewards(recipe: Recipe) -> list[Rewards]:
    record = recipe.record
    places: dict[int, dict[int, int]] = {}
    first_row = 0
    for each in record.micro_batches:
        if each.generation is None:
            raise CannotRunError(
                "micro_batches lack their generation and rows, as when a subclass drops or reorders scored rows"
            )
        if each.advantages.ndim > 1:
            unimplemented(["an advantage for each token"])
        places.setdefault(each.generation.number, {}).update(enumerate(each.rows, first_row))
        first_row += len(each.rows)
    generations = [record.generations[number] for number in sorted(places)]
    return [
        Rewards(each.rewards_NF, Attempt(partial(recipe.advantages, each)), places[each.number]) for each in generations
    ]


def _used_rate(record: Record) -> float:
    return next((group["lr"] for group in record.index.each("optimizer.groups") if group["tensors"]), 0.0)


def _declared_rate(record: Record) -> float:
    """A resumed run takes its first rate from the checkpoint, or starts its schedule again if that holds none."""
    rate = schedule.learning_rate(record.settings, record.step, record.index["total_steps"])
    if record.index.get("resumed_after") and not math.isclose(
        rate, _used_rate(record), rel_tol=checks.SETTING_TOLERANCE
    ):
        raise CannotRunError(
            f"the schedule gives a rate of {rate:.6g} and the trainer used {_used_rate(record):.6g}, "
            "which resume_from_checkpoint can cause"
        )
    return rate


def _declared_optimizer(recipe: Recipe, rate: Attempt[float]) -> AdamW:
    """Where we cannot say what the schedule gives, the rate is the trainer's word."""
    record = recipe.record
    checks.require_adam(record)
    lr = _used_rate(record) if rate.error else rate()
    return recipe.optimizer(record.headers(files.WEIGHTS_BEFORE), lr)


def _used_optimizers(record: Record) -> dict[str, AdamW]:
    used: dict[str, AdamW] = {}
    for group in record.index.each("optimizer.groups"):
        settings = {key: group.get(key) for key in ("lr", "beta1", "beta2", "eps", "weight_decay")}
        if None not in settings.values():
            used |= dict.fromkeys(group["tensors"], AdamW(**settings))
    return used


def _earlier_record(record: Record) -> Record:
    number = record.step - 1
    if not number:
        raise CannotRunError("there is no step before the first", excused=True)
    folder = record.folder.resolve().parent / str(number)
    if not folder.is_dir():
        raise CannotRunError(f"step {number} is not recorded beside this one", excused=True)
    try:
        earlier = Record(folder)
        is_same_run = earlier.index["run"] == record.index["run"] and earlier.step == number
        _ = earlier.micro_batches
    except InputError as error:
        raise CannotRunError(str(error)) from None
    if not is_same_run:
        raise CannotRunError(f"the step {number} beside this one is of another call of train()", excused=True)
    return earlier


def _may_share_rows(record: Record, earlier: Attempt[Record]) -> bool:
    """With the step before. If that cannot be read, any rollout that is older than this step may be one of its."""
    error = earlier.error
    if error is None:
        return bool(checks.shared_rows(record, earlier()))
    is_unrecorded = isinstance(error, CannotRunError) and error.excused
    return not is_unrecorded and any(each.step < record.step for each in record.generations.values())


def _earlier_step(earlier: Record) -> EarlierStep:
    after = cache(partial(weights.trainer_state, earlier, files.WEIGHTS_AFTER, files.MOMENTS_AFTER))
    return EarlierStep(f"step {earlier.step}", partial(weights.gradient, earlier), after)


def _is_narrow(record: Record) -> bool:
    has_autocast = record.index.get("runtime.mixed_precision", "no") != "no"
    is_asked_for = any(record.index.get(key) for key in ("settings.bf16", "settings.tf32", "runtime.tf32"))
    return has_autocast or is_asked_for or record.weight_types != {"F32"}


def _norm_tolerance(record: Record) -> float:
    if record.index.get("runtime.device", "cpu") != "cpu":
        return NORM_TOLERANCE
    largest = max((tensor.size for tensor in record.headers(files.WEIGHTS_BEFORE).values()), default=0)
    return min(MOST_NORM_TOLERANCE, NORM_TOLERANCE + CPU_NORM_DRIFT * largest)


def _flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        elif key not in PLACES:
            flat[prefix + key] = value
    return flat


def _settings(record: Record) -> dict[str, Any]:
    index = record.index
    settings = _flattened(index.get("versions", {})) | _flattened(index["settings"])
    settings |= {
        "processes": index["processes"],
        "total_steps": index["total_steps"],
        "optimizer": index["optimizer.class"],
    }
    for part in ("runtime", "lora", "model.config"):
        settings |= _flattened(index.get(part, {}), f"{part}.")
    for pin in ("frozen", "reference"):
        if tensors := index.get(f"model.{pin}.tensors"):
            settings[f"model.{pin}"] = digest(tensors)[:12]
    return settings


def _sections(record: Record) -> dict[str, Any]:
    settings = record.settings
    listed = {name: each["sha256"] for name, each in record.index["files"].items()}
    return {
        "recipe": {
            name: {"value": settings.data[name], "origin": f"{files.INDEX}: settings.{name}"}
            for name in RECIPE_SETTINGS
            if name in settings.data
        },
        "trainer": record.index.get("versions", {}) | record.index.get("runtime", {}),
        "inputs": {files.INDEX: record.sha256} | listed,
    }
