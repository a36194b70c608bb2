"""The strict grader of maths answers: the format rules, then math-verify."""

import logging
import re
from collections.abc import Sequence
from typing import Any

STOP_TOKENS = ("<|im_end|>", "<|endoftext|>")
THINK = ("<think>", "</think>")
_BOX = "\\boxed{"
_OPENERS = {"\\]": "\\[", "\\)": "\\(", "$$": "$$", "$": "$"}


def box_at(text: str, start: int) -> tuple[str, str] | None:
    """The content of the box that opens here and the text after it, if its braces balance."""
    depth = 0
    for match in re.finditer(r"\\.|[{}]", text[start + len(_BOX) - 1 :], re.DOTALL):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if not depth:
            end = start + len(_BOX) - 1 + match.start()
            return text[start + len(_BOX) : end], text[end + 1 :]
    return None


def strict_answer(reply: str) -> str | None:
    """The boxed answer of a finished reply, or None if it breaks the format and so is unresolved."""
    ahead, _, rest = reply.partition(THINK[0])
    if ahead.strip() or [reply.count(tag) for tag in THINK] != [1, 1] or THINK[1] not in rest:
        return None
    final = rest.partition(THINK[1])[2]
    box = box_at(final, final.index(_BOX)) if final.count(_BOX) == 1 else None
    if box is None or not box[0].strip():
        return None
    before, after = final[: final.index(_BOX)].rstrip(), box[1].strip()
    if not after:
        return None if before.endswith(tuple(_OPENERS.values())) else box[0]
    return box[0] if after in _OPENERS and before.endswith(_OPENERS[after]) else None


def last_box(reply: str) -> str | None:
    box = box_at(reply, reply.rindex(_BOX)) if _BOX in reply else None
    return box[0] if box and box[0].strip() else None


def finished_text(tokenizer: Any, ids: Sequence[int]) -> tuple[str, bool]:
    """A reply's text, and whether it ends in a stop token and holds no other special token but the think tags."""
    added = tokenizer.get_added_tokens_decoder()
    special = {key for key, token in added.items() if token.special and token.content not in THINK}
    stops, tags = ([tokenizer.token_to_id(token) for token in tokens] for tokens in (STOP_TOKENS, THINK))
    is_sound = ids[-1] in stops and not special.intersection(ids[:-1])
    is_sound = is_sound and all(tag is None or ids.count(tag) == 1 for tag in tags)
    return tokenizer.decode(ids[:-1] if ids[-1] in stops else ids, skip_special_tokens=False), is_sound


class Comparer:
    """Runs in a worker process, whose time limit replaces the library's own."""

    def __init__(self) -> None:
        import math_verify

        logging.disable(logging.CRITICAL)
        self._library = math_verify

    def equal(self, reference: str, answer: str) -> bool | None:
        """None for a grader error."""
        try:
            gold, found = (self._library.parse(f"{_BOX}{each}}}", parsing_timeout=None) for each in (reference, answer))
            return bool(self._library.verify(gold, found, timeout_seconds=None))
        except Exception:  # sympy raises anything.
            return None
