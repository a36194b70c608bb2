"""A checkpoint that is known to be obtainable, and what getting it will cost. Nothing large is fetched until `open`."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from replay import jsontext
from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.folders import (
    FileList,
    LookUp,
    master_shards,
    model_files,
    open_folder,
    open_master,
    open_published,
    require_folder,
)
from replay.checkpoints.selection import loose_json
from replay.errors import HashMismatchError, NotFoundError
from replay.hashing import sha256
from replay.progress import Progress
from replay.sources import traffic
from replay.sources.download import MAX_SIDE_FILE_BYTES, Remote, download_all, probed
from replay.sources.hub import HubRepository, cache_folder
from replay.sources.site import Site
from replay.store.files import plain_name
from replay.store.store import DamagedObjectError, Store

TEXT_SUFFIXES = ("", ".jinja", ".json", ".md", ".py", ".txt", ".yaml")
"""Of the small files that are fetched from the Hub beside a model, when nothing lists its files."""


@dataclass(frozen=True)
class CheckpointSource:
    origin: str
    open: Callable[[ExitStack, Progress], Checkpoint]
    """Fetches and hashes every file. The checkpoint lasts as long as the stack."""
    side_file: Callable[[str], bytes]
    """One small file, such as the tokenizer, without the weights."""
    download_bytes: int = 0
    rebuild_bytes: int = 0
    is_stored: bool = False
    download_folder: Path | None = None
    """Where the download goes, if not to the store."""
    open_unchecked: Callable[[ExitStack, Progress], Checkpoint] | None = None
    """As `open`, but files that the store hashed on their way in are not read back.

    It is for work whose result has a published hash. If that differs, the store may have rotted, and `open` tells.
    """


@dataclass(frozen=True)
class Wanted:
    """What is known of the checkpoint that a user's folder or repository should hold."""

    id: str | None = None
    files: FileList | None = None
    names: Collection[str] = ()
    """Its files, where their hashes are not known."""
    look_up: LookUp | None = None
    is_master: bool = False

    def open(self, folder: Path, progress: Progress) -> Checkpoint:
        """Pick it out of a folder."""
        if self.is_master:
            return open_master(folder, progress, self.files or ())
        return open_folder(folder, progress, self.id, self.files, self.look_up, self.names)


def from_folder(folder: Path, wanted: Wanted | None = None) -> CheckpointSource:
    """A folder that the user named."""
    require_folder(folder)
    return CheckpointSource(
        "the folder given",
        lambda _, progress: (wanted or Wanted()).open(folder, progress),
        lambda name: _side_file(folder / name),
    )


def from_hub(repository: HubRepository, wanted: Wanted | None = None) -> CheckpointSource:
    """A Hub repository. Weights that are no part of the model are not downloaded."""
    wanted = wanted or Wanted()
    sizes = repository.sizes()
    names = _names_to_fetch(repository, [name for name in sizes if "/" not in name], wanted)

    def open_all(_: ExitStack, progress: Progress) -> Checkpoint:
        checkpoint = wanted.open(repository.fetch(names), progress)
        strays = {*checkpoint.strays, *sizes} - checkpoint.files.keys()
        return replace(checkpoint, strays=tuple(sorted(strays)))

    return CheckpointSource(
        str(repository),
        open_all,
        lambda name: _side_file(repository.fetch([name]) / name),
        download_bytes=sum(sizes[name] for name in names),
        download_folder=cache_folder(),
    )


def _names_to_fetch(repository: HubRepository, names: list[str], wanted: Wanted) -> list[str]:
    if wanted.is_master:
        known = master_shards(names, wanted.files or ())
    else:
        known = [name for name in names if name in (wanted.names or wanted.files or ())]
    if known:
        return known
    model = model_files(str(repository), names, lambda name: loose_json(repository.fetch([name]) / name))
    return sorted({*model, *(name for name in names if Path(name).suffix in TEXT_SUFFIXES)})


def from_store(store: Store, files: Mapping[str, str]) -> CheckpointSource:
    if not all(store.has(sha) for sha in files.values()):
        raise NotFoundError("not in the store")
    return CheckpointSource(
        "the store",
        lambda stack, _: _check_out(store, files, stack),
        lambda name: store.read(_hash_of(files, name)),
        rebuild_bytes=sum(store.size(sha) for sha in files.values() if not store.whole_path(sha).exists()),
        is_stored=True,
        open_unchecked=lambda stack, _: _check_out(store, files, stack, verify=False),
    )


