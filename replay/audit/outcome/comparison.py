"""Our new weights, tallied against another update of the same head as they are made."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from replay.bf16 import Array
from replay.checkpoints.changes import changed_positions
from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.tally import Tally
from replay.checkpoints.tensors import StoredTensor, Tensors, encode, spans
from replay.checkpoints.writing import rewrite
from replay.engine.parallel import ordered_map
from replay.engine.step import Step
from replay.hashing import digest
from replay.models.layout import OUTPUT, tied_original
from replay.progress import Progress

LARGE_GRADIENT = 0.5
"""As a share of the whole gradient's root mean square."""

OtherUpdate = Callable[[str, int, int], tuple[Array | None, Array | None]]
"""Another update's new bits and new master, where it has them, for flat elements of one tensor."""


def large_gradient(step: Step) -> float:
    """The least gradient that noise should not reverse."""
    return LARGE_GRADIENT * step.preclip_norm / math.sqrt(step.size)


@dataclass
class Comparison:
    """Our update against another, by tensor."""

    weights: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    master: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    checkpoint_id: str = ""
    """Of our own new weights."""

    @property
    def total(self) -> Tally:
        return sum(self.weights.values(), Tally())

    @property
    def master_total(self) -> Tally:
        return sum(self.master.values(), Tally())


@dataclass(frozen=True)
class OurUpdate:
    """Each comparison takes the step again, and reads the gradient once."""

    head: Checkpoint
    step: Step
    threads: int
    progress: Progress

    def against_published(self, candidate: Tensors | None, master: Tensors | None, out: Path | None) -> Comparison:
        """Without a candidate, against the head. Our checkpoint is hashed, and written if there is a folder for it."""
        comparison = Comparison()

        def theirs(name: str, start: int, stop: int) -> tuple[Array | None, Array | None]:
            bits = candidate[name].bits(start, stop) if candidate else None
            return bits, master[name].values(start, stop) if master else None

        def replacement(tensor: StoredTensor) -> Iterator[Array] | None:
            if tensor.name == OUTPUT and (embedding := tied_original(self.head)):
                return self._compare(Comparison(), theirs, embedding)
            if tensor.name not in self.step.weights:
                return None
            return self._compare(comparison, theirs, tensor.name)

        comparison.checkpoint_id = digest(rewrite(self.head, replacement, out))
        return comparison

    def against_step(self, second: Step, *, has_master: bool) -> Comparison:
        """Against the same step in another precision."""
        comparison = Comparison()

        def theirs(name: str, start: int, stop: int) -> tuple[Array | None, Array | None]:
            values, _ = second.result(name, start, stop)
            return encode(values, self.head.tensors[name].dtype), values if has_master else None

        for name in second.weights:
            for _ in self._compare(comparison, theirs, name):
                pass
        return comparison

    def _compare(self, into: Comparison, other: OtherUpdate, name: str) -> Iterator[Array]:
        """Our new bits of one tensor, tallied as they go by."""
        compare_chunk = partial(self._compare_chunk, name, other, large_gradient(self.step))
        for bits, weights, master in ordered_map(compare_chunk, spans(self.step.weights[name].size), self.threads):
            into.weights[name] += weights
            into.master[name] += master
            self.progress.advance(len(bits))
            yield bits

    def _compare_chunk(
        self, name: str, other: OtherUpdate, large: float, span: tuple[int, int]
    ) -> tuple[Array, Tally, Tally]:
        head = self.head.tensors[name]
        before = self.step.weights[name]
        old_bits = head.bits(*span)
        w = head.decode(old_bits) if before == head else before.values(*span)
        g = self.step.raw_gradient(name, *span)
        new, _ = self.step.apply(name, span[0], w, g)
        bits = encode(new, head.dtype)
        their_bits, their_master = other(name, *span)
        if their_bits is None:
            their_bits = old_bits
        at = changed_positions(old_bits, bits, their_bits)
        old, ours, theirs = (head.decode(each[at]) for each in (old_bits, bits, their_bits))
        weights = Tally.of(old, ours, theirs, np.abs(g[at]) >= large)
        return bits, weights, Tally() if their_master is None else Tally.of(w, new, their_master)
