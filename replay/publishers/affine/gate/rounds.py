"""Rounds of gate eras C and D: one head, one secret set, and the turns that were judged on it."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from replay.document import Document
from replay.errors import InputError, NotFoundError, UnknownRecipeError
from replay.publishers.affine.publisher import K1, ROUNDS, AffinePublisher, round_link
from replay.wording import brief

_ERAS = {"sn120-heldout-gate-v2": "C", "sn120-heldout-gate-prior-v1": "D"}
_ERA_C_LIMITS = {"cap_max": 0.2, "min_tasks": 100}


def era_of(file: Document) -> str:
    for prefix, era in _ERAS.items():
        if file["schema"].startswith(prefix):
            return era
    raise UnknownRecipeError(f"{file.where('schema')} is {brief(file['schema'])!r}, a gate not implemented")


def is_of_a_round(reveal: Document) -> bool:
    return reveal.get("heldout_round") is not None or isinstance(reveal.get("plan_seed"), dict)


def rows_of(file: Document, epoch: int) -> list[Document]:
    rows = [file.part("green_turn"), *file.each("turns", optional=True)]
    return [row for row in rows if row.get("epoch") == epoch]


def main_epoch(file: Document) -> int:
    turns = file.each("turns", optional=True)
    epochs = [turn["epoch"] for turn in sorted(turns, key=lambda turn: turn.get("decision") == "green")]
    if not epochs and file.get("green_turn") is None:
        raise InputError(f"{file.where('turns')} lists no turn; give a round in which one was judged")
    return file.get("green_turn.epoch", epochs and epochs[-1])


def find_round(publisher: AffinePublisher, epoch: int, pointers: Iterable[Document | None]) -> Document | None:
    """A turn's own link is dead in era D, so the round is found through the indexes."""
    named = [each.get("heldout_round") for each in (*pointers, publisher.entry(K1, epoch)) if each]
    if not any(named):
        spanning = (
            row
            for row in publisher.all_rows(ROUNDS)
            if row.get("opened_epoch", epoch) <= epoch <= row.get("closed.closing_epoch", epoch)
        )
        named = [row["round_id"] for row in spanning][:8]
    for round_id in dict.fromkeys(name for name in named if isinstance(name, str)):
        with suppress(NotFoundError):
            if rows_of(file := publisher.read("round", round_link(round_id)), epoch):
                return file
    return None


def own_thresholds(file: Document) -> dict[str, Any]:
    """For a round's file that is audited alone."""
    stated = {
        "z_min": file.get("bar_z"),
        "z_inclusive": file.get("z_inclusive"),
        "cap_max": file.get("settings.cap_max", file.get("green_turn.evaluated.cap_hit_max")),
        "min_tasks": file.get("settings.min_scored"),
    }
    usual = _ERA_C_LIMITS if isinstance(file.get("baseline"), dict) else {"min_tasks": 100}
    return usual | {name: value for name, value in stated.items() if value is not None}
