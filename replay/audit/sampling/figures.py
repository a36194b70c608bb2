"""What one forward pass shows of a text, and the rules that put a word to it. See docs/sampling.md."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from replay.audit.authorship import Text
from replay.bf16 import Array
from replay.training.sampler import Places

STRAY_MISS = 0.15
"""Rounding can move a token across the top-p cut, which shifts the CDF by about a third of this."""
STRAY_DEPTH = 7.0
"""In logits below the support. With the top 20 and 0.95, the whole support is less deep than this."""
FOLLOWING_SCORE = 0.75
LEAST_ROOM = 20.0
"""A text that chance would pass with fewer misses than this shows too little to be called `followed`."""
FEWEST_STRAYS = 5
STRAYS_OF_TOKENS = 0.02
STRAYS_OF_ROOM = 0.05
"""Either share will do. A long text that repeats itself has few tokens in which a draw could show."""
ABOVE_CHANCE = 0.25
"""From this score on the uniforms were plainly used, so the misses may be those of a model that rounding sways."""
SWAYED_MISS = STRAY_MISS / 2
NOISY_SWAYED_SHARE = 0.02
"""Of the room. A model with more swayed tokens can bring an honest score near chance. Trained ones have shown none."""
STRAYS_PER_SWAYED = 3
"""How many more strays it takes for each token whose interval our own two precisions put that far apart."""

FEWEST_POOLED_TOKENS = 1000
MOST_OUTSIDE = 0.02
"""Rounding and tokenising a text again put up to a few tokens in a thousand outside the support."""
RANK_SLACK = 0.03
RANK_DEVIATIONS = 4


class Following(StrEnum):
    FOLLOWED = "followed"
    UNCLEAR = "unclear"
    NOT_FOLLOWED = "not followed"


class Likeness(StrEnum):
    LIKE = "like"
    UNCLEAR = "unclear"
    UNLIKE = "unlike"


@dataclass(frozen=True)
class Draws:
    """A text's tokens against its uniforms."""

    misses: int
    """Tokens that their uniform does not draw."""
    room: float
    """How many of those free sampling would give."""
    largest_miss: float

    @property
    def score(self) -> float | None:
        """Near 1 under the contract, and near 0 without. None if every token was certain."""
        return 1 - self.misses / self.room if self.room > 1e-6 else None


@dataclass(frozen=True, eq=False)
class Figures:
    text: Text
    outside: Array
    """The positions of the tokens outside the support."""
    strays: Array
    """The positions of those that rounding does not explain."""
    rank_sum: float
    draws: Draws | None
    swayed: int | None = None
    """How many tokens a second precision moved far. None if it was not run."""

    @classmethod
    def of(cls, text: Text, places: Places) -> "Figures":
        is_stray_K = places.depth_K > STRAY_DEPTH
        draws = None
        if text.uniforms:
            uniforms_K = text.uniforms()
            miss_K = places.misses(uniforms_K)
            is_stray_K |= miss_K > STRAY_MISS
            room = float((1 - places.q_K).sum())
            draws = Draws(int((~places.hits(uniforms_K)).sum()), room, float(miss_K.max(initial=0)))
        outside = np.flatnonzero(places.q_K == 0)
        return cls(text, outside, np.flatnonzero(is_stray_K), float(places.ranks().sum()), draws)

    @property
    def tokens(self) -> int:
        return len(self.text.tokens.targets)

    @property
    def score(self) -> float | None:
        return self.draws.score if self.draws else None

    @property
    def following(self) -> Following:
        """By this text alone."""
        draws = self.draws
        if draws is None or draws.score is None:
            return Following.UNCLEAR
        if draws.score >= FOLLOWING_SCORE:
            return Following.FOLLOWED if draws.room >= LEAST_ROOM else Following.UNCLEAR
        enough = max(FEWEST_STRAYS, min(STRAYS_OF_TOKENS * self.tokens, STRAYS_OF_ROOM * draws.room))
        enough += STRAYS_PER_SWAYED * (self.swayed or 0)
        return Following.NOT_FOLLOWED if len(self.strays) >= enough else Following.UNCLEAR

    @property
    def may_be_noise(self) -> bool:
        """Whether its misses could be those of an honest miner on a model that rounding sways."""
        return (self.score or 0) >= ABOVE_CHANCE

    def with_noise(self, first: Places, second: Places) -> "Figures":
        """The second precision stands in for an honest miner, whose uniforms lie in its own intervals."""
        miss_K = first.misses(second.start_K + second.q_K / 2)
        return replace(self, swayed=int((miss_K > SWAYED_MISS).sum()))

    def at_least_swayed(self, share: float) -> "Figures":
        """On a noisy model, a short text can show no swayed token by luck."""
        return replace(self, swayed=max(self.swayed or 0, math.ceil(share * self.draws.room) if self.draws else 0))


def swayed_share(measured: Sequence[Figures]) -> float:
    """Of the room of texts that were run in a second precision. A single swayed token shows nothing."""
    swayed = sum(each.swayed or 0 for each in measured)
    return swayed / sum(each.draws.room for each in measured if each.draws) if swayed > 1 else 0.0


@dataclass(frozen=True)
class Pool:
    """Texts taken together, with no regard to any uniforms."""

    name: str
    members: Sequence[Figures]

    @property
    def tokens(self) -> int:
        return sum(each.tokens for each in self.members)

    @property
    def outside_share(self) -> float:
        return sum(len(each.outside) for each in self.members) / max(1, self.tokens)

    @property
    def mean_rank(self) -> float:
        """A half if the model sampled them. Lower for a greedy or cooler sampler, and higher for another author."""
        return math.fsum(each.rank_sum for each in self.members) / max(1, self.tokens)

    @property
    def rank_tolerance(self) -> float:
        """A uniform value has a variance of a twelfth."""
        return RANK_SLACK + RANK_DEVIATIONS / math.sqrt(12 * max(1, self.tokens))

    @property
    def likeness(self) -> Likeness:
        if self.tokens < FEWEST_POOLED_TOKENS:
            return Likeness.UNCLEAR
        is_unlike = self.outside_share > MOST_OUTSIDE or abs(self.mean_rank - 0.5) > self.rank_tolerance
        return Likeness.UNLIKE if is_unlike else Likeness.LIKE
