"""LoRA training in fp32, on transformers' own model.

Shapes: T target tokens, V vocabulary, R rank, I and O a module's inputs and outputs.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from simulator.models import load_with_transformers
from simulator.rounds.jobs import Job, Objective, Row, Stage

# For each module, named as in the checkpoint: A [R, I] and B [O, R].
Factors = dict[str, tuple[Tensor, Tensor]]
# The same sums as transformers' 64, in about half the time on rows this short.
DELTA_RULE_CHUNK = 16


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


_models: dict[str, tuple[Any, dict[str, Any]]] = {}
_trained: dict[tuple[str, Job], Trained] = {}


def _load(folder: Path) -> tuple[Any, dict[str, Any]]:
    """The frozen model, and its text modules by their names in the checkpoint, in transformers' order."""
    model, parameters = load_with_transformers(folder, torch.float32)
    model.requires_grad_(False)
    names = {id(parameter): name.removesuffix(".weight") for name, parameter in parameters.items()}
    linears = {}
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and id(module.weight) in names:
            linears[names[id(module.weight)]] = module
        elif hasattr(module, "chunk_gated_delta_rule"):
            module.chunk_gated_delta_rule = partial(module.chunk_gated_delta_rule, chunk_size=DELTA_RULE_CHUNK)
    return model, linears


def _seeded_start(linears: dict[str, Any], job: Job) -> Factors:
    rng = torch.Generator().manual_seed(job.seed)
    factors = {}
    for name, linear in linears.items():
        if name.rpartition(".")[2] in job.targets:
            bound = 1 / math.sqrt(linear.in_features)
            a_RI = (torch.rand(job.rank, linear.in_features, generator=rng) * 2 - 1) * bound
            b_OR = torch.zeros(linear.out_features, job.rank)
            factors[name] = (a_RI.requires_grad_(), b_OR.requires_grad_())
    return factors


@contextmanager
def _attached(linears: dict[str, Any], factors: Factors, scale: float) -> Iterator[None]:
    def add_adapter(a_RI: Tensor, b_OR: Tensor, _: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + (inputs[0] @ a_RI.T @ b_OR.T) * scale

    with ExitStack() as hooks:
        for name, pair in factors.items():
            hooks.enter_context(linears[name].register_forward_hook(partial(add_adapter, *pair)))
        yield


def _logits(model: Any, row: Row) -> Tensor:
    tokens = torch.tensor([row.prompt + row.target[:-1]])
    return model(input_ids=tokens, use_cache=False, logits_to_keep=len(row.target)).logits[0]


def _log_p(logits_TV: Tensor, targets_T: Tensor) -> Tensor:
    return logits_TV.log_softmax(-1).gather(1, targets_T[:, None])[:, 0]


def support_log_q(logits_TV: Tensor, targets_T: Tensor, rules: Objective, temperature: float) -> tuple[Tensor, Tensor]:
    """Each target's log probability within the sampling support, and whether it is in the support."""
    scaled_TV = logits_TV / temperature
    top, indices = scaled_TV.detach().topk(min(rules.support_top_k, scaled_TV.shape[1]))
    chances = top.softmax(-1)
    kept = chances.cumsum(-1) - chances < rules.support_top_p
    kept_TV = torch.zeros_like(scaled_TV, dtype=torch.bool).scatter(1, indices, kept)
    log_total_T = scaled_TV.masked_fill(~kept_TV, -math.inf).logsumexp(-1)
    return scaled_TV.gather(1, targets_T[:, None])[:, 0] - log_total_T, kept_TV.gather(1, targets_T[:, None])[:, 0]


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

    def __init__(self, model: Any, factors: Factors, stage: Stage, rules: Objective) -> None:
        self._model = model
        self._stage = stage
        self._rules = rules
        self._weights = [factor for pair in factors.values() for factor in pair]
        self._adam = torch.optim.Adam(self._weights, lr=stage.settings.lora_lr, eps=stage.settings.adam_eps)
        self._old: dict[int, tuple[Tensor, Tensor]] = {}
        self.tokens = {index: self._pre_pass(index) for index in stage.active_rows()}

    @torch.no_grad()
    def _pre_pass(self, index: int) -> int:
        row = self._stage.rows[index]
        if row.advantage is None:
            return len(row.target)
        logits_TV = _logits(self._model, row)
        targets_T = torch.tensor(row.target)
        old_T, mask_T = support_log_q(logits_TV, targets_T, self._rules, self._stage.settings.sample_temperature)
        if row.capped and row.advantage < 0:
            mask_T[derail_length(_log_p(logits_TV, targets_T).tolist(), self._rules) :] = False
        self._old[index] = (old_T, mask_T)
        return int(mask_T.sum())

    def _row_loss(self, index: int) -> Tensor:
        row = self._stage.rows[index]
        settings = self._stage.settings
        logits_TV = _logits(self._model, row)
        targets_T = torch.tensor(row.target)
        if row.advantage is None:
            return -settings.sft_weight * _log_p(logits_TV, targets_T).mean()
        old_T, mask_T = self._old[index]
        log_q_T, supported_T = support_log_q(logits_TV, targets_T, self._rules, settings.sample_temperature)
        ratio = (log_q_T - old_T)[mask_T & supported_T].exp()
        return surrogate(ratio, row.advantage, self._rules).sum() / self.tokens[index]

    def update(self, hand: list[int]) -> Update:
        rows = self._stage.rows
        live = [index for index in hand if self.tokens[index] and not rows[index].muted]
        if not live:
            return Update(0.0, 0.0, 0)
        self._adam.zero_grad()
        total = 0.0
        for index in live:
            loss = self._row_loss(index) / len(hand)
            loss.backward()
            total += loss.item()
        norm = torch.nn.utils.clip_grad_norm_(self._weights, self._rules.max_grad_norm)
        self._adam.step()
        return Update(total, norm.item(), sum(self.tokens[index] for index in hand))


def step_norm(factors: Factors, scale: float) -> float:
    """The size of the whole change that the adapter makes."""
    squares = [((b_OR.T @ b_OR) * (a_RI @ a_RI.T)).sum().item() for a_RI, b_OR in factors.values()]
    return scale * math.sqrt(sum(squares))


def _train(model: Any, linears: dict[str, Any], job: Job) -> Trained:
    factors = _seeded_start(linears, job)
    scale = job.alpha / job.rank
    updates = []
    tokens = []
    with _attached(linears, factors, scale), torch.enable_grad():
        for stage in job.stages:
            trainer = _StageTrainer(model, factors, stage, job.objective)
            updates.append([trainer.update(hand) for hand in stage.updates()])
            tokens.append(sum(trainer.tokens.values()))
    factors = {name: (a_RI.detach(), b_OR.detach()) for name, (a_RI, b_OR) in factors.items()}
    norm = step_norm(factors, scale)
    if job.norm_cap is not None and norm > job.norm_cap:
        factors = {name: (a_RI, b_OR * (job.norm_cap / norm)) for name, (a_RI, b_OR) in factors.items()}
    return Trained(factors, updates, tokens, norm)


def train(head_folder: Path, base_hash: str, job: Job) -> Trained:
    """Run the job on the head. The result is kept for the process, so callers must not change its tensors."""
    if base_hash not in _models:
        _models[base_hash] = _load(head_folder)
    if (base_hash, job) not in _trained:
        _trained[base_hash, job] = _train(*_models[base_hash], job)
    return _trained[base_hash, job]
