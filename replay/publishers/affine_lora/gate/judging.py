"""Our own verdict on each entry of a round, and so its winner."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

from replay.document import Document
from replay.errors import MissingFieldError, UnknownRecipeError
from replay.explain.shortfalls import Shortfall, of_the_bar
from replay.publishers.affine_lora.gate import scoring
from replay.publishers.affine_lora.gate.scoring import TIE, Estimate
from replay.publishers.affine_lora.params import Params
from replay.publishers.affine_lora.record import Entry, Outcomes, Round
from replay.wording import brief

GATES = ("king", "field_median", "argmax_symmetric")
CONTENDING = ("winner", "lost")
TOLERANCE = 1e-9
LAST_BITS = 1e-13
"""As a share: what another order of the same operations can change."""
RECITATION = "training targets reproduce"
"""How an entry's reason starts after a recitation veto, which leaves no other trace."""

_REMOVALS = {
    "duplicate": "its batch was called a duplicate of another",
    "skip": "it was not trained",
    "not_trained": "it was not trained",
    "not_scored": "it was not scored",
    "no_decision": "it was not scored",
}
STATUSES = (*CONTENDING, "null_update", *_REMOVALS)


@dataclass(frozen=True)
class Scores:
    gate: Estimate
    anchors: Estimate | None
    cap_rate: Fraction
    cover: Fraction
    outcomes: Outcomes | None
    """None if these figures are only the publisher's word."""


@dataclass(frozen=True)
class Ground:
    """One reason why an entry cannot win."""

    text: str
    shortfall: Shortfall | None = None
    """How far it was from the rule, if that is a matter of degree."""

    def __str__(self) -> str:
        return self.text


@dataclass(eq=False)
class Judged:
    entry: Entry
    scores: Scores | None = None
    status: str | None = None
    """Ours. None if something that it needs cannot be read."""
    objections: list[Ground] = field(default_factory=list)
    """Why it cannot win, by what anyone can recompute."""
    vetoes: list[Ground] = field(default_factory=list)
    """Why it cannot win, by a batch or an adapter that only the publisher has."""

    @property
    def delta(self) -> float:
        return self.scores.gate.delta if self.scores else 0.0

    @property
    def is_eligible_but_for_vetoes(self) -> bool:
        return self.status is not None and self.scores is not None and not self.objections


def tolerance(value: float) -> float:
    return TOLERANCE * max(1.0, abs(value))


def as_published(ours: Estimate, row: Document) -> Estimate:
    """With the published delta and z where they are ours but for rounding, so that a last bit never decides."""
    close = {}
    for key, value in (("delta", ours.delta), ("z", ours.z)):
        stated = row.hint(key)
        close[key] = stated if stated is not None and abs(stated - value) <= LAST_BITS * abs(value) else value
    return replace(ours, delta=close["delta"], z=close["z"])


def score(record: Round, entry: Entry) -> Scores | None:
    """From its outcomes, or else as published. None for an entry that has neither."""
    outcomes = record.outcomes_of(entry)
    if outcomes is None:
        return _stated_scores(entry.row) if entry.row.has("delta") else None
    draw, head = record.draw, record.head_outcomes
    gate = scoring.estimate(draw.weights, outcomes, head, draw.gate_positions)
    anchors = scoring.estimate(draw.weights, outcomes, head, draw.anchor_positions) if draw.anchor_ids else None
    ran = draw.gate_positions[: gate.n]
    cover = 1 - scoring.letter_rate(outcomes, ran, "E")
    return Scores(gate, anchors, scoring.letter_rate(outcomes, ran, "C"), cover, outcomes)


def _stated_scores(row: Document) -> Scores:
    anchors = Estimate(row["anchor_n_scored"], 0.0, 0.0, row["anchor_z"]) if row.has("anchor_z") else None
    gate = Estimate(row["n_tasks"], row["delta"], row["se"], row["z"])
    return Scores(gate, anchors, Fraction(row["cap_rate"]).limit_denominator(10**7), Fraction(1), None)


def best(candidates: Sequence[Judged]) -> Judged | None:
    """In queue order, a later entry leads only if its delta is higher by more than a tie."""
    leader = None
    for candidate in candidates:
        if leader is None or candidate.delta > leader.delta + TIE:
            leader = candidate
    return leader


