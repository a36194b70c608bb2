"""Finding a decision's files, and choosing the audit of its era."""

from contextlib import suppress
from pathlib import Path

from replay import jsontext
from replay.document import Document
from replay.errors import InputError, NotFoundError, UnknownRecipeError
from replay.findings import CannotRunError, Findings, check
from replay.hashing import is_sha256, sha256
from replay.publishers.affine.attestation import attest, self_declared
from replay.publishers.affine.gate import claims, rounds, sampled
from replay.publishers.affine.gate.drawn import audit_drawn
from replay.publishers.affine.gate.heldout import audit_heldout
from replay.publishers.affine.gate.records import GateAudit, Records
from replay.publishers.affine.gate.withheld import audit_withheld
from replay.publishers.affine.provenance import with_source
from replay.publishers.affine.publisher import GATE_INDEX, LEDGER, AffinePublisher, reveal_link
from replay.publishers.affine.source import Source
from replay.publishers.affine.turn.recipe import Stated
from replay.publishers.affine.turn.record import Turn, epoch_number
from replay.report import Report
from replay.sources.site import Fetched
from replay.wording import brief


def gather(
    publisher: AffinePublisher | None,
    epoch: int,
    turn: Turn | None,
    reveal: Document | None = None,
    round_file: Document | None = None,
) -> Records:
    records = Records(epoch, publisher, turn, reveal, round_file)
    indexed, ledgered = (publisher.entry(index, epoch) if publisher else None for index in (GATE_INDEX, LEDGER))
    if publisher and reveal is None:
        with suppress(NotFoundError):
            records.reveal = publisher.read("reveal", reveal_link(epoch))
    if publisher and round_file is None and (records.reveal is None or rounds.is_of_a_round(records.reveal)):
        records.round = rounds.find_round(publisher, epoch, [records.reveal, indexed])
    rows = rounds.rows_of(records.round, epoch) if records.round else []
    sources = (
        (claims.of_reveal, records.reveal),
        (claims.of_turn, turn),
        *((claims.of_round_turn, row) for row in rows),
        (claims.of_round, records.round if rows else None),
        (claims.of_gate_index, indexed),
        (claims.of_ledger, ledgered),
    )
    records.claims = [claim_of(document) for claim_of, document in sources if document]
    if any(claim.was_not_judged for claim in records.claims):
        # Such as a turn trained on another head than the round's.
        records.claims = [claim for claim in records.claims if claim.document is not records.round]
    return records


def audit_records(records: Records, *, excuse_red: bool = False) -> GateAudit:
    """`excuse_red` is for a turn's audit, where a RED's withheld grades are no part of the main question."""
    is_red, reveal, file = records.first("decision") == "red", records.reveal, records.round
    why = "RED grades are withheld or deleted" if is_red else "its grades are not published, or not yet"
    absence = CannotRunError(f"epoch {records.epoch}: {why}", excused=is_red and excuse_red)
    try:
        rows = rounds.rows_of(file, records.epoch) if file else []
        if file and rounds.era_of(file) == "D" and rows:
            return audit_drawn(records, file, absence)
        if file and rows and rows[0].get("candidate_per_task"):
            return audit_heldout(records, file, rows[0])
        if reveal and rounds.is_of_a_round(reveal):
            absence = CannotRunError(
                "the round's file, with block 0 and the run noise, is not published", excused=absence.excused
            )
            return audit_withheld(records, absence, sampled.seed_checks(records, reveal))
        if reveal:
            return sampled.audit_sampled(records, reveal)
    except UnknownRecipeError as error:
        absence = CannotRunError(str(error))
    return audit_withheld(records, absence)


def threshold_values(records: Records) -> dict[str, Stated]:
    values = {
        name: Stated(claim.get(name), claim.where(name))
        for claim in reversed(records.claims)
        for name in (*claims.THRESHOLDS, "head")
        if claim.get(name) is not None
    }
    reveal = records.reveal
    if reveal and not rounds.is_of_a_round(reveal) and reveal.get("pool") and reveal.get("sample_indices") is not None:
        values["pool"] = Stated(reveal["pool"], reveal.where("pool"))
        if len(reveal["sample_indices"]) < reveal["pool"]:
            values["sample_size"] = Stated(len(reveal["sample_indices"]), reveal.where("sample_indices") + " (count)")
    return values


@check("recipe.attested")
def _thresholds_attested(found: Findings, records: Records) -> str:
    run_id = records.turn.run_id if records.turn else None
    witnesses = attest(found, threshold_values(records), records.publisher, records.epoch, run_id)
    if not witnesses:
        found.warnings.append(self_declared("the thresholds are", records.epoch))
    return f"the thresholds agree with {' and '.join(witnesses)}"


def _report(records: Records, inputs: dict[str, str], block_hash: str | None) -> Report:
    if block_hash is not None:
        digits = block_hash.strip().lower().removeprefix("0x")
        if not is_sha256(digits):
            raise InputError(f"--block-hash: {brief(block_hash)!r} is not a block hash; give its 64 hex digits")
        if records.round is None or records.round.get("block_hash") is None:
            raise InputError(f"--block-hash: no block seeded the gate of epoch {records.epoch}; leave the flag out")
        records.block_hash = f"0x{digits}"
    audit = audit_records(records)
    report = Report(
        f"gate of epoch {records.epoch}",
        audit.scope,
        (*audit.checks, _thresholds_attested(records)),
        tuple(audit.summary),
        audit.not_checked,
        {"epoch": records.epoch, "gate": audit.section, "inputs": inputs},
    )
    return with_source(report, records.publisher) if records.publisher else report


def _turn_if_any(publisher: AffinePublisher | None, epoch: int) -> Turn | None:
    with suppress(NotFoundError):
        return publisher.turn(epoch) if publisher else None
    return None


def audit_epoch(publisher: AffinePublisher, epoch: int, block_hash: str | None = None) -> Report:
    records = gather(publisher, epoch, _turn_if_any(publisher, epoch))
    if not records.claims:
        publisher.turn(epoch)  # Raises, and says which epochs there are.
    return _report(records, {}, block_hash)


def audit_file(path: Path, publisher: AffinePublisher | None, block_hash: str | None = None) -> Report:
    """A reveal, or a round's file, of which the GREEN or else the last turn is audited."""
    fetched = Fetched.parse(str(path), jsontext.read_file(path))
    if isinstance(fetched.data, dict) and "round_id" in fetched.data:
        reveal, file = None, Document.of("round", fetched)
        epoch = rounds.main_epoch(file)
    else:
        reveal, file = Document.of("reveal", fetched), None
        epoch = reveal["epoch"]
    records = gather(publisher, epoch, _turn_if_any(publisher, epoch), reveal, file)
    return _report(records, {fetched.name: sha256(fetched.raw)}, block_hash)


def audit_target(target: str, source: Source, block_hash: str | None = None) -> Report:
    path = Path(target).expanduser()
    is_epoch = target.strip().lower() == "latest" or epoch_number(target) is not None
    if not is_epoch and (path.exists() or "." in target or "/" in target):
        return audit_file(path, source.beside(path), block_hash)
    publisher = source.open()
    return audit_epoch(publisher, publisher.resolve(target), block_hash)
