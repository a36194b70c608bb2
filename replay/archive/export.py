"""An export: what the store holds of one site, written as a mirror that can be shared.

Each link holds the version that an offline audit reads. Every other version lies beside them, with
its times, so that an audit of the export has the evidence that one of the store has.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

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
        raise InputError(f"{folder}: holds files that are not an earlier export's; give --export a new folder")
    # A source that is itself an export has these already in the history of its other files.
    links = [link for link in links if link != exported.MARKER and not link.startswith(exported.VERSIONS_FOLDER)]
    seen = {link: site.versions(link) for link in links}
    seen_before, kept_before = _earlier_export(marker, publisher, seen)
    if not marker.exists():
        write_json(marker, exported.describe(site.origin, seen, kept={}))

    written = publisher.export_before_files(mirror)
    kept = {}
    for link, versions in seen.items():
        is_rolling = publisher.is_rolling(link)
        try:
            if link not in written:
                mirror.write_published(link, site.recall(link, MAX_BATCH_BYTES, newest=is_rolling))
            if is_rolling or len(versions) > 1:
                kept[link] = _export_versions(site, mirror, link, versions)
        except SourceError as error:
            found.note(Basis.COPY, f"{link} could not be exported: {error}")
    write_json(marker, exported.describe(site.origin, _joined(seen_before, seen), _joined(kept_before, kept)))
    checkpoints = _export_checkpoints(publisher, mirror, progress)

    return f"{count(len(links), 'file')} and {count(checkpoints, 'set')} of weights in {folder}"


def _earlier_export(marker: Path, publisher: Archivable, seen: Histories) -> tuple[Histories, Histories]:
    """What the export that is there had seen, and kept. One of another run is refused: a mix of two would accuse."""
    try:
        stated = jsontext.load(marker) if marker.exists() else {}
        if not exported.is_marker(stated):
            return {}, {}
        seen_before, kept_before = exported.histories(stated, "files"), exported.histories(stated, "kept")
    except InputError:  # Writing it again is the way to mend it.
        return {}, {}
    agreements = [
        not set(distinct_hashes(versions)).isdisjoint(distinct_hashes(seen[link]))
        for link, versions in seen_before.items()
        if link in seen and not publisher.is_rolling(link)
    ]
    if stated.get("source") != publisher.site.origin and not (agreements and all(agreements)):
        source = brief(stated.get("source"), 200)
        raise InputError(f"{marker.parent}: holds an export of {source}, with other files; give --export a new folder")
    return seen_before, kept_before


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
