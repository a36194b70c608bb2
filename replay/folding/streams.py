"""Sharing the shards between threads, although each file's hash must take its bytes in order.

A thread takes a shard's next block, folds it, hashes it into the master's part, and then into the head's shard. Before
each hash it waits for the block before. Alone on a shard it never waits; several threads on one shard form a pipeline.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from threading import Event, Lock
from typing import BinaryIO

from replay.checkpoints.tensors import StoredTensor
from replay.folding.adapter import LowRank
from replay.folding.blocks import Block, StoppedError, Workbench, blocks_of
from replay.folding.layout import header, split_into_parts
from replay.progress import Progress
from replay.store.files import atomic


@dataclass(frozen=True)
class _Turn:
    """How far one block has come. A block that fails passes its turn on too, so that none waits for ever."""

    in_master: Event = field(default_factory=Event)
    in_head: Event = field(default_factory=Event)

    def pass_on(self) -> None:
        self.in_master.set()
        self.in_head.set()


def _unchanged(members: Sequence[StoredTensor], adapters: Sequence[LowRank]) -> str | None:
    """The hash of a source file that already is this part, byte for byte, as one that holds an embedding alone is."""
    first = members[0]
    is_adapted = any(tensor.name in adapter.factors for tensor in members for adapter in adapters)
    if is_adapted or any(tensor.path != first.path for tensor in members):
        return None
    start = header(members, "F32")
    with first.path.open("rb") as file:
        return first.file_sha256 if file.read(len(start)) == start else None


class ShardStream:
    """One shard of the head and its parts of the master, on their way into their hashes."""

    def __init__(
        self, name: str, tensors: Sequence[StoredTensor], adapters: Sequence[LowRank], part_bytes: int
    ) -> None:
        parts = split_into_parts(name, tensors, part_bytes)
        self.name = name
        self.head_header = header(tensors, "BF16")
        self.head_hash = hashlib.sha256(self.head_header)
        self._kept_parts = {part: sha for part, members in parts.items() if (sha := _unchanged(members, adapters))}
        self._part_hashes = {
            part: hashlib.sha256(header(members, "F32"))
            for part, members in parts.items()
            if part not in self._kept_parts
        }
        self.bytes_left = sum(tensor.nbytes for tensor in tensors)
        self.output = ExitStack()
        """Closing it puts the head's shard in place. Leaving it with an error removes what was written."""
        self._file: BinaryIO | None = None
        self._lock = Lock()
        self._blocks: Iterator[tuple[str, Block]] = (
            (part, block)
            for part, members in parts.items()
            for tensor in members
            for block in blocks_of(tensor, adapters)
        )
        self._last_turn = _Turn()
        self._last_turn.pass_on()

    @property
    def master_files(self) -> dict[str, str]:
        """Each part's hash, once every block is done."""
        return self._kept_parts | {part: sha.hexdigest() for part, sha in self._part_hashes.items()}

    def write_to(self, folder: Path) -> None:
        """Also keep the head's shard. Call it before the first block."""
        self._file = self.output.enter_context(atomic(folder / self.name))
        self._file.write(self.head_header)

    def fold_next(self, bench: Workbench, progress: Progress) -> bool:
        """Fold and hash one block. False if none was left."""
        turn = _Turn()
        with self._lock:
            taken = next(self._blocks, None)
            if taken is None:
                return False
            part, block = taken
            before, self._last_turn = self._last_turn, turn
            self.bytes_left -= block.size * block.tensor.width
        try:
            master_N = bench.master(block)
            before.in_master.wait()
            if part in self._part_hashes:
                self._part_hashes[part].update(master_N.data)
            turn.in_master.set()
            # Rounding comes second because the hash is slow enough to hide the wait for mapped memory.
            head_N = bench.head(block, master_N)
            before.in_head.wait()
            self.head_hash.update(head_N.data)
            if self._file:
                self._file.write(head_N.data)
        finally:
            turn.pass_on()
        progress.advance(block.size * block.tensor.width)
        return True


class Crew:
    """Threads begin the shards from the largest down. When all are begun, a free thread joins the one most behind."""

    def __init__(self, streams: Sequence[ShardStream], head_out: Path | None, progress: Progress, stop: Event) -> None:
        self._waiting = sorted(streams, key=lambda stream: stream.bytes_left)
        self._hands: dict[ShardStream, int] = {}
        self._head_out = head_out
        self._progress = progress
        self._stop = stop
        self._lock = Lock()

    def work(self, bench: Workbench) -> None:
        """One thread's share. If it fails or is stopped it never leaves its shard, which is then not kept."""
        while stream := self._join():
            while stream.fold_next(bench, self._progress):
                if self._stop.is_set():
                    raise StoppedError
            if self._leave(stream):
                stream.output.close()

    def _join(self) -> ShardStream | None:
        with self._lock:
            if self._waiting:
                stream = self._waiting.pop()
                if self._head_out:
                    stream.write_to(self._head_out)
                self._hands[stream] = 1
                return stream
            unfinished = [stream for stream in self._hands if stream.bytes_left]
            if not unfinished:
                return None
            stream = max(unfinished, key=lambda stream: stream.bytes_left / self._hands[stream])
            self._hands[stream] += 1
            return stream

    def _leave(self, stream: ShardStream) -> bool:
        """Whether this thread was the last on the shard."""
        with self._lock:
            self._hands[stream] -= 1
            if self._hands[stream]:
                return False
            del self._hands[stream]
            return True
