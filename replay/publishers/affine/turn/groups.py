"""A batch as the trainer records it, whichever kind of file it came from."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from replay import jsontext
from replay.errors import NotFoundError, ReplayError
from replay.hashing import canonical, sha256
from replay.sources.site import Fetched, Site
from replay.training.batch import Batch, Rollout


@dataclass(frozen=True)
class Row:
    """What a rollout's record must say. These need no token ids."""

    nonce: int
    score: float
    length: int
    capped: bool
    outcome: str

    @property
    def stop(self) -> str:
        return "max_tokens" if self.capped else "eos"


@dataclass(frozen=True)
class Group:
    task_id: str
    rows: tuple[Row, ...]
    rollouts: tuple[Rollout, ...] = ()
    """Empty if there was no tokenizer."""
    admission_sha256: str = ""
    free_file: bool = False

    def trainer_input(self) -> dict[str, Any]:
        trajectories = [
            {"nonce": row.nonce, "tokens": rollout.output.tolist(), "outcome": row.outcome, "stop": row.stop}
            | ({"reward": row.score} if self.free_file else {})
            for row, rollout in zip(self.rows, self.rollouts, strict=True)
        ]
        return {
            "task_id": self.task_id,
            "prompt": self.rollouts[0].prompt.tolist(),
            "admission_sha256": self.admission_sha256,
            "trajectories": trajectories,
        }


def as_batch(groups: Sequence[Group]) -> Batch:
    return Batch(tuple(group.rollouts for group in groups))


def input_digests(groups: Sequence[Group]) -> tuple[list[str], str]:
    """The digest of each group and of the list of all, without holding that list."""
    each, whole = list[str](), hashlib.sha256()
    for group in groups:
        encoded = canonical(group.trainer_input())
        whole.update((b"," if each else b"[") + encoded)
        each.append(sha256(encoded))
    whole.update(b"]")
    return each, whole.hexdigest()


def read_pinned(site: Site, link: str, sha: str, limit: int = jsontext.MAX_DOCUMENT_BYTES) -> Fetched:
    """A file whose hash is published. Other bytes are returned only if a second, fresh copy has them too."""
    if site.replaying and site.store.has(sha):
        return site.noted(site.stored(link, sha, limit))
    fetched = site.read(link, limit=limit)
    if sha256(fetched.raw) == sha:
        return fetched
    again = site.read(link, limit=limit)
    if sha256(again.raw) not in (sha, sha256(fetched.raw)):
        raise NotFoundError(f"{fetched.name}: each download gave other bytes; check the network and try again")
    return again


def has_content(fetched: Fetched, sha: str) -> bool:
    """Whether the file is the one with that hash, apart from how it was saved."""
    try:
        text = jsontext.decode_text(fetched.raw, fetched.name, jsontext.MAX_BATCH_BYTES).replace("\r\n", "\n")
    except ReplayError:
        return False
    return sha in (sha256(text), sha256(text.rstrip("\n")), sha256(canonical(fetched.data)))
