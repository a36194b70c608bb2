"""Gold questions from dev.json, JSON Lines or dev_gold.sql, and the databases that they name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.errors import InputError
from replay.store.files import plain_name
from replay.wording import brief

SQLITE_MAGIC = b"SQLite format 3\0"


@dataclass(frozen=True)
class Question:
    db_id: str
    sql: str
    id: int | str | None = None
    text: str | None = None
    difficulty: str | None = None


def text_field(entry: Any, key: str, where: str) -> str:
    value = entry.get(key) if isinstance(entry, dict) else None
    if not isinstance(value, str):
        raise InputError(f"{where}.{key} is {brief(repr(value), 40)}, expected text; check that it is the right file")
    return value


def _question(entry: Any, where: str) -> Question:
    sql, db_id = text_field(entry, "SQL", where), plain_name(text_field(entry, "db_id", where), f"{where}.db_id")
    number = entry.get("question_id")
    text, difficulty = (entry[key] if isinstance(entry.get(key), str) else None for key in ("question", "difficulty"))
    return Question(db_id, sql, number if type(number) in (int, str) else None, text, difficulty)


def _line(line: str, where: str) -> Question:
    sql, tab, db_id = line.rstrip().rpartition("\t")
    if not tab or not sql.strip() or " " in db_id.strip():
        raise InputError(f"{where} is not SQL, a tab and a database id; keep each gold on one line")
    return Question(plain_name(db_id.strip(), where), sql.strip())


def parse_gold(raw: bytes, name: str) -> list[Question]:
    text = jsontext.decode_text(raw, name)
    breaks = text.replace("\r\n", "\n").split("\n" if "\n" in text else "\r")
    lines = [(f"{name}: line {number}", line) for number, line in enumerate(breaks, 1) if line.strip()]
    if text.lstrip().startswith("{"):
        questions = [_question(jsontext.parse_text(line, where), where) for where, line in lines]
    elif not lines or text.lstrip().startswith(("[", "<")):
        questions = [_question(entry, f"{name}: [{i}]") for i, entry in enumerate(jsontext.parse_text(text, name))]
    else:
        questions = [_line(line, where) for where, line in lines]
    if not questions:
        raise InputError(f"{name}: holds no question; give dev.json or dev_gold.sql")
    return questions


def find_database(root: Path, db_id: str) -> Path | None:
    """Under the root itself, or under a folder such as dev_databases or dev/dev_databases inside it."""
    if not root.is_dir():
        raise InputError(f"{root}: no such folder; give --databases the folder that holds <db_id>/<db_id>.sqlite")
    file = f"{plain_name(db_id, 'db_id')}.sqlite"
    roots = (root, *sorted(root.glob("*_databases")), *sorted(root.glob("*/*_databases")))
    path = next((path for path in (*(each / db_id / file for each in roots), root / file) if path.is_file()), None)
    if path:
        with path.open("rb") as opened:
            if opened.read(16) != SQLITE_MAGIC:
                raise InputError(
                    f"{path}: not an SQLite database (a Git LFS pointer or a cut download?); fetch it again"
                )
        if (log := path.with_name(f"{file}-wal")).exists() and log.stat().st_size:
            raise InputError(f"{log}: holds changes that are not in the database; open and close it once with sqlite3")
    return path
