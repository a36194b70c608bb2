"""The questions of a benchmark, each with its gold query, and the databases that they name.

A gold file is a JSON list (dev.json), the same entries as JSON Lines, or lines of SQL, a tab and a
database id (dev_gold.sql). Its content tells which, whatever it is called.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.errors import InputError
from replay.store.files import plain_name
from replay.wording import brief

SQLITE_MAGIC = b"SQLite format 3\0"
"""The first bytes of every SQLite database."""


@dataclass(frozen=True)
class Question:
    """A question's database and gold. dev_gold.sql gives none of the other fields."""

    db_id: str
    sql: str
    id: int | str | None = None
    text: str | None = None
    difficulty: str | None = None


def required_text(entry: Any, key: str, where: str) -> str:
    """A field of a JSON object that must be text. `where` names the object in the error."""
    value = entry.get(key) if isinstance(entry, dict) else None
    if not isinstance(value, str):
        shown = brief(repr(value), limit=40)
        raise InputError(f"{where}.{key} is {shown}, expected text; check that it is the right file")
    return value


def text_or_none(value: Any) -> str | None:
    """An optional value, which counts as absent unless it is text."""
    return value if isinstance(value, str) else None


def required_db_id(entry: Any, where: str) -> str:
    """An entry's database id, which must be safe to use as a file name."""
    return plain_name(required_text(entry, "db_id", where), f"{where}.db_id")


def parse_gold(raw: bytes, name: str) -> list[Question]:
    """The questions of a gold file in any of the three layouts. There is at least one."""
    text = jsontext.decode_text(raw, name)
    lines = _filled_lines(text, name)
    start = text.lstrip()[:1]
    if start == "{":
        questions = [_from_entry(jsontext.parse_text(line, where), where) for where, line in lines]
    elif start in ("[", "<", ""):
        # The JSON reader has the better errors for a web page and for an empty file.
        entries = jsontext.parse_text(text, name)
        questions = [_from_entry(entry, f"{name}: [{index}]") for index, entry in enumerate(entries)]
    else:
        questions = [_from_line(line, where) for where, line in lines]
    if not questions:
        raise InputError(f"{name}: holds no question; give dev.json or dev_gold.sql")
    return questions


def _filled_lines(text: str, name: str) -> list[tuple[str, str]]:
    """Each line that is not blank, after its place for messages."""
    # `splitlines` would also break at characters that may stand inside a query.
    line_end = "\n" if "\n" in text else "\r"
    lines = text.replace("\r\n", "\n").split(line_end)
    return [(f"{name}: line {number}", line) for number, line in enumerate(lines, start=1) if line.strip()]


def _from_entry(entry: Any, where: str) -> Question:
    sql = required_text(entry, "SQL", where)
    db_id = required_db_id(entry, where)
    question_id = entry.get("question_id")
    return Question(
        db_id=db_id,
        sql=sql,
        id=question_id if type(question_id) in (int, str) else None,
        text=text_or_none(entry.get("question")),
        difficulty=text_or_none(entry.get("difficulty")),
    )


def _from_line(line: str, where: str) -> Question:
    sql, tab, db_id = line.rstrip().rpartition("\t")
    if not tab or not sql.strip() or " " in db_id.strip():
        raise InputError(f"{where} is not SQL, a tab and a database id; keep each gold on one line")
    return Question(db_id=plain_name(db_id.strip(), where), sql=sql.strip())


def find_database(root: Path, db_id: str) -> Path | None:
    """The database's file, or None. Raises InputError if it is there but cannot be trusted.

    It may lie under the root itself, or under a folder such as dev_databases or dev/dev_databases.
    """
    if not root.is_dir():
        raise InputError(f"{root}: no such folder; give --databases the folder that holds <db_id>/<db_id>.sqlite")
    file_name = f"{plain_name(db_id, 'db_id')}.sqlite"
    folders = [root, *sorted(root.glob("*_databases")), *sorted(root.glob("*/*_databases"))]
    paths = [folder / db_id / file_name for folder in folders]
    paths.append(root / file_name)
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
