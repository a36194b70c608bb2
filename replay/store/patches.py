"""A file kept as its exact difference from another of the same size.

Format 1: a JSON line {"format", "base", "size"}, then for each 4 MiB block a 4-byte length and a zlib
record. A record lists the 16-bit words that differ: the gaps between them (uint32), then their XOR
(uint16), each array transposed into byte planes, which is what makes it compress.
"""

import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from replay.errors import SourceError
from replay.hashing import is_sha256

FORMAT = 1
BLOCK_BYTES = 4 * 2**20


@dataclass(frozen=True)
class PatchHeader:
    base: str
    size: int


def read_header(path: Path) -> PatchHeader:
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline(1024))
        if header["format"] == FORMAT and is_sha256(header["base"]):
            return PatchHeader(header["base"], int(header["size"]))
    except (ValueError, KeyError, TypeError):
        pass
    raise _damaged(path)


def write(out: BinaryIO, header: PatchHeader, base: Iterable[bytes], target: Iterable[bytes]) -> None:
    out.write(json.dumps({"format": FORMAT, "base": header.base, "size": header.size}).encode() + b"\n")
    for old, new in zip(base, target, strict=True):
        record = zlib.compress(_difference(old, new), 1)
        out.write(len(record).to_bytes(4, "little") + record)


def apply(path: Path, base: Iterable[bytes]) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.readline(1024)
        for block in base:
            try:
                record = zlib.decompress(file.read(int.from_bytes(file.read(4), "little")))
                patched = _patched(block, record)
            except (zlib.error, ValueError, IndexError):
                raise _damaged(path) from None
            yield patched


def _damaged(path: Path) -> SourceError:
    return SourceError(f"{path}: the patch is damaged; run `replay store verify --repair`")


def _even(block: bytes) -> bytearray:
    return bytearray(block) + bytes(len(block) % 2)


def _difference(old: bytes, new: bytes) -> bytes:
    import numpy as np

    xor = np.frombuffer(_even(old), "<u2") ^ np.frombuffer(_even(new), "<u2")
    changed = np.flatnonzero(xor)
    gaps = np.diff(changed, prepend=0).astype("<u4")
    return gaps.view("u1").reshape(-1, 4).T.tobytes() + xor[changed].view("u1").reshape(-1, 2).T.tobytes()


def _patched(block: bytes, record: bytes) -> bytes:
    import numpy as np

    planes = np.frombuffer(record, "u1").reshape(6, len(record) // 6)
    gaps = planes[:4].T.copy().view("<u4").ravel()
    words = np.frombuffer(_even(block), "<u2")
    words[np.cumsum(gaps)] ^= planes[4:].T.copy().view("<u2").ravel()
    return words.tobytes()[: len(block)]
