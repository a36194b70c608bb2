"""A turn against the caps, the deadline and the step that its epoch's manifest announces.

A manifest is known to keep values that no longer apply. So a batch over its caps is a doubt, since
that is more training than other miners get, and any other difference is a warning.
"""

from replay.document import Document
from replay.findings import Findings, check
from replay.publishers.affine import real_run
from replay.publishers.affine.turn.groups import Group
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.record import Turn
from replay.trust import Basis, nothing_to_check
from replay.wording import count

_CAPS = "training.k1.caps."
_SIGN_STEP_TEXT = "fresh-adam-one-step-from-zero-state-v833b"
"""How a manifest's `implementation` starts when it announces the sign step."""


class _Comparison:
    """One manifest's limits, and how many of them had something to be compared with."""

    def __init__(self, manifest: Document) -> None:
        self.manifest = manifest
        self.found = Findings()
        self.compared = 0

    def limit(self, path: str) -> object:
        with self.found.allow_missing():
            return self.manifest.get(path)
        return None

    def at_most(self, path: str, what: str, value: float, basis: Basis) -> None:
        limit = self.limit(path)
        if isinstance(limit, int | float):
            self.within(path, what, value, (0, limit), basis)

    def within(self, path: str, what: str, value: float, bounds: tuple[float, float], basis: Basis) -> None:
        self.compared += 1
        low, high = bounds
        if not low <= value <= high:
            wanted = f"at least {low:.12g}" if value < low else f"at most {high:.12g}"
            self.found.note(basis, f"{what} expected {wanted}, found {value:.12g}, by {self.manifest.where(path)}")


@check("turn.limits", advice=True)
def limits(found: Findings, inputs: TurnInputs) -> str:
    """The batch keeps to the caps and the deadline, and the step is the one that was due."""
    comparisons = [_Comparison(manifest) for manifest in inputs.publisher.manifests_of(inputs.epoch)]
    for comparison in comparisons:
        with comparison.found.allow_missing():
            _compare_sizes(comparison, inputs)
        _compare_arrivals(comparison, inputs.turn)
        _compare_step(comparison, inputs.turn)
    comparisons = [comparison for comparison in comparisons if comparison.compared or comparison.found.all]
    if not comparisons:
        raise nothing_to_check(f"there is no manifest of epoch {inputs.epoch} with limits to compare with")
    # A manifest that was replaced during the epoch supports either value.
    best = min(comparisons, key=lambda comparison: len(comparison.found.all))
    found.take(best.found)
    return f"the turn keeps to {count(best.compared, 'limit')} in the manifest of epoch {inputs.epoch}"


def _compare_sizes(comparison: _Comparison, inputs: TurnInputs) -> None:
    turn = inputs.turn
    groups = inputs.groups.or_none()
    tasks = len(groups) if groups else turn["training.group_count"]
    rollouts = len(inputs.rows) if groups else turn["training.trained_rollouts"]
    comparison.at_most(_CAPS + "max_rollouts", "the number of rollouts", rollouts, Basis.UNEXPLAINED)
    fewest = comparison.limit(_CAPS + "min_tasks")
    if isinstance(fewest, int):
        comparison.within(_CAPS + "min_tasks", "the number of tasks", tasks, (fewest, tasks), Basis.SUMMARY)
    if not turn.is_free_file:
        comparison.at_most("max_batches", "the number of tasks", tasks, Basis.UNEXPLAINED)
    if groups:
        _compare_groups(comparison, groups, is_native=not turn.is_free_file)


def _compare_groups(comparison: _Comparison, groups: list[Group], *, is_native: bool) -> None:
    sizes = [len(group.rows) for group in groups]
    path = _CAPS + "rollouts_per_task"
    bounds = comparison.limit(path)
    if isinstance(bounds, list):
        comparison.within(path, "the size of a group", min(sizes), (bounds[0], max(sizes)), Basis.SUMMARY)
        comparison.within(path, "the size of a group", max(sizes), (0, bounds[1]), Basis.UNEXPLAINED)
    if is_native:
        longest = max(row.length for group in groups for row in group.rows)
        comparison.at_most("group_contract.group_size", "the size of a group", max(sizes), Basis.UNEXPLAINED)
        comparison.at_most("max_output_tokens", "the length of an output", longest, Basis.UNEXPLAINED)


def _compare_arrivals(comparison: _Comparison, turn: Turn) -> None:
    """Only a native turn says when its documents came. Times out of order are ordinary."""
    times = [row["document"].get("received_at") for row in turn.hint("dispatch.selected", ()) if row.get("document")]
    if any(times):
        latest = max(filter(None, times))
        comparison.at_most("deadline", "the time at which a document was received", latest, Basis.SUMMARY)


def _compare_step(comparison: _Comparison, turn: Turn) -> None:
    path = "training.head.optimizer_step"
    due = comparison.limit(path)
    before = turn.hint("training.optimizer_step_before")
    if isinstance(due, int) and before is not None:
        comparison.within(path, turn.where("training.optimizer_step_before"), before, (due, due), Basis.SUMMARY)

    path = "training.optimizer.implementation"
    version = turn.sgd.hint("version")
    if version and str(comparison.limit(path)).startswith(_SIGN_STEP_TEXT):
        comparison.compared += 1
        what = f"by {comparison.manifest.where(path)}, {turn.sgd.where('version')}"
        comparison.found.equal(what, real_run.SIGN_STEP, version, basis=Basis.SUMMARY)
