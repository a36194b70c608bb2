"""The ways in which a trainer may have read a batch, each replayed only if the likeliest does not fit."""

from collections.abc import Iterator
from contextlib import ExitStack

from replay.audit.adaptation import AdapterClaims, Training
from replay.audit.adapter import figures
from replay.audit.adapter.retraining import Retraining, with_seeded_start
from replay.engine.engine import Engine
from replay.hashing import digest
from replay.models.model import Model
from replay.trust import CannotRunError
from replay.wording import count

READ_ALIKE = 0.02
"""A first gradient norm this near shows that we read the batch as the trainer did."""


class Readings:
    """Making one runs the first update, and tells the user of it."""

    def __init__(
        self, training: Training, head: Model, claims: AdapterClaims | None, engine: Engine, stack: ExitStack
    ) -> None:
        self._recipe = training.recipe()
        self._claims = claims
        self._engine = engine
        self._stack = stack
        likeliest, *self._others = training.schedules()
        if not likeliest().plan.updates:
            raise CannotRunError("no row of the batch carries a signal, so it has no update")
        self._start = with_seeded_start(head, self._recipe, stack.enter_context(engine.store.workspace()))
        self._take_turn(digest([self._start.key, likeliest().plan.key]))
        self.likeliest = Retraining(engine, likeliest(), self._start, self._recipe, stack)
        self._runs = [self.likeliest]
        self._announce()

    def _take_turn(self, key: str) -> None:
        """Two audits that began in different precisions would each wait for the other's first replay."""
        try:
            self._stack.enter_context(self._engine.store.lock(key, wait=False))
        except TimeoutError:
            self._engine.progress.note("Another run is replaying this batch; waiting for it.")
            self._stack.enter_context(self._engine.store.lock(key))

    def _announce(self) -> None:
        plan, done = self.likeliest.plan, self.likeliest.first.course.done
        work = f"{count(plan.updates, 'update')} over {count(sum(own for _, own in plan.tokens_by_update()), 'token')}"
        earlier = f"; {done:,} done in an earlier run" if done else ""
        self._engine.progress.note(f"The batch gives {work}{earlier}.")
        self._engine.progress.note(figures.first_update_news(self.likeliest, self._claims))

    def _first_gap(self, run: Retraining) -> float:
        return figures.norm_gap(run.first, self._claims, 1) or 0.0

    def _all(self) -> list[Retraining]:
        """Readings that give the same tokens are one."""
        while self._others:
            schedule = self._others[0]()
            if schedule.plan.updates and all(schedule.plan.key != run.plan.key for run in self._runs):
                self._runs.append(Retraining(self._engine, schedule, self._start, self._recipe, self._stack))
            del self._others[0]
        return self._runs

    def __iter__(self) -> Iterator[Retraining]:
        """The likeliest first, unless another's first update fits better."""
        if self._first_gap(self.likeliest) > READ_ALIKE:
            yield from sorted(self._all(), key=self._first_gap)
        else:
            yield self.likeliest
            yield from self._all()[1:]
