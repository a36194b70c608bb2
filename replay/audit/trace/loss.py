"""From the trainer's own log-probs to its loss, and to that loss's slope in each log-prob.

No model stands between these, so they are held to rounding even when the model ran in bf16. That is what shows a term
as small as an early KL penalty. Log-probs that a record lacks are replayed, and their noise is then allowed too.

Shapes: M micro-batches; A all columns of all rows, end to end; K output tokens of one row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from replay.audit.step import PublishedStep, Trace
from replay.audit.trace import gaps
from replay.audit.trace.logprobs import FLOOR
from replay.bf16 import Array, root_mean_square
from replay.checkpoints.tensors import UNIT_ROUNDOFF
from replay.findings import Attempt, Findings, check, contrast
from replay.training.plan import Stage
from replay.training.rows import Readout, Scores, TokenRow
from replay.trust import Basis, CannotRunError, nothing_to_check
from replay.wording import count

if TYPE_CHECKING:
    from replay.audit.trace.replayed import Replayed

SUM_ROUNDING = 12 * UNIT_ROUNDOFF["F32"]
ROUNDINGS = 4
"""Of a token's term, in the type of the log-probs."""
LARGEST_LOG_RATIO = 5.0
LARGEST_KL_GAP = 80.0
"""fp32 overflows soon after."""
LOSS_NOISE = 6.0
SLOPE_NOISE = 12.0
"""In units of the root mean square. Single tokens have long tails."""


@dataclass(frozen=True)
class LogProbs:
    """By row. The policy's may run on into the padding."""

    policy: Sequence[Array]
    reference: Sequence[Array | None]


@dataclass(frozen=True)
class Values:
    loss_M: Array
    slope_A: Array


@dataclass(frozen=True)
class Fit:
    """The trainer's values against one loss's, in units of what is allowed."""

    expected: Values
    allowed: Values
    loss_M: Array
    slope_A: Array

    @property
    def loss(self) -> float:
        return float(self.loss_M.max())

    @property
    def slopes(self) -> float:
        return float(self.slope_A.max(initial=0))

    @property
    def worst(self) -> float:
        return max(self.loss, self.slopes)


def _above_one(top_K: Array | None, bottom_K: Array | None, most: float) -> Array | float:
    """A ratio of probabilities, where it is over 1. It magnifies rounding even in terms that then cancel."""
    if top_K is None or bottom_K is None:
        return 1.0
    return np.exp(np.nan_to_num(top_K - bottom_K).clip(0, most))


class _NoModel:
    """The `Scorer` for rows that already hold all that their loss needs."""

    is_first_update = True

    def policy(self, rows: Sequence[TokenRow], readout: Readout, label: str) -> list[Scores]:
        raise CannotRunError("the loss needs a forward pass of its own")

    def reference(self, rows: Sequence[TokenRow], readout: Readout) -> list[Scores]:
        raise CannotRunError("the reference's log-probs are not known")


