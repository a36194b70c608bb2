"""Each verdict against the other files and its own thresholds, and the incidents that scores can show."""

from itertools import pairwise

from replay.errors import NotFoundError, ReplayError
from replay.findings import CannotRunError, Findings, check
from replay.hashing import digest
from replay.paired import Thresholds
from replay.progress import Progress
from replay.publishers.affine import real_run
from replay.publishers.affine.gate import claims
from replay.publishers.affine.gate.withheld import missed_thresholds, require_verdict_fits_figures
from replay.publishers.affine.ledger.history import Epoch, History, covering
from replay.publishers.affine.publisher import K1, LEDGER, REVEALS, reveal_link
from replay.wording import count, join_truncated

_SHARED = ("head", "candidate", "decision", "z", "n", "c_cap_rate", "h_pass", "c_pass")
HEAD_RATE_JUMP = 0.15


def warn_of(found: Findings, epochs: list[Epoch], note: str, explanation: str) -> None:
    for epoch in epochs:
        epoch.notes.append(note)
    if epochs:
        found.warnings.append(
            f"{'epochs' if len(epochs) > 1 else 'epoch'} {join_truncated((e.number for e in epochs), 8)}: {explanation}"
        )


@check("ledger.agreement")
def agreement(found: Findings, history: History) -> str:
    for epoch in history.turns:
        epoch.records.require_equal(found, {name: epoch.get(name) for name in _SHARED})
        if not epoch.get("heldout_round"):
            epoch.records.require_equal(found, {"commitment": epoch.get("commitment")})
        if epoch.get("decision") and epoch.of(K1, "verdict") in ("green", "red") and not epoch.is_overridden:
            found.field(epoch.rows[K1], "verdict", epoch.get("decision"))
    overridden = [epoch for epoch in history.turns if epoch.is_overridden]
    warn_of(
        found, overridden, "overridden", "the operator replaced the verdict for pay, which the ledger does not show"
    )
    if ledger := history.files.get(LEDGER):
        entries = ledger.each("entries")
        found.optional(ledger, "counts.total", len(entries))
        for verdict in ("promoted", "rejected"):
            tally = sum(entry.get("verdict") == verdict for entry in entries)
            found.optional(ledger, f"counts.{verdict}", tally, into=found.warnings)
    shared = [epoch for epoch in history.turns if len(epoch.rows) > 1]
    if not shared:
        raise CannotRunError("no epoch appears in two files", excused=True)
    return f"the files agree on {covering(shared)}"


def _by_our_table(epoch: Epoch) -> list[str]:
    table = real_run.values_at(epoch.number)
    if any(name not in table for name in claims.THRESHOLDS) or epoch.get("z") is None or epoch.is_overridden:
        return []
    thresholds = Thresholds(*(table[name] for name in claims.THRESHOLDS))
    return missed_thresholds(epoch.records, thresholds)


@check("ledger.verdicts")
def thresholds(found: Findings, history: History) -> str:
    own = [epoch for epoch in history.turns if LEDGER in epoch.rows]
    for epoch in own:
        local, entry = Findings(), epoch.rows[LEDGER]
        with local.allow_missing():
            require_verdict_fits_figures(local, epoch.records)
            if entry.get("decision") == "green" and entry.get("z") is None:
                local.gaps.append(f"{entry.where('z')} is missing")
        if entry.get("verdict") == "promoted" and entry.get("applied") != "timeout-promote":
            local.field(entry, "decision", "green")
        found.failures += [f"epoch {epoch.number}: {text}" for text in local.failures]
        found.doubts += [f"epoch {epoch.number}: {text}" for text in local.doubts]
        found.gaps += local.gaps
    for epoch in history.turns if own else ():
        if LEDGER not in epoch.rows and epoch.verdict == "green" and not epoch.is_overridden:
            found.gaps.append(f"epoch {epoch.number} is GREEN, but gate.json has no entry with its thresholds")
    timed_out = [e for e in history.turns if "timeout-promote" in (e.of(K1, "verdict"), e.of(LEDGER, "applied"))]
    warn_of(found, timed_out, "timeout", "promoted without a verdict when the gate timed out, which earns nothing")
    tabled = (history.publisher is None and not own) or (
        history.publisher is not None and history.publisher.is_real_run()
    )
    for epoch in history.turns if tabled else ():
        if epoch.verdict == "green" and (missed := _by_our_table(epoch)):
            warn_of(found, [epoch], "over our limits", f"GREEN with {'; '.join(missed)} by {real_run.TABLE}")
    if not own and not found.warnings:
        raise CannotRunError("only gate.json states each verdict's thresholds, and it was not read", excused=True)
    return f"each verdict follows from its own figures and thresholds, over {covering(own)}"


