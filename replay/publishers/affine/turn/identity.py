"""A turn names its epoch, head and candidate several times over, and all must agree."""

from replay.findings import CannotRunError, Findings, check
from replay.hashing import digest
from replay.publishers.affine.publisher import LEDGER
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.record import epoch_number


@check("turn.identity")
def identity(found: Findings, case: TurnInputs) -> str:
    turn = case.turn
    found.field(turn, "epoch", case.epoch)
    with found.allow_missing():
        epoch_id = turn["dispatch.header.epoch"]
        found.equal(turn.where("dispatch.header.epoch"), case.epoch, epoch_number(epoch_id))
        found.optional(turn, "training.input.epoch", epoch_id)
    found.optional(turn, "training.input.run", turn.run_id)
    if manifest_sha := turn.get("dispatch.header.manifest_sha256"):
        found.optional(turn, "training.runtime_context.manifest_sha256", manifest_sha)
    if (before := turn.get("training.optimizer_step_before")) is not None:
        found.optional(turn, "training.input.optimizer_step", before)
        for path in ("training", "training.optimizer", "training.optimizer.sgd"):
            found.optional(turn, f"{path}.optimizer_step", before + 1)
    if (promoted := turn.get("promoted")) is not None:
        found.optional(turn, "candidate.promoted", promoted)
        _promotion(found, case, promoted)
    found.field(turn, "dispatch.header.checkpoint", turn.head_id)
    for path in ("turn.head", "decision.head", "training.input.checkpoint"):
        found.optional(turn, path, turn.head_id)
    return f"every field names epoch {case.epoch} and head {turn.head_id[:12]}"


def _promotion(found: Findings, case: TurnInputs, promoted: bool) -> None:
    colour = case.turn.get("decision.decision")
    entry = case.publisher.entry(LEDGER, case.epoch) if promoted and colour == "red" else None
    if promoted and colour == "red" and not (entry and entry.get("applied") == "timeout-promote"):
        found.equal(case.turn.where("promoted"), False, True)
    elif promoted != (colour == "green"):
        ordinary = "a GREEN judged in parallel is paid but not applied, and a gate that times out promotes"
        found.warnings.append(f"the decision is {colour} and promoted is {promoted}; {ordinary}")


@check("candidate.id")
def candidate_id(found: Findings, case: TurnInputs) -> str:
    turn = case.turn
    expected = digest(turn["candidate.files_sha256"])
    found.field(turn, "candidate.id", expected)
    found.field(turn, "training.output_checkpoint", expected)
    if turn.get("decision.candidate"):
        found.field(turn, "decision.candidate", expected)
    if expected == turn.get("training.input_checkpoint"):
        found.warnings.append("the candidate is its own head: the step changed nothing")
    return f"{expected[:12]} is the digest of its {len(turn['candidate.files_sha256'])} file hashes"


@check("dispatch.signature")
def native_signature(found: Findings, case: TurnInputs) -> str:
    authority = case.publisher.authority
    if authority and case.turn.get("dispatch.signer", authority) != authority:
        found.field(case.turn, "dispatch.signer", authority, into=found.doubts)
    raise CannotRunError("a native dispatch also signs other miners' rows, which are withheld", excused=True)
