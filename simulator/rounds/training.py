"""LoRA training, on transformers' model and peft's layers.

Shapes: T target tokens, V vocabulary, K the top of it, R rank, I and O a module's inputs and outputs.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from simulator.rounds.arithmetic import FP32, Arithmetic
from simulator.rounds.ids import generator
from simulator.rounds.jobs import Job, Objective, Stage
from simulator.rounds.network import Factors, Network, network_of


@dataclass(frozen=True)
class Update:
    loss: float
    grad_norm: float
    tokens: int


@dataclass(frozen=True)
class Trained:
    """`updates` has a list for each stage, and `tokens` the sum of K over each stage's active rows."""

    factors: Factors
    updates: list[list[Update]]
    tokens: list[int]
    norm_before_cap: float


_trained: dict[tuple[str, Job, Arithmetic], Trained] = {}


def _log_p(logits_TV: Tensor, targets_T: Tensor) -> Tensor:
    return logits_TV.log_softmax(-1).gather(1, targets_T[:, None])[:, 0]


def support_log_q(logits_TV: Tensor, targets_T: Tensor, rules: Objective, temperature: float) -> tuple[Tensor, Tensor]:
    """Each target's log probability within the sampling support, and whether it is in the support."""
    top_TK, tokens_TK = logits_TV.topk(min(rules.support_top_k, logits_TV.shape[1]))
    scaled_TK = top_TK / temperature
    chances_TK = scaled_TK.detach().softmax(-1)
    kept_TK = chances_TK.cumsum(-1) - chances_TK < rules.support_top_p
    log_total_T = scaled_TK.masked_fill(~kept_TK, -math.inf).logsumexp(-1)
    log_q_T = logits_TV.gather(1, targets_T[:, None])[:, 0] / temperature - log_total_T
    return log_q_T, (kept_TK & (tokens_TK == targets_T[:, None])).any(-1)


def derail_length(log_p: list[float], rules: Objective) -> int:
    """How many tokens stay in the mask of a capped row with a negative advantage."""
    for end in range(rules.derail_window, len(log_p) + 1):
        if math.fsum(log_p[end - rules.derail_window : end]) / rules.derail_window < rules.derail_threshold:
            return min(len(log_p), end + rules.derail_tail)
    return len(log_p)


def surrogate(ratio_T: Tensor, advantage: float, rules: Objective) -> Tensor:
    clipped_T = ratio_T.clamp(1 - rules.ppo_clip, 1 + rules.ppo_clip)
    loss_T = torch.maximum(-advantage * ratio_T, -advantage * clipped_T)
    return loss_T.clamp(max=-rules.dual_clip * advantage) if advantage < 0 else loss_T


