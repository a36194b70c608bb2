"""Stage `optimizer`: from the trainer's own gradient and moments to its new weights and moments, value by value."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from replay.audit.step import Trace, TrainerState
from replay.audit.trace import gaps
from replay.bf16 import Array
from replay.checkpoints.tensors import UNIT_ROUNDOFF, StoredTensor, spans
from replay.engine.parallel import ordered_map
from replay.findings import Attempt, Findings, check, contrast
from replay.progress import Progress
from replay.training.optimizers.adamw import AdamW, AdamWRule
from replay.trust import Basis
from replay.wording import count

BETA_ROUNDING = 2e-4
"""A kernel that holds 0.999 in fp32 has 1 - beta off by up to 6e-5 of itself, and uses it twice."""
ROUNDINGS = 6
"""Of an update that is computed one operation at a time in the tensor's own type."""
UNDERFLOW = 1e-37
WEIGHTS = "weights"
SKIPPED = "skipping the optimizer when the gradient is zero is not implemented; AdamW would have stepped"


@dataclass(frozen=True)
class Chunk:
    """Some weights of one tensor as the optimizer got them, in doubles, and what it made of them."""

    tensor: StoredTensor
    start: int
    w: Array
    g: Array | None
    moments: Sequence[Array]
    updates_done: int
    results: Sequence[Array]
    """The new weights, then the new moments."""


@dataclass(frozen=True)
class Fault:
    """The values of one tensor and kind that are not what they should be."""

    wrong: int = 0
    worst: float = 0.0
    text: str = ""
    chunk: tuple[str, int, int] | None = None

    def __add__(self, other: "Fault") -> "Fault":
        return replace(max(self, other, key=lambda fault: fault.worst), wrong=self.wrong + other.wrong)


def _spacing(values: Array, dtype: str) -> Array:
    """Between each value and its neighbour in this type."""
    return np.ldexp(UNIT_ROUNDOFF[dtype], np.frexp(np.abs(values) + UNDERFLOW)[1])


def _expected(chunk: Chunk, rule: AdamWRule) -> list[tuple[Array, Array]]:
    """The new weights and moments, each with the gap that rounding allows. torch skips a tensor with no gradient."""
    if chunk.g is None:
        return [(each, np.zeros_like(each)) for each in (chunk.w, *chunk.moments)]
    name = chunk.tensor.name
    adam = rule.optimizer
    share = BETA_ROUNDING + ROUNDINGS * UNIT_ROUNDOFF[chunk.tensor.dtype]
    with np.errstate(all="ignore"):
        weights, (mean, square) = rule.apply(name, chunk.w, chunk.g, chunk.moments)
        mean_size = adam.beta1 * np.abs(chunk.moments[0]) + (1 - adam.beta1) * np.abs(chunk.g)
        # The result is rounded once, or twice if the decay is applied first.
        places = 1.5 if adam.decay_of(name) else 0.5
        last_place = _spacing(np.maximum(np.abs(chunk.w), np.abs(weights)), chunk.tensor.dtype)
        allowed = places * last_place + share * np.abs(rule.fall(mean_size, square))
    return [(weights, allowed), (mean, share * mean_size + UNDERFLOW), (square, share * square + UNDERFLOW)]


def _worst(chunk: Chunk, expected: Sequence[tuple[Array, Array]]) -> float:
    return max(float(gaps.excess(found, *each).max()) for found, each in zip(chunk.results, expected, strict=False))


