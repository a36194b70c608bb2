"""What a record says that the trainer held, against what its config declares. These need no arithmetic of a step."""

import math
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from replay.document import Document
from replay.errors import InputError, UnknownRecipeError
from replay.findings import Findings, check, contrast
from replay.hashing import digest
from replay.publishers.trl.format import WEIGHTS_BEFORE
from replay.publishers.trl.recipe import Recipe
from replay.publishers.trl.record import MicroBatch, Record
from replay.training.optimizers.adamw import AdamW
from replay.trust import Basis, CannotRunError, nothing_to_check
from replay.wording import brief, count, join_truncated

SETTING_TOLERANCE = 1e-6
MOST_PADDING = 1024
"""Tried, to explain a prompt that has grown."""
ADAM_CLASSES = ("AdamW", "Adam")
_SETTINGS = {"lr": "the learning rate", "beta1": "adam_beta1", "beta2": "adam_beta2", "eps": "adam_epsilon"}


def row_name(record: Record, micro_batch: MicroBatch, row: int) -> str:
    """By its place in its generation, where that is known, since that is the order of TRL's own logs."""
    if micro_batch.generation is None:
        return f"row {row} of micro-batch {record.micro_batches.index(micro_batch)}"
    name = f"row {micro_batch.rows[row]}"
    if len(record.generations) == 1:
        return name
    return f"{name} of generation {sorted(record.generations).index(micro_batch.generation.number)}"


@check("loss.batch")
def batch(found: Findings, recipe: Recipe) -> str:
    """The step has the declared rows, each as it was sampled, masked as declared and no older than is allowed."""
    record = recipe.record
    settings = recipe.settings
    accumulation = settings["gradient_accumulation_steps"]
    for process, number in Counter(each.process for each in record.micro_batches).items():
        # An epoch's last step may be short, and then the trainer says so.
        expected = min(accumulation, record.index.get("accumulated", accumulation))
        text = contrast(f"micro-batches of process {process}", expected, number)
        if number < expected and record.index.get("accumulated") is None:
            found.note(Basis.UNEXPLAINED, f"{text}; if the epoch ended there, the record must say so in `accumulated`")
        elif number != expected:
            found.note(Basis.RECORD, text)
    uses: Counter[str] = Counter()
    for number, each in enumerate(record.micro_batches):
        found.equal(f"micro-batch {number}: rows", settings["per_device_train_batch_size"], len(each.mask_BT))
        found.note(Basis.RECORD, *_age_faults(recipe, number, each))
        found.note(Basis.RECORD, *_mask_faults(recipe, each))
        found.note(Basis.RECORD, *_token_faults(recipe, each))
        uses.update(row_name(record, each, row) for row in range(len(each.mask_BT)))
    most_uses = math.ceil(accumulation / settings["steps_per_generation"])
    if repeated := [name for name, times in uses.items() if times > most_uses]:
        found.note(
            Basis.RECORD, f"{join_truncated(repeated, 3)} expected {count(most_uses, 'use')} in a step, found more"
        )
    rows = f"{count(uses.total(), 'row')} in {count(len(record.micro_batches), 'micro-batch')}"
    return f"{rows} are as declared" + ("" if has_every_hash(record) else ", as far as the record shows")


def has_every_hash(record: Record) -> bool:
    """Whether each row's tokens can be held against those that were sampled."""
    generations = [each.generation for each in record.micro_batches]
    return all(each and each.prompt_sha256 and each.completion_sha256 for each in generations)


def _age_faults(recipe: Recipe, number: int, micro_batch: MicroBatch) -> Iterator[str]:
    """A generation serves so many micro-batches. If they span steps, its rows need their old log-probs."""
    generation = micro_batch.generation
    if generation is None or generation.step >= recipe.record.step:
        return
    accumulation = recipe.settings["gradient_accumulation_steps"]
    served = recipe.settings["steps_per_generation"] * recipe.settings["num_iterations"]
    if accumulation % served == 0:
        most_age = 0
    elif served % accumulation == 0 and not recipe.record.index.get("resumed_after"):
        most_age = served // accumulation - 1
    else:
        most_age = math.ceil(served / accumulation) + 1
    sampled = f"micro-batch {number} was sampled at step {generation.step}"
    if recipe.record.step - generation.step > most_age:
        yield f"{sampled}, and the config lets a generation serve {count(most_age + 1, 'step')}"
    elif micro_batch.old_BT is None:
        yield f"{sampled}, and has no old log-probs"


def _token_faults(recipe: Recipe, micro_batch: MicroBatch) -> Iterator[str]:
    """The first row whose tokens are not those that its reward and advantage belong to."""
    generation = micro_batch.generation
    if generation is None:
        return
    lengths = recipe.declared_lengths(generation)
    for row, place in enumerate(micro_batch.rows):
        name = row_name(recipe.record, micro_batch, row)
        prompt = micro_batch.prompt_BP[row][micro_batch.prompt_mask_BP[row] != 0].tolist()
        completion = micro_batch.completion_BT[row, : lengths[place]].tolist()
        if generation.prompt_sha256 and digest(prompt) != generation.prompt_sha256[place]:
            has_padding = any(
                digest(prompt[start:]) == generation.prompt_sha256[place]
                for start in range(min(len(prompt), MOST_PADDING))
            )
            yield f"{name}: the prompt is not the one that was sampled from" + (
                "; explained by padding counted" if has_padding else ""
            )
            return
        if (
            generation.completion_sha256
            and lengths[place]
            and digest(completion) != generation.completion_sha256[place]
        ):
            yield f"{name}: the completion is not the one that was rewarded"
            return


