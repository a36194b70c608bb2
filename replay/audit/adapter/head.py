"""`replay head`: a head rebuilt into a folder, and checked by hash."""

import shutil
from contextlib import ExitStack
from pathlib import Path

from replay.audit.adaptation import Route, WantedHead
from replay.audit.adapter.folds import Folding, Rebuilt, describe_difference
from replay.audit.adapter.opening import Opener, download_bytes
from replay.audit.disk import Disk, require_disk
from replay.checkpoints.checkpoint import SHARD_SUFFIX
from replay.checkpoints.writing import DRAFT, finish_draft
from replay.errors import InputError
from replay.findings import Findings, check
from replay.hashing import digest
from replay.progress import Progress
from replay.report import Report
from replay.store.files import copy_file, free_disk, plain_name, write_bytes
from replay.trust import Basis
from replay.wording import count, sentence, size


def rebuild_head(wanted: WantedHead, out: Path, threads: int, progress: Progress) -> Report:
    """The folder is written whole, or not at all."""
    weights = wanted.weights
    sources = [weights.master, *weights.adapters] if isinstance(weights, Route) else [weights]
    require_disk(Disk(download_bytes(sources)), wanted.store)
    draft = out / DRAFT
    try:
        with ExitStack() as stack:
            result = _check_rebuilt(wanted, draft, Opener(stack, progress), threads)
        if result.status == "pass":
            finish_draft(out, wanted.head.files)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    is_written = result.status == "pass"
    return Report(
        subject=wanted.head.name,
        scope="the head's files against their published hashes; no round was audited",
        checks=(result,),
        summary=(sentence(result.detail), f"It is in {out.resolve()}.") if is_written else ("Nothing was written.",),
        sections={
            "head": {
                "version_id": wanted.head.id,
                "base_hash": digest(dict(wanted.head.files)),
                "folder": str(out) if is_written else None,
            }
        },
        reproduced=is_written and isinstance(weights, Route),
    )


@check("head.rebuilt")
def _check_rebuilt(found: Findings, wanted: WantedHead, draft: Path, opener: Opener, threads: int) -> str:
    head, route = wanted.head, wanted.weights
    if not isinstance(route, Route):
        checkpoint = opener.checked(route)
        _require_room(sum((checkpoint.folder / name).stat().st_size for name in head.files), draft)
        for name in head.files:
            copy_file(checkpoint.folder / name, draft / name)
        return f"all {count(len(head.files), 'file')} from {route.origin} have their hashes"

    for name in head.files:
        if not name.endswith(SHARD_SUFFIX):
            write_bytes(draft / plain_name(name, head.name), wanted.side_file(name))
    folding = Folding(route, opener, threads)
    _require_room(sum(2 * tensor.size for tensors in folding.shards.values() for tensor in tensors), draft)
    rebuilt = folding.rebuild([], head, draft)
    if rebuilt.wrong_shards:
        _blame(found, folding, rebuilt)
    for name in head.files:
        if name.endswith(SHARD_SUFFIX) and name not in folding.shards:
            found.note(Basis.UNEXPLAINED, f"{head.name} has a {name}, which no fold from {route.start.name} makes")
    adapters = count(len(route.adapters), "adapter")
    return f"the master of {route.start.name} and {adapters} give all {count(len(head.files), 'file')} their hashes"


def _blame(found: Findings, folding: Folding, rebuilt: Rebuilt) -> None:
    """A shard that matches shows that we write files as the publisher does. Without one, nothing does."""
    route = folding.route
    doubt = route.doubt
    if len(rebuilt.wrong_shards) == len(folding.shards):
        doubt = doubt or "no shard shows that we write files as the publisher does"
    for shard in rebuilt.wrong_shards:
        text = f"{describe_difference(shard, rebuilt.files, route.head)}, when folded from {route.start.name}"
        if doubt:
            found.note(Basis.INFERENCE, f"{text}, but {doubt}")
        else:
            found.note(Basis.RECORD, f"{text}; `replay round --depth weights` finds the round at fault")


def _require_room(needed: int, draft: Path) -> None:
    if needed > free_disk(draft):
        sizes = f"the head needs {size(needed)} and {size(free_disk(draft))} is free"
        raise InputError(f"{draft.parent}: {sizes}; choose another --out")
