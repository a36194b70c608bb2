"""A checkpoint is a flat folder. Its id is the digest of {file name: SHA-256}."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.checkpoints.selection import INDEX_FILE as INDEX_FILE
from replay.checkpoints.selection import SHARD_SUFFIX as SHARD_SUFFIX
from replay.checkpoints.selection import WEIGHTS_SUFFIXES, Selection, loose_json, select_weights
from replay.checkpoints.tensors import StoredTensor, read_tensors
from replay.errors import InputError
from replay.hashing import digest
from replay.wording import brief, join_truncated


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    files: Mapping[str, str]
    """File name to SHA-256, already checked against the bytes."""
    strays: tuple[str, ...] = ()
    """What else the user's folder or repository holds. The id does not cover it, and it is never loaded."""

    @property
    def id(self) -> str:
        return digest(dict(self.files))

    @cached_property
    def selection(self) -> Selection:
        """The files that hold the model."""
        return select_weights(str(self.folder), self.files, lambda name: loose_json(self.folder / name))

    @cached_property
    def stored(self) -> dict[str, dict[str, StoredTensor]]:
        """All that each of those files holds."""
        return {shard: read_tensors(self.folder / shard, self.files[shard]) for shard in self.selection.shards}

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """Every tensor that transformers loads, in the order of the shards and of the bytes within each."""
        tensors: dict[str, StoredTensor] = {}
        for shard in self.stored.values():
            for tensor in shard.values():
                earlier = tensors.pop(tensor.name, None)
                if earlier and not self.selection.weight_map:
                    other = earlier.path.name
                    raise InputError(f"{tensor.path}: {brief(tensor.name)} is also in {other}; keep one of the two")
                tensors[tensor.name] = tensor
        if not tensors:
            raise InputError(f"{self.folder}: no tensors in any {SHARD_SUFFIX} file; other formats are never loaded")
        return tensors

    @property
    def unread(self) -> list[str]:
        """The safetensors files that the id covers, and that are no part of the model."""
        return sorted(name for name in self.files if name.endswith(SHARD_SUFFIX) and name not in self.selection.shards)

    @property
    def shadowed(self) -> list[StoredTensor]:
        """Copies of tensors that a later shard replaces."""
        copies = (tensor for shard in self.stored.values() for tensor in shard.values())
        return [tensor for tensor in copies if self.tensors[tensor.name] is not tensor]

    @property
    def oddities(self) -> list[str]:
        """What was passed over in reading it, for a report's warning."""
        notes = list(self.selection.notes)
        stray_weights = [name for name in self.strays if name.endswith(WEIGHTS_SUFFIXES) and "/" not in name]
        if ignored := sorted(self.unread + stray_weights):
            notes.append(f"ignored, as no part of the model: {join_truncated(map(brief, ignored), 3)}")
        for copy in self.shadowed:
            used = self.tensors[copy.name].path.name
            note = f"{brief(copy.name, 120)} is read from {used}, and its copy in {copy.path.name} is ignored"
            if self.selection.weight_map.get(copy.name) == copy.path.name:
                note += ": the index names that one, but transformers loads the later shard's"
            notes.append(note)
        return notes

    def json(self, name: str) -> dict[str, Any]:
        """One of its JSON files."""
        if name not in self.files:
            raise InputError(f"{self.folder}: {name} is missing; give the whole checkpoint")
        value = jsontext.load(self.folder / name)
        if not isinstance(value, dict):
            raise InputError(f"{self.folder / name}: the top level is not an object; give an unedited checkpoint")
        return value


def layout_differences(first: Checkpoint, second: Checkpoint) -> dict[str, tuple[str, str]]:
    """The tensors that are missing, extra, or of another type or shape, with what each checkpoint holds."""
    kinds = {
        name: (tensor_kind(first.tensors.get(name)), tensor_kind(second.tensors.get(name)))
        for name in sorted(first.tensors | second.tensors)
    }
    return {name: pair for name, pair in kinds.items() if pair[0] != pair[1]}


def tensor_kind(tensor: StoredTensor | None) -> str:
    """Its type and shape, for a message."""
    return f"{tensor.dtype} {list(tensor.shape)}" if tensor else "no such tensor"
