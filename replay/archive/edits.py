"""Edits: files that should have been written once, but that the store saw change or vanish."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from replay.archive.protocol import Archivable
from replay.store.history import Version
from replay.trust import Basis, Check, Finding, conclude
from replay.wording import moment


@dataclass(frozen=True)
class Edits:
    """Each edited link, with a sentence on what became of it."""

    changed: dict[str, str] = field(default_factory=dict)
    vanished: dict[str, str] = field(default_factory=dict)

    @property
    def links(self) -> list[str]:
        return [*self.changed, *self.vanished]

    def warnings(self) -> list[Check]:
        """One check for each edited file."""
        texts = {"archive.changed": self.changed.values(), "archive.vanished": self.vanished.values()}
        return [
            conclude(check_id, [Finding(Basis.ODDITY, text)], proved="", advice=True)
            for check_id in texts
            for text in texts[check_id]
        ]


def distinct_hashes(versions: Iterable[Version]) -> list[str]:
    """Each content that a file has had, in the order in which they first appeared."""
    return list(dict.fromkeys(version.sha256 for version in versions if version.sha256))


def find_edits(publisher: Archivable, links: Iterable[str]) -> Edits:
    """Read from the store's whole history of these links, so an old edit is found again."""
    edits = Edits()
    for link in links:
        versions = publisher.site.versions(link)
        hashes = distinct_hashes(versions)
        latest = versions[-1]
        if latest.sha256 is None and not publisher.may_vanish(link):
            when = moment(latest.first_seen)
            edits.vanished[link] = f"{link} vanished by {when}; the archive keeps it"
        elif len(hashes) > 1 and not publisher.is_rolling(link):
            change = f"from {hashes[0][:12]} to {hashes[-1][:12]} by {moment(latest.first_seen)}"
            edits.changed[link] = f"{link} changed {change}; the archive keeps every version"
    return edits
