"""Stage `loss`, first half: from the batch and the weights to the log-probs, within measured noise.

Shapes: K output tokens of one row, R rows.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from replay.audit.trace import gaps
from replay.bf16 import Array, root_mean_square
from replay.findings import Findings, check
from replay.training.rows import Readout
from replay.trust import nothing_to_check
from replay.wording import count

if TYPE_CHECKING:
    from replay.audit.trace.replayed import Replayed

    Source = Callable[[], Replayed]

FLOOR = 3e-4
"""A root mean square gap this small needs no measure of noise. Left padding alone changes how angles round."""
POOLED_NOISE = 3.0
ROW_NOISE = 6.0
"""One row's noise varies more than the batch's."""

LogProbs = Sequence[Array | None]
"""By row. None where there is nothing to compare."""


def _excess(theirs: LogProbs, ours: Sequence[Array], noise: Sequence[Array], roundoff: float) -> tuple[float, int]:
    """The worst gap of the whole batch or of any row, in units of what is allowed, and the worst row."""
    rows = [row for row, each in enumerate(theirs) if each is not None and len(each)]
    gaps_K = [np.nan_to_num(np.asarray(theirs[row]) - ours[row], nan=np.inf) for row in rows]
    usual = root_mean_square(np.concatenate([noise[row] for row in rows]))
    floor = FLOOR + 2 * roundoff * root_mean_square(np.concatenate([ours[row] for row in rows]))
    with np.errstate(over="ignore"):
        pooled = root_mean_square(np.concatenate(gaps_K)) / (floor + POOLED_NOISE * usual)
        gap_R = np.array([root_mean_square(gap_K) for gap_K in gaps_K])
    allowed_R = np.array([2 * floor + ROW_NOISE * max(usual, root_mean_square(noise[row])) for row in rows])
    return max(pooled, float((gap_R / allowed_R).max())), rows[int((gap_R / allowed_R).argmax())]


def _judge(
    found: Findings,
    replayed: "Replayed",
    theirs: LogProbs,
    score: Callable[..., list[Array]],
    near_misses: Mapping[str, Callable[[], list[Array]]],
) -> str:
    trace = replayed.trace
    compared = [row for row, each in enumerate(theirs) if each is not None and len(each)]
    if not compared:
        raise nothing_to_check("the record holds none")
    ours = score(second=False)
    noise = [np.zeros_like(each) for each in ours]
    measured = ""
    worst, row = _excess(theirs, ours, noise, trace.roundoff)
    if worst > 1:
        noise = [other - own for own, other in zip(ours, score(second=True), strict=True)]
        measured = f" (noise {root_mean_square(np.concatenate(noise)):.2g})"
        worst, row = _excess(theirs, ours, noise, trace.roundoff)
    gap_K = np.concatenate([np.asarray(theirs[each]) - ours[each] for each in compared])
    text = f"{root_mean_square(gap_K):.2g}{measured}"
    if worst > 1:
        causes = [
            name for name, other in near_misses.items() if _excess(theirs, other(), noise, trace.roundoff)[0] <= 1
        ]
        theirs_K = np.asarray(theirs[row])
        token = int(np.nan_to_num(np.abs(theirs_K - ours[row]), nan=np.inf).argmax())
        place = f"{trace.rows[row].name}, token {token}: expected {ours[row][token]:.5g}, found {theirs_K[token]:.5g}"
        gaps.note(found, f"{place}; over all tokens the gap is {text}", worst, causes)
    return f"{count(len(gap_K), 'log-prob')} lie within {text} of ours"


def _other_temperatures(replayed: "Replayed") -> dict[str, Callable[[], list[Array]]]:
    temperature = replayed.trace.readout.temperature
    if temperature == 1:
        return {}
    others = {
        "no temperature": 1.0,
        "the temperature applied twice": temperature**2,
        "logits multiplied by the temperature": 1 / temperature,
    }
    return {name: partial(replayed.score, replayed.model, Readout(temperature=each)) for name, each in others.items()}


@check("loss.logprobs")
def policy(found: Findings, source: "Source") -> str:
    """The log-probs that the trainer's loss was computed from."""
    replayed = source()
    rows = replayed.trace.rows
    theirs = [None if each.logp_T is None else each.logp_T[: len(each.row.tokens.targets)] for each in rows]
    return _judge(found, replayed, theirs, replayed.logps, _other_temperatures(replayed))


@check("loss.old_logprobs")
def old_policy(found: Findings, source: "Source") -> str:
    """The ratio's denominators, in the step whose weights they came from."""
    replayed = source()
    theirs = [each.row.old_logp_K if each.is_fresh else None for each in replayed.trace.rows]
    return _judge(found, replayed, theirs, replayed.logps, _other_temperatures(replayed))


@check("loss.reference")
def reference(found: Findings, source: "Source") -> str:
    """The KL reference's log-probs."""
    replayed = source()
    trace = replayed.trace
    model = trace.reference()
    near_misses: dict[str, Callable[[], list[Array]]] = {
        "a reference that is the policy itself": replayed.logps,
        "no temperature": partial(replayed.score, model, Readout()),
    }
    theirs = [each.row.reference_K for each in trace.rows]
    return _judge(found, replayed, theirs, partial(replayed.score, model, trace.readout), near_misses)
