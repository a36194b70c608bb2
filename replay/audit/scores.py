"""Published log-probs, cuts, losses and norms against the replay's, each judged by its own measured noise."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from replay.bf16 import Array
from replay.document import Document
from replay.findings import CannotRunError, Findings, check, contrast
from replay.training import objective, rewards
from replay.wording import count

if TYPE_CHECKING:
    from replay.audit.rerun import Rerun
    from replay.engine.replay import Scored

    Source = Callable[[], Rerun]

WITHIN_NOISE, BEYOND_NOISE = 6, 20
NEAR_EXACT = 1e-4
"""A per-token mean this close needs no measure of noise."""
ACCUSING = {"actor_logprob_mean": 0.02, "k3_kl_mean": 0.01, "derail_index": 0.25}
"""The least gap that can be a mismatch. The real trainer's kernels may be noisier than our bf16."""


def _judge(found: Findings, text: str, gap: float, floor: float, noise: Callable[[], float], accusing: float) -> None:
    if gap > floor and gap > floor + WITHIN_NOISE * noise():
        into = found.failures if gap >= max(accusing, BEYOND_NOISE * noise()) else found.doubts
        into.append(f"{text} (noise {noise():.2g})")


def _figure(
    found: Findings, holder: Document, path: str, ours: float, floor: float, noise: Callable[[], float]
) -> None:
    with found.allow_missing():
        text, accusing = contrast(holder.where(path), ours, holder[path]), ACCUSING.get(path, math.inf)
        _judge(found, text, abs(ours - holder[path]), floor, noise, accusing)


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64)))) if len(values) else 0.0


def _logp(scored: "Scored", index: int) -> Array:
    return scored.scores[index].logp_K


def _k3(scored: "Scored", index: int) -> Array:
    reference_K = scored.objectives[index].reference_K
    assert reference_K is not None
    return objective.k3(_logp(scored, index), reference_K)[0]


def _mean_noise(rerun: "Rerun", per_token: Callable[["Scored", int], Array]) -> list[float]:
    """For each row's mean: its own gap, the gap that its tokens' scatter implies, or the rows' usual gap."""
    gaps = [per_token(rerun.second_scored, i) - per_token(rerun.scored, i) for i in range(len(rerun.rows))]
    usual = _rms(np.array([gap.mean() for gap in gaps]))
    return [max(usual, abs(float(gap.mean())), _rms(gap) / math.sqrt(len(gap))) for gap in gaps]


def _row_means(found: Findings, rerun: "Rerun", path: str, per_token: Callable[["Scored", int], Array]) -> float:
    records, noise, worst = rerun.case.records, cache(partial(_mean_noise, rerun, per_token)), 0.0
    for index, row in enumerate(rerun.rows):
        ours = float(per_token(rerun.scored, index).mean(dtype=np.float64))
        _figure(found, records[row], path, ours, NEAR_EXACT, partial(lambda i: noise()[i], index))
        worst = max(worst, abs(ours - records[row].get(path, ours)))
    return worst


@check("replay.logprobs")
def logprobs(found: Findings, source: "Source") -> str:
    worst = _row_means(found, source(), "actor_logprob_mean", _logp)
    return f"{count(len(source().rows), 'mean log-prob')} agree within noise; the largest gap is {worst:.1e}"


@check("replay.k3")
def k3_means(found: Findings, source: "Source") -> str:
    worst = _row_means(found, source(), "k3_kl_mean", _k3)
    return f"{count(len(source().rows), 'k3 mean')} agree within noise; the largest gap is {worst:.1e}"


@check("replay.support")
def support(found: Findings, source: "Source") -> str:
    rerun = source()
    losses, records = rerun.scored.losses, rerun.case.records

    @cache
    def noise(name: str) -> float:
        pairs = zip(losses, rerun.second_scored.losses, strict=True)
        return _rms(np.array([(getattr(a, name) or 0) - (getattr(b, name) or 0) for a, b in pairs]))

    for row, loss, scores in zip(rerun.rows, losses, rerun.scored.scores, strict=True):
        kept, outside, record = len(scores.logp_K), loss.outside_tokens or 0, records[row]
        _figure(found, record, "support_outside_tokens", outside, max(2, kept / 100), partial(noise, "outside_tokens"))
        if loss.logq_mean is not None and record.get("support_logq_mean") is not None:
            # A token at the support's edge has a log q near -4, and may fall on either side.
            edge = 4 * (1 + abs(outside - record.get("support_outside_tokens", outside))) / (kept - outside)
            _figure(found, record, "support_logq_mean", loss.logq_mean, edge, partial(noise, "logq_mean"))
    return "the tokens outside the sampler's support, and the log-probs within it, agree within noise"


def _window_noise(rerun: "Rerun", index: int, window: int) -> float:
    gap_K = _logp(rerun.second_scored, index) - _logp(rerun.scored, index)
    return max(_rms(rewards.window_means(gap_K, window)), _rms(gap_K) / math.sqrt(window))


