"""Each layout of predictions gives every query its own question, or a message that names the cause."""

import contextlib
import json
import unicodedata
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from replay.errors import InputError
from replay.sql.completions import query_in
from replay.sql.gold import Question
from replay.sql.layouts import read_system
from replay.sql.pairing import align
from replay.sql.predictions import SEPARATOR
from tests.helpers import SAVED_AS

A, B, C = QUERIES = ["SELECT 'Zoë'", "SELECT a\nFROM pets", 'SELECT "c"']
WHOLE = dict(enumerate(QUERIES))
GOLD = [Question("pets", f"SELECT {n}", id=10 + n, text=f"Question {n}?") for n in range(3)]
WITHOUT_IDS = [Question(each.db_id, each.sql) for each in GOLD]


def lines(*values):
    return "".join(f"{json.dumps(value, ensure_ascii=False)}\n" for value in values)


def aligned(content, gold=GOLD, sql_fields=()):
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    system = read_system(text if isinstance(text, bytes) else text.encode(), "mine", gold, sql_fields)
    align(system, gold, "gold")
    return system


def answers(system):
    """The first query for each position in the gold."""
    return {place: each.candidates[0] for place, each in zip(system.positions, system.predictions, strict=True)}


def by_id(*ids, field="sql"):
    return [{"question_id": each, field: QUERIES[int(each) - 10]} for each in ids]


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (json.dumps(QUERIES, indent=1), WHOLE),
        (lines(*QUERIES), WHOLE),
        (lines(*by_id(12, 10, 11)), WHOLE),
        (json.dumps({"12": C, "10": A}, indent=1), {0: A, 2: C}),
    ],
    ids=["list", "lines of strings", "lines of objects", "subset"],
)
def test_each_layout_saved_in_any_ordinary_way_reads_the_same(saved_as, text, expected):
    assert answers(aligned(SAVED_AS[saved_as](text))) == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ([f"{sql}{SEPARATOR}pets" for sql in QUERIES], WHOLE),
        ([A, None, C], {0: A, 1: None, 2: C}),
        (lines(None, B, C), {0: None, 1: B, 2: C}),
        (by_id("11", 12.0, " 10", field="Predicted SQL"), WHOLE),
        (lines(*by_id(11)), {1: B}),
        ({"12": {"pred": C}, "11": {"pred": B}}, {1: B, 2: C}),
        ([[12, C], [10, A]], {0: A, 2: C}),
        (lines(["Question  2?", C], ["Question 0?", A]), {0: A, 2: C}),
        ([{"question": "Question 1?", "sample_id": 10, "predicted_sqls": [B]}], {1: B}),
        ([{"question_id": 11, "SQL": "SELECT 1", "prediction": B}], {1: B}),
        ([{"prompt": f"Q: Question {n}?", "sql": QUERIES[n]} for n in (2, 0, 1)], WHOLE),
        ([{"db_id": "pets", "gold_sql": f"SELECT {n}", "pred": QUERIES[n]} for n in (2, 0, 1)], WHOLE),
        ([{"question_id": 10, "sql": A, "completion": f"So: {A}"}], {0: A}),
        ([{"id": place, "qid": 10 + n, "sql": QUERIES[n]} for place, n in enumerate((2, 0, 1))], WHOLE),
        ([["select the pets", f"{sql}{SEPARATOR}pets"] for sql in QUERIES], WHOLE),
    ],
)
def test_each_entry_finds_its_question(content, expected):
    assert answers(aligned(content)) == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ([A, B], "2 predictions, but gold has 3 questions; write null"),
        (f"{lines(A)}\n{lines(C)}", "2 predictions, but"),
        ([], "holds no prediction"),
        ([A, {"sql": B}, C], r"\[1\] is an object, but the first"),
        ([[A, B], [A, B], [A, C]], r"\[0\] starts with a query"),
        ([[f"{A}{SEPARATOR}pets"] * 2] * 3, r"\[0\] starts with a query"),
        ([[A, B, C]], "is a list of 3"),
        (lines(*by_id(10, 10, 12)), "line 2 repeats the id '10'"),
        ([{"id": key, "sql": A} for key in (0, 1, 1)], r"\[2\] repeats the id '1'"),
        ([["Question 0?", A], ["Question 0?", B]], "same question as an earlier"),
        ('{"10": "SELECT 1", "10": "SELECT 2"}', "duplicate key '10'.*mend it"),
        (lines(*by_id(10), {"sql": B}), "line 2 has no 'question_id'"),
        (lines(*by_id(10), {"question_id": None, "sql": B}), "line 2.question_id is None"),
        (lines(*by_id(10), {"question_id": 11, "sqll": B}), "could be 'sql' or 'sqll'"),
        (lines(*by_id(10), {"question_id": 11}), "line 2 has no 'sql'"),
        (lines(*by_id(10, 11, 12))[:-5], "line 3: not valid JSON at column.*mend it"),
        (f"```json\n{json.dumps(QUERIES, indent=1)}\n```", "not valid JSON at line 1"),
        ([{"question_id": n, "sql": A} for n in range(3)], "'0' is not a question_id of gold"),
        ({"0": A, "2": C}, "so it is a subset, and.*'0' is not a question_id"),
        ({"10": f"{A}{SEPARATOR}zoo"}, "names database 'zoo'"),
        ([{"question_id": 10, "question": "Question 1?", "sql": A}], "is for another question"),
        ([{"question_id": 10, "SQL": "SELECT 0", "mine": f"Here: {A}"}], "could be 'SQL' or 'mine'; choose"),
        ([{"question_id": 10, "sql": "SELECT 0", "completion": A}], "could be 'sql' or 'completion'"),
        ([{"question_id": 10, "SQL": "SELECT 0", "result": {"sql": A}}], "could be 'SQL' or 'result'"),
        ([{"SQL": "SELECT 0", "messages": [{"role": "assistant", "content": A}]}], "could be 'SQL' or 'messages'"),
        ([{"question_id": 10, "completion": "SELECT 0", "response": A}], "could be 'response' or 'completion'"),
        ([{"question_id": 10, "pred": A, "prediction": B}], "could be 'pred' or 'prediction'"),
        ([{"question_id": 10, "mine": A}], "give --sql-field one of 'question_id', 'mine'"),
        ([{"prompt": "Question 0? SELECT 0. Question 1?", "sql": B}], r"fits 2 questions of gold \(10, 11\)"),
        ([{"index": 10 + n, "prompt": f"Question {2 - n}?", "sql": A} for n in range(3)], "is for another question"),
        ([{"prompt": "Another?", "sql": B}], "quotes no question of gold"),
        ([{"q_no": n, "sql": QUERIES[n]} for n in (0, 2)], "key a subset by question_id"),
    ],
)
def test_what_could_shift_a_question_is_refused_with_its_cause(content, words):
    with pytest.raises(InputError, match=f"mine.*{words}") as error:
        aligned(content)
    assert "fetch" not in str(error.value)


