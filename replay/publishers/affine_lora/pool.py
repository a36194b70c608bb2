"""The tasks: their bodies, a snapshot's masses, and the retired ones from which anchors are taken."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.document import Document
from replay.errors import InputError, SourceError
from replay.hashing import sha256
from replay.publishers.affine_lora.params import Params
from replay.publishers.affine_lora.publisher import RoundsPublisher
from replay.publishers.affine_lora.record import is_number, texts
from replay.schema import validate
from replay.store.files import plain_name

RESERVE = "/public/pool/reserve/MANIFEST.jsonl"
RETIRED_TASKS = "/public/pool/retired_tasks.json"

SYSTEM_TEXT = (
    "Solve the math problem. Reason step by step in plain text, then end your response with the final answer in "
    "`\\boxed{}`. Emit exactly one `\\boxed{}` block and nothing after it."
)


def problem_of(prompt: str) -> str:
    """A batch's prompt may repeat the system text in front of the problem."""
    return prompt.removeprefix(SYSTEM_TEXT + "\n\n")


@dataclass(frozen=True, slots=True)
class Task:
    id: str
    problem: str
    answer: str


def read_tasks(rows: Iterable[tuple[int, Any]], name: str) -> list[Task]:
    """The schema is asked only about a row that a quick look refuses."""
    tasks = []
    for place, row in rows:
        if not (
            type(row) is dict and type(row.get("id")) is type(row.get("problem")) is type(row.get("answer")) is str
        ):
            validate("lora-tasks", row, name, "row", (place,), "give tasks with an id, a problem and an answer")
        tasks.append(Task(row["id"], row["problem"], str(row["answer"])))
    return tasks


def read_tasks_file(path: Path) -> list[Task]:
    """The user's own bodies, as a JSON array or one on each line."""
    text = jsontext.decode_text(jsontext.read_file(path), str(path))
    if text.lstrip().startswith("["):
        tasks = read_tasks(enumerate(jsontext.parse_text(text, str(path))), str(path))
    else:
        tasks = read_tasks(jsontext.parse_lines(text.encode("utf-8", "surrogatepass"), str(path)), str(path))
    if not tasks:
        raise InputError(f"{path}: holds no task; give --tasks a file with an id, a problem and an answer for each")
    return tasks


def reserve_shards(publisher: RoundsPublisher) -> list[tuple[str, str]]:
    """The link and the hash of each file of bodies."""

    def read() -> list[tuple[str, str]]:
        shards = []
        for number, row in jsontext.parse_lines(publisher.site.read_bytes(RESERVE, rolling=True), RESERVE):
            validate("lora-reserve", row, RESERVE, path=(number,))
            if row.get("shard") and row.get("sha256") and row.get("count") != 0:
                name = plain_name(f"{row['shard']}.{row['sha256']}.jsonl", RESERVE)
                shards.append((f"/public/pool/reserve/shards/{name}", row["sha256"]))
        return shards

    return publisher.site.unless_unreadable(RESERVE, read) or []


class Pool:
    """Every body that can be had. Some active tasks' are only in the publisher's repository, so it may be partial."""

    def __init__(self, publisher: RoundsPublisher, given: Iterable[Task] = ()) -> None:
        self._publisher = publisher
        self._given = {task.id: task for task in given}

    @cached_property
    def by_id(self) -> dict[str, Task]:
        """The site's own body of a task wins over the user's."""
        tasks = [*self._given.values(), *(self._publisher.site.unless_unreadable(RETIRED_TASKS, self._retired) or [])]
        for link, sha in reserve_shards(self._publisher):
            tasks += self._publisher.site.unless_unreadable(link, partial(self._shard, link, sha)) or []
        return {task.id: task for task in tasks}

    def is_users(self, task: Task) -> bool:
        """Whether a body is only the user's word."""
        return self._given.get(task.id) is task

    def _retired(self) -> list[Task]:
        fetched = self._publisher.site.read(RETIRED_TASKS, rolling=True)
        validate("lora-tasks", fetched.data, fetched.name)
        return read_tasks(enumerate(fetched.data), fetched.name)

    def _shard(self, link: str, sha: str) -> list[Task]:
        raw = self._publisher.site.read_pinned(link, sha, jsontext.MAX_DOCUMENT_BYTES)
        if sha256(raw) != sha:
            raw = jsontext.as_first_saved(raw, link)
        if sha256(raw) != sha:
            raise SourceError(f"{link} does not have the hash in its name; fetch it again")
        return read_tasks(jsontext.parse_lines(raw, link), link)

    @cached_property
    def _by_problem(self) -> dict[str, list[Task]]:
        tasks: dict[str, list[Task]] = {}
        for task in self.by_id.values():
            tasks.setdefault(task.problem, []).append(task)
        return tasks

    def matching(self, prompt: str) -> list[Task]:
        """The tasks whose problem is exactly this prompt's."""
        return self._by_problem.get(problem_of(prompt), [])


def snapshot_rows(snapshot: Document) -> Mapping[str, list[Any]]:
    """Each active task's difficulty, information, rounds seen and mass."""
    rows = snapshot["tasks"]
    for task, row in rows.items():
        is_row = isinstance(row, list) and len(row) >= 4 and is_number(row[0]) and type(row[3]) is int
        if not is_row or not 0 < row[3] < 2**63:
            raise snapshot.faulty("tasks", f"has no difficulty and mass for {task[:40]}; get an unedited copy")
    return rows


def eligible_anchors(rotation: Document, params: Params, taken: set[str]) -> dict[str, float]:
    """The retired tasks that are easy enough, each with its record's pass rate. Those in `taken` are left out."""
    ledger = rotation.get("retired_ledger", {})
    queued = texts(rotation, "reserve_history.queue")
    withdrawn = [each.get("id") if isinstance(each, dict) else each for each in rotation["reserve_history.withdrawn"]]
    barred = taken.union(queued, (task for task in withdrawn if isinstance(task, str)))
    least_rollouts, least_rate = params["anchor_min_rollouts"], params["anchor_min_p"]
    eligible = {}
    for row in _newest_retirements(rotation):
        task = row["id"]
        counts = ledger.get(task) or [row.get("head_rollouts", 0), row.get("head_passes", 0)]
        if not isinstance(counts, list) or len(counts) != 2 or not all(map(is_number, counts)):
            raise rotation.faulty("retired_ledger", f"has no counts for {task[:40]}; get an unedited copy")
        rollouts, passes = counts
        is_easy = rollouts >= least_rollouts and passes / rollouts >= least_rate
        if is_easy and task not in barred and row.get("reason") != "withdrawn":
            eligible[task] = passes / rollouts
    return eligible


def _newest_retirements(rotation: Document) -> Iterator[dict[str, Any]]:
    rows = rotation["retired_archive"]
    for place, row in enumerate(rows):
        if not isinstance(row, dict) or not isinstance(row.get("id"), str) or not is_number(row.get("event_seq", 0)):
            raise rotation.malformed(f"retired_archive[{place}]", row, "an object with an id")
    return iter({row["id"]: row for row in sorted(rows, key=lambda row: row.get("event_seq", 0))}.values())
