"""A case is one head, round seed and batch. All of its trials share them, and so the auditor's replays."""

import random
from dataclasses import dataclass

from benchmarks.adapters.models import FAMILIES, OUTPUT_WORDS, PROMPT_WORDS, WORDS
from simulator.rounds.arithmetic import BF16, OTHER_BF16, Arithmetic
from simulator.rounds.params import TARGET_CHOICES
from simulator.rounds.pool import Pool
from simulator.rounds.sampling import Sampler
from simulator.rounds.weights import has_linear_attention
from simulator.wire import Json
from simulator.words import spell

FRESH = "fresh rows"
REPEATED = "several passes"
STAGED = "SFT and GRPO"
SHAPES = (FRESH, REPEATED, STAGED)
TRAIN: Json = {"rank": 16, "lora_lr": 5e-4}
GROUP = 4
PASSES = 4
# One update in this many is SFT in a staged batch.
SFT_EVERY = 4
# From this many updates on, each has half the rows.
LONG = 128


@dataclass(frozen=True)
class Case:
    """Any twelve seeds in a row give each family with each shape of batch in each rounding."""

    updates: int
    seed: int

    @property
    def name(self) -> str:
        return f"{self.updates}-updates-seed-{self.seed}"

    @property
    def run_seed(self) -> int:
        return self.updates * 10**6 + self.seed

    @property
    def family(self) -> str:
        return list(FAMILIES)[self.seed % len(FAMILIES)]

    @property
    def arithmetic(self) -> Arithmetic:
        return OTHER_BF16 if self.seed // len(FAMILIES) % 2 else BF16

    @property
    def shape(self) -> str:
        shape = SHAPES[self.seed % len(SHAPES)]
        return FRESH if shape == REPEATED and self.updates % PASSES else shape

    @property
    def rows_per_update(self) -> int:
        return 4 if self.updates < LONG else 2


def _prompts(sampler: Sampler, count: int, rng: random.Random) -> list[str]:
    prompts: dict[str, None] = {}
    while len(prompts) < count:
        prompts[spell(sampler.tokenizer, rng.sample(WORDS, PROMPT_WORDS))] = None
    return list(prompts)


def sampled_groups(sampler: Sampler, rows: int, rng: random.Random) -> list[Json]:
    sizes = [min(GROUP, rows - start) for start in range(0, rows, GROUP)]
    prompts = _prompts(sampler, len(sizes), rng)
    lengths = [[rng.randint(*OUTPUT_WORDS) for _ in range(size)] for size in sizes]
    return sampler.groups(dict(zip(prompts, lengths, strict=True)), rng)


def _sft_rows(sampler: Sampler, pool: Pool, rows: int, rng: random.Random) -> list[Json]:
    """Admission wants a pool task and its right answer, which follows a sample."""
    tasks = rng.choices([task for task in pool.active if task.problem.startswith("Add")], k=rows)
    outputs = sampler.outputs(_prompts(sampler, rows, rng), [OUTPUT_WORDS[0]] * rows, rng)
    return [
        {"prompt": task.problem, "output": f"{output} \\boxed{{{task.answer}}}"}
        for task, output in zip(tasks, outputs, strict=True)
    ]


def _stages(case: Case, sampler: Sampler, pool: Pool, rng: random.Random) -> list[Json]:
    width = case.rows_per_update
    if case.updates == 1:
        return [{"groups": sampled_groups(sampler, width - 1, rng), "sft": _sft_rows(sampler, pool, 1, rng)}]
    sft_updates = max(1, case.updates // SFT_EVERY)
    grpo_updates = case.updates - sft_updates
    return [
        {"train": {"minibatches": sft_updates}, "sft": _sft_rows(sampler, pool, sft_updates * width, rng)},
        {"train": {"minibatches": grpo_updates}, "groups": sampled_groups(sampler, grpo_updates * width, rng)},
    ]


def sampled_batch(case: Case, sampler: Sampler, pool: Pool) -> Json:
    """The winner's batch. A staged one also trains the linear attention, if the head has any."""
    rng = random.Random(case.run_seed)
    if case.shape == STAGED:
        targets = {"target_modules": list(TARGET_CHOICES)} if has_linear_attention(case.family) else {}
        return {"train": TRAIN | targets, "stages": _stages(case, sampler, pool, rng)}
    passes = PASSES if case.shape == REPEATED else 1
    minibatches = case.updates // passes
    groups = sampled_groups(sampler, minibatches * case.rows_per_update, rng)
    return {"train": TRAIN | {"steps": passes, "minibatches": minibatches}, "groups": groups}
