"""The limits that the params set on a kept batch. Each rule yields every way in which the batch breaks it."""

from collections.abc import Iterator, Sequence

from replay.audit.preview.rules import Violation
from replay.publishers.affine_lora.batch.rows import Row, StageRows, cost
from replay.publishers.affine_lora.batch.settings import KeptBatch
from replay.publishers.affine_lora.params import Params
from replay.publishers.affine_lora.replies.lenient import last_box
from replay.wording import brief, count

SHARE_ROUNDING = 1e-9
"""A count that meets its share of a total exactly must not fail by the rounding of their product."""


def _all_rows(stages: Sequence[StageRows]) -> list[Row]:
    return [row for stage in stages for row in stage.rows]


def size_faults(size: int, params: Params) -> Iterator[Violation]:
    if size > params["max_batch_bytes"]:
        yield Violation("", f"it has {size:,} bytes, over {params['max_batch_bytes']:,}")


def norm_cap_faults(kept: KeptBatch, params: Params) -> Iterator[Violation]:
    cap = kept.shape.global_norm_cap
    if cap is not None and cap < params["min_step_norm"]:
        yield Violation("train.global_norm_cap", f"is {cap:g}, under min_step_norm ({params['min_step_norm']:g})")


def answer_faults(kept: KeptBatch, params: Params) -> Iterator[Violation]:
    places: dict[str, list[str]] = {}
    for group in kept.groups:
        for place, output in enumerate(group.outputs):
            if box := last_box(output):
                places.setdefault("".join(box.split()), []).append(group.where_is(place))
    allowed = max(params["max_answer_repeat_count"], params["max_answer_repeat_frac"] * kept.rollouts)
    for answer, rows in places.items():
        if len(rows) > allowed + SHARE_ROUNDING:
            complaint = f"the answer {brief(answer, 30)} occurs {len(rows):,} times, over {allowed:g}"
            yield Violation("", complaint, involves=rows)


def length_faults(stages: Sequence[StageRows], params: Params) -> Iterator[Violation]:
    cap, context = params["max_output_tokens"], params["max_context_tokens"]
    for row in _all_rows(stages):
        tokens = row.target.output_tokens
        in_context = row.prompt_tokens + min(tokens + 1, cap)
        if tokens > cap:
            yield Violation(row.where, f"has {tokens:,} tokens, over the cap of {cap:,}")
        elif in_context > context:
            yield Violation(row.where, f"has {in_context:,} tokens with its prompt, over {context:,}")


def sft_faults(stages: Sequence[StageRows], params: Params) -> Iterator[Violation]:
    for row in _all_rows(stages):
        tokens = row.target.output_tokens
        if row.advantage is None and not 0 < tokens < min(row.target.room, params["max_output_tokens"]):
            yield Violation(row.where, f"has {tokens:,} tokens, so it is empty or cannot be ended")


def reasoning_faults(stages: Sequence[StageRows], params: Params) -> Iterator[Violation]:
    rows = _all_rows(stages)
    least, most_bare = params["min_reasoning_tokens"], params["max_answer_only_frac"]
    bare = [row.where for row in rows if row.reasoning_tokens < least]
    if len(bare) > most_bare * len(rows) + SHARE_ROUNDING:
        complaint = f"{len(bare):,} of {count(len(rows), 'rollout')} have under {least} tokens of reasoning"
        yield Violation("", f"{complaint}, and at most {most_bare:.1%} may", involves=bare)
    share = params["reasoning_token_share"]
    reasoning, output = sum(row.reasoning_tokens for row in rows), sum(row.target.output_tokens for row in rows)
    if reasoning < share * output - SHARE_ROUNDING:
        complaint = f"reasoning is only {reasoning:,} of its {count(output, 'output token')}, and must be {share:.1%}"
        short = [row.where for row in rows if row.reasoning_tokens < share * row.target.output_tokens]
        yield Violation("", complaint, involves=short)


def signal_faults(stages: Sequence[StageRows], params: Params) -> Iterator[Violation]:
    """The earliest params have no such rule."""
    least = params.get("min_signal_rollouts")
    if least is None:
        return
    active = sum(len(stage.active) for stage in stages)
    if active < max(least, 1):
        yield Violation("", f"{active:,} of its rows carry a signal, and {max(least, 1):,} must")
    for stage in stages:
        if stage.where and not stage.active:
            yield Violation(stage.where, "has no row that carries a signal")


def cost_faults(stages: Sequence[StageRows], params: Params, *, is_staged: bool) -> Iterator[Violation]:
    spent, budget = cost(stages, is_staged=is_staged), params["max_train_token_steps"]
    if 0 < budget < spent:
        yield Violation("", f"it costs {spent:,} token steps, over the budget of {budget:,}")
