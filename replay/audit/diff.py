"""Two checkpoints, tensor by tensor."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from replay.checkpoints.checkpoint import INDEX_FILE, SHARD_SUFFIX, Checkpoint, StoredTensor, layout_differences, spans
from replay.checkpoints.tally import Tally
from replay.errors import InputError
from replay.findings import contrast
from replay.hashing import is_sha256
from replay.progress import Progress
from replay.publishers.affine.locate import find_checkpoint, given_checkpoint
from replay.publishers.affine.publisher import AffinePublisher
from replay.report import Check, Report
from replay.store.upkeep import resolve
from replay.wording import count, join_truncated


def _tensor(first: StoredTensor, second: StoredTensor, base: StoredTensor | None) -> tuple[dict[str, Any], Tally]:
    differing, largest, example, tally = 0, 0.0, None, Tally()
    for start, stop in spans(first.size):
        a, b = first.bits(start, stop), second.bits(start, stop)
        if len(at := np.flatnonzero(a != b)):
            with np.errstate(all="ignore"):
                values = [first.decode(bits[at]).astype(np.float64) for bits in (a, b)]
                largest = max(largest, float(np.nan_to_num(np.abs(values[0] - values[1])).max()))
            where = f"{first.name}{first.index(start + at[0])}"
            differing, example = differing + len(at), example or contrast(where, *(float(each[0]) for each in values))
        if base:
            tally += Tally.of(base.values(start, stop), first.decode(a), second.decode(b))
    row = {"name": first.name, "differing": differing, "largest_gap": largest, "example": example}
    return row | (tally.figures() | {"differing": differing} if base else {}), tally


def compare(publisher: AffinePublisher, first: str, second: str, base: str | None, progress: Progress) -> Report:
    with ExitStack() as stack:

        def opened(place: str) -> Checkpoint:
            name, is_a_folder = place.lower(), Path(place).exists()
            if re.fullmatch("[0-9a-f]{6,63}", name) and not is_a_folder:
                (name,) = resolve(publisher.site.store, [name])
            is_id = is_sha256(name) and not is_a_folder
            offer = find_checkpoint(publisher, name) if is_id else given_checkpoint(publisher.site, place, None)
            checkpoint = offer.open(stack, progress)
            listed = checkpoint.json(INDEX_FILE).get("weight_map") if INDEX_FILE in checkpoint.files else None
            if isinstance(listed, dict) and (absent := sorted(set(map(str, listed.values())) - set(checkpoint.files))):
                raise InputError(
                    f"{place}: its index names {join_truncated(absent, 2)}, which it lacks; give the whole checkpoint"
                )
            return checkpoint

        a, b, head = opened(first), opened(second), opened(base) if base else None
        if head and (misfits := layout_differences(a, head)):
            raise InputError(
                f"{base}: its tensors are not A's ({join_truncated(misfits, 2)}); give --base their common head"
            )
        misfits = layout_differences(a, b)
        progress.start("Comparing", len(a.tensors))
        results = []
        for name, tensor in a.tensors.items():
            if name not in misfits:
                results.append(_tensor(tensor, b.tensors[name], head.tensors[name] if head else None))
            progress.advance(1)
    changed = sorted((row for row, _ in results if row["differing"]), key=lambda row: -row["differing"])
    files = sorted(name for name in a.files.keys() | b.files.keys() if a.files.get(name) != b.files.get(name))
    others = [name for name in files if not name.endswith(SHARD_SUFFIX)]
    differing = sum(row["differing"] for row in changed)
    faults = [contrast(name, *kinds) for name, kinds in misfits.items()] + [row["example"] for row in changed]
    if faults:
        summary = f"{count(differing, 'value')} differ in {count(len(changed), 'tensor')}"
        summary += f", and {len(misfits):,} tensors are missing, extra or of another shape." if misfits else "."
    else:
        summary = f"Files differ, tensors equal ({join_truncated(files)})." if files else "The files are identical."
    checks = (
        Check(
            "diff.tensors",
            "fail" if faults else "pass",
            join_truncated(faults, 3, "; ") or f"{len(results):,} are equal",
        ),
        Check(
            "diff.files",
            "warn" if others else "pass",
            f"other files differ: {join_truncated(others)}" if others else "equal",
        ),
    )
    sections: dict[str, Any] = {
        "diff": {
            "a": a.id,
            "b": b.id,
            "tensors_equal": not faults,
            "files": files,
            "differing": differing,
            "tensors": changed,
        }
    }
    lines = [summary]
    if head:
        total = sum((tally for _, tally in results), Tally())
        sections["weights"] = total.figures() | {"tensors": {row["name"]: tally.figures() for row, tally in results}}
        lines.append(f"{total.agreement:.2%} of {total.moved:,} moved weights agree; the cosine is {total.cosine:.4f}.")
    scope = "a comparison of two checkpoints, which accuses nobody"
    return Report(f"{a.id[:12]} against {b.id[:12]}", scope, checks, tuple(lines), (), sections, a.id == b.id)
