"""The fp32 master that the trainer carries from head to head: where it is, and which turn left it."""

from collections.abc import Mapping
from contextlib import suppress

from replay.checkpoints import sources
from replay.checkpoints.sources import CheckpointSource
from replay.document import Document
from replay.errors import InputError, NotFoundError, SourceError, UnknownRecipeError
from replay.publishers.affine import real_run
from replay.publishers.affine.locate import given_checkpoint
from replay.publishers.affine.publisher import LEDGER, WINNING_WORDS, AffinePublisher, master_link
from replay.publishers.affine.turn.record import Turn
from replay.store.files import plain_name
from replay.wording import brief


def is_carried(turn: Turn) -> bool:
    """False if the turn started again from the head's own weights."""
    source = turn.sgd["fp32_master.source"]
    if source not in ("memory", "disk") and not source.startswith("bootstrap-upcast"):
        where = turn.sgd.where("fp32_master.source")
        raise UnknownRecipeError(f"{where} is {brief(source)!r}, which this release does not implement")
    return source in ("memory", "disk")


def makes_master(turn: Turn) -> bool:
    """Whether the turn's own recipe leaves an fp32 master, which its audit then holds to the step."""
    return turn.sgd.hint("version") in (real_run.MASTER_STEP, real_run.DIRECTION_STEP)


def master_files(listing: Document) -> dict[str, str]:
    """Each file's name and hash."""
    return {plain_name(name, listing.where("files")): entry["sha256"] for name, entry in listing["files"].items()}


def find_master(publisher: AffinePublisher, checkpoint_id: str, given: str | None = None) -> CheckpointSource:
    """The user's own copy, else the store's, else the site's."""
    site = publisher.site
    link = master_link(checkpoint_id)
    try:
        listing = publisher.read("master", link, rolling=True)
        files = master_files(listing)
    except (SourceError, InputError) as error:
        if given:
            return given_checkpoint(site, given, None, is_master=True)
        if isinstance(error, SourceError):
            raise
        raise SourceError(str(error)) from None
    if given:
        return given_checkpoint(site, given, None, files, is_master=True)
    with suppress(NotFoundError):
        return sources.from_store(site.store, files)

    def links(document: Document) -> Mapping[str, str]:
        stated = document.get("download.files", {})
        return {name: stated.get(name, f"{link.removesuffix('.json')}/{name}") for name in files}

    def renewed(name: str) -> str:
        return links(publisher.read("master", link, rolling=True))[name]

    return sources.from_links(site, "the master's links", files, links(listing), renewed)


def parent_turns(publisher: AffinePublisher, turn: Turn) -> list[Turn]:
    """The earlier turns that made this head. The master's word on its epoch counts only where there is no ledger."""
    rows = [(index, row) for index in WINNING_WORDS for row in publisher.rows_where(index, "candidate", turn.head_id)]
    epochs = {row.hint(index.key, turn.epoch) for index, row in rows}
    listing = publisher.rolling("master", master_link(turn.head_id))
    if listing and not epochs and publisher.rolling(LEDGER.kind, LEDGER.link) is None:
        epochs.add(listing.hint("epoch", turn.epoch))
    parents = []
    for epoch in sorted(epoch for epoch in epochs if epoch < turn.epoch):
        parent = publisher.side_turn(epoch)
        if parent and parent.hint("candidate.id") == turn.head_id:
            parents.append(parent)
    return [parent for parent in parents if not parent.is_red]
