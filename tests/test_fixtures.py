import json
import re
import shutil
from unittest.mock import ANY
from xml.etree import ElementTree

import pytest

from replay.engine import logits
from replay.training.optimizers import capped
from simulator.publisher import LIVELY, Publisher, start
from tests.helpers import DELETE, ROOT, edit, load, plus, turn_file


@pytest.fixture
def fixture(tmp_path):
    return shutil.copytree(ROOT / "fixtures/master", tmp_path / "fixtures/master")


def test_our_own_fixtures_hold_and_are_small(cli):
    assert cli("fixture", "check", ROOT / "fixtures").code == 0
    assert sum(path.stat().st_size for path in (ROOT / "fixtures").rglob("*") if path.is_file()) < 6 * 10**6


def test_a_fixture_is_self_contained(cli, site, serve, run_of_every_era, tmp_path):
    (batch := tmp_path / "mine.json").write_bytes(*run_of_every_era.uploads[5].values())
    server = serve(site)
    assert cli("fixture", "record", 4, tmp_path / "all/green", "--source", server.url).code == 0
    cli("fixture", "record", 5, tmp_path / "all/red", "--source", site).assert_refused("withheld")
    assert cli("fixture", "record", 5, tmp_path / "all/red", "--source", site, "--batch", batch).code == 0
    cli("fixture", "record", 1, tmp_path / "all/red", "--source", site).assert_refused("already holds files")
    server.close()
    for gone in (site, tmp_path / "store"):
        shutil.rmtree(gone)
    assert cli("fixture", "check", tmp_path / "all").code == 0
    assert all(
        stage["failed"] == stage["undecided"] == []
        for stage in load(tmp_path / "all/green/fixture.json")["expected"].values()
    )


def scaled_backward(backward):
    return lambda *arguments: backward(*arguments) * 1.001


@pytest.mark.parametrize(
    ("stage", "alter"),
    [
        ("advantages", lambda site, _: edit(turn_file(site, 2), "training.config.settings.overlong_soft_start", 20)),
        ("loss", lambda site, _: edit(turn_file(site, 2), "training.trajectories.0.loss", plus(0.01))),
        (
            "gradient",
            lambda _, patch: patch(logits.PackLogits, "backward", scaled_backward(logits.PackLogits.backward)),
        ),
        ("step", lambda _, patch: patch(capped, "is_decayed", lambda *_: False) or patch(capped, "CAP_MARGIN", 0.9)),
        ("gate", lambda site, _: edit(turn_file(site, 2), "decision.evaluated.z", plus(1))),
    ],
)
def test_the_first_stage_that_diverges_is_named(cli, fixture, tmp_path, monkeypatch, stage, alter):
    alter(fixture / "site", monkeypatch.setattr)
    ran = cli("fixture", "check", fixture, "--json", "--junit", tmp_path / "junit.xml")
    assert (ran.code, ran.report["fixtures"][0]["first_diverged"]) == (1, stage)
    assert ElementTree.parse(tmp_path / "junit.xml").find(".//failure/..").get("name") == stage
    if stage == "gate":
        assert [cli("fixture", "check", fixture, *flags).code for flags in (["--update"], [])] == [0, 0]


def test_a_changed_loss_is_named_with_its_figures(cli, fixture):
    edit(turn_file(fixture / "site", 2), "training.trajectories.0.loss", plus(0.01))
    said = cli("fixture", "check", fixture, "--json").report["fixtures"][0]["differences"]["loss"]
    assert re.match(r"rollouts.losses now fails: .*loss expected -?[\d.e-]+, found -?[\d.e-]+", said), said


def test_documents_under_other_names_are_recorded(cli, tmp_path):
    site = shutil.copytree(ROOT / "fixtures/honest/site", tmp_path / "site")
    for place, row in enumerate(load(turn_file(site, 1))["dispatch"]["selected"]):
        (site / row["document"]["url"][1:]).rename(site / f"document-{place}.json")
        edit(turn_file(site, 1), f"dispatch.selected.{place}.document.url", f"/document-{place}.json")
    assert cli("fixture", "record", 1, tmp_path / "fixture", "--source", site).out.startswith("Recorded")


def test_a_trainer_whose_step_changes_within_noise_fails_its_fixture(cli, tmp_path):
    run = start(tmp_path / "run")
    trainer = run.trainer(LIVELY)
    run.publish(1, trainer)
    assert cli("fixture", "record", 1, tmp_path / "fixture", "--source", run.site).out.count("\n") == 1
    site = tmp_path / "fixture/site"
    shutil.rmtree(site)
    changed = Publisher(site, trainer.head, trainer.reference)
    changed.publish(1, changed.trainer(LIVELY, "bf16"))
    assert cli("turn", 1, "--source", site).code == 0
    ran = cli("fixture", "check", tmp_path / "fixture", "--json")
    assert ran.code == 1
    assert "step.published_checkpoint expected" in ran.report["fixtures"][0]["differences"]["step"]


def test_recording_a_mismatch_says_so(cli, tmp_path):
    record = ("fixture", "record", 1, "--source", ROOT / "fixtures/rollout-dropped/site", "--out")
    ran = cli(*record, tmp_path / "first")
    assert (ran.code, "is a mismatch" in ran.out, "row 13" in ran.out) == (0, True, True)
    assert json.loads(cli(*record, tmp_path / "second", "--json").out)["verdict"] == "mismatch"
    assert "is a mismatch" in cli("fixture", "check", tmp_path / "first", "--update").out


def test_a_fixture_of_the_first_release_holds_and_says_what_it_does_not_pin(cli, fixture):
    edit(fixture / "fixture.json", "expected.step.published_checkpoint", DELETE)
    ran = cli("fixture", "check", fixture, "--json")
    assert (ran.code, "--update" in ran.report["not_checked"][0]) == (0, True)
    assert cli("fixture", "check", fixture, "--update").code == 0
    assert load(fixture / "fixture.json") == load(ROOT / "fixtures/master/fixture.json") | {"expected": ANY}
    assert cli("fixture", "check", fixture, "--json").report["not_checked"] == []


def test_checking_nothing_is_no_pass(cli, fixture, tmp_path):
    cli("fixture", "check", fixture / "site").assert_refused("holds no fixture.json")
    edit(fixture / "fixture.json", "version", 2)
    assert cli("fixture", "check", fixture).code == 2


def test_the_demo_clears_one_turn_and_catches_the_other(cli):
    ran = cli("demo", "--json")
    honest, tampered = json.loads(ran.out)["reports"]
    (lora_round,) = json.loads(ran.out)["rounds"]
    assert (lora_round["verdict"], lora_round["folds"][0]["differing"]) == ("consistent", [])
    assert (ran.code, honest["suspects"], [suspect["row"] for suspect in tampered["suspects"]]) == (0, [], [13])
