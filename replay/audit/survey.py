"""One pass over the head and the candidate at disk speed: what changed, by how much, and whether it could have."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from replay import bf16
from replay.bf16 import Array, sum_of_squares
from replay.checkpoints.checkpoint import StoredTensor, spans
from replay.engine.parallel import ordered_map
from replay.errors import InputError
from replay.progress import Progress
from replay.training import bounds, update
from replay.training.recipe import Update

PROBES = 2**16
SURVEY_CHUNK = 2**20
Tensors = Mapping[str, StoredTensor]


def _size(values: Array) -> float:
    """The sum of squares, to about 1e-7: short runs in fp32, which is five times as fast as doubles throughout."""
    whole = len(values) - len(values) % 256
    runs = values[:whole].reshape(-1, 256)
    with np.errstate(all="ignore"):
        return float(np.vecdot(runs, runs).sum(dtype=np.float64)) + sum_of_squares(values[whole:])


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
    probes: list[tuple[Array, Array]] = field(default_factory=list)
    """Flat indices, and how far each of those weights fell."""

    def add(self, other: "Change") -> None:
        for name in ("changed", "head_size", "start_size", "update_size", "least_size", "outside"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.example = self.example or other.example
        self.probes += other.probes


@dataclass(frozen=True)
class Survey:
    head: Tensors
    candidate: Tensors
    before: Tensors | None
    """The weights that the update was applied to, and its rule. Without them nothing is bounded."""
    rule: Update | None
    after: Tensors | None
    """The new fp32 master, if it is on offer."""
    probe_rate: float = 0.0
    seed: int = 0

    def run(self, threads: int, progress: Progress) -> dict[str, Change]:
        chunks = [(name, *span) for name, tensor in self.head.items() for span in spans(tensor.size, SURVEY_CHUNK)]
        changes, probes = {name: Change() for name in self.head}, 0
        progress.start("Bounding weights", sum(tensor.size for tensor in self.head.values()))
        results = ordered_map(lambda each: self._chunk(each[0], *each[1]), enumerate(chunks), threads)
        for (name, start, stop), change in zip(chunks, results, strict=True):
            probes += sum(len(indices) for indices, _ in change.probes)
            if probes > 2 * PROBES:  # Only when the turn understates its changes.
                change.probes = []
            changes[name].add(change)
            progress.advance(stop - start)
        return changes

    def _chunk(self, number: int, name: str, start: int, stop: int) -> Change:
        head, old_bits = self.head[name], self.head[name].bits(start, stop)
        new_bits, old = self.candidate[name].bits(start, stop), bf16.widen(old_bits)
        at = np.flatnonzero(old_bits != new_bits)
        new = bf16.widen(new_bits[at])
        change = Change(int((new != old[at]).sum()), _size(old))
        if not math.isfinite(change.head_size):
            raise InputError(f"{head.path}: {name} holds a value that is not finite; check the head")
        if not (finite := np.isfinite(new)).all():
            change.outside = int((~finite).sum())
            change.example = f"{name}{head.index(start + at[~finite][0])} expected a number, found {new[~finite][0]}"
            at, new = at[finite], new[finite]
        fall = old[at].astype(np.float64) - new
        change.update_size = sum_of_squares(fall)
        if self.before is None or self.rule is None:
            return change
        w = old if self.before[name] is head else self.before[name].values(start, stop)
        change.start_size = change.head_size if w is old else _size(w)
        if self.after is None:
            change.least_size = sum_of_squares(bounds.distance_to_rounding(w[at], new_bits[at]))
        else:
            master = self.after[name].values(start, stop)
            at = np.flatnonzero(master != w)
            new, fall = master[at], w[at].astype(np.float64) - master[at]
            change.least_size = sum_of_squares(fall)
        if not self.rule.direction:
            self._bound(change, head, start + at, w[at], new, self.rule)
        if self.probe_rate:
            random = np.random.default_rng([self.seed, number])
            chosen = np.sort(random.choice(len(at), random.binomial(len(at), self.probe_rate), replace=False))
            change.probes = [(start + at[chosen], fall[chosen])]
        return change

    def _bound(self, change: Change, head: StoredTensor, at: Array, w: Array, new: Array, rule: Update) -> None:
        low, high = bounds.sign_range(w, update.is_decayed(head.name, head.shape), rule)
        if self.after is None:
            low, high = bf16.widen(bf16.narrow(low)), bf16.widen(bf16.narrow(high))
        if len(wrong := np.flatnonzero((new < low) | (new > high))):
            i = wrong[0]
            allowed = f"{low[i]:.9g}" if low[i] == high[i] else f"{low[i]:.9g} to {high[i]:.9g}"
            place = f"{head.name}{head.index(at[i])}"
            change.outside += len(wrong)
            change.example = change.example or f"{place} expected {allowed} (it was {w[i]:.9g}), found {new[i]:.9g}"
