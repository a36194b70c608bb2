"""Era D: everything public is recomputed, but z rests on draw probabilities that the publisher keeps private."""

import math

from replay.document import Document
from replay.findings import Attempt, CannotRunError, Findings, check
from replay.paired import paired_z
from replay.publishers.affine import real_run
from replay.publishers.affine.gate import draws, prior
from replay.publishers.affine.gate.cells import Cell, cap_rate, read_cells
from replay.publishers.affine.gate.records import (
    TOLERANCE,
    GateAudit,
    Records,
    agreement,
    check_cells,
    committed_beforehand,
)
from replay.publishers.affine.gate.scoring import pair_up
from replay.publishers.affine.gate.withheld import hold_to_thresholds, own_account, own_figures
from replay.wording import brief, count, join_truncated

SCOPE = "what is public holds; z rests on private draw probabilities, and the grades are the publisher's claim"
RED_SCOPE = "the draw holds; the grades are withheld, so z is the publisher's claim"
NOT_CHECKED = (
    "the gain, its error, z and which tasks were drawn: each task's draw probability is private",
    "that the drawn tasks are in the pool, and that none below the draw's floor was left out: the pool is not read",
    "the grades: the gate's answers are never published, so nobody can regrade them",
)

OPPOSING_Z = -3.0

Pairs = dict[str, tuple[Cell, Cell]]


def audit_drawn(records: Records, file: Document, absence: CannotRunError) -> GateAudit:
    checks = [_commitment(records, file), _block_hash(records, file), _draw(records, file)]
    summary, section = own_account(records, "D")
    green = file.part("green_turn")
    if green.get("epoch") != records.epoch:
        return GateAudit([*checks, own_figures(records, absence), agreement(records)], RED_SCOPE, summary, section)
    tables = ("head_per_task", "candidate_per_task")
    pairs = Attempt(lambda: pair_up(_drawn(file), *(read_cells(green, path) for path in tables)))
    checks += [_plan_seeds(file, green), _cells(green), _coverage(records, file, green, pairs)]
    checks += [_decision(records, file, green, pairs), agreement(records)]
    if not pairs.error:
        differences = [x.rate - h.rate for h, x in pairs().values()]
        summary, section = own_account(records, "D", differences)
        section["unweighted_z"] = paired_z(differences)
        summary.append(f"With every task weighted alike, the public cells give z = {paired_z(differences):.2f}.")
    return GateAudit(checks, SCOPE, summary, section, NOT_CHECKED)


def _drawn(file: Document) -> list[str]:
    for index, task in enumerate(file["drawn_ids"]):
        if not isinstance(task, str):
            raise file.malformed(f"drawn_ids[{index}]", task, "a task id such as math:17")
    return file["drawn_ids"]


@check("gate.commitment")
def _commitment(found: Findings, records: Records, file: Document) -> str:
    secret, drawn = prior.secret_commitment(file["secret"]), prior.draw_commitment(file["seed"], _drawn(file))
    found.field(file, "secret_commitment", secret)
    found.field(file, "draw.draw_commitment", drawn)
    found.equal(
        file.where("round_id") + " suffix", draws.round_suffix(file["secret"]), file["round_id"].rpartition("-")[2]
    )
    for claim in records.claims:
        # A file written before the draw holds the secret's commitment instead.
        if claim.get("commitment") not in (None, secret):
            found.equal(claim.where("commitment"), drawn, claim.get("commitment"))
    return f"the secret and the draw give their commitments; {committed_beforehand(found, records, drawn, secret)}"


@check("gate.block_hash")
def _block_hash(found: Findings, records: Records, file: Document) -> str:
    block = file["block_number"]
    if records.block_hash is None:
        raise CannotRunError(f"the hash of block {block} is the publisher's word; give --block-hash", excused=True)
    found.equal(file.where("block_hash"), records.block_hash, "0x" + file["block_hash"].lower().removeprefix("0x"))
    return f"block {block} has the hash that you read from the chain"


@check("gate.draw")
def _draw(found: Findings, records: Records, file: Document) -> str:
    seed, tasks = prior.seed(file["secret"], file["block_number"], file["block_hash"]), _drawn(file)
    found.field(file, "seed", seed)
    found.optional(file, "target_block", file["block_number"])
    found.equal(file.where("drawn_ids") + " (distinct)", len(tasks), len(set(tasks)))
    found.optional(file, "draw.n", len(tasks))
    records.hold(found, {"drawn": len(tasks)})
    cap = file["settings.cap"]
    if strangers := [brief(task) for task in tasks if prior.lot(seed, task) >= cap]:
        found.failures.append(
            f"{file.where('drawn_ids')} expected lots below {cap:g}, found {join_truncated(strangers)}"
        )
    return f"the secret and block {file['block_number']} give the seed, which could draw all {len(tasks):,} tasks"


