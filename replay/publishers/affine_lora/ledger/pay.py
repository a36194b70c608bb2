"""Who is a king, and which kings are paid."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from replay.document import Document
from replay.errors import MissingFieldError
from replay.findings import Attempt, Findings, check
from replay.publishers.affine_lora import ids
from replay.publishers.affine_lora.gate.confirmation import UNDECIDED, awaits_confirmation
from replay.publishers.affine_lora.params import Params
from replay.publishers.affine_lora.publisher import RoundsPublisher, embedded
from replay.publishers.affine_lora.record import Round
from replay.trust import Basis, CannotRunError, nothing_to_check
from replay.wording import brief, count, join_truncated


@dataclass(frozen=True)
class King:
    uid: int
    round_id: str

    @property
    def number(self) -> int:
        """0 for one that was brought over from the first protocol."""
        return (ids.round_number(self.round_id) or 0) if self.round_id.startswith("r") else 0

    def __str__(self) -> str:
        return f"UID {self.uid} ({brief(self.round_id, 20)})"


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


@dataclass(frozen=True)
class Standing:
    """What became of one round's winner."""

    word: str
    """confirmed, paid at once, unconfirmed, pending, no decision or unknown."""
    basis: Basis
    """What it rests on if the manifest says otherwise."""

    @property
    def is_king(self) -> bool:
        return self.word in ("confirmed", "paid at once")


