"""One turn's audit, depth by depth."""

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from replay.audit.full import Outcome, audit_full
from replay.audit.holdings import CANDIDATE, Holdings, file_hashes
from replay.audit.needs import require_disk
from replay.audit.options import Options
from replay.audit.weights import Weights
from replay.errors import InputError, SourceError
from replay.findings import skipped, softened
from replay.hashing import digest
from replay.progress import Progress
from replay.publishers.affine.gate.audit import audit_records, gather
from replay.publishers.affine.gate.records import Records
from replay.publishers.affine.provenance import with_source
from replay.publishers.affine.publisher import AffinePublisher
from replay.publishers.affine.turn import free_checks, identity, native_checks, rollouts
from replay.publishers.affine.turn.announced import recipe_attested
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.report import Check, Report
from replay.store.files import write_bytes

DEEPER = {
    "documents": ("the weights and the model's log-probs: use --depth weights or --depth full",),
    "weights": ("whether the step follows from the batch: use --depth full",),
    "full": (),
}


def audit_turn(publisher: AffinePublisher, epoch: int, options: Options, progress: Progress) -> Report:
    case = TurnInputs(publisher, epoch, publisher.turn(epoch), options, progress)
    records = gather(publisher, epoch, case.turn)
    gate = audit_records(records, excuse_red=True)
    checks, outcome = [*_document_checks(case, records), *gate.checks], Outcome()
    if options.depth != "documents":
        try:
            _audit_checkpoints(case, outcome)
        except InputError as error:
            # A proven fault is worth more to the user than the error that followed it.
            if not any(each.status == "fail" for each in (*checks, *outcome.checks)):
                raise
            outcome.checks.append(skipped("replay.inputs", error))
    checks += outcome.checks
    if outcome.reproduced:
        checks = [_excused(each) if each.id.startswith(("weights.", "master.output")) else each for each in checks]
    sections = {
        "epoch": epoch,
        "depth": options.depth,
        "withheld": case.turn.is_withheld and not options.batch,
        **dict.fromkeys(("replay", "weights", "suspects")),
        **outcome.sections,
        "gate": gate.section,
        "recipe": {name: {"value": each.value, "origin": each.origin} for name, each in case.values.items()},
    }
    unsampled = "that the head sampled these rollouts, and that their rewards are deserved (see `verify grades`)"
    report = Report(
        f"turn {epoch}",
        f"{_scope(case, checks)}. Gate: {gate.scope}",
        tuple(checks),
        (*outcome.summary, *gate.summary),
        (*outcome.not_checked, *DEEPER[options.depth], unsampled, *gate.not_checked),
        sections,
        outcome.reproduced,
    )
    return with_source(report, publisher)


def _excused(check: Check) -> Check:
    """A replay that has the published id says all that a comparison with the published files could."""
    return Check(check.id, check.status, check.detail) if check.status == "skipped" else check


def _scope(case: TurnInputs, checks: list[Check]) -> str:
    ran = {each.id for each in checks if each.status != "skipped"}
    parts = {
        "documents": True,
        "weight bounds": "weights.bounds" in ran,
        "sampled log-probs": "replay.logprobs" in ran and not case.options.replays,
        "replayed loss and gradient": "replay.gradient_norm" in ran,
        "replayed weights": "weights.agreement" in ran,
    }
    scope = ", ".join(part for part, was_checked in parts.items() if was_checked)
    if case.turn.is_withheld and not case.options.batch:
        return "the batch is withheld, so only the turn's own figures"
    return scope + ("" if "weights.bounds" in ran or "weights.agreement" in ran else "; weights not compared")


def _document_checks(case: TurnInputs, gate: Records) -> list[Check]:
    if case.turn.is_free_file:
        files = [free_checks.signature, free_checks.file_hash, free_checks.selection, free_checks.tokens]
    else:
        files = [
            identity.native_signature,
            native_checks.document_hashes,
            native_checks.grades,
            native_checks.selection,
        ]
    counted = [rollouts.batch_hashes, rollouts.records, rollouts.totals, rollouts.plan]
    ruled = [rollouts.lengths, rollouts.reward_values, rollouts.advantages, rollouts.losses, rollouts.step_figures]
    return [
        *(each(case) for each in (identity.identity, identity.candidate_id, *files)),
        recipe_attested(case, gate),
        *(case.hedged(each(case)) for each in (*counted, *ruled)),
    ]


def _audit_checkpoints(case: TurnInputs, outcome: Outcome) -> None:
    if case.options.depth == "full" and case.options.settings.on_gpu:
        from replay.engine.machine import prototype

        prototype(case.options.settings)  # Refuses a missing GPU before anything is downloaded.
    with _auditor_seed(case) as seed, ExitStack() as stack:
        holdings = Holdings(case, stack)
        roles = holdings.wanted()
        require_disk(case, holdings, roles)
        weights = Weights(case, holdings, seed)
        outcome.checks += [file_hashes(holdings, roles), *weights.checks()]
        outcome.sections["inputs"] = {role: checkpoint.id for role, checkpoint in holdings.opened.items()}
        if case.options.depth == "full":
            full = audit_full(weights, stack)
            # The published rewards and losses confirm an assumed value, and only then may the replay accuse.
            confirming = (rollouts.reward_values, rollouts.advantages, rollouts.losses)
            doubt = case.assumption if any(each(case).status != "pass" for each in confirming) else None
            outcome.checks += softened(full.checks, doubt) if doubt else full.checks
            outcome.summary, outcome.not_checked, outcome.reproduced = full.summary, full.not_checked, full.reproduced
            outcome.sections |= full.sections
    if CANDIDATE in holdings.opened and holdings.offers[CANDIDATE]().download_bytes:
        with suppress(OSError, SourceError):  # Saving space must not cost a finished audit.
            case.publisher.site.store.compact_bundle(holdings.opened[CANDIDATE].id, case.turn.head_id)


@contextmanager
def _auditor_seed(case: TurnInputs) -> Iterator[int]:
    """Drawn after the turn was published. It is kept until the audit ends, so that a resumed one uses it too."""
    if case.options.seed is not None or case.options.depth != "full":
        yield case.options.seed or 0
        return
    path = case.publisher.site.store.folder("seeds") / digest(case.turn.data)
    seed = secrets.randbits(48)
    with suppress(OSError, ValueError):
        seed = abs(int(path.read_text()))
    write_bytes(path, str(seed).encode())
    yield seed
    path.unlink(missing_ok=True)
