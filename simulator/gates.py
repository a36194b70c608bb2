"""Simulated grades, and the gate files of each era."""

import math
import random
from dataclasses import dataclass, field, replace
from typing import Any

from simulator.batches import POOL
from simulator.wire import Json, hashed

VERSION, PRIOR = "sn120-promotion-gate-v1", "sn120-prior-baseline-v1"
SAMPLE, MIN_TASKS, CAP_MAX, SIGMA = 100, 20, 0.25, 0.02


@dataclass(frozen=True)
class Gate:
    decision: Json
    files: dict[str, Json]
    set_size: int
    round_id: str | None = None
    deleted_files: dict[str, Json] = field(default_factory=dict)
    """Those of an era C RED, which were once published."""


@dataclass(frozen=True)
class Judged:
    epoch: int
    head: str
    candidate: str
    batch: list[int]
    green: bool
    run: int = 1

    @property
    def seed(self) -> str:
        return hashed(f"gate {self.epoch}" if self.run == 1 else f"gate {self.epoch}, run {self.run}")

    def cells(self, tasks: list[Any], samples: int, side: str) -> Json:
        rng, cells = random.Random(f"{self.seed} {side}"), {}
        for task in tasks:
            chance = random.Random(str(task)).uniform(0.2, 0.7) + (side == "candidate") * (0.2 if self.green else -0.15)
            correct = sum(rng.random() < chance for _ in range(samples))
            capped = int(correct < samples and rng.random() < 0.3)
            lengths = [64] * capped + [rng.randint(9, 63) for _ in range(samples - capped)]
            counts = {"n": samples, "c": correct, "w": samples - correct - capped, "u": capped, "b": capped, "x": 0}
            cells[str(task)] = counts | {"L": lengths, "tok": sum(lengths)}
        return cells

    def decision(self, evaluated: Json, z_min: float, commitment: str, label: str, sample_size: int) -> Json:
        reasons = [] if evaluated["z"] > z_min else [f"{label} {evaluated['z']:.3f} <= {z_min:.2f}"]
        if label == "weighted_z" and evaluated["gain"] <= 0:
            reasons.insert(0, f"gain {evaluated['gain']:.5f} <= 0")
        assert self.green != bool(reasons), "the simulated grades did not give the verdict that was asked for"
        return {
            "decision": "red" if reasons else "green",
            "reasons": reasons,
            "head": self.head,
            "candidate": self.candidate,
            "commitment": commitment,
            "evaluated": evaluated,
            "sample_size": sample_size,
            "decided_at": 1.79e9 + self.epoch,
            "z_min": z_min,
            "z_inclusive": False,
            "cap_max": CAP_MAX,
            "min_tasks": MIN_TASKS,
        }

    def draw(self) -> tuple[list[int], str]:
        ids = sorted(random.Random(int(hashed(f"{VERSION}:{self.seed}:gate-sample"), 16)).sample(range(POOL), SAMPLE))
        return ids, hashed(f"{VERSION}|{self.seed}|{','.join(map(str, ids))}")

    def reveal(self, decision: Json, head: Json, candidate: Json, extra: Json) -> dict[str, Json]:
        ids, commitment = self.draw()
        return {
            f"gate/reveal/{self.epoch}.json": {
                "schema": "sn120-k1-transparency-v1-gate-reveal",
                "version": VERSION,
                "epoch": self.epoch,
                "pool": POOL,
                "sample_seed": self.seed,
                "sample_indices": ids,
                "commitment_published": commitment,
                "revealed_after": f"DECISION.json ({decision['decision']}, today)",
                "decision_params": {key: decision[key] for key in ("z_min", "z_inclusive", "cap_max", "min_tasks")},
                "checks": {"commitment_matches": True, "z_published": decision["evaluated"]["z"]},
                "head": self.head,
                "candidate": self.candidate,
                "seeded": True,
                "batch_tasks": self.batch,
                "evaluated_tasks": [task for task in ids if task not in self.batch],
                "head_per_task": head,
                "candidate_per_task": candidate,
                **extra,
            }
        }

    def round_file(self, schema: str, commitment: str, extra: Json) -> tuple[str, dict[str, Json]]:
        name = f"r20260101T{self.epoch:06d}Z-{hashed(self.seed + ':heldout-round-id')[:8]}"
        common = {"round_id": name, "head": self.head, "commitment": commitment, "bar_z": 1.0, "z_inclusive": False}
        common |= {"opened_epoch": self.epoch, "closed": {"closing_epoch": self.epoch}, "status": "closed"}
        return name, {f"gate/heldout/{name}.json": {"schema": f"{schema}-round-reveal"} | common | extra}


