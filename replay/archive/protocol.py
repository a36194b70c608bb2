"""What an archive asks of a publisher.

The publisher knows which files and checkpoints exist and how they refer to each other. The archive
knows how to keep them, how to tell that one was edited, and how to write them out safely.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Protocol

from replay.archive.crawl import Crawl
from replay.archive.mirror import Mirror
from replay.archive.saver import CheckpointSaver
from replay.report import Report
from replay.sources.site import Site
from replay.trust import Check


class Archivable(Protocol):
    """One publisher's site, opened for one visit or one export.

    The methods of each are called in the order in which they stand here. A publisher that wants
    to skip work on a watch's later visits keeps its own notes between them.
    """

    @property
    def site(self) -> Site:
        """Opened with `archiving` for a visit, and offline for an export."""

    def is_rolling(self, link: str) -> bool:
        """Whether the file is rewritten as the run goes on. A change to any other is an edit."""

    def may_vanish(self, link: str) -> bool:
        """Whether the file is taken down in the ordinary course of the run."""

    # A visit.

    def save_files(self, crawl: Crawl) -> None:
        """Pass the crawl every link that the site has now. Raise NotFoundError if it is no such site."""

    def save_checkpoints(self, saver: CheckpointSaver) -> list[Check]:
        """Pass the saver all weights on offer, and return the publisher's own checks."""

    def with_source(self, report: Report) -> Report:
        """The report, with what it should say of the site and of who signs for it."""

    # An export.

    def export_before_files(self, mirror: Mirror) -> Collection[str]:
        """Write the versions that the publisher picks itself. Return the links to leave alone."""

    def checkpoint_ids(self) -> Collection[str]:
        """The checkpoints that the archived files name, whether or not the store has them."""

    def export_companions(self, mirror: Mirror, checkpoint_id: str) -> Mapping[Path, str]:
        """List the stored weights that go with a checkpoint. Return each file's place and hash."""
