import json
import shutil
from xml.etree import ElementTree

import pytest

from replay.engine import logits
from replay.training.optimizers import capped
from tests.helpers import ROOT, edit, load, plus, turn_file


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
            lambda _, patch: patch(logits.TileLogits, "backward", scaled_backward(logits.TileLogits.backward)),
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


def test_checking_nothing_is_no_pass(cli, fixture, tmp_path):
    cli("fixture", "check", fixture / "site").assert_refused("holds no fixture.json")
    edit(fixture / "fixture.json", "version", 2)
    assert cli("fixture", "check", fixture).code == 2


def test_the_demo_clears_one_turn_and_catches_the_other(cli):
    ran = cli("demo", "--json")
    honest, tampered = json.loads(ran.out)["reports"]
    assert (ran.code, honest["suspects"], [suspect["row"] for suspect in tampered["suspects"]]) == (0, [], [13])
