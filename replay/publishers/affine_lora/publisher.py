"""The site of the LoRA protocol: where it keeps each file, and which rounds and params it has.

Nothing is signed. Heads, snapshots, params and weights are named by their hashes, so any copy of one is as good as
the site's. The manifest, the chain and the links are rewritten as the run goes on, and old rounds are taken down.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TypeVar

from replay.document import Document
from replay.errors import InputError, NotFoundError, ReplayError
from replay.findings import Attempt
from replay.publishers.affine_lora import ids
from replay.publishers.affine_lora.params import Params, params_hash
from replay.publishers.affine_lora.record import Round
from replay.publishers.provenance import with_files_read
from replay.publishers.source import LORA_SCHEMA, MANIFESTS
from replay.report import Report
from replay.schema import faults_of
from replay.sources.site import Fetched, Site
from replay.trust import CannotRunError

D = TypeVar("D", bound=Document)

CHAIN = "/public/head_chain.json"
LINKS = "/public/read_links.json"
INDEX = "/public/pull_index.json"
PARAMS_FOLDER = "/params/"
"""Not on the site: an archive keeps each params object here, under its hash."""

REWRITABLE_ROUNDS = 2
"""The files of this many of the newest rounds may still be written again."""
MAX_COPIES_TRIED = 16
"""Of a rolling file's archived versions, in search of something that it no longer holds."""
KEPT_ROUNDS = 200
"""The site keeps this many of the newest rounds, and of the older ones only those that its manifest names."""

PINNED = re.compile(r"/public/(rounds/.*/batch\.json|rollouts/gate/.*\.gz|pool/reserve/shards/.*)")
"""Files that are checked by a hash of their bytes, so that a copy must not touch them."""
ROUND_LINK = re.compile(r"/?public/rounds/r(\d{6})/round\.json")


class UnknownParamsError(CannotRunError):
    """Nobody saved the params that a round was judged by."""


def round_link(round_id: str) -> str:
    return f"/public/rounds/{round_id}/round.json"


def batch_link(round_id: str) -> str:
    return f"/public/rounds/{round_id}/batch.json"


def head_link(version_id: str) -> str:
    return f"/public/heads/{version_id}.json"


def snapshot_link(snapshot_id: str) -> str:
    return f"/public/irt/{snapshot_id}.json"


def rotation_link(round_id: str) -> str:
    return f"/public/pool/rotation/{round_id}.json"


def replies_link(round_id: str) -> str:
    return f"/public/rollouts/gate/{round_id}/meta.json"


def params_link(sha: str) -> str:
    return f"{PARAMS_FOLDER}{sha}.json"


def embedded(cls: type[D], kind: str, part: Document) -> D:
    """A part of a manifest that is a whole file of another kind, validated as one."""
    path = tuple(int(key) if key.isdigit() else key for key in re.findall(r"\w+", part.prefix))
    return cls(part.name, part.data, part.prefix, True, faults=faults_of(kind, part.data, part.name, None, path))


