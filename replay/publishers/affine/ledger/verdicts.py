"""Each verdict against the other files that repeat it, and against its own thresholds."""

from replay.findings import Findings, check
from replay.paired import Thresholds
from replay.publishers.affine import real_run
from replay.publishers.affine.gate import claims
from replay.publishers.affine.gate.withheld import missed_thresholds, require_verdict_fits_figures
from replay.publishers.affine.ledger.history import Epoch, History, describe_span, warn_of
from replay.publishers.affine.publisher import K1, LEDGER
from replay.trust import DOUBTING, Basis, CannotRunError

_REPEATED_VALUES = ("head", "candidate", "decision", "z", "n", "c_cap_rate", "h_pass", "c_pass")


@check("ledger.agreement")
def check_agreement(found: Findings, history: History) -> str:
    """The files say the same of each turn, and gate.json's counts are those of its entries."""
    for epoch in history.turns:
        _compare_rows(found, epoch)
    overridden = [epoch for epoch in history.turns if epoch.is_overridden]
    explanation = "the operator replaced the verdict for pay, which the ledger does not show"
    warn_of(found, overridden, note="overridden", explanation=explanation)

    ledger = history.files.get(LEDGER)
    if ledger:
        entries = ledger.each("entries")
        found.optional(ledger, "counts.total", len(entries))
        for verdict in ("promoted", "rejected"):
            tally = sum(entry.get("verdict") == verdict for entry in entries)
            found.optional(ledger, f"counts.{verdict}", tally, basis=Basis.ODDITY)

    repeated = [epoch for epoch in history.turns if len(epoch.rows) > 1]
    if not repeated:
        raise CannotRunError("no epoch appears in two files", excused=True)
    return f"the files agree on {describe_span(repeated)}"


def _compare_rows(found: Findings, epoch: Epoch) -> None:
    epoch.records.require_agreement(found, _REPEATED_VALUES)
    # In a round, an earlier file may hold the secret's commitment and a later one the draw's.
    if not epoch.get("heldout_round"):
        epoch.records.require_agreement(found, ("commitment",))
    is_decided_in_k1 = epoch.in_index(K1, "verdict") in ("green", "red")
    if epoch.get("decision") and is_decided_in_k1 and not epoch.is_overridden:
        found.field(epoch.rows[K1], "verdict", epoch.get("decision"))


@check("ledger.verdicts")
def check_thresholds(found: Findings, history: History) -> str:
    """Each verdict follows from the figures and thresholds of its entry in gate.json."""
    entered = [epoch for epoch in history.turns if LEDGER in epoch.rows]
    for epoch in entered:
        _inspect_entry(found, epoch)
    if entered:
        for epoch in history.turns:
            if LEDGER not in epoch.rows and epoch.verdict == "green" and not epoch.is_overridden:
                found.note(
                    Basis.UNREAD, f"epoch {epoch.number} is GREEN, but gate.json has no entry with its thresholds"
                )

    timed_out = [epoch for epoch in history.turns if _timed_out(epoch)]
    explanation = "promoted without a verdict when the gate timed out, which earns nothing"
    warn_of(found, timed_out, note="timeout", explanation=explanation)

    # A file given alone, with no thresholds of its own, is taken to be the real run's.
    our_table_applies = history.publisher.is_real_run() if history.publisher else not entered
    if our_table_applies:
        for epoch in history.turns:
            _compare_with_our_table(found, epoch)

    if not entered and not found.texts(Basis.ODDITY):
        reason = "only gate.json states each verdict's thresholds, and it was not read"
        raise CannotRunError(reason, excused=True)
    return f"each verdict follows from its own figures and thresholds, over {describe_span(entered)}"


def _inspect_entry(found: Findings, epoch: Epoch) -> None:
    entry = epoch.rows[LEDGER]
    in_entry = Findings()
    with in_entry.allow_missing():
        require_verdict_fits_figures(in_entry, epoch.records)
        if entry.get("decision") == "green" and entry.get("z") is None:
            in_entry.note(Basis.UNREAD, f"{entry.where('z')} is missing")
    if entry.get("verdict") == "promoted" and entry.get("applied") != "timeout-promote":
        in_entry.field(entry, "decision", "green")

    found.note(Basis.RECORD, *[f"epoch {epoch.number}: {text}" for text in in_entry.contradictions])
    found.note(Basis.INFERENCE, *[f"epoch {epoch.number}: {text}" for text in in_entry.texts(*DOUBTING)])
    found.note(Basis.UNREAD, *in_entry.texts(Basis.UNREAD))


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
    missed = missed_thresholds(epoch.records, thresholds)
    if missed:
        explanation = f"GREEN with {'; '.join(missed)} by {real_run.TABLE}"
        warn_of(found, [epoch], note="over our limits", explanation=explanation)
