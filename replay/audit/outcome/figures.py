"""Published log-probs, cuts, losses and norms against the replay's, each judged by its own measured noise.

Shapes: K kept output tokens of one row. An index counts the scored rows, which may be a sample of the batch's.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import median_low
from typing import TYPE_CHECKING

import numpy as np

from replay.audit.outcome.agreement import estimated_from
from replay.audit.outcome.noise_sample import CLEARING_SHARE
from replay.audit.step import Stated
from replay.bf16 import Array, root_mean_square
from replay.findings import Findings, check, contrast
from replay.training.derail import Derail, is_liable, kept_tokens
from replay.training.losses.dual_clip import DualClipObjective, k3
from replay.training.rows import RowLoss, mean
from replay.trust import Basis, nothing_to_check
from replay.wording import count

if TYPE_CHECKING:
    from replay.audit.outcome.replayed import Replayed
    from replay.engine.run import Scored

    Source = Callable[[], Replayed]
    PerToken = Callable[[Scored, int], Array]

WITHIN_NOISE = 6
BEYOND_NOISE = 20
"""In units of the gap between our two precisions. Between the two lies a doubt."""
NEAR_EXACT = 1e-4
"""A per-token mean this close needs no measure of noise."""
CLOSE_SHARE = 0.01
"""The same for a norm or a count, as a share of it."""
SUM_ROUNDING = 1e-6
"""The objective nearly cancels, so this is a share of the size of its terms."""
EDGE_LOGQ = 4
"""A token at the support's edge has a log q near minus this, and may fall on either side."""
EDGE_TOKENS = 2
COUNT_DEVIATIONS = 4
LEAST_MISS = 0.01
"""A row that the model is surer of says little of its logits' noise."""
ROWS_FOR_BIAS = 5
"""Fewer sampled rows cannot tell a bias that all rows share from their own scatter."""

# The least gaps that can be a mismatch. A real trainer's kernels may be noisier than our bf16.
ACCUSING_LOGPROB = 0.02
ACCUSING_K3 = 0.01
ACCUSING_WINDOW = 0.25


@dataclass(frozen=True)
class Noise:
    """A figure's noise. Each way takes a pass of the model, so it is called only for a gap that needs it."""

    measure: Callable[[], float]
    estimate: Callable[[], float | None] = lambda: None
    """From a sample of the rows, if there is one."""
    estimate_own: Callable[[], float | None] = lambda: None
    """From the figure's own row, in which one rare token can be far noisier than any in the sample."""


def _judge(found: Findings, text: str, gap: float, floor: float, noise: Noise, accusing: float) -> None:
    if gap <= floor:
        return
    for estimate in (noise.estimate, noise.estimate_own):
        if gap <= floor + CLEARING_SHARE * WITHIN_NOISE * (estimate() or 0):
            return
    measured = noise.measure()
    if gap <= floor + WITHIN_NOISE * measured:
        return
    basis = Basis.RECORD if gap >= max(accusing, BEYOND_NOISE * measured) else Basis.NOISE
    found.note(basis, f"{text} (noise {measured:.2g})")


def _figure(
    found: Findings,
    stated: Stated[float] | Stated[int],
    ours: float,
    floor: float,
    noise: Noise,
    accusing: float = math.inf,
) -> None:
    with found.allow_missing():
        theirs = stated.require()
        _judge(found, contrast(stated.origin, ours, theirs), abs(ours - theirs), floor, noise, accusing)


def _within_noise(replayed: "Replayed") -> str:
    is_estimated = replayed.sampled_rows and not replayed.replays.has_second_scores
    return f"within noise ({estimated_from(replayed)})" if is_estimated else "within noise"


def _logp(scored: "Scored", index: int) -> Array:
    return scored.scores[index].logp_K


def _k3(scored: "Scored", index: int) -> Array:
    objective = scored.terms[index].objective
    assert isinstance(objective, DualClipObjective) and objective.reference_K is not None
    return k3(_logp(scored, index), objective.reference_K)[0]


def _token_noise(replayed: "Replayed", per_token: "PerToken", index: int) -> Array:
    return per_token(replayed.replays.second_scored(), index) - per_token(replayed.replays.scored(), index)


def _mean_noise(replayed: "Replayed", per_token: "PerToken") -> list[float]:
    """For each row's mean: its own gap, the gap that its tokens' scatter implies, or the rows' usual gap."""
    gaps = [_token_noise(replayed, per_token, index) for index in range(len(replayed.rows))]
    usual = root_mean_square(np.array([gap.mean() for gap in gaps]))
    return [max(usual, _own_noise(gap)) for gap in gaps]


