"""A free file against the signed dispatch that admitted it.

The signature covers the file's hash and a hash of each group's tokens, so together these checks tie
the miner's text to what the trainer was given. A RED turn may withhold the signature and the hashes.
"""

from replay.document import Document
from replay.findings import Findings, check
from replay.hashing import digest, sha256
from replay.publishers.affine.signatures import signature_fault
from replay.publishers.affine.turn import free_file
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.record import Turn
from replay.publishers.batch_shape import CONTROL_TOKENS
from replay.trust import Basis, CannotRunError
from replay.wording import count, join_truncated


@check("dispatch.signature")
def signature(found: Findings, inputs: TurnInputs) -> str:
    """The publisher's key signed the dispatch that the turn shows."""
    turn = inputs.turn
    authority = inputs.publisher.authority
    if turn.is_withheld and not turn.has("dispatch.signature"):
        raise inputs.withheld("a RED turn's signature is withheld").error()
    envelope = free_file.dispatch_envelope(turn)
    signer = envelope["signer"]
    if authority is None:
        found.note(Basis.UNREAD, "no key is known to be the publisher's; give --authority")

    fault = signature_fault(envelope, authority or signer)
    if fault:
        missing = free_file.missing_signed_fields(turn)
        if missing and authority in (signer, None):
            raise CannotRunError(f"{missing[0]}, and the signature probably covers it")
        found.note(Basis.RECORD, f"{turn.where('dispatch')}: {fault}")
    found.optional(turn, "dispatch.envelope_file_sha256", digest(envelope))
    return f"{signer[:12]} signed the head, the batch and the miner's settings, but not the result"


@check("documents.hashes")
def file_hash(found: Findings, inputs: TurnInputs) -> str:
    """The miner's file has the hash and the size that the turn gives."""
    turn = inputs.turn
    file = inputs.file()
    expected = turn["turn.file_sha256"]
    actual = sha256(file.raw)
    found.optional(turn, "batch.sha256", expected)
    if actual == expected:
        for path in ("turn.file_bytes", "batch.bytes"):
            found.optional(turn, path, len(file.raw))
    elif inputs.has_dispatched_content or inputs.rebuilds_signed_hashes:
        found.note(Basis.ODDITY, f"{file.name}: same content, other bytes (it was saved again)")
    else:
        found.equal(f"{file.name}: SHA-256", expected, actual, basis=_basis_of_other_content(inputs))
    return f"{file.name} has the hash that the turn gives"


def _basis_of_other_content(inputs: TurnInputs) -> Basis:
    """Other bytes accuse only if their content is shown to differ, which takes a tokenizer that is shown to fit."""
    if inputs.unverified_file.error:
        return Basis.COPY
    if inputs.tokenised.error:
        return Basis.UNREAD
    groups = inputs.tokenised()
    confirmed, misread = inputs.compare_signed_groups(groups)
    has_lost_groups = len(groups) < inputs.turn["turn.tasks"]
    return Basis.RECORD if has_lost_groups or (confirmed and misread) else Basis.INFERENCE


@check("documents.selection")
def selection(found: Findings, inputs: TurnInputs) -> str:
    """The dispatch holds the first groups of the file, all valid, and a cap explains any cut."""
    turn = inputs.turn
    batch = inputs.miner_file()
    groups = batch.each("groups")
    kept = free_file.kept_groups(turn, batch)
    dropped = len(groups) - len(kept)
    found.field(batch, "hotkey", turn["turn.hotkey"])
    found.field(turn, "turn.tasks", len(kept))
    found.optional(turn, "turn.dropped_groups", dropped)

    _check_texts(found, batch, kept)
    if not turn.is_withheld:
        _check_signed_groups(found, turn, kept)
    if dropped and not _next_group_passes_a_cap(groups, len(kept)):
        found.note(Basis.ODDITY, f"{count(dropped, 'group')} cut, which no known cap explains")
    return f"the first {count(len(kept), 'group')} of {len(groups):,} trained"


def _check_texts(found: Findings, batch: Document, kept: list[Document]) -> None:
    """The coordinator must refuse a blank or repeated prompt, and a control token in any text."""
    prompts = [group["prompt"] for group in kept]
    has_repeat = len(set(prompts)) < len(prompts)
    has_blank = not all(prompt.strip() for prompt in prompts)
    if has_repeat or has_blank:
        found.note(Basis.RECORD, f"{batch.where('groups')} expected distinct prompts, found a blank or repeated one")
    for group in kept:
        rollouts = group.each("rollouts")
        _check_no_control_token(found, group, "prompt")
        for rollout in rollouts:
            _check_no_control_token(found, rollout, "output")


def _check_no_control_token(found: Findings, holder: Document, path: str) -> None:
    text = holder[path]
    if any(token in text for token in CONTROL_TOKENS):
        found.note(Basis.RECORD, f"{holder.where(path)} expected no control token, found one")


def _check_signed_groups(found: Findings, turn: Turn, kept: list[Document]) -> None:
    selected = turn.each("dispatch.selected")
    found.equal(f"{turn.where('dispatch.selected')} (count)", len(kept), len(selected))
    for index, (group, signed) in enumerate(zip(kept, selected, strict=False)):
        found.field(signed, "index", index)
        found.field(signed, "prompt_sha256", sha256(group["prompt"]))
        found.field(signed, "rollouts", len(group["rollouts"]))


def _next_group_passes_a_cap(groups: list[Document], kept: int) -> bool:
    """Whether keeping one more group would have broken a cap that the real run has had."""
    prompts = kept + 1
    rollouts = sum(len(rollouts) for group in groups[:prompts] if isinstance(rollouts := group.get("rollouts"), list))
    return any(prompts > max_prompts or rollouts > max_rollouts for max_prompts, max_rollouts in free_file.KNOWN_CAPS)


@check("documents.tokens", advice=True)
def tokens(found: Findings, inputs: TurnInputs) -> str:
    """Our tokens give the hashes that were signed. The fault may be ours, so this never accuses."""
    turn = inputs.turn
    # Each raises if it cannot be had, which skips the check for that reason.
    inputs.groups()
    inputs.encoder()
    if turn.is_withheld and not turn.has("dispatch.selected"):
        raise inputs.withheld("a RED turn's document hashes are withheld").error()
    signed = turn.each("dispatch.selected")
    for row in signed:
        with found.allow_missing():
            row.require("document.sha256")
    _, misread = inputs.compare_signed_groups(inputs.groups())
    if misread:
        causes = "the coordinator used another tokenizer or output cap (see --set), or other text"
        found.note(Basis.INFERENCE, f"the signed hashes of groups {join_truncated(misread)} do not rebuild: {causes}")
    return f"our tokens rebuild the signed hashes of {count(len(signed), 'group')}"
