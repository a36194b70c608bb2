"""Which archived copies of a rolling file to read.

A long watch leaves too many to parse for one audit. Epochs only grow from one copy to the next, so
bisection finds the few that matter.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

READ_ALL = 64
"""Up to this many copies are all read. It also limits the copies read for one epoch."""
EPOCHS_APART = 50
"""An index holds 200 rows, so copies this close together hold every row between them."""

_NO_EPOCH = -1
_ROW_LISTS = ("entries", "turns", "reveals", "rounds")
_EPOCH_KEYS = ("epoch", "epoch_index", "opened_epoch")


def newest_epoch(data: Any) -> int:
    """The highest epoch that a manifest, an index or an open round names, or -1."""
    if not isinstance(data, dict):
        return _NO_EPOCH
    holders = [data, data.get("training")]
    for key in _ROW_LISTS:
        if isinstance(data.get(key), list):
            holders += data[key]
    values = []
    for holder in holders:
        if isinstance(holder, dict):
            values += [holder.get(key) for key in _EPOCH_KEYS]
    return max((value for value in values if type(value) is int), default=_NO_EPOCH)


def choose(total: int, newest: Callable[[int], int], epoch: int | None) -> list[int]:
    """The places, in time order, of the copies to read out of `total`.

    `newest` gives the newest epoch of the copy at a place. The copies chosen cover every epoch, and
    include those in which `epoch` was the newest.
    """
    if total <= READ_ALL:
        return list(range(total))
    chosen = _covering_every_epoch(total, newest)
    if epoch is not None:
        start = bisect_left(range(total), epoch, key=newest)
        first_of_next_epoch = bisect_left(range(total), epoch + 1, key=newest)
        stop = min(first_of_next_epoch + 1, start + READ_ALL, total)
        chosen.update(range(start, stop))
    return sorted(chosen)


def _covering_every_epoch(total: int, newest: Callable[[int], int]) -> set[int]:
    chosen = {0, total - 1}
    gaps = [(0, total - 1)]
    while gaps:
        first, last = gaps.pop()
        if last - first > 1 and newest(last) - newest(first) > EPOCHS_APART:
            middle = (first + last) // 2
            chosen.add(middle)
            gaps += [(first, middle), (middle, last)]
    return chosen