def test_a_subset_needs_a_gold_with_ids_that_are_its_own():
    with pytest.raises(InputError, match=r"has no ids or texts.*give --gold dev\.json"):
        aligned({"1": B}, WITHOUT_IDS)
    with pytest.raises(InputError, match="fits 2 questions"):
        aligned({"10": A}, [GOLD[0], replace(GOLD[1], id=10), GOLD[2]])
    assert answers(aligned(by_id(10, 11, 10), [*GOLD[:2], GOLD[0]])) == {0: A, 1: B, 2: A}


def test_a_chosen_field_is_read_and_a_misspelt_one_refused():
    entries = [{"question_id": 10, "SQL": "SELECT 0", "mine": A}]
    assert answers(aligned(entries, sql_fields=["theirs", "mine"])) == {0: A}
    with pytest.raises(InputError, match="has no field 'mien'"):
        aligned(entries, sql_fields=["mien"])


FROM_ZERO = [replace(each, id=n) for n, each in enumerate(GOLD)]
FROM_ONE = [replace(each, id=n + 1) for n, each in enumerate(GOLD)]
TWO_DATABASES = [Question("pets" if n < 10 else "zoo", "SELECT 1", id=n) for n in range(30)]


@pytest.mark.parametrize(
    ("content", "gold", "warning"),
    [
        (QUERIES, GOLD, None),
        (by_id(10, 12), GOLD, None),
        ({"0": A, "2": C}, FROM_ZERO, None),
        ({"0": A, "1": B}, FROM_ZERO, "could also be positions"),
        ({"2": B}, FROM_ONE, "could also be positions"),
        ({n: A for n in range(1, 21) if n != 7}, TWO_DATABASES, "could also be positions"),
        ({each.id: f"{A}{SEPARATOR}{each.db_id}" for each in TWO_DATABASES[:20]}, TWO_DATABASES, None),
        ([{"question_id": n, "sql": A} for n in (5, 70, 800)], WITHOUT_IDS, "have gaps, so they are paired in file"),
        ([each | {"question": "Of another split?"} for each in by_id(10, 11, 12)], GOLD, "are not those of gold"),
        ([{"question_id": 10, "question": "Question 0? Evidence.", "sql": A}], GOLD, None),
        ("SELECT 5\nSELECT 6\n\n", GOLD, "may be padding"),
        ("SELECT 5\n\nSELECT 6\n\n", GOLD, None),
        ([{"q_no": n, "sql": QUERIES[n]} for n in (2, 0, 1)], GOLD, "paired in file order"),
        ([{"question": f"Frage {n}?", "sql": QUERIES[n]} for n in (2, 0, 1)], GOLD, "paired in file order"),
        ([{"question": f"Question {n}?", "sql": QUERIES[n]} for n in (2, 0, 1)], WITHOUT_IDS, "paired in file order"),
        ([{"question_id": each.id, "SQL": each.sql} for each in GOLD], GOLD, "every prediction is its gold"),
        ([{"question_id": each.id, "SQL": f"{each.sql} ;"} for each in GOLD], GOLD, "every prediction is its gold"),
        ("".join(f"{each.sql}\tpets\n" for each in GOLD), GOLD, "every prediction is its gold"),
        ([{"question_id": 10, "pred_sql": A, "final_sql": B}], GOLD, "other queries in 'final_sql'"),
        ([{"question_id": 10, "predicted_sqls": [A, B], "best": B}], GOLD, "other queries in 'best'"),
        ([{"question_id": 10, "pred": A, "raw": f"```sql\n{A};```", "SQL": B, "ground_truth": B}], GOLD, None),
        ([{"question_id": 10, "pred": A, "gold": "SELECT 0", "res": 0}], GOLD, "collapses white space"),
        ("SELECT 1 UNION\nSELECT 2\nSELECT 3\n", GOLD, "line 1 is taken for a query that was cut off"),
        ("SELECT 1\nSure! Here it is:\nSELECT 2\n", GOLD, "1 line not starting as a query, from line 2"),
    ],
)
def test_an_inference_is_named_and_cannot_ground_an_accusation(content, gold, warning):
    system = aligned(content, gold)
    assert (system.doubt is not None) == (warning is not None)
    assert warning is None or warning in " ".join(system.notes)


