"""A look at the manifest and the listings, which tells cheaply whether anything has happened.

Nothing is validated or recorded here. The archive and the audits do both, once there is news.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from replay import jsontext
from replay.errors import InputError, NotFoundError, ReplayError, SourceError, UnansweredError
from replay.hashing import canonical, sha256
from replay.sources.site import Site
from replay.watch.protocol import Listings
from replay.wording import redact

DIGEST_LENGTH = 16
_TIME_SUFFIXES = ("_at", "_at_cr")


class OutageError(SourceError):
    """Not even the manifest can be read."""


def short_digest(value: Any) -> str:
    """A link that was only signed anew leaves it as it was."""
    return sha256(redact(canonical(value).decode()))[:DIGEST_LENGTH]


def read_manifest(site: Site, links: Sequence[str]) -> tuple[str, Any]:
    """The first of these links that is there, and its content. Raises OutageError if there is none."""
    for link in links:
        try:
            return link, _read(site, link)
        except NotFoundError:
            continue
        except ReplayError as error:
            raise OutageError(str(error)) from None
    raise OutageError(f"{site.origin}: {links[0]} is not there, or is refused; check --source, or try again later")


def _read(site: Site, link: str) -> Any:
    """Bytes that are malformed may be a file in the middle of being written, so they are asked for twice."""
    try:
        return _parse(site.glance(link, jsontext.MAX_DOCUMENT_BYTES), link)
    except InputError:
        return _parse(site.fetch(link, jsontext.MAX_DOCUMENT_BYTES, rolling=True), link)


def _parse(raw: bytes, link: str) -> Any:
    data = jsontext.parse(raw, link)
    if jsontext.is_error_page(raw):
        raise InputError(f"{link}: holds an error message, not the file; copy it again")
    return data


@dataclass
class Survey:
    listings: dict[str, Any] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    """Why each listing that should be there could not be read."""
    is_partial: bool = False
    """One of them may be there all the same, and may leave any audit undecided."""

    def add(self, site: Site, link: str, *, is_expected: bool) -> None:
        """A site may lack any listing, and may say so in any way. One that it has had is expected."""
        try:
            self.listings[link] = _read(site, link)
        except NotFoundError as error:
            if is_expected:
                self.faults[link] = f"{error}, though it was there before"
        except ReplayError as error:
            if is_expected or isinstance(error, UnansweredError | InputError):
                self.faults[link] = str(error)
                self.is_partial = True

    def fingerprint(self, restless_keys: Collection[str]) -> str:
        return short_digest({link: _steady(data, restless_keys) for link, data in self.listings.items()})


def _steady(data: Any, restless_keys: Collection[str]) -> Any:
    if not isinstance(data, dict):
        return data
    return {key: value for key, value in data.items() if key not in restless_keys and not key.endswith(_TIME_SUFFIXES)}


def objects_in(listings: Listings, link: str, key: str) -> Iterator[dict[str, Any]]:
    """The objects in one list of a listing. Anything of another shape is left for the audits to name."""
    data = listings.get(link)
    members = data.get(key) if isinstance(data, dict) else None
    if isinstance(members, list):
        yield from (member for member in members if isinstance(member, dict))
