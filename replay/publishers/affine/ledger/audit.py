"""`verify ledger`: the source's files merged with their archived copies, or one file that the user gives."""

from pathlib import Path

from replay import jsontext
from replay.document import Document
from replay.errors import InputError, NotFoundError
from replay.hashing import sha256
from replay.progress import Progress
from replay.publishers.affine import real_run
from replay.publishers.affine.ledger import pay, verdicts
from replay.publishers.affine.ledger.history import READ, History, covering
from replay.publishers.affine.ledger.lineage import lineage
from replay.publishers.affine.provenance import with_source
from replay.publishers.affine.publisher import GATE_INDEX, K1, LEDGER, LORA_SCHEMA, TURNS, Index
from replay.publishers.affine.source import Source
from replay.report import Check, Report
from replay.sources.site import Fetched

NOT_CHECKED = (
    "the arithmetic of each gate: use `verify gate-reveal`",
    "who was ready at each seal, who is still registered, and what the chain paid: none of it is in these files",
)


def _kind_of(file: Fetched) -> Index:
    data = file.data if isinstance(file.data, dict) else {}
    if data.get("schema") == LORA_SCHEMA:
        last = f"the last epoch that is: about {real_run.LAST_KNOWN_EPOCH}"
        raise InputError(f"{file.name}: of the LoRA protocol ({LORA_SCHEMA}), not supported yet; {last}")
    if "turns" in data:
        return TURNS if "schema" in data and "payees" not in data else K1
    if "entries" in data:
        return GATE_INDEX if data.get("version") == "sn120-promotion-gate-v1" else LEDGER
    raise InputError(f"{file.name}: has neither entries nor turns; give a gate.json or a k1.json")


def _read(source: Source, path: Path | None, inputs: dict[str, str]) -> History:
    given = Fetched.parse(str(path), jsontext.read_file(path)) if path else None
    publisher = source.beside(path) if path else source.open()
    rows = {index: publisher.all_rows(index) if publisher else [] for index in READ}
    files = {index: file for index in READ if publisher and (file := publisher.rolling(index.kind, index.link))}
    if given:
        index, inputs[given.name] = _kind_of(given), sha256(given.raw)
        files[index] = Document.of(index.kind, given)
        rows[index] = files[index].rows(index.kind, index.rows)
    if not any(rows.values()):
        reason = next(iter(publisher.unreadable.values()), publisher.moved_on) if publisher else None
        raise NotFoundError(reason or f"{path or 'the source'}: no gate.json or k1.json with a row in it; check it")
    return History.of(rows, files, publisher)


def audit_ledger(source: Source, path: Path | None, progress: Progress) -> Report:
    inputs: dict[str, str] = {}
    history = _read(source, path, inputs)
    simple = (lineage, verdicts.thresholds, verdicts.agreement, verdicts.scores, verdicts.gaps)
    paid = (pay.one_turn_each, pay.queue_order, pay.payees, pay.shares)
    checks = [*(each(history) for each in (*simple, *paid)), verdicts.reveals(history, progress)]
    publisher = history.publisher
    for index in (LEDGER, K1) if publisher and not path else ():
        if publisher and (index not in history.files or index.link in publisher.unreadable):
            checks.append(
                Check("ledger.files", "skipped", publisher.unreadable.get(index.link, f"{index.link} is missing"), True)
            )
    timeline = [
        {"epoch": epoch.number, "uid": epoch.of(K1, "uid"), "decision": epoch.verdict, "z": epoch.get("z")}
        | {"cap": epoch.get("c_cap_rate"), "head": epoch.get("head"), "candidate": epoch.get("candidate")}
        | {"note": ", ".join(epoch.notes)}
        for epoch in history.turns
    ]
    greens, reds = (sum(row["decision"] == colour for row in timeline) for colour in ("green", "red"))
    coverage = {index.link: sorted(e.number for e in history.epochs.values() if index in e.rows) for index in READ}
    report = Report(
        "ledger",
        f"the publisher's own records of {covering(history.epochs.values())}, held against each other",
        tuple(checks),
        (f"{greens:,} GREEN and {reds:,} RED, on {len({row['head'] for row in timeline if row['head']}):,} heads.",),
        NOT_CHECKED,
        {"timeline": timeline, "coverage": coverage, "inputs": inputs},
    )
    return with_source(report, publisher) if publisher else report
