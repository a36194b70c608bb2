"""Hashing a folder, and telling a checkpoint's own files from strays such as a README."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.damage import RESAVED, damage, sha256_before_resaving
from replay.checkpoints.guesses import is_side_file, likely_lists
from replay.checkpoints.selection import JsonReader, is_hidden, loose_json, select_weights, visible_shards
from replay.checkpoints.tensors import shard_fault
from replay.errors import HashMismatchError, InputError, NotFoundError
from replay.hashing import digest, file_sha256
from replay.progress import Progress
from replay.sources.download import refuse_placeholder
from replay.wording import brief, join_truncated

FileList = Mapping[str, str]
"""File name to SHA-256."""
LookUp = Callable[[], FileList | None]
"""Asks the source for a checkpoint's file list."""


class DamagedFileError(HashMismatchError):
    """A file fails its hash, and shows why."""

    def __init__(self, name: str, expected: str, found: str, cause: str) -> None:
        super().__init__(name, expected, found)
        self.args = (f"{self.args[0]}: {cause}",)


def hash_files(folder: Path, names: Iterable[str], progress: Progress) -> dict[str, str]:
    """The SHA-256 of some files of a folder."""
    sizes = {name: (folder / name).stat().st_size for name in names}
    progress.start(f"Hashing {folder.name[:12]}", sum(sizes.values()))

    def hashed(name: str) -> str:
        sha = file_sha256(folder / name)
        progress.advance(sizes[name])
        return sha

    # A large file that began last would leave the other cores idle.
    largest_first = sorted(sizes, key=lambda name: -sizes[name])
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        hashes = dict(zip(largest_first, pool.map(hashed, largest_first), strict=True))
    return {name: hashes[name] for name in sizes}


def open_published(
    folder: Path, files: FileList, progress: Progress, originals: Mapping[str, Path] | None = None
) -> Checkpoint:
    """A folder of the source, whose files must have the hashes that the source gives.

    If it only links to them, a message names the file in `originals`.
    """
    for name in files:
        if not (folder / name).is_file():
            raise NotFoundError(f"{folder / name}: not found")
    for name, found in hash_files(folder, files, progress).items():
        if found != files[name]:
            path = originals[name] if originals else folder / name
            refuse_placeholder(path, str(path))
            if cause := damage(folder / name, files[name]):
                raise DamagedFileError(str(path), files[name], found, cause)
            raise HashMismatchError(str(path), files[name], found)
    return Checkpoint(folder, files)


def model_files(origin: str, names: Collection[str], read: JsonReader) -> list[str]:
    """The weights that transformers would load, and the usual side files."""
    return sorted({*select_weights(origin, names, read).shards, *filter(is_side_file, names)})


def master_shards(names: Collection[str], listed: Collection[str] = ()) -> list[str]:
    """A master's files, if they can be told by name. It may lie in its model's folder, and has no index."""
    if listed and all(name in names for name in listed):
        return sorted(listed)
    return [name for name in visible_shards(names) if "master" in name.lower()]


def require_folder(folder: Path) -> None:
    """Raises InputError if what the user named is not a folder."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder; give a checkpoint folder, a URL or hf://repo@revision")


def open_folder(
    folder: Path,
    progress: Progress,
    wanted_id: str | None = None,
    listed: FileList | None = None,
    look_up: LookUp | None = None,
    names: Collection[str] = (),
) -> Checkpoint:
    """A user's folder. With an id, the files that have that id; without one, the model's files.

    `listed` is the id's file list, if that is at hand, and `names` is that list without its hashes. Otherwise it is
    guessed and, failing that, looked up.
    """
    copy = _UsersFolder(folder, progress)
    if wanted_id is None:
        return copy.checkpoint(model_files(str(folder), copy.names, lambda name: loose_json(folder / name)))
    if names and copy.names.issuperset(names) and digest(copy.hashes(names)) == wanted_id:
        return copy.checkpoint(names)
    if listed is None or digest(dict(listed)) != wanted_id:
        if guessed := copy.guess(wanted_id):
            return copy.checkpoint(guessed)
        listed = look_up() if look_up else None
    if listed is None:
        raise copy.unlisted_fault(wanted_id)
    if copy.hashes(name for name in listed if name in copy.names) != listed:
        raise copy.listed_fault(wanted_id, listed)
    return copy.checkpoint(listed)


def open_master(folder: Path, progress: Progress, listed: Collection[str] = ()) -> Checkpoint:
    """A user's fp32 master. Its digest is over tensors, so its files may have been renamed or saved again."""
    copy = _UsersFolder(folder, progress)
    shards = master_shards(copy.names, listed)
    return copy.checkpoint(shards) if shards else open_folder(folder, progress)