def _own_noise(gap_K: Array) -> float:
    return max(abs(float(gap_K.mean())), root_mean_square(gap_K) / math.sqrt(len(gap_K)))


def _single_row_noise(replayed: "Replayed", per_token: "PerToken", row: int) -> float | None:
    second = replayed.replays.second_of_row(row) if replayed.sampled_scores() else None
    return _own_noise(per_token(second, 0) - per_token(replayed.replays.scored(), row)) if second else None


def _sampled_logp_gaps(replayed: "Replayed") -> list[Array]:
    """Between our two precisions, for each sampled row. There are none without a sample."""
    sample = replayed.sampled_scores()
    if sample is None:
        return []
    first = replayed.replays.scored()
    return [_logp(sample, index) - _logp(first, row) for index, row in enumerate(sample.rows)]


def _miss(logp_K: Array) -> Array:
    """1 - p: the share of the logits' noise that reaches a token's log-prob."""
    return -np.expm1(logp_K.astype(np.float64))


def _k3_sensitivity(scored: "Scored", index: int) -> Array:
    """The reference was not run again, and its logits are taken to be as noisy as the head's."""
    objective = scored.terms[index].objective
    assert isinstance(objective, DualClipObjective) and objective.reference_K is not None
    logp_K = _logp(scored, index)
    return k3(logp_K, objective.reference_K)[1] * np.hypot(_miss(logp_K), _miss(objective.reference_K))


def _estimated_mean_noise(replayed: "Replayed", per_token: "PerToken") -> list[float] | None:
    """As `_mean_noise`, from the noise of the sampled rows' logits, and how far that would move each row's mean."""
    sample = replayed.sampled_scores()
    if sample is None:
        return None
    first = replayed.replays.scored()
    misses = [_miss(scores.logp_K) for scores in first.scores]
    pairs = list(zip(_sampled_logp_gaps(replayed), (misses[row] for row in sample.rows), strict=True))
    scatter = median_low(root_mean_square(gap_K) / max(root_mean_square(miss_K), LEAST_MISS) for gap_K, miss_K in pairs)
    sensitivities = misses if per_token is _logp else [_k3_sensitivity(first, row) for row in range(len(misses))]
    own = np.array([scatter * root_mean_square(each) / math.sqrt(max(len(each), 1)) for each in sensitivities])
    if per_token is _logp and len(pairs) >= ROWS_FOR_BIAS:
        own = np.hypot(own, median_low(mean(gap_K) for gap_K, _ in pairs))
    return np.maximum(own, root_mean_square(own)).tolist()


def _row_means(
    found: Findings, replayed: "Replayed", stated: Sequence[Stated[float]], per_token: "PerToken", accusing: float
) -> float:
    """Judge each scored row's mean, and return the largest gap."""
    measured = cache(partial(_mean_noise, replayed, per_token))
    estimated = cache(partial(_estimated_mean_noise, replayed, per_token))

    def noise(index: int) -> Noise:
        return Noise(
            measure=lambda: measured()[index],
            estimate=lambda: each[index] if (each := estimated()) else None,
            estimate_own=partial(_single_row_noise, replayed, per_token, index),
        )

    worst = 0.0
    for index, row in enumerate(replayed.rows):
        ours = mean(per_token(replayed.replays.scored(), index))
        _figure(found, stated[row], ours, NEAR_EXACT, noise(index), accusing)
        worst = max(worst, abs(ours - stated[row].or_else(ours)))
    return worst


@check("replay.logprobs")
def logprobs(found: Findings, source: "Source") -> str:
    """Each row's mean log-prob under the head."""
    replayed = source()
    stated = [row.logprob_mean for row in replayed.outcome.rows()]
    worst = _row_means(found, replayed, stated, _logp, ACCUSING_LOGPROB)
    return (
        f"{count(len(replayed.rows), 'mean log-prob')} agree {_within_noise(replayed)}; the largest gap is {worst:.1e}"
    )


@check("replay.k3")
def k3_means(found: Findings, source: "Source") -> str:
    """Each row's mean KL from the reference."""
    replayed = source()
    stated = [row.k3_mean for row in replayed.outcome.rows()]
    worst = _row_means(found, replayed, stated, _k3, ACCUSING_K3)
    return f"{count(len(replayed.rows), 'k3 mean')} agree {_within_noise(replayed)}; the largest gap is {worst:.1e}"


