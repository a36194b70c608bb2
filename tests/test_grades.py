import json

import pytest

from replay.publishers.affine.grading import strict_answer
from simulator.batches import make_task, tasks_file
from simulator.publisher import LIVELY, start
from tests.helpers import edit, load, turn_file


@pytest.fixture
def tasks(tmp_path):
    (file := tmp_path / "tasks.json").write_text(json.dumps(tasks_file()))
    return file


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


def test_grades_are_confirmed_and_a_changed_one_is_caught(cli, site, tasks):
    assert cli("verify", "grades", 1, "--tasks", tasks, "--source", site).code == 0
    edit(turn_file(site, 1), "dispatch.selected.0.native_grades.results.1.classification", "positive")
    check = cli("verify", "grades", 1, "--tasks", tasks, "--source", site, "--json").check("grades.regraded")
    assert check["status"] == "fail"
    assert "results[1].classification expected wrong, found correct" in check["detail"]


def test_another_pools_tasks_accuse_nobody(cli, site, tasks):
    tasks.write_text(json.dumps([{"data": {"problem": "Name a prime.", "answer": "1009"}} for _ in load(tasks)]))
    assert cli("verify", "grades", 1, "--tasks", tasks, "--source", site).code == 3
    cli("verify", "grades", 4, "--tasks", tasks, "--source", site).assert_refused("free file")


def test_a_timeout_is_not_a_wrong_answer(cli, tmp_path, tasks):
    run = start(tmp_path, "llama")
    answers = [("<think></think>\\boxed{9^{9^{9^{9}}}}", True), ("<think></think>\\boxed{\\frac{16}{2}}", True)]
    run.publish(1, run.trainer(LIVELY, tasks=[make_task(run.tokenizer, 1, "Add 7 to 1.", answers, 64, 1.0)]))
    ran = cli("verify", "grades", 1, "--tasks", tasks, "--source", run.site, "--timeout", 8, "--json")
    assert (ran.code, [row["regraded"] for row in ran.report["grades"]["rows"]]) == (3, ["timeout", "correct"])
