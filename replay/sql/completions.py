"""The text of a prompt or a completion, and the query in a completion."""

import re
from typing import Any

_FENCE = re.compile(r"```(?:sql(?:ite)?\b)?(.*?)(?:```|\Z)", re.DOTALL | re.IGNORECASE)
_ANSWER_TAGS = ("answer", "sql")


def text_of(value: Any, role: str) -> str | None:
    """Plain text as it is. Of a conversation, the last message with this role."""
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        return None
    contents = [each.get("content") for each in value if isinstance(each, dict) and each.get("role") == role]
    if not contents:
        return None
    if isinstance(contents[-1], list):
        blocks = [block.get("text") for block in contents[-1] if isinstance(block, dict)]
        return "\n".join(block for block in blocks if isinstance(block, str))
    return contents[-1] if isinstance(contents[-1], str) else None


def has_markup(text: str) -> bool:
    """Whether text still has the fence, the reasoning or the answer tags of a completion."""
    return any(mark in text for mark in ("```", "</think>", *(f"<{tag}>" for tag in _ANSWER_TAGS)))


def query_in(completion: str) -> str:
    """What follows the reasoning: within its last answer tags and its last fence, if it has them."""
    answer = completion.rpartition("</think>")[2]
    if "<think>" in answer:
        return ""  # It was cut off while reasoning, and a query in there is only a draft.
    for tag in _ANSWER_TAGS:
        if f"<{tag}>" in answer:
            answer = answer.rpartition(f"<{tag}>")[2].partition(f"</{tag}>")[0]
    fenced = _FENCE.findall(answer)
    return (fenced[-1] if fenced else answer).strip()
