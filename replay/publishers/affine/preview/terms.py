"""The turn that a free file is held against: a past one, or the one that is still to come.

A manifest announces only part of the recipe. The rest is taken from the newest published turn.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from replay.document import Document
from replay.errors import NotFoundError, ReplayError
from replay.publishers.affine import real_run
from replay.publishers.affine.manifest import LAGGING, announced_values
from replay.publishers.affine.publisher import MANIFEST, AffinePublisher
from replay.publishers.affine.turn.free_file import KNOWN_CAPS
from replay.publishers.affine.turn.recipe import FIELDS, Stated, stated_values
from replay.publishers.affine.turn.record import Turn

TURNS_SEARCHED = 16
"""Our limit on the earlier turns that are read for what the coordinator has accepted."""
LARGEST_GROUP = 64
"""The most rollouts for one task that a real manifest has allowed."""
CAPS = "training.k1.caps."


@dataclass(frozen=True)
class Caps:
    prompts: int
    rollouts: int
    states_rollouts: bool
    """The manifest gives that cap."""
    doubt: str
    """Why they may not be the coordinator's."""


class TurnTerms:
    """`model` is the turn whose recipe applies. It is empty if none is published."""

    def __init__(self, publisher: AffinePublisher, at: str | None) -> None:
        self.publisher = publisher
        self.at = None if at is None else publisher.resolve(at)
        if self.at is not None:
            self.model = publisher.turn(self.at)
            self.epoch = self.at
            self.manifest = next(iter(publisher.manifests_of(self.at)), None)
        else:
            self.model = self._newest_turn()
            self.manifest = publisher.manifest
            announced = self.manifest.hint("training.epoch_index", 0) if self.manifest else 0
            self.epoch = max(announced, self.model.hint("epoch", -1) + 1)
        self.is_real = publisher.is_real_run(self.model.run_id)

    @property
    def name(self) -> str:
        return "today's rules and head" if self.at is None else f"turn {self.at}"

    def _newest_turn(self) -> Turn:
        try:
            return self.publisher.turn(self.publisher.resolve("latest"))
        except NotFoundError:
            if self.publisher.manifest is None:
                absence = f"{self.publisher.site.origin}: it has no {MANIFEST} and no turn; check --source"
                raise NotFoundError(self.publisher.unreadable.get(MANIFEST, absence)) from None
            return Turn("no turn is published, and so", {})

    def recent_turns(self) -> Iterator[Turn]:
        """The model and then those before it, newest first. Each is read only when it is reached."""
        yield self.model
        earlier = [epoch for epoch in self.publisher.epochs if epoch < self.model.hint("epoch", 0)]
        yield from filter(None, map(self.publisher.side_turn, reversed(earlier[-TURNS_SEARCHED:])))

    @cached_property
    def head_id(self) -> str | None:
        """Today's by the signed links, else by the manifest, else as the newest turn left it."""
        if self.at is None:
            with suppress(ReplayError):
                return self.publisher.opening["payload.checkpoint.id"]
            if self.manifest and (announced := self.manifest.hint("training.head.checkpoint")):
                return announced
            if self.model.hint("promoted"):
                return self.model.hint("candidate.id")
        return self.model.hint("training.input_checkpoint")

    @cached_property
    def blank(self) -> Turn:
        """The model on our head, and without its own miner's settings."""
        data = deepcopy(self.model.data)
        for holder, key in (("dispatch", "train"), ("training", "train_params")):
            if isinstance(data.get(holder), dict):
                data[holder].pop(key, None)
        if isinstance(data.setdefault("training", {}), dict):
            data["training"]["input_checkpoint"] = self.head_id
        return replace(self.model, data=data)

    def values(self, file: Document, overrides: Mapping[str, Any]) -> dict[str, Stated]:
        """The recipe for this file. Today's manifest outranks the last turn, but not our table or the user."""
        values = stated_values(self.blank, self.epoch, real=self.is_real, overrides=overrides, miner_file=file)
        announced = announced_values(self.manifest) if self.manifest and self.at is None else {}
        for name in announced.keys() & FIELDS.keys():
            is_settled = name in values and (values[name].is_assumed or name in LAGGING)
            if not is_settled and not (name == "kl" and "miner.kl" in values):
                values[name] = announced[name]
        if "kl" not in overrides and (origin := self._removal_of_kl()):
            values["kl"] = Stated(0.0, origin)
        return values

    def _removal_of_kl(self) -> str | None:
        """What shows that the trainer ignores any KL coefficient, if anything does."""
        if self.model.has("training.train_params.kl_ignored"):
            return self.model.where("training.train_params.kl_ignored")
        if self.is_real and self.model.hint("decision.decided_at", 0) >= real_run.KL_REMOVED_AT:
            return real_run.TABLE
        return None

    def announced_cap(self, name: str) -> Any:
        return self.manifest.hint(CAPS + name) if self.manifest else None

    @cached_property
    def caps(self) -> Caps:
        """No file that we know of states the cap on prompts. A turn that was cut short of the rollouts' shows it."""
        tasks, rollouts = self.model.hint("turn.tasks", 0), self.model.hint("turn.rollouts", 0)
        announced = self.announced_cap("max_rollouts")
        is_late = self.is_real and self.epoch >= real_run.LAST_KNOWN_EPOCH
        fitting = (caps for caps in KNOWN_CAPS if tasks <= caps[0] and max(rollouts, announced or 0) <= caps[1])
        prompts, most_rollouts = KNOWN_CAPS[-1] if is_late else next(fitting, KNOWN_CAPS[-1])
        is_stated = bool(announced) and not is_late and announced >= rollouts
        most_rollouts = announced if is_stated else max(most_rollouts, rollouts)
        if self.model.hint("turn.dropped_groups") and tasks and rollouts + LARGEST_GROUP <= most_rollouts:
            doubt = f"the cap on prompts is inferred from {self.model.where('turn.tasks')}"
            return Caps(tasks, most_rollouts, is_stated, doubt)
        doubt = f"the site does not state {'the cap on prompts' if is_stated else 'its caps'}; we use the real run's"
        return Caps(max(prompts, tasks), most_rollouts, is_stated, doubt)
