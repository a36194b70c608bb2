"""Stage `continuity`: a step starts exactly where the one before it ended."""

from collections.abc import Iterator

import numpy as np

from replay.audit.step import Trace, TrainerState
from replay.checkpoints.tensors import StoredTensor, Tensors, spans
from replay.errors import InputError
from replay.findings import Findings, check, contrast
from replay.training.optimizers.adamw import AdamW
from replay.trust import Basis, CannotRunError, nothing_to_check
from replay.wording import count


def _earlier_end(trace: Trace) -> TrainerState:
    try:
        return trace.earlier().after()
    except InputError as error:
        raise CannotRunError(str(error)) from None


def _trained_in_both(trace: Trace, ended: TrainerState) -> set[str]:
    """A callback may freeze or thaw tensors between two steps."""
    names = ended.weights.keys() & trace.before().weights.keys()
    if not names:
        raise nothing_to_check(f"{trace.earlier().subject} trained none of this step's tensors")
    return names


def _first_change(ended: StoredTensor, starts: StoredTensor) -> str | None:
    if ended.shape != starts.shape:
        return contrast(f"{starts.name}: shape", list(ended.shape), list(starts.shape))
    if (ended.file_sha256, ended.offset) == (starts.file_sha256, starts.offset):
        return None
    for start, stop in spans(ended.size):
        old = ended.values(start, stop)
        new = starts.values(start, stop)
        changed = np.flatnonzero((old != new) & ~(np.isnan(old) & np.isnan(new)))
        if len(changed):
            at = int(changed[0])
            return contrast(f"{starts.name}{starts.index(start + at)}", float(old[at]), float(new[at]))
    return None


def _changes(ended: Tensors, starts: Tensors) -> Iterator[str]:
    return filter(None, (_first_change(ended[name], tensor) for name, tensor in starts.items() if name in ended))


def _note(found: Findings, trace: Trace, changes: list[str]) -> None:
    if changes:
        found.note(
            Basis.RECORD, f"{changes[0]} ({count(len(changes), 'tensor')} changed after {trace.earlier().subject})"
        )


def _basis_of_miscount(trace: Trace, done: int) -> Basis:
    """An optimizer may have been used before, and a trainer may skip steps, but neither loses every moment."""
    if done:
        return Basis.ODDITY
    error = trace.earlier.error
    is_unrecorded = isinstance(error, CannotRunError) and error.excused
    # A damaged step might have shown that it was skipped, and fp16 skips the first steps as a matter of course.
    return Basis.RECORD if is_unrecorded and not trace.optimizer.error else Basis.INFERENCE


@check("continuity.weights")
def weights(found: Findings, trace: Trace) -> str:
    """No weight changed between the two steps."""
    ended = _earlier_end(trace)
    names = _trained_in_both(trace, ended)
    _note(found, trace, list(_changes(ended.weights, trace.before().weights)))
    return f"{count(len(names), 'tensor')} are as {trace.earlier().subject} left them"


@check("continuity.moments")
def moments(found: Findings, trace: Trace) -> str:
    """Nor did the optimizer's state. With no earlier step to hand, its count of updates still shows a reset."""
    starts = trace.before()
    if trace.earlier.error and trace.expected_updates is not None and trace.after().moments:
        done = max(starts.updates_done.values(), default=0)
        if done != trace.expected_updates:
            text = contrast("the optimizer's count of earlier updates", trace.expected_updates, done)
            found.note(_basis_of_miscount(trace, done), text)
    ended = _earlier_end(trace)
    if not ended.moments and not starts.moments:
        raise nothing_to_check(f"{trace.earlier().subject} left none")
    changes = []
    for name in _trained_in_both(trace, ended):
        old, new = (state.updates_done.get(name, 0) for state in (ended, starts))
        if old != new:
            changes.append(
                contrast(f"{name}: count of updates", old, new) + ("" if new else ", so its moments were lost")
            )
        elif name in ended.moments and name in starts.moments:
            pairs = (dict(zip(AdamW.moments, state.moments[name], strict=True)) for state in (ended, starts))
            changes += list(_changes(*pairs))[:1]
    _note(found, trace, sorted(changes))
    return f"the optimizer's state is as {trace.earlier().subject} left it"
