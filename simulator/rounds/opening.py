"""What is fixed when a round opens: its seed, its entries and its draw."""

from dataclasses import dataclass, replace

from simulator.rounds import draws
from simulator.rounds.batches import batch_bytes, make_batch, supplied_batch
from simulator.rounds.conduct import HONEST
from simulator.rounds.ids import generator, hotkey_of, opening_time, round_name
from simulator.rounds.jobs import Job, job_seed, read_job
from simulator.rounds.lineage import Head
from simulator.rounds.params import params_hash, recipe_id
from simulator.rounds.plans import Plan
from simulator.rounds.pool import Pool, pass_chance
from simulator.wire import Json, hashed

ABILITY = 0.125
FIRST_BLOCK = 9_600_000


@dataclass(frozen=True)
class Entry:
    """`listing` is the entry as an open round shows it."""

    listing: Json
    batch: Json

    def identity(self) -> Json:
        return {key: self.listing[key] for key in ("queue_pos", "uid", "hotkey")}


class Opening:
    """`excluded` has the tasks that the pending winner trained on."""

    def __init__(
        self, number: int, plan: Plan, params: Json, pool: Pool, head: Head, entropy: str, excluded: set[str]
    ) -> None:
        self.number = number
        self.round_id = round_name(number)
        self.plan = plan
        self.lie = plan.lie or HONEST
        self.params = params
        self.pool = pool
        self.head = head
        self.seed = draws.round_seed(self.round_id, head.id, entropy)
        masses = self.lie.masses(pool.masses(params, ABILITY))
        self.snapshot = pool.snapshot(params, head.id, ABILITY, masses, pool.rotation_stamp(self.round_id))
        self.draw = self._draw(masses, excluded)
        self.entries = [self._entry(position, entropy) for position in range(len(plan.entrants))]

    def _draw(self, masses: dict[str, int], excluded: set[str]) -> draws.Draw:
        allowed = {task_id: mass for task_id, mass in masses.items() if task_id not in excluded}
        weights = self.lie.drawn(draws.draw_tasks(self.seed, allowed, self.params["n_tasks"]), allowed)
        candidates = self.pool.anchor_candidates(self.params, excluded)
        chosen = draws.draw_anchors(self.seed, candidates, self.params)
        chosen = self.lie.anchors(chosen, draws.ranked(self.seed, "anchor", list(candidates)))
        return draws.arrange(self.seed, weights, {task_id: candidates[task_id] for task_id in chosen})

    def _batch(self, position: int, hotkey: str, entropy: str) -> Json:
        entrant = self.plan.entrants[position]
        plan = replace(self.plan, train=self.plan.train | entrant.train)
        if entrant.fate == "wins" and plan.batch is not None:
            return supplied_batch(plan, plan.batch, hotkey)
        rng = generator(entropy, "batch", position)
        return make_batch(plan, self.params, self.pool, hotkey, self.head.weights, rng)

    def _entry(self, position: int, entropy: str) -> Entry:
        entrant = self.plan.entrants[position]
        uid = 100 + 10 * self.number + position if entrant.uid is None else entrant.uid
        batch = self._batch(0 if entrant.fate == "duplicate" else position, hotkey_of(uid), entropy)
        if entrant.fate == "wins":
            batch = self.lie.batch(batch, self.params)
        listing = {
            "queue_pos": position,
            "uid": uid,
            "hotkey": hotkey_of(uid),
            "registration_block": FIRST_BLOCK + uid,
            "batch_sha256": hashed(batch_bytes(batch)),
        }
        return Entry(listing, batch)

    def position_of(self, uid: int) -> int:
        return [entry.listing["uid"] for entry in self.entries].index(uid)

    def job(self, position: int) -> Job:
        """What an honest trainer makes of that entry's batch."""
        entry = self.entries[position]
        seed = job_seed(self.params, self.seed, entry.listing["batch_sha256"])
        return read_job(entry.batch, self.params["recipe"], seed, self.head.weights.tokenizer)

    def head_chances(self) -> list[float]:
        """The head's pass chance on each drawn task."""
        return [
            self.draw.anchors.get(task_id) or pass_chance(self.pool.tasks[task_id].difficulty, ABILITY)
            for task_id in self.draw.task_ids
        ]

    def draw_field(self) -> Json:
        field: Json = {
            "snapshot_id": self.snapshot["snapshot_id"],
            "round_seed": self.seed,
            "task_ids": self.draw.task_ids,
            "weights": self.draw.weights,
        }
        if self.draw.anchors:
            field |= {"anchor_ids": list(self.draw.anchors), "anchor_p": list(self.draw.anchors.values())}
        return field

    def record(self) -> Json:
        """The round as mining.json shows it while it is open."""
        anchors = self.draw.anchors
        record: Json = {
            "round_id": self.round_id,
            "head_version_id": self.head.id,
            "params_hash": params_hash(self.params),
            "recipe_id": recipe_id(self.params),
            "round_seed": self.seed,
            "irt_snapshot_id": self.snapshot["snapshot_id"],
            "n_tasks": len(self.draw.task_ids) - len(anchors),
            "opened_at": opening_time(self.number),
            "closed_at": 0,
            "outcome": "",
            "seats": len(self.entries),
            "skipped": 0,
            "entries": [entry.listing for entry in self.entries],
            "duplicates": [],
            "duplicate_clusters": [],
            "pool": self.pool.round_field(self.round_id, self.params),
        }
        if anchors:
            record["anchors"] = {"n": len(anchors), "ids": list(anchors), "record_p": list(anchors.values())}
        return record
