"""Ways for a trainer to cheat. The publisher then reports honest rows, and true hashes and counts of what it made."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from simulator.batches import Task
from simulator.optimizer import length
from simulator.trainer import Rules, Tensors, Trainer, rows_of


@dataclass(frozen=True)
class Lie:
    gradient: Callable[[Trainer], Tensors] = lambda trainer: trainer.honest[1]
    rules: Callable[[Rules], Rules] = lambda rules: rules
    edit: Callable[[Tensors, Tensors], Tensors] = lambda old, new: new
    """From all tensors before and after the step, in fp32, to those that are published."""
    hides_norm: bool = True


HONEST = Lie()
NO_STEP = Lie(edit=lambda old, new: old)
KL_LEFT_OUT = Lie(gradient=lambda trainer: trainer.run(trainer.rows, kl=0.0)[1])


def _plus(trainer: Trainer, extra: Tensors, times: float) -> Tensors:
    return {name: gradient + times * extra[name] for name, gradient in trainer.honest[1].items()}


def reweighted(row: int, weight: float) -> Lie:
    return Lie(gradient=lambda trainer: _plus(trainer, trainer.run([trainer.rows[row]])[1], weight - 1))


def another_batch(tasks: list[Task]) -> Lie:
    return Lie(gradient=lambda trainer: trainer.run(rows_of(tasks, trainer.rules))[1])


def hidden_rollouts(task: Task, number: int) -> Lie:
    def gradient(trainer: Trainer) -> Tensors:
        rows = [replace(row, weight=trainer.rows[0].weight) for row in rows_of([task], trainer.rules)[:number]]
        return _plus(trainer, trainer.run(rows)[1], 1.0)

    return Lie(gradient=gradient)


def wrong_rate(factor: float) -> Lie:
    return Lie(rules=lambda rules: replace(rules, lr=rules.lr * factor, tensor_cap=rules.tensor_cap * factor))


def chosen_at_will(share: float, seed: int = 0) -> Lie:
    def gradient(trainer: Trainer) -> Tensors:
        rng = torch.Generator().manual_seed(seed)
        flips = {name: torch.rand(g.shape, generator=rng) < share / 2 for name, g in trainer.honest[1].items()}
        return {name: torch.where(flips[name], -g, g) for name, g in trainer.honest[1].items()}

    return Lie(gradient=gradient)


def reversed_tensor(part: str) -> Lie:
    return Lie(gradient=lambda trainer: {name: -g if part in name else g for name, g in trainer.honest[1].items()})


def planted(part: str) -> Lie:
    """The largest weight of the first tensor with this in its name goes up by one bf16 step."""

    def edit(old: Tensors, new: Tensors) -> Tensors:
        name = next(name for name in sorted(new) if part in name)
        tensor, at = new[name].clone(), new[name].argmax()
        tensor.view(-1)[at] = (tensor.view(-1)[at].bfloat16().view(torch.int16) + 1).view(torch.bfloat16).float()
        return new | {name: tensor}

    return Lie(edit=edit)


def noisy(cosine: float, *, by_tensor: bool, seed: int = 0) -> Lie:
    """Not a lie: an honest trainer with noise, of one size everywhere or in proportion to each tensor's gradient."""

    def gradient(trainer: Trainer) -> Tensors:
        rng, honest, ratio = torch.Generator().manual_seed(seed), trainer.honest[1], math.sqrt(1 / cosine**2 - 1)
        overall = math.hypot(*map(length, honest.values())) / math.sqrt(sum(g.numel() for g in honest.values()))
        sizes = {name: length(g) / math.sqrt(g.numel()) if by_tensor else overall for name, g in honest.items()}
        return {name: g + ratio * sizes[name] * torch.randn(g.shape, generator=rng) for name, g in honest.items()}

    return Lie(gradient=gradient, hides_norm=False)
