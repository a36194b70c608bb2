"""A batch as the trainer records it, whichever kind of file it came from.

A group is one prompt with its rollouts. `native` and `free_file` each build groups from their own
files, so that the checks of rollouts and the replay need not know the kind of turn. Both kinds of
file are pinned by a hash in the turn, and the helpers that read such files are here too.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

from replay import jsontext
from replay.document import Document
from replay.errors import InputError, MissingFieldError, ReplayError
from replay.hashing import canonical, sha256
from replay.sources.site import Fetched, Site
from replay.trust import CannotRunError, is_absence

if TYPE_CHECKING:
    from replay.bf16 import Array


@dataclass(frozen=True, eq=False)
class Rollout:
    """One rollout's token ids."""

    prompt: "Array"
    output: "Array"
    capped: bool
    origin: str
    """The file and field that it came from, for messages."""


@dataclass(frozen=True)
class Row:
    """What a rollout's record must say. These need no token ids."""

    nonce: int
    """Its position in its group."""
    score: float
    """The reward before any penalty."""
    length: int
    """Output tokens, with the end token if there is one."""
    capped: bool
    """It stopped at the output cap, not at an end token."""
    outcome: str
    """correct, wrong or unresolved."""

    @property
    def stop(self) -> str:
        """`capped`, in the trainer's words."""
        return "max_tokens" if self.capped else "eos"


@dataclass(frozen=True)
class Group:
    """One prompt's rollouts: what their records must say and, if we have them, their tokens."""

    task_id: str
    rows: tuple[Row, ...]
    rollouts: tuple[Rollout, ...] = ()
    """Empty if there was no tokenizer."""
    admission_sha256: str = ""
    """The digest under which the coordinator admitted it. Empty if there was no tokenizer."""
    free_file: bool = False
    lacking: tuple[str, ...] = ()
    """Fields that the digest should cover and the turn leaves out, so that ours may not be the coordinator's."""

    def trainer_input(self) -> dict[str, Any]:
        """The object that the trainer was handed, whose digest the turn publishes."""
        trajectories = []
        for row, rollout in zip(self.rows, self.rollouts, strict=True):
            trajectory = {
                "nonce": row.nonce,
                "tokens": rollout.output.tolist(),
                "outcome": row.outcome,
                "stop": row.stop,
            }
            if self.free_file:
                trajectory["reward"] = row.score
            trajectories.append(trajectory)
        return {
            "task_id": self.task_id,
            "prompt": self.rollouts[0].prompt.tolist(),
            "admission_sha256": self.admission_sha256,
            "trajectories": trajectories,
        }


def input_digests(groups: Sequence[Group]) -> tuple[list[str], str]:
    """The digest of each group and of the list of all, without holding that list."""
    group_digests = []
    list_hash = hashlib.sha256()
    for index, group in enumerate(groups):
        encoded = canonical(group.trainer_input())
        group_digests.append(sha256(encoded))
        list_hash.update(b"[" if index == 0 else b",")
        list_hash.update(encoded)
    list_hash.update(b"]")
    return group_digests, list_hash.hexdigest()


def read_pinned(site: Site, holder: Document, path: str, usual: str, sha: str, limit: int) -> Fetched:
    """A miner's file, by the link at a path of the turn, or else from its usual place.

    Raises CannotRunError if it cannot be had or is not JSON, and MissingFieldError if the link is refused.
    """
    try:
        link = site.nearest(holder.get(path), usual)
        site.locate(link)
    except MissingFieldError:
        raise
    except InputError as error:
        raise holder.faulty(path, f"is a {error}") from None
    try:
        return site.read(link, limit=limit, sha=sha)
    except ReplayError as error:
        raise CannotRunError(f"the batch cannot be had: {error}", absent=is_absence(error)) from None


def read_as(kind: str, file: Fetched) -> Document:
    """A miner's file. Raises CannotRunError if it is not of its kind, which is then all that is known of it."""
    try:
        return Document.of(kind, file)
    except InputError as error:
        raise CannotRunError(str(error)) from None


def has_content(fetched: Fetched, sha: str) -> bool:
    """Whether the file is the one with that hash, apart from how it was saved."""
    return any(sha256(spelling) == sha for spelling in _spellings(fetched))


def _spellings(fetched: Fetched) -> Iterator[str | bytes]:
    """The file's own text, and its content as Python and JavaScript usually write it."""
    yield fetched.raw
    with suppress(ReplayError):
        text = jsontext.decode_text(fetched.raw, fetched.name, jsontext.MAX_BATCH_BYTES).replace("\r\n", "\n")
        yield from (text, text.rstrip("\n"), text + "\n")
    yield canonical(fetched.data)
    for separators, ensure_ascii in product(((", ", ": "), (",", ":")), (True, False)):
        text = json.dumps(fetched.data, separators=separators, ensure_ascii=ensure_ascii)
        yield from (text, text + "\n")
