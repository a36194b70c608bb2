"""The replies on which an entry's KL was measured, in tokens, beside the published figure and the bars."""

import math
from typing import NamedTuple

import numpy as np

from replay.audit.adaptation import KlClaim
from replay.errors import InputError
from replay.findings import Attempt, Findings
from replay.publishers.affine_lora.batch.tokens import Encoder, chat_prompt
from replay.publishers.affine_lora.gate.audit import RoundFiles
from replay.publishers.affine_lora.gate.drawing import kl_positions
from replay.publishers.affine_lora.pool import SYSTEM_TEXT
from replay.publishers.affine_lora.record import Entry
from replay.publishers.affine_lora.replies import files as reply_files
from replay.publishers.affine_lora.replies.owned import own_file
from replay.publishers.batch_shape import LONE_SURROGATE
from replay.training.rows import TokenRow
from replay.trust import CannotRunError, nothing_to_check


class _Exchange(NamedTuple):
    system: str | None
    problem: str
    reply: str


def kl_claim(files: RoundFiles, entry: Entry, encoder: Attempt[Encoder]) -> KlClaim:
    """Raises CannotRunError, excused if no KL was measured or the replies are not served."""
    record, params = files.record, files.params()
    per_token = entry.figure("kl_tok")
    if per_token is None:
        raise nothing_to_check("no KL is published for this entry")
    outcomes, lora_hash = record.outcomes_of(entry), entry.figure("lora_hash")
    if not outcomes or not lora_hash:
        raise CannotRunError(
            f"{entry.row.where()} has a KL, but not the outcomes and lora_hash that choose its replies"
        )
    positions = kl_positions(record["round_seed"], lora_hash, outcomes[0], params["kl_rollouts"])
    if not positions:
        raise CannotRunError(f"{entry.row.where()} has a KL, but no reply to measure it on")
    texts = _texts(files, entry, positions)
    prompts = encoder().ids([chat_prompt(each.problem, system_turn=each.system is not None) for each in texts])
    replies = []
    for position, prompt, reply in zip(positions, prompts, encoder().ids([each.reply for each in texts]), strict=True):
        ended = reply if outcomes[0][position] == "C" else np.append(reply, encoder().end_of_turn())
        if not len(ended):
            raise CannotRunError(f"the reply at task_pos {position} is said to have hit the cap, and is empty")
        replies.append(TokenRow.of(prompt, ended[: params.get("kl_max_tokens") or None]))
    tokens = sum(len(reply.targets) for reply in replies)
    doubt = None
    if tokens != entry.figure("kl_tokens"):
        doubt = f"we count {tokens:,} tokens in those replies, and kl_tokens is {entry.figure('kl_tokens')}"
    elif any(each.system != SYSTEM_TEXT for each in texts):
        doubt = "those replies do not have the system turn that we know"
    elif params.hint("eval_merged") is not True:
        doubt = "these params do not say that entries were folded before they were measured"
    per_reply = entry.figure("kl_seq")
    return KlClaim(
        replies=replies,
        per_token=per_token,
        per_reply=per_token * tokens / len(replies) if per_reply is None else per_reply,
        floor=params["min_kl_tok"],
        reply_floor=params["min_kl_seq"],
        ceiling=params["max_kl_tok"] or math.inf,
        doubt=doubt,
    )


def _texts(files: RoundFiles, entry: Entry, positions: list[int]) -> list[_Exchange]:
    """The first sample at each position."""
    link, raw = own_file(files.publisher, files.record, entry, "its KL cannot be measured")
    wanted = set(positions)
    texts = {}
    try:
        for row in reply_files.rows_of(raw, link, Findings()):
            messages = {message.role: message.content for message in row.prompt or ()}
            is_whole = messages.get("user") and row.completion_text is not None
            if row.sample_index == 0 and row.task_pos in wanted and is_whole:
                texts[row.task_pos] = _Exchange(messages.get("system"), str(messages["user"]), str(row.completion_text))
    except InputError as error:
        raise CannotRunError(str(error)) from None
    for position in positions:
        if position not in texts or LONE_SURROGATE.search(texts[position].problem + texts[position].reply):
            raise CannotRunError(f"{link} has no readable prompt and text at task_pos {position}, which the KL needs")
    return [texts[position] for position in positions]