class UpdateScan:
    """One pass over a trace's weights, gradient and moments."""

    def __init__(self, trace: Trace, optimizer: AdamW, threads: int, progress: Progress) -> None:
        self.optimizer = optimizer
        self._trace = trace
        self._before = trace.before()
        self._after = trace.after()
        self._gradient = trace.gradient()
        tensors = self._before.weights
        self.size = sum(tensor.size for tensor in tensors.values())
        self.changed = 0
        self.faults: dict[str, dict[str, Fault]] = {kind: {} for kind in (WEIGHTS, *AdamW.moments)}
        chunks = [(name, *span) for name, tensor in tensors.items() for span in spans(tensor.size)]
        progress.start("Checking the optimizer", self.size)
        for (name, start, stop), (changed, faults) in zip(
            chunks, ordered_map(self._scan, chunks, threads), strict=True
        ):
            self.changed += changed
            for kind, fault in faults.items():
                self.faults[kind][name] = self.faults[kind].get(name, Fault()) + fault
            progress.advance(stop - start)

    def _read(self, name: str, start: int, stop: int) -> Chunk:
        def values(tensor: StoredTensor) -> Array:
            return tensor.values(start, stop).astype(np.float64)

        def moments(state: TrainerState) -> list[Array]:
            return [values(each) for each in state.moments.get(name, ())] or [np.zeros(stop - start)] * 2

        return Chunk(
            tensor=self._before.weights[name],
            start=start,
            w=values(self._before.weights[name]),
            g=values(self._gradient[name]) if name in self._gradient else None,
            moments=moments(self._before),
            updates_done=self._before.updates_done.get(name, 0),
            results=[values(self._after.weights[name]), *moments(self._after)],
        )

    def _scan(self, place: tuple[str, int, int]) -> tuple[int, dict[str, Fault]]:
        chunk = self._read(*place)
        expected = _expected(chunk, AdamWRule(self.optimizer, chunk.updates_done + 1))
        faults = {}
        for kind, found, (ours, allowed) in zip(self.faults, chunk.results, expected, strict=True):
            excess = gaps.excess(found, ours, allowed)
            at = int(excess.argmax())
            if excess[at] > 1:
                where = f"{chunk.tensor.name}{chunk.tensor.index(chunk.start + at)}"
                if kind == WEIGHTS:
                    text = contrast(f"{where}: change", float(ours[at] - chunk.w[at]), float(found[at] - chunk.w[at]))
                else:
                    text = contrast(f"{where}: {kind}", float(ours[at]), float(found[at]))
                faults[kind] = Fault(int((excess > 1).sum()), float(excess[at]), text, place)
        return int((chunk.results[0] != chunk.w).sum()), faults

    def wrong_counts(self) -> Iterator[str]:
        """The tensors whose count of updates did not go up by one."""
        for name in self._before.weights:
            expected = self._before.updates_done.get(name, 0) + (name in self._gradient)
            if self._after.updates_done.get(name, 0) != expected:
                yield contrast(f"{name}: count of updates", expected, self._after.updates_done.get(name, 0))

    @property
    def was_skipped_on_nothing(self) -> bool:
        """Whether the optimizer was left untouched by a step whose gradient is all zero."""
        if self.changed or self._before.updates_done != self._after.updates_done:
            return False
        return not any(each.values(*span).any() for each in self._gradient.values() for span in spans(each.size))

    def causes(self, fault: Fault) -> list[str]:
        """The near misses that give the chunk in which a fault is worst."""
        assert fault.chunk is not None
        chunk = self._read(*fault.chunk)
        if chunk.g is None:
            return []
        if not self.changed:
            return ["no step at all"]
        causes = [name for name, expected in self._near_misses(chunk).items() if _worst(chunk, expected()) <= 1]
        ((ours, allowed), *_) = _expected(chunk, AdamWRule(self.optimizer, chunk.updates_done + 1))
        factor = gaps.best_factor(chunk.results[0] - chunk.w, ours - chunk.w)
        scaled = (chunk.w + factor * (ours - chunk.w), max(1, abs(factor)) * allowed)
        if not causes and _worst(chunk, [(ours, allowed)]) > 1 and _worst(chunk, [scaled]) <= 1:
            causes = gaps.name_factor(factor)
        return causes

    def _near_misses(self, chunk: Chunk) -> dict[str, Callable[[], list[tuple[Array, Array]]]]:
        assert chunk.g is not None
        name = chunk.tensor.name
        adam = self.optimizer
        rule = AdamWRule(adam, chunk.updates_done + 1)
        undecayed = replace(rule, optimizer=replace(adam, weight_decay=0.0))
        fresh = replace(chunk, moments=[np.zeros_like(chunk.w)] * 2)
        coupled = replace(chunk, g=chunk.g + adam.decay_of(name) * chunk.w)
        used = replace(rule, optimizer=self._trace.used_optimizers.get(name, adam))
        if used.optimizer != adam and _worst(chunk, _expected(chunk, used)) <= 1:
            return {"the optimizer's own settings": lambda: _expected(chunk, used)}
        return {
            "moments that were not carried": lambda: _expected(fresh, replace(rule, number=1)),
            "moments that were zeroed": lambda: _expected(fresh, rule),
            "no bias correction": lambda: _expected(chunk, replace(rule, number=math.inf)),
            "no weight decay": lambda: _expected(chunk, undecayed),
            "the decay added to the gradient, as in plain Adam": lambda: _expected(coupled, undecayed),
        }


def _note_faults(found: Findings, scan: UpdateScan, kinds: Sequence[str]) -> None:
    faults = [fault for kind in kinds for fault in scan.faults[kind].values()]
    if not faults:
        return
    if scan.was_skipped_on_nothing:
        found.note(Basis.UNEXPLAINED, SKIPPED)
        return
    total = sum(faults, Fault())
    tensors = {name for kind in kinds for name in scan.faults[kind]}
    extent = f"{count(total.wrong, 'value')} in {count(len(tensors), 'tensor')} differ"
    gaps.note(found, f"{total.text} ({extent})", total.worst, scan.causes(total))


@check("optimizer.weights")
def weights(found: Findings, source: Attempt[UpdateScan]) -> str:
    """The new weights are AdamW's, to the last place."""
    scan = source()
    _note_faults(found, scan, [WEIGHTS])
    return f"all {count(scan.size, 'weight')} are where AdamW puts them; {scan.changed:,} changed"


@check("optimizer.moments")
def moments(found: Findings, source: Attempt[UpdateScan]) -> str:
    """So are the new moments, and each tensor's count of updates."""
    scan = source()
    _note_faults(found, scan, AdamW.moments)
    miscounted = next(scan.wrong_counts(), None)
    if miscounted and not found.contradictions:
        if scan.was_skipped_on_nothing:
            found.note(Basis.UNEXPLAINED, SKIPPED)
        else:
            found.note(Basis.RECORD, miscounted)
    return "both moments of every weight follow from the gradient and the moments before"
