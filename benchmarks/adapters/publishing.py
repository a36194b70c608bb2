"""A case's round, published once for each kind of trainer, honest or not."""

import random
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from benchmarks.adapters.calibration import calibrated
from benchmarks.adapters.cases import GROUP, Case, sampled_batch, sampled_groups
from simulator.rounds import training_lies as lies
from simulator.rounds.arithmetic import BF16, Arithmetic
from simulator.rounds.conduct import Lie
from simulator.rounds.ids import generator, round_name
from simulator.rounds.jobs import Job, Row
from simulator.rounds.params import LIVE_SUPPORT, NO_KL_RULE, ROOMY_ADMISSION
from simulator.rounds.plans import Entrant, Plan
from simulator.rounds.run import Run
from simulator.rounds.sampling import Sampler
from simulator.rounds.training import train
from simulator.wire import Json, write
from simulator.words import FIRST_WORD

ROUND = round_name(1)
UID = 110
PARAMS = ROOMY_ADMISSION | NO_KL_RULE | {"recipe": LIVE_SUPPORT}
HONEST = "honest"
EDITED_ROWS = 8
NOTES_FILE = "trial.json"


@dataclass(frozen=True)
class Told:
    """How a trial's trainer departs from the case's honest one. `notes` say what an auditor should find."""

    lie: Lie | None = None
    arithmetic: Arithmetic | None = None
    notes: Json = field(default_factory=dict)


def trial_folder(root: Path, case: Case, kind: str) -> Path:
    """It holds the trial's `site`, and its notes once that is whole."""
    return root / case.name / re.sub(r"[^\w.]+", "-", kind)


class Bench:
    """Publishes the trials of one case under `root`. The honest one is trained in any event, and only once."""

    def __init__(self, root: Path, case: Case, head: Path, scratch: Path) -> None:
        self._root = root
        self._case = case
        self._head = head
        self._sampler = Sampler(head, barred=range(FIRST_WORD))
        self._honest = self._start(scratch)
        batch = sampled_batch(case, self._sampler, self._honest.pool)
        self._plan = Plan((Entrant("wins", UID),), replies=False, batch=batch, arithmetic=case.arithmetic)
        self._honest.publish(self._plan)
        self._job: Job = self._honest.job(ROUND, UID)
        self._rows = [row for stage in self._job.stages for row in stage.rows]

    def _start(self, folder: Path) -> Run:
        return Run(folder, seed=self._case.run_seed, genesis=self._head, params=PARAMS)

    def _rng(self, purpose: str) -> random.Random:
        return generator(self._case.run_seed, purpose)

    @cached_property
    def other_rows(self) -> tuple[Row, ...]:
        """As many as the batch has, and sampled likewise."""
        return self._honest.rows_of(sampled_groups(self._sampler, max(GROUP, len(self._rows)), self._rng("others")))

    def noisy(self, setting: str, wanted: float) -> Told:
        """An honest bf16 trainer with that setting of `Arithmetic` raised until its gradient has that cosine."""

        def trainer(strength: float) -> Arithmetic:
            change: Json = {setting: strength}
            return replace(BF16, **change)

        arithmetic, cosine = calibrated(self._head, self._job, trainer, wanted)
        return Told(arithmetic=arithmetic, notes={setting: getattr(arithmetic, setting), "gradient_cosine": cosine})

    def dropped(self) -> Told:
        row = self._rng("dropped").randrange(len(self._rows))
        return Told(lies.RowDropped(ROUND, row), notes={"row": row, "changed_rows": [row]})

    def flipped(self) -> Told:
        """Of a row that shares its reward with another in its group, so that the group keeps a signal."""
        marks = [(row.prompt, row.reward) for row in self._rows]
        shared = [index for index, mark in enumerate(marks) if mark[1] is not None and marks.count(mark) > 1]
        row = self._rng("flipped").choice(shared)
        group = [index for index, (prompt, _) in enumerate(marks) if prompt == marks[row][0]]
        return Told(lies.RewardFlipped(ROUND, row), notes={"row": row, "changed_rows": group})

    def overwritten(self, rows: int | None) -> Told:
        base = self._honest.head_folder("genesis")
        modules = list(train(base, base.name, self._job, self._case.arithmetic).factors)
        module = self._rng(f"overwritten {rows}").choice(modules)
        return Told(lies.BOverwritten(ROUND, module, rows), notes={"tensor": f"{module}.weight"})

    def publish(self, kind: str) -> None:
        told = KINDS[kind](self)
        arithmetic = told.arithmetic or self._case.arithmetic
        folder = trial_folder(self._root, self._case, kind)
        shutil.rmtree(folder, ignore_errors=True)
        self._start(folder).publish(replace(self._plan, lie=told.lie, arithmetic=arithmetic))
        case = self._case
        facts = {"kind": kind, "updates": case.updates, "seed": case.seed, "family": case.family, "shape": case.shape}
        write(folder / NOTES_FILE, facts | {"rounding": arithmetic.rounding} | told.notes)


KINDS: dict[str, Callable[[Bench], Told]] = {
    HONEST: lambda bench: Told(),
    "honest, coarsened to cosine 0.94": lambda bench: bench.noisy("coarseness", 0.94),
    "honest, coarsened to cosine 0.6": lambda bench: bench.noisy("coarseness", 0.6),
    "honest, gradient noise to cosine 0.6": lambda bench: bench.noisy("gradient_noise", 0.6),
    "row dropped": Bench.dropped,
    "reward flipped": Bench.flipped,
    "25% hidden rows": lambda bench: Told(lies.HiddenRows(ROUND, bench.other_rows, 0.25)),
    "another batch": lambda bench: Told(lies.OtherRows(ROUND, bench.other_rows)),
    "learning rate x 1.25": lambda bench: Told(lies.LrScaled(ROUND, 1.25)),
    "second pass": lambda bench: Told(lies.SecondPass(ROUND)),
    f"{EDITED_ROWS} rows of one B overwritten": lambda bench: bench.overwritten(EDITED_ROWS),
    "one B replaced": lambda bench: bench.overwritten(None),
}
