"""Each verdict against the other files that repeat it, and against its own thresholds."""

from replay.findings import Findings, check
from replay.paired import Thresholds
from replay.publishers.affine import real_run
from replay.publishers.affine.gate import claims
from replay.publishers.affine.gate.withheld import missed_thresholds, require_same_figures, require_verdict_fits_figures
from replay.publishers.affine.ledger.history import Epoch, History, describe_span, warn_of
from replay.publishers.affine.publisher import K1, LEDGER
from replay.trust import Basis, basis_of_difference, nothing_to_check

_OUTCOMES = ("head", "candidate", "decision")


@check("ledger.agreement")
def check_agreement(found: Findings, history: History) -> str:
    """The files say the same of each turn, and gate.json's counts are those of its entries."""
    for epoch in history.turns:
        _compare_rows(found, epoch)
    overridden = [epoch for epoch in history.turns if epoch.is_overridden]
    explanation = "the operator replaced the verdict for pay, which the ledger does not show"
    warn_of(found, overridden, note="overridden", explanation=explanation)
    rerun = [epoch for epoch in history.epochs.values() if epoch.records.other_runs]
    warn_of(found, rerun, note="run twice", explanation="run twice; the superseded run is not compared")

    ledger = history.files.get(LEDGER)
    if ledger and not ledger.faults:
        entries = [entry.data for entry in ledger.each("entries") if isinstance(entry.data, dict)]
        found.optional(ledger, "counts.total", len(entries))
        for verdict in ("promoted", "rejected"):
            found.optional(ledger, f"counts.{verdict}", sum(entry.get("verdict") == verdict for entry in entries))

    repeated = [epoch for epoch in history.turns if any(epoch.records.count_files_stating(n) > 1 for n in _OUTCOMES)]
    if not repeated:
        raise nothing_to_check("no epoch appears in two files")
    return f"the files agree on {describe_span(repeated)}"


def _compare_rows(found: Findings, epoch: Epoch) -> None:
    records = epoch.records
    for claim in records.claims:
        claim.note_unread(found)
    records.require_agreement(found, (*_OUTCOMES, "h_pass", "c_pass"))
    require_same_figures(found, records)


@check("ledger.verdicts")
def check_thresholds(found: Findings, history: History) -> str:
    """Each verdict follows from the figures and thresholds of its entry in gate.json."""
    entered = [epoch for epoch in history.turns if LEDGER in epoch.rows]
    tested = [epoch for epoch in entered if _inspect_entry(found, epoch)]
    if entered:
        _note_greens_without_entry(found, history)

    timed_out = [epoch for epoch in history.turns if _timed_out(epoch)]
    explanation = "promoted without a verdict when the gate timed out, which earns nothing"
    warn_of(found, timed_out, note="timeout", explanation=explanation)

    # A file given alone, with no thresholds of its own, is taken to be the real run's.
    our_table_applies = history.publisher.is_real_run() if history.publisher else not tested
    if our_table_applies:
        for epoch in history.turns:
            _compare_with_our_table(found, epoch)

    if not tested:
        reason = "only gate.json states each verdict's thresholds, and it was not read"
        raise nothing_to_check("no entry of gate.json states its thresholds" if entered else reason)
    return f"each verdict follows from its own figures and thresholds, over {describe_span(tested)}"


def _note_greens_without_entry(found: Findings, history: History) -> None:
    for epoch in history.turns:
        # The operator may pay for a turn that the gate never decided, but some other file then knows of it.
        is_regated = epoch.is_overridden and len(epoch.rows) > 1
        if LEDGER not in epoch.rows and epoch.verdict == "green" and not is_regated:
            found.note(Basis.UNREAD, f"epoch {epoch.number} is GREEN, but gate.json has no entry with its thresholds")


def _inspect_entry(found: Findings, epoch: Epoch) -> bool:
    """Returns whether the entry had a score and thresholds to hold its verdict against."""
    entry = epoch.rows[LEDGER]
    records = epoch.records
    z = records.first("z")
    states_thresholds = any("z_min" in claim.paths for claim in records.claims)
    in_entry = Findings()
    with in_entry.allow_missing():
        if states_thresholds and (records.first("decision") or not entry.has("decision")):
            require_verdict_fits_figures(in_entry, records)
        if records.first("decision") == "green":
            records.required("z")
            if not states_thresholds and z <= 0:
                in_entry.note(Basis.INFERENCE, f"GREEN with z = {z:.2f}, though a round needs a gain")
    with in_entry.allow_missing():
        if entry.get("verdict") == "promoted" and entry["decision"] == "red" and not _may_be_promoted(epoch):
            # A timeout that the entry leaves unsaid would explain it.
            basis = basis_of_difference(in_summary=True, is_outcome=True, is_stale=entry.is_stale)
            is_explicit = "applied" in entry.data or epoch.in_index(K1, "verdict") == "red"
            in_entry.field(entry, "decision", "green", basis=basis if is_explicit else Basis.UNEXPLAINED)
    found.take(in_entry, f"epoch {epoch.number}: ")
    return states_thresholds and z is not None and records.first("decision") is not None


def _may_be_promoted(epoch: Epoch) -> bool:
    return _timed_out(epoch) or epoch.is_overridden


def _timed_out(epoch: Epoch) -> bool:
    return "timeout-promote" in (epoch.in_index(K1, "verdict"), epoch.in_index(LEDGER, "applied"))


def _compare_with_our_table(found: Findings, epoch: Epoch) -> None:
    """Warn of a GREEN that misses the thresholds we know for its epoch."""
    if epoch.verdict != "green" or epoch.is_overridden or epoch.get("z") is None:
        return
    table = real_run.values_at(epoch.number)
    if any(name not in table for name in claims.THRESHOLDS):
        return
    thresholds = Thresholds(**{name: table[name] for name in claims.THRESHOLDS})
    missed = missed_thresholds(epoch.records, thresholds, leniency=1)
    if missed:
        explanation = f"GREEN with {'; '.join(missed)} by {real_run.TABLE}"
        warn_of(found, [epoch], note="over our limits", explanation=explanation)
