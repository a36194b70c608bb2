"""What is read from text alone: predictions one to a line, signs in a query, and FINER-SQL's vote."""

import json

import pytest

from replay.errors import InputError
from replay.sql import finer, query_text, versions
from replay.sql.gold import Question
from replay.sql.layouts import read_system
from replay.sql.pairing import align
from replay.sql.predictions import SEPARATOR
from tests.helpers import SAVED_AS

A, B, C = QUERIES = ["SELECT 'Zoë'", "select a\tFROM\tpets", "WITH t AS (SELECT 1) SELECT * FROM t;"]
QUESTIONS = [Question("pets", "SELECT 1")] * 3


def read(content):
    system = read_system(content if isinstance(content, bytes) else content.encode(), "mine.txt", QUESTIONS)
    align(system, QUESTIONS, "gold")
    return [prediction.candidates[0] for prediction in system.predictions]


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("suffix", ["", "\tpets", "\tpets ", f"{SEPARATOR}pets"])
def test_lines_saved_in_any_ordinary_way_read_the_same(saved_as, suffix):
    assert read(SAVED_AS[saved_as]("".join(f"{sql}{suffix}\n" for sql in QUERIES))) == QUERIES


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{A}\n{B}\n{C}", QUERIES),
        (f"{A}\r{B}\r{C}\r", QUERIES),
        (f"{A}\r\r\n{B}\r\r\n{C}\r\r\n", QUERIES),
        (f"{A}\n{B}\n{C}\n\n \n", QUERIES),
        (f"\n{B}\n{C}\n", ["", B, C]),
        (f"{A}\n\n{C}\n\n", [A, "", C]),
        (f"{A}\n{B}\n\n", [A, B, ""]),
        (f"{A}\tpets\n\tpets\n{C}\n", [A, "", C]),
        ("SELECT * FROM pets\n" * 3, ["SELECT * FROM pets"] * 3),
        (f"{A}\nFrom the schema, I cannot tell.\n{C}\n", [A, "From the schema, I cannot tell.", C]),
        (f"SELECT a FROM t WHERE (b = \n{B}\n{C}\n", ["SELECT a FROM t WHERE (b = ", B, C]),
        (f"[ERROR]\n{B}\n{C}\n", ["[ERROR]", B, C]),
        (f"{A}\nSELECT '\u2028\f'\nNone\n", [A, "SELECT '\u2028\f'", "None"]),
        (f"SELECT a FROM t WHERE b IN (\n{B}\n{C}\n", ["SELECT a FROM t WHERE b IN (", B, C]),
    ],
)
def test_each_line_keeps_its_question(text, expected):
    assert read(text) == expected


WHOLE_JSON = json.dumps({str(key): f"{sql}{SEPARATOR}pets" for key, sql in enumerate(QUERIES)}, indent=1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"{A}\n{B}\n", "2 lines, but the gold has 3 questions"),
        (f"sql\n{A}\n{B}\n{C}\n", "4 lines, but"),
        (f"{A}\n\n{B}\n{C}\n", r"4 lines \(1 blank\), but"),
        (f"{A}\tpets\n{A}\tzoo\n{C}\tpets\n", "line 2 names database 'zoo'"),
        (f'{A}\n"SELECT a, b FROM t"\n{C}\n', "line 2 has a quote"),
        (f"0\t{A}\n1\t{B}\n2\t{C}\n", "line 1 has a quote or another column"),
        (f"{A};pets\n" * 3, "line 1 has a database id that is not"),
        (f"{A}    pets\n" * 3, "line 1 has a database id that is not"),
        (f"{A}\tpets\tsimple\n" * 3, "line 1 has a database id that is not"),
        (f"{A}\nSELECT a\nFROM pets\n", "line 3 seems to go on with the query of line 2"),
        (f"SELECT a,\nb FROM pets\n{C}\n", "line 2 seems to go on"),
        (f"SELECT\n  a FROM pets\n{C}\n", "line 2 seems to go on"),
        (f"{A} UNION\n{A}\n{B}\n{C}\n", "line 2 seems to go on"),
        (f"{A}\n{B}\nSELECT a\nwhere b\n", "line 4 seems to go on"),
        ("Three\nlines of\nprose\n", "no line starts as a query"),
        ("\n\n\n", "empty"),
        ("<html>\nNot found\n</html>\n", "HTML"),
        (WHOLE_JSON[:-9], "not valid JSON"),
        (WHOLE_JSON[2:-2], "not valid JSON"),
        (f"Saving to mine.txt\n{WHOLE_JSON}", "not valid JSON"),
        (f'{{"0": "\n{A}\n{C}"}}', "not valid JSON"),
    ],
)
def test_lines_that_cannot_be_paired_and_broken_json_are_refused(text, words):
    with pytest.raises(InputError, match=f"mine.txt.*{words}"):
        read(text)


@pytest.mark.parametrize(
    ("sql", "version"),
    [
        ("SELECT 'concat(a)', \"iif(\" FROM (SELECT a FROM t ORDER BY a) -- a -> b", versions.ANY),
        ("SELECT RANK() OVER (ORDER BY a) FROM t WHERE a IN (SELECT b FROM u ORDER BY b)", (3, 25)),
        ("SELECT IIF(a, b, c) FROM t FULL OUTER JOIN u", (3, 39)),
        ("SELECT Concat (a, b)", (3, 44)),
        ("SELECT group_concat(lower(a) ORDER BY b) FROM t", (3, 44)),
        ("SELECT STRFTIME('%F', a), strftime('%f', a)", (3, 44)),
        ("SELECT 1_000", (3, 46)),
    ],
)
def test_the_sqlite_that_a_query_needs(sql, version):
    assert versions.needed_by(sql) == version


@pytest.mark.parametrize(
    ("sql", "error", "is_doubt"),
    [
        ("SELECT f(1)", "no such function: f", True),
        ("SELECT group_concat(a ORDER BY b)", 'near "ORDER": syntax error', True),
        ("SELECT * FROM generate_series(1, 2)", "no such table: generate_series", True),
        ('SELECT "cat"', "no such column: cat", True),
        ("SELECT 1", "database disk image is malformed", True),
        ("SELECT cat", "no such column: cat", False),
        ("SELECT * FROM cats", "no such table: cats", False),
        ("SELECT FROM", 'near "FROM": syntax error', False),
    ],
)
def test_errors_that_another_installation_might_not_give(monkeypatch, sql, error, is_doubt):
    monkeypatch.setattr(versions, "OURS", (3, 40))
    assert versions.may_run_elsewhere(sql, error) == is_doubt


def test_the_outer_limit_is_found_past_strings_subqueries_and_any_letters():
    start = "SELECT İİ, 'it''s (', (SELECT 1 LIMIT 1) /* limit */ FROM t "
    assert query_text.without_limit(f"{start}LIMIT 2") == start
    assert not query_text.has_inner_limit("SELECT 1 /* (LIMIT 1")


@pytest.mark.parametrize(
    ("key", "is_skipped"),
    [("0", True), ("0%", True), ("0.0%;-0", True), (" ", True), ("; ", True), (".0", False), ("0.", False)],
)
def test_the_vote_skips_blank_results_and_zeros_as_finer_spells_them(key, is_skipped):
    assert finer.vote([(True, key), (True, key), (True, "7")], "vav") == (2 if is_skipped else 0)
