"""How the winner's adapter should have been trained, and what its two JSON files say of that."""

import math
from dataclasses import asdict
from functools import partial
from typing import Any

from replay.audit.adaptation import AdamRun, AdapterClaims, AdapterRecipe
from replay.checkpoints.checkpoint import Checkpoint
from replay.document import Document
from replay.errors import InputError, UnknownRecipeError
from replay.findings import Attempt, Findings, check
from replay.publishers.affine_lora import ids
from replay.publishers.affine_lora.batch.entered import EntryBatch
from replay.publishers.affine_lora.batch.rows import StageRows
from replay.publishers.affine_lora.chain import ADAPTER_FILES
from replay.publishers.affine_lora.record import is_number
from replay.sources.site import Fetched
from replay.training.lora import MODULE_ORDER, dealt_passes
from replay.training.optimizers.adamw import AdamW
from replay.trust import Basis, CannotRunError, nothing_to_check
from replay.wording import brief, count, join_truncated

CONFIG, _, REPORT = ADAPTER_FILES
MAX_UPDATES = 10**7
"""Far more than any budget pays for. It only bounds our own work."""
LOSS_TOLERANCE = 1e-3
"""As a share of the mean size of the advantages. In bf16 a ratio that should be 1 is still exactly 1."""


def job_seed(batch: EntryBatch) -> int:
    files = batch.files
    scope = files.params()["train_seed_scope"]
    if scope not in ("round", "batch"):
        raise UnknownRecipeError(f"train_seed_scope is {brief(scope)!r}, which this release does not know")
    if not files.record["round_seed"]:
        raise CannotRunError(f"{files.record.where('round_seed')} is blank")
    return ids.job_seed(files.record["round_seed"], batch.entry().row["batch_sha256"] if scope == "batch" else None)


def recipe_of(batch: EntryBatch) -> AdapterRecipe:
    shape, clip = batch.kept().shape, batch.files.params()["recipe.max_grad_norm"]
    runs = [
        AdamRun(AdamW(stage.settings.lora_lr, eps=stage.settings.adam_eps, max_gradient_norm=clip), stage.updates)
        for stage in batch.rows()
    ]
    is_usable = shape.rank > 0 and all(run.adam.lr > 0 and 0 <= run.updates <= MAX_UPDATES for run in runs)
    if not is_usable or not set(shape.target_modules) <= set(MODULE_ORDER):
        raise UnknownRecipeError("the batch's rank, rate, passes or modules are beyond what this release knows")
    cap = shape.global_norm_cap or math.inf
    return AdapterRecipe(job_seed(batch), shape.rank, shape.alpha, shape.target_modules, cap, runs)


def _read(adapter: Checkpoint, kind: str, name: str) -> Document:
    try:
        return Document.salvaged(kind, Fetched(name, b"", adapter.json(name)))
    except InputError as error:
        raise CannotRunError(str(error).replace(f"{adapter.folder}/", "")) from None


def claims_of(batch: EntryBatch, adapter: Checkpoint) -> AdapterClaims:
    report = Attempt(lambda: _read(adapter, "lora-train-report", REPORT))
    checks = [_check_config(batch, adapter), _check_report(batch, report), _check_first_losses(batch, report)]
    stated = report.or_none() or Document(REPORT, {})
    holders = (stated, batch.entry().row)
    norms = {each.where("step_norm"): each["step_norm"] for each in holders if each.hint("step_norm") is not None}
    losses, gradient_norms = (
        [value if is_number(value) else None for value in stated.hint(key, [])] for key in ("losses", "grad_norms")
    )
    return AdapterClaims(checks, norms, stated.hint("step_norm_before_cap"), losses, gradient_norms)


@check("adapter.config")
def _check_config(found: Findings, batch: EntryBatch, adapter: Checkpoint) -> str:
    """It names the head that the round trained on, and the batch's rank, alpha and modules."""
    if extra := sorted(adapter.files.keys() - set(ADAPTER_FILES)):
        found.note(Basis.ODDITY, f"the adapter has other files too: {join_truncated(map(brief, extra), 3)}")
    config, files = _read(adapter, "adapter-config", CONFIG), batch.files
    with found.allow_missing():
        head = files.chain.ids_of(files.record["head_version_id"])
        if head is None:
            found.note(Basis.UNREAD, "no file gives the base_hash of the head that this round trained on")
        else:
            found.field(config, "base_model_name_or_path", head["base_hash"])
    for key, value in {"peft_type": "LORA", "bias": "none", "lora_dropout": 0}.items():
        found.optional(config, key, value)
    shape = batch.kept().shape
    found.field(config, "r", shape.rank)
    found.field(config, "lora_alpha", shape.alpha)
    found.equal(config.where("target_modules"), sorted(shape.target_modules), sorted(config["target_modules"]))
    return f"rank {shape.rank} and alpha {shape.alpha:g}, on the head that the round trained on"


@check("adapter.report")
def _check_report(found: Findings, batch: EntryBatch, report: Attempt[Document]) -> str:
    """Its seeds, settings and counts are those of the round and the batch."""
    stated, entry = report(), batch.entry().row
    for ours, theirs in (("step_norm", "step_norm"), ("step_norm_before_cap", "norm_before_cap")):
        if stated.hint(ours) is not None:
            found.optional(entry, theirs, stated[ours], 1e-9 * stated[ours])
    _check_seed(found, stated, job_seed(batch))
    with found.allow_missing():
        _check_settings(found, batch, stated)
    batch.under_any_reading(found, partial(_check_counts, batch=batch, report=stated))
    stages = batch.rows()
    updates = count(sum(stage.updates for stage in stages), "update")
    return (
        f"the round's seed, the batch's settings, and {updates} on {count(sum(len(s.active) for s in stages), 'row')}"
    )


