"""Large files into the store: resumed, hashed as they stream, and never kept unless the hash is right."""

import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from replay import jsontext
from replay.errors import HashMismatchError, InputError, RefusedError, SourceError
from replay.progress import Progress
from replay.sources.http import Http, TransientError, declared_length, range_start, total_length
from replay.sources.links import public_name
from replay.store.store import Store

MAX_SHARD_BYTES = 128 * 2**30
MAX_SIDE_FILE_BYTES = 256 * 2**20
MAX_SHARD_HEADER_BYTES = 100_000_000
PARALLEL_DOWNLOADS = 4
MAX_REFRESHES = 3
PROGRESS_BYTES = 2**16
"""An attempt that got this far is not counted against the retries."""


@dataclass(frozen=True)
class Remote:
    name: str
    sha256: str
    url: str
    size: int | None = None
    refresh: Callable[[], str] | None = None
    """Gives a new link once this one has expired."""


def size_limit(name: str) -> int:
    return MAX_SHARD_BYTES if name.endswith(".safetensors") else MAX_SIDE_FILE_BYTES


def download_all(remotes: Sequence[Remote], http: Http, store: Store, progress: Progress) -> None:
    stop = threading.Event()
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        try:
            list(pool.map(lambda remote: _Download(remote, http, store, progress, stop).run(), remotes))
        finally:
            stop.set()


class _Download:
    def __init__(self, remote: Remote, http: Http, store: Store, progress: Progress, stop: threading.Event) -> None:
        self.remote, self.http, self.store, self.progress, self.stop = remote, http, store, progress, stop
        self.url = remote.url
        self.part = store.folder("partial") / store.whole_path(remote.sha256).name
        self.hasher = hashlib.sha256()
        self.length = 0
        self.furthest = 0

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
        """Wrong bytes are the publisher's only if two whole copies are wrong in the same way."""
        wrong: list[str] = []
        for _ in range(3):
            self._until_complete()
            found = self.hasher.hexdigest()
            if found == self.remote.sha256:
                return
            if found in wrong:
                self._refuse_substitutes()
                raise HashMismatchError(public_name(self.url), self.remote.sha256, found)
            wrong.append(found)
            self._restart()
        raise SourceError(f"{public_name(self.url)}: each download gave other bytes; check the network and try again")

    def _until_complete(self) -> None:
        refusals, refused_at = 0, self.length
        while True:
            try:
                return self.http.retrying(self.url, self._attempt)
            except RefusedError:
                refusals, refused_at = (1 if self.length > refused_at else refusals + 1), self.length
                if self.remote.refresh is None or refusals > MAX_REFRESHES:
                    raise
                self.url = self.remote.refresh()

    def _attempt(self) -> None:
        if self.hasher.hexdigest() == self.remote.sha256:
            return
        try:
            self._transfer()
        except TransientError as error:
            error.progressed = self.length >= self.furthest + PROGRESS_BYTES
            self.furthest = max(self.furthest, self.length)
            raise

    def _transfer(self) -> None:
        with self.http.get(self.url, f"bytes={self.length}-") as response:
            if response.status_code == 416:
                return
            start, total = range_start(response), total_length(response)
            if start is None:
                sent = declared_length(response)
                only_the_range = sent is not None and self.length + sent == self.remote.size
                start = self.length if only_the_range else 0
                total = None if sent is None else start + sent
            if start != self.length:
                self._restart()
                if start:
                    raise TransientError("the server sent a range that was not asked for")
            limit = size_limit(self.remote.name)
            if (total or 0) > limit:
                raise jsontext.too_large(public_name(self.url), limit)
            expected = total or self.remote.size
            with self.part.open("ab", buffering=0) as file:
                for block in self.http.body(response):
                    if self.stop.is_set():
                        raise SourceError("the download was stopped")
                    view = memoryview(block)
                    while view:
                        view = view[file.write(view) :]
                    self._count(block)
                    expected = expected or self._shard_size()
                    if self.length > min(expected or limit, limit):
                        raise InputError(
                            f"{public_name(self.url)}: the body runs past the file's end; check the source"
                        )
            if self.length < (expected or 0):
                raise TransientError("the connection was cut")

    def _shard_size(self) -> int | None:
        """A safetensors header says where the file ends, which bounds a body that declares no length."""
        if not self.remote.name.endswith(".safetensors") or self.length < 8:
            return None
        with self.part.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            if header_bytes <= MAX_SHARD_HEADER_BYTES:
                if self.length < 8 + header_bytes:
                    return None
                header = jsontext.parse(file.read(header_bytes), public_name(self.url))
                try:
                    ends = [int(entry["data_offsets"][1]) for key, entry in header.items() if key != "__metadata__"]
                    return 8 + header_bytes + max(ends, default=0)
                except (AttributeError, LookupError, TypeError, ValueError):
                    pass
        self._refuse_substitutes()
        raise InputError(f"{public_name(self.url)}: not a safetensors file; check the source")

    def _refuse_substitutes(self) -> None:
        refuse_placeholder(self.part, public_name(self.url))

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
        self.hasher, self.length = hashlib.sha256(), 0


def refuse_placeholder(path: Path, name: str) -> None:
    """An error page or a Git LFS pointer in a file's place is a fault of the copy, not a lie."""
    with path.open("rb") as file:
        start = file.read(256)
    if jsontext.looks_like_html(start):
        raise InputError(f"{name}: an HTML page (an error or login page?), not the file; fetch it again")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{name}: a Git LFS pointer, not the file; run `git lfs pull`")
