"""What the commands ask of a protocol that a site may run. Each method imports its audit when it is called."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from replay.errors import InputError
from replay.progress import Progress
from replay.publishers.source import SiteChoice
from replay.report import Report

if TYPE_CHECKING:
    from replay.archive.protocol import Archivable
    from replay.audit.fixtures import Copier
    from replay.audit.options import Options
    from replay.audit.preview.proposal import Proposal
    from replay.audit.step import AnyEvidence, PublishedStep
    from replay.publishers.submission import Submission
    from replay.store.store import Store
    from replay.watch.protocol import Watched


@dataclass(frozen=True)
class Request:
    """The flags that only some protocols take, each under its own name."""

    block_hash: Sequence[str] = ()
    hotkey: str | None = None
    uid: int | None = None
    params: Path | None = None
    tasks: Path | None = None
    head: str | None = None
    sample: int | None = None
    seed: int | None = None
    threads: int | None = None
    timeout: float | None = None

    def allow_only(self, noun: str, *names: str) -> None:
        """Raises InputError for any other flag that was given."""
        for each in fields(self):
            if each.name not in names and getattr(self, each.name) not in (None, (), []):
                raise InputError(
                    f"--{each.name.replace('_', '-')} does not apply to a {noun}; leave it out, or check --source"
                )


class SiteProtocol(Protocol):
    name: str
    """What it calls its steps."""

    # Telling the protocols apart.

    def is_run_by(self, manifest: Any) -> bool:
        """Whether a site with this mining.json runs it now."""

    def names(self, target: str) -> bool:
        """Whether the user's text can only be one of its steps."""

    def owns(self, data: Any) -> bool:
        """Whether a file that the user gives, or a fixture.json, is one of its own."""

    def has_step(self, choice: SiteChoice, target: str) -> bool:
        """Whether the source has a step of it by this number."""

    def has_history(self, choice: SiteChoice) -> bool:
        """Whether the source, or its archive, has any step of it."""

    # Auditing.

    def audit_gate(self, choice: SiteChoice, target: str, request: Request) -> Report: ...

    def audit_ledger(self, choice: SiteChoice, file: Path | None, request: Request, progress: Progress) -> Report: ...

    def audit_grades(self, choice: SiteChoice, target: str, request: Request, progress: Progress) -> Report: ...

    def describe(
        self, choice: SiteChoice, target: str, options: "Options", request: Request, progress: Progress
    ) -> "PublishedStep[AnyEvidence]": ...

    def propose(
        self,
        choice: SiteChoice,
        file: "Submission",
        at: str | None,
        options: "Options",
        request: Request,
        progress: Progress,
    ) -> "Proposal":
        """A batch that is not yet submitted, under today's rules or those of the step named."""

    # Keeping.

    def archive(self) -> Callable[[SiteChoice], "Archivable"]:
        """Opens the site for one visit, or offline for an export. The visits of one opener share a memory."""

    def watched(self, choice: SiteChoice) -> "Watched":
        """The site as `replay watch` sees it, for one visit."""

    def copier(
        self, choice: SiteChoice, target: str, options: "Options", request: Request, progress: Progress
    ) -> "Copier": ...

    def read_fixture(
        self, folder: Path, stated: Mapping[str, Any], options: "Options", store: "Store"
    ) -> "PublishedStep[AnyEvidence]": ...
