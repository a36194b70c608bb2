"""The published weights against the replayed ones, each tensor judged by its own noise.

The thresholds were set with `benchmarks.detection`, whose results are in docs/weights.md.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from replay.audit.outcome.comparison import Comparison
from replay.audit.outcome.noise_sample import CLEARING_SHARE
from replay.checkpoints.tally import Tally
from replay.checkpoints.tensors import spans
from replay.findings import Findings, check
from replay.trust import Basis
from replay.wording import count, join_truncated

if TYPE_CHECKING:
    from replay.audit.outcome.noise_estimate import NoiseEstimate
    from replay.audit.outcome.replayed import Replayed

NOISE_FACTOR = 2.0
TENSOR_NOISE_FACTOR = 5.0
"""One tensor's noise varies more from run to run than the whole model's."""
FEW_WEIGHTS = 5
NEAR_EXACT_ONE_IN = 2000
"""Two fp32 runs differ in a few weights, or in up to one of this many that moved."""
COUNT_DEVIATIONS = 4
ENOUGH_WEIGHTS = 64
"""A tensor in which fewer moved is never accused."""
LEAST_COSINE = 0.5
"""Between our two precisions. Below it, the noise is too high to judge by."""

# A tensor can be accused only if our own two precisions agree on it this well:
STEADY_COSINE = 0.8
STEADY_OPPOSED = 0.05
STEADY_LARGE_OPPOSED = 0.01
# and then only if this share of its weights went the other way, plus some standard errors. Chance gives a half.
REVERSED_SHARE, REVERSED_MARGIN = 0.6, 2.0
UNRELATED_SHARE, UNRELATED_MARGIN = 0.33, 1.5

STRAY_LARGE_OPPOSED = 0.001
"""The share of weights with a large gradient that may move against it, beyond what our noise reverses."""
SUPPORT_FLIPS = 0.02
"""The share of tokens inside the support that may fall on its other side before that alone can turn a tensor."""
MASTER_SLACK = 0.01
"""Of the step's length."""


