"""HTTP GET for unreliable servers: a deadline, retries, a way past caches, and only ever http or https."""

import io
import ipaddress
import secrets
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests

from replay.errors import SourceError
from replay.jsontext import is_error_object, is_error_page, looks_like_html, too_large
from replay.sources.deadline import Deadline, DeadlineAdapter
from replay.sources.links import is_url, public_name
from replay.sources.replies import Reply
from replay.sources.retries import AddressError, ErrorPageError, RetryPolicy, TransientError, retrying
from replay.version import __version__

USER_AGENT = f"grpo-replay/{__version__}"
MAX_REDIRECTS = 10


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
        # A session only reads the proxy and certificate settings. It would add .netrc's passwords to the publisher's
        # links if it prepared a request, and read a redirect's whole body, however long, if it sent one.
        self._session = requests.Session()
        self._adapter = DeadlineAdapter()
        self._settings: dict[tuple[str, ...], Any] = {}

    def read(self, url: str, limit: int, *, fresh: bool = False) -> bytes:
        """A JSON document, and never an error page. With `fresh`, it is fetched past any cache."""
        past_caches = fresh

        def attempt() -> bytes:
            nonlocal past_caches
            with self.get(url, fresh=past_caches) as reply:
                document = _whole_body(reply, public_name(url), limit)
            if is_error_page(document):
                past_caches = True
                raise ErrorPageError(is_empty=not document.strip(b"\0"))
            return document

        return retrying(url, attempt, self.patience)

    def size(self, url: str) -> int | None:
        """Prove that a file can be had, and learn its size. A presigned link allows GET but not HEAD."""

        def attempt() -> int | None:
            with self.get(url, "bytes=0-0") as reply:
                may_be_a_page = reply.status == 200 and (looks_like_html(reply.peek()) or is_error_object(reply.peek()))
                return None if may_be_a_page else reply.file_length

        return retrying(url, attempt, self.patience)

    @contextmanager
    def get(self, url: str, byte_range: str | None = None, *, fresh: bool = False) -> Iterator[Reply]:
        """One attempt: the reply at the end of any redirects, if its status is good."""
        headers = {"User-Agent": USER_AGENT, "Accept": "*/*", "Accept-Encoding": "gzip, deflate"}
        if byte_range:
            headers |= {"Range": byte_range, "Accept-Encoding": "identity"}
        if fresh:
            headers |= {"Cache-Control": "no-cache", "Pragma": "no-cache"}
        deadline = Deadline(self.patience.timeout, self.patience.slowest_rate)
        visited: list[str] = []
        location = url
        while len(visited) <= MAX_REDIRECTS:
            # A server may redirect only to drop our query, and must then be asked without it.
            asked = _unseen_by_caches(location) if fresh and location not in visited else location
            visited.append(location)
            with self._send(asked, headers, deadline) as response:
                if not response.is_redirect:
                    deadline.renew()
                    reply = Reply(response, deadline)
                    reply.raise_for_status(public_name(url), ranged=byte_range is not None)
                    yield reply
                    return
                try:
                    location = urljoin(location, response.headers["Location"])
                except ValueError:
                    location = response.headers["Location"]
        raise SourceError(f"{public_name(url)}: a redirect loop (over {MAX_REDIRECTS} redirects); check the address")

    def _send(self, url: str, headers: dict[str, str], deadline: Deadline) -> requests.Response:
        if not is_url(url):
            raise SourceError(f"{public_name(url)}: refused, since only http and https links are followed")
        if not self._allow_local and is_local(url):
            raise SourceError(f"{public_name(url)}: refused, since a public site may not link to a private address")
        try:
            request = requests.Request("GET", url, headers=headers).prepare()
            return self._adapter.send_by(deadline, request, **self._settings_for(url))
        except (requests.RequestException, TimeoutError, ValueError) as error:
            raise _why_unanswered(error, public_name(url)) from None

    def _settings_for(self, url: str) -> Any:
        """Once for each server. Reading them from the environment takes a third as long as a small request."""
        server = urlsplit(url)[:2]
        if server not in self._settings:
            self._settings[server] = self._session.merge_environment_settings(url, {}, True, None, None)
        return self._settings[server]


def _unseen_by_caches(url: str) -> str:
    """A CDN ignores no-cache, but not a new query. A link that has a query may be signed, and must stay as it is."""
    address = url.partition("#")[0]
    return url if "?" in address else f"{address}?fresh={secrets.token_hex(8)}"


def _whole_body(reply: Reply, name: str, limit: int) -> bytes:
    if (reply.body_length or 0) > limit:
        raise too_large(name, limit)
    body = io.BytesIO()
    for block in reply.blocks():
        body.write(block)
        if body.tell() > limit:
            raise too_large(name, limit)
    return body.getvalue()


def _why_unanswered(error: Exception, name: str) -> SourceError:
    cause = _first_cause(error)
    if isinstance(error, requests.Timeout | TimeoutError):
        return TransientError("the server did not answer in time")
    if isinstance(cause, ssl.SSLCertVerificationError):
        return SourceError(f"{name}: the TLS certificate was not accepted; check the address")
    if isinstance(error, requests.exceptions.ProxyError):
        return TransientError("could not connect through the proxy")
    if isinstance(cause, ssl.SSLEOFError | ssl.SSLZeroReturnError):
        return TransientError("the connection was cut during the TLS handshake")
    if isinstance(error, requests.exceptions.SSLError):
        return AddressError("the TLS handshake failed")
    if isinstance(cause, socket.gaierror):
        return AddressError("the host name was not found")
    if isinstance(error, requests.ConnectionError):
        return TransientError("could not connect")
    if isinstance(error, requests.exceptions.InvalidSchema):
        return SourceError(f"{name}: the SOCKS proxy that is set needs PySocks; run: pip install 'requests[socks]'")
    return SourceError(f"{name}: not a usable URL; check the address, and the proxy's if one is set")


def _first_cause(error: BaseException) -> BaseException:
    """requests and urllib3 each wrap an error, either as the cause of theirs or as its argument."""
    wrapped = [each for each in (error.__cause__, *error.args) if isinstance(each, BaseException)]
    return _first_cause(wrapped[0]) if wrapped else error
