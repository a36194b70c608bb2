"""Writing tensors a slice at a time.

A new checkpoint is made by replacing tensor bytes under another's shard headers. The safetensors library orders
metadata at random, so writing fresh headers would change the id from run to run.
"""

import hashlib
import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path

from replay.bf16 import Array
from replay.checkpoints.checkpoint import SHARD_SUFFIX, Checkpoint
from replay.checkpoints.tensors import StoredTensor, Tensors, read_tensors, spans
from replay.hashing import file_sha256
from replay.store.files import atomic

DRAFT = ".partial"
"""Files wait in this folder until all are written, so that a stopped run can be run again."""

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
    return [read_tensors(path, file_sha256(path)) for path in paths]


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
        for name in files:
            (out / DRAFT / name).replace(out / name)
        shutil.rmtree(out / DRAFT)
    return files


def _pieces(template: Checkpoint, name: str, replacement: Replacement) -> Iterator[bytes | memoryview]:
    tensors = [tensor for tensor in template.tensors.values() if tensor.path.name == name]
    with (template.folder / name).open("rb") as file:
        yield file.read(tensors[0].offset if tensors and name.endswith(SHARD_SUFFIX) else -1)
    for tensor in tensors:
        pieces = replacement(tensor)
        for bits in (tensor.bits(*span) for span in spans(tensor.size)) if pieces is None else pieces:
            yield bits.data
