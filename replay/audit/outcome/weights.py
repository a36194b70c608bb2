"""Depth `weights`: the candidate against its head, with no model run."""

import math
from collections.abc import Iterable

from replay.audit.inputs import StepCheckpoints
from replay.audit.options import Options
from replay.audit.outcome.masters import Masters
from replay.audit.outcome.probes import ProbeDraw, probes_wanted
from replay.audit.outcome.scan import Change, WeightScan
from replay.audit.outcome.side_files import compare_side_files
from replay.audit.step import Outcome, Role
from replay.bf16 import Array
from replay.checkpoints.checkpoint import Checkpoint, layout_differences
from replay.checkpoints.tensors import StoredTensor, first_difference
from replay.checkpoints.unread import unread_weights
from replay.findings import Attempt, Findings, check, contrast
from replay.models.layout import OUTPUT, is_never_loaded, model_tensors, tied_original
from replay.progress import Progress
from replay.training.optimizers.capped import with_rounding
from replay.trust import Basis, CannotRunError, Check, nothing_to_check
from replay.wording import brief, count

NORM_TOLERANCE = 1e-3
"""The trainer takes these norms in fp32."""
MASTER_NORM_TOLERANCE = 1e-2


class PublishedWeights:
    """The checkpoints on either side of a step, and what changed between them."""

    def __init__(
        self, outcome: Outcome, checkpoints: StepCheckpoints, options: Options, progress: Progress, seed: int
    ) -> None:
        self.outcome = outcome
        self.checkpoints = checkpoints
        self.options = options
        self.progress = progress
        self.seed = seed
        self.masters = Masters(outcome, checkpoints, options, progress)
        self.changes = Attempt(self._scan)
        self._draw: ProbeDraw | None = None

    def checks(self) -> list[Check]:
        return [*self.masters.checks(), _files(self), _tensors(self), _frozen(self), _bounds(self), _figures(self)]

    def pair(self) -> tuple[Checkpoint, Checkpoint]:
        """The head and the candidate. Neither is fetched unless both can be."""
        self.checkpoints.sources[Role.HEAD]()
        self.checkpoints.sources[Role.CANDIDATE]()
        return self.checkpoints.get(Role.HEAD), self.checkpoints.get(Role.CANDIDATE)

    def comparable(self) -> tuple[Checkpoint, Checkpoint]:
        """The pair, if they have the same tensors."""
        head, candidate = self.pair()
        if layout_differences(head, candidate).keys() - _dropped_by_saving(head, candidate):
            raise CannotRunError("the candidate does not have the head's tensors")
        return head, candidate

    def probed_changes(self) -> dict[str, tuple[Array, Array]]:
        """For each tensor, a sample of the weights that changed, and how far the published step lowered each."""
        return self._draw.drawn() if self.changes.or_none() and self._draw else {}

    def _scan(self) -> dict[str, Change]:
        head, candidate = self.comparable()
        tensors = model_tensors(head)
        before = self.masters.before.or_none()
        after = self.masters.after() if before else None
        rules = self.outcome.rules.or_none()
        if self.options.replays:
            self._draw = ProbeDraw(probes_wanted(len(self.outcome.row_lengths.or_none() or ())))
        scan = WeightScan(
            head=tensors,
            candidate=candidate.tensors,
            before=before,
            optimizer=rules.optimizer if rules else None,
            after=after,
            draw=self._draw,
            seed=self.seed,
        )
        return scan.run(self.options.settings.cpu_threads, self.progress)


def _norm(sizes: Iterable[float]) -> float:
    return math.sqrt(sum(sizes))


def _dropped_by_saving(head: Checkpoint, candidate: Checkpoint) -> set[str]:
    """The tensors of a stock head that the candidate lacks, and that no model misses."""
    absent = head.tensors.keys() - candidate.tensors.keys()
    return {name for name in absent if is_never_loaded(name) or (name == OUTPUT and tied_original(head))}


def _is_narrowed(old: StoredTensor | None, new: StoredTensor | None) -> bool:
    return bool(old and new and old.shape == new.shape and old.dtype in ("F16", "F32") and new.dtype == "BF16")


