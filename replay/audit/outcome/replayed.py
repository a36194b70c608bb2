"""An outcome's plan replayed, and our new weights compared with the published ones or with our own in another type."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np

from replay.audit.disk import Disk, disk_shortfall, scratch_bytes
from replay.audit.outcome.comparison import Comparison, OurUpdate
from replay.audit.outcome.noise_estimate import NoiseEstimate, estimate_noise
from replay.audit.outcome.noise_sample import NoiseSample, SampledGradients, draw_units, unit_energies
from replay.audit.outcome.probes import MAX_UNITS
from replay.audit.outcome.weights import PublishedWeights
from replay.audit.replays import Replays
from replay.audit.step import Outcome, PublishedStep, Role
from replay.audit.subsets import drawn_rows
from replay.bf16 import Array, sum_of_squares
from replay.engine.accumulator import NO_PROBES, Probes
from replay.engine.engine import Engine
from replay.engine.parallel import ordered_map
from replay.engine.run import Run, Scored, Start, Update
from replay.errors import InputError
from replay.findings import Attempt
from replay.models.model import Model
from replay.store.store import Store
from replay.training.losses.dual_clip import DualClipLoss
from replay.training.optimizers.capped import CappedRule
from replay.training.plan import Plan, Stage
from replay.training.rows import Row
from replay.training.sampler import Sampler


class Replayed:
    """Its methods can take hours the first time that they are called."""

    def __init__(
        self, step: PublishedStep[Outcome], weights: PublishedWeights, stack: ExitStack, sampler: Sampler | None
    ) -> None:
        """The first pass also places each token in the sampler's distribution."""
        self.weights = weights
        self.outcome = weights.outcome
        self.rules = weights.outcome.rules()
        self._head = weights.checkpoints.get(Role.HEAD)
        self._progress = weights.progress
        settings = weights.options.settings
        self._threads = settings.cpu_threads
        self._against_published: Comparison | None = None
        self._noise: Comparison | None = None
        self._noise_sample: NoiseSample | None = None
        self._has_drawn = False
        self._noise_estimate: NoiseEstimate | None = None

        reference = weights.checkpoints.get(Role.REFERENCE) if self.rules.loss.kl else None
        # Without the master the step is only a stand-in, of which nothing but the gradient's norm is used.
        master = weights.masters.before.or_none() if weights.options.replays else None
        start = Start(Model.of(self._head), Model.of(reference) if reference else None, master)
        self.model = start.model
        engine = Engine(settings, step.store, weights.progress)
        plan = self._with_fixed_cuts(step.plan(), engine, start)
        self.stage: Stage = plan.stages[0]
        self.rows = drawn_rows(len(self.stage.rows), weights.options.sample, weights.seed)
        """The rows that are scored."""
        self.units = _units(self.stage.rows)
        """The runs of rows to each of which attribution fits a weight."""
        self.probed_changes = weights.probed_changes() if weights.options.replays else {}
        self.replays = Replays(
            engine,
            settings.second_precision,
            plan,
            start,
            stack,
            self._probes(),
            sample=None if weights.options.replays else self.rows,
            before_second=partial(self._begin_second, step.store, start.model),
            sampler=sampler,
        )

    def _begin_second(self, store: Store, model: Model) -> None:
        if self.sampled_rows:
            self._progress.note("The sample of the noise did not clear this turn, so all of it is replayed again.")
        lengths = [len(row.tokens.tokens) for row in self.stage.rows]
        scratch = scratch_bytes(model.layout.architecture, lengths, self.weights.options.settings, gradients=2)
        if shortfall := disk_shortfall(Disk(scratch=scratch), store, None):
            raise InputError(f"the noise must be measured by a second replay; {shortfall}")

    def _with_fixed_cuts(self, plan: Plan, engine: Engine, start: Start) -> Plan:
        """Both precisions cut rows alike, so that a cut within noise of its threshold cannot change the gradient."""
        (stage,) = plan.stages
        loss = stage.loss
        if not isinstance(loss, DualClipLoss) or loss.derail is None or not loss.finds_derails:
            return plan
        rows = loss.derail.find(stage.rows, Run(engine, plan, start))
        return replace(plan, stages=[replace(stage, rows=rows, loss=replace(loss, finds_derails=False))])

    def _probes(self) -> Probes:
        if not self.probed_changes:
            return NO_PROBES
        positions = {name: at for name, (at, _) in self.probed_changes.items()}
        return Probes(positions, [unit for unit, rows in enumerate(self.units) for _ in rows])

    @staticmethod
    def rule_of(update: Update) -> CappedRule:
        """How the optimizer sized an update."""
        assert isinstance(update.step.rule, CappedRule)
        return update.step.rule

    def against_published(self) -> Comparison:
        """Our new checkpoint against the published one, or against the head where that is withheld."""
        if self._against_published is None:
            ours = self._start("Stepping")
            pair = Attempt(self.weights.comparable).or_none()
            candidate = pair[1].tensors if pair else None
            master = self.weights.masters.after()
            self._against_published = ours.against_published(candidate, master, self.weights.options.out)
        return self._against_published

    def active_units(self) -> Array:
        """Those that have a gradient."""
        terms = self.replays.scored().terms
        return np.flatnonzero([any(terms[row].has_gradient for row in rows) for rows in self.units])

    @property
    def sampled_rows(self) -> Sequence[int]:
        """The rows from which the noise has been estimated, if it has."""
        return self._noise_sample.scored.rows if self._noise_sample else ()

    def noise_sample(self) -> NoiseSample | None:
        """None once the noise has been measured in full, or if no sample would save much."""
        if self.replays.noise_was_measured or not self.weights.options.replays:
            return None
        if not self._has_drawn:
            self._noise_sample = self._run_sample()
            self._has_drawn = True
        return self._noise_sample

    def sampled_scores(self) -> Scored | None:
        """The sample's, unless every row has been scored in the second precision."""
        sample = None if self.replays.has_second_scores else self.noise_sample()
        return sample.scored if sample else None

    def _run_sample(self) -> NoiseSample | None:
        first = self.replays.first()
        active_U = self.active_units()
        tokens = [sum(len(first.scored.terms[row].objective.tokens.tokens) for row in unit) for unit in self.units]
        energies = np.array(tokens, float)
        if has_probes := bool(self.probed_changes) and len(active_U) > 0:
            energies[:] = 0
            energies[active_U] = unit_energies(first.gradient, active_U)
        drawn = draw_units(tokens, energies, self.weights.seed)
        rows = [row for unit in drawn for row in self.units[unit]]
        if not rows:
            return None
        if not has_probes:
            return NoiseSample(self.replays.second_of_rows(rows), None)
        unit_of_row = [number for number, unit in enumerate(drawn) for _ in self.units[unit]]
        scored, gradient = self.replays.second_at_probes(rows, unit_of_row)
        places_S = np.searchsorted(active_U, drawn)
        return NoiseSample(scored, SampledGradients(first.gradient, gradient, active_U, places_S, energies[active_U]))

    def noise_estimate(self) -> NoiseEstimate | None:
        """What `noise` and `gradient_noise` would give. None without a sample or probes, or if it is too noisy."""
        sample = self.noise_sample() if self.probed_changes else None
        if sample is None or sample.gradients is None:
            return None
        if self._noise_estimate is None:
            self._noise_estimate = estimate_noise(
                sample.gradients,
                self.replays.first().step,
                self._head.tensors,
                self.against_published(),
                has_master=bool(self.weights.masters.after()),
            )
        return self._noise_estimate if self._noise_estimate.is_usable else None

    def noise(self) -> Comparison:
        """How our own two precisions compare."""
        if self._noise is None:
            second = self.replays.second().step
            has_master = bool(self.weights.masters.after())
            self._noise = self._start("Measuring noise").against_step(second, has_master=has_master)
        return self._noise

    def gradient_noise(self) -> float:
        """The distance between the two precisions' gradients."""
        first = self.replays.first().step
        second = self.replays.second().step

        def gap(chunk: tuple[str, int, int]) -> float:
            return sum_of_squares(first.raw_gradient(*chunk) - second.raw_gradient(*chunk))

        return math.sqrt(sum(ordered_map(gap, first.chunks(), self._threads)))

    def _start(self, label: str) -> OurUpdate:
        self.weights.masters.before()
        step = self.replays.first().step
        self._progress.start(label, step.size)
        return OurUpdate(self._head, step, self._threads, self._progress)


def _units(rows: Sequence[Row]) -> list[range]:
    """Single rows if they are few enough, else groups, else runs of groups."""
    sizes = [1] * len(rows)
    if len(rows) > MAX_UNITS:
        sizes = [len(list(members)) for _, members in groupby(rows, key=lambda row: row.group)]
    ends = np.cumsum(sizes).tolist()
    merged = math.ceil(len(ends) / MAX_UNITS)
    ends = sorted({*ends[merged - 1 :: merged], ends[-1]})
    return [range(start, stop) for start, stop in zip([0, *ends], ends, strict=False)]
