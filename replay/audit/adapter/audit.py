"""The audit of a step that trains an adapter: its files, the proofs that need no model, and the fold."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from replay.audit.adaptation import Adaptation, TrainedAdapter
from replay.audit.adapter import proofs
from replay.audit.adapter.folds import check_folds
from replay.audit.adapter.opening import Opener, download_bytes, note_unless_doubted, noting_failures
from replay.audit.disk import Disk, disk_shortfall
from replay.audit.options import Options
from replay.audit.step import OwnFindings, PublishedStep
from replay.checkpoints.checkpoint import Checkpoint
from replay.errors import InputError
from replay.findings import Attempt, Findings, check
from replay.folding.adapter import Factors, InvalidFoldError, pair_factors
from replay.models.config import Architecture
from replay.progress import Progress
from replay.report import Report
from replay.trust import CannotRunError, Check, resting_on, skipped
from replay.wording import count, sentence

NOT_REPLAYED = (
    "this release cannot replay an adapter's training, so depth full cannot say whether the adapter follows from the "
    "batch; use --depth weights"
)


def judge_adaptation(step: PublishedStep[Adaptation], own: OwnFindings, options: Options, progress: Progress) -> Report:
    """The publisher's own checks, and ours to the depth asked for."""
    evidence = step.evidence
    checks = list(own.checks)
    sections: dict[str, Any] = {}
    if options.depth != "documents":
        if shortfall := disk_shortfall(Disk(download_bytes(evidence.sources())), step.store, None):
            raise InputError(shortfall)
        folds: list[dict[str, object]] = []
        with ExitStack() as stack:
            opener = Opener(stack, progress)
            if evidence.adapter:
                checks += _judge_adapter(evidence.adapter, evidence.architecture, opener, sections)
            assumption = evidence.adapter.assumption if evidence.adapter else None
            checks.append(check_folds(evidence.folds, opener, options.settings.cpu_threads, folds, assumption))
        sections["folds"] = folds
    if options.depth == "full" and evidence.adapter:
        checks.append(skipped("replay.training", CannotRunError(NOT_REPLAYED)))
    news = [each.detail for each in checks if each.id in ("adapter.bound", "fold.weights") and each.status == "pass"]
    return Report(
        subject=step.subject,
        scope=_scope(checks),
        checks=tuple(checks),
        summary=tuple(map(sentence, news)),
        not_checked=_not_checked(evidence, options.depth),
        sections=sections,
    )


def _scope(checks: list[Check]) -> str:
    ran = {each.id for each in checks if each.status != "skipped"}
    parts = {"adapter.bound": "the adapter's bounds", "fold.weights": "the fold"}
    covered = [text for check_id, text in parts.items() if check_id in ran]
    return f"the documents, {' and '.join(covered)}; no model was run" if covered else "the documents alone"


def _not_checked(evidence: Adaptation, depth: str) -> tuple[str, ...]:
    if depth == "documents" and (evidence.adapter or evidence.folds.or_none()):
        return ("the adapter and its fold: use --depth weights",)
    if depth == "weights" and evidence.adapter:
        return ("that the adapter follows from the batch: one trained on other rows can pass these bounds",)
    return ()


def _judge_adapter(
    adapter: TrainedAdapter, architecture: Attempt[Architecture], opener: Opener, sections: dict[str, Any]
) -> list[Check]:
    opened: list[tuple[Checkpoint, Mapping[str, Factors]]] = []
    files = _check_files(adapter, opener, opened)
    if not opened:
        return [files]
    checkpoint, factors = opened[0]
    claims = Attempt(lambda: adapter.claims(checkpoint))
    evidence = proofs.Evidence(Attempt(lambda: factors), adapter.recipe, architecture, claims)
    norm = Attempt(lambda: proofs.update_norm(evidence))
    proved = [
        *claims().checks,
        proofs.check_tensors(evidence),
        proofs.check_norm(evidence, norm),
        proofs.check_bound(evidence, norm),
        proofs.check_first_update(evidence, norm),
    ]
    recipe, measured = adapter.recipe.or_none(), norm.or_none()
    sections["adapter"] = {
        "id": checkpoint.id,
        "modules": len(factors),
        "updates": recipe.updates if recipe else None,
        "norm": measured if measured is not None and math.isfinite(measured) else None,
    }
    return [files, *resting_on(adapter.assumption, proved)]


@check("adapter.files")
def _check_files(
    found: Findings, adapter: TrainedAdapter, opener: Opener, opened: list[tuple[Checkpoint, Mapping[str, Factors]]]
) -> str:
    """The adapter's files have their hashes, and hold pairs of fp32 factors."""
    source = adapter.source()
    with noting_failures(found):
        checkpoint = opener.checked(source)
        try:
            opened.append((checkpoint, pair_factors(checkpoint.tensors)))
        except InvalidFoldError as error:
            note_unless_doubted(found, str(error), adapter.assumption)
        return f"its {count(len(checkpoint.files), 'file')} from {source.origin} have their hashes"
    return ""
