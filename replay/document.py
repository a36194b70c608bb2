"""A validated JSON file, read by dotted paths. Its schema fixes each field's type, but few fields must be there."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from replay.errors import InputError, MissingFieldError
from replay.schema import validate
from replay.sources.site import Fetched
from replay.wording import brief

if TYPE_CHECKING:
    from replay.bf16 import Array


@dataclass(frozen=True, eq=False)
class Document:
    name: str
    data: Any
    prefix: str = ""
    is_summary: bool = False

    @classmethod
    def of(cls, kind: str, fetched: Fetched) -> Self:
        validate(kind, fetched.data, fetched.name)
        return cls(fetched.name, fetched.data)

    def where(self, path: str = "") -> str:
        return f"{self.name}: {self.prefix}{path}".rstrip(".: ")

    def get(self, path: str, default: Any = None) -> Any:
        value = self.data
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return default if value is None else value

    def has(self, path: str) -> bool:
        return self.get(path) is not None

    def __getitem__(self, path: str) -> Any:
        """A null counts as absent."""
        value = self.get(path)
        if value is None:
            raise MissingFieldError(f"{self.where(path)} is missing")
        return value

    def part(self, path: str) -> "Document":
        """An object inside this one. If it is absent, so is each of its fields."""
        return Document(self.name, self.get(path, {}), f"{self.prefix}{path}.")

    def each(self, path: str, *, optional: bool = False) -> list["Document"]:
        items = self.get(path, []) if optional else self[path]
        return [Document(self.name, item, f"{self.prefix}{path}[{index}].") for index, item in enumerate(items)]

    def rows(self, kind: str, path: str, epoch: int | None = None) -> list["Document"]:
        """The rows of an index, or only one epoch's, each validated as it is taken."""
        rows = []
        for index, row in enumerate(self.each(path)):
            if epoch is None or epoch in (row.get("epoch"), row.get("epoch_index")):
                validate(kind, row.data, self.name, "row", (path, index))
                rows.append(row)
        return rows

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

    def malformed(self, path: str, value: Any, wanted: str) -> InputError:
        return InputError(f"{self.where(path)} is {brief(repr(value), 50)}, expected {wanted}; get an unedited copy")
