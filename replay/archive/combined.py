"""One site that holds the files of several protocols, as one does after a change of protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from replay.archive.crawl import Crawl
from replay.archive.mirror import Mirror
from replay.archive.protocol import Archivable
from replay.archive.saver import CheckpointSaver
from replay.report import Report
from replay.sources.site import Site
from replay.trust import Check


@dataclass(frozen=True)
class Combined:
    """Implements `Archivable`. The present protocol comes last, and speaks for the site."""

    parts: Sequence[Archivable]

    @property
    def site(self) -> Site:
        return self.parts[-1].site

    def is_rolling(self, link: str) -> bool:
        """Each part takes a link that it does not know for a rolling one."""
        return all(part.is_rolling(link) for part in self.parts)

    def may_vanish(self, link: str) -> bool:
        return any(part.may_vanish(link) for part in self.parts)

    def save_files(self, crawl: Crawl) -> None:
        for part in self.parts:
            part.save_files(crawl)

    def save_checkpoints(self, saver: CheckpointSaver) -> list[Check]:
        return [result for part in self.parts for result in part.save_checkpoints(saver)]

    def with_source(self, report: Report) -> Report:
        return self.parts[-1].with_source(report)

    def export_before_files(self, mirror: Mirror) -> set[str]:
        return {link for part in self.parts for link in part.export_before_files(mirror)}

    def checkpoint_ids(self) -> set[str]:
        return {each for part in self.parts for each in part.checkpoint_ids()}

    def export_companions(self, mirror: Mirror, checkpoint_id: str) -> Mapping[Path, str]:
        return {path: sha for part in self.parts for path, sha in part.export_companions(mirror, checkpoint_id).items()}
