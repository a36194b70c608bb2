"""`verify gate-reveal`: finding a decision's files, and choosing the audit of its era."""

from dataclasses import replace
from pathlib import Path

from replay import jsontext
from replay.document import Document
from replay.errors import InputError, MissingFieldError, NotFoundError, RefusedError, ReplayError, UnknownRecipeError
from replay.explain.defeat import heeding_checks
from replay.findings import Findings, check
from replay.hashing import is_sha256, sha256
from replay.publishers.affine.attestation import attest, self_declared
from replay.publishers.affine.defeat.greens import beside_greens
from replay.publishers.affine.defeat.sections import sections_of_gate
from replay.publishers.affine.gate import claims, rounds
from replay.publishers.affine.gate.claims import Claim
from replay.publishers.affine.gate.era_c import audit_era_c
from replay.publishers.affine.gate.era_d import audit_era_d
from replay.publishers.affine.gate.eras_a_b import audit_eras_a_b
from replay.publishers.affine.gate.records import GateAudit, Records
from replay.publishers.affine.gate.runs import one_run
from replay.publishers.affine.gate.sample_checks import reveal_seed_checks
from replay.publishers.affine.gate.withheld import audit_withheld
from replay.publishers.affine.provenance import with_source
from replay.publishers.affine.publisher import GATE_INDEX, REVEALS, AffinePublisher, read_document, reveal_link
from replay.publishers.affine.source import Source
from replay.publishers.affine.turn.lookup import audit_chosen_turn
from replay.publishers.affine.turn.recipe import Stated
from replay.publishers.affine.turn.record import Turn, epoch_number
from replay.publishers.miner import NamedMiner
from replay.report import Report
from replay.sources.site import Fetched
from replay.trust import Basis, CannotRunError, Excuse, accuses
from replay.wording import brief


def audit_target(
    target: str, source: Source, block_hash: str | None = None, miner: NamedMiner = NamedMiner()
) -> Report:
    """Audit what the user named: an epoch, `latest`, or the path of a file."""
    path = Path(target).expanduser()
    is_epoch = target.strip().lower() == "latest" or epoch_number(target) is not None
    if not is_epoch and (path.exists() or "." in target or "/" in target):
        if miner.is_named:
            raise InputError(f"{miner.flag}: a file names its own turn; leave out the file or the flag")
        report = source.judge(lambda site: _audit_file(path, site.beside(path), block_hash))
        return beside_greens(report, lambda: source.beside(path))

    def audit(epoch: str) -> Report:
        return source.judge(lambda site: _audit_epoch(site.open(), epoch, block_hash))

    return audit_chosen_turn(source, target, miner, audit)


def _audit_epoch(publisher: AffinePublisher, target: str, block_hash: str | None) -> Report:
    epoch = publisher.resolve(target)
    records = gather(publisher, epoch, publisher.side_turn(epoch))
    if not records.claims:
        publisher.turn(epoch)  # Raises, and says which epochs there are.
    report = _report(records, inputs={}, block_hash=block_hash)
    if not accuses(report.checks):
        for link, reason in publisher.unreadable.items():
            if link.startswith((reveal_link(epoch), "/gate/heldout/r")):
                raise InputError(reason)
    return report


def _audit_file(path: Path, publisher: AffinePublisher | None, block_hash: str | None) -> Report:
    """A reveal, or a round's file, of which the GREEN or else the last turn is audited."""
    fetched = Fetched.parse(str(path), jsontext.read_file(path))
    reveal = None
    round_file = None
    if isinstance(fetched.data, dict) and "round_id" in fetched.data:
        round_file = read_document("round", fetched)
        epoch = rounds.main_epoch(round_file)
    else:
        reveal = read_document("reveal", fetched)
        epoch = reveal["epoch"]
    records = gather(publisher, epoch, publisher.side_turn(epoch) if publisher else None, reveal, round_file)
    return _report(records, inputs={fetched.name: sha256(fetched.raw)}, block_hash=block_hash)


def read_reveal(publisher: AffinePublisher, epoch: int) -> Document | None:
    """A bucket refuses a file that it lacks, so a refusal shows nothing unless the reveal is listed."""
    link = reveal_link(epoch)
    try:
        return publisher.read_of_last_run("reveal", link, epoch, candidate_path="candidate")
    except RefusedError as error:
        if publisher.entries(REVEALS, epoch):
            publisher.unreadable[link] = str(error)
    except NotFoundError:
        pass
    except ReplayError as error:
        publisher.unreadable[link] = str(error)
    return None


