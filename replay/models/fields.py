"""One object of config.json, converted by msgspec. A refusal names the file, the field and what it must be."""

import re
from typing import Any, TypeVar, get_type_hints

import msgspec

from replay.errors import InputError
from replay.wording import brief

S = TypeVar("S", bound=msgspec.Struct)

_FIELD_AT_FAULT = re.compile(r"(?:at `\$\.|required field `)(\w+)`$")


class Section:
    def __init__(self, values: Any, file: str, prefix: str = "") -> None:
        if not isinstance(values, dict):
            where = prefix.rstrip(".") or "the top level"
            raise InputError(f"{file}: {where} is not an object; give an unedited checkpoint")
        self.values: dict[str, Any] = values
        self._file = file
        self._prefix = prefix

    def get(self, key: str) -> Any:
        """A field as it stands, or None."""
        return self.values.get(key)

    def inner(self, key: str) -> "Section":
        """An object inside this one, which is empty if it is absent."""
        return Section({} if self.get(key) is None else self.get(key), self._file, f"{self._prefix}{key}.")

    def read(self, kind: type[S]) -> S:
        """The fields of a struct. Null is the same as absent. Each field that can be wrong has a Meta description."""
        stated = {key: self.get(key) for key in kind.__struct_fields__ if self.get(key) is not None}
        try:
            return msgspec.convert(stated, kind)
        except msgspec.ValidationError as error:
            match = _FIELD_AT_FAULT.search(str(error))
            if match is None:
                raise InputError(f"{self._file}: {brief(error, 120)}; give an unedited checkpoint") from None
            (meta,) = get_type_hints(kind, include_extras=True)[match[1]].__metadata__
            raise self.refuse(match[1], meta.description) from None

    def refuse(self, key: str, wanted: str) -> InputError:
        """The error for a field that is not what this release needs."""
        found = brief(repr(self.values[key])) if key in self.values else "missing"
        return InputError(f"{self._file}: {self._prefix}{key} is {found}; this release needs {wanted}")
