"""The user's folders of databases."""

import filecmp
from collections.abc import Sequence
from pathlib import Path

from replay.errors import InputError
from replay.store.files import plain_name

SQLITE_MAGIC = b"SQLite format 3\0"
"""The first bytes of every SQLite database."""

_INNER_FOLDERS = ("*_databases", "*/*_databases", "*/*/*_databases")


class DatabaseFolders:
    """A database may lie under a root itself, or under a folder such as dev_databases or bird/dev/dev_databases."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._inner: dict[Path, list[Path]] = {}
        for root in roots:
            if not root.is_dir():
                raise InputError(
                    f"{root}: no such folder; give --databases the folder that holds <db_id>/<db_id>.sqlite"
                )
            self._inner[root] = [folder for pattern in _INNER_FOLDERS for folder in sorted(root.glob(pattern))]

    def __str__(self) -> str:
        return " or ".join(map(str, self._inner))

    def find(self, db_id: str) -> Path | None:
        """The database's file, or None. Raises InputError if it cannot be trusted, or if two copies differ."""
        plain_name(db_id, "db_id")
        copies = [path for root in self._inner for path in self._copies_under(root, db_id)]
        for path in copies:
            _require_whole_database(path)
        for other in copies[1:]:
            if not other.samefile(copies[0]) and not filecmp.cmp(copies[0], other, shallow=False):
                raise InputError(
                    f"{copies[0]} and {other} differ, and both are database {db_id!r}; "
                    "give --databases only the folders to use"
                )
        return copies[0] if copies else None

    def _copies_under(self, root: Path, db_id: str) -> list[Path]:
        """A database in the very folder that the user named is the one meant, whatever lies deeper."""
        file_name = f"{db_id}.sqlite"
        if (root / db_id / file_name).is_file():
            return [root / db_id / file_name]
        paths = [folder / db_id / file_name for folder in self._inner[root]]
        # A loose file comes last: connecting to a wrong path leaves an empty one.
        return list(filter(Path.is_file, paths)) or list(filter(Path.is_file, [root / file_name]))


def _require_whole_database(path: Path) -> None:
    with path.open("rb") as file:
        magic = file.read(len(SQLITE_MAGIC))
    if magic != SQLITE_MAGIC:
        raise InputError(f"{path}: not an SQLite database (a Git LFS pointer or a cut download?); fetch it again")
    # The sandbox opens databases as immutable, so it would not see a write-ahead log.
    log = path.with_name(f"{path.name}-wal")
    if log.exists() and log.stat().st_size:
        raise InputError(f"{log}: holds changes that are not in the database; open and close it once with sqlite3")
