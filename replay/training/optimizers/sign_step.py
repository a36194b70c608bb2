"""The sign step: a fresh AdamW step, which moves nearly every weight by the same amount, under the caps."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from replay.bf16 import Array
from replay.training.optimizers.capped import CappedStep, Norms

HUGE_GRADIENT = 1e30


@dataclass(frozen=True)
class SignStep(CappedStep):
    is_linear: ClassVar[bool] = False

    def heading(self, w: Array, g: Array, decayed: bool) -> Array:
        return self.adam_step(w, g, decayed)

    def factor(self, norms: Norms, scale: float, cap_scale: float) -> float:
        return cap_scale * scale * self.cap_ratio(norms)

    def value_range(self, w: Array, decayed: bool) -> tuple[Array, Array]:
        """|g / (|g| + eps)| is at most 1, and so is every factor."""
        lowest = w - self.adam_step(w, np.full_like(w, HUGE_GRADIENT), decayed)
        highest = w - self.adam_step(w, np.full_like(w, -HUGE_GRADIENT), decayed)
        return np.minimum(w, lowest), np.maximum(w, highest)
