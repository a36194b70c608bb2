"""Native turns: one miner document for each task, with the coordinator's grades in the turn."""

from dataclasses import dataclass

from replay.document import Document
from replay.hashing import digest
from replay.publishers.affine.turn.groups import Group, Row, read_pinned
from replay.publishers.affine.turn.record import Turn
from replay.sources.site import Fetched, Site
from replay.training.batch import Rollout

OUTCOMES = {"positive": "correct", "negative": "wrong", "neutral": "unresolved"}
ADMISSION_VERSION = "affine-mimo-native-training-projection-v1"


@dataclass(frozen=True)
class Submitted:
    selected: Document
    """Its row of the dispatch."""
    file: Fetched


def fetch_documents(site: Site, turn: Turn) -> list[Submitted]:
    def fetch(selected: Document) -> Submitted:
        link = site.nearest(selected.get("document.url"), turn.document_path(selected))
        return Submitted(selected, read_pinned(site, link, selected["document.sha256"]))

    return [fetch(selected) for selected in turn.each("dispatch.selected")]


class NativeTask:
    def __init__(self, submitted: Submitted) -> None:
        self.selected, self.grades = submitted.selected, submitted.selected.part("native_grades")
        self.document = Document.of("document", submitted.file)
        self.rollouts = self.document.each("batch.rollouts")
        self.replies = [rollout.each("turns")[0] for rollout in self.rollouts]
        self.tokens = [(reply.tokens("prompt"), reply.tokens("output")) for reply in self.replies]

    @property
    def results(self) -> list[Document]:
        return self.grades.each("results")

    def group(self, turn: Turn) -> Group:
        """The coordinator's grade is what trains, whatever the miner's document claims."""
        rows, rollouts = [], []
        for nonce, (reply, (prompt, output)) in enumerate(zip(self.replies, self.tokens, strict=True)):
            result = self.results[nonce] if nonce < len(self.results) else reply
            if result["classification"] not in OUTCOMES:
                raise result.malformed("classification", result["classification"], " or ".join(OUTCOMES))
            outcome, capped = OUTCOMES[result["classification"]], reply["stop_reason"] == "budget"
            rows.append(Row(nonce, float(outcome == "correct"), len(output), capped, outcome))
            rollouts.append(Rollout(prompt, output, rows[-1].score, capped, reply.where()))
        task = {key: self.document[f"batch.{key}"] for key in ("env_id", "environment_version", "task_hash")}
        return Group(digest(task), tuple(rows), tuple(rollouts), self._admission(turn, task))

    def _admission(self, turn: Turn, task: dict[str, str]) -> str:
        prompt, task_hash = self.grades["prompt"], self.grades["task_hash"]
        return digest(
            {
                "version": ADMISSION_VERSION,
                "document_sha256": self.selected["document.sha256"],
                "checkpoint": turn.head_id,
                "epoch": turn["dispatch.header.epoch"],
                "contract_sha256": turn["training.input.contract_sha256"],
                "trusted_prompt": prompt,
                "native_results": [
                    result.data | {"prompt": prompt, "output": reply["output"], "task_hash": task_hash}
                    for result, reply in zip(self.results, self.replies, strict=False)
                ],
                "task": task | {"index": self.document["batch.index"]},
            }
        )
