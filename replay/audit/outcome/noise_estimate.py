"""What a whole second replay would have shown, estimated at the probes from a sample of rollouts.

The sample's gap is scaled to the whole batch, and put on our gradient with each sign. The step is taken from that, and
what it changes is counted as if over every weight that the probes were drawn from.

Shapes: P probes of one tensor.
"""

import math
from dataclasses import dataclass

import numpy as np

from replay.audit.outcome.comparison import Comparison, large_gradient
from replay.audit.outcome.noise_sample import CLEARING_SHARE, ProbedGap, SampledGradients
from replay.bf16 import Array, sum_of_squares
from replay.checkpoints.tally import Tally
from replay.checkpoints.tensors import StoredTensor, Tensors, rounded
from replay.engine.step import Step

LEAST_COSINE = 0.7
"""An estimate errs towards too little noise, so one near the noise that is too high to judge by clears nothing."""
SIGNS = (1, -1)
COUNT_DEVIATIONS = 1.0
"""A count of probes scatters by about its root, and is lowered by this many before it may clear anything."""


@dataclass(frozen=True)
class NoiseEstimate:
    at_probes: Comparison
    """Our update against itself with the noise, counted over the probes once for each sign."""
    weights_per_count: float
    gradient_distance: float

    @property
    def is_usable(self) -> bool:
        total = self.at_probes.total
        return total.moved > 0 and total.cosine >= LEAST_COSINE

    def comparison(self) -> Comparison:
        """Scaled up to the whole model."""
        scale = self.weights_per_count
        return Comparison(
            weights={name: tally.scaled(scale) for name, tally in self.at_probes.weights.items()},
            master={name: tally.scaled(scale) for name, tally in self.at_probes.master.items()},
        )

    def clearing(self, probes: int) -> float:
        """The weights that a count of probes stands for, when a turn is cleared by it."""
        return CLEARING_SHARE * self.weights_per_count * max(0.0, probes - COUNT_DEVIATIONS * math.sqrt(probes))


def estimate_noise(
    sample: SampledGradients, step: Step, head: Tensors, published: Comparison, *, has_master: bool
) -> NoiseEstimate:
    """The probes were drawn from the weights that the published step changed: in its master, if that is on offer."""
    scale = sample.scale()
    at_probes = Comparison()
    squared_distance = 0.0
    for name, probed in sample.gaps().items():
        at_P = sample.first.probes.positions[name]
        at_probes.weights[name], at_probes.master[name] = _tallies(step, head[name], at_P, probed, scale, has_master)
        if size := sum_of_squares(probed.gradient_P):
            squared_distance += step.gradient_norms[name] ** 2 * min(1, scale**2 * sum_of_squares(probed.gap_P) / size)
    drawn_from = (published.master_total if has_master else published.total).moved_second
    probes = sum(len(probed.gap_P) for probed in sample.gaps().values())
    return NoiseEstimate(at_probes, drawn_from / (len(SIGNS) * probes), math.sqrt(squared_distance))


def _tallies(
    step: Step, head: StoredTensor, at_P: Array, probed: ProbedGap, scale: float, has_master: bool
) -> tuple[Tally, Tally]:
    w_P, old_P = step.weights[head.name].at(at_P), head.at(at_P)
    is_large_P = np.abs(probed.gradient_P) >= large_gradient(step)

    def stepped(gradient_P: Array) -> Array:
        return step.apply(head.name, 0, w_P, gradient_P.astype(np.float32))[0]

    ours_P = stepped(probed.gradient_P)
    weights = master = Tally()
    for sign in SIGNS:
        noisy_P = stepped(probed.gradient_P + sign * scale * probed.gap_P)
        first_P, second_P = rounded(ours_P, head.dtype), rounded(noisy_P, head.dtype)
        weights += Tally.of(old_P, first_P, second_P, is_large_P)
        if has_master:
            master += Tally.of(w_P, ours_P, noisy_P)
        else:
            # A weight on the edge of moving became a probe only if it did move, which is half the time.
            on_edge_P = (first_P == old_P) != (second_P == old_P)
            weights += Tally.of(old_P[on_edge_P], second_P[on_edge_P], first_P[on_edge_P])
    return weights, master
