"""Which weights Affine's site has, and whether its authority vouches for them.

The live site links only to the current head and its fp32 master, through the signed chain. A mirror
may also hold past heads and references. Each check here that names weights saves them as it runs.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from replay.archive.mirror import mirror_link
from replay.archive.saver import CheckpointSaver
from replay.checkpoints.sources import CheckpointSource
from replay.document import Document
from replay.errors import HashMismatchError, NotFoundError, RefusedError, ReplayError
from replay.findings import Findings, check
from replay.hashing import digest
from replay.publishers.affine.locate import find_checkpoint
from replay.publishers.affine.publisher import AffinePublisher, BrokenChainError, master_link
from replay.publishers.affine.signatures import signature_fault
from replay.publishers.affine.turn.masters import find_master, master_files
from replay.publishers.affine.turn.recipe import FIELDS
from replay.publishers.affine.turn.record import Turn
from replay.trust import Basis, CannotRunError, basis_of_wrong_bytes, nothing_to_check
from replay.wording import count

_AUTHORIZATION = "payload.mimo_checkpoint_authorization"


@dataclass
class NamedCheckpoints:
    """The checkpoints that turns have named so far in a watch."""

    parents: dict[str, str] = field(default_factory=dict)
    """Each one's id, and the id of the one that it most resembles (empty if unknown)."""
    settled: set[str] = field(default_factory=set)
    """Those that are saved, or that the site does not have."""

    def add(self, turns: Iterable[Turn]) -> None:
        """Note each turn's head, its reference and, unless it is withheld, its candidate."""
        for turn in turns:
            head = turn.hint("training.input_checkpoint")
            named = [head, turn.hint(FIELDS["reference"])]
            if turn.hint("decision.decision") != "red" or turn.hint("promoted"):
                named.append(turn.hint("candidate.id"))
            for checkpoint_id in named:
                if checkpoint_id:
                    self.parents.setdefault(checkpoint_id, head or "")


@check("archive.authorization")
def check_authorization(found: Findings, publisher: AffinePublisher) -> str:
    """The head that the signed chain leads to is the one that the authority signed for."""
    try:
        opening = publisher.opening
    except BrokenChainError as error:
        # An unpinned key is only the site's own word, which is too little to accuse on.
        found.note(Basis.RECORD if publisher.is_pinned else Basis.UNEXPLAINED, str(error))
        return ""
    except ReplayError as error:
        raise CannotRunError(str(error), excused=isinstance(error, NotFoundError)) from None

    signed = opening.part(_AUTHORIZATION)
    head = opening["payload.checkpoint.id"]
    if not opening.has(_AUTHORIZATION):
        raise nothing_to_check("the opening carries no authorization of its head")
    if signed.has("signature_hex"):
        return _check_later_authorization(found, signed, str(publisher.authority), head)
    if signed.lacking("signer", "signature", "payload.checkpoint"):
        found.note(Basis.ODDITY, f"{signed.where()} has a shape that we do not know; the opening itself is signed")
        return ""

    envelope = {key: signed[key] for key in ("payload", "signer", "signature")}
    fault = signature_fault(envelope, str(publisher.authority))
    if fault:
        found.note(Basis.RECORD, f"{signed.where()}: {fault}")
    found.field(signed, "payload.checkpoint.id", head)
    files_digest = digest(signed["payload.checkpoint.files"])
    found.equal(signed.where("payload.checkpoint.files") + " digest", head, files_digest)
    return f"the authority signed head {head[:12]}"


def _check_later_authorization(found: Findings, signed: Document, authority: str, head: str) -> str:
    """Neither the key that signs this shape nor the bytes that it signs are documented, so they cannot accuse."""
    found.field(signed, "payload.checkpoint_id", head)
    envelope = {"payload": signed["payload"], "signer": signed.get("pubkey"), "signature": signed["signature_hex"]}
    fault = signature_fault(envelope, authority, decode=bytes.fromhex)
    if fault:
        found.note(Basis.ODDITY, f"{signed.where()}: {fault}; the opening itself is signed")
    return f"the authority signed head {head[:12]}"


