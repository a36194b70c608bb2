"""One entry of FINER-SQL's cache against its gold, run again in a worker process."""

from collections.abc import Sequence
from pathlib import Path

from replay.sql import finer, metrics, query_text, versions
from replay.sql.judge import Judge
from replay.sql.metrics import Row
from replay.sql.sandbox import OUT_OF_RESOURCES, Sandbox

SHOWN_ROW_LENGTH = 60


def state_of(sandbox: Sandbox, database: Path, sql: str, cached: Sequence[finer.Record]) -> tuple[str, str]:
    """The entry's state (fresh, stale, unstable, unsupported, failed or slow) and the evidence."""
    result, records = sandbox.run_as_finer(database, sql)
    if result.status in OUT_OF_RESOURCES:
        return "slow", result.detail
    if result.status == "refused":
        return "unsupported", result.detail
    if result.status != "ok":
        return "unsupported" if versions.may_run_elsewhere(sql, result.detail) else "failed", result.detail
    our_rows = finer.value_set(records)
    cached_rows = finer.value_set(cached)
    if our_rows == cached_rows:
        return "fresh", ""

    odd_row = min(our_rows ^ cached_rows, key=repr)
    evidence = (
        f"distinct rows: {len(our_rows):,} now and {len(cached_rows):,} cached; "
        f"{repr(odd_row)[:SHOWN_ROW_LENGTH]} is in only one"
    )
    same_length = len(cached) == result.rows.total()
    is_cut = same_length and len(cached) == finer.MAX_ROWS
    if is_cut or query_text.reads_the_clock(sql) or metrics.rounded(our_rows) == metrics.rounded(cached_rows):
        return "unstable", evidence
    if cached and same_length and _ties_could_give(sandbox, database, sql, cached_rows):
        return "unstable", evidence
    # group_concat joins in no fixed order.
    joins_text = "group_concat" in sql.lower()
    if cached and joins_text and _letters_sorted(our_rows) == _letters_sorted(cached_rows):
        return "unstable", evidence
    return "unsupported" if versions.is_too_new(sql) else "stale", evidence


def _ties_could_give(sandbox: Sandbox, database: Path, sql: str, cached_rows: set[Row]) -> bool:
    """Whether another order of ties under a LIMIT could have given the cached rows."""
    if not Judge(sandbox, database, sql).depends_on_order():
        return False
    if query_text.has_inner_limit(sql):
        return True
    result, unlimited = sandbox.run_as_finer(database, query_text.without_limit(sql))
    has_seen_every_row = result.status == "ok" and result.rows.total() < finer.MAX_ROWS
    return not has_seen_every_row or cached_rows <= finer.value_set(unlimited)


def _letters_sorted(rows: set[Row]) -> set[Row]:
    """The rows with the characters of each text in order."""

    def letters_sorted(cell: object) -> object:
        return "".join(sorted(cell)) if isinstance(cell, str) else cell

    return {tuple(map(letters_sorted, row)) for row in rows}
