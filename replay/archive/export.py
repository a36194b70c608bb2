"""An export: what the store holds of one site, written as a mirror that can be shared."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from replay.archive.edits import distinct_hashes
from replay.archive.mirror import Mirror
from replay.archive.protocol import Archivable
from replay.errors import InputError, NotFoundError
from replay.hashing import file_sha256
from replay.jsontext import MAX_BATCH_BYTES
from replay.progress import Progress
from replay.store.files import write_json
from replay.store.store import Store
from replay.trust import Check
from replay.wording import count

FORMAT = {"format": "grpo-replay-archive", "version": 1}
MARKER = "/archive.json"
"""Holds the format and each file's history, and shows that a folder is an export's to overwrite."""


def export(publisher: Archivable, folder: Path, progress: Progress) -> Check:
    """Write the mirror into a new or empty folder, or over an earlier export.

    The publisher must be offline, so that the mirror holds what an offline audit would read.
    """
    site = publisher.site
    mirror = Mirror(folder)
    links = site.archived_links()
    if not links:
        raise NotFoundError(f"{site.origin}: nothing of it is in the store; run `replay archive` while online")
    marker = mirror.path(MARKER)
    if mirror.folder == site.folder or (not marker.exists() and any(mirror.folder.glob("*"))):
        raise InputError(f"{folder}: holds files that are not an earlier export's; give --export a new folder")
    history = {link: [asdict(version) for version in site.versions(link)] for link in links}
    write_json(marker, FORMAT | {"source": site.origin, "files": history})

    written = publisher.export_before_files(mirror)
    for link in links:
        # A malformed version stays in the store alone.
        with suppress(InputError, NotFoundError):
            _export_file(publisher, mirror, link, is_written=link in written)
    publisher.export_after_files(mirror)
    checkpoints = _export_checkpoints(publisher, mirror, progress)

    detail = f"{count(len(links), 'file')} and {count(checkpoints, 'checkpoint')} in {folder}"
    return Check("archive.export", "pass", detail)


def _export_file(publisher: Archivable, mirror: Mirror, link: str, *, is_written: bool) -> None:
    """The version that an offline audit reads goes at the link, and later edits under /versions."""
    site = publisher.site
    is_rolling = publisher.is_rolling(link)
    if not is_written:
        fetched = site.read(link, rolling=is_rolling, limit=MAX_BATCH_BYTES)
        mirror.write_published(link, fetched.raw)
    if not is_rolling:
        for sha in distinct_hashes(site.versions(link))[1:]:
            mirror.write_published(f"/versions/{sha}.json", site.store.read(sha))


def _export_checkpoints(publisher: Archivable, mirror: Mirror, progress: Progress) -> int:
    """Returns how many of the publisher's checkpoints the store had."""
    store = publisher.site.store
    held = sorted(each for each in publisher.checkpoint_ids() if store.has_bundle(each))
    progress.start("Exporting checkpoints", len(held))
    for checkpoint_id in held:
        files = store.bundle(checkpoint_id) or {}
        targets = mirror.add_checkpoint(checkpoint_id, files)
        _copy_out(store, {targets[name]: sha for name, sha in files.items()})
        _copy_out(store, publisher.export_companions(mirror, checkpoint_id))
        progress.advance(1)
    return len(held)


def _copy_out(store: Store, hashes: Mapping[Path, str]) -> None:
    """Write each file, unless an earlier export left it whole."""
    for target, sha in hashes.items():
        if target.is_symlink() or not target.is_file() or file_sha256(target) != sha:
            store.copy_out(sha, target)
