"""A traced step's model, run in two precisions. torch is imported with this module."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from replay.audit.disk import Disk, require_disk, scratch_bytes
from replay.audit.options import Options
from replay.audit.replays import Replays
from replay.audit.step import PublishedStep, Trace
from replay.bf16 import Array
from replay.engine.accumulator import Probes
from replay.engine.engine import Engine
from replay.engine.run import Start, Update, require_known_tokens
from replay.findings import Attempt
from replay.models.model import Model
from replay.progress import Progress
from replay.training.losses.given_slopes import GivenSlopes
from replay.training.optimizers.adamw import AdamW
from replay.training.plan import Plan, Stage, Weights
from replay.training.rows import Readout, Scores
from replay.trust import CannotRunError, nothing_to_check

PROBES = 2**14
"""About how many weights each micro-batch's own gradient is kept at, to explain a wrong sum."""


def _second_precision(first: str, *, is_narrow: bool) -> str:
    """The gap between our two precisions must hold both the trainer's rounding and our own."""
    if is_narrow and first != "bf16":
        return "bf16"
    return "fp64" if first == "fp32" else "fp32"


class Replayed:
    """Log-probs are listed by traced row. A row with no tokens is never run, and has an empty list of them."""

    def __init__(self, step: PublishedStep[Trace], options: Options, progress: Progress, stack: ExitStack) -> None:
        self.trace = trace = step.evidence
        self.model = trace.model()
        self._step = step
        self._stack = stack
        self._run_rows = [number for number, each in enumerate(trace.rows) if len(each.row.tokens.targets)]
        if not self._run_rows:
            raise nothing_to_check("every rollout is masked, so there is no token to score")
        settings = options.settings
        self.second_precision = _second_precision(settings.precision, is_narrow=trace.is_narrow)
        first = Engine(settings, step.store, progress)
        self.engines = first, replace(first, settings=replace(settings, precision=self.second_precision))
        self.replays = Attempt(self._replays)

    def _replays(self) -> Replays:
        trace = self.trace
        plan = self._plan()
        has_reference = trace.kl and any(row.reference_K is None for row in plan.stages[0].rows)
        start = Start(self.model, trace.reference() if has_reference and not self.follows_slopes else None)
        if isinstance(trace.trainables, Weights):
            lengths = [len(each.row.tokens.tokens) for each in trace.rows]
            scratch = scratch_bytes(self.model.layout.architecture, lengths, self.engines[0].settings, gradients=2)
            require_disk(Disk(scratch=scratch), self._step.store)
        return Replays(self.engines[0], self.second_precision, plan, start, self._stack, self._probes())

    @property
    def follows_slopes(self) -> bool:
        """Whether the backward pass starts from the trainer's own slopes, rather than from our loss."""
        return all(each.slope_T is not None for each in self.trace.rows)

    def _plan(self) -> Plan:
        trace = self.trace
        if not self.follows_slopes:
            return self._step.plan()
        slopes = {}
        for each in trace.rows:
            assert each.slope_T is not None
            slope_K, beyond = np.split(each.slope_T, [len(each.row.tokens.targets)])
            if not np.isfinite(each.slope_T).all() or beyond.any():
                raise CannotRunError(f"{each.name} has a slope that is not finite, or one in its padding")
            slopes[each.row] = slope_K
        optimizer = AdamW(lr=0.0, max_gradient_norm=trace.max_gradient_norm)
        minibatch = [(number, 1.0) for number in self._run_rows]
        return Plan(trace.trainables, [Stage(list(slopes), GivenSlopes(trace.readout, slopes), optimizer, [minibatch])])

    def _probes(self) -> Probes:
        weights = self.trace.before().weights
        total = sum(tensor.size for tensor in weights.values())
        positions = {}
        for name, tensor in weights.items():
            number = min(tensor.size, 1 + PROBES * tensor.size // total)
            positions[name] = np.sort(np.random.default_rng(0).choice(tensor.size, number, replace=False))
        return Probes(positions, [self.trace.rows[number].micro_batch for number in self._run_rows])

    def update(self, *, second: bool = False) -> Update:
        """A forward and a backward pass."""
        return self.replays().second() if second else self.replays().first()

    def logps(self, *, second: bool = False) -> list[Array]:
        """The policy's. They come from the gradient's own pass, if there can be one."""
        if self.replays.error:
            return self.score(self.model, self.trace.readout, second=second)
        return self._by_row(self.update(second=second).scored.scores)

    def score(self, model: Model, readout: Readout, *, second: bool = False) -> list[Array]:
        """Any model's log-probs, from a forward pass alone."""
        rows = [self.trace.rows[number].row for number in self._run_rows]
        require_known_tokens(model, rows)
        engine = self.engines[second]
        scores = engine.score(model, [row.tokens for row in rows], readout, f"Scoring in {engine.settings.precision}")
        engine.loaded.clear()
        return self._by_row(scores)

    def _by_row(self, scores: Sequence[Scores]) -> list[Array]:
        scored = dict(zip(self._run_rows, scores, strict=True))
        empty = np.empty(0)
        return [
            scored[row].logp_K.astype(np.float64) if row in scored else empty for row in range(len(self.trace.rows))
        ]
