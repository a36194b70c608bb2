"""Who is a king, and which kings are paid."""

from collections.abc import Collection, Iterable, Sequence
from itertools import combinations

from replay.document import Document
from replay.findings import Attempt, Findings, check
from replay.publishers.affine_lora import ids
from replay.publishers.affine_lora.ledger.reign import King, Reign
from replay.trust import Basis, CannotRunError, Finding, nothing_to_check
from replay.wording import brief, count, join_truncated

_UNSETTLED = ("no decision", "unknown", "pending")
"""Such a winner may be paid, or not, for reasons that no file shows."""
_MOST_TRIED = 8
"""Of the winners that may or may not have been kings. Each doubles the histories to try."""


def paid_after(start: Sequence[King], wins: Iterable[King], pruning: Collection[int], window: int) -> list[King]:
    """Newest first. A king joins at the round that it won, and each pruning round drops the last but never the only."""
    joins = {king.number: king for king in wins}
    paid = list(start)[:window]
    for number in sorted(joins.keys() | set(pruning)):
        if king := joins.get(number):
            paid = [king, *(other for other in paid if other.uid != king.uid)][:window]
        if number in pruning and len(paid) > 1:
            paid.pop()
    return paid


def paid_bounds(
    earlier: Sequence[King], wins: Sequence[King], pruning: Collection[int], window: int, *, starts_whole: bool
) -> tuple[int, int]:
    """How many kings are paid at the least and at the most, when the start is known only in part.

    `earlier` are the kings from before these wins that the manifest still shows. It hides those that have won again
    since, and those beyond its window. `starts_whole` says that no round had dropped any of them.
    """
    kings = len(paid_after(earlier, wins, (), window))
    # No start leaves fewer than an empty one does, and a pruning round takes at most one place from a whole list.
    least = len(paid_after([], wins, pruning, window))
    if starts_whole:
        least = max(least, kings - len(pruning))
    # The most are left if hidden kings are dropped in the others' stead, each before it wins again.
    beyond = [King(-place, "") for place in range(1, window + 1)] if kings >= window else []
    by_first_win = dict.fromkeys(king.uid for king in sorted(wins, key=lambda king: king.number))
    hidden = [King(uid, "") for uid in reversed(by_first_win)]
    plainly = len(paid_after(earlier, wins, pruning, window))
    return least, max(plainly, len(paid_after([*earlier, *beyond, *hidden], wins, pruning, window)))


def paid_bounds_in_doubt(
    earlier: Sequence[King],
    wins: Sequence[King],
    perhaps: Sequence[King],
    pruning: Collection[int],
    window: int,
    *,
    starts_whole: bool,
) -> tuple[int, int]:
    """As `paid_bounds`, whichever of the winners in `perhaps` were kings too."""
    tried = sorted(perhaps, key=lambda king: king.number)[-_MOST_TRIED:]
    bounds = [
        paid_bounds(earlier, [*wins, *chosen], pruning, window, starts_whole=starts_whole)
        for size in range(len(tried) + 1)
        for chosen in combinations(tried, size)
    ]
    # Each of the rest may have left one king more, or one fewer.
    untried = len(perhaps) - len(tried)
    return max(0, min(least for least, _ in bounds) - untried), min(window, max(most for _, most in bounds) + untried)


def _names(kings: Iterable[King]) -> str:
    return join_truncated(kings, 10) or "nobody"


@check("ledger.kings")
def check_kings(found: Findings, reign: Attempt[Reign]) -> str:
    """Each king won its round and passed its retest, and no such winner is left out."""
    run = reign()
    listed = run.listed("kings")
    for row, king in zip(run.manifest.each("kings"), listed, strict=True):
        with found.allow_missing():
            _check_king(found, run, row, king)
    if found.contradictions:
        return ""
    window = run.params["kings_window"]
    ours = paid_after(run.earlier_kings(), run.wins(), (), window)
    if ours != listed:
        found.note(
            run.basis_of_lists(), f"{run.manifest.where('kings')} expected {_names(ours)}; found {_names(listed)}"
        )
    if run.first > 1 and len(paid_after([], run.wins(), (), window)) < window:
        found.note(Basis.ABSENT, f"a king from before {ids.round_id(run.first)} may be left out: those rounds are gone")
    for number, king in run.winners().items():
        standing = run.standing(number)
        if standing.is_king and king not in run.wins():
            found.note(standing.basis, f"{king} seems to have been paid at once, but is not among the kings")
    checked = sum(run.closed(king.number) is not None for king in listed)
    if not checked and not run.winners():
        raise nothing_to_check("no round at hand had a winner")
    imported = sum(king.number == 0 for king in listed)
    rest = f"; {imported:,} from the first protocol are the manifest's word" if imported else ""
    return f"{checked:,} of {count(len(listed), 'king')} won a round at hand, and passed any retest that followed{rest}"


def _check_king(found: Findings, run: Reign, row: Document, king: King) -> None:
    if king.number == 0:
        if not king.round_id.startswith("v1-"):
            found.note(Basis.UNEXPLAINED, f"{row.where('round_id')} is {brief(king.round_id)!r}, which names no round")
        return
    record = run.closed(king.number)
    if record is None:
        basis = Basis.UNEXPLAINED if king.number > run.last else Basis.ABSENT
        found.note(basis, f"{king} is a king, but that round is not among the closed ones at hand")
        return
    winner = record.winner
    if winner is None or record["outcome"] != "applied":
        is_known = record["outcome"] in ("null", "no_decision")
        found.note(
            Basis.OUTCOME if is_known else Basis.UNEXPLAINED, f"{king} is a king, but that round installed no winner"
        )
        return
    found.field(row, "uid", winner.row["uid"], basis=Basis.OUTCOME)
    if winner.row["hotkey"]:
        found.field(row, "hotkey", winner.row["hotkey"], basis=Basis.OUTCOME)
    found.optional(row, "z", winner.row["z"], basis=Basis.SUMMARY)
    confirmation = run.confirmation_of(king.number)
    if confirmation and confirmation.hint("new_version_id"):
        found.optional(row, "head_version_id", confirmation["new_version_id"], basis=Basis.OUTCOME)
    standing = run.standing(king.number)
    if not standing.is_king:
        is_gone = standing.word == "unknown" and king.number < run.last and run.closed(king.number + 1) is None
        found.note(Basis.ABSENT if is_gone else standing.basis, f"{king} is a king, but its retest is {standing.word}")


