"""Telling a prediction file's layout from its content, whatever it is called.

- An object, from key to query. BIRD's own has packed strings.
- A list, in JSON or JSON Lines: of queries, of [question, query], or of objects (`records`).
- A Parquet table (`parquet`), whose rows are read as such objects.
- Plain text, one query a line (`query_lines`).
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from replay import jsontext
from replay.errors import InputError
from replay.sql import parquet, query_lines, query_text, records
from replay.sql.gold import Question, split_lines, text_or_none
from replay.sql.predictions import SEPARATOR, System, unpack
from replay.wording import brief, count

_WHOLE_ENTRY = re.compile(r'\{.*\}|\[\s*["\d].*\]')

Entries = list[tuple[str, Any]]
"""The values of a list, each after its place in the file."""


def read_system(raw: bytes, name: str, questions: list[Question] | None, sql_fields: Sequence[str] = ()) -> System:
    """A prediction file in any layout, in the file's own order. Only plain text needs the questions."""
    if raw.startswith(parquet.MAGIC):
        return read_tables({name: raw}, name, sql_fields)
    text = jsontext.decode_text(raw, name, jsontext.MAX_BATCH_BYTES)
    try:
        data = jsontext.parse(raw, name, jsontext.MAX_BATCH_BYTES)
    except InputError as error:
        if _is_json_lines(text):
            system = _from_list(_json_lines(text, name), name, sql_fields)
        elif query_lines.is_meant_as_json(text):
            raise _as_the_users_own(error) from None
        else:
            system = _from_lines(text, name, questions)
    else:
        system = _from_json(data, name, sql_fields)
    return _with_oddities(system)


def read_tables(files: dict[str, bytes], name: str, sql_fields: Sequence[str]) -> System:
    """The rows of some Parquet files, given by name, as one system."""
    entries = [entry for file_name, raw in files.items() for entry in parquet.read_rows(raw, file_name)]
    return _with_oddities(_from_list(entries, name, sql_fields))


def _as_the_users_own(error: InputError) -> InputError:
    """The JSON reader's remedies are for files that were downloaded."""
    fault = str(error).rpartition("; ")[0]
    return InputError(f"{fault}; mend it, or write it again as JSON, JSON Lines or one query a line")


def _is_json_lines(text: str) -> bool:
    """Whether the first line is a whole value. One quoted query among bare ones is a spreadsheet's work."""
    lines = [line.strip() for line in split_lines(text) if line.strip()]
    if len(lines) < 2:
        return False
    if _WHOLE_ENTRY.fullmatch(lines[0]):
        return lines[1].startswith(lines[0][0])
    return all(line.startswith('"') or line == "null" for line in lines) and lines[0].endswith(('"', "null"))


def _json_lines(text: str, name: str) -> Entries:
    entries = []
    for number, line in enumerate(split_lines(text), start=1):
        if line.strip():
            where = f"{name}: line {number}"
            try:
                entries.append((where, jsontext.parse_text(line, where)))
            except InputError as error:
                message = str(_as_the_users_own(error))
                raise InputError(message.replace("at line 1, column", "at column")) from None
    return entries


def _from_lines(text: str, name: str, questions: list[Question] | None) -> System:
    if questions is None:
        raise InputError(f"--gold is missing, and {name} holds only queries; give dev.json or dev_gold.sql")
    file = query_lines.read(text, name, questions)
    system = System(name, [], notes=file.notes, may_be_gold=all(line.db_id for line in file.lines))
    for line in file.lines:
        prediction = unpack(line.text, f"{name}: line {line.number}")
        system.predictions.append(replace(prediction, db_id=line.db_id) if line.db_id else prediction)
    for guess in file.guesses:
        system.infer(guess)
    return system


def _from_json(data: Any, name: str, sql_fields: Sequence[str]) -> System:
    if isinstance(data, list):
        return _from_list([(f"{name}: [{index}]", value) for index, value in enumerate(data)], name, sql_fields)
    if not isinstance(data, dict) or records.has_query_field(data, sql_fields):
        # JSON Lines with a single line.
        return _from_list([(f"{name}: line 1", data)], name, sql_fields)
    entries = [(f"{name}: {brief(key)!r}", value) for key, value in data.items()]
    if entries and all(isinstance(value, dict) for value in data.values()):
        return records.read(entries, name, sql_fields, keys=list(data))
    predictions = [replace(unpack(value, where), key=key) for key, (where, value) in zip(data, entries, strict=True)]
    system = System(name, predictions, is_standard=True)
    bare = sum(each.db_id is None and each.candidates != (None,) for each in predictions)
    if bare:
        system.notes.append(f"{count(bare, 'prediction')} without the separator, and read whole as SQL")
    return system


def _from_list(entries: Entries, name: str, sql_fields: Sequence[str]) -> System:
    if not entries:
        raise InputError(f"{name}: holds no prediction; check that it is the right file")
    first_kind = _kind_of(entries[0][1])
    for where, value in entries:
        if _kind_of(value) is None:
            raise InputError(f"{where} is a list of {len(value):,}; write a query, [question, query] or an object")
        if _kind_of(value) != first_kind:
            raise InputError(f"{where} is {_kind_of(value)}, but the first entry is {first_kind}; write them all alike")
    if isinstance(entries[0][1], dict):
        return records.read(entries, name, sql_fields)
    if isinstance(entries[0][1], list):
        return _from_pairs(entries, name)
    return System(name, [unpack(value, where) for where, value in entries])


def _kind_of(value: Any) -> str | None:
    if isinstance(value, list):
        return "a pair" if len(value) == 2 else None
    return "an object" if isinstance(value, dict) else "a single value"


def _from_pairs(entries: Entries, name: str) -> System:
    """Each query follows its question's text or number."""
    predictions = []
    for where, (label, value) in entries:
        prediction = unpack(value, where)
        # In FINER-SQL's own layout only the query is packed, so a question may open as a query does.
        is_finers = prediction.db_id is not None and SEPARATOR not in str(label)
        if isinstance(label, str) and query_lines.is_surely_a_query(label) and not is_finers:
            raise InputError(
                f"{where} starts with a query; write [question, query], or an object with a list of predicted_sqls"
            )
        is_number = type(label) is int or (isinstance(label, str) and label.isdecimal())
        if is_number:
            predictions.append(replace(prediction, key=str(label)))
        else:
            predictions.append(replace(prediction, question=text_or_none(label)))
    return System(name, predictions, is_standard=True)


def _with_oddities(system: System) -> System:
    candidates = [sql for prediction in system.predictions for sql in prediction.candidates]
    texts = [sql for sql in candidates if sql is not None]
    if not texts:
        raise InputError(
            f"{system.name}: no value in it is text, so there is no SQL to grade; check that it is the right file"
        )
    oddities = {
        "not text, and scored as blank": len(candidates) - len(texts),
        "fenced in ```, which the official evaluator does not strip": sum("```" in sql for sql in texts),
        "with a line break or a tab spelt with a backslash, which SQLite does not read": sum(
            "\\" in sql and query_text.has_escapes(sql) for sql in texts
        ),
        "with a no-break space, which SQLite does not take for a space": sum("\xa0" in sql for sql in texts),
        "with accents as separate characters, which SQLite does not take for the joined ones": sum(
            not unicodedata.is_normalized("NFC", sql) for sql in texts
        ),
    }
    system.notes += [f"{count(number, 'prediction')} {oddity}" for oddity, number in oddities.items() if number]
    return system
