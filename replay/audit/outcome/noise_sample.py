"""A cheap look at the noise: a few rollouts run in the second precision, with their gradient at the probes alone.

It is an estimate, so it may only clear. A figure passes on it if it would pass with `CLEARING_SHARE` of that noise, and
any other goes on to the whole second replay. docs/weights.md has the method.

Shapes: U units that have a gradient, S of them in the sample, P probes.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from replay.audit.outcome.probes import probe_runs, probe_sizes
from replay.bf16 import Array, sum_of_squares

if TYPE_CHECKING:
    from replay.engine.gradient import Gradient
    from replay.engine.run import Scored

CLEARING_SHARE = 0.75
MOST_TOKENS = 0.2
"""Of the batch's. A sampled token costs about 0.6 of what it did in the replay."""
ENOUGH_UNITS = 12
ENOUGH_TOKENS = 0.05
"""The draw stops early once it has both."""
WORTHWHILE_TOKENS = 0.5
"""If even the shortest unit is longer than this, the whole second replay costs little more."""
UNEVENNESS = 1.5
"""The other units are never taken to be noisier than this many times the sampled ones, in variance."""
PREFERENCE = 3
"""A unit's odds in the draw are this power of its energy for each token."""
DRAW_STREAM = 1
"""Keeps this draw apart from the others that use the auditor's seed."""
TINY = 1e-300


def usual_share(rollouts: int) -> float:
    """Of a batch's tokens: about what the draw takes, if the rollouts are of one length."""
    return min(MOST_TOKENS, max(ENOUGH_TOKENS, ENOUGH_UNITS / rollouts))


def _units_at_probes(gradient: "Gradient", active_U: Array) -> Iterator[tuple[str, slice, Array, Array]]:
    """A tensor's name, a run of its probes, the units' gradients there, and each probe's size."""
    for name, positions in gradient.probes.positions.items():
        for run in probe_runs(len(positions), gradient.probes.units):
            x_UP = gradient.unit_gradients(name, active_U, run)
            yield name, run, x_UP, probe_sizes(np.sqrt(np.einsum("up,up->p", x_UP, x_UP, dtype=np.float64)))


def _energies(x_UP: Array, size_P: Array) -> Array:
    """Each unit's sum of squares, in units of the probes' sizes, so that no tensor outweighs the rest."""
    weight_P = np.divide(1, size_P**2, out=np.zeros_like(size_P), where=size_P**2 > TINY)
    return np.einsum("up,up,p->u", x_UP, x_UP, weight_P, dtype=np.float64)


def unit_energies(gradient: "Gradient", active_U: Array) -> Array:
    """How much of the gradient at the probes comes from each unit."""
    return np.sum([_energies(x_UP, size_P) for _, _, x_UP, size_P in _units_at_probes(gradient, active_U)], axis=0)


def draw_units(tokens: Sequence[int], energies: Array, seed: int) -> list[int]:
    """Empty if no sample is worth taking.

    In a trained model a few rollouts give most of the gradient, and most of the noise. So those with the most for their
    length are far the likeliest, which leaves the least to be guessed.
    """
    lots = np.random.default_rng([seed, DRAW_STREAM, 0]).exponential(size=len(tokens))
    order = np.argsort(-((energies / tokens) ** PREFERENCE) / lots, kind="stable")
    pool = [number for number in order.tolist() if energies[number] > 0]
    total = sum(tokens)
    drawn: list[int] = []
    taken = 0
    for number in pool:
        if len(drawn) >= ENOUGH_UNITS and taken >= ENOUGH_TOKENS * total:
            break
        if taken + tokens[number] <= MOST_TOKENS * total:
            drawn.append(number)
            taken += tokens[number]
    if drawn or not pool:
        return sorted(drawn)
    shortest = min(pool, key=tokens.__getitem__)
    return [shortest] if tokens[shortest] <= WORTHWHILE_TOKENS * total else []


@dataclass(frozen=True)
class ProbedGap:
    """At one tensor's probes."""

    gradient_P: Array
    """The whole batch's, in our first precision."""
    gap_P: Array
    """The sample's gradient in our second precision, less its gradient in our first."""


@dataclass
class _Measured:
    gaps: dict[str, ProbedGap]
    gap_energies_S: Array
    batch_energy: float
    """Of the sum of all units' gradients, as the next is of the sampled units'."""
    sample_energy: float


@dataclass(frozen=True)
class SampledGradients:
    """The sample's gradient in the second precision, beside the whole batch's in the first."""

    first: "Gradient"
    second: "Gradient"
    active_U: Array
    places_S: Array
    """Where the sampled units lie among those that have a gradient."""
    energies_U: Array

    def second_units(self, name: str, run: slice) -> Array:
        """[sampled units, probes]"""
        return self.second.unit_gradients(name, np.arange(len(self.places_S)), run)

    @cached_property
    def _measured(self) -> _Measured:
        measured = _Measured({}, np.zeros(len(self.places_S)), 0.0, 0.0)
        runs = defaultdict(list)
        for name, run, x_UP, size_P in _units_at_probes(self.first, self.active_U):
            x_SP = x_UP[self.places_S]
            gaps_SP = self.second_units(name, run) - x_SP
            gradient_P = x_UP.sum(axis=0, dtype=np.float64)
            runs[name].append((gradient_P, gaps_SP.sum(axis=0, dtype=np.float64)))
            measured.gap_energies_S += _energies(gaps_SP, size_P)
            # What the units share sets each probe's size, so a weight for each would hide how much of it cancels.
            weight = len(size_P) / max(sum_of_squares(size_P), TINY)
            measured.batch_energy += sum_of_squares(gradient_P) * weight
            measured.sample_energy += sum_of_squares(x_SP.sum(axis=0, dtype=np.float64)) * weight
        for name, parts in runs.items():
            measured.gaps[name] = ProbedGap(*(np.concatenate(each) for each in zip(*parts, strict=True)))
        return measured

    def gaps(self) -> dict[str, ProbedGap]:
        """For each tensor that has probes."""
        return self._measured.gaps

    def scale(self) -> float:
        """How many times the sample's gap the whole batch's is taken to be: the least that any reckoning gives."""
        measured = self._measured
        energies_S = self.energies_U[self.places_S]
        # The other units get the sample's median noise for their energy, so that one wild unit speaks for no other.
        usual = float(np.quantile(measured.gap_energies_S / energies_S, 0.5, method="lower"))
        others = usual * max(0.0, float(self.energies_U.sum() - energies_S.sum()))
        by_energy = 1 + others / max(float(measured.gap_energies_S.sum()), TINY)
        # Where rollouts cancel each other's gradients, they can cancel each other's noise too.
        by_cancelling = measured.batch_energy / max(measured.sample_energy, TINY)
        by_number = 1 + UNEVENNESS * (len(self.active_U) / len(self.places_S) - 1)
        return math.sqrt(min(by_energy, by_cancelling, by_number))


@dataclass(frozen=True)
class NoiseSample:
    scored: "Scored"
    """The sampled rows, in the second precision, with the first's reference scores."""
    gradients: SampledGradients | None
    """None where there are no probes, because no weights were published."""
