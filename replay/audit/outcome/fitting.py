"""The weight that each unit of rollouts had in a published step, fitted at a sample of the model's weights.

Shapes: U units, P probed weights. An honest step has every weight at 1.
"""

from dataclasses import dataclass

import numpy as np

from replay.bf16 import Array

PRIOR_SPREAD = 1.0
"""A ridge towards 1, which keeps a unit with no influence there, with an interval to match."""
MAX_STEPS = 40
LEAST_NOISE = 1e-3
SURPRISE = 0.002
"""The share of signs taken to be wrong at random, so that a few planted ones cannot steer the fit."""
BLOCK = 4096
"""Probes multiplied at a time, which bounds the memory."""
SHARPNESSES = 2.0 ** np.arange(-14, 4, 0.5)
"""Tried as the scale that all units start from."""
STEP_LENGTHS = 0.5 ** np.arange(8)
LEAST_GAIN = 0.05
"""In log-likelihood. A Newton step that gains less ends the fit."""
DAMPING = 1e-3
CHANCE_ERRORS = 3
"""How far above a half the share of agreeing signs must be, in units of one over the root of their number."""
REWEIGHTINGS = 8
LEAST_SPREAD = 0.05
OUTLIER_SPREADS = 3
MEDIAN_TO_DEVIATION = 1.4826


@dataclass(frozen=True)
class Fit:
    weights_U: Array
    errors_U: Array


def _information(x_UP: Array, weights_P: Array) -> Array:
    total = np.zeros((len(x_UP), len(x_UP)))
    for start in range(0, len(weights_P), BLOCK):
        block = x_UP[:, start : start + BLOCK] * np.sqrt(weights_P[start : start + BLOCK])
        total += block @ block.T
    return total


def _times(vector: Array, matrix: Array) -> Array:
    return (vector.astype(matrix.dtype) @ matrix).astype(np.float64)


def _sign_likelihood(margin_P: Array) -> tuple[float, Array, Array]:
    """The log-likelihood of the published signs, and its slope and expected curvature in each margin."""
    p = 1 / (1 + np.exp(-margin_P.clip(-40, 40)))
    q = SURPRISE + (1 - 2 * SURPRISE) * p
    rise = (1 - 2 * SURPRISE) * p * (1 - p)
    return float(np.log(q).sum()), rise / q, rise**2 / (q * (1 - q))


def fit_signs(x_UP: Array, fall_P: Array) -> Fit | None:
    """Logistic regression of each weight's direction on the units' gradients, given in units of that weight's noise."""
    x_UP = x_UP * np.sign(fall_P).astype(x_UP.dtype)
    units = len(x_UP)
    total_P = x_UP.sum(axis=0, dtype=np.float64)
    if np.mean(total_P > 0) < 0.5 + CHANCE_ERRORS / np.sqrt(len(total_P)):
        return None
    sharpness = max(SHARPNESSES, key=lambda k: _sign_likelihood(k * total_P)[0])
    beta_U = np.full(units, sharpness)
    centring = np.eye(units) - 1 / units
    for _ in range(MAX_STEPS):
        scale = max(abs(float(np.median(beta_U))), 1e-9)
        ridge = centring / (PRIOR_SPREAD * scale) ** 2 + np.eye(units) * DAMPING
        likelihood, slope_P, curvature_P = _sign_likelihood(_times(beta_U, x_UP))
        covariance = np.linalg.inv(_information(x_UP, curvature_P) + ridge)
        step_U = covariance @ (_times(slope_P, x_UP.T) - ridge @ beta_U)
        before = likelihood - beta_U @ ridge @ beta_U / 2
        gain = 0.0
        for length in STEP_LENGTHS:
            trial_U = beta_U + length * step_U
            gain = _sign_likelihood(_times(trial_U, x_UP))[0] - trial_U @ ridge @ trial_U / 2 - before
            if gain > 0:
                beta_U = trial_U
                break
        if gain < LEAST_GAIN:
            break
    return _relative(beta_U, covariance)


def fit_changes(x_UP: Array, fall_P: Array, tensor_of_P: Array) -> Fit | None:
    """Robust least squares of the master's change, with a scale for each tensor, in units of each weight's noise."""
    units = len(x_UP)
    beta_U = np.ones(units)
    trust_P = np.ones(len(fall_P))
    for _ in range(REWEIGHTINGS):
        fitted_P = _times(beta_U, x_UP)
        sums = [np.bincount(tensor_of_P, trust_P * fitted_P * each) for each in (fall_P, fitted_P)]
        scale_P = (sums[0] / np.maximum(sums[1], 1e-300))[tensor_of_P]
        usable_P = scale_P > 0
        if not usable_P.any():
            return None
        residual_P = np.where(usable_P, fall_P / np.where(usable_P, scale_P, 1) - fitted_P, 0)
        spread = max(MEDIAN_TO_DEVIATION * float(np.median(np.abs(residual_P[usable_P]))), LEAST_SPREAD)
        trust_P = usable_P / (1 + (residual_P / (OUTLIER_SPREADS * spread)) ** 2)
        ridge = np.eye(units) / PRIOR_SPREAD**2
        covariance = np.linalg.inv(_information(x_UP, trust_P / spread**2) + ridge)
        beta_U += covariance @ (_times(trust_P * residual_P / spread**2, x_UP.T) - ridge @ (beta_U - 1))
    return _relative(beta_U, covariance)


def _relative(beta_U: Array, covariance: Array) -> Fit | None:
    """Only ratios can be fitted, so divide by the median of the better determined half, if it is positive."""
    variance_U = np.diag(covariance)
    anchors_U = variance_U <= np.median(variance_U)
    scale = float(np.median(beta_U[anchors_U]))
    mean_U = anchors_U / anchors_U.sum()
    if scale <= 0:
        return None
    weights_U = beta_U / scale
    contrast = (np.eye(len(beta_U)) - np.outer(weights_U, mean_U)) / scale
    errors_U = np.sqrt(np.einsum("ij,ij->i", contrast @ covariance, contrast).clip(1e-12))
    # Noise is correlated between weights, so plain errors flatter. Most units are honest, and show by how much.
    scatter = MEDIAN_TO_DEVIATION * float(np.median(np.abs(weights_U - 1) / errors_U))
    return Fit(weights_U, errors_U * max(1.0, scatter))
