"""A native turn's miner documents against the dispatch that selected and graded them."""

from replay.findings import Findings, check
from replay.hashing import digest, sha256
from replay.publishers.affine.turn.groups import has_content
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.native import NativeTask
from replay.publishers.affine.turn.record import Turn
from replay.wording import count


@check("documents.hashes")
def document_hashes(found: Findings, case: TurnInputs) -> str:
    listed = {each.get("sha256"): each for each in case.turn.each("documents", optional=True)}
    for each in case.submitted():
        expected, actual = each.selected["document.sha256"], sha256(each.file.raw)
        if actual != expected and has_content(each.file, expected):
            found.warnings.append(f"{each.file.name}: same content, other bytes (it was saved again)")
            continue
        found.equal(f"{each.file.name}: SHA-256", expected, actual)
        if expected in listed:
            found.optional(listed[expected], "bytes", len(each.file.raw))
        elif listed:
            found.failures.append(f"{case.turn.where('documents')} expected to list {expected}, found no such entry")
    return f"{count(len(case.submitted()), 'document')} have the hashes in the dispatch"


@check("documents.grades")
def grades(found: Findings, case: TurnInputs) -> str:
    for task in case.tasks():
        with found.allow_missing():
            _binding(found, case.turn, task)
        with found.allow_missing():
            _results(found, task)
    return (
        f"the grades of {count(sum(len(task.replies) for task in case.tasks()), 'rollout')} belong to these documents"
    )


def _binding(found: Findings, turn: Turn, task: NativeTask) -> None:
    document, batch_sha = task.document, digest(task.document["batch"])
    found.field(task.selected, "batch_sha256", batch_sha)
    found.optional(task.grades, "batch_sha256", batch_sha)
    found.field(task.grades, "task_hash", document["batch.task_hash"])
    found.field(task.selected, "index", document["batch.index"])
    found.optional(task.selected, "env_id", document["batch.env_id"])
    for holder in (document, document.part("batch")):
        found.optional(holder, "checkpoint", turn.head_id)
        found.optional(holder, "epoch", turn["dispatch.header.epoch"])
    found.optional(document, "batch.group_contract_sha256", turn["training.input.contract_sha256"])
    for path, holders in (("miner", (task.selected, task.grades)), ("slot", (task.selected.part("document"),))):
        for holder in holders if document.get(path) is not None else ():
            found.optional(holder, path, document[path])
    for holder in (task.grades, turn.part("dispatch.header")) if document.get("manifest_sha256") else ():
        found.optional(holder, "manifest_sha256", document["manifest_sha256"])


def _results(found: Findings, task: NativeTask) -> None:
    found.equal(task.grades.where("results") + " (count)", len(task.replies), len(task.results))
    for nonce, (rollout, reply, result) in enumerate(zip(task.rollouts, task.replies, task.results, strict=False)):
        found.field(result, "nonce", nonce)
        found.field(rollout, "seed", nonce)
        found.field(task.grades, "prompt", reply["prompt"])
        found.field(result, "output_sha256", digest(reply["output"]))
        found.field(result, "stop_reason", reply["stop_reason"])
        found.optional(result, "reward", float(result["classification"] == "positive"))
        if reply["stop_reason"] == "budget":
            found.field(result, "classification", "neutral")
        if reply.get("classification", result["classification"]) != result["classification"]:
            claimed = f"the miner claimed {reply['classification']}"
            found.warnings.append(f"{result.where('classification')} is {result['classification']}; {claimed}")


@check("documents.selection")
def selection(found: Findings, case: TurnInputs) -> str:
    turn, selected = case.turn, case.turn.each("dispatch.selected")
    indices = [each["index"] for each in selected]
    found.field(turn, "task_indices", sorted(indices))
    found.equal(turn.where("dispatch.selected") + " (distinct tasks)", len(indices), len(set(indices)))
    keys = [(each.get("document.received_at", 0), each.get("document.slot", 0), each["index"]) for each in selected]
    if keys != sorted(keys):
        found.warnings.append(f"{turn.where('dispatch.selected')} is not in the order of arrival")
    for manifest in case.publisher.manifests_of(case.epoch):
        if manifest.get("group_contract"):
            found.field(turn, "training.input.contract_sha256", digest(manifest["group_contract"]))
    return f"{count(len(indices), 'distinct task')}, in the order of arrival"
