"""A pickle of plain data, read without unpickling it.

Unpickling a stranger's file can run their code, so `pickle` never sees it. Its opcodes are walked
here, and only scalars, lists, dicts and flat tuples are built.
"""

import io
import pickletools
import struct
from typing import Any

from replay.errors import InputError
from replay.wording import brief

SCALAR_TYPES = frozenset((str, int, float, bool, type(None)))

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_CONSTANT_OPCODES = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_SCALAR_OPCODES = frozenset(("INT", "LONG", "LONG1", "FLOAT", "UNICODE", "BINUNICODE", "BINUNICODE8"))
_SHORT_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_FRAMING_OPCODES = ("PROTO", "FRAME")
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, MemoryError, struct.error)

_read_int = struct.Struct("<i").unpack_from
_read_index = struct.Struct("<I").unpack_from
_read_double = struct.Struct(">d").unpack_from


def load(raw: bytes, name: str) -> Any:
    """The pickled value. Raises InputError if it is damaged, or is more than plain data."""
    try:
        return _Machine(raw, name).run()
    except _DAMAGE as error:
        reason = "it ends too soon" if isinstance(error, IndexError | struct.error) else brief(error)
        raise InputError(f"{name}: not a whole pickle of plain data ({reason}); fetch it again") from None


class _Machine:
    """The part of pickle's stack machine that plain data needs."""

    def __init__(self, raw: bytes, name: str) -> None:
        self._raw = raw
        self._name = name
        self._file = io.BytesIO(raw)
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def run(self) -> Any:
        """The opcodes that make up rows are decoded in this one loop, the commonest first, for speed."""
        raw = self._raw
        stack = self._stack
        marks = self._marks
        memo = self._memo
        push = stack.append
        at = 0
        while True:
            code = raw[at]
            at += 1
            if code == 0x94:  # MEMOIZE
                memo[len(memo)] = stack[-1]
            elif code == 0x6A:  # LONG_BINGET
                push(memo[_read_index(raw, at)[0]])
                at += 4
            elif code == 0x8C:  # SHORT_BINUNICODE
                end = at + 1 + raw[at]
                push(raw[at + 1 : end].decode("utf-8", "surrogatepass"))
                at = end
            elif code == 0x7D:  # EMPTY_DICT
                push({})
            elif code == 0x68:  # BINGET
                push(memo[raw[at]])
                at += 1
            elif code == 0x73:  # SETITEM
                value = stack.pop()
                key = stack.pop()
                _dict(stack[-1])[key] = value
            elif code == 0x28:  # MARK
                marks.append(len(stack))
            elif code == 0x75:  # SETITEMS
                self._set_items(self._pop_from(marks.pop()))
            elif code == 0x4B:  # BININT1
                push(raw[at])
                at += 1
            elif code == 0x4D:  # BININT2
                push(raw[at] | raw[at + 1] << 8)
                at += 2
            elif code == 0x47:  # BINFLOAT
                push(_read_double(raw, at)[0])
                at += 8
            elif code == 0x4A:  # BININT
                push(_read_int(raw, at)[0])
                at += 4
            elif code == 0x4E:  # NONE
                push(None)
            elif code == 0x2E:  # STOP
                return stack.pop()
            else:
                at = self._step(at - 1)

    def _step(self, at: int) -> int:
        """Apply any other opcode, decoded by pickletools, and return where the next one starts."""
        opcode = _OPCODES.get(self._raw[at])
        if opcode is None:
            raise ValueError(f"byte {at} is no opcode")
        self._file.seek(at + 1)
        argument: Any = opcode.arg.reader(self._file) if opcode.arg else None
        name = opcode.name
        stack = self._stack
        if name in _SCALAR_OPCODES:
            stack.append(argument)
        elif name in ("BINPUT", "LONG_BINPUT", "PUT"):
            self._memo[argument] = stack[-1]
        elif name == "GET":
            stack.append(self._memo[argument])
        elif name in _CONSTANT_OPCODES:
            stack.append(_CONSTANT_OPCODES[name])
        elif name == "DICT":
            items = self._pop_from(self._marks.pop())
            stack.append({})
            self._set_items(items)
        elif name == "EMPTY_LIST":
            stack.append([])
        elif name in ("APPENDS", "APPEND"):
            items = self._pop_from(self._marks.pop() if name == "APPENDS" else len(stack) - 1)
            stack[-1].extend(items)
        elif name == "LIST":
            stack.append(self._pop_from(self._marks.pop()))
        elif name == "TUPLE":
            self._push_tuple(self._pop_from(self._marks.pop()))
        elif name in _SHORT_TUPLE_LENGTHS:
            self._push_tuple(self._pop_from(len(stack) - _SHORT_TUPLE_LENGTHS[name]))
        elif name not in _FRAMING_OPCODES:
            offence = _describe_refused(name, argument, stack)
            raise InputError(f"{self._name}: {offence} at byte {at}, so it was refused unrun; a cache is plain data")
        return self._file.tell()

    def _pop_from(self, start: int) -> list[Any]:
        items = self._stack[start:]
        del self._stack[start:]
        return items

    def _set_items(self, keys_and_values: list[Any]) -> None:
        items = iter(keys_and_values)
        self._stack[-1].update(zip(items, items, strict=True))

    def _push_tuple(self, items: list[Any]) -> None:
        # Hashing nested tuples can take for ever.
        if not SCALAR_TYPES.issuperset(map(type, items)):
            raise ValueError("a nested tuple")
        self._stack.append(tuple(items))


def _dict(value: Any) -> dict[Any, Any]:
    if type(value) is not dict:
        raise ValueError("an item outside a dictionary")
    return value


def _describe_refused(opcode: str, argument: Any, stack: list[Any]) -> str:
    if opcode == "GLOBAL":
        return f"names a global ({brief(argument)})"
    if opcode == "STACK_GLOBAL":
        module_and_name = ".".join(part for part in stack[-2:] if isinstance(part, str))
        return f"names a global ({brief(module_and_name)})"
    return f"uses {opcode}"
