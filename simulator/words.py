"""A tokenizer of made-up words, under which a chat prompt is short and sampled words are read back as the same ids."""

from itertools import islice, product
from typing import Any

from tokenizers import AddedToken

from simulator.models import byte_tokenizer
from simulator.rounds.params import SYSTEM_TEXT

PROMPT_PIECES = (SYSTEM_TEXT, "system\n", "user\n", "assistant\n")
FIRST_WORD = byte_tokenizer().get_vocab_size() + len(PROMPT_PIECES)


def word_tokenizer(vocabulary: int) -> Any:
    """The byte tokenizer, then the prompt's pieces, then words. Those are of one length, so none starts another."""
    spellings = product("bdgklmprst", "aeiou", "lmnrs", "aeiou", "kxz", "ao")
    words = [" " + "".join(letters) for letters in islice(spellings, vocabulary - FIRST_WORD)]
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in (*PROMPT_PIECES, *words)])
    return tokenizer


def spell(tokenizer: Any, words: list[int]) -> str:
    return "".join(tokenizer.id_to_token(word) for word in words)
