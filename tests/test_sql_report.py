"""What a researcher reads: failed questions, subsets, rankings and logged rollouts."""

import json
import math
import re
from collections import Counter
from pathlib import Path

import pytest

from replay.paired import holm_adjusted, wilson_interval
from replay.sql.differences import difference_of
from replay.sql.labels import short_labels
from replay.sql.predictions import SEPARATOR
from replay.sql.sandbox import QueryResult
from simulator.sql import GOLDS, make_database, questions, reasoned, write_completions

PREDICTED = ["SELECT name\nFROM pet\nWHERE age = 9", "SELECT '5'", "SELECT nome FROM pet", "SELECT kind FROM pet"]
MANY = questions([f"SELECT {n}" for n in range(20)])


@pytest.fixture
def verify(cli, tmp_path):
    """Runs `verify sql` on files, or on contents given by their file's name."""
    make_database(tmp_path / "databases")

    def run(files, *flags, gold=None):
        (tmp_path / "gold.json").write_text(json.dumps(gold or questions(GOLDS)))
        paths = files if isinstance(files, list) else [written(tmp_path / name, files[name]) for name in files]
        return cli(
            "verify", "sql", *paths, "--gold", tmp_path / "gold.json", "--databases", tmp_path / "databases", *flags
        )

    return run


def written(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def right_on(positions):
    return [f"SELECT {n} + 0" if n in positions else "SELECT -1" for n in range(len(MANY))]


def text_of(page):
    return " ".join(re.sub("<[^>]*>", " ", page.read_text()).split())


def test_a_failed_question_has_its_queries_and_the_rows_that_differ(verify, tmp_path):
    sql = verify({"mine.json": PREDICTED}, "--json", "--html", tmp_path / "page.html").report["sql"]
    assert [each["detail"] for each in sql["questions"]] == [
        "1 of 2 gold rows missing, 1 extra",
        "1 of 1 gold row missing, 1 extra; the same values, as other types",
        "no such column: nome",
        "",
    ]
    first = sql["failures"][0]
    assert [case["id"] for case in sql["failures"]] == [10, 11, 12]
    assert (first["question"], first["gold"], first["answers"][0]["sql"]) == ("Question 0?", GOLDS[0], PREDICTED[0])
    rows = first["answers"][0]["rows"]
    assert (rows["gold"]["first_unmatched"], rows["prediction"]["first_unmatched"]) == ([["'Ada'"]], [["'Bo'"]])

    page = text_of(tmp_path / "page.html")
    assert "<title>consistent: mine.json</title>" in (tmp_path / "page.html").read_text()
    assert all(words in page for words in ("10 wrong rows Question 0?", "SELECT name FROM pet WHERE age = 9", "Ada"))
    assert "Question 3?" not in page


def test_show_lays_a_question_open_and_outside_text_stays_text(verify, tmp_path):
    gold = questions(GOLDS)
    gold[0] |= {"question": "Which <script>cats</script>?", "evidence": "[red]cat[/red]"}
    hostile = ["SELECT '<img src=x>\x1b[2J' AS \"<b>\"", *PREDICTED[1:]]
    flags = ("--show", 10, "--show", 13, "--html", tmp_path / "page.html")
    out = verify({"mine.json": hostile, "other.json": PREDICTED}, *flags, gold=gold).out
    shown = (
        "Which <script>cats</script>?",
        "[red]cat[/red]",
        GOLDS[0],
        "'Cy'",
        "'<img src=x>\\x1b[2J'",
        "  FROM pet\n",
    )
    assert all(words in out for words in (*shown, "Prediction of other.json: correct"))
    assert ("\x1b" in out, "Question 1?" in out) == (False, False)
    page = (tmp_path / "page.html").read_text()
    assert "&lt;img src=x&gt;" in page
    assert not re.search("<script|<img|<b></|\x1b", page)


def test_show_refuses_a_question_that_is_not_there(verify):
    verify({"mine.json": PREDICTED}, "--show", 0).assert_refused("has no question '0'", "10, 11, 12")
    verify({"mine.json": {"10": GOLDS[0]}}, "--show", 11).assert_refused("no file answers question '11'")


def test_the_terminal_lists_failures_and_verbose_lists_everything(verify):
    gold = questions(["SELECT 1 WHERE 0"] * 14)
    files = {"mine.json": ["SELECT 2 WHERE 0", *["SELECT 1"] * 13]}
    brief, verbose = (verify(files, *flags, gold=gold).out for flags in ([], ["--verbose"]))
    listed = [re.findall(r"^(\d+) +(?:correct|wrong rows)", out, re.MULTILINE) for out in (brief, verbose)]
    assert listed == [[str(n) for n in range(11, 21)], [str(n) for n in range(10, 24)]]
    assert ("and 3 more (--verbose)" in brief, " more" in verbose) == (True, False)


def result(*rows):
    return QueryResult("ok", columns=("c",) * len(rows[0]), rows=Counter(rows))


@pytest.mark.parametrize(
    ("predicted", "gold", "cause"),
    [
        ((1, "a"), ("a", 1), "; the same values, in other columns"),
        ((1, 2), (1,), "; 2 columns for the gold's 1"),
        ((0.1 + 0.2,), (0.3,), "; only the last digits differ"),
        ((None,), ("None",), ""),
    ],
)
def test_a_plain_cause_of_wrong_rows_is_named(predicted, gold, cause):
    assert difference_of(result(predicted), result(gold)).text == f"1 of 1 gold row missing, 1 extra{cause}"


def test_a_huge_difference_is_counted_whole_and_kept_small():
    wide = result(*[(n, None, b"\xff", "it's", math.inf, *["x" * 10**4] * 50) for n in range(500)])
    side = difference_of(wide, result((1,))).prediction
    assert (side.unmatched, side.first_unmatched[0][:5]) == (500, ("0", "NULL", "x'ff'", "'it''s'", "inf"))
    assert len(json.dumps(side.first_unmatched)) < 10**4


def test_a_wide_result_is_not_searched_for_a_cause():
    rows = [tuple(range(n, n + 2000)) for n in range(30)]
    assert difference_of(result(*rows), result(*(row[::-1] for row in rows))).text.endswith("missing, 30 extra")


def test_a_subset_never_reads_as_the_whole_set(verify):
    gold = [*questions(GOLDS[:3]), {"question_id": 13, "db_id": "absent", "SQL": "SELECT 1"}]
    ran = verify({"mine.json": {"11": "SELECT 5", "10": "SELECT 1"}}, "--json", gold=gold)
    report, sql = ran.report, ran.report["sql"]
    assert (ran.code, sql["correct"], [each["id"] for each in sql["questions"]]) == (0, [0, 1], [10, 11])
    assert sql["subset"] == {"answered": 2, "of": 4, "whole_set_accuracy": [25, 75]}
    assert report["subject"] == "mine.json, on a subset: 2 of 4 questions"
    assert ("only 2 of 4" in report["scope"], "50.00% on its subset" in report["summary"][0]) == (True, True)


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (["50"], 3),
        (["75"], 3),
        (["0.5"], 3),
        (["76"], 1),
        (["24"], 1),
        (["50", "--subset"], 0),
        (["100", "--subset"], 1),
        (["25", "--subset"], 3),
    ],
)
def test_a_subset_confirms_only_a_claim_about_itself(verify, flags, code):
    assert verify({"mine.json": {"10": "SELECT 1", "11": "SELECT 5"}}, "--claimed", *flags).code == code


