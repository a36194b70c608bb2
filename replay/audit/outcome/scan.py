"""One pass over the head and the candidate at disk speed: what changed, by how much, and whether it could have."""

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from replay.audit.outcome.probes import Entrants, ProbeDraw
from replay.bf16 import Array, sum_of_squares
from replay.checkpoints.changes import ChangedBits, TooManyChangesError, rough_sum_of_squares
from replay.checkpoints.tensors import StoredTensor, Tensors, rounded, spans
from replay.engine.parallel import ordered_map
from replay.errors import InputError
from replay.progress import Progress
from replay.training.optimizers.capped import CappedStep, is_decayed

SCAN_CHUNK = 2**20
"""Each chunk draws its own lots, so this decides which probes a seed gives."""
CHUNKS_AT_ONCE = 8
"""A step changes so few weights of one chunk that calling numpy on them costs as much as the work."""


def distance_to_rounding(w: Array, bits: Array, tensor: StoredTensor) -> Array:
    """How far each value must move to round to these finite bits of the tensor's type."""
    sign_bit = bits.dtype.type(1 << (8 * bits.itemsize - 1))
    magnitude = bits & ~sign_bit
    own = tensor.decode(magnitude).astype(np.float64)
    far = (own + tensor.decode(magnitude + 1)) / 2
    near = np.where(magnitude == 0, -far, (own + tensor.decode(np.maximum(magnitude, 1) - 1)) / 2)
    along = w * np.copysign(1, tensor.decode(bits))
    return np.maximum(0, np.maximum(near - along, along - far))


@dataclass
class Change:
    """Of one tensor, or of a chunk of one. Sizes are sums of squares."""

    changed: int = 0
    head_size: float = 0.0
    start_size: float = 0.0
    update_size: float = 0.0
    least_size: float = 0.0
    """The smallest change of the starting weights that gives the candidate."""
    outside: int = 0
    example: str = ""
    entrants: Entrants | None = None
    """A chunk's changed weights, for the draw of probes."""

    def add(self, other: "Change") -> None:
        self.changed += other.changed
        self.head_size += other.head_size
        self.start_size += other.start_size
        self.update_size += other.update_size
        self.least_size += other.least_size
        self.outside += other.outside
        self.example = self.example or other.example


@dataclass(frozen=True)
class WeightScan:
    head: Tensors
    candidate: Tensors
    before: Tensors | None
    """The weights that the update was applied to. Without them and the optimizer, nothing is bounded."""
    optimizer: CappedStep | None
    after: Tensors | None
    """The new fp32 master, if it is on offer."""
    draw: ProbeDraw | None = None
    """Filled as the scan goes, if the step is to be replayed."""
    seed: int = 0

    def run(self, threads: int, progress: Progress) -> dict[str, Change]:
        length = SCAN_CHUNK * CHUNKS_AT_ONCE if self._can_join_chunks() else SCAN_CHUNK
        parts = [(name, *span) for name, tensor in self.head.items() for span in spans(tensor.size, length)]
        changes = {name: Change() for name in self.head}
        progress.start("Bounding weights", sum(tensor.size for tensor in self.head.values()))
        results = ordered_map(lambda number: self._part(number, *parts[number]), range(len(parts)), threads)
        for (name, start, stop), change in zip(parts, results, strict=True):
            if self.draw and change.entrants:
                self.draw.add(change.entrants)
            changes[name].add(change)
            progress.advance(stop - start)
        return changes

    def _can_join_chunks(self) -> bool:
        """Lots are drawn by the chunk, and a master must be held whole."""
        before = self.before or self.head
        return not self.draw and self.after is None and all(before[name] is self.head[name] for name in self.head)

    def _part(self, number: int, name: str, start: int, stop: int) -> Change:
        """Joined chunks are taken one by one after all if they would fill more memory than one can, or hold a fault."""
        with suppress(TooManyChangesError):
            change = self._change(number, name, start, stop)
            if not change.outside or stop - start <= SCAN_CHUNK:
                return change
        change = Change()
        for first, last in spans(stop - start, SCAN_CHUNK):
            change.add(self._change(number, name, start + first, start + last))
        return change

    def _change(self, number: int, name: str, start: int, stop: int) -> Change:
        head = self.head[name]
        found = ChangedBits.between(head, self.candidate[name], start, stop, most=SCAN_CHUNK)
        at = found.at
        new_bits = found.new_bits
        old = head.decode(found.old_bits)
        new = head.decode(new_bits)
        change = Change(changed=int(np.count_nonzero(new != old)), head_size=found.old_size)
        if not math.isfinite(change.head_size):
            raise InputError(f"{head.path}: {name} holds a value that is not finite; check the head")
        finite = np.isfinite(new)
        if not finite.all():
            change.outside = int((~finite).sum())
            change.example = f"{name}{head.index(start + at[~finite][0])} expected a number, found {new[~finite][0]}"
            at, old, new, new_bits = (each[finite] for each in (at, old, new, new_bits))
        fall = old.astype(np.float64) - new
        change.update_size = sum_of_squares(fall)
        if self.before is None or self.optimizer is None:
            return change

        if self.before[name] is head and self.after is None:
            change.start_size = change.head_size
            w = old
        else:
            whole = self.before[name].values(start, stop)
            change.start_size = rough_sum_of_squares(whole)
            if self.after is not None:
                master = self.after[name].values(start, stop)
                at = np.flatnonzero(master != whole)
                new = master[at]
            w = whole[at]
        if self.after is None:
            change.least_size = sum_of_squares(distance_to_rounding(w, new_bits, head))
        else:
            fall = w.astype(np.float64) - new
            change.least_size = sum_of_squares(fall)
        if allowed := self.optimizer.value_range(w, is_decayed(name, head.shape)):
            self._bound(change, head, start + at, w, new, allowed)
        if self.draw:
            lots = np.random.default_rng([self.seed, number]).random(len(at))
            # The limit only falls, so reading it early from another thread cannot change the draw.
            change.entrants = Entrants(name, start + at, fall, lots).below(self.draw.limit)
        return change

    def _bound(
        self, change: Change, head: StoredTensor, at: Array, w: Array, new: Array, allowed: tuple[Array, Array]
    ) -> None:
        low, high = allowed
        if self.after is None:
            low = rounded(low, head.dtype)
            high = rounded(high, head.dtype)
        wrong = np.flatnonzero((new < low) | (new > high))
        if len(wrong):
            i = wrong[0]
            expected = f"{low[i]:.9g}" if low[i] == high[i] else f"{low[i]:.9g} to {high[i]:.9g}"
            place = f"{head.name}{head.index(at[i])}"
            change.outside += len(wrong)
            change.example = change.example or f"{place} expected {expected} (it was {w[i]:.9g}), found {new[i]:.9g}"
