"""The one file that holds a model's replies."""

from replay.document import Document
from replay.errors import NotFoundError, ReplayError
from replay.hashing import sha256
from replay.publishers.affine_lora.publisher import RoundsPublisher, replies_link
from replay.publishers.affine_lora.record import Entry, Round
from replay.publishers.affine_lora.replies import files as reply_files
from replay.trust import CannotRunError, nothing_to_check


def own_file(publisher: RoundsPublisher, record: Round, entry: Entry | None, cost: str) -> tuple[str, bytes]:
    """The link and bytes of an entry's replies, or with None the head's. `cost` says what their absence prevents.

    The winner's are published twice, and either copy will do. Raises CannotRunError, excused if none is served.
    """
    meta = reply_files.read_meta(publisher, record)
    if meta is None:
        raise publisher.lacks(replies_link(record.id), f"without the replies, {cost}", excused=True)
    is_winner = entry is not None and entry is record.known_winner

    def is_own(file: Document) -> bool:
        if entry is None or file.hint("role") == "winner":
            return is_winner if entry else file.hint("role") == "head"
        return file.hint("role") == "entry" and file.hint("queue_pos") == entry.row["queue_pos"]

    own = [file for file in meta.each("files") if is_own(file)]
    failure = nothing_to_check(f"the {'entry' if entry else 'head'}'s replies are not served, so {cost}")
    if is_winner and all(file.hint("rows") == 0 and not file.hint("missing") for file in own):
        failure = CannotRunError(f"{meta.name} lists no reply of the winner's, though the round has their outcomes")
    for file in own:
        if file.hint("missing") and not file.hint("sha256"):
            continue
        link = reply_files.link_of(file)
        try:
            raw = publisher.site.read_pinned(link, file["sha256"], reply_files.MAX_FILE_BYTES)
        except NotFoundError:
            continue
        except ReplayError as error:
            failure = CannotRunError(str(error))
            continue
        if sha256(raw) == file["sha256"]:
            return link, raw
        failure = CannotRunError(f"{link} does not have its hash")
    raise failure
