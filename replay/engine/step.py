"""An optimizer applied to a gradient a chunk at a time. It gives new weights and moments, and writes nothing."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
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
Measured = Callable[[str, Array, Array], Sequence[Array]]
"""The arrays whose norms an optimizer wants, from a tensor's name, its weights and its clipped gradient."""
Chunk = tuple[str, int, int]
Squares = dict[str, list[list[float]]]
"""For each tensor and each of its chunks, some sums of squares."""


@dataclass(frozen=True)
class OptimizerState:
    updates_done: int = 0
    moments: Mapping[str, Tensors] = field(default_factory=dict)
    """By the moment's name. One that is absent is zero."""


class Step:
    """Making one takes the gradient's norms, and whatever others the optimizer needs to size its step.

    One pass over the gradient gives them all, unless it turns out to be clipped.
    """

    gradient_norms: dict[str, float]
    preclip_norm: float
    clip: np.float32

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
        self._has_norms = False

        shapes = {name: tensor.shape for name, tensor in self.weights.items()}
        self.rule = optimizer.rule(shapes, self._measure, state.updates_done)
        if not self._has_norms:
            self._take_norms(None)

    @property
    def size(self) -> int:
        """The number of weights that train."""
        return sum(tensor.size for tensor in self.weights.values())

    def chunks(self) -> list[Chunk]:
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
        return self.rule.apply(name, w, self._clipped(raw_gradient), moments)

    def result(self, name: str, start: int, stop: int) -> tuple[Array, Sequence[Array]]:
        """New fp32 weights and moments for flat elements of one tensor."""
        return self.apply(name, start, self.weights[name].values(start, stop), self.raw_gradient(name, start, stop))

    def _clipped(self, raw_gradient: Array) -> Array:
        return raw_gradient if self.clip == 1 else raw_gradient * self.clip

    def _measure(self, arrays: Measured) -> dict[str, list[float]]:
        if not self._has_norms and (unclipped := self._take_norms(arrays)):
            return unclipped

        def of_chunk(chunk: Chunk) -> list[float]:
            name, start, stop = chunk
            g = self._clipped(self.raw_gradient(*chunk))
            return [sum_of_squares(each) for each in arrays(name, self.weights[name].values(start, stop), g)]

        squares: Squares = defaultdict(list)
        for name, sums in self._each_chunk("Sizing the step", of_chunk):
            squares[name].append(sums)
        return _norms(squares)

    def _take_norms(self, arrays: Measured | None) -> dict[str, list[float]] | None:
        """Set the gradient's norms and the clip. Returns the arrays' norms too, if the gradient is not clipped."""
        limit = self.optimizer.max_gradient_norm
        so_far = 0.0

        def of_chunk(chunk: Chunk) -> list[float]:
            name, start, stop = chunk
            g = self.raw_gradient(*chunk)
            own = sum_of_squares(g)
            # The sum only grows, so reading it early from another thread can waste work, but cannot change a norm.
            if arrays is None or not math.sqrt(so_far + own) < limit:
                return [own]
            measured = arrays(name, self.weights[name].values(start, stop), g)
            return [own, *(own if each is g else sum_of_squares(each) for each in measured)]

        of_gradient: Squares = defaultdict(list)
        of_arrays: Squares = defaultdict(list)
        for name, (own, *others) in self._each_chunk("Taking norms", of_chunk):
            so_far += own
            of_gradient[name].append([own])
            of_arrays[name].append(others)
        self.gradient_norms = {name: norm for name, (norm,) in _norms(of_gradient).items()}
        self.preclip_norm = total_norm(self.gradient_norms.values())
        if not math.isfinite(self.preclip_norm):
            raise InputError("the batch's gradient is not finite, so it has no step; check its rewards and the head")
        self.clip = clip_factor(self.preclip_norm, limit)
        self._has_norms = True
        is_whole = all(sums for chunks in of_arrays.values() for sums in chunks)
        return _norms(of_arrays) if is_whole and self.clip == 1 else None

    def _each_chunk(self, label: str, task: Callable[[Chunk], list[float]]) -> Iterator[tuple[str, list[float]]]:
        chunks = self.chunks()
        self._progress.start(label, self.size)
        for (name, start, stop), sums in zip(chunks, ordered_map(task, chunks, self._threads), strict=True):
            self._progress.advance(stop - start)
            yield name, sums


def _norms(squares: Squares) -> dict[str, list[float]]:
    return {name: [math.sqrt(sum(column)) for column in zip(*rows, strict=True)] for name, rows in squares.items()}
