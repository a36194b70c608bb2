"""What the sign step and the direction step share: AdamW from zero moments, capped per tensor and overall.

The caps bound the step whatever the gradient, which gives proofs that need no model.
Each array line is one fp32 operation with fp32 constants, as in the trainer: fusing any two would change the bits.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from replay.bf16 import Array
from replay.training.plan import Measure, Shapes

CAP_MARGIN = 1 - 1e-6
SLACK = 1 + 1e-5
"""For the fp32 rounding of the step's factor and of its product with the gradient."""


@dataclass(frozen=True)
class Norms:
    """Of one tensor."""

    weight: float
    gradient: float
    """After clipping."""
    step: float
    """Of the uncapped AdamW step."""


def is_decayed(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) >= 2 and not name.endswith("bias")


def with_rounding(change: float, weight_norm: float) -> float:
    """A bound on the norm of a change, widened by what fp32 can add to it."""
    return change * SLACK + 2**-23 * weight_norm


@dataclass(frozen=True)
class CappedStep(ABC):
    lr: float
    eps: float
    weight_decay: float
    tensor_cap: float
    """The most that a tensor may change, as a share of its norm."""
    norm_cap: float
    """The most that the whole model may change."""
    max_gradient_norm: float
    freeze: tuple[str, ...] = ()
    """A tensor whose name holds one of these does not move, though it still counts in the clip norm."""

    moments: ClassVar[tuple[str, ...]] = ()
    is_linear: ClassVar[bool]
    """Whether each tensor's change is a multiple of its gradient."""

    @abstractmethod
    def heading(self, w: Array, g: Array, decayed: bool) -> Array:
        """What a tensor's factor multiplies, to give the amount that each weight falls by."""

    @abstractmethod
    def factor(self, norms: Norms, scale: float, cap_scale: float) -> float:
        """What multiplies one tensor's heading."""

    @abstractmethod
    def value_range(self, w: Array, decayed: bool) -> tuple[Array, Array] | None:
        """The least and greatest fp32 value of each weight after the step. None if only norms are bounded."""

    def adam_step(self, w: Array, g: Array, decayed: bool) -> Array:
        """With zero moments the betas cancel, and what is left is nearly the gradient's sign."""
        step = np.abs(g)
        step += np.float32(self.eps)
        np.divide(g, step, out=step)
        if decayed:
            step += np.float32(self.weight_decay) * w
        step *= np.float32(self.lr)
        return step

    def scales(self, names: Iterable[str]) -> dict[str, float]:
        """Each trainable tensor's share of the step."""
        return {name: 0.0 if any(part in name for part in self.freeze) else 1.0 for name in names}

    def cap(self, norms: Norms) -> float:
        """The most that one tensor may change. A tensor of zeros has no cap, or it could never move."""
        return self.tensor_cap * CAP_MARGIN * norms.weight if norms.weight else math.inf

    def cap_ratio(self, norms: Norms) -> float:
        """How much of a tensor's AdamW step its own cap leaves."""
        return min(1.0, self.cap(norms) / norms.step) if norms.step else 1.0

    def step_size(self, norms: Norms, scale: float) -> float:
        """The norm of one tensor's change, before the overall cap. It never falls as the AdamW step grows."""
        return scale * self.cap_ratio(norms) * norms.step

    @property
    def overall_cap(self) -> float:
        return self.norm_cap

    def largest_change(self, weight_norm: float, size: int, scale: float) -> float:
        """The greatest norm that one tensor's change can have."""
        if not scale:
            return 0.0
        largest_step = self.lr * (math.sqrt(size) + self.weight_decay * weight_norm)
        most = self.step_size(Norms(weight_norm, gradient=1.0, step=largest_step), scale)
        return with_rounding(min(most, self.overall_cap), weight_norm)

    def rule(self, shapes: Shapes, measure: Measure, updates_done: int) -> "CappedRule":
        """Size the step from each tensor's norms."""
        decayed = frozenset(name for name, shape in shapes.items() if is_decayed(name, shape))
        measured = measure(lambda name, w, g: [w, g, self.adam_step(w, g, name in decayed)])
        norms = {name: Norms(*each) for name, each in measured.items()}
        scales = self.scales(norms)
        sizes = [self.step_size(each, scales[name]) for name, each in norms.items()]
        raw_norm = math.sqrt(math.fsum(size * size for size in sizes))
        cap_scale = min(1.0, self.overall_cap / raw_norm) if raw_norm else 1.0
        factors = {name: self.factor(each, scales[name], cap_scale) for name, each in norms.items()}
        return CappedRule(self, decayed, factors, raw_norm)


@dataclass(frozen=True)
class CappedRule:
    optimizer: CappedStep
    decayed: frozenset[str]
    factors: Mapping[str, float]
    raw_norm: float
    """Of the whole change after the tensor caps, before the overall one."""

    def apply(self, name: str, w: Array, g: Array, moments: Sequence[Array]) -> tuple[Array, Sequence[Array]]:
        heading = self.optimizer.heading(w, g, name in self.decayed)
        fall = np.float32(self.factors[name]) * heading
        return np.subtract(w, fall, out=fall), ()
