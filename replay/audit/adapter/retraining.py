"""One schedule replayed from its seeded start: in the precision asked for and, to measure noise, in another."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from replay.audit.adaptation import AdapterRecipe, Schedule
from replay.audit.adapter import dropped
from replay.audit.adapter.products import Adapter, Pair, product_norm, ratio
from replay.bf16 import Array
from replay.checkpoints.writing import write_tensors
from replay.engine.course import Course
from replay.engine.engine import Engine
from replay.engine.journal import History
from replay.errors import InputError
from replay.models.model import DOWN, UP, Model
from replay.training.lora import adapted_weights, seeded_start
from replay.training.plan import Plan
from replay.training.rows import Row
from replay.trust import CannotRunError


def factor_name(weight: str, side: str) -> str:
    return f"{weight.removesuffix('weight')}{side}"


def with_seeded_start(head: Model, recipe: AdapterRecipe, folder: Path) -> Model:
    """The head with its adapter as training finds it: each A drawn from the seed, and each B at 0."""
    shapes = head.layout.shapes()
    weights = adapted_weights(shapes, recipe.targets)
    if not weights:
        raise CannotRunError("the head has none of the modules that the batch targets")
    factors = {}
    starts = seeded_start(recipe.seed, recipe.rank, [shapes[name][1] for name in weights])
    for name, a_RI in zip(weights, starts, strict=True):
        factors[factor_name(name, DOWN)] = a_RI
        factors[factor_name(name, UP)] = np.zeros((shapes[name][0], recipe.rank), np.float32)
    factor_shapes = {name: values.shape for name, values in factors.items()}
    (tensors,) = write_tensors([folder / "start"], factor_shapes, ([values] for values in factors.values()))
    return head.with_adapter(tensors, {name.removesuffix(".weight"): recipe.alpha / recipe.rank for name in weights})


class Replay:
    """One plan in one precision. Its methods can take hours the first time that they are called."""

    def __init__(
        self,
        engine: Engine,
        plan: Plan,
        start: Model,
        recipe: AdapterRecipe,
        probes: Mapping[str, Array],
        stack: ExitStack,
    ) -> None:
        self.engine = engine
        self.precision = engine.settings.precision
        self._plan = plan
        self._recipe = recipe
        self._weights = [f"{module}.weight" for module in start.adapter_scales]
        self._result: tuple[Adapter, float] | None = None
        with _as_undecided():
            self.course = stack.enter_context(Course.opened(engine, plan, start, probes))
        self.reached = 0
        """How many updates were asked for. The store may have had more."""

    def history(self, updates: int) -> History:
        """Of the first so many updates."""
        with _as_undecided():
            self.course.run_to(updates)
        self.reached = max(self.reached, updates)
        whole = self.course.point.history
        return replace(whole, losses=whole.losses[:updates], gradient_norms=whole.gradient_norms[:updates])

    def adapter(self) -> Adapter:
        """After every update, and the cap."""
        return self._finished()[0]

    def swing(self) -> float:
        """How much one token or one cut could change, as a share of the squared slopes of a stage or its usual update.

        Each stage is taken alone, since it has its own rate and Adam ignores the scale of its slopes.
        """
        history = self.history(self._plan.updates)
        shares = []
        for start, stop in pairwise(self._plan.stage_starts):
            if swings := history.swings[start:stop]:
                slopes = history.squared_slopes[start:stop]
                shares += [ratio(max(swings), sum(slopes)), statistics.median_low(map(ratio, swings, slopes))]
        return max(shares)

    def norm_before_cap(self) -> float:
        return self._finished()[1]

    def _finished(self) -> tuple[Adapter, float]:
        if self._result is None:
            self.history(self._plan.updates)
            tensors = self.course.point.weights
            adapter = {
                name: Pair(tensors[factor_name(name, DOWN)].whole(), tensors[factor_name(name, UP)].whole())
                for name in self._weights
            }
            norm = self._recipe.alpha / self._recipe.rank * product_norm(adapter)
            if not math.isfinite(norm):
                raise CannotRunError(f"our {self.precision} replay ends in an adapter that is not finite")
            if norm > self._recipe.norm_cap:
                shrink = np.float32(self._recipe.norm_cap / norm)
                adapter = {name: Pair(pair.a_RI, pair.b_OR * shrink) for name, pair in adapter.items()}
            self._result = adapter, norm
        return self._result


@contextmanager
def _as_undecided() -> Iterator[None]:
    """A batch that the model cannot run is no slip of the user's, and must not end the other checks."""
    try:
        yield
    except InputError as error:
        raise CannotRunError(f"the replay stopped: {str(error).partition('; ')[0]}") from None


class Retraining:
    def __init__(
        self, engine: Engine, schedule: Schedule, start: Model, recipe: AdapterRecipe, stack: ExitStack
    ) -> None:
        self.schedule = schedule
        self.plan = schedule.plan
        self.recipe = recipe
        self._start = start
        self._stack = stack
        self._probes: Mapping[str, Array] = {}
        if dropped.can_name_rows(self.plan):
            self._probes = dropped.choose_probes(
                {name: each.size for name, each in start.tensors.items() if name.endswith(UP)}
            )
        self.first = Replay(engine, self.plan, start, recipe, self._probes, stack)
        self._second: Replay | None = None

    @property
    def replays(self) -> list[Replay]:
        """Those that were begun."""
        return [self.first, *([self._second] if self._second else [])]

    def second(self) -> Replay:
        if self._second is None:
            engine = self.first.engine.in_precision(self.first.engine.settings.second_precision)
            self._second = Replay(engine, self.plan, self._start, self.recipe, self._probes, self._stack)
        return self._second

    def search(self, replay: Replay, published: Adapter) -> dropped.Search:
        """Nothing is looked for where the updates or the rows are too many."""
        if not self._probes:
            return dropped.Search()
        b_values = {factor_name(name, UP): pair.b_OR.ravel() for name, pair in published.items()}
        published_P = np.concatenate([b_values[name][places] for name, places in sorted(self._probes.items())])
        notes = [replay.course.notes(update) for update in range(self.plan.updates)]
        return dropped.find_suspects(self.plan, replay.history(self.plan.updates), notes, published_P)

    def without(self, replay: Replay, rows: Sequence[Row]) -> Adapter:
        """What that replay gives if these rows have no gradient."""
        plan = dropped.without_rows(self.plan, rows)
        return Replay(replay.engine, plan, self._start, self.recipe, {}, self._stack).adapter()
