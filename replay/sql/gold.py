"""The questions of a benchmark, each with its gold query.

A gold file is a JSON list (dev.json), the same entries as JSON Lines, or lines of SQL, a tab and a
database id (dev_gold.sql). Its content tells which, whatever it is called.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from replay import jsontext
from replay.errors import InputError
from replay.store.files import plain_name
from replay.wording import brief


@dataclass(frozen=True)
class Question:
    """A question's database and gold. dev_gold.sql gives none of the other fields."""

    db_id: str
    sql: str
    id: int | str | None = None
    text: str | None = None
    difficulty: str | None = None
    evidence: str | None = None
    """The hint that BIRD gives with the question."""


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
    questions = []
    for entry in parse_entries(raw, name):
        if isinstance(entry, InputError):
            raise entry
        questions.append(entry)
    return questions


def parse_entries(raw: bytes, name: str) -> list[Question | InputError]:
    """As `parse_gold`, but a malformed entry's error stands in its place."""
    text = jsontext.decode_text(raw, name)
    start = text.lstrip()[:1]
    if start in ("[", "<", ""):
        # The JSON reader has the better errors for a web page and for an empty file.
        listed = enumerate(jsontext.parse_text(text, name))
        entries = [_attempt(_from_entry, entry, f"{name}: [{index}]") for index, entry in listed]
    else:
        read = _from_json_line if start == "{" else _from_line
        lines = enumerate(split_lines(text), start=1)
        entries = [_attempt(read, line, f"{name}: line {number}") for number, line in lines if line.strip()]
    if not entries:
        raise InputError(f"{name}: holds no question; give dev.json or dev_gold.sql")
    return entries


def split_lines(text: str) -> list[str]:
    """Each line without its end. `splitlines` would also break at characters that may stand inside a query."""
    line_end = "\n" if "\n" in text else "\r"
    return [line.rstrip("\r") for line in text.removesuffix(line_end).split(line_end)]


def _attempt(read: Callable[[Any, str], Question], entry: Any, where: str) -> Question | InputError:
    try:
        return read(entry, where)
    except InputError as error:
        return error.with_traceback(None)


def _from_json_line(line: str, where: str) -> Question:
    return _from_entry(jsontext.parse_text(line, where), where)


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
        evidence=text_or_none(entry.get("evidence")),
    )


def _from_line(line: str, where: str) -> Question:
    sql, tab, db_id = line.rstrip().rpartition("\t")
    if not tab or not sql.strip() or " " in db_id.strip():
        raise InputError(f"{where} is not SQL, a tab and a database id; keep each gold on one line")
    return Question(db_id=plain_name(db_id.strip(), where), sql=sql.strip())
