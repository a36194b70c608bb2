"""Text that a model is said to have sampled, as its publisher describes it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from replay.audit.adaptation import Training
from replay.bf16 import Array
from replay.findings import Attempt
from replay.training.rows import TokenRow
from replay.training.sampler import Sampler
from replay.trust import CannotRunError, Check

MOST_TOP_K = 1000
"""Each of the top k logits is kept for every token of a pack."""


@dataclass(frozen=True, eq=False)
class Text:
    """One rollout or reply. An end token that we would have to add to it is no part of it."""

    row: int
    """From 0, in the order of its file."""
    origin: str
    tokens: TokenRow
    group: str | None = None
    """Names the rollouts of one prompt."""
    uniforms: Callable[[], Array] | None = None
    """What a contract obliged each of its tokens to be drawn with."""


@dataclass(frozen=True)
class Corpus:
    """Texts that one model should have sampled with one sampler."""

    name: str
    """Such as `the batch`."""
    noun: str
    """What to call one of its texts."""
    sampler: Sampler
    sampler_origin: str
    size: int
    read: Callable[[Iterable[int]], Iterator[Text]]
    """The texts at these places among its own, in ascending order."""
    uniforms_doubt: str | None = None
    """Why the uniforms may not be the ones that were due. One text that follows them settles that."""
    sampler_doubt: str | None = None
    """Why the settings may not be. Wrong ones leave some texts following, so nothing settles that."""
    unreadable: int = 0
    """How many more texts it should have."""
    is_claimed: bool = True
    """False for text that nobody says the model wrote. It is described, and never warned of."""


class Author(Enum):
    HEAD = auto()
    ADAPTED_HEAD = auto()
    """With the step's adapter folded in."""


@dataclass(frozen=True)
class Claim:
    """What one check tests."""

    check_id: str
    subject: str
    """Names its corpora together."""
    author: Author
    author_name: str
    corpora: Attempt[list[Corpus]]


@dataclass(frozen=True)
class Authorship:
    claims: Sequence[Claim]
    tokenizer: Callable[[], bytes]
    """The head's tokenizer.json, for showing text. Raises a ReplayError if it cannot be had."""
    checks: Callable[[], Sequence[Check]] = tuple
    """The publisher's own, which need no model."""
    not_checked: Sequence[str] = ()
    training: Training | None = None
    """The way to a head that is folded from adapters."""


def stated_sampler(
    temperature: object, top_k: object, top_p: object, origin: str, vocabulary: int | None = None
) -> Sampler:
    """From published values. Raises CannotRunError unless they are those of a sampler that we can follow."""
    if (
        isinstance(temperature, int | float)
        and isinstance(top_p, int | float)
        and type(top_k) is int
        and 1e-3 <= temperature <= 1e3
        and 0 < top_p <= 1
        and 1 <= top_k <= MOST_TOP_K
    ):
        return Sampler(float(temperature), top_k, float(top_p), vocabulary)
    raise CannotRunError(
        f"{origin}: we can follow only a sampler with a temperature above 0, a top_k from 1 to {MOST_TOP_K:,} "
        "and a top_p up to 1"
    )