def _mask_faults(recipe: Recipe, micro_batch: MicroBatch) -> Iterator[str]:
    generation = micro_batch.generation
    if generation is None:
        return
    lengths = recipe.declared_lengths(generation)
    for row, (place, mask_T) in enumerate(zip(micro_batch.rows, micro_batch.mask_BT, strict=True)):
        if mask_T.sum() == lengths[place] and mask_T[: lengths[place]].all():
            continue
        text = contrast(
            f"{row_name(recipe.record, micro_batch, row)}: tokens that count", lengths[place], int(mask_T.sum())
        )
        if mask_T.sum() > generation.lengths_N[place]:
            text += "; explained by padding counted"
        elif mask_T.sum() == generation.lengths_N[place]:
            text += "; explained by mask_truncated_completions ignored"
        yield text
        return


def require_adam(record: Record) -> None:
    """An optimizer that the user handed to the trainer stands in for the config's. It is another rule, not a fault."""
    stated = record.index.part("optimizer")
    if stated.get("supplied") and stated["class"] not in ADAM_CLASSES:
        raise UnknownRecipeError(f"optimizers={brief(stated['class'])} is not implemented")


@check("optimizer.settings")
def optimizer_settings(
    found: Findings, record: Record, declared: Callable[[], AdamW], rate: Callable[[], float]
) -> str:
    """Each of the optimizer's groups has the declared rate, betas, epsilon and decay."""
    adam = declared()
    used_class = record.index["optimizer.class"]
    groups = [group for group in record.index.each("optimizer.groups") if group["tensors"]]
    for group in groups:
        if used_class not in ADAM_CLASSES and not {*_SETTINGS, "weight_decay"} <= group.data.keys():
            found.note(Basis.RECORD, contrast("the optimizer", record.settings["optim"], used_class))
            continue
        for key, name in _SETTINGS.items():
            with found.allow_missing():
                found.equal(name, getattr(adam, key), group[key], SETTING_TOLERANCE * getattr(adam, key))
        with found.allow_missing():
            _note_wrong_decay(found, record, adam, group)
    if not groups:
        raise CannotRunError(f"{record.index.where('optimizer.groups')} lists no tensor")
    rate()
    return f"the rate is {adam.lr:.4g}, as the schedule gives, and the betas, epsilon and decay are the config's"


def _note_wrong_decay(found: Findings, record: Record, adam: AdamW, group: Document) -> None:
    used = group["weight_decay"]
    for name in group["tensors"]:
        decay = adam.decay_of(name)
        if abs(used - decay) > SETTING_TOLERANCE * decay:
            try:
                record.tensors(WEIGHTS_BEFORE)  # Its names decided what is decayed, and it was not hashed for that.
            except InputError as error:
                found.note(Basis.COPY, str(error))
            else:
                found.equal(f"weight_decay of {brief(name, 120)}", decay, used)
            return


def shared_rows(record: Record, earlier: Record) -> list[tuple[MicroBatch, int, MicroBatch, int]]:
    """The rollouts that both steps trained on: each one's micro-batch and row in this step, then in the earlier."""
    before = {
        (each.generation.number, place): (each, row)
        for each in earlier.micro_batches
        if each.generation
        for row, place in enumerate(each.rows)
    }
    return [
        (each, row, *before[each.generation.number, place])
        for each in record.micro_batches
        if each.generation
        for row, place in enumerate(each.rows)
        if (each.generation.number, place) in before
    ]


@check("continuity.batch")
def same_rollouts(found: Findings, record: Record, source: Callable[[], Record]) -> str:
    """A rollout that is trained on again keeps the log-probs that it was sampled with."""
    earlier = source()
    compared = set()
    for now, row, then, earlier_row in shared_rows(record, earlier):
        length = int(min(now.mask_BT[row].sum(), then.mask_BT[earlier_row].sum()))
        for what, new_BT, old_BT in (
            ("old", now.old_BT, then.old_BT),
            ("reference's", now.reference_BT, then.reference_BT),
        ):
            if new_BT is None or old_BT is None:
                continue
            compared.add((now, row))
            if not np.array_equal(new_BT[row, :length], old_BT[earlier_row, :length], equal_nan=True):
                found.note(
                    Basis.RECORD,
                    f"{row_name(record, now, row)}: the {what} log-probs changed after step {earlier.step}",
                )
    if not compared:
        raise nothing_to_check(f"no rollout has old or reference log-probs both here and in step {earlier.step}")
    return f"{count(len(compared), 'rollout')} are as step {earlier.step} had them"
