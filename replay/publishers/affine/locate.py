"""Finding a checkpoint by its id: the user's flag, the store, the mirror layout, the signed chain, then the Hub."""

from collections.abc import Callable, Mapping
from pathlib import Path

from replay.checkpoints import sources
from replay.checkpoints.sources import CheckpointSource
from replay.document import Document
from replay.errors import InputError, MissingFieldError, NotFoundError, RefusedError, SourceError
from replay.hashing import digest
from replay.publishers.affine import real_run
from replay.publishers.affine.publisher import AffinePublisher, mirror_link
from replay.sources import hub
from replay.sources.links import is_url, public_name
from replay.sources.site import Site
from replay.store.files import plain_name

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


def listed_files(document: Document, path: str, checkpoint_id: str | None) -> dict[str, str]:
    files = {plain_name(name, document.where(path)): sha for name, sha in document[path].items()}
    if checkpoint_id and digest(files) != checkpoint_id:
        raise NotFoundError(f"{document.where(path)} is not the file list of {checkpoint_id[:12]}")
    return files


def given_checkpoint(
    site: Site, place: str, checkpoint_id: str | None, files: Mapping[str, str] | None = None
) -> CheckpointSource:
    """What the user named. If it is not the checkpoint wanted, that is their slip and not the publisher's lie."""
    if place.startswith(hub.SCHEME):
        names = REFERENCE_FILES if checkpoint_id == real_run.REFERENCE_ID else list(files or ())
        return sources.from_hub(hub.HubRepository.parse(place, offline=site.offline), checkpoint_id, names)
    if not is_url(place):
        return sources.from_folder(Path(place).expanduser(), checkpoint_id)
    base = place.partition("?")[0].rstrip("/")
    other = Site(base, site.store, offline=site.offline)
    if files is None:
        try:
            files = listed_files(Document.of("checkpoint", other.read(f"{base}.json")), "files", checkpoint_id)
        except NotFoundError as error:
            raise InputError(f"{error}; a checkpoint at a URL needs its {{id, files}} list in URL.json") from None
    return sources.from_links(other, public_name(base), files, {name: f"/{name}" for name in files})


def find_checkpoint(
    publisher: AffinePublisher,
    checkpoint_id: str,
    given: str | None = None,
    files: Mapping[str, str] | None = None,
    *,
    on_hub: bool = True,
) -> CheckpointSource:
    site = publisher.site
    files = files or site.store.bundle(checkpoint_id)
    if given:
        return given_checkpoint(site, given, checkpoint_id, files)

    def stored() -> CheckpointSource:
        if files is None:
            raise NotFoundError("not in the store")
        return sources.from_store(site.store, files)

    def mirrored() -> CheckpointSource:
        listed = files or listed_files(publisher.read("checkpoint", mirror_link(checkpoint_id)), "files", checkpoint_id)
        return sources.from_links(
            site, "the mirror", listed, {name: mirror_link(checkpoint_id, name) for name in listed}
        )

    def from_hub() -> CheckpointSource:
        return given_checkpoint(site, real_run.REFERENCE_REPOSITORY, checkpoint_id)

    routes: list[Callable[[], CheckpointSource]] = [stored, mirrored, lambda: current_head(publisher, checkpoint_id)]
    reasons = []
    kind: type[SourceError] = NotFoundError
    for route in [*routes, from_hub] if on_hub and checkpoint_id == real_run.REFERENCE_ID else routes:
        try:
            return route()
        except (SourceError, MissingFieldError) as error:
            reasons.append(str(error))
            if not isinstance(error, NotFoundError | MissingFieldError):
                kind = SourceError
            elif isinstance(error, RefusedError) and kind is NotFoundError:
                kind = RefusedError
    raise kind(f"{checkpoint_id[:12]} cannot be had ({'; '.join(dict.fromkeys(reasons))})")


def current_head(publisher: AffinePublisher, checkpoint_id: str) -> CheckpointSource:
    """Only the current head has links, and they expire."""

    def links(opening: Document) -> dict[str, str]:
        if opening["payload.checkpoint.id"] != checkpoint_id:
            raise NotFoundError("it is not the current head, the only one that has links")
        urls = opening.get("payload.checkpoint.read_urls", {})
        if set(opening["payload.checkpoint.files"]) - set(urls):
            raise NotFoundError(f"{opening.where('payload.checkpoint.read_urls')} lacks some files")
        return urls

    urls = links(publisher.opening)
    files = listed_files(publisher.opening, "payload.checkpoint.files", checkpoint_id)
    return sources.from_links(
        publisher.site, "the signed links", files, urls, lambda name: links(publisher.refreshed_opening())[name]
    )
