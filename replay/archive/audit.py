"""A visit: save the files and checkpoints on offer now, and report what changed or vanished.

`replay archive` makes one visit, and `--watch` makes many with the same `Archiver`.
"""

from dataclasses import dataclass, field

from replay import jsontext
from replay.archive.crawl import Crawl, check_files
from replay.archive.edits import distinct_hashes, find_edits
from replay.archive.protocol import Archivable
from replay.archive.saver import CheckpointSaver
from replay.progress import Progress
from replay.report import Report
from replay.sources import exported
from replay.sources.site import Site
from replay.trust import accuses
from replay.wording import count

RECHECKS = 64
"""While watching, files that should never change are fetched again in turn, this many on each visit."""
SCOPE = "saving the files and hashing the checkpoints; nothing was audited"


@dataclass
class Archiver:
    """Visits one site, once or many times. The first visit fetches every known file again."""

    progress: Progress
    rechecks: bool = True
    """False for a caller that looks for edits itself, and wants only what is new."""
    saves_weights: bool = True
    names_store: bool = True
    """False for a report that will be published."""
    has_news: bool = False
    """Whether the last visit was the first, or saved or found something."""
    _visits: int = 0
    _sound: set[str] = field(default_factory=set)
    _rechecked_on: dict[str, int] = field(default_factory=dict)
    """The visit on which each file last had its turn, whether or not it was then fetched."""

    def visit(self, publisher: Archivable) -> Report:
        """Save what the site has now. Each visit needs a newly opened publisher, with nothing cached."""
        site = publisher.site
        before = _version_counts(site)
        crawl = self._crawl(publisher, list(before))
        saver = CheckpointSaver(site.store, self.progress, self._sound, reads_back=self.rechecks)
        checks = [check_files(crawl)]
        if self.saves_weights:
            checks += publisher.save_checkpoints(saver)

        after = _version_counts(site)
        edits = find_edits(publisher, after)
        new = sorted(link for link in after if link not in before)
        newly_edited = sorted(link for link in edits.links if after[link] != before.get(link))
        is_troubled = accuses(checks) or any(each.undecided for each in checks)
        self.has_news = self._visits == 1 or is_troubled or bool(saver.saved or new or newly_edited)

        section = {
            "files": len(after),
            "new": new,
            "changed": sorted(edits.changed),
            "vanished": sorted(edits.vanished),
            "newly_edited": newly_edited,
            "checkpoints_saved": saver.saved,
        }
        where = f", in {site.store.root}" if self.names_store else ""
        summary = (
            f"{count(len(after), 'file')} are archived, {len(new):,} of them new; "
            f"{count(len(saver.saved), 'set')} of weights saved now{where}."
        )
        report = Report(
            subject=f"archive of {site.origin}",
            scope=SCOPE,
            checks=(*checks, *edits.warnings()),
            summary=(summary,),
            sections={"archive": section},
        )
        # The report already warns of each edit, and the source's notes would repeat them.
        site.edits.clear()
        return publisher.with_source(report)

    def _crawl(self, publisher: Archivable, known_links: list[str]) -> Crawl:
        """Save every file that the site lists, then look again at those that it once had."""
        site = publisher.site
        settled = self._not_due(publisher, known_links)
        self._visits += 1
        crawl = Crawl(site, self.progress, publisher.is_rolling, publisher.may_vanish, settled)
        publisher.save_files(crawl)
        _save_exported_versions(crawl)
        for link in site.archived_links():
            if not publisher.is_rolling(link):
                crawl.save(link, jsontext.MAX_BATCH_BYTES)
        return crawl

    def _not_due(self, publisher: Archivable, links: list[str]) -> set[str]:
        """The files that should never change, less those whose turn it is to be rechecked."""
        fixed = [link for link in links if not publisher.is_rolling(link)]
        if not self.rechecks:
            return set(fixed)
        if not self._visits:
            return set()
        fixed.sort(key=lambda link: (self._rechecked_on.get(link, 0), publisher.site.versions(link)[-1].last_seen))
        self._rechecked_on |= dict.fromkeys(fixed[:RECHECKS], self._visits)
        return set(fixed[RECHECKS:])


def _save_exported_versions(crawl: Crawl) -> None:
    """If the source is itself an export, its history is evidence too."""
    marker = crawl.site.export_marker
    if marker is None or exported.MARKER in crawl.site.unreadable:
        return
    for versions in exported.histories(marker, "kept").values():
        for sha in distinct_hashes(versions):
            if not crawl.site.store.has(sha):
                crawl.save(exported.version_link(sha), jsontext.MAX_BATCH_BYTES, listed=True, sha=sha)


def _version_counts(site: Site) -> dict[str, int]:
    return {link: len(site.versions(link)) for link in site.archived_links()}
