"""A new checkpoint made by replacing tensor bytes under another's shard headers.

The safetensors library orders metadata at random, so writing fresh headers would change the id from run to run.
"""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path

from replay.bf16 import Array
from replay.checkpoints.checkpoint import SHARD_SUFFIX, Checkpoint, StoredTensor, spans
from replay.store.files import atomic

DRAFT = ".partial"
"""Files wait in this folder until all are written, so that a stopped run can be run again."""

Replacement = Callable[[StoredTensor], Iterable[Array] | None]
"""The new bits of a tensor in consecutive pieces, or None to keep it."""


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
