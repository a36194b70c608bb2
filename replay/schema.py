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
        remedy = remedy or f"check that it is an unedited {kind} file"
        raise InputError(f"{name}: {_explain(error, (*path, *error.absolute_path))}; {remedy}")


def _explain(error: ValidationError, path: tuple[str | int, ...]) -> str:
    rule: Any = error.validator_value
    schema: Any = error.schema
    instance: Any = error.instance
    if error.validator == "required":
        return f"{field_path((*path, next(key for key in rule if key not in instance)))} is missing"
    if error.validator == "type":
        wanted = " or ".join(kind for kind in ([rule] if isinstance(rule, str) else rule) if kind != "null")
        wanted = f"an ordinary {wanted}"
    else:
        wanted = _BOUNDS.get(str(error.validator), schema.get("description", "{}")).format(json.dumps(rule))
    return f"{field_path(path)} is {brief(json.dumps(instance), 50)}, expected {wanted}"
