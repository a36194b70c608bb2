"""Strict JSON from bytes as people save them: with a BOM, in UTF-16, gzipped or with CRLF."""

import gzip
import io
import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from replay.errors import InputError
from replay.jsonshape import ShapeGuard
from replay.wording import brief, size

MAX_DOCUMENT_BYTES = 128 * 2**20
MAX_BATCH_BYTES = 2**30
MAX_LINE_BYTES = 8 * 2**20
"""Of JSON Lines. It also bounds the memory that parsing one line can take."""
BLOCK_BYTES = 2**20
LINES_SUFFIXES = (".jsonl", ".jsonl.gz")
MAX_ERROR_BYTES = 4096
"""An API's error object is shorter than this, and the start of any other page shows what it is."""

GZIP_MARK = b"\x1f\x8b"
_BLANK = b"\xef\xbb\xbf\xff\xfe \t\r\n"
"""White space, and the bytes of each byte-order mark."""
_DOCUMENT_START = re.compile(rb"""\{|\[\s*+(?:$|[\[\]{"]|(?:[-\d][-+.\deE]*+|true|false|null|NaN)\s*+(?:,|\]?\s*$))""")
_PAGE_START = re.compile(rb"<(!doctype|!--|\?xml|(html|head|body|title|meta|script|h1|div|center|pre|p|error)\b)")
_COMPLAINT_KEY = re.compile(r"err(or)?s?(_?[a-z]+)?|messages?|msg|details?|fault|exception|title|code|status_?code")
_ERROR_PART_KEY = re.compile(r"data|result|meta(data)?|headers|context|info|links|extensions")
_DOCUMENT_KEYS = frozenset(("schema", "version", "epoch"))


def too_large(name: str, limit: int) -> InputError:
    """The error for a file of more than `limit` bytes."""
    return InputError(f"{name}: larger than the limit of {size(limit)} for this kind of file; check that it is one")


def read_file(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
    """The bytes of a file or a pipe, refused if there are more than `limit`."""
    try:
        if path.stat().st_size > limit:
            raise too_large(str(path), limit)
        with path.open("rb") as file:
            return _joined(_blocks(file, str(path), limit))
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}); check the path") from error


def gunzip(raw: bytes, name: str, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
    """The content of a gzip file, or the bytes as they are if they are not one."""
    return _joined(_content_blocks(raw, name, limit)) if raw.startswith(GZIP_MARK) else raw


def _content_blocks(raw: bytes, name: str, limit: int) -> Iterator[bytes]:
    if not raw.startswith(GZIP_MARK):
        yield from _blocks(io.BytesIO(raw), name, len(raw))
        return
    try:
        yield from _blocks(gzip.GzipFile(fileobj=io.BytesIO(raw)), name, limit)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name}: a damaged gzip file ({error}); fetch it again") from error


def _blocks(file: io.BufferedIOBase, name: str, limit: int) -> Iterator[bytes]:
    total = 0
    while block := file.read(BLOCK_BYTES):
        total += len(block)
        if total > limit:
            raise too_large(name, limit)
        yield block


def _joined(blocks: Iterable[bytes]) -> bytes:
    """Unlike bytes.join, it never holds the whole twice."""
    whole = io.BytesIO()
    whole.writelines(blocks)
    return whole.getvalue()