class RoundsPublisher:
    """Reads and validates one site's files. It reads each once, so open one for each audit."""

    def __init__(self, site: Site, given_params: Sequence[Params] = (), manifest: Fetched | None = None) -> None:
        """`manifest` is the user's own copy, to be read in place of the site's."""
        self.site = site
        self.unreadable = site.unreadable
        self._given_params = given_params
        self._given_manifest = manifest
        self._files: dict[str, Document | None] = {}
        self._params: dict[str, Params | None] = {}
        self._rounds: dict[int, Round | None] = {}
        self._faults: list[dict[str, str]] = []

    def afresh(self) -> "RoundsPublisher":
        """The same publisher over HTTP, with every file to be fetched again."""
        return RoundsPublisher(self.site.afresh(), self._given_params, self._given_manifest)

    def salvaged(self, cls: type[D], kind: str, fetched: Fetched) -> D:
        """A file of this kind. Its malformed fields are named in the report."""
        document = cls.salvaged(kind, fetched)
        self._faults.append(document.faults)
        return document

    def side_file(self, kind: str, link: str, *, rolling: bool = False) -> Document | None:
        """A file that an audit can go on without."""
        if link not in self._files:
            self._files[link] = self.site.unless_unreadable(
                link, lambda: self.salvaged(Document, kind, self.site.read(link, rolling=rolling))
            )
        return self._files[link]

    def lacks(self, link: str, why: str, *, excused: bool = False) -> CannotRunError:
        """The error for a check that needs a side file which is not there. An unreadable one is never excused."""
        if link in self.unreadable:
            return CannotRunError(self.unreadable[link])
        return CannotRunError(f"{link} is not on the source, or in the store: {why}", excused=excused, absent=True)

    def archived(self, kind: str, link: str, near: float) -> Iterator[Document]:
        """Some earlier versions of a rolling file, those seen nearest to a time first."""
        versions = [version for version in self.site.versions(link) if version.sha256]
        versions.sort(key=lambda version: max(version.first_seen - near, near - version.last_seen))
        if len(versions) > MAX_COPIES_TRIED:
            near_ones, rest = versions[: MAX_COPIES_TRIED // 2], versions[MAX_COPIES_TRIED // 2 :]
            versions = near_ones + rest[:: max(1, 2 * len(rest) // MAX_COPIES_TRIED)]
        for version in versions:
            with suppress(ReplayError):
                copy = Document.salvaged(kind, self.site.stored(link, str(version.sha256)))
                yield replace(copy, is_summary=True, is_stale=True)

    @cached_property
    def manifest(self) -> Document | None:
        """The present mining.json, if it is of this protocol. Its params are kept, since no other file has them."""
        for link in MANIFESTS:
            fetched = self._given_manifest or self.site.unless_unreadable(
                link, partial(self.site.read, link, rolling=True)
            )
            if fetched and is_manifest(fetched.data):
                manifest = self.site.unless_unreadable(link, partial(self._read_manifest, fetched))
                if manifest and (params := manifest.hint("params")) and not self._given_manifest:
                    self.site.keep(params_link(params_hash(params)), ids.canonical(Params.read(link, params).data))
                return manifest
            if fetched or link in self.unreadable:
                return None
        return None

    def _read_manifest(self, fetched: Fetched) -> Document:
        return replace(self.salvaged(Document, "lora-manifest", fetched), is_summary=True)

    @cached_property
    def history(self) -> dict[int, Round]:
        """The manifest's rows for the last closed rounds."""
        rows = {}
        if self.manifest and self.manifest.hint("history"):
            for part in self.manifest.each("history"):
                if number := ids.round_number(str(part.data.get("round_id"))):
                    row = self.site.unless_unreadable(part.where(), partial(embedded, Round, "lora-round", part))
                    if row and not row.faults_at("round_id"):
                        rows[number] = row
        return rows

    @cached_property
    def listed_links(self) -> list[str]:
        """Every path that the site serves now, by its own index."""
        index = self.side_file("lora-index", INDEX, rolling=True)
        return [f"/{path.lstrip('/')}" for path in (index.hint("files", []) if index else []) if isinstance(path, str)]

    @cached_property
    def listed_rounds(self) -> list[int]:
        """In order, every closed round that the site lists, or that an archive of it holds."""
        exported = (self.site.export_marker or {}).get("files")
        links = [*self.listed_links, *self.site.archived_links(), *(exported if isinstance(exported, dict) else ())]
        numbers = {int(match[1]) for link in links if (match := ROUND_LINK.fullmatch(link))}
        return sorted(numbers.union(self.history) - {0})

    @cached_property
    def rounds(self) -> list[int]:
        """Those, and any round between or beside them that has a file although nothing lists it."""
        numbers = set(self.listed_rounds)
        first, last = min(numbers, default=1), max(numbers, default=0)
        gaps = [number for number in range(max(first, last - KEPT_ROUNDS + 1), last) if number not in numbers]
        numbers.update(filter(self.side_round, gaps))
        for number, direction in ((first - 1, -1), (last + 1, 1)):
            while number > 0 and self.side_round(number):
                numbers.add(number)
                number += direction
        return sorted(numbers)

    def resolve(self, target: int | str) -> int:
        """The number of a round as the user wrote it. `latest` is the newest that is closed."""
        if str(target).strip().lower() != "latest":
            return ids.parse_round(str(target))
        number = max(self.listed_rounds, default=0)
        while self.side_round(number + 1):
            number += 1
        if not number:
            raise NotFoundError(next(iter(self.unreadable.values()), f"{self.site.origin}: {self._what_there_is(0)}"))
        # A round is announced a little before its file is copied to the site.
        is_pending = number - 1 in self.listed_rounds and not self.side_round(number)
        return number - 1 if is_pending and round_link(ids.round_id(number)) not in self.unreadable else number

    def round(self, number: int) -> Round:
        """A round's file, salvaged. If there is none, the error says which rounds the source has."""
        try:
            return self._rounds.get(number) or self._read_round(number)
        except NotFoundError as error:
            if self.site.replaying and self.manifest is None:
                raise
            raise NotFoundError(f"{error}; {self._what_there_is(number)}") from None

    def side_round(self, number: int) -> Round | None:
        """A round's file as a side file of another audit."""
        if number not in self._rounds:
            link = round_link(ids.round_id(number))
            self._rounds[number] = self.site.unless_unreadable(link, lambda: self._read_round(number))
        return self._rounds[number]

    def any_record(self, number: int) -> Round | None:
        """A round's file, or else its row in the manifest."""
        return (self.side_round(number) or self.history.get(number)) if number > 0 else None

    def _read_round(self, number: int) -> Round:
        link = round_link(ids.round_id(number))
        record = self.salvaged(Round, "lora-round", self.site.read(link, rolling=True))
        self.site.note_edits(link)
        if record.id != ids.round_id(number):
            raise InputError(f"{record.where('round_id')} is {record.id}; get an unedited copy of this round's file")
        self._rounds[number] = record
        return record

    def _what_there_is(self, number: int) -> str:
        if self.manifest is None:
            return f"the source has no {MANIFESTS[0]} of the LoRA protocol; check --source, or use `replay turn`"
        if self.manifest.hint("round.round_id") == ids.round_id(number):
            return "that round is still open, so there is nothing to audit yet"
        known = self.listed_rounds
        if self.site.folder and not (self.site.folder / "public").is_dir():
            return "give --source the top of the site, which holds the folder public"
        if number in known:
            return "the site lists this round, so its file is not published yet or was taken down"
        if known:
            return f"this source has rounds from {ids.round_id(known[0])} to {ids.round_id(known[-1])}"
        return "no round has closed yet"

    def may_be_rewritten(self, number: int) -> bool:
        """Whether the manifest and this round's file may honestly be of different moments."""
        return number > max(self.history, default=0) - REWRITABLE_ROUNDS

    def params_of(self, record: Round) -> Params:
        """Raises UnknownParamsError if nobody saved them."""
        sha = record["params_hash"]
        if sha not in self._params:
            candidates = self._candidate_params(sha, record.hint("opened_at", 0))
            self._params[sha] = next((each for each in candidates if ids.digest(each.data) == sha), None)
        params = self._params[sha]
        if params is None and self.manifest and self.manifest.hint("params_hash") == sha:
            raise UnknownParamsError(
                f"the bars are unknown: {self.manifest.where('params')} lacks its own hash, {sha[:12]}, as when a "
                "formatter has written 1.0 as 1; get an unedited copy"
            )
        if params is None:
            raise UnknownParamsError(
                f"the bars are unknown: the site shows only today's params, and none at hand have the hash {sha[:12]}; "
                "give a mining.json that was saved while they held with --params",
                absent=True,
            )
        return params

    def known_params(self, record: Round) -> Params | None:
        """The same, for a check that can do without them."""
        return Attempt(lambda: self.params_of(record)).or_none()

    def _candidate_params(self, sha: str, opened_at: float) -> Iterator[Params]:
        yield from _params_in(self.manifest)
        yield from self._given_params
        link = params_link(sha)
        if self.site.store.has(sha) or self.site.folder or self.site.export_marker:
            kept = self.site.unless_unreadable(link, lambda: self._kept_params(link, sha))
            if kept and isinstance(kept.data, dict):
                yield Params.read(link, kept.data)
        for manifest_link in MANIFESTS:
            for copy in self.archived("lora-manifest", manifest_link, opened_at):
                yield from _params_in(copy)

    def _kept_params(self, link: str, sha: str) -> Fetched:
        if self.site.store.has(sha):
            return Fetched.parse(link, self.site.store.read(sha))
        return self.site.read(link, rolling=True)

    def with_source(self, report: Report) -> Report:
        """The report with its `source` and `inputs` sections. Call it after the last file is read."""
        malformed = [message for faults in self._faults for message in faults.values()]
        return with_files_read(report, self.site, {"protocol": LORA_SCHEMA}, malformed)


def is_manifest(data: object) -> bool:
    return isinstance(data, dict) and data.get("schema") == LORA_SCHEMA


def _params_in(manifest: Document | None) -> Iterator[Params]:
    if manifest and manifest.hint("params"):
        yield Params.read(manifest.where("params"), manifest["params"])
