"""Finding a miner's turns by hotkey or UID.

k1.json names the hotkey of every turn, and the index of turns the UID. A turn.json is read only if
the indexes do not say whose it is. Give this its own publisher: what it fails to read is no part of
the audit that follows.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from replay.document import Document
from replay.errors import InputError, MissingFieldError, NotFoundError, ReplayError
from replay.publishers.affine.defeat.greens import beside_greens
from replay.publishers.affine.publisher import K1, TURNS, AffinePublisher, turn_link
from replay.publishers.affine.source import Source
from replay.publishers.miner import NamedMiner
from replay.report import Report
from replay.wording import brief, count, join_truncated

MAX_TURNS_READ = 32
"""Our limit on downloads in search of a miner whom the indexes do not name."""
_TURNS_NAMED = 8


@dataclass(frozen=True)
class Seat:
    """Who took one epoch's turn, as far as is known."""

    epoch: int
    uid: int | None = None
    hotkey: str | None = None
    decision: str | None = None
    """green or red, if a file says."""

    def filled_from(self, row: Document, decision: object = None) -> "Seat":
        """With whatever it lacks and the row states, unless the row is of another UID, as in an epoch run twice."""
        uid, hotkey = row.hint("uid"), row.hint("hotkey")
        if None not in (uid, self.uid) and uid != self.uid:
            return self
        return replace(
            self,
            uid=uid if self.uid is None and type(uid) is int else self.uid,
            hotkey=hotkey if self.hotkey is None and hotkey and isinstance(hotkey, str) else self.hotkey,
            decision=self.decision or (str(decision) if decision in ("green", "red") else None),
        )

    @property
    def holder(self) -> str:
        names = [] if self.uid is None else [f"UID {self.uid}"]
        return " with ".join(names + ([f"hotkey {brief(self.hotkey)}"] if self.hotkey else []))


