"""Large files into the store: resumed, hashed as they stream, and never kept unless the hash is right."""

import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from replay import jsontext
from replay.errors import BadRequestError, HashMismatchError, InputError, RefusedError, SourceError
from replay.hashing import sha256
from replay.progress import Progress
from replay.sources.links import public_name
from replay.sources.retries import ErrorPageError, TransientError, retrying
from replay.store.store import Store

if TYPE_CHECKING:
    from replay.sources.http import Http
    from replay.sources.replies import Reply

MAX_SHARD_BYTES = 128 * 2**30
MAX_SIDE_FILE_BYTES = 256 * 2**20
PARALLEL_DOWNLOADS = 4
MAX_REFRESHES = 3
MAX_COPIES = 3
PROGRESS_BYTES = 2**16
"""An attempt that got this far is not counted against the retries."""

_EXPIRED = (RefusedError, BadRequestError)
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class Remote:
    name: str
    sha256: str
    url: str
    size: int | None = None
    refresh: Callable[[], str] | None = None
    """Gives a new link once this one has expired."""
    is_exported: bool = False
    """An export is written with the right bytes, so wrong ones in it are not the publisher's."""


def size_limit(name: str) -> int:
    """The most bytes that a checkpoint's file of this name may have."""
    return MAX_SHARD_BYTES if name.endswith(".safetensors") else MAX_SIDE_FILE_BYTES


def probed(remote: Remote, http: "Http") -> Remote:
    """The remote with a link that answers, renewed if it had expired, and with the size that the server gives."""
    url = remote.url
    try:
        size = http.size(url)
    except _EXPIRED:
        if remote.refresh is None or (url := remote.refresh()) == remote.url:
            raise
        size = http.size(url)
    if (size or 0) > size_limit(remote.name):
        raise jsontext.too_large(public_name(url), size_limit(remote.name))
    return replace(remote, url=url, size=size)


def download_all(remotes: Sequence[Remote], http: "Http", store: Store, progress: Progress) -> None:
    """Put each file in the store. Raises HashMismatchError only for wrong bytes that a fresh copy has too."""
    stop = threading.Event()
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        try:
            list(pool.map(lambda remote: _Download(remote, http, store, progress, stop).run(), remotes))
        finally:
            stop.set()


