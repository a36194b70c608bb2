"""What an audit returns: checks, and the one rule that turns them into a verdict."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any, Literal

SCHEMA = "replay-report-v1"
EXIT_NO_REPORT = 2

Status = Literal["pass", "fail", "warn", "skipped"]


class Verdict(StrEnum):
    EXACT = "exact"
    CONSISTENT = "consistent"
    MISMATCH = "mismatch"
    INCONCLUSIVE = "inconclusive"

    @property
    def exit_code(self) -> int:
        return {Verdict.MISMATCH: 1, Verdict.INCONCLUSIVE: 3}.get(self, 0)


def worst_exit_code(codes: Iterable[int]) -> int:
    """Over several audits: a mismatch, then no report, then inconclusive."""
    return max(codes, key=[0, 3, EXIT_NO_REPORT, 1].index, default=0)


@dataclass(frozen=True)
class Check:
    id: str
    status: Status
    detail: str
    undecided: bool = False
    """The verdict cannot be a pass, because this check could not run or could not decide."""


@dataclass(frozen=True)
class Report:
    subject: str
    scope: str
    checks: tuple[Check, ...]
    summary: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()
    sections: dict[str, Any] = field(default_factory=dict)
    reproduced: bool = False
    """The replayed checkpoint has the published id."""

    @property
    def verdict(self) -> Verdict:
        statuses = {check.status for check in self.checks}
        if "fail" in statuses:
            return Verdict.MISMATCH
        if "pass" not in statuses or any(check.undecided for check in self.checks):
            return Verdict.INCONCLUSIVE
        return Verdict.EXACT if self.reproduced else Verdict.CONSISTENT

    @property
    def exit_code(self) -> int:
        return self.verdict.exit_code

    def check(self, check_id: str) -> Check:
        """The check with this id. Raises KeyError if the audit had none."""
        return {check.id: check for check in self.checks}[check_id]

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return {
            "schema": SCHEMA,
            "verdict": self.verdict.value,
            "subject": self.subject,
            "scope": self.scope,
            "summary": list(self.summary),
            "checks": [asdict(check) for check in self.checks],
            **self.sections,
            "not_checked": list(self.not_checked),
        }
