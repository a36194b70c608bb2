"""Finding a decision's files, and choosing the audit of its era."""

from contextlib import suppress
from pathlib import Path

from replay import jsontext
from replay.audits.attestation import attest, self_declared
from replay.audits.findings import CannotRunError, Findings, check
from replay.audits.gate.records import GateAudit, Records
from replay.audits.gate.sampled import audit_sampled
from replay.audits.gate.withheld import audit_withheld
from replay.audits.reporting import with_source
from replay.errors import NotFoundError, UnknownRecipeError
from replay.hashing import sha256
from replay.protocols.affine import claims
from replay.protocols.affine.publisher import GATE_INDEX, LEDGER, Publisher, reveal_link
from replay.protocols.affine.recipe import Stated
from replay.protocols.affine.turn import Turn
from replay.protocols.document import Document
from replay.report import Report
from replay.sources.site import Fetched


def gather(publisher: Publisher | None, epoch: int, turn: Turn | None, reveal: Document | None = None) -> Records:
    records = Records(epoch, publisher, turn, reveal)
    if publisher and reveal is None:
        with suppress(NotFoundError):
            records.reveal = publisher.read("reveal", reveal_link(epoch))
    indexed, ledgered = (publisher.entry(index, epoch) if publisher else None for index in (GATE_INDEX, LEDGER))
    sources = (
        (claims.of_reveal, records.reveal),
        (claims.of_turn, turn),
        (claims.of_gate_index, indexed),
        (claims.of_ledger, ledgered),
    )
    records.claims = [claim_of(document) for claim_of, document in sources if document]
    return records


def audit_records(records: Records, *, excuse_red: bool = False) -> GateAudit:
    """`excuse_red` is for a turn's audit, where a RED's withheld grades are no part of the main question."""
    is_red = records.first("decision") == "red"
    try:
        if records.reveal:
            return audit_sampled(records, records.reveal)
    except UnknownRecipeError as error:
        return audit_withheld(records, CannotRunError(str(error)))
    why = "RED grades are withheld or deleted" if is_red else "its reveal is not published, or not yet"
    return audit_withheld(records, CannotRunError(f"epoch {records.epoch}: {why}", excused=is_red and excuse_red))


def threshold_values(records: Records) -> dict[str, Stated]:
    values = {
        name: Stated(claim.get(name), claim.where(name))
        for claim in reversed(records.claims)
        for name in (*claims.THRESHOLDS, "head")
        if claim.get(name) is not None
    }
    reveal = records.reveal
    if reveal and not records.round and reveal.get("pool") and reveal.get("sample_indices") is not None:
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


def _report(records: Records, inputs: dict[str, str]) -> Report:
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


def _turn_if_any(publisher: Publisher | None, epoch: int) -> Turn | None:
    with suppress(NotFoundError):
        return publisher.turn(epoch) if publisher else None
    return None


def audit_epoch(publisher: Publisher, epoch: int) -> Report:
    records = gather(publisher, epoch, _turn_if_any(publisher, epoch))
    if not records.claims:
        publisher.turn(epoch)  # Raises, and says which epochs there are.
    return _report(records, {})


def audit_file(path: Path, publisher: Publisher | None) -> Report:
    fetched = Fetched.parse(str(path), jsontext.read_file(path))
    reveal = Document.of("reveal", fetched)
    records = gather(publisher, reveal["epoch"], _turn_if_any(publisher, reveal["epoch"]), reveal)
    return _report(records, {fetched.name: sha256(fetched.raw)})