@check("ledger.scores")
def scores(found: Findings, history: History) -> str:
    turns = history.turns
    if not any(epoch.verdict for epoch in turns):
        raise CannotRunError("no row has a verdict")
    same = [epoch for epoch in turns if epoch.get("candidate") and epoch.get("candidate") == epoch.get("head")]
    warn_of(found, same, "candidate is the head", "the candidate equals the head, so its score is pure noise")
    scored = [epoch for epoch in turns if epoch.get("h_pass") is not None]
    broken = [epoch for epoch in scored if epoch.get("h_pass") == 0]
    sound = [epoch for epoch in scored if epoch.get("h_pass")]
    broken += [
        b for a, b in pairwise(sound) if a.get("h_pass") - b.get("h_pass") > HEAD_RATE_JUMP and b.verdict == "green"
    ]
    broken += [
        epoch for epoch in turns if abs(epoch.get("z") or 0) > 10 and epoch.verdict == "green" and epoch not in broken
    ]
    warn_of(found, broken, "odd head probe", "the head's pass rate collapsed or z exceeds 10, as when a probe breaks")
    unscored = [epoch for epoch in turns if epoch.verdict == "red" and epoch.get("z") is None]
    warn_of(found, unscored, "no score", "RED with no score, as the gate gives when it fails closed")
    newest = max(history.epochs)
    waiting = [epoch for epoch in turns if epoch.verdict in (None, "pending") and epoch.number < newest]
    warn_of(found, waiting, "not judged", "not judged yet, or never")
    return f"no score is odd, over {covering(turns)}"


@check("ledger.gaps")
def gaps(found: Findings, history: History) -> str:
    holes = [(a + 1, b - 1) for a, b in pairwise(history.epochs) if b > a + 1]
    if holes:
        spans = join_truncated((str(a) if a == b else f"{a}-{b}" for a, b in holes), 8)
        found.warnings.append(f"epochs {spans} have no row: skipped, dropped from the last 200, or never published")
    return f"no row is missing in {covering(history.epochs.values())}"


def _marks(cells: dict[str, object]) -> set[str]:
    """Cells are compared one by one, since a candidate is not run on its own batch's tasks."""
    return {digest(entry) for entry in cells.items()}


@check("ledger.reveals")
def reveals(found: Findings, history: History, progress: Progress) -> str:
    publisher, probes = history.publisher, list[set[str]]()
    listed = [row["epoch"] for row in publisher.all_rows(REVEALS)] if publisher else []
    if publisher is None or not listed:
        raise CannotRunError("no index of reveals was read", excused=True)
    progress.start("Reading reveals", len(listed))
    read, reused, gone = [], [], []
    for number in listed:
        epoch = history.epochs.get(number)
        progress.advance(1)
        try:
            reveal = publisher.read("reveal", reveal_link(number))
        except ReplayError as error:
            gone += [epoch] if epoch and isinstance(error, NotFoundError) else []
            found.gaps += [] if isinstance(error, NotFoundError) else [str(error)]
            continue
        head, candidate = (_marks(reveal.get(path, {})) for path in ("head_per_task", "candidate_per_task"))
        if epoch and head and any(len(head & earlier) > 0.9 * len(head) for earlier in probes):
            reused.append(epoch)
        probes.append(candidate)
        if epoch:
            read.append(epoch)
            stated = claims.of_reveal(reveal)
            for name in ("head", "candidate", "decision", "z"):
                if stated.get(name) is not None and epoch.get(name) is not None and not epoch.is_overridden:
                    found.equal(stated.where(name), epoch.get(name), stated.get(name), 1e-9)
    warn_of(found, reused, "reused probe", "the head's grades are an earlier candidate's, which biases the baseline")
    warn_of(found, gone, "reveal gone", "the reveal is listed but deleted")
    return f"{count(len(read), 'reveal')} agree with the indexes and have fresh baselines, over {covering(read)}"
