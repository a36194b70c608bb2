"""HTTP GET for unreliable servers: timeouts, backoff, Retry-After, and only ever http or https."""

import ipaddress
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import urljoin, urlsplit

import requests
import urllib3

from replay.errors import NotFoundError, RefusedError, SourceError
from replay.jsontext import is_error_page, too_large
from replay.sources.links import is_url, public_name
from replay.version import __version__

USER_AGENT = f"grpo-replay/{__version__}"
MAX_REDIRECTS = 10

T = TypeVar("T")


@dataclass(frozen=True)
class RetryPolicy:
    attempts: int = 5
    timeout: float = 30.0
    backoff: float = 0.5
    longest_wait: float = 120.0
    slowest_rate: float = 1024.0
    """Bytes a second. Anything slower for a whole timeout counts as a stall."""


class TransientError(SourceError):
    """A fault that another attempt may not meet."""

    def __init__(self, reason: str, retry_after: float | None = None, *, progressed: bool = False) -> None:
        super().__init__(reason)
        self.retry_after = retry_after
        self.progressed = progressed


def is_local(url: str) -> bool:
    """Whether a URL names this machine or a private network outright. Host names are not resolved."""
    host = (urlsplit(url).hostname or "").rstrip(".")
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return host == "localhost" or host.endswith(".localhost") or host.replace(".", "").isdigit()


class Http:
    def __init__(self, patience: RetryPolicy | None = None, *, allow_local: bool = True) -> None:
        self.patience = patience or RetryPolicy()
        self._allow_local = allow_local
        self._session = requests.Session()
        self._session.headers["User-Agent"] = USER_AGENT

    def read(self, url: str, limit: int, *, fresh: bool = False) -> bytes:
        """A JSON document, and never an error page. With `fresh`, it is fetched past any cache."""

        def attempt() -> bytes:
            with self.get(url, fresh=fresh) as response:
                if (declared_length(response) or 0) > limit:
                    raise too_large(public_name(url), limit)
                raw = bytearray()
                for block in self.body(response):
                    raw += block
                    if len(raw) > limit:
                        raise too_large(public_name(url), limit)
            document = bytes(raw)
            if is_error_page(document):
                raise TransientError("the server sent an error page, not the file")
            return document

        return self.retrying(url, attempt)

    def size(self, url: str) -> int | None:
        """Prove that a file can be had, and learn its size. A presigned link allows GET but not HEAD."""

        def attempt() -> int | None:
            with self.get(url, "bytes=0-0") as response:
                return total_length(response) if "Content-Range" in response.headers else declared_length(response)

        return self.retrying(url, attempt)

    def retrying(self, url: str, attempt: Callable[[], T]) -> T:
        failures = 0
        while True:
            try:
                return attempt()
            except TransientError as error:
                failures = 1 if error.progressed else failures + 1
                wait = error.retry_after or self.patience.backoff * 2 ** (failures - 1)
                if failures >= self.patience.attempts or wait > self.patience.longest_wait:
                    raise SourceError(f"{public_name(url)}: {error}; check the address and try again later") from None
                time.sleep(wait)

    @contextmanager
    def get(self, url: str, byte_range: str | None = None, *, fresh: bool = False) -> Iterator[requests.Response]:
        headers = {"Range": byte_range, "Accept-Encoding": "identity"} if byte_range else {}
        location = url
        if fresh:
            headers |= {"Cache-Control": "no-cache", "Pragma": "no-cache"}
            # A CDN ignores those headers. A link that has a query may be signed, and so must stay as it is.
            if "?" not in url:
                location = f"{url.partition('#')[0]}?fresh={secrets.token_hex(8)}"
        for _ in range(MAX_REDIRECTS + 1):
            with self._send(location, headers) as response:
                if not response.is_redirect:
                    _raise_for_status(response, public_name(url), ranged=byte_range is not None)
                    yield response
                    return
                try:
                    location = urljoin(location, response.headers["Location"])
                except ValueError:
                    location = response.headers["Location"]
        raise SourceError(f"{public_name(url)}: a redirect loop (over {MAX_REDIRECTS} redirects); check the address")

    def _send(self, url: str, headers: dict[str, str]) -> requests.Response:
        if not is_url(url):
            raise SourceError(f"{public_name(url)}: refused, since only http and https links are followed")
        if not self._allow_local and is_local(url):
            raise SourceError(f"{public_name(url)}: refused, since a public site may not link to a private address")
        try:
            # The adapter is called directly because a session reads a redirect's whole body, however long.
            request = self._session.prepare_request(requests.Request("GET", url, headers=headers))
            settings: Any = self._session.merge_environment_settings(url, {}, True, None, None)
            return self._session.get_adapter(url).send(request, timeout=self.patience.timeout, **settings)
        except requests.Timeout:
            raise TransientError("the server did not answer in time") from None
        except requests.exceptions.SSLError:
            raise SourceError(f"{public_name(url)}: the TLS certificate was not accepted; check the address") from None
        except requests.ConnectionError:
            raise TransientError("could not connect") from None
        except (requests.RequestException, ValueError):
            raise SourceError(f"{public_name(url)}: not a usable URL; check the address") from None

    def body(self, response: requests.Response) -> Iterator[bytes]:
        since, received = time.monotonic(), 0
        try:
            while block := response.raw.read1(2**20, decode_content=True):
                yield block
                received += len(block)
                if (elapsed := time.monotonic() - since) > self.patience.timeout:
                    if received < elapsed * self.patience.slowest_rate:
                        raise TransientError("the transfer stalled")
                    since, received = time.monotonic(), 0
        except urllib3.exceptions.TimeoutError:
            raise TransientError("the transfer stalled") from None
        except urllib3.exceptions.HTTPError:
            raise TransientError("the connection was cut") from None


def declared_length(response: requests.Response) -> int | None:
    return None if "Content-Encoding" in response.headers else _whole(response.headers.get("Content-Length", ""))


def total_length(response: requests.Response) -> int | None:
    return _whole(response.headers.get("Content-Range", "").rpartition("/")[2])


def range_start(response: requests.Response) -> int | None:
    return _whole(response.headers.get("Content-Range", "").removeprefix("bytes ").partition("-")[0])


def _whole(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 20 else None


def _raise_for_status(response: requests.Response, name: str, *, ranged: bool) -> None:
    status = response.status_code
    if status == 200 or (ranged and status in (206, 416)):
        return
    if status in (404, 410):
        raise NotFoundError(f"{name}: not found (HTTP {status})")
    if status in (401, 403):
        if "cf-mitigated" in response.headers or "html" in response.headers.get("Content-Type", ""):
            raise TransientError(f"the server answered with a challenge page (HTTP {status})")
        raise RefusedError(f"{name}: refused (HTTP {status}); the link may have expired")
    if status in (408, 425, 429) or status >= 500:
        raise TransientError(f"the server answered HTTP {status}", _retry_after(response))
    raise SourceError(f"{name}: the server answered HTTP {status}; check the address")


def _retry_after(response: requests.Response) -> float | None:
    value = response.headers.get("Retry-After", "")
    with suppress(ValueError, OverflowError):
        return float(value) if value.isdecimal() else max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return None
