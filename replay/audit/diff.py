"""Two checkpoints, tensor by tensor."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from replay.checkpoints.checkpoint import INDEX_FILE, SHARD_SUFFIX, Checkpoint, layout_differences
from replay.checkpoints.sources import CheckpointSource
from replay.checkpoints.tally import Tally
from replay.checkpoints.tensors import StoredTensor, spans
from replay.errors import InputError
from replay.findings import contrast
from replay.progress import Progress
from replay.report import Report
from replay.trust import Check
from replay.wording import count, join_truncated


@dataclass
class TensorDiff:
    name: str
    differing: int = 0
    largest_gap: float = 0.0
    example: str | None = None
    tally: Tally | None = None
    """Of the two updates, if their common head is known."""

    def to_dict(self) -> dict[str, Any]:
        row = {"name": self.name, "differing": self.differing, "largest_gap": self.largest_gap, "example": self.example}
        return row | self.tally.figures() | {"differing": self.differing} if self.tally else row


def compare(
    find: Callable[[str], CheckpointSource], first: str, second: str, base: str | None, progress: Progress
) -> Report:
    """`find` turns what the user typed into a checkpoint."""
    with ExitStack() as stack:

        def opened(place: str) -> Checkpoint:
            checkpoint = find(place).open(stack, progress)
            _require_whole(checkpoint, place)
            return checkpoint

        a = opened(first)
        b = opened(second)
        head = opened(base) if base else None
        if head and (strangers := layout_differences(a, head)):
            names = join_truncated(strangers, 2)
            raise InputError(f"{base}: its tensors are not A's ({names}); give --base their common head")
        misfits = layout_differences(a, b)
        progress.start("Comparing", len(a.tensors))
        diffs = []
        for name, tensor in a.tensors.items():
            if name not in misfits:
                diffs.append(_diff(tensor, b.tensors[name], head.tensors[name] if head else None))
            progress.advance(1)
    return _report(a, b, diffs, misfits, has_base=head is not None)


def _require_whole(checkpoint: Checkpoint, place: str) -> None:
    listed = checkpoint.json(INDEX_FILE).get("weight_map") if INDEX_FILE in checkpoint.files else None
    absent = set(map(str, listed.values())) - set(checkpoint.files) if isinstance(listed, dict) else set()
    if absent:
        names = join_truncated(sorted(absent), 2)
        raise InputError(f"{place}: its index names {names}, which it lacks; give the whole checkpoint")


def _diff(first: StoredTensor, second: StoredTensor, base: StoredTensor | None) -> TensorDiff:
    diff = TensorDiff(first.name, tally=Tally() if base else None)
    for start, stop in spans(first.size):
        a = first.bits(start, stop)
        b = second.bits(start, stop)
        at = np.flatnonzero(a != b)
        if len(at):
            with np.errstate(all="ignore"):
                a_values, b_values = (first.decode(bits[at]).astype(np.float64) for bits in (a, b))
                diff.largest_gap = max(diff.largest_gap, float(np.nan_to_num(np.abs(a_values - b_values)).max()))
            diff.differing += len(at)
            where = f"{first.name}{first.index(start + at[0])}"
            diff.example = diff.example or contrast(where, float(a_values[0]), float(b_values[0]))
        if base and diff.tally:
            diff.tally += Tally.of(base.values(start, stop), first.decode(a), second.decode(b))
    return diff


def _report(
    a: Checkpoint, b: Checkpoint, diffs: list[TensorDiff], misfits: dict[str, tuple[str, str]], *, has_base: bool
) -> Report:
    changed = sorted((diff for diff in diffs if diff.differing), key=lambda diff: -diff.differing)
    files = sorted(name for name in a.files.keys() | b.files.keys() if a.files.get(name) != b.files.get(name))
    others = [name for name in files if not name.endswith(SHARD_SUFFIX)]
    differing = sum(diff.differing for diff in changed)
    faults = [contrast(name, *kinds) for name, kinds in misfits.items()] + [str(diff.example) for diff in changed]

    if faults:
        tensors_check = Check("diff.tensors", "fail", join_truncated(faults, 3, "; "))
        headline = f"{count(differing, 'value')} differ in {count(len(changed), 'tensor')}"
        headline += f", and {len(misfits):,} tensors are missing, extra or of another shape." if misfits else "."
    else:
        tensors_check = Check("diff.tensors", "pass", f"{len(diffs):,} are equal")
        headline = f"Files differ, tensors equal ({join_truncated(files)})." if files else "The files are identical."
    files_check = Check("diff.files", "pass", "equal")
    if others:
        files_check = Check("diff.files", "warn", f"other files differ: {join_truncated(others)}")

    summary = [headline]
    sections: dict[str, Any] = {
        "diff": {
            "a": a.id,
            "b": b.id,
            "tensors_equal": not faults,
            "files": files,
            "differing": differing,
            "tensors": [diff.to_dict() for diff in changed],
        }
    }
    if has_base:
        tallies = {diff.name: diff.tally for diff in diffs if diff.tally}
        total = sum(tallies.values(), Tally())
        sections["weights"] = total.figures() | {"tensors": {name: each.figures() for name, each in tallies.items()}}
        summary.append(
            f"{total.agreement:.2%} of {total.moved:,} moved weights agree; the cosine is {total.cosine:.4f}."
        )
    return Report(
        subject=f"{a.id[:12]} against {b.id[:12]}",
        scope="a comparison of two checkpoints, which accuses nobody",
        checks=(tensors_check, files_check),
        summary=tuple(summary),
        sections=sections,
        reproduced=a.id == b.id,
    )
