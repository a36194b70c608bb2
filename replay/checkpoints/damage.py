"""Why a copy of a file does not have its hash, where the file itself shows it."""

import hashlib
from codecs import BOM_UTF8
from pathlib import Path

from replay.checkpoints.selection import SHARD_SUFFIX, WEIGHTS_SUFFIXES
from replay.checkpoints.tensors import shard_fault
from replay.sources.download import MAX_SIDE_FILE_BYTES

RESAVED = "its line endings were changed to CRLF, or a byte order mark was added (by git's autocrlf, or an editor?)"


def sha256_before_resaving(path: Path) -> str | None:
    """Of a text file without its CRLF and its byte order mark. None if it has neither."""
    if path.name.endswith(WEIGHTS_SUFFIXES) or path.stat().st_size > MAX_SIDE_FILE_BYTES:
        return None
    raw = path.read_bytes()
    plain = raw.removeprefix(BOM_UTF8).replace(b"\r\n", b"\n")
    return None if plain == raw else hashlib.sha256(plain).hexdigest()


def damage(path: Path, expected_sha256: str) -> str | None:
    """What happened to a file whose hash is not the expected one, if that can be told."""
    if path.name.endswith(SHARD_SUFFIX):
        return shard_fault(path)
    return RESAVED if sha256_before_resaving(path) == expected_sha256 else None
