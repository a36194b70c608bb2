"""turn.json, and the ways in which people name a turn.

In a turn, one miner's batch trains the head (the current model) into a candidate, which the gate
then judges GREEN or RED. Turns are numbered by epoch. turn.json is the publisher's unsigned account
of one. A native turn trains on graded miner documents, and a free-file turn on one uploaded file.
"""

import re

from replay.document import Document
from replay.errors import InputError
from replay.wording import brief

HASH_DIGITS_IN_PATH = 12
"""How much of a document's hash the publisher puts in its file name."""

_EPOCH = re.compile(r"(?:(?:.*-)?e)?(\d{1,9})", re.IGNORECASE | re.ASCII)


def epoch_number(text: str) -> int | None:
    """The number in 214, e214 or a full id that ends in -e000214. None for any other text."""
    match = _EPOCH.fullmatch(text.strip().rstrip("/"))
    return int(match[1]) if match else None


def parse_epoch(text: str) -> int:
    """`epoch_number` for what a user typed, so that other text is an InputError."""
    number = epoch_number(text)
    if number is None:
        raise InputError(f"{brief(text)!r} is not an epoch; write it as 214, e214, its full id, or latest")
    return number


class Turn(Document):
    """A turn.json, with names for the fields that many checks read."""

    @property
    def epoch(self) -> int:
        """The turn's number, by its own account."""
        return self["epoch"]

    @property
    def is_free_file(self) -> bool:
        """Only a free-file turn states a format, or the hash of a file."""
        return self.has("format") or self.hint("turn.file_sha256") is not None

    @property
    def is_red(self) -> bool:
        """By its own account. Whether the other files agree is for `excuse` to say."""
        is_promoted = self.hint("promoted") or self.hint("candidate.promoted")
        return self.hint("decision.decision") == "red" and not is_promoted

    @property
    def is_withheld(self) -> bool:
        """Whether the batch is kept private, as that of a RED free-file turn may be."""
        return self.is_free_file and self.is_red and not self.hint("batch.published")

    @property
    def head_id(self) -> str:
        """The checkpoint that the step started from."""
        return self["training.input_checkpoint"]

    @property
    def run_id(self) -> str | None:
        """The run by the dispatch's word, or else by the trainer's."""
        return self.hint("dispatch.header.run_id", default=self.hint("training.input.run"))

    @property
    def batch_path(self) -> str:
        """Where the site keeps a free-file turn's batch."""
        return f"/k1/turns/{self.epoch}/batch.json"

    def document_path(self, selected: Document) -> str:
        """Where the site keeps the miner document for a row of a native dispatch."""
        folder = f"/k1/turns/{self.epoch}/docs"
        slot = selected.hint("document.slot", default=0)
        short_hash = selected["document.sha256"][:HASH_DIGITS_IN_PATH]
        return f"{folder}/{slot}-{short_hash}.json"

    @property
    def sgd(self) -> Document:
        """The optimizer's settings, and its figures for this step."""
        return self.part("training.optimizer.sgd")

    @property
    def trajectories(self) -> list[Document]:
        """The trainer's record of each rollout, in the order of the batch."""
        return self.each("training.trajectories")
