"""A free file against the signed dispatch that admitted it."""

from replay.findings import CannotRunError, Findings, check
from replay.hashing import digest, sha256
from replay.publishers.affine.signatures import signature_fault
from replay.publishers.affine.turn import free_file
from replay.publishers.affine.turn.groups import has_content
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.wording import count, join_truncated


@check("dispatch.signature")
def signature(found: Findings, case: TurnInputs) -> str:
    turn, authority = case.turn, case.publisher.authority
    if turn.is_withheld and not turn.get("dispatch.signature"):
        raise CannotRunError("a RED turn's signature is withheld", excused=True)
    envelope = free_file.dispatch_envelope(turn)
    if authority is None:
        found.gaps.append("no key is known to be the publisher's; give --authority")
    if fault := signature_fault(envelope, authority or envelope["signer"]):
        unshown = turn["format"] == "affine-batch-v2" and turn.get("dispatch.train") is None
        if unshown and envelope["signer"] == authority:
            raise CannotRunError(f"{turn.where('dispatch.train')} is missing, and the signature probably covers it")
        found.failures.append(f"{turn.where('dispatch')}: {fault}")
    found.optional(turn, "dispatch.envelope_file_sha256", digest(envelope))
    return f"{envelope['signer'][:12]} signed the head, the batch and the miner's settings, but not the result"


@check("documents.hashes")
def file_hash(found: Findings, case: TurnInputs) -> str:
    turn, file, expected = case.turn, case.file(), case.turn["turn.file_sha256"]
    found.optional(turn, "batch.sha256", expected)
    if sha256(file.raw) != expected and has_content(file, expected):
        found.warnings.append(f"{file.name}: same content, other bytes (it was saved again)")
    else:
        found.equal(f"{file.name}: SHA-256", expected, sha256(file.raw))
        for path in ("turn.file_bytes", "batch.bytes"):
            found.optional(turn, path, len(file.raw))
    return f"{file.name} has the hash that the turn gives"


@check("documents.selection")
def selection(found: Findings, case: TurnInputs) -> str:
    turn, batch = case.turn, case.miner_file()
    groups, kept = batch.each("groups"), free_file.kept_groups(turn, batch)
    found.field(batch, "hotkey", turn["turn.hotkey"])
    found.field(turn, "turn.tasks", len(kept))
    found.optional(turn, "turn.dropped_groups", len(groups) - len(kept))
    prompts = [group["prompt"] for group in kept]
    if len(set(prompts)) < len(prompts) or not all(prompt.strip() for prompt in prompts):
        found.failures.append(f"{batch.where('groups')} expected distinct prompts, found a blank or repeated one")
    for group in kept:
        for holder, path in ((group, "prompt"), *((rollout, "output") for rollout in group.each("rollouts"))):
            if any(token in holder[path] for token in free_file.FORBIDDEN):
                found.failures.append(f"{holder.where(path)} expected no control token, found one")
    if not turn.is_withheld:
        selected = turn.each("dispatch.selected")
        found.equal(turn.where("dispatch.selected") + " (count)", len(kept), len(selected))
        for index, (group, signed) in enumerate(zip(kept, selected, strict=False)):
            found.field(signed, "index", index)
            found.field(signed, "prompt_sha256", sha256(group["prompt"]))
            found.field(signed, "rollouts", len(group["rollouts"]))
    if len(kept) < len(groups):
        with_next = sum(len(group["rollouts"]) for group in groups[: len(kept) + 1])
        if not any(len(kept) >= prompts or with_next > rollouts for prompts, rollouts in free_file.KNOWN_CAPS):
            found.warnings.append(f"{count(len(groups) - len(kept), 'group')} cut, which no known cap explains")
    return f"the first {count(len(kept), 'group')} of {len(groups):,} trained"


@check("documents.tokens")
def tokens(found: Findings, case: TurnInputs) -> str:
    case.groups()
    case.encoder()
    if case.turn.is_withheld and not case.turn.get("dispatch.selected"):
        raise CannotRunError("a RED turn's document hashes are withheld", excused=True)
    signed = len(case.turn["dispatch.selected"])
    if misread := case.misread_groups():
        causes = "the coordinator used another tokenizer or output cap (see --set), or other text"
        found.doubts.append(f"the signed hashes of groups {join_truncated(misread)} do not rebuild: {causes}")
    return f"our tokens rebuild the signed hashes of {count(signed, 'group')}"
