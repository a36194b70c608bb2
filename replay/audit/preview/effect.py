"""What training on a proposed batch gave, whichever kind of training it is."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from replay.findings import Findings, check
from replay.store.store import Store
from replay.trust import Basis, Check, nothing_to_check
from replay.wording import count

MOSTLY_OUTSIDE = 0.5
"""A sampler draws no token outside its own support. Above this share, most of the batch teaches nothing."""


@dataclass
class Effect:
    checks: list[Check] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    """For the report's `preview` section."""
    by_row: dict[str, dict[str, int | None]] = field(default_factory=dict)
    """More keys for each of that section's rows, by its place in the file."""
    sections: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RowSupport:
    tokens: int
    outside: int
    counted: int
    """Those that are inside, and before any derail cut."""


@check("preview.support", advice=True)
def check_support(found: Findings, rows: Mapping[str, RowSupport], effect: Effect) -> str:
    """How much of the rewarded rows the model could not have sampled. Such tokens give no gradient."""
    if not rows:
        raise nothing_to_check("no row of this batch is trained on the sampler's support")
    tokens = sum(row.tokens for row in rows.values())
    outside = sum(row.outside for row in rows.values())
    effect.figures |= {"outside_tokens": outside, "scored_tokens": tokens}
    effect.by_row = {
        where: {"outside_tokens": row.outside, "counted_tokens": row.counted} for where, row in rows.items()
    }
    text = f"{outside:,} of {count(tokens, 'rewarded token')} ({outside / tokens:.1%}) lie outside the support"
    if empty := sum(not row.counted for row in rows.values()):
        text += f", which leaves {count(empty, 'row')} with no token that counts"
    if empty or outside > MOSTLY_OUTSIDE * tokens:
        found.note(Basis.ODDITY, f"{text}; sample the rollouts from this head, with the recipe's top-k and top-p")
    return text


@contextmanager
def private_store(store: Store, key: str) -> Iterator[Store]:
    """Scores and resume points give a batch away, so they last only until its preview ends. A stop leaves them."""
    folder = store.folder("scratch") / key
    with store.lock(key):
        yield Store(folder)
        shutil.rmtree(folder, ignore_errors=True)