class Reign:
    """The unbroken run of rounds that ends at the manifest's newest, and the manifest's own account of it."""

    def __init__(self, publisher: RoundsPublisher) -> None:
        manifest = publisher.manifest
        if manifest is None:
            raise publisher.lacks("/mining.json", "only the manifest says who is paid")
        self.publisher = publisher
        self.manifest = manifest
        self.params = Params.read(manifest.where("params"), manifest["params"])
        self.last = max(publisher.history, default=0)
        if len(publisher.history) < len(manifest.each("history")):
            raise CannotRunError(f"{manifest.where('history')} has a row that cannot be read")
        if self._has_lost_newest_row():
            raise CannotRunError(f"{manifest.where('history')} lacks {ids.round_id(self.last + 1)}, which had closed")
        self.rounds: dict[int, Round] = {}
        for number in range(self.last, 0, -1):
            record = publisher.any_record(number)
            if record is None:
                break
            self.rounds[number] = record
        self.first = min(self.rounds, default=1)

    def _has_lost_newest_row(self) -> bool:
        """Whether the pay may count a round after the last in the manifest's history."""
        later = self.publisher.side_round(self.last + 1) if self.last else None
        if later is None:
            return not self.last and bool(self.publisher.rounds)
        closed_at, written_at = later.hint("closed_at"), self.manifest.hint("generated_at")
        is_open = self.manifest.hint("round.round_id") == later.id
        return not is_open and None not in (closed_at, written_at) and closed_at <= written_at

    def listed(self, path: str) -> list[King]:
        """Raises MissingFieldError for a blank row, and for an empty list unless nobody has won yet."""
        kings = [King(row["uid"], row["round_id"]) for row in self.manifest.each(path)]
        if not all(king.round_id for king in kings):
            raise MissingFieldError(f"{self.manifest.where(path)} has a row with a blank round_id")
        if not kings and any(self.standing(number).is_king for number in self.winners()):
            raise MissingFieldError(f"{self.manifest.where(path)} is empty, though a round made a king")
        return kings

    def confirmation_of(self, number: int) -> Document | None:
        following = self.rounds.get(number + 1)
        if following is None and self.manifest.hint("round"):
            following = embedded(Round, "lora-round", self.manifest.part("round"))
        if (
            following
            and following.has("confirmation")
            and following["confirmation.pending_round_id"] == ids.round_id(number)
        ):
            return following.part("confirmation")
        return None

    def standing(self, number: int) -> Standing:
        confirmation = self.confirmation_of(number)
        if confirmation:
            if confirmation["confirmed"]:
                return Standing("confirmed", Basis.OUTCOME)
            if confirmation["n_tasks"] == 0 and confirmation["reason"].startswith(UNDECIDED):
                # The operator has approved retests that need not be published.
                return Standing("no decision", Basis.UNEXPLAINED)
            return Standing("unconfirmed", Basis.OUTCOME)
        awaits = awaits_confirmation(self.publisher, self.rounds[number])
        following = self.rounds.get(number + 1)
        if awaits is None:
            is_plain = following is not None and not following.has("parent_outcomes")
            return Standing("paid at once" if is_plain else "unknown", Basis.INFERENCE)
        if not awaits:
            return Standing("paid at once", Basis.OUTCOME)
        if following:
            return Standing("unknown", Basis.UNEXPLAINED)
        is_settling = self.manifest.hint("phase") == "APPLY" or self.publisher.side_round(number + 1) is not None
        return Standing("pending", Basis.UNEXPLAINED if is_settling else Basis.OUTCOME)

    def winners(self) -> dict[int, King]:
        """By round, oldest first."""
        applied = {number: record for number, record in sorted(self.rounds.items()) if record.outcome == "applied"}
        return {number: King(record["winner_uid"], record.id) for number, record in applied.items()}

    def wins(self) -> list[King]:
        """The kings that these rounds made. Where the files leave it open, the manifest's word stands."""
        listed = set(self.listed("kings"))
        wins = []
        for number, king in self.winners().items():
            standing = self.standing(number)
            if (
                standing.is_king
                if standing.basis is Basis.OUTCOME
                else king in listed or self._is_hidden(king, standing)
            ):
                wins.append(king)
        abandoned = {number for number, record in self.rounds.items() if record.outcome == "abandoned"}
        return wins + [king for king in listed if king.number > self.last or king.number in abandoned]

    def _is_hidden(self, king: King, standing: Standing) -> bool:
        """Whether a likely king would not be listed anyway, being too old or having won again."""
        listed = self.listed("kings")
        is_replaced = any(other.uid == king.uid and other.number > king.number for other in listed)
        is_too_old = len(listed) >= self.params["kings_window"] and all(other.number > king.number for other in listed)
        return standing.is_king and (is_replaced or is_too_old)

    def earlier_kings(self) -> list[King]:
        return [king for king in self.listed("kings") if king.number < self.first]

    def basis_of_lists(self) -> Basis:
        """The lists are worked out with today's params, which may not have held throughout."""
        for record in self.rounds.values():
            then = self.publisher.known_params(record)
            if then and then.hint("kings_window") != self.params["kings_window"]:
                return Basis.INFERENCE
        return Basis.INFERENCE if self.params.unknown_rules else Basis.OUTCOME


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
    ours = paid_after(run.earlier_kings(), run.wins(), (), run.params["kings_window"])
    if ours != listed:
        found.note(
            run.basis_of_lists(), f"{run.manifest.where('kings')} expected {_names(ours)}; found {_names(listed)}"
        )
    for number, king in run.winners().items():
        standing = run.standing(number)
        if standing.is_king and king not in run.wins():
            found.note(standing.basis, f"{king} seems to have been paid at once, but is not among the kings")
    checked = sum(run.first <= king.number for king in listed)
    if not checked and not run.winners():
        raise nothing_to_check("no round at hand had a winner")
    imported = sum(king.number == 0 for king in listed)
    rest = f"; {imported:,} from the first protocol are the manifest's word" if imported else ""
    return f"{checked:,} of {count(len(listed), 'king')} won a round at hand and were confirmed as its params ask{rest}"


def _check_king(found: Findings, run: Reign, row: Document, king: King) -> None:
    if king.number == 0:
        if not king.round_id.startswith("v1-"):
            found.note(Basis.UNEXPLAINED, f"{row.where('round_id')} is {brief(king.round_id)!r}, which names no round")
        return
    if king.number not in run.rounds:
        basis = Basis.UNEXPLAINED if king.number > run.last else Basis.UNREAD
        found.note(basis, f"{king} is a king, but that round is not among the closed ones at hand")
        return
    record = run.rounds[king.number]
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
    standing = run.standing(king.number)
    if not standing.is_king:
        found.note(standing.basis, f"{king} is a king, but its retest is {standing.word}")


