"""The user's choice of site, and of how far to trust and reach it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from replay.publishers.affine import real_run
from replay.publishers.affine.publisher import AffinePublisher
from replay.sources.site import Site
from replay.store.store import Store


@dataclass(frozen=True)
class Source:
    place: str | os.PathLike[str] | None = None
    authority: str | None = None
    offline: bool = False
    as_of: float | None = None

    @property
    def named(self) -> str | os.PathLike[str] | None:
        return self.place or os.environ.get("REPLAY_SOURCE") or None

    def open(self, *, archiving: bool = False, store: Store | None = None) -> AffinePublisher:
        site = Site(
            self.named or real_run.SOURCE,
            store or Store(),
            offline=self.offline,
            as_of=self.as_of,
            archiving=archiving,
            mirror_of=real_run.SOURCE,
        )
        return AffinePublisher(site, self.authority)

    def beside(self, file: Path) -> AffinePublisher | None:
        """For a file that the user gives: the source named, or else the site that it lies in. Never the default."""
        if self.named:
            return self.open()
        parents = file.resolve().parents
        if len(parents) > 2 and parents[1].name == "gate":
            return replace(self, place=parents[2]).open()
        is_at_the_top = file.name in ("gate.json", "k1.json") and (parents[0] / "k1" / "turns").is_dir()
        return replace(self, place=parents[0]).open() if is_at_the_top else None
