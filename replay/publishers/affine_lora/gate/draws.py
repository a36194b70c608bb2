"""A round's published seed, snapshot, draw and anchors, held against ours."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from replay.document import Document
from replay.errors import InputError, MissingFieldError
from replay.findings import Attempt, Findings, check, contrast
from replay.hashing import is_sha256
from replay.publishers.affine_lora import ids, pool
from replay.publishers.affine_lora.batch.file import published_batch, stated_prompts
from replay.publishers.affine_lora.gate import drawing
from replay.publishers.affine_lora.gate.decision import require_run
from replay.publishers.affine_lora.params import Params
from replay.publishers.affine_lora.pool import Pool
from replay.publishers.affine_lora.publisher import RoundsPublisher, rotation_link, snapshot_link
from replay.publishers.affine_lora.record import ANCHOR_LISTS, Round, is_number, texts
from replay.trust import Basis, CannotRunError, nothing_to_check
from replay.wording import brief, count, join_truncated, moment

SEALED_KEYS = ("schema", "model", "head_version_id", "rounds", "updates", "config", "heads", "loras", "tasks")
MASS_ROUNDING = 1e-4
"""As a share of a mass: far more than rounding the published difficulties to six places could explain."""
WEIGHT_TOLERANCE = 1e-12


def parse_block_hashes(given: Sequence[str]) -> list[str]:
    """Each as 64 hex digits."""
    hashes = [text.strip().lower().removeprefix("0x") for each in given for text in each.replace(",", " ").split()]
    for text in hashes:
        if not is_sha256(text):
            raise InputError(f"--block-hash: {brief(text)!r} is not a block's hash; give its 64 hex digits")
    return hashes


@check("gate.seed")
def check_seed(found: Findings, record: Round, block_hashes: Sequence[str]) -> str:
    """The seed comes from one of the user's blocks. The publisher does not name its block, so a miss never accuses."""
    if not block_hashes:
        raise nothing_to_check(f"the seed needs a chain node: give the blocks {_when(record)} with --block-hash")
    if record["round_seed"] == "":
        raise nothing_to_check("this round has no seed")
    for block in block_hashes:
        for entropy in (f"0x{block}", block):
            if ids.round_seed(record.id, record["head_version_id"], entropy) == record["round_seed"]:
                return f"the seed follows from block 0x{block[:12]}; a choice among nearby blocks cannot be excluded"
    found.note(Basis.INFERENCE, f"no block given yields the seed; try others {_when(record)}")
    return ""


def _when(record: Round) -> str:
    opened_at = record.hint("opened_at", 0)
    return "just before opened_at" + (f" ({moment(opened_at)})" if 0 < opened_at < 2**35 else "")


def snapshot_id(snapshot: Document) -> str:
    for key in SEALED_KEYS:
        if key not in snapshot.data or snapshot.faults_at(key):
            snapshot.require(key)
    sealed = {key: snapshot.data[key] for key in (*SEALED_KEYS, "rotation") if key in snapshot.data}
    return f"irt-{ids.digest(sealed)}"


def is_named(snapshot: Document, record: Round) -> bool:
    """Whether the snapshot is the one that the round names."""
    return snapshot_id(snapshot) == record["irt_snapshot_id"]


def read_snapshot(publisher: RoundsPublisher, record: Round) -> Document:
    require_run(record)
    wanted = record["irt_snapshot_id"]
    if not wanted.startswith("irt-"):
        raise CannotRunError(f"the draw is from {brief(wanted)!r}, whose pool is not published")
    snapshot = publisher.side_file("lora-snapshot", snapshot_link(wanted))
    if snapshot is None:
        raise publisher.lacks(snapshot_link(wanted), "the site keeps only the newest 200 snapshots")
    return snapshot


@check("gate.snapshot")
def check_snapshot(found: Findings, record: Round, snapshot: Attempt[Document]) -> str:
    """The snapshot is the one that the round names, and its masses follow from its difficulties."""
    table = snapshot()
    rows = pool.snapshot_rows(table)
    active_sha = ids.digest(sorted(rows))
    found.optional(record, "draw.snapshot_id", record["irt_snapshot_id"])
    if is_named(table, record):
        found.optional(record, "pool.active_sha", active_sha)
    else:
        # A lost field changes the id as an edit does. Only masses that contradict whole inputs tell the two apart.
        text = contrast(f"the id of {table.name}", record["irt_snapshot_id"], snapshot_id(table))
        found.note(Basis.UNEXPLAINED, text)
        if record.hint("pool.active_sha") != active_sha or _ability(table) is None:
            return ""
    rule = table.get("config.draw_rule")
    if rule not in drawing.MASS_RULES:
        found.note(Basis.ODDITY, f"{table.name} has a rule for its masses that we do not know, so they are its word")
        return f"it has its id, and {count(len(rows), 'task')}"
    difficulties = {task: row[0] for task, row in rows.items()}
    for task, mass in drawing.masses(difficulties, _ability(table) or 0, rule, table["config.uniform_frac"]).items():
        basis = Basis.RECORD if abs(rows[task][3] - mass) > MASS_ROUNDING * mass else Basis.ODDITY
        if abs(rows[task][3] - mass) > 1:  # One is allowed for another maths library.
            found.equal(f"{table.name}: the mass of {brief(task)}", mass, rows[task][3], basis=basis)
    return f"it has its id, and the masses of its {count(len(rows), 'task')} follow from their difficulties"


