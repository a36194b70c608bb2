import json

import pytest

from replay.publishers.affine import grades
from replay.publishers.grading import Comparison, compare, strict_answer
from simulator.batches import make_task, tasks_file
from simulator.publisher import LIVELY, start
from tests.helpers import DELETE, edit, load, turn_file


@pytest.fixture
def tasks(tmp_path):
    (file := tmp_path / "tasks.json").write_text(json.dumps(tasks_file()))
    return file


@pytest.fixture
def regrade(cli, site, tasks, monkeypatch):
    """Grades turn 1 in this process, which spares starting sympy anew."""
    monkeypatch.setattr(grades, "run_isolated", lambda jobs, *_: [job.work() for job in jobs])
    return lambda: cli("verify", "grades", 1, "--tasks", tasks, "--source", site, "--json")


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (" <think>a \\boxed{1}</think>So \\boxed{\\frac{1}{2}} ", "\\frac{1}{2}"),
        ("<think></think>\\[ \\boxed{3} \\]", "3"),
        ("<think></think>$$\\boxed{3}$$", "3"),
        ("<think></think>$\\boxed{3}", None),
        ("<think></think>\\(\\boxed{3}$", None),
        ("<think></think>\\boxed{3}.", None),
        ("<think></think>\\boxed{3}\\boxed{3}", None),
        ("<think></think>\\boxed{ }", None),
        ("<think></think>\\boxed{{3}", None),
        ("Hi <think></think>\\boxed{3}", None),
        ("</think><think>\\boxed{3}", None),
    ],
)
def test_the_format_rules(reply, answer):
    assert strict_answer(reply) == answer


def test_grades_are_confirmed_and_a_changed_one_is_caught(site, regrade):
    assert regrade().code == 0
    edit(turn_file(site, 1), "dispatch.selected.0.native_grades.results.1.classification", "positive")
    check = regrade().check("grades.regraded")
    assert check["status"] == "fail"
    assert "results[1].classification expected wrong, found correct" in check["detail"]


def test_another_pools_tasks_accuse_nobody(cli, site, tasks, regrade):
    tasks.write_text(json.dumps([{"data": {"problem": "Name a prime.", "answer": "1009"}} for _ in load(tasks)]))
    assert regrade().code == 3
    cli("verify", "grades", 4, "--tasks", tasks, "--source", site).assert_refused("free file")


def test_a_timeout_is_not_a_wrong_answer(cli, tmp_path, tasks):
    run = start(tmp_path, "llama")
    answers = [("<think></think>\\boxed{9^{9^{9^{9}}}}", True), ("<think></think>\\boxed{\\frac{16}{2}}", True)]
    run.publish(1, run.trainer(LIVELY, tasks=[make_task(run.tokenizer, 1, "Add 7 to 1.", answers, 64, 1.0)]))
    ran = cli("verify", "grades", 1, "--tasks", tasks, "--source", run.site, "--timeout", 5, "--json")
    assert (ran.code, [row["regraded"] for row in ran.report["grades"]["rows"]]) == (3, ["timeout", "correct"])


def test_an_error_that_math_verify_hides_accuses_nobody(regrade, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    monkeypatch.setattr("math_verify.grader.sympy_expr_eq", fail)
    assert (compare("8", "8"), compare("8", "4+4")) == (Comparison("correct"), Comparison("wrong", hides_error=True))
    monkeypatch.setattr("math_verify.grader.product", lambda gold, found: [(gold[0], found[0])])
    ran = regrade()
    pairs = {(row["published"], row["regraded"]) for row in ran.report["grades"]["rows"]}
    assert (ran.code, {("correct", "error"), ("wrong", "wrong")} <= pairs) == (3, True)


@pytest.mark.parametrize("field", ["native_grades.results.0.classification", "native_grades.results", "index"])
def test_a_missing_field_neither_passes_nor_hides_a_changed_grade(site, regrade, field):
    edit(turn_file(site, 1), f"dispatch.selected.1.{field}", DELETE)
    assert regrade().code == 3
    edit(turn_file(site, 1), "dispatch.selected.0.native_grades.results.1.classification", "positive")
    assert regrade().check("grades.regraded")["status"] == "fail"


def test_a_task_that_the_file_lacks_hides_no_changed_grade(site, tasks, regrade):
    edit(turn_file(site, 1), "dispatch.selected.0.native_grades.results.1.classification", "positive")
    index = load(turn_file(site, 1))["dispatch"]["selected"][1]["index"]
    edit(tasks, f"{index}.data.answer", None)
    assert regrade().check("grades.regraded")["status"] == "fail"


def test_a_file_with_none_of_the_tasks_is_refused(tasks, regrade):
    tasks.write_text("[]")
    regrade().assert_refused("has no task")


def test_no_rows_are_no_pass(site, regrade):
    for task in range(len(load(turn_file(site, 1))["dispatch"]["selected"])):
        edit(turn_file(site, 1), f"dispatch.selected.{task}.native_grades.results", DELETE)
    ran = regrade()
    assert (ran.code, ran.check("grades.regraded")["status"]) == (3, "skipped")