def test_a_subset_rules_out_no_claim_that_something_innocent_explains(verify):
    assert verify({"mine.json": {"10": "SELECT f(1)", "11": "SELECT 5"}}, "--claimed", 100).code == 3
    assert verify({"mine.json": {"10": f"```sql\n{GOLDS[0]}\n```", "11": "SELECT 5"}}, "--claimed", 100).code == 3


def test_wrapped_queries_accuse_only_where_the_authors_evaluator_is_known(verify):
    queries = [
        "```sql\nSELECT 0\n```",
        "<think>So.</think>SELECT 1",
        "SELECT\\n2",
        "SELECT 3 LIMIT 1\tpets",
        "SELECT 9",
    ]
    packed = {n: f"{sql}{SEPARATOR}pets" for n, sql in enumerate(queries)}
    runs = [(queries, 80), (queries, 100), (packed, 80)]
    ran = [verify({"mine": content}, "--claimed", claim, "--json", gold=MANY[:5]) for content, claim in runs]
    assert [each.code for each in ran] == [3, 1, 1]
    assert "1 prediction with a line break or a tab spelt" in ran[0].check("sql.inputs")["detail"]


def test_a_log_does_not_contradict_a_claim_about_its_last_step(verify):
    steps = [["SELECT 9", "SELECT 1 + 0"], ["SELECT 9", "SELECT 8"], ["SELECT 0 + 0", "SELECT 8"]]
    log = [
        {"question_id": 10 + n, "sql": sql, "step": step, "advantage": 0}
        for step, queries in enumerate(steps)
        for n, sql in enumerate(queries)
    ]
    ran = verify({"log": log}, "--claimed", "50.0", "--json", gold=MANY[:2])
    assert (ran.code, "may rest on one step" in ran.check("sql.claimed")["detail"]) == (3, True)