@check("gate.plan_seed")
def _plan_seeds(found: Findings, file: Document, green: Document) -> str:
    found.field(green, "plan_seed", prior.candidate_plan_seed(file["seed"], green["epoch"]))
    blocks = range(len(green["head_plan_seeds"]))
    found.field(green, "head_plan_seeds", [prior.head_plan_seed(file["seed"], block) for block in blocks])
    return "the sampling plans' seeds follow from the draw's"


@check("gate.cells")
def _cells(found: Findings, green: Document) -> str:
    tables = (("head_per_task", "head_rollouts"), ("candidate_per_task", "k"))
    return check_cells(found, [(green.where(path), read_cells(green, path), green.get(k)) for path, k in tables])


@check("gate.coverage")
def _coverage(found: Findings, records: Records, file: Document, green: Document, pairs: Attempt[Pairs]) -> str:
    scored, drawn = len(pairs()), len(_drawn(file))
    if scored < green["evaluated.n"]:
        raise CannotRunError(f"{green.where()} has cells for {scored:,} of the {green['evaluated.n']:,} tasks scored")
    records.hold(found, {"n": scored, "cover": scored / max(1, drawn)})
    rule = green.get("evaluated.cap_rule", file.get("settings.cap_rule"))
    if rule != "task-level" and records.epoch >= real_run.CAP_BY_ROLLOUTS_FROM_EPOCH:
        found.gaps.append(f"{green.where('evaluated.cap_rule')} is not task-level, so the cap rate is not recomputed")
    for side, (prefix, path) in enumerate((("h", "head_per_task"), ("c", "candidate_per_task"))):
        # Whether unpaired cells count is not known, so either way of counting will do.
        tables = [pair[side] for pair in pairs().values()], list(read_cells(green, path).values())
        trials = [Findings() for _ in tables]
        for trial, cells in zip(trials, tables, strict=True):
            totals = {f"{prefix}_rollouts": sum(c.n for c in cells), f"{prefix}_cap_hits": sum(c.b for c in cells)}
            records.hold(trial, totals | ({f"{prefix}_cap_rate": cap_rate(cells)} if rule == "task-level" else {}))
        found.failures += min(trials, key=lambda trial: len(trial.failures)).failures
    errors = sum((head.x or 0) / head.n for head, _ in pairs().values())
    margin = green["evaluated.gain"] - records.thresholds.z_min * green["evaluated.se"]
    if (unseen := drawn - scored + errors) and unseen / max(1, drawn) >= margin:
        gaps = f"{count(drawn - scored, 'unpaired task')} and the head's grader errors"
        found.warnings.append(f"{gaps} are enough to flip the decision, if all tasks weigh alike")
    if (plain := paired_z([x.rate - h.rate for h, x in pairs().values()])) < OPPOSING_Z:
        found.doubts.append(f"with every task weighted alike the cells give z = {plain:.2f}, far from a GREEN")
    return f"{scored:,} of {drawn:,} drawn tasks are paired, and give the published counts"


@check("gate.decision")
def _decision(found: Findings, records: Records, file: Document, green: Document, pairs: Attempt[Pairs]) -> str:
    stated = green.part("evaluated")
    gain, se = stated["gain"], stated["se"]
    records.hold(found, {"z": gain / se if se else 0.0, "gain": gain, "delta": gain, "se": se, "decision": "green"})
    hold_to_thresholds(found, records)
    if gain <= 0 or stated["cover"] < file.get("settings.min_cover", prior.MIN_COVER):
        found.failures.append(f"decision expected red (gain {gain:.5f}, coverage {stated['cover']:.3f}), found green")
    parts = {
        name: Document(stated.name, part, f"{stated.prefix}per_env.{name}.") for name, part in stated["per_env"].items()
    }
    found.field(stated, "gain", sum(part["share"] * part["gain"] for part in parts.values()), TOLERANCE)
    se_task = math.hypot(*(part["share"] * part["se"] for part in parts.values()))
    floor = max(stated.get("sigma_run_floor", 0), stated.get("se_run", 0))
    found.field(stated, "se", math.hypot(se_task, floor), TOLERANCE)
    for name, part in parts.items():
        if size := file.get("pool.per_env", {}).get(name):
            found.field(part, "share", size / max(1, file["pool.tasks"]), TOLERANCE)
        found.optional(part, "c_pass", part["gain"] + part.get("h_pass", part.get("c_pass", 0) - part["gain"]), 1e-6)
        gaps = [x.rate - h.rate for task, (h, x) in pairs().items() if prior.environment(task) == name]
        if len(gaps) == part.get("n") and gaps and not min(gaps) - TOLERANCE <= part["gain"] <= max(gaps) + TOLERANCE:
            found.equal(part.where("gain"), f"{min(gaps):.4g} to {max(gaps):.4g}, under any weights", part["gain"])
    return f"z = {stated['z']:.4f} follows from the published gains and errors, and meets the thresholds"