@check("replay.derail")
def derail(found: Findings, source: "Source") -> str:
    rerun = source()
    rule, rollouts, scored = rerun.replay.recipe.derail, rerun.replay.batch.rows, rerun.scored
    assert rule is not None
    liable = [
        (index, row)
        for index, row in enumerate(rerun.rows)
        if rewards.can_derail(rollouts[row], scored.objectives[index].advantage, rule)
    ]
    if not rerun.case.has_records:
        return _derail_totals(found, rerun, [index for index, _ in liable])
    for index, row in liable:
        means, cut = rewards.window_means(_logp(scored, index), rule.window) - rule.threshold, rerun.cuts[row]
        at = len(means) if cut is None else max(0, cut - rule.window + 1)
        # How far our windows are from allowing this cut: none below the threshold before it, and its own below.
        gap = max(-float(means[:at].min(initial=0)), float(means[at : at + 1].max(initial=0)))
        ours = rewards.derail_index(_logp(scored, index), rule)
        text = contrast(rerun.case.records[row].where("derail_index"), ours, cut)
        _judge(
            found, text, gap, NEAR_EXACT, partial(_window_noise, rerun, index, rule.window), ACCUSING["derail_index"]
        )
    return f"the cuts of {count(len(liable), 'capped, losing rollout')} follow from the head's log-probs"


def _derail_totals(found: Findings, rerun: "Rerun", liable: list[int]) -> str:
    rule, training, differences = rerun.replay.recipe.derail, rerun.case.turn.part("training"), list[str]()
    assert rule is not None
    kept = sum(rewards.kept_tokens(row.length, cut, rule) for row, cut in zip(rerun.case.rows, rerun.cuts, strict=True))
    found.field(training, "loss_tokens", kept, into=differences)
    found.optional(training, "derailed_rollouts", sum(cut is not None for cut in rerun.cuts), into=differences)

    def is_borderline(index: int) -> bool:
        margin = WITHIN_NOISE * _window_noise(rerun, index, rule.window)
        rules = (replace(rule, threshold=rule.threshold + shift) for shift in (-margin, margin))
        return len({rewards.derail_index(_logp(rerun.scored, index), each) for each in rules}) > 1

    if differences and any(map(is_borderline, liable)):
        found.warnings += [f"{text}; a cut lies within noise of its threshold" for text in differences]
    else:
        found.doubts += differences
    return "our own cuts give the published count of tokens"


def _whole_replay(source: "Source") -> "Rerun":
    if not source().case.options.replays:
        raise CannotRunError("--sample runs forward passes alone", excused=True)
    return source()


@check("replay.loss")
def loss(found: Findings, source: "Source") -> str:
    rerun = _whole_replay(source)
    scored, training = rerun.scored, rerun.case.turn.part("training")
    kl_weights = np.array([each.weight * each.objective.kl for each in scored.objectives])
    floor = 1e-6 * math.fsum(abs(each.loss) for each in scored.losses) + NEAR_EXACT * float(kl_weights.sum())

    def noise() -> float:
        gaps = np.array([a.loss - b.loss for a, b in zip(scored.losses, rerun.second_scored.losses, strict=True)])
        rows = kl_weights * _mean_noise(rerun, _k3) if kl_weights.any() else kl_weights
        return max(abs(float(gaps.sum())), float(np.hypot.reduce(np.maximum(np.abs(gaps), rows))))

    ours = scored.objective_loss
    if rerun.case.has_records and scored.objectives[0].objective.support:
        # A row whose every token is outside the support has no policy term, and noise can decide that.
        for record, each, its in zip(rerun.case.records, scored.objectives, scored.losses, strict=True):
            published_empty = record.get("support_outside_tokens", 0) >= len(its.dlogp_K)
            ours += each.weight * each.advantage * (published_empty - (its.logq_mean is None))
    _figure(found, training, "objective_loss", ours, floor, noise)
    return f"the objective is {scored.objective_loss:.6g}; published {training['objective_loss']:.6g}"


@check("replay.gradient_norm")
def gradient_norm(found: Findings, source: "Source") -> str:
    rerun = _whole_replay(source)
    ours, training = rerun.first.step.preclip_norm, rerun.case.turn.part("training")
    # Two gradients' norms differ by no more than their distance, so twice our own distance is ample.
    _figure(found, training, "preclip_gradient_norm", ours, ours / 100, lambda: 2 * rerun.gradient_noise / WITHIN_NOISE)
    return f"the pre-clip norm is {ours:.6g}; published {training['preclip_gradient_norm']:.6g}"


@check("replay.step")
def step(found: Findings, source: "Source") -> str:
    rerun = _whole_replay(source)
    changed, turn = rerun.published[1].total.moved_first, rerun.case.turn
    raw = rerun.first.step.plan.raw_norm
    stated = turn.part("training.train_params.step") if rerun.replay.recipe.update.miner else turn.sgd
    if not rerun.replay.recipe.update.miner or stated.get("raw_update_norm") is not None:
        _figure(found, stated, "raw_update_norm", raw, raw / 100, lambda: abs(raw - rerun.second.step.plan.raw_norm))
    floor = changed / 100 + 4 * math.sqrt(changed)
    path = "projected_changed_elements"
    _figure(found, turn.sgd, path, changed, floor, lambda: abs(changed - rerun.noise.total.moved_second))
    return f"the step has norm {raw:.4g} and changes {count(changed, 'weight')}, about as published"