def _gaps(first: Sequence[RowLoss], second: Sequence[RowLoss], name: str) -> Array:
    return np.array([(getattr(a, name) or 0) - (getattr(b, name) or 0) for a, b in zip(first, second, strict=True)])


@check("replay.support")
def support(found: Findings, source: "Source") -> str:
    """Each row's tokens outside the sampler's support, and its mean log-prob within it."""
    replayed = source()
    losses = replayed.replays.scored().losses
    published = replayed.outcome.rows()

    @cache
    def measure(name: str) -> float:
        return root_mean_square(_gaps(losses, replayed.replays.second_scored().losses, name))

    @cache
    def estimate(name: str) -> float | None:
        """The mean gap is less than the root mean square, and one wild row moves it less."""
        if sample := replayed.sampled_scores():
            return mean(np.abs(_gaps([losses[row] for row in sample.rows], sample.losses, name)))
        return None

    def noise(name: str) -> Noise:
        return Noise(partial(measure, name), partial(estimate, name))

    for row, loss in zip(replayed.rows, losses, strict=True):
        stated = published[row]
        kept = len(loss.dlogp_K)
        outside = loss.outside_tokens or 0
        floor = max(EDGE_TOKENS, kept * CLOSE_SHARE)
        _figure(found, stated.outside_tokens, outside, floor, noise("outside_tokens"))
        if loss.logq_mean is not None and stated.logq_mean.value is not None:
            flips = 1 + abs(outside - stated.outside_tokens.or_else(outside))
            floor = EDGE_LOGQ * flips / (kept - outside)
            _figure(found, stated.logq_mean, loss.logq_mean, floor, noise("logq_mean"))
    return f"the tokens outside the sampler's support, and the log-probs within it, agree {_within_noise(replayed)}"


def _window_noise(replayed: "Replayed", rule: Derail, index: int) -> float:
    gap_K = _token_noise(replayed, _logp, index)
    return max(root_mean_square(rule.window_means(gap_K)), root_mean_square(gap_K) / math.sqrt(rule.window))


def _estimated_window_noise(replayed: "Replayed", rule: Derail) -> float | None:
    gaps = _sampled_logp_gaps(replayed)
    return median_low(map(root_mean_square, gaps)) / math.sqrt(rule.window) if gaps else None


@check("replay.derail")
def derail(found: Findings, source: "Source") -> str:
    """Each published cut follows from the head's log-probs."""
    replayed = source()
    rule = replayed.rules.loss.derail
    assert rule is not None
    scored = replayed.replays.scored()
    liable = [index for index, row in enumerate(replayed.rows) if is_liable(replayed.stage.rows[row])]
    published = replayed.outcome.rows.or_none()
    if published is None:
        return _derail_totals(found, replayed, rule, liable)
    if not liable:
        raise nothing_to_check("no scored rollout is both capped and losing, so none can be cut")
    for index in liable:
        stated = published[replayed.rows[index]].derail_index
        margins = rule.window_means(_logp(scored, index)) - rule.threshold
        if stated.value is None:
            # A cut so late that its tail keeps every token changes nothing, so it may go unstated.
            margins = margins[: max(0, len(margins) - rule.tail - 1)]
        at = len(margins) if stated.value is None else max(0, stated.value - rule.window + 1)
        # How far our windows are from allowing this cut: none below the threshold before it, and its own below.
        gap = max(-float(margins[:at].min(initial=0)), float(margins[at : at + 1].max(initial=0)))
        text = contrast(stated.origin, rule.index(_logp(scored, index)), stated.value)
        noise = Noise(partial(_window_noise, replayed, rule, index), partial(_estimated_window_noise, replayed, rule))
        _judge(found, text, gap, NEAR_EXACT, noise, ACCUSING_WINDOW)
    return f"the cuts of {count(len(liable), 'capped, losing rollout')} follow from the head's log-probs"