def from_links(
    site: Site,
    origin: str,
    files: Mapping[str, str],
    links: Mapping[str, str],
    refresh: Callable[[str], str] | None = None,
) -> CheckpointSource:
    """Files that a site links to. Each link is probed, so that one dead link is found before any download."""
    places = {name: site.locate(links[name]) for name in files}
    paths = [place for name, place in places.items() if isinstance(place, Path) and place.name == name]
    if site.replaying:
        raise NotFoundError("not in the store")
    for name, place in places.items():
        if isinstance(place, Path) and not place.exists():
            traffic.note_absent(links[name])
    if len(paths) == len(files) and len({path.parent for path in paths}) == 1:
        return _in_place(origin, paths[0].parent, files)
    local = {name: place for name, place in places.items() if isinstance(place, Path)}
    if len(local) == len(files):
        return _scattered(origin, site.store, local, files)
    if site.offline:
        raise NotFoundError("not in the store")
    remotes = {}
    for name, place in places.items():
        if isinstance(place, Path):
            raise NotFoundError(f"{place}: the files of one checkpoint must be all in the folder or all at URLs")
        if not site.store.has(files[name]):
            renew = partial(lambda name: str(site.locate(refresh(name))), name) if refresh else None
            remote = Remote(name, files[name], place, refresh=renew, is_exported=site.may_be_export)
            try:
                remotes[name] = probed(remote, site.http)
            except NotFoundError:
                traffic.note_absent(links[name])
                raise
    total = sum(remote.size or 0 for remote in remotes.values())

    def open_all(stack: ExitStack, progress: Progress, *, verify: bool = True) -> Checkpoint:
        progress.start(f"Downloading from {origin}", total)
        site.store.put_bundle(files)
        download_all(list(remotes.values()), site.http, site.store, progress)
        return _check_out(site.store, files, stack, verify=verify)

    def side_file(name: str) -> bytes:
        download_all([remotes[name]] if name in remotes else [], site.http, site.store, Progress())
        return site.store.read(_hash_of(files, name))

    return CheckpointSource(origin, open_all, side_file, total, open_unchecked=partial(open_all, verify=False))


def _in_place(origin: str, folder: Path, files: Mapping[str, str]) -> CheckpointSource:
    side_file = _local_reader({name: folder / name for name in files}, files)
    return CheckpointSource(origin, lambda _, progress: open_published(folder, files, progress), side_file)


def _scattered(origin: str, store: Store, paths: Mapping[str, Path], files: Mapping[str, str]) -> CheckpointSource:
    """Files of the user's folder that lie under other names, as those behind signed links do."""

    def open_all(stack: ExitStack, progress: Progress) -> Checkpoint:
        folder = stack.enter_context(store.workspace())
        for name, path in paths.items():
            (folder / plain_name(name, "checkpoint files")).symlink_to(path)
        return open_published(folder, files, progress, paths)

    return CheckpointSource(origin, open_all, _local_reader(paths, files))


def _local_reader(paths: Mapping[str, Path], files: Mapping[str, str]) -> Callable[[str], bytes]:
    """Reads one small file and checks its hash. Raises NotFoundError at once if any file is absent."""
    for path in paths.values():
        if not path.is_file():
            raise NotFoundError(f"{path}: not found")

    def side_file(name: str) -> bytes:
        expected = _hash_of(files, name)
        raw = _side_file(paths[name])
        if sha256(raw) != expected:
            raise HashMismatchError(str(paths[name]), expected, sha256(raw))
        return raw

    return side_file


def _check_out(store: Store, files: Mapping[str, str], stack: ExitStack, *, verify: bool = True) -> Checkpoint:
    try:
        return Checkpoint(stack.enter_context(store.checkout(files, verify=verify)), files)
    except DamagedObjectError:
        # Our own copy rotted, which says nothing of the publisher. Drop it, so that it can be fetched again.
        for sha in files.values():
            if store.whole_path(sha).exists() and not store.is_sound(sha):
                store.discard(sha)
        raise


def _hash_of(files: Mapping[str, str], name: str) -> str:
    if name not in files:
        raise NotFoundError(f"the checkpoint has no {name}")
    return files[name]


def _side_file(path: Path) -> bytes:
    if not path.is_file():
        raise NotFoundError(f"{path}: not found")
    return jsontext.read_file(path, MAX_SIDE_FILE_BYTES)
