"""When to accuse, doubt or excuse. A check says what it found and on what basis; only this module says what follows.

1. Be sure of the bytes. A mismatch over HTTP stands only if it is found again in files fetched past any cache. An
   error page is neither a file nor its absence. Damage in the user's own copy is the copy's fault.
2. Records accuse; summaries mostly warn. Records are signed envelopes, batches, turn and round files, reveals and
   weights. Summaries are indexes, ledgers and manifests, and accuse only on an outcome.
3. An excuse must be earned. It holds only while no file speaks against it.
4. A pass needs a check that looked at something and could have failed. Advice never counts.
5. Unreadable is not absent. It leaves the checks that need it undecided: it never accuses, never buys a pass, and
   never erases or softens a fault that it cannot affect.
6. The same evidence gives the same verdict, wherever it is read from.
7. Between noise and proof lies `inconclusive`.
8. Exit 1 means `mismatch` and nothing else.

docs/trust.md gives each rule's consequences.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, StrEnum, auto
from typing import Literal

from replay.errors import NotFoundError, ReplayError
from replay.wording import count, join_truncated, redact

Status = Literal["pass", "fail", "warn", "skipped"]

EXIT_NO_REPORT = 2
FINDINGS_SHOWN = 4


class Basis(Enum):
    """What a finding rests on."""

    RECORD = auto()
    """A record contradicts itself, another record or our recomputation."""
    OUTCOME = auto()
    """A summary contradicts the rest on the decision, the commitment, the head, the candidate, the miner, the pay, or
    a recipe value that it announces for that very step."""
    SUMMARY = auto()
    """A summary differs on anything else: rounding, filled-in defaults, values that lag, counts and windows."""
    ODDITY = auto()
    """Worth knowing, and against no rule."""
    INFERENCE = auto()
    """It is wrong only if something that we inferred, or that the user assumed, is right."""
    NOISE = auto()
    """It is more than noise explains, and less than proof."""
    UNEXPLAINED = auto()
    """It has an honest explanation, or an excuse, that the files do not bear out."""
    UNREAD = auto()
    """Something that the check needs is missing, malformed or could not be fetched."""
    ABSENT = auto()
    """A whole file that the check needs is not published, or no longer is, and the site said so plainly."""
    COPY = auto()
    """The user's own copy of a file is damaged, which says nothing of the publisher's."""


ACCUSING = (Basis.RECORD, Basis.OUTCOME)
DOUBTING = (Basis.INFERENCE, Basis.NOISE, Basis.UNEXPLAINED)
BLOCKING = (Basis.UNREAD, Basis.ABSENT, Basis.COPY)
WARNING = (Basis.SUMMARY, Basis.ODDITY)


@dataclass(frozen=True)
class Finding:
    basis: Basis
    text: str
    gist: str | None = None
    """What is wrong, if the text also quotes things that change while that stays the same."""


@dataclass(frozen=True)
class Check:
    id: str
    status: Status
    detail: str
    undecided: bool = False
    """The verdict cannot be a pass, because this check could not run or could not decide."""
    advice: bool = False
    """It cannot fail, so its passing is no ground for a verdict."""
    ran_through: bool = False
    """It looked at all that there is for it. If it then only warned, it is as good a ground as a pass."""
    lacks_file: bool = False
    """It is undecided only because a file is absent. Nothing that the site did publish is in doubt."""
    complaints: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """All that a failed check found, of which `detail` shows the first few. It is not in the JSON."""

    def to_dict(self) -> dict[str, object]:
        """As a report's JSON lists it."""
        return {key: value for key, value in vars(self).items() if key != "complaints"}

    @property
    def is_ground_for_pass(self) -> bool:
        return not self.advice and (self.status == "pass" or (self.status == "warn" and self.ran_through))


class Verdict(StrEnum):
    EXACT = "exact"
    CONSISTENT = "consistent"
    MISMATCH = "mismatch"
    INCONCLUSIVE = "inconclusive"

    @property
    def exit_code(self) -> int:
        return {Verdict.MISMATCH: 1, Verdict.INCONCLUSIVE: 3}.get(self, 0)


class CannotRunError(ReplayError):
    """A check lacks what it needs. Unless that is excused, the verdict cannot be a pass."""

    def __init__(self, reason: str, *, excused: bool = False, absent: bool = False) -> None:
        """`absent` says that what it lacks is a whole file, which the site does not offer."""
        super().__init__(reason)
        self.excused = excused
        self.absent = absent


def is_absence(error: ReplayError | None) -> bool:
    """Rule 5: whether a file is plainly not there, as opposed to unreadable."""
    return isinstance(error, NotFoundError) or (isinstance(error, CannotRunError) and error.absent)


def basis_of_gap(error: ReplayError) -> Basis:
    """What it rests on that this error kept a check from a part of its work."""
    return Basis.ABSENT if is_absence(error) else Basis.UNREAD


def nothing_to_check(reason: str) -> CannotRunError:
    """Rule 4: a check with nothing to look at is skipped. It neither passes nor stands in the way of a pass."""
    return CannotRunError(reason, excused=True)


@dataclass(frozen=True)
class Excuse:
    """The protocol's reason for withholding something."""

    reason: str
    objections: Sequence[str] = ()
    """What other files say against it, and which files could not be read to see."""

    @property
    def is_earned(self) -> bool:
        return not self.objections

    def error(self) -> CannotRunError:
        """Rule 3: for a check that needs what is withheld."""
        if self.is_earned:
            return CannotRunError(self.reason, excused=True)
        return CannotRunError(f"{self.reason}, but {join_truncated(self.objections, 2, '; ')}")


