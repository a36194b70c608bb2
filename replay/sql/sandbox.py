"""Untrusted SQL, run read-only under limits on time, memory, rows and temporary files.

A sandbox lives in a worker process, because some limits bind a whole process, and because a query
that cannot be interrupted must be killed. A query that fails is a result, not an exception.
"""

import sqlite3
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from replay.isolation import kill_after
from replay.sql import finer
from replay.sql.metrics import Row

MAX_OPEN_CONNECTIONS = 8
INTERPRETER_BYTES = 2**30
"""Address space for Python and its libraries, on top of the limit."""
MMAP_BYTES = 2**31
"""How much of a database is mapped into memory rather than read."""
STEPS_BETWEEN_CLOCK_READS = 20_000
"""In instructions of SQLite's virtual machine."""
ROWS_PER_FETCH = 1000
MAX_ERROR_LENGTH = 200
GRACE_SECONDS = 1.0
"""A query stops itself at its limit. One stuck in a single long function is killed this much later."""

OUT_OF_RESOURCES = ("timeout", "limit")
"""The statuses of a query that a faster or larger machine might have finished."""

_READ_ACTIONS = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE)
_HARMLESS_PRAGMAS = ("table_info", "table_xinfo", "foreign_key_list", "index_list")
_DANGEROUS_FUNCTIONS = ("load_extension", "fts3_tokenizer")
_CONNECTION_PRAGMAS = ("temp_store = MEMORY", "query_only = ON", f"mmap_size = {MMAP_BYTES}")


@dataclass(frozen=True)
class Limits:
    """What one worker may spend on a question."""

    seconds: float = 30.0
    """The default is the official evaluator's."""
    memory: int = 2 * 10**9
    """Bytes."""
    rows: int = 10**6
    """Distinct rows."""


@dataclass(frozen=True)
class QueryResult:
    """How one query ended, and its rows if it ended well."""

    status: str
    """ok, error, refused, timeout or limit."""
    detail: str = ""
    seconds: float = 0.0
    columns: tuple[str, ...] = ()
    rows: Counter[Row] = field(default_factory=Counter)
    """How often each came, in order of first appearance."""


class Sandbox:
    """Runs queries one at a time, and keeps the latest connections open."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._connections: dict[tuple[Path, str], sqlite3.Connection] = {}
        self._refused = False

    def confine(self) -> None:
        """Limit memory and forbid writing files. This binds the process, so call it only in a worker."""
        with closing(sqlite3.connect(":memory:")) as connection:
            connection.execute(f"PRAGMA hard_heap_limit = {self.limits.memory}")
        # Windows has no such limits, and macOS refuses some.
        with suppress(ImportError, ValueError, OSError):
            import resource

            data_bytes = self.limits.memory + INTERPRETER_BYTES
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
            resource.setrlimit(resource.RLIMIT_DATA, (data_bytes, data_bytes))

    def run(
        self, database: Path, sql: str, seconds: float, *, pragma: str = "", first_rows: int | None = None
    ) -> QueryResult:
        """Run a query for at most `seconds`.

        `pragma` is one more setting for the connection. `first_rows` cuts the result quietly.
        """
        kill_after(self.limits.seconds + GRACE_SECONDS)
        began = time.monotonic()
        rows: Counter[Row] = Counter()
        self._refused = False
        try:
            connection = self._connect(database, pragma)
            connection.set_progress_handler(lambda: time.monotonic() - began > seconds, STEPS_BETWEEN_CLOCK_READS)
            with closing(connection.execute(sql)) as cursor:
                while batch := cursor.fetchmany(first_rows or ROWS_PER_FETCH):
                    rows.update(batch)
                    if len(rows) > self.limits.rows:
                        return QueryResult("limit", f"more than {self.limits.rows:,} distinct rows")
                    if first_rows:
                        break
                columns = tuple(column[0] for column in cursor.description or ())
        except MemoryError:
            rows.clear()
            return QueryResult("limit", "out of memory")
        except (sqlite3.Error, sqlite3.Warning, ValueError, OverflowError) as error:
            if getattr(error, "sqlite_errorname", "") == "SQLITE_INTERRUPT":
                return _timed_out(seconds)
            if self._refused:
                return QueryResult("refused", "not a read-only query")
            return QueryResult("error", str(error)[:MAX_ERROR_LENGTH])
        elapsed = time.monotonic() - began
        if elapsed > seconds:
            return _timed_out(seconds)
        return QueryResult("ok", seconds=elapsed, columns=columns, rows=rows)

    def run_as_finer(self, database: Path, sql: str) -> tuple[QueryResult, list[finer.Record]]:
        """Run a query with the settings of FINER-SQL's own sandbox. One that fails has no records."""
        seconds = self.limits.seconds
        result = self.run(database, sql, seconds, pragma="case_sensitive_like = ON", first_rows=finer.MAX_ROWS)
        try:
            return result, finer.as_records(result.columns, list(result.rows))
        except UnicodeDecodeError:
            return QueryResult("error", "a blob that is not text"), []

    def _connect(self, database: Path, pragma: str) -> sqlite3.Connection:
        """No statement that passes the authorizer can change a connection, so one serves many queries."""
        if (database, pragma) in self._connections:
            return self._connections[database, pragma]
        if len(self._connections) >= MAX_OPEN_CONNECTIONS:
            oldest = next(iter(self._connections))
            self._connections.pop(oldest).close()

        uri = f"{database.absolute().as_uri()}?mode=ro&immutable=1"
        connection = sqlite3.connect(uri, uri=True, isolation_level=None, cached_statements=0)
        for setting in _CONNECTION_PRAGMAS:
            connection.execute(f"PRAGMA {setting}")
        if pragma:
            connection.execute(f"PRAGMA {pragma}")
        connection.set_authorizer(self._authorize)
        self._connections[database, pragma] = connection
        return connection

    def _authorize(self, action: int, first: str | None, second: str | None, *_: str | None) -> int:
        """SQLite's authorizer callback. What `first` and `second` name depends on the action."""
        is_allowed = (
            action in _READ_ACTIONS
            or (action == sqlite3.SQLITE_FUNCTION and second not in _DANGEROUS_FUNCTIONS)
            or (action == sqlite3.SQLITE_PRAGMA and (first or "").lower() in _HARMLESS_PRAGMAS)
            # SQLite asks this when a query uses a table-valued function.
            # The file is read-only in any case.
            or (action == sqlite3.SQLITE_UPDATE and first == "sqlite_master")
        )
        if is_allowed:
            return sqlite3.SQLITE_OK
        self._refused = True
        return sqlite3.SQLITE_DENY


def _timed_out(seconds: float) -> QueryResult:
    return QueryResult("timeout", f"over {seconds:.3g} s")
