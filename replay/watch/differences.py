"""What an edit changed in a JSON file."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from replay import jsontext
from replay.errors import InputError
from replay.wording import brief, redact

FIELDS_SHOWN = 5
VALUE_LENGTH = 40
_NOTHING = object()


def describe_edit(name: str, old: bytes, new: bytes) -> str | None:
    """The first fields that differ. None if the file was only saved again, or its links signed anew."""
    try:
        before, after = (jsontext.parse(raw, name) for raw in (old, new))
    except InputError:
        return "it is not valid JSON, or was not"
    changes = list(islice(_changes(before, after, ()), FIELDS_SHOWN + 1))
    if len(changes) > FIELDS_SHOWN:
        changes[FIELDS_SHOWN] = "and more"
    return ", ".join(changes) or None


def _changes(old: Any, new: Any, path: tuple[str | int, ...]) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in dict.fromkeys([*old, *new]):
            yield from _changes(old.get(key, _NOTHING), new.get(key, _NOTHING), (*path, key))
    elif isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            yield f"{_where(path)} went from {len(old):,} entries to {len(new):,}"
            return
        for place, (first, second) in enumerate(zip(old, new, strict=True)):
            yield from _changes(first, second, (*path, place))
    elif old is _NOTHING:
        yield f"{_where(path)} was added"
    elif new is _NOTHING:
        yield f"{_where(path)} was removed"
    elif _unsigned(old) != _unsigned(new) or isinstance(old, bool) != isinstance(new, bool):
        yield f"{_where(path)} went from {_shown(old)} to {_shown(new)}"


def _unsigned(value: Any) -> Any:
    is_link = isinstance(value, str) and value.startswith(("/", "http://", "https://"))
    return redact(value) if is_link else value


def _where(path: tuple[str | int, ...]) -> str:
    return brief(jsontext.field_path(path))


def _shown(value: Any) -> str:
    if isinstance(value, str):
        return f'"{brief(redact(value), VALUE_LENGTH)}"'
    return brief(value if isinstance(value, float) else redact(json.dumps(value)), VALUE_LENGTH)
