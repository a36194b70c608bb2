"""AdamW with carried moments (Loshchilov and Hutter, 2019). With no decay it is Adam."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from replay.bf16 import Array
from replay.training.plan import Measure, Shapes


@dataclass(frozen=True)
class AdamW:
    lr: float
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    undecayed: frozenset[str] = frozenset()
    max_gradient_norm: float = math.inf

    moments: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq")

    def decay_of(self, name: str) -> float:
        return 0.0 if name in self.undecayed else self.weight_decay

    def rule(self, shapes: Shapes, measure: Measure, updates_done: int) -> "AdamWRule":
        return AdamWRule(self, updates_done + 1)


@dataclass(frozen=True)
class AdamWRule:
    optimizer: AdamW
    number: float
    """Which update this is, from 1. Infinity leaves out the bias correction."""

    def apply(self, name: str, w: Array, g: Array, moments: Sequence[Array]) -> tuple[Array, Sequence[Array]]:
        """In the precision of the arrays that it is given."""
        adam = self.optimizer
        mean, square = moments
        mean = adam.beta1 * mean + (1 - adam.beta1) * g
        square = adam.beta2 * square + (1 - adam.beta2) * g * g
        decayed = w * (1 - adam.lr * adam.decay_of(name))
        return decayed - self.fall(mean, square), (mean, square)

    def fall(self, mean: Array, square: Array) -> Array:
        """How far these new moments lower each weight."""
        adam = self.optimizer
        corrected_mean = mean / (1 - adam.beta1**self.number)
        corrected_square = square / (1 - adam.beta2**self.number)
        return adam.lr * corrected_mean / (np.sqrt(corrected_square) + adam.eps)


def furthest_move(adam: AdamW, updates: int) -> float:
    """The most that any gradients can move one weight in so many updates, from fresh moments and with no decay.

    By Cauchy-Schwarz on the two moments' sums. It is one lr for the first update, and a little more for each later.
    """
    t = np.arange(1, updates + 1)
    ratio = adam.beta1**2 / adam.beta2
    under_root = (1 - adam.beta2**t) / (1 - adam.beta2) * (1 - ratio**t) / (1 - ratio)
    return adam.lr * float(np.sum((1 - adam.beta1) / (1 - adam.beta1**t) * np.sqrt(under_root)))
