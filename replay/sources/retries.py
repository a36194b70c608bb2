"""How long to keep trying: long enough for a short outage, and not that long again for each link of a dead site.

urllib3's Retry sees a request only as far as its headers. Cut bodies, error pages and resumed downloads need this loop
too, so all share it.
"""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import urlsplit

from replay.errors import SourceError, UnansweredError
from replay.sources import traffic
from replay.sources.links import is_url, public_name
from replay.wording import printable

BRIEF_ATTEMPTS = 4
"""For a fault that waiting seldom mends."""
SILENT_SECONDS = 3.0
"""A wait longer than this is announced, and an attempt longer than this is too dear to make for each of many links."""
LINKS_BEFORE_REST = 3
REST_SECONDS = 60.0
MEMORY_SECONDS = 600.0
"""How long it counts against a host that we gave up on one of its links."""

T = TypeVar("T")
_log = logging.getLogger("replay")


@dataclass(frozen=True)
class RetryPolicy:
    attempts: int = 11
    timeout: float = 30.0
    """For the headers of a request, redirects included, and for any pause in its body."""
    backoff: float = 0.5
    longest_backoff: float = 10.0
    outage: float = 65.0
    """No new wait begins this long after the trouble did. The attempts and their backoff span as much."""
    longest_wait: float = 120.0
    """The longest Retry-After that is waited for."""
    slowest_rate: float = 1024.0
    """Bytes a second. A body that falls a whole timeout behind this has stalled."""


class TransientError(SourceError):
    """A fault that another attempt may not meet."""

    def __init__(self, reason: str, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after
        self.progressed = False
        """The attempt got further than any before it, so it is not counted."""


class ErrorPageError(TransientError):
    """The server said that all is well, and sent a complaint."""

    def __init__(self, *, is_empty: bool = False) -> None:
        super().__init__("the server sent an error page (an HTML page, a complaint or nothing), not the file")
        self.is_empty = is_empty


class AddressError(TransientError):
    """A fault that, from a host that has never answered, most likely means a mistyped address."""


@dataclass
class _Failures:
    """The links of one host that we gave up on lately."""

    total: int = 0
    in_a_row: int = 0
    last_at: float = -math.inf
    rest_until: float = -math.inf

    def attempts(self, usual: int) -> int:
        if time.monotonic() - self.last_at > MEMORY_SECONDS:
            self.total = 0
            self.in_a_row = 0
        if self.in_a_row:
            return 1
        # A host that serves some links and never others would win its patience back between each two.
        return usual if self.total < 2 else min(usual, 2)

    def add(self, *, was_slow: bool) -> None:
        self.total += 1
        self.in_a_row += 1
        self.last_at = time.monotonic()
        if was_slow and self.in_a_row >= LINKS_BEFORE_REST:
            self.rest_until = self.last_at + REST_SECONDS


@dataclass
class _Host:
    has_answered: bool = False
    outages: _Failures = field(default_factory=_Failures)
    brief_faults: _Failures = field(default_factory=_Failures)
    """Kept apart, so that a site that has a page for every missing file does not lose its patience for an outage."""

    def answered(self) -> None:
        self.has_answered = True
        self.outages.in_a_row = 0
        self.brief_faults.in_a_row = 0


hosts: defaultdict[str, _Host] = defaultdict(_Host)
"""For the whole process, since a range of turns opens its site many times."""


def retrying(url: str, attempt: Callable[[], T], policy: RetryPolicy) -> T:
    """What the attempt returns, once it raises no TransientError. Another SourceError when patience runs out."""
    host = hosts[urlsplit(url).netloc if is_url(url) else ""]
    if time.monotonic() < host.outages.rest_until:
        raise _gave_up(url, TransientError("the server has stopped answering"))
    failures = 0
    lost_seconds = 0.0
    is_announced = False
    while True:
        attempt_began = time.monotonic()
        try:
            result = attempt()
        except TransientError as transient:
            error = transient
        except SourceError:
            host.answered()
            raise
        else:
            host.answered()
            return result
        # A long transfer that is cut at its end was no outage while it ran.
        attempt_seconds = min(time.monotonic() - attempt_began, policy.timeout)
        lost_seconds += attempt_seconds
        if error.progressed:
            host.answered()
            failures = 0
            lost_seconds = 0.0
        failures += 1
        is_brief = isinstance(error, ErrorPageError) or (isinstance(error, AddressError) and not host.has_answered)
        record = host.brief_faults if is_brief else host.outages
        allowed = record.attempts(min(policy.attempts, BRIEF_ATTEMPTS) if is_brief else policy.attempts)
        wait = max(error.retry_after, min(policy.backoff * 2 ** (failures - 1), policy.longest_backoff))
        if failures >= allowed or lost_seconds >= policy.outage or wait > policy.longest_wait:
            record.add(was_slow=attempt_seconds > SILENT_SECONDS)
            raise _gave_up(url, error)
        lost_seconds += wait
        if not is_brief and not is_announced and lost_seconds > SILENT_SECONDS:
            is_announced = True
            seconds = max(policy.outage, wait)
            _log.warning("%s: %s; trying again for about %.0f s", printable(public_name(url)), error, seconds)
        time.sleep(wait)


def _gave_up(url: str, error: TransientError) -> SourceError:
    message = f"{public_name(url)}: {error}; check the address and try again later"
    traffic.note_unanswered(message)
    sent_a_page = isinstance(error, ErrorPageError) and not error.is_empty
    return SourceError(message) if sent_a_page else UnansweredError(message)
