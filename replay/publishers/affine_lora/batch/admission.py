"""The rules that a batch must meet to be trained on, applied to one entry's."""

from collections.abc import Iterable
from functools import partial

from replay.audit.preview.rules import Violation
from replay.findings import Findings, check
from replay.publishers.affine_lora.batch import limits
from replay.publishers.affine_lora.batch.entered import EntryBatch
from replay.publishers.affine_lora.batch.file import RefusedBatchError
from replay.publishers.affine_lora.batch.rows import StageRows, cost
from replay.publishers.affine_lora.batch.settings import KeptBatch
from replay.publishers.affine_lora.params import Params
from replay.publishers.batch_shape import text_faults
from replay.wording import count


@check("batch.hash")
def check_hash(found: Findings, batch: EntryBatch) -> str:
    """The batch's bytes are those that its entry names."""
    error = batch.stated.error
    found.all += batch.hash_findings
    if error and not batch.size and not batch.hash_findings:
        raise error
    return f"its {batch.size:,} bytes have {batch.whose} hash"


@check("batch.admission")
def check_admission(found: Findings, batch: EntryBatch) -> str:
    """The batch meets every rule but those on rewards, which have a check of their own."""
    try:
        stated = batch.stated()
        with found.allow_missing():
            if batch.entry().row["hotkey"]:
                found.equal(f"{stated.name}: hotkey", batch.entry().row["hotkey"], stated.hotkey)
        kept = batch.kept()
    except RefusedBatchError as error:
        found.note(error.basis, str(error))
        return ""
    params = batch.files.params()
    _note(found, kept, limits.size_faults(batch.size, params))
    _note(found, kept, limits.norm_cap_faults(kept, params))
    _note(found, kept, text_faults(kept.groups))
    _note(found, kept, limits.answer_faults(kept, params))
    batch.under_any_reading(found, partial(_check_rows, kept=kept, params=params))
    stages = batch.rows()
    trimmed = f", {kept.trimmed:,} more being trimmed" if kept.trimmed else ""
    spent = cost(stages, is_staged=kept.is_staged)
    active = sum(len(stage.active) for stage in stages)
    return f"{count(kept.rollouts, 'rollout')} are admitted{trimmed}; {active:,} carry a signal, at a cost of {spent:,}"


def _note(found: Findings, kept: KeptBatch, violations: Iterable[Violation]) -> None:
    """A missing param ends this rule, and no other."""
    with found.allow_missing():
        for violation in violations:
            found.note(violation.basis, f"{kept.name}: {violation.text}")


def _check_rows(found: Findings, stages: list[StageRows], kept: KeptBatch, params: Params) -> None:
    for rule in (limits.length_faults, limits.sft_faults, limits.reasoning_faults, limits.signal_faults):
        _note(found, kept, rule(stages, params))
    _note(found, kept, limits.cost_faults(stages, params, is_staged=kept.is_staged))
