"""The trainer's report against the batch, with no model: hashes, rewards, advantages, losses, the plan and totals."""

import math
from collections import Counter

from replay.document import Document
from replay.findings import Findings, check
from replay.publishers.affine.turn import packing
from replay.publishers.affine.turn.groups import input_digests
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.rewards import SPREAD_EPS
from replay.training.derail import kept_tokens
from replay.training.losses.dual_clip import K3_LIMIT
from replay.training.optimizers.direction_step import DirectionStep
from replay.trust import Basis, CannotRunError
from replay.wording import count

TOLERANCE = 1e-6
"""For figures that the trainer takes in fp32."""
DOUBLE_TOLERANCE = 1e-9
LOGPROB_TOLERANCE = 1e-5
KNOWN_PACKER = "packed-dp-v83"


@check("batch.hashes")
def batch_hashes(found: Findings, inputs: TurnInputs) -> str:
    """The trainer's input hashes rebuild from the batch."""
    turn = inputs.turn
    if turn.is_withheld and inputs.groups():
        raise CannotRunError("a RED turn's data hashes are withheld", excused=True)
    admitted = turn.each("training.admitted_groups")
    found.equal(turn.where("training.admitted_groups") + " (count)", len(inputs.groups()), len(admitted))
    for group, record in zip(inputs.groups(), admitted, strict=False):
        found.field(record, "task_id", group.task_id)
    inputs.require_tokens()
    for group, record in zip(inputs.groups(), admitted, strict=False):
        found.field(record, "admission_sha256", group.admission_sha256)
    each, whole = input_digests(inputs.groups())
    found.field(turn, "training.input_documents_sha256", each)
    found.field(turn, "training.data_sha256", whole)
    return f"the trainer's input hashes rebuild from {count(len(each), 'group')}"


@check("rollouts.records")
def records(found: Findings, inputs: TurnInputs) -> str:
    """The trainer has one record for each rollout, in order."""
    turn = inputs.turn
    rows = inputs.rows
    if turn.get("training.trajectories") is not None:
        found.equal(turn.where("training.trajectories") + " (count)", len(rows), len(turn.trajectories))
    groups = [group for group in inputs.groups() for _ in group.rows]
    for group, row, record in zip(groups, rows, inputs.records, strict=True):
        facts = {"task_id": group.task_id, "nonce": row.nonce, "tokens": row.length}
        for path, expected in (facts | {"outcome": row.outcome, "stop": row.stop}).items():
            found.field(record, path, expected)
        weight = 1 / (len(inputs.groups()) * max(1, sum(each.length for each in group.rows)))
        found.optional(record, "prompt_weight", weight, TOLERANCE * weight)
        if record.get("actor_logprob_mean") is not None:
            found.optional(record, "old_logprob_mean", record["actor_logprob_mean"], LOGPROB_TOLERANCE)
    return f"{count(len(rows), 'record')} have the batch's order, lengths and outcomes"


@check("rollouts.lengths")
def lengths(found: Findings, inputs: TurnInputs) -> str:
    """Outputs keep to the cap, and cuts to the rollouts that are liable."""
    cap = inputs.recipe().overlong.end
    derail = inputs.recipe().loss.derail
    for index, row in enumerate(inputs.rows):
        if row.length > cap or (row.capped and row.length != cap and not inputs.turn.is_free_file):
            found.equal(f"row {index}: output length, against the cap,", cap, row.length)
    for row, record in zip(inputs.rows, inputs.records, strict=True):
        cut = record.get("derail_index")
        if cut is not None:
            allowed = row.capped and record["advantage"] < 0
            if not (allowed and derail and derail.window - 1 <= cut < row.length):
                found.equal(record.where("derail_index"), "null, or a window's end in a capped, losing rollout", cut)
        found.field(record, "loss_tokens", kept_tokens(row.length, cut, derail))
    return f"no output passes the cap of {cap:,} tokens, and only capped, losing rollouts are cut"


@check("rollouts.rewards")
def reward_values(found: Findings, inputs: TurnInputs) -> str:
    """Each reward is the score less the overlong penalty."""
    expected = [reward for group in inputs.rewards() for reward in group]
    for reward, record in zip(expected, inputs.records, strict=True):
        found.field(record, "reward", reward, DOUBLE_TOLERANCE * max(1, abs(reward)))
    return f"{count(len(expected), 'reward')} follow from the scores and the overlong penalty"


@check("rollouts.advantages")
def advantages(found: Findings, inputs: TurnInputs) -> str:
    """Each advantage follows from its group's rewards."""
    remaining = iter(inputs.records)
    weighting = inputs.recipe().weighting
    for group in inputs.rewards():
        # fp32 means differ by library, and dividing by a small spread magnifies that.
        tolerance = TOLERANCE * max(1, *map(abs, group))
        if weighting.centering == "group_norm":
            tolerance *= 1 + 4 * len(group) ** 0.5 / (max(group) - min(group) + SPREAD_EPS)
        for advantage in weighting.advantages(group):
            found.field(next(remaining), "advantage", advantage, tolerance)
    return f"the advantages of {count(len(inputs.groups()), 'group')} follow from their rewards"


@check("rollouts.losses")
def losses(found: Findings, inputs: TurnInputs) -> str:
    """With a ratio of 1, each row's loss follows from its advantage and its own k3."""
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
            found.field(record, "loss", weight * (policy + penalty), tolerance)
    # The objective nearly cancels, so its tolerance comes from the size of its terms.
    terms = [record["loss"] for record in inputs.records]
    found.field(inputs.turn, "training.objective_loss", math.fsum(terms), TOLERANCE * math.fsum(map(abs, terms)))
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
    kept = sum(record["loss_tokens"] for record in records)
    found.field(training, "loss_tokens", kept)
    found.optional(training, "derailed_rollouts", sum(record.get("derail_index") is not None for record in records))
    found.optional(training, "support_renorm.loss_tokens", kept)
    outside = sum(record.get("support_outside_tokens", 0) for record in records)
    found.optional(training, "support_renorm.outside_tokens", outside)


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


CHECKS = (batch_hashes, records, totals, plan, lengths, reward_values, advantages, losses)
"""Those that read the batch, and so may rest on our tokens or on a value that we assumed."""
