"""How one model's outcomes differ from another's on a round's tasks, weighted as the draw is."""

from collections.abc import Sequence
from dataclasses import replace

from replay.explain.noise import CORRECT, Change, Kind, Tally, paired_change
from replay.publishers.affine_lora.gate.scoring import tasks_run
from replay.publishers.affine_lora.record import Draw, Outcomes
from replay.wording import brief, count

MAX_ENVIRONMENTS = 6
"""Our limit on rows. The largest are shown."""
_LONGEST_NAME = 24
_LETTERS = {CORRECT: "P", "wrong": "F", "capped": "C", "errored": "E"}
"""A round has no letter for an unresolved reply: one with no answer is wrong."""


class Comparison:
    """Two models on the tasks that both ran."""

    def __init__(self, draw: Draw, new: Outcomes, old: Outcomes) -> None:
        self._draw = draw
        self._new = new
        self._old = old
        reached = min(tasks_run(new), tasks_run(old))
        self._scored = [place for place in draw.gate_positions if place < reached]
        self._anchors = [place for place in draw.anchor_positions if place < reached]

    @property
    def basis(self) -> str:
        return f"on {count(len(self._scored), 'paired task')}, weighted as by the gate"

    def changes(self) -> list[Change]:
        """By grade, by environment, and on the anchors."""
        if not self._scored:
            return []
        by_grade = [self._change(Kind.ANSWERS, name, letter, self._scored) for name, letter in _LETTERS.items()]
        changes = [each for each in by_grade if each.measure != "errored" or each.head or each.candidate]
        changes += [self._change(Kind.ENVIRONMENT, name, "P", places) for name, places in self._environments()]
        if self._anchors:
            changes.append(self._change(Kind.ANCHORS, "easy tasks", "P", self._anchors))
        return changes

    def as_rival(self, name: str, rivals: int) -> list[Change]:
        """The gap in pass rate, where the old model is the best of several entries."""
        if not self._scored:
            return []
        return [replace(self._change(Kind.RIVAL, name, "P", self._scored), picked_from=max(1, rivals))]

    def _environments(self) -> list[tuple[str, list[int]]]:
        """A task's id starts with its environment. One alone would only repeat the gain."""
        places: dict[str, list[int]] = {}
        for place in self._scored:
            name, colon, _ = self._draw.task_ids[place].partition(":")
            places.setdefault(brief(name, _LONGEST_NAME) if colon else "other", []).append(place)
        largest_first = sorted(places.items(), key=lambda item: (-len(item[1]), item[0]))
        return largest_first[:MAX_ENVIRONMENTS] if len(places) > 1 else []

    def _change(self, kind: Kind, measure: str, letter: str, places: Sequence[int]) -> Change:
        def tallies(outcomes: Outcomes) -> list[Tally]:
            return [Tally(sum(sample[place] == letter for sample in outcomes), len(outcomes)) for place in places]

        weights = [self._draw.weights[place] for place in places]
        return paired_change(kind, measure, tallies(self._old), tallies(self._new), weights)
