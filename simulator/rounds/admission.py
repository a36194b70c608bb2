"""The publisher's validator of a round's batch, written apart from the auditor's. It grades whole numbers only."""

from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from simulator import uploads
from simulator.rounds.jobs import ABSENT_SETTINGS, advantages, prompt_text
from simulator.rounds.params import SYSTEM_TEXT
from simulator.rounds.pool import Pool
from simulator.rounds.texts import encode
from simulator.uploads import demand
from simulator.wire import Json

BODIES = {f"affine-batch-v{number}": "groups" for number in (1, 2, 3)} | {"affine-batch-v4": "stages"}
WHOLE_FILE_ONLY = ("rank", "alpha", "global_norm_cap", "target_modules")


@dataclass(frozen=True)
class Decision:
    broken: set[str]
    """The rules that refuse the file. After a fault of shape, settings, trim or text, no later rule is tried."""
    rollouts: int | None = None
    cost: int | None = None
    silent: list[int] = field(default_factory=list)
    """The kept rows that are never run."""


@dataclass(frozen=True)
class _Row:
    stage: int
    output: str
    reward: float | None
    """None for an SFT row."""
    gold: str | None
    prompt_length: int
    length: int
    room: int
    passes: int
    """How often the budget is charged for it. 0 if it is never run."""


def _demand_shape(file: Any) -> None:
    demand(isinstance(file, dict) and isinstance(file.get("version"), str) and file["version"] in BODIES)
    optional = set() if file["version"] == "affine-batch-v1" else {"train"}
    uploads.demand_object(file, {"version", "hotkey", BODIES[file["version"]]}, optional)
    demand(isinstance(file["hotkey"], str) and isinstance(file.get("train", {}), dict))
    if "groups" in file:
        uploads.demand_groups(file["groups"])
        return
    for stage in uploads.demand_items(file["stages"]):
        uploads.demand_object(stage, set(), {"train", "groups", "sft"})
        demand(("groups" in stage or "sft" in stage) and isinstance(stage.get("train", {}), dict))
        if "groups" in stage:
            uploads.demand_groups(stage["groups"])
        for row in uploads.demand_items(stage["sft"]) if "sft" in stage else ():
            uploads.demand_object(row, {"prompt", "output"})
            uploads.demand_prompt(row["prompt"])
            demand(isinstance(row["output"], str))


def _is_within(value: Any, bound: Json) -> bool:
    if bound["key"] == "target_modules":
        names = value if isinstance(value, list) else []
        are_chosen = bool(names) and all(names.count(name) == 1 and name in bound["choices"] for name in names)
        return are_chosen and ("in_proj_qkv" in names or "in_proj_z" not in names)
    if value is None:
        return bound["key"] == "global_norm_cap"
    is_of_kind = uploads.is_real(value) and (isinstance(value, int) or not bound["integer"])
    return is_of_kind and bound["low"] <= value <= bound["high"]


def _demand_settings(file: Json, params: Json) -> None:
    bounds = {bound["key"]: bound for bound in params["recipe"]["miner_bounds"]}
    stages = file.get("stages", [])
    demand(len(stages) <= params.get("max_stages", 5), "settings")
    for holder in (file, *stages):
        for key, value in holder.get("train", {}).items():
            may_be_set = key in bounds and (holder is file or key not in WHOLE_FILE_ONLY)
            demand(may_be_set and _is_within(value, bounds[key]), "settings")
    norm_cap = (params["recipe"] | file.get("train", {})).get("global_norm_cap")
    demand(norm_cap is None or norm_cap >= params.get("min_step_norm", 0), "settings")


def _trim(file: Json, params: Json) -> list[tuple[int, Json]]:
    """Each kept group or SFT row, with the number of its stage."""
    stages = enumerate(file.get("stages", [file]))
    items = [(number, item) for number, stage in stages for item in stage.get("groups", []) + stage.get("sft", [])]
    items = items[: params["max_prompts"]]
    while sum(len(uploads.outputs_of(item)) for _, item in items) > params["max_rollouts"]:
        items.pop()
    return items


def _gold(prompt: str, pool: Pool) -> str | None:
    problem = prompt.removeprefix(f"{SYSTEM_TEXT}\n\n")
    return next((task.answer for task in pool.tasks.values() if task.problem == problem), None)