class Judging:
    """Applies a round's params to its entries. `unread` has why any entry could not be judged."""

    def __init__(self, record: Round, params: Params) -> None:
        self.record = record
        self.params = params
        self.unread = record.lost_entries()
        if params["crown_gate"] not in GATES:
            gate = brief(params["crown_gate"])
            raise UnknownRecipeError(f"{params.where('crown_gate')} is {gate}, which this release does not know")
        self.entries = [self._judged(entry) for entry in record.entries]
        if params["crown_gate"] == "field_median":
            self._hold_against_field()
        self.winner = self._best_unvetoed()
        if self.winner:
            self.winner.status = "winner"
        unvetoed = best([each for each in self.entries if each.is_eligible_but_for_vetoes])
        self.deciding_veto = unvetoed if unvetoed is not self.winner else None
        """The entry that would have won, but for a veto that nobody else can check."""

    @property
    def outcome(self) -> str:
        if self.winner:
            return "applied"
        was_judged = any(each.status in ("lost", "duplicate", "null_update") for each in self.entries)
        return "null" if was_judged else "no_decision"

    def _judged(self, entry: Entry) -> Judged:
        judged = Judged(entry)
        try:
            judged.scores = score(self.record, entry)
            judged.status = self._status(judged)
        except MissingFieldError as error:
            self.unread.append(str(error))
        return judged

    def _status(self, judged: Judged) -> str:
        """The first that applies. A winner is `lost` until it is compared with the rest."""
        row, scores = judged.entry.row, judged.scores
        stated = row["status"]
        if stated not in STATUSES:
            raise MissingFieldError(f"{row.where('status')} is {brief(stated)!r}, which this release does not know")
        removal = None
        if stated in _REMOVALS and (stated == "duplicate" or not row.has("delta")):
            removal = stated
            judged.vetoes.append(Ground(_REMOVALS[stated]))
        elif floor := self._under_floor(judged.entry):
            removal = "null_update"
            judged.vetoes.append(floor)
        if scores is None:
            if removal is None:
                raise MissingFieldError(f"{row.where()} is {stated}, with no scores and no figure under a floor")
            return removal
        scores = judged.scores = replace(scores, gate=as_published(scores.gate, row))
        unscored = self._unscored(judged, scores)
        judged.objections += self._objections(judged.entry, scores)
        if removal or unscored:
            return removal or str(unscored)
        judged.vetoes += self._vetoes(judged)
        return "lost"

    def _under_floor(self, entry: Entry) -> Ground | None:
        """Why the adapter counts as no change at all, if it does."""
        floors = {"step_norm": "min_step_norm", "kl_seq": "min_kl_seq", "kl_tok": "min_kl_tok"}
        for key, limit in floors.items():
            value = entry.figure(key)
            if value is not None and self.params[limit] and value < self.params[limit]:
                text = f"its {key} of {value:.3g} is under the floor of {self.params[limit]:g}"
                return Ground(text, Shortfall(limit, value, self.params[limit]))
        if entry.row["status"] == "null_update" and entry.figure("step_norm") is None:
            return Ground("its step's norm was not finite")
        for key, limit in (("kl_seq", "min_kl_seq"), ("kl_tok", "min_kl_tok"), ("kl_tok", "max_kl_tok")):
            if self.params[limit] and entry.figure(key) is None:
                raise MissingFieldError(f"{entry.row.where(key)} is missing")
        return None

    def _unscored(self, judged: Judged, scores: Scores) -> str | None:
        """The status of an entry whose test does not count."""
        record, params = self.record, self.params
        head, tasks = record.head_outcomes, record.draw.gate_positions
        reached = scoring.tasks_run(head)
        head_cover = 1 - scoring.letter_rate(head, [place for place in tasks if place < reached], "E")
        needed = f"and {params['min_cover']:.0%} must"

        def status(word: str, text: str, shortfall: Shortfall | None = None) -> str:
            judged.objections.append(Ground(text, shortfall))
            return word

        if head_cover < params.decimal("min_cover"):
            text = f"only {float(head_cover):.1%} of the head's replies had a grade, {needed}"
            return status("no_decision", text, Shortfall("head_cover", float(head_cover), params["min_cover"]))
        is_short = scores.gate.n < len(tasks) and record["stopped_at_limit"]
        if is_short and scores.gate.n < (first_look := params["looks"][0] * record["n_tasks"]):
            text = f"the round stopped after {scores.gate.n:,} tasks, before the first look"
            return status("not_scored", text, Shortfall("tasks", scores.gate.n, math.ceil(first_look)))
        if scores.cover < params.decimal("min_cover"):
            text = f"only {float(scores.cover):.1%} of its replies had a grade, {needed}"
            return status("no_decision", text, Shortfall("cover", float(scores.cover), params["min_cover"]))
        if scores.outcomes is None and judged.entry.row["status"] == "no_decision":
            return status("no_decision", "too few of its replies are said to have had a grade")
        return None

    def _objections(self, entry: Entry, scores: Scores) -> list[Ground]:
        params, gate = self.params, scores.gate
        objections = []
        if entry.row.get("eliminated_at_look") is not None:
            objections.append(Ground(f"it was dropped early, after {gate.n:,} tasks"))
        if gate.n < (fewest := params["min_scored_tasks"]):
            text = f"{gate.n:,} tasks were scored, and {fewest:,} must be"
            objections.append(Ground(text, Shortfall("tasks", gate.n, fewest)))
        is_argmax = params["crown_gate"] == "argmax_symmetric"
        bar = params.crown_bar
        if is_argmax and gate.delta <= TIE:
            shortfall = Shortfall("gain", gate.delta, max(0.0, bar * gate.se))
            objections.append(Ground("it did no better than the head", shortfall))
        elif gate.z <= bar and not (is_argmax and bar == 0):
            text = f"its z of {gate.z:.2f} is not above the bar of {bar:g}"
            objections.append(Ground(text, of_the_bar(gate.z, bar, gate.delta, gate.se)))
        head_rate = scoring.letter_rate(self.record.head_outcomes, self.record.draw.gate_positions[: gate.n], "C")
        limit = max(params.decimal("cap_hit_floor"), head_rate + params.decimal("cap_hit_margin"))
        if scores.cap_rate > limit:
            text = f"{float(scores.cap_rate):.1%} of its replies hit the token cap, over {float(limit):.1%}"
            text += f" ({float(head_rate):.1%} of the head's did)"
            objections.append(Ground(text, Shortfall("cap_allowance", float(scores.cap_rate), float(limit))))
        anchors = scores.anchors
        if anchors and anchors.n >= params["anchor_min_scored"] and anchors.z < -params["anchor_z_veto"]:
            line = f"{anchors.z:.2f}, below -{params['anchor_z_veto']:g}"
            text = f"it was vetoed for failing easy tasks: its z on the anchors is {line}"
            objections.append(Ground(text, Shortfall("anchor_z", anchors.z, -params["anchor_z_veto"])))
        return objections

    def _vetoes(self, judged: Judged) -> list[Ground]:
        entry, ceiling = judged.entry, self.params["max_kl_tok"]
        vetoes = []
        if ceiling and (kl := entry.figure("kl_tok")) > ceiling:
            text = f"its published KL of {kl:.3g} is over the ceiling of {ceiling:g}"
            vetoes.append(Ground(text, Shortfall("max_kl_tok", kl, ceiling)))
        if self._may_have_recited(judged) and entry.row.hint("reason", "").startswith(RECITATION):
            vetoes.append(Ground("its batch is said to recite the pool's tasks"))
        return vetoes

    def _may_have_recited(self, judged: Judged) -> bool:
        return bool(self.params["recite_max_share"]) and judged.entry.row["status"] == "lost"

    def _best_unvetoed(self) -> Judged | None:
        """A loser that would have won cannot be judged without its reason, which may have held a veto."""
        while True:
            leader = best([each for each in self.entries if each.is_eligible_but_for_vetoes and not each.vetoes])
            if leader is None or not self._may_have_recited(leader) or leader.entry.row.hint("reason"):
                return leader
            self.unread.append(f"{leader.entry.row.where('reason')} is missing, and may have held a veto")
            leader.status = None

    def _hold_against_field(self) -> None:
        contenders = [each for each in self.entries if each.status == "lost"]
        runs = [each.scores.outcomes for each in contenders if each.scores and each.scores.outcomes]
        if self.unread or len(runs) < len(contenders):
            self.unread.append("the field's median needs every entry's outcomes, and some are not published")
            for each in contenders:
                if not each.objections and each.entry.row["status"] == "lost":
                    each.status = None
            return
        draw, bar = self.record.draw, self.params["z_field_bar"]
        zs = scoring.field_zs(draw.weights, self.record.head_outcomes, runs, draw.gate_positions)
        for each, z in zip(contenders, zs, strict=True):
            if z <= bar:
                text = f"its z against the field's median, {z:.2f}, is not above {bar:g}"
                each.objections.append(Ground(text, Shortfall("field_z", z, bar)))
