"""A batch as the trainer records it, whichever kind of file it came from.

A group is one prompt with its rollouts. `native` and `free_file` each build groups from their own
files, so that the checks of rollouts and the replay need not know the kind of turn. Both kinds of
file are pinned by a hash in the turn, and the helpers that read such files are here too.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from replay import jsontext
from replay.errors import NotFoundError, ReplayError
from replay.hashing import canonical, sha256
from replay.sources.site import Fetched, Site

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


def read_pinned(site: Site, link: str, sha: str, limit: int = jsontext.MAX_DOCUMENT_BYTES) -> Fetched:
    """A file whose hash is published.

    Other bytes are returned only if a second, fresh copy has them too, so that a bad download is
    never blamed on the publisher.
    """
    if site.replaying and site.store.has(sha):
        return site.noted(site.stored(link, sha, limit))
    first = site.read(link, limit=limit)
    first_sha = sha256(first.raw)
    if first_sha == sha:
        return first
    second = site.read(link, limit=limit)
    if sha256(second.raw) not in (sha, first_sha):
        raise NotFoundError(f"{first.name}: each download gave other bytes; check the network and try again")
    return second


def has_content(fetched: Fetched, sha: str) -> bool:
    """Whether the file is the one with that hash, apart from how it was saved."""
    try:
        text = jsontext.decode_text(fetched.raw, fetched.name, jsontext.MAX_BATCH_BYTES)
    except ReplayError:
        return False
    text = text.replace("\r\n", "\n")
    spellings = (text, text.rstrip("\n"), canonical(fetched.data))
    return sha in [sha256(spelling) for spelling in spellings]
