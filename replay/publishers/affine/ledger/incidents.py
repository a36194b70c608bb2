"""Signs of the incidents that the real run has had: odd scores, missing rows and reused probes.

A probe is one checkpoint's run over the gate's tasks. An incident breaks no rule, so it is a
warning. Only a reveal that contradicts the indexes is a failure.
"""

from itertools import pairwise

from replay.document import Document
from replay.findings import Findings, check
from replay.hashing import digest
from replay.progress import Progress
from replay.publishers.affine.gate import claims
from replay.publishers.affine.gate.audit import read_reveal
from replay.publishers.affine.gate.records import Records
from replay.publishers.affine.gate.runs import one_run
from replay.publishers.affine.ledger.history import EPOCHS_SHOWN, Epoch, History, describe_span, warn_of
from replay.publishers.affine.publisher import REVEALS, reveal_link
from replay.trust import Basis, CannotRunError, nothing_to_check
from replay.wording import count, join_truncated

_HEAD_RATE_DROP = 0.15
"""Our choice: a fall in the head's pass rate, between scored turns, that suggests a broken probe."""
_IMPLAUSIBLE_Z = 10
"""The broken head probe of the real run's epoch 757 gave a z above this."""
_REUSED_SHARE = 0.9
"""Our choice: a head with more of its cells than this in an earlier candidate's probe reused it."""


@check("ledger.scores", advice=True)
def check_scores(found: Findings, history: History) -> str:
    """Warn of turns whose score is absent, or says nothing of the candidate."""
    turns = history.turns
    if not any(epoch.verdict for epoch in turns):
        raise CannotRunError("no row has a verdict")

    unchanged = [epoch for epoch in turns if epoch.get("candidate") and epoch.get("candidate") == epoch.get("head")]
    explanation = "the candidate equals the head, so its score is pure noise"
    warn_of(found, unchanged, note="candidate is the head", explanation=explanation)

    explanation = f"the head's pass rate collapsed or z exceeds {_IMPLAUSIBLE_Z}, as when a probe breaks"
    warn_of(found, _odd_head_probes(turns), note="odd head probe", explanation=explanation)

    unscored = [epoch for epoch in turns if epoch.verdict == "red" and epoch.get("z") is None]
    explanation = "RED with no score, as the gate gives when it fails closed"
    warn_of(found, unscored, note="no score", explanation=explanation)

    newest = max(history.epochs)
    waiting = [epoch for epoch in turns if epoch.verdict in (None, "pending") and epoch.number < newest]
    warn_of(found, waiting, note="not judged", explanation="not judged yet, or never")
    return f"no score is odd, over {describe_span(turns)}"


def _odd_head_probes(turns: list[Epoch]) -> list[Epoch]:
    """Turns where the head solved nothing, then GREENs after a drop, then GREENs with a huge z."""
    odd = [epoch for epoch in turns if epoch.get("h_pass") == 0]
    probed = [epoch for epoch in turns if epoch.get("h_pass")]
    for before, epoch in pairwise(probed):
        drop = before.get("h_pass") - epoch.get("h_pass")
        if drop > _HEAD_RATE_DROP and epoch.verdict == "green":
            odd.append(epoch)
    for epoch in turns:
        z = epoch.get("z") or 0
        if abs(z) > _IMPLAUSIBLE_Z and epoch.verdict == "green":
            odd.append(epoch)
    return list(dict.fromkeys(odd))


@check("ledger.gaps", advice=True)
def check_gaps(found: Findings, history: History) -> str:
    """Warn of epochs between the first and the last that no file has a row for."""
    spans = []
    for before, after in pairwise(history.epochs):
        first = before + 1
        last = after - 1
        if first == last:
            spans.append(str(first))
        elif first < last:
            spans.append(f"{first}-{last}")
    if spans:
        shown = join_truncated(spans, limit=EPOCHS_SHOWN)
        found.note(Basis.ODDITY, f"epochs {shown} have no row: skipped, dropped from the last 200, or never published")
    return f"no row is missing in {describe_span(history.epochs.values())}"


@check("ledger.reveals")
def check_reveals(found: Findings, history: History, progress: Progress) -> str:
    """Read every listed reveal: it must agree with the indexes, and should have a fresh baseline."""
    publisher = history.publisher
    listed = [row["epoch"] for row in publisher.all_rows(REVEALS)] if publisher else []
    if publisher is None or not listed:
        raise nothing_to_check(f"no reveal is listed in {REVEALS.link}")

    progress.start("Reading reveals", len(listed))
    probe_of: dict[str | None, set[str]] = {}
    last_probe: set[str] = set()
    read = []
    reused = []
    deleted = []
    for number in listed:
        epoch = history.epochs.get(number)
        progress.advance(1)
        reveal = read_reveal(publisher, number)
        if reveal is None:
            if reveal_link(number) in publisher.unreadable:
                found.note(Basis.UNREAD, publisher.unreadable[reveal_link(number)])
            elif epoch:
                deleted.append(epoch)
            continue

        head_probe = _cell_digests(reveal, "head_per_task")
        if epoch:
            read.append(epoch)
            _compare_reveal(found, epoch, reveal)
            # The probes that there is to reuse: the head's own as a candidate, and the one just before.
            probes = (probe_of.get(reveal.hint("head"), set()), last_probe)
            if any(len(head_probe & probe) > _REUSED_SHARE * len(head_probe) for probe in probes):
                reused.append(epoch)
        last_probe = probe_of[reveal.hint("candidate")] = _cell_digests(reveal, "candidate_per_task")

    explanation = "the head's grades are an earlier candidate's, which biases the baseline"
    warn_of(found, reused, note="reused probe", explanation=explanation)
    warn_of(found, deleted, note="reveal gone", explanation="the reveal is listed but deleted")
    if not read:
        raise nothing_to_check("no reveal of these epochs could be read")
    reveals = count(len(read), "reveal")
    return f"{reveals} agree with the indexes and have fresh baselines, over {describe_span(read)}"


def _cell_digests(reveal: Document, path: str) -> set[str]:
    """Cells are compared one by one, since a candidate is not run on its own batch's tasks."""
    return {digest(task_and_cell) for task_and_cell in reveal.hint(path, {}).items()}


def _compare_reveal(found: Findings, epoch: Epoch, reveal: Document) -> None:
    in_summaries = [*epoch.records.claims, *epoch.records.other_runs]
    revealed = claims.of_reveal(reveal)
    revealed.note_unread(found)
    run = one_run([revealed, *in_summaries])
    Records(epoch.number, claims=run.claims).require_agreement(found, ("head", "candidate", "decision", "z"))
