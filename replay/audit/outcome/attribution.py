"""Which rollouts the published step dropped, doubled or flipped. The method is in docs/weights.md.

Shapes: U units, each a rollout or a run of them; P probed weights.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from replay.audit.outcome import fitting
from replay.audit.outcome.agreement import is_near_exact
from replay.bf16 import Array
from replay.findings import Findings, check
from replay.trust import Basis, CannotRunError
from replay.wording import count

if TYPE_CHECKING:
    from replay.audit.outcome.replayed import Replayed

LEAST_EFFECT = 0.5
LEAST_Z = 6.0
"""Noise is correlated between weights, and has taken an honest row to z = 4."""
TESTABLE_ERROR = 0.11
"""With this standard error, a weight that is off by 1 clears LEAST_Z by three errors."""
Z_95 = 1.96
LEAST_UNITS = 4
PROBES_PER_UNIT = 8
SOLE_SHARE = 0.99
"""One unit that gives this much of a weight's gradient is alone there, which says nothing of ratios."""
LEAST_GRADIENT = 0.1
"""In units of the optimizer's eps. Below it, weight decay sets a weight's direction."""
NOISE_FLOOR = 0.3
"""Of a tensor's usual gradient, for noise that does not shrink with a weight's own."""
ROUNDING_ERROR = 0.3
"""The root mean square of a rounding, in units of the last place."""
MASTER_UNEXPLAINED = 0.01
TINY = 1e-300


@dataclass(frozen=True)
class Attributed:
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
    def is_testable(self) -> bool:
        return self.error <= TESTABLE_ERROR or self.is_suspect

    @property
    def name(self) -> str:
        return f"row {self.rows[0]}" if len(self.rows) == 1 else f"rows {self.rows[0]} to {self.rows[-1]}"

    @property
    def kind(self) -> str:
        return "flipped" if self.weight < -0.5 else "dropped" if self.weight <= 0.5 else "doubled"

    def to_dict(self) -> dict[str, Any]:
        return {
            "row": self.rows[0],
            "rows": len(self.rows),
            "weight": self.weight,
            "interval": [self.weight - Z_95 * self.error, self.weight + Z_95 * self.error],
            "z": self.z,
            "testable": self.is_testable,
        } | ({"kind": self.kind} if self.is_suspect else {})


@dataclass(frozen=True)
class _Design:
    """The regression of the published step on the units' gradients, in units of each probe's noise."""

    x_UP: Array
    fall_P: Array
    tensor_of_P: Array
    drift_U: Array
    """How far each unit's gradient grew or shrank between our two precisions."""


def _design(replayed: "Replayed", active_U: Array, *, linear: bool) -> _Design:
    columns, falls, tensors = [], [], []
    along_U = np.zeros(len(active_U))
    size_U = np.zeros(len(active_U))
    first = replayed.replays.first()
    step = first.step
    for number, (name, (at_P, fall_P)) in enumerate(replayed.probed_changes.items()):
        second = replayed.replays.second()
        x_UP = first.gradient.unit_gradients(name, active_U)[active_U]
        other_UP = second.gradient.unit_gradients(name, active_U)[active_U]
        length_P = np.sqrt(np.square(x_UP, dtype=np.float64).sum(axis=0))
        is_shared_P = np.abs(x_UP).max(axis=0) < SOLE_SHARE * length_P
        usable_P = is_shared_P & (length_P * step.clip > LEAST_GRADIENT * replayed.rules.optimizer.eps)
        if usable_P.sum() < PROBES_PER_UNIT:
            continue
        x_UP, other_UP, length_P, fall_P = (each[..., usable_P] for each in (x_UP, other_UP, length_P, fall_P))
        length_P = np.hypot(length_P, NOISE_FLOOR * np.median(length_P))
        share = np.sqrt(np.mean(((other_UP.sum(axis=0) - x_UP.sum(axis=0)) / length_P) ** 2))
        noise_P = length_P * max(float(share), fitting.LEAST_NOISE)
        if linear:
            factor = max(replayed.rule_of(first).factors[name] * float(step.clip), TINY)
            spacing_P = np.abs(np.spacing(step.weights[name].at(at_P[usable_P]))).astype(np.float64)
            noise_P = np.hypot(noise_P, ROUNDING_ERROR * spacing_P / factor)
            fall_P = fall_P / factor
        along_U += (x_UP / length_P * (other_UP / length_P)).sum(axis=1)
        size_U += np.square(x_UP / length_P).sum(axis=1)
        columns.append((x_UP / noise_P).astype(np.float32))
        falls.append(fall_P / noise_P)
        tensors.append(np.full(len(fall_P), number))
    if sum(map(len, falls)) < PROBES_PER_UNIT * len(active_U):
        raise CannotRunError("too few weights moved to tell the rollouts apart", excused=True)
    return _Design(np.hstack(columns), np.concatenate(falls), np.concatenate(tensors), along_U / size_U.clip(TINY) - 1)


