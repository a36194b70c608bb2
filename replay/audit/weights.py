"""Depth `weights`: the candidate against its head, with no model run."""

import math

import numpy as np

from replay.audit.holdings import CANDIDATE, HEAD, Holdings
from replay.audit.survey import PROBES, Change, Survey
from replay.checkpoints.checkpoint import INDEX_FILE, SHARD_SUFFIX, Checkpoint, StoredTensor, layout_differences, spans
from replay.findings import Attempt, CannotRunError, Findings, check, contrast
from replay.models.layout import trainables
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.master import Masters
from replay.report import Check
from replay.training import bounds, update
from replay.wording import brief, count

NORM_TOLERANCE = 1e-3
"""The trainer takes these norms in fp32."""


class Weights:
    def __init__(self, case: TurnInputs, holdings: Holdings, seed: int) -> None:
        self.case, self.holdings, self.seed = case, holdings, seed
        self.masters = Masters(case, holdings)
        self.changes = Attempt(self._survey)

    def checks(self) -> list[Check]:
        return [*self.masters.checks(), _files(self), _tensors(self), _frozen(self), _bounds(self), _figures(self)]

    def pair(self) -> tuple[Checkpoint, Checkpoint]:
        for role in (HEAD, CANDIDATE):
            self.holdings.offers[role]()
        return self.holdings.get(HEAD), self.holdings.get(CANDIDATE)

    def comparable(self) -> tuple[Checkpoint, Checkpoint]:
        head, candidate = self.pair()
        if layout_differences(head, candidate):
            raise CannotRunError("the candidate does not have the head's tensors")
        return head, candidate

    def _survey(self) -> dict[str, Change]:
        (head, candidate), case = self.comparable(), self.case
        tensors, before, recipe = trainables(head), Attempt(self.masters.before).or_none(), case.recipe.or_none()
        after = self.masters.after() if before else None
        stated = case.turn.sgd.get("projected_changed_elements", 0)
        population = sum(tensor.size for tensor in tensors.values()) if after else stated
        rate = min(1.0, PROBES / max(population, 1)) if case.options.replays else 0.0
        rule = recipe.update if recipe else None
        survey = Survey(tensors, candidate.tensors, before, rule, after, rate, self.seed)
        return survey.run(case.options.settings.cpu_threads, case.progress)


@check("weights.tensors")
def _tensors(found: Findings, weights: Weights) -> str:
    head, candidate = weights.pair()
    found.failures += [
        contrast(brief(name, 120), *kinds) for name, kinds in layout_differences(head, candidate).items()
    ]
    return f"the candidate has the head's {count(len(head.tensors), 'tensor')}, with their shapes and types"


@check("weights.files")
def _files(found: Findings, weights: Weights) -> str:
    head, candidate = weights.pair()
    names = sorted(name for name in head.files.keys() | candidate.files.keys() if not name.endswith(SHARD_SUFFIX))
    for name in names:
        old, new = head.files.get(name), candidate.files.get(name)
        if old == new:
            continue
        if name == INDEX_FILE and (new is None or _index_is_true(candidate)):
            found.warnings.append(f"{name} changed: the tensors are sharded anew")
        elif old and new and name.endswith("config.json") and _settings(head, name) == _settings(candidate, name):
            found.warnings.append(f"{name} was saved again, with the same settings")
        else:
            found.equal(f"the candidate's {name}: SHA-256", old or "no such file", new or "none")
    return f"{count(len(names), 'file')} besides the weights are the head's"


def _index_is_true(checkpoint: Checkpoint) -> bool:
    shards = {name: tensor.path.name for name, tensor in checkpoint.tensors.items()}
    return checkpoint.json(INDEX_FILE).get("weight_map") == shards


def _settings(checkpoint: Checkpoint, name: str) -> dict[str, object]:
    return checkpoint.json(name) | {"transformers_version": None}


def _first_edit(old: StoredTensor, new: StoredTensor) -> str | None:
    for start, stop in spans(old.size):
        if len(at := np.flatnonzero(old.bits(start, stop) != new.bits(start, stop))):
            flat = start + int(at[0])
            values = (float(tensor.values(flat, flat + 1)[0]) for tensor in (old, new))
            return contrast(f"{old.name}{old.index(flat)}, which is frozen,", *values)
    return None


@check("weights.frozen")
def _frozen(found: Findings, weights: Weights) -> str:
    head, candidate = weights.comparable()
    recipe, trained = weights.case.recipe.or_none(), trainables(head)
    scales = update.tensor_scales(trained, recipe.update) if recipe else dict.fromkeys(trained, 1.0)
    frozen = [name for name in head.tensors if not scales.get(name)]
    found.failures += filter(None, (_first_edit(head.tensors[name], candidate.tensors[name]) for name in frozen))
    return f"{count(len(frozen), 'frozen tensor')} are untouched" if frozen else "no tensor is frozen"


@check("weights.bounds")
def _bounds(found: Findings, weights: Weights) -> str:
    changes = weights.changes()
    for change in changes.values():
        if change.outside:
            found.failures.append(f"{change.example}; {count(change.outside, 'weight')} of it out of range")
    rule, tensors = weights.case.recipe().update, weights.masters.before()
    scales = update.tensor_scales(changes, rule)
    for name, change in changes.items():
        most = bounds.largest_change(math.sqrt(change.start_size), tensors[name].size, scales[name], rule)
        if math.sqrt(change.least_size) > most and not change.outside:
            moved = f"{math.sqrt(change.least_size):.6g}"
            found.failures.append(f"{name}: the norm of its change expected at most {most:.6g}, found {moved} or more")
    whole, start = (math.sqrt(sum(getattr(c, size) for c in changes.values())) for size in ("least_size", "start_size"))
    if whole > bounds.with_rounding(update.overall_cap(rule), start):
        found.equal("the norm of the whole change", f"at most {update.overall_cap(rule):g}", whole)
    if rule.direction:
        return "no tensor changed by more than the step allows; a small planted change could pass this"
    return "every weight lies in the range that the step allows"


@check("weights.figures")
def _figures(found: Findings, weights: Weights) -> str:
    changes, sgd = weights.changes().values(), weights.case.turn.sgd
    changed = sum(change.changed for change in changes)
    found.field(sgd, "projected_changed_elements", changed)
    norms = {"update_norm_bf16": [change.update_size for change in changes]}
    if not weights.case.recipe.error and not weights.case.recipe().update.freeze:
        # Whether the trainer counts tensors that it skips is not known.
        norms["weight_norm_live"] = [change.head_size for change in changes]
    if weights.masters.after() and not Attempt(weights.masters.before).error:
        master_norm = math.sqrt(sum(change.least_size for change in changes))
        found.optional(sgd, "fp32_master.update_norm_master", master_norm, 10 * NORM_TOLERANCE * master_norm)
    for path, sizes in norms.items():
        found.field(sgd, path, math.sqrt(sum(sizes)), NORM_TOLERANCE * math.sqrt(sum(sizes)))
    if not changed:
        found.warnings.append("the candidate equals its head: no weight changed")
    return f"{count(changed, 'weight')} changed, by the norm that was published"
