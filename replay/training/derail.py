"""A rollout that rambles to the token cap is cut soon after its log-probs collapse, so that only that is punished."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from replay.bf16 import Array
from replay.training.plan import Scorer
from replay.training.rows import Readout, Row


@dataclass(frozen=True)
class Derail:
    """A row derails at the end of the first `window` of tokens whose mean log-prob is under `threshold`."""

    window: int
    threshold: float
    tail: int
    """The tokens that are kept after that."""

    def window_means(self, logp_K: Array) -> Array:
        """Entry i is the mean of the window that ends at token i + window - 1."""
        if len(logp_K) < self.window:
            return np.empty(0)
        return np.lib.stride_tricks.sliding_window_view(logp_K.astype(np.float64), self.window).mean(axis=1)

    def index(self, logp_K: Array) -> int | None:
        """The token at which a row derails, if it does."""
        below = np.flatnonzero(self.window_means(logp_K) < self.threshold)
        return int(below[0]) + self.window - 1 if len(below) else None

    def find(self, rows: Sequence[Row], scorer: Scorer) -> list[Row]:
        """The rows, each with where it derails by the policy's own log-probs. Only liable rows are run."""
        liable = [number for number, row in enumerate(rows) if is_liable(row)]
        scores = scorer.policy([rows[number].tokens for number in liable], Readout(), "Finding derails")
        indices = {number: self.index(each.logp_K) for number, each in zip(liable, scores, strict=True)}
        return [replace(row, derail_index=indices.get(number)) for number, row in enumerate(rows)]


def is_liable(row: Row) -> bool:
    """Only a capped, losing rollout is ever cut."""
    return row.capped and row.advantage < 0


def kept_tokens(length: int, index: int | None, rule: Derail | None) -> int:
    """How many of an output's tokens count."""
    if index is None or rule is None:
        return length
    return min(length, index + 1 + rule.tail)
