"""Looking for rows that gave a published adapter no gradient.

The replay notes each row's gradient at a sample of B's values. Adam is then run on that sample with one row left out,
for each row in turn, which is exact but for how later gradients would have changed. That only finds suspects: a whole
replay without them must bear it out before anyone is accused.
Shapes: N rows of the plan, C candidates, P probes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from replay.bf16 import Array
from replay.engine.journal import History, RowNotes
from replay.training.clipping import clip_factor
from replay.training.plan import Plan
from replay.training.rows import Row

MAX_UPDATES = 8
"""After more, one row's part is smaller than the drift between honest runs."""
MAX_ROWS = 512
"""Among more, one row is too faint, and the notes would be large."""
PROBES = 2**15
MAX_SUSPECTS = 8
MAX_WEIGHT = 0.4
"""A row is a suspect if the published adapter has less than this share of its effect."""
MIN_GAIN = 0.15
"""Leaving it out must also remove this share of the squared error that is left."""


@dataclass(frozen=True)
class Suspect:
    row: Row
    weight: float
    """1 if the published adapter has the row's whole effect, and 0 if it has none."""
    tokens: float
    """How many its gradient surely comes from."""


@dataclass(frozen=True)
class Search:
    suspects: Sequence[Suspect] = ()
    effects: Sequence[float] = ()
    """For each row, how far leaving it out turns B."""
    tokens: Sequence[float] = ()


def can_name_rows(plan: Plan) -> bool:
    return plan.updates <= MAX_UPDATES and sum(len(stage.rows) for stage in plan.stages) <= MAX_ROWS


def choose_probes(sizes: Mapping[str, int]) -> dict[str, Array]:
    """The same share of each tensor. The seed is fixed, since to evade the probes is only to evade being named."""
    share = min(1.0, PROBES / sum(sizes.values()))
    generator = np.random.default_rng(0)
    return {
        name: np.sort(generator.choice(size, max(1, round(share * size)), replace=False))
        for name, size in sorted(sizes.items())
    }


def without_rows(plan: Plan, rows: Sequence[Row]) -> Plan:
    """They keep their places, and still count in their updates' divisors."""
    stages = []
    for stage in plan.stages:
        minibatches = [
            [(row, 0.0 if stage.rows[row] in rows else weight) for row, weight in minibatch]
            for minibatch in stage.minibatches
        ]
        stages.append(replace(stage, minibatches=minibatches))
    return replace(plan, stages=stages)


def find_suspects(plan: Plan, history: History, notes: Sequence[RowNotes], published_P: Array) -> Search:
    """One at a time, the row whose absence explains most, for as long as one explains much."""
    rows = [row for stage in plan.stages for row in stage.rows]
    target_P = _unit(published_P)
    kept_N = np.ones(len(rows), np.float32)
    suspects: list[Suspect] = []
    tokens = _sure_tokens(plan, notes)
    effects: list[float] = []
    while len(suspects) < min(MAX_SUSPECTS, len(rows) - 1):
        candidates_CN = np.vstack([kept_N, kept_N * (1 - np.eye(len(rows), dtype=np.float32))])
        present_P, *others = _unit(_b_at_probes(plan, history, notes, candidates_CN))
        effects = effects or [float(np.linalg.norm(other_P - present_P)) for other_P in others]
        errors = [float(np.square(target_P - other_P).sum()) for other_P in others]
        best = int(np.argmin(errors))
        error_P, effect_P = target_P - present_P, others[best] - present_P
        if not errors[best] < (1 - MIN_GAIN) * np.square(error_P).sum():
            break
        weight = 1 - float(error_P @ effect_P) / float(effect_P @ effect_P)
        if weight >= MAX_WEIGHT:
            break
        suspects.append(Suspect(rows[best], weight, tokens[rows[best]]))
        kept_N[best] = 0
    return Search(suspects, effects, [tokens[row] for row in rows])


def _unit(values: Array) -> Array:
    """A cap scales every B alike, so only directions are compared."""
    lengths = np.sqrt(np.square(values, dtype=np.float64).sum(axis=-1, keepdims=True))
    return values / np.where(lengths > 0, lengths, 1)


def _b_at_probes(plan: Plan, history: History, notes: Sequence[RowNotes], weights_CN: Array) -> Array:
    """What the optimizer makes of the noted gradients, for each way of weighting the rows."""
    b_CP = np.zeros((len(weights_CN), notes[0].gradients_NP.shape[1]), np.float32)
    update = first_row = 0
    for stage in plan.stages:
        optimizer = stage.optimizer
        moments: Sequence[Array] = [np.zeros_like(b_CP) for _ in optimizer.moments]
        done = 0
        for minibatch in stage.minibatches:
            if update not in history.idle:
                gradient_CP = weights_CN[:, [first_row + row for row, _ in minibatch]] @ notes[update].gradients_NP
                gradient_CP *= clip_factor(history.gradient_norms[update], optimizer.max_gradient_norm)
                b_CP, moments = optimizer.rule({}, lambda _: {}, done).apply("", b_CP, gradient_CP, moments)
                done += 1
            update += 1
        first_row += len(stage.rows)
    return b_CP


def _sure_tokens(plan: Plan, notes: Sequence[RowNotes]) -> dict[Row, float]:
    """Each row's, in the update that it gave most to."""
    turns = [
        (float(np.square(gradient_P).sum()), float(tokens), row)
        for (_, own), noted in zip(plan.rows_by_update(), notes, strict=True)
        for row, gradient_P, tokens in zip(own, noted.gradients_NP, noted.tokens_N, strict=True)
    ]
    return {row: tokens for _, tokens, row in sorted(turns, key=lambda turn: turn[0])}