def test_copies_of_the_golds_are_doubted_only_in_a_layout_that_a_gold_has():
    gold = [Question("pets", f"SELECT {n}", id=n) for n in range(20)]
    queries = [A, *(each.sql for each in gold[1:])]
    older_gold = aligned([{"question_id": n, "SQL": sql} for n, sql in enumerate(queries)], gold)
    official = aligned({n: f"{sql}{SEPARATOR}pets" for n, sql in enumerate(queries)}, gold)
    assert all("nearly every prediction is its gold" in each.notes[0] for each in (older_gold, official))
    assert (older_gold.doubt is None, official.doubt is None) == (False, True)


def test_a_query_is_never_altered_but_one_that_an_editor_may_have_is_named():
    decomposed = unicodedata.normalize("NFD", A)
    system = aligned([decomposed, B, C])
    assert (answers(system)[0], "1 prediction with accents" in system.notes[0]) == (decomposed, True)


def test_logged_figures_are_read_however_they_were_written():
    figures = [(1.0, "2.5"), ("2", 3), (None, "n/a")]
    system = aligned([by_id(10)[0] | {"step": step, "reward": reward, "advantage": 0} for step, reward in figures])
    assert system.predictions[0].logged == ((1, 2.5), (2, 3.0), (None, None))
    assert "1 rollout with no number" in system.notes[0]


def test_a_prompt_names_the_longest_question_in_its_last_turn():
    gold = [replace(each, text=text) for each, text in zip(GOLD, ["Who?", "Who? And why?", "When?"], strict=True)]
    turns = [("user", "When?"), ("assistant", "SELECT 2"), ("user", "Schema.\nWho? And\nwhy?")]
    prompt = [{"role": role, "content": content} for role, content in turns]
    assert answers(aligned([{"prompt": prompt, "sql": B}], gold)) == {1: B}


@pytest.mark.parametrize(
    ("completion", "sql"),
    [
        ("<think>SELECT 0</think>\nSELECT 1 ", "SELECT 1"),
        ("Try ```sql\nSELECT 0\n``` or rather ```sqlite\nSELECT 1\n``` Done.", "SELECT 1"),
        ("<think>a</think><answer>```SELECT 1```</answer>", "SELECT 1"),
        ("```sql\nSELECT 1", "SELECT 1"),
        ("<think>Perhaps ```SELECT 0``` or", ""),
    ],
)
def test_the_query_in_a_completion(completion, sql):
    assert query_in(completion) == sql


@given(st.permutations(range(3)), st.integers(1, 3), st.sampled_from([lines, lambda *entries: list(entries)]))
def test_any_selection_in_any_order_keeps_its_questions(order, size, layout):
    chosen = order[:size]
    expected = {n: QUERIES[n] for n in chosen}
    assert answers(aligned(layout(*by_id(*(10 + n for n in chosen))))) == expected
    assert answers(aligned({str(10 + n): QUERIES[n] for n in chosen})) == expected


FIELDS = ["question_id", "id", "sql", "predicted_sqls", "completion", "prompt", "advantage", "reward", "db_id", "gold"]
SCALARS = st.none() | st.booleans() | st.sampled_from([10, 11, 0.5, 10**400, "", "10", A, "pets", "Question 1?"])
VALUES = SCALARS | st.lists(SCALARS | st.dictionaries(st.sampled_from(["role", "content"]), SCALARS), max_size=2)


@given(st.lists(st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=5), max_size=3))
def test_objects_of_any_shape_are_read_or_refused_in_one_line(entries):
    with contextlib.suppress(InputError):
        system = aligned(entries)
        assert len(system.positions) == len(set(system.positions)) == len(system.predictions) > 0