def _gaps(tasks: list[Any], head: Json, candidate: Json) -> list[float]:
    return [candidate[str(t)]["c"] / candidate[str(t)]["n"] - head[str(t)]["c"] / head[str(t)]["n"] for t in tasks]


def _total(cells: Json, key: str, tasks: Any = None) -> int:
    return sum(cells[str(task)][key] for task in tasks or cells)


def _share(cells: Json, key: str, tasks: Any = None) -> float:
    return _total(cells, key, tasks) / _total(cells, "n", tasks)


def sampled(turn: Judged, standing: bool) -> Gate:
    ids, commitment = turn.draw()
    tasks = [task for task in ids if task not in turn.batch]
    head, candidate = turn.cells(ids, 4, "head"), turn.cells(tasks, 4, "candidate")
    gaps = _gaps(tasks, head, candidate)
    evaluated = {"n": len(tasks), "z": sum(gaps) / math.hypot(*gaps), "c_cap_rate": _share(candidate, "b")}
    evaluated |= {"h_pass": _share(head, "c", tasks), "c_pass": _share(candidate, "c")}
    decision = turn.decision(evaluated, 0.0, commitment, "paired_z", SAMPLE) | {"batch_overlap": SAMPLE - len(tasks)}
    extra = {"k": 4, "plan_seed": hashed(f"{turn.seed}:k1-crn-plan")}
    extra |= {"standing_id": f"s20260101T000000Z-{hashed(turn.seed)[:8]}"} if standing else {}
    return Gate(decision, turn.reveal(decision, head, candidate, extra), SAMPLE)


def heldout(turn: Judged) -> Gate:
    ids, commitment = turn.draw()
    blocks = [turn.cells(ids, 4, "block 0")]
    kept = [task for task in ids if 0 < blocks[0][str(task)]["c"] < 4]
    blocks += [turn.cells(kept, 4, f"block {block}") for block in (1, 2, 3)]
    one, two, three = blocks[1:]
    merged = {task: {key: one[task][key] + two[task][key] + three[task][key] for key in one[task]} for task in one}
    tasks = [task for task in kept if task not in turn.batch]
    candidate = turn.cells(tasks, 4, "candidate")
    weights = [36 / ((c + 1) * (5 - c)) for c in (blocks[0][str(task)]["c"] for task in tasks)]
    terms = [w * gap / sum(weights) for w, gap in zip(weights, _gaps(tasks, merged, candidate), strict=True)]
    capped = _share(blocks[0], "b") + (_share(candidate, "b") - _share(merged, "b", tasks)) * len(kept) / SAMPLE
    z = sum(terms) / math.hypot(*terms, SIGMA * math.sqrt(4 / 3))
    evaluated = {"z": z, "gain": sum(terms), "sigma_run": SIGMA, "n": len(tasks), "c_cap_rate": capped}
    decision = turn.decision(evaluated, 1.0, commitment, "weighted_z", len(kept))
    seeds = [hashed(f"{turn.seed}:heldout-baseline:{block}") for block in range(4)]
    listed = {str(b): {"k": 4, "plan_seed": seeds[b], "per_task": cells} for b, cells in enumerate(blocks)}
    row = {key: decision[key] for key in ("candidate", "decision", "reasons", "evaluated")}
    row |= {
        "epoch": turn.epoch,
        "k": 4,
        "plan_seed": seeds[1],
        "batch_tasks": turn.batch,
        "candidate_per_task": candidate,
    }
    body = {"seed": turn.seed, "indices": ids, "pool": POOL, "set_size": SAMPLE, "turns": [row]}
    body["baseline"] = {"blocks": listed, "kept": kept, "plan_seeds": seeds, "merged_per_task": merged}
    name, files = turn.round_file("sn120-heldout-gate-v2", commitment, body)
    extra = {"k": 12, "heldout_round": name, "plan_seed": {"head_blocks": seeds, "candidate": seeds[1]}}
    files |= turn.reveal(decision, merged, candidate, extra)
    return Gate(decision, files, SAMPLE, name) if turn.green else Gate(decision, {}, SAMPLE, name, files)


