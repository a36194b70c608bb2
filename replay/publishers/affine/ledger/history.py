"""What the ledger (gate.json), the indexes and k1.json say of each epoch, side by side."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from replay.document import Document
from replay.findings import Findings
from replay.publishers.affine.gate import claims
from replay.publishers.affine.gate.records import Records
from replay.publishers.affine.publisher import GATE_INDEX, K1, LEDGER, TURNS, AffinePublisher, Index
from replay.trust import Basis, CannotRunError
from replay.wording import count, join_truncated

_CLAIM_OF_ROW = {
    LEDGER: claims.of_ledger,
    GATE_INDEX: claims.of_gate_index,
    TURNS: claims.of_turns_index,
    K1: claims.of_k1,
}
INDEXES = tuple(_CLAIM_OF_ROW)
"""The files that make a history, in order of precedence."""

_OVERRIDE_KEYS = ("signed_verdict", "regate", "rejudge")
"""Any of these in a row of k1.json shows that the operator replaced the verdict."""

EPOCHS_SHOWN = 8
"""In one warning."""


@dataclass
class Epoch:
    """One epoch's row in each index that has one."""

    number: int
    records: Records
    rows: dict[Index, Document] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """For the timeline."""

    def add_row(self, index: Index, row: Document) -> None:
        """Take in a row. One that skips the epoch claims nothing, and replaces no other."""
        if row.get("status") == "skip":
            self.rows.setdefault(index, row)
            return
        self.rows[index] = row
        # An override shows only in k1.json, whose figures may then honestly differ from the rest.
        if index is K1 and self.is_overridden and self.records.claims:
            return
        self.records.claims.append(_CLAIM_OF_ROW[index](row))

    def get(self, name: str) -> Any:
        """A value by its name in `gate.claims`, from the first index that states it."""
        return self.records.first(name)

    def in_index(self, index: Index, path: str, default: Any = None) -> Any:
        """A field of one index's row, by the publisher's own key."""
        if index not in self.rows:
            return default
        return self.rows[index].get(path, default)

    @property
    def is_overridden(self) -> bool:
        """Whether the operator replaced the gate's verdict."""
        return any(self.in_index(K1, key) for key in _OVERRIDE_KEYS)

    @property
    def is_turn(self) -> bool:
        """False only if k1.json skips the epoch and no file has a decision for it."""
        return self.in_index(K1, "status") != "skip" or self.get("decision") is not None

    @property
    def verdict(self) -> str | None:
        """As it counts for pay, where an operator may have replaced the gate's decision."""
        if self.is_overridden:
            return self.in_index(K1, "verdict")
        return self.get("decision") or self.in_index(K1, "verdict")

    @property
    def may_promote(self) -> bool:
        """Whether any file gives a ground for its candidate to become the head."""
        said = {self.get("decision"), self.in_index(K1, "verdict"), self.in_index(LEDGER, "applied")}
        return self.is_overridden or "green" in said or "timeout-promote" in said


@dataclass
class History:
    """Every epoch that has a row in any index."""

    epochs: dict[int, Epoch]
    """By number, in ascending order."""
    files: dict[Index, Document]
    """The newest copy of each."""
    publisher: AffinePublisher | None

    @classmethod
    def of(
        cls,
        rows: dict[Index, list[Document]],
        files: dict[Index, Document],
        publisher: AffinePublisher | None,
    ) -> Self:
        """Group the rows by epoch. Their indexes must come in the order of `INDEXES`."""
        epochs: dict[int, Epoch] = {}
        for index, listed in rows.items():
            for row in listed:
                number = row[index.key]
                if number not in epochs:
                    epochs[number] = Epoch(number, Records(number))
                epochs[number].add_row(index, row)
        return cls(dict(sorted(epochs.items())), files, publisher)

    @property
    def turns(self) -> list[Epoch]:
        """The epochs that were not skipped."""
        return [epoch for epoch in self.epochs.values() if epoch.is_turn]

    @property
    def k1_turns(self) -> list[Epoch]:
        """The turns that k1.json lists as such, and so gives a miner for."""
        listed = [epoch for epoch in self.turns if K1 in epoch.rows]
        return [epoch for epoch in listed if epoch.in_index(K1, "status", default="turn") == "turn"]

    def require_k1(self) -> Document:
        """The newest k1.json. Raises CannotRunError without it, excused if one file is audited alone."""
        if K1 not in self.files:
            raise CannotRunError("k1.json was not read", excused=self.publisher is None)
        return self.files[K1]

    def epochs_in(self, index: Index) -> list[int]:
        """The numbers of the epochs that have a row in this index."""
        return [number for number, epoch in self.epochs.items() if index in epoch.rows]


def describe_span(epochs: Iterable[Epoch]) -> str:
    """Such as "6 epochs from 1 to 9"."""
    numbers = sorted({epoch.number for epoch in epochs})
    if not numbers:
        return "no epoch"
    return f"{count(len(numbers), 'epoch')} from {numbers[0]} to {numbers[-1]}"


def warn_of(found: Findings, epochs: list[Epoch], *, note: str, explanation: str) -> None:
    """Give one warning for all these epochs, if there are any, and mark each in the timeline."""
    if not epochs:
        return
    for epoch in epochs:
        epoch.notes.append(note)
    noun = "epochs" if len(epochs) > 1 else "epoch"
    numbers = join_truncated((epoch.number for epoch in epochs), limit=EPOCHS_SHOWN)
    found.note(Basis.ODDITY, f"{noun} {numbers}: {explanation}")
