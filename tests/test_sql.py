import json
import sqlite3

import pytest

from replay.paired import sign_test
from replay.sql import finer
from replay.sql.predictions import SEPARATOR
from simulator.sql import GOLDS, make_database, questions
from tests.helpers import SAVED_AS, SHARED, load, needs_shared

BIRD = SHARED / "bird"
PREDICTED = ["SELECT name FROM pet WHERE kind LIKE 'CAT'", "SELECT 4", "SELECT nome FROM pet", "SELECT kind FROM pet"]
CORRECT = [1, 0, 0, 1]
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"
pytestmark = pytest.mark.all_cores


def packed(sqls, first=10):
    return {str(first + i): f"{sql}{SEPARATOR}pets" if isinstance(sql, str) else sql for i, sql in enumerate(sqls)}


@pytest.fixture
def grade(cli, tmp_path):
    database = make_database(tmp_path / "databases")

    def run(predictions, *flags, gold=None):
        for name, content in (("predictions.json", predictions), ("gold", questions(GOLDS) if gold is None else gold)):
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        files = (tmp_path / "predictions.json", "--gold", tmp_path / "gold", "--databases", tmp_path / "databases")
        return cli("verify", "sql", *files, "--json", "--workers", 1, *flags)

    run.database = database
    return run


@needs_shared
@pytest.mark.parametrize(
    ("name", "gold"), [("dev", "dev.json"), ("mini_dev", "dev.jsonl"), ("mini_dev", "dev_gold.sql")]
)
def test_the_official_verdicts_are_reproduced(cli, name, gold):
    for system in load(BIRD / "expected.json")["sets"][name]["systems"].values():
        files = (BIRD / system["file"], "--gold", BIRD / name / gold, "--databases", BIRD / "dev_databases")
        ran = cli("verify", "sql", *files, "--claimed", system["report"]["total"], "--json")
        sql = ran.report["sql"]
        assert (ran.code, sql["correct"]) == (0, system["ex"])
        assert [question["soft_f1"] for question in sql["questions"]] == pytest.approx(system["soft_f1"], abs=1e-12)
        assert all(round(row["accuracy"], 2) == system["report"][row["difficulty"]] for row in sql["by_difficulty"])


@needs_shared
def test_finers_rewards_lie_in_our_ranges(cli):
    for name, totals in load(BIRD / "expected-finer-rewards.json")["rewards"].items():
        files = (BIRD / f"dev/predictions/{name}/predict_dev.json", "--gold", BIRD / "dev/dev.json")
        ran = cli("verify", "sql", *files, "--databases", BIRD / "dev_databases", "--rule", "finer", "--json")
        ranges = ran.report["sql"]["finer"]["rewards"]
        assert all(low - 1e-9 <= total <= high + 1e-9 for total, (low, high) in zip(totals, ranges, strict=True))


def test_reasons_difficulties_and_hashes(grade):
    report = grade(packed(PREDICTED)).report
    assert [question["reason"] for question in report["sql"]["questions"]] == [
        "correct",
        "wrong rows",
        "SQL error",
        "correct",
    ]
    assert [row["accuracy"] for row in report["sql"]["by_difficulty"]] == [50.0, None, None]
    assert (report["sql"]["accuracy"], len(report["inputs"])) == (50.0, 3)


