"""The publisher's trainer: transformers and autograd, one rollout at a time. It shares no maths with the product."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from simulator.batches import Reply, Task
from simulator.models import load_with_transformers
from simulator.wire import Json

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Rules:
    step: str = "sign"
    """sign, master or direction."""
    lr: float = 5e-7
    tensor_cap: float = 2e-5
    norm_cap: float = 1.0
    max_gradient_norm: float = 1.0
    freeze: tuple[str, ...] = ()
    loss_scale: float = 0.5
    kl: float = 0.02
    cap: int = 64
    overlong_start: int = 48
    derail: tuple[int, float, int] = (8, -3.0, 16)
    """The window, the threshold and the tail."""
    support: tuple[float, int, float] | None = None
    """The temperature, top-k and top-p."""
    miner: Mapping[str, Any] = field(default_factory=dict)

    @property
    def applied_kl(self) -> float:
        return self.miner.get("kl", self.kl)


@dataclass(frozen=True)
class Row:
    task: Task
    reply: Reply
    reward: float
    advantage: float
    weight: float


def rows_of(tasks: list[Task], rules: Rules) -> list[Row]:
    lengths, rows = [len(reply.tokens) for task in tasks for reply in task.replies], []
    for task in tasks:
        over = [
            (len(reply.tokens) - rules.overlong_start) / (rules.cap - rules.overlong_start) for reply in task.replies
        ]
        rewards = [reply.score - 0.5 * min(max(x, 0), 1) for reply, x in zip(task.replies, over, strict=True)]
        centred, how = torch.tensor(rewards, dtype=torch.float32), rules.miner.get("adv_center", "mean")
        if len(rewards) > 1 and how != "none":
            centred = (centred - centred.mean()) / (centred.std() + 1e-6 if how == "group_norm" else 1)
        if rules.miner.get("adv_clip") is not None:
            centred = centred.clamp(-rules.miner["adv_clip"], rules.miner["adv_clip"])
        for reply, reward, advantage in zip(task.replies, rewards, centred.tolist(), strict=True):
            by_tokens = rules.miner.get("loss_agg") == "token_mean"
            share = len(reply.tokens) / sum(lengths) if by_tokens else 1 / len(lengths)
            rows.append(Row(task, reply, reward, advantage, rules.loss_scale * share))
    return rows


class Trainer:
    def __init__(self, head: Path, reference: Path, tasks: list[Task], rules: Rules, precision: str = "fp32") -> None:
        self.head, self.reference, self.tasks, self.rules, self.precision = head, reference, tasks, rules, precision
        self.rows = rows_of(tasks, rules)

    @cached_property
    def models(self) -> tuple[Any, dict[str, Any], Any]:
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        return *load_with_transformers(self.head, dtype), load_with_transformers(self.reference, dtype)[0]

    @cached_property
    def honest(self) -> tuple[list[Json], Tensors]:
        """Each row's record, and the batch's gradient."""
        return self.run(self.rows)

    def run(self, rows: list[Row], kl: float | None = None) -> tuple[list[Json], Tensors]:
        model, parameters, _ = self.models
        records, total = [], {name: torch.zeros(each.shape) for name, each in parameters.items()}
        for row in rows:
            model.zero_grad()
            loss, record = self._loss(row, self.rules.applied_kl if kl is None else kl)
            loss.backward()
            records.append(record | {"loss": loss.item()})
            for name, parameter in parameters.items():
                total[name] += parameter.grad
        return records, total

    def _loss(self, row: Row, kl: float) -> tuple[Tensor, Json]:
        def scored(model: Any) -> tuple[Tensor, Tensor]:
            logits = model(ids[None, :-1], use_cache=False).logits[0, len(row.task.prompt) - 1 :].float()
            return logits, logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]

        ids, targets = torch.tensor(row.task.prompt + row.reply.tokens), torch.tensor(row.reply.tokens)
        logits, logp = scored(self.models[0])
        (window, threshold, tail), cut = self.rules.derail, None
        if row.reply.capped and row.advantage < 0:
            ends = range(window - 1, len(logp))
            cut = next((e for e in ends if logp[e - window + 1 : e + 1].double().mean() < threshold), None)
        kept = len(logp) if cut is None else min(len(logp), cut + 1 + tail)
        policy = logp = logp[:kept]
        record: Json = {"loss_tokens": kept, "derail_index": cut, "actor_logprob_mean": logp.mean().item()}
        if self.rules.support:
            temperature, top_k, top_p = self.rules.support
            top, top_ids = (logits[:kept] / temperature).topk(top_k)
            allowed = top.softmax(-1).cumsum(-1) - top.softmax(-1) < top_p
            policy = top.masked_fill(~allowed, -torch.inf).log_softmax(-1)[allowed & (top_ids == targets[:kept, None])]
            mean = policy.mean().item() if len(policy) else None
            record |= {"support_outside_tokens": kept - len(policy), "support_logq_mean": mean}
        loss, record["k3_kl_mean"] = (
            (-row.advantage * (policy - policy.detach()).exp()).sum() / max(len(policy), 1),
            None,
        )
        if kl:
            with torch.no_grad():
                reference = scored(self.models[2])[1][:kept]
            gap = (reference - logp).clamp(-20, 20)
            k3 = (gap.exp() - gap - 1).clamp(-10, 10).mean()
            loss, record["k3_kl_mean"] = loss + kl * k3, k3.item()
        return row.weight * loss, record
