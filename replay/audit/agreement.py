"""The published weights against the replayed ones, each tensor judged by its own noise."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from replay.checkpoints.tally import Tally
from replay.findings import Findings, check
from replay.wording import count, join_truncated

if TYPE_CHECKING:
    from replay.audit.rerun import Rerun

NOISE_FACTOR = 2.0
TENSOR_NOISE_FACTOR = 5.0
"""One tensor's noise varies more from run to run than the whole model's."""
ENOUGH_WEIGHTS = 64
LEAST_COSINE = 0.5


def is_near_exact(tally: Tally) -> bool:
    """No more than two fp32 runs differ by."""
    return tally.differing <= max(5, tally.moved // 2000) and not tally.loud_opposed


def _exceeds(found: int, noise: float, factor: float) -> bool:
    """Counts scatter by about their square root."""
    return found > factor * noise + 4 * math.sqrt(factor * noise) + 5


def contradiction(theirs: Tally, noise: Tally) -> str | None:
    """What no noise could do to a tensor that our two precisions agree on."""
    if noise.both >= ENOUGH_WEIGHTS and noise.cosine >= 0.8 and not theirs.moved_second:
        return f"expected about {count(theirs.moved_first, 'weight')} to move, found none"
    if theirs.both >= ENOUGH_WEIGHTS and noise.opposed <= 0.05 * noise.both:
        if theirs.opposed / theirs.both >= 0.6 + 2 / math.sqrt(theirs.both):
            return f"update cosine expected about {noise.cosine:.2f}, found {theirs.cosine:.2f}: it moved the other way"
        is_testable = theirs.loud >= ENOUGH_WEIGHTS and noise.loud_opposed <= 0.01 * noise.loud
        if is_testable and theirs.loud_opposed / theirs.loud >= 0.33 + 1.5 / math.sqrt(theirs.loud):
            return f"update cosine expected about {noise.cosine:.2f}, found {theirs.cosine:.2f}: it is unrelated"
    return None


def _support_differs(rerun: "Rerun") -> bool:
    """Tokens at the support's edge fall in or out by chance. Where few are inside, that alone can turn the gradient."""
    if rerun.replay.recipe.objective.support is None or not rerun.case.has_records:
        return False
    losses, records = rerun.scored.losses, rerun.case.records
    outside = [loss.outside_tokens or 0 for loss in losses]
    flips = sum(
        abs(ours - record.get("support_outside_tokens", ours)) for ours, record in zip(outside, records, strict=True)
    )
    return flips > 0.02 * (sum(len(loss.dlogp_K) for loss in losses) - sum(outside))


def outliers(rerun: "Rerun") -> list[str]:
    theirs, noise = rerun.published[1].weights, rerun.noise.weights
    usual = 1 - rerun.noise.total.agreement
    return [
        name
        for name, tally in theirs.items()
        if _exceeds(tally.differing, max(noise[name].differing, usual * tally.moved), TENSOR_NOISE_FACTOR)
    ]


@check("weights.agreement")
def weights(found: Findings, source: Callable[[], "Rerun"]) -> str:
    rerun = source()
    replayed_id, comparison = rerun.published
    if replayed_id == rerun.case.turn.get("candidate.id"):
        return f"the replay gives the published checkpoint, {replayed_id[:12]}, bit for bit"
    rerun.weights.comparable()
    theirs = comparison.total
    agree = f"{theirs.agreement:.2%} of {count(theirs.moved, 'moved weight')} agree"
    if is_near_exact(theirs):
        return f"{agree}; {theirs.differing:,} differ"
    noise = rerun.noise.total
    into = found.doubts if _support_differs(rerun) else found.failures
    for name, tally in comparison.weights.items():
        if fault := contradiction(tally, rerun.noise.weights[name]):
            into.append(f"{name}: {fault}")
    shares = f"{theirs.unexplained:.1%} of the update is unexplained, and noise leaves {noise.unexplained:.1%}"
    if noise.cosine < LEAST_COSINE:
        found.doubts.append(f"the noise is too high to judge: our own two precisions have cosine {noise.cosine:.2f}")
    elif _exceeds(theirs.differing, noise.differing, NOISE_FACTOR):
        found.doubts.append(f"{agree}, where noise allows {noise.agreement:.2%}; {shares}")
    elif _exceeds(theirs.loud_opposed, noise.loud_opposed + 0.001 * theirs.loud, TENSOR_NOISE_FACTOR):
        against = count(theirs.loud_opposed, "weight")
        found.doubts.append(f"{against} moved against a large gradient, where noise reverses {noise.loud_opposed:,}")
    if odd := outliers(rerun):
        found.doubts.append(f"well above their own noise: {join_truncated(odd, 2)}")
    return f"{agree}, within noise ({noise.agreement:.2%}); {shares}"


@check("master.agreement")
def master(found: Findings, source: Callable[[], "Rerun"]) -> str:
    """The next turn starts from the master, so an edit that bf16 rounds away still counts."""
    rerun = source()
    theirs = sum(rerun.published[1].master.values(), Tally())
    length = math.sqrt(theirs.first_size)
    if theirs.distance > 0.01 * length:
        noise = sum(rerun.noise.master.values(), Tally())
        if theirs.distance > 0.01 * length + NOISE_FACTOR * noise.distance:
            away = f"{theirs.distance:.3g} from ours, where noise gives {noise.distance:.3g}"
            found.doubts.append(f"the new master lies {away} and the step is {length:.3g} long")
    return f"the master's change has cosine {theirs.cosine:.4f} with ours, within noise"


def section(rerun: "Rerun") -> dict[str, Any]:
    comparison, noise = rerun.published[1], rerun.noise if rerun.noise_was_measured else None
    tensors = {
        name: tally.figures() | {"noise_agreement": noise.weights[name].agreement if noise else None}
        for name, tally in comparison.weights.items()
    }
    return comparison.total.figures() | {
        "noise": noise.total.figures() | {"precision": rerun.second_precision} if noise else None,
        "outliers": outliers(rerun) if noise else [],
        "tensors": tensors,
    }
