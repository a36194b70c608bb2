"""How a check is written: a function that notes what it finds, and returns what it proved if it found nothing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from replay.document import Document
from replay.errors import MissingFieldError, ReplayError, UnknownRecipeError
from replay.report import Check
from replay.wording import brief, join_truncated, redact

P = ParamSpec("P")
T = TypeVar("T")
SHOWN = 4


class CannotRunError(ReplayError):
    """A check lacks what it needs. Unless the protocol excuses that, the verdict cannot be a pass."""

    def __init__(self, reason: str, *, excused: bool = False) -> None:
        super().__init__(reason)
        self.excused = excused


CANNOT_RUN = (CannotRunError, MissingFieldError, UnknownRecipeError)


def differs(expected: Any, found: Any, tolerance: float = 0.0) -> bool:
    if type(expected) in (int, float) and type(found) in (int, float):
        return not abs(expected - found) <= tolerance
    return bool(expected != found)


def contrast(what: str, expected: Any, found: Any) -> str:
    if isinstance(expected, list) and isinstance(found, list) and max(len(expected), len(found)) > 8:
        if len(expected) != len(found):
            return f"{what} expected {len(expected)} entries, found {len(found)}"
        index = next(index for index, pair in enumerate(zip(expected, found, strict=True)) if pair[0] != pair[1])
        return contrast(f"{what}[{index}]", expected[index], found[index])
    shown = [brief(expected), brief(found)]
    if shown[0] == shown[1]:
        shown = [brief(repr(expected), 200), brief(repr(found), 200)]
    return f"{what} expected {shown[0]}, found {shown[1]}"


class Findings:
    def __init__(self) -> None:
        self.failures: list[str] = []
        """Each makes the verdict a mismatch."""
        self.doubts: list[str] = []
        """Each makes it inconclusive."""
        self.warnings: list[str] = []
        self.gaps: list[str] = []
        """What could not be compared. Each makes the verdict inconclusive."""

    def equal(
        self, what: str, expected: Any, found: Any, tolerance: float = 0.0, into: list[str] | None = None
    ) -> None:
        if differs(expected, found, tolerance):
            (self.failures if into is None else into).append(contrast(what, expected, found))

    def field(
        self, document: Document, path: str, expected: Any, tolerance: float = 0.0, into: list[str] | None = None
    ) -> None:
        """A field that must be there."""
        with self.allow_missing():
            self.equal(document.where(path), expected, document[path], tolerance, into)

    def optional(
        self, document: Document, path: str, expected: Any, tolerance: float = 0.0, into: list[str] | None = None
    ) -> None:
        """A field that only repeats another, so that leaving it out hides nothing."""
        if document.get(path) is not None:
            self.field(document, path, expected, tolerance, into)

    @contextmanager
    def allow_missing(self) -> Iterator[None]:
        """A missing field ends this block, but not the rest of the check."""
        try:
            yield
        except MissingFieldError as error:
            self.gaps.append(str(error))

    def conclude(self, check_id: str, proved: str) -> Check:
        def joined(*lists: list[str]) -> str:
            return redact(join_truncated(dict.fromkeys(text for texts in lists for text in texts), SHOWN, "; "))

        if self.failures:
            return Check(check_id, "fail", joined(self.failures))
        if self.doubts:
            return Check(check_id, "warn", joined(self.doubts, self.gaps), undecided=True)
        if self.gaps:
            return Check(check_id, "skipped", joined(self.gaps), undecided=True)
        return Check(check_id, "warn", joined(self.warnings)) if self.warnings else Check(check_id, "pass", proved)


def check(check_id: str) -> Callable[[Callable[Concatenate[Findings, P], str]], Callable[P, Check]]:
    def decorate(function: Callable[Concatenate[Findings, P], str]) -> Callable[P, Check]:
        @wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> Check:
            found = Findings()
            try:
                return found.conclude(check_id, function(found, *args, **kwargs))
            except CANNOT_RUN as error:
                if not getattr(error, "excused", False):
                    found.gaps.append(str(error))
                concluded = found.conclude(check_id, "")
                return skipped(check_id, error) if concluded.status == "pass" else concluded

        return run

    return decorate


def skipped(check_id: str, error: ReplayError) -> Check:
    return Check(check_id, "skipped", redact(str(error)), undecided=not getattr(error, "excused", False))


def softened(checks: Iterable[Check], reason: str) -> list[Check]:
    """Failures that rest on an assumption of ours are doubts, not accusations."""
    return [
        replace(each, status="warn", undecided=True, detail=f"{each.detail} ({reason})")
        if each.status == "fail"
        else each
        for each in checks
    ]


class Attempt(Generic[T]):
    """An input that several checks need. It is got once; if it cannot be, each of them is skipped for that reason."""

    def __init__(self, get: Callable[[], T]) -> None:
        self._get = get
        self._values: list[T] = []
        self._error: ReplayError | None = None

    def __call__(self) -> T:
        if error := self.error:
            raise error
        return self._values[0]

    @property
    def error(self) -> ReplayError | None:
        if not self._values and self._error is None:
            try:
                self._values.append(self._get())
            except CANNOT_RUN as error:
                self._error = error
        return self._error

    def or_none(self) -> T | None:
        return None if self.error else self._values[0]
