"""Era D: a weighted draw from the whole pool, scored by an estimate that outsiders cannot repeat.

The draw is seeded by a secret, committed to when the round opens, and the hash of a later block.
The gain, its error and z rest on draw probabilities that the publisher keeps private. So these
checks recompute all that is public, and test the published figures against each other and against
the cells. Only a GREEN has cells.
"""

import math
from collections.abc import Iterable

from replay.document import Document
from replay.findings import Attempt, Findings, check
from replay.hashing import sha256
from replay.paired import paired_z
from replay.publishers.affine import real_run
from replay.publishers.affine.gate import draws
from replay.publishers.affine.gate.cells import Cell, cap_rate, read_cells, total
from replay.publishers.affine.gate.records import (
    DRAW_CHECKS,
    MAIN_CHECKS,
    TOLERANCE,
    CellTable,
    GateAudit,
    Records,
    check_agreement,
    compare_early_commitments,
    inspect_cells,
    scope_of,
)
from replay.publishers.affine.gate.scoring import Pairs, pair_up
from replay.publishers.affine.gate.withheld import (
    check_stated_figures,
    explain_stated_figures,
    require_same_figures,
    require_verdict_fits_figures,
)
from replay.trust import Basis, CannotRunError, nothing_to_check
from replay.wording import brief, count, join_truncated

VERSION = "sn120-prior-baseline-v1"
CAVEAT = "z rests on private draw probabilities, and the grades are the publisher's claim"
RED_CAVEAT = "the grades are withheld, so z is the publisher's claim"
NOT_CHECKED = (
    "the gain, its error, z and which tasks were drawn: each task's draw probability is private",
    "that the drawn tasks are in the pool, and that none below the draw's floor was left out: the pool is not read",
    "the grades: the gate's answers are never published, so nobody can regrade them",
)

MIN_COVER = 0.95
"""The share of drawn tasks that the publisher's rule needs scored, if the round states no other."""
_OPPOSING_Z = -3.0
"""Our choice: below this unweighted z, we doubt that the private weights explain a GREEN."""
_PASS_RATE_TOLERANCE = 1e-6
"""Our allowance between an environment's gain and the difference of its pass rates."""


def secret_commitment(secret: str) -> str:
    """What is published when the round opens."""
    return sha256(f"{VERSION}|secret|{secret}")


def draw_seed(secret: str, block_number: int, block_hash: str) -> str:
    """The seed of the draw."""
    return sha256(f"{VERSION}|seed|{secret}|{block_number}|{block_hash.lower()}")


def lot(seed: str, task: str) -> float:
    """The first 64 bits of a hash, as a fraction. A task is drawn when this is below its chance."""
    return int(sha256(f"{VERSION}|draw|{seed}|{task}")[:16], 16) / 2**64


def draw_commitment(seed: str, tasks: Iterable[str]) -> str:
    """What is published after the draw. Ids sort as strings, so dapo:26 comes before dapo:5."""
    return sha256(f"{VERSION}|{seed}|{','.join(sorted(tasks))}")


def head_plan_seed(seed: str, block: int) -> str:
    """The plan seed of one block of the head's samples."""
    return sha256(f"{seed}:prior-baseline:{block}")


def candidate_plan_seed(seed: str, epoch: int) -> str:
    """The plan seed of one epoch's candidate."""
    return sha256(f"{seed}:prior-baseline:cand:{epoch}")


def audit_era_d(records: Records, file: Document, no_grades: CannotRunError) -> GateAudit:
    """Audit one turn of the round's `file`. `no_grades` is the reason given if it has no cells."""
    checks = [
        _check_commitment(records, file),
        _check_block_hash(records, file),
        _check_draw(records, file),
    ]
    summary, section = explain_stated_figures(records, era="D")
    green = file.part("green_turn")
    if all(row.prefix != green.prefix for row in records.round_rows):
        checks += [check_stated_figures(records, no_grades), check_agreement(records)]
        return GateAudit(checks, scope_of("the draw", checks, DRAW_CHECKS, RED_CAVEAT), summary, section)

    pairs = Attempt(lambda: _read_pairs(file, green))
    checks += [
        _check_plan_seeds(file, green),
        _check_cells(green),
        _check_coverage(records, file, green, pairs),
        _check_decision(records, file, green, pairs),
        check_agreement(records),
    ]
    if not pairs.error:
        differences = [pair.difference for pair in pairs().values()]
        z = paired_z(differences)
        summary, section = explain_stated_figures(records, era="D", differences=differences)
        section["unweighted_z"] = z
        summary.append(f"With every task weighted alike, the public cells give z = {z:.2f}.")
    return GateAudit(checks, scope_of("what is public", checks, MAIN_CHECKS, CAVEAT), summary, section, NOT_CHECKED)