def is_near_exact(comparison: Comparison) -> bool:
    """No more differs than between two fp32 runs. Those few weights are scattered, and never most of one tensor's."""
    total = comparison.total
    if total.differing > max(FEW_WEIGHTS, total.moved // NEAR_EXACT_ONE_IN) or total.large_gradient_opposed:
        return False
    return not any(
        each.moved >= ENOUGH_WEIGHTS and 2 * each.differing > each.moved for each in comparison.weights.values()
    )


def _exceeds(found: int, noise: float, factor: float) -> bool:
    """Counts scatter by about their square root."""
    return found > factor * noise + COUNT_DEVIATIONS * math.sqrt(factor * noise) + FEW_WEIGHTS


def contradiction(theirs: Tally, noise: Tally) -> str | None:
    """What no noise could do to a tensor that our two precisions agree on."""
    if noise.both >= ENOUGH_WEIGHTS and noise.cosine >= STEADY_COSINE and not theirs.moved_second:
        return f"expected about {count(theirs.moved_first, 'weight')} to move, found none"
    if theirs.both < ENOUGH_WEIGHTS or noise.opposed > STEADY_OPPOSED * noise.both:
        return None
    cosines = f"update cosine expected about {noise.cosine:.2f}, found {theirs.cosine:.2f}"
    if theirs.opposed / theirs.both >= REVERSED_SHARE + REVERSED_MARGIN / math.sqrt(theirs.both):
        return f"{cosines}: it moved the other way"
    large = theirs.large_gradient
    if large < ENOUGH_WEIGHTS or noise.large_gradient_opposed > STEADY_LARGE_OPPOSED * noise.large_gradient:
        return None
    if theirs.large_gradient_opposed / large >= UNRELATED_SHARE + UNRELATED_MARGIN / math.sqrt(large):
        return f"{cosines}: it is unrelated"
    return None


def _support_differs(replayed: "Replayed") -> bool:
    """Tokens at the support's edge fall in or out by chance. Where few are inside, that alone can turn the gradient.

    A count that cannot be read is not known to be ours. It is taken to differ as our two precisions do, and by one
    token at least.
    """
    if replayed.rules.loss.support is None:
        return False
    published = replayed.outcome.rows.or_none()
    flips = 0
    inside = 0
    pairs = zip(replayed.replays.scored().losses, replayed.replays.second_scored().losses, strict=True)
    for row, (first, second) in enumerate(pairs):
        ours = first.outside_tokens or 0
        theirs = published[row].outside_tokens.value if published else None
        if theirs is None:
            flips += max(1, abs(ours - (second.outside_tokens or 0)))
        else:
            flips += abs(ours - theirs)
        inside += len(first.dlogp_K) - ours
    return flips > SUPPORT_FLIPS * inside


def _starts_as_zeros(replayed: "Replayed", name: str) -> bool:
    """We give such a tensor no cap. A trainer might instead cap it at a share of its norm, which is nothing."""
    tensor = replayed.replays.first().step.weights[name]
    return not any(tensor.values(*span).any() for span in spans(tensor.size))


def outliers(replayed: "Replayed") -> list[str]:
    """The tensors that differ from ours by well over their own noise."""
    noise = replayed.noise()
    usual = 1 - noise.total.agreement
    return [
        name
        for name, tally in replayed.against_published().weights.items()
        if _exceeds(tally.differing, max(noise.weights[name].differing, usual * tally.moved), TENSOR_NOISE_FACTOR)
    ]


def is_cleared(comparison: Comparison, estimate: "NoiseEstimate") -> bool:
    """Whether every test of `weights` passes with a good deal less noise than was estimated."""
    theirs, noise = comparison.total, estimate.at_probes.total
    differing = estimate.clearing(noise.differing)
    stray = estimate.clearing(noise.large_gradient_opposed) + STRAY_LARGE_OPPOSED * theirs.large_gradient
    if _exceeds(theirs.differing, differing, NOISE_FACTOR):
        return False
    if _exceeds(theirs.large_gradient_opposed, stray, TENSOR_NOISE_FACTOR):
        return False
    usual = differing / (estimate.weights_per_count * noise.moved)
    for name, tally in comparison.weights.items():
        own = estimate.clearing(estimate.at_probes.weights.get(name, Tally()).differing)
        if _exceeds(tally.differing, max(own, usual * tally.moved), TENSOR_NOISE_FACTOR):
            return False
        # A tensor may have few probes or none, so each is taken to be one that our two precisions agree on.
        if contradiction(tally, Tally(both=tally.moved_first)):
            return False
    return True


def _shares(theirs: Tally, noise: Tally) -> str:
    return f"{theirs.unexplained:.1%} of the update is unexplained, and noise leaves {noise.unexplained:.1%}"


def estimated_from(replayed: "Replayed") -> str:
    """Words for a noise that rests on a sample."""
    return f"estimated from {len(replayed.sampled_rows):,} of {count(len(replayed.stage.rows), 'rollout')}"


@check("weights.agreement")
def weights(found: Findings, source: Callable[[], "Replayed"]) -> str:
    """The candidate is our replay, or lies within noise of it."""
    replayed = source()
    comparison = replayed.against_published()
    if comparison.checkpoint_id == replayed.outcome.candidate_id.value:
        return f"the replay gives the published checkpoint, {comparison.checkpoint_id[:12]}, bit for bit"
    replayed.weights.comparable()
    theirs = comparison.total
    if not theirs.moved:
        return "no weight moved, in the published step or in our replay"
    agree = f"{theirs.agreement:.2%} of {count(theirs.moved, 'moved weight')} agree"
    if is_near_exact(comparison):
        return f"{agree}; {theirs.differing:,} differ"
    estimate = replayed.noise_estimate()
    if estimate and is_cleared(comparison, estimate):
        noise = estimate.at_probes.total
        return f"{agree}, within noise ({noise.agreement:.2%}, {estimated_from(replayed)}); {_shares(theirs, noise)}"

    noise = replayed.noise().total
    basis = Basis.NOISE if _support_differs(replayed) else Basis.RECORD
    for name, tally in comparison.weights.items():
        if fault := contradiction(tally, replayed.noise().weights[name]):
            is_stuck_at_zero = not tally.moved_second and _starts_as_zeros(replayed, name)
            found.note(Basis.INFERENCE if is_stuck_at_zero else basis, f"{name}: {fault}")
    shares = _shares(theirs, noise)
    stray = noise.large_gradient_opposed + STRAY_LARGE_OPPOSED * theirs.large_gradient
    if noise.cosine < LEAST_COSINE:
        found.note(
            Basis.NOISE, f"the noise is too high to judge: our own two precisions have cosine {noise.cosine:.2f}"
        )
    elif _exceeds(theirs.differing, noise.differing, NOISE_FACTOR):
        found.note(Basis.NOISE, f"{agree}, where noise allows {noise.agreement:.2%}; {shares}")
    elif _exceeds(theirs.large_gradient_opposed, stray, TENSOR_NOISE_FACTOR):
        found.note(
            Basis.NOISE,
            f"{count(theirs.large_gradient_opposed, 'weight')} moved against a large gradient, "
            f"where noise reverses {noise.large_gradient_opposed:,}",
        )
    if odd := outliers(replayed):
        found.note(Basis.NOISE, f"well above their own noise: {join_truncated(odd, 2)}")
    return f"{agree}, within noise ({noise.agreement:.2%}); {shares}"


@check("master.agreement")
def master(found: Findings, source: Callable[[], "Replayed"]) -> str:
    """The next step starts from the master, so an edit that bf16 rounds away still counts."""
    replayed = source()
    theirs = replayed.against_published().master_total
    length = math.sqrt(theirs.first_size)
    cosine = f"the master's change has cosine {theirs.cosine:.4f} with ours"
    if theirs.distance <= MASTER_SLACK * length:
        return f"{cosine}, and lies within {MASTER_SLACK:.0%} of it"
    if estimate := replayed.noise_estimate():
        distance = CLEARING_SHARE * estimate.comparison().master_total.distance
        if theirs.distance <= MASTER_SLACK * length + NOISE_FACTOR * distance:
            return f"{cosine}, within noise ({estimated_from(replayed)})"
    noise = replayed.noise().master_total
    if theirs.distance > MASTER_SLACK * length + NOISE_FACTOR * noise.distance:
        away = f"{theirs.distance:.3g} from ours, where noise gives {noise.distance:.3g}"
        found.note(Basis.NOISE, f"the new master lies {away} and the step is {length:.3g} long")
    return f"{cosine}, within noise"


def section(replayed: "Replayed") -> dict[str, Any]:
    """The report's `weights`."""
    comparison = replayed.against_published()
    measured = replayed.noise() if replayed.replays.noise_was_measured else None
    tensors = {
        name: tally.figures() | {"noise_agreement": measured.weights[name].agreement if measured else None}
        for name, tally in comparison.weights.items()
    }
    return comparison.total.figures() | {
        "noise": _noise_figures(replayed, measured),
        "outliers": outliers(replayed) if measured else [],
        "tensors": tensors,
    }


def _noise_figures(replayed: "Replayed", measured: Comparison | None) -> dict[str, Any] | None:
    precision = {"precision": replayed.replays.second_precision}
    if measured:
        return measured.total.figures() | precision | {"estimated_from": None}
    if replayed.sampled_rows and (estimate := replayed.noise_estimate()):
        return estimate.comparison().total.figures() | precision | {"estimated_from": list(replayed.sampled_rows)}
    return None