def test_harmful_sql_changes_nothing_and_ends(grade, tmp_path):
    attacks = {
        "DROP TABLE pet": "refused",
        "DELETE FROM pet": "refused",
        f"ATTACH '{tmp_path}/new.db' AS new": "refused",
        f"VACUUM INTO '{tmp_path}/new.db'": "refused",
        "PRAGMA case_sensitive_like = ON": "refused",
        "CREATE TEMP TABLE t (a)": "refused",
        "SELECT load_extension('x')": "refused",
        f"{ENDLESS} SELECT COUNT(*) FROM n": "timeout",
        f"{ENDLESS} SELECT i FROM n": "over a limit",
        "SELECT COUNT(*) FROM " + ", ".join(f"pet p{i}" for i in range(20)): "timeout",
        "SELECT length(hex(zeroblob(400000000)))": "over a limit",
        "SELECT instr(hex(zeroblob(4000000)), hex(zeroblob(2000000)) || 'x')": "timeout",
        "SELECT COUNT(*) FROM json_each('[1,2,3,4,5]')": "correct",
    }
    before, limits = grade.database.read_bytes(), ("--timeout", 0.7, "--max-rows", 5000, "--max-memory", "100MB")
    ran = grade(packed(attacks), *limits, gold=questions([GOLDS[1]] * len(attacks)))
    assert [question["reason"] for question in ran.report["sql"]["questions"]] == list(attacks.values())
    assert (grade.database.read_bytes(), (tmp_path / "new.db").exists()) == (before, False)
    assert [path.name for path in grade.database.parent.iterdir()] == ["pets.sqlite"]


def test_fragile_grades_are_flagged(grade):
    golds = {
        "SELECT name FROM pet WHERE age > 99": ["gold is empty"],
        "SELECT nothing FROM nowhere": ["gold fails"],
        "SELECT strftime('%Y', 'now') - age FROM pet": ["gold reads the clock"],
        "SELECT name FROM pet ORDER BY age DESC LIMIT 1": ["gold depends on row order"],
        "SELECT kind FROM pet GROUP BY kind ORDER BY COUNT(*) DESC LIMIT 1": ["gold depends on row order"],
        "SELECT (SELECT name FROM pet LIMIT 1)": ["gold depends on row order"],
        "SELECT age FROM pet WHERE name != 'limit' ORDER BY age DESC LIMIT 1": [],
        "SELECT kind FROM pet": ["matches only as sets"],
    }
    ran = grade(packed(["SELECT DISTINCT kind FROM pet"] * len(golds)), gold=questions(list(golds)))
    assert [question["flags"] for question in ran.report["sql"]["questions"]] == list(golds.values())
    assert ran.report["sql"]["questions"][1]["reason"] == "broken gold"
    assert grade(packed(["SELECT 1"]), gold=questions(["SELECT x FROM y"])).code == 3


def test_a_claim(grade):
    assert [grade(packed(PREDICTED), "--claimed", claim).code for claim in ("50.00", "50%", "75", "0.5", "lots")] == [
        0,
        0,
        1,
        2,
        2,
    ]
    slow = packed([*PREDICTED[:2], f"{ENDLESS} SELECT COUNT(*) FROM n", PREDICTED[3]])
    assert grade(slow, "--claimed", 75, "--timeout", 0.2).code == 3


def test_the_gate_between_two_systems(grade, tmp_path):
    (other := tmp_path / "other.json").write_text(json.dumps(packed(["SELECT 0", GOLDS[1], "SELECT 0", "SELECT 0"])))
    gate = grade(packed(PREDICTED), "--against", other).report["gate"]
    assert (gate["decision"], gate["gained"], gate["lost"], gate["z"]) == (
        "green",
        [10, 13],
        [11],
        pytest.approx(3**-0.5),
    )
    assert grade(packed(PREDICTED), "--against", other, "--z-min", 1).report["gate"]["decision"] == "red"
    assert (sign_test(9, 1), sign_test(0, 0)) == (22 / 1024, 1.0)


def test_finers_rule_and_its_quirks(grade):
    cases = [
        (GOLDS[0], PREDICTED[0], [2.0, 2.8005]),
        (GOLDS[1], "-- count\n" + GOLDS[1], [2.0, 2.8005]),
        ("SELECT NULL", "SELECT ''", [3.0, 3.0]),
        ("SELECT 2", "SELECT 1 AS a, 2 AS a", [3.0, 3.0]),
        ("SELECT 'a'", "SELECT x'61'", [3.0, 3.0]),
        ("SELECT 9007199254740992, 0.5", "SELECT 9007199254740993, 0.5", [3.0, 3.0]),
        ("SELECT x FROM y", "SELECT 1 WHERE 0", [3.0, 3.0]),
        ("SELECT 1", "SELECT x'ff'", [1.0, 1.0]),
        ("SELECT 1", "<think>short</think>SELECT 2", [0.0, 0.0]),
        ("SELECT 1", 0, [0.0, 0.0]),
    ]
    golds, sqls, rewards = zip(*cases, strict=True)
    own = grade(packed(sqls), "--rule", "finer", gold=questions(golds)).report["sql"]["finer"]
    assert own["rewards"] == [pytest.approx(each) for each in rewards]
    assert own["disagreements"] == list(range(10, 17))


