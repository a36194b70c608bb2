"""Every version of each URL, with the times at which it was first and last seen."""

import json
import re
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from replay.errors import SourceError
from replay.hashing import sha256
from replay.store.files import locked, write_json

_URL_FIRST = re.compile(rb'{\n "url": "([ !#-\[\]-~]*)",\n')
"""How a record starts, if its URL needs no escapes."""


@dataclass(frozen=True)
class Version:
    sha256: str | None
    """None while the file was gone."""
    first_seen: float
    last_seen: float


class History:
    def __init__(self, root: Path) -> None:
        self.folder = root / "history"
        self._lock = root / "locks" / "history"

    def versions(self, url: str) -> list[Version]:
        path = self._path(url)
        return self.read(path)[1] if path.exists() else []

    def record(self, url: str, content: str | None) -> None:
        """Note what the URL holds now. An absence is recorded only of a file that was once there."""
        now = time.time()
        with locked(self._lock):
            versions = self.versions(url)
            if versions and versions[-1].sha256 == content:
                versions[-1] = replace(versions[-1], last_seen=now)
            elif versions or content:
                versions.append(Version(content, now, now))
            else:
                return
            write_json(self._path(url), {"url": url, "versions": [asdict(version) for version in versions]})

    def paths(self) -> list[Path]:
        return sorted(self.folder.glob("*.json"))

    def urls(self) -> list[str]:
        """In order. Only the start of each record is read, since a rolling file's versions grow without end."""
        return sorted(self._url_in(path) for path in self.paths())

    def _url_in(self, path: Path) -> str:
        with path.open("rb") as file:
            start = _URL_FIRST.match(file.readline() + file.readline())
        return start[1].decode() if start else self.read(path)[0]

    def __iter__(self) -> Iterator[tuple[str, list[Version]]]:
        return iter(sorted((self.read(path) for path in self.paths()), key=lambda entry: entry[0]))

    def _path(self, url: str) -> Path:
        return self.folder / f"{sha256(url)}.json"

    @staticmethod
    def read(path: Path) -> tuple[str, list[Version]]:
        try:
            entry = json.loads(path.read_bytes())
            return entry["url"], [Version(**version) for version in entry["versions"]]
        except (ValueError, KeyError, TypeError):
            raise SourceError(f"{path}: the record is damaged; run `replay store verify --repair`") from None