@check("archive.checkpoints")
def save_named(found: Findings, publisher: AffinePublisher, saver: CheckpointSaver, named: NamedCheckpoints) -> str:
    """Past heads, references and their masters are saved, as far as the site has them."""
    for checkpoint_id, parent in named.parents.items():
        if checkpoint_id in named.settled:
            continue
        if publisher.site.versions(mirror_link(checkpoint_id)):
            _drop_damaged(found, publisher, saver, checkpoint_id)
        locate_weights = partial(find_checkpoint, publisher, checkpoint_id, on_hub=False)
        locate_master = partial(find_master, publisher, checkpoint_id)
        weights_settled = _save_if_offered(found, saver, locate_weights, like=parent)
        master_settled = _save_if_offered(found, saver, locate_master, like=None)
        if weights_settled and master_settled:
            named.settled.add(checkpoint_id)
    held = [each for each in named.parents if publisher.site.store.has_bundle(each)]
    if not held:
        raise nothing_to_check("the site offers no checkpoint that a turn names")
    total = count(len(named.parents), "checkpoint")
    return f"{len(held):,} of the {total} that turns name are in the store"


def _drop_damaged(found: Findings, publisher: AffinePublisher, saver: CheckpointSaver, checkpoint_id: str) -> None:
    """A stored copy that has rotted can be mended only while the site still offers the checkpoint and its master."""
    bundles = [checkpoint_id]
    listing = publisher.rolling("master", master_link(checkpoint_id))
    if listing and not listing.faults:
        bundles.append(digest(master_files(listing)))
    for bundle_id in bundles:
        for name in saver.drop_damaged(bundle_id):
            found.note(Basis.ODDITY, f"the stored {name} of {bundle_id[:12]} was damaged, and is fetched again")


def _note_wrong_bytes(found: Findings, error: HashMismatchError) -> None:
    found.note(basis_of_wrong_bytes(in_users_copy=error.is_copy), str(error))


def _save_if_offered(
    found: Findings,
    saver: CheckpointSaver,
    locate: Callable[[], CheckpointSource],
    like: str | None,
) -> bool:
    """Returns whether the matter is settled, so that a later visit need not ask again."""
    try:
        saver.save(locate(), like=like)
    except RefusedError:
        return False
    except NotFoundError:
        return True
    except HashMismatchError as error:
        _note_wrong_bytes(found, error)
        return False
    except ReplayError as error:
        found.note(Basis.UNREAD, str(error))
        return False
    return True


@check("archive.head")
def save_head(found: Findings, publisher: AffinePublisher, saver: CheckpointSaver) -> str:
    """The current head is saved, with its fp32 master if the site lists one."""
    try:
        opening = publisher.opening
    except ReplayError as error:
        is_mirror = isinstance(error, NotFoundError) and not _links_to_head(publisher)
        if publisher.moved_on and not publisher.mentioned_epochs:
            is_mirror = False
        reason = f"the current head is not known: {publisher.moved_on or error}"
        raise CannotRunError(reason, excused=is_mirror) from None

    head = opening["payload.checkpoint.id"]
    parent = opening.hint(f"{_AUTHORIZATION}.payload.input_checkpoint", "")
    try:
        _drop_damaged(found, publisher, saver, head)
        saver.save(find_checkpoint(publisher, head), like=parent)
        if publisher.rolling("master", master_link(head)):
            _save_master(found, publisher, saver, head)
    except HashMismatchError as error:
        _note_wrong_bytes(found, error)
    except ReplayError as error:
        raise CannotRunError(str(error)) from None
    return f"head {head[:12]} is in the store"


def _links_to_head(publisher: AffinePublisher) -> bool:
    manifest = publisher.manifest
    return bool(manifest and manifest.has("current_url"))


def _save_master(found: Findings, publisher: AffinePublisher, saver: CheckpointSaver, head: str) -> None:
    try:
        saver.save(find_master(publisher, head))
    except NotFoundError as error:
        found.note(Basis.ODDITY, f"the head is saved, but not its fp32 master: {error}")