def _drawn_ids(file: Document) -> list[str]:
    for index, task in enumerate(file["drawn_ids"]):
        if not isinstance(task, str):
            raise file.malformed(f"drawn_ids[{index}]", task, "a task id such as math:17")
    return file["drawn_ids"]


def _read_pairs(file: Document, green: Document) -> Pairs:
    tasks = _drawn_ids(file)
    head = read_cells(green, "head_per_task")
    candidate = read_cells(green, "candidate_per_task")
    return pair_up(tasks, head, candidate)


def _environment(task: str) -> str:
    """The key of a task's environment in `per_env`."""
    prefix = task.partition(":")[0]
    return "affine_math" if prefix == "math" else prefix


@check("gate.commitment")
def _check_commitment(found: Findings, records: Records, file: Document) -> str:
    to_secret = secret_commitment(file["secret"])
    to_draw = draw_commitment(file["seed"], _drawn_ids(file))
    found.field(file, "secret_commitment", to_secret)
    found.field(file, "draw.draw_commitment", to_draw)
    where = file.where("round_id") + " suffix"
    found.equal(where, draws.round_suffix(file["secret"]), draws.suffix_of(file["round_id"]))

    # A file written before the draw holds the secret's commitment instead.
    for claim in records.claims:
        if claim.get("commitment") not in (None, to_secret):
            found.equal(claim.where("commitment"), to_draw, claim.get("commitment"), basis=claim.basis("commitment"))
    timing = compare_early_commitments(found, records, to_draw, also_allowed=to_secret)
    return f"the secret and the draw give their commitments; {timing}"


@check("gate.block_hash")
def _check_block_hash(found: Findings, records: Records, file: Document) -> str:
    block = file["block_number"]
    if records.block_hash is None:
        reason = f"the hash of block {block} is the publisher's word; give --block-hash"
        raise nothing_to_check(reason)
    stated = "0x" + file["block_hash"].lower().removeprefix("0x")
    found.equal(file.where("block_hash"), records.block_hash, stated)
    return f"block {block} has the hash that you read from the chain"


@check("gate.draw")
def _check_draw(found: Findings, records: Records, file: Document) -> str:
    seed = draw_seed(file["secret"], file["block_number"], file["block_hash"])
    block = file["block_number"]
    tasks = _drawn_ids(file)
    found.field(file, "seed", seed)
    found.optional(file, "target_block", block)
    found.equal(file.where("drawn_ids") + " (distinct)", len(tasks), len(set(tasks)))
    found.optional(file, "draw.n", len(tasks))
    records.require_equal(found, {"drawn": len(tasks)})

    # Each task's chance is private, but none exceeds this.
    cap = file["settings.cap"]
    undrawable = [brief(task) for task in tasks if lot(seed, task) >= cap]
    if undrawable:
        shown = join_truncated(undrawable)
        found.note(Basis.RECORD, f"{file.where('drawn_ids')} expected lots below {cap:g}, found {shown}")
    return f"the secret and block {block} give the seed, which could draw all {len(tasks):,} tasks"


@check("gate.plan_seed")
def _check_plan_seeds(found: Findings, file: Document, green: Document) -> str:
    seed = file["seed"]
    found.field(green, "plan_seed", candidate_plan_seed(seed, green["epoch"]))
    blocks = range(len(green["head_plan_seeds"]))
    found.field(green, "head_plan_seeds", [head_plan_seed(seed, block) for block in blocks])
    return "the sampling plans' seeds follow from the draw's"


@check("gate.cells")
def _check_cells(found: Findings, green: Document) -> str:
    tables = [
        CellTable(green.where(path), read_cells(green, path), green.get(samples_path))
        for path, samples_path in (("head_per_task", "head_rollouts"), ("candidate_per_task", "k"))
    ]
    return inspect_cells(found, tables)


