"""A round's entries trained, evaluated and judged, as round.json and the reply files tell it."""

from pathlib import Path

from simulator.rounds import judging
from simulator.rounds.adapters import Adapter, make_adapter
from simulator.rounds.conduct import HONEST, Lie
from simulator.rounds.divergence import kl_fate, measure_kl
from simulator.rounds.ids import closing_time, generator, opening_time
from simulator.rounds.opening import Opening
from simulator.rounds.outcomes import Box
from simulator.rounds.replies import Replies, ReplyFile
from simulator.wire import Json, hashed

BOX_ID = "box-0"
KL_RULES = ("min_kl_seq", "min_kl_tok", "max_kl_tok")
KL_FATES = ("kl_floor", "kl_ceiling")
JUDGED_STATUSES = ("lost", "duplicate", "null_update")


def _closed(opening: Opening, entries: list[Json]) -> Json:
    """What every closed round has, whether or not its box worked."""
    statuses = [entry.get("status") for entry in entries]
    outcome = "no_decision"
    if "winner" in statuses:
        outcome = "applied"
    elif any(status in JUDGED_STATUSES for status in statuses):
        outcome = "null"
    duplicates = [entry for entry in entries if entry.get("status") == "duplicate"]
    return opening.record() | {
        "closed_at": closing_time(opening.number),
        "outcome": outcome,
        "entries": entries,
        "duplicates": duplicates,
        "duplicate_clusters": [_cluster(opening, entries[0], duplicates)] if duplicates else [],
        "note": "",
        "wall_s": {"training": 1200, "evaluation": 4800, "total": 6600},
        "stopped_at_limit": False,
        "null_outcomes": {},
        "winner_outcomes": None,
        "entry_outcomes": [],
        "rollouts_meta": f"public/rollouts/gate/{opening.round_id}/meta.json",
    }


def _cluster(opening: Opening, keeper: Json, duplicates: list[Json]) -> Json:
    def member(entry: Json) -> Json:
        first_seen = opening_time(opening.number) - 500 + entry["queue_pos"]
        known = {key: entry[key] for key in ("queue_pos", "uid", "hotkey", "batch_sha256")}
        return known | {"first_seen_unix": first_seen, "similarity": 1.0, "stage": "rollout_overlap"}

    return {"keeper": member(keeper), "dropped": [member(entry) | {"keeper_queue_pos": 0} for entry in duplicates]}


def failed_box_record(opening: Opening) -> Json:
    """No draw, and no status but a duplicate's, which is found before the box is needed."""
    entries = []
    for entry, entrant in zip(opening.entries, opening.plan.entrants, strict=True):
        found = {"status": "duplicate"} if entrant.fate == "duplicate" else {}
        entries.append(entry.listing | {"reason": ""} | found)
    return _closed(opening, entries) | {"note": "InfraError: the box stopped answering"}


