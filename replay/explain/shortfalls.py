"""How far a loser was from each rule that it missed."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


class _Rule(NamedTuple):
    subject: str
    relation: Literal["above", "at least", "under", "at most"]
    unit: Literal["points", "percent", "count", "figure"]


_RULES = {
    "gain": _Rule("To clear the bar, its gain", "above", "points"),
    "rival": _Rule("To beat the winner, its gain", "above", "points"),
    "z": _Rule("Its z", "above", "figure"),
    "field_z": _Rule("Its z against the field's median", "above", "figure"),
    "winning_z": _Rule("The z with which it won", "above", "figure"),
    "anchor_z": _Rule("Its z on the easy tasks", "at least", "figure"),
    "cap_rate": _Rule("Its share of capped answers", "under", "percent"),
    "cap_allowance": _Rule("Its share of capped answers", "at most", "percent"),
    "tasks": _Rule("The number of tasks scored", "at least", "count"),
    "cover": _Rule("The share of its answers with a grade", "at least", "percent"),
    "head_cover": _Rule("The share of the head's answers with a grade", "at least", "percent"),
    "min_step_norm": _Rule("Its published step norm", "at least", "figure"),
    "min_kl_seq": _Rule("Its published KL a reply", "at least", "figure"),
    "min_kl_tok": _Rule("Its published KL a token", "at least", "figure"),
    "max_kl_tok": _Rule("Its published KL a token", "at most", "figure"),
}
_LARGER_STEP = "Take a larger step: one that changes too little counts as none."
_FEWER_CAPPED = "Measure how often the trained model hits the token cap, since that alone can lose."
_REMEDIES = {
    "cap_rate": _FEWER_CAPPED,
    "cap_allowance": _FEWER_CAPPED,
    "anchor_z": "Try the trained model on easy tasks too, since failing them alone can lose.",
    "min_step_norm": _LARGER_STEP,
    "min_kl_seq": _LARGER_STEP,
    "min_kl_tok": _LARGER_STEP,
    "max_kl_tok": "Take a smaller step, to stay under the KL ceiling.",
}
"""Only what follows from the rule itself."""
_USUAL_DECIMALS = 1
_MOST_DECIMALS = 3
"""A near miss gets more decimals, so that it does not read as 0.0."""


@dataclass(frozen=True)
class Shortfall:
    rule: str
    value: float
    limit: float

    @property
    def gap(self) -> float:
        return abs(self.limit - self.value)

    @property
    def remedy(self) -> str | None:
        return _REMEDIES.get(self.rule)

    def sentence(self) -> str:
        subject, relation, unit = _RULES[self.rule]
        side = "short" if relation in ("above", "at least") else "over"
        if unit in ("count", "figure"):
            form = ",.0f" if unit == "count" else ".3g"
            value, limit, gap = (format(each, form) for each in (self.value, self.limit, self.gap))
        else:
            form = f".{_decimals(100 * self.gap)}f"
            gap = f"{100 * self.gap:{form}} points"
            if unit == "points":
                value, limit = f"{100 * self.value:+{form}}", f"{100 * self.limit + 0.0:+{form}} points"
            else:
                value, limit = f"{100 * self.value:{form}}%", f"{100 * self.limit:{form}}%"
        distance = f"{gap} {side}" if self.gap else "exactly on the line"
        return f"{subject} had to be {relation} {limit}, and was {value}: {distance}."

    def as_data(self) -> dict[str, Any]:
        return {"rule": self.rule, "value": self.value, "limit": self.limit, "gap": self.gap}


def _decimals(gap: float) -> int:
    showing = (decimals for decimals in range(_USUAL_DECIMALS, _MOST_DECIMALS) if not gap or round(gap, decimals))
    return next(showing, _MOST_DECIMALS)


def of_the_bar(z: float, bar: float, gain: float | None, se: float | None) -> Shortfall:
    """For a z that misses its bar: in points of gain at the same standard error, if that is known."""
    if gain is None or not se:
        return Shortfall("z", z, bar)
    return Shortfall("gain", gain, bar * se)
