"""The turn replayed: once in the precision asked for and, when a check needs to know the noise, again in another."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from replay import bf16
from replay.audit.holdings import HEAD, REFERENCE
from replay.audit.weights import Weights
from replay.bf16 import Array, sum_of_squares
from replay.checkpoints.checkpoint import StoredTensor, spans
from replay.checkpoints.tally import Tally
from replay.checkpoints.writing import rewrite
from replay.engine.accumulator import NO_PROBES, Probes
from replay.engine.engine import Engine
from replay.engine.gradient import Gradient
from replay.engine.parallel import ordered_map
from replay.engine.replay import Replay, Scored
from replay.engine.step import Step
from replay.findings import Attempt
from replay.hashing import digest
from replay.models.layout import trainables

MAX_ROW_UNITS = 512
"""Beyond this many rollouts, attribution fits a weight to each group."""
LOUD = 0.5
"""A gradient of at least this share of the whole gradient's root mean square."""


@dataclass
class Comparison:
    """Our update against another, by tensor."""

    weights: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    master: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))

    @property
    def total(self) -> Tally:
        return sum(self.weights.values(), Tally())


@dataclass(frozen=True)
class Run:
    scored: Scored
    gradient: Gradient
    step: Step


class Rerun:
    def __init__(self, weights: Weights, stack: ExitStack) -> None:
        self.case, self.weights, self._stack = weights.case, weights, stack
        case, holdings = self.case, weights.holdings
        recipe, batch, head = case.recipe(), case.batch, holdings.get(HEAD)
        settings = case.options.settings
        engine = Engine(settings, case.publisher.site.store, case.progress)
        self.replay = Replay(engine, head, holdings.get(REFERENCE) if recipe.reference_id else None, batch, recipe)
        self.second_precision = "fp32" if settings.precision == "bf16" else "bf16"
        other = replace(engine, settings=replace(settings, precision=self.second_precision))
        self._second_replay = replace(self.replay, engine=other)
        self.threads, self.before = settings.cpu_threads, Attempt(weights.masters.before)
        self.noise_was_measured = False

    @cached_property
    def cuts(self) -> list[int | None]:
        """The published cuts, so that one within noise of its threshold cannot change the gradient."""
        if self.case.has_records:
            return [record.get("derail_index") for record in self.case.records]
        return self.replay.derail_cuts()

    @cached_property
    def rows(self) -> Sequence[int]:
        total, sample = len(self.case.rows), self.case.options.sample
        if sample is None or sample >= total:
            return range(total)
        return sorted(np.random.default_rng(self.weights.seed).choice(total, sample, replace=False).tolist())

    @cached_property
    def units(self) -> list[range]:
        sizes = [len(group.rows) for group in self.case.groups()]
        sizes = [1] * sum(sizes) if sum(sizes) <= MAX_ROW_UNITS else sizes
        ends = np.cumsum(sizes).tolist()
        merged = -(-len(ends) // MAX_ROW_UNITS)
        ends = sorted({*ends[merged - 1 :: merged], ends[-1]})
        return [range(start, stop) for start, stop in zip([0, *ends], ends, strict=False)]

    @cached_property
    def falls(self) -> dict[str, tuple[Array, Array]]:
        """For each tensor, the probed weights and how far the published step lowered each."""
        changes = self.weights.changes.or_none() or {}
        parts = {name: list(zip(*change.probes, strict=True)) for name, change in changes.items() if change.probes}
        joined = {name: (np.concatenate(at), np.concatenate(fall)) for name, (at, fall) in parts.items()}
        return {name: probed for name, probed in joined.items() if len(probed[0])}

    def _run(self, replay: Replay) -> Run:
        positions = {name: at for name, (at, _) in self.falls.items()}
        unit_of_row = [unit for unit, rows in enumerate(self.units) for _ in rows]
        probes = Probes(positions, unit_of_row) if positions else NO_PROBES
        scored, gradient = self._stack.enter_context(replay.backward(self.cuts, probes))
        # Without the master the step is only a stand-in, of which nothing but the gradient's norm is used.
        start = self.before.or_none() or trainables(replay.head)
        return Run(scored, gradient, Step(start, gradient.read, replay.recipe.update, self.threads, self.case.progress))

    @cached_property
    def first(self) -> Run:
        return self._run(self.replay)

    @cached_property
    def second(self) -> Run:
        self.noise_was_measured = True
        self.first.gradient.release()
        return self._run(self._second_replay)

    @cached_property
    def scored(self) -> Scored:
        return self.first.scored if self.case.options.replays else self.replay.forward(self.cuts, self.rows)

    @cached_property
    def second_scored(self) -> Scored:
        """Forward passes alone, unless the gradient has been made twice anyway."""
        return self.second.scored if self.noise_was_measured else self._second_replay.forward(self.cuts, self.rows)

    def _chunk(
        self, name: str, other: Callable[[str, int, int], tuple[Array | None, Array | None]], span: tuple[int, int]
    ) -> tuple[Array, Tally, Tally]:
        """Our new bits, tallied against another update's weights and master. With none, against the head."""
        step, old = self.first.step, self.replay.head.tensors[name].values(*span)
        w, g = step.weights[name].values(*span), step.raw_gradient(name, *span)
        new = step.apply(name, w, g)
        bits, (their_weights, their_master) = bf16.narrow(new), other(name, *span)
        is_loud = np.abs(g) >= self._loud_gradient
        weights = Tally.of(old, bf16.widen(bits), old if their_weights is None else their_weights, is_loud)
        return bits, weights, Tally() if their_master is None else Tally.of(w, new, their_master)

    @cached_property
    def _loud_gradient(self) -> float:
        step = self.first.step
        return LOUD * step.preclip_norm / math.sqrt(sum(tensor.size for tensor in step.weights.values()))

    def _compare(
        self, into: Comparison, other: Callable[[str, int, int], tuple[Array | None, Array | None]], name: str
    ) -> Iterator[Array]:
        chunks = spans(self.first.step.weights[name].size)
        for bits, weights, master in ordered_map(partial(self._chunk, name, other), chunks, self.threads):
            into.weights[name] += weights
            into.master[name] += master
            self.case.progress.advance(len(bits))
            yield bits

    def _start(self, label: str) -> None:
        self.before()
        self.case.progress.start(label, sum(tensor.size for tensor in self.first.step.weights.values()))

    @cached_property
    def published(self) -> tuple[str, Comparison]:
        """The replayed checkpoint's id, and how it compares with the published one."""
        self._start("Stepping")
        pair = Attempt(self.weights.comparable).or_none()
        candidate, master, comparison = pair and pair[1].tensors, self.weights.masters.after(), Comparison()

        def theirs(name: str, start: int, stop: int) -> tuple[Array | None, Array | None]:
            weights = candidate[name].values(start, stop) if candidate else None
            return weights, master[name].values(start, stop) if master else None

        def replacement(tensor: StoredTensor) -> Iterator[Array] | None:
            return self._compare(comparison, theirs, tensor.name) if tensor.name in self.first.step.weights else None

        return digest(rewrite(self.replay.head, replacement, self.case.options.out)), comparison

    @cached_property
    def noise(self) -> Comparison:
        """How our own two precisions compare."""
        second, comparison, has_master = self.second.step, Comparison(), bool(self.weights.masters.after())
        self._start("Measuring noise")

        def ours(name: str, start: int, stop: int) -> tuple[Array | None, Array | None]:
            values = second.new_values(name, start, stop)
            return bf16.widen(bf16.narrow(values)), values if has_master else None

        for name in second.weights:
            for _ in self._compare(comparison, ours, name):
                pass
        return comparison

    @cached_property
    def gradient_noise(self) -> float:
        """The distance between the two precisions' gradients."""
        first, second = self.first.step, self.second.step
        chunks = [(name, *span) for name, tensor in first.weights.items() for span in spans(tensor.size)]

        def gap(chunk: tuple[str, int, int]) -> float:
            return sum_of_squares(first.raw_gradient(*chunk) - second.raw_gradient(*chunk))

        return math.sqrt(sum(ordered_map(gap, chunks, self.threads)))
