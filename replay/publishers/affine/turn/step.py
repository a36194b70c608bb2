"""A turn described as a `PublishedStep`. Every path into turn.json that the audit depends on stands here."""

from dataclasses import replace
from functools import partial
from typing import Any

from replay.audit.options import Options
from replay.audit.step import (
    Listed,
    MasterClaims,
    Outcome,
    OwnFindings,
    Parent,
    PublishedStep,
    Role,
    RowFigures,
    Rules,
    Stated,
    UpdateFigures,
)
from replay.checkpoints.sources import CheckpointSource
from replay.document import Document
from replay.findings import Attempt
from replay.hashing import digest
from replay.publishers.affine.defeat.sections import sections_of_turn
from replay.publishers.affine.gate.audit import audit_records, gather
from replay.publishers.affine.gate.records import Records
from replay.publishers.affine.locate import find_checkpoint, listed_files
from replay.publishers.affine.provenance import with_source
from replay.publishers.affine.publisher import AffinePublisher
from replay.publishers.affine.sampling.authorship import authorship_of
from replay.publishers.affine.turn import free_checks, identity, masters, native_checks, rollouts
from replay.publishers.affine.turn.announced import recipe_attested
from replay.publishers.affine.turn.assumptions import Assumptions, find_assumptions
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.limits import limits
from replay.publishers.affine.turn.miner import miner
from replay.report import Report
from replay.training.derail import Derail
from replay.training.optimizers.direction_step import DirectionStep
from replay.training.plan import Plan, Stage, Weights
from replay.training.rows import Row, TokenRow
from replay.trust import CannotRunError, Check, Excuse, accuses, resting_on

UNGRADED = "that the rollouts' rewards are deserved (see `verify grades`)"


def describe_turn(publisher: AffinePublisher, epoch: int, options: Options) -> PublishedStep[Outcome]:
    """Only turn.json and a free file are read now. The rest is fetched as the audit asks for it."""
    inputs = TurnInputs(publisher, epoch, publisher.turn(epoch), options)

    def with_epoch_and_source(report: Report) -> Report:
        if not accuses(report.checks):
            # A proven fault is worth more to the user than a malformed field beside it.
            inputs.turn.require_well_formed()
        return with_source(replace(report, sections={"epoch": epoch, **report.sections}), publisher)

    def fetched_again() -> PublishedStep[Outcome]:
        return describe_turn(publisher.afresh(), epoch, options)

    return PublishedStep(
        subject=f"turn {epoch}",
        key=digest(inputs.turn.data),
        plan=Attempt(partial(_plan, inputs)),
        evidence=_outcome(inputs),
        own_findings=partial(_own_findings, inputs),
        store=publisher.site.store,
        with_source=with_epoch_and_source,
        fetched_again=fetched_again if publisher.site.is_over_http else None,
        authorship=partial(authorship_of, inputs),
    )


def _plan(inputs: TurnInputs) -> Plan:
    recipe = inputs.recipe()
    inputs.require_tokens()
    rows = []
    for number, (group, rewards) in enumerate(zip(inputs.groups(), inputs.rewards(), strict=True)):
        for rollout, advantage in zip(group.rollouts, recipe.weighting.advantages(rewards), strict=True):
            tokens = TokenRow.of(rollout.prompt, rollout.output)
            rows.append(Row(tokens, advantage, origin=rollout.origin, group=number, capped=rollout.capped))
    if inputs.has_records:
        # The published cuts are used, so that one within noise of its threshold cannot change the gradient.
        pairs = zip(rows, inputs.records, strict=True)
        rows = [replace(row, derail_index=_cut(record, recipe.loss.derail)) for row, record in pairs]
    loss = replace(recipe.loss, finds_derails=not inputs.has_records)
    weights = recipe.weighting.row_weights([len(row.tokens.targets) for row in rows])
    stage = Stage(rows, loss, recipe.optimizer, minibatches=[list(enumerate(weights))])
    return Plan(Weights(), [stage])


