"""The trainer's report against the batch, with no model: hashes, rewards, advantages, losses, the plan and totals."""

import math
from collections import Counter
from dataclasses import replace

from replay.document import Document
from replay.findings import Findings, check
from replay.publishers.affine.turn import packing
from replay.publishers.affine.turn.assumptions import (
    TOLERANCE,
    Assumptions,
    advantage_tolerance,
    assumed,
    reward_tolerance,
)
from replay.publishers.affine.turn.groups import Group, Row, input_digests
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.training.derail import Derail, kept_tokens
from replay.training.losses.dual_clip import K3_LIMIT
from replay.training.optimizers.direction_step import DirectionStep
from replay.trust import Basis, Finding
from replay.wording import count

LOGPROB_TOLERANCE = 1e-5
KNOWN_PACKER = "packed-dp-v83"


@check("batch.hashes")
def batch_hashes(found: Findings, inputs: TurnInputs) -> str:
    """The trainer's input hashes rebuild from the batch."""
    turn = inputs.turn
    groups = inputs.groups()
    if turn.is_withheld:
        raise inputs.withheld("a RED turn's data hashes are withheld").error()
    admitted = turn.each("training.admitted_groups")
    found.equal(turn.where("training.admitted_groups") + " (count)", len(groups), len(admitted))
    for group, record in zip(groups, admitted, strict=False):
        found.field(record, "task_id", group.task_id)
    inputs.require_tokens()
    groups = [_as_admitted(found, *pair) for pair in zip(groups, admitted, strict=False)] + groups[len(admitted) :]
    each, whole = input_digests(groups)
    found.field(turn, "training.input_documents_sha256", each)
    found.field(turn, "training.data_sha256", whole)
    return f"the trainer's input hashes rebuild from {count(len(each), 'group')}"


def _as_admitted(found: Findings, group: Group, record: Document) -> Group:
    """Where a missing field keeps us from rebuilding a group's digest, the stated one stands in for the rest."""
    if group.lacking and group.admission_sha256 != record["admission_sha256"]:
        found.note(Basis.UNREAD, f"{group.lacking[0]}, so {record.where('admission_sha256')} cannot be rebuilt")
        return replace(group, admission_sha256=record["admission_sha256"])
    found.field(record, "admission_sha256", group.admission_sha256)
    return group


@check("rollouts.records")
def records(found: Findings, inputs: TurnInputs) -> str:
    """The trainer has one record for each rollout, in order."""
    turn = inputs.turn
    rows = inputs.rows
    if turn.has("training.trajectories"):
        found.equal(turn.where("training.trajectories") + " (count)", len(rows), len(turn.trajectories))
    groups = [group for group in inputs.groups() for _ in group.rows]
    for group, row, record in zip(groups, rows, inputs.records, strict=True):
        facts = {"task_id": group.task_id, "nonce": row.nonce, "tokens": row.length}
        for path, expected in (facts | {"outcome": row.outcome, "stop": row.stop}).items():
            found.field(record, path, expected)
        weight = 1 / (len(inputs.groups()) * max(1, sum(each.length for each in group.rows)))
        found.optional(record, "prompt_weight", weight, TOLERANCE * weight)
        if record.hint("actor_logprob_mean") is not None:
            found.optional(record, "old_logprob_mean", record["actor_logprob_mean"], LOGPROB_TOLERANCE)
    return f"{count(len(rows), 'record')} have the batch's order, lengths and outcomes"


def _basis_unless(assumption: str | None) -> Basis:
    return Basis.INFERENCE if assumption else Basis.RECORD


def _explain(found: Findings, assumption: str | None) -> None:
    if assumption and found.texts(Basis.INFERENCE):
        found.all.insert(1, Finding(Basis.INFERENCE, assumption))


@check("rollouts.lengths")
def lengths(found: Findings, inputs: TurnInputs) -> str:
    """Outputs keep to the cap, and cuts to the rollouts that are liable."""
    cap = inputs.recipe().overlong.end
    derail = inputs.recipe().loss.derail
    of_cap = assumed(inputs, "overlong_end")
    for index, row in enumerate(inputs.rows):
        if row.length > cap or (row.capped and row.length != cap and not inputs.turn.is_free_file):
            found.equal(f"row {index}: output length, against the cap,", cap, row.length, basis=_basis_unless(of_cap))
    _explain(found, of_cap)
    for row, record in zip(inputs.rows, inputs.records, strict=True):
        with found.allow_missing():
            _check_cut(found, row, record, derail)
    return f"no output passes the cap of {cap:,} tokens, and only capped, losing rollouts are cut"


