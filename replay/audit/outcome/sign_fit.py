"""The weight that each unit of rollouts had in a published step, from the directions in which the weights moved.

Only the probes whose gradient lies within noise of zero say anything, and they can be fewer than the units. Fitting
every unit freely then separates the signs perfectly, and tells nothing. So the units start held near 1. Each is tested
with its own hold released, those that stand out are freed and fitted in earnest, and the rest are tested again.

Shapes: U units, P probed weights, C columns (the units, then two nuisances), F the columns that are free.
"""

import math

import numpy as np

from replay.audit.outcome.fitting import PRIOR_SPREAD, Fit, information, scatter_of, times
from replay.bf16 import Array

HELD_SPREAD = 0.02
"""How far from 1 the other units may lie while one is tested: bf16's usual drift on the benchmark's noisiest models."""
FREEING_Z = 3.0
"""Below a doubt, so that no unit is named on the test alone."""
RIVAL_SHARE = 0.7
"""Units with this share of the largest z are freed with it, so that one is not blamed for another that it resembles."""
CLEARED_SHIFT = 0.2
"""A freed unit fitted nearer to the median than this is held again. Twins that share one lie each lie further."""
MAX_ROUNDS = 8
"""Each frees the largest z and its rivals, so together they reach down to a twelfth of the first."""
SURPRISE = 0.002
"""The share of signs taken to be wrong at random, so that a few planted ones cannot steer the fit."""
LEAST_BORDERLINE = 64
UNITS_PER_BORDERLINE = 4
BORDERLINE_MARGIN = 2.0
"""However exact the trainer, the noise is taken to leave this log-odds or less to some probes: one for every
UNITS_PER_BORDERLINE units, and at least LEAST_BORDERLINE."""
SHARPNESSES = 2.0 ** np.arange(-20, 0.1, 0.25)
"""Tried as shares of the greatest sharpness allowed."""
LARGEST_MARGIN = 40.0
"""Log-odds beyond this are certainty, in doubles."""
LEAST_CURVATURE = 1e-5
"""A probe with less is left out of the information, to save time. A borderline one has 0.25."""
MAX_STEPS = 30
STEP_LENGTHS = 0.5 ** np.arange(8)
LEAST_GAIN = 0.05
"""In log-likelihood. A Newton step that gains less ends the fit."""
CHANCE_ERRORS = 3
"""How far above a half the share of agreeing signs must be, in units of one over the root of their number."""
TINY = 1e-12


def _log_likelihood(margin_P: Array) -> float:
    p = 1 / (1 + np.exp(-margin_P.clip(-LARGEST_MARGIN, LARGEST_MARGIN)))
    return float(np.log(SURPRISE + (1 - 2 * SURPRISE) * p).sum())


def _slopes(margin_P: Array) -> tuple[Array, Array]:
    """The log-likelihood's slope and expected curvature in each margin."""
    p = 1 / (1 + np.exp(-margin_P.clip(-LARGEST_MARGIN, LARGEST_MARGIN)))
    q = SURPRISE + (1 - 2 * SURPRISE) * p
    rise = (1 - 2 * SURPRISE) * p * (1 - p)
    return rise / q, rise**2 / (q * (1 - q))


