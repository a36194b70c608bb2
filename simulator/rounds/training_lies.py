"""Ways to cheat in training or in the KL measure that, as a rule, only a replay can show.

A row is counted from 0 in file order, through all stages. Unless a lie says otherwise, each published row stays in the
update that the honest schedule gives it, which is what a careful cheat would do.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import cycle, islice

import torch

from simulator.rounds.conduct import Lie
from simulator.rounds.jobs import Job, Row, Stage, advantages
from simulator.rounds.network import Factors
from simulator.wire import Json


def _with_each_stage(job: Job, change: Callable[[Stage], Stage]) -> Job:
    return replace(job, stages=tuple(change(stage) for stage in job.stages))


def _with_rows_around(job: Job, row: int, change: Callable[[Stage, int], list[Row]]) -> Job:
    """`change` is given the stage that holds the row, and the row's index there. It returns that stage's rows."""
    stages = list(job.stages)
    index = row
    for number, stage in enumerate(stages):
        if index < len(stage.rows):
            stages[number] = replace(stage, rows=tuple(change(stage, index)))
            return replace(job, stages=tuple(stages))
        index -= len(stage.rows)
    raise ValueError(f"the batch has no row {row}")


@dataclass(frozen=True)
class RowDropped(Lie):
    """One row gives no gradient."""

    row: int = 1

    def job(self, job: Job) -> Job:
        def mute(stage: Stage, index: int) -> list[Row]:
            rows = list(stage.rows)
            rows[index] = replace(rows[index], muted=True)
            return rows

        return _with_rows_around(job, self.row, mute)


@dataclass(frozen=True)
class RewardFlipped(Lie):
    """One rollout is trained on with 1 minus its reward, which moves the advantages of its whole group.

    A row that this leaves without an advantage keeps its place in the schedule. One that gains an advantage joins it.
    """

    row: int = 1

    def job(self, job: Job) -> Job:
        def flip(stage: Stage, flipped: int) -> list[Row]:
            rows = list(stage.rows)
            rewards = {
                index: row.reward
                for index, row in enumerate(rows)
                if row.reward is not None and row.prompt == rows[flipped].prompt
            }
            if flipped not in rewards:
                raise ValueError(f"row {self.row} is an SFT row, and has no reward")
            rewards[flipped] = 1 - rewards[flipped]
            moved = advantages(list(rewards.values()), stage.settings.group_size)
            for index, advantage in zip(rewards, moved, strict=True):
                rows[index] = replace(rows[index], advantage=advantage or rows[index].advantage, muted=not advantage)
            return rows

        return _with_rows_around(job, self.row, flip)


@dataclass(frozen=True)
class HiddenRows(Lie):
    """Each stage also trains on unpublished rows, `share` times as many as its active ones, spread over its updates."""

    rows: tuple[Row, ...]
    share: float = 0.25

    def job(self, job: Job) -> Job:
        supply = cycle(row for row in self.rows if row.advantage != 0)

        def extend(stage: Stage) -> Stage:
            count = math.ceil(self.share * len(stage.active_rows()))
            return replace(stage, rows=(*stage.rows, *islice(supply, count)), hidden=count)

        return _with_each_stage(job, extend)


@dataclass(frozen=True)
class OtherRows(Lie):
    """Each active row gives way to one of these, and the schedule is theirs. An SFT row stays an SFT row."""

    rows: tuple[Row, ...]

    def job(self, job: Job) -> Job:
        supply = cycle(row for row in self.rows if row.advantage != 0)

        def exchange(stage: Stage) -> Stage:
            rows = list(stage.rows)
            for index in sorted(stage.active_rows()):
                other = next(supply)
                rows[index] = replace(other, advantage=None, reward=None) if rows[index].advantage is None else other
            return replace(stage, rows=tuple(rows))

        return _with_each_stage(job, exchange)


@dataclass(frozen=True)
class LrScaled(Lie):
    """Each stage runs at a multiple of its learning rate."""

    factor: float = 1.25

    def job(self, job: Job) -> Job:
        def scale(stage: Stage) -> Stage:
            return replace(stage, settings=replace(stage.settings, lora_lr=self.factor * stage.settings.lora_lr))

        return _with_each_stage(job, scale)


class SecondPass(Lie):
    """Each stage makes a second pass for each that the batch asks for."""

    def job(self, job: Job) -> Job:
        def double(stage: Stage) -> Stage:
            return replace(stage, settings=replace(stage.settings, steps=2 * stage.settings.steps))

        return _with_each_stage(job, double)


@dataclass(frozen=True)
class BOverwritten(Lie):
    """`rows` random rows of one B, or all of them if None, are filled with values drawn from that B itself.

    So they have the tensor's own size, and lie inside Adam's bound. `module` is the end of the module's name.
    """

    module: str = "layers.1.mlp.down_proj"
    rows: int | None = 8

    def factors(self, factors: Factors, job: Job) -> Factors:
        (name,) = (name for name in factors if name.endswith(self.module))
        a_RI, b_OR = factors[name]
        rng = torch.Generator().manual_seed(job.seed)
        chosen = torch.randperm(len(b_OR), generator=rng)[: self.rows]
        edited_OR = b_OR.clone()
        edited_OR[chosen] = b_OR.flatten()[torch.randint(b_OR.numel(), (len(chosen), job.rank), generator=rng)]
        return factors | {name: (a_RI, edited_OR)}


@dataclass(frozen=True)
class KlMisreported(Lie):
    """The measured KL is published times a factor, and the entry is judged by what is published."""

    factor: float

    def kl(self, figures: Json) -> Json:
        return figures | {key: self.factor * figures[key] for key in ("kl_tok", "kl_seq", "kl_seq_se")}