def basis_of_difference(*, in_summary: bool, is_outcome: bool = False, is_stale: bool = False) -> Basis:
    """Rule 2: what a value rests on that differs in one file from what it should be.

    A stale row is one that the publisher has since dropped or replaced, and so may since have corrected.
    """
    if not in_summary:
        return Basis.RECORD
    if not is_outcome:
        return Basis.SUMMARY
    return Basis.UNEXPLAINED if is_stale else Basis.OUTCOME


def basis_of_wrong_bytes(*, in_users_copy: bool) -> Basis:
    """Rule 1: what a file rests on that fails its published hash. Over HTTP it has by then been fetched again."""
    return Basis.COPY if in_users_copy else Basis.RECORD


def conclude(check_id: str, findings: Sequence[Finding], proved: str, *, advice: bool = False) -> Check:
    """A check's result, from the gravest kind of its findings. `proved` is its detail if it has none.

    A check that stopped early has proved nothing, and gives an empty text.
    """

    def joined(*bases: Basis) -> str:
        texts = [finding.text for basis in bases for finding in findings if finding.basis is basis]
        return redact(join_truncated(dict.fromkeys(texts), FINDINGS_SHOWN, "; "))

    if accusations := joined(*ACCUSING):
        complaints = dict.fromkeys(each.gist or each.text for each in findings if each.basis in ACCUSING)
        return Check(check_id, "fail", accusations, advice=advice, complaints=tuple(complaints))
    if joined(*DOUBTING):
        return Check(check_id, "warn", joined(*DOUBTING, *BLOCKING), undecided=True, advice=advice)
    if gaps := joined(*BLOCKING):
        lacks_file = not joined(Basis.UNREAD, Basis.COPY)
        ran_through = lacks_file and bool(proved)
        return Check(
            check_id, "skipped", gaps, undecided=True, advice=advice, ran_through=ran_through, lacks_file=lacks_file
        )
    if warnings := joined(*WARNING):
        return Check(check_id, "warn", warnings, advice=advice, ran_through=bool(proved))
    return Check(check_id, "pass", proved, advice=advice, ran_through=True)


def skipped(check_id: str, error: ReplayError) -> Check:
    """The result of a check that could not run at all."""
    is_excused = isinstance(error, CannotRunError) and error.excused
    lacks_file = not is_excused and is_absence(error)
    return Check(check_id, "skipped", redact(str(error)), undecided=not is_excused, lacks_file=lacks_file)


def resting_on(assumption: str | None, checks: Iterable[Check]) -> list[Check]:
    """The checks, given that all they found rests on an assumption of ours, if there is one."""
    if assumption is None:
        return list(checks)
    return [
        replace(each, status="warn", undecided=True, detail=f"{each.detail} ({assumption})")
        if each.status == "fail"
        else each
        for each in checks
    ]


def as_advice(checks: Iterable[Check]) -> list[Check]:
    """For checks that describe something beside the question. They are no ground for a verdict, and block none."""
    return [
        replace(each, status="warn" if each.status == "fail" else each.status, advice=True, undecided=False)
        for each in checks
    ]


def over_many(check_id: str, results: Mapping[str, Check], proved: str, noun: str = "round") -> Check:
    """One check for the same check of many steps, each given by its name. `proved` has a place for how many passed."""
    findings = []
    for name, result in results.items():
        if result.status == "fail":
            findings.append(Finding(Basis.RECORD, f"{name}: {result.detail}"))
        elif result.undecided:
            gap = Basis.ABSENT if result.lacks_file else Basis.UNREAD
            findings.append(
                Finding(gap if result.status == "skipped" else Basis.UNEXPLAINED, f"{name}: {result.detail}")
            )
        elif result.status == "warn":
            findings.append(Finding(Basis.ODDITY, f"{name}: {result.detail}"))
    looked_at = sum(result.is_ground_for_pass for result in results.values())
    if not findings and not looked_at:
        return skipped(check_id, nothing_to_check(f"no {noun} has anything for this check"))
    failed = [result for result in results.values() if result.status == "fail"]
    return replace(
        conclude(check_id, findings, proved.format(count(looked_at, noun)) if looked_at else ""),
        complaints=tuple(text for result in failed for text in result.complaints or [result.detail]),
    )


def unconfirmed(checks: Iterable[Check], error: ReplayError) -> list[Check]:
    """Rule 1: the checks, given that the files behind them could not be fetched a second time."""
    return resting_on(redact(f"not confirmed by a second fetch: {error}"), checks)


def accuses(checks: Iterable[Check]) -> bool:
    return any(each.status == "fail" for each in checks)


def verdict_of(checks: Sequence[Check], *, reproduced: bool = False) -> Verdict:
    """Rules 4 and 5. `reproduced` says that the replayed checkpoint has the published id."""
    if accuses(checks):
        return Verdict.MISMATCH
    has_grounds = any(each.is_ground_for_pass for each in checks)
    if not has_grounds or any(each.undecided for each in checks):
        return Verdict.INCONCLUSIVE
    return Verdict.EXACT if reproduced else Verdict.CONSISTENT


def worst_exit_code(codes: Iterable[int]) -> int:
    """Over several audits: a mismatch, then no report, then inconclusive."""
    return max(codes, key=[0, 3, EXIT_NO_REPORT, 1].index, default=0)
