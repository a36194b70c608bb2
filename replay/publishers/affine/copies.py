"""Which archived copies of a rolling file to read. A long watch leaves too many to parse for one audit."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

READ_ALL = 64
EPOCHS_APART = 50
"""An index holds 200 rows, so copies this close together hold every row between them."""


def newest_epoch(data: Any) -> int:
    """Of a manifest, an index or an open round."""
    if not isinstance(data, dict):
        return -1
    listed = [
        row for key in ("entries", "turns", "reveals", "rounds") if isinstance(data.get(key), list) for row in data[key]
    ]
    holders = [each for each in (data, data.get("training"), *listed) if isinstance(each, dict)]
    numbers = (each.get(key) for each in holders for key in ("epoch", "epoch_index", "opened_epoch"))
    return max((number for number in numbers if type(number) is int), default=-1)


def choose(total: int, newest: Callable[[int], int], epoch: int | None) -> list[int]:
    """Places in time order: enough copies to cover every epoch, and those in which this one was the newest."""
    if total <= READ_ALL:
        return list(range(total))
    chosen, gaps = {0, total - 1}, [(0, total - 1)]
    while gaps:
        first, last = gaps.pop()
        if last - first > 1 and newest(last) - newest(first) > EPOCHS_APART:
            chosen.add(middle := (first + last) // 2)
            gaps += [(first, middle), (middle, last)]
    if epoch is not None:
        start, stop = (bisect_left(range(total), each, key=newest) for each in (epoch, epoch + 1))
        chosen |= set(range(start, min(stop + 1, start + READ_ALL, total)))
    return sorted(chosen)
