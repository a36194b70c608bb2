"""Whether a turn has earned the excuse that it is RED.

The protocol withholds a RED turn's weights, grades and batch. A cheat could hide any step that way,
so the excuse holds only while every file agrees that the turn lost, was not paid, and never became
a head.
"""

from collections.abc import Iterator
from contextlib import suppress

from replay.errors import MissingFieldError, ReplayError
from replay.publishers.affine.publisher import (
    GATE_INDEX,
    K1,
    LEDGER,
    MANIFEST,
    TURNS,
    AffinePublisher,
    Index,
    turn_link,
)
from replay.publishers.affine.turn.record import Turn

_WINNING_WORDS: dict[Index, dict[str, tuple[str, ...]]] = {
    K1: {"verdict": ("green", "timeout-promote")},
    LEDGER: {"decision": ("green",), "verdict": ("promoted",), "applied": ("green", "timeout-promote")},
    GATE_INDEX: {"decision": ("green",)},
    TURNS: {"decision": ("green",)},
}
"""For each index, the fields and values by which a row says that its turn did not lose."""


def objections_to_red(publisher: AffinePublisher, epoch: int, turn: Turn) -> list[str]:
    """What the site's other files say against a RED turn's having lost, and which of them could not be read."""
    objections: list[str] = []
    try:
        objections += _wins(publisher, epoch)
        objections += _pay(publisher, epoch)
        objections += _uses_as_head(publisher, epoch, turn)
    except MissingFieldError as error:
        objections.append(str(error))
    links = (MANIFEST, *(index.link for index in _WINNING_WORDS))
    return objections + [f"{link} could not be read" for link in links if link in publisher.unreadable]


def _wins(publisher: AffinePublisher, epoch: int) -> Iterator[str]:
    for index, words in _WINNING_WORDS.items():
        for row in publisher.entries(index, epoch):
            if row.hint("superseded"):
                continue
            for key, winning in words.items():
                if row.get(key) in winning:
                    yield f"{row.where(key)} is {row[key]}"


def _pay(publisher: AffinePublisher, epoch: int) -> Iterator[str]:
    k1 = publisher.rolling(K1.kind, K1.link)
    for payee in k1.each("payees", optional=True) if k1 else ():
        if payee["green_epoch"] == epoch:
            yield f"{payee.where()} is paid for it"


def _uses_as_head(publisher: AffinePublisher, epoch: int, turn: Turn) -> Iterator[str]:
    candidates = {turn.hint(path) for path in ("candidate.id", "training.output_checkpoint", "decision.candidate")}
    # A step that changed nothing has its head as its candidate.
    for candidate in sorted(candidates - {None, "", turn.hint("training.input_checkpoint")}):
        for where in _places_as_head(publisher, epoch, candidate):
            yield f"{where} is its candidate"


def _places_as_head(publisher: AffinePublisher, epoch: int, candidate: str) -> Iterator[str]:
    for index in (K1, LEDGER, GATE_INDEX):
        for row in publisher.rows_where(index, "head", candidate)[:1]:
            yield row.where("head")
    for path in ("checkpoint", "training.head.checkpoint"):
        if publisher.manifest and publisher.manifest.hint(path) == candidate:
            yield publisher.manifest.where(path)
    # These two only repeat the indexes, so being without them is no objection.
    with suppress(ReplayError):
        if publisher.opening["payload.checkpoint.id"] == candidate:
            yield publisher.opening.where("payload.checkpoint.id")
    with suppress(ReplayError):
        following = Turn.salvaged("turn", publisher.site.read(turn_link(epoch + 1)))
        if following.head_id == candidate:
            yield following.where("training.input_checkpoint")
