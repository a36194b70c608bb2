"""Which rollouts the published step dropped, doubled or flipped. The method is in docs/weights.md."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from replay.audit import fitting
from replay.audit.agreement import is_near_exact
from replay.bf16 import Array
from replay.checkpoints.tally import Tally
from replay.findings import CannotRunError, Findings, check
from replay.wording import count

if TYPE_CHECKING:
    from replay.audit.rerun import Rerun

LEAST_EFFECT, LEAST_Z = 0.5, 6.0
TESTABLE_ERROR = 0.11
"""With this standard error, a weight that is off by 1 clears LEAST_Z by three errors."""
LEAST_UNITS = 4
PROBES_PER_UNIT = 8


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
            "interval": [self.weight - 1.96 * self.error, self.weight + 1.96 * self.error],
            "z": self.z,
            "testable": self.is_testable,
        } | ({"kind": self.kind} if self.is_suspect else {})


def _design(rerun: "Rerun", active: Array, linear: bool) -> tuple[Array, Array, Array, Array]:
    """Each unit's gradient and the published fall at each probe, both in units of that probe's noise; each probe's
    tensor; and how far each unit's gradient grew or shrank between our two precisions."""
    columns, falls, tensors = [], [], []
    along, size = np.zeros(len(active)), np.zeros(len(active))
    step = rerun.first.step
    for number, (name, (at, fall_P)) in enumerate(rerun.falls.items()):
        x_UP, other_UP = (run.gradient.unit_gradients(name, active)[active] for run in (rerun.first, rerun.second))
        length_P = np.sqrt(np.square(x_UP, dtype=np.float64).sum(axis=0))
        # One unit alone at a weight says nothing of ratios. Far below eps, weight decay sets the direction.
        shared_P = (np.abs(x_UP).max(axis=0) < 0.99 * length_P) & (length_P * step.clip > 0.1 * step.rule.eps)
        if shared_P.sum() < PROBES_PER_UNIT:
            continue
        x_UP, other_UP, length_P, fall_P = (each[..., shared_P] for each in (x_UP, other_UP, length_P, fall_P))
        # A floor of the tensor's usual size allows for noise that does not shrink with a weight's own gradient.
        length_P = np.hypot(length_P, 0.3 * np.median(length_P))
        share = np.sqrt(np.mean(((other_UP.sum(axis=0) - x_UP.sum(axis=0)) / length_P) ** 2))
        noise_P = length_P * max(float(share), fitting.LEAST_NOISE)
        if linear:
            factor = max(step.plan.factors[name] * float(step.clip), 1e-300)
            spacing_P = np.abs(np.spacing(step.weights[name].at(at[shared_P]))).astype(np.float64)
            noise_P = np.hypot(noise_P, 0.3 * spacing_P / factor)
            fall_P = fall_P / factor
        along += (x_UP / length_P * (other_UP / length_P)).sum(axis=1)
        size += np.square(x_UP / length_P).sum(axis=1)
        columns.append((x_UP / noise_P).astype(np.float32))
        falls.append(fall_P / noise_P)
        tensors.append(np.full(len(fall_P), number))
    if sum(map(len, falls)) < PROBES_PER_UNIT * len(active):
        raise CannotRunError("too few weights moved to tell the rollouts apart", excused=True)
    return np.hstack(columns), np.concatenate(falls), np.concatenate(tensors), along / size.clip(1e-300) - 1


def _fragility(rerun: "Rerun", rows: range) -> float:
    """The share of a unit's gradient that a token at the edge of the support could take with it."""
    energy = np.concatenate([np.square(rerun.scored.losses[row].dtop_KN, dtype=np.float64).sum(axis=1) for row in rows])
    return float(energy.max() / energy.sum()) if energy.sum() else 0.0


def attribute(rerun: "Rerun") -> list[Attributed] | None:
    """None if the replay is so near the published step that there is nothing to explain."""
    replayed_id, comparison = rerun.published
    if replayed_id == rerun.case.turn.get("candidate.id"):
        return None
    rerun.weights.comparable()
    if is_near_exact(comparison.total) and sum(comparison.master.values(), Tally()).unexplained < 0.01:
        return None
    objectives = rerun.scored.objectives
    active = np.flatnonzero([any(objectives[row].has_gradient for row in rows) for rows in rerun.units])
    if len(active) < LEAST_UNITS:
        raise CannotRunError(f"fewer than {LEAST_UNITS} rollouts have a gradient", excused=True)
    linear = rerun.replay.recipe.update.direction and rerun.weights.masters.after() is not None
    x_UP, fall_P, tensor_of_P, drift_U = _design(rerun, active, linear)
    fit = fitting.fit_changes(x_UP, fall_P, tensor_of_P) if linear else fitting.fit_signs(x_UP, fall_P)
    if fit is None:
        raise CannotRunError("the published step follows this batch too little for a fit", excused=True)
    found = [Attributed(rows, 1.0, fitting.PRIOR_SPREAD) for rows in rerun.units]
    for unit, weight, error, drift in zip(active, fit.weights_U, fit.errors_U, drift_U, strict=True):
        rows = rerun.units[unit]
        found[unit] = Attributed(rows, float(weight), float(np.hypot.reduce([error, drift, _fragility(rerun, rows)])))
    return found


@check("weights.attribution")
def rollout_weights(found: Findings, source: Callable[[], list[Attributed] | None]) -> str:
    units = source()
    if units is None:
        return "the replay matches the published step, so every rollout has its stated weight"
    for unit in sorted((unit for unit in units if unit.is_suspect), key=lambda unit: -unit.z):
        fitted = f"{unit.weight:z.2f} ± {1.96 * unit.error:.2f} (z = {unit.z:.0f}), as if {unit.kind}"
        found.failures.append(f"{unit.name}: weight in the step expected 1, found {fitted}")
    noun, testable = (
        "rollout" if all(len(unit.rows) == 1 for unit in units) else "group",
        sum(unit.is_testable for unit in units),
    )
    if not testable:
        raise CannotRunError(f"every {noun} is too faint to test", excused=True)
    return (
        f"none of {count(testable, noun)} was dropped, doubled or flipped; {len(units) - testable:,} too faint to test"
    )