def _cut(record: Document, derail: Derail | None) -> int | None:
    """A row's published cut. If it does not state one, its count of kept tokens may still show it."""
    cut = record.get("derail_index")
    kept = record.hint("loss_tokens")
    if cut is None and derail and kept is not None and kept < record.hint("tokens", kept):
        return max(0, kept - 1 - derail.tail)
    return cut


def _stated(document: Document, path: str) -> Stated[Any]:
    return Stated(document.hint(path), document.where(path))


def _outcome(inputs: TurnInputs) -> Outcome:
    def rules() -> Rules:
        recipe = inputs.recipe()
        return Rules(recipe.loss, recipe.optimizer, recipe.has_master)

    def row_lengths() -> list[int]:
        return [len(each.prompt) + len(each.output) for group in inputs.groups() for each in group.rollouts]

    return Outcome(
        rules=Attempt(rules),
        checkpoints=_checkpoints(inputs),
        candidate_id=_stated(inputs.turn, "candidate.id"),
        row_lengths=Attempt(row_lengths),
        rows=Attempt(lambda: [_row_figures(record, inputs.recipe().loss.derail) for record in inputs.records]),
        update=_update_figures(inputs),
        master=_master_claims(inputs),
        withheld_scope=_withheld_scope(inputs),
    )


def _withheld_scope(inputs: TurnInputs) -> str | None:
    scope = "the batch is withheld, so only the turn's own figures"
    return scope if inputs.lacks_batch and inputs.withheld(scope).is_earned else None


def _checkpoints(inputs: TurnInputs) -> dict[Role, Listed]:
    publisher = inputs.publisher
    turn = inputs.turn
    given = inputs.options.given

    def candidate() -> CheckpointSource:
        files = listed_files(turn, "candidate.files_sha256", None)
        stated = {turn.hint("candidate.id"), turn.hint("training.output_checkpoint")} - {None}
        if stated and digest(files) not in stated:
            raise CannotRunError(f"{turn.where('candidate.files_sha256')} is not the candidate's list of files")
        return find_checkpoint(publisher, digest(files), given.get(Role.CANDIDATE), files)

    def reference() -> CheckpointSource:
        return find_checkpoint(publisher, str(inputs.recipe().reference_id), given.get(Role.REFERENCE))

    withheld = inputs.withheld("a RED candidate's weights are withheld") if turn.is_red else None
    return {
        Role.HEAD: Listed(lambda: find_checkpoint(publisher, turn.head_id, given.get(Role.HEAD))),
        Role.CANDIDATE: Listed(candidate, excuse=withheld),
        Role.REFERENCE: Listed(reference),
        Role.MASTER: Listed(lambda: masters.find_master(publisher, turn.head_id, given.get(Role.MASTER))),
        Role.NEW_MASTER: Listed(
            lambda: masters.find_master(publisher, turn["candidate.id"]),
            excuse=Excuse("the candidate's fp32 master is not on offer"),
        ),
    }


def _row_figures(record: Document, derail: Derail | None) -> RowFigures:
    return RowFigures(
        logprob_mean=_stated(record, "actor_logprob_mean"),
        k3_mean=_stated(record, "k3_kl_mean"),
        outside_tokens=_stated(record, "support_outside_tokens"),
        logq_mean=_stated(record, "support_logq_mean"),
        derail_index=Stated(_cut(record, derail), record.where("derail_index")),
    )


def _raw_step_norm(inputs: TurnInputs) -> Stated[float] | None:
    """A step that a miner resized states its norm elsewhere, and need not state it."""
    recipe = inputs.recipe.or_none()
    if recipe and isinstance(recipe.optimizer, DirectionStep) and recipe.optimizer.sizing:
        stated = _stated(inputs.turn, "training.train_params.step.raw_update_norm")
        return None if stated.value is None else stated
    return _stated(inputs.turn.sgd, "raw_update_norm")