def decode_text(raw: bytes, name: str, limit: int = MAX_DOCUMENT_BYTES) -> str:
    """A text file in UTF-8, UTF-16 or UTF-32, gzipped or not. No other encoding is guessed at."""
    raw = gunzip(raw, name, limit)
    try:
        # json's own rule, which is exact. A statistical guess misreads UTF-16 that has no byte-order mark.
        return raw.decode(json.detect_encoding(raw)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        raise InputError(f"{name}: {_why_invalid(error, raw)}") from error


def as_first_saved(raw: bytes, name: str, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
    """A text file in plain UTF-8 with Unix line ends, whatever an editor or git has since made of it."""
    return decode_text(raw, name, limit).replace("\r\n", "\n").encode()


def looks_like_html(raw: bytes) -> bool:
    """Whether it opens as a web page or an XML error does."""
    return _PAGE_START.match(_first_words(raw).lower()) is not None


def _first_words(raw: bytes) -> bytes:
    """Without its zero bytes, the ASCII of UTF-16 and UTF-32 reads as ASCII."""
    return raw.lstrip(_BLANK + b"\0")[:MAX_ERROR_BYTES].replace(b"\0", b"")


def is_error_page(raw: bytes) -> bool:
    """Whether a server's complaint stands where a JSON document should: nothing, a page, words or an error object.

    A document that is only malformed is not one.
    """
    if raw.startswith(GZIP_MARK):
        try:
            raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(BLOCK_BYTES)
        except (OSError, EOFError, zlib.error):
            return False
    return not _DOCUMENT_START.match(_first_words(raw)) or is_error_object(raw)


def is_error_object(raw: bytes) -> bool:
    """Whether this is small JSON that complains, and holds nothing that a document would."""
    try:
        value = json.loads(raw) if len(raw) <= MAX_ERROR_BYTES else None
    except (ValueError, RecursionError):
        return False
    if not isinstance(value, dict) or not _DOCUMENT_KEYS.isdisjoint(value):
        return False
    members = {key.lower(): member for key, member in value.items()}
    complaints = [key for key, member in members.items() if _complains(key, member)]
    holders = [key for key, member in members.items() if isinstance(member, dict | list)]
    return bool(complaints) and all(_COMPLAINT_KEY.fullmatch(key) or _ERROR_PART_KEY.fullmatch(key) for key in holders)


def _complains(key: str, member: Any) -> bool:
    if key in ("success", "ok"):
        return member is False
    if key == "status":
        return re.fullmatch(r"[45]\d\d|error|fail(ed|ure)?", str(member).lower()) is not None
    return bool(member) and _COMPLAINT_KEY.fullmatch(key) is not None


def parse(
    raw: bytes,
    name: str,
    limit: int = MAX_DOCUMENT_BYTES,
    *,
    last_key_wins: bool = False,
    keeps_non_finite: bool = False,
) -> Any:
    """The value of a JSON file. A duplicate key is refused, unless `last_key_wins`, which is how Python reads it."""
    guard = ShapeGuard(name)
    for block in _content_blocks(raw, name, limit):
        guard.feed(block)
    raw = gunzip(raw, name, limit)
    hooks = _Hooks(name)
    try:
        value = json.loads(
            raw,
            cls=_MarkSkippingDecoder,
            object_pairs_hook=None if last_key_wins else hooks.unique_keys,
            parse_constant=hooks.number,
            parse_float=hooks.number,
        )
    except ValueError as error:
        raise InputError(f"{name}: {_why_invalid(error, raw)}") from error
    if hooks.met_non_finite and not keeps_non_finite:
        _refuse_non_finite(value, name, ())
    return value


def load(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> Any:
    """The value of the JSON file at a path."""
    return parse(read_file(path, limit), str(path), limit)


def parse_text(text: str, name: str, *, last_key_wins: bool = False) -> Any:
    """As `parse`, for text that is already decoded, such as one line of JSON Lines."""
    return parse(text.encode("utf-8", "surrogatepass"), name, last_key_wins=last_key_wins)


def parse_lines(raw: bytes, name: str, limit: int = MAX_DOCUMENT_BYTES) -> Iterator[tuple[int, Any]]:
    """Each value of a JSON Lines file in UTF-8, gzipped or not, with its line number. One line is held at a time."""
    for number, line in enumerate(_lines(_content_blocks(raw, name, limit), name), 1):
        if not line.strip(_BLANK):
            continue
        try:
            yield number, json.loads(line)
        except (ValueError, RecursionError) as error:
            remedy = "fetch the file again, or save it as UTF-8 with one object on each line"
            raise InputError(f"{name}: line {number} is not valid JSON; {remedy}") from error


def _lines(blocks: Iterable[bytes], name: str) -> Iterator[bytes]:
    unfinished = b""
    for block in blocks:
        *lines, unfinished = (unfinished + block).split(b"\n")
        yield from lines
        if len(unfinished) > MAX_LINE_BYTES:
            raise too_large(f"a line of {name}", MAX_LINE_BYTES)
    yield unfinished


def field_path(parts: Any) -> str:
    """Keys and indexes as a message shows them: `groups[3].reward`."""
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{brief(part)}" for part in parts)
    return path.lstrip(".") or "the top level"


class _MarkSkippingDecoder(json.JSONDecoder):
    """A file that two tools have saved can have two byte-order marks, of which json.loads drops one."""

    def decode(self, s: str, *rest: Any) -> Any:
        return super().decode(s.lstrip("\ufeff"), *rest)


class _Hooks:
    def __init__(self, name: str) -> None:
        self._name = name
        self.met_non_finite = False

    def unique_keys(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) < len(pairs):
            key = brief(Counter(key for key, _ in pairs).most_common(1)[0][0])
            raise InputError(f"{self._name}: duplicate key {key!r}, so its value is ambiguous; get an unedited copy")
        return members

    def number(self, text: str) -> float:
        """A hook is not told its field, so the refusal waits until the field can be looked up."""
        value = float(text)
        if not math.isfinite(value):
            self.met_non_finite = True
        return value


def _why_invalid(error: ValueError, raw: bytes) -> str:
    if looks_like_html(raw):
        return "an HTML page, not JSON (an error or login page?); fetch the file again"
    if not _first_words(raw):
        return "the file is empty; fetch it again"
    if isinstance(error, UnicodeDecodeError):
        line = raw.count(b"\n", 0, error.start) + 1
        return f"line {line} is not UTF-8 text; save the file as UTF-8"
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}); mend it, or fetch it again"
    return "holds an integer of thousands of digits; get an unedited copy"


def _refuse_non_finite(value: Any, name: str, path: tuple[str | int, ...]) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{name}: {field_path(path)} is {json.dumps(value)}, which JSON forbids; get an unedited copy")
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_non_finite(member, name, (*path, key))
