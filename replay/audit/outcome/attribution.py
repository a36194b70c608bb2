"""Which rollouts the published step dropped, doubled or flipped. The method is in docs/weights.md.

Shapes: U units, each a rollout or a run of them; P probed weights.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np

from replay.audit.outcome.agreement import is_near_exact
from replay.audit.outcome.fitting import PRIOR_SPREAD, fit_changes
from replay.audit.outcome.noise_sample import CLEARING_SHARE
from replay.audit.outcome.regression import SecondUnits, regression_of
from replay.audit.outcome.sign_fit import fit_signs
from replay.bf16 import Array
from replay.findings import Attempt, Findings, check
from replay.trust import Basis, nothing_to_check
from replay.wording import count

if TYPE_CHECKING:
    from replay.audit.outcome.replayed import Replayed

LEAST_EFFECT = 0.5
"""For an accusation: nearer to dropped or doubled than to honest."""
LEAST_Z = 6.0
DOUBTED_EFFECT = 1 / 3
"""For a doubt: twice the most that bf16 changed the size of an honest row's gradient, on the benchmark's models."""
DOUBTED_Z = 4.5
"""Noise is correlated between weights, and takes an honest row of `benchmarks.detection` to about z = 4."""
STRAYING_EFFECT = CLEARING_SHARE * DOUBTED_EFFECT
LEAST_STRAYING_Z, MOST_STRAYING_Z = 2.5, CLEARING_SHARE * DOUBTED_Z
"""A unit that strays this far in a fit with a sample's noise calls for the whole second replay."""
MOST_SAMPLED_DRIFT = 0.05
"""The sample's drift widens every other unit's error, and more than this could hide one that strays."""
NEEDLESS_REPLAYS = 0.1
"""The share of honest turns that may have such a unit by chance."""
HOPELESS_ERROR = 0.5
"""With more, the prior holds a unit too near to 1 for it to stray."""
TESTABLE_ERROR = 0.11
"""With this standard error, a weight that is off by 1 clears LEAST_Z by three errors."""
Z_95 = 1.96
LEAST_UNITS = 4
"""Only ratios can be fitted, so it takes a clear majority to say which unit is the odd one."""
LEAST_PROBES_PER_UNIT = 8
MASTER_UNEXPLAINED = 0.01
"""The share of a master's change that may be unexplained in a near-exact match."""


@dataclass(frozen=True)
class Attributed:
    """A unit's fitted weight in the published step, and its standard error."""

    rows: range
    weight: float
    error: float

    @property
    def z(self) -> float:
        return abs(self.weight - 1) / self.error

    @property
    def is_suspect(self) -> bool:
        return abs(self.weight - 1) >= LEAST_EFFECT and self.z >= LEAST_Z

    @property
    def is_doubted(self) -> bool:
        """Further from 1 than honest units lie, and short of an accusation."""
        return abs(self.weight - 1) >= DOUBTED_EFFECT and self.z >= DOUBTED_Z and not self.is_suspect

    @property
    def is_named(self) -> bool:
        return self.is_suspect or self.is_doubted

    @property
    def is_testable(self) -> bool:
        return self.error <= TESTABLE_ERROR or self.is_named

    @property
    def name(self) -> str:
        return f"row {self.rows[0]}" if len(self.rows) == 1 else f"rows {self.rows[0]} to {self.rows[-1]}"

    @property
    def kind(self) -> str:
        if self.weight < -LEAST_EFFECT:
            return "flipped"
        return "dropped" if self.weight < 1 else "doubled"

    def describe(self) -> str:
        """What was expected and what was found."""
        fitted = f"{self.weight:z.2f} ± {Z_95 * self.error:.2f} (z = {math.floor(10 * self.z) / 10:.1f})"
        return f"{self.name}: weight in the step expected 1, found {fitted}"

    def to_dict(self) -> dict[str, Any]:
        """For the report. Only a suspect has a `kind`."""
        fields = {
            "row": self.rows[0],
            "rows": len(self.rows),
            "weight": self.weight,
            "interval": [self.weight - Z_95 * self.error, self.weight + Z_95 * self.error],
            "z": self.z,
            "testable": self.is_testable,
            "doubted": self.is_doubted,
        }
        if self.is_suspect:
            return fields | {"kind": self.kind}
        return fields


def _fragility(replayed: "Replayed", rows: range) -> float:
    """The share of a unit's gradient that a token at the edge of the support could take with it."""
    losses = replayed.replays.scored().losses
    energy = np.concatenate([np.square(losses[row].dtop_KN, dtype=np.float64).sum(axis=1) for row in rows])
    return float(energy.max() / energy.sum()) if energy.sum() else 0.0


