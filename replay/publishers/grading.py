"""The strict grader of maths answers, which both of Affine's protocols build on: the format rules, then math-verify.

A reply must be one block of thinking, and then text that ends in its only boxed answer. The box may
stand inside one pair of maths delimiters.
"""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

STOP_TOKENS = ("<|im_end|>", "<|endoftext|>")
THINK = ("<think>", "</think>")
_BOX = "\\boxed{"
_OPENERS = {"\\]": "\\[", "\\)": "\\(", "$$": "$$", "$": "$"}
"""Each delimiter that closes maths, and the one that opens it."""
_ESCAPE_OR_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)


def box_at(text: str, start: int) -> tuple[str, str] | None:
    """The content of the box that opens here and the text after it, if its braces balance."""
    content_start = start + len(_BOX)
    depth = 0
    for match in _ESCAPE_OR_BRACE.finditer(text, content_start - 1):
        if match[0] == "{":
            depth += 1
        elif match[0] == "}":
            depth -= 1
        if depth == 0:
            end = match.start()
            return text[content_start:end], text[end + 1 :]
    return None


def strict_answer(reply: str) -> str | None:
    """The boxed answer of a finished reply, or None if it breaks the format and so is unresolved."""
    final = _after_thinking(reply)
    if final is None or final.count(_BOX) != 1:
        return None
    start = final.index(_BOX)
    box = box_at(final, start)
    if box is None:
        return None
    answer, after = box
    if answer.strip() and _ends_the_reply(final[:start].rstrip(), after.strip()):
        return answer
    return None


def _after_thinking(reply: str) -> str | None:
    """None unless the reply opens with a block of thinking, and has only that one."""
    opening_tag, closing_tag = THINK
    if reply.count(opening_tag) != 1 or reply.count(closing_tag) != 1:
        return None
    ahead, _, rest = reply.partition(opening_tag)
    if ahead.strip() or closing_tag not in rest:
        return None
    return rest.partition(closing_tag)[2]


def _ends_the_reply(before: str, after: str) -> bool:
    """Whether all that follows a box is the closer of a delimiter that stands just before it."""
    if not after:
        return not before.endswith(tuple(_OPENERS.values()))
    return after in _OPENERS and before.endswith(_OPENERS[after])


def last_box(reply: str) -> str | None:
    """The content of the last box, whatever the format. None if it is absent, unclosed or blank."""
    if _BOX not in reply:
        return None
    box = box_at(reply, reply.rindex(_BOX))
    if box is None:
        return None
    answer, _ = box
    return answer if answer.strip() else None


def finished_text(tokenizer: Any, ids: Sequence[int]) -> tuple[str, bool]:
    """A reply's text, and whether its tokens are sound.

    They are if they end in a stop token and hold no other special token but each think tag, once.
    """
    added = tokenizer.get_added_tokens_decoder()
    special_ids = {key for key, token in added.items() if token.special and token.content not in THINK}
    stop_ids = [tokenizer.token_to_id(token) for token in STOP_TOKENS]
    tag_ids = [tokenizer.token_to_id(token) for token in THINK]

    has_stopped = ids[-1] in stop_ids
    body = ids[:-1] if has_stopped else ids
    has_each_tag_once = all(tag is None or ids.count(tag) == 1 for tag in tag_ids)
    is_sound = has_stopped and special_ids.isdisjoint(body) and has_each_tag_once
    return tokenizer.decode(body, skip_special_tokens=False), is_sound


class Comparison(NamedTuple):
    """What the grader made of a box."""

    outcome: str
    """correct, wrong, timeout or error."""
    hides_error: bool = False
    """It is "wrong" only because math-verify, by default, takes its own failure for that."""


def load_library() -> None:
    """Make a worker process ready for `compare`."""
    logging.disable(logging.CRITICAL)
    are_equal("1", "x", raise_on_error=False)  # The first comparison imports sympy and builds the parser.


def compare(reference: str, answer: str) -> Comparison:
    """Whether two answers are the same mathematically. The worker's time limit replaces the library's own."""
    with suppress(Exception):  # sympy raises anything.
        return Comparison("correct" if are_equal(reference, answer, raise_on_error=True) else "wrong")
    # The publisher may use the default, which goes on to the answer's other readings.
    try:
        is_equal = are_equal(reference, answer, raise_on_error=False)
    except Exception:
        return Comparison("error")
    return Comparison("correct") if is_equal else Comparison("wrong", hides_error=True)


def are_equal(reference: str, answer: str, *, raise_on_error: bool) -> bool:
    """math-verify's own answer, with no time limit."""
    import math_verify

    gold = math_verify.parse(f"{_BOX}{reference}}}", parsing_timeout=None, raise_on_error=raise_on_error)
    found = math_verify.parse(f"{_BOX}{answer}}}", parsing_timeout=None, raise_on_error=raise_on_error)
    if raise_on_error and not gold:
        raise ValueError("the reference cannot be parsed")
    return bool(math_verify.verify(gold, found, timeout_seconds=None, raise_on_error=raise_on_error))
