"""gt_rows_cache.pkl: the rows of each gold, which FINER-SQL's reward reads in place of running it.

Unpickling a stranger's file can run their code, so `pickle` never sees it. Its opcodes are walked
here, and only plain containers and scalars are built.
"""

import io
import pickletools
from typing import Any

from replay import jsontext
from replay.errors import InputError
from replay.wording import brief

MAX_CACHE_BYTES = 2**30
"""The published cache is said to unpack to 76 MB."""

CacheKey = tuple[str, str, str]
"""The dataset, the database and the gold's exact text."""
GoldCache = dict[CacheKey, list[dict[str, Any]] | None]
"""Each gold's rows, or None where the cache marks a timeout."""

_SCALAR_TYPES = (str, int, float, bool, type(None))
_CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_SCALAR_OPCODES = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT"}
    | {"UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"}
)
_SHORT_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_FRAMING_OPCODES = ("PROTO", "FRAME", "STOP")
_DAMAGED_PICKLE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError, MemoryError)


def read_cache(raw: bytes, name: str) -> GoldCache:
    """Parse a cache, gzipped or not. Raises InputError for anything but golds and their rows."""
    data = _load_plain_data(jsontext.gunzip(raw, name, MAX_CACHE_BYTES), name)
    if not isinstance(data, dict) or not data:
        raise InputError(f"{name}: holds no dictionary of golds; give gt_rows_cache.pkl")
    cache: GoldCache = {}
    for key, value in data.items():
        if not _is_key(key):
            raise InputError(f"{name}: key {brief(repr(key))} is not (dataset, db_id, SQL); give gt_rows_cache.pkl")
        if isinstance(value, dict) and value.get("timeout") is True:
            cache[key] = None
        elif isinstance(value, list) and all(map(_is_row, value)):
            cache[key] = value
        else:
            raise InputError(f"{name}: the entry for {brief(repr(key))} is neither rows nor a timeout; rebuild it")
    return cache


def _is_key(key: Any) -> bool:
    return isinstance(key, tuple) and len(key) == 3 and all(isinstance(part, str) for part in key)


def _is_row(row: Any) -> bool:
    return isinstance(row, dict) and all(isinstance(cell, _SCALAR_TYPES) for cell in row.values())


def _load_plain_data(raw: bytes, name: str) -> Any:
    machine = _PlainDataMachine()
    try:
        for opcode, argument, position in pickletools.genops(io.BytesIO(raw)):
            if not machine.step(opcode.name, argument):
                offence = _describe_refused(opcode.name, argument, machine.stack)
                raise InputError(
                    f"{name}: {offence} at byte {position}, so it was refused unrun; a cache is plain data"
                )
        return machine.stack.pop()
    except _DAMAGED_PICKLE_ERRORS as error:
        raise InputError(f"{name}: not a whole pickle of plain data ({brief(error)}); fetch it again") from None


def _describe_refused(opcode: str, argument: Any, stack: list[Any]) -> str:
    if opcode == "GLOBAL":
        return f"names a global ({brief(argument)})"
    if opcode == "STACK_GLOBAL":
        module_and_name = ".".join(map(str, stack[-2:]))
        return f"names a global ({brief(module_and_name)})"
    return f"uses {opcode}"


class _PlainDataMachine:
    """The part of pickle's stack machine that builds scalars, lists, dicts and flat tuples."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> bool:
        """Apply one opcode. Returns False, having done nothing, if plain data does not need it."""
        stack = self.stack
        # The opcodes that make up the rows come first, for speed.
        if opcode in _SCALAR_OPCODES:
            stack.append(argument)
        elif opcode in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(self._memo[argument])
        elif opcode == "MEMOIZE":
            self._memo[len(self._memo)] = stack[-1]
        elif opcode in ("BINPUT", "LONG_BINPUT", "PUT"):
            self._memo[argument] = stack[-1]
        elif opcode == "MARK":
            self._marks.append(len(stack))
        elif opcode == "EMPTY_DICT":
            stack.append({})
        elif opcode == "SETITEMS":
            self._set_items(self._pop_to_mark())
        elif opcode == "SETITEM":
            self._set_items(self._pop(2))
        elif opcode in _CONSTANT_OPCODES:
            stack.append(_CONSTANT_OPCODES[opcode])
        elif opcode == "DICT":
            items = self._pop_to_mark()
            stack.append({})
            self._set_items(items)
        elif opcode == "EMPTY_LIST":
            stack.append([])
        elif opcode == "APPENDS":
            self._extend(self._pop_to_mark())
        elif opcode == "APPEND":
            self._extend(self._pop(1))
        elif opcode == "LIST":
            stack.append(self._pop_to_mark())
        elif opcode == "TUPLE":
            self._push_tuple(self._pop_to_mark())
        elif opcode in _SHORT_TUPLE_LENGTHS:
            self._push_tuple(self._pop(_SHORT_TUPLE_LENGTHS[opcode]))
        else:
            return opcode in _FRAMING_OPCODES
        return True

    def _pop(self, number: int) -> list[Any]:
        return self._pop_from(len(self.stack) - number)

    def _pop_to_mark(self) -> list[Any]:
        return self._pop_from(self._marks.pop())

    def _pop_from(self, start: int) -> list[Any]:
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def _set_items(self, keys_and_values: list[Any]) -> None:
        self.stack[-1].update(zip(keys_and_values[::2], keys_and_values[1::2], strict=True))

    def _extend(self, items: list[Any]) -> None:
        self.stack[-1].extend(items)

    def _push_tuple(self, items: list[Any]) -> None:
        # Hashing nested tuples can take for ever.
        if not all(isinstance(item, _SCALAR_TYPES) for item in items):
            raise ValueError("a nested tuple")
        self.stack.append(tuple(items))
