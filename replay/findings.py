"""How a check is written: a function that notes what it finds, and returns what it proved if it found nothing.

Each finding names its basis. What that means for the verdict is for `replay.trust` to say.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from replay.document import Document
from replay.errors import MissingFieldError, ReplayError, UnknownRecipeError
from replay.trust import (
    ACCUSING,
    Basis,
    CannotRunError,
    Check,
    Finding,
    basis_of_difference,
    basis_of_gap,
    conclude,
    skipped,
)
from replay.wording import brief

P = ParamSpec("P")
T = TypeVar("T")

CANNOT_RUN = (CannotRunError, MissingFieldError, UnknownRecipeError)
_LONGEST_LIST_SHOWN = 8


def differs(expected: Any, found: Any, tolerance: float = 0.0) -> bool:
    if type(expected) in (int, float) and type(found) in (int, float):
        return not abs(expected - found) <= tolerance
    return bool(expected != found)


def contrast(what: str, expected: Any, found: Any) -> str:
    """How two values differ. Of long lists, only the first entry that does."""
    if isinstance(expected, list) and isinstance(found, list) and max(len(expected), len(found)) > _LONGEST_LIST_SHOWN:
        if len(expected) != len(found):
            return f"{what} expected {len(expected)} entries, found {len(found)}"
        index = next(index for index, pair in enumerate(zip(expected, found, strict=True)) if pair[0] != pair[1])
        return contrast(f"{what}[{index}]", expected[index], found[index])
    shown = [brief(expected), brief(found)]
    if shown[0] == shown[1]:
        shown = [brief(repr(expected), 200), brief(repr(found), 200)]
    return f"{what} expected {shown[0]}, found {shown[1]}"


class Findings:
    """What one check has found so far."""

    def __init__(self) -> None:
        self.all: list[Finding] = []

    def note(self, basis: Basis, *texts: str) -> None:
        self.all += [Finding(basis, text) for text in texts]

    def texts(self, *bases: Basis) -> list[str]:
        return [finding.text for finding in self.all if finding.basis in bases]

    @property
    def contradictions(self) -> list[str]:
        return self.texts(*ACCUSING)

    def take(self, other: "Findings", prefix: str = "") -> None:
        """Add what a part of the check found."""
        self.all += [Finding(finding.basis, prefix + finding.text) for finding in other.all]

    def equal(self, what: str, expected: Any, found: Any, tolerance: float = 0.0, basis: Basis = Basis.RECORD) -> None:
        if differs(expected, found, tolerance):
            self.note(basis, contrast(what, expected, found))

    def field(
        self, document: Document, path: str, expected: Any, tolerance: float = 0.0, basis: Basis | None = None
    ) -> None:
        """A field that must be there. Unless a basis is given, it is that of the file's kind."""
        basis = basis or basis_of_difference(in_summary=document.is_summary)
        with self.allow_missing():
            if document[path] == "" and expected != "" and basis in ACCUSING:
                raise MissingFieldError(f"{document.where(path)} is blank")
            self.equal(document.where(path), expected, document[path], tolerance, basis)

    def optional(
        self, document: Document, path: str, expected: Any, tolerance: float = 0.0, basis: Basis | None = None
    ) -> None:
        """A field that only repeats another, so that leaving it out hides nothing."""
        if document.has(path):
            self.field(document, path, expected, tolerance, basis)

    @contextmanager
    def allow_missing(self) -> Iterator[None]:
        """A missing or malformed field ends this block, but not the rest of the check."""
        try:
            yield
        except MissingFieldError as error:
            self.note(Basis.UNREAD, str(error))


def check(
    check_id: str, *, advice: bool = False
) -> Callable[[Callable[Concatenate[Findings, P], str]], Callable[P, Check]]:
    """Makes a check of a function. One that can only warn must say that it is `advice`."""

    def decorate(function: Callable[Concatenate[Findings, P], str]) -> Callable[P, Check]:
        @wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> Check:
            found = Findings()
            proved = ""
            try:
                proved = function(found, *args, **kwargs)
            except CANNOT_RUN as error:
                result = skipped(check_id, error)
                if not found.all:
                    return result
                if result.undecided:
                    found.note(basis_of_gap(error), str(error))
            return conclude(check_id, found.all, proved, advice=advice)

        return run

    return decorate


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
