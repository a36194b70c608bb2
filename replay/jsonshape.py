"""What parsing some JSON would take, measured without parsing it: three bytes of `[],` become over a hundred."""

import codecs
import json
from array import array
from itertools import accumulate

from replay.errors import InputError
from replay.wording import size

MAX_DEPTH = 64
"""Far below Python's recursion limit, so that any code may walk a document."""
MAX_STRUCTURE_BYTES = 600 * 10**6
"""For the objects that hold a document's values, apart from the text of its strings: about 15 million numbers."""

# CPython's sizes, rounded up: a number with its slot; half a list; half a dict; a member, while it is being parsed.
_BYTES_FOR_MARK = {b",": 40, b"[": 44, b"]": 44, b"{": 92, b"}": 92, b":": 100}
_BYTES_FOR_STRING = 56
_NEITHER_MARK_NOR_QUOTE = bytes(set(range(256)) - set(b',[]{}:"'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class ShapeGuard:
    """Is fed a file block by block, and refuses it as soon as it is too deep or has too many values."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._decoder: codecs.IncrementalDecoder | None = None
        self._open_escape = b""
        self._in_string = False
        self._depth = 0
        self._structure_bytes = 0

    def feed(self, block: bytes) -> None:
        """Raises InputError once what was fed is past a limit."""
        marks, strings = self._outside_strings(self._as_ascii(block))
        self._structure_bytes += strings * _BYTES_FOR_STRING
        self._structure_bytes += sum(marks.count(mark) * cost for mark, cost in _BYTES_FOR_MARK.items())
        steps = array("b", marks.translate(_DEPTH_STEPS, b",:"))
        if max(accumulate(steps, initial=self._depth)) > MAX_DEPTH:
            raise InputError(
                f"{self._name}: nested deeper than the limit of {MAX_DEPTH} levels; check that it is the right file"
            )
        self._depth += sum(steps)
        if self._structure_bytes > MAX_STRUCTURE_BYTES:
            raise InputError(
                f"{self._name}: holds so many values that they would take over {size(MAX_STRUCTURE_BYTES)} of memory; "
                "check that it is the right file"
            )

    def _as_ascii(self, block: bytes) -> bytes:
        # In UTF-16, half a letter can look like a quote. The guard must see the very text that json.loads will.
        if self._decoder is None:
            self._decoder = codecs.getincrementaldecoder(json.detect_encoding(block))("replace")
        return self._decoder.decode(block).encode("ascii", "replace")

    def _outside_strings(self, text: bytes) -> tuple[bytes, int]:
        """The brackets, commas and colons that are in no string, and how many strings ended."""
        text = (self._open_escape + text).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if text.endswith(b"\\") else b""
        pieces = text.translate(None, _NEITHER_MARK_NOR_QUOTE).split(b'"')
        first_outside = 1 if self._in_string else 0
        strings, still_open = divmod(first_outside + len(pieces) - 1, 2)
        self._in_string = still_open == 1
        return b"".join(pieces[first_outside::2]), strings
