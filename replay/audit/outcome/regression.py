"""What attribution fits: each unit's gradient and the published change at the probes, in units of each probe's noise.

Shapes: U units that have a gradient, P probed weights.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from replay.audit.outcome.probes import probe_runs, probe_sizes
from replay.bf16 import Array

if TYPE_CHECKING:
    from replay.audit.outcome.replayed import Replayed

MAX_VALUES = 2**26
"""Units times probes that the fit holds in memory: 268 MB. Past that, only the most telling probes are kept."""
WORKING_COPIES = 2
"""Of those values, counting all that the fit makes from them."""
LEAST_PROBES = 8
"""Fewer in a tensor do not measure its noise."""
SOLE_SHARE = 0.99
"""One unit that gives this much of a weight's gradient is alone there, which says nothing of ratios."""
LEAST_GRADIENT = 0.1
"""In units of the optimizer's eps. Below it, weight decay sets a weight's direction."""
OWN_NOISE_SHARE = 0.5
"""How much of a probe's variance comes from its own units' gaps between our precisions, and not from its size. On the
models of `benchmarks.detection`, a half left the trainer's noise smaller and lighter in its tails than none did."""
LEAST_NOISE = 1e-3
"""As a share of a probe's size. It is all the noise there is when only one precision was run."""
ROUNDING_ERROR = 0.3
"""The root mean square of a rounding, in units of the last place."""
TINY = 1e-300


@dataclass(frozen=True)
class Regression:
    """The published step against the units' gradients."""

    x_UP: Array
    fall_P: Array
    gap_P: Array
    """Our second precision's gradient less our first's."""
    tensor_of_P: Array
    drift_U: Array
    """How far each unit's gradient grew or shrank between our two precisions. Outside a sample, its median."""


@dataclass(frozen=True)
class SecondUnits:
    """The gradients of some units in our second precision: of all, or of a sample."""

    places: Array
    """Among the units that have a gradient."""
    read: Callable[[str, slice], Array]
    scale: float = 1.0
    """How many times their gap the whole batch's is."""


def _squares(x_UP: Array) -> Array:
    return np.einsum("up,up->p", x_UP, x_UP, dtype=np.float64)


def _noise(size_P: Array, gaps_UP: Array, scale: float) -> Array:
    """Each probe's noise. The units' gaps say how it is spread over the probes, and their sum how large it is."""
    own_P = _squares(gaps_UP)
    if not own_P.any():
        return LEAST_NOISE * size_P
    by_size_P = size_P**2 * np.mean(own_P / size_P**2)
    variance_P = OWN_NOISE_SHARE * own_P + (1 - OWN_NOISE_SHARE) * by_size_P
    variance_P *= np.mean(gaps_UP.sum(axis=0, dtype=np.float64) ** 2 / variance_P)
    return np.maximum(scale * np.sqrt(variance_P), LEAST_NOISE * size_P)


class _Builder:
    """Fills one array a run of probes at a time, so that the whole is never held twice."""

    def __init__(self, replayed: "Replayed", active_U: Array, second: SecondUnits | None, *, linear: bool) -> None:
        self._replayed = replayed
        self._active_U = active_U
        self._linear = linear
        self._first = replayed.replays.first()
        self._second = second
        self._places = second.places if second else np.arange(len(active_U))
        probes = sum(len(at) for at, _ in replayed.probed_changes.values())
        room = min(probes, MAX_VALUES // len(active_U))
        replayed.replays.make_room(WORKING_COPIES * room * len(active_U) * np.float32().itemsize)
        self._kept_share = room / max(probes, 1)
        self._x_PU = np.empty((room, len(active_U)), np.float32)
        self._fall_P = np.empty(room)
        self._gap_P = np.empty(room)
        self._tensor_of_P = np.empty(room, np.int64)
        self._filled = 0
        self._along = np.zeros(len(self._places))
        self._size = np.zeros(len(self._places))

    def add(self, number: int, name: str, run: slice) -> None:
        """Take in a run of one tensor's probes."""
        at_P, fall_P = (each[run] for each in self._replayed.probed_changes[name])
        x_UP = self._first.gradient.unit_gradients(name, self._active_U, run)
        length_P = np.sqrt(_squares(x_UP))
        is_shared_P = np.abs(x_UP).max(axis=0) < SOLE_SHARE * length_P
        is_large_P = length_P * self._first.step.clip > LEAST_GRADIENT * self._replayed.rules.optimizer.eps
        usable = np.flatnonzero(is_shared_P & is_large_P)
        if len(usable) < LEAST_PROBES:
            return
        x_UP = x_UP.take(usable, axis=1)
        fall_P = fall_P[usable]
        size_P = probe_sizes(length_P[usable])
        own_UP = x_UP if len(self._places) == len(x_UP) else x_UP[self._places]
        if self._second is None:
            gaps_UP = np.zeros_like(own_UP)
        else:
            gaps_UP = self._second.read(name, run).take(usable, axis=1) - own_UP
        self._along += np.einsum("up,up,p->u", own_UP, gaps_UP, size_P**-2)
        self._size += np.einsum("up,up,p->u", own_UP, own_UP, size_P**-2)

        noise_P = _noise(size_P, gaps_UP, self._second.scale if self._second else 1.0)
        if self._linear:
            step = self._first.step
            factor = max(self._replayed.rule_of(self._first).factors[name] * float(step.clip), TINY)
            spacing_P = np.abs(np.spacing(step.weights[name].at(at_P[usable]))).astype(np.float64)
            noise_P = np.hypot(noise_P, ROUNDING_ERROR * spacing_P / factor)
            fall_P = fall_P / factor

        kept = self._most_telling(x_UP, size_P, math.floor(self._kept_share * len(at_P)))
        into = slice(self._filled, self._filled + len(kept))
        self._x_PU[into] = (x_UP.take(kept, axis=1) / noise_P[kept]).T
        self._fall_P[into] = (fall_P / noise_P)[kept]
        self._gap_P[into] = (gaps_UP.sum(axis=0, dtype=np.float64) / noise_P)[kept]
        self._tensor_of_P[into] = number
        self._filled = into.stop

    def _most_telling(self, x_UP: Array, size_P: Array, most: int) -> Array:
        """One unit can turn a sign only where the rest nearly cancel. A master's change tells as much anywhere."""
        if most >= len(size_P):
            return np.arange(len(size_P))
        if self._linear:
            return np.arange(most) * len(size_P) // max(most, 1)
        return np.sort(np.argsort(np.abs(x_UP.sum(axis=0, dtype=np.float64)) / size_P, kind="stable")[:most])

    def finish(self) -> Regression:
        """All that was taken in."""
        filled = slice(self._filled)
        drift = self._along / self._size.clip(TINY)
        drift_U = np.full(len(self._active_U), np.quantile(np.abs(drift), 0.5, method="lower"))
        drift_U[self._places] = drift
        return Regression(
            x_UP=self._x_PU[filled].T,
            fall_P=self._fall_P[filled],
            gap_P=self._gap_P[filled],
            tensor_of_P=self._tensor_of_P[filled],
            drift_U=drift_U,
        )


def regression_of(replayed: "Replayed", active_U: Array, second: SecondUnits | None, *, linear: bool) -> Regression:
    """Read the probes back. Without a second precision, the noise is taken to be next to none."""
    builder = _Builder(replayed, active_U, second, linear=linear)
    for number, (name, (at_P, _)) in enumerate(replayed.probed_changes.items()):
        for run in probe_runs(len(at_P), len(replayed.units)):
            builder.add(number, name, run)
    return builder.finish()
