"""How a gap between the trainer's value and ours is weighed.

Each check works out what rounding and measured noise allow, and gives the gap in units of that. Up to 1 is a pass.
Far beyond it is a mismatch, and between the two lies a doubt, unless a near miss explains the trainer's value.
"""

import math
from collections.abc import Sequence

import numpy as np

from replay.bf16 import Array
from replay.findings import Findings
from replay.trust import Basis
from replay.wording import join_truncated

ACCUSING_EXCESS = 3.0
EXPLAINED_EXCESS = 1.5
"""Enough to accuse when another rule gives the trainer's value, which noise would not do."""
LEAST_ACCUSING_SHARE = 1e-4
LEAST_EXPLAINED_SHARE = 4e-6
"""Of a value in fp32. Another machine's kernels may round worse than any that we have measured."""
LEAST_FACTOR = 1e-3
TINY = 1e-300


def excess(found: Array, expected: Array, allowed: Array) -> Array:
    """Each gap in units of what is allowed. A value that is not finite is infinitely far from one that is."""
    with np.errstate(all="ignore"):
        gaps = np.abs(found - expected) / (allowed + TINY)
    gaps = np.where(np.isfinite(found), gaps, np.inf)
    return np.where(np.isfinite(expected) & ~np.isnan(gaps), gaps, 0)


def best_factor(found: Array, expected: Array) -> float:
    """The multiple of our values that is nearest to the trainer's."""
    size = float(expected @ expected)
    factor = float(found @ expected) / size if size else 1.0
    return factor if np.isfinite(factor) else 1.0


def finite_or_none(value: float) -> float | None:
    """For a report, since JSON has no infinity and no NaN."""
    return value if math.isfinite(value) else None


def name_factor(factor: float) -> list[str]:
    """As a cause. A factor that is nearly 1 explains nothing that rounding could not."""
    if abs(factor - 1) < LEAST_FACTOR:
        return []
    return [f"a factor of {factor:z.3g}" if abs(factor - 1) > 10 * LEAST_FACTOR else f"a factor of {factor:.5g}"]


def note(found: Findings, text: str, worst: float, causes: Sequence[str] = (), tolerance: float = 1.0) -> None:
    """Note a gap as a failure or a doubt, by its size. `tolerance` is the share of a value that an excess of 1 is."""
    if worst <= 1:
        return
    if causes:
        is_proven = worst > max(EXPLAINED_EXCESS, LEAST_EXPLAINED_SHARE / tolerance)
        text += f"; explained by {join_truncated(causes, 3, ', or by ')}"
    else:
        is_proven = worst > max(ACCUSING_EXCESS, LEAST_ACCUSING_SHARE / tolerance)
    if is_proven:
        found.note(Basis.RECORD, text)
    else:
        found.note(Basis.NOISE, f"{text}; that is more than rounding and noise allow, but too little to accuse")
