"""Miners' batch files, in each format. All pass admission under the default params."""

import json
import random

from simulator.rounds.ids import generator
from simulator.rounds.params import LINEAR_ATTENTION_TARGETS, SYSTEM_TEXT
from simulator.rounds.plans import Plan
from simulator.rounds.pool import Pool, Task
from simulator.rounds.texts import capped_output, finished_output, wrong_answer
from simulator.rounds.weights import Weights
from simulator.wire import Json

TRAIN: dict[str, Json] = {
    "v2": {"lora_lr": 5e-4, "rank": 8},
    "v3": {"lora_lr": 4e-4, "rank": 8, "alpha": 12, "steps": 2, "minibatches": 2, "global_norm_cap": 0.02},
    "v4": {"lora_lr": 3e-4, "rank": 8},
}
STAGE_TRAIN: tuple[Json, Json] = (
    {"minibatches": 2},
    {"lora_lr": 2e-4, "minibatches": 2, "sft_weight": 0.5, "sample_temperature": 0.9},
)


def _group(task: Task, grades: list[bool], rng: random.Random) -> Json:
    rollouts = []
    for is_right in grades:
        answer = task.answer if is_right else wrong_answer(task.answer, rng)
        rollouts.append({"output": finished_output(answer, rng), "reward": float(is_right)})
    return {"prompt": task.problem, "rollouts": rollouts}


def _own_group(rng: random.Random) -> Json:
    """A prompt from outside the pool, which may carry any reward."""
    rollouts = [{"output": finished_output(str(rng.randint(1, 99)), rng), "reward": reward} for reward in (0.25, 1.5)]
    return {"prompt": f"Name a number near {rng.randint(1, 99)}.", "rollouts": rollouts}


def own_groups(count: int, seed: int = 0, size: int = 2) -> list[Json]:
    """Groups on distinct prompts from outside the pool, with rewards of 0 and 1 by turns and made-up outputs."""
    rng = generator(seed, "own groups")
    groups = []
    for number in rng.sample(range(10_000), count):
        outputs = [finished_output(str(rng.randint(1, 999)), rng) for _ in range(size)]
        rollouts = [{"output": output, "reward": float(index % 2)} for index, output in enumerate(outputs)]
        groups.append({"prompt": f"Name a number under {number}.", "rollouts": rollouts})
    return groups


def _sft_row(task: Task, rng: random.Random) -> Json:
    return {"prompt": task.problem, "output": finished_output(task.answer, rng)}


def supplied_batch(plan: Plan, content: Json, hotkey: str) -> Json:
    batch_format = "v4" if "stages" in content else plan.batch_format
    batch = {"version": f"affine-batch-{batch_format}", "hotkey": hotkey} | content
    return batch | {"train": content.get("train", {}) | plan.train} if plan.train else batch


def make_batch(plan: Plan, params: Json, pool: Pool, hotkey: str, head: Weights, rng: random.Random) -> Json:
    """A few groups: on active tasks, on a retired one without signal, and on a prompt of the miner's own.

    A v4 batch also trains the head's linear attention, if it has any.
    """
    active = rng.sample([task for task in pool.active if task.answer.isdigit()], 4)
    retired = rng.choice([task for task in pool.retired if task.answer.isdigit()])
    first = _group(active[0], [True, False], rng)
    second = _group(active[1], [False, True], rng)
    second["prompt"] = f"{SYSTEM_TEXT}\n\n{second['prompt']}"
    silent = _group(retired, [True, True], rng)
    batch: Json = {"version": f"affine-batch-{plan.batch_format}", "hotkey": hotkey}
    if plan.batch_format != "v1":
        batch["train"] = TRAIN[plan.batch_format] | plan.train
    if plan.batch_format == "v3":
        capped = capped_output(params["max_output_tokens"], rng, head.tokenizer)
        first["rollouts"].append({"output": capped, "reward": 0.0})
        return batch | {"groups": [first, silent, second]}
    if plan.batch_format != "v4":
        return batch | {"groups": [first, silent, second, _own_group(rng)]}
    hybrid = any(".linear_attn." in name for name in head.tensors)
    targets = ["down_proj", "v_proj", *(reversed(LINEAR_ATTENTION_TARGETS) if hybrid else ())]
    batch["train"].setdefault("target_modules", targets)
    warm_up = {"train": STAGE_TRAIN[0] | plan.stage_train[0], "sft": [_sft_row(task, rng) for task in active[2:]]}
    mixed = {
        "train": STAGE_TRAIN[1] | plan.stage_train[1],
        "groups": [second, silent],
        "sft": [_sft_row(active[0], rng)],
    }
    return batch | {"stages": [warm_up, mixed]}


def batch_bytes(batch: Json) -> bytes:
    """As a miner might write it, which is not the canonical form."""
    return json.dumps(batch).encode()


def batch_prompts(batch: Json) -> list[str]:
    stages = batch.get("stages", [batch])
    return [item["prompt"] for stage in stages for item in stage.get("groups", []) + stage.get("sft", [])]
