"""The trainer's report: the `training` block of a turn."""

import math
from collections import Counter

from simulator.dispatch import CONTRACT, nested
from simulator.trainer import Rules, Trainer
from simulator.wire import Json, named

VERSIONS = {
    "sign": "v833-fresh-adam-v1",
    "master": "v833f-fresh-adam-fp32-master-v1",
    "direction": "v833i-normgrad-fp32-master-v1",
}
BUDGET, RANKS = 256, 2


def loss_settings(rules: Rules, reference_id: str) -> Json:
    return {
        "kl_coefficient": rules.kl,
        "kl_reference_checkpoint": reference_id,
        "clip_ratio": 0.2,
        "dual_clip": 3.0,
        "overlong_soft_start": rules.overlong_start,
        "overlong_max_tokens": rules.cap,
        "overlong_penalty": 0.5,
        **dict(zip(("derail_window", "derail_threshold", "derail_tail"), rules.derail, strict=True)),
        "derail_mask": True,
    }


def _microbatch(sizes: list[int]) -> Json:
    bins: list[int] = []
    for size in sorted(sizes, reverse=True):
        at = next((at for at, total in enumerate(bins) if total + size <= BUDGET), len(bins))
        bins[at : at + 1] = [sum(bins[at : at + 1]) + size]
    loads = [0] * RANKS
    for total in sorted(bins, reverse=True):
        loads[loads.index(min(loads))] += total
    return {"token_budget": BUDGET, "max_rows": 256, "world": RANKS, "count": len(bins), "rank_tokens": loads}


def training(trainer: Trainer, groups: list[Json], reference_id: str, figures: Json) -> Json:
    rules = trainer.rules
    given = [{"task_id": group["task_id"]} | row for group in groups for row in group["trajectories"]]
    records = [
        stated | record | {"tokens": len(row.reply.tokens), "reward": row.reward, "advantage": row.advantage}
        for stated, record, row in zip(given, trainer.honest[0], trainer.rows, strict=True)
    ]
    sgd = figures["sgd"] | {
        "version": VERSIONS[rules.step],
        "sgd_lr": rules.lr,
        "adam_eps": 1e-8,
        "weight_decay": 0.01,
        "sgd_tensor_rel_cap": rules.tensor_cap,
        "sgd_update_norm_cap": rules.norm_cap,
        "sgd_freeze": rules.freeze,
    }
    # The rate and aggregation here are stale, as they are in the real run.
    stale = {"learning_rate": 3e-3, "loss_agg_mode": "token-sum", "max_gradient_norm": rules.max_gradient_norm}
    block = {
        "config": {"settings": loss_settings(rules, reference_id) | stale},
        "loss_aggregation": {"loss_agg_mode": "seq-mean-token-mean", "loss_scale": rules.loss_scale},
        "input": {"contract_sha256": named(CONTRACT)},
        "optimizer": {"sgd": sgd},
        "trajectories": records,
        "admitted_groups": [{key: group[key] for key in ("task_id", "admission_sha256")} for group in groups],
        "input_documents_sha256": [named(group) for group in groups],
        "data_sha256": named(groups),
        "objective_loss": math.fsum(record["loss"] for record in records),
        "preclip_gradient_norm": figures["norm"],
        "group_count": len(groups),
        "trained_rollouts": len(records),
        "sampled_tokens": sum(record["tokens"] for record in records),
        "loss_tokens": sum(record["loss_tokens"] for record in records),
        "outcome_counts": Counter(record["outcome"] for record in records),
        "microbatch": _microbatch([len(row.task.prompt) + len(row.reply.tokens) for row in trainer.rows]),
    }
    if rules.support:
        block["support_renorm"] = {"settings": dict(zip(("temperature", "top_k", "top_p"), rules.support, strict=True))}
    if rules.miner:
        block["train_params"] = nested(rules.miner) | {"kl_applied": rules.applied_kl, "step": figures["miner"]}
    return block