class MinerTurns:
    """One miner's turns on one site."""

    def __init__(self, publisher: AffinePublisher, miner: NamedMiner) -> None:
        self._publisher = publisher
        self._miner = miner
        self._unsearched = 0

    @cached_property
    def _all(self) -> dict[int, Seat]:
        seats: dict[int, Seat] = {}
        for epoch, row, decision in self._index_rows():
            seats[epoch] = seats.get(epoch, Seat(epoch)).filled_from(row, decision)
        known_uids = {seat.uid for seat in seats.values() if self._is_own(seat)}
        unclear = [seat for seat in seats.values() if self._may_be_own(seat)]
        unclear.sort(key=lambda seat: (seat.uid not in known_uids, -seat.epoch))
        for seat in unclear[:MAX_TURNS_READ]:
            seats[seat.epoch] = self._filled_from_turn(seat)
        self._unsearched = sum(self._may_be_own(seats[seat.epoch]) for seat in unclear)
        return seats

    def _index_rows(self) -> Iterator[tuple[int, Document, object]]:
        """Each row that names a turn's miner, with its epoch and its verdict, by precedence."""
        publisher = self._publisher
        for row in publisher.all_rows(TURNS):
            yield row["epoch"], row, row.hint("decision")
        for row in publisher.all_rows(K1):
            if row.hint("status") != "skip":
                # An epoch that was never judged is shown as red, with a status that says why.
                yield row["epoch_index"], row, None if row.has("chart_status") else row.hint("verdict")
        k1 = publisher.rolling(K1.kind, K1.link)
        for path, key in (("queue.served", "epoch_index"), ("payees", "green_epoch")):
            with suppress(MissingFieldError):
                for row in k1.each(path) if k1 else ():
                    if row.hint(key) is not None:
                        yield row[key], row, None

    def _filled_from_turn(self, seat: Seat) -> Seat:
        try:
            fetched = self._publisher.site.read(turn_link(seat.epoch))
        except ReplayError:
            return seat
        turn = Document(fetched.name, fetched.data)
        return seat.filled_from(turn.part("turn"), turn.hint("decision.decision"))

    def _is_own(self, seat: Seat) -> bool:
        return self._miner.matches(seat.uid, seat.hotkey)

    def _may_be_own(self, seat: Seat) -> bool:
        """It lacks a name that the user gave, and has no other that rules it out."""
        miner = self._miner
        uid = miner.uid if seat.uid is None else seat.uid
        return not self._is_own(seat) and miner.matches(uid, seat.hotkey or (miner.hotkey or "").strip())

    @cached_property
    def seats(self) -> list[Seat]:
        """The miner's, newest first."""
        return sorted(filter(self._is_own, self._all.values()), key=lambda seat: -seat.epoch)

    def choose(self, epoch: int | str | None) -> Seat:
        """The turn that the user names, which must be the miner's. With none, or `latest`, their newest published."""
        if epoch is not None and str(epoch).strip().lower() != "latest":
            return self._named(self._publisher.resolve(epoch))
        for seat in self.seats[:MAX_TURNS_READ]:
            if seat.epoch in self._publisher.epochs or self._publisher.has_turn(seat.epoch):
                return seat
        raise self.none_found("published turn")

    def _named(self, epoch: int) -> Seat:
        """If either the indexes or the turn give it to the miner. Should they differ, the audit says so."""
        listed = self._all.get(epoch, Seat(epoch))
        if self._is_own(listed):
            return listed
        stated = self._filled_from_turn(Seat(epoch))
        if self._is_own(stated):
            return stated
        holder = stated.holder or listed.holder
        whose = f"is that of {holder}" if holder else "has no miner in any file at hand"
        theirs = f"{self._miner} has {self._listed(self.seats) or 'no turn'}"
        raise InputError(f"{self._miner.flag}: turn {epoch} {whose}, and {theirs}; leave out the epoch or the flag")

    def none_found(self, what: str) -> NotFoundError:
        """The error for a miner who has no such turn, with what they do have, and what could not be searched."""
        publisher = self._publisher
        clauses = [f"{self._miner.flag}: {self._miner} has no {what} on this source"]
        if self.seats:
            clauses.append(f"the indexes give it {self._listed(self.seats)}")
        clauses += self._gaps()
        clauses.append(publisher.moved_on or f"check {self._miner.flag} and --source")
        return NotFoundError("; ".join(clauses))

    def _gaps(self) -> list[str]:
        gaps = list(self._publisher.unreadable.values())[:1]
        if self._unsearched:
            gaps.append(f"the miner of {count(self._unsearched, 'turn')} is in no index, and was not found")
        return gaps

    def _listed(self, seats: list[Seat], beside: Seat | None = None) -> str:
        def named(seat: Seat) -> str:
            marks = [seat.decision.upper() if seat.decision else "no decision"]
            if beside and seat.hotkey and beside.hotkey and seat.hotkey != beside.hotkey:
                marks.append("another hotkey's")
            return f"{seat.epoch} ({', '.join(marks)})"

        if not seats:
            return ""
        return f"{'turn' if len(seats) == 1 else 'turns'} {join_truncated(map(named, seats), _TURNS_NAMED)}"

    def introduce(self, report: Report, chosen: Seat | None = None) -> Report:
        """The report of the chosen turn, or of a range, led by a line on whose turns these are."""
        if chosen:
            others = self._listed([seat for seat in self.seats if seat.epoch != chosen.epoch], beside=chosen)
            line = f"Turn {chosen.epoch} is listed under {chosen.holder}. "
            line += f"That {'UID' if self._miner.hotkey is None else 'hotkey'} "
            line += f"also has {others}." if others else "has no other turn."
        else:
            line = f"Only the turns of {self._miner}. On this source it has {self._listed(self.seats, self.seats[0])}."
        if gaps := self._gaps():
            line += f" There may be more: {'; '.join(gaps)}."
        section: dict[str, Any] = {
            "hotkey": chosen.hotkey if chosen else self._miner.hotkey,
            "uid": chosen.uid if chosen else self._miner.uid,
            "turns": [vars(seat) for seat in self.seats],
        }
        return replace(report, summary=(line, *report.summary), sections=report.sections | {"miner": section})


def audit_chosen_turn(
    source: Source, epoch: int | str | None, miner: NamedMiner, audit: Callable[[str], Report]
) -> Report:
    """`audit` of the turn that an epoch, a miner or both name, with what only other turns can add to its report."""
    if not miner.is_named:
        if epoch is None:
            raise InputError("EPOCH is missing; give one such as 214 or latest, or name a miner with --hotkey or --uid")
        return beside_greens(audit(str(epoch)), source.open)
    publisher = source.open()
    turns = MinerTurns(publisher, miner)
    seat = turns.choose(epoch)
    return beside_greens(turns.introduce(audit(str(seat.epoch)), seat), lambda: publisher)
