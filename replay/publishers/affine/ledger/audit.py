"""`verify ledger`: the source's files merged with their archived copies, or one file that is given."""

from pathlib import Path
from typing import Any

from replay import jsontext
from replay.errors import InputError, NotFoundError
from replay.findings import Findings, check
from replay.hashing import sha256
from replay.progress import Progress
from replay.publishers.affine.gate import draws
from replay.publishers.affine.ledger import incidents, lineage, miners, pay, queue, verdicts
from replay.publishers.affine.ledger.history import INDEXES, Epoch, History, describe_span
from replay.publishers.affine.ledger.standing import standing_of
from replay.publishers.affine.provenance import with_source
from replay.publishers.affine.publisher import (
    GATE_INDEX,
    K1,
    LEDGER,
    TURNS,
    AffinePublisher,
    Index,
    read_document,
)
from replay.publishers.affine.source import Source
from replay.report import Report
from replay.sources.site import Fetched
from replay.trust import Basis, accuses

NOT_CHECKED = (
    "the arithmetic of each gate: use `verify gate-reveal`",
    "who was ready at each seal, who is still registered, and what the chain paid: none of it is in these files",
)


def audit_ledger(source: Source, path: Path | None, progress: Progress) -> Report:
    """Audit the source's history. The file at `path`, if given, replaces the source's of its kind."""
    given = Fetched.parse(str(path), jsontext.read_file(path)) if path else None
    publisher = source.beside(path) if path else source.open()
    history = _read_history(publisher, given)
    if not history.epochs:
        raise NotFoundError(_why_empty(publisher, path))

    checks = [
        lineage.check_lineage(history),
        verdicts.check_thresholds(history),
        verdicts.check_agreement(history),
        miners.check_miners(history),
        incidents.check_scores(history),
        incidents.check_gaps(history),
        queue.check_one_turn_each(history),
        queue.check_order(history),
        pay.check_payees(history),
        pay.check_shares(history),
        incidents.check_reveals(history, progress),
    ]
    if publisher and not path:
        checks.append(_check_files(history, publisher))
    if given and not accuses(checks):
        # A proven fault is worth more to the user than a malformed field beside it.
        index = _recognise_index(given)
        for document in (history.files[index], *history.files[index].rows(index.kind, index.rows)):
            document.require_well_formed()

    # After the checks, which leave their notes on the epochs.
    timeline = [_timeline_row(epoch) for epoch in history.turns]
    report = Report(
        subject="ledger",
        scope=f"the publisher's own records of {describe_span(history.epochs.values())}, held against each other",
        checks=tuple(checks),
        summary=(_tally(history.turns),),
        not_checked=NOT_CHECKED,
        sections={
            "timeline": timeline,
            "standing": standing_of(history),
            "coverage": {index.link: history.epochs_in(index) for index in INDEXES},
            "inputs": {given.name: sha256(given.raw)} if given else {},
        },
    )
    return with_source(report, publisher) if publisher else report


def _read_history(publisher: AffinePublisher | None, given: Fetched | None) -> History:
    rows = {index: publisher.all_rows(index) if publisher else [] for index in INDEXES}
    files = {}
    if publisher:
        for index in INDEXES:
            file = publisher.rolling(index.kind, index.link)
            if file:
                files[index] = file
    if given:
        index = _recognise_index(given)
        files[index] = read_document(index.kind, given)
        rows[index] = [row for row in files[index].rows(index.kind, index.rows) if row.hint(index.key) is not None]
    return History.of(rows, files, publisher)


def _recognise_index(file: Fetched) -> Index:
    """Which of the site's files this is, by its content."""
    data = file.data if isinstance(file.data, dict) else {}
    if "turns" in data:
        return TURNS if "schema" in data and "payees" not in data else K1
    if "entries" in data:
        return GATE_INDEX if data.get("version") == draws.VERSION else LEDGER
    raise InputError(f"{file.name}: has neither entries nor turns; give a gate.json or a k1.json")


def _why_empty(publisher: AffinePublisher | None, path: Path | None) -> str:
    reason = None
    if publisher:
        moved_on = publisher.moved_on  # Reading the manifest for it may add to what is unreadable.
        reason = next(iter(publisher.unreadable.values()), moved_on)
    return reason or f"{path or 'the source'}: no gate.json or k1.json with a row in it, and no round; check it"


@check("ledger.files", advice=True)
def _check_files(found: Findings, history: History, publisher: AffinePublisher) -> str:
    """A source cannot pass without both gate.json and k1.json."""
    for index in (LEDGER, K1):
        if index not in history.files or index.link in publisher.unreadable:
            found.note(Basis.UNREAD, publisher.unreadable.get(index.link, f"{index.link} is missing"))
    return f"{LEDGER.link} and {K1.link} were read"


def _timeline_row(epoch: Epoch) -> dict[str, Any]:
    return {
        "epoch": epoch.number,
        "uid": epoch.in_index(K1, "uid"),
        "decision": epoch.verdict,
        "z": epoch.get("z"),
        "cap": epoch.get("c_cap_rate"),
        "head": epoch.get("head"),
        "candidate": epoch.get("candidate"),
        "note": ", ".join(epoch.notes),
    }


def _tally(turns: list[Epoch]) -> str:
    greens = sum(epoch.verdict == "green" for epoch in turns)
    reds = sum(epoch.verdict == "red" for epoch in turns)
    heads = {epoch.get("head") for epoch in turns if epoch.get("head")}
    return f"{greens:,} GREEN and {reds:,} RED, on {len(heads):,} heads."
