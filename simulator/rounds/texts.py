"""Made-up model output, and the tokenizer that counts it: a head's own, or by default the byte tokenizer."""

import random
from functools import cache
from typing import Any

from tokenizers import Tokenizer

from simulator.models import byte_tokenizer

MUSINGS = ("carry", "tens", "units", "so", "sum", "next", "check", "keep", "hold", "yes", "split", "join", "half")
END_OF_TURN = "<|im_end|>"


@cache
def _byte_tokenizer() -> Any:
    return byte_tokenizer()


@cache
def read_tokenizer(content: bytes) -> Any:
    """`content` is a tokenizer.json."""
    return Tokenizer.from_buffer(content)


def _encoding(text: str, tokenizer: Any) -> Any:
    return (tokenizer or _byte_tokenizer()).encode(text, add_special_tokens=False)


def encode(text: str, tokenizer: Any = None) -> tuple[int, ...]:
    return tuple(_encoding(text, tokenizer).ids)


def wrong_answer(answer: str, rng: random.Random) -> str:
    """An integer that is not the answer. No toy fraction is negative."""
    offset = rng.randint(1, 9)
    return str(int(answer) + offset if answer.isdigit() else -offset)


def finished_output(answer: str | None, rng: random.Random) -> str:
    """At least 16 bytes of reasoning, then the boxed answer, if there is one."""
    reasoning = " ".join(rng.choices(MUSINGS, k=rng.randint(6, 9)))
    ending = "No idea." if answer is None else f"\\boxed{{{answer}}}"
    return f"<think>{reasoning}</think>\n\n{ending}"


def capped_output(tokens: int, rng: random.Random, tokenizer: Any = None) -> str:
    """Reasoning that is cut off after exactly this many tokens."""
    text = "<think>" + " ".join(rng.choices(MUSINGS, k=tokens))
    a_byte_each = text[: len("<think>") + tokens - 1]
    if len(encode(a_byte_each, tokenizer)) == tokens:
        return a_byte_each
    _, end = _encoding(text, tokenizer).token_to_chars(tokens - 1)
    if len(encode(text[:end], tokenizer)) != tokens:
        raise ValueError(f"this tokenizer does not read the first {tokens} tokens of a text as {tokens} tokens")
    return text[:end]
