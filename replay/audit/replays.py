"""A one-update plan replayed: once in the precision asked for and, if a check needs the noise, again in another."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from replay.engine import machine
from replay.engine.accumulator import NO_PROBES, Probes
from replay.engine.engine import Engine
from replay.engine.gradient import Gradient
from replay.engine.run import Run, Scored, Start, Update
from replay.training.plan import Plan
from replay.training.sampler import Sampler

MOST_SINGLE_ROWS = 4
"""Each reads both models again, so more are sooner done with all the rest."""


class Replays:
    """Each method can take hours the first time that it is called, and keeps its result as long as the stack."""

    def __init__(
        self,
        engine: Engine,
        second_precision: str,
        plan: Plan,
        start: Start,
        stack: ExitStack,
        probes: Probes = NO_PROBES,
        sample: Sequence[int] | None = None,
        before_second: Callable[[], None] = lambda: None,
        sampler: Sampler | None = None,
    ) -> None:
        """With a sample of rows, scores come from forward passes over those alone.

        `before_second` may refuse the second gradient. The first is on disk by then, so a later run resumes from it.
        The first precision's scores place each token in the `sampler`'s distribution.
        """
        self._before_second = before_second
        self.second_precision = second_precision
        self.engines = engine, engine.in_precision(second_precision)
        self._runs = [Run(self.engines[0], plan, start, sampler), Run(self.engines[1], plan, start)]
        self._stack = stack
        self._probes = probes
        self._sample = sample
        self._first: Update | None = None
        self._second: Update | None = None
        self._single_rows: dict[int, Scored] = {}
        self._forward: dict[int, Scored] = {}

    @property
    def noise_was_measured(self) -> bool:
        return self._second is not None

    @property
    def has_second_scores(self) -> bool:
        return self._second is not None or 1 in self._forward

    def first(self) -> Update:
        if self._first is None:
            self._first = self._runs[0].update(self._stack, self._probes)
        return self._first

    def second(self) -> Update:
        if self._second is None:
            self.first().gradient.release()
            self._before_second()
            self._second = self._runs[1].update(self._stack, self._probes)
        return self._second

    def make_room(self, host_bytes: int) -> None:
        """Drop the weights and move the gradient to disk, if the host has not this much free beside them."""
        if machine.free_host_bytes(self.engines[0].settings) < host_bytes:
            self.engines[0].loaded.clear()
            (self._second or self.first()).gradient.release()

    def second_of_rows(self, rows: Sequence[int]) -> Scored:
        """Some rows in the second precision, against the first's reference scores. It is not kept."""
        return self._runs[1].forward_again(self.first().scored, rows)

    def second_of_row(self, row: int) -> Scored | None:
        """One row in the second precision, the reference included. None once enough rows have been run alone."""
        if row not in self._single_rows and len(self._single_rows) < MOST_SINGLE_ROWS:
            self._single_rows[row] = self._runs[1].forward([row])
        return self._single_rows.get(row)

    def second_at_probes(self, rows: Sequence[int], unit_of_row: Sequence[int]) -> tuple[Scored, Gradient]:
        """The same, with their gradient at the probes."""
        probes = Probes(self._probes.positions, unit_of_row)
        return self._runs[1].probe_again(self._stack, self.first().scored, rows, probes)

    def scored(self) -> Scored:
        if self._sample is None:
            return self.first().scored
        return self._forward_only(0, self._sample)

    def second_scored(self) -> Scored:
        """From forward passes alone, unless the gradient has been made twice anyway."""
        if self._second is not None:
            return self._second.scored
        return self._forward_only(1, self.scored().rows)

    def _forward_only(self, run: int, rows: Sequence[int]) -> Scored:
        if run not in self._forward:
            self._forward[run] = self._runs[run].forward(rows)
        return self._forward[run]
