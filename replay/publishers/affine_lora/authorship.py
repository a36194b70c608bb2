"""A round's text, and the model that should have sampled each part: a batch, the head's replies and the winner's."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

from replay.audit.adaptation import Training
from replay.audit.authorship import Author, Authorship, Claim, Corpus, Text, stated_sampler
from replay.errors import InputError
from replay.findings import Attempt, Findings
from replay.publishers.affine_lora.batch.entered import EntryBatch
from replay.publishers.affine_lora.batch.tokens import Encoder, chat_prompt
from replay.publishers.affine_lora.gate.audit import RoundFiles
from replay.publishers.affine_lora.record import Entry
from replay.publishers.affine_lora.replies import files as reply_files
from replay.publishers.affine_lora.replies.owned import own_file
from replay.publishers.affine_lora.weights import Weights
from replay.publishers.batch_shape import LONE_SURROGATE
from replay.training.rows import TokenRow
from replay.trust import CannotRunError

_TEXTS_AT_ONCE = 256
"""Tokenised together. A file of replies is too large to hold as text."""
_LOSERS = "who wrote the losers' replies: their adapters are private"
_OF_OTHERS = "the round's replies: leave out --batch"


@dataclass(frozen=True)
class _Written:
    """A text before it is tokenised."""

    row: int
    origin: str
    chat: str
    output: str
    group: str | None = None


def authorship_of(batch: EntryBatch, weights: Weights, training: Training) -> Authorship:
    """Nothing is read now. With a loser's own batch, that is all that is tested."""
    files = batch.files
    of_batch = Attempt(partial(_of_batch, batch))
    claims = [Claim("sampling.likeness", f"{batch.whose} batch", Author.HEAD, "the head", of_batch)]
    if not batch.loser:
        of_head = Attempt(lambda: [_of_replies(files, None, batch.encoder)])
        of_winner = Attempt(lambda: [_of_replies(files, batch.entry(), batch.encoder)])
        claims += [
            Claim("sampling.head_replies", "the head's replies", Author.HEAD, "the head", of_head),
            Claim(
                "sampling.winner_replies", "the winner's replies", Author.ADAPTED_HEAD, "the winner's model", of_winner
            ),
        ]
    return Authorship(
        claims,
        tokenizer=lambda: weights.needed_side_file(files.record["head_version_id"], "tokenizer.json"),
        not_checked=[_OF_OTHERS if batch.loser else _LOSERS],
        training=training,
    )


def _of_batch(batch: EntryBatch) -> list[Corpus]:
    """Each stage declares its own temperature. Its SFT rows are apart, since anyone may have written those."""
    kept, recipe, reading = batch.kept(), batch.files.params().part("recipe"), batch.readings()[0]()
    corpora = []
    row = 0
    for index, stage in enumerate(kept.stages):
        rollouts: list[_Written] = []
        imitated: list[_Written] = []
        for group in stage.groups:
            chat = chat_prompt(group.prompt, system_turn=reading.has_system_turn)
            for place, output in enumerate(group.outputs):
                written = _Written(row, group.where_is(place), chat, output, group.where.rpartition(": ")[2])
                (imitated if group.rewards is None else rollouts).append(written)
                row += 1
        origin = "the batch's sample_temperature, and the recipe's support"
        settings = stage.settings.sample_temperature, recipe["support_top_k"], recipe["support_top_p"]
        name = f"stage {index} of {batch.whose} batch" if len(kept.stages) > 1 else f"{batch.whose} batch"
        of_stage = partial(Corpus, sampler=stated_sampler(*settings, origin), sampler_origin=origin)
        for title, texts in ((name, rollouts), (f"the SFT rows of {name}", imitated)):
            if texts:
                read = partial(_read, partial(iter, texts), reading.encoder, batch.files.params()["max_output_tokens"])
                corpora.append(of_stage(title, "row", size=len(texts), read=read, is_claimed=texts is rollouts))
    return corpora


def _of_replies(files: RoundFiles, winner: Entry | None, encoder: Attempt[Encoder]) -> Corpus:
    """The head's, unless the winner is given."""
    whose = "the winner's" if winner else "the head's"
    link, raw = own_file(files.publisher, files.record, winner, "no model can be tested on them")
    params = files.params()
    origin = params.where("temperature, top_k and top_p")
    sampler = stated_sampler(params["temperature"], params["top_k"], params["top_p"], origin)
    is_readable = [each is not None for each in _replies(link, raw)]
    size = sum(is_readable)
    if not size:
        raise CannotRunError(f"{link} has no reply with a prompt and a text", excused=not is_readable)
    read = partial(_read, lambda: filter(None, _replies(link, raw)), encoder(), params["max_output_tokens"])
    return Corpus(f"{whose} replies", "reply", sampler, origin, size, read, unreadable=len(is_readable) - size)


def _replies(link: str, raw: bytes) -> Iterator[_Written | None]:
    """None for each that lacks its prompt or text. An error or an empty reply has no token, and is left out."""
    malformed = Findings()
    try:
        for place, stated in enumerate(reply_files.rows_of(raw, link, malformed)):
            messages = {message.role: message.content or "" for message in stated.prompt or ()}
            text = stated.completion_text
            if not text and (stated.outcome == "E" or (text == "" and stated.outcome == "F")):
                continue
            system = messages.get("system")
            chat = chat_prompt(messages.get("user", ""), system_turn=system is not None, system_text=system or "")
            if not text or not messages.get("user") or LONE_SURROGATE.search(chat + text):
                yield None
                continue
            origin = f"{link}: task_pos {stated.task_pos}, sample {stated.sample_index}"
            yield _Written(place + len(malformed.all), origin, chat, text)
    except InputError as error:
        raise CannotRunError(str(error)) from None
    yield from [None] * len(malformed.all)


def _read(
    written: Callable[[], Iterator[_Written]], encoder: Encoder, cap: int, places: Iterable[int]
) -> Iterator[Text]:
    """Nothing was sampled past the cap, so nothing past it is run."""
    wanted = set(places)
    chosen = (each for place, each in enumerate(written()) if place in wanted)
    while some := list(islice(chosen, _TEXTS_AT_ONCE)):
        prompts = list(encoder.ids([each.chat for each in some]))
        for each, prompt, output in zip(some, prompts, encoder.ids([each.output for each in some]), strict=True):
            yield Text(each.row, each.origin, TokenRow.of(prompt, output[:cap]), each.group)
