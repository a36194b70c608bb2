"""Where the parts of a bundle lie in a folder: as archives, or unpacked anywhere under it.

An unpacked part is known by the name that its archive gives it, and is read into the same
`ArchiveContents`, so that one set of checks serves both.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from replay.errors import InputError
from replay.sql.bundle_files import ARCHIVES, CACHE, DEV, GOLD_FILES, PROMPTS, TRAIN, ArchiveContents, note_file

MAX_DEPTH = 4
"""Folders between the root and a part. data/bird/dev/dev/dev_databases has this many."""

_PART_BY_NAME = {
    "dev_databases": DEV,
    "dev.json": DEV,
    "dev_gold.sql": DEV,
    "train_databases": TRAIN,
    "grpo_sql_writer_bird_train_no_gen_table": PROMPTS,
    "gt_rows_cache.pkl": CACHE,
    CACHE: CACHE,
}
_DATABASE_FILES = ("*/*.sqlite",)
_TABLE_FILES = ("*.arrow", "*/*.arrow")


@dataclass(frozen=True)
class Part:
    """One of the four archives, or what it was unpacked to."""

    path: Path
    """The archive, or the cache's file, or the folder of databases or of tables. For dev, the folder above."""
    is_unpacked: bool = False


def find_parts(root: Path) -> dict[str, Part]:
    """The parts that are there, by their archive's name. An archive is taken before its unpacked copy."""
    parts = {name: Part(root / name) for name in ARCHIVES if (root / name).is_file()}
    if len(parts) == len(ARCHIVES):
        return parts
    places: dict[str, dict[Path, Path]] = {}
    for path in _named_as_parts(root):
        name = _PART_BY_NAME[path.name]
        place = path.parent if name == DEV else path
        places.setdefault(name, {}).setdefault(place.resolve(), place)
    for name, found in places.items():
        if name not in parts:
            parts[name] = Part(_the_one_place(name, list(found.values())), is_unpacked=True)
    return {name: parts[name] for name in ARCHIVES if name in parts}


def _named_as_parts(root: Path) -> Iterator[Path]:
    """Links are followed, since large databases are often kept on another disk. The depth ends any loop."""
    for parent, folders, files in os.walk(root, followlinks=True):
        folder = Path(parent)
        yield from (folder / name for name in sorted(folders + files) if name in _PART_BY_NAME)
        is_deepest = len(folder.relative_to(root).parts) >= MAX_DEPTH
        searched = [name for name in folders if name not in _PART_BY_NAME and not name.startswith((".", "__MACOSX"))]
        folders[:] = [] if is_deepest else sorted(searched)


def _the_one_place(name: str, places: list[Path]) -> Path:
    if name == DEV:
        # Other data sets have a dev.json too.
        places = [place for place in places if (place / "dev_databases").is_dir()] or places
    if name == CACHE:
        # `gunzip -k` leaves both.
        places = [place for place in places if place.with_name(f"{place.name}.gz") not in places]
    if len(places) > 1:
        raise InputError(f"{places[0]} and {places[1]} could each be {name}, unpacked; give a folder with only one")
    return places[0]


def scan_unpacked(name: str, folder: Path) -> ArchiveContents:
    """What the checks need of an unpacked archive. Of a database, only the first bytes are read."""
    patterns = {
        DEV: (*GOLD_FILES, *(f"dev_databases/{pattern}" for pattern in _DATABASE_FILES)),
        TRAIN: _DATABASE_FILES,
        PROMPTS: _TABLE_FILES,
    }
    contents = ArchiveContents()
    for pattern in patterns[name]:
        for path in filter(Path.is_file, sorted(folder.glob(pattern))):
            contents.members += 1
            try:
                with path.open("rb") as file:
                    note_file(path.relative_to(folder).as_posix(), path.stat().st_size, file, contents, str(folder))
            except OSError as error:
                raise InputError(f"{path}: cannot be read ({error.strerror}); check its permissions") from None
    return contents
