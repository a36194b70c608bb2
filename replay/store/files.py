"""Writes that a kill or a full disk cannot leave half done, and locks that a kill cannot leave held."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from replay.errors import InputError
from replay.wording import brief

TEMPORARY_SUFFIX = ".tmp"
_PLAIN_NAME = re.compile(r"[\w.+@=,() -]{1,200}")
_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def plain_name(name: str, where: str) -> str:
    """A published file name, refused unless it stays inside its folder on every system."""
    if not _PLAIN_NAME.fullmatch(name) or name.endswith((".", " ")) or _DEVICE_NAME.fullmatch(name):
        raise InputError(f"{where}: {brief(name)!r} is not a plain file name, so it is refused; check the source")
    return name


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Write beside the path, and rename over it only once every byte is there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{secrets.token_hex(8)}{TEMPORARY_SUFFIX}")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    with atomic(path) as file:
        file.write(data)


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as original, atomic(target, durable=False) as copy:
        shutil.copyfileobj(original, copy)


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())


def free_disk(path: Path) -> int:
    """On the disk that holds a path, or that would."""
    return shutil.disk_usage(nearest_existing(path)).free


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=1, sort_keys=True, allow_nan=False).encode() + b"\n")


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold an operating-system lock. With wait=False, raise TimeoutError if another run has it."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path, timeout=-1 if wait else 0):
        yield
