"""The trainer's report against the batch, with no model: hashes, rewards, advantages, losses, the plan and totals."""

import math
from collections import Counter

from replay.document import Document
from replay.findings import CannotRunError, Findings, check
from replay.publishers.affine.turn import packing
from replay.publishers.affine.turn.groups import input_digests
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.training import rewards
from replay.training.objective import K3_LIMIT, row_weights
from replay.training.recipe import Packing
from replay.wording import count

TOLERANCE = 1e-6


def _rewards(case: TurnInputs) -> list[list[float]]:
    rule = case.recipe().overlong
    return [[rewards.reward(row.score, row.length, rule) for row in group.rows] for group in case.groups()]


@check("batch.hashes")
def batch_hashes(found: Findings, case: TurnInputs) -> str:
    turn = case.turn
    if turn.is_withheld and case.groups():
        raise CannotRunError("a RED turn's data hashes are withheld", excused=True)
    admitted = turn.each("training.admitted_groups")
    found.equal(turn.where("training.admitted_groups") + " (count)", len(case.groups()), len(admitted))
    for group, record in zip(case.groups(), admitted, strict=False):
        found.field(record, "task_id", group.task_id)
    case.require_tokens()
    for group, record in zip(case.groups(), admitted, strict=False):
        found.field(record, "admission_sha256", group.admission_sha256)
    each, whole = input_digests(case.groups())
    found.field(turn, "training.input_documents_sha256", each)
    found.field(turn, "training.data_sha256", whole)
    return f"the trainer's input hashes rebuild from {count(len(each), 'group')}"


@check("rollouts.records")
def records(found: Findings, case: TurnInputs) -> str:
    turn, rows = case.turn, case.rows
    if turn.get("training.trajectories") is not None:
        found.equal(turn.where("training.trajectories") + " (count)", len(rows), len(turn.trajectories))
    groups = [group for group in case.groups() for _ in group.rows]
    for group, row, record in zip(groups, rows, case.records, strict=True):
        facts = {"task_id": group.task_id, "nonce": row.nonce, "tokens": row.length}
        for path, expected in (facts | {"outcome": row.outcome, "stop": row.stop}).items():
            found.field(record, path, expected)
        weight = 1 / (len(case.groups()) * max(1, sum(each.length for each in group.rows)))
        found.optional(record, "prompt_weight", weight, TOLERANCE * weight)
        if record.get("actor_logprob_mean") is not None:
            found.optional(record, "old_logprob_mean", record["actor_logprob_mean"], 1e-5)
    return f"{count(len(rows), 'record')} have the batch's order, lengths and outcomes"


@check("rollouts.lengths")
def lengths(found: Findings, case: TurnInputs) -> str:
    recipe = case.recipe()
    cap = recipe.overlong.end
    for index, row in enumerate(case.rows):
        if row.length > cap or (row.capped and row.length != cap and not case.turn.is_free_file):
            found.equal(f"row {index}: output length, against the cap,", cap, row.length)
    for row, record in zip(case.rows, case.records, strict=True):
        cut = record.get("derail_index")
        if cut is not None:
            allowed = row.capped and record["advantage"] < 0
            if not (allowed and recipe.derail and recipe.derail.window - 1 <= cut < row.length):
                found.equal(record.where("derail_index"), "null, or a window's end in a capped, losing rollout", cut)
        found.field(record, "loss_tokens", rewards.kept_tokens(row.length, cut, recipe.derail))
    return f"no output passes the cap of {cap:,} tokens, and only capped, losing rollouts are cut"


@check("rollouts.rewards")
def reward_values(found: Findings, case: TurnInputs) -> str:
    expected = [reward for group in _rewards(case) for reward in group]
    for reward, record in zip(expected, case.records, strict=True):
        found.field(record, "reward", reward, 1e-9 * max(1, abs(reward)))
    return f"{count(len(expected), 'reward')} follow from the scores and the overlong penalty"


@check("rollouts.advantages")
def advantages(found: Findings, case: TurnInputs) -> str:
    remaining, objective = iter(case.records), case.recipe().objective
    for group in _rewards(case):
        # fp32 means differ by library, and dividing by a small spread magnifies that.
        tolerance = TOLERANCE * max(1, *map(abs, group))
        if objective.centering == "group_norm":
            tolerance *= 1 + 4 * len(group) ** 0.5 / (max(group) - min(group) + 1e-6)
        for advantage in rewards.group_advantages(group, objective):
            found.field(next(remaining), "advantage", advantage, tolerance)
    return f"the advantages of {count(len(case.groups()), 'group')} follow from their rewards"