def _derail_totals(found: Findings, replayed: "Replayed", rule: Derail, liable: list[int]) -> str:
    """With no figures by row, our own cuts are held against the totals."""
    rows = replayed.stage.rows
    stated = replayed.outcome.update
    totals = Findings()
    stated.loss_tokens.expect(totals, sum(kept_tokens(len(row.tokens.targets), row.derail_index, rule) for row in rows))
    stated.derailed_rows.expect_if_stated(totals, sum(row.derail_index is not None for row in rows))
    found.note(Basis.UNREAD, *totals.texts(Basis.UNREAD))

    def is_borderline(index: int) -> bool:
        margin = WITHIN_NOISE * _window_noise(replayed, rule, index)
        logp_K = _logp(replayed.replays.scored(), index)
        lower, higher = (replace(rule, threshold=rule.threshold + shift) for shift in (-margin, margin))
        return lower.index(logp_K) != higher.index(logp_K)

    if totals.contradictions and any(map(is_borderline, liable)):
        found.note(
            Basis.ODDITY, *[f"{text}; a cut lies within noise of its threshold" for text in totals.contradictions]
        )
    else:
        found.note(Basis.NOISE, *totals.contradictions)
    return "our own cuts give the published count of tokens"


def _whole_replay(source: "Source") -> "Replayed":
    if not source().weights.options.replays:
        raise nothing_to_check("--sample runs forward passes alone")
    return source()


@check("replay.loss")
def loss(found: Findings, source: "Source") -> str:
    """The update's objective."""
    replayed = _whole_replay(source)
    scored = replayed.replays.scored()
    kl_weights = np.array([term.weight * replayed.rules.loss.kl for term in scored.terms])
    floor = SUM_ROUNDING * math.fsum(abs(each.loss) for each in scored.losses) + NEAR_EXACT * float(kl_weights.sum())

    def noise() -> float:
        pairs = zip(scored.losses, replayed.replays.second_scored().losses, strict=True)
        gaps = np.array([first.loss - second.loss for first, second in pairs])
        of_kl = kl_weights * _mean_noise(replayed, _k3) if kl_weights.any() else kl_weights
        return max(abs(float(gaps.sum())), float(np.hypot.reduce(np.maximum(np.abs(gaps), of_kl))))

    def estimate() -> float | None:
        of_k3 = _estimated_mean_noise(replayed, _k3) if kl_weights.any() else None
        return float(np.hypot.reduce(kl_weights * of_k3)) if of_k3 else None

    ours = scored.objective_loss
    published = replayed.outcome.rows.or_none()
    if published is not None and replayed.rules.loss.support:
        # A row whose every token is outside the support has no policy term, and noise can decide that.
        for stated, row, term, its in zip(published, replayed.stage.rows, scored.terms, scored.losses, strict=True):
            theirs_is_empty = stated.outside_tokens.or_else(0) >= len(its.dlogp_K)
            ours_is_empty = its.logq_mean is None
            if theirs_is_empty and not ours_is_empty:
                ours += term.weight * row.advantage
            elif ours_is_empty and not theirs_is_empty:
                ours -= term.weight * row.advantage
    stated_loss = replayed.outcome.update.loss
    _figure(found, stated_loss, ours, floor, Noise(noise, estimate))
    return f"the objective is {scored.objective_loss:.6g}; published {stated_loss.require():.6g}"


@check("replay.gradient_norm")
def gradient_norm(found: Findings, source: "Source") -> str:
    """Two gradients' norms differ by no more than their distance, so twice our own distance is ample."""
    replayed = _whole_replay(source)
    ours = replayed.replays.first().step.preclip_norm
    stated = replayed.outcome.update.gradient_norm

    def estimate() -> float | None:
        estimated = replayed.noise_estimate()
        return 2 * estimated.gradient_distance / WITHIN_NOISE if estimated else None

    noise = Noise(lambda: 2 * replayed.gradient_noise() / WITHIN_NOISE, estimate)
    _figure(found, stated, ours, ours * CLOSE_SHARE, noise)
    return f"the pre-clip norm is {ours:.6g}; published {stated.require():.6g}"


@check("replay.step")
def step_size(found: Findings, source: "Source") -> str:
    """The step's norm, and how many weights it changes."""
    replayed = _whole_replay(source)
    stated = replayed.outcome.update
    changed = replayed.against_published().total.moved_first
    raw = replayed.rule_of(replayed.replays.first()).raw_norm

    def norm_noise() -> float:
        return abs(raw - replayed.rule_of(replayed.replays.second()).raw_norm)

    if stated.raw_step_norm is not None:
        _figure(found, stated.raw_step_norm, raw, raw * CLOSE_SHARE, Noise(norm_noise))
    floor = changed * CLOSE_SHARE + COUNT_DEVIATIONS * math.sqrt(changed)
    count_noise = Noise(lambda: abs(changed - replayed.noise().total.moved_second))
    _figure(found, stated.changed_weights, changed, floor, count_noise)
    return f"the step has norm {raw:.4g} and changes {count(changed, 'weight')}, about as published"
