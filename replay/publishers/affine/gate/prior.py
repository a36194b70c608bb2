"""Gate era D: a draw seeded by a secret and a block hash. Each task's chance of being drawn stays private."""

from collections.abc import Iterable

from replay.hashing import sha256

VERSION = "sn120-prior-baseline-v1"
MIN_COVER = 0.95


def secret_commitment(secret: str) -> str:
    return sha256(f"{VERSION}|secret|{secret}")


def seed(secret: str, block_number: int, block_hash: str) -> str:
    return sha256(f"{VERSION}|seed|{secret}|{block_number}|{block_hash.lower()}")


def lot(seed: str, task: str) -> float:
    """A task is drawn when this is below its chance."""
    return int(sha256(f"{VERSION}|draw|{seed}|{task}")[:16], 16) / 2**64


def draw_commitment(seed: str, tasks: Iterable[str]) -> str:
    return sha256(f"{VERSION}|{seed}|{','.join(sorted(tasks))}")


def head_plan_seed(seed: str, block: int) -> str:
    return sha256(f"{seed}:prior-baseline:{block}")


def candidate_plan_seed(seed: str, epoch: int) -> str:
    return sha256(f"{seed}:prior-baseline:cand:{epoch}")


def environment(task: str) -> str:
    prefix = task.partition(":")[0]
    return "affine_math" if prefix == "math" else prefix