def _check_cut(found: Findings, row: Row, record: Document, derail: Derail | None) -> None:
    cut = record.get("derail_index")
    if cut is not None:
        is_liable = row.capped and record["advantage"] < 0
        if not (is_liable and derail and derail.window - 1 <= cut < row.length):
            found.equal(record.where("derail_index"), "null, or a window's end in a capped, losing rollout", cut)
    elif row.capped and derail and record["loss_tokens"] < row.length:
        record.require("derail_index")  # The row was cut, and does not say where.
    found.field(record, "loss_tokens", kept_tokens(row.length, cut, derail))


@check("rollouts.rewards")
def reward_values(found: Findings, inputs: TurnInputs, assumptions: Assumptions) -> str:
    """Each reward is the score less the overlong penalty."""
    expected = [reward for group in inputs.rewards() for reward in group]
    for number, (reward, record) in enumerate(zip(expected, inputs.records, strict=True)):
        basis = _basis_unless(assumptions.window if number in assumptions.unsure_rows else None)
        found.field(record, "reward", reward, reward_tolerance(reward), basis)
    _explain(found, assumptions.window)
    return f"{count(len(expected), 'reward')} follow from the scores and the overlong penalty"


@check("rollouts.advantages")
def advantages(found: Findings, inputs: TurnInputs, assumptions: Assumptions) -> str:
    """Each advantage follows from its group's rewards."""
    records = inputs.records
    weighting = inputs.recipe().weighting
    first = 0
    for rewards in inputs.rewards():
        members = range(first, first + len(rewards))
        first = members.stop
        window = None if assumptions.unsure_rows.isdisjoint(members) else assumptions.window
        basis = _basis_unless(window or assumptions.spread)
        for number, advantage in zip(members, weighting.advantages(rewards), strict=True):
            found.field(records[number], "advantage", advantage, advantage_tolerance(weighting, rewards), basis)
    _explain(found, assumptions.window or assumptions.spread)
    return f"the advantages of {count(len(inputs.groups()), 'group')} follow from their rewards"


@check("rollouts.losses")
def losses(found: Findings, inputs: TurnInputs, assumptions: Assumptions) -> str:
    """With a ratio of 1, each row's loss follows from its advantage and its own k3."""
    # First, since it needs neither the batch nor the recipe.
    with found.allow_missing():
        if inputs.has_records:
            terms = [record["loss"] for record in inputs.turn.trajectories]
            # The objective nearly cancels, so its tolerance comes from the size of its terms.
            tolerance = TOLERANCE * math.fsum(map(abs, terms))
            if len(terms) >= inputs.turn.hint("training.trained_rollouts", 0):
                found.field(inputs.turn, "training.objective_loss", math.fsum(terms), tolerance)

    loss = inputs.recipe().loss
    weights = inputs.recipe().weighting.row_weights([row.length for row in inputs.rows])
    for weight, record in zip(weights, inputs.records, strict=True):
        with found.allow_missing():
            k3 = record["k3_kl_mean"] if loss.kl else 0.0
            if not -TOLERANCE <= k3 <= K3_LIMIT:
                found.equal(record.where("k3_kl_mean"), f"0 to {K3_LIMIT:g}", k3)
            all_outside = loss.support and record["support_outside_tokens"] >= record["loss_tokens"]
            policy = 0.0 if all_outside else -record["advantage"]
            penalty = loss.kl * k3
            tolerance = TOLERANCE * weight * (abs(policy) + abs(penalty))
            found.field(record, "loss", weight * (policy + penalty), tolerance, _basis_unless(assumptions.kl))
    _explain(found, assumptions.kl)
    return "each row's loss follows from its advantage and its k3, and they sum to the objective"


@check("training.plan")
def plan(found: Findings, inputs: TurnInputs) -> str:
    """The micro-batches are those that the packing rule gives."""
    stated = inputs.turn.part("training.microbatch")
    inputs.require_tokens()
    sizes = [len(each.prompt) + len(each.output) for group in inputs.groups() for each in group.rollouts]
    ranks = packing.pack(sizes, packing.Packing(stated["token_budget"], stated["max_rows"], stated["world"]))
    bins = sum(map(len, ranks))
    basis = Basis.RECORD if stated.get("engine", KNOWN_PACKER) == KNOWN_PACKER else Basis.INFERENCE
    found.field(stated, "count", bins, basis=basis)
    found.field(stated, "rank_tokens", packing.rank_tokens(ranks, sizes), basis=basis)
    return f"the rollouts pack into {count(bins, 'bin')} with the stated load on each rank"