def test_samples_are_voted_on(cli, grade, tmp_path):
    empty, right = "SELECT 1 WHERE 0", "SELECT 5"
    candidates = [[empty, empty, "SELECT 0", right], [right, "SELECT 6", "broken(", "SELECT ("]]
    entries = [{"db_id": "pets", "ground_truth_sql": GOLDS[1], "predicted_sqls": each} for each in candidates]
    (file := tmp_path / "predicted_sqls.json").write_text(json.dumps(entries))
    sql = cli("verify", "sql", file, "--databases", tmp_path / "databases", "--json").report["sql"]
    assert (sql["correct"], sql["votes"], sql["pass_at_k"]) == (
        [1, 0],
        {"vav": 50, "majority": 50},
        {"1": 25, "4": 100},
    )
    assert finer.vote([(False, None)], "vav") is finer.vote([(False, None)], "majority") is None


GOLD_TEXTS = {
    "json": json.dumps(questions(GOLDS), indent=1),
    "lines": "\n".join(map(json.dumps, questions(GOLDS))),
    "sql": "".join(f"{sql}\tpets\n" for sql in GOLDS),
}


@pytest.mark.parametrize(("saved_as", "layout"), list(zip(SAVED_AS, [*GOLD_TEXTS, "sql", "lines", "sql"], strict=True)))
def test_files_saved_in_any_ordinary_way_read_the_same(grade, saved_as, layout):
    save = SAVED_AS[saved_as]
    assert (
        grade(save(json.dumps(packed(PREDICTED), indent=1)), gold=save(GOLD_TEXTS[layout])).report["sql"]["correct"]
        == CORRECT
    )


@pytest.mark.parametrize(
    ("predictions", "warning"),
    [
        (dict(reversed(packed(PREDICTED).items())), "shuffled"),
        (dict(reversed(packed(PREDICTED, 0).items())), "shuffled"),
        ([[f"Question {i}?", f"{PREDICTED[i]}{SEPARATOR}pets"] for i in (2, 0, 3, 1)], "shuffled"),
        (dict(enumerate(PREDICTED)), "without the separator"),
        (packed([PREDICTED[0], 0, None, PREDICTED[3]]), "2 predictions not text"),
        (packed([PREDICTED[0], f"```sql\n{GOLDS[1]}\n```", *PREDICTED[2:]]), "fenced"),
    ],
)
def test_odd_predictions_are_graded_and_named(grade, predictions, warning):
    ran = grade(predictions)
    assert ran.report["sql"]["correct"] == CORRECT
    assert warning in ran.check("sql.inputs")["detail"]


@pytest.mark.parametrize(
    ("predictions", "gold", "words"),
    [
        (packed([*PREDICTED, "SELECT 5"]), None, "5 predictions, but"),
        (packed(PREDICTED, 11), None, "10 is missing"),
        (dict(zip(("7", "90", "3", "50"), PREDICTED, strict=True)), None, "shuffled"),
        (packed(PREDICTED) | {"11": f"SELECT 1{SEPARATOR}zoo"}, None, "names database 'zoo'"),
        (json.dumps(packed(["SELECT 'Zoë'"]), ensure_ascii=False).encode("latin-1"), None, "not UTF-8"),
        (packed(["SELECT 1"]), b"SELECT 1 pets", "line 1 is not SQL, a tab"),
        ({"0": "SELECT 1"}, b"SELECT 1\tzoo", "has no zoo/zoo.sqlite"),
    ],
)
def test_questions_are_never_shifted_or_dropped(grade, predictions, gold, words):
    grade(predictions, gold=gold).assert_refused(words)