def gather(
    publisher: AffinePublisher | None,
    epoch: int,
    turn: Turn | None,
    reveal: Document | None = None,
    round_file: Document | None = None,
) -> Records:
    """Collect what is published of one decision. A file that is given replaces the site's."""
    in_summaries: list[Claim] = []
    if publisher:
        for index, claim_of in claims.CLAIM_OF_ROW.items():
            rows = publisher.entries(index, epoch)
            in_summaries += [claim_of(row) for row in rows if row.hint("status") != "skip"]
        if reveal is None:
            reveal = read_reveal(publisher, epoch)
        if round_file is None and (reveal is None or rounds.is_of_a_round(reveal)):
            round_file = rounds.find_round(publisher, epoch, [reveal, *publisher.entries(GATE_INDEX, epoch)])

    of_reveal = [claims.of_reveal(reveal)] if reveal else []
    of_turn = [claims.of_turn(turn)] if turn else []
    of_rows = [claims.of_round_turn(row) for row in rounds.rows_of(round_file, epoch)] if round_file else []
    stated = [*of_reveal, *of_turn, *of_rows, *in_summaries]
    run = one_run(stated, turn.hint("candidate.id") if turn else None)

    others = set(run.others)
    rows = [claim.document for claim in of_rows if claim not in others]
    records = Records(epoch, publisher, turn, claims=run.claims, other_runs=run.others, round_rows=rows)
    records.is_superseded = run.is_superseded
    records.reveal = reveal if others.isdisjoint(of_reveal) else None
    records.round = round_file if rows or not of_rows else None
    # A turn that was not judged may have been trained on another head than the round's.
    if round_file and rows and not records.was_not_judged:
        place = sum(not claim.document.is_summary for claim in run.claims)
        records.claims.insert(place, claims.of_round(round_file))
    return records


def audit_records(records: Records, red_excuse: Excuse | None = None) -> GateAudit:
    """Run the checks of the decision's era, or those that remain when its grades are not public.

    `red_excuse` is for the audit of a RED turn, where the withheld grades are no part of the main
    question.
    """
    is_red = records.first("decision") == "red"
    why = "RED grades are withheld or deleted" if is_red else "its grades are not published, or not yet"
    reason = f"epoch {records.epoch}: {why}"
    no_grades = CannotRunError(reason, absent=True)
    if is_red and red_excuse:
        no_grades = replace(red_excuse, reason=reason).error()
    try:
        return _audit_by_era(records, no_grades)
    except (UnknownRecipeError, MissingFieldError) as error:
        return audit_withheld(records, CannotRunError(str(error)))


def _audit_by_era(records: Records, no_grades: CannotRunError) -> GateAudit:
    if records.round:
        rows = records.round_rows
        era = rounds.era_of(records.round)
        if rows and era == "D":
            return audit_era_d(records, records.round, no_grades)
        if rows and rows[0].hint("candidate_per_task", rows[0].has("candidate_per_task")):
            return audit_era_c(records, records.round, rows[0])

    if records.reveal is None:
        return audit_withheld(records, no_grades)
    if rounds.is_of_a_round(records.reveal):
        no_round = CannotRunError(
            "the round's file, with block 0 and the run noise, is not published",
            excused=no_grades.excused,
            absent=no_grades.absent,
        )
        return audit_withheld(records, no_round, reveal_seed_checks(records, records.reveal))
    return audit_eras_a_b(records, records.reveal)


def threshold_values(records: Records) -> dict[str, Stated]:
    """The gate's settings as this decision states them, for comparing with what was announced."""
    values = {}
    # In reverse, so that the first claim to state a value wins.
    for claim in reversed(records.claims):
        for name in (*claims.THRESHOLDS, "head"):
            if claim.get(name) is not None and not claim.is_stale:
                values[name] = Stated(claim.get(name), claim.where(name))

    reveal = records.reveal
    if reveal is None or rounds.is_of_a_round(reveal):
        return values
    pool = reveal.hint("pool")
    sample = reveal.hint("sample_indices")
    if pool and sample is not None:
        values["pool"] = Stated(pool, reveal.where("pool"))
        # A sample of the whole pool does not show what size was asked for.
        if len(sample) < pool:
            values["sample_size"] = Stated(len(sample), reveal.where("sample_indices") + " (count)")
    return values


@check("recipe.attested")
def _check_attested(found: Findings, records: Records) -> str:
    witnesses = attest(found, threshold_values(records), records).witnesses
    if not witnesses:
        found.note(Basis.ODDITY, self_declared("the thresholds are", records.epoch))
        return ""
    return f"the thresholds agree with {' and '.join(witnesses)}"


def _parse_block_hash(text: str, records: Records) -> str:
    digits = text.strip().lower().removeprefix("0x")
    if not is_sha256(digits):
        raise InputError(f"--block-hash: {brief(text)!r} is not a block hash; give its 64 hex digits")
    if records.round is None or not records.round.has("block_hash"):
        raise InputError(f"--block-hash: no block seeded the gate of epoch {records.epoch}; leave the flag out")
    return f"0x{digits}"


def _report(records: Records, inputs: dict[str, str], block_hash: str | None) -> Report:
    if block_hash is not None:
        records.block_hash = _parse_block_hash(block_hash, records)
    audit = audit_records(records)
    report = Report(
        subject=f"gate of epoch {records.epoch}",
        scope=audit.scope,
        checks=(*audit.checks, _check_attested(records)),
        summary=tuple(audit.summary),
        not_checked=audit.not_checked,
        sections={"epoch": records.epoch, "gate": audit.section, "inputs": inputs} | sections_of_gate(records, audit),
    )
    report = heeding_checks(report)
    if not accuses(report.checks):
        # A proven fault is worth more to the user than a malformed field beside it.
        for file in filter(None, (records.reveal, records.round)):
            file.require_well_formed()
    return with_source(report, records.publisher) if records.publisher else report
