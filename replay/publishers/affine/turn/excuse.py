"""Whether a turn has earned the excuse that it is RED.

The protocol withholds a RED turn's weights, grades and batch. A cheat could hide any step that way,
so the excuse holds only while every file agrees that the turn lost, was not paid, and never became
a head.
"""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress

from replay.errors import MissingFieldError, ReplayError
from replay.publishers.affine.publisher import (
    CURRENT_ROUND,
    GATE_INDEX,
    K1,
    LEDGER,
    MANIFEST,
    ROUNDS,
    TURNS,
    WINNING_WORDS,
    AffinePublisher,
    turn_link,
)
from replay.publishers.affine.turn.record import Turn


def objections_to_red(publisher: AffinePublisher, epoch: int, turn: Turn) -> list[str]:
    """What the site's other files say against a RED turn's having lost, and which of them could not be read."""
    objections: list[str] = []
    try:
        objections += _wins(publisher, epoch)
        objections += _pay(publisher, epoch, turn)
        objections += _uses_as_head(publisher, epoch, turn)
    except MissingFieldError as error:
        objections.append(str(error))
    links = (MANIFEST, *(index.link for index in WINNING_WORDS))
    return objections + [f"{link} could not be read" for link in links if link in publisher.unreadable]


def _wins(publisher: AffinePublisher, epoch: int) -> Iterator[str]:
    for index, words in WINNING_WORDS.items():
        for row in publisher.entries(index, epoch):
            if row.hint("superseded"):
                continue
            for key, winning in words.items():
                if row.get(key) in winning:
                    yield f"{row.where(key)} is {row[key]}"


def _pay(publisher: AffinePublisher, epoch: int, turn: Turn) -> Iterator[str]:
    for payee in publisher.payees():
        paid_for = payee["green_epoch"]
        if paid_for == epoch:
            yield f"{payee.where()} is paid for it"
        elif payee["hotkey"] == turn.hint("turn.hotkey"):
            rows = [row for index in (K1, TURNS) for row in publisher.entries(index, paid_for)]
            if all(row.hint("uid") != payee["uid"] for row in rows):
                yield f"{payee.where()} is its miner, who is paid for no other turn that is listed"


def _uses_as_head(publisher: AffinePublisher, epoch: int, turn: Turn) -> Iterator[str]:
    candidates = {turn.hint(path) for path in ("candidate.id", "training.output_checkpoint", "decision.candidate")}
    # A step that changed nothing has its head as its candidate.
    for candidate in sorted(candidates - {None, "", turn.hint("training.input_checkpoint")}):
        for where in _places_as_head(publisher, epoch, candidate):
            yield f"{where} is its candidate"


def _places_as_head(publisher: AffinePublisher, epoch: int, candidate: str) -> Iterator[str]:
    for index in (K1, LEDGER, GATE_INDEX, ROUNDS):
        for row in publisher.rows_where(index, "head", candidate)[:1]:
            yield row.where("head")
    for path in ("checkpoint", "training.head.checkpoint"):
        if publisher.manifest and publisher.manifest.hint(path) == candidate:
            yield publisher.manifest.where(path)
    # The rest only repeat the indexes, so being without them is no objection.
    with suppress(ReplayError):
        open_round = publisher.read("round", CURRENT_ROUND, rolling=True)
        if open_round["head"] == candidate:
            yield open_round.where("head")
    with suppress(ReplayError):
        if publisher.opening["payload.checkpoint.id"] == candidate:
            yield publisher.opening.where("payload.checkpoint.id")
    with suppress(ReplayError):
        later = publisher.epochs[bisect_right(publisher.epochs, epoch) :][:1]
        following = Turn.salvaged("turn", publisher.site.read(turn_link(later[0] if later else epoch + 1)))
        if following.head_id == candidate:
            yield following.where("training.input_checkpoint")
