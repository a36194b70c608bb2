"""A kept batch as the trainer's rows: each one's advantage, its target, and whether it is run at all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from replay.publishers.affine_lora.batch.settings import KeptBatch, StageSettings
from replay.publishers.affine_lora.batch.tokens import Reading
from replay.publishers.affine_lora.params import Params


def advantages(rewards: Sequence[float], group_size: int) -> list[float]:
    """Each reward less the mean of its run. With a size of 0, the whole group is one run."""
    size = group_size or len(rewards)
    runs = [rewards[start : start + size] for start in range(0, len(rewards), size)]
    return [reward - math.fsum(run) / len(run) for run in runs for reward in run]


@dataclass(frozen=True, slots=True)
class Target:
    """What is trained on, of an output."""

    room: int
    output_tokens: int

    @classmethod
    def of(cls, prompt_tokens: int, output_tokens: int, most_output: int, most_context: int) -> "Target":
        return cls(min(most_output, most_context - prompt_tokens), output_tokens)

    @property
    def is_dropped(self) -> bool:
        return self.output_tokens == 0 or self.room < 1

    @property
    def tokens(self) -> int:
        """One shorter than its room gets the end token."""
        return 0 if self.is_dropped else min(self.output_tokens + 1, self.room)

    @property
    def is_capped(self) -> bool:
        return not self.is_dropped and self.output_tokens >= self.room

    @property
    def is_truncated(self) -> bool:
        return not self.is_dropped and self.output_tokens > self.room


@dataclass(frozen=True, slots=True)
class Row:
    where: str
    prompt_tokens: int
    reasoning_tokens: int
    target: Target
    advantage: float | None
    """None for an SFT row."""
    is_active: bool


@dataclass(frozen=True)
class StageRows:
    where: str
    settings: StageSettings
    rows: list[Row]

    @property
    def active(self) -> list[Row]:
        return [row for row in self.rows if row.is_active]

    @property
    def updates(self) -> int:
        return self.settings.steps * min(self.settings.minibatches, len(self.active))


def rows_of(batch: KeptBatch, reading: Reading, params: Params) -> list[StageRows]:
    limits = params["recipe.train_max_output_tokens"], params["recipe.train_max_context_tokens"]
    prompts, counts = iter(reading.prompts), zip(reading.outputs, reading.reasonings, strict=True)
    stages = []
    for stage in batch.stages:
        rows = []
        for group in stage.groups:
            prompt_tokens = next(prompts)
            gains = [None] if group.rewards is None else advantages(group.rewards, stage.settings.group_size)
            for place, advantage in enumerate(gains):
                output_tokens, reasoning_tokens = next(counts)
                target = Target.of(prompt_tokens, output_tokens, *limits)
                has_signal = stage.settings.sft_weight > 0 if advantage is None else advantage != 0
                is_active = has_signal and not target.is_dropped
                rows.append(Row(group.where_is(place), prompt_tokens, reasoning_tokens, target, advantage, is_active))
        stages.append(StageRows(stage.where, stage.settings, rows))
    return stages


def cost(stages: Sequence[StageRows], *, is_staged: bool) -> int:
    """In tokens times passes. In a staged batch, a GRPO row also pays for its pre-pass."""
    total = 0
    for stage in stages:
        for row in stage.active:
            passes = stage.settings.steps
            if is_staged and row.advantage is not None:
                passes += 1
            total += passes * (row.prompt_tokens + row.target.tokens)
    return total
