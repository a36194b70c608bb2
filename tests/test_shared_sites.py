"""Sites that other code than ours published."""

import json

import pytest

import replay
from tests.helpers import SHARED, edit, failed, load, needs_shared, other_hex, plus, turn_file, writable_copy

pytestmark = needs_shared
NATIVE, LATER = SHARED / "sites/native", SHARED / "sites/later"


@pytest.mark.parametrize("over_http", [False, True])
@pytest.mark.parametrize("epoch", [214, 215, 216])
def test_native_turns(cli, serve, epoch, over_http):
    ran = cli("turn", epoch, "--source", serve(NATIVE).url if over_http else NATIVE, "--json")
    report, published = ran.report, load(turn_file(NATIVE, epoch))["training"]
    assert (ran.code, report["suspects"] or []) == (0, [])
    if epoch == 214:
        assert report["weights"]["differing"] <= 5
        for key in ("objective_loss", "preclip_gradient_norm"):
            assert report["replay"][key] == pytest.approx(published[key], rel=1e-4)
    else:
        assert report["verdict"] == "consistent"
        assert (report["weights"] is None) == (epoch == 215)


@pytest.mark.parametrize(("epoch", "code"), [(280, 0), (600, 0), (601, 3), (602, 0)])
def test_later_turns_and_gates(epoch, code):
    assert (replay.audit_turn(epoch, LATER).exit_code, replay.verify_gate(epoch, LATER).exit_code) == (code, code)


def tampered(tmp_path, overlay):
    return writable_copy(SHARED / "sites/tampered" / overlay, writable_copy(NATIVE, tmp_path / "site"))


def test_the_planted_weight_is_named(tmp_path):
    report = replay.audit_turn(216, tampered(tmp_path, "weight-planted"), depth="weights")
    assert failed(report) == {"weights.bounds"}
    assert "layers.2.mlp.down_proj" in report.check("weights.bounds").detail


def test_the_dropped_rollout_is_named(tmp_path):
    report = replay.audit_turn(216, tampered(tmp_path, "rollout-dropped"))
    assert failed(report) == {"weights.attribution"}
    assert [suspect["row"] for suspect in report.sections["suspects"]] == [29]


@pytest.mark.parametrize("epoch", [214, 215, 216])
def test_reveals_hold_until_any_one_thing_changes(tmp_path, epoch):
    site = writable_copy(NATIVE, tmp_path / "site")
    file = site / f"gate/reveal/{epoch}.json"
    original, task = file.read_bytes(), load(file)["evaluated_tasks"][0]
    assert replay.verify_gate(epoch, site).verdict == "consistent"
    for path, value in (
        ("sample_seed", other_hex),
        ("sample_indices.5", plus(1)),
        (f"head_per_task.{task}.c", lambda c: abs(c - 1)),
        (f"candidate_per_task.{task}.n", plus(1)),
        ("batch_tasks", lambda tasks: tasks[1:]),
        ("decision_params.z_min", plus(-0.5)),
        (
            "revealed_after",
            lambda text: text.replace("green", "red") if "green" in text else text.replace("red", "green"),
        ),
    ):
        file.write_bytes(original)
        edit(file, path, value)
        assert replay.verify_gate(epoch, site).verdict == "mismatch", path


@pytest.mark.parametrize("source", [NATIVE, LATER])
def test_ledgers(cli, source):
    assert cli("verify", "ledger", "--source", source, "--json").report["verdict"] == "consistent"


def test_grades(cli, tmp_path):
    sums = [(11 + i % 89, 10 + i // 89) for i in range(7496)]
    tasks = [{"data": {"idx": i, "problem": f"{a} + {b}", "answer": str(a + b)}} for i, (a, b) in enumerate(sums)]
    (file := tmp_path / "tasks.json").write_text(json.dumps(tasks))
    site = writable_copy(NATIVE, tmp_path / "site")
    assert [cli("verify", "grades", epoch, "--tasks", file, "--source", site).code for epoch in (214, 215, 216)] == [
        0
    ] * 3
    edit(
        turn_file(site, 214),
        "dispatch.selected.0.native_grades.results.0",
        lambda r: r | {"classification": "positive", "reward": 1.0},
    )
    assert (
        cli("verify", "grades", 214, "--tasks", file, "--source", site, "--json").check("grades.regraded")["status"]
        == "fail"
    )
