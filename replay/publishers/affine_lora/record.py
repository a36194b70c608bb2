"""A round's file, and the entries in it."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from replay.document import Document
from replay.errors import MissingFieldError
from replay.findings import Attempt
from replay.publishers.affine_lora import ids
from replay.schema import LARGEST_NUMBER
from replay.trust import CannotRunError
from replay.wording import brief

Outcomes = list[str]
"""One string for each sample, with a letter for each drawn task."""

OUTCOMES = ("applied", "null", "no_decision", "abandoned")
ANCHOR_LISTS = ("draw.anchor_ids", "anchors.ids")
SMALLEST_WEIGHT = 1e-100
"""A true weight is 1 or more. This only keeps the arithmetic on a false one finite."""


def texts(document: Document, path: str) -> list[str]:
    """A long list of strings, which its schema leaves to its reader."""
    values = document[path]
    for place, value in enumerate(values):
        if not isinstance(value, str) or not value:
            raise document.malformed(f"{path}[{place}]", value, "text")
    return values


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= LARGEST_NUMBER


@dataclass(frozen=True)
class Draw:
    """The tasks as every outcome string lists them, anchors among them."""

    task_ids: list[str]
    weights: list[float]
    anchor_ids: list[str]

    @cached_property
    def anchor_positions(self) -> list[int]:
        anchors = set(self.anchor_ids)
        return [place for place, task in enumerate(self.task_ids) if task in anchors]

    @cached_property
    def gate_positions(self) -> list[int]:
        """Of the tasks that count towards an entry's delta."""
        anchors = set(self.anchor_ids)
        return [place for place, task in enumerate(self.task_ids) if task not in anchors]


@dataclass(frozen=True, eq=False)
class Entry:
    """One miner's row of `entries`, beside its row of `entry_outcomes`, if it has one."""

    row: Document
    run: Document | None

    @property
    def name(self) -> str:
        uid = self.row.hint("uid")
        return f"UID {uid}" if uid is not None else self.row.where()

    def figure(self, key: str) -> Any:
        """A value that either row may give. None if neither does."""
        return self.row.get(key, self.run.get(key) if self.run else None)


class Round(Document):
    """A round.json, or its shorter row in a manifest."""

    @property
    def id(self) -> str:
        return self["round_id"]

    @property
    def number(self) -> int:
        return ids.parse_round(self.id)

    @property
    def outcome(self) -> str:
        """Raises MissingFieldError for a word that we do not know."""
        outcome = self["outcome"]
        if outcome not in OUTCOMES:
            raise MissingFieldError(f"{self.where('outcome')} is {brief(outcome)!r}, which this release does not know")
        return outcome

    @cached_property
    def entries(self) -> list[Entry]:
        """In the order of the queue."""
        runs = {run["queue_pos"]: run for run in self.each("entry_outcomes", optional=True)}
        rows = sorted(self.each("entries"), key=lambda row: row["queue_pos"])
        if len({row["queue_pos"] for row in rows}) < len(rows):
            raise self.faulty("entries", "has a queue_pos twice; get an unedited copy")
        return [Entry(row, runs.get(row["queue_pos"])) for row in rows]

    def lost_entries(self) -> list[str]:
        """A message for each sign that `entries` lacks a row."""
        listed = {entry.row["queue_pos"] for entry in self.entries}
        runs = self.each("entry_outcomes", optional=True)
        signs = [
            f"{run.where()} was run, but is not among the entries" for run in runs if run["queue_pos"] not in listed
        ]
        statuses = [entry.row.hint("status") for entry in self.entries]
        if not statuses:
            signs.append(f"{self.where('entries')} is empty")
        if self.hint("duplicates") and "duplicate" not in statuses:
            signs.append(f"{self.where('duplicates')} has a row that is no duplicate among the entries")
        uids = [entry.row.hint("uid") for entry in self.entries]
        if "winner" not in statuses and self.hint("winner_uid") not in (None, *uids):
            signs.append(f"{self.where('winner_uid')} is not among the entries")
        return signs

    @property
    def winner(self) -> Entry | None:
        """The entry that the file crowns. Raises MissingFieldError if it says that there is one, but not which."""
        crowned = [entry for entry in self.entries if entry.row.hint("status") == "winner"]
        if len(crowned) == 1:
            return crowned[0]
        if crowned or self.has("winner_uid") or self.outcome == "applied":
            raise MissingFieldError(f"{self.where('entries')} has {len(crowned)} with the status winner, not one")
        return None

    @property
    def known_entries(self) -> list[Entry]:
        """For what can do without them."""
        return Attempt(lambda: self.entries).or_none() or []

    @property
    def known_winner(self) -> Entry | None:
        """The same, for what can do without one."""
        return Attempt(lambda: self.winner).or_none()

    @property
    def was_run(self) -> bool:
        """Whether anything shows that a model answered. After a failed box, or among duplicates alone, nothing does."""
        has_scores = any(entry.row.has("delta") or entry.run for entry in self.entries)
        return has_scores or self.has("draw") or bool(self.get("null_outcomes")) or self.has("winner_outcomes")

    @cached_property
    def draw(self) -> Draw:
        task_ids, weights = texts(self, "draw.task_ids"), self["draw.weights"]
        if len(weights) != len(task_ids):
            raise self.faulty("draw.weights", f"has {len(weights):,} weights for {len(task_ids):,} tasks")
        for place, weight in enumerate(weights):
            if not is_number(weight) or weight < SMALLEST_WEIGHT:
                raise self.malformed(f"draw.weights[{place}]", weight, "a number above 0")
        return Draw(task_ids, weights, self._anchor_ids(task_ids))

    def _anchor_ids(self, task_ids: list[str]) -> list[str]:
        """The file lists them twice. The second list stands in where the first has lost some."""
        lists = [Attempt(partial(texts, self, path)) for path in ANCHOR_LISTS]
        first, second = (each.or_none() or [] for each in lists)
        anchor_ids = second if set(first) < set(second) <= set(task_ids) else first
        if not anchor_ids and len(task_ids) > self["n_tasks"]:
            lack = lists[0].error or f"{self.where(ANCHOR_LISTS[0])} is empty"
            raise MissingFieldError(f"{lack}, and more than n_tasks were drawn")
        return anchor_ids

    def outcomes(self, holder: Document, path: str) -> Outcomes:
        strings = holder[path]
        tasks = len(self.draw.task_ids)
        if not strings or any(len(string) != tasks for string in strings):
            raise holder.faulty(path, f"does not hold a letter for each of the {tasks:,} tasks; get an unedited copy")
        return strings

    @cached_property
    def head_outcomes(self) -> Outcomes:
        boxes = self["null_outcomes"]
        if len(boxes) != 1:
            raise CannotRunError(f"{self.where('null_outcomes')} has {len(boxes)} boxes, and we know only one")
        return self.outcomes(Document(self.name, {"null_outcomes": next(iter(boxes.values()))}), "null_outcomes")

    def outcomes_of(self, entry: Entry) -> Outcomes | None:
        """None if they are not published, as a loser's were not in early rounds."""
        if entry.run and entry.run.has("outcomes"):
            return self.outcomes(entry.run, "outcomes")
        if entry.row.hint("status") == "winner" and self.has("winner_outcomes"):
            return self.outcomes(self, "winner_outcomes")
        return None
