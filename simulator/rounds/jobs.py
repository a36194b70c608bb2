"""A batch read as the trainer reads it: settings, seeds, rows and the order of updates."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from simulator.rounds.ids import hash_number
from simulator.rounds.params import SYSTEM_TEXT, TARGET_CHOICES
from simulator.rounds.texts import END_OF_TURN, encode
from simulator.wire import Json, hashed

ABSENT_SETTINGS = {"adam_eps": 1e-8, "minibatches": 1, "sft_weight": 1.0}


@dataclass(frozen=True)
class Settings:
    """What a stage may choose."""

    lora_lr: float
    adam_eps: float
    steps: int
    minibatches: int
    group_size: int
    sample_temperature: float
    sft_weight: float


@dataclass(frozen=True)
class Objective:
    """What the recipe fixes."""

    max_grad_norm: float
    ppo_clip: float
    dual_clip: float
    support_top_k: int
    support_top_p: float
    derail_window: int
    derail_threshold: float
    derail_tail: int


@dataclass(frozen=True)
class Row:
    """An SFT row has no advantage or reward. A `muted` row keeps its place and gives no gradient, which is a lie."""

    prompt: tuple[int, ...]
    target: tuple[int, ...]
    advantage: float | None
    capped: bool
    truncated: bool
    reward: float | None = None
    muted: bool = False


@dataclass(frozen=True)
class Stage:
    """The last `hidden` rows are in no batch file and are dealt apart from the shuffle, which is a lie."""

    seed: int
    settings: Settings
    rows: tuple[Row, ...]
    hidden: int = 0

    def hidden_rows(self) -> list[int]:
        return list(range(len(self.rows) - self.hidden, len(self.rows)))

    def active_rows(self) -> list[int]:
        """Longest first, ties in row order."""
        sft_counts = self.settings.sft_weight > 0
        listed = self.rows[: len(self.rows) - self.hidden]
        active = [index for index, row in enumerate(listed) if (sft_counts if row.advantage is None else row.advantage)]
        return self._longest_first(active)

    def _longest_first(self, indices: list[int]) -> list[int]:
        return sorted(indices, key=lambda index: -len(self.rows[index].target))

    def updates(self) -> Iterator[list[int]]:
        """The rows of each update, longest first."""
        rng = random.Random(self.seed)
        for _ in range(self.settings.steps):
            deck = self.active_rows()
            rng.shuffle(deck)
            hands = min(self.settings.minibatches, len(deck))
            for hand in range(hands):
                yield self._longest_first(deck[hand::hands] + self.hidden_rows()[hand::hands])


@dataclass(frozen=True)
class Job:
    """All that training depends on, but for the head. `staged` marks a v4 batch."""

    seed: int
    rank: int
    alpha: float
    targets: tuple[str, ...]
    norm_cap: float | None
    objective: Objective
    stages: tuple[Stage, ...]
    staged: bool

    def cost(self) -> int:
        """The token steps that admission charges."""
        total = 0
        for stage in self.stages:
            for row in (stage.rows[index] for index in stage.active_rows()):
                passes = stage.settings.steps
                if self.staged and row.advantage is not None:
                    passes += 1
                total += passes * (len(row.prompt) + len(row.target))
        return total


def job_seed(params: Json, round_seed: str, batch_sha256: str) -> int:
    text = f"{round_seed}|train"
    if params.get("train_seed_scope", "batch") == "batch":
        text += f"|{batch_sha256}"
    return hash_number(text) >> 193


def stage_seed(seed: int, index: int) -> int:
    return int(hashed(f"{seed}|stage|{index}")[:16], 16)


def advantages(rewards: list[float], group_size: int) -> list[float]:
    size = group_size or len(rewards)
    runs = [rewards[start : start + size] for start in range(0, len(rewards), size)]
    return [reward - math.fsum(run) / len(run) for run in runs for reward in run]


def prompt_text(prompt: str) -> str:
    problem = prompt.removeprefix(SYSTEM_TEXT + "\n\n")
    return f"<|im_start|>system\n{SYSTEM_TEXT}<|im_end|><|im_start|>user\n{problem}<|im_end|><|im_start|>assistant\n"


def _row(recipe: Json, prompt: str, output: str, tokenizer: Any) -> Row:
    """As an SFT row."""
    prompt_ids = encode(prompt_text(prompt), tokenizer)
    output_ids = encode(output, tokenizer)
    room = min(recipe["train_max_output_tokens"], recipe["train_max_context_tokens"] - len(prompt_ids))
    if room < 1:
        raise ValueError("the recipe leaves no room for an output, and dropped rows are not simulated")
    if len(output_ids) < room:
        return Row(prompt_ids, output_ids + encode(END_OF_TURN, tokenizer), None, capped=False, truncated=False)
    return Row(prompt_ids, output_ids[:room], None, capped=True, truncated=len(output_ids) > room)


def _typed_fields(kind: Any, values: Json) -> Json:
    """The values that a dataclass has fields for, each cast to its field's type."""
    casts: Json = {field.name: field.type for field in fields(kind)}
    return {name: cast(values[name]) for name, cast in casts.items()}


def _stage(values: Json, content: Json, seed: int, tokenizer: Any) -> Stage:
    settings = Settings(**_typed_fields(Settings, values | content.get("train", {})))
    rows = []
    for group in content.get("groups", []):
        rewards = [rollout["reward"] for rollout in group["rollouts"]]
        for rollout, advantage in zip(group["rollouts"], advantages(rewards, settings.group_size), strict=True):
            row = _row(values, group["prompt"], rollout["output"], tokenizer)
            rows.append(replace(row, advantage=advantage, reward=rollout["reward"]))
    rows += [_row(values, item["prompt"], item["output"], tokenizer) for item in content.get("sft", [])]
    return Stage(seed, settings, tuple(rows))


def read_job(batch: Json, recipe: Json, seed: int, tokenizer: Any = None) -> Job:
    values = ABSENT_SETTINGS | recipe | batch.get("train", {})
    staged = "stages" in batch
    if staged:
        stages = [
            _stage(values, content, stage_seed(seed, index), tokenizer) for index, content in enumerate(batch["stages"])
        ]
    else:
        stages = [_stage(values, batch, seed, tokenizer)]
    cap = values.get("global_norm_cap")
    return Job(
        seed=seed,
        rank=values["rank"],
        alpha=float(values["alpha"]),
        targets=tuple(name for name in TARGET_CHOICES if name in values["target_modules"]),
        norm_cap=None if cap is None else float(cap),
        objective=Objective(**_typed_fields(Objective, values)),
        stages=tuple(stages),
        staged=staged,
    )
