"""Hashing a folder, and telling a checkpoint's own files from strays such as a README."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path

from replay.checkpoints.checkpoint import INDEX_FILE, SHARD_SUFFIX, Checkpoint
from replay.errors import HashMismatchError, InputError, NotFoundError
from replay.hashing import digest, file_sha256
from replay.progress import Progress
from replay.sources.download import refuse_placeholder

SIDE_FILES = frozenset(
    {
        INDEX_FILE,
        "added_tokens.json",
        "chat_template.jinja",
        "config.json",
        "generation_config.json",
        "merges.txt",
        "special_tokens_map.json",
        "tokenizer.json",
        "tokenizer.model",
        "tokenizer_config.json",
        "vocab.json",
    }
)
MAX_STRAYS_SEARCHED = 14


def is_model_file(name: str) -> bool:
    return name in SIDE_FILES or name.endswith(SHARD_SUFFIX)


def hash_files(folder: Path, names: Iterable[str], progress: Progress) -> dict[str, str]:
    sizes = {name: (folder / name).stat().st_size for name in names}
    progress.start(f"Hashing {folder.name[:12]}", sum(sizes.values()))

    def hashed(name: str) -> str:
        sha = file_sha256(folder / name)
        progress.advance(sizes[name])
        return sha

    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        return dict(zip(sizes, pool.map(hashed, sizes), strict=True))


def open_published(folder: Path, files: Mapping[str, str], progress: Progress) -> Checkpoint:
    """A folder of the source, whose files must have the hashes that the source gives."""
    for name in files:
        if not (folder / name).is_file():
            raise NotFoundError(f"{folder / name}: not found")
    for name, found in hash_files(folder, files, progress).items():
        if found != files[name]:
            refuse_placeholder(folder / name, str(folder / name))
            raise HashMismatchError(str(folder / name), files[name], found)
    return Checkpoint(folder, files)


def open_folder(folder: Path, progress: Progress, wanted_id: str | None = None) -> Checkpoint:
    """A user's folder. With an id, the files that have that id; without one, the model's files."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder; give a checkpoint folder, a URL or hf://repo@revision")
    names = sorted(path.name for path in folder.iterdir() if path.is_file())
    hashes = hash_files(folder, names if wanted_id else filter(is_model_file, names), progress)
    usual = {name: sha for name, sha in hashes.items() if is_model_file(name)}
    if wanted_id is None or digest(usual) == wanted_id:
        return Checkpoint(folder, usual)
    if files := _subset_with_id(hashes, wanted_id):
        return Checkpoint(folder, files)
    for name in usual:
        refuse_placeholder(folder / name, str(folder / name))
    raise InputError(f"{folder}: checkpoint id expected {wanted_id}, found {digest(usual)}; give the right checkpoint")


def _subset_with_id(hashes: dict[str, str], wanted_id: str) -> dict[str, str] | None:
    """An id does not list its files, so try leaving out each set of those that are not weights."""
    if digest(hashes) == wanted_id:
        return hashes
    optional = sorted((name for name in hashes if not name.endswith(SHARD_SUFFIX)), key=is_model_file, reverse=True)
    searched, ignored = optional[:MAX_STRAYS_SEARCHED], optional[MAX_STRAYS_SEARCHED:]
    for number in range(len(searched) + 1):
        for strays in combinations(searched, number):
            files = {name: sha for name, sha in hashes.items() if name not in strays and name not in ignored}
            if digest(files) == wanted_id:
                return files
    return None
