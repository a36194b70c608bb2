"""A submission as a `Proposal` for a round."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from replay.audit.options import Options
from replay.audit.preview.proposal import AdapterBars, AdapterWork, Cost, CountedRow, Kept, Proposal, Terms
from replay.findings import Attempt, Findings, check
from replay.progress import Progress
from replay.publishers.affine_lora.batch.rows import Row, StageRows, cost
from replay.publishers.affine_lora.gate.audit import Asked
from replay.publishers.affine_lora.preview import pool_rules
from replay.publishers.affine_lora.preview.admission import OF_COST, admission_rulings, require_settings
from replay.publishers.affine_lora.preview.batch import ProposedBatch
from replay.publishers.affine_lora.preview.replies import kl_sample
from replay.publishers.affine_lora.preview.terms import find_terms
from replay.publishers.affine_lora.publisher import RoundsPublisher
from replay.publishers.affine_lora.replaying import training_of
from replay.publishers.affine_lora.replies.graders import Grader
from replay.publishers.affine_lora.weights import Weights
from replay.publishers.submission import Submission, require_whole, row_places
from replay.trust import Basis, nothing_to_check
from replay.wording import join_truncated

FAINTEST_ADVANTAGE = 1e-12
"""Our choice: above the rounding of a mean of ordinary rewards, and a hundredth of the least adam_eps allowed."""
_PRIVATE = "whether it is too like another entry's or a recent king's batch, and its place in the queue"


def propose_entry(
    publisher: RoundsPublisher,
    submission: Submission,
    at: str | None,
    options: Options,
    asked: Asked,
    progress: Progress,
) -> Proposal:
    """Admission is decided now. No weights are fetched."""
    terms = find_terms(publisher, at, submission.sha256, asked)
    weights = Weights(terms.chain, options.given, progress)
    batch = ProposedBatch(submission, terms, weights, progress)
    training = training_of(batch, weights, None)
    rows = Attempt[Sequence[CountedRow]](lambda: [_counted(row) for stage in _sure_rows(batch) for row in stage.rows])
    return Proposal(
        name=submission.name,
        sha256=submission.sha256,
        terms=Terms("rounds", terms.name, terms.round_id, terms.record.hint("head_version_id"), _recipe(batch)),
        rulings=admission_rulings(batch, asked.miner.hotkey, Grader(options.settings.cpu_threads, progress)),
        advice=[_check_signal(rows), pool_rules.check_recitation(batch), pool_rules.check_resubmission(batch)],
        places=row_places(batch.salvaged.groups),
        prompts=len(batch.salvaged.groups),
        kept=Attempt(partial(_kept, batch)),
        rows=rows,
        cost=Attempt(partial(_cost, batch)),
        work=AdapterWork(training, Attempt(partial(_bars, batch)), Attempt(partial(kl_sample, batch, training))),
        training_notes=partial(_training_notes, batch),
        published_norm=batch.listed.row.hint("step_norm") if batch.listed else None,
        not_checked=[_PRIVATE],
        store=publisher.site.store,
        with_source=publisher.with_source,
    )


def _kept(batch: ProposedBatch) -> Kept:
    kept, params = batch.sifted().kept, batch.files.params()
    caps = f"the caps are {params['max_prompts']:,} prompts and {params['max_rollouts']:,} rollouts"
    return Kept(len(kept.groups), kept.rollouts, caps)


def _sure_rows(batch: ProposedBatch) -> list[StageRows]:
    """No figure may rest on what only stands in for an unreadable field or a refused setting."""
    require_whole(batch.salvaged.lost)
    require_settings(batch, OF_COST)
    return batch.rows()


def _counted(row: Row) -> CountedRow:
    silence = None
    if row.target.is_dropped:
        silence = "the output is empty or has no room"
    elif not row.is_active:
        silence = "sft_weight is 0" if row.advantage is None else "the reward is the group's mean"
    target = row.target
    return CountedRow(row.where, row.prompt_tokens, target.output_tokens, target.is_capped, row.advantage, silence)


@check("preview.signal", advice=True)
def _check_signal(found: Findings, rows: Attempt[Sequence[CountedRow]]) -> str:
    """Equal rewards such as three of 0.1 differ from their mean by a last bit, which the trainer takes for a signal."""
    if rows.error:
        raise nothing_to_check(str(rows.error))
    advantages = {row.where: row.advantage for row in rows() if row.advantage and not row.silence}
    if not advantages:
        raise nothing_to_check("no row has an advantage")
    if faint := [where for where, advantage in advantages.items() if abs(advantage) < FAINTEST_ADVANTAGE]:
        text = f"the advantage is only rounding in {join_truncated(faint, 3)}"
        found.note(Basis.ODDITY, f"{text}; such a row is run and charged for, and teaches nothing")
    return "every advantage is more than rounding"


def _cost(batch: ProposedBatch) -> Cost:
    stages = _sure_rows(batch)
    budget = batch.files.params()["max_train_token_steps"] or None
    updates = sum(stage.updates for stage in stages)
    return Cost(cost(stages, is_staged=batch.salvaged.is_staged), "token step", budget, updates)


def _bars(batch: ProposedBatch) -> AdapterBars:
    params = batch.files.params()
    ceiling = params["max_kl_tok"] or math.inf
    return AdapterBars(params["min_step_norm"], params["min_kl_tok"], params["min_kl_seq"], ceiling)


def _recipe(batch: ProposedBatch) -> dict[str, Any]:
    """Each setting as it would be applied, and whether the file or the params chose it."""
    kept, stated = batch.kept.or_none(), batch.salvaged
    if kept is None:
        return {}
    refused = {fault.where for fault in batch.sifted().faults}

    def described(key: str, value: Any, *blocks: tuple[str, Any]) -> dict[str, Any]:
        chosen = [f"{where}.{key}" for where, train in blocks if key in train and f"{where}.{key}" not in refused]
        return {"value": value, "origin": f"{stated.name}: {chosen[-1]}" if chosen else batch.files.params().name}

    top = "train", stated.train
    recipe = {key: described(key, value, top) for key, value in asdict(kept.shape).items()}
    for stage in kept.stages:
        own = f"{stage.where}.train", next(each.train for each in stated.stages if each.where == stage.where)
        for key, value in asdict(stage.settings).items():
            recipe[f"{stage.where}.{key}".lstrip(".")] = described(key, value, top, own)
    return recipe


def _training_notes(batch: ProposedBatch) -> list[str]:
    notes = []
    if not batch.terms.has_own_seed:
        notes.append("The round's seed is not known, so the publisher's adapter will start and be shuffled otherwise.")
    manifest = batch.files.publisher.manifest
    if not batch.terms.round_id and manifest and manifest.hint("head.head.folded") is False:
        notes.append("The present head has an adapter that is not folded in yet, and we trained without it.")
    return notes
