"""Listing, verifying and pruning the store. Pruning never removes evidence unless it is named."""

import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from replay.errors import InputError, SourceError
from replay.hashing import is_sha256
from replay.progress import Progress
from replay.store import patches
from replay.store.files import TEMPORARY_SUFFIX
from replay.store.store import Store
from replay.wording import brief, moment

GRACE_SECONDS = 3600
"""A file this new may belong to a run that has not yet recorded it."""
LOCKED_AREAS = ("scratch", "partial", "checkouts", "replays")
"""An entry of these is in use only while a run holds the lock of its name."""


def _stored(store: Store) -> dict[str, list[Path]]:
    paths: dict[str, list[Path]] = {}
    for path in (*store.root.glob("objects/*/*"), *store.root.glob("patches/*")):
        if is_sha256(path.name):
            paths.setdefault(path.name, []).append(path)
    return paths


def _bytes(paths: Iterable[Path]) -> int:
    total = 0
    for path in paths:
        with suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total


def listing(store: Store) -> dict[str, Any]:
    stored = _stored(store)
    checkpoints = [
        {
            "id": bundle_id,
            "files": len(files),
            "complete": store.has_bundle(bundle_id),
            "bytes": sum(store.size(sha) for sha in files.values() if sha in stored),
            "bytes_on_disk": _bytes(path for sha in files.values() for path in stored.get(sha, ())),
        }
        for bundle_id in store.bundle_ids()
        if (files := store.bundle(bundle_id))
    ]
    urls = [
        {
            "url": url,
            "versions": [
                {"sha256": v.sha256, "first_seen": moment(v.first_seen), "last_seen": moment(v.last_seen)}
                for v in versions
            ],
        }
        for url, versions in store.history
    ]
    return {"root": str(store.root), "bytes": _bytes(store.root.rglob("*")), "checkpoints": checkpoints, "urls": urls}


def _is_to_blame(store: Store, sha: str) -> bool:
    """A patch on a damaged or missing base is kept: it rebuilds once the base is fetched again."""
    try:
        if store.whole_path(sha).exists():
            return True
        return store.is_sound(patches.read_header(store.patch_path(sha)).base)
    except SourceError:
        return True
    except FileNotFoundError:
        return False


def incomplete(store: Store) -> list[str]:
    return [each for each in store.bundle_ids() if store.bundle(each) and not store.has_bundle(each)]


def faults(store: Store, progress: Progress, *, repair: bool) -> tuple[int, list[str]]:
    """How many files were checked, and what is wrong. A repair moves damaged files aside, to be fetched again."""
    stored, damaged, found = _stored(store), list[Path](), []
    progress.start("Verifying", len(stored))
    for sha, paths in stored.items():
        if not store.is_sound(sha) and _is_to_blame(store, sha):
            found.append(f"file {sha} does not have its hash")
            damaged += paths
        progress.advance(1)
    for path in store.history.paths():
        try:
            url, versions = store.history.read(path)
        except SourceError:
            found.append(f"the record {path.name} cannot be read")
            damaged.append(path)
            continue
        lost = {v.sha256 for v in versions if v.sha256 and not store.has(v.sha256)}
        found += [f"version {sha[:12]} of {url} is lost" for sha in lost if not _aside(store, sha).exists()]
        for sha in lost if repair else ():
            _aside(store, sha).parent.mkdir(exist_ok=True)
            _aside(store, sha).touch()
    for bundle_id in store.bundle_ids():
        if store.bundle(bundle_id) is None:
            found.append(f"the file list of {bundle_id[:12]} does not have that id")
            damaged.append(store.root / "bundles" / f"{bundle_id}.json")
    for path in damaged if repair else ():
        path.replace(store.folder("damaged") / path.name)
    return len(stored), found


def _aside(store: Store, name: str) -> Path:
    return store.root / "damaged" / name


def _referenced(store: Store, without: set[str]) -> set[str]:
    named = {version.sha256 for _, versions in store.history for version in versions if version.sha256}
    for bundle_id in set(store.bundle_ids()) - without:
        named |= set((store.bundle(bundle_id) or {}).values())
    return named


def resolve(store: Store, prefixes: Iterable[str]) -> Iterator[str]:
    for prefix in prefixes:
        matches = [each for each in store.bundle_ids() if each.startswith(prefix.lower())]
        if len(matches) != 1 or len(prefix) < 6:
            raise InputError(f"{brief(prefix)!r} does not name one checkpoint; see `replay store list`")
        yield matches[0]


def _is_old(path: Path) -> bool:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime < time.time() - GRACE_SECONDS
    return False


def prune(store: Store, checkpoints: Iterable[str], *, dry_run: bool) -> int:
    """Remove caches, dead runs' leftovers and the checkpoints named. Returns the bytes freed."""
    dropped = set(resolve(store, checkpoints))
    entries = [entry for area in (*LOCKED_AREAS, "scores") for entry in store.entries(area)]
    caches = [path for entry in entries for path in (entry, *entry.rglob("*"))]
    # With an index damaged, a file that nothing names may still be evidence.
    is_indexed = all(map(store.bundle, store.bundle_ids())) and not any(store.root.glob("damaged/*.json"))
    with store.lock("patches"):
        keep = _referenced(store, dropped)
        named = {sha for each in dropped for sha in (store.bundle(each) or {}).values()}
        doomed = {
            sha: paths
            for sha, paths in _stored(store).items()
            if sha not in keep and (sha in named or (is_indexed and _is_old(paths[0])))
        }
        strays = [path for path in store.root.rglob(f".{'[0-9a-f]' * 16}{TEMPORARY_SUFFIX}") if _is_old(path)]
        before = _bytes(store.root.rglob("*"))
        if dry_run:
            return _bytes({*caches, *strays, *(path for paths in doomed.values() for path in paths)})
        for sha in sorted(keep, key=lambda sha: len(store.bases(sha))):
            if doomed.keys() & set(store.bases(sha)):
                store.make_whole(sha)
        for path in (*(store.root / "bundles" / f"{each}.json" for each in dropped), *strays):
            path.unlink(missing_ok=True)
        for sha in sorted(doomed, key=lambda sha: -len(store.bases(sha))):
            store.discard(sha)
    for area in LOCKED_AREAS:
        store.sweep(area)
    for entry in () if store.entries("scratch") else store.entries("scores"):
        shutil.rmtree(entry, ignore_errors=True)
    return before - _bytes(store.root.rglob("*"))
