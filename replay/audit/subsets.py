"""The rows that `--sample` picks."""

from collections.abc import Sequence

import numpy as np

SEED_BITS = 48
"""Of an auditor's seed that the user does not give."""


def drawn_rows(total: int, sample: int | None, seed: int) -> Sequence[int]:
    """In ascending order. All of them, without a sample."""
    if sample is None or sample >= total:
        return range(total)
    return sorted(np.random.default_rng(seed).choice(total, sample, replace=False).tolist())