def test_a_claim_that_fits_another_figure_or_a_tie_accuses_nobody(grade):
    assert (
        "FINER-SQL's rule"
        in grade(packed(PREDICTED), "--claimed", 25, "--rule", "finer").check("sql.claimed")["detail"]
    )
    gold, other = (f"SELECT name FROM pet ORDER BY age DESC{more} LIMIT 1" for more in ("", ", name DESC"))
    assert grade(packed([other]), "--claimed", 100, gold=questions([gold])).code == 3


def test_two_systems_must_number_their_questions_alike(grade, tmp_path):
    (other := tmp_path / "other.json").write_text(json.dumps(dict(zip("0234", PREDICTED, strict=True))))
    grade(packed(PREDICTED, 0), "--against", other).assert_refused("stands beside")


def test_one_query_a_line(grade):
    text = f"\ufeff{PREDICTED[0]}\tpets\r\n\r\n{PREDICTED[2]}\tpets\r\n{PREDICTED[3]};\tpets\r\n"
    ran = grade(text.encode(), "--claimed", 75)
    assert (ran.code, ran.report["sql"]["correct"]) == (1, CORRECT)
    assert ran.report["sql"]["questions"][1]["reason"] == "no prediction"


def test_only_a_graded_prediction_grounds_a_pass(grade):
    ran = grade(packed(["SELECT 1", 0]), gold=questions(["SELECT x FROM y", "SELECT 1"]))
    assert (ran.code, ran.check("sql.graded")["status"]) == (3, "skipped")
    assert {check["id"] for check in ran.report["checks"] if check["advice"]} == {"sql.inputs", "sql.fragile"}


def test_what_another_installation_could_score_accuses_nobody(grade):
    pairs = [
        ("SELECT 1", "SELECT a_later_function(1)"),
        ("SELECT a_later_function(1)", "SELECT 1"),
        ("SELECT 0.3", "SELECT SUM(0.1) + 0.2"),
        ("SELECT 1 WHERE 0", "DELETE FROM pet"),
        ("SELECT\xa01", "SELECT 1"),
        ("SELECT 1", "SELECT nome FROM pet"),
    ]
    golds, sqls = zip(*pairs, strict=True)
    ran = grade(packed(sqls), "--claimed", 83.33, gold=questions(golds))
    assert (ran.code, sqlite3.sqlite_version in ran.check("sql.claimed")["detail"]) == (3, True)
    assert grade(packed(sqls), "--claimed", 100, gold=questions(golds)).code == 1


def test_a_lower_claim_may_come_from_an_older_sqlite(grade):
    ran = grade(packed(["SELECT IIF(1, 5, 0)", "SELECT 5"]), "--claimed", 50, gold=questions([GOLDS[1]] * 2))
    assert (ran.code, "older than 3.32" in ran.check("sql.claimed")["detail"]) == (3, True)


def test_a_vote_that_another_sqlite_could_turn_accuses_nobody(grade):
    entries = [{"db_id": "pets", "predicted_sqls": ["SELECT 4", "SELECT later(5)", "SELECT later(5)"]}]
    assert grade(entries, "--claimed", 100, gold=questions([GOLDS[1]])).code == 3


def test_a_gold_that_must_be_killed_costs_only_its_question(grade):
    stuck = "SELECT instr(hex(zeroblob(4000000)), hex(zeroblob(2000000)) || 'x')"
    flags = ("--timeout", 0.2, "--rule", "finer")
    sql = grade(packed(["SELECT 1 WHERE 0", "SELECT 5"]), *flags, gold=questions([stuck, GOLDS[1]])).report["sql"]
    assert (sql["correct"], sql["finer"]["correct"]) == ([0, 1], [1, 1])
    assert sql["questions"][0]["detail"] == "killed at the limit"
