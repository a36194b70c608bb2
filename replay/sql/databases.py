"""The user's folder of databases."""

from pathlib import Path

from replay.errors import InputError
from replay.store.files import plain_name

SQLITE_MAGIC = b"SQLite format 3\0"
"""The first bytes of every SQLite database."""


class DatabaseFolder:
    """A database may lie under the root itself, or under a folder such as dev_databases or dev/dev_databases."""

    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise InputError(f"{root}: no such folder; give --databases the folder that holds <db_id>/<db_id>.sqlite")
        self._root = root
        self._folders = [root, *sorted(root.glob("*_databases")), *sorted(root.glob("*/*_databases"))]

    def find(self, db_id: str) -> Path | None:
        """The database's file, or None. Raises InputError if it is there but cannot be trusted."""
        file_name = f"{plain_name(db_id, 'db_id')}.sqlite"
        paths = [folder / db_id / file_name for folder in self._folders]
        paths.append(self._root / file_name)
        for path in paths:
            if path.is_file():
                _require_whole_database(path)
                return path
        return None


def _require_whole_database(path: Path) -> None:
    with path.open("rb") as file:
        magic = file.read(len(SQLITE_MAGIC))
    if magic != SQLITE_MAGIC:
        raise InputError(f"{path}: not an SQLite database (a Git LFS pointer or a cut download?); fetch it again")
    # The sandbox opens databases as immutable, so it would not see a write-ahead log.
    log = path.with_name(f"{path.name}-wal")
    if log.exists() and log.stat().st_size:
        raise InputError(f"{log}: holds changes that are not in the database; open and close it once with sqlite3")
