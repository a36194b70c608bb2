"""Made-up model output, and the byte tokenizer that counts it."""

import random
from functools import cache
from typing import Any

from simulator.models import byte_tokenizer

MUSINGS = ("carry", "tens", "units", "so", "sum", "next", "check", "keep", "hold", "yes", "split", "join", "half")
END_OF_TURN = "<|im_end|>"


@cache
def _tokenizer() -> Any:
    return byte_tokenizer()


def encode(text: str) -> tuple[int, ...]:
    return tuple(_tokenizer().encode(text, add_special_tokens=False).ids)


def wrong_answer(answer: str, rng: random.Random) -> str:
    """An integer that is not the answer. No toy fraction is negative."""
    offset = rng.randint(1, 9)
    return str(int(answer) + offset if answer.isdigit() else -offset)


def finished_output(answer: str | None, rng: random.Random) -> str:
    """At least 16 tokens of reasoning, then the boxed answer, if there is one."""
    reasoning = " ".join(rng.choices(MUSINGS, k=rng.randint(6, 9)))
    ending = "No idea." if answer is None else f"\\boxed{{{answer}}}"
    return f"<think>{reasoning}</think>\n\n{ending}"


def capped_output(tokens: int, rng: random.Random) -> str:
    """Reasoning that is cut off after exactly this many tokens."""
    return "<think>" + " ".join(rng.choices(MUSINGS, k=tokens))[: tokens - 1]
