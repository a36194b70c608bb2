"""Grades of a head and a candidate whose true difference is known, for testing what is called noise."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

GRADES = ("correct", "wrong", "unresolved", "capped", "errored")
"""They exclude one another here: an unresolved answer is one that was not capped."""
CORRECT, WRONG, UNRESOLVED, CAPPED, ERRORED = range(len(GRADES))

Grades = NDArray[np.int64]
"""An index into GRADES, by task and sample."""


@dataclass(frozen=True)
class Trial:
    """How a gate samples its two sides."""

    tasks: int
    head_samples: int
    candidate_samples: int
    shares: tuple[float, ...] = (0.62, 0.18, 0.1, 0.095, 0.005)
    """The head's mean share of each grade."""
    shift: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0, 0.0)
    """What the candidate adds to each."""
    weight_spread: float = 0.0
    """The standard deviation of the log of the tasks' weights."""
    sameness: float = 0.0
    """How often a sample repeats the first of its own side on that task."""
    shared_seeds: float = 0.0
    """How often a candidate's sample has the luck of the head's."""

    def run(self, rng: np.random.Generator) -> tuple[Grades, Grades, list[float]]:
        """The head's grades, the candidate's, and the weights. Tasks differ widely in how hard they are."""
        chances = rng.dirichlet(2 * np.array(self.shares), self.tasks)
        shifted = chances * (1 + np.array(self.shift) / np.array(self.shares))
        head_luck, luck = (self._luck(rng, samples) for samples in (self.head_samples, self.candidate_samples))
        is_shared = rng.random(luck.shape) < self.shared_seeds
        luck = np.where(is_shared, head_luck[:, : self.candidate_samples], luck)
        weights = np.exp(self.weight_spread * rng.standard_normal(self.tasks))
        return _graded(head_luck, chances), _graded(luck, shifted), weights.tolist()

    def _luck(self, rng: np.random.Generator, samples: int) -> NDArray[np.float64]:
        luck = rng.random((self.tasks, samples))
        return np.where(rng.random(luck.shape) < self.sameness, luck[:, :1], luck)


def _graded(luck: NDArray[np.float64], chances: NDArray[np.float64]) -> Grades:
    edges = np.cumsum(chances, axis=1) / chances.sum(axis=1, keepdims=True)
    return (luck[:, :, None] >= edges[:, None, :-1]).sum(axis=2)
