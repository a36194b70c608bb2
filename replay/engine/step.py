"""The update rule applied to a gradient a chunk at a time. It gives new weights, and writes nothing."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

from replay.bf16 import Array, sum_of_squares
from replay.checkpoints.checkpoint import StoredTensor, spans
from replay.engine.parallel import ordered_map
from replay.errors import InputError
from replay.progress import Progress
from replay.training import update
from replay.training.recipe import Update

GradientReader = Callable[[str, int, int], Array]


class Step:
    def __init__(
        self,
        weights: Mapping[str, StoredTensor],
        gradient: GradientReader,
        rule: Update,
        threads: int = 1,
        progress: Progress | None = None,
    ) -> None:
        """`weights` are the trainables as the update sees them: the head's own, or their fp32 master."""
        self.weights, self.rule, self.threads = dict(sorted(weights.items())), rule, threads
        self._gradient, self._progress = gradient, progress or Progress()
        self.gradient_norms = {name: norms[0] for name, norms in self._norms("Taking norms", self._raw).items()}
        self.preclip_norm = update.total_norm(self.gradient_norms.values())
        if not math.isfinite(self.preclip_norm):
            raise InputError("the batch's gradient is not finite, so it has no step; check its rewards and the head")
        self.clip = update.clip_factor(self.preclip_norm, rule)
        norms = self._norms("Sizing the step", self._clipped)
        self.plan = update.plan_step({name: update.Norms(*each) for name, each in norms.items()}, rule)

    def raw_gradient(self, name: str, start: int, stop: int) -> Array:
        return self._gradient(name, start, stop).astype(np.float32, copy=False)

    def apply(self, name: str, w: Array, raw_gradient: Array) -> Array:
        """New fp32 values for any elements of a tensor."""
        decayed = update.is_decayed(name, self.weights[name].shape)
        return update.stepped(w, raw_gradient * self.clip, decayed, self.plan.factors[name], self.rule)

    def new_values(self, name: str, start: int, stop: int) -> Array:
        return self.apply(name, self.weights[name].values(start, stop), self.raw_gradient(name, start, stop))

    def _raw(self, name: str, start: int, stop: int) -> list[Array]:
        return [self.raw_gradient(name, start, stop)]

    def _clipped(self, name: str, start: int, stop: int) -> list[Array]:
        w, g = self.weights[name].values(start, stop), self.raw_gradient(name, start, stop) * self.clip
        return [w, g, update.adam_step(w, g, update.is_decayed(name, self.weights[name].shape), self.rule)]

    def _norms(self, label: str, arrays: Callable[[str, int, int], list[Array]]) -> dict[str, list[float]]:
        def squares(chunk: tuple[str, int, int]) -> list[float]:
            self._progress.advance(chunk[2] - chunk[1])
            return [sum_of_squares(array) for array in arrays(*chunk)]

        chunks = [(name, *span) for name, tensor in self.weights.items() for span in spans(tensor.size)]
        self._progress.start(label, sum(tensor.size for tensor in self.weights.values()))
        sums: dict[str, list[list[float]]] = defaultdict(list)
        for chunk, each in zip(chunks, ordered_map(squares, chunks, self.threads), strict=True):
            sums[chunk[0]].append(each)
        return {name: [math.sqrt(sum(column)) for column in zip(*rows, strict=True)] for name, rows in sums.items()}
