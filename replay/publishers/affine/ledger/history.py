"""What the ledger, the indexes and k1.json say of each epoch, side by side."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from replay.document import Document
from replay.publishers.affine.gate import claims
from replay.publishers.affine.gate.records import Records
from replay.publishers.affine.publisher import GATE_INDEX, K1, LEDGER, TURNS, AffinePublisher, Index
from replay.wording import count

_CLAIMS = {LEDGER: claims.of_ledger, GATE_INDEX: claims.of_gate_index, TURNS: claims.of_turns_index, K1: claims.of_k1}
READ = tuple(_CLAIMS)
OVERRIDES = ("signed_verdict", "regate", "rejudge")


@dataclass
class Epoch:
    number: int
    records: Records
    rows: dict[Index, Document] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """For the timeline."""

    def get(self, name: str) -> Any:
        return self.records.first(name)

    def of(self, index: Index, path: str, default: Any = None) -> Any:
        return self.rows[index].get(path, default) if index in self.rows else default

    @property
    def is_overridden(self) -> bool:
        return any(self.of(K1, key) for key in OVERRIDES)

    @property
    def is_turn(self) -> bool:
        return self.of(K1, "status") != "skip" or self.get("decision") is not None

    @property
    def verdict(self) -> str | None:
        """As it counts for pay, where an operator may have replaced the gate's decision."""
        return self.of(K1, "verdict") if self.is_overridden else self.get("decision") or self.of(K1, "verdict")

    @property
    def may_promote(self) -> bool:
        said = {self.get("decision"), self.of(K1, "verdict"), self.of(LEDGER, "applied")}
        return self.is_overridden or bool(said & {"green", "timeout-promote"})


@dataclass
class History:
    epochs: dict[int, Epoch]
    files: dict[Index, Document]
    """The newest copy of each."""
    publisher: AffinePublisher | None

    @classmethod
    def of(
        cls, rows: dict[Index, list[Document]], files: dict[Index, Document], publisher: AffinePublisher | None
    ) -> "History":
        epochs: dict[int, Epoch] = {}
        for index, listed in rows.items():
            for row in listed:
                number = row[index.key]
                epoch = epochs.setdefault(number, Epoch(number, Records(number)))
                if index not in epoch.rows or row.get("status") != "skip":
                    epoch.rows[index] = row
                if row.get("status") != "skip" and not (index is K1 and epoch.is_overridden and epoch.records.claims):
                    epoch.records.claims.append(_CLAIMS[index](row))
        return cls(dict(sorted(epochs.items())), files, publisher)

    @property
    def turns(self) -> list[Epoch]:
        return [epoch for epoch in self.epochs.values() if epoch.is_turn]


def covering(epochs: Iterable[Epoch]) -> str:
    numbers = sorted({epoch.number for epoch in epochs})
    return f"{count(len(numbers), 'epoch')} from {numbers[0]} to {numbers[-1]}" if numbers else "no epoch"
