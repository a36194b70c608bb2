"""What the store holds of one site, written as a mirror."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from replay.archive.crawl import batch_files, is_rolling
from replay.archive.mirror import Mirror, scrubbed
from replay.document import Document
from replay.errors import InputError, NotFoundError
from replay.hashing import digest, file_sha256
from replay.jsontext import MAX_BATCH_BYTES
from replay.progress import Progress
from replay.publishers.affine.publisher import INDEXES, MANIFEST, AffinePublisher, manifest_link, master_link, turn_link
from replay.publishers.affine.turn.masters import master_files
from replay.publishers.affine.turn.recipe import FIELDS
from replay.publishers.affine.turn.record import Turn
from replay.report import Check
from replay.store.files import write_bytes, write_json
from replay.wording import count

FORMAT = {"format": "grpo-replay-archive", "version": 1}


def export(publisher: AffinePublisher, folder: Path, progress: Progress) -> Check:
    """The publisher must be offline, so that the mirror holds what an offline audit would read."""
    site, mirror = publisher.site, Mirror(folder)
    links = site.archived_links()
    if not links:
        raise NotFoundError(f"{site.origin}: nothing of it is in the store; run `replay archive` while online")
    marker = mirror.path("/archive.json")
    if mirror.folder == site.folder or (not marker.exists() and any(mirror.folder.glob("*"))):
        raise InputError(f"{folder}: holds files that are not an earlier export's; give --export a new folder")
    history = {link: [asdict(version) for version in site.versions(link)] for link in links}
    write_json(marker, FORMAT | {"source": site.origin, "files": history})
    for sha in filter(None, (version.sha256 for version in site.versions(MANIFEST))):
        with suppress(InputError):
            manifest = Document.of("manifest", site.stored(MANIFEST, sha))
            write_json(mirror.path(manifest_link(manifest["training.epoch_index"])), scrubbed(manifest.data))
    turns = [
        Turn(each.name, each.data) for e in publisher.epochs() for _, each in publisher.archived("turn", turn_link(e))
    ]
    pinned = {usual: sha for turn in turns for _, usual, sha in batch_files(turn) if site.store.has(sha)}
    for usual, sha in pinned.items():
        write_bytes(mirror.path(usual), site.store.read(sha))
    for link in links:
        hashes = list(dict.fromkeys(version.sha256 for version in site.versions(link) if version.sha256))
        with suppress(InputError, NotFoundError):  # A malformed version stays in the store alone.
            if link not in pinned:
                mirror.write_published(link, site.read(link, rolling=is_rolling(link), limit=MAX_BATCH_BYTES).raw)
            for sha in () if is_rolling(link) else hashes[1:]:
                mirror.write_published(f"/versions/{sha}.json", site.store.read(sha))
    for index in INDEXES:
        newest, rows = publisher.rolling(index.kind, index.link), publisher.all_rows(index)
        if newest and len(rows) > len(newest[index.rows]):
            write_json(mirror.path(index.link), scrubbed(newest.data | {index.rows: [row.data for row in rows]}))
    checkpoints = _export_checkpoints(publisher, turns, mirror, progress)
    return Check(
        "archive.export", "pass", f"{count(len(links), 'file')} and {count(checkpoints, 'checkpoint')} in {folder}"
    )


def _export_checkpoints(publisher: AffinePublisher, turns: list[Turn], mirror: Mirror, progress: Progress) -> int:
    store = publisher.site.store
    ids = {
        turn.get(path) for turn in turns for path in ("training.input_checkpoint", "candidate.id", FIELDS["reference"])
    }
    ids |= {copy.get("payload.checkpoint") for copy in _pointers(publisher)}
    held = sorted(each for each in ids if each and store.has_bundle(each))
    progress.start("Exporting checkpoints", len(held))

    def copy(files: Mapping[str, str], targets: dict[str, Path]) -> None:
        for name, target in targets.items():
            if target.is_symlink() or not target.is_file() or file_sha256(target) != files[name]:
                store.copy_out(files[name], target)

    for each in held:
        files = store.bundle(each) or {}
        copy(files, mirror.add_checkpoint(each, files))
        listing = publisher.rolling("master", master_link(each))
        if listing and store.has_bundle(digest(files := master_files(listing))):
            copy(files, mirror.add_master(each, files, listing.get("epoch")))
        progress.advance(1)
    return len(held)


def _pointers(publisher: AffinePublisher) -> list[Document]:
    """Every archived current.json, which names heads that no turn may have named yet."""
    links = {copy.get("current_url") for _, copy in publisher.archived("manifest", MANIFEST)}
    return [copy for link in links if link for _, copy in publisher.archived("current", link)]