def _fit(replayed: "Replayed", active_U: Array, second: SecondUnits | None) -> list[Attributed]:
    linear = replayed.rules.optimizer.is_linear and replayed.weights.masters.after() is not None
    data = regression_of(replayed, active_U, second, linear=linear)
    if len(data.fall_P) < LEAST_PROBES_PER_UNIT * len(active_U):
        raise nothing_to_check("too few weights moved to tell the rollouts apart")
    if second and len(second.places) < len(active_U) and np.median(np.abs(data.drift_U)) > MOST_SAMPLED_DRIFT:
        raise nothing_to_check("the sampled rollouts drift too far to speak for the others")
    if linear:
        fit = fit_changes(data.x_UP, data.fall_P, data.tensor_of_P)
    else:
        fit = fit_signs(data.x_UP, data.fall_P, data.gap_P)
    if fit is None:
        raise nothing_to_check("the published step follows this batch too little for a fit")
    units = [Attributed(rows, 1.0, PRIOR_SPREAD) for rows in replayed.units]
    for unit, weight, error, drift in zip(active_U, fit.weights_U, fit.errors_U, data.drift_U, strict=True):
        rows = replayed.units[unit]
        units[unit] = Attributed(rows, float(weight), math.hypot(error, drift, _fragility(replayed, rows)))
    return units


def attribute(replayed: "Replayed") -> list[Attributed]:
    """Every unit's weight in the published step.

    A faint rollout can be dropped from a step that still matches ours almost exactly, so such a step is fitted too.
    That fit assumes next to no noise, which spares the second replay, and so it can only clear: if it would name a
    unit, the noise is measured and the step is fitted again. The same holds for a fit with a sample's noise.
    """
    comparison = replayed.against_published()
    is_reproduced = comparison.checkpoint_id == replayed.outcome.candidate_id.value
    if is_reproduced and not replayed.probed_changes:
        raise nothing_to_check("the replay gives the published checkpoint; no changed weight is at hand to fit")
    replayed.weights.comparable()
    active_U = replayed.active_units()
    if len(active_U) < LEAST_UNITS:
        raise nothing_to_check(f"fewer than {LEAST_UNITS} rollouts have a gradient")
    is_master_near = comparison.master_total.unexplained < MASTER_UNEXPLAINED
    if is_reproduced or (is_near_exact(comparison) and is_master_near):
        units = _fit(replayed, active_U, None)
        if not any(unit.is_named for unit in units):
            return units
    elif units_by_sample := _cleared_by_sample(replayed, active_U):
        return units_by_sample
    gradient = replayed.replays.second().gradient
    second = SecondUnits(np.arange(len(active_U)), lambda name, run: gradient.unit_gradients(name, active_U, run))
    return _fit(replayed, active_U, second)


def _cleared_by_sample(replayed: "Replayed", active_U: Array) -> list[Attributed] | None:
    """The fit with a sample's noise, unless the whole second replay might name a unit."""
    sample = replayed.noise_sample()
    if sample is None or sample.gradients is None:
        return None
    second = SecondUnits(sample.gradients.places_S, sample.gradients.second_units, sample.gradients.scale())
    units = Attempt(lambda: _fit(replayed, active_U, second)).or_none()
    if units is None or not any(unit.is_testable for unit in units):
        return None
    # The more units are faint enough to stray that far by chance, the larger the z that the furthest will have.
    faint = sum(STRAYING_EFFECT / LEAST_STRAYING_Z < unit.error < HOPELESS_ERROR for unit in units)
    by_chance = NormalDist().inv_cdf(1 - NEEDLESS_REPLAYS / 2 / max(faint, 1))
    straying_z = min(max(by_chance, LEAST_STRAYING_Z), MOST_STRAYING_Z)
    strays = any(abs(unit.weight - 1) >= STRAYING_EFFECT and unit.z >= straying_z for unit in units)
    return None if strays else units


def suspects(units: Iterable[Attributed]) -> list[Attributed]:
    """The units that are accused, the surest first."""
    return sorted((unit for unit in units if unit.is_suspect), key=lambda unit: -unit.z)


def coverage(units: Sequence[Attributed]) -> str:
    """How many rollouts were testable, for a headline."""
    testable = sum(len(unit.rows) for unit in units if unit.is_testable)
    total = sum(len(unit.rows) for unit in units)
    by_groups = ", by groups" if len(units) < total else ""
    return f"{testable:,} of {count(total, 'rollout')} testable{by_groups}"


@check("weights.attribution")
def rollout_weights(found: Findings, source: Callable[[], list[Attributed]]) -> str:
    """Every rollout that can be tested has a weight of 1 in the published step."""
    units = source()
    for unit in sorted(units, key=lambda unit: -unit.z):
        if unit.is_suspect:
            found.note(Basis.RECORD, f"{unit.describe()}, as if {unit.kind}")
        elif unit.is_doubted:
            found.note(Basis.NOISE, f"{unit.describe()}: more than noise explains, and short of proof")
    noun = "rollout" if all(len(unit.rows) == 1 for unit in units) else "group"
    testable = sum(unit.is_testable for unit in units)
    if not testable:
        raise nothing_to_check(f"every {noun} is too faint to test")
    faint = len(units) - testable
    return f"none of {count(testable, noun)} was dropped, doubled or flipped; {faint:,} too faint to test"
