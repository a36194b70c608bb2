"""A validated JSON file, read by dotted paths. Its schema fixes each field's type, but few fields must be there.

A salvaged file keeps going past its malformed fields. Reading one of them raises MissingFieldError, as reading an
absent one does, so it stops only the checks that need it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from replay.errors import InputError, MissingFieldError
from replay.schema import faults_of, validate
from replay.sources.site import Fetched
from replay.wording import brief

if TYPE_CHECKING:
    from replay.bf16 import Array


def _contains(outer: str, inner: str) -> bool:
    """Whether one path is another, or leads to it."""
    return inner == outer or inner.startswith((f"{outer}.", f"{outer}["))


@dataclass(frozen=True, eq=False)
class Document:
    name: str
    data: Any
    prefix: str = ""
    is_summary: bool = False
    """An index, a ledger or a manifest, which only repeats or announces what records show."""
    is_stale: bool = False
    """An earlier copy of a file that has been rewritten since."""
    faults: dict[str, str] = field(default_factory=dict)
    """The message for each malformed field, by its path from the top. The parts of a file share it."""

    @classmethod
    def of(cls, kind: str, fetched: Fetched) -> Self:
        """Raises InputError for the first malformed field."""
        validate(kind, fetched.data, fetched.name)
        return cls(fetched.name, fetched.data)

    @classmethod
    def salvaged(cls, kind: str, fetched: Fetched) -> Self:
        """Raises InputError only if the file is not of this kind at all."""
        return cls(fetched.name, fetched.data, faults=faults_of(kind, fetched.data, fetched.name))

    def require_well_formed(self) -> None:
        """Raises InputError for the first malformed field that has been met."""
        if self.faults:
            raise InputError(next(iter(self.faults.values())))

    def where(self, path: str = "") -> str:
        return f"{self.name}: {self.prefix}{path}".rstrip(".: ")

    def _fault(self, path: str, *, within: bool) -> str | None:
        """Of the field or of one that holds it, and with `within`, of anything that it holds."""
        whole = self.prefix + path
        for place, message in self.faults.items():
            if _contains(place, whole) or (within and _contains(whole, place)):
                return message
        return None

    def _raw(self, path: str) -> Any:
        value = self.data
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def get(self, path: str, default: Any = None) -> Any:
        """The default stands in for an absent value, but never for a malformed one."""
        if self.faults and (fault := self._fault(path, within=True)):
            raise MissingFieldError(fault)
        value = self._raw(path)
        return default if value is None else value

    def hint(self, path: str, default: Any = None) -> Any:
        """For a value that decides nothing, such as where to look for a file. A malformed one counts as absent."""
        if self.faults and self._fault(path, within=True):
            return default
        return self.get(path, default)

    def faults_at(self, *paths: str) -> list[str]:
        """The message for each of these fields that is malformed."""
        return [fault for path in paths if (fault := self._fault(path, within=True))]

    def has(self, path: str) -> bool:
        """Whether the field is there, well formed or not."""
        return self._raw(path) is not None or self._fault(path, within=False) is not None

    def __getitem__(self, path: str) -> Any:
        """A null counts as absent."""
        value = self.get(path)
        if value is None:
            raise MissingFieldError(f"{self.where(path)} is missing")
        return value

    def require(self, path: str) -> None:
        """Raises MissingFieldError unless the field is there and well formed."""
        self[path]

    def _inside(self, data: Any, path: str) -> "Document":
        return Document(self.name, data, f"{self.prefix}{path}.", self.is_summary, self.is_stale, self.faults)

    def part(self, path: str) -> "Document":
        """An object inside this one. If it is absent, so is each of its fields."""
        value = self._raw(path)
        return self._inside(value if isinstance(value, dict) else {}, path)

    def _list(self, path: str, *, optional: bool = False) -> list[Any]:
        if fault := self._fault(path, within=False):
            raise MissingFieldError(fault)
        members = self._raw(path)
        if members is None and not optional:
            raise MissingFieldError(f"{self.where(path)} is missing")
        return members or []

    def each(self, path: str, *, optional: bool = False) -> list["Document"]:
        """The members of a list."""
        members = self._list(path, optional=optional)
        return [self._inside(member, f"{path}[{place}]") for place, member in enumerate(members)]

    def rows(self, kind: str, path: str, places: Iterable[int] | None = None) -> list["Document"]:
        """The rows of an index, or those at some places, each validated and salvaged as it is taken."""
        listed = self._list(path)
        rows = []
        for place in range(len(listed)) if places is None else places:
            faults = faults_of(kind, listed[place], self.name, "row", (path, place))
            rows.append(replace(self._inside(listed[place], f"{path}[{place}]"), faults=faults))
        return rows

    def places_by(self, path: str, key: str) -> dict[object, list[int]]:
        """For each text or number that a list's members have under a key, where those members stand."""
        places: dict[object, list[int]] = {}
        for place, member in enumerate(self._list(path)):
            value = member.get(key) if isinstance(member, dict) else None
            if isinstance(value, int | str):
                places.setdefault(value, []).append(place)
        return places

    def lacking(self, *paths: str) -> list[str]:
        """A message for each of these fields that is not there."""
        return [f"{self.where(path)} is missing" for path in paths if not self.has(path)]

    def integers(self, path: str) -> list[int]:
        values = self[path]
        if set(map(type, values)) - {int} or min(values, default=0) < 0 or max(values, default=0) >= 2**31:
            index, value = next((i, v) for i, v in enumerate(values) if type(v) is not int or not 0 <= v < 2**31)
            raise self.malformed(f"{path}[{index}]", value, "an id from 0 to 2^31")
        return values

    def tokens(self, path: str) -> "Array":
        import numpy as np  # A gate needs none, and starts faster without it.

        if not self[path]:
            raise self.malformed(path, [], "at least one token")
        return np.array(self.integers(path), np.int32)

    def malformed(self, path: str, value: Any, wanted: str) -> MissingFieldError:
        """Note a fault that the schema cannot see, and return the error to raise."""
        return self.faulty(path, f"is {brief(repr(value), 50)}, expected {wanted}; get an unedited copy")

    def faulty(self, path: str, complaint: str) -> MissingFieldError:
        """As `malformed`, in the caller's words."""
        message = f"{self.where(path)} {complaint}"
        self.faults[self.prefix + path] = message
        return MissingFieldError(message)
