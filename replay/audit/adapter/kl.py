"""An entry's KL from the head, measured again on its published replies.

Rounding only ever adds to a KL, and the trainer's kernels may add more than ours. So a published figure far below
ours can accuse, and one far above can only be doubted.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from replay.audit.adaptation import KlClaim
from replay.findings import Findings
from replay.trust import Basis
from replay.wording import count

AT_ONCE = 0.02
"""A first measurement this near the published one needs no second."""
LEAST_TOLERANCE = 1e-7
"""For each token: what a log-softmax in fp32 can tell apart."""
SAME_ADAPTER = 0.15
REPLAYED_ADAPTER = 0.3
"""The share by which the figure may differ beyond the noise, if we have the entry's own adapter and if we do not."""
NOISE_BELOW = 1.0
NOISE_ABOVE = 4.0
"""How many times the gap between our two figures the published one may lie outside them."""
UNDERSTATED = 0.5
"""A published figure under this share of the least that we allow is false."""
PRIVATE = "that is only a doubt, since the entry's own adapter is private"
CLEAR = "clear of the KL's floor and ceiling"


class Bars(Protocol):
    """A floor of 0 is off."""

    @property
    def floor(self) -> float: ...

    @property
    def reply_floor(self) -> float: ...

    @property
    def ceiling(self) -> float: ...


@dataclass(frozen=True)
class Measured:
    precision: str
    sums: Sequence[float]
    """One for each reply."""
    tokens: int

    @property
    def per_token(self) -> float:
        return math.fsum(self.sums) / self.tokens

    @property
    def per_reply(self) -> float:
        return statistics.fmean(self.sums)

    def section(self) -> dict[str, Any]:
        """Under the names of a round's file."""
        error = statistics.stdev(self.sums) / math.sqrt(len(self.sums)) if len(self.sums) > 1 else None
        figures = {"kl_tok": self.per_token, "kl_seq": self.per_reply, "kl_seq_se": error}
        return {"precision": self.precision, **figures, "kl_k": len(self.sums), "kl_tokens": self.tokens}


def compare_kl(
    found: Findings, claim: KlClaim, measures: Sequence[Callable[[], Measured]], *, is_own_adapter: bool
) -> tuple[str, list[Measured]]:
    """What was found if nothing is noted, and the measurements that it took."""
    first, second = measures
    ours = [first()]
    stated = claim.per_token
    if abs(stated - ours[0].per_token) > AT_ONCE * abs(stated) + LEAST_TOLERANCE:
        ours.append(second())
    low, high = min(each.per_token for each in ours), max(each.per_token for each in ours)
    share = SAME_ADAPTER if is_own_adapter else REPLAYED_ADAPTER
    least = (1 - share) * low - NOISE_BELOW * (high - low) - LEAST_TOLERANCE
    most = (1 + share) * high + NOISE_ABOVE * (high - low) + LEAST_TOLERANCE
    measured = " and ".join(f"{each.per_token:.3g} in {each.precision}" for each in ours)
    whose = "the winner's" if is_own_adapter else "this entry's"
    replies = count(len(claim.replies), "reply")
    text = f"{whose} KL from the head is published as {stated:.3g} a token, and on {replies} we measure {measured}"
    crossed = _crossed_bar(claim, ours)
    tokens_per_reply = ours[0].tokens / len(claim.replies)
    if least <= stated <= most:
        if not least <= claim.per_reply / tokens_per_reply <= most:
            found.note(Basis.NOISE, f"{text}, but kl_seq is {claim.per_reply:.3g}, and ours {ours[0].per_reply:.3g}")
        elif crossed:
            found.note(Basis.ODDITY, f"{text}; {crossed}, by less than rounding can explain")
        return f"{text}; {_standing(claim, ours)}", ours
    text = f"{text}; {crossed}" if crossed else text
    hides_a_veto = stated <= claim.ceiling < least
    if not is_own_adapter:
        found.note(Basis.NOISE, f"{text}; {PRIVATE}")
    elif not hides_a_veto and not stated < UNDERSTATED * least:
        found.note(Basis.NOISE, f"{text}; a noisier trainer might explain that")
    elif claim.doubt:
        found.note(Basis.INFERENCE, f"{text}, but {claim.doubt}")
    else:
        found.note(Basis.RECORD, text)
    return "", ours


def standing_of(bars: Bars, per_token: float, per_reply: float) -> str:
    if per_token > bars.ceiling:
        return f"over the ceiling of {bars.ceiling:g}"
    if bars.floor and per_token < bars.floor:
        return f"under the floor of {bars.floor:g}"
    if bars.reply_floor and per_reply < bars.reply_floor:
        return f"under the floor of {bars.reply_floor:g} for each reply"
    return CLEAR


def _standing(claim: KlClaim, ours: Sequence[Measured]) -> str:
    theirs = standing_of(claim, claim.per_token, claim.per_reply)
    for each in ours:
        if (standing := standing_of(claim, each.per_token, each.per_reply)) != theirs:
            return f"that is {theirs}, though in {each.precision} it is {standing}"
    return f"that is {theirs}"


def _crossed_bar(claim: KlClaim, ours: Sequence[Measured]) -> str | None:
    """Set if none of our figures stands to the bars as the published one does."""
    theirs = standing_of(claim, claim.per_token, claim.per_reply)
    standings = [standing_of(claim, each.per_token, each.per_reply) for each in ours]
    return None if theirs in standings else f"ours is {standings[-1]}, and the published one is {theirs}"
