"""`replay step NEW --against OLD`, and the older TRL that FINER-SQL pins."""

import json
import os
import re
import shutil
from dataclasses import asdict
from xml.etree import ElementTree

import pytest

import replay
from simulator import grpo
from simulator.grpo import GrpoRun
from simulator.grpo_runs import BUGS, FINER
from tests.helpers import ROOT, edit, python, troubles

FINERS_PINS = (
    "trl==0.25.1",
    "transformers==4.57.3",
    "huggingface_hub==0.36.2",
    "tokenizers==0.22.2",
    "datasets==5.0.1",
)


@pytest.fixture(scope="module")
def old_step(two_layer_model, tmp_path_factory):
    return grpo.record(two_layer_model, tmp_path_factory.mktemp("old") / "record", GrpoRun({"max_steps": 1})) / "1"


def first_difference(report):
    return report.sections["against"]["first_differing_stage"]


def test_the_same_run_is_the_same_and_a_doubled_epsilon_is_not(cli, record, tmp_path):
    old = record(name="old")
    same = cli("step", record({"logging_steps": 7}, name="same"), "--against", old, "--junit", tmp_path / "same.xml")
    assert (same.code, "SAME" in same.out, "logging_steps from 10 to 7" in same.out) == (0, True, True)
    assert ElementTree.parse(tmp_path / "same.xml").getroot().attrib.items() >= {"tests": "12", "failures": "0"}.items()
    new = record({"adam_epsilon": 2e-8}, name="new")
    ran = cli("step", new, "--against", old, "--json", "--junit", tmp_path / "new.xml", "--html", tmp_path / "new.html")
    assert (ran.code, ran.report["against"]["number"], ran.report["against"]["first_differing_stage"]) == (
        1,
        1,
        "optimizer",
    )
    assert ran.report["against"]["changed_settings"] == [{"name": "adam_epsilon", "old": 1e-8, "new": 2e-8}]
    assert 0 < ran.report["against"]["gaps"]["optimizer"] < 0.1
    assert ElementTree.parse(tmp_path / "new.xml").find(".//failure/..").get("name") == "optimizer"
    assert "adam_epsilon from 1e-08 to 2e-08" in re.sub("<[^>]*>", "", (tmp_path / "new.html").read_text())
    assert [cli("step", path, "--against", old, "--tolerance", 0.1).code for path in (new / "1", old / "2")] == [0, 0]


@pytest.mark.parametrize(
    ("settings", "plant", "stage", "words"),
    [
        ({"model_init_kwargs": {}}, lambda each: each.model.model.norm.weight.data.mul_(2), "start", "model.norm"),
        ({"seed": 1}, None, "batch", "other tokens"),
        ({}, BUGS["one advantage flipped"].plant, "advantages", "row 5"),
        ({"loss_type": "bnpo"}, None, "loss", "loss_type from dapo to bnpo"),
        ({}, BUGS["one tensor gets no gradient"].plant, "gradient", "v_proj"),
    ],
)
def test_the_first_stage_that_differs_is_named(record, two_layer_model, old_step, settings, plant, stage, words):
    report = replay.audit_step(record(settings | {"max_steps": 1}, plant, model=two_layer_model) / "1", old_step)
    assert (report.exit_code, first_difference(report)) == (1, stage)
    assert words in " ".join(report.summary)


def test_rows_with_no_generation_are_matched_by_their_tokens(tmp_path):
    step = shutil.copytree(ROOT / "fixtures/trl/2", tmp_path / "unjoined")
    edit(step / "step.json", "micro_batches", lambda listed: [{"process": 0} for _ in listed])
    assert [replay.audit_step(step, ROOT / f"fixtures/trl/{old}").exit_code for old in (2, 1)] == [0, 1]


def test_steps_that_only_one_run_has(cli, tmp_path):
    whole = ROOT / "fixtures/trl"
    shutil.copytree(whole / "1", tmp_path / "first/1")
    shutil.copytree(whole / "2", tmp_path / "second/2")
    assert cli("step", tmp_path / "first", "--against", whole).code == 1
    ran = cli("step", whole, "--against", tmp_path / "first", "--json")
    assert (ran.code, ran.report["not_checked"]) == (0, ["step.2: the old run has no such step"])
    cli("step", tmp_path / "first", "--against", tmp_path / "second").assert_refused("none of the steps")
    cli("step", whole, "--tolerance", 0.1).assert_refused("--against")


def test_trl_0_25_1_passes_and_differs_from_the_newest_by_dapos_divisor(record, trl_model, tmp_path):
    ran = python("-m", "pip", "install", "--no-deps", "--no-compile", "--target", tmp_path / "pins", *FINERS_PINS)
    assert ran.returncode == 0, ran.stderr

    finer = tmp_path / "finer"
    old = tmp_path / "old"
    windowed = GrpoRun({"steps_per_generation": 4, "bf16": False})
    runs = [finer, trl_model, json.dumps(asdict(FINER)), old, trl_model, json.dumps(asdict(windowed))]
    ran = python("-m", "simulator.grpo", *runs, env=os.environ | {"PYTHONPATH": str(tmp_path / "pins")})
    assert ran.returncode == 0, ran.stderr
    new = record(windowed)
    assert [troubles(replay.audit_step(each)) for each in (finer, old, new)] == [[], [], []]
    report = replay.audit_step(new, old)
    assert (report.exit_code, first_difference(report)) == (1, "loss")
    assert all(words in " ".join(report.summary) for words in ("a factor of 2", "trl from 0.25.1 to 1.20.0"))