def _rows(file: Json, stage: int, item: Json, recipe: Json, pool: Pool, tokenizer: Any) -> list[_Row]:
    values = ABSENT_SETTINGS | recipe | file.get("train", {}) | file.get("stages", [{}])[stage].get("train", {})
    prompt_length = len(encode(prompt_text(item["prompt"]), tokenizer))
    room = min(recipe["train_max_output_tokens"], recipe["train_max_context_tokens"] - prompt_length)
    rewards = [rollout["reward"] for rollout in item.get("rollouts", [])]
    signals = advantages(rewards, values["group_size"]) if rewards else [values["sft_weight"]]
    passes = values["steps"] + (1 if rewards and "stages" in file else 0)
    rows = []
    for output, reward, signal in zip(uploads.outputs_of(item), rewards or [None], signals, strict=True):
        length = len(encode(output, tokenizer))
        charged = passes if signal and length and room > 0 else 0
        rows.append(_Row(stage, output, reward, _gold(item["prompt"], pool), prompt_length, length, room, charged))
    return rows


def _answer(text: str) -> str:
    """What the last box holds, without white space. Nothing, if there is none or it never closes."""
    _, box, rest = text.rpartition("\\boxed{")
    for end, character in enumerate(rest if box else ""):
        if character == "}" and rest.count("{", 0, end) == rest.count("}", 0, end):
            return "".join(rest[:end].split())
    return ""


def _is_misrewarded(row: _Row, params: Json) -> bool:
    is_right = row.length < params["max_output_tokens"] and _answer(row.output.split("</think>")[-1]) == row.gold
    claimed = 1 if row.reward is None else row.reward
    return row.gold is not None and abs(claimed - is_right) > params["reward_tolerance"]


def _faults(rows: list[_Row], cost: int, params: Json, tokenizer: Any) -> dict[str, bool]:
    def share(key: str, total: int) -> Fraction:
        return Fraction(str(params[key])) * total

    cap = params["max_output_tokens"]
    reasonings = [len(encode(row.output.split("\\boxed")[0], tokenizer)) for row in rows]
    bare = len([length for length in reasonings if length < params["min_reasoning_tokens"]])
    repeats = max(Counter(filter(None, (_answer(row.output) for row in rows))).values(), default=0)
    run = [row for row in rows if row.passes]
    contexts = [row.prompt_length + row.length + (1 if row.length < cap else 0) for row in rows]
    return {
        "lengths": max(row.length for row in rows) > cap or max(contexts) > params["max_context_tokens"],
        "reasoning": bare > share("max_answer_only_frac", len(rows))
        or sum(reasonings) < share("reasoning_token_share", sum(row.length for row in rows)),
        "answers": repeats > params["max_answer_repeat_count"] and repeats > share("max_answer_repeat_frac", len(rows)),
        "sft": any(row.length == 0 or row.length >= min(row.room, cap) for row in rows if row.reward is None),
        "signal": {row.stage for row in run} != {row.stage for row in rows} or len(run) < params["min_signal_rollouts"],
        "cost": cost > params["max_train_token_steps"] > 0,
        "rewards": any(_is_misrewarded(row, params) for row in rows),
    }


def admit(raw: bytes, hotkey: str, params: Json, pool: Pool, tokenizer: Any = None) -> Decision:
    try:
        demand(0 < len(raw) <= params["max_batch_bytes"], "file")
        file = uploads.decoded(raw)
        _demand_shape(file)
        _demand_settings(file, params)
        kept = _trim(file, params)
        demand(kept, "trim")
        uploads.demand_clean_text([item for _, item in kept])
    except uploads.MalformedError as error:
        return Decision({error.args[0]})
    rows = [row for stage, item in kept for row in _rows(file, stage, item, params["recipe"], pool, tokenizer)]
    cost = sum(row.passes * (row.prompt_length + min(row.length + 1, row.room)) for row in rows)
    known = sum(_gold(item["prompt"], pool) is not None for _, item in kept)
    has_stray_sft = any(row.reward is None and row.gold is None for row in rows)
    faults = _faults(rows, cost, params, tokenizer) | {
        "hotkey": file["hotkey"] != hotkey,
        "tasks": has_stray_sft or known < Fraction(str(params["min_pool_prompt_frac"])) * len(kept),
    }
    broken = {rule for rule, is_broken in faults.items() if is_broken}
    return Decision(broken, len(rows), cost, [number for number, row in enumerate(rows) if not row.passes])
