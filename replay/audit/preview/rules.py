"""Rules of admission. A rule is a function that yields every way in which a batch breaks it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from replay.findings import Findings, check
from replay.trust import ACCUSING, Basis, Check, accuses


@dataclass(frozen=True)
class Violation:
    where: str
    """The field at fault, or nothing if it is the batch as a whole."""
    complaint: str
    basis: Basis = Basis.RECORD
    involves: Sequence[str] = ()
    """The rollouts that break a rule together."""

    @property
    def text(self) -> str:
        return f"{self.where} {self.complaint}".lstrip()

    @property
    def refuses(self) -> bool:
        return self.basis in ACCUSING

    def doubted(self, doubt: str | None) -> "Violation":
        """The same, given that it rests on something uncertain, if it does."""
        if doubt is None or not self.refuses:
            return self
        return replace(self, complaint=f"{self.complaint} ({doubt})", basis=Basis.INFERENCE)


Rule = Callable[[], Iterable[Violation]]


@dataclass(frozen=True)
class Ruling:
    """One rule's check, with all that it found. The check's own detail names only the first few."""

    check: Check
    violations: Sequence[Violation]


def apply_rule(check_id: str, holds: str, rule: Rule, doubt: str | None = None) -> Ruling:
    """`holds` is the detail of a pass. What a rule yields before it finds that it cannot go on still counts."""
    violations: list[Violation] = []

    def run(found: Findings) -> str:
        for violation in rule():
            violations.append(violation.doubted(doubt))
            found.note(violations[-1].basis, violations[-1].text)
        return holds

    return Ruling(check(check_id)(run)(), violations)


def is_admitted(rulings: Sequence[Ruling]) -> bool | None:
    """None if no rule is surely broken, but one could not be tested or decided."""
    checks = [ruling.check for ruling in rulings]
    if accuses(checks):
        return False
    return None if any(each.undecided for each in checks) else True
