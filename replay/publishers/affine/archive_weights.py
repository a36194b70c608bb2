"""Which weights Affine's site has, and whether its authority vouches for them.

The live site links only to the current head and its fp32 master, through the signed chain. A mirror
may also hold past heads and references. Each check here that names weights saves them as it runs.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from replay.archive.saver import CheckpointSaver
from replay.checkpoints.sources import CheckpointSource
from replay.errors import HashMismatchError, NotFoundError, RefusedError, ReplayError
from replay.findings import Findings, check
from replay.hashing import digest
from replay.publishers.affine.locate import find_checkpoint
from replay.publishers.affine.publisher import AffinePublisher, BrokenChainError, master_link
from replay.publishers.affine.signatures import signature_fault
from replay.publishers.affine.turn.masters import find_master
from replay.publishers.affine.turn.recipe import FIELDS
from replay.publishers.affine.turn.record import Turn
from replay.trust import Basis, CannotRunError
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
            head = turn.get("training.input_checkpoint")
            named = [head, turn.get(FIELDS["reference"])]
            if not turn.is_red:
                named.append(turn.get("candidate.id"))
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
        if publisher.is_pinned:
            found.note(Basis.RECORD, str(error))
        else:
            found.note(Basis.INFERENCE, str(error))
        return ""
    except ReplayError as error:
        raise CannotRunError(str(error), excused=isinstance(error, NotFoundError)) from None

    signed = opening.part(_AUTHORIZATION)
    if not signed.data:
        raise CannotRunError("the opening carries no authorization of its head", excused=True)
    fault = signature_fault(signed.data, str(publisher.authority))
    if fault:
        found.note(Basis.RECORD, f"{signed.where()}: {fault}")
    head = opening["payload.checkpoint.id"]
    found.field(signed, "payload.checkpoint.id", head)
    files_digest = digest(signed["payload.checkpoint.files"])
    found.equal(signed.where("payload.checkpoint.files") + " digest", head, files_digest)
    return f"the authority signed head {head[:12]}"


@check("archive.checkpoints")
def save_named(found: Findings, publisher: AffinePublisher, saver: CheckpointSaver, named: NamedCheckpoints) -> str:
    """Past heads, references and their masters are saved, as far as the site has them."""
    for checkpoint_id, parent in named.parents.items():
        if checkpoint_id in named.settled:
            continue
        locate_weights = partial(find_checkpoint, publisher, checkpoint_id, on_hub=False)
        locate_master = partial(find_master, publisher, checkpoint_id)
        weights_settled = _save_if_offered(found, saver, locate_weights, like=parent)
        master_settled = _save_if_offered(found, saver, locate_master, like=None)
        if weights_settled and master_settled:
            named.settled.add(checkpoint_id)
    held = [each for each in named.parents if publisher.site.store.has_bundle(each)]
    total = count(len(named.parents), "checkpoint")
    return f"{len(held):,} of the {total} that turns name are in the store"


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
        found.note(Basis.RECORD, str(error))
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
        reason = f"the current head is not known: {publisher.moved_on or error}"
        raise CannotRunError(reason, excused=is_mirror) from None

    head = opening["payload.checkpoint.id"]
    parent = opening.get(f"{_AUTHORIZATION}.payload.input_checkpoint", "")
    try:
        saver.save(find_checkpoint(publisher, head), like=parent)
        if publisher.rolling("master", master_link(head)):
            _save_master(found, publisher, saver, head)
    except HashMismatchError as error:
        found.note(Basis.RECORD, str(error))
    except ReplayError as error:
        raise CannotRunError(str(error)) from None
    return f"head {head[:12]} is in the store"


def _links_to_head(publisher: AffinePublisher) -> bool:
    manifest = publisher.manifest
    return bool(manifest and manifest.get("current_url"))


def _save_master(found: Findings, publisher: AffinePublisher, saver: CheckpointSaver, head: str) -> None:
    try:
        saver.save(find_master(publisher, head))
    except NotFoundError as error:
        found.note(Basis.ODDITY, f"the head is saved, but not its fp32 master: {error}")
