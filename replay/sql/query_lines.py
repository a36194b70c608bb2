"""Predictions as plain text: line n answers question n, and may end in a tab and its database id.

Such a file has no keys, so its count of lines is all that shows a shift. A blank line is a missing
answer. Blank lines are dropped only where they pad the file's ends, or space all of it evenly.
"""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from replay.errors import InputError
from replay.sql.gold import Question, split_lines
from replay.wording import count

_QUERY_WORD = r"(?:select|with|values|explain|pragma|insert|replace|update|delete|create|drop|alter|attach|vacuum)\b"
_QUERY_START = re.compile(rf"[\s\ufeff(]*(?:```(?:sql(?:ite)?)?\s*)?(?:{_QUERY_WORD}|/\*)", re.IGNORECASE)
_WRAPPED_QUERY = re.compile(rf"""\s*+(?:["']|\d++ *+[\t,;:.|]\s*+["']?|\w++\t)\s*+{_QUERY_WORD}""", re.IGNORECASE)
"""A query in quotes, or after a number or another column, as a spreadsheet or a data frame saves it."""
_CLAUSE_WORDS = "from|where|join|inner|left|on|and|or|group|order|having|limit|union|intersect|except"
_CLAUSE_START = re.compile(rf"\s*(?:\)|(?:{_CLAUSE_WORDS}|{_CLAUSE_WORDS.upper()})(?:\s|$))")
"""What goes on with a query. A capital and then small letters start a sentence."""
_OPEN_END = re.compile(r"(?:\b(?:union|all|intersect|except|as|in|exists)\s?\(?|\bfrom\s?\()$", re.IGNORECASE)
_SELECT = re.compile(r"\b(?:SELECT|select)\s")
_JSON_START = re.compile(r'\{|\[\s*(?:[\[{"\]]|$)')
_JSON_PART = re.compile(r'"\s*:\s*["\[{]|\\t-----|",\r?\n *"')
_NAME = re.compile(r"[\w.-]+")


class Line(NamedTuple):
    """A line of the file, numbered from 1, without the database id that it ended in."""

    number: int
    text: str
    db_id: str | None = None


@dataclass(frozen=True)
class QueryLines:
    """One line for each question."""

    lines: list[Line]
    notes: list[str]
    guesses: list[str]
    """Where another reader might pair the lines in another way."""


def is_surely_a_query(text: str) -> bool:
    """Whether text starts as a query, and is no question that opens with a word such as Select or With."""
    return _QUERY_START.match(text) is not None and mentions_a_query(text)


def mentions_a_query(text: str) -> bool:
    """Whether a SELECT stands anywhere in the text."""
    return _SELECT.search(text) is not None


def is_meant_as_json(text: str) -> bool:
    """Whether text that is not valid JSON is a broken JSON file or a web page, and not lines of SQL."""
    start = text.lstrip()
    if not start or _JSON_START.match(start):
        return True
    filled = [line for line in split_lines(text) if line.strip()]
    queries = sum(_QUERY_START.match(line) is not None for line in filled)
    if 2 * queries >= len(filled):
        return False
    is_mostly_strings = 2 * sum(line.lstrip().startswith('"') for line in filled) > len(filled)
    return start.startswith(("[", "<")) or is_mostly_strings or _JSON_PART.search(text) is not None


def read(text: str, name: str, questions: list[Question]) -> QueryLines:
    """The line of each question. Raises InputError if they cannot be paired one to one."""
    every_line = [Line(number, line) for number, line in enumerate(split_lines(text), start=1)]
    _require_queries(every_line, name)
    _require_one_line_each(every_line, name)
    open_ends = _open_ends(every_line)
    if open_ends and sum(bool(line.text.strip()) for line in every_line) > len(questions):
        raise _runs_on(open_ends[0], name)
    lines = _one_for_each_question(every_line, len(questions), name)
    is_spaced = lines[-1].number > len(lines)
    _require_db_ids_after_a_last_tab(lines, questions, name)
    lines = _without_db_ids(lines, {question.db_id for question in questions})

    blank = [line.number for line in lines if not line.text.strip()]
    odd = [line.number for line in lines if line.text.strip() and not _QUERY_START.match(line.text)]
    notes = []
    guesses = []
    if is_spaced:
        guesses.append("has a query for each question, so its blank lines are taken for spacing")
    if blank:
        notes.append(f"{count(len(blank), 'blank line')} taken for no answer, from line {blank[0]}")
    if blank and blank[-1] == lines[-1].number:
        guesses.append("its last line is blank, and may be padding that hides a line lost further up")
    if odd:
        guesses.append(f"{count(len(odd), 'line')} not starting as a query, from line {odd[0]}")
    if open_ends:
        guesses.append(f"line {open_ends[0].number} is taken for a query that was cut off, but may go on in the next")
    return QueryLines(lines, notes, guesses)


