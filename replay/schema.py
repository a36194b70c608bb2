"""Validation against the JSON Schemas in schemas/.

A subschema marked "x-bulk" describes a long array or table, on which jsonschema would take seconds. Only its type
is checked here, and the code that reads it checks the members.
"""

import json
from functools import cache
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators

from replay.errors import InputError
from replay.jsontext import field_path
from replay.resources import resource
from replay.wording import brief

LARGEST_NUMBER = 1e100
"""Far beyond any real figure, and small enough that no sum or square of such numbers overflows."""
MAX_FAULTS = 100
"""A file with more malformed fields than this is not salvaged."""

_TYPES = Draft202012Validator.TYPE_CHECKER.redefine_many(
    {
        "integer": lambda _, value: type(value) is int and abs(value) < 2**63,
        "number": lambda _, value: type(value) in (int, float) and abs(value) <= LARGEST_NUMBER,
    }
)
_Validator = validators.extend(Draft202012Validator, type_checker=_TYPES)
_BOUNDS = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "more than {}",
    "minItems": "at least {} entries",
    "maxItems": "at most {} entries",
    "minProperties": "at least {} entries",
    "maxProperties": "at most {} entries",
}


def _without_bulk(node: dict[str, Any]) -> dict[str, Any]:
    return {"type": node["type"]} if node.get("x-bulk") else node


@cache
def _validator(kind: str, part: str | None) -> Any:
    schema = json.loads((resource("schemas") / f"{kind}.schema.json").read_bytes(), object_hook=_without_bulk)
    return _Validator(schema["$defs"][part] | {"$defs": schema["$defs"]} if part else schema)


def listed_keys(kind: str) -> frozenset[str]:
    """The top-level keys that a kind's schema knows."""
    return frozenset(_validator(kind, None).schema["properties"])


def validate(
    kind: str,
    data: Any,
    name: str,
    part: str | None = None,
    path: tuple[str | int, ...] = (),
    remedy: str | None = None,
) -> None:
    """Raises InputError for the first fault, naming its field."""
    error = next(_validator(kind, part).iter_errors(data), None)
    if error is not None:
        raise InputError(_message(kind, name, error, (*path, *error.absolute_path), remedy))


def faults_of(
    kind: str, data: Any, name: str, part: str | None = None, path: tuple[str | int, ...] = ()
) -> dict[str, str]:
    """The message for each malformed field, by its path.

    Raises InputError if the file is not of this kind: its top is wrong, or too much of the rest is.
    """
    faults: dict[str, str] = {}
    for error in _validator(kind, part).iter_errors(data):
        place = (*path, *error.absolute_path)
        message = _message(kind, name, error, place)
        if not place or place == ("schema",) or len(faults) >= MAX_FAULTS:
            raise InputError(next(iter(faults.values()), message) if place else message)
        places = [(*place, key) for key in _absent_keys(error)] or [place]
        faults |= {field_path(each): message for each in places}
    return faults


def _absent_keys(error: ValidationError) -> list[str]:
    required: Any = error.validator_value if error.validator == "required" else ()
    instance: Any = error.instance
    return [key for key in required if key not in instance]


def _message(
    kind: str, name: str, error: ValidationError, path: tuple[str | int, ...], remedy: str | None = None
) -> str:
    return f"{name}: {_explain(error, path)}; {remedy or f'check that it is an unedited {kind} file'}"


def _explain(error: ValidationError, path: tuple[str | int, ...]) -> str:
    rule: Any = error.validator_value
    schema: Any = error.schema
    if error.validator == "required":
        return f"{field_path((*path, _absent_keys(error)[0]))} is missing"
    if error.validator == "type":
        wanted = " or ".join(kind for kind in ([rule] if isinstance(rule, str) else rule) if kind != "null")
        wanted = f"an ordinary {wanted}"
    else:
        wanted = _BOUNDS.get(str(error.validator), schema.get("description", "{}")).format(json.dumps(rule))
    return f"{field_path(path)} is {brief(json.dumps(error.instance), 50)}, expected {wanted}"
