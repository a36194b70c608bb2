"""How often the explanation of a defeat calls a change real, when the candidate is no different from the head.

python -m benchmarks.false_alarms [TRIALS]
"""

import sys
from collections.abc import Callable

import numpy as np

from replay.explain.noise import Change, Reading, with_noise
from replay.publishers.affine.defeat.answers import changes_in_cells
from replay.publishers.affine.gate.cells import Cell, Cells
from replay.publishers.affine.gate.scoring import Grades
from replay.publishers.affine_lora.defeat.answers import Comparison
from replay.publishers.affine_lora.record import Draw
from simulator import candidates
from simulator.candidates import Trial

_LETTERS = np.array(list("PFFCE"))
_ANCHOR_EVERY = 8

Explainer = Callable[[Trial, np.random.Generator], list[Change]]


def as_turn(trial: Trial, rng: np.random.Generator) -> list[Change]:
    head, candidate, weights = trial.run(rng)
    return changes_in_cells(Grades(_cells(head), _cells(candidate), {str(t): w for t, w in enumerate(weights)}))


def _cells(grades: candidates.Grades) -> Cells:
    counts = (grades[:, :, None] == np.arange(len(candidates.GRADES))).sum(axis=1).tolist()
    return {str(task): Cell(grades.shape[1], c, b, w, u + b, x) for task, (c, w, u, b, x) in enumerate(counts)}


def as_round(trial: Trial, rng: np.random.Generator) -> list[Change]:
    """With two environments, and anchors among the tasks."""
    head, candidate, weights = trial.run(rng)
    tasks = [f"{'dapo' if task % 3 else 'math'}:{task}" for task in range(trial.tasks)]
    new, old = (["".join(sample) for sample in _LETTERS[grades.T].tolist()] for grades in (candidate, head))
    return Comparison(Draw(tasks, weights, tasks[::_ANCHOR_EVERY]), new, old).changes()


def alarm_rate(explain: Explainer, trial: Trial, trials: int) -> float:
    """The share of seeded trials in which any change is beyond noise."""
    rng = np.random.default_rng(0)
    alarms = (any(each.reading is Reading.BEYOND for each in with_noise(explain(trial, rng))) for _ in range(trials))
    return sum(alarms) / trials


CASES: dict[str, tuple[Explainer, Trial]] = {
    "Turn: 1,000 tasks, 4 samples a side": (as_turn, Trial(1000, 4, 4)),
    "The same, with a task's samples mostly alike": (as_turn, Trial(1000, 4, 4, sameness=0.8)),
    "The same, with half the seeds' luck shared": (as_turn, Trial(1000, 4, 4, shared_seeds=0.5)),
    "Turn: 470 weighted tasks, 12 samples against 4": (as_turn, Trial(470, 12, 4, weight_spread=0.2)),
    "Round: 2,300 weighted tasks, 2 samples against 1": (as_round, Trial(2300, 2, 1, weight_spread=0.5)),
    "Round: 200 tasks of very uneven weight": (as_round, Trial(200, 2, 1, weight_spread=1.0)),
}


def main() -> None:
    trials = int(sys.argv[1]) if len(sys.argv) > 1 else 4000
    for name, (explain, trial) in CASES.items():
        print(f"| {name} | {alarm_rate(explain, trial, trials):.1%} |", flush=True)


if __name__ == "__main__":
    main()
