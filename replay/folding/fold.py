"""The fold: adapters are added to an fp32 master in order, and the new head is that master rounded to bf16.

The source is read once, whatever the number of adapters, and the new master is only ever hashed.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from replay.checkpoints.tensors import WEIGHT_TYPES, StoredTensor
from replay.errors import InputError
from replay.folding.adapter import InvalidFoldError, LowRank, shown
from replay.folding.blocks import Workbench
from replay.folding.layout import PART_BYTES, Shards
from replay.folding.modes import keeping_subnormals, plain_torch
from replay.folding.streams import Crew, ShardStream
from replay.progress import Progress
from replay.store.files import plain_name
from replay.wording import brief, count

WAKE_SECONDS = 0.1
"""How often the calling thread wakes. Not every system interrupts a wait for Ctrl-C."""


@dataclass(frozen=True)
class Folded:
    """File name to SHA-256, of the weight files only."""

    head_files: dict[str, str]
    master_files: dict[str, str]


def require_fit(shards: Shards, adapter: LowRank) -> None:
    """Raises InvalidFoldError unless the head, of which these are all the shards, has each weight in its shape."""
    tensors = _by_name(shards)
    for name in adapter.factors:
        if name not in tensors:
            raise InvalidFoldError(f"the adapter changes {shown(name)}, which the head lacks")
    _require_shapes(tensors, adapter)


def fold(
    shards: Shards,
    adapters: Sequence[LowRank],
    *,
    exact: bool = False,
    part_bytes: int = PART_BYTES,
    threads: int,
    progress: Progress,
    head_out: Path | None = None,
) -> Folded:
    """The hashes of the head and the master that the adapters make of some shards.

    An adapter's weights that lie in other shards are passed over. A hash that differs from a published one means
    nothing until its shard is redone with `exact`. With `head_out`, each shard of the head appears there once it is
    whole. Raises InvalidFoldError if a changed weight is not finite.
    """
    tensors = _by_name(shards)
    _require_weight_types(tensors)
    for adapter in adapters:
        _require_shapes(tensors, adapter)
    if head_out:
        for name in shards:
            plain_name(name, "the head's shards")
    streams = [ShardStream(name, shards[name], adapters, part_bytes) for name in sorted(shards)]
    progress.start(_label(len(adapters), exact), sum(stream.bytes_left for stream in streams))
    use_torch = not exact and any(name in tensors for adapter in adapters for name in adapter.factors)
    with ExitStack() as stack:
        for stream in streams:
            stack.enter_context(stream.output)
        if use_torch:
            stack.enter_context(plain_torch())
        _run(streams, use_torch, threads, progress, head_out)
    return Folded(
        head_files={stream.name: stream.head_hash.hexdigest() for stream in streams},
        master_files={part: sha for stream in streams for part, sha in stream.master_files.items()},
    )


def _run(
    streams: Sequence[ShardStream], use_torch: bool, threads: int, progress: Progress, head_out: Path | None
) -> None:
    """Until all is done or the first error. Either way, no thread is left running."""
    stop = Event()
    crew = Crew(streams, head_out, progress, stop)

    def work() -> None:
        with keeping_subnormals():
            crew.work(Workbench(use_torch=use_torch, stop=stop))

    with ThreadPoolExecutor(threads, "fold") as pool:
        try:
            running = {pool.submit(work) for _ in range(threads)}
            while running:
                ended, running = wait(running, WAKE_SECONDS, FIRST_EXCEPTION)
                for future in ended:
                    future.result()
        finally:
            stop.set()


def _by_name(shards: Shards) -> dict[str, StoredTensor]:
    return {tensor.name: tensor for tensors in shards.values() for tensor in tensors}


def _require_weight_types(tensors: Mapping[str, StoredTensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in WEIGHT_TYPES:
            raise InputError(f"{tensor.path}: {shown(name)} is {tensor.dtype}; give an fp32 master or a bf16 head")


def _require_shapes(tensors: Mapping[str, StoredTensor], adapter: LowRank) -> None:
    for name, factors in adapter.factors.items():
        if name in tensors and tensors[name].shape != factors.shape:
            found = brief(list(tensors[name].shape))
            raise InvalidFoldError(f"{shown(name)} is {found} in the head, but {list(factors.shape)} in the adapter")


def _label(adapters: int, exact: bool) -> str:
    if adapters == 0:
        return "Hashing the head and the master"
    return f"Folding {count(adapters, 'adapter')}{' exactly' if exact else ''}"
