"""A publisher's files, from a URL, a folder or what the store has seen of either."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

from replay import jsontext
from replay.errors import InputError, NotFoundError, RefusedError, ReplayError, SourceError, UnansweredError
from replay.hashing import sha256
from replay.sources import exported, traffic
from replay.sources.links import is_url, public_name, site_parts, without_query
from replay.store.history import Version
from replay.store.store import DamagedObjectError, Store
from replay.wording import moment

if TYPE_CHECKING:
    from replay.sources.http import Http

T = TypeVar("T")

MAX_FETCHES = 4
"""Of one file, in search of the same bytes twice in a row."""
_MARKER_UNANSWERED = "#no-answer-for-archive.json"
"""After an origin, a name in the store's history. It holds an empty file while the server may be an export's."""


@dataclass(frozen=True)
class Fetched:
    name: str
    raw: bytes
    data: Any

    @classmethod
    def parse(
        cls, name: str, raw: bytes, limit: int = jsontext.MAX_DOCUMENT_BYTES, *, last_key_wins: bool = False
    ) -> "Fetched":
        return cls(name, raw, jsontext.parse(raw, name, limit, last_key_wins=last_key_wins))


def origin_of(source: str | os.PathLike[str]) -> str:
    """The name of a URL or a folder in the store and in reports. It holds no secret."""
    text = os.fspath(source).strip()
    if is_url(text):
        return without_query(text.partition("?")[0].rstrip("/"))
    return Path(text).expanduser().resolve().as_uri()


class Site:
    """What is read over HTTP is recorded in the store. A folder is the user's own, so only an archive records it."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        store: Store,
        *,
        offline: bool = False,
        as_of: float | None = None,
        archiving: bool = False,
        mirror_of: str | None = None,
        fresh: bool = False,
    ) -> None:
        """With `fresh`, every file is fetched past any cache."""
        text = os.fspath(source).strip()
        self.folder = None if is_url(text) else Path(text).expanduser().resolve()
        self._base = text.partition("?")[0].rstrip("/")
        self.origin = origin_of(text)
        self.store = store
        self.as_of = as_of
        self._archiving = archiving
        self._mirror_of = mirror_of
        self._fresh = fresh
        self.offline = offline or as_of is not None
        self.inputs: dict[str, str] = {}
        """The hash of every file read."""
        self.edits: dict[str, str] = {}
        """Files that should be written once, but changed or vanished."""
        self.unreadable: dict[str, str] = {}
        """Files that an audit went on without, though they are not known to be absent, and why."""
        self.copies: dict[str, bytes] | None = None
        """If set, it collects the bytes of every file read."""
        if self.folder and not self.folder.is_dir() and not self.replaying:
            raise SourceError(f"{public_name(text)}: no such folder; give --source a folder or an http(s) URL")

    @cached_property
    def replaying(self) -> bool:
        """Whether the store stands in for the source. Offline, a folder that was never archived is read as it is."""
        return self.offline and (self.folder is None or bool(self.archived_links()))

    @property
    def is_over_http(self) -> bool:
        return self.folder is None and not self.offline

    def afresh(self) -> "Site":
        """The same source with nothing read yet, which fetches every file past any cache."""
        return Site(self._base, self.store, mirror_of=self._mirror_of, fresh=True)

    @cached_property
    def http(self) -> "Http":
        from replay.sources.http import Http, is_local

        return Http(allow_local=self.folder is not None or is_local(self._base))

    def relative(self, link: str) -> str:
        """A link to this site, or to the site that it mirrors, as a site path."""
        for base in (self._base if self.folder is None else None, self._mirror_of):
            if base and link.startswith(base + "/"):
                return link[len(base) :]
        return link

    def nearest(self, link: str | None, usual: str) -> str:
        """A folder's own copy at the usual path is preferred to a link that leads elsewhere."""
        is_elsewhere = link and self.folder and is_url(self.relative(link))
        return usual if not link or (is_elsewhere and Path(self.locate(usual)).is_file()) else link

    def name(self, link: str) -> str:
        link = self.relative(link)
        return without_query(link) if is_url(link) else "/" + "/".join(site_parts(link))

    def locate(self, link: str) -> Path | str:
        """A file of the user's folder, or a URL. A remote site can only ever lead to a URL."""
        link = self.relative(link)
        if is_url(link):
            return link
        parts = site_parts(link)
        if self.folder:
            return self.folder.joinpath(*parts)
        return "/".join([self._base, *map(quote, parts)]) + "".join(link.partition("?")[1:])

    def versions(self, link: str) -> list[Version]:
        """Oldest first: those that an export brought along, then those that our store saw."""
        versions = [*self._exported_versions.get(self.name(link), ()), *self._stored_versions(link)]
        return [version for version in versions if self.as_of is None or version.first_seen <= self.as_of]

    def _stored_versions(self, link: str) -> list[Version]:
        return self.store.history.versions(self._url(link))

    def _url(self, link: str) -> str:
        """The name under which the store keeps a link's history."""
        name = self.name(link)
        return name if is_url(name) else self.origin + name

    def archived_links(self) -> list[str]:
        return [url[len(self.origin) :] for url in self.store.history.urls() if url.startswith(self.origin + "/")]

    def stored(self, link: str, sha: str, limit: int = jsontext.MAX_DOCUMENT_BYTES) -> Fetched:
        """One of a link's versions."""
        return Fetched.parse(self.name(link), self.version_bytes(link, sha, limit), limit)

    def version_bytes(self, link: str, sha: str, limit: int = jsontext.MAX_DOCUMENT_BYTES) -> bytes:
        """Raises DamagedObjectError if the copy in the store, or in the export, no longer has its hash."""
        if self.replaying or self.store.has(sha) or self.name(link) not in self._exported_versions:
            return self.store.read(sha)
        kept = exported.version_link(sha)
        with suppress(NotFoundError):
            raw = self.fetch(kept, limit, sha=sha)
            if sha256(raw) == sha:
                return raw
        raise DamagedObjectError(f"{kept}, a version of {self.name(link)}, is damaged or gone; copy the export again")

    def read(
        self, link: str, *, rolling: bool = False, limit: int = jsontext.MAX_DOCUMENT_BYTES, sha: str | None = None
    ) -> Fetched:
        """One JSON file. A rolling file is rewritten as the run goes on; any other should never change.

        `sha` is the hash that was published for it. Such a file is a miner's, and is read as the publisher reads it.
        """
        raw = self.read_bytes(link, rolling=rolling, limit=limit, sha=sha)
        return Fetched.parse(self.name(link), raw, limit, last_key_wins=sha is not None)

    def read_bytes(
        self, link: str, *, rolling: bool = False, limit: int = jsontext.MAX_DOCUMENT_BYTES, sha: str | None = None
    ) -> bytes:
        """As `read`, unparsed. It serves for JSON Lines too."""
        name = self.name(link)
        if self.replaying and sha and self.store.has(sha):
            raw = self.store.read(sha)
        elif self.replaying or (self.offline and is_url(self.relative(link))):
            raw = self.recall(link, limit, newest=rolling or self.as_of is not None)
        else:
            try:
                raw = self.fetch(link, limit, rolling=rolling, sha=sha)
            except NotFoundError:
                if not any(version.sha256 for version in self.versions(link)):
                    raise
                raw = self.recall(link, limit, newest=True)
                self.edits[name] = f"{name} cannot be had from the source, so the archived copy was used"
        self._note_read(link, raw)
        if not rolling:
            self.note_edits(link)
        return raw

    def read_pinned(self, link: str, sha: str, limit: int) -> bytes:
        """A large file whose hash is published. Over HTTP, it is not downloaded again once the store has it."""
        if self.is_over_http and self.store.is_sound(sha):
            raw = self.store.read(sha)
            self._note_read(link, raw)
            return raw
        return self.read_bytes(link, limit=limit, sha=sha)

    @property
    def may_be_export(self) -> bool:
        """It has an archive.json, even a damaged one, or the server did not answer when last asked for it."""
        if self.export_marker is not None or exported.MARKER in self.unreadable:
            return True
        unanswered = self.store.history.versions(self.origin + _MARKER_UNANSWERED)
        return bool(unanswered and unanswered[-1].sha256)

    def was_served(self, link: str, raw: bytes) -> bool:
        """Whether these bytes are a server's own, so that it answers for them. A folder or an export is a copy."""
        if self.may_be_export:
            return exported.served(self.export_marker or {}).get(self.name(link)) == sha256(raw)
        return self.folder is None

    def unless_unreadable(self, link: str, read: Callable[[], T]) -> T | None:
        """None for a side file that is absent, and for one that is unreadable, which is noted."""
        try:
            return read()
        except NotFoundError:
            return None
        except ReplayError as error:
            self.unreadable[link] = str(error)
            return None

    def _note_read(self, link: str, raw: bytes) -> None:
        name = self.name(link)
        self.inputs[name] = sha256(raw)
        traffic.note_read(name, self.inputs[name], len(raw), is_signed=self.folder is None and "?" in link)
        if self.copies is not None:
            self.copies[name] = raw

    def keep(self, link: str, raw: bytes) -> None:
        """Record a part of a published file under a link of its own, if what is read from this source is recorded."""
        if self._archiving or self.is_over_http:
            self.store.history.record(self._url(link), self.store.put(raw))

    def fetch(self, link: str, limit: int, *, rolling: bool = False, sha: str | None = None) -> bytes:
        """What the source holds at a link now. A malformed file is recorded too, as evidence, but no error page is."""
        place = self.locate(link)
        recording = self._archiving or isinstance(place, str)
        try:
            if isinstance(place, str):
                raw = self._fetch_until_sure(link, place, limit, rolling=rolling, sha=sha)
            else:
                raw = _read_local(place, limit)
        except NotFoundError as error:
            traffic.note_absent(self.relative(link))
            # A refusal may only be a bad moment at the server, so it is no proof that a file was deleted.
            if recording and self._stored_versions(link) and not isinstance(error, RefusedError):
                self.store.history.record(self._url(link), None)
            raise
        if recording and not jsontext.is_error_page(raw):
            self.store.history.record(self._url(link), self.store.put(raw))
        return raw

    def glance(self, link: str, limit: int) -> bytes:
        """What the source holds at a link now, asked for once and not recorded. It only tells whether to `fetch`."""
        place = self.locate(link)
        if isinstance(place, str):
            return self.http.read(place, limit, fresh=self._fresh)
        return _read_local(place, limit)

    def size_of(self, link: str) -> int | None:
        """Without fetching the file. None if the server does not say. Raises NotFoundError if it is absent."""
        place = self.locate(link)
        if isinstance(place, str):
            return self.http.size(place)
        return _local_file(place).stat().st_size

    def _fetch_until_sure(self, link: str, url: str, limit: int, *, rolling: bool, sha: str | None) -> bytes:
        """Bytes count once they have the published hash, or have come twice in a row.

        So a fault of the network or of a cache is never blamed on the publisher, nor kept as its file.
        """
        seen = self._stored_versions(link)
        expected = sha or (seen[-1].sha256 if seen else None)
        for attempt in range(MAX_FETCHES):
            raw = self.http.read(url, limit, fresh=self._fresh or attempt > 0)
            if sha256(raw) in (sha, expected):
                return raw
            expected = sha256(raw)
        if rolling:  # It may hold the time, or newly signed links.
            return raw
        raise SourceError(f"{self.name(link)}: each download gave other bytes; check the network and try again")

    def recall(self, link: str, limit: int, *, newest: bool) -> bytes:
        """The first or the newest version that is JSON, or else the one furthest from it."""
        kept = [version.sha256 for version in self.versions(link) if version.sha256]
        if not kept:
            raise NotFoundError(f"{self.name(link)}: not in the store; run `replay archive` while online")
        *preferred, last = reversed(kept) if newest else kept
        for sha in preferred:
            raw = self.version_bytes(link, sha, limit)
            with suppress(InputError):
                jsontext.parse(raw, link, limit, last_key_wins=True)
                if not jsontext.is_error_page(raw):
                    return raw
        return self.version_bytes(link, last, limit)

    def note_edits(self, link: str) -> None:
        """Of a file that has just been read, and that should have stayed as it was first published."""
        name = self.name(link)
        used = self.inputs[name]
        versions = self.versions(link)
        was_edited = any(each.sha256 not in (used, None) for each in versions)
        has_vanished = bool(versions) and versions[-1].sha256 is None
        if name not in self.edits and (was_edited or has_vanished):
            seen = ", ".join(f"{(each.sha256 or 'gone')[:12]} at {moment(each.first_seen)}" for each in versions)
            self.edits[name] = f"{name} changed after it was published (seen as {seen}); this audit read {used[:12]}"

    @cached_property
    def export_marker(self) -> dict[str, Any] | None:
        """Its archive.json, if the source is an export."""
        if self.origin == self._mirror_of:
            return None
        try:
            if self.replaying:
                seen = [version.sha256 for version in self._stored_versions(exported.MARKER) if version.sha256]
                raw = self.store.read(seen[-1]) if seen else None
            else:
                raw = self._fetch_marker()
            data = None if raw is None else jsontext.parse(raw, exported.MARKER)
        except (InputError, DamagedObjectError) as error:
            self.unreadable[exported.MARKER] = str(error)
            return None
        except SourceError:  # Most sources are no export, and a server may say so in any way.
            return None
        return data if exported.is_marker(data) else None

    def _fetch_marker(self) -> bytes:
        try:
            raw = self.fetch(exported.MARKER, jsontext.MAX_DOCUMENT_BYTES, rolling=True)
        except SourceError as error:
            self._record_marker_reply(was_answered=not isinstance(error, UnansweredError))
            raise
        self._record_marker_reply(was_answered=True)
        return raw

    def _record_marker_reply(self, *, was_answered: bool) -> None:
        """So that an offline audit doubts what this one does."""
        if self.is_over_http:
            self.store.history.record(self.origin + _MARKER_UNANSWERED, None if was_answered else self.store.put(b""))

    @cached_property
    def _exported_versions(self) -> exported.Histories:
        try:
            return exported.histories(self.export_marker, "kept") if self.export_marker else {}
        except InputError as error:
            self.unreadable[exported.MARKER] = str(error)
            return {}


def _read_local(path: Path, limit: int) -> bytes:
    return jsontext.read_file(_local_file(path), limit)


def _local_file(path: Path) -> Path:
    for candidate in (path, path.with_name(path.name + ".gz")):
        if candidate.is_file():
            return candidate
    if path.exists():
        raise InputError(f"{path}: not a regular file; check the source folder")
    raise NotFoundError(f"{path}: not found")
