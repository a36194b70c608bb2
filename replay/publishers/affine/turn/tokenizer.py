"""Finding the head's tokenizer without its weights. Any checkpoint's copy will do, if it has the right hash."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from replay.checkpoints import sources
from replay.errors import HashMismatchError, InputError, MissingFieldError, NotFoundError, SourceError
from replay.hashing import sha256
from replay.publishers.affine import real_run
from replay.publishers.affine.locate import given_checkpoint, listed_files
from replay.publishers.affine.publisher import AffinePublisher, mirror_link
from replay.publishers.affine.turn.record import Turn

NAME = "tokenizer.json"


def _wanted_hash(publisher: AffinePublisher, turn: Turn) -> str:
    files = publisher.site.store.bundle(turn.head_id)
    with suppress(SourceError):
        files = files or listed_files(publisher.read("checkpoint", mirror_link(turn.head_id)), "files", turn.head_id)
    files = files or turn["candidate.files_sha256"]
    if NAME not in files:
        raise NotFoundError(f"the checkpoint has no {NAME}")
    return files[NAME]


def find_tokenizer(publisher: AffinePublisher, turn: Turn, given_head: str | None) -> bytes:
    site, sha = publisher.site, _wanted_hash(publisher, turn)
    if given_head:
        raw = given_checkpoint(site, given_head, turn.head_id, {NAME: sha}).side_file(NAME)
        if sha256(raw) != sha:
            raise InputError(f"{given_head}: {NAME} has SHA-256 {sha256(raw)}, not {sha}; give the right head")
        return raw

    def linked(link: str) -> bytes:
        return sources.from_links(site, "the mirror", {NAME: sha}, {NAME: link}).side_file(NAME)

    routes: list[Callable[[], bytes]] = [
        lambda: site.store.read(sha),
        *(partial(linked, mirror_link(each, NAME)) for each in (turn.head_id, turn.get("candidate.id")) if each),
        lambda: linked(publisher.opening.get("payload.checkpoint.read_urls", {}).get(NAME, f"/{NAME}")),
    ]
    if publisher.is_real_run(turn.run_id):
        reference = real_run.REFERENCE_REPOSITORY, real_run.REFERENCE_ID
        routes.append(lambda: given_checkpoint(site, *reference).side_file(NAME))
    for route in routes:
        with suppress(SourceError, HashMismatchError, MissingFieldError):
            if sha256(raw := route()) == sha:
                return raw
    raise NotFoundError(f"no source has the {NAME} with SHA-256 {sha[:12]}")
