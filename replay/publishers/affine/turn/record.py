"""turn.json, and the ways in which people name a turn."""

import re

from replay.document import Document
from replay.errors import InputError
from replay.wording import brief

_EPOCH = re.compile(r"(?:(?:.*-)?e)?(\d{1,9})", re.IGNORECASE | re.ASCII)


def epoch_number(text: str) -> int | None:
    """214, e214, or a full id that ends in -e000214."""
    match = _EPOCH.fullmatch(text.strip().rstrip("/"))
    return int(match[1]) if match else None


def parse_epoch(text: str) -> int:
    number = epoch_number(text)
    if number is None:
        raise InputError(f"{brief(text)!r} is not an epoch; write it as 214, e214, its full id, or latest")
    return number


class Turn(Document):
    @property
    def epoch(self) -> int:
        return self["epoch"]

    @property
    def is_free_file(self) -> bool:
        return self.get("format") is not None

    @property
    def is_red(self) -> bool:
        """Only a turn that is RED by every account is excused what the protocol withholds."""
        return (
            self.get("decision.decision") == "red" and not self.get("promoted") and not self.get("candidate.promoted")
        )

    @property
    def is_withheld(self) -> bool:
        return self.is_free_file and self.is_red and not self.get("batch.published")

    @property
    def head_id(self) -> str:
        return self["training.input_checkpoint"]

    @property
    def run_id(self) -> str | None:
        return self.get("dispatch.header.run_id", self.get("training.input.run"))

    @property
    def batch_path(self) -> str:
        return f"/k1/turns/{self.epoch}/batch.json"

    def document_path(self, selected: Document) -> str:
        return f"/k1/turns/{self.epoch}/docs/{selected.get('document.slot', 0)}-{selected['document.sha256'][:12]}.json"

    @property
    def sgd(self) -> Document:
        return self.part("training.optimizer.sgd")

    @property
    def trajectories(self) -> list[Document]:
        return self.each("training.trajectories")
