"""Seeds, the sample that a seed draws, and the commitment to it (gate eras A to C).

The publisher commits to a secret seed and its sample before a decision, and reveals both after.
Every other seed and id here is a hash of that one.
"""

import random
from collections.abc import Sequence

from replay.hashing import sha256

VERSION = "sn120-promotion-gate-v1"

_SUFFIX_DIGITS = 8
_REQUEST_SEED_DIGITS = 12

# From CPython's `random.sample`: what a small set costs in list entries, and how much it holds.
_SMALL_SET_COST = 21
_SMALL_SET_ITEMS = 5


def draw(seed: str, pool: int, size: int) -> list[int]:
    """The sorted sample: CPython's `random.sample`, written out so a later Python cannot change it."""
    generator = random.Random(int(sha256(f"{VERSION}:{seed}:gate-sample"), 16))
    size = min(size, pool)
    chosen: set[int] = set()
    if pool > _set_cost(size):
        while len(chosen) < size:
            chosen.add(_below(generator, pool))
    else:
        remaining = list(range(pool))
        for taken in range(size):
            left = pool - taken
            index = _below(generator, left)
            chosen.add(remaining[index])
            remaining[index] = remaining[left - 1]
    return sorted(chosen)


def _below(generator: random.Random, bound: int) -> int:
    while True:
        value = generator.getrandbits(bound.bit_length())
        if value < bound:
            return value


def _set_cost(size: int) -> int:
    """CPython's estimate for a set of this size. It picks the method, and so changes the sample."""
    if size <= _SMALL_SET_ITEMS:
        return _SMALL_SET_COST
    table = 1
    while table < 3 * size:
        table *= 4
    return _SMALL_SET_COST + table


def commitment(seed: str, ids: Sequence[int]) -> str:
    """Binds the seed and the ids in their order, but not the epoch, the head or the thresholds."""
    return sha256(f"{VERSION}|{seed}|{','.join(map(str, ids))}")


def plan_seed(seed: str) -> str:
    """Eras A and B: the seed of the sampling plan that head and candidate share."""
    return sha256(f"{seed}:k1-crn-plan")


def request_seed(plan: str, env: str, task: int, sample: int) -> int:
    """The seed of one sample under a plan."""
    return int(sha256(f"{plan}:{env}:{task}:{sample}")[:_REQUEST_SEED_DIGITS], 16)


def standing_suffix(seed: str) -> str:
    """Era B: how the id of a standing sample ends."""
    return sha256(seed)[:_SUFFIX_DIGITS]


def block_seed(seed: str, block: int) -> str:
    """Era C: the plan seed of one block of the head's samples."""
    return sha256(f"{seed}:heldout-baseline:{block}")


def round_suffix(seed: str) -> str:
    """Eras C and D: how the id of a round ends."""
    return sha256(f"{seed}:heldout-round-id")[:_SUFFIX_DIGITS]


def suffix_of(published_id: str) -> str:
    """The part of a round's or a standing sample's id that follows its time stamp."""
    return published_id.rpartition("-")[2]