class _StageTrainer:
    """One stage: its pre-pass, then its updates with a fresh Adam."""

    def __init__(self, network: Network, factors: Factors, stage: Stage, rules: Objective) -> None:
        self._network = network
        self._noise_rng = torch.Generator().manual_seed(generator(stage.seed, "noise").getrandbits(63))
        self._stage = stage
        self._rules = rules
        self._weights = [factor for pair in factors.values() for factor in pair]
        self._adam = torch.optim.Adam(self._weights, lr=stage.settings.lora_lr, eps=stage.settings.adam_eps)
        self._old: dict[int, tuple[Tensor, Tensor]] = {}
        self.tokens = {index: self._pre_pass(index) for index in stage.active_rows() + stage.hidden_rows()}

    @torch.no_grad()
    def _pre_pass(self, index: int) -> int:
        row = self._stage.rows[index]
        if row.advantage is None:
            return len(row.target)
        logits_TV = self._network.logits(row.prompt, row.target)
        targets_T = torch.tensor(row.target)
        old_T, mask_T = support_log_q(logits_TV, targets_T, self._rules, self._stage.settings.sample_temperature)
        if row.capped and row.advantage < 0:
            mask_T[derail_length(_log_p(logits_TV, targets_T).tolist(), self._rules) :] = False
        self._old[index] = (old_T, mask_T)
        return int(mask_T.sum())

    def _row_loss(self, index: int) -> Tensor:
        row = self._stage.rows[index]
        settings = self._stage.settings
        logits_TV = self._network.logits(row.prompt, row.target)
        targets_T = torch.tensor(row.target)
        if row.advantage is None:
            return -settings.sft_weight * _log_p(logits_TV, targets_T).mean()
        old_T, mask_T = self._old[index]
        log_q_T, supported_T = support_log_q(logits_TV, targets_T, self._rules, settings.sample_temperature)
        ratio = (log_q_T - old_T)[mask_T & supported_T].exp()
        return surrogate(ratio, row.advantage, self._rules).sum() / self.tokens[index]

    def _add_noise(self, strength: float) -> None:
        for weight in self._weights:
            assert weight.grad is not None
            size = weight.grad.square().mean().sqrt()
            weight.grad += strength * size * torch.randn(weight.shape, generator=self._noise_rng)

    def backward(self, hand: list[int]) -> float | None:
        """Leave the rows' gradient on the factors and return their loss, or None if no row has a token to train."""
        rows = self._stage.rows
        live = [index for index in hand if self.tokens[index] and not rows[index].muted]
        if not live:
            return None
        self._adam.zero_grad()
        total = 0.0
        for index in live:
            loss = self._row_loss(index) / len(hand)
            loss.backward()
            total += loss.item()
        if strength := self._network.arithmetic.gradient_noise:
            self._add_noise(strength)
        return total

    def update(self, hand: list[int]) -> Update:
        loss = self.backward(hand)
        if loss is None:
            return Update(0.0, 0.0, 0)
        norm = torch.nn.utils.clip_grad_norm_(self._weights, self._rules.max_grad_norm)
        self._adam.step()
        return Update(loss, norm.item(), sum(self.tokens[index] for index in hand))


def step_norm(factors: Factors, scale: float) -> float:
    """The size of the whole change that the adapter makes."""
    squares = [((b_OR.T @ b_OR) * (a_RI @ a_RI.T)).sum().item() for a_RI, b_OR in factors.values()]
    return scale * math.sqrt(sum(squares))


def _train(network: Network, job: Job) -> Trained:
    scale = job.alpha / job.rank
    updates = []
    tokens = []
    with network.adapted(job) as factors, torch.enable_grad():
        for stage in job.stages:
            trainer = _StageTrainer(network, factors, stage, job.objective)
            updates.append([trainer.update(hand) for hand in stage.updates()])
            tokens.append(sum(trainer.tokens.values()))
    factors = {name: (a_RI.detach(), b_OR.detach()) for name, (a_RI, b_OR) in factors.items()}
    norm = step_norm(factors, scale)
    if job.norm_cap is not None and norm > job.norm_cap:
        factors = {name: (a_RI, b_OR * (job.norm_cap / norm)) for name, (a_RI, b_OR) in factors.items()}
    return Trained(factors, updates, tokens, norm)


def train(head_folder: Path, base_hash: str, job: Job, arithmetic: Arithmetic = FP32) -> Trained:
    """Run the job on the head. The result is kept for the process, so callers must not change its tensors."""
    key = (base_hash, job, arithmetic)
    if key not in _trained:
        _trained[key] = _train(network_of(head_folder, base_hash, arithmetic), job)
    return _trained[key]


def first_gradient(network: Network, job: Job) -> Tensor:
    """The gradient of the job's first update, over every B, as one vector. That of each A is zero."""
    stage = job.stages[0]
    first = replace(stage, rows=tuple(stage.rows[index] for index in next(stage.updates())), hidden=0)
    with network.adapted(job) as factors, torch.enable_grad():
        _StageTrainer(network, factors, first, job.objective).backward(first.active_rows())
    return torch.cat([b_OR.grad.flatten() for _, b_OR in factors.values() if b_OR.grad is not None])
