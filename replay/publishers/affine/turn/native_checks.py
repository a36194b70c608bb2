"""A native turn's miner documents against the dispatch that selected and graded them.

These checks show that the grades were given to these very documents, not that they were deserved.
That is the work of `verify grades`.
"""

from functools import partial

from replay.document import Document
from replay.findings import Attempt, Findings, check
from replay.hashing import digest, sha256
from replay.publishers.affine.turn.groups import has_content, read_as
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.native import NativeTask
from replay.publishers.affine.turn.record import Turn
from replay.trust import Basis
from replay.wording import count


@check("documents.hashes")
def document_hashes(found: Findings, inputs: TurnInputs) -> str:
    """Each document has the hash that was dispatched, and the size that the turn lists."""
    turn = inputs.turn
    entries = turn.each("documents", optional=True)
    listed = {entry.hint("sha256"): entry for entry in entries}
    documents = inputs.submitted()
    for submitted in documents:
        file = submitted.file
        expected = submitted.selected["document.sha256"]
        actual = sha256(file.raw)
        if actual == expected:
            if expected in listed:
                found.optional(listed[expected], "bytes", len(file.raw))
        elif has_content(file, expected):
            found.note(Basis.ODDITY, f"{file.name}: same content, other bytes (it was saved again)")
        elif error := Attempt(partial(read_as, "document", file)).error:
            found.note(Basis.COPY, str(error))
        else:
            found.equal(f"{file.name}: SHA-256", expected, actual)
        if listed and expected not in listed:
            if None in listed:
                found.field(listed[None], "sha256", expected)
            else:
                found.note(Basis.RECORD, f"{turn.where('documents')} expected to list {expected}, found no such entry")
    return f"{count(len(documents), 'document')} have the hashes in the dispatch"


@check("documents.grades")
def grades(found: Findings, inputs: TurnInputs) -> str:
    """The grades in the dispatch are those of these documents, rollout by rollout."""
    tasks = inputs.tasks()
    for task in tasks:
        with found.allow_missing():
            _check_binding(found, inputs.turn, task)
        with found.allow_missing():
            _check_results(found, task)
    rollouts = sum(len(task.replies) for task in tasks)
    return f"the grades of {count(rollouts, 'rollout')} belong to these documents"


def _check_binding(found: Findings, turn: Turn, task: NativeTask) -> None:
    """The document, its row of the dispatch and its grades name the same task, turn and miner."""
    document = task.document
    batch_sha = digest(document["batch"])
    found.field(task.selected, "batch_sha256", batch_sha)
    found.optional(task.grades, "batch_sha256", batch_sha)
    found.field(task.grades, "task_hash", document["batch.task_hash"])
    found.field(task.selected, "index", document["batch.index"])
    found.optional(task.selected, "env_id", document["batch.env_id"])

    for holder in (document, document.part("batch")):
        found.optional(holder, "checkpoint", turn.head_id)
        found.optional(holder, "epoch", turn["dispatch.header.epoch"])
    found.optional(document, "batch.group_contract_sha256", turn["training.input.contract_sha256"])

    miner = document.get("miner")
    if miner is not None:
        found.optional(task.selected, "miner", miner)
        found.optional(task.grades, "miner", miner)
    slot = document.get("slot")
    if slot is not None:
        found.optional(task.selected, "document.slot", slot)
    manifest_sha = document.get("manifest_sha256")
    if manifest_sha:
        found.optional(task.grades, "manifest_sha256", manifest_sha)
        found.optional(turn, "dispatch.header.manifest_sha256", manifest_sha)


def _check_results(found: Findings, task: NativeTask) -> None:
    """There is one grade for each rollout, and it is a grade of that rollout's tokens."""
    results = task.results
    prompt = task.grades.integers("prompt")
    found.equal(f"{task.grades.where('results')} (count)", len(task.replies), len(results))
    for nonce, (rollout, reply, result) in enumerate(zip(task.rollouts, task.replies, results, strict=False)):
        found.field(result, "nonce", nonce)
        found.field(rollout, "seed", nonce)
        found.equal(task.grades.where("prompt"), reply["prompt"], prompt)
        found.field(result, "output_sha256", digest(reply["output"]))
        found.field(result, "stop_reason", reply["stop_reason"])

        classification = result["classification"]
        found.optional(result, "reward", 1.0 if classification == "positive" else 0.0)
        if reply["stop_reason"] == "budget":
            found.field(result, "classification", "neutral")
        claimed = reply.get("classification", default=classification)
        if claimed != classification:
            found.note(
                Basis.ODDITY, f"{result.where('classification')} is {classification}; the miner claimed {claimed}"
            )


@check("documents.selection")
def selection(found: Findings, inputs: TurnInputs) -> str:
    """The dispatch took each task once, in the order of arrival, under the announced contract."""
    turn = inputs.turn
    selected = turn.each("dispatch.selected")
    indices = [row["index"] for row in selected]
    found.field(turn, "task_indices", sorted(indices))
    found.equal(f"{turn.where('dispatch.selected')} (distinct tasks)", len(indices), len(set(indices)))

    arrivals = [_arrival(row) for row in selected]
    if arrivals != sorted(arrivals):
        found.note(Basis.ODDITY, f"{turn.where('dispatch.selected')} is not in the order of arrival")

    for manifest in inputs.publisher.manifests_of(inputs.epoch):
        contract = manifest.hint("group_contract")
        if contract:
            # That the manifest shows the whole of the contract is known only of some epochs.
            found.field(turn, "training.input.contract_sha256", digest(contract), basis=Basis.INFERENCE)
    return f"{count(len(indices), 'distinct task')}, in the order of arrival"


def _arrival(row: Document) -> tuple[float, int, int]:
    """What the coordinator sorts the rows of a dispatch by."""
    return row.hint("document.received_at", default=0), row.hint("document.slot", default=0), row["index"]