def _ability(snapshot: Document) -> float | None:
    """Of the snapshot's own head. None for one that has not been fitted."""
    head = snapshot["heads"].get(snapshot["head_version_id"])
    ability = head.get("ability") if isinstance(head, dict) else head
    if ability is not None and not is_number(ability):
        raise snapshot.malformed("heads", head, "a head with an ability")
    return ability


@dataclass(frozen=True)
class Exclusions:
    """The last winner's training tasks, which a confirming round leaves out."""

    tasks: set[str] = field(default_factory=set)
    doubt: str | None = None
    """Why the publisher's may be others."""


def trained_tasks(publisher: RoundsPublisher, tasks: Pool, number: int) -> set[str]:
    """Those whose problems are prompts of a round's winning batch."""
    won = publisher.any_record(number)
    if won is None or won.winner is None:
        raise CannotRunError(
            f"the draw leaves out the training tasks of {ids.round_id(number)}, whose winner is unknown",
            absent=won is None,
        )
    try:
        remedy = "put the miner's copy at that path in an export, and give that as --source"
        batch = published_batch(publisher, won.id, won.winner.row["batch_sha256"], remedy)
        prompts = stated_prompts(batch.parsed())
    except CannotRunError as error:
        reason = f"the draw leaves out the last winner's training tasks, and {error}"
        raise CannotRunError(reason, absent=error.absent) from None
    return {task.id for prompt in prompts for task in tasks.matching(prompt)}


def exclusions_of(publisher: RoundsPublisher, tasks: Pool, record: Round) -> Exclusions:
    if not record.has("confirmation") or record["confirmation.excluded_training_prompts"] == 0:
        return Exclusions()
    stated = record["confirmation.excluded_training_prompts"]
    ours = trained_tasks(publisher, tasks, ids.parse_round(record["confirmation.pending_round_id"]))
    if len(ours) == stated:
        return Exclusions(ours)
    remedy = "; give the missing bodies with --tasks" if len(ours) < stated else ""
    return Exclusions(ours, f"we find {len(ours):,} of the last winner's tasks, where {stated:,} were left out{remedy}")


@dataclass(frozen=True)
class DrawInputs:
    publisher: RoundsPublisher
    tasks: Pool
    record: Round
    params: Attempt[Params]
    snapshot: Attempt[Document]
    exclusions: Attempt[Exclusions]

    @property
    def seed(self) -> str:
        if not self.record["round_seed"]:
            raise MissingFieldError(f"{self.record.where('round_seed')} is blank")
        return self.record["round_seed"]

    def redraw(self, excluded: set[str]) -> dict[str, float]:
        params = self.params.or_none()
        mass = {task: row[3] for task, row in pool.snapshot_rows(self.snapshot()).items() if task not in excluded}
        return drawing.draw(self.seed, mass, (params or self.record)["n_tasks"])

    def last_winners_tasks(self) -> Attempt[set[str]]:
        return Attempt(lambda: trained_tasks(self.publisher, self.tasks, self.record.number - 1))


@check("gate.draw")
def check_draw(found: Findings, inputs: DrawInputs) -> str:
    """The tasks and their weights are those that the seed draws from the snapshot."""
    record = inputs.record
    require_run(record)
    found.optional(record, "draw.round_seed", inputs.seed)
    draw = record.draw
    published = {draw.task_ids[place]: draw.weights[place] for place in draw.gate_positions}
    if len(published) < len(draw.gate_positions):
        found.note(Basis.RECORD, f"{record.where('draw.task_ids')} holds a task twice")
    if list(published) != drawing.in_draw_order(inputs.seed, published):
        found.note(Basis.RECORD, f"{record.where('draw.task_ids')} is not in the order that the seed gives")
    if not is_named(inputs.snapshot(), record):
        raise CannotRunError(f"{inputs.snapshot().name} is not the snapshot that its name says")

    left_out = inputs.exclusions()
    fault = _difference(inputs.redraw(left_out.tasks), published)
    if left_out.doubt:
        found.note(Basis.INFERENCE, f"{fault}, but {left_out.doubt}" if fault else left_out.doubt)
    elif fault and not record.has("confirmation") and _may_have_lost_confirmation(inputs, published):
        raise MissingFieldError(f"{record.where('confirmation')} is missing, and the draw may depend on it")
    elif fault:
        rests_on_user = any(inputs.tasks.is_users(inputs.tasks.by_id[task]) for task in left_out.tasks)
        found.note(Basis.INFERENCE if rests_on_user else Basis.RECORD, f"{record.where('draw')}: {fault}")
    if record.hint("confirmation.excluded_training_prompts") == 0 and inputs.last_winners_tasks().or_none():
        found.note(Basis.ODDITY, "the last winner's training tasks were not left out of the draw that retests it")
    if not fault and record.hint("n_tasks") != (inputs.params.or_none() or record)["n_tasks"]:
        found.optional(record, "n_tasks", len(published))
    rest = f", less the last winner's {len(left_out.tasks):,}" if left_out.tasks else ""
    return f"the seed draws these {count(len(published), 'task')} and weights from the snapshot{rest}"


