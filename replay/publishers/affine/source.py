"""The user's choice of site, and of how far to trust and reach it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from replay.errors import ReplayError
from replay.publishers.affine import real_run
from replay.publishers.affine.publisher import AffinePublisher
from replay.report import Report
from replay.sources.links import is_url
from replay.sources.site import Site
from replay.store.store import Store
from replay.trust import accuses, unconfirmed


@dataclass(frozen=True)
class Source:
    """The options that every command shares. Nothing is read until it is opened."""

    place: str | os.PathLike[str] | None = None
    """A URL or a folder."""
    authority: str | None = None
    """The public key to pin, in hex."""
    offline: bool = False
    as_of: float | None = None
    """Read the store as it stood at this Unix time."""
    fresh: bool = False
    """Fetch every file past any cache."""

    @property
    def named(self) -> str | os.PathLike[str] | None:
        """The place that the user chose, by flag or by REPLAY_SOURCE, if any."""
        return self.place or os.environ.get("REPLAY_SOURCE") or None

    def open(self, *, archiving: bool = False, store: Store | None = None) -> AffinePublisher:
        """The publisher at that place, or at the live site. `archiving` records even a folder's files."""
        site = Site(
            self.named or real_run.SOURCE,
            store or Store(),
            offline=self.offline,
            as_of=self.as_of,
            archiving=archiving,
            mirror_of=real_run.SOURCE,
            fresh=self.fresh,
        )
        return AffinePublisher(site, self.authority)

    def judge(self, audit: Callable[["Source"], Report]) -> Report:
        """Run an audit of this source's documents. A mismatch over HTTP is judged anew, on files fetched again."""
        report = audit(self)
        url = report.sections.get("source", {}).get("url", "")
        if not accuses(report.checks) or self.offline or self.as_of is not None or not is_url(url):
            return report
        try:
            return audit(replace(self, fresh=True))
        except ReplayError as error:
            return replace(report, checks=tuple(unconfirmed(report.checks, error)))

    def beside(self, file: Path) -> AffinePublisher | None:
        """The publisher for a file that the user gives.

        That is the source named, or else the site that the file lies in. It is never the default.
        """
        if self.named:
            return self.open()
        folder = _site_folder_of(file)
        if folder is None:
            return None
        return replace(self, place=folder).open()


def _site_folder_of(file: Path) -> Path | None:
    """The site of a file at SITE/gate/*/, or of a ledger at its top."""
    parents = file.resolve().parents
    if len(parents) > 2 and parents[1].name == "gate":
        return parents[2]
    if file.name in ("gate.json", "k1.json") and (parents[0] / "k1" / "turns").is_dir():
        return parents[0]
    return None
