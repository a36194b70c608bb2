"""Seeds, the sample that a seed draws, and the commitment to it (gate eras A to C)."""

import random
from collections.abc import Sequence

from replay.hashing import sha256

VERSION = "sn120-promotion-gate-v1"


def draw(seed: str, pool: int, size: int) -> list[int]:
    """CPython's `random.sample`, written out so that a later Python cannot change the answer."""
    generator = random.Random(int(sha256(f"{VERSION}:{seed}:gate-sample"), 16))

    def below(bound: int) -> int:
        while (value := generator.getrandbits(bound.bit_length())) >= bound:
            pass
        return value

    size = min(size, pool)
    table = 1
    while table < 3 * size:
        table *= 4
    chosen: set[int] = set()
    if pool > 21 + (table if size > 5 else 0):
        while len(chosen) < size:
            chosen.add(below(pool))
    else:
        remaining = list(range(pool))
        for last in range(pool - 1, pool - 1 - size, -1):
            index = below(last + 1)
            chosen.add(remaining[index])
            remaining[index] = remaining[last]
    return sorted(chosen)


def commitment(seed: str, ids: Sequence[int]) -> str:
    return sha256(f"{VERSION}|{seed}|{','.join(map(str, ids))}")


def plan_seed(seed: str) -> str:
    return sha256(f"{seed}:k1-crn-plan")


def request_seed(plan: str, env: str, task: int, sample: int) -> int:
    return int(sha256(f"{plan}:{env}:{task}:{sample}")[:12], 16)


def standing_suffix(seed: str) -> str:
    return sha256(seed)[:8]


def block_seed(seed: str, block: int) -> str:
    return sha256(f"{seed}:heldout-baseline:{block}")


def round_suffix(seed: str) -> str:
    return sha256(f"{seed}:heldout-round-id")[:8]
