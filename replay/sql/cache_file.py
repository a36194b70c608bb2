"""gt_rows_cache.pkl, read without `pickle`: its opcodes are walked, and only plain containers and scalars are built."""

import io
import pickletools
from typing import Any

from replay import jsontext
from replay.errors import InputError
from replay.wording import brief

MAX_BYTES = 2**30
Key = tuple[str, str, str]
"""The dataset, the database and the gold's exact text."""

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_SCALARS = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT"}
    | {"UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"}
)
_PLAIN = (str, int, float, bool, type(None))


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def _take(self, number: int | None = None) -> list[Any]:
        start = self._marks.pop() if number is None else len(self.stack) - number
        taken, self.stack[start:] = self.stack[start:], []
        return taken

    def step(self, name: str, argument: Any) -> bool:
        """False for an opcode that plain data does not need."""
        stack = self.stack
        if name in _SCALARS:
            stack.append(argument)
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(self._memo[argument])
        elif name in ("MEMOIZE", "BINPUT", "LONG_BINPUT", "PUT"):
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif name == "MARK":
            self._marks.append(len(stack))
        elif name in ("EMPTY_DICT", "DICT", "SETITEM", "SETITEMS"):
            items = self._take({"EMPTY_DICT": 0, "SETITEM": 2}.get(name))
            stack += [{}] * name.endswith("DICT")
            stack[-1].update(zip(items[::2], items[1::2], strict=True))
        elif name in ("EMPTY_LIST", "LIST", "APPEND", "APPENDS"):
            items = self._take({"EMPTY_LIST": 0, "APPEND": 1}.get(name))
            stack += [[]] * name.endswith("LIST")
            stack[-1].extend(items)
        elif name.startswith("TUPLE"):
            items = self._take(int(name[5:]) if name[5:] else None)
            if not all(isinstance(item, _PLAIN) for item in items):  # Hashing nested tuples can take for ever.
                raise ValueError("a nested tuple")
            stack.append(tuple(items))
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        else:
            return name in ("PROTO", "FRAME", "STOP")
        return True


def _load(raw: bytes, name: str) -> Any:
    machine = _Machine()
    try:
        for opcode, argument, position in pickletools.genops(io.BytesIO(raw)):
            if not machine.step(opcode.name, argument):
                named = argument or ".".join(map(str, machine.stack[-2:] if opcode.name == "STACK_GLOBAL" else ()))
                what = f"names a global ({brief(named)})" if "GLOBAL" in opcode.name else f"uses {opcode.name}"
                raise InputError(f"{name}: {what} at byte {position}, so it was refused unrun; a cache is plain data")
        return machine.stack.pop()
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, MemoryError) as error:
        raise InputError(f"{name}: not a whole pickle of plain data ({brief(error)}); fetch it again") from None


def read_cache(raw: bytes, name: str) -> dict[Key, list[dict[str, Any]] | None]:
    """Each gold's rows, or None where the cache marks a timeout."""
    data = _load(jsontext.gunzip(raw, name, MAX_BYTES), name)
    if not isinstance(data, dict) or not data:
        raise InputError(f"{name}: holds no dictionary of golds; give gt_rows_cache.pkl")
    cache: dict[Key, list[dict[str, Any]] | None] = {}
    for key, value in data.items():
        if not (isinstance(key, tuple) and len(key) == 3 and all(isinstance(part, str) for part in key)):
            raise InputError(f"{name}: key {brief(repr(key))} is not (dataset, db_id, SQL); give gt_rows_cache.pkl")
        is_timeout = isinstance(value, dict) and value.get("timeout") is True
        if not is_timeout and not (isinstance(value, list) and all(map(_is_row, value))):
            raise InputError(f"{name}: the entry for {brief(repr(key))} is neither rows nor a timeout; rebuild it")
        cache[key] = None if is_timeout else value
    return cache


def _is_row(row: Any) -> bool:
    return isinstance(row, dict) and all(isinstance(cell, _PLAIN) for cell in row.values())