class _SignModel:
    """A weight falls with log-odds sharpness x (the gradient + the sum of shift x column)."""

    def __init__(self, x_UP: Array, fall_P: Array, gap_P: Array) -> None:
        self.x_UP = x_UP
        self.sign_P = np.sign(fall_P)
        self.total_P = x_UP.sum(axis=0, dtype=np.float64)
        self.gap_P = gap_P
        self.is_free_U = np.zeros(len(x_UP), bool)
        self.shift_U = np.zeros(len(x_UP))
        self.gap_shift = 0.0
        self.fitted_P = self.total_P
        borderline = min(max(LEAST_BORDERLINE, len(x_UP) // UNITS_PER_BORDERLINE), len(fall_P) - 1)
        self.sharpest = BORDERLINE_MARGIN / max(float(np.sort(np.abs(self.total_P))[borderline]), TINY)
        self.sharpness = self.sharpest

    def fit_free_units(self) -> None:
        """The likeliest sharpness and free shifts, with every other unit at exactly 1."""
        columns_FP = np.vstack([self.x_UP[self.is_free_U], self.gap_P.astype(self.x_UP.dtype)])
        shift_F = np.append(self.shift_U[self.is_free_U], self.gap_shift)
        ridge = np.eye(len(shift_F)) / PRIOR_SPREAD**2

        def margins(shift_F: Array) -> Array:
            return self.sign_P * (self.total_P + times(shift_F, columns_FP))

        def posterior(shift_F: Array) -> float:
            return _log_likelihood(self.sharpness * margins(shift_F)) - float(shift_F @ ridge @ shift_F) / 2

        best = -np.inf
        for _ in range(MAX_STEPS):
            margin_P = margins(shift_F)
            self.sharpness = self._likeliest_sharpness(margin_P)
            slope_P, curvature_P = _slopes(self.sharpness * margin_P)
            score_F = self.sharpness * times(self.sign_P * slope_P, columns_FP.T) - ridge @ shift_F
            step_F = np.linalg.solve(information(columns_FP, self.sharpness**2 * curvature_P) + ridge, score_F)
            shift_F = max([shift_F, *(shift_F + length * step_F for length in STEP_LENGTHS)], key=posterior)
            reached = posterior(shift_F)
            if reached < best + LEAST_GAIN:
                break
            best = reached
        self.shift_U[self.is_free_U] = shift_F[:-1]
        self.gap_shift = float(shift_F[-1])
        self.fitted_P = self.sign_P * margins(shift_F)

    def hold_again(self, is_ordinary_U: Array) -> bool:
        """Hold the ordinary units that were freed and then fitted like most, since held units fix the scale.

        Returns whether there were any.
        """
        is_held_U = self.is_free_U & is_ordinary_U & (np.abs(self.shift_U - np.median(self.shift_U)) < CLEARED_SHIFT)
        self.is_free_U &= ~is_held_U
        self.shift_U[is_held_U] = 0
        return bool(is_held_U.any())

    def _likeliest_sharpness(self, margin_P: Array) -> float:
        def likelihood(share: float) -> float:
            return _log_likelihood(share * self.sharpest * margin_P)

        stride = 4
        coarse = int(np.argmax([likelihood(share) for share in SHARPNESSES[::stride]])) * stride
        nearby = SHARPNESSES[max(0, coarse - stride + 1) : coarse + stride]
        return float(self.sharpest * max(nearby, key=likelihood))

    def test_each_unit(self) -> tuple[Array, Array]:
        """Each unit's shift and its standard error from the signs alone, by one Newton step in all columns."""
        units = len(self.x_UP)
        slope_P, curvature_P = _slopes(self.sharpness * self.sign_P * self.fitted_P)
        slope_P = self.sharpness * self.sign_P * slope_P
        curvature_P = self.sharpness**2 * np.where(curvature_P < LEAST_CURVATURE, 0, curvature_P)
        nuisances = np.stack([self.fitted_P, self.gap_P])
        across = np.stack([times(curvature_P * each, self.x_UP.T) for each in nuisances])
        information_CC = np.block(
            [[information(self.x_UP, curvature_P), across.T], [across, information(nuisances, curvature_P)]]
        )
        spread_C = np.append(np.where(self.is_free_U, PRIOR_SPREAD, HELD_SPREAD), [PRIOR_SPREAD, PRIOR_SPREAD])
        hold_C = 1 / spread_C**2
        shift_C = np.append(self.shift_U, [0.0, self.gap_shift])
        score_C = np.append(times(slope_P, self.x_UP.T), nuisances @ slope_P)
        information_CC[np.diag_indices(len(hold_C))] += hold_C
        covariance_CC = np.linalg.inv(information_CC)
        shift_C += covariance_CC @ (score_C - hold_C * shift_C)
        # Dividing a unit's own prior out of its posterior leaves what the signs say of it.
        variance_U = np.diag(covariance_CC)[:units]
        precision_U = (1 / variance_U - hold_C[:units]).clip(TINY)
        return shift_C[:units] / variance_U / precision_U, 1 / np.sqrt(precision_U)

    def evidence(self, unit: int, shift: float) -> float:
        """The likelihood ratio of one unit's shift against none, as a z. A free unit's shift is the fitted one."""
        if self.is_free_U[unit]:
            shift = self.shift_U[unit]
        honest_P = self.sign_P * (self.fitted_P - self.shift_U[unit] * self.x_UP[unit])
        shifted_P = honest_P + shift * self.sign_P * self.x_UP[unit]
        gain = _log_likelihood(self._likeliest_sharpness(shifted_P) * shifted_P)
        gain -= _log_likelihood(self._likeliest_sharpness(honest_P) * honest_P)
        return math.sqrt(2 * max(gain, 0.0))


def _standing_out(shift_U: Array, errors_U: Array) -> Array:
    """Each unit's z against the median of the better determined half, which many lies at once leave in place.

    It is not widened by the scatter: until a lie is freed it leaks into every similar unit, and would hide itself.
    """
    return np.abs(shift_U - np.median(shift_U[errors_U <= np.median(errors_U)])) / errors_U


def fit_signs(x_UP: Array, fall_P: Array, gap_P: Array) -> Fit | None:
    """Logistic regression of each weight's direction on the units' gradients, given in units of that weight's noise.

    `gap_P` is our second precision's gradient less our first's. A trainer that rounds as it does shares some of that
    noise, which the fit then takes out. None if the directions follow the gradient no better than chance.
    """
    model = _SignModel(x_UP, fall_P, gap_P)
    if np.mean(model.sign_P * model.total_P > 0) < 0.5 + CHANCE_ERRORS / np.sqrt(len(fall_P)):
        return None
    for rounds_left in reversed(range(MAX_ROUNDS)):
        model.fit_free_units()
        shift_U, errors_U = model.test_each_unit()
        z_U = np.where(model.is_free_U, 0, _standing_out(shift_U, errors_U))
        if z_U.max() < FREEING_Z or not rounds_left:
            break
        model.is_free_U |= z_U >= RIVAL_SHARE * z_U.max()
    if model.hold_again(_standing_out(shift_U, errors_U) < FREEING_Z):
        model.fit_free_units()
        shift_U, errors_U = model.test_each_unit()
    scatter = scatter_of(shift_U / errors_U)
    # A shift that mends one or two stray signs exactly has a small error, and next to no evidence.
    for unit in np.flatnonzero(np.abs(shift_U) >= FREEING_Z * scatter * errors_U):
        z = max(model.evidence(int(unit), shift_U[unit]), 1.0)
        errors_U[unit] = max(errors_U[unit], abs(shift_U[unit]) / z)
    errors_U *= scatter
    pull_U = PRIOR_SPREAD**2 / (PRIOR_SPREAD**2 + errors_U**2)
    return Fit(1 + pull_U * shift_U, np.sqrt(pull_U) * errors_U)