@check("ledger.pay")
def check_pay(found: Findings, reign: Attempt[Reign]) -> str:
    """The paid kings are those that the wins and the null rounds leave."""
    run = reign()
    listed, wins = run.listed("paid_kings"), run.wins()
    window = run.params["kings_window"]
    start = run.manifest.get("null_prune_from_round") or run.params["null_prune_from_round"]
    first_pruning = ids.round_number(start) if start else None
    if start and not first_pruning:
        raise CannotRunError(f"null_prune_from_round is {brief(start)!r}, which names no round")
    found.optional(run.manifest, "null_prune_from_round", run.params["null_prune_from_round"], basis=Basis.UNEXPLAINED)
    nulls = [number for number, record in run.rounds.items() if record.outcome == "null"]
    pruning = {number for number in nulls if first_pruning and number >= first_pruning}

    earlier = run.earlier_kings()
    starts_whole = run.first == 1 or not first_pruning or first_pruning >= run.first
    fewest = paid_after(earlier if starts_whole else earlier[:1], wins, pruning, window)
    # `kings` hides an earlier king that has won again since, and those beyond its window.
    hidden = [King(uid, "") for uid in dict.fromkeys(king.uid for king in reversed(wins))]
    is_full = len(run.listed("kings")) >= window
    beyond = [King(-place, "") for place in range(1, window + 1)] if is_full else []
    most = paid_after([*earlier, *hidden, *beyond], wins, pruning, window)
    longest = max(len(most), len(fewest))
    kings = paid_after(earlier, wins, (), window)

    text = f"{run.manifest.where('paid_kings')} expected {_names(fewest)}; found {_names(listed)}"
    is_possible = listed == kings[: len(listed)] and len(fewest) <= len(listed) <= longest
    is_exact = starts_whole and not is_full
    if listed != fewest and not is_possible:
        is_open = any(
            run.standing(number).basis is not Basis.OUTCOME for number in run.winners() if _is_open(run, number)
        )
        found.note(Basis.UNEXPLAINED if is_open else run.basis_of_lists(), text)
    elif listed != fewest and is_exact:
        found.note(Basis.INFERENCE, f"{text}, unless a later winner was also a king of the first protocol")
    elif not is_exact and longest > len(fewest):
        span = f"{len(fewest)} to {longest} kings"
        found.note(Basis.UNREAD, f"the rounds at hand, from {ids.round_id(run.first)}, allow {span} to be paid")
    return f"{_names(listed)} are paid, after {count(len(pruning), 'null round')}"


def _is_open(run: Reign, number: int) -> bool:
    """Whether a winner may be paid, or not, for reasons that no file shows."""
    return run.standing(number).word in ("no decision", "unknown", "pending")


@check("ledger.listed")
def check_listed_confirmations(found: Findings, reign: Attempt[Reign]) -> str:
    """The manifest's table of confirmations repeats the rounds'."""
    run = reign()
    compared = 0
    for row in run.manifest.each("confirmations.rows", optional=True):
        with found.allow_missing():
            number = ids.parse_round(row["round_id"])
            confirmation = run.confirmation_of(number) if number in run.rounds else None
            if confirmation:
                compared += 1
                basis = run.standing(number).basis
                found.optional(row, "uid", confirmation["pending_uid"], basis=Basis.OUTCOME)
                found.optional(row, "confirmed", confirmation["confirmed"], basis=basis)
                found.optional(row, "paid", confirmation["confirmed"], basis=basis)
                found.optional(row, "confirmation_z", confirmation.get("z"), basis=Basis.SUMMARY)
    if not compared:
        raise nothing_to_check("the manifest lists no settled confirmation of a round at hand")
    return f"{count(compared, 'row')} repeat their rounds' confirmations"