def drawn(turn: Judged) -> Gate:
    block, block_hash, chance = 9000 + turn.epoch, "0x" + hashed(f"block {turn.epoch}"), 0.08
    seed, sizes = hashed(f"{PRIOR}|seed|{turn.seed}|{block}|{block_hash}"), {"affine_math": 400, "dapo": 600}
    pools = {env: [f"{env.removeprefix('affine_')}:{i}" for i in range(size)] for env, size in sizes.items()}
    picks = {
        env: [t for t in pool if int(hashed(f"{PRIOR}|draw|{seed}|{t}")[:16], 16) < chance * 2**64]
        for env, pool in pools.items()
    }
    ids = sorted(task for tasks in picks.values() for task in tasks)
    head, candidate, per_env = turn.cells(ids, 12, "head"), turn.cells(ids, 8, "candidate"), {}
    for env, tasks in picks.items():
        gaps = _gaps(tasks, head, candidate)
        mean = sum(gaps) / len(gaps)
        se = math.hypot(*(gap - mean for gap in gaps)) / len(gaps)
        per_env[env] = {"n": len(tasks), "share": sizes[env] / 1000, "gain": mean, "se": se}
        per_env[env] |= {"h_pass": _share(head, "c", tasks), "c_pass": _share(candidate, "c", tasks)}
    gain = sum(each["share"] * each["gain"] for each in per_env.values())
    se = math.hypot(0.003, *(each["share"] * each["se"] for each in per_env.values()))
    evaluated: Json = {
        "z": gain / se,
        "gain": gain,
        "se": se,
        "sigma_run_floor": 0.003,
        "per_env": per_env,
        "cover": 1.0,
    }
    evaluated |= {"n": len(ids), "cap_rule": "task-level"}
    for side, cells in (("h", head), ("c", candidate)):
        evaluated |= {f"{side}_cap_rate": _share(cells, "b"), f"{side}_cap_hits": float(_total(cells, "b"))}
        evaluated[f"{side}_rollouts"] = _total(cells, "n")
    commitment = hashed(f"{PRIOR}|{seed}|{','.join(ids)}")
    decision = turn.decision(evaluated, 1.0, commitment, "weighted_z", len(ids))
    body = {
        "baseline": "prior-v1",
        "secret": turn.seed,
        "secret_commitment": hashed(f"{PRIOR}|secret|{turn.seed}"),
        "block_number": block,
        "target_block": block,
        "block_hash": block_hash,
        "seed": seed,
        "drawn_ids": ids,
        "draw": {"n": len(ids), "draw_commitment": commitment},
        "settings": {"cap": 0.1, "cap_max": CAP_MAX, "min_scored": MIN_TASKS},
        "pool": {"tasks": 1000, "per_env": sizes},
        "turns": [{"epoch": turn.epoch, "candidate": turn.candidate, "decision": decision["decision"], "z": gain / se}],
    }
    if turn.green:
        body["green_turn"] = {
            "epoch": turn.epoch,
            "candidate": turn.candidate,
            "evaluated": evaluated,
            "k": 8,
            "head_rollouts": 12,
            "plan_seed": hashed(f"{seed}:prior-baseline:cand:{turn.epoch}"),
            "head_plan_seeds": [hashed(f"{seed}:prior-baseline:{each}") for each in range(3)],
            "head_per_task": head,
            "candidate_per_task": candidate,
        }
    name, files = turn.round_file("sn120-heldout-gate-prior-v1", commitment, body)
    return Gate(decision, files, len(ids), name)


def summarised(turn: Judged) -> Gate:
    """A decision of the first era on a handful of cells, for histories that are too long to grade in full."""
    evaluated = {"n": SAMPLE, "z": 1.5 if turn.green else -1.5, "c_cap_rate": 0.1}
    decision = turn.decision(evaluated, 0.0, turn.draw()[1], "paired_z", SAMPLE)
    head, candidate = (turn.cells(list(range(8)), 4, side) for side in ("head", "candidate"))
    return Gate(decision, turn.reveal(decision, head, candidate, {}), SAMPLE)


def in_parallel(gate: Gate) -> Gate:
    """A decision that is made beside others carries no thresholds."""
    return replace(gate, decision=gate.decision | dict.fromkeys(("z_min", "z_inclusive", "cap_max", "min_tasks")))


def failed_closed(gate: Gate) -> Gate:
    """RED because the grading did not end in time. It carries the gate library's limits, and has no files."""
    verdict = {"reasons": ["heldout fail-closed: the probe did not finish"], "evaluated": {}}
    return replace(gate, decision=gate.decision | verdict | {"cap_max": 0.2, "min_tasks": 200}, files={})


def revealed(gate: Gate) -> Gate:
    """As published before RED reveals were deleted."""
    return replace(gate, files=gate.files | gate.deleted_files)


JUDGINGS = {
    "revealed": revealed,
    "in turn": lambda gate: gate,
    "in parallel": in_parallel,
    "failed closed": failed_closed,
}


def judge(turn: Judged, era: str) -> Gate:
    return heldout(turn) if era == "C" else drawn(turn) if era == "D" else sampled(turn, standing=era == "B")