def _update_figures(inputs: TurnInputs) -> UpdateFigures:
    training = inputs.turn.part("training")
    sgd = inputs.turn.sgd
    return UpdateFigures(
        loss=_stated(training, "objective_loss"),
        gradient_norm=_stated(training, "preclip_gradient_norm"),
        loss_tokens=_stated(training, "loss_tokens"),
        derailed_rows=_stated(training, "derailed_rollouts"),
        raw_step_norm=_raw_step_norm(inputs),
        changed_weights=_stated(sgd, "projected_changed_elements"),
        change_norm=_stated(sgd, "update_norm_bf16"),
        weight_norm=_stated(sgd, "weight_norm_live"),
        master_change_norm=_stated(sgd, "fp32_master.update_norm_master"),
    )


def _master_claims(inputs: TurnInputs) -> MasterClaims:
    def parents() -> list[Parent]:
        turns = masters.parent_turns(inputs.publisher, inputs.turn)
        if not turns:
            raise CannotRunError("the turn that made this head is not published, so its master's digest is unknown")
        for turn in turns:
            if not masters.makes_master(turn):
                raise CannotRunError(f"the turn carries a master, but the recipe of turn {turn.epoch} made none")
        return [Parent(f"turn {turn.epoch}", _stated(turn.sgd, "fp32_master.output_master_digest")) for turn in turns]

    master = inputs.turn.sgd.part("fp32_master")
    return MasterClaims(
        is_carried=Attempt(partial(masters.is_carried, inputs.turn)),
        head_digest=_stated(master, "input_bf16_sha256"),
        input_digest=_stated(master, "input_master_digest"),
        candidate_digest=_stated(master, "output_bf16_sha256"),
        output_digest=_stated(master, "output_master_digest"),
        parents=Attempt(parents),
    )


def _own_findings(inputs: TurnInputs) -> OwnFindings:
    records = gather(inputs.publisher, inputs.epoch, inputs.turn)
    gate = audit_records(records, inputs.withheld("the turn is RED") if inputs.turn.is_red else None)
    assumptions = find_assumptions(inputs)
    checks = _document_checks(inputs, records, assumptions)
    return OwnFindings(
        checks=[*checks, *gate.checks],
        scope=f"Gate: {gate.scope}",
        summary=gate.summary,
        not_checked=[UNGRADED, *gate.not_checked],
        sections={
            "miner": {"uid": inputs.turn.hint("turn.uid"), "hotkey": inputs.turn.hint("turn.hotkey")},
            "withheld": inputs.lacks_batch,
            "gate": gate.section,
            **sections_of_turn(inputs, records, gate),
            "recipe": {name: {"value": each.value, "origin": each.origin} for name, each in inputs.values.items()},
        },
        assumption=assumptions.tokens,
        objective_assumption=assumptions.objective,
    )


def _document_checks(inputs: TurnInputs, gate: Records, assumptions: Assumptions) -> list[Check]:
    if inputs.turn.is_free_file:
        of_files = [free_checks.signature, free_checks.file_hash, free_checks.selection, free_checks.tokens]
    else:
        of_files = [
            identity.native_signature,
            native_checks.document_hashes,
            native_checks.grades,
            native_checks.selection,
        ]
    checks = [each(inputs) for each in (identity.identity, identity.candidate_id, *of_files)]
    checks += [miner(inputs, gate), recipe_attested(inputs, gate), limits(inputs)]
    of_tokens = [
        rollouts.batch_hashes(inputs),
        rollouts.records(inputs),
        rollouts.totals(inputs),
        rollouts.plan(inputs),
        rollouts.lengths(inputs),
        rollouts.reward_values(inputs, assumptions),
        rollouts.advantages(inputs, assumptions),
        rollouts.losses(inputs, assumptions),
    ]
    return [*checks, *resting_on(assumptions.tokens, of_tokens), rollouts.step_figures(inputs)]