@check("weights.tensors")
def _tensors(found: Findings, weights: PublishedWeights) -> str:
    head, candidate = weights.pair()
    dropped = _dropped_by_saving(head, candidate)
    for name, kinds in layout_differences(head, candidate).items():
        text = contrast(brief(name, 120), *kinds)
        if name in dropped:
            found.note(Basis.ODDITY, f"{text}; transformers does not save it")
        elif _is_narrowed(head.tensors.get(name), candidate.tensors.get(name)):
            found.note(Basis.INFERENCE, f"{text}; loading a model in bf16 does that")
        else:
            found.note(Basis.RECORD, text)
    return f"the candidate has the head's {count(len(head.tensors), 'tensor')}, with their shapes and types"


@check("weights.files")
def _files(found: Findings, weights: PublishedWeights) -> str:
    head, candidate = weights.pair()
    unread = unread_weights(head, candidate)
    found.note(Basis.UNEXPLAINED, *unread.unchecked)
    found.note(Basis.ODDITY, *unread.harmless)
    return compare_side_files(found, head, candidate)


def _expect_same(found: Findings, expected: StoredTensor, tensor: StoredTensor, why: str) -> None:
    at = first_difference(expected, tensor)
    if at is not None:
        values = (float(each.values(at, at + 1)[0]) for each in (expected, tensor))
        found.note(Basis.RECORD, contrast(f"{tensor.name}{tensor.index(at)}, which is {why},", *values))


@check("weights.frozen")
def _frozen(found: Findings, weights: PublishedWeights) -> str:
    head, candidate = weights.comparable()
    rules = weights.outcome.rules.or_none()
    trained = model_tensors(head)
    scales = rules.optimizer.scales(trained) if rules else dict.fromkeys(trained, 1.0)
    frozen = [name for name in head.tensors if not scales.get(name) and name in candidate.tensors]
    embedding = tied_original(head) if OUTPUT in frozen else None
    if embedding:
        frozen.remove(OUTPUT)
        _expect_same(found, candidate.tensors[embedding], candidate.tensors[OUTPUT], "tied to the embedding")
    for name in frozen:
        _expect_same(found, head.tensors[name], candidate.tensors[name], "frozen")
    if not frozen and not embedding:
        raise nothing_to_check("no tensor is frozen")
    return f"{count(len(frozen), 'frozen tensor')} are untouched" if frozen else "the tied matrix is stored alike twice"


@check("weights.bounds")
def _bounds(found: Findings, weights: PublishedWeights) -> str:
    changes = weights.changes()
    for change in changes.values():
        if change.outside:
            found.note(Basis.RECORD, f"{change.example}; {count(change.outside, 'weight')} of it out of range")
    optimizer = weights.outcome.rules().optimizer
    before = weights.masters.before()
    scales = optimizer.scales(changes)
    for name, change in changes.items():
        most = optimizer.largest_change(math.sqrt(change.start_size), before[name].size, scales[name])
        least = math.sqrt(change.least_size)
        if least > most and not change.outside:
            found.note(
                Basis.RECORD, f"{name}: the norm of its change expected at most {most:.6g}, found {least:.6g} or more"
            )
    whole = _norm(change.least_size for change in changes.values())
    if whole > with_rounding(optimizer.overall_cap, _norm(change.start_size for change in changes.values())):
        found.equal("the norm of the whole change", f"at most {optimizer.overall_cap:g}", whole)
    if optimizer.is_linear:
        return "no tensor changed by more than the step allows; a small planted change could pass this"
    return "every weight lies in the range that the step allows"


@check("weights.figures")
def _figures(found: Findings, weights: PublishedWeights) -> str:
    changes = weights.changes().values()
    stated = weights.outcome.update
    changed = sum(change.changed for change in changes)
    stated.changed_weights.expect(found, changed)
    if weights.masters.after() and not weights.masters.before.error:
        master_norm = _norm(change.least_size for change in changes)
        stated.master_change_norm.expect_if_stated(found, master_norm, MASTER_NORM_TOLERANCE * master_norm)
    change_norm = _norm(change.update_size for change in changes)
    stated.change_norm.expect(found, change_norm, NORM_TOLERANCE * change_norm)
    rules = weights.outcome.rules.or_none()
    # Whether the trainer counts tensors that it skips is not known.
    if rules and not rules.optimizer.freeze:
        weight_norm = _norm(change.head_size for change in changes)
        stated.weight_norm.expect(found, weight_norm, NORM_TOLERANCE * weight_norm)
    if not changed:
        found.note(Basis.ODDITY, "the candidate equals its head: no weight changed")
    return f"{count(changed, 'weight')} changed, by the norm that was published"
