"""Rounds of gate eras C and D: one head, one secret set, and the turns that were judged on it."""

from collections.abc import Iterable
from typing import Any

from replay.document import Document
from replay.errors import InputError, NotFoundError, UnknownRecipeError
from replay.publishers.affine.publisher import K1, ROUNDS, AffinePublisher, round_link
from replay.wording import brief

_ERA_BY_SCHEMA = {"sn120-heldout-gate-v2": "C", "sn120-heldout-gate-prior-v1": "D"}

# The real run's limits. Era D changed its cap limit, so none is assumed there.
_USUAL_IN_ERA_C = {"cap_max": 0.2, "min_tasks": 100}
_USUAL_IN_ERA_D = {"min_tasks": 100}

_MAX_ROUNDS_TRIED = 8
"""Our limit on downloads when no file names an epoch's round."""


def era_of(file: Document) -> str:
    """The era of a round's file, C or D. Raises UnknownRecipeError for any other schema."""
    schema = file["schema"]
    for prefix, era in _ERA_BY_SCHEMA.items():
        if schema.startswith(prefix):
            return era
    raise UnknownRecipeError(f"{file.where('schema')} is {brief(schema)!r}, a gate not implemented")


def is_of_a_round(reveal: Document) -> bool:
    """Whether a reveal is of era C, and so needs its round's file."""
    return reveal.get("heldout_round") is not None or isinstance(reveal.get("plan_seed"), dict)


def rows_of(file: Document, epoch: int) -> list[Document]:
    """An epoch's rows in a round's file. An era D GREEN has two, with `green_turn` first."""
    rows = [file.part("green_turn"), *file.each("turns", optional=True)]
    return [row for row in rows if row.get("epoch") == epoch]


def main_epoch(file: Document) -> int:
    """The epoch of the round's GREEN, or else of its last turn."""
    if file.get("green_turn") is not None:
        return file["green_turn.epoch"]
    turns = file.each("turns", optional=True)
    if not turns:
        raise InputError(f"{file.where('turns')} lists no turn; give a round in which one was judged")
    greens = [turn for turn in turns if turn.get("decision") == "green"]
    return (greens or turns)[-1]["epoch"]


def find_round(publisher: AffinePublisher, epoch: int, pointers: Iterable[Document | None]) -> Document | None:
    """The file of the round that judged an epoch. `pointers` are documents that may name it.

    A turn's own link is dead in era D, so the round is found through the indexes.
    """
    pointers = [*pointers, publisher.entry(K1, epoch)]
    named = [pointer.get("heldout_round") for pointer in pointers if pointer]
    if not any(named):
        named = _rounds_open_at(publisher, epoch)[:_MAX_ROUNDS_TRIED]

    for round_id in dict.fromkeys(name for name in named if isinstance(name, str)):
        try:
            file = publisher.read("round", round_link(round_id))
        except NotFoundError:
            continue
        if rows_of(file, epoch):
            return file
    return None


def _rounds_open_at(publisher: AffinePublisher, epoch: int) -> list[str]:
    return [
        row["round_id"]
        for row in publisher.all_rows(ROUNDS)
        if row.get("opened_epoch", epoch) <= epoch <= row.get("closed.closing_epoch", epoch)
    ]


def fallback_thresholds(file: Document) -> dict[str, Any]:
    """For a round's file that is audited alone: what it states, over what is usual in its era."""
    stated = {
        "z_min": file.get("bar_z"),
        "z_inclusive": file.get("z_inclusive"),
        "cap_max": file.get("settings.cap_max", file.get("green_turn.evaluated.cap_hit_max")),
        "min_tasks": file.get("settings.min_scored"),
    }
    is_era_c = isinstance(file.get("baseline"), dict)
    usual = _USUAL_IN_ERA_C if is_era_c else _USUAL_IN_ERA_D
    return usual | {name: value for name, value in stated.items() if value is not None}
