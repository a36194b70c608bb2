"""The turns that a range such as 196..273 covers."""

from replay.audit.options import Options
from replay.audit.ranges import Series
from replay.audit.step import Outcome, PublishedStep
from replay.errors import InputError, NotFoundError
from replay.publishers.affine.publisher import TURNS, AffinePublisher, turn_link
from replay.publishers.affine.source import Source
from replay.publishers.affine.turn.step import describe_turn

MAX_UNLISTED = 5000
"""The most epochs that are tried although the index leaves them out."""


def turn_series(source: Source, first: str, last: str, *, only_listed: bool) -> Series:
    """Either end may be empty. An epoch that the index leaves out is still tried, unless `only_listed`."""
    publisher = source.open()
    listed = publisher.epochs()
    low = publisher.resolve(first) if first else min(listed, default=0)
    high = publisher.resolve(last or "latest")
    if low > high:
        raise InputError(f"{first}..{last}: the range runs backwards; write the earlier epoch first")
    epochs = {epoch for epoch in listed if low <= epoch <= high}
    unlisted = []
    if not only_listed:
        unlisted = [epoch for epoch in range(low, min(high, low + MAX_UNLISTED) + 1) if epoch not in epochs]
    epochs |= {epoch for epoch in unlisted if _is_published(publisher, epoch)}
    if not epochs or (only_listed and TURNS.link in publisher.unreadable):
        reason = publisher.unreadable.get(TURNS.link)
        raise NotFoundError(reason or f"no turn from {low} to {high} is published; check the range and --source")

    def describe(epoch: int, options: Options) -> PublishedStep[Outcome]:
        # Opened anew, so that each turn's report lists only its own inputs.
        return describe_turn(source.open(), epoch, options)

    return Series(
        noun="turn",
        number_name="epoch",
        source_key=[publisher.site.origin, source.authority],
        range_key=[first, last],
        numbers=sorted(epochs),
        absent=[epoch for epoch in unlisted if epoch not in epochs],
        describe=describe,
        store=publisher.site.store,
    )


def _is_published(publisher: AffinePublisher, epoch: int) -> bool:
    try:
        publisher.site.read(turn_link(epoch))
    except NotFoundError:
        return False
    except InputError:
        pass  # A malformed turn is there, and its audit will say what is wrong with it.
    return True