@check("rollouts.losses")
def losses(found: Findings, case: TurnInputs) -> str:
    objective = case.recipe().objective
    weights = row_weights([row.length for row in case.rows], objective)
    for weight, record in zip(weights, case.records, strict=True):
        with found.allow_missing():
            k3 = record["k3_kl_mean"] if objective.kl else 0.0
            if not -TOLERANCE <= k3 <= K3_LIMIT:
                found.equal(record.where("k3_kl_mean"), f"0 to {K3_LIMIT:g}", k3)
            all_outside = objective.support and record["support_outside_tokens"] >= record["loss_tokens"]
            policy, penalty = 0.0 if all_outside else -record["advantage"], objective.kl * k3
            tolerance = TOLERANCE * weight * (abs(policy) + abs(penalty))
            found.field(record, "loss", weight * (policy + penalty), tolerance)
    # The objective nearly cancels, so its tolerance comes from the size of its terms.
    terms = [record["loss"] for record in case.records]
    found.field(case.turn, "training.objective_loss", math.fsum(terms), TOLERANCE * math.fsum(map(abs, terms)))
    return "each row's loss follows from its advantage and its k3, and they sum to the objective"


@check("training.plan")
def plan(found: Findings, case: TurnInputs) -> str:
    stated = case.turn.part("training.microbatch")
    sizes = [len(rollout.prompt) + len(rollout.output) for rollout in case.batch.rows]
    ranks = packing.pack(sizes, Packing(stated["token_budget"], stated["max_rows"], stated["world"]))
    bins = sum(map(len, ranks))
    into = None if stated.get("engine", "packed-dp-v83") == "packed-dp-v83" else found.doubts
    found.field(stated, "count", bins, into=into)
    found.field(stated, "rank_tokens", packing.rank_tokens(ranks, sizes), into=into)
    return f"the rollouts pack into {count(bins, 'bin')} with the stated load on each rank"


@check("training.totals")
def totals(found: Findings, case: TurnInputs) -> str:
    turn, rows, training = case.turn, case.rows, case.turn.part("training")
    outcomes, tokens = Counter(row.outcome for row in rows), sum(row.length for row in rows)
    found.field(training, "trained_rollouts", len(rows))
    found.field(training, "group_count", len(case.groups()))
    found.field(training, "sampled_tokens", tokens)
    repeated = {
        "training.trained_tokens": tokens,
        "training.unresolved_trained_rollouts": outcomes["unresolved"],
        "turn.tasks": len(case.groups()),
        "turn.rollouts": len(rows),
        "turn.capped_rollouts": sum(row.capped for row in rows),
        "dispatch.header.selected_task_count": len(case.groups()),
        "dispatch.header.selected_rollout_count": len(rows),
        **{f"training.outcome_counts.{name}": outcomes[name] for name in ("correct", "wrong", "unresolved")},
    }
    # rollout_count is 8 x groups even when groups are uneven, so it means something only in a native turn.
    for path, expected in (repeated | ({} if turn.is_free_file else {"training.rollout_count": len(rows)})).items():
        found.optional(turn, path, expected)
    if not turn.is_withheld:
        _record_totals(found, training, case.records)
    return f"{count(len(rows), 'rollout')} and {count(tokens, 'token')}, as reported"


def _record_totals(found: Findings, training: Document, records: list[Document]) -> None:
    kept = sum(record["loss_tokens"] for record in records)
    found.field(training, "loss_tokens", kept)
    found.optional(training, "derailed_rollouts", sum(record.get("derail_index") is not None for record in records))
    found.optional(training, "support_renorm.loss_tokens", kept)
    outside = sum(record.get("support_outside_tokens", 0) for record in records)
    found.optional(training, "support_renorm.outside_tokens", outside)


@check("training.step")
def step_figures(found: Findings, case: TurnInputs) -> str:
    sgd, optimizer, rule = case.turn.sgd, case.turn.part("training.optimizer"), case.recipe().update
    if rule.miner is None and not any(name.startswith("miner.") for name in case.values):
        for path, value in (("lr", rule.lr), ("eps", rule.eps), ("weight_decay", rule.weight_decay)):
            found.optional(optimizer, path, value)
    if rule.miner is None:
        raw = sgd["raw_update_norm"]
        scale = min(1.0, rule.norm_cap / raw) if raw > 0 else 1.0
        found.optional(sgd, "cap_scale", scale, TOLERANCE)
        found.optional(sgd, "cap_fired", scale < 1)
    found.optional(optimizer, "projected_changed_elements", sgd["projected_changed_elements"])
    if sgd["weight_norm_live"] > 0:
        ratio = sgd["update_norm_bf16"] / sgd["weight_norm_live"]
        found.optional(sgd, "update_rel_bf16", ratio, TOLERANCE * abs(ratio))
    if case.turn["training.preclip_gradient_norm"] == 0:
        found.warnings.append("the gradient's norm is 0: the batch taught nothing")
    return "the optimizer's figures agree with each other"
