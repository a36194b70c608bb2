"""The user's choice of site, opened as one that runs the first protocol."""

from dataclasses import asdict, replace
from pathlib import Path

from replay.publishers.affine.publisher import AffinePublisher
from replay.publishers.source import SiteChoice
from replay.store.store import Store


class Source(SiteChoice):
    @classmethod
    def of(cls, choice: SiteChoice) -> "Source":
        return cls(**asdict(choice))

    def open(self, *, archiving: bool = False, store: Store | None = None) -> AffinePublisher:
        """The publisher at that place, or at the live site."""
        return AffinePublisher(self.site(archiving=archiving, store=store), self.authority)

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