def _fragility(replayed: "Replayed", rows: range) -> float:
    """The share of a unit's gradient that a token at the edge of the support could take with it."""
    losses = replayed.replays.scored().losses
    energy = np.concatenate([np.square(losses[row].dtop_KN, dtype=np.float64).sum(axis=1) for row in rows])
    return float(energy.max() / energy.sum()) if energy.sum() else 0.0


def attribute(replayed: "Replayed") -> list[Attributed] | None:
    """None if the replay is so near the published step that there is nothing to explain."""
    comparison = replayed.against_published()
    if comparison.checkpoint_id == replayed.outcome.candidate_id.value:
        return None
    replayed.weights.comparable()
    if is_near_exact(comparison.total) and comparison.master_total.unexplained < MASTER_UNEXPLAINED:
        return None
    terms = replayed.replays.scored().terms
    active_U = np.flatnonzero([any(terms[row].has_gradient for row in rows) for rows in replayed.units])
    if len(active_U) < LEAST_UNITS:
        raise CannotRunError(f"fewer than {LEAST_UNITS} rollouts have a gradient", excused=True)
    linear = replayed.rules.optimizer.is_linear and replayed.weights.masters.after() is not None
    design = _design(replayed, active_U, linear=linear)
    if linear:
        fit = fitting.fit_changes(design.x_UP, design.fall_P, design.tensor_of_P)
    else:
        fit = fitting.fit_signs(design.x_UP, design.fall_P)
    if fit is None:
        raise CannotRunError("the published step follows this batch too little for a fit", excused=True)
    units = [Attributed(rows, 1.0, fitting.PRIOR_SPREAD) for rows in replayed.units]
    for unit, weight, error, drift in zip(active_U, fit.weights_U, fit.errors_U, design.drift_U, strict=True):
        rows = replayed.units[unit]
        units[unit] = Attributed(
            rows, float(weight), float(np.hypot.reduce([error, drift, _fragility(replayed, rows)]))
        )
    return units


def suspects(units: Iterable[Attributed]) -> list[Attributed]:
    """The units that are named, the surest first."""
    return sorted((unit for unit in units if unit.is_suspect), key=lambda unit: -unit.z)


@check("weights.attribution")
def rollout_weights(found: Findings, source: Callable[[], list[Attributed] | None]) -> str:
    """Every rollout has a weight of 1 in the published step."""
    units = source()
    if units is None:
        return "the replay matches the published step, so every rollout has its stated weight"
    for unit in suspects(units):
        fitted = f"{unit.weight:z.2f} ± {Z_95 * unit.error:.2f} (z = {unit.z:.0f}), as if {unit.kind}"
        found.note(Basis.RECORD, f"{unit.name}: weight in the step expected 1, found {fitted}")
    noun = "rollout" if all(len(unit.rows) == 1 for unit in units) else "group"
    testable = sum(unit.is_testable for unit in units)
    if not testable:
        raise CannotRunError(f"every {noun} is too faint to test", excused=True)
    faint = len(units) - testable
    return f"none of {count(testable, noun)} was dropped, doubled or flipped; {faint:,} too faint to test"
