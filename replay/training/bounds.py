"""How far a step can move the weights, whatever the gradient. These are proofs, and need no model."""

import math
from dataclasses import replace

import numpy as np

from replay.bf16 import Array
from replay.training import update
from replay.training.recipe import Update

SLACK = 1 + 1e-5
"""For the fp32 rounding of the step's factor and of its product with the gradient."""


def sign_range(w: Array, decayed: bool, rule: Update) -> tuple[Array, Array]:
    """The least and greatest fp32 value after a sign step: |g / (|g| + eps)| <= 1, and no cap exceeds 1."""
    ends = [update.stepped(w, np.full_like(w, g), decayed, 1.0, rule) for g in (1e30, -1e30)]
    return np.minimum(w, ends[0]), np.maximum(w, ends[1])


def distance_to_rounding(w: Array, bits: Array) -> Array:
    """How far each value must move to round to these bf16 bits."""
    magnitude = np.left_shift(bits & 0x7FFF, 16, dtype=np.uint32)
    far = (magnitude + 0x8000).view(np.float32)
    near = np.where(magnitude == 0, -far, (np.maximum(magnitude, 0x8000) - 0x8000).view(np.float32))
    along = np.where(bits & 0x8000, -w, w).astype(np.float64)
    return np.maximum(0, np.maximum(near - along, along - far))


def largest_change(weight_norm: float, size: int, scale: float, rule: Update) -> float:
    """The greatest norm that one tensor's change can have."""
    step = rule.lr * (math.sqrt(size) + rule.weight_decay * weight_norm)
    # How a miner's cap treats a tensor of zeros is not known, so it gets no cap, as in the default step.
    uncapped = replace(rule, miner=replace(rule.miner, clamp_mode="global_norm")) if rule.miner else rule
    most = update.step_size(update.Norms(weight_norm, 1.0, step), scale, rule if weight_norm else uncapped)
    return with_rounding(min(most, update.overall_cap(rule)), weight_norm) if scale else 0.0


def with_rounding(change: float, weight_norm: float) -> float:
    return change * SLACK + 2**-23 * weight_norm
