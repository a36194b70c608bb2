"""The rules that turn outcome letters into scores, statuses, a winner and a confirmation."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from simulator.rounds.draws import Draw
from simulator.wire import Json

# One sequence of letters for each sample, one letter for each drawn task.
Outcomes = Sequence[Sequence[str]]
NOT_RUN = "-"
TIE = 1e-12


@dataclass(frozen=True)
class Estimate:
    delta: float
    se: float
    z: float


@dataclass(frozen=True)
class Evidence:
    """What the publisher knows of an entry. One that was never evaluated has no outcomes, and an `excuse`."""

    outcomes: list[str] = field(default_factory=list)
    excuse: str = ""
    kl_tok: float = 0.0
    recited_share: float = 0.0


@dataclass
class Verdict:
    """`faults` maps each rule that keeps the entry from winning to its published reason."""

    status: str
    outcomes: list[str] = field(default_factory=list)
    scores: Json = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    look: int | None = None


def ran(outcomes: Outcomes, positions: list[int]) -> list[int]:
    return [position for position in positions if outcomes[0][position] != NOT_RUN]


def pass_share(outcomes: Outcomes, position: int) -> float:
    return [sample[position] for sample in outcomes].count("P") / len(outcomes)


def letter_rate(outcomes: Outcomes, positions: list[int], letter: str) -> Fraction:
    letters = [sample[position] for sample in outcomes for position in positions]
    return Fraction(letters.count(letter), len(letters))


def pass_rate(draw: Draw, outcomes: Outcomes, positions: list[int]) -> float:
    passed = math.fsum(draw.weights[position] * pass_share(outcomes, position) for position in positions)
    return passed / math.fsum(draw.weights[position] for position in positions)


def estimate(weights: list[float], differences: list[float]) -> Estimate:
    """The weighted mean of paired differences, and its standard error."""
    count = len(weights)
    if not count:
        return Estimate(0.0, 0.0, 0.0)
    pairs = list(zip(weights, differences, strict=True))
    total = math.fsum(weights)
    delta = math.fsum(weight * difference for weight, difference in pairs) / total
    squares = math.fsum((weight * (difference - delta)) ** 2 for weight, difference in pairs)
    se = math.sqrt(count / (count - 1) * squares) / total if count > 1 else 0.0
    return Estimate(delta, se, delta / se if se else 0.0)


def compare(draw: Draw, new: Outcomes, old: Outcomes, positions: list[int]) -> Estimate:
    differences = [pass_share(new, position) - pass_share(old, position) for position in positions]
    return estimate([draw.weights[position] for position in positions], differences)


def cut_short(outcomes: Outcomes, length: int) -> list[str]:
    return ["".join(sample[:length]).ljust(len(sample), NOT_RUN) for sample in outcomes]


def gate_of(params: Json) -> str:
    return params.get("crown_gate", "king")


def winning_bar(params: Json) -> float:
    if gate_of(params) == "argmax_symmetric" and "z_crown" in params:
        return params["z_crown"]
    return params["z_bar"]


def drop_threshold(params: Json, look: int) -> float:
    """The z at or below which an entry is dropped at this look."""
    share = params["looks"][look]
    before = params["looks"][look - 1] if look else 0.0
    spent = params["drop_alpha"] * math.log((1 + (math.e - 1) * share) / (1 + (math.e - 1) * before))
    return params["z_bar"] * math.sqrt(share) - statistics.NormalDist().inv_cdf(1 - spent)


def _drop_early(params: Json, draw: Draw, head: Outcomes, verdict: Verdict) -> None:
    for look, share in enumerate(params["looks"][:-1]):
        length = math.ceil(share * len(draw.task_ids))
        if head[0][length - 1] == NOT_RUN:
            return
        positions = [position for position in draw.scored_positions() if position < length]
        result = compare(draw, verdict.outcomes, head, positions)
        if len(positions) >= params["min_scored_tasks"] and result.se > 0 and result.z <= drop_threshold(params, look):
            verdict.look = look
            verdict.outcomes = cut_short(verdict.outcomes, length)
            verdict.faults["dropped"] = f"dropped at look {look} with z {result.z:.3f}"
            return


def _check_anchors(params: Json, draw: Draw, head: Outcomes, verdict: Verdict) -> None:
    positions = ran(verdict.outcomes, draw.anchor_positions())
    result = compare(draw, verdict.outcomes, head, positions)
    check = "passed"
    if len(positions) < params.get("anchor_min_scored", 100):
        check = f"not evaluated: {len(positions)} anchors were scored"
    elif result.z < -params.get("anchor_z_veto", 1.645):
        check = "vetoed"
        verdict.faults["anchors"] = f"anchor z {result.z:.2f} is under the veto line"
    verdict.scores |= {
        "anchor_delta": result.delta,
        "anchor_se": result.se,
        "anchor_z": result.z,
        "anchor_n_scored": len(positions),
        "anchor_king_pass": pass_rate(draw, head, positions) if positions else 0.0,
        "anchor_entry_pass": pass_rate(draw, verdict.outcomes, positions) if positions else 0.0,
        "anchor_check": check,
    }


def _check_scores(params: Json, draw: Draw, head: Outcomes, verdict: Verdict) -> None:
    positions = ran(verdict.outcomes, draw.scored_positions())
    result = compare(draw, verdict.outcomes, head, positions)
    cap_rate = letter_rate(verdict.outcomes, positions, "C")
    verdict.scores |= vars(result) | {"cap_rate": float(cap_rate), "n_tasks": len(positions)}
    if len(positions) < params["min_scored_tasks"]:
        verdict.faults["count"] = f"{len(positions)} tasks are too few"
    margin = letter_rate(head, positions, "C") + Fraction(str(params["cap_hit_margin"]))
    if cap_rate > max(Fraction(str(params["cap_hit_floor"])), margin):
        verdict.faults["cap"] = f"{float(cap_rate):.1%} of the replies hit the token cap"
    bar = winning_bar(params)
    clears = result.z > bar
    if gate_of(params) == "argmax_symmetric":
        clears = result.delta > TIE and (clears or bar == 0)
    if not clears:
        verdict.faults["bar"] = f"delta {result.delta:.4f} with z {result.z:.3f} misses the bar of {bar:g}"


def _check_cover(params: Json, draw: Draw, head: Outcomes, verdict: Verdict) -> None:
    def is_covered(outcomes: Outcomes) -> bool:
        return float(1 - letter_rate(outcomes, ran(outcomes, draw.scored_positions()), "E")) >= params["min_cover"]

    if not is_covered(head):
        verdict.status, verdict.faults = "no_decision", {"head": "too many of the head's replies ended in errors"}
    elif head[0][-1] == NOT_RUN and verdict.scores["n_tasks"] < params["looks"][0] * params["n_tasks"]:
        verdict.status, verdict.faults = "not_scored", {"time": "time ran out before the first look"}
    elif not is_covered(verdict.outcomes):
        verdict.status, verdict.faults = "no_decision", {"cover": "too many of its replies ended in errors"}


def _assess(params: Json, draw: Draw, head: Outcomes, evidence: Evidence) -> Verdict:
    if evidence.excuse:
        return Verdict(evidence.excuse, faults={evidence.excuse: f"not evaluated ({evidence.excuse})"})
    if evidence.kl_tok < params.get("min_kl_tok", 0):
        return Verdict("null_update", evidence.outcomes, faults={"kl_floor": "its KL per token is under the floor"})
    verdict = Verdict("lost", evidence.outcomes)
    recitation_limit = params.get("recite_max_share", 0)
    if 0 < recitation_limit < evidence.recited_share:
        verdict.faults["recitation"] = f"training targets reproduce the pool, at a share of {evidence.recited_share}"
    if 0 < params.get("max_kl_tok", 0) < evidence.kl_tok:
        verdict.faults["kl_ceiling"] = "its KL per token is over the ceiling"
    if gate_of(params) != "argmax_symmetric":
        _drop_early(params, draw, head, verdict)
    _check_scores(params, draw, head, verdict)
    if draw.anchors:
        _check_anchors(params, draw, head, verdict)
    _check_cover(params, draw, head, verdict)
    return verdict


def field_z(draw: Draw, head: Outcomes, finishers: Sequence[Outcomes], entry: Outcomes) -> float:
    """The entry's z against each task's median over the head and the finishers."""
    positions = ran(entry, draw.scored_positions())
    differences = []
    for position in positions:
        median = statistics.median(pass_share(model, position) for model in [head, *finishers])
        differences.append(pass_share(entry, position) - median)
    return estimate([draw.weights[position] for position in positions], differences).z


def judge(params: Json, draw: Draw, head: Outcomes, entries: list[Evidence]) -> list[Verdict]:
    """A verdict for each entry, in queue order. At most one has the status `winner`."""
    verdicts = [_assess(params, draw, head, evidence) for evidence in entries]
    finishers = [verdict.outcomes for verdict in verdicts if verdict.outcomes and verdict.look is None]
    best = None
    for verdict in verdicts:
        if verdict.faults:
            continue
        if gate_of(params) == "field_median" and (
            field_z(draw, head, finishers, verdict.outcomes) <= params["z_field_bar"]
        ):
            verdict.faults["field"] = "it does not beat the field's median"
        elif best is None or verdict.scores["delta"] > best.scores["delta"] + TIE:
            best = verdict
    if best:
        best.status = "winner"
    return verdicts


def is_confirmed(params: Json, retest: Estimate, winning_z: float) -> bool:
    if retest.delta <= TIE:
        return False
    if gate_of(params) == "argmax_symmetric" and params["z_bar"] > 0:
        return min(retest.z, winning_z) > params["z_bar"]
    return True
