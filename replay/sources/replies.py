"""What a server's reply means: its status, its lengths and its body."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime

import requests
import urllib3

from replay.errors import BadRequestError, NotFoundError, RefusedError, SourceError
from replay.jsontext import MAX_ERROR_BYTES
from replay.sources.deadline import Deadline
from replay.sources.retries import TransientError

BLOCK_BYTES = 2**20
_CHALLENGE = re.compile(rb"<(!doctype html|html|head|body|title|script|h1)\b|^error code: 1\d{3}", re.IGNORECASE)
"""A web page, or the one line that Cloudflare sends in its place to a client that is no browser."""


@dataclass
class Reply:
    response: requests.Response
    deadline: Deadline
    _peeked: bytes = b""

    @property
    def status(self) -> int:
        return self.response.status_code

    @property
    def is_encoded(self) -> bool:
        """If so, its lengths and its range count compressed bytes, and say nothing of the file's."""
        return self._header("Content-Encoding").lower() not in ("", "identity")

    @property
    def shows_its_end(self) -> bool:
        """Whether a cut in its body would be noticed."""
        return "Content-Length" in self.response.headers or "chunked" in self._header("Transfer-Encoding").lower()

    @property
    def range_start(self) -> int | None:
        return _whole(self._header("Content-Range").removeprefix("bytes ").partition("-")[0])

    @property
    def body_length(self) -> int | None:
        return None if self.is_encoded else _whole(self._header("Content-Length"))

    @property
    def file_length(self) -> int | None:
        """The length of the whole file, of which the body may be a range."""
        if self.is_encoded or "Content-Range" not in self.response.headers:
            return self.body_length
        return _whole(self._header("Content-Range").rpartition("/")[2])

    def peek(self) -> bytes:
        """The start of the body: all of it, or more than any small error. `blocks` still yields it."""
        while len(self._peeked) <= MAX_ERROR_BYTES and (block := self._read()):
            self._peeked += block
        return self._peeked

    def blocks(self) -> Iterator[bytes]:
        """The body, decompressed."""
        if self._peeked:
            yield self._peeked
        while block := self._read():
            yield block

    def raise_for_status(self, name: str, *, ranged: bool) -> None:
        """Raises NotFoundError only if the site itself said so, and TransientError if asking again may help."""
        status = self.status
        if status == 200 or (ranged and status in (206, 416)):
            return
        if self._header("cf-mitigated") or (status in (401, 403) and self._holds_a_page()):
            raise TransientError(f"the server answered with a challenge page (HTTP {status})")
        if status in (404, 410):
            raise NotFoundError(f"{name}: not found (HTTP {status})")
        if status in (401, 403):
            raise RefusedError(f"{name}: refused (HTTP {status}); the link may have expired")
        if status == 400:
            raise BadRequestError(f"{name}: rejected (HTTP 400); the link may have expired")
        if status in (408, 425, 429) or status >= 500:
            raise TransientError(f"the server answered HTTP {status}", self._retry_after())
        raise SourceError(f"{name}: the server answered HTTP {status}; check the address")

    def _header(self, name: str) -> str:
        return self.response.headers.get(name, "").strip()

    def _read(self) -> bytes:
        try:
            block = self.response.raw.read1(BLOCK_BYTES, decode_content=True) or b""
        except urllib3.exceptions.TimeoutError:
            raise TransientError("the transfer stalled") from None
        except urllib3.exceptions.HTTPError:
            raise TransientError("the connection was cut") from None
        self.deadline.credit(len(block))
        return block

    def _holds_a_page(self) -> bool:
        """A bucket refuses in XML or with nothing, whatever type it declares."""
        body = self.peek().strip()
        if _CHALLENGE.search(body):
            return True
        is_a_buckets = not body or body.startswith((b"<?xml", b"<Error"))
        return "html" in self._header("Content-Type").lower() and not is_a_buckets

    def _retry_after(self) -> float:
        value = self._header("Retry-After")
        with suppress(ValueError, OverflowError):
            return float(value) if value.isdecimal() else parsedate_to_datetime(value).timestamp() - time.time()
        return 0.0


def _whole(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 20 else None
