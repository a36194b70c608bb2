"""Finding a past epoch's opening, which alone shows that a miner's binding came from the public randomness.

The site shows an opening only during its epoch, and an archive keeps it. It holds presigned links under its
signature, so an export cannot. An export has an extract in its place: the fields that the binding rests on.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from replay.archive.mirror import Mirror, shareable
from replay.document import Document
from replay.errors import InputError, NotFoundError, ReplayError
from replay.findings import Attempt
from replay.hashing import canonical, digest
from replay.jsontext import read_file
from replay.publishers.affine.publisher import MANIFEST, AffinePublisher, read_document
from replay.publishers.affine.sampling.hashes import COPIED
from replay.publishers.affine.signatures import signature_fault
from replay.publishers.affine.turn.record import Turn
from replay.schema import faults_of
from replay.sources.site import Fetched
from replay.store.files import write_bytes
from replay.trust import CannotRunError

KIND = "sampling-context"
FORMAT = {"format": "grpo-replay-sampling-context", "version": 1}
_EXTRACTED = (
    *COPIED,
    "sampling_contract",
    "required_client_features",
    "group_transport_policy",
    "backend_profile",
    "runtime_profile",
    "mimo_runtime",
    "mimo_answer_projection",
    "batch_lifetime_policy",
    "max_batches",
)
_NAMED_OPENING = "dispatch.header.manifest_sha256"
_MOST_VERSIONS_TRIED = 3
"""Of one link, for one pointer. An opening has a dozen megabytes."""


def extract_link(epoch: int) -> str:
    """Where an export keeps an epoch's sampling context."""
    return f"/sampling/{epoch}.json"


def as_terms(name: str, data: Any, prefix: str = "") -> Document:
    """A manifest or an opening's payload, with the fields that only sampling reads checked too."""
    try:
        faults = faults_of(KIND, data, name, "terms", (prefix,) if prefix else ())
    except InputError:
        return Document(name, {})
    return Document(name, data, f"{prefix}." if prefix else "", faults=faults)


@dataclass(frozen=True)
class Opening:
    payload: Document
    sha256: str
    """Of the whole payload, as a dispatch names it."""
    is_signed: bool
    """False for an export's extract."""

    def extract(self) -> dict[str, Any]:
        payload = {key: self.payload.data[key] for key in _EXTRACTED if key in self.payload.data}
        payload["checkpoint"] = {key: self.payload.hint(f"checkpoint.{key}") for key in ("id", "files")}
        payload["source_bundle"] = {"sha256": self.payload.hint("source_bundle.sha256")}
        return FORMAT | {"opening_sha256": self.sha256, "payload_sha256": digest(payload), "payload": payload}


