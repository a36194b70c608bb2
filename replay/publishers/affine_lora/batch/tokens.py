"""Tokenising a batch as the trainer does.

Two things about a trainer may be only inferred: whether its prompts have a system turn, and how it splits combining
marks. Each possibility is a `Reading`. What fails under the likeliest is tried under the others before it accuses.
"""

import json
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from replay.bf16 import Array
from replay.progress import Progress
from replay.publishers.affine_lora.pool import SYSTEM_TEXT, problem_of
from replay.trust import CannotRunError
from replay.wording import brief

CHUNK_CHARACTERS = 2**19
"""Tokenised at once. The library keeps about a hundred bytes for each token until the chunk is done."""
END_OF_TURN = "<|im_end|>"

_MARKS_AS_LETTERS = {r"\p{L}+": r"[\p{L}\p{M}]+", r"[^\s\p{L}\p{N}]": r"[^\s\p{L}\p{M}\p{N}]"}
"""How transformers rewrites the split pattern of tokenizer.json."""


def chat_prompt(prompt: str, *, system_turn: bool, system_text: str = SYSTEM_TEXT) -> str:
    """The text before the model's reply."""
    if system_turn:
        turns = f"system\n{system_text}<|im_end|><|im_start|>user\n{problem_of(prompt)}"
    else:
        turns = f"user\n{prompt}"
    return f"<|im_start|>{turns}<|im_end|><|im_start|>assistant\n"


def with_marks_as_letters(raw: bytes) -> bytes:
    """A tokenizer.json with that rewriting. One that has no such pattern comes back as it is."""
    for plain, marked in _MARKS_AS_LETTERS.items():
        raw = raw.replace(json.dumps(plain)[1:-1].encode(), json.dumps(marked)[1:-1].encode())
    return raw


class Encoder:
    def __init__(self, raw: bytes, progress: Progress) -> None:
        from tokenizers import Tokenizer

        try:
            self._tokenizer: Any = Tokenizer.from_buffer(raw)
        except Exception as error:  # The library raises plain Exceptions.
            raise CannotRunError(f"the head's tokenizer.json cannot be loaded ({brief(error)})") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._progress = progress

    def lengths(self, texts: Sequence[str], prepare: Callable[[str], str] = str) -> list[int]:
        """Of each text once prepared, with no special token added."""
        self._progress.start("Counting tokens", sum(map(len, texts)))
        lengths: list[int] = []
        for chunk in _chunks(texts):
            lengths += map(len, self._tokenizer.encode_batch_fast(list(map(prepare, chunk)), add_special_tokens=False))
            self._progress.advance(sum(map(len, chunk)))
        return lengths

    def ids(self, texts: Sequence[str]) -> Iterator[Array]:
        """The tokens themselves, for the texts that a model is to run."""
        self._progress.start("Tokenising", sum(map(len, texts)))
        for chunk in _chunks(texts):
            for encoded in self._tokenizer.encode_batch_fast(chunk, add_special_tokens=False):
                yield np.array(encoded.ids, np.int64)
            self._progress.advance(sum(map(len, chunk)))

    def end_of_turn(self) -> int:
        token: int | None = self._tokenizer.token_to_id(END_OF_TURN)
        if token is None:
            raise CannotRunError(f"the head's tokenizer.json has no {END_OF_TURN}")
        return token


def _chunks(texts: Sequence[str]) -> Iterator[list[str]]:
    chunk: list[str] = []
    characters = 0
    for text in texts:
        chunk.append(text)
        characters += len(text)
        if characters >= CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    yield chunk


def reasoning_of(output: str) -> str:
    return output.partition("\\boxed")[0]


@dataclass(frozen=True)
class Reading:
    """Token counts, in file order: one for each group's prompt, and two for each output."""

    name: str
    prompts: list[int]
    outputs: list[int]
    reasonings: list[int]
    encoder: Encoder
    has_system_turn: bool


def readings(
    raw: bytes, prompts: Sequence[str], outputs: Sequence[str], progress: Progress, system_turns: Sequence[bool]
) -> list[Callable[[], Reading]]:
    """The likeliest first. Each is counted when it is first asked for."""
    tokenizers = {"": with_marks_as_letters(raw)}
    if tokenizers[""] != raw and _has_marks([*prompts, *outputs]):
        tokenizers[", and tokenizer.json's own split pattern"] = raw

    @cache
    def of_outputs(pattern: str) -> tuple[Encoder, list[int], list[int]]:
        encoder = Encoder(tokenizers[pattern], progress)
        return encoder, encoder.lengths(outputs), encoder.lengths(outputs, reasoning_of)

    def reader(pattern: str, with_turn: bool) -> Callable[[], Reading]:
        @cache
        def read() -> Reading:
            encoder, output_lengths, reasonings = of_outputs(pattern)
            lengths = encoder.lengths(prompts, lambda prompt: chat_prompt(prompt, system_turn=with_turn))
            name = f"{'a' if with_turn else 'no'} system turn{pattern}"
            return Reading(name, lengths, output_lengths, reasonings, encoder, with_turn)

        return read

    return [reader(pattern, with_turn) for with_turn in system_turns for pattern in tokenizers]


def _has_marks(texts: Sequence[str]) -> bool:
    characters: set[str] = set()
    for text in texts:
        if not text.isascii():
            characters.update(text)
    # NFC takes a few letters apart, such as U+0958, and so makes marks where the text has none.
    normalized = "".join(unicodedata.normalize("NFC", character) for character in characters)
    return any(unicodedata.category(character).startswith("M") for character in normalized)
