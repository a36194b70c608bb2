"""Rounds of gate eras C and D: one head, one secret set, and the turns that were judged on it."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from replay.document import Document
from replay.errors import InputError, MissingFieldError, UnknownRecipeError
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
    return reveal.has("heldout_round") or isinstance(reveal.hint("plan_seed"), dict)


def rows_of(file: Document, epoch: int) -> list[Document]:
    """An epoch's rows in a round's file. An era D GREEN has two, with `green_turn` first."""
    rows = [file.part("green_turn")]
    with suppress(MissingFieldError):
        rows += file.each("turns")
    return [row for row in rows if row.hint("epoch") == epoch]


def main_epoch(file: Document) -> int:
    """The epoch of the round's GREEN, or else of its last turn."""
    if file.has("green_turn"):
        return file["green_turn.epoch"]
    turns = file.each("turns", optional=True)
    if not turns:
        raise InputError(f"{file.where('turns')} lists no turn; give a round in which one was judged")
    greens = [turn for turn in turns if turn.hint("decision") == "green"]
    return (greens or turns)[-1]["epoch"]


def find_round(publisher: AffinePublisher, epoch: int, pointers: Iterable[Document | None]) -> Document | None:
    """The file of the round that judged an epoch. `pointers` are documents that may name it.

    A turn's own link is dead in era D, so the round is found through the indexes.
    """
    pointers = [*pointers, *publisher.entries(K1, epoch)]
    named = [pointer.hint("heldout_round") for pointer in pointers if pointer]
    if not any(named):
        named = _rounds_open_at(publisher, epoch)[:_MAX_ROUNDS_TRIED]

    for round_id in dict.fromkeys(name for name in named if isinstance(name, str)):
        file = publisher.side_file("round", round_link(round_id))
        if file and rows_of(file, epoch):
            return file
        if file and file.faults:
            publisher.unreadable[file.name] = next(iter(file.faults.values()))
    return None


def _rounds_open_at(publisher: AffinePublisher, epoch: int) -> list[str]:
    return [
        row["round_id"]
        for row in publisher.all_rows(ROUNDS)
        if row.hint("opened_epoch", epoch) <= epoch <= row.hint("closed.closing_epoch", epoch)
    ]


def stated_thresholds(file: Document) -> dict[str, Any]:
    """Those that a round's file gives for all its turns."""
    stated = {
        "z_min": file.hint("bar_z"),
        "z_inclusive": file.hint("z_inclusive"),
        "cap_max": file.hint("settings.cap_max"),
        "min_tasks": file.hint("settings.min_scored"),
    }
    return {name: value for name, value in stated.items() if value is not None}


def fallback_thresholds(file: Document) -> dict[str, Any]:
    """For a decision that states none of its own: what its round states, over what is usual in its era."""
    is_era_c = file.has("indices")
    usual = dict(_USUAL_IN_ERA_C if is_era_c else _USUAL_IN_ERA_D)
    cap_max = file.hint("green_turn.evaluated.cap_hit_max")
    if isinstance(cap_max, float):
        usual["cap_max"] = cap_max
    return usual | stated_thresholds(file)
