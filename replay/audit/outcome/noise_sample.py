"""A cheap look at the noise: a few rollouts run in the second precision, with their gradient at the probes alone.

It is an estimate, so it may only clear. A figure passes on it if it would pass with `CLEARING_SHARE` of that noise, and
any other goes on to the whole second replay. docs/weights.md has the method.

Shapes: U units that have a gradient, S of them in the sample, P probes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from replay.audit.outcome.probes import probe_runs, probe_sizes
from replay.bf16 import Array, sum_of_squares
from replay.training.rows import Row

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
DRAW_STREAM = 1
"""Keeps this draw apart from the others that use the auditor's seed."""
TINY = 1e-300


def usual_share(rollouts: int) -> float:
    """Of a batch's tokens: about what the draw takes, if the rollouts are of one length."""
    return min(MOST_TOKENS, max(ENOUGH_TOKENS, ENOUGH_UNITS / rollouts))


def draw_units(units: Sequence[range], rows: Sequence[Row], scored: "Scored", seed: int) -> list[int]:
    """Whole groups as far as they fit, since rollouts of one prompt share noise. Empty if no sample is worth taking."""
    tokens = [sum(len(scored.terms[row].objective.tokens.tokens) for row in unit) for unit in units]
    active = [number for number, unit in enumerate(units) if any(scored.terms[row].has_gradient for row in unit)]
    # A row with no advantage has the KL term's gradient alone, which is faint, and noisier for its size.
    pool = [number for number in active if any(rows[row].advantage for row in units[number])] or active
    random = np.random.default_rng([seed, DRAW_STREAM, 0])
    groups = [list(members) for _, members in groupby(pool, key=lambda number: rows[units[number].start].group)]
    order = [number for group in random.permutation(len(groups)) for number in random.permutation(groups[group])]

    total = sum(tokens)
    drawn: list[int] = []
    taken = 0
    for number in order:
        if len(drawn) >= ENOUGH_UNITS and taken >= ENOUGH_TOKENS * total:
            break
        if taken + tokens[number] <= MOST_TOKENS * total:
            drawn.append(int(number))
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
class _Energies:
    """Sums of squares over the probes, in units of their sizes, so that no tensor outweighs the rest."""

    gradient_U: Array
    gap_S: Array
    batch: float = 0.0
    sample: float = 0.0


@dataclass(frozen=True)
class SampledGradients:
    """The sample's gradient in the second precision, beside the whole batch's in the first."""

    first: "Gradient"
    second: "Gradient"
    active_U: Array
    places_S: Array
    """Where the sampled units lie among those that have a gradient."""
    slopes_U: Array
    """Each unit's sum of squared slopes in its scores."""

    def second_units(self, name: str, run: slice) -> Array:
        """[sampled units, probes]"""
        return self.second.unit_gradients(name, np.arange(len(self.places_S)), run)

    @cached_property
    def _measured(self) -> tuple[dict[str, ProbedGap], _Energies]:
        gaps = {}
        energies = _Energies(np.zeros(len(self.active_U)), np.zeros(len(self.places_S)))
        for name, positions in self.first.probes.positions.items():
            runs = [self._measure(name, run, energies) for run in probe_runs(len(positions), self.first.probes.units)]
            gaps[name] = ProbedGap(*(np.concatenate(parts) for parts in zip(*runs, strict=True)))
        return gaps, energies

    def _measure(self, name: str, run: slice, energies: _Energies) -> tuple[Array, Array]:
        x_UP = self.first.unit_gradients(name, self.active_U, run)
        x_SP = x_UP[self.places_S]
        gaps_SP = self.second_units(name, run) - x_SP
        size_P = probe_sizes(np.sqrt(np.einsum("up,up->p", x_UP, x_UP, dtype=np.float64)))
        weight_P = np.divide(1, size_P**2, out=np.zeros_like(size_P), where=size_P**2 > TINY)
        gradient_P = x_UP.sum(axis=0, dtype=np.float64)
        energies.gradient_U += np.einsum("up,up,p->u", x_UP, x_UP, weight_P, dtype=np.float64)
        energies.gap_S += np.einsum("up,up,p->u", gaps_SP, gaps_SP, weight_P, dtype=np.float64)
        # What the units have in common sets each probe's size, so a weight for each would hide how much of it cancels.
        weight = len(size_P) / max(sum_of_squares(size_P), TINY)
        energies.batch += sum_of_squares(gradient_P) * weight
        energies.sample += sum_of_squares(x_SP.sum(axis=0, dtype=np.float64)) * weight
        return gradient_P, gaps_SP.sum(axis=0, dtype=np.float64)

    def gaps(self) -> dict[str, ProbedGap]:
        """For each tensor that has probes."""
        return self._measured[0]

    def scale(self) -> float:
        """How many times the sample's gap the whole batch's is taken to be: the least that any reckoning gives."""
        energies = self._measured[1]
        variances = [
            self._by_usual_noise(energies.gradient_U, energies.gap_S),
            self._by_usual_noise(self.slopes_U, energies.gap_S),
            # Where rollouts cancel each other's gradients, they can cancel each other's noise too.
            energies.batch / max(energies.sample, TINY),
            1 + UNEVENNESS * (len(self.active_U) / len(self.places_S) - 1),
        ]
        return math.sqrt(min(variances))

    def _by_usual_noise(self, size_U: Array, gap_S: Array) -> float:
        """The other units get the sample's median noise for their size, so that one wild unit speaks for no other."""
        size_S = size_U[self.places_S]
        usual = float(np.quantile(gap_S / np.maximum(size_S, TINY), 0.5, method="lower"))
        return 1 + usual * max(0.0, float(size_U.sum() - size_S.sum())) / max(float(gap_S.sum()), TINY)


@dataclass(frozen=True)
class NoiseSample:
    scored: "Scored"
    """The sampled rows, in the second precision, with the first's reference scores."""
    gradients: SampledGradients | None
    """None where there are no probes, because no weights were published."""
