"""Probes: the changed weights, drawn with the auditor's seed, at which the replay notes each rollout's gradient."""

import math
from dataclasses import dataclass

import numpy as np

from replay.bf16 import Array

MAX_UNITS = 2000
"""Beyond this many rollouts, attribution fits a weight to each group. It is the largest batch that we have run."""
LEAST_PROBES = 2**16
PROBES_PER_UNIT = 256
"""A unit's standard error goes as the root of units over probes."""
MAX_NOTED_VALUES = 2**28
"""Units times probes: 1.1 GB of scratch for each fp32 replay."""
READ_VALUES = 2**22
"""Units times probes read at once. Noise is measured within each such run of a tensor's probes."""
NOISE_FLOOR = 0.3
"""Of a tensor's usual gradient, for noise that does not shrink with a weight's own."""


def probe_runs(probes: int, units: int) -> list[slice]:
    """One tensor's probes, in even runs that are small enough to read for all units."""
    runs = math.ceil(probes * units / READ_VALUES)
    return [slice(run * probes // runs, (run + 1) * probes // runs) for run in range(runs)]


def probe_sizes(lengths: Array) -> Array:
    """What each probe's noise goes with, from the length of its units' gradients."""
    return np.hypot(lengths, NOISE_FLOOR * np.median(lengths))


def probes_wanted(rows: int) -> int:
    """How many probes a batch of this many rollouts gets, if that many weights changed."""
    units = min(max(rows, 1), MAX_UNITS)
    return max(LEAST_PROBES, min(PROBES_PER_UNIT * units, MAX_NOTED_VALUES // units))


def noted_values(rows: int, weights: int) -> int:
    """The most values that a replay notes at its probes, in a model of this many weights."""
    return min(rows, MAX_UNITS) * min(weights, probes_wanted(rows))


@dataclass(frozen=True)
class Entrants:
    """Changed weights of one tensor, each with a lot between 0 and 1."""

    tensor: str
    at: Array
    """Ascending flat indices."""
    fall: Array
    """How far the published step lowered each."""
    lots: Array

    def below(self, limit: float) -> "Entrants":
        """Those whose lot is under the limit."""
        kept = self.lots < limit
        return Entrants(self.tensor, self.at[kept], self.fall[kept], self.lots[kept])


class ProbeDraw:
    """Keeps the weights with the lowest lots: an even sample, which needs no published count of the changes."""

    def __init__(self, wanted: int) -> None:
        self.wanted = wanted
        self.limit = 1.0
        """A lot that is not under this has already lost."""
        self._entrants: list[Entrants] = []
        self._held = 0

    def add(self, entrants: Entrants) -> None:
        """Enter a chunk's weights. Within a tensor, chunks must come in order."""
        self._entrants.append(entrants.below(self.limit))
        self._held += len(self._entrants[-1].at)
        if self._held > 2 * self.wanted:
            self._thin()

    def drawn(self) -> dict[str, tuple[Array, Array]]:
        """For each tensor that has probes, their flat indices and how far each fell."""
        self._thin()
        by_tensor: dict[str, list[Entrants]] = {}
        for each in self._entrants:
            if len(each.at):
                by_tensor.setdefault(each.tensor, []).append(each)
        return {
            tensor: (np.concatenate([each.at for each in chunks]), np.concatenate([each.fall for each in chunks]))
            for tensor, chunks in by_tensor.items()
        }

    def _thin(self) -> None:
        if self._held <= self.wanted:
            return
        lots = np.concatenate([each.lots for each in self._entrants])
        self.limit = float(np.partition(lots, self.wanted)[self.wanted])
        self._entrants = [each.below(self.limit) for each in self._entrants]
        self._held = sum(len(each.at) for each in self._entrants)
