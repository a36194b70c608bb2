"""The turns that a range such as 196..273 covers."""

import time
from dataclasses import replace

from replay.audit.options import Options
from replay.audit.series import Series
from replay.audit.step import Outcome, PublishedStep
from replay.errors import InputError, NotFoundError
from replay.explain.defeat import SECTION
from replay.publishers.affine.publisher import TURNS, AffinePublisher
from replay.publishers.affine.source import Source
from replay.publishers.affine.turn.lookup import MinerTurns
from replay.publishers.affine.turn.step import describe_turn
from replay.publishers.miner import NamedMiner
from replay.report import Report

MAX_UNLISTED = 5000
"""The most epochs that are tried although no file lists them."""
INDEX_SECONDS = 60
"""How long a range goes by one reading of the indexes."""


def turn_series(source: Source, first: str, last: str, *, only_listed: bool) -> Series:
    """Either end may be empty. An epoch that no file lists is still tried, unless `only_listed`."""
    publisher = source.open()
    low, high = _ends(publisher, first, last)
    epochs = {epoch for epoch in publisher.decided_epochs if low <= epoch <= high}
    possible = {epoch for epoch in publisher.mentioned_epochs if epoch <= high and (low <= epoch or not first)}
    if not only_listed:
        possible.update(range(low, min(high, low + MAX_UNLISTED) + 1))
    unlisted = sorted(possible - epochs)[-MAX_UNLISTED:]
    epochs |= {epoch for epoch in unlisted if publisher.has_turn(epoch)}
    reason = next(iter(publisher.unreadable.values()), None)
    if not epochs or (only_listed and TURNS.link in publisher.unreadable):
        raise NotFoundError(reason or f"no turn from {low} to {high} is published; check the range and --source")
    return _series(source, publisher, [first, last], epochs, unlisted)


def miner_series(source: Source, first: str, last: str, miner: NamedMiner) -> Series:
    """The same, of one miner's turns alone. `--since-last` remembers these apart from the whole run's."""
    publisher = source.open()
    low, high = _ends(publisher, first, last)
    turns = MinerTurns(source.open(), miner)
    own = [seat.epoch for seat in reversed(turns.seats) if seat.epoch <= high and (low <= seat.epoch or not first)]
    epochs = {epoch for epoch in own if epoch in publisher.decided_epochs or publisher.has_turn(epoch)}
    if not epochs:
        raise turns.none_found(f"published turn from {low} to {high}")
    series = _series(source, publisher, [first, last], epochs, own)
    return replace(series, source_key=[*series.source_key, str(miner)], remark=_margin, introduce=turns.introduce)


def _ends(publisher: AffinePublisher, first: str, last: str) -> tuple[int, int]:
    mentioned = publisher.mentioned_epochs
    low = publisher.resolve(first) if first else min(publisher.decided_epochs or mentioned, default=0)
    high = publisher.resolve(last or "latest") if last or not mentioned else mentioned[-1]
    if low > high:
        raise InputError(f"{first}..{last}: the range runs backwards; write the earlier epoch first")
    return low, high


def _margin(report: Report) -> str:
    return " ".join(each["notes"].get("margin", "") for each in report.sections.get(SECTION, ()))


def _series(
    source: Source, publisher: AffinePublisher, range_key: list[str], epochs: set[int], tried: list[int]
) -> Series:
    # A range with no end would otherwise stay up to date for ever on a site that has moved on.
    oddities = [publisher.moved_on] if not range_key[-1] and publisher.moved_on else []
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
        range_key=range_key,
        numbers=sorted(epochs),
        absent=[epoch for epoch in tried if epoch not in epochs],
        unreadable=unreadable,
        describe=describe,
        store=publisher.site.store,
        oddities=oddities,
    )