@check("gate.coverage")
def _check_coverage(found: Findings, records: Records, file: Document, green: Document, pairs: Attempt[Pairs]) -> str:
    """The cells give the published counts, and neither they nor their gaps speak against a GREEN."""
    paired = list(pairs().values())
    scored = len(paired)
    drawn = len(_drawn_ids(file))
    stated = green.part("evaluated")
    if scored < stated["n"]:
        raise CannotRunError(f"{green.where()} has cells for {scored:,} of the {stated['n']:,} tasks scored")
    records.require_equal(found, {"n": scored, "cover": scored / max(1, drawn)})

    is_task_level = stated.get("cap_rule", file.get("settings.cap_rule")) == "task-level"
    if not is_task_level and records.epoch >= real_run.CAP_BY_ROLLOUTS_FROM_EPOCH:
        found.note(Basis.UNREAD, f"{stated.where('cap_rule')} is not task-level, so the cap rate is not recomputed")
    sides = (
        ("h", "head_per_task", [pair.head for pair in paired]),
        ("c", "candidate_per_task", [pair.candidate for pair in paired]),
    )
    for side, path, paired_cells in sides:
        all_cells = list(read_cells(green, path).values())
        # Whether unpaired cells count is not known, so either way of counting will do.
        if_paired = _total_mismatches(records, side, paired_cells, with_cap_rate=is_task_level)
        if_all = _total_mismatches(records, side, all_cells, with_cap_rate=is_task_level)
        found.take(min(if_paired, if_all, key=lambda trial: len(trial.all)))

    unpaired = drawn - scored
    tasks_in_doubt = unpaired + sum(pair.head.grader_errors / pair.head.n for pair in paired)
    margin = stated["gain"] - records.thresholds.z_min * stated["se"]
    if tasks_in_doubt and tasks_in_doubt / max(1, drawn) >= margin:
        gaps = f"{count(unpaired, 'unpaired task')} and the head's grader errors"
        found.note(Basis.ODDITY, f"{gaps} are enough to flip the decision, if all tasks weigh alike")

    z = paired_z([pair.difference for pair in paired])
    if z < _OPPOSING_Z:
        found.note(Basis.UNEXPLAINED, f"with every task weighted alike the cells give z = {z:.2f}, far from a GREEN")
    return f"{scored:,} of {drawn:,} drawn tasks are paired, and give the published counts"


def _total_mismatches(records: Records, side: str, cells: list[Cell], *, with_cap_rate: bool) -> Findings:
    """How the published totals of one side, `h` or `c`, differ from those of these cells."""
    summed = total(cells)
    expected: dict[str, float | None] = {f"{side}_rollouts": summed.n, f"{side}_cap_hits": summed.b}
    if with_cap_rate:
        expected[f"{side}_cap_rate"] = cap_rate(cells)
    trial = Findings()
    records.require_equal(trial, expected)
    return trial


@check("gate.decision")
def _check_decision(found: Findings, records: Records, file: Document, green: Document, pairs: Attempt[Pairs]) -> str:
    """z follows from the gain and its error, and those from each environment's."""
    stated = green.part("evaluated")
    gain = stated["gain"]
    se = stated["se"]
    z = gain / se if se else 0.0
    records.require_equal(found, {"z": z, "gain": gain, "delta": gain, "se": se, "decision": "green"})
    require_same_figures(found, records)
    require_verdict_fits_figures(found, records)
    if gain <= 0 or stated["cover"] < file.get("settings.min_cover", MIN_COVER):
        figures = f"gain {gain:.5f}, coverage {stated['cover']:.3f}"
        is_stated = gain <= 0 or file.has("settings.min_cover")
        found.note(Basis.RECORD if is_stated else Basis.INFERENCE, f"decision expected red ({figures}), found green")

    # Not `Document.part`, which would split a name that has a dot in it.
    environments = {
        name: Document(stated.name, figures, f"{stated.prefix}per_env.{name}.")
        for name, figures in stated["per_env"].items()
    }
    if file.get("pool.per_env", {}).keys() - environments.keys():
        raise CannotRunError(f"{stated.where('per_env')} lacks an environment of the pool")
    summed_gain = sum(env["share"] * env["gain"] for env in environments.values())
    found.field(stated, "gain", summed_gain, TOLERANCE)
    se_task = math.hypot(*(env["share"] * env["se"] for env in environments.values()))
    run_noise = max(stated.get("sigma_run_floor", 0), stated.get("se_run", 0))
    states_noise = stated.has("sigma_run_floor") or stated.has("se_run")
    basis = Basis.RECORD if states_noise or se < se_task else Basis.UNREAD
    found.field(stated, "se", math.hypot(se_task, run_noise), TOLERANCE, basis)

    for name, env in environments.items():
        _inspect_environment(found, file, name, env, pairs)
    return f"z = {stated['z']:.4f} follows from the published gains and errors, and meets the thresholds"


def _inspect_environment(found: Findings, file: Document, name: str, env: Document, pairs: Attempt[Pairs]) -> None:
    """One environment's share is its part of the pool, and its gain is one that its cells allow."""
    size = file.get("pool.per_env", {}).get(name)
    if size:
        found.field(env, "share", size / max(1, file["pool.tasks"]), TOLERANCE)

    gain = env["gain"]
    if env.has("h_pass"):
        found.optional(env, "c_pass", gain + env["h_pass"], _PASS_RATE_TOLERANCE)

    differences = [pair.difference for task, pair in pairs().items() if _environment(task) == name]
    if differences and len(differences) == env.get("n"):
        # Whatever the private weights, a weighted mean lies between its extremes.
        lowest = min(differences)
        highest = max(differences)
        if not lowest - TOLERANCE <= gain <= highest + TOLERANCE:
            found.equal(env.where("gain"), f"{lowest:.4g} to {highest:.4g}, under any weights", gain)