class Openings:
    """Nothing that goes wrong here is noted against the source, since no verdict rests on an opening's terms."""

    def __init__(self, publisher: AffinePublisher) -> None:
        self._publisher = publisher
        self._site = publisher.site

    def of(self, turn: Turn, epoch: int) -> Opening:
        """The one that the dispatch names, or else any of its epoch and head. Raises CannotRunError without one."""
        faults: list[str] = []
        wanted = turn.hint("dispatch.header.epoch"), turn.hint("training.input_checkpoint")
        fitting = []
        for opening in self._candidates(turn, epoch, faults):
            if (opening.payload.hint("epoch"), opening.payload.hint("checkpoint.id")) == wanted:
                if opening.sha256 == turn.hint(_NAMED_OPENING, opening.sha256):
                    return opening
                fitting.append(opening)
        if fitting:
            return fitting[-1]
        absence = f"the opening of epoch {epoch} was not archived while it was current"
        raise CannotRunError(faults[0] if faults else absence, excused=True)

    def _candidates(self, turn: Turn, epoch: int, faults: list[str]) -> Iterator[Opening]:
        for read in (self._live, self._archived, self._extracted):
            try:
                yield from read(turn, epoch)
            except NotFoundError:
                pass
            except ReplayError as error:
                faults.append(str(error))

    def _live(self, turn: Turn, epoch: int) -> Iterator[Opening]:
        manifest = self._publisher.manifest
        if manifest and manifest.hint("training.epoch_index") == epoch:
            yield _signed(self._publisher.opening)

    def _archived(self, turn: Turn, epoch: int) -> Iterator[Opening]:
        for seen, pointer in self._pointers.get(str(turn.hint("dispatch.header.epoch")), ()):
            link, sha = pointer["payload.manifest_url"], pointer["payload.manifest_sha256"]
            versions = [each for each in self._site.versions(link) if each.sha256]
            versions.sort(key=lambda each: (each.sha256 != sha, abs(each.first_seen - seen)))
            for version in versions[:_MOST_VERSIONS_TRIED]:
                envelope = read_document("opening", self._site.stored(link, str(version.sha256)))
                if digest(envelope.data) == sha:
                    self._require_signature(envelope, epoch)
                    yield _signed(envelope)
                    break

    def _require_signature(self, envelope: Document, epoch: int) -> None:
        """Once the site has moved on to rounds, only the epoch's own manifest may still name the key."""
        stated = [manifest.hint("authority", "").lower() for manifest in self._publisher.manifests_of(epoch)]
        authority = self._publisher.authority or next(filter(None, stated), "")
        signed = {key: envelope[key] for key in ("signer", "signature")} | {"payload": envelope.data["payload"]}
        if fault := signature_fault(signed, authority):
            raise InputError(f"an archived {envelope.name}: {fault}")

    @cached_property
    def _pointers(self) -> dict[str, list[tuple[float, Document]]]:
        """By its epoch's id, each archived current.json that names another opening, with when it was first seen."""
        manifests = [copy for _, copy in self._publisher.archived("manifest", MANIFEST)]
        links = {self._site.name(each["current_url"]) for each in manifests if each.hint("current_url")}
        pointers: dict[str, dict[str, tuple[float, Document]]] = defaultdict(dict)
        for link in sorted(links):
            for version in self._site.versions(link):
                with suppress(ReplayError):
                    if version.sha256:
                        pointer = read_document("current", self._site.stored(link, version.sha256))
                        of_epoch = pointers[str(pointer["payload.epoch"])]
                        of_epoch.setdefault(pointer["payload.manifest_sha256"], (version.first_seen, pointer))
        return {epoch: list(of_epoch.values()) for epoch, of_epoch in pointers.items()}

    def _extracted(self, turn: Turn, epoch: int) -> Iterator[Opening]:
        if self._site.folder or self._site.export_marker:
            yield _from_extract(self._site.read(extract_link(epoch)))

    def export(self, mirror: Mirror, turn: Turn, epoch: int) -> None:
        """Write the extract of a turn's opening, unless it is there already, or would hold a credential."""
        path = mirror.path(extract_link(epoch))
        with suppress(ReplayError):
            if _from_extract(Fetched.parse(str(path), read_file(path))).sha256 == turn.hint(_NAMED_OPENING):
                return
        opening = Attempt(lambda: self.of(turn, epoch)).or_none()
        if opening and opening.payload.has("sampling_contract"):
            raw = canonical(opening.extract())
            if shareable(raw) == raw:
                write_bytes(path, raw)


def _from_extract(file: Fetched) -> Opening:
    extract = Document.of(KIND, file)
    if digest(extract["payload"]) != extract["payload_sha256"]:
        raise InputError(f"{extract.where('payload')} does not have its payload_sha256; export it again")
    return Opening(as_terms(extract.name, extract["payload"], "payload"), extract["opening_sha256"], is_signed=False)


def _signed(envelope: Document) -> Opening:
    payload = envelope.data["payload"]
    return Opening(as_terms(envelope.name, payload, "payload"), digest(payload), is_signed=True)
