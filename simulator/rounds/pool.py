"""The toy tasks, their fitted table, and the files that publish both. The pool never rotates."""

import math
import random
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

from simulator.rounds.ids import generator
from simulator.rounds.params import SYSTEM_TEXT
from simulator.wire import Json, compact, hashed, named, write

MASS_TOTAL = 10**12
QUEUED_TASKS = 4
LATEX_EVERY = 9
STORY_EVERY = 3
THINGS = ("jars", "maps", "ropes", "lamps", "tiles")
WORDS = tuple("".join(letters) for letters in product("bdgklmprst", "aeiou", "lmnrs", "aeiou"))
# (rollouts, passes): always passed, nearly always, too seldom for an anchor, and too little tried for one.
RECORDS = ((10, 10), (20, 19), (8, 7), (10, 8), (10, 9), (12, 11), (10, 6), (3, 3))


@dataclass(frozen=True)
class PoolShape:
    """`preamble_words` puts that many made-up words before each problem."""

    retired: int = 40
    preamble_words: int = 0


@dataclass(frozen=True)
class Task:
    id: str
    problem: str
    answer: str
    difficulty: float

    def body(self) -> Json:
        return {"id": self.id, "env": "affine_math", "problem": self.problem, "answer": self.answer}


def _task(number: int, code: int, rng: random.Random, shape: PoolShape, latex: bool) -> Task:
    """`code` is different for each task, and gives it its two numbers."""
    first, second = 11 + code // 300, 11 + code % 300
    problem = f"Add {first} and {second}."
    answer = str(first + second)
    if latex and number % LATEX_EVERY == 1:
        problem = f"Write {first} over {second} as a fraction."
        answer = f"\\frac{{{first}}}{{{second}}}"
    elif number % STORY_EVERY == 0:
        problem = f"A shed holds {first} {rng.choice(THINGS)} and a cart brings {second} more. How many are there now?"
    preamble = rng.choices(WORDS, k=shape.preamble_words)
    return Task(f"sum:{code}", " ".join([*preamble, problem]), answer, round(rng.gauss(0.4, 1.0), 6))


def pass_chance(difficulty: float, ability: float) -> float:
    return 1 / (1 + math.exp(difficulty - ability))


def sampling_masses(difficulties: dict[str, float], ability: float, rule: str, uniform: float) -> dict[str, int]:
    """Each task's share of the draw, in parts of MASS_TOTAL."""
    worth = {}
    for task_id, difficulty in difficulties.items():
        chance = pass_chance(difficulty, ability)
        information = chance * (1 - chance)
        worth[task_id] = math.sqrt(information) if rule == "sqrt_fisher" else information
    total = math.fsum(worth.values())
    shares = {task_id: (1 - uniform) * value / total + uniform / len(worth) for task_id, value in worth.items()}
    return {task_id: max(1, round(MASS_TOTAL * share)) for task_id, share in shares.items()}


def _json_lines(rows: list[Json]) -> bytes:
    return b"".join(compact(row) + b"\n" for row in rows)


