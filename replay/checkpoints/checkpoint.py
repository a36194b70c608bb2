"""A checkpoint is a flat folder. Its id is the digest of {file name: SHA-256}."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.checkpoints.tensors import StoredTensor, read_tensors
from replay.errors import InputError
from replay.hashing import digest
from replay.wording import brief

SHARD_SUFFIX = ".safetensors"
INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    files: Mapping[str, str]
    """File name to SHA-256, already checked against the bytes."""

    @property
    def id(self) -> str:
        return digest(dict(self.files))

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """Every tensor, in the order of the shards and of the bytes within each."""
        tensors: dict[str, StoredTensor] = {}
        for shard in sorted(name for name in self.files if name.endswith(SHARD_SUFFIX)):
            for tensor in read_tensors(self.folder / shard, self.files[shard]).values():
                if tensor.name in tensors:
                    other = tensors[tensor.name].path.name
                    raise InputError(f"{tensor.path}: {brief(tensor.name)} is also in {other}; keep one of the two")
                tensors[tensor.name] = tensor
        if not tensors:
            raise InputError(f"{self.folder}: no tensors in any {SHARD_SUFFIX} file; other formats are never loaded")
        return tensors

    def json(self, name: str) -> dict[str, Any]:
        if name not in self.files:
            raise InputError(f"{self.folder}: {name} is missing; give the whole checkpoint")
        value = jsontext.load(self.folder / name)
        if not isinstance(value, dict):
            raise InputError(f"{self.folder / name}: the top level is not an object; give an unedited checkpoint")
        return value


def layout_differences(first: Checkpoint, second: Checkpoint) -> dict[str, tuple[str, str]]:
    """The tensors that are missing, extra, or of another type or shape, with what each checkpoint holds."""

    def kind(checkpoint: Checkpoint, name: str) -> str:
        tensor = checkpoint.tensors.get(name)
        return f"{tensor.dtype} {list(tensor.shape)}" if tensor else "no such tensor"

    kinds = {name: (kind(first, name), kind(second, name)) for name in sorted(first.tensors | second.tensors)}
    return {name: pair for name, pair in kinds.items() if pair[0] != pair[1]}
