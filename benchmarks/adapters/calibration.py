"""The strength at which a noisy trainer's first gradient has a given cosine with an fp32 trainer's."""

import math
from collections.abc import Callable
from pathlib import Path

import torch

from simulator.rounds.arithmetic import FP32, Arithmetic
from simulator.rounds.jobs import Job
from simulator.rounds.network import Network
from simulator.rounds.training import first_gradient

STRENGTHS = (0.005, 20.0)
ATTEMPTS = 12
NEAR_ENOUGH = 0.01


def calibrated(head: Path, job: Job, trainer: Callable[[float], Arithmetic], wanted: float) -> tuple[Arithmetic, float]:
    """The nearest trainer that bisection finds, and its cosine. That falls with the strength only roughly."""
    exact = first_gradient(Network(head, FP32), job)
    weak, strong = STRENGTHS
    cosines = {}
    for _ in range(ATTEMPTS):
        strength = math.sqrt(weak * strong)
        noisy = first_gradient(Network(head, trainer(strength)), job)
        cosine = cosines[trainer(strength)] = torch.cosine_similarity(exact, noisy, dim=0).item()
        if abs(cosine - wanted) < NEAR_ENOUGH:
            break
        if cosine > wanted:
            weak = strength
        else:
            strong = strength
    return min(cosines.items(), key=lambda tried: abs(tried[1] - wanted))
