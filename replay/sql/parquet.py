"""The rows of a Parquet file, such as the table of completions that TRL writes for each logged step."""

import io
from typing import Any

from replay import jsontext
from replay.errors import InputError, require_extra
from replay.wording import brief

MAGIC = b"PAR1"
ROWS_PER_BATCH = 256
"""A small file can repeat one long value in every row, so its size is counted as it is read."""
MAX_ROWS = 10**6


def read_rows(raw: bytes, name: str) -> list[tuple[str, dict[str, Any]]]:
    """Each row as an object, after its place in the file."""
    require_extra("pyarrow", "bundle")
    import pyarrow
    import pyarrow.parquet

    rows: list[tuple[str, dict[str, Any]]] = []
    size = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(io.BytesIO(raw)).iter_batches(ROWS_PER_BATCH):
            size += batch.nbytes
            if size > jsontext.MAX_BATCH_BYTES or len(rows) > MAX_ROWS:
                raise InputError(f"{name}: unpacks to more rows or text than we read; split it by step")
            row_type = pyarrow.struct(batch.schema)
            for row in batch.to_pylist():
                where = f"{name}: row {len(rows)}"
                rows.append((where, _decoded(row, row_type, where)))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{name}: not a whole Parquet file ({brief(error)}); copy it again") from None
    return rows


def _decoded(value: Any, kind: Any, where: str) -> Any:
    """Where messages differ in shape, TRL stores them, or their contents, as JSON text."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return jsontext.parse_text(value, where)
    if isinstance(value, dict):
        return {key: _decoded(member, kind.field(key).type, where) for key, member in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(member, kind.value_type, where) for member in value]
    return value