def _require_one_line_each(lines: list[Line], name: str) -> None:
    """A query over two lines and a missing one would leave the count right, and shift all between them."""
    for before, line in pairwise(lines):
        start = " ".join(before.text.split())
        if not _QUERY_START.match(start) or start.endswith(";") or not line.text.strip():
            continue
        is_indented_further = line.text[0].isspace() and not before.text[0].isspace()
        is_inner_part = (is_indented_further or start.endswith(",")) and not _QUERY_START.match(line.text)
        if _CLAUSE_START.match(line.text) or (is_inner_part and "\t" not in line.text):
            raise _runs_on(before, name)


def _open_ends(lines: list[Line]) -> list[Line]:
    """The lines that stop where a subquery could follow, and are followed by a query."""
    return [
        before
        for before, line in pairwise(lines)
        if _OPEN_END.search(" ".join(before.text.split())) and _QUERY_START.match(line.text)
    ]


def _runs_on(line: Line, name: str) -> InputError:
    return InputError(
        f"{name}: line {line.number + 1} seems to go on with the query of line {line.number}; "
        "write each query on one line, or give a JSON list of strings"
    )


def _require_queries(lines: list[Line], name: str) -> None:
    for line in lines:
        if not _QUERY_START.match(line.text) and _WRAPPED_QUERY.match(line.text):
            raise InputError(
                f"{name}: line {line.number} has a quote or another column before its query; "
                "write one bare query a line, or give valid JSON"
            )
    if not any(_QUERY_START.match(line.text) for line in lines):
        raise InputError(f"{name}: not valid JSON, and no line starts as a query; check that it is the right file")


def _one_for_each_question(lines: list[Line], questions: int, name: str) -> list[Line]:
    filled = [line for line in lines if line.text.strip()]
    if filled[-1].number <= questions <= len(lines):
        return lines[:questions]
    steps = {after.number - before.number for before, after in pairwise(filled)}
    if len(filled) == questions and len(steps) <= 1:
        return filled
    blank = len(lines) - len(filled)
    held = count(len(lines), "line") + (f" ({blank:,} blank)" if blank else "")
    raise InputError(
        f"{name}: {held}, but the gold has {count(questions, 'question')}; "
        "write one query a line in the gold's order, with a blank line for a missing answer and for nothing else"
    )


def _require_db_ids_after_a_last_tab(lines: list[Line], questions: list[Question], name: str) -> None:
    """A column of database ids that is set off in another way would be run as part of each query."""
    filled = [(line, question) for line, question in zip(lines, questions, strict=True) if line.text.strip()]
    if all(_has_misplaced_db_id(line.text, question.db_id) for line, question in filled):
        raise InputError(
            f"{name}: line {filled[0][0].number} has a database id that is not its last column after a tab; "
            "write the query, one tab and the id, or the query alone"
        )


def _has_misplaced_db_id(text: str, db_id: str) -> bool:
    text = text.rstrip()
    sql, inner_column, _ = text.partition(f"\t{db_id}\t")
    if not inner_column:
        sql = text.removesuffix(db_id)
        if sql == text or not sql.endswith((";", ",", "|", " ")) or sql.rstrip(" ").endswith("\t"):
            return False
    return not _ends_before_a_table(sql)


def _ends_before_a_table(sql: str) -> bool:
    """A table often has the name of its database."""
    last_word = "".join(sql.rsplit(maxsplit=1)[-1:])
    return last_word.lower() in ("from", "join")


def _without_db_ids(lines: list[Line], db_ids: set[str]) -> list[Line]:
    """A tab may also stand inside a query. So a last word is a database id if it is known, or if every line has one."""
    split = [_split_last_word(line) for line in lines]
    is_column = all(each.db_id and "\t" not in each.text for each in split if each.text.strip())
    return [each if is_column or each.db_id in db_ids else line for line, each in zip(lines, split, strict=True)]


def _split_last_word(line: Line) -> Line:
    sql, tab, word = line.text.rstrip().rpartition("\t")
    is_packed = "----- bird -----" in sql
    if not tab or is_packed or not _NAME.fullmatch(word.strip()) or _ends_before_a_table(sql):
        return line
    return Line(line.number, sql, word.strip())
