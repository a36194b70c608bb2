"""Finding a checkpoint by its id.

A place that the user gives is the only one tried. Otherwise the routes are, in order: the store,
the mirror layout, the signed chain and, for the real run's reference, the Hub. Finding a checkpoint
fetches none of its weights.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from replay.archive.mirror import mirror_link
from replay.checkpoints import sources
from replay.checkpoints.folders import LookUp
from replay.checkpoints.sources import CheckpointSource, Wanted
from replay.document import Document
from replay.errors import InputError, MissingFieldError, NotFoundError, RefusedError, ReplayError, SourceError
from replay.hashing import digest, is_sha256
from replay.publishers.affine import real_run
from replay.publishers.affine.publisher import AffinePublisher
from replay.sources import hub
from replay.sources.links import is_url, public_name
from replay.sources.site import Site
from replay.store.files import plain_name
from replay.store.upkeep import resolve

REFERENCE_FILES = (
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    *(f"model-0000{shard}-of-00004.safetensors" for shard in range(1, 5)),
)
"""The files of the reference's Hub repository that its id covers."""


def listed_files(document: Document, path: str, checkpoint_id: str | None) -> dict[str, str]:
    """The {name: hash} list at a path of the document. Given an id, it must be that checkpoint's."""
    files = {plain_name(name, document.where(path)): sha for name, sha in document[path].items()}
    if checkpoint_id and digest(files) != checkpoint_id:
        raise NotFoundError(f"{document.where(path)} is not the file list of {checkpoint_id[:12]}")
    return files


def known_files(publisher: AffinePublisher, checkpoint_id: str) -> dict[str, str] | None:
    """A checkpoint's files, if our store or the source lists them. The id vouches for the list, wherever it is from."""
    if files := publisher.site.store.bundle(checkpoint_id):
        return files
    with suppress(ReplayError):
        return listed_files(publisher.read("checkpoint", mirror_link(checkpoint_id)), "files", checkpoint_id)
    with suppress(ReplayError):
        return listed_files(publisher.opening, "payload.checkpoint.files", checkpoint_id)
    return None


def given_checkpoint(
    site: Site,
    place: str,
    checkpoint_id: str | None,
    files: Mapping[str, str] | None = None,
    *,
    look_up: LookUp | None = None,
    is_master: bool = False,
) -> CheckpointSource:
    """The checkpoint at a folder, URL or Hub repository that the user named.

    If it is not the one wanted, that is their slip and not the publisher's lie.
    """
    names = REFERENCE_FILES if checkpoint_id == real_run.REFERENCE_ID else ()
    wanted = Wanted(checkpoint_id, files, names, look_up, is_master)
    if place.startswith(hub.SCHEME):
        return sources.from_hub(hub.HubRepository.parse(place, offline=site.offline), wanted)
    if not is_url(place):
        return sources.from_folder(Path(place).expanduser(), wanted)
    base = place.partition("?")[0].rstrip("/")
    host = Site(base, site.store, offline=site.offline)
    if files is None:
        try:
            listing = Document.of("checkpoint", host.read(f"{base}.json"))
            files = listed_files(listing, "files", checkpoint_id)
        except NotFoundError as error:
            raise InputError(f"{error}; a checkpoint at a URL needs its {{id, files}} list in URL.json") from None
    links = {name: f"/{name}" for name in files}
    return sources.from_links(host, public_name(base), files, links)


def find_checkpoint(
    publisher: AffinePublisher,
    checkpoint_id: str,
    given: str | None = None,
    files: Mapping[str, str] | None = None,
    *,
    on_hub: bool = True,
) -> CheckpointSource:
    """The first route that has the checkpoint. If none has, the error gives each one's reason."""
    site = publisher.site
    files = files or site.store.bundle(checkpoint_id)
    if given:
        return given_checkpoint(
            site, given, checkpoint_id, files, look_up=partial(known_files, publisher, checkpoint_id)
        )

    def from_store() -> CheckpointSource:
        if files is None:
            raise NotFoundError("not in the store")
        return sources.from_store(site.store, files)

    def from_mirror() -> CheckpointSource:
        listed = files
        if not listed:
            listing = publisher.read("checkpoint", mirror_link(checkpoint_id))
            listed = listed_files(listing, "files", checkpoint_id)
        links = {name: mirror_link(checkpoint_id, name) for name in listed}
        return sources.from_links(site, "the mirror", listed, links)

    def from_signed_chain() -> CheckpointSource:
        return current_head(publisher, checkpoint_id)

    def from_hub() -> CheckpointSource:
        return given_checkpoint(site, real_run.REFERENCE_REPOSITORY, checkpoint_id)

    routes: list[Callable[[], CheckpointSource]] = [from_store, from_mirror, from_signed_chain]
    if on_hub and checkpoint_id == real_run.REFERENCE_ID:
        routes.append(from_hub)
    errors: list[SourceError | InputError] = []
    for route in routes:
        try:
            return route()
        except (SourceError, InputError) as error:
            errors.append(error)
    reasons = "; ".join(dict.fromkeys(str(error) for error in errors))
    raise _overall_error(errors)(f"{checkpoint_id[:12]} cannot be had ({reasons})")


def _overall_error(errors: list[SourceError | InputError]) -> type[SourceError]:
    """A checkpoint is plainly absent only if no route broke down or was refused."""
    if not all(isinstance(error, NotFoundError | MissingFieldError) for error in errors):
        return SourceError
    if any(isinstance(error, RefusedError) for error in errors):
        return RefusedError
    return NotFoundError


def named_checkpoint(publisher: AffinePublisher, place: str) -> CheckpointSource:
    """A folder, a URL, a Hub repository, an id, or the start of an id in the store. A folder of that name wins."""
    if not Path(place).exists():
        name = place.lower()
        if re.fullmatch("[0-9a-f]{6,63}", name):
            (name,) = resolve(publisher.site.store, [name])
        if is_sha256(name):
            return find_checkpoint(publisher, name)
    return given_checkpoint(publisher.site, place, None)


def current_head(publisher: AffinePublisher, checkpoint_id: str) -> CheckpointSource:
    """The checkpoint behind the signed links. Only the current head has them, and they expire."""

    def links(opening: Document) -> dict[str, str]:
        if opening["payload.checkpoint.id"] != checkpoint_id:
            raise NotFoundError("it is not the current head, the only one that has links")
        urls = opening.get("payload.checkpoint.read_urls", {})
        if set(opening["payload.checkpoint.files"]) - set(urls):
            raise NotFoundError(f"{opening.where('payload.checkpoint.read_urls')} lacks some files")
        return urls

    def renewed_link(name: str) -> str:
        return links(publisher.refreshed_opening())[name]

    urls = links(publisher.opening)
    files = listed_files(publisher.opening, "payload.checkpoint.files", checkpoint_id)
    return sources.from_links(publisher.site, "the signed links", files, urls, renewed_link)
