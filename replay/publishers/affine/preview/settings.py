"""A free file's `train` settings.

The coordinator's bounds on them are in no file that we know. So a value is known to be allowed only if it lies
between values that were: the default, and those of recent turns.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from replay.audit.preview.rules import Violation
from replay.publishers.affine.preview.terms import TurnTerms
from replay.publishers.affine.turn.recipe import MINER_CHOICES, MINER_DEFAULTS, MINER_NAMES, miner_settings
from replay.publishers.affine.turn.record import Turn
from replay.trust import Basis
from replay.wording import brief

LARGEST_SETTING = 1e9
"""As in schemas/batch.schema.json."""
_BLOCKS = ("turn.train", "dispatch.train", "training.train_params")


def setting_faults(train: Mapping[str, Any]) -> Iterator[tuple[str, Violation]]:
    """Each setting that no step can be made with, by its key."""
    for key, value in train.items():
        where, shown = f"train.{brief(key, 40)}", brief(repr(value), 40)
        if key not in MINER_NAMES:
            yield key, Violation(where, "is not a setting that this release knows", Basis.INFERENCE)
        elif value is None:
            if key not in MINER_DEFAULTS or MINER_DEFAULTS[key] is not None:
                yield key, Violation(where, "is null, and should be left out", Basis.INFERENCE)
        elif key in MINER_CHOICES:
            if value not in MINER_CHOICES[key]:
                yield key, Violation(where, f"is {shown}, and must be one of {', '.join(MINER_CHOICES[key])}")
        elif type(value) not in (int, float) or not 0 <= value <= LARGEST_SETTING:
            yield key, Violation(where, f"is {shown}, and must be a number from 0 up to its bound")
        elif key == "adam_eps" and not value:
            yield key, Violation(where, "is 0, and must be above it")


def version_precedent(version: Any, terms: TurnTerms) -> str | None:
    """Why a version that we do not know may be taken all the same."""
    takers = (turn for turn in terms.recent_turns() if version and turn.hint("format") == version)
    return next((f"though turn {turn.epoch} had it" for turn in takers), None)


def setting_precedent(key: str, value: Any, terms: TurnTerms) -> str | None:
    """The same for a setting's value."""
    takers = (turn for turn, stated in _recent_values(key, terms) if stated == value and type(stated) is type(value))
    return next((f"though turn {turn.epoch} had it" for turn in takers), None)


def range_doubts(train: Mapping[str, Any], terms: TurnTerms, defaults: Mapping[str, Any]) -> Iterator[Violation]:
    """`train` has only settings without a fault. Turns are read only until one clears the value."""
    for key, value in train.items():
        if key in MINER_CHOICES or value is None:
            continue
        low, high = math.inf, -math.inf
        for accepted in _accepted(key, terms, defaults):
            low, high = min(low, accepted), max(high, accepted)
            if low <= value <= high:
                break
        else:
            seen = "no value" if low > high else f"only {low:g}" if low == high else f"only {low:g} to {high:g}"
            complaint = f"is {value:g}; we do not know its bounds, and recent turns show {seen} to be allowed"
            yield Violation(f"train.{key}", complaint, Basis.UNREAD)


def _accepted(key: str, terms: TurnTerms, defaults: Mapping[str, Any]) -> Iterator[float]:
    if (default := defaults.get(key, MINER_DEFAULTS.get(key))) is not None:
        yield default
    yield from (value for _, value in _recent_values(key, terms) if type(value) in (int, float))


def _recent_values(key: str, terms: TurnTerms) -> Iterator[tuple[Turn, Any]]:
    for turn in terms.recent_turns():
        for block in _BLOCKS:
            if stated := miner_settings(turn.part(block)).get(key):
                yield turn, stated.value