def pruning_rounds(run: Reign) -> tuple[set[int], bool]:
    """The null rounds at hand that drop a king, and whether no earlier round can have dropped one."""
    start = run.manifest.get("null_prune_from_round") or run.params["null_prune_from_round"]
    first_pruning = ids.round_number(start) if start else None
    if start and not first_pruning:
        raise CannotRunError(f"null_prune_from_round is {brief(start)!r}, which names no round")
    nulls = [number for number, record in run.rounds.items() if record.outcome == "null"]
    pruning = {number for number in nulls if first_pruning and number >= first_pruning}
    return pruning, run.first == 1 or not first_pruning or first_pruning >= run.first


@check("ledger.pay")
def check_pay(found: Findings, reign: Attempt[Reign]) -> str:
    """The paid kings are those that the wins and the null rounds leave."""
    run = reign()
    listed, wins = run.listed("paid_kings"), run.wins()
    window = run.params["kings_window"]
    pruning, starts_whole = pruning_rounds(run)
    found.optional(run.manifest, "null_prune_from_round", run.params["null_prune_from_round"], basis=Basis.UNEXPLAINED)

    earlier = run.earlier_kings()
    unsettled = {king for number, king in run.winners().items() if run.standing(number).word in _UNSETTLED}
    # An unsettled winner that the lists would no longer show may have been a king in its time.
    perhaps = [king for king in unsettled if run.would_be_hidden(king)]
    least, most = paid_bounds_in_doubt(earlier, wins, perhaps, pruning, window, starts_whole=starts_whole)
    expected = paid_after(earlier if starts_whole else [], wins, pruning, window)
    kings = paid_after(earlier, wins, (), window)

    for king in listed:
        with found.allow_missing():
            _check_payee(found, run, king)
    text = f"{run.manifest.where('paid_kings')} expected {_names(expected)}; found {_names(listed)}"
    is_possible = listed == kings[: len(listed)] and least <= len(listed) <= most
    is_exact = starts_whole and len(kings) < window
    if listed != expected and not is_possible:
        is_in_dispute = any((king in listed) != (king in expected) for king in unsettled)
        wrong = [king for king in listed if king not in expected] or [king for king in expected if king not in listed]
        basis = Basis.UNEXPLAINED if is_in_dispute else run.basis_of_lists()
        found.all.append(Finding(basis, text, gist=f"paid_kings is wrong in {_names(wrong)}"))
    elif not is_exact and least < most:
        span = f"{least} to {most} kings"
        found.note(Basis.ABSENT, f"the rounds at hand, from {ids.round_id(run.first)}, allow {span} to be paid")
    elif listed != expected:
        found.note(Basis.INFERENCE, f"{text}, unless some winner was a king before, which the manifest would hide")
    rests_on_imports = len(kings) < window or any(king.number == 0 for king in kings)
    rest = "; who was a king in the first protocol is the manifest's word" if rests_on_imports else ""
    return f"{_names(listed)} are paid, after {count(len(pruning), 'null round')}{rest}"


def _check_payee(found: Findings, run: Reign, king: King) -> None:
    """What no doubt about the rest of the list can excuse."""
    record = run.closed(king.number)
    if record is None or record.outcome == "abandoned":
        return
    if record.outcome != "applied" or record["winner_uid"] != king.uid:
        found.note(Basis.OUTCOME, f"{king} is paid, but did not win that round")
    elif run.standing(king.number).word == "unconfirmed":
        found.note(Basis.OUTCOME, f"{king} is paid, but its retest is unconfirmed")


@check("ledger.listed")
def check_listed_confirmations(found: Findings, reign: Attempt[Reign]) -> str:
    """The manifest's table of confirmations repeats the rounds'."""
    run = reign()
    compared = 0
    for row in run.manifest.each("confirmations.rows", optional=True):
        with found.allow_missing():
            number = ids.parse_round(row["round_id"])
            record = run.closed(number)
            if record and record.outcome in ("null", "no_decision") and row.get("paid"):
                found.note(Basis.OUTCOME, f"{row.where()} pays a winner of {record.id}, which had none")
            confirmation = run.confirmation_of(number) if record else None
            if record and confirmation:
                compared += 1
                basis = run.standing(number).basis
                found.optional(row, "uid", confirmation["pending_uid"], basis=Basis.OUTCOME)
                found.optional(row, "confirmed", confirmation["confirmed"], basis=basis)
                found.optional(row, "paid", confirmation["confirmed"], basis=basis)
                if row.get("status") in ("paid", "unpaid"):
                    found.field(row, "status", "paid" if confirmation["confirmed"] else "unpaid", basis=basis)
                if record.known_winner and record.known_winner.row.hint("hotkey"):
                    found.optional(row, "hotkey", record.known_winner.row["hotkey"], basis=Basis.OUTCOME)
                found.optional(row, "confirmation_z", confirmation.get("z"), basis=Basis.SUMMARY)
    if not compared:
        raise nothing_to_check("the manifest lists no settled confirmation of a round at hand")
    return f"{count(compared, 'row')} repeat their rounds' confirmations"
