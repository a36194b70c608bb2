"""Checks that a turn is about one epoch, one head and one candidate.

turn.json joins the reports of the coordinator, the trainer and the gate, and each of them names
these again. If the names disagree, the reports are not of the same step.
"""

from replay.findings import Findings, check
from replay.hashing import digest
from replay.publishers.affine.gate.claims import is_overridden
from replay.publishers.affine.locate import known_files
from replay.publishers.affine.publisher import K1, LEDGER
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.record import Turn, epoch_number
from replay.trust import Basis, CannotRunError, nothing_to_check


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
    manifest_sha = turn.hint("dispatch.header.manifest_sha256")
    if manifest_sha:
        found.optional(turn, "training.runtime_context.manifest_sha256", manifest_sha)

    with found.allow_missing():
        _check_step_number(found, turn)
    with found.allow_missing():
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
    """A RED candidate may be promoted only if its gate timed out, or the operator judged it again."""
    turn = inputs.turn
    promoted = turn.get("promoted")
    if promoted is None:
        return
    found.optional(turn, "candidate.promoted", promoted)
    colour = turn.get("decision.decision")
    if promoted and colour == "red" and (basis := _basis_against_promotion(inputs)):
        found.equal(turn.where("promoted"), expected=False, found=True, basis=basis)
    elif promoted != (colour == "green"):
        ordinary = "a GREEN judged in parallel is paid but not applied, and a gate that times out promotes"
        found.note(Basis.ODDITY, f"the decision is {colour} and promoted is {promoted}; {ordinary}")


def _basis_against_promotion(inputs: TurnInputs) -> Basis | None:
    """None if a summary explains why a RED was promoted. It takes one that says otherwise to accuse."""
    entries = inputs.publisher.entries(LEDGER, inputs.epoch)
    rows = inputs.publisher.entries(K1, inputs.epoch)
    said = {entry.hint("applied") for entry in entries} | {row.hint("verdict") for row in rows}
    if "timeout-promote" in said or any(map(is_overridden, rows)):
        return None
    return Basis.RECORD if "red" in said else Basis.UNEXPLAINED


@check("candidate.id")
def candidate_id(found: Findings, inputs: TurnInputs) -> str:
    """The candidate's id is the digest of its list of files, wherever the turn gives it."""
    turn = inputs.turn
    files = turn["candidate.files_sha256"]
    expected = digest(files)
    if expected != turn.hint("candidate.id", expected):
        _require_whole_list(inputs, files)
    found.field(turn, "candidate.id", expected)
    found.field(turn, "training.output_checkpoint", expected)
    if turn.get("decision.candidate"):
        found.field(turn, "decision.candidate", expected)
    if expected == turn.get("training.input_checkpoint"):
        found.note(Basis.ODDITY, "the candidate is its own head: the step changed nothing")
    return f"{expected[:12]} is the digest of its {len(files)} file hashes"


def _require_whole_list(inputs: TurnInputs, files: dict[str, str]) -> None:
    """Raises if the list is only a part of the one that has the stated id, or else lacks one of the head's files."""
    turn = inputs.turn
    whole = known_files(inputs.publisher, turn["candidate.id"])
    if whole is None:
        of_head = known_files(inputs.publisher, turn.hint("training.input_checkpoint", "")) or {}
        whole = of_head | files
    if files.items() < whole.items():
        lost = min(whole.keys() - files.keys())
        raise CannotRunError(f"{turn.where('candidate.files_sha256')} lacks {lost}")


@check("dispatch.signature")
def native_signature(found: Findings, inputs: TurnInputs) -> str:
    """A native dispatch names the publisher as its signer. The signature cannot be verified."""
    turn = inputs.turn
    authority = inputs.publisher.authority
    if authority:
        found.optional(turn, "dispatch.signer", authority, basis=Basis.UNEXPLAINED)
    raise nothing_to_check("a native dispatch also signs other miners' rows, which are withheld")
