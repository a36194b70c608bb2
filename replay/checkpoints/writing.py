"""Writing tensors a slice at a time.

A new checkpoint is made by replacing tensor bytes under another's shard headers. The safetensors library orders
metadata at random, so writing fresh headers would change the id from run to run.
"""

import hashlib
import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path

from replay.bf16 import Array
from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.tensors import StoredTensor, Tensors, read_tensors, spans
from replay.hashing import file_sha256
from replay.store.files import atomic

DRAFT = ".partial"
"""Files wait in this folder until all are written, so that a stopped run can be run again."""
COPY_BYTES = 2**22

Replacement = Callable[[StoredTensor], Iterable[Array] | None]
"""The new bits of a tensor in consecutive pieces, or None to keep it."""


def shard_header(shapes: Mapping[str, tuple[int, ...]], dtype: str, width: int) -> bytes:
    """The start of a safetensors file whose tensors follow in this order, with `width` bytes to an element."""
    entries = {}
    offset = 0
    for name, shape in shapes.items():
        end = offset + width * math.prod(shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text


def write_tensors(
    paths: Sequence[Path], shapes: Mapping[str, tuple[int, ...]], chunks: Iterable[Sequence[Array]]
) -> list[Tensors]:
    """Several fp32 files of the same shapes at once. Each chunk holds the next values of each file."""
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("wb")) for path in paths]
        for file in files:
            file.write(shard_header(shapes, "F32", width=4))
        for chunk in chunks:
            for file, values in zip(files, chunk, strict=True):
                file.write(values.astype("<f4", copy=False).data)
    with ThreadPoolExecutor() as pool:
        return list(map(read_tensors, paths, pool.map(file_sha256, paths)))


def rewrite(template: Checkpoint, replacement: Replacement, out: Path | None = None) -> dict[str, str]:
    """The new checkpoint's file hashes. Its bytes are written only if there is a folder for them."""
    files = {}
    for name in sorted(template.files):
        hasher = hashlib.sha256()
        with atomic(out / DRAFT / name) if out else nullcontext() as file:
            for piece in _pieces(template, name, replacement):
                hasher.update(piece)
                if file:
                    file.write(piece)
        files[name] = hasher.hexdigest()
    if out:
        finish_draft(out, files)
    return files


def finish_draft(out: Path, names: Iterable[str]) -> None:
    """Move a whole checkpoint out of its draft folder."""
    for name in names:
        (out / DRAFT / name).replace(out / name)
    shutil.rmtree(out / DRAFT)


def _pieces(template: Checkpoint, name: str, replacement: Replacement) -> Iterator[bytes | memoryview]:
    """One file's new bytes. All that the model does not load, or that is not replaced, stays as it is."""
    path = template.folder / name
    done = 0
    for tensor in template.stored.get(name, {}).values():
        pieces = replacement(tensor) if template.tensors[tensor.name] is tensor else None
        if pieces is not None:
            yield from _copied(path, done, tensor.offset)
            yield from (bits.data for bits in pieces)
            done = tensor.offset + tensor.nbytes
    yield from _copied(path, done, path.stat().st_size)


def _copied(path: Path, start: int, stop: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        for first, last in spans(stop - start, COPY_BYTES):
            yield file.read(last - first)