class LossJudge:
    """Fits losses to one trace. Making one runs the model, if the trace lacks log-probs."""

    def __init__(self, step: PublishedStep[Trace], replayed: "Attempt[Replayed]") -> None:
        self.trace = trace = step.evidence
        (self._stage,) = step.plan().stages
        self.has_slopes = all(each.slope_T is not None for each in trace.rows)
        self._has_policy = all(each.logp_T is not None for each in trace.rows)
        has_tokens = [each for each in trace.rows if len(each.row.tokens.targets)]
        self.lacks_reference = bool(trace.kl) and any(each.row.reference_K is None for each in has_tokens)
        widths = [len(each.row.tokens.targets if each.logp_T is None else each.logp_T) for each in trace.rows]
        self.rounding = SUM_ROUNDING + ROUNDINGS * trace.roundoff
        self._starts = np.cumsum([0, *widths])
        self.is_exact = not has_tokens or (self._has_policy and not self.lacks_reference)
        self._first = self._second = self._noisy = self._recorded()
        if not self.is_exact:
            self._replay(replayed())
        self.theirs = Values(
            np.array([each.loss for each in trace.micro_batches]),
            np.concatenate([each.slope_T for each in trace.rows]) if self.has_slopes else np.empty(0),
        )
        self.declared = self.fit(self._stage)

    def _recorded(self) -> LogProbs:
        rows = self.trace.rows
        policy = [np.empty(0) if each.logp_T is None else each.logp_T for each in rows]
        return LogProbs(policy, [each.row.reference_K for each in rows])

    def _replay(self, replayed: "Replayed") -> None:
        """Fill in what the record lacks, from each of our two precisions."""
        trace = self.trace
        recorded = self._recorded()

        def filled(*, second: bool, second_reference: bool) -> LogProbs:
            ours = replayed.logps(second=second)
            policy = recorded.policy if self._has_policy else ours
            if not self.lacks_reference:
                return LogProbs(policy, recorded.reference)
            # Our own gap is put beside the trainer's log-probs, so that their noise does not look like KL.
            reference = replayed.score(trace.reference(), trace.readout, second=second_reference)
            rows = zip(policy, ours, reference, strict=True)
            return LogProbs(policy, [each[: len(own)] + (other - own) for each, own, other in rows])

        self._first = filled(second=False, second_reference=False)
        self._second = filled(second=True, second_reference=True)
        # A trainer's two models round apart even while they are equal, as ours do only across precisions.
        self._noisy = filled(second=True, second_reference=False)

    def _evaluate(self, stage: Stage, logps: LogProbs, shift: float = 0.0) -> tuple[Values, Values]:
        """A loss's values, and the size of the terms that each is a sum of."""
        values = Values(np.zeros(len(self.trace.micro_batches)), np.zeros(self._starts[-1]))
        sizes = Values(np.zeros_like(values.loss_M), np.zeros_like(values.slope_A))
        for number, weight in stage.minibatches[0]:
            row = stage.rows[number]
            length = len(row.tokens.targets)
            logp_K = logps.policy[number][:length]
            if len(logp_K) < length:
                raise CannotRunError("the log-probs of the padding are not known")
            if row.reference_K is None and (reference_K := logps.reference[number]) is not None:
                row = replace(row, reference_K=np.concatenate([reference_K, logp_K[len(reference_K) :]]))
            (objective,) = stage.loss.prepare([row], _NoModel())
            with np.errstate(all="ignore"):
                result = objective(Scores(logp_K + shift, np.empty((length, 0)), np.empty((length, 0))), weight)
            columns = slice(self._starts[number], self._starts[number] + length)
            micro_batch = self.trace.rows[number].micro_batch
            values.slope_A[columns] = result.dlogp_K
            values.loss_M[micro_batch] += result.loss
            kl_K = abs(self.trace.kl) * _above_one(row.reference_K, logp_K, LARGEST_KL_GAP)
            term_K = weight * (abs(row.advantage) + kl_K) * _above_one(logp_K, row.old_logp_K, LARGEST_LOG_RATIO)
            sizes.slope_A[columns] = np.abs(result.dlogp_K) + term_K
            sizes.loss_M[micro_batch] += abs(result.loss) + sizes.slope_A[columns].sum()
        return values, sizes

    def fit(self, stage: Stage, *, exactly: LogProbs | None = None) -> Fit:
        """With `exactly`, those log-probs are taken as the trainer's own, and no noise is allowed."""
        logps = exactly or self._first
        is_exact = self.is_exact or exactly is not None
        expected, sizes = self._evaluate(stage, logps)
        # Moving every log-prob a little each way allows for a ratio that rounds to the other side of a clip.
        shift = ROUNDINGS * self.trace.roundoff + (0 if is_exact else FLOOR)
        shifted = [self._evaluate(stage, logps, each)[0] for each in (-shift, shift)]
        loss_M = self.rounding * sizes.loss_M + np.max(
            [np.abs(each.loss_M - expected.loss_M) for each in shifted], axis=0
        )
        slope_A = self.rounding * sizes.slope_A + np.max(
            [np.abs(each.slope_A - expected.slope_A) for each in shifted], axis=0
        )
        if not is_exact:
            noise = self._noise(stage, expected, sizes)
            loss_M += LOSS_NOISE * noise.loss_M
            slope_A += SLOPE_NOISE * noise.slope_A
        return self._against(expected, Values(loss_M, slope_A))

    def _noise(self, stage: Stage, expected: Values, sizes: Values) -> Values:
        """How far the second precision moves each value, or would typically move it."""
        other, _ = self._evaluate(stage, self._noisy)
        moved_A = np.abs(other.slope_A - expected.slope_A)
        counted_A = sizes.slope_A > 0
        usual = root_mean_square(moved_A[counted_A] / sizes.slope_A[counted_A])
        squares_M = np.zeros_like(expected.loss_M)
        for number, _ in stage.minibatches[0]:
            gap_K = self._token_noise(number)
            slope_K = expected.slope_A[self._starts[number] :][: len(gap_K)]
            squares_M[self.trace.rows[number].micro_batch] += np.square(slope_K * gap_K).sum()
        moved_M = np.abs(other.loss_M - expected.loss_M)
        return Values(np.maximum(moved_M, np.sqrt(squares_M)), np.maximum(moved_A, usual * sizes.slope_A))

    def _token_noise(self, number: int) -> Array:
        """In one row's log-probs, where they move the loss's value: through a ratio, or as a factor."""
        row = self.trace.rows[number].row
        length = len(row.tokens.targets)
        if row.old_logp_K is None:
            return np.zeros(length)
        return self._second.policy[number][:length] - self._first.policy[number][:length]

    def _against(self, expected: Values, allowed: Values) -> Fit:
        loss_M = gaps.excess(self.theirs.loss_M, expected.loss_M, allowed.loss_M)
        slope_A = (
            gaps.excess(self.theirs.slope_A, expected.slope_A, allowed.slope_A) if self.has_slopes else np.empty(0)
        )
        return Fit(expected, allowed, loss_M, slope_A)

    def near_misses(self) -> dict[str, Fit]:
        """The fit of each near miss that can be computed from what is known."""
        fits = {name: Attempt(partial(self.fit, stage)) for name, stage in self.trace.near_misses().items()}
        return {name: fit() for name, fit in fits.items() if not fit.error}

    def scaled(self) -> tuple[float, Fit]:
        """The declared loss times the factor that fits best."""
        expected = self.declared.expected
        allowed = self.declared.allowed
        if self.has_slopes:
            factor = gaps.best_factor(self.theirs.slope_A, expected.slope_A)
        else:
            factor = gaps.best_factor(self.theirs.loss_M, expected.loss_M)
        fit = self._against(
            Values(factor * expected.loss_M, factor * expected.slope_A),
            Values(abs(factor) * allowed.loss_M, abs(factor) * allowed.slope_A),
        )
        return factor, fit

    def _without_kl(self) -> Fit:
        """The declared loss with the policy as its own reference, held to rounding."""
        policy = self._first.policy
        rows = [replace(row, reference_K=None) for row in self._stage.rows]
        references = [each[: len(row.tokens.targets)] for each, row in zip(policy, rows, strict=True)]
        return self.fit(replace(self._stage, rows=rows), exactly=LogProbs(policy, references))

    def scaled_kl(self) -> list[str]:
        """As a cause: the KL term times the factor that fits best, if that gives the trainer's values."""
        if not (self.trace.kl and self.has_slopes):
            return []
        without = self._without_kl().expected
        declared = self.declared
        kl = Values(declared.expected.loss_M - without.loss_M, declared.expected.slope_A - without.slope_A)
        factor = gaps.best_factor(self.theirs.slope_A - without.slope_A, kl.slope_A)
        expected = Values(without.loss_M + factor * kl.loss_M, without.slope_A + factor * kl.slope_A)
        if self._against(expected, declared.allowed).worst > 1:
            return []
        return [f"{cause} on the KL term" for cause in gaps.name_factor(factor)]

    def missing_kl(self) -> float | None:
        """For a trainer that scored no reference and has exactly the slopes of a loss with no KL term: how far off
        that is, now that the policy has left its reference.

        Noise in the reference's log-probs could hide a small term, but could not make it vanish to the last digit.
        """
        if not (self.lacks_reference and self.has_slopes):
            return None
        without = self._without_kl()
        with_kl = [self.fit(self._stage, exactly=each) for each in (self._first, self._second)]
        if without.worst > 1 or np.array_equal(without.expected.slope_A, with_kl[0].expected.slope_A):
            return None
        return min(fit.slopes for fit in with_kl)

    def describe_loss(self) -> str:
        worst = int(self.declared.loss_M.argmax())
        name = self.trace.micro_batches[worst].name
        return contrast(f"{name}: loss", float(self.declared.expected.loss_M[worst]), float(self.theirs.loss_M[worst]))

    def describe_slope(self) -> str:
        expected_A = self.declared.expected.slope_A
        at = int(self.declared.slope_A.argmax())
        if self.declared.slopes <= 1:
            at = int(np.abs(self.theirs.slope_A - expected_A).argmax())
        number = int(np.searchsorted(self._starts, at, side="right")) - 1
        traced = self.trace.rows[number]
        token = at - self._starts[number]
        place = f"{traced.name}, {'token' if token < len(traced.row.tokens.targets) else 'padding at'} {token}"
        return contrast(f"{place}: the loss's slope", float(expected_A[at]), float(self.theirs.slope_A[at]))


