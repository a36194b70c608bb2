"""The text around a rollout's marked tokens, for a page to show."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from replay.bf16 import Array
from replay.errors import ReplayError

CONTEXT_TOKENS = 24
"""On each side of a marked token."""
MOST_TOKENS_SHOWN = 600
"""Of one text."""

Decode = Callable[[Sequence[int]], str]


def decoder(tokenizer: Callable[[], bytes]) -> Decode:
    """Without a tokenizer, tokens are shown as their ids."""
    from tokenizers import Tokenizer

    try:
        raw = tokenizer()
    except ReplayError:
        return _as_ids
    try:
        loaded = Tokenizer.from_buffer(raw)
    except Exception:  # The library raises plain Exceptions.
        return _as_ids
    return lambda ids: loaded.decode(ids, skip_special_tokens=False) or _as_ids(ids)


def _as_ids(ids: Sequence[int]) -> str:
    return "".join(f"[{each}]" for each in ids)


def parts_of(tokens_K: Array, marked: Array, decode: Decode) -> Iterator[dict[str, Any]]:
    """In order: runs of `text`, each marked token with its `position`, and how many tokens are `skipped`."""
    is_shown_K = np.zeros(len(tokens_K), bool)
    for position in marked:
        is_shown_K[max(0, position - CONTEXT_TOKENS) : position + CONTEXT_TOKENS + 1] = True
    is_shown_K &= is_shown_K.cumsum() <= MOST_TOKENS_SHOWN
    positions = set(marked.tolist())

    def kind(position: int) -> str:
        return "skipped" if not is_shown_K[position] else "marked" if position in positions else "plain"

    for name, members in groupby(range(len(tokens_K)), kind):
        run = list(members)
        if name == "skipped":
            yield {"skipped": len(run)}
        elif name == "plain":
            yield {"text": decode(tokens_K[run].tolist())}
        else:
            yield from ({"text": decode([int(tokens_K[position])]), "position": position} for position in run)
