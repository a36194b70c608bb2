"""What an audit returns: its checks, what they cover, and the sections of its JSON."""

from dataclasses import dataclass, field
from typing import Any

from replay.trust import Check, Verdict, verdict_of

SCHEMA = "replay-report-v1"
HOLDS = " holds;"
"""How a scope says that its subject was borne out, before its caveat. A report that is no pass drops the word."""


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

    def __post_init__(self) -> None:
        # A scope is written before the last checks are added, and any of them can spoil the pass.
        if HOLDS in self.scope and self.exit_code:
            object.__setattr__(self, "scope", self.scope.replace(HOLDS, ";"))

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.checks, reproduced=self.reproduced)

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
            "checks": [check.to_dict() for check in self.checks],
            **self.sections,
            "not_checked": list(self.not_checked),
        }
