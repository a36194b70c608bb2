"""A crawl: one pass over a site's JSON files, which saves each link once and notes what went wrong.

Reading a file from an archiving `Site` is what records it, so saving a link is fetching it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from replay import jsontext
from replay.errors import NotFoundError, RefusedError, ReplayError
from replay.findings import Findings, check
from replay.hashing import sha256
from replay.progress import Progress
from replay.sources.site import Site
from replay.trust import Basis
from replay.wording import count


@dataclass
class Crawl:
    """The links tried on one visit, and how they answered."""

    site: Site
    progress: Progress
    is_rolling: Callable[[str], bool]
    may_vanish: Callable[[str], bool]
    settled: set[str] = field(default_factory=set)
    """Links that need no new look on this visit."""
    visited: set[str] = field(default_factory=set)
    faults: list[str] = field(default_factory=list)
    """Files that may exist but could not be saved."""
    oddities: list[str] = field(default_factory=list)
    """Files that the site promises and does not have."""

    def save(
        self, link: str, limit: int = jsontext.MAX_DOCUMENT_BYTES, *, listed: bool = False, sha: str | None = None
    ) -> None:
        """Fetch a link, unless it is settled or was already tried. `sha` is the hash that was published for it.

        Many links are only guesses, and their absence says nothing. One that the site lists, or
        once served, should answer.
        """
        try:
            name = self.site.name(link)
            if name not in self.visited and name not in self.settled:
                self.visited.add(name)
                raw = self.site.fetch(link, limit, rolling=self.is_rolling(name), sha=sha)
                if not name.endswith(jsontext.LINES_SUFFIXES) and sha256(raw) != sha:
                    jsontext.parse(raw, name, limit, last_key_wins=True)
        except NotFoundError as error:
            should_stay = self.site.versions(link) and not self.may_vanish(self.site.name(link))
            if isinstance(error, RefusedError) and (listed or should_stay):
                self.faults.append(str(error))
            elif listed and not self.site.versions(link):
                self.oddities.append(f"{self.site.name(link)} is listed, but not there")
        except ReplayError as error:
            self.faults.append(str(error))

    def save_pinned(self, link: str, sha: str, limit: int, *, listed: bool = False) -> None:
        """As `save`, for a large file. Once the bytes with its published hash are kept, it is never fetched again."""
        if any(version.sha256 == sha for version in self.site.versions(link)) and self.site.store.has(sha):
            self.settled.add(self.site.name(link))
            return
        self.save(link, limit, listed=listed, sha=sha)
        if self.site.versions(link) and not self.site.store.has(sha):
            self.oddities.append(f"no copy of {self.site.name(link)} has its published hash")


@check("archive.files")
def check_files(found: Findings, crawl: Crawl) -> str:
    """Every file that the crawl should have found was saved."""
    found.note(Basis.UNREAD, *crawl.faults)
    found.note(Basis.ODDITY, *crawl.oddities)
    return f"{count(len(crawl.visited), 'link')} were tried, and every file behind one is saved"
