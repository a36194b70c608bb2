"""Which tasks a round's seed picks, with what weights and in what order."""

import math
from dataclasses import dataclass

from simulator.rounds.ids import hash_number
from simulator.wire import Json, hashed, named


@dataclass(frozen=True)
class Draw:
    """Anchors are among `task_ids`, with weight 1. `anchors` has their recorded pass rates, in rank order."""

    task_ids: list[str]
    weights: list[float]
    anchors: dict[str, float]

    def scored_positions(self) -> list[int]:
        return [position for position, task_id in enumerate(self.task_ids) if task_id not in self.anchors]

    def anchor_positions(self) -> list[int]:
        return [position for position, task_id in enumerate(self.task_ids) if task_id in self.anchors]


def round_seed(round_id: str, head_id: str, entropy: str) -> str:
    return named({"round_id": round_id, "head_version_id": head_id, "entropy": entropy})


def ranked(seed: str, purpose: str, task_ids: list[str]) -> list[str]:
    return sorted(task_ids, key=lambda task_id: hashed(f"{seed}|{purpose}|{task_id}"))


def draw_tasks(seed: str, masses: dict[str, int], count: int) -> dict[str, float]:
    """Systematic sampling in proportion to mass: the weight of each task that is taken."""
    rest = sorted(masses, key=lambda task_id: masses[task_id])
    count = min(count, len(rest))
    total = sum(masses.values())
    taken = {}
    while count and count * masses[rest[-1]] >= total:
        certain = rest.pop()
        taken[certain] = 1.0
        count -= 1
        total -= masses[certain]
    if not count:
        return taken
    point = hash_number(f"{seed}|irt-start") % total
    end = 0
    for task_id in ranked(seed, "irt-order", rest):
        end += count * masses[task_id]
        if point < end:
            taken[task_id] = total / (count * masses[task_id])
            point += total
    return taken


def draw_anchors(seed: str, candidates: dict[str, float], params: Json) -> list[str]:
    """A share of very easy tasks, then the less easy, then more of the very easy; in rank order."""
    count = params.get("anchor_n", 0)
    order = ranked(seed, "anchor", list(candidates))
    threshold = params.get("anchor_hi_p", 0.95)
    higher = [task_id for task_id in order if candidates[task_id] >= threshold]
    lower = [task_id for task_id in order if candidates[task_id] < threshold]
    quota = round(count * params.get("anchor_hi_share", 0.25))
    chosen = set((higher[:quota] + lower + higher[quota:])[:count])
    return [task_id for task_id in order if task_id in chosen]


def arrange(seed: str, weights: dict[str, float], anchors: dict[str, float]) -> Draw:
    """Put the tasks in the seed's order, with the anchors spread evenly among them."""
    task_ids = ranked(seed, "draw", list(weights))
    size = len(task_ids) + len(anchors)
    offset = hash_number(f"{seed}|anchor-offset") / 2**256
    for index, anchor in enumerate(anchors):
        task_ids.insert(min(size - 1, math.floor((index + offset) * size / len(anchors))), anchor)
    return Draw(task_ids, [weights.get(task_id, 1.0) for task_id in task_ids], anchors)
