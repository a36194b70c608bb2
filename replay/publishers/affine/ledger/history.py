"""What the ledger (gate.json), the indexes and k1.json say of each epoch, side by side."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from replay.document import Document
from replay.findings import Findings
from replay.publishers.affine.gate import claims
from replay.publishers.affine.gate.records import Records
from replay.publishers.affine.gate.runs import one_run
from replay.publishers.affine.publisher import K1, LEDGER, AffinePublisher, Index
from replay.trust import Basis, CannotRunError, nothing_to_check
from replay.wording import count, join_truncated

INDEXES = tuple(claims.CLAIM_OF_ROW)
"""The files that make a history, in order of precedence."""

EPOCHS_SHOWN = 8
"""In one warning."""


@dataclass(eq=False)
class Epoch:
    """One epoch's row in each index that has one."""

    number: int
    records: Records
    rows: dict[Index, Document] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """For the timeline."""

    @classmethod
    def of(cls, number: int, listed: list[tuple[Index, Document]]) -> Self:
        """A row that skips the epoch claims nothing, and replaces no other. Nor does one of an earlier run."""
        skips = {index: row for index, row in listed if row.hint("status") == "skip"}
        stated = [claims.CLAIM_OF_ROW[index](row) for index, row in listed if row.hint("status") != "skip"]
        run = one_run(stated)
        in_use = {claim.document for claim in run.claims}
        rows = skips | {index: row for index, row in listed if row in in_use}
        return cls(number, Records(number, claims=run.claims, other_runs=run.others), rows)

    def get(self, name: str) -> Any:
        """A value by its name in `gate.claims`, from the first index that states it."""
        return self.records.first(name)

    def in_index(self, index: Index, path: str, default: Any = None) -> Any:
        """A field of one index's row, by the publisher's own key. A malformed one counts as absent."""
        if index not in self.rows:
            return default
        return self.rows[index].hint(path, default)

    @property
    def is_overridden(self) -> bool:
        """Whether the operator replaced the gate's verdict."""
        return K1 in self.rows and claims.is_overridden(self.rows[K1])

    @property
    def is_stale(self) -> bool:
        """Whether any of its rows lags or is only in an archived copy, and so may have been corrected since."""
        return any(claim.is_stale for claim in self.records.claims)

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
        is_promoted = self.in_index(LEDGER, "verdict") == "promoted"
        # An override hides the gate's own verdict, unless another file gives it.
        may_have_won = self.is_overridden and self.get("decision") is None
        return may_have_won or is_promoted or "green" in said or "timeout-promote" in said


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
        by_number: dict[int, list[tuple[Index, Document]]] = {}
        for index, listed in rows.items():
            for row in listed:
                by_number.setdefault(row[index.key], []).append((index, row))
        return cls({number: Epoch.of(number, by_number[number]) for number in sorted(by_number)}, files, publisher)

    @cached_property
    def turns(self) -> list[Epoch]:
        """The epochs that were not skipped."""
        return [epoch for epoch in self.epochs.values() if epoch.is_turn]

    @cached_property
    def k1_turns(self) -> list[Epoch]:
        """The turns that k1.json lists as such, and so gives a miner for."""
        listed = [epoch for epoch in self.turns if K1 in epoch.rows]
        return [epoch for epoch in listed if epoch.in_index(K1, "status") != "skip"]

    def require_k1(self) -> Document:
        """The newest k1.json. Raises CannotRunError without it, excused if one file is audited alone."""
        if K1 not in self.files:
            reason = "k1.json was not read"
            raise nothing_to_check(reason) if self.publisher is None else CannotRunError(reason)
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
