"""The weight that each unit of rollouts had in a published step, fitted at a sample of the model's weights.

Shapes: U units, P probed weights. An honest step has every weight at 1. Here is the fit to a master's change, and what
it shares with the fit to signs, which is in `sign_fit`.
"""

from dataclasses import dataclass

import numpy as np

from replay.bf16 import Array

PRIOR_SPREAD = 1.0
"""A ridge towards 1, which keeps a unit with no influence there, with an interval to match."""
BLOCK = 1024
"""Probes multiplied at a time, which bounds the memory."""
REWEIGHTINGS = 8
LEAST_SPREAD = 0.05
"""Of the residuals, in units of the noise that we measured: a trainer can be more exact than our second precision."""
OUTLIER_SPREADS = 3
"""A residual this large counts for half, so that a few planted weights cannot steer the fit."""
MEDIAN_TO_DEVIATION = 1.4826
"""For a normal distribution."""


@dataclass(frozen=True)
class Fit:
    """Each unit's weight in the step, and its standard error."""

    weights_U: Array
    errors_U: Array


def information(x_UP: Array, weights_P: Array) -> Array:
    """[units, units]: the weighted sum over probes of the units' products, in doubles."""
    total = np.zeros((len(x_UP), len(x_UP)))
    counted = np.flatnonzero(weights_P)
    for start in range(0, len(counted), BLOCK):
        at = counted[start : start + BLOCK]
        block = x_UP[:, at] * np.sqrt(weights_P[at])
        total += block @ block.T
    return total


def times(vector: Array, matrix: Array) -> Array:
    """Their product in the matrix's own type, since widening it would copy it."""
    return (vector.astype(matrix.dtype) @ matrix).astype(np.float64)


def scatter_of(z_U: Array) -> float:
    """Noise is correlated between weights, so plain errors flatter. Most units are honest, and show by how much."""
    return max(1.0, MEDIAN_TO_DEVIATION * float(np.median(np.abs(z_U))))


def fit_changes(x_UP: Array, fall_P: Array, tensor_of_P: Array) -> Fit | None:
    """Robust least squares of the master's change, with a scale for each tensor, in units of each weight's noise."""
    units = len(x_UP)
    beta_U = np.ones(units)
    trust_P = np.ones(len(fall_P))
    for _ in range(REWEIGHTINGS):
        fitted_P = times(beta_U, x_UP)
        sums = [np.bincount(tensor_of_P, trust_P * fitted_P * each) for each in (fall_P, fitted_P)]
        scale_P = (sums[0] / np.maximum(sums[1], 1e-300))[tensor_of_P]
        usable_P = scale_P > 0
        if not usable_P.any():
            return None
        residual_P = np.where(usable_P, fall_P / np.where(usable_P, scale_P, 1) - fitted_P, 0)
        spread = max(MEDIAN_TO_DEVIATION * float(np.median(np.abs(residual_P[usable_P]))), LEAST_SPREAD)
        trust_P = usable_P / (1 + (residual_P / (OUTLIER_SPREADS * spread)) ** 2)
        ridge = np.eye(units) / PRIOR_SPREAD**2
        covariance = np.linalg.inv(information(x_UP, trust_P / spread**2) + ridge)
        beta_U += covariance @ (times(trust_P * residual_P / spread**2, x_UP.T) - ridge @ (beta_U - 1))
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
    return Fit(weights_U, errors_U * scatter_of((weights_U - 1) / errors_U))
