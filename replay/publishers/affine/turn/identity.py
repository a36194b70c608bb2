"""Checks that a turn is about one epoch, one head and one candidate.

turn.json joins the reports of the coordinator, the trainer and the gate, and each of them names
these again. If the names disagree, the reports are not of the same step.
"""

from replay.findings import Findings, check
from replay.hashing import digest
from replay.publishers.affine.publisher import LEDGER
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.record import Turn, epoch_number
from replay.trust import Basis, CannotRunError


@check("turn.identity")
def identity(found: Findings, inputs: TurnInputs) -> str:
    """Every field agrees on the epoch, the run, the step's number, the promotion and the head."""
    turn = inputs.turn
    found.field(turn, "epoch", inputs.epoch)
    with found.allow_missing():
        epoch_id = turn["dispatch.header.epoch"]
        found.equal(turn.where("dispatch.header.epoch"), inputs.epoch, epoch_number(epoch_id))
        found.optional(turn, "training.input.epoch", epoch_id)

    found.optional(turn, "training.input.run", turn.run_id)
    manifest_sha = turn.get("dispatch.header.manifest_sha256")
    if manifest_sha:
        found.optional(turn, "training.runtime_context.manifest_sha256", manifest_sha)

    _check_step_number(found, turn)
    _check_promotion(found, inputs)

    found.field(turn, "dispatch.header.checkpoint", turn.head_id)
    for path in ("turn.head", "decision.head", "training.input.checkpoint"):
        found.optional(turn, path, turn.head_id)
    return f"every field names epoch {inputs.epoch} and head {turn.head_id[:12]}"


def _check_step_number(found: Findings, turn: Turn) -> None:
    """A turn is exactly one step of the optimizer."""
    before = turn.get("training.optimizer_step_before")
    if before is None:
        return
    found.optional(turn, "training.input.optimizer_step", before)
    for path in ("training", "training.optimizer", "training.optimizer.sgd"):
        found.optional(turn, f"{path}.optimizer_step", before + 1)


def _check_promotion(found: Findings, inputs: TurnInputs) -> None:
    """A RED candidate may be promoted only if the ledger says that its gate timed out."""
    turn = inputs.turn
    promoted = turn.get("promoted")
    if promoted is None:
        return
    found.optional(turn, "candidate.promoted", promoted)
    colour = turn.get("decision.decision")
    if promoted and colour == "red" and not _gate_timed_out(inputs):
        found.equal(turn.where("promoted"), expected=False, found=True)
    elif promoted != (colour == "green"):
        ordinary = "a GREEN judged in parallel is paid but not applied, and a gate that times out promotes"
        found.note(Basis.ODDITY, f"the decision is {colour} and promoted is {promoted}; {ordinary}")


def _gate_timed_out(inputs: TurnInputs) -> bool:
    entry = inputs.publisher.entry(LEDGER, inputs.epoch)
    return entry is not None and entry.get("applied") == "timeout-promote"


@check("candidate.id")
def candidate_id(found: Findings, inputs: TurnInputs) -> str:
    """The candidate's id is the digest of its list of files, wherever the turn gives it."""
    turn = inputs.turn
    files = turn["candidate.files_sha256"]
    expected = digest(files)
    found.field(turn, "candidate.id", expected)
    found.field(turn, "training.output_checkpoint", expected)
    if turn.get("decision.candidate"):
        found.field(turn, "decision.candidate", expected)
    if expected == turn.get("training.input_checkpoint"):
        found.note(Basis.ODDITY, "the candidate is its own head: the step changed nothing")
    return f"{expected[:12]} is the digest of its {len(files)} file hashes"


@check("dispatch.signature")
def native_signature(found: Findings, inputs: TurnInputs) -> str:
    """A native dispatch names the publisher as its signer. The signature cannot be verified."""
    turn = inputs.turn
    authority = inputs.publisher.authority
    if authority:
        found.optional(turn, "dispatch.signer", authority, basis=Basis.INFERENCE)
    raise CannotRunError("a native dispatch also signs other miners' rows, which are withheld", excused=True)