def _check_seed(found: Findings, stated: Document, seed: int) -> None:
    """A schema's integers end at 63 bits, so it cannot ask that a seed be whole."""
    with found.allow_missing():
        if type(stated["seed"]) is not int:
            raise stated.malformed("seed", stated["seed"], "a whole number")
        found.field(stated, "seed", seed)


def _compare_values(found: Findings, stated: Document, ours: dict[str, Any]) -> None:
    """A report leaves out values that are at their defaults, and older ones have fewer."""
    for key, value in ours.items():
        with found.allow_missing():
            if stated.has(key) and not is_number(stated[key]):
                raise stated.malformed(key, stated[key], "a number")
            if value is not None:
                found.optional(stated, key, value)


def _check_settings(found: Findings, batch: EntryBatch, report: Document) -> None:
    kept = batch.kept()
    shape = ids.without(asdict(kept.shape), "target_modules")
    shape["max_grad_norm"] = batch.files.params()["recipe.max_grad_norm"]
    values = report.part("recipe_values")
    if not values.data:
        found.note(Basis.UNREAD, f"{values.where()} is missing, or holds no setting")
    if not kept.is_staged:
        _compare_values(found, values, shape | asdict(kept.stages[0].settings))
        return
    _compare_values(found, values.part("top_level_shape") if values.has("top_level_shape") else values, shape)
    with found.allow_missing():
        repeated = values.each("stages", optional=True)
        if repeated and len(repeated) != len(kept.stages):
            raise values.faulty("stages", f"does not have the batch's {count(len(kept.stages), 'stage')}")
        for stage, theirs in zip(kept.stages, repeated, strict=False):
            _compare_values(found, theirs, asdict(stage.settings))
    stated = report.each("stages")
    found.equal(f"the number of {report.where('stages')}", len(kept.stages), len(stated))
    for index, (stage, theirs) in enumerate(zip(kept.stages, stated, strict=False)):
        _check_seed(found, theirs, ids.stage_seed(job_seed(batch), index))
        found.optional(theirs, "steps", stage.settings.steps)
        _compare_values(found, theirs.part("recipe"), asdict(stage.settings))


def _check_counts(found: Findings, stages: list[StageRows], batch: EntryBatch, report: Document) -> None:
    targets = [row.target for stage in stages for row in stage.rows]
    dropped = sum(target.is_dropped for target in targets)
    found.field(report, "rows", len(targets) - dropped)
    found.field(report, "dropped_rows", dropped)
    found.field(report, "truncated_rows", sum(target.is_truncated for target in targets))
    for key in ("losses", "grad_norms"):
        with found.allow_missing():
            found.equal(f"the length of {report.where(key)}", sum(stage.updates for stage in stages), len(report[key]))
    is_staged = batch.kept().is_staged
    with found.allow_missing():
        _check_tokens(found, report, stages[-1], is_staged=is_staged)
    with found.allow_missing():
        for stage, theirs in zip(stages, report.each("stages") if is_staged else (), strict=False):
            found.optional(theirs, "rows", sum(not row.target.is_dropped for row in stage.rows))
            found.optional(theirs, "updates", stage.updates)
            _check_tokens(found, theirs, stage, is_staged=True)


def _check_tokens(found: Findings, stated: Document, stage: StageRows, *, is_staged: bool) -> None:
    """A staged trainer may count its last update, its last pass or every pass."""
    most = sum(row.target.tokens for row in stage.active) * (stage.settings.steps if is_staged else 1)
    if stated.get("trained_tokens", 0) > most:
        found.note(
            Basis.RECORD, f"{stated.where('trained_tokens')} is {stated['trained_tokens']:,}, of {most:,} targets"
        )


@check("adapter.first_losses", advice=True)
def _check_first_losses(found: Findings, batch: EntryBatch, report: Attempt[Document]) -> str:
    """In a stage's first update every ratio is 1, so the loss is the mean of minus the advantages.

    That tests our reading of the advantages and the shuffle. A row with no token in the support moves it honestly.
    """
    stages = Attempt(batch.rows).or_none()
    losses = report().hint("losses", []) if not report.error else []
    if stages is None or len(losses) != sum(stage.updates for stage in stages) or not all(map(is_number, losses)):
        raise nothing_to_check("the report has no loss for each update")
    first = compared = 0
    for index, stage in enumerate(stages):
        seed = ids.stage_seed(job_seed(batch), index) if batch.kept().is_staged else job_seed(batch)
        active = stage.active
        updates = next(dealt_passes(seed, [row.target.tokens for row in active], stage.settings.minibatches))
        gains = [active[row].advantage for row in updates[0]] if stage.updates else [None]
        if None not in gains:
            compared += 1
            values = [gain or 0.0 for gain in gains]
            slack = LOSS_TOLERANCE * math.fsum(map(abs, values)) / len(values)
            found.equal(
                f"{REPORT}: losses[{first}]", -math.fsum(values) / len(values), losses[first], slack, Basis.ODDITY
            )
        first += stage.updates
    if not compared:
        raise nothing_to_check("each stage's first update has an SFT row, whose loss needs the model")
    return f"the first loss of {count(compared, 'stage')} is what the advantages and the shuffle give"