class Pool:
    """Active tasks, retired ones with their records, and a few that wait in the reserve's queue."""

    def __init__(self, seed: int, size: int, shape: PoolShape, latex: bool) -> None:
        rng = generator(seed, "pool")
        codes = rng.sample(range(90_000), size + shape.retired + QUEUED_TASKS)
        tasks = [_task(number, code, rng, shape, latex) for number, code in enumerate(codes)]
        self.active = tasks[:size]
        self.retired = tasks[size : size + shape.retired]
        self.tasks = {task.id: task for task in tasks}
        self.active_ids = sorted(task.id for task in self.active)
        self.active_sha = named(self.active_ids)
        self.records = {task.id: RECORDS[index % len(RECORDS)] for index, task in enumerate(self.retired)}
        # One retired task is queued again and one is withdrawn. Neither may be an anchor.
        self.queue = [task.id for task in tasks[-QUEUED_TASKS:]] + [self.retired[0].id]
        self.withdrawn = [self.retired[1].id]
        self._ids_by_problem = {task.problem: task.id for task in tasks}
        self._shards = {
            "0001-sums.jsonl": _json_lines([task.body() for task in tasks[::2]]),
            "0002-sums.jsonl": _json_lines([task.body() for task in tasks[1::2]]),
        }
        self._shard_rows = [
            {"shard": name, "sha256": hashed(data), "count": data.count(b"\n"), "added_at": "2026-11-29"}
            for name, data in self._shards.items()
        ]
        self._withdrawn_file = _json_lines([{"id": task_id} for task_id in self.withdrawn])
        withdrawn = {"count": len(self.withdrawn), "sha256": hashed(self._withdrawn_file)}
        self._manifest = _json_lines([*self._shard_rows, {"withdrawn": withdrawn}])

    def ids_of(self, prompts: list[str]) -> set[str]:
        """The tasks, active or not, that these training prompts ask."""
        problems = {prompt.removeprefix(SYSTEM_TEXT + "\n\n") for prompt in prompts}
        return {self._ids_by_problem[problem] for problem in problems if problem in self._ids_by_problem}

    def anchor_candidates(self, params: Json, excluded: set[str]) -> dict[str, float]:
        """The recorded pass rate of each task that may be an anchor."""
        barred = excluded | {*self.queue, *self.withdrawn}
        candidates = {}
        for task_id, (rollouts, passes) in self.records.items():
            tried = rollouts >= params.get("anchor_min_rollouts", 4)
            easy = passes / rollouts >= params.get("anchor_min_p", 0.8)
            if tried and easy and task_id not in barred:
                candidates[task_id] = passes / rollouts
        return candidates

    def masses(self, params: Json, ability: float) -> dict[str, int]:
        difficulties = {task.id: task.difficulty for task in self.active}
        return sampling_masses(difficulties, ability, params["irt_draw_rule"], params["irt_explore_frac"])

    def snapshot(self, params: Json, head_id: str, ability: float, masses: dict[str, int], rotation: Json) -> Json:
        """The table behind a draw. `rotation` is what `rotation_stamp` gives."""
        fitted = int(rotation["round_id"][1:]) - 1
        sealed = {
            "schema": "affine-irt-v1",
            "model": "rasch",
            "head_version_id": head_id,
            "rounds": fitted,
            "updates": [],
            "config": {"draw_rule": params["irt_draw_rule"], "uniform_frac": params["irt_explore_frac"]},
            "heads": {head_id: {"ability": ability, "information": 12.0, "passes": 0, "rollouts": 0, "round": fitted}},
            "loras": {},
            "tasks": {task.id: [task.difficulty, 0.5, fitted, masses[task.id]] for task in self.active},
            "rotation": rotation,
        }
        return sealed | {
            "snapshot_id": "irt-" + named(sealed),
            "head_ability": ability,
            "mass_total": sum(masses.values()),
            "pool_size": len(masses),
            "task_columns": ["difficulty", "information", "rounds_seen", "sampling_mass"],
            "draw": None,
        }

    def rotation_stamp(self, round_id: str) -> Json:
        return {"round_id": round_id, "active_sha": self.active_sha, "reserve_manifest_sha": hashed(self._manifest)}

    def _rotation_summary(self, params: Json) -> Json:
        return {
            "active_sha": self.active_sha,
            "admitted": [],
            "retired": [],
            "retire_reason_counts": {},
            "next_up": self.queue,
            "queue_remaining": len(self.queue),
            "reserve_manifest_sha": hashed(self._manifest),
            "rule_params": {key: value for key, value in params.items() if key.startswith("rotation_")},
            "rule_version": "affine-pool-rotation-v2",
        }

    def round_field(self, round_id: str, params: Json) -> Json:
        """The `pool` of a round.json."""
        return self._rotation_summary(params) | {
            "size": len(self.active),
            "active": f"public/pool/active/{self.active_sha}.json",
            "reserve_manifest": "public/pool/reserve/MANIFEST.jsonl",
            "retired_archive": "public/pool/retired.json",
            "rotation": f"public/pool/rotation/{round_id}.json",
        }

    def _archive(self) -> list[Json]:
        return [
            {
                "id": task_id,
                "env": "affine_math",
                "event_seq": index,
                "round_id": "r000001",
                "reason": "high",
                "head_rollouts": rollouts,
                "head_passes": passes,
            }
            for index, (task_id, (rollouts, passes)) in enumerate(self.records.items())
        ]

    def rotation(self, round_id: str, params: Json, snapshot_id: str) -> Json:
        """A round's rotation file. Only every other retired task is in its ledger: the rest count by their rows."""
        return self._rotation_summary(params) | {
            "round_id": round_id,
            "source_snapshot_id": snapshot_id,
            "active_ids": self.active_ids,
            "prev_active_sha": self.active_sha,
            "retired_archive": self._archive(),
            "retired_ledger": dict(list(self.records.items())[::2]),
            "reserve_history": {
                "manifest_sha": hashed(self._manifest),
                "shards": self._shard_rows,
                "queue": self.queue,
                "withdrawn": self.withdrawn,
                "withdrawn_count": len(self.withdrawn),
                "withdrawn_sha": hashed(self._withdrawn_file),
            },
        }

    def write(self, folder: Path) -> None:
        """The files that are the same in every round."""
        write(folder / "active" / f"{self.active_sha}.json", compact(self.active_ids))
        write(folder / "retired.json", compact(self._archive()))
        write(folder / "retired_tasks.json", compact([task.body() for task in self.retired]))
        write(folder / "reserve" / "MANIFEST.jsonl", self._manifest)
        write(folder / "reserve" / "withdrawn.jsonl", self._withdrawn_file)
        for name, data in self._shards.items():
            write(folder / "reserve" / "shards" / f"{name}.{hashed(data)}.jsonl", data)


@cache
def make_pool(seed: int, size: int, shape: PoolShape, latex: bool) -> Pool:
    return Pool(seed, size, shape, latex)
