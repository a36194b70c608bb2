"""Adapters in memory, compared by their products B A, which are all that a fold takes from them.

No product is ever formed: each figure comes from rank-sized matrices.
Shapes: R is the rank, I a module's inputs and O its outputs.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from replay.audit.adaptation import AdapterClaims
from replay.bf16 import Array
from replay.folding.adapter import Factors, LowRank


def ratio(part: float, whole: float) -> float:
    """Nothing is no share of nothing, and anything is infinitely many times it."""
    if whole == 0:
        return math.inf if part else 0.0
    return part / whole


@dataclass(frozen=True, eq=False)
class Pair:
    a_RI: Array
    b_OR: Array

    @classmethod
    def read(cls, factors: Factors) -> "Pair":
        return cls(factors.a.whole(), factors.b.whole())

    def dots_O(self, other: "Pair") -> Array:
        """Of each row of this product with the same row of the other."""
        gram_RR = self.a_RI.astype(np.float64) @ other.a_RI.astype(np.float64).T
        return ((self.b_OR @ gram_RR) * other.b_OR).sum(axis=1)

    @cached_property
    def squares_O(self) -> Array:
        return np.abs(self.dots_O(self))


Adapter = Mapping[str, Pair]
"""By the name of the head's weight."""


@dataclass(frozen=True)
class Published:
    """The winner's adapter, once it is known to have the recipe's tensors."""

    adapter: Adapter
    low_rank: LowRank
    weights_sha256: str | None
    claims: AdapterClaims | None


def product_norm(adapter: Adapter) -> float:
    """Of every B A together, before alpha / rank."""
    return math.sqrt(math.fsum(float(pair.squares_O.sum()) for pair in adapter.values()))


@dataclass(frozen=True, eq=False)
class Gap:
    """Between two products, or two whole adapters, by output row. Errors are shares of ours."""

    theirs_O: Array
    """A row's squared length, as is the next."""
    ours_O: Array
    dots_O: Array

    @classmethod
    def between(cls, theirs: Pair, ours: Pair) -> "Gap":
        return cls(theirs.squares_O, ours.squares_O, theirs.dots_O(ours))

    @cached_property
    def _squared_errors_O(self) -> Array:
        return np.maximum(self.theirs_O + self.ours_O - 2 * self.dots_O, 0)

    @property
    def cosine(self) -> float:
        """Two products of 0 agree."""
        lengths = math.sqrt(float(self.theirs_O.sum())) * math.sqrt(float(self.ours_O.sum()))
        if lengths == 0:
            return float(self.distance == 0)
        return max(-1.0, min(1.0, float(self.dots_O.sum()) / lengths))

    @property
    def distance(self) -> float:
        return math.sqrt(ratio(float(self._squared_errors_O.sum()), float(self.ours_O.sum())))

    @property
    def size(self) -> float:
        """Theirs, as a multiple of ours."""
        return math.sqrt(ratio(float(self.theirs_O.sum()), float(self.ours_O.sum()))) if self.distance else 1.0

    @cached_property
    def row_errors_O(self) -> Array:
        """In units of our root-mean-square row."""
        typical = float(self.ours_O.mean())
        if typical == 0:
            return np.where(self._squared_errors_O > 0, np.inf, 0.0)
        return np.sqrt(self._squared_errors_O / typical)


@dataclass(frozen=True, eq=False)
class Comparison:
    modules: Mapping[str, Gap]

    @classmethod
    def of(cls, theirs: Adapter, ours: Adapter) -> "Comparison":
        return cls({name: Gap.between(theirs[name], pair) for name, pair in ours.items()})

    @cached_property
    def whole(self) -> Gap:
        return self.without({})

    @property
    def worst_row(self) -> float:
        return max(float(gap.row_errors_O.max()) for gap in self.modules.values())

    def without(self, rows: Mapping[str, Array]) -> Gap:
        """All but some rows of some modules."""
        kept = [
            [np.delete(column_O, rows.get(name, [])) for column_O in (gap.theirs_O, gap.ours_O, gap.dots_O)]
            for name, gap in self.modules.items()
        ]
        return Gap(*map(np.concatenate, zip(*kept, strict=True)))