class _Download:
    def __init__(self, remote: Remote, http: "Http", store: Store, progress: Progress, stop: threading.Event) -> None:
        self.remote = remote
        self.http = http
        self.store = store
        self.progress = progress
        self.stop = stop
        self.url = remote.url
        self.part = store.folder("partial") / store.whole_path(remote.sha256).name
        self.hasher = hashlib.sha256()
        self.length = 0
        self.furthest = 0
        self.past_caches = False
        self.may_be_cut = False

    @property
    def is_right(self) -> bool:
        return self.hasher.hexdigest() == self.remote.sha256

    def run(self) -> None:
        with self.store.lock(self.part.name):
            if self.store.has(self.remote.sha256):
                return
            self._load_part()
            try:
                self._until_right()
            except (HashMismatchError, InputError):
                self.part.unlink(missing_ok=True)
                raise
            with self.part.open("ab") as file:
                os.fsync(file.fileno())
            self.store.adopt(self.part, self.remote.sha256)

    def _until_right(self) -> None:
        """Wrong bytes are the publisher's only if a whole copy from past any cache is wrong in the same way."""
        wrong: list[str] = []
        for _ in range(MAX_COPIES):
            self._until_complete()
            if self.is_right:
                return
            found = self.hasher.hexdigest()
            if found in wrong and not self.may_be_cut:
                raise HashMismatchError(
                    public_name(self.url), self.remote.sha256, found, is_exported=self.remote.is_exported
                )
            wrong.append(found)
            self._restart()
            self.furthest = 0
            self.past_caches = True
        reason = "it came with no length, and never whole" if self.may_be_cut else "each download gave other bytes"
        raise SourceError(f"{public_name(self.url)}: {reason}; check the network and try again")

    def _until_complete(self) -> None:
        refusals = 0
        refused_at = self.length
        while True:
            try:
                return retrying(self.url, self._attempt, self.http.patience)
            except _EXPIRED:
                refusals = 1 if self.length > refused_at else refusals + 1
                refused_at = self.length
                if self.remote.refresh is None or refusals > MAX_REFRESHES:
                    raise
                self.url = self.remote.refresh()

    def _attempt(self) -> None:
        if self.stop.is_set():
            raise SourceError("the download was stopped")
        if self.is_right:
            return
        try:
            with self.http.get(self.url, f"bytes={self.length}-", fresh=self.past_caches) as reply:
                if reply.status != 416:
                    self._append(reply)
            self._refuse_substitute()
        except ErrorPageError:
            self.past_caches = True
            raise
        except TransientError as error:
            error.progressed = self.length >= self.furthest + PROGRESS_BYTES
            self.furthest = max(self.furthest, self.length)
            raise

    def _append(self, reply: "Reply") -> None:
        name = public_name(self.url)
        limit = size_limit(self.remote.name)
        expected = self._line_up(reply) or self.remote.size
        if (expected or 0) > limit:
            raise jsontext.too_large(name, limit)
        self.may_be_cut = expected is None and not reply.shows_its_end
        with self.part.open("ab", buffering=0) as file:
            for block in reply.blocks():
                if self.stop.is_set():
                    raise SourceError("the download was stopped")
                view = memoryview(block)
                while view:
                    view = view[file.write(view) :]
                self._count(block)
                if self.length > (expected or limit):
                    raise InputError(f"{name}: the body runs past the file's end; check the source")
        if self.length < (expected or 0):
            raise TransientError("the connection was cut")

    def _line_up(self, reply: "Reply") -> int | None:
        """Make the part end where the body starts. Returns the file's length, if the reply gives it."""
        if not self.length and not reply.range_start:
            return reply.file_length
        if reply.range_start == self.length and not reply.is_encoded:
            return reply.file_length
        if reply.range_start:
            self._restart()
            raise TransientError("the server sent a range that cannot be joined to what we have")
        if reply.range_start is None and reply.body_length and self.length + reply.body_length == self.remote.size:
            return self.remote.size
        # An error page must not cost the gigabytes that we have.
        if _is_error_page(reply.peek(), self.remote.name) and sha256(reply.peek()) != self.remote.sha256:
            raise ErrorPageError
        self._restart()
        return reply.file_length

    def _refuse_substitute(self) -> None:
        if self.is_right:
            return
        start = _start_of(self.part)
        _refuse_lfs_pointer(start, public_name(self.url))
        if _is_error_page(start, self.remote.name):
            self._restart()
            raise ErrorPageError

    def _load_part(self) -> None:
        self.part.touch()
        with self.part.open("rb") as file:
            while block := file.read(2**22):
                self._count(block)

    def _count(self, block: bytes) -> None:
        self.hasher.update(block)
        self.length += len(block)
        self.progress.advance(len(block))

    def _restart(self) -> None:
        self.progress.advance(-self.length)
        self.part.write_bytes(b"")
        self.hasher = hashlib.sha256()
        self.length = 0


def refuse_placeholder(path: Path, name: str) -> None:
    """An error page or a Git LFS pointer in a file's place is a fault of the copy, not a lie."""
    start = _start_of(path)
    _refuse_lfs_pointer(start, name)
    if jsontext.looks_like_html(start):
        raise InputError(f"{name}: an HTML page (an error or login page?), not the file; fetch it again")
    if jsontext.is_error_object(start):
        raise InputError(f"{name}: a server's error message, not the file; fetch it again")


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(jsontext.MAX_ERROR_BYTES + 1)


def _refuse_lfs_pointer(start: bytes, name: str) -> None:
    if start.startswith(_LFS_POINTER):
        raise InputError(f"{name}: a Git LFS pointer, not the file; run `git lfs pull`")


def _is_error_page(start: bytes, file_name: str) -> bool:
    """Whether bytes that are not the file's are a server's complaint."""
    if file_name.endswith(".json"):
        return jsontext.is_error_page(start)
    if file_name.endswith(".safetensors"):
        # The length that opens a shard has zero bytes, and text has none.
        return b"\0" not in start
    is_one_short_line = len(start) <= jsontext.MAX_ERROR_BYTES and b"\n" not in start.strip()
    return is_one_short_line or jsontext.looks_like_html(start) or jsontext.is_error_object(start)
