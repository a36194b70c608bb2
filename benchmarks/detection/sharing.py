"""One pair of replays for all the lies told about one batch.

A lie changes the candidate, and so only where the replay puts its probes. The first replay notes every weight that the
step could move, and each audit reads its own probes out of those. The values are the same, bit for bit.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np

from replay.bf16 import Array
from replay.engine.accumulator import Probes
from replay.engine.engine import Engine
from replay.engine.gradient import Gradient
from replay.engine.job import Term
from replay.models.model import Model
from replay.training.rows import Readout, Scores

MOVABLE_RATES = 2**10
"""A bf16 weight larger than this many learning rates cannot move, even if the rate is doubled."""


@dataclass
class _View:
    """A gradient as if it had only some of its probes."""

    whole: Gradient
    probes: Probes

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def unit_gradients(self, tensor: str, active_units: Array, run: slice = slice(None)) -> Array:
        columns = np.searchsorted(self.whole.probes.positions[tensor], self.probes.positions[tensor][run])
        return self.whole.unit_gradients(tensor, active_units).take(columns, axis=1)


def _movable(model: Model, learning_rate: float) -> dict[str, Array]:
    return {
        name: np.flatnonzero(np.abs(tensor.values(0, tensor.size)) <= MOVABLE_RATES * learning_rate)
        for name, tensor in model.tensors.items()
    }


@contextmanager
def shared_replays(learning_rate: float) -> Iterator[None]:
    """Within this, audits must be of one head. Each runs its own sample of the noise.

    One that probes a weight that no step could move replays for itself.
    """
    replay_anew = Engine.gradient
    kept: dict[object, tuple[Gradient, list[Scores]]] = {}

    @contextmanager
    def gradient(
        engine: Engine, model: Model, trained: frozenset[str], terms: Sequence[Term], readout: Readout, probes: Probes
    ) -> Iterator[tuple[Any, list[Scores]]]:
        movable = _movable(model, learning_rate)
        if probes.alone or not all(np.isin(at, movable[name]).all() for name, at in probes.positions.items()):
            with replay_anew(engine, model, trained, terms, readout, probes) as result:
                yield result
            return
        key = (engine.settings.precision, model.key, *((term.objective.key, term.weight) for term in terms))
        if key not in kept:
            every = Probes(movable, range(len(terms)))
            kept[key] = stack.enter_context(replay_anew(engine, model, trained, terms, readout, every))
        whole, scores = kept[key]
        yield _View(whole, probes), scores

    with ExitStack() as stack, patch.object(Engine, "gradient", gradient):
        yield
