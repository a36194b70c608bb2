"""Finding the head's tokenizer without its weights.

Training leaves tokenizer.json as it is, so any checkpoint's copy will do if it has the right hash.
That lets a free file be checked after its head can no longer be downloaded.
"""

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


def find_tokenizer(publisher: AffinePublisher, turn: Turn, given_head: str | None) -> bytes:
    """The head's tokenizer.json. Raises NotFoundError if no source has it.

    If the user gave a head, only that is tried, and a wrong hash there is an InputError.
    """
    sha = _wanted_hash(publisher, turn)
    if given_head:
        head = given_checkpoint(publisher.site, given_head, turn.head_id, {NAME: sha})
        raw = head.side_file(NAME)
        if sha256(raw) != sha:
            raise InputError(f"{given_head}: {NAME} has SHA-256 {sha256(raw)}, not {sha}; give the right head")
        return raw

    for read in _readers(publisher, turn, sha):
        with suppress(SourceError, HashMismatchError, MissingFieldError):
            raw = read()
            if sha256(raw) == sha:
                return raw
    raise NotFoundError(f"no source has the {NAME} with SHA-256 {sha[:12]}")


def _wanted_hash(publisher: AffinePublisher, turn: Turn) -> str:
    """From the head's list of files, in our store or on a mirror, or else from the candidate's."""
    files = publisher.site.store.bundle(turn.head_id)
    if not files:
        with suppress(SourceError):
            listing = publisher.read("checkpoint", mirror_link(turn.head_id))
            files = listed_files(listing, "files", turn.head_id)
    if not files:
        files = turn["candidate.files_sha256"]
    if NAME not in files:
        raise NotFoundError(f"the checkpoint has no {NAME}")
    return files[NAME]


def _readers(publisher: AffinePublisher, turn: Turn, sha: str) -> list[Callable[[], bytes]]:
    """The ways to read a copy, nearest first. Nothing is fetched until one is called."""
    site = publisher.site

    def from_store() -> bytes:
        return site.store.read(sha)

    def from_link(link: str) -> bytes:
        return sources.from_links(site, "the mirror", {NAME: sha}, {NAME: link}).side_file(NAME)

    def from_current_head() -> bytes:
        links = publisher.opening.get("payload.checkpoint.read_urls", {})
        return from_link(links.get(NAME, f"/{NAME}"))

    def from_reference() -> bytes:
        reference = given_checkpoint(site, real_run.REFERENCE_REPOSITORY, real_run.REFERENCE_ID)
        return reference.side_file(NAME)

    readers: list[Callable[[], bytes]] = [from_store]
    for checkpoint_id in (turn.head_id, turn.get("candidate.id")):
        if checkpoint_id:
            readers.append(partial(from_link, mirror_link(checkpoint_id, NAME)))
    readers.append(from_current_head)
    if publisher.is_real_run(turn.run_id):
        readers.append(from_reference)
    return readers
