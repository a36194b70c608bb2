"""Looking for a tensor of a published adapter that was changed after training.

A noisy trainer is further from us everywhere, or in whole layers. An edit is far from us in one place, and leaves the
rest as near as ever. Shapes: O a module's outputs.
"""

from dataclasses import dataclass

import numpy as np

from replay.audit.adapter.products import Comparison, Gap, ratio
from replay.bf16 import Array
from replay.wording import count, join_truncated

STRAY_ROW = 2.0
"""A row's error, over the worst between our two replays, from which it is worth a doubt."""
EDITED_ROW = 3.0
"""The same, from which it is an edit. docs/training.md has what honest runs reach."""
LEAST_ROW_ERROR = 0.5
"""Of a typical row's length. An edit that is smaller does no more than a few flipped signs."""
OVER_MEDIAN_ROW = 3.0
"""A stray row must also stand out this far in its own tensor, since a kernel's noise can be one tensor's alone."""
NEAR_EXACT_ROW = 0.01
UNRELATED_ROW = 1.0
"""Where nearly every row is near exact, the trainer had no bf16 noise, and an error this large is a stray."""
NEARLY_EVERY_ROW = 0.9
UNRELATED = 0.2
AGREEING = 0.9
"""Cosines: a tensor under the first, while our two replays are above the second, is not ours at all."""


@dataclass(frozen=True)
class Stray:
    """Rows of one module that noise does not explain."""

    name: str
    rows: Array
    is_clear: bool
    """It is far enough out to accuse, if all the rest is within noise."""
    text: str


def find_strays(found: Comparison, noise: Comparison) -> list[Stray]:
    """`found` is the published adapter against our nearer replay, and `noise` is between our two."""
    unrelated = [
        _unrelated(name, gap, noise.modules[name])
        for name, gap in found.modules.items()
        if gap.cosine < UNRELATED and noise.modules[name].cosine > AGREEING
    ]
    if unrelated:
        return unrelated if 2 * len(unrelated) < len(found.modules) else []
    outliers = {name: _outliers(gap) for name, gap in found.modules.items()}
    excess = ratio(found.without(outliers).distance, noise.whole.distance)
    usual = noise.worst_row * max(1.0, excess)
    errors = np.concatenate([gap.row_errors_O for gap in found.modules.values()])
    limit = STRAY_ROW * usual
    if np.mean(errors <= NEAR_EXACT_ROW) >= NEARLY_EVERY_ROW:
        limit = min(limit, UNRELATED_ROW)
    strays = []
    for name, rows in outliers.items():
        errors_O = found.modules[name].row_errors_O
        if len(rows) and (worst := float(errors_O.max())) > limit:
            places = f"{count(len(rows), 'output row')} ({join_truncated(rows.tolist(), 4)})"
            text = f"{name}: in {places} B·A is up to {worst:.0%} from our replay, where noise reaches {usual:.0%}"
            if worst <= STRAY_ROW * usual:
                text = f"{name}: in {places} B·A is up to {worst:.0%} from our replay, and nearly all else is exact"
            strays.append(Stray(name, rows, worst > EDITED_ROW * usual, text))
    return strays


def _outliers(gap: Gap) -> Array:
    errors_O = gap.row_errors_O
    return np.flatnonzero(errors_O > max(LEAST_ROW_ERROR, OVER_MEDIAN_ROW * float(np.median(errors_O))))


def _unrelated(name: str, gap: Gap, noise: Gap) -> Stray:
    text = f"{name}: B·A has cosine {gap.cosine:.2f} with our replay, where our two replays have {noise.cosine:.3f}"
    return Stray(name, np.arange(len(gap.ours_O)), True, text)
