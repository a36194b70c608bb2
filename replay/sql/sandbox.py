"""SQL run inside a worker process, read-only, under limits on time, memory, rows and temporary files."""

import sqlite3
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from replay.sql import finer
from replay.sql.metrics import Row

_ALLOWED = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE)
_HARMLESS_PRAGMAS = ("table_info", "table_xinfo", "foreign_key_list", "index_list")
_DANGEROUS_FUNCTIONS = ("load_extension", "fts3_tokenizer")
OPEN_DATABASES = 8
INTERPRETER_BYTES = 2**30
"""Address space for Python and its libraries, on top of the limit."""


@dataclass(frozen=True)
class Limits:
    seconds: float = 30.0
    memory: int = 2 * 10**9
    rows: int = 10**6
    """Distinct rows."""


@dataclass(frozen=True)
class Ran:
    status: str
    """ok, error, refused, timeout or limit."""
    detail: str = ""
    seconds: float = 0.0
    columns: tuple[str, ...] = ()
    rows: Counter[Row] = field(default_factory=Counter)
    """How often each came, in order of first appearance."""


class Sandbox:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._connections: dict[tuple[Path, str], sqlite3.Connection] = {}
        self._refused = False

    def confine(self) -> None:
        """For the whole process, so only ever called in a worker."""
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.execute(f"PRAGMA hard_heap_limit = {self._limits.memory}")
        with suppress(ImportError, ValueError, OSError):  # Windows has no such limits, and macOS refuses some.
            import resource

            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
            resource.setrlimit(resource.RLIMIT_DATA, (self._limits.memory + INTERPRETER_BYTES,) * 2)

    def _authorize(self, action: int, first: str | None, second: str | None, *_: str | None) -> int:
        is_allowed = (
            action in _ALLOWED
            or (action == sqlite3.SQLITE_FUNCTION and second not in _DANGEROUS_FUNCTIONS)
            or (action == sqlite3.SQLITE_PRAGMA and (first or "").lower() in _HARMLESS_PRAGMAS)
            # SQLite asks this when a query uses a table-valued function. The file is read-only in any case.
            or (action == sqlite3.SQLITE_UPDATE and first == "sqlite_master")
        )
        self._refused |= not is_allowed
        return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY

    def _connect(self, database: Path, pragma: str) -> sqlite3.Connection:
        """No statement that passes the authorizer can change a connection, so one serves many queries."""
        if (database, pragma) not in self._connections:
            if len(self._connections) >= OPEN_DATABASES:
                self._connections.pop(next(iter(self._connections))).close()
            uri = f"{database.absolute().as_uri()}?mode=ro&immutable=1"
            connection = sqlite3.connect(uri, uri=True, isolation_level=None, cached_statements=0)
            for each in filter(None, ("temp_store = MEMORY", "query_only = ON", f"mmap_size = {2**31}", pragma)):
                connection.execute(f"PRAGMA {each}")
            connection.set_authorizer(self._authorize)
            self._connections[database, pragma] = connection
        return self._connections[database, pragma]

    def run(self, database: Path, sql: str, seconds: float, pragma: str = "", first: int | None = None) -> Ran:
        """`first` stops quietly after that many rows."""
        began, rows, self._refused = time.monotonic(), Counter[Row](), False
        try:
            connection = self._connect(database, pragma)
            connection.set_progress_handler(lambda: time.monotonic() - began > seconds, 20_000)
            with closing(connection.execute(sql)) as cursor:
                while batch := cursor.fetchmany(first or 1000):
                    rows.update(batch)
                    if len(rows) > self._limits.rows:
                        return Ran("limit", f"more than {self._limits.rows:,} distinct rows")
                    if first:
                        break
                columns = tuple(column[0] for column in cursor.description or ())
        except MemoryError:
            rows.clear()
            return Ran("limit", "out of memory")
        except (sqlite3.Error, sqlite3.Warning, ValueError, OverflowError) as error:
            if getattr(error, "sqlite_errorname", "") == "SQLITE_INTERRUPT":
                return Ran("timeout", f"over {seconds:.3g} s")
            return Ran("refused", "not a read-only query") if self._refused else Ran("error", str(error)[:200])
        took = time.monotonic() - began
        return Ran("timeout", f"over {seconds:.3g} s") if took > seconds else Ran("ok", "", took, columns, rows)

    def run_as_finer(self, database: Path, sql: str, seconds: float) -> tuple[Ran, list[finer.Record] | None]:
        """As FINER-SQL's own sandbox would answer. Text that it does not run has no row list."""
        if not finer.is_run(sql):
            return Ran("ok"), None
        ran = self.run(database, sql, seconds, "case_sensitive_like = ON", finer.MAX_ROWS)
        try:
            return ran, finer.as_records(ran.columns, list(ran.rows)) if ran.status == "ok" else None
        except UnicodeDecodeError:
            return Ran("error", "a blob that is not text"), None
