"""An export: what the store holds of one site, written as a mirror that can be shared.

Each link holds the version that an offline audit reads. Every other version lies beside them, with
its times, so that an audit of the export has the evidence that one of the store has.
"""

import math
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.archive.edits import distinct_hashes
from replay.archive.mirror import Mirror, shareable
from replay.archive.protocol import Archivable
from replay.errors import InputError, NotFoundError, SourceError
from replay.findings import Findings, check
from replay.hashing import file_sha256, sha256
from replay.jsontext import MAX_BATCH_BYTES
from replay.progress import Progress
from replay.sources import exported
from replay.sources.exported import Histories
from replay.sources.site import Site
from replay.store.files import write_bytes, write_json
from replay.store.history import Version
from replay.trust import Basis
from replay.wording import brief, count

_REMEDY = "give --export a new folder"


@check("archive.export")
def export(found: Findings, publisher: Archivable, folder: Path, progress: Progress) -> str:
    """Write the mirror into a new or empty folder, or over an earlier export.

    The publisher must be offline, so that the mirror holds what an offline audit would read.
    """
    site = publisher.site
    mirror = Mirror(folder)
    links = site.archived_links()
    if not links:
        raise NotFoundError(f"{site.origin}: nothing of it is in the store; run `replay archive` while online")
    marker = mirror.path(exported.MARKER)
    if mirror.folder == site.folder or (not marker.exists() and any(mirror.folder.glob("*"))):
        raise InputError(f"{folder}: holds files that are not an earlier export's; {_REMEDY}")
    # A source that is itself an export has these already in the history of its other files.
    links = [link for link in links if link != exported.MARKER and not link.startswith(exported.VERSIONS_FOLDER)]
    seen = {link: site.versions(link) for link in links}
    if not marker.exists():
        write_json(marker, exported.describe(site.origin, seen, kept={}, served={}))
    earlier = _read_marker(marker) or exported.describe(site.origin, seen={}, kept={}, served={})
    _require_same_run(earlier, publisher, seen, mirror)

    written = publisher.export_before_files(mirror)
    kept = {}
    served = exported.served(earlier)
    for link, versions in seen.items():
        is_rolling = publisher.is_rolling(link)
        try:
            if link not in written:
                raw = site.recall(link, MAX_BATCH_BYTES, newest=is_rolling)
                mirror.write_published(link, raw)
                if not is_rolling and site.was_served(link, raw):
                    served[link] = sha256(raw)
            if is_rolling or len(versions) > 1:
                kept[link] = _export_versions(site, mirror, link, versions)
        except SourceError as error:
            found.note(Basis.COPY, f"{link} could not be exported: {error}")
    all_seen = _joined(exported.histories(earlier, "files"), seen)
    all_kept = _joined(exported.histories(earlier, "kept"), kept)
    write_json(marker, exported.describe(site.origin, all_seen, all_kept, served))
    checkpoints = _export_checkpoints(publisher, mirror, progress)

    return f"{count(len(links), 'file')} and {count(checkpoints, 'set')} of weights in {folder}"


def _read_marker(path: Path) -> dict[str, Any] | None:
    """None if it is damaged, which writing it again mends. Another program's file, or a later release's, is refused."""
    try:
        marker = jsontext.load(path)
    except InputError:
        return None
    if not exported.is_marker(marker) or marker.get("version") != exported.FORMAT["version"]:
        raise InputError(f"{path}: not that of an export of format version 1; {_REMEDY}")
    with suppress(InputError):
        exported.histories(marker, "files")
        exported.histories(marker, "kept")
        return dict(marker)
    return None


def _require_same_run(earlier: dict[str, Any], publisher: Archivable, seen: Histories, mirror: Mirror) -> None:
    """A mix of two runs would accuse. And a file that was edited since may have its only original in the export."""
    seen_before = exported.histories(earlier, "files")
    shares_a_file = False
    for link in filterfalse(publisher.is_rolling, seen):
        ours, theirs = set(distinct_hashes(seen[link])), set(distinct_hashes(seen_before.get(link, ())))
        if not ours:
            continue
        is_known = theirs <= ours if seen_before else _holds_nothing_new(mirror.path(link), publisher.site, link, ours)
        if not is_known:
            raise InputError(f"{mirror.folder}: holds another {link}, which would be lost; {_REMEDY}")
        shares_a_file = shares_a_file or bool(theirs)
    if earlier.get("source") != publisher.site.origin and not shares_a_file:
        source = brief(earlier.get("source"), 200)
        raise InputError(f"{mirror.folder}: holds an export of {source}, with other files; {_REMEDY}")


def _holds_nothing_new(path: Path, site: Site, link: str, hashes: Set[str]) -> bool:
    """Whether the file is absent, or is one of these versions as an export writes it, whole or cut short."""
    if not path.is_file() or file_sha256(path) in hashes:
        return True
    held = jsontext.read_file(path, MAX_BATCH_BYTES)
    return any((shareable(site.version_bytes(link, sha, MAX_BATCH_BYTES)) or b"").startswith(held) for sha in hashes)


def _joined(earlier: Histories, present: Histories) -> Histories:
    """The present histories, after what only the earlier export remembers, as when the store was lost since."""
    joined = dict(earlier)
    for link, versions in present.items():
        since = min((version.first_seen for version in versions), default=math.inf)
        joined[link] = [*(version for version in earlier.get(link, ()) if version.last_seen < since), *versions]
    return joined


def _export_versions(site: Site, mirror: Mirror, link: str, versions: Sequence[Version]) -> list[Version]:
    """Write each version of a file. Returns its history, under the hashes of what was written."""
    shared_as: dict[str | None, str | None] = {None: None}
    for sha in distinct_hashes(versions):
        raw = shareable(site.version_bytes(link, sha, MAX_BATCH_BYTES))
        if raw is None:
            continue
        shared_as[sha] = sha256(raw)
        target = mirror.path(exported.version_link(sha256(raw)))
        if target.is_symlink() or not target.is_file() or file_sha256(target) != shared_as[sha]:
            write_bytes(target, raw)
    return [replace(each, sha256=shared_as[each.sha256]) for each in versions if each.sha256 in shared_as]


def _export_checkpoints(publisher: Archivable, mirror: Mirror, progress: Progress) -> int:
    """Returns how many of the publisher's checkpoints the store had."""
    store = publisher.site.store
    held = sorted(each for each in publisher.checkpoint_ids() if store.has_bundle(each))
    progress.start("Exporting checkpoints", len(held))
    for checkpoint_id in held:
        files = store.bundle(checkpoint_id) or {}
        targets = mirror.add_checkpoint(checkpoint_id, files)
        mirror.write_stored(store, {targets[name]: sha for name, sha in files.items()})
        mirror.write_stored(store, publisher.export_companions(mirror, checkpoint_id))
        progress.advance(1)
    return len(held)