@check("training.totals")
def totals(found: Findings, inputs: TurnInputs) -> str:
    """Counts of rollouts and tokens agree wherever they are repeated."""
    turn = inputs.turn
    rows = inputs.rows
    training = turn.part("training")
    outcomes = Counter(row.outcome for row in rows)
    tokens = sum(row.length for row in rows)
    found.field(training, "trained_rollouts", len(rows))
    found.field(training, "group_count", len(inputs.groups()))
    found.field(training, "sampled_tokens", tokens)
    repeated = {
        "training.trained_tokens": tokens,
        "training.unresolved_trained_rollouts": outcomes["unresolved"],
        "turn.tasks": len(inputs.groups()),
        "turn.rollouts": len(rows),
        "turn.capped_rollouts": sum(row.capped for row in rows),
        "dispatch.header.selected_task_count": len(inputs.groups()),
        "dispatch.header.selected_rollout_count": len(rows),
        **{f"training.outcome_counts.{name}": outcomes[name] for name in ("correct", "wrong", "unresolved")},
    }
    # rollout_count is 8 x groups even when groups are uneven, so it means something only in a native turn.
    if not turn.is_free_file:
        repeated["training.rollout_count"] = len(rows)
    for path, expected in repeated.items():
        found.optional(turn, path, expected)
    if not turn.is_withheld:
        _record_totals(found, training, inputs.records)
    return f"{count(len(rows), 'rollout')} and {count(tokens, 'token')}, as reported"


def _record_totals(found: Findings, training: Document, records: list[Document]) -> None:
    with found.allow_missing():
        kept = sum(record["loss_tokens"] for record in records)
        found.field(training, "loss_tokens", kept)
        found.optional(training, "support_renorm.loss_tokens", kept)
    with found.allow_missing():
        if training.has("derailed_rollouts"):
            # A row that lacks the key, or lacks tokens without a cut, may have lost its cut.
            unsure = [record for record in records if not record.has("derail_index") and _may_be_cut(record)]
            derailed = sum(record.get("derail_index") is not None for record in records)
            if derailed < training["derailed_rollouts"] <= derailed + len(unsure):
                unsure[0].require("derail_index")
            found.field(training, "derailed_rollouts", derailed)
    with found.allow_missing():
        if training.has("support_renorm.outside_tokens"):
            outside = sum(record["support_outside_tokens"] for record in records)
            found.field(training, "support_renorm.outside_tokens", outside)


def _may_be_cut(record: Document) -> bool:
    return "derail_index" not in record.data or record["loss_tokens"] < record["tokens"]


@check("training.step")
def step_figures(found: Findings, inputs: TurnInputs) -> str:
    """The optimizer's figures agree with each other and with the recipe."""
    sgd = inputs.turn.sgd
    optimizer = inputs.turn.part("training.optimizer")
    rule = inputs.recipe().optimizer
    is_resized = isinstance(rule, DirectionStep) and rule.sizing is not None
    if not is_resized and not any(name.startswith("miner.") for name in inputs.values):
        for path, value in (("lr", rule.lr), ("eps", rule.eps), ("weight_decay", rule.weight_decay)):
            found.optional(optimizer, path, value)
    if not is_resized:
        raw = sgd["raw_update_norm"]
        scale = min(1.0, rule.norm_cap / raw) if raw > 0 else 1.0
        found.optional(sgd, "cap_scale", scale, TOLERANCE)
        found.optional(sgd, "cap_fired", scale < 1)
    found.optional(optimizer, "projected_changed_elements", sgd["projected_changed_elements"])
    if sgd["weight_norm_live"] > 0:
        ratio = sgd["update_norm_bf16"] / sgd["weight_norm_live"]
        found.optional(sgd, "update_rel_bf16", ratio, TOLERANCE * abs(ratio))
    if inputs.turn["training.preclip_gradient_norm"] == 0:
        found.note(Basis.ODDITY, "the gradient's norm is 0: the batch taught nothing")
    return "the optimizer's figures agree with each other"
