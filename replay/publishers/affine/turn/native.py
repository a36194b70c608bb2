"""Native turns: one miner document for each task, with the coordinator's grades in the turn.

A document holds its rollouts as token ids, so no tokenizer is needed. The turn's dispatch has a row
for each document, which pins its hash and grades its rollouts.
"""

from dataclasses import dataclass

from replay.document import Document
from replay.errors import MissingFieldError
from replay.hashing import digest
from replay.jsontext import MAX_DOCUMENT_BYTES
from replay.publishers.affine.turn.groups import Group, Rollout, Row, read_as, read_pinned
from replay.publishers.affine.turn.record import Turn
from replay.sources.site import Fetched, Site

OUTCOMES = {"positive": "correct", "negative": "wrong", "neutral": "unresolved"}
"""The trainer's word for each of the coordinator's classifications."""
ADMISSION_VERSION = "affine-mimo-native-training-projection-v1"

_TASK_KEYS = ("env_id", "environment_version", "task_hash")
"""The fields of a document's batch whose digest is the task id."""
_RESULT_KEYS = (
    "nonce",
    "classification",
    "native_classification",
    "reward",
    "stop_reason",
    "output_sha256",
    "done",
    "observations",
)
"""What the coordinator writes in each grade."""


@dataclass(frozen=True)
class Submitted:
    """A miner document as the site served it. It may not have the hash that was dispatched."""

    selected: Document
    """Its row of the dispatch."""
    file: Fetched


def fetch_documents(site: Site, turn: Turn) -> list[Submitted]:
    """Every document that the dispatch selected, in the order of training."""
    documents = []
    for selected in turn.each("dispatch.selected"):
        sha = selected["document.sha256"]
        file = read_pinned(site, selected, "document.url", turn.document_path(selected), sha, MAX_DOCUMENT_BYTES)
        documents.append(Submitted(selected, file))
    return documents


class NativeTask:
    """A validated miner document, beside its row of the dispatch."""

    def __init__(self, submitted: Submitted) -> None:
        self.selected = submitted.selected
        self.grades = submitted.selected.part("native_grades")
        self.document = read_as("document", submitted.file)
        self.rollouts = self.document.each("batch.rollouts")
        # A rollout's `turns` are those of a conversation, and it has only one.
        self.replies = [rollout.each("turns")[0] for rollout in self.rollouts]
        self.tokens = [(reply.tokens("prompt"), reply.tokens("output")) for reply in self.replies]

    @property
    def results(self) -> list[Document]:
        """The coordinator's grade of each rollout."""
        return self.grades.each("results")

    def group(self, turn: Turn) -> Group:
        """The task as the trainer saw it."""
        rows = []
        rollouts = []
        for nonce, (reply, (prompt, output)) in enumerate(zip(self.replies, self.tokens, strict=True)):
            outcome = self._outcome(nonce)
            score = 1.0 if outcome == "correct" else 0.0
            capped = reply["stop_reason"] == "budget"
            rows.append(Row(nonce=nonce, score=score, length=len(output), capped=capped, outcome=outcome))
            rollouts.append(Rollout(prompt, output, capped, reply.where()))
        task = {key: self.document[f"batch.{key}"] for key in _TASK_KEYS}
        try:
            admission_sha256 = self._admission_digest(turn, task)
            lacking = [message for result in self.results for message in result.lacking(*_RESULT_KEYS)]
        except MissingFieldError as error:
            admission_sha256 = ""
            lacking = [str(error)]
        return Group(digest(task), tuple(rows), tuple(rollouts), admission_sha256, lacking=tuple(lacking))

    def _outcome(self, nonce: int) -> str:
        """The coordinator's grade is what trains. The miner's claim only stands in for a missing one."""
        results = self.results
        graded = results[nonce] if nonce < len(results) else self.replies[nonce]
        classification = graded["classification"]
        if classification not in OUTCOMES:
            raise graded.malformed("classification", classification, " or ".join(OUTCOMES))
        return OUTCOMES[classification]

    def _admission_digest(self, turn: Turn, task: dict[str, str]) -> str:
        prompt = self.grades.integers("prompt")
        task_hash = self.grades["task_hash"]
        admission = {
            "version": ADMISSION_VERSION,
            "document_sha256": self.selected["document.sha256"],
            "checkpoint": turn.head_id,
            "epoch": turn["dispatch.header.epoch"],
            "contract_sha256": turn["training.input.contract_sha256"],
            "trusted_prompt": prompt,
            # The digest covers three fields of each result that the published grades leave out.
            "native_results": [
                result | {"prompt": prompt, "output": reply["output"], "task_hash": task_hash}
                for result, reply in zip(self.grades["results"], self.replies, strict=False)
            ],
            "task": task | {"index": self.document["batch.index"]},
        }
        return digest(admission)
