"""How the values of two tensors of one shape differ, whatever their types."""

from dataclasses import dataclass, replace

import numpy as np

from replay.bf16 import Array
from replay.checkpoints.numbers import difference, exact
from replay.checkpoints.tally import Tally
from replay.checkpoints.tensors import StoredTensor, spans

LARGEST_CHANGE = 1e100
"""Changes are capped here for the cosine, so that their squares stay finite."""

Number = int | float | complex


@dataclass
class Gaps:
    differing: int = 0
    largest: float = 0.0
    """Among the gaps that are finite."""
    not_finite: int = 0
    """Differing values whose gap is NaN or infinite."""
    example: tuple[int, Number, Number] | None = None
    """A flat position and its two values. A gap that is not finite is preferred."""
    other_bits: int = 0
    """Equal values of one type in other bits: -0 against 0, or two kinds of NaN."""
    shared_not_finite: int = 0
    """NaN or the same infinity on both sides."""
    tally: Tally | None = None
    """Of the two updates, if their common head is known."""
    not_finite_updates: int = 0

    @classmethod
    def between(cls, first: StoredTensor, second: StoredTensor, base: StoredTensor | None = None) -> "Gaps":
        """Reads each tensor once, a chunk at a time."""
        gaps = cls(tally=Tally() if base else None)
        for start, stop in spans(first.size):
            first_bits = first.bits(start, stop)
            second_bits = second.bits(start, stop)
            a = exact(first_bits, first.dtype)
            b = exact(second_bits, second.dtype)
            is_one_type = first.dtype == second.dtype
            suspects = np.flatnonzero(first_bits != second_bits) if is_one_type else _may_differ(a, b)
            at = gaps._add(start, a, b, suspects)
            if is_one_type:
                gaps.other_bits += len(suspects) - len(at)
            gaps.shared_not_finite += _not_finite(a) - _not_finite(a[at])
            if base:
                gaps._add_updates(exact(base.bits(start, stop), base.dtype), a, b, differing=len(at))
        return gaps

    def _add(self, start: int, a: Array, b: Array, suspects: Array) -> Array:
        """Returns the positions at which the values differ."""
        sizes = np.abs(difference(a[suspects], b[suspects]))
        at = suspects[sizes != 0]
        sizes = sizes[sizes != 0]
        wild = at[~np.isfinite(sizes)]
        if len(wild) and not self.not_finite:
            self.example = start + int(wild[0]), a[wild[0]].item(), b[wild[0]].item()
        elif len(at) and not self.example:
            self.example = start + int(at[0]), a[at[0]].item(), b[at[0]].item()
        self.differing += len(at)
        self.not_finite += len(wild)
        self.largest = max(self.largest, float(sizes[np.isfinite(sizes)].max(initial=0.0)))
        return at

    def _add_updates(self, base: Array, a: Array, b: Array, differing: int) -> None:
        at = np.union1d(_may_differ(base, a), _may_differ(base, b))
        changes = np.stack([difference(a[at], base[at]), difference(b[at], base[at])])
        moved = int(np.count_nonzero((changes != 0).any(axis=0)))
        self.not_finite_updates += _not_finite(changes)
        if np.iscomplexobj(changes):
            changes = np.concatenate([changes.real, changes.imag], axis=1)
        first, second = np.where(np.isfinite(changes), changes, 0).clip(-LARGEST_CHANGE, LARGEST_CHANGE)
        tally = replace(Tally.of(np.zeros_like(first), first, second), moved=moved, differing=differing)
        self.tally = (self.tally or Tally()) + tally


def _may_differ(first: Array, second: Array) -> Array:
    """numpy compares an integer with another type through doubles, which can hide a difference."""
    if first.dtype != second.dtype and any(each.dtype.kind in "iu" for each in (first, second)):
        return np.arange(len(first))
    with np.errstate(invalid="ignore"):
        return np.flatnonzero(first != second)


def _not_finite(values: Array) -> int:
    return values.size - int(np.count_nonzero(np.isfinite(values)))
