"""What became of each winner, by the rounds at hand and by the manifest."""

from dataclasses import dataclass

from replay.document import Document
from replay.errors import MissingFieldError
from replay.publishers.affine_lora import ids
from replay.publishers.affine_lora.gate.confirmation import UNDECIDED, awaits_confirmation
from replay.publishers.affine_lora.params import Params
from replay.publishers.affine_lora.publisher import RoundsPublisher, embedded
from replay.publishers.affine_lora.record import Round
from replay.trust import Basis, CannotRunError
from replay.wording import brief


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

    def closed(self, number: int) -> Round | None:
        """Any round at hand that the manifest knows of, even one before a gap."""
        return self.publisher.any_record(number) if number <= self.last else None

    def confirmation_of(self, number: int) -> Document | None:
        following = self.closed(number + 1)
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
        won, following = self.closed(number), self.closed(number + 1)
        awaits = awaits_confirmation(self.publisher, won) if won else None
        if awaits is None:
            is_plain = following is not None and not following.has("parent_outcomes")
            return Standing("paid at once" if is_plain else "unknown", Basis.INFERENCE)
        if not awaits:
            return Standing("paid at once", Basis.OUTCOME)
        if number < self.last:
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
            if standing.basis is Basis.OUTCOME:
                is_king = standing.is_king
            else:
                is_king = king in listed or (standing.is_king and self.would_be_hidden(king))
            if is_king:
                wins.append(king)
        abandoned = {number for number, record in self.rounds.items() if record.outcome == "abandoned"}
        return wins + [king for king in listed if king.number > self.last or king.number in abandoned]

    def would_be_hidden(self, king: King) -> bool:
        """Whether a king would not be listed anyway, being too old or having won again."""
        listed = self.listed("kings")
        is_replaced = any(other.uid == king.uid and other.number > king.number for other in listed)
        is_too_old = len(listed) >= self.params["kings_window"] and all(other.number > king.number for other in listed)
        return is_replaced or is_too_old

    def earlier_kings(self) -> list[King]:
        """A UID has one place, so a second row for it is left out."""
        by_uid: dict[int, King] = {}
        for king in self.listed("kings"):
            if king.number < self.first:
                by_uid.setdefault(king.uid, king)
        return list(by_uid.values())

    def basis_of_lists(self) -> Basis:
        """The lists are worked out with today's params, which may not have held throughout."""
        for record in self.rounds.values():
            then = self.publisher.known_params(record)
            if then and then.hint("kings_window") != self.params["kings_window"]:
                return Basis.INFERENCE
        return Basis.INFERENCE if self.params.unknown_rules else Basis.OUTCOME
