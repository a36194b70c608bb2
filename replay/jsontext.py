"""Strict JSON from bytes as people save them: with a BOM, in UTF-16, gzipped or with CRLF."""

import gzip
import io
import json
import math
import re
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

from replay.errors import InputError
from replay.wording import brief, size

MAX_DOCUMENT_BYTES = 128 * 2**20
MAX_BATCH_BYTES = 2**30
MAX_DEPTH = 64
MAX_ERROR_BYTES = 4096
"""An API's error object is shorter than this, and the start of any other page shows what it is."""

_GZIP_MARK = b"\x1f\x8b"
_BLANK = b"\xef\xbb\xbf\xff\xfe \t\r\n"
"""White space, and the bytes of each byte-order mark."""
_DOCUMENT_START = re.compile(rb"""\{|\[\s*+(?:$|[\[\]{"]|(?:[-\d][-+.\deE]*+|true|false|null|NaN)\s*+(?:,|\]?\s*$))""")
_COMPLAINT_KEY = re.compile(r"err(or)?s?(_?[a-z]+)?|messages?|msg|details?|fault|exception|title|code|status_?code")
_ERROR_PART_KEY = re.compile(r"data|result|meta(data)?|headers|context|info|links|extensions")
_DOCUMENT_KEYS = frozenset(("schema", "version", "epoch"))


def too_large(name: str, limit: int) -> InputError:
    return InputError(f"{name}: larger than the limit of {size(limit)} for this kind of file; check that it is one")


def read_file(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
    try:
        if path.stat().st_size > limit:
            raise too_large(str(path), limit)
        with path.open("rb") as file:
            return _read_bounded(file, str(path), limit)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}); check the path") from error


def _read_bounded(file: io.BufferedIOBase, name: str, limit: int) -> bytes:
    raw = bytearray()
    while block := file.read(2**20):
        raw += block
        if len(raw) > limit:
            raise too_large(name, limit)
    return bytes(raw)


def gunzip(raw: bytes, name: str, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
    """The content of a gzip file, or the bytes as they are if they are not one."""
    if not raw.startswith(_GZIP_MARK):
        return raw
    try:
        return _read_bounded(gzip.GzipFile(fileobj=io.BytesIO(raw)), name, limit)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name}: a damaged gzip file ({error}); fetch it again") from error


def decode_text(raw: bytes, name: str, limit: int = MAX_DOCUMENT_BYTES) -> str:
    raw = gunzip(raw, name, limit)
    try:
        return raw.decode(json.detect_encoding(raw)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}: line {line} is not UTF-8 text; save the file as UTF-8") from error


def looks_like_html(start: bytes) -> bool:
    text = start[:256].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").lower()
    return text.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<!--", b"<h1", b"<title"))


def is_error_page(raw: bytes) -> bool:
    """Whether a server's complaint stands where a JSON document should: nothing, a page, words or an error object.

    A document that is only malformed is not one.
    """
    if raw.startswith(_GZIP_MARK):
        try:
            raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(2**20)
        except (OSError, EOFError, zlib.error):
            return False
    # Without its zero bytes, the ASCII of UTF-16 and UTF-32 reads as ASCII.
    start = raw.lstrip(_BLANK + b"\0")[:MAX_ERROR_BYTES].replace(b"\0", b"")
    return not _DOCUMENT_START.match(start) or is_error_object(raw)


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


def parse(raw: bytes, name: str, limit: int = MAX_DOCUMENT_BYTES, *, last_key_wins: bool = False) -> Any:
    """The value of a JSON file. A duplicate key is refused, unless `last_key_wins`, which is how Python reads it."""
    return parse_text(decode_text(raw, name, limit), name, last_key_wins=last_key_wins)


def load(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> Any:
    return parse(read_file(path, limit), str(path), limit)


def parse_text(text: str, name: str, *, last_key_wins: bool = False) -> Any:
    if text.lstrip().startswith("<"):
        raise InputError(f"{name}: an HTML page, not JSON (an error or login page?); fetch the file again")
    if not text.strip():
        raise InputError(f"{name}: the file is empty; fetch it again")

    def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members = dict(pairs)
        if len(members) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise InputError(f"{name}: duplicate key {brief(key)!r}, so its value is ambiguous; get an unedited copy")
        return members

    try:
        value = json.loads(text, object_pairs_hook=None if last_key_wins else unique_keys)
    except RecursionError:
        raise _too_deep(name) from None
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{name}: not valid JSON at {where} ({error.msg}); fetch it again") from error
    except ValueError as error:
        raise InputError(f"{name}: holds an integer of thousands of digits; get an unedited copy") from error
    _refuse_deep_or_infinite({"": value}, name, ())
    return value


def field_path(parts: Any) -> str:
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{brief(part)}" for part in parts)
    return path.lstrip(".") or "the top level"


def _too_deep(name: str) -> InputError:
    return InputError(f"{name}: nested deeper than the limit of {MAX_DEPTH} levels; check that it is the right file")


def _refuse_deep_or_infinite(container: Any, name: str, path: tuple[str | int, ...]) -> None:
    if len(path) > MAX_DEPTH:
        raise _too_deep(name)
    for key, value in container.items() if type(container) is dict else enumerate(container):
        kind = type(value)
        if kind is dict or kind is list:
            _refuse_deep_or_infinite(value, name, (*path, key))
        elif kind is float and not math.isfinite(value):
            found = json.dumps(value)
            raise InputError(f"{name}: {field_path((*path, key))} is {found}, which JSON forbids; get an unedited copy")
