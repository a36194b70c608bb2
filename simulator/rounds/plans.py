"""What is to happen in a round."""

from dataclasses import dataclass, field
from typing import Literal

from simulator.rounds.arithmetic import FP32, Arithmetic
from simulator.rounds.conduct import Lie
from simulator.wire import Json

Fate = Literal[
    "wins",
    "weak",
    "runner_up",
    "anchor_veto",
    "kl_floor",
    "kl_ceiling",
    "recitation_veto",
    "cap_rate",
    "errors",
    "duplicate",
    "not_trained",
    "dropped_early",
]
Retest = Literal["passes", "fails", "no_decision"]


@dataclass(frozen=True)
class Entrant:
    """One entry. Its UID is 100 + 10 x the round's number + its queue position, unless given.

    A `runner_up` is eligible. An entry with a veto or `errors` has a higher delta than the winner, and would win but
    for that. One with `cap_rate` clears the bar. A `duplicate` copies the round's first entry.

    `train` overlays the plan's for this entry's batch. A loser that is `trained` is really trained, as a winner always
    is. The plan's lie does not touch it; its own `lie` may touch its training and its KL.
    """

    fate: Fate
    uid: int | None = None
    train: Json = field(default_factory=dict)
    trained: bool = False
    lie: Lie | None = None


@dataclass(frozen=True)
class Plan:
    """One round.

    `retest` is the fate of the previous round's winner, if one is pending; a failed or stopped round decides none.
    `train` overlays the settings that `batches` has for the format, and `stage_train` those of a v4 batch's two stages.
    `old_shape` leaves out what early round files lack, and `stacked_manifest` publishes the winner's stacked head.
    `batch` is the winner's batch in place of a made-up one: its `groups` or `stages`, and any `train` for the plan's to
    overlay. The version and hotkey are added, and `stages` make it v4. `arithmetic` is that of training and of KL.
    """

    entrants: tuple[Entrant, ...]
    retest: Retest = "passes"
    stopped_at_limit: bool = False
    failed_box: bool = False
    batch_format: Literal["v1", "v2", "v3", "v4"] = "v2"
    train: Json = field(default_factory=dict)
    stage_train: tuple[Json, Json] = ({}, {})
    old_shape: bool = False
    replies: bool = True
    stacked_manifest: bool = False
    batch: Json | None = None
    arithmetic: Arithmetic = FP32
    lie: Lie | None = None


def entrants(*fates: Fate) -> tuple[Entrant, ...]:
    return tuple(Entrant(fate) for fate in fates)
