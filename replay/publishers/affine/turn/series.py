"""The turns that a range such as 196..273 covers."""

import time

from replay.audit.options import Options
from replay.audit.ranges import Series
from replay.audit.step import Outcome, PublishedStep
from replay.errors import InputError, NotFoundError
from replay.publishers.affine.publisher import TURNS
from replay.publishers.affine.source import Source
from replay.publishers.affine.turn.step import describe_turn

MAX_UNLISTED = 5000
"""The most epochs that are tried although no file lists them."""
INDEX_SECONDS = 60
"""How long a range goes by one reading of the indexes."""


def turn_series(source: Source, first: str, last: str, *, only_listed: bool) -> Series:
    """Either end may be empty. An epoch that no file lists is still tried, unless `only_listed`."""
    publisher = source.open()
    decided = publisher.decided_epochs
    mentioned = publisher.mentioned_epochs
    low = publisher.resolve(first) if first else min(decided or mentioned, default=0)
    high = publisher.resolve(last or "latest") if last or not mentioned else mentioned[-1]
    if low > high:
        raise InputError(f"{first}..{last}: the range runs backwards; write the earlier epoch first")
    epochs = {epoch for epoch in decided if low <= epoch <= high}
    possible = {epoch for epoch in mentioned if epoch <= high and (low <= epoch or not first)}
    if not only_listed:
        possible.update(range(low, min(high, low + MAX_UNLISTED) + 1))
    unlisted = sorted(possible - epochs)[-MAX_UNLISTED:]
    epochs |= {epoch for epoch in unlisted if publisher.has_turn(epoch)}
    reason = next(iter(publisher.unreadable.values()), None)
    if not epochs or (only_listed and TURNS.link in publisher.unreadable):
        raise NotFoundError(reason or f"no turn from {low} to {high} is published; check the range and --source")

    unreadable = list(publisher.unreadable.values())
    opened_at = time.monotonic()

    def describe(epoch: int, options: Options) -> PublishedStep[Outcome]:
        """Quick turns share one reading of the indexes, which grow with the run."""
        nonlocal publisher, opened_at
        if publisher.unreadable or time.monotonic() - opened_at > INDEX_SECONDS:
            publisher = source.open()
            opened_at = time.monotonic()
        return describe_turn(publisher, epoch, options)

    return Series(
        noun="turn",
        number_name="epoch",
        source_key=[publisher.site.origin, source.authority],
        range_key=[first, last],
        numbers=sorted(epochs),
        absent=[epoch for epoch in unlisted if epoch not in epochs],
        unreadable=unreadable,
        describe=describe,
        store=publisher.site.store,
    )