class _UsersFolder:
    """Hashes a file once, and only when it is needed: a stray can be as large as the model."""

    def __init__(self, folder: Path, progress: Progress) -> None:
        require_folder(folder)
        self.folder = folder
        self.names = frozenset(path.name for path in folder.iterdir() if path.is_file())
        self._progress = progress
        self._hashes: dict[str, str] = {}

    def hashes(self, names: Iterable[str]) -> dict[str, str]:
        wanted = sorted(names)
        if new := [name for name in wanted if name not in self._hashes]:
            self._hashes |= hash_files(self.folder, new, self._progress)
        return {name: self._hashes[name] for name in wanted}

    def checkpoint(self, names: Collection[str]) -> Checkpoint:
        strays = sorted(self.names.difference(names)) + self._nested()
        return Checkpoint(self.folder, self.hashes(names), tuple(strays))

    def _nested(self) -> list[str]:
        """The files of subfolders, except hidden ones such as .git."""
        found = []
        for parent, folders, names in os.walk(self.folder):
            folders[:] = [name for name in folders if not is_hidden(name)]
            if Path(parent) != self.folder:
                found += [Path(parent, name).relative_to(self.folder).as_posix() for name in names]
        return sorted(found)

    def guess(self, wanted_id: str, instead: FileList | None = None) -> frozenset[str] | None:
        """The files with that id, if some files had other hashes `instead`."""
        for names in likely_lists(self.folder, self.names):
            hashes = self.hashes(names)
            hashes |= {name: sha for name, sha in (instead or {}).items() if name in names}
            if digest(hashes) == wanted_id:
                return names
        return None

    def listed_fault(self, wanted_id: str, listed: FileList) -> InputError:
        """Which files are not the listed ones, and why."""
        held = self.hashes(name for name in listed if name in self.names)
        changed = [name for name in held if held[name] != listed[name]]
        for name in changed:
            path = self.folder / name
            refuse_placeholder(path, str(path))
            if cause := damage(path, listed[name]):
                return InputError(f"{path}: {cause}; fetch the file again")
        faults = [f"{brief(name)} is missing" for name in listed if name not in held]
        faults += [f"{brief(name)} has another SHA-256" for name in changed]
        return self._wrong_id(wanted_id, digest(held), f" ({join_truncated(faults, 3)})")

    def unlisted_fault(self, wanted_id: str) -> InputError:
        """The same, as far as the folder alone can show it."""
        resaved = {name: sha for name in self.names if (sha := sha256_before_resaving(self.folder / name))}
        # All of them, as git does it, or one, as an editor does.
        for instead in [resaved, *({name: resaved[name]} for name in filter(is_side_file, resaved))]:
            if instead and (names := self.guess(wanted_id, instead)):
                paths = join_truncated((self.folder / name for name in sorted(names & instead.keys())), 3)
                return InputError(f"{paths}: {RESAVED}; fetch the file again")
        usual = model_files(str(self.folder), self.names, lambda name: loose_json(self.folder / name))
        for name in usual:
            refuse_placeholder(self.folder / name, str(self.folder / name))
        for name in visible_shards(usual):
            if cause := shard_fault(self.folder / name):
                return InputError(f"{self.folder / name}: {cause}; fetch the file again")
        return self._wrong_id(wanted_id, digest(self.hashes(usual)))

    def _wrong_id(self, wanted_id: str, found: str, why: str = "") -> InputError:
        return InputError(
            f"{self.folder}: checkpoint id expected {wanted_id}, found {found}{why}; give the right checkpoint"
        )
