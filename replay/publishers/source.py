"""The user's choice of site, and of how far to trust and reach it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from replay.errors import ReplayError
from replay.report import Report
from replay.sources.links import is_url
from replay.sources.site import Site
from replay.store.store import Store
from replay.trust import accuses, unconfirmed

LIVE_SITE = "https://affine.io"
MANIFESTS = ("/mining.json", "/public/mining.json")
"""Where a site says what it runs. The second is tried if the first is absent."""
LORA_SCHEMA = "sn120-v2-public-1"
"""What a manifest of the LoRA protocol calls itself."""


@dataclass(frozen=True)
class SiteChoice:
    """The options that every command shares, whatever the site's protocol. Nothing is read until it is opened."""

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

    def site(self, *, archiving: bool = False, store: Store | None = None) -> Site:
        """The files at that place, or at the live site. `archiving` records even a folder's."""
        return Site(
            self.named or LIVE_SITE,
            store or Store(),
            offline=self.offline,
            as_of=self.as_of,
            archiving=archiving,
            mirror_of=LIVE_SITE,
            fresh=self.fresh,
        )

    def judge(self, audit: Callable[[Self], Report]) -> Report:
        """Run an audit of this source's documents. A mismatch over HTTP is judged anew, on files fetched again."""
        report = audit(self)
        url = report.sections.get("source", {}).get("url", "")
        if not accuses(report.checks) or self.offline or self.as_of is not None or not is_url(url):
            return report
        try:
            return audit(replace(self, fresh=True))
        except ReplayError as error:
            return replace(report, checks=tuple(unconfirmed(report.checks, error)))