def test_systems_are_ranked_with_intervals_and_corrected_pairwise_tests(verify, tmp_path):
    right = {"low": range(2), "top": range(18), "mid": range(12), "twin": range(1, 13)}
    files = {f"{name}/predict_dev.json": right_on(positions) for name, positions in right.items()}
    report = verify(files, "--json", "--html", tmp_path / "page.html", gold=MANY).report
    systems = [(each["label"], each["rank"], each["better_than"]) for each in report["sql"]["systems"]]
    assert systems == [("low", 4, []), ("top", 1, ["low"]), ("mid", 2, ["low"]), ("twin", 2, ["low"])]
    pair = report["sql"]["pairs"][0]
    assert (pair["lower"], pair["p"], pair["adjusted_p"], pair["significant"]) == ("mid", 2 / 2**6, 6 / 2**6, False)
    assert report["subject"] == "4 systems: top is first, but its lead is not significant over 2 of the other 3"
    assert re.search(r"1 top 18 90.00 69.9-97.2 .* 2 mid .* 2 twin .* 4 low", text_of(tmp_path / "page.html"))


@pytest.mark.parametrize(
    ("new", "old", "headline"),
    [
        (
            range(12),
            range(2, 12),
            "new against old: the difference is not significant (12 against 10 correct, p = 0.5)",
        ),
        (range(12), range(6), "new is significantly better than old (12 against 6 correct, p = 0.0312)"),
        (range(6), range(12), "new is significantly worse than old (6 against 12 correct, p = 0.0312)"),
    ],
)
def test_the_headline_says_whether_a_difference_is_significant(verify, tmp_path, new, old, headline):
    flags = ("--against", written(tmp_path / "old", right_on(old)), "--html", tmp_path / "page.html")
    out = verify({"new": right_on(new)}, *flags, gold=MANY).out
    assert out.splitlines()[0].strip() == f"CONSISTENT  {headline}"
    assert headline in text_of(tmp_path / "page.html")
    assert not re.search("the head|candidate", out + text_of(tmp_path / "page.html"))


def test_systems_are_compared_only_on_what_they_all_answer(verify, tmp_path):
    other = written(tmp_path / "part", {"13": "SELECT 3", "20": "SELECT 10"})
    report = verify({"whole": right_on(range(8))}, "--against", other, "--json", gold=MANY).report
    assert report["subject"].endswith("(1 against 2 correct, p = 1), on a subset: 2 of 20 questions")
    assert [(each["accuracy"], each["answered"]) for each in report["sql"]["systems"]] == [(50, 20), (100, 2)]
    assert (report["sql"]["accuracy"], report["gate"]["lost"]) == (40, [20])
    verify({"apart": {"11": "SELECT 1"}}, "--against", other, gold=MANY).assert_refused("cannot be compared")


def test_a_false_claim_is_not_headlined_with_another_system(verify):
    files = {"liar": right_on(range(2)), "best": right_on(range(20)), "third": right_on(range(3))}
    headline = verify(files, "--claimed", 90, gold=MANY).out.splitlines()[0]
    assert headline.strip().startswith("MISMATCH  the claim of 90 for liar.")
    assert headline.endswith("best is significantly better than every other")


@pytest.mark.parametrize(("successes", "trials"), [(0, 7), (7, 7), (81, 263), (1, 1534)])
def test_an_interval_ends_where_the_score_test_turns(successes, trials):
    low, high = wilson_interval(successes, trials, 0.95)
    assert 0 <= low <= successes / trials <= high <= 1
    for end in {low, high} - {successes / trials}:
        assert abs(successes - trials * end) / math.sqrt(trials * end * (1 - end)) == pytest.approx(1.959964)
    assert low < high


def test_holms_correction_keeps_the_order_of_p_values():
    assert holm_adjusted([0.04, 0.01, 0.6, 0.03, 0.7]) == pytest.approx([0.12, 0.05, 1, 0.12, 1])