class Contest:
    """`winner` and `installed` are queue positions, or None. They differ only in a lie.

    They are trained, and so is each loser that the plan marks. With `measures_kl`, the KL of all those is measured.
    """

    def __init__(self, opening: Opening, head_folder: Path, measures_kl: bool) -> None:
        self._head_folder = head_folder
        self._opening = opening
        draw = opening.draw
        rng = generator(opening.seed, "outcomes")
        self.box = Box(opening.params, draw, opening.head_chances(), opening.plan.stopped_at_limit, rng)
        evaluation = self.box.evaluate(opening.plan)
        self.head_outcomes = evaluation.head
        self._evidence = evaluation.evidence
        self.verdicts = opening.lie.verdicts(evaluation.verdicts)
        statuses = [verdict.status for verdict in self.verdicts]
        self.winner = statuses.index("winner") if "winner" in statuses else None
        self.installed = None if self.winner is None else opening.lie.installed(self.winner, self.verdicts)
        self.adapters = {
            position: self._train(position)
            for position, entrant in enumerate(opening.plan.entrants)
            if entrant.trained or position in (self.winner, self.installed)
        }
        tasks = [opening.pool.tasks[task_id] for task_id in draw.task_ids]
        self._replies = Replies(opening.params, opening.seed, tasks, draw.anchors, opening.head.weights.tokenizer)
        self._has_kl_rule = any(opening.params.get(rule) for rule in KL_RULES)
        self._measured_kl = {}
        if measures_kl and self._has_kl_rule:
            self._measured_kl = {position: self._measure_kl(position) for position in self.adapters}

    def _lie_about(self, position: int) -> Lie:
        if position in (self.winner, self.installed):
            return self._opening.lie
        return self._opening.plan.entrants[position].lie or HONEST

    def _train(self, position: int) -> Adapter:
        opening = self._opening
        if not self.verdicts[position].outcomes:
            raise ValueError(f"entry {position} is never evaluated, so it cannot be trained")
        job = opening.job(position)
        if opening.lie is HONEST and 0 < opening.params["max_train_token_steps"] < job.cost():
            raise ValueError(f"the planned batch costs {job.cost()}: raise max_train_token_steps")
        base_hash = opening.head.weights.base.id
        return make_adapter(self._head_folder, base_hash, job, opening.plan.arithmetic, self._lie_about(position))

    def _measure_kl(self, position: int) -> Json:
        """The figures to publish. Raises ValueError if the rules would give them another fate than the plan does."""
        opening = self._opening
        outcomes = self.verdicts[position].outcomes
        exchanges = self._replies.kl_exchanges(self._lora_hash(position), outcomes, self._reply_rows(position))
        adapter = self.adapters[position]
        measured = measure_kl(self._head_folder, opening.head.weights, adapter, exchanges, opening.plan.arithmetic)
        figures = self._lie_about(position).kl(measured)
        planned = opening.plan.entrants[position].fate
        if kl_fate(opening.params, figures) != (planned if planned in KL_FATES else None):
            limits = {rule: opening.params.get(rule) for rule in KL_RULES}
            raise ValueError(
                f"entry {position} of {opening.round_id} has kl_tok {figures['kl_tok']:.3g} and kl_seq "
                f"{figures['kl_seq']:.3g}, which under {limits} does not fit its fate `{planned}`: "
                "change those params or its learning rate"
            )
        return figures

    def _reply_rows(self, position: int) -> list[Json]:
        rows = self._replies.rows(self._lora_hash(position), self.verdicts[position].outcomes)
        return self._opening.lie.winner_replies(rows, self._opening.draw) if position == self.winner else rows

    def _lora_hash(self, position: int) -> str:
        if position in self.adapters:
            return self.adapters[position].files.id
        return hashed(f"{self._opening.seed} adapter {position}")

    def _owner(self, position: int) -> Json:
        return self._opening.entries[position].identity() | {"lora_hash": self._lora_hash(position)}

    def _kl(self, position: int) -> Json:
        if not self._has_kl_rule:
            return {}
        if position in self._measured_kl:
            return self._measured_kl[position]
        outcomes = self.verdicts[position].outcomes
        return self._replies.kl_figures(self._lora_hash(position), outcomes, self._evidence[position].kl_tok)

    def _training_figures(self, position: int) -> Json:
        rng = generator(self._opening.seed, "training", position)
        norm = before_cap = rng.uniform(0.05, 0.5)
        if position in self.adapters:
            report = self.adapters[position].report
            norm, before_cap = report["step_norm"], report["step_norm_before_cap"]
        return {"step_norm": norm, "norm_before_cap": before_cap, "train_wall_s": round(rng.uniform(60, 1200), 1)}

    def _pass_rate(self, outcomes: list[str]) -> float:
        draw = self._opening.draw
        return judging.pass_rate(draw, outcomes, judging.ran(outcomes, draw.scored_positions()))

    def _entry(self, position: int) -> Json:
        verdict = self.verdicts[position]
        reason = "; ".join(verdict.faults.values())
        if verdict.status == "lost" and not reason:
            reason = "eligible, but not the best"
        entry = self._opening.entries[position].listing | verdict.scores
        entry |= {"status": verdict.status, "reason": reason, "eliminated_at_look": verdict.look}
        if verdict.outcomes:
            entry |= self._training_figures(position) | self._kl(position)
        if position == self.winner:
            entry["lora_hash"] = self._lora_hash(position)
            entry["pass_rate"] = self._pass_rate(verdict.outcomes)
            entry["null_pass_rate"] = self._pass_rate(self.head_outcomes)
        return entry

    def _head_figures(self) -> Json:
        head = self.head_outcomes
        positions = judging.ran(head, self._opening.draw.scored_positions())
        figures: Json = {
            "null_outcomes": {BOX_ID: head},
            "null_pass_rate": self._pass_rate(head),
            "null_cap_rate": float(judging.letter_rate(head, positions, "C")),
        }
        if self._has_kl_rule:
            against_itself = self._replies.kl_figures(self._opening.head.id, head, 0.0)
            figures |= {f"null_{key}": value for key, value in against_itself.items()}
        return figures

    def record(self) -> Json:
        """round.json, but for the confirmation and the new head."""
        opening = self._opening
        record = _closed(opening, [self._entry(position) for position in range(len(self.verdicts))])
        record |= self._head_figures() | {
            "draw": opening.draw_field(),
            "stopped_at_limit": opening.plan.stopped_at_limit,
            "winner_uid": None,
            "reason": "the head stays",
        }
        for position, verdict in enumerate(self.verdicts):
            if verdict.outcomes:
                results = {"status": verdict.status, "outcomes": verdict.outcomes}
                record["entry_outcomes"].append(self._owner(position) | self._kl(position) | results)
        if self.winner is not None:
            record["winner_uid"] = opening.entries[self.winner].listing["uid"]
            record["winner_outcomes"] = self.verdicts[self.winner].outcomes
            record["reason"] = f"entry {self.winner} is the best of the eligible"
        return record

    def reply_files(self) -> list[ReplyFile]:
        opening = self._opening
        files = [ReplyFile("head", "head", self._replies.rows(opening.head.id, self.head_outcomes), {})]
        for position in range(len(self.verdicts)):
            rows = self._reply_rows(position)
            if position == self.winner:
                files.insert(1, ReplyFile("winner", "winner", rows, {}))
            if rows:
                files.append(ReplyFile("entry", f"entries/{position}", rows, self._owner(position)))
        return files
