"""A publisher that closes planned rounds one by one, and keeps its site up to date."""

from pathlib import Path
from typing import Any

from simulator.rounds.batches import batch_bytes, batch_prompts
from simulator.rounds.conduct import Lie
from simulator.rounds.confirming import Pending, retest
from simulator.rounds.contest import Contest, failed_box_record
from simulator.rounds.ids import closing_time, opening_time, round_name
from simulator.rounds.jobs import Job, Row, read_job
from simulator.rounds.ledger import Ledger, Win
from simulator.rounds.lineage import Head, Lineage
from simulator.rounds.opening import ABILITY, Opening
from simulator.rounds.params import changed, default_params, recipe_id
from simulator.rounds.plans import Plan
from simulator.rounds.pool import PoolShape, make_pool
from simulator.rounds.replies import write_replies
from simulator.rounds.site import mining_state, write_links, write_state
from simulator.rounds.weights import checkpoint_weights, genesis_weights
from simulator.wire import Json, compact, hashed, write

# A winner is stacked this long before its round closes.
STACKING_LEAD_S = 400
NEWER_KEYS = ("entry_outcomes", "duplicates", "duplicate_clusters", "pool", "rollouts_meta")


class Run:
    """`site` is what an auditor may read. `rounds` has the content of each round.json, oldest first.

    `params` overlays the defaults as `change_params` does. No round is open unless `open_round` was the last call.
    `genesis` is a bf16 checkpoint with a tokenizer.json, to start from in place of a tiny random model of the `family`.
    With `measures_kl`, the KL figures of really trained entries are measured and not made up.
    """

    def __init__(
        self,
        folder: Path,
        *,
        seed: int = 0,
        family: str = "qwen3_5",
        params: Json | None = None,
        checkpoint_every: int = 10,
        latex: bool = False,
        pool_shape: PoolShape = PoolShape(),
        genesis: Path | None = None,
        measures_kl: bool = False,
    ) -> None:
        self.site = folder / "site"
        self.params = changed(default_params(), params or {})
        self.pool = make_pool(seed, self.params["rotation_active_size"], pool_shape, latex)
        self.rounds: list[Json] = []
        self.block_hashes: dict[str, str] = {}
        self._seed = seed
        self._store = folder / "store"
        self._public = self.site / "public"
        self._measures_kl = measures_kl
        self._lineage = Lineage(checkpoint_weights(genesis) if genesis else genesis_weights(family), checkpoint_every)
        self._closed: dict[str, Opening] = {}
        self._ledger = Ledger()
        self._pending: Pending | None = None
        self._open_round: Json | None = None
        self._heads: dict[str, Head] = {}
        self._reply_metas: list[Json] = []
        self._renewals = 0
        self.pool.write(self._public / "pool")
        self._keep(self._lineage.genesis)
        self._rewrite()

    @property
    def link_token(self) -> str:
        """The signature that the present links carry."""
        return hashed(f"{self._seed} links {self._renewals}")[:32]

    def head_folder(self, round_id: str) -> Path:
        """The bf16 head that the round's winner was folded into; without such a fold, the head at the round's close."""
        return self._store / "bases" / self._heads[round_id].weights.base.id

    def master_folder(self, round_id: str) -> Path:
        """The fp32 master of `head_folder`."""
        return self._store / "masters" / self._heads[round_id].weights.master.id

    def adapter_folder(self, round_id: str) -> Path:
        """The adapter of the round's winner, whether or not it entered the head."""
        return self._store / "loras" / round_id

    def batch_file(self, round_id: str, uid: int) -> Path:
        """The batch of any entry of a closed round, as its miner keeps it. Only a winner's is on the site."""
        opening = self._closed[round_id]
        path = self._store / "batches" / round_id / f"{uid}.json"
        write(path, batch_bytes(opening.entries[opening.position_of(uid)].batch))
        return path

    def job(self, round_id: str, uid: int) -> Job:
        """What an honest trainer makes of that batch."""
        opening = self._closed[round_id]
        return opening.job(opening.position_of(uid))

    def rows_of(self, groups: list[Json]) -> tuple[Row, ...]:
        """The groups as the trainer reads them, for a lie that trains on rows of its own."""
        job = read_job({"groups": groups}, self.params["recipe"], 0, self._lineage.head.weights.tokenizer)
        return job.stages[0].rows

    def open_round(self, plan: Plan) -> None:
        """Show the next round as open. `publish` closes it."""
        self._open_round = self._open(plan).record()
        self._rewrite()

    def publish(self, plan: Plan) -> Json:
        """Close the next round as planned and rewrite the site. Returns its round.json."""
        opening = self._open(plan)
        head_folder = self._store / "bases" / opening.head.weights.base.id
        contest = None if plan.failed_box else Contest(opening, head_folder, self._measures_kl)
        record = contest.record() if contest else failed_box_record(opening)
        if self._pending:
            record |= retest(self._pending, opening, contest)
            self._settle(self._pending, opening, record["confirmation"])
            self._pending = None
        if contest:
            self._crown(opening, contest)
        head = self._lineage.head
        self._heads[opening.round_id] = head
        record["new_head_version_id"] = None if head is opening.head else head.id
        if plan.old_shape:
            record = {key: value for key, value in record.items() if key not in NEWER_KEYS}
        elif contest and plan.replies:
            self._reply_metas.append(write_replies(self.site, record, contest.reply_files()))
        write(self._public / "rounds" / opening.round_id / "round.json", compact(record))
        self.rounds.append(record)
        self._closed[opening.round_id] = opening
        self._open_round = None
        self._rewrite()
        return record

    def revert(self, to_round_id: str) -> None:
        """Between rounds, return to the head that `head_folder(to_round_id)` holds."""
        if self._pending or self._open_round:
            raise ValueError("a revert is simulated only while no round is open and no winner is pending")
        self._lineage.revert(self._heads[to_round_id].id, self._now())
        self._rewrite()

    def change_params(self, **values: Any) -> None:
        """Set the params of the next rounds. None removes a key, and `recipe` is changed key by key."""
        self.params = changed(self.params, values)
        self._rewrite()

    def renew_links(self) -> None:
        self._renewals += 1
        self._rewrite()

    def _open(self, plan: Plan) -> Opening:
        number = len(self.rounds) + 1
        round_id = round_name(number)
        entropy = self.block_hashes[round_id] = "0x" + hashed(f"{self._seed} block {number}")
        excluded = self._pending.trained_on if self._pending else set()
        opening = Opening(number, plan, self.params, self.pool, self._lineage.head, entropy, excluded)
        snapshot_id = self._write_snapshot(opening.snapshot)
        if not plan.old_shape:
            rotation = self.pool.rotation(round_id, self.params, snapshot_id)
            write(self._public / "pool" / "rotation" / f"{round_id}.json", compact(rotation))
        return opening

    def _settle(self, pending: Pending, opening: Opening, confirmation: Json) -> None:
        confirmed = confirmation["confirmed"]
        pending.win.confirmation = confirmation
        pending.win.confirmed_in = opening.round_id
        pending.win.earns = opening.lie.earns(confirmed)
        failed = confirmation["n_tasks"] > 0 and not confirmed
        if pending.deferred and confirmed:
            self._install(pending.stacked, pending.lie)
        elif failed and not pending.deferred and self.params.get("merge_after_confirm"):
            at = closing_time(opening.number) - 2 * STACKING_LEAD_S
            self._lineage.revert(confirmation["parent_version_id"], at, opening.round_id)

    def _crown(self, opening: Opening, contest: Contest) -> None:
        if contest.winner is None or contest.installed is None:
            return
        round_id = opening.round_id
        winner = opening.entries[contest.winner]
        write(self._public / "rounds" / round_id / "batch.json", batch_bytes(winner.batch))
        contest.adapters[contest.winner].files.write(self.adapter_folder(round_id))
        installed = opening.entries[contest.installed].listing
        origin = {
            "round_id": round_id,
            "miner_uid": installed["uid"],
            "miner_hotkey": installed["hotkey"],
            "batch_sha256": installed["batch_sha256"],
            "recipe_id": recipe_id(self.params),
        }
        applied_at = closing_time(opening.number) - STACKING_LEAD_S
        stacked = self._lineage.stack(contest.adapters[contest.installed], origin, applied_at)
        if opening.plan.stacked_manifest:
            self._write_manifest(stacked)
        scores = contest.verdicts[contest.winner].scores
        king = {
            "uid": winner.listing["uid"],
            "hotkey": winner.listing["hotkey"],
            "round_id": round_id,
            "head_version_id": stacked.id,
            "applied_at": applied_at,
            "z": scores["z"],
        }
        tested = self.params.get("confirm_next_round", False)
        deferred = tested and self.params.get("merge_after_confirm", False)
        win = self._ledger.wins[round_id] = Win(king, scores["delta"], tested=tested, earns=not tested)
        if tested:
            self._pending = Pending(win, stacked, self.pool.ids_of(batch_prompts(winner.batch)), deferred, opening.lie)
        if not deferred:
            self._install(stacked, opening.lie)

    def _install(self, stacked: Head, lie: Lie) -> None:
        self._keep(self._lineage.install(stacked, lie))

    def _keep(self, head: Head) -> None:
        round_id = head.record["round_id"]
        self._heads[round_id] = head
        head.weights.base.write(self.head_folder(round_id))
        head.weights.master.write(self.master_folder(round_id))
        self._write_manifest(head)

    def _write_manifest(self, head: Head) -> None:
        write(self._public / "heads" / f"{head.id}.json", compact(head.manifest()))

    def _write_snapshot(self, snapshot: Json) -> str:
        write(self._public / "irt" / f"{snapshot['snapshot_id']}.json", compact(snapshot))
        return snapshot["snapshot_id"]

    def _now(self) -> int:
        closed = len(self.rounds)
        return 60 + self._renewals + (opening_time(closed + 1) if self._open_round else closing_time(closed))

    def _rewrite(self) -> None:
        stamp = self.pool.rotation_stamp(round_name(len(self.rounds) + 1))
        masses = self.pool.masses(self.params, ABILITY)
        snapshot = self.pool.snapshot(self.params, self._lineage.head.id, ABILITY, masses, stamp)
        now = self._now()
        present = {"generated_at": now, "irt_snapshot_id": self._write_snapshot(snapshot), "round": self._open_round}
        state = mining_state(self.params, self._lineage, self._ledger, self.rounds, present)
        write_links(self.site, self._lineage, self.link_token, now)
        write_state(self.site, state, self._lineage, self._reply_metas)
