"""A trainer's own figures beside our replay's.

A cheat can attach an honest run's report to any adapter, so these vouch for nothing. They show early whether we read
the batch as the trainer did.
"""

import math
import statistics
from collections.abc import Sequence

from replay.audit.adaptation import AdapterClaims, Training
from replay.audit.adapter.kl import PRIVATE
from replay.audit.adapter.products import ratio
from replay.audit.adapter.proofs import NORM_TOLERANCE
from replay.audit.adapter.retraining import Replay, Retraining
from replay.findings import Findings, check
from replay.trust import Basis, CannotRunError, nothing_to_check
from replay.wording import count, sentence

GRADIENT_NORM_TOLERANCE = 0.05
"""Honest bf16 runs are within about 1% at first, and their median error stays under this."""
OVER_NOISE = 3.0
"""A gap must also be this many times that between our two replays."""
STEP_NORM_AT_ONCE = 0.02
"""A step's norm this near the published one needs no second replay."""
STEP_NORM_TOLERANCE = 0.1
"""Honest runs of 128 updates differ in size by a few percent, and another rate or pass by 16% or more."""


def _median_gap(theirs: Sequence[float | None], ours: Sequence[float]) -> float | None:
    """As a share of the larger of each pair, which keeps it finite."""
    pairs = [(stated, own) for stated, own in zip(theirs, ours, strict=False) if stated is not None]
    gaps = [ratio(abs(stated - own), max(abs(stated), own)) for stated, own in pairs]
    return statistics.median(gaps) if gaps else None


def norm_gap(replay: Replay, claims: AdapterClaims | None, updates: int) -> float | None:
    """Between the first so many gradient norms and the published ones. None if none is published."""
    return _median_gap(claims.gradient_norms if claims else (), replay.history(updates).gradient_norms)


def first_update_news(run: Retraining, claims: AdapterClaims | None) -> str:
    """What the user is told as soon as the first update is done."""
    history = run.first.history(1)

    def beside(ours: float, theirs: Sequence[float | None]) -> str:
        """A first loss is often 0 but for rounding."""
        shown = [f"{round(value, 7) + 0.0:.6g}" for value in (ours, *theirs[:1]) if value is not None]
        return shown[0] + "".join(f" (published: {each})" for each in shown[1:])

    loss = beside(history.losses[0], claims.losses if claims else ())
    norm = beside(history.gradient_norms[0], claims.gradient_norms if claims else ())
    return sentence(f"first update of {run.plan.updates:,}: loss {loss}, gradient norm {norm}")


def _compare_norms(found: Findings, run: Retraining, claims: AdapterClaims | None, updates: int, what: str) -> str:
    gap = norm_gap(run.first, claims, updates)
    if gap is None:
        raise nothing_to_check("no gradient norm is published")
    text = f"{what} {gap:.1%} from the published"
    if gap > GRADIENT_NORM_TOLERANCE:
        second = run.second().history(updates).gradient_norms
        noise = _median_gap(second, run.first.history(updates).gradient_norms) or 0.0
        text += f", and {noise:.1%} from our {run.second().precision} replay's"
        if gap > OVER_NOISE * noise:
            found.note(Basis.ODDITY, f"{text}; the trainer may be noisier, or may have read the batch another way")
    return text


@check("replay.first_update", advice=True)
def check_first_update(found: Findings, run: Retraining, claims: AdapterClaims | None) -> str:
    """It needs only its own rows, and no drift has begun."""
    return _compare_norms(found, run, claims, 1, "our first gradient norm is")


@check("replay.gradient_norms", advice=True)
def check_gradient_norms(found: Findings, run: Retraining, claims: AdapterClaims | None, updates: int) -> str:
    """One honest update's norm can be far off, so the median is compared."""
    if updates == 1:
        raise nothing_to_check("a median needs more than the first update")
    return _compare_norms(found, run, claims, updates, f"over {count(updates, 'update')} our median gradient norm is")


def compare_step_norm(found: Findings, run: Retraining, training: Training) -> str:
    """For an entry whose adapter is private. Its size is all that is published of it, so this can only doubt."""
    stated, cap = training.stated_norms(), run.recipe.norm_cap
    before_cap = stated.get("norm_before_cap", stated.get("step_norm", math.inf))
    if "step_norm" in stated and not math.isclose(stated["step_norm"], min(before_cap, cap), rel_tol=NORM_TOLERANCE):
        found.note(
            Basis.UNEXPLAINED, f"step_norm is {stated['step_norm']:.6g}, and should be {min(before_cap, cap):.6g}"
        )
    if "norm_before_cap" not in stated and before_cap >= cap * (1 - NORM_TOLERANCE):
        raise CannotRunError("step_norm is the batch's own cap, and norm_before_cap is missing")
    ours = {run.first.precision: run.first.norm_before_cap()}
    first = run.first.norm_before_cap()
    if abs(before_cap - first) > STEP_NORM_AT_ONCE * first:
        ours[run.second().precision] = run.second().norm_before_cap()
    measured = " and ".join(f"{norm:.4g} in {precision}" for precision, norm in ours.items())
    text = f"before any cap, the adapter's norm is published as {before_cap:.4g}, and our replay gives {measured}"
    allowed = STEP_NORM_TOLERANCE * first + OVER_NOISE * (max(ours.values()) - min(ours.values()))
    if min(abs(before_cap - norm) for norm in ours.values()) > allowed:
        found.note(Basis.NOISE, f"{text}, where noise explains {allowed:.2g}; {PRIVATE}")
    return text
