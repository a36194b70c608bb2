"""An optimizer applied to a gradient a chunk at a time. It gives new weights and moments, and writes nothing."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from replay.bf16 import Array, sum_of_squares
from replay.checkpoints.tensors import Tensors, spans
from replay.engine.parallel import ordered_map
from replay.errors import InputError
from replay.progress import Progress
from replay.training.clipping import clip_factor, total_norm
from replay.training.plan import Optimizer

GradientReader = Callable[[str, int, int], Array]


@dataclass(frozen=True)
class OptimizerState:
    updates_done: int = 0
    moments: Mapping[str, Tensors] = field(default_factory=dict)
    """By the moment's name. One that is absent is zero."""


class Step:
    """Making one takes the gradient's norms, and whatever others the optimizer needs to size its step."""

    def __init__(
        self,
        weights: Tensors,
        gradient: GradientReader,
        optimizer: Optimizer,
        state: OptimizerState = OptimizerState(),
        threads: int = 1,
        progress: Progress | None = None,
        *,
        is_idle: bool = False,
    ) -> None:
        self.weights = dict(sorted(weights.items()))
        """The trainables as the optimizer sees them: the model's own, or their fp32 master."""
        self.optimizer = optimizer
        self.state = state
        self.is_idle = is_idle
        """An idle step gives the weights and moments back as they are."""
        self._gradient = gradient
        self._threads = threads
        self._progress = progress or Progress()

        norms = self._norms("Taking norms", lambda *chunk: [self.raw_gradient(*chunk)])
        self.gradient_norms = {name: norm for name, (norm,) in norms.items()}
        self.preclip_norm = total_norm(self.gradient_norms.values())
        if not math.isfinite(self.preclip_norm):
            raise InputError("the batch's gradient is not finite, so it has no step; check its rewards and the head")
        self.clip = clip_factor(self.preclip_norm, optimizer.max_gradient_norm)
        shapes = {name: tensor.shape for name, tensor in self.weights.items()}
        self.rule = optimizer.rule(shapes, self._measure, state.updates_done)

    @property
    def size(self) -> int:
        """The number of weights that train."""
        return sum(tensor.size for tensor in self.weights.values())

    def chunks(self) -> list[tuple[str, int, int]]:
        """Every trainable weight, as a name, a start and a stop."""
        return [(name, *span) for name, tensor in self.weights.items() for span in spans(tensor.size)]

    def raw_gradient(self, name: str, start: int, stop: int) -> Array:
        return self._gradient(name, start, stop).astype(np.float32, copy=False)

    def apply(self, name: str, start: int, w: Array, raw_gradient: Array) -> tuple[Array, Sequence[Array]]:
        """New fp32 weights and moments, for a caller that has already read the weights and the gradient."""
        moments = [
            self.state.moments[moment][name].values(start, start + len(w)) if self.state.moments else np.zeros_like(w)
            for moment in self.optimizer.moments
        ]
        if self.is_idle:
            return w, moments
        return self.rule.apply(name, w, raw_gradient * self.clip, moments)

    def result(self, name: str, start: int, stop: int) -> tuple[Array, Sequence[Array]]:
        """New fp32 weights and moments for flat elements of one tensor."""
        return self.apply(name, start, self.weights[name].values(start, stop), self.raw_gradient(name, start, stop))

    def _measure(self, arrays: Callable[[str, Array, Array], Sequence[Array]]) -> dict[str, list[float]]:
        def of_chunk(name: str, start: int, stop: int) -> Sequence[Array]:
            clipped = self.raw_gradient(name, start, stop) * self.clip
            return arrays(name, self.weights[name].values(start, stop), clipped)

        return self._norms("Sizing the step", of_chunk)

    def _norms(self, label: str, arrays: Callable[[str, int, int], Sequence[Array]]) -> dict[str, list[float]]:
        def squares(chunk: tuple[str, int, int]) -> list[float]:
            name, start, stop = chunk
            self._progress.advance(stop - start)
            return [sum_of_squares(array) for array in arrays(name, start, stop)]

        chunks = self.chunks()
        self._progress.start(label, self.size)
        sums: dict[str, list[list[float]]] = defaultdict(list)
        for (name, _, _), each in zip(chunks, ordered_map(squares, chunks, self._threads), strict=True):
            sums[name].append(each)
        return {name: [math.sqrt(sum(column)) for column in zip(*rows, strict=True)] for name, rows in sums.items()}
