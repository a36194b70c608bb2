"""Finding the head's tokenizer without its weights.

Training leaves tokenizer.json as it is, so any checkpoint's copy will do if it has the right hash.
That lets a free file be checked after its head can no longer be downloaded.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from replay.archive.mirror import mirror_link
from replay.checkpoints import sources
from replay.errors import InputError, NotFoundError, ReplayError, SourceError
from replay.hashing import sha256
from replay.publishers.affine import real_run
from replay.publishers.affine.locate import given_checkpoint, known_files
from replay.publishers.affine.publisher import AffinePublisher
from replay.publishers.affine.turn.record import Turn
from replay.store.store import DamagedObjectError

NAME = "tokenizer.json"


def find_tokenizer(publisher: AffinePublisher, turn: Turn, given_head: str | None) -> bytes:
    """The head's tokenizer.json. Raises NotFoundError if no source has it, and SourceError if none could be read.

    If the user gave a head, only that is tried, and a wrong hash there is an InputError.
    """
    sha = _wanted_hash(publisher, turn)
    if given_head:
        head = given_checkpoint(publisher.site, given_head, turn.head_id, {NAME: sha})
        raw = head.side_file(NAME)
        if sha256(raw) != sha:
            raise InputError(f"{given_head}: {NAME} has SHA-256 {sha256(raw)}, not {sha}; give the right head")
        return raw

    faults = []
    for read in _readers(publisher, turn, sha):
        try:
            return read()
        except NotFoundError:
            pass
        except ReplayError as error:
            faults.append(str(error))
    if publisher.is_real_run(turn.run_id):
        with suppress(ReplayError):
            raw = given_checkpoint(publisher.site, real_run.REFERENCE_REPOSITORY, real_run.REFERENCE_ID).side_file(NAME)
            if sha256(raw) == sha:
                return raw
    if faults:
        raise SourceError(f"the {NAME} with SHA-256 {sha[:12]} could not be read: {faults[0]}")
    raise NotFoundError(f"no source has the {NAME} with SHA-256 {sha[:12]}")


def _wanted_hash(publisher: AffinePublisher, turn: Turn) -> str:
    """From the head's list of files, in our store or on a mirror, or else from the candidate's."""
    files = known_files(publisher, turn.head_id) or turn["candidate.files_sha256"]
    if NAME not in files:
        raise NotFoundError(f"the checkpoint has no {NAME}")
    return files[NAME]


def _readers(publisher: AffinePublisher, turn: Turn, sha: str) -> list[Callable[[], bytes]]:
    """The ways to read a copy that has the hash, nearest first. Nothing is fetched until one is called."""
    site = publisher.site

    def from_store() -> bytes:
        try:
            return site.store.read(sha)
        except DamagedObjectError:
            site.store.set_aside_cause(sha)  # So that the next way fetches it again.
            raise

    def from_link(link: str) -> bytes:
        return sources.from_links(site, "the mirror", {NAME: sha}, {NAME: link}).side_file(NAME)

    def from_current_head() -> bytes:
        checkpoint = publisher.opening.part("payload.checkpoint")
        if checkpoint["files"].get(NAME) != sha:
            raise NotFoundError(f"the current head has another {NAME}")
        return from_link(checkpoint.get("read_urls", {}).get(NAME, f"/{NAME}"))

    readers: list[Callable[[], bytes]] = [from_store]
    for checkpoint_id in (turn.head_id, turn.hint("candidate.id")):
        if checkpoint_id:
            readers.append(partial(from_link, mirror_link(checkpoint_id, NAME)))
    return [*readers, from_current_head]
