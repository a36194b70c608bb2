"""The audit of a step that trains an adapter: its files, the proofs that need no model, the fold, and the replay."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from replay.audit.adaptation import Adaptation, TrainedAdapter
from replay.audit.adapter import proofs
from replay.audit.adapter.costs import disk_needed
from replay.audit.adapter.folds import check_folds
from replay.audit.adapter.opening import Opener, note_unless_doubted, noting_failures
from replay.audit.adapter.products import Pair, Published
from replay.audit.disk import require_disk
from replay.audit.options import Options
from replay.audit.step import OwnFindings, PublishedStep
from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.selection import ADAPTER_FILE
from replay.findings import Attempt, Findings, check
from replay.folding.adapter import Factors, InvalidFoldError, LowRank, pair_factors
from replay.models.config import Architecture
from replay.progress import Progress
from replay.report import Report
from replay.trust import CannotRunError, Check, resting_on
from replay.wording import count, sentence

_SCOPES = {
    "adapter.bound": "the adapter's bounds",
    "fold.weights": "the fold",
    "replay.training": "the adapter's training",
    "replay.step_norm": "the size of the entry's adapter",
    "replay.kl": "the adapter's KL",
}


def judge_adaptation(step: PublishedStep[Adaptation], own: OwnFindings, options: Options, progress: Progress) -> Report:
    """The publisher's own checks, and ours to the depth asked for."""
    evidence = step.evidence
    checks = list(own.checks)
    sections: dict[str, Any] = {}
    replayed = None
    if options.depth != "documents":
        require_disk(disk_needed(evidence, options), step.store)
        with ExitStack() as stack:
            opener = Opener(stack, progress)
            published = None
            if evidence.adapter:
                published = _judge_adapter(evidence.adapter, evidence.architecture, opener, checks, sections)
            if not evidence.is_private:
                assumption = evidence.adapter.assumption if evidence.adapter else None
                sections["folds"] = []
                threads = options.settings.cpu_threads
                checks.append(check_folds(evidence.folds, opener, threads, sections["folds"], assumption))
            if options.depth == "full" and evidence.training:
                from replay.audit.adapter.training import TrainingAudit

                replayed = TrainingAudit(evidence.training, published, options, step.store, opener, stack).judge()
    news = [each.detail for each in checks if each.id in ("adapter.bound", "fold.weights") and each.status == "pass"]
    if replayed:
        checks += replayed.checks
        sections |= replayed.sections
    return Report(
        subject=step.subject,
        scope=_scope(own, checks, sections),
        checks=tuple(checks),
        summary=(*(replayed.summary if replayed else ()), *map(sentence, news)),
        not_checked=_not_checked(evidence, options.depth),
        sections=sections,
        reproduced=bool(replayed and replayed.is_reproduced),
    )


def _scope(own: OwnFindings, checks: list[Check], sections: Mapping[str, Any]) -> str:
    ran = {each.id for each in checks if each.status != "skipped"}
    training = sections.get("training")
    scopes = dict(_SCOPES)
    if training and any(each.id == "replay.training" and each.status == "pass" for each in checks):
        scopes["replay.training"] += f" (to within {training['room']:.0%})"
    covered = [text for check_id, text in scopes.items() if check_id in ran]
    if training and training["replayed"] < training["updates"]:
        covered.append(f"the first {training['replayed']:,} of {training['updates']:,} updates")
    documents = "the documents" if own.is_complete else "part of the documents"
    if not covered:
        return f"{documents} alone"
    *most, last = [documents, *covered]
    return f"{', '.join(most)} and {last}" + ("" if training or "kl" in sections else "; no model was run")


def _not_checked(evidence: Adaptation, depth: str) -> tuple[str, ...]:
    if evidence.is_private:
        private = (
            "that the entry's adapter follows from its batch: it is private, and only its size and KL are published"
        )
        return (private,) if depth == "full" else ("the size of the entry's adapter and its KL: use --depth full",)
    if depth == "documents" and (evidence.adapter or evidence.folds.or_none()):
        return ("the adapter and its fold: use --depth weights",)
    if depth == "weights" and evidence.adapter:
        return ("that the adapter follows from the batch: one trained on other rows can pass these bounds",)
    if depth == "full" and evidence.adapter:
        return (
            "who wrote the batch's outputs: use `verify sampling`",
            "whether the batch's rewards are true for prompts outside the pool",
        )
    return ()


def _judge_adapter(
    adapter: TrainedAdapter,
    architecture: Attempt[Architecture],
    opener: Opener,
    checks: list[Check],
    sections: dict[str, Any],
) -> Attempt[Published]:
    """Adds the checks that need no model. Returns the adapter as a replay needs it."""
    opened: list[tuple[Checkpoint, Mapping[str, Factors]]] = []
    files = _check_files(adapter, opener, opened)
    checks.append(files)
    if not opened:
        return Attempt(partial(_unreadable, adapter))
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
    checks += resting_on(adapter.assumption, proved)
    return Attempt(partial(_published, checkpoint, evidence, norm))


def _unreadable(adapter: TrainedAdapter) -> Published:
    raise adapter.source.error or CannotRunError("the published adapter cannot be read")


def _published(checkpoint: Checkpoint, evidence: proofs.Evidence, norm: Attempt[float]) -> Published:
    if evidence.faults_of_shape() or not math.isfinite(norm()):
        raise CannotRunError("the published adapter does not have the recipe's tensors, or is not finite")
    recipe, factors = evidence.recipe(), evidence.factors()
    return Published(
        adapter={name: Pair.read(pair) for name, pair in factors.items()},
        low_rank=LowRank(factors, recipe.alpha / recipe.rank),
        weights_sha256=checkpoint.files.get(ADAPTER_FILE),
        claims=evidence.claims.or_none(),
    )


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
