"""Which tensors go in which file, and the bytes that each file starts with.

A head has bf16 shards `X.safetensors`. Its master holds the same tensors in fp32, each shard cut into the parts
`X.part00.safetensors`, `X.part01.safetensors` and so on. Within a file, tensors lie in the string order of their names.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.selection import SHARD_SUFFIX, visible_shards
from replay.checkpoints.tensors import StoredTensor, read_tensors
from replay.errors import InputError
from replay.folding.adapter import shown

PART_BYTES = 4 * 2**30
"""The most tensor data in one part of a master, unless a single tensor is larger."""
WIDTHS = {"BF16": 2, "F32": 4}
"""The bytes of one element in a head and in a master."""
HEADER_ALIGNMENT = 8
"""The safetensors library pads a header with spaces to a multiple of this."""

Shards = Mapping[str, Sequence[StoredTensor]]
"""The name of each shard of a head, and the tensors that it is made from."""

_PART_NAME = re.compile(r"(?P<stem>.+)\.part[0-9]{2,}\.safetensors")


def shard_of_part(part_name: str) -> str:
    """The head's shard that a master's file belongs to. Any other name stands for itself."""
    part = _PART_NAME.fullmatch(part_name)
    return part["stem"] + SHARD_SUFFIX if part else part_name


def shards_of(checkpoint: Checkpoint) -> Shards:
    """The tensors of a master, or of a head that is to be upcast, by shard. Only headers are read."""
    shards: dict[str, list[StoredTensor]] = {}
    homes: dict[str, str] = {}
    for file_name in visible_shards(checkpoint.files):
        path = checkpoint.folder / file_name
        tensors = read_tensors(path, checkpoint.files[file_name])
        for name in tensors:
            if name in homes:
                raise InputError(f"{path}: {shown(name)} is also in {homes[name]}; keep one of the two")
            homes[name] = file_name
        shards.setdefault(shard_of_part(file_name), []).extend(tensors.values())
    if not homes:
        raise InputError(f"{checkpoint.folder}: no tensors in any {SHARD_SUFFIX} file; give a master or a head")
    return {shard: in_file_order(tensors) for shard, tensors in shards.items()}


def in_file_order(tensors: Iterable[StoredTensor]) -> list[StoredTensor]:
    """By name as plain strings, so that layer 10 comes before layer 2."""
    return sorted(tensors, key=lambda tensor: tensor.name)


def split_into_parts(shard: str, tensors: Iterable[StoredTensor], part_bytes: int) -> dict[str, list[StoredTensor]]:
    """The master's files for one shard, in order, with the tensors of each."""
    parts: list[list[StoredTensor]] = []
    filled = 0
    for tensor in in_file_order(tensors):
        needed = WIDTHS["F32"] * tensor.size
        if not parts or filled + needed > part_bytes:
            parts.append([])
            filled = 0
        parts[-1].append(tensor)
        filled += needed
    stem = shard.removesuffix(SHARD_SUFFIX)
    return {f"{stem}.part{number:02d}{SHARD_SUFFIX}": part for number, part in enumerate(parts)}


def header(tensors: Iterable[StoredTensor], dtype: str) -> bytes:
    """All that comes before the data, as the safetensors library writes it for torch tensors of one type."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for tensor in in_file_order(tensors):
        end = offset + WIDTHS[dtype] * tensor.size
        entries[tensor.name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % HEADER_ALIGNMENT)
    return len(text).to_bytes(8, "little") + text