def _may_have_lost_confirmation(inputs: DrawInputs, published: dict[str, float]) -> bool:
    if inputs.record.has("parent_outcomes"):
        return True
    before = inputs.publisher.any_record(inputs.record.number - 1)
    if before is None or before.outcome != "applied":
        return False
    trained = inputs.last_winners_tasks().or_none()
    return trained is None or _difference(inputs.redraw(trained), published) is None


def _difference(ours: dict[str, float], published: dict[str, float]) -> str | None:
    extra = [brief(task, 40) for task in published if task not in ours]
    missing = [brief(task, 40) for task in ours if task not in published]
    parts = []
    if extra:
        parts.append(f"it has {count(len(extra), 'task')} that the seed does not draw ({join_truncated(extra, 4)})")
    if missing:
        parts.append(f"it lacks {count(len(missing), 'task')} that the seed draws ({join_truncated(missing, 4)})")
    if parts:
        return ", and ".join(parts)
    for task, weight in ours.items():
        if abs(published[task] - weight) > WEIGHT_TOLERANCE * weight:
            return f"the weight of {brief(task, 40)} expected {weight!r}, found {published[task]!r}"
    return None


@check("gate.anchors")
def check_anchors(found: Findings, inputs: DrawInputs) -> str:
    """The anchors stand where the seed puts them, with weight 1, and none is an active task."""
    record = inputs.record
    require_run(record)
    draw = record.draw
    if not draw.anchor_ids:
        raise nothing_to_check("this round has no anchors")
    for path in filter(record.has, ANCHOR_LISTS):
        with found.allow_missing():
            listed = texts(record, path)
            basis = Basis.UNEXPLAINED if set(listed) < set(draw.anchor_ids) else Basis.RECORD
            found.equal(record.where(path), draw.anchor_ids, listed, basis=basis)
    found.optional(record, "anchors.n", len(draw.anchor_ids), basis=Basis.SUMMARY)
    if draw.anchor_ids != drawing.in_anchor_order(inputs.seed, draw.anchor_ids):
        found.note(Basis.RECORD, f"{record.where('draw.anchor_ids')} is not in the order that the seed gives")
    places = drawing.anchor_positions(inputs.seed, len(draw.anchor_ids), len(draw.task_ids))
    if draw.anchor_positions != places or [draw.task_ids[place] for place in places] != draw.anchor_ids:
        found.note(Basis.RECORD, f"{record.where('draw.task_ids')} does not hold the anchors where the seed puts them")
    for place in draw.anchor_positions:
        found.equal(record.where(f"draw.weights[{place}]") + ", an anchor's,", 1.0, draw.weights[place])
    snapshot = inputs.snapshot.or_none()
    active = [brief(task, 40) for task in draw.anchor_ids if task in snapshot["tasks"]] if snapshot else []
    if snapshot and active and is_named(snapshot, record):
        found.note(Basis.RECORD, f"the anchors {join_truncated(active, 3)} are active tasks")
    return f"its {count(len(draw.anchor_ids), 'anchor')} stand where the seed puts them"


@check("gate.anchor_choice")
def check_anchor_choice(found: Findings, inputs: DrawInputs) -> str:
    """The anchors are the retired tasks that the seed picks. A ledger that we cannot see may bar some."""
    record = inputs.record
    require_run(record)
    params = inputs.params()
    if not params["anchor_n"] and not record.draw.anchor_ids:
        raise nothing_to_check("this round has no anchors")
    rotation = inputs.publisher.side_file("lora-rotation", rotation_link(record.id))
    if rotation is None:
        raise inputs.publisher.lacks(rotation_link(record.id), "the site keeps it for 20 rounds", excused=True)
    taken = inputs.exclusions().tasks.union(inputs.snapshot()["tasks"])
    eligible = pool.eligible_anchors(rotation, params, taken)
    ours = drawing.choose_anchors(
        inputs.seed, eligible, params["anchor_n"], params["anchor_hi_share"], params["anchor_hi_p"]
    )
    if fault := _difference(dict.fromkeys(ours, 1.0), dict.fromkeys(record.draw.anchor_ids, 1.0)):
        text = (
            f"{record.where('draw.anchor_ids')}: {fault}; the guard's ledger, which we cannot see, may have barred some"
        )
        found.note(Basis.INFERENCE, text)
    return f"the seed picks these {len(ours):,} of {count(len(eligible), 'eligible retired task')}"
