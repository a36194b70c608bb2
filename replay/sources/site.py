"""A publisher's files, from a URL, a folder or what the store has seen of either."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from replay import jsontext
from replay.errors import InputError, NotFoundError, RefusedError, SourceError
from replay.hashing import sha256
from replay.sources.links import is_url, public_name, site_parts, without_query
from replay.store.history import Version
from replay.store.store import Store
from replay.wording import moment

if TYPE_CHECKING:
    from replay.sources.http import Http


@dataclass(frozen=True)
class Fetched:
    name: str
    raw: bytes
    data: Any

    @classmethod
    def parse(cls, name: str, raw: bytes, limit: int = jsontext.MAX_DOCUMENT_BYTES) -> "Fetched":
        return cls(name, raw, jsontext.parse(raw, name, limit))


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
    ) -> None:
        text = os.fspath(source).strip()
        self.folder = None if is_url(text) else Path(text).expanduser().resolve()
        self._base = text.partition("?")[0].rstrip("/")
        self.origin = self.folder.as_uri() if self.folder else without_query(self._base)
        self.store, self.as_of, self._archiving, self._mirror_of = store, as_of, archiving, mirror_of
        self.offline = offline or as_of is not None
        self.inputs: dict[str, str] = {}
        """The hash of every file read."""
        self.edits: dict[str, str] = {}
        """Files that should be written once, but changed or vanished."""
        self.copies: dict[str, bytes] | None = None
        """If set, it collects the bytes of every file read."""
        if self.folder and not self.folder.is_dir() and not self.replaying:
            raise SourceError(f"{public_name(text)}: no such folder; give --source a folder or an http(s) URL")

    @cached_property
    def replaying(self) -> bool:
        """Whether the store stands in for the source. Offline, a folder that was never archived is read as it is."""
        return self.offline and (self.folder is None or bool(self.archived_links()))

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
        name = self.name(link)
        versions = self.store.history.versions(name if is_url(name) else self.origin + name)
        return [version for version in versions if self.as_of is None or version.first_seen <= self.as_of]

    def archived_links(self) -> list[str]:
        return [url[len(self.origin) :] for url, _ in self.store.history if url.startswith(self.origin + "/")]

    def stored(self, link: str, sha: str, limit: int = jsontext.MAX_DOCUMENT_BYTES) -> Fetched:
        return Fetched.parse(self.name(link), self.store.read(sha), limit)

    def read(self, link: str, *, rolling: bool = False, limit: int = jsontext.MAX_DOCUMENT_BYTES) -> Fetched:
        """One JSON file. A rolling file is rewritten as the run goes on; any other should never change."""
        if self.replaying or (self.offline and is_url(self.relative(link))):
            fetched = self._recall(link, limit, newest=rolling or self.as_of is not None)
        else:
            try:
                fetched = self.read_live(link, limit)
            except NotFoundError:
                if not any(version.sha256 for version in self.versions(link)):
                    raise
                fetched = self._recall(link, limit, newest=True)
                self.edits[fetched.name] = (
                    f"{fetched.name} cannot be had from the source, so the archived copy was used"
                )
        self.noted(fetched)
        if not rolling:
            self._note_edits(link, fetched.name)
        return fetched

    def noted(self, fetched: Fetched) -> Fetched:
        self.inputs[fetched.name] = sha256(fetched.raw)
        if self.copies is not None:
            self.copies[fetched.name] = fetched.raw
        return fetched

    def read_live(self, link: str, limit: int = jsontext.MAX_DOCUMENT_BYTES) -> Fetched:
        name, place = self.name(link), self.locate(link)
        recording = self._archiving or isinstance(place, str)
        url = name if is_url(name) else self.origin + name
        try:
            raw = self.http.read(place, limit) if isinstance(place, str) else _read_local(place, limit)
        except NotFoundError as error:
            # A refusal may only be a bad moment at the server, so it is no proof that a file was deleted.
            if recording and self.versions(link) and not isinstance(error, RefusedError):
                self.store.history.record(url, None)
            raise
        # A file that is malformed is evidence too, but an error page is not the file.
        if recording and raw.strip() and not jsontext.looks_like_html(raw):
            self.store.history.record(url, self.store.put(raw))
        return Fetched.parse(name, raw, limit)

    def _recall(self, link: str, limit: int, *, newest: bool) -> Fetched:
        kept = [version.sha256 for version in self.versions(link) if version.sha256]
        if not kept:
            raise NotFoundError(f"{self.name(link)}: not in the store; run `replay archive` while online")
        *preferred, last = reversed(kept) if newest else kept
        for sha in preferred:
            with suppress(InputError):
                return self.stored(link, sha, limit)
        return self.stored(link, last, limit)

    def _note_edits(self, link: str, name: str) -> None:
        used = self.inputs[name]
        versions = self.versions(link)
        if name not in self.edits and (
            any(each.sha256 not in (used, None) for each in versions) or (versions and not versions[-1].sha256)
        ):
            seen = ", ".join(f"{(each.sha256 or 'gone')[:12]} at {moment(each.first_seen)}" for each in versions)
            self.edits[name] = f"{name} changed after it was published (seen as {seen}); this audit read {used[:12]}"


def _read_local(path: Path, limit: int) -> bytes:
    for candidate in (path, path.with_name(path.name + ".gz")):
        if candidate.is_file():
            return jsontext.read_file(candidate, limit)
    if path.exists():
        raise InputError(f"{path}: not a regular file; check the source folder")
    raise NotFoundError(f"{path}: not found")
