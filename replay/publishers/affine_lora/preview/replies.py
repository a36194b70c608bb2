"""Replies to measure a proposed adapter's KL on.

The publisher measures it on the entry's own replies, which do not exist until the round is run. The head's are the
nearest thing to them, and the batch's own outputs the last resort.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np

from replay.audit.adaptation import Training
from replay.audit.preview.proposal import KlSample
from replay.errors import ReplayError
from replay.findings import Findings
from replay.publishers.affine_lora.batch.tokens import chat_prompt
from replay.publishers.affine_lora.preview.batch import ProposedBatch
from replay.publishers.affine_lora.record import Round
from replay.publishers.affine_lora.replies import files as reply_files
from replay.publishers.affine_lora.replies.owned import own_file
from replay.publishers.batch_shape import countable
from replay.training.rows import TokenRow
from replay.wording import count

ROUNDS_TRIED = 4
"""A round whose box failed has no replies."""


def kl_sample(batch: ProposedBatch, training: Training) -> KlSample:
    if batch.listed and (claim := training.kl.or_none()):
        return KlSample(claim.replies, f"the entry's own {count(len(claim.replies), 'reply')}", claim.per_token)
    params = batch.files.params()
    wanted, longest = params["kl_rollouts"], params.get("kl_max_tokens") or None
    for record in _recent_rounds(batch):
        with suppress(ReplayError):
            if replies := list(islice(_head_replies(batch, record, longest), wanted)):
                return KlSample(
                    replies, f"{count(len(replies), 'reply')} of the head in {record.id}, in place of its own"
                )
    rows = [row.tokens for stage in training.schedules()[0]().plan.stages for row in stage.rows]
    spread = rows[:: max(1, len(rows) // wanted)][:wanted]
    origin = f"{len(spread):,} of the batch's own outputs, where it is likely higher than on fresh replies"
    return KlSample([row.cut(longest) if longest else row for row in spread], origin)


def _recent_rounds(batch: ProposedBatch) -> Iterator[Round]:
    publisher = batch.files.publisher
    newest = batch.files.record.number if batch.terms.round_id else max(publisher.history, default=0)
    return filter(None, (publisher.any_record(newest - back) for back in range(ROUNDS_TRIED)))


def _head_replies(batch: ProposedBatch, record: Round, longest: int | None) -> Iterator[TokenRow]:
    """In the order of the draw, which is random."""
    encoder = batch.encoder()
    link, raw = own_file(batch.files.publisher, record, None, "no KL can be measured on them")
    for row in reply_files.rows_of(raw, link, Findings()):
        messages = {message.role: message.content for message in row.prompt or ()}
        if row.sample_index == 0 and row.completion_text and messages.get("user"):
            chat = chat_prompt(str(messages["user"]), system_turn="system" in messages)
            prompt, reply = encoder.ids([countable(chat), countable(row.completion_text)])
            ended = reply if row.outcome == "C" else np.append(reply, encoder.end_of_turn())
            yield TokenRow.of(prompt, ended[:longest])
