"""The draw of a round's tasks from its seed, as pure functions. All that decides it is done in integers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from random import Random

from replay.publishers.affine_lora.ids import hash_of, number_of

MASS_SCALE = 10**12
MASS_RULES = {"fisher": 1.0, "sqrt_fisher": 0.5}
"""The power of p (1 - p) that a task's mass grows with."""
_LARGEST_EXPONENT = 700.0


def pass_chance(ability: float, difficulty: float) -> float:
    return 1 / (1 + math.exp(min(difficulty - ability, _LARGEST_EXPONENT)))


def masses(difficulties: Mapping[str, float], ability: float, rule: str, uniform_share: float) -> dict[str, int]:
    """Tasks that the head passes about half the time weigh most."""
    chances = {task: pass_chance(ability, difficulty) for task, difficulty in difficulties.items()}
    information = {task: (p * (1 - p)) ** MASS_RULES[rule] for task, p in chances.items()}
    total = math.fsum(information.values()) or 1.0
    return {
        task: max(1, round(((1 - uniform_share) * q / total + uniform_share / len(information)) * MASS_SCALE))
        for task, q in information.items()
    }


def in_draw_order(seed: str, tasks: Iterable[str]) -> list[str]:
    return sorted(tasks, key=lambda task: hash_of(seed, "draw", task))


def draw(seed: str, mass: Mapping[str, int], n_tasks: int) -> dict[str, float]:
    """Systematic sampling in proportion to mass. Each drawn task, in order, with 1 over its chance as its weight."""
    wanted = min(n_tasks, len(mass))
    total = sum(mass.values())
    weights = {}
    for task in sorted(mass, key=lambda task: -mass[task]):
        if wanted == 0 or wanted * mass[task] < total:
            break
        weights[task] = 1.0
        wanted -= 1
        total -= mass[task]
    if wanted:
        point = number_of(seed, "irt-start") % total
        end = 0
        for task in sorted(mass.keys() - weights.keys(), key=lambda task: hash_of(seed, "irt-order", task)):
            end += wanted * mass[task]
            if point < end:
                weights[task] = total / (wanted * mass[task])
                point += total
    return {task: weights[task] for task in in_draw_order(seed, weights)}


def in_anchor_order(seed: str, tasks: Iterable[str]) -> list[str]:
    return sorted(tasks, key=lambda task: hash_of(seed, "anchor", task))


def choose_anchors(seed: str, eligible: Mapping[str, float], n: int, high_share: float, high_rate: float) -> list[str]:
    """A share from the tasks that are nearly always passed, and the rest from the others while they last."""
    ranked = in_anchor_order(seed, eligible)
    high = [task for task in ranked if eligible[task] >= high_rate]
    low = [task for task in ranked if eligible[task] < high_rate]
    first_high = round(n * high_share)
    return in_anchor_order(seed, [*high[:first_high], *low, *high[first_high:]][:n])


def anchor_positions(seed: str, anchors: int, total: int) -> list[int]:
    """Evenly spread among `total` tasks, so that a round that stops early has its share of them."""
    offset = number_of(seed, "anchor-offset") / 2**256
    return [min(total - 1, math.floor((j + offset) * total / anchors)) for j in range(anchors)]


def kl_positions(seed: str, lora_hash: str, first_sample: Sequence[str], rollouts: int) -> list[int]:
    """The replies on which an entry's KL is measured."""
    answered = [place for place, letter in enumerate(first_sample) if letter not in "E-"]
    return sorted(Random(number_of(f"{seed}{lora_hash}kl")).sample(answered, min(rollouts, len(answered))))
