"""The rules that a batch must meet to be trained on, applied to one entry's."""

from collections import Counter
from functools import partial

from replay.findings import Findings, check
from replay.publishers.affine_lora.batch.entered import LONE_SURROGATE, EntryBatch
from replay.publishers.affine_lora.batch.file import RefusedBatchError
from replay.publishers.affine_lora.batch.rows import StageRows, cost
from replay.publishers.affine_lora.batch.settings import KeptBatch
from replay.publishers.affine_lora.params import Params
from replay.publishers.affine_lora.replies.lenient import last_box
from replay.trust import Basis
from replay.wording import brief, count

FORBIDDEN = ("<|im_start|>", "<|im_end|>", "<|endoftext|>")
SHARE_ROUNDING = 1e-9
"""A count that meets its share of a total exactly must not fail by the rounding of their product."""


@check("batch.hash")
def check_hash(found: Findings, batch: EntryBatch) -> str:
    """The batch's bytes are those that its entry names."""
    error = batch.stated.error
    found.all += batch.hash_findings
    if error and not batch.size and not batch.hash_findings:
        raise error
    return f"its {batch.size:,} bytes have {batch.whose} hash"


@check("batch.admission")
def check_admission(found: Findings, batch: EntryBatch) -> str:
    """The batch meets every rule but those on rewards, which have a check of their own."""
    try:
        stated = batch.stated()
        with found.allow_missing():
            if batch.entry().row["hotkey"]:
                found.equal(f"{stated.name}: hotkey", batch.entry().row["hotkey"], stated.hotkey)
        kept = batch.kept()
    except RefusedBatchError as error:
        found.note(error.basis, str(error))
        return ""
    params = batch.files.params()
    with found.allow_missing():
        if batch.size > params["max_batch_bytes"]:
            found.note(Basis.RECORD, f"{kept.name} has {batch.size:,} bytes, over {params['max_batch_bytes']:,}")
    cap = kept.shape.global_norm_cap
    with found.allow_missing():
        if cap is not None and cap < params["min_step_norm"]:
            found.note(Basis.RECORD, f"{kept.name}: global_norm_cap is {cap:g}, under min_step_norm")
    _check_texts(found, kept)
    with found.allow_missing():
        _check_answers(found, kept, params)
    batch.under_any_reading(found, partial(_check_rows, kept=kept, params=params))
    stages = batch.rows()
    trimmed = f", {kept.trimmed:,} more being trimmed" if kept.trimmed else ""
    spent = cost(stages, is_staged=kept.is_staged)
    active = sum(len(stage.active) for stage in stages)
    return f"{count(kept.rollouts, 'rollout')} are admitted{trimmed}; {active:,} carry a signal, at a cost of {spent:,}"


def _check_texts(found: Findings, kept: KeptBatch) -> None:
    for group in kept.groups:
        texts = [(f"{group.where}.prompt", group.prompt)]
        texts += [(f"{group.where_is(place)}.output", output) for place, output in enumerate(group.outputs)]
        for where, text in texts:
            found.note(Basis.RECORD, *(f"{kept.name}: {where} holds {token}" for token in FORBIDDEN if token in text))
            if not text.isascii() and LONE_SURROGATE.search(text):
                found.note(Basis.RECORD, f"{kept.name}: {where} holds a lone surrogate")


def _check_answers(found: Findings, kept: KeptBatch, params: Params) -> None:
    boxes = (last_box(output) for group in kept.groups for output in group.outputs)
    answers = Counter("".join(box.split()) for box in boxes if box)
    allowed = max(params["max_answer_repeat_count"], params["max_answer_repeat_frac"] * kept.rollouts)
    for answer, times in answers.most_common(1):
        if times > allowed + SHARE_ROUNDING:
            found.note(
                Basis.RECORD, f"{kept.name}: the answer {brief(answer, 30)} occurs {times:,} times, over {allowed:g}"
            )


def _check_rows(found: Findings, stages: list[StageRows], kept: KeptBatch, params: Params) -> None:
    refusals = Findings()
    for rule in (_check_lengths, _check_reasoning, _check_signal):
        with refusals.allow_missing():
            rule(refusals, stages, params)
    with refusals.allow_missing():
        spent, budget = cost(stages, is_staged=kept.is_staged), params["max_train_token_steps"]
        if 0 < budget < spent:
            refusals.note(Basis.RECORD, f"it costs {spent:,} token steps, over the budget of {budget:,}")
    found.take(refusals, f"{kept.name}: ")


def _check_lengths(found: Findings, stages: list[StageRows], params: Params) -> None:
    cap, context = params["max_output_tokens"], params["max_context_tokens"]
    for row in (row for stage in stages for row in stage.rows):
        tokens = row.target.output_tokens
        in_context = row.prompt_tokens + min(tokens + 1, cap)
        if tokens > cap:
            found.note(Basis.RECORD, f"{row.where} has {tokens:,} tokens, over the cap of {cap:,}")
        elif in_context > context:
            found.note(Basis.RECORD, f"{row.where} has {in_context:,} tokens with its prompt, over {context:,}")
        elif row.advantage is None and not 0 < tokens < min(row.target.room, cap):
            found.note(Basis.RECORD, f"{row.where} has {tokens:,} tokens, so it is empty or cannot be ended")


def _check_reasoning(found: Findings, stages: list[StageRows], params: Params) -> None:
    rows = [row for stage in stages for row in stage.rows]
    least = params["min_reasoning_tokens"]
    bare = sum(row.reasoning_tokens < least for row in rows)
    if bare > params["max_answer_only_frac"] * len(rows) + SHARE_ROUNDING:
        found.note(Basis.RECORD, f"{bare:,} of {count(len(rows), 'rollout')} have under {least} tokens of reasoning")
    reasoning, output = sum(row.reasoning_tokens for row in rows), sum(row.target.output_tokens for row in rows)
    if reasoning < params["reasoning_token_share"] * output - SHARE_ROUNDING:
        found.note(Basis.RECORD, f"reasoning is only {reasoning:,} of its {count(output, 'output token')}")


def _check_signal(found: Findings, stages: list[StageRows], params: Params) -> None:
    """The earliest params have no such rule."""
    least = params.get("min_signal_rollouts")
    if least is None:
        return
    active = sum(len(stage.active) for stage in stages)
    if active < least:
        found.note(Basis.RECORD, f"{active:,} of its rows carry a signal, and {least:,} must")
    for stage in stages:
        if stage.where and not stage.active:
            found.note(Basis.RECORD, f"{stage.where} has no row that carries a signal")