@check("loss.value")
def value(found: Findings, source: Attempt[LossJudge]) -> str:
    """Each micro-batch's loss is the declared function of its log-probs."""
    judge = source()
    fit = judge.declared
    if not np.isfinite(fit.expected.loss_M).all():
        raise CannotRunError("the loss's own inputs are not finite")
    missing_kl = judge.missing_kl()
    if missing_kl is not None and missing_kl > gaps.ACCUSING_EXCESS:
        reason = "explained by the KL term left out: the policy has left its reference, which was never scored"
        found.note(Basis.RECORD, f"{judge.describe_slope()}; {reason}")
    elif missing_kl is not None:
        found.note(
            Basis.UNEXPLAINED,
            "no reference was scored, and the KL term is still too small to tell whether it is left out",
        )
    elif fit.worst > 1:
        causes = [name for name, miss in judge.near_misses().items() if miss.worst <= 1] or judge.scaled_kl()
        if fit.loss > 1:
            factor, scaled = judge.scaled()
            if scaled.worst <= 1 and (judge.has_slopes or len(fit.loss_M) > 1):
                causes = gaps.name_factor(factor) + causes
            gaps.note(found, judge.describe_loss(), fit.worst if causes else fit.loss, causes, judge.rounding)
        elif causes:
            # The two losses happen to have the same value here, and only their slopes tell them apart.
            gaps.note(found, judge.describe_slope(), fit.slopes, causes, judge.rounding)
    source_of_logps = "the trainer's own log-probs" if judge.is_exact else "replayed log-probs, within their noise"
    return f"the loss of {count(len(fit.loss_M), 'micro-batch')} follows from {source_of_logps}"


@check("gradient.slopes")
def slopes(found: Findings, source: Attempt[LossJudge], *, loss_is_wrong: bool) -> str:
    """What the backward pass started from is the loss's derivative."""
    judge = source()
    if not judge.has_slopes:
        raise nothing_to_check("the record holds none")
    if loss_is_wrong:
        raise nothing_to_check("the loss is already wrong")
    if judge.declared.slopes > 1:
        factor, scaled = judge.scaled()
        causes = gaps.name_factor(factor)
        if scaled.slopes > 1:
            causes = [f"{name} in the backward pass" for name, miss in judge.near_misses().items() if miss.slopes <= 1]
        gaps.note(found, judge.describe_slope(), judge.declared.slopes, causes, judge.rounding)
    return f"the loss's slope in each of {count(len(judge.theirs.slope_A), 'log-prob')} is its derivative"