@pytest.mark.parametrize(
    ("paths", "labels"),
    [
        ("runs/new.json runs/old.json", "new.json old.json"),
        ("runs/gpt/predict_dev.json", "gpt/predict_dev.json"),
        ("a/eval/p.json b/eval/p.json mine.txt", "a b mine.txt"),
        ("a/100/p.json a/200/p.json b/100/p.json", "a/100 a/200 b/100"),
        ("/p.json /a/p.json", "p.json a/p.json"),
        ("a/p.json b/p.json a/q.json b/q.json", "a/p.json b/p.json a/q.json b/q.json"),
        ("p.json a/../p.json p.json", "p.json p.json (2) p.json (3)"),
    ],
)
def test_labels_are_short_and_distinct(paths, labels):
    assert " ".join(short_labels([Path(path) for path in paths.split()])) == labels


def test_databases_may_lie_in_several_folders_unless_two_copies_differ(verify, tmp_path):
    gold = [*questions([GOLDS[1]]), {"db_id": "zoo", "SQL": GOLDS[1]}]
    make_database(tmp_path / "more", "zoo")
    copy = make_database(tmp_path / "more/train_databases")
    (tmp_path / "more/pets.sqlite").touch()
    files, flags = {"mine": ["SELECT 5"] * 2}, ("--databases", tmp_path / "more", "--json")
    assert verify(files, *flags, gold=gold).report["sql"]["correct"] == [1, 1]
    copy.write_bytes(copy.read_bytes().replace(b"Ada", b"Eve"))
    verify(files, *flags, gold=gold).assert_refused(str(copy), "differ", "'pets'")


def test_a_reward_is_exact_but_for_the_atomic_bonus(verify):
    report = verify({"mine": PREDICTED}, "--rule", "finer", "--json").report
    finer = report["sql"]["finer"]
    assert (finer["mean_reward"], finer["exact_rewards"]) == (pytest.approx([2, 2 + 0.8005 / 2]), 2)
    assert "is exactly 2.000. The atomic bonus, paid for 2 answers" in report["summary"][-1]


def test_trls_completions_are_graded_by_step_and_their_rewards_checked(verify, tmp_path):
    folder = tmp_path / "completions"
    first = [("Question 1?", reasoned("SELECT 4"), 2.4), ("Question 1?", "```sql\nSELECT 5\n```", 0.0)]
    write_completions(folder, 1, first)
    write_completions(folder, 2, [("Question 3?", reasoned("SELECT ("), 1.0), ("Question 1?", reasoned("SELECT 5"), 3)])
    ran = verify([folder], "--rule", "finer", "--json", "--html", tmp_path / "page.html")
    sql = ran.report["sql"]
    assert (ran.code, ran.check("sql.rewards")["status"], sql["correct"]) == (0, "pass", [1, 0])
    steps = [(each["step"], each["correct"], each["logged_reward"]) for each in sql["rollouts"]["by_step"]]
    assert (steps, sql["subset"]["answered"]) == ([(1, 1, 1.2), (2, 1, 2.0)], 2)
    unvoted = sql["failures"][0]["answers"][0]
    assert (unvoted["sql"], unvoted["detail"].endswith("this is the first: incomplete input")) == ("SELECT (", True)
    assert "1 2 1 50.00 1.200" in text_of(tmp_path / "page.html")

    overpaid = write_completions(folder, 3, [*first, ("Question 1?", reasoned("SELECT 6"), 3.0)])
    ran = verify([overpaid], "--rule", "finer", "--json")
    assert ran.code == 3
    assert "question 11 at step 3 expected 2 to 2.8005, found 3" in ran.check("sql.rewards")["detail"]
    overpaid.write_bytes(overpaid.read_bytes()[:-9])
    verify([overpaid]).assert_refused("completions_00003.parquet: not a whole Parquet file")
    verify([tmp_path / "databases"]).assert_refused("give the prediction file itself")


def test_a_dump_of_rollouts_may_bring_its_own_golds(cli, tmp_path):
    make_database(tmp_path)
    rollouts = [(1, "SELECT 5", 3), (0, "SELECT 'Ada'", 2.5), (1, "SELECT 5", 0), (1, "SELECT x", 1)]
    entries = [
        {"db_id": "pets", "gold_sql": GOLDS[gold], "sql": sql, "reward": reward, "advantage": 0}
        for gold, sql, reward in rollouts
    ]
    dump = written(tmp_path / "rollouts.jsonl", "\n".join(map(json.dumps, entries)))
    ran = cli("verify", "sql", dump, "--databases", tmp_path, "--rule", "finer", "--json")
    assert (ran.code, ran.check("sql.rewards")["status"], ran.report["sql"]["correct"]) == (0, "pass", [1, 0])
    assert ran.report["sql"]["rollouts"]["logged_reward"] == 6.5 / 4
    assert "self-declared" in ran.check("sql.inputs")["detail"]
