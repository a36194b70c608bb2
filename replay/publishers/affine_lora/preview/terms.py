"""The round that a batch is held against: a past one, the open one, or the one that is still to come."""

from functools import partial

from replay.document import Document
from replay.errors import InputError, NotFoundError
from replay.findings import Attempt
from replay.publishers.affine_lora import ids
from replay.publishers.affine_lora.chain import Chain
from replay.publishers.affine_lora.gate.audit import Asked, RoundFiles
from replay.publishers.affine_lora.head import present_head
from replay.publishers.affine_lora.params import Params
from replay.publishers.affine_lora.publisher import RoundsPublisher, embedded, snapshot_link
from replay.publishers.affine_lora.record import Entry, Round
from replay.publishers.source import MANIFESTS

STAND_IN_SEED = "0" * 64
"""A round's seed is drawn only after its batches are frozen."""


class RoundTerms(RoundFiles):
    """`round_id` is None for the round to come, whose record holds only what is known of it today."""

    def __init__(self, publisher: RoundsPublisher, record: Round, asked: Asked, round_id: str | None) -> None:
        seed = record.hint("round_seed")
        self.has_own_seed = bool(seed and round_id)
        self.round_id = round_id
        if not seed:
            record = Round(record.name, record.data | {"round_seed": STAND_IN_SEED}, faults=record.faults)
        super().__init__(publisher, record, asked)
        self.snapshot = Attempt(self._active_pool)
        if round_id is None:
            self.params = Attempt(partial(_present_params, publisher))

    @property
    def name(self) -> str:
        return f"round {self.round_id}" if self.round_id else "today's params and head"

    def _active_pool(self) -> Document:
        link = snapshot_link(self.record["irt_snapshot_id"])
        snapshot = self.publisher.side_file("lora-snapshot", link)
        if snapshot is None:
            raise self.publisher.lacks(link, "it lists the active tasks")
        return snapshot


def entry_with(record: Round, batch_sha256: str) -> Entry | None:
    """The first entry that submitted this very file."""
    return next((each for each in record.known_entries if each.row.hint("batch_sha256") == batch_sha256), None)


def find_terms(publisher: RoundsPublisher, at: str | None, batch_sha256: str, asked: Asked) -> RoundTerms:
    """Without `at`, a file that the open round holds is trained there, and any other in the round to come."""
    open_round = _open_round(publisher)
    if at is not None:
        number = publisher.resolve(at)
        is_open = open_round is not None and open_round.hint("round_id") == ids.round_id(number)
        record = open_round if open_round and is_open else publisher.round(number)
        return RoundTerms(publisher, record, asked, record.id)
    if asked.params:
        raise InputError("--params gives a past round's params; name that round with --at, or leave the flag out")
    if open_round and entry_with(open_round, batch_sha256) and publisher.known_params(open_round):
        return RoundTerms(publisher, open_round, asked, open_round.id)
    manifest = _manifest(publisher)
    coming = {
        "head_version_id": present_head(Chain(publisher)),
        "irt_snapshot_id": manifest.hint("irt_snapshot_id"),
        # Any seed will do, and this one is the true one if the file turns out to be in that round after all.
        "round_seed": open_round.hint("round_seed") if open_round else None,
    }
    return RoundTerms(publisher, Round(manifest.name, coming), asked, None)


def _manifest(publisher: RoundsPublisher) -> Document:
    if publisher.manifest is None:
        absence = f"the source has no {MANIFESTS[0]} with today's params; check --source, or name a round with --at"
        raise NotFoundError(next(iter(publisher.unreadable.values()), absence))
    return publisher.manifest


def _present_params(publisher: RoundsPublisher) -> Params:
    manifest = _manifest(publisher)
    return Params.read(manifest.where("params"), manifest["params"])


def _open_round(publisher: RoundsPublisher) -> Round | None:
    if publisher.manifest is None or not publisher.manifest.hint("round.round_id"):
        return None
    part = publisher.manifest.part("round")
    return publisher.site.unless_unreadable(part.where(), partial(embedded, Round, "lora-round", part))
