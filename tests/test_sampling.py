"""`verify sampling` on native turns, and the same findings from `replay turn`."""

import html
import re
import shutil
from dataclasses import replace
from statistics import median

import pytest
import torch

from replay.audit.sampling import figures, measuring
from replay.engine.engine import Engine
from replay.errors import SourceError
from simulator.contract import Contract
from simulator.miner import FREE, GREEDY, HONEST, Habit
from simulator.publisher import start
from tests.helpers import DELETE, SHARED, checkpoint, edit, load, needs_shared, other_hex, turn_file, writable_copy
from tests.sampled import ANSWERED, RULES, findings, publish, sample, sampled_turn

LONG = 40


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return sampled_turn(start(tmp_path_factory.mktemp("sampled")))


@pytest.fixture
def site(mixed, tmp_path):
    return shutil.copytree(mixed.site, tmp_path / "site")


def verified(cli, site, *options, epoch=1):
    return cli("verify", "sampling", epoch, "--source", site, "--json", *options)


def long_words(rows):
    return {row["finding"] for row in rows if row["tokens"] >= LONG}


def test_each_habit_gets_its_word_and_nobody_is_accused(cli, mixed):
    ran = verified(cli, mixed.site)
    report = ran.report
    assert (ran.code, report["verdict"]) == (0, "consistent")
    assert long_words(mixed.rows(report, HONEST)) == {"followed"}
    assert not any(row["strays"] or row["finding"] == "not followed" for row in mixed.rows(report, HONEST))
    assert long_words(mixed.rows(report, FREE) + mixed.rows(report, GREEDY)) == {"not followed"}
    statuses = {check["id"]: check["status"] for check in report["checks"]}
    assert statuses == dict.fromkeys(("sampling.groups", "sampling.receipts", "sampling.binding"), "pass") | {
        "sampling.draws": "warn"
    }
    assert f"{report['sampling']['counts']['not followed']} of 24 rollouts" in ran.check("sampling.draws")["detail"]


def test_strays_lie_only_where_tokens_were_edited(cli, mixed):
    report = verified(cli, mixed.site).report
    rows = mixed.rows(report, Habit(edits=3)) + mixed.rows(report, ANSWERED)
    assert all(set(row["strays"]) <= set(mixed.edited[row["row"]]) for row in rows)
    assert sum(len(row["strays"]) for row in rows) > sum(len(mixed.edited[row["row"]]) for row in rows) / 3


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_announced_settings_are_the_ones_used(cli, tmp_path, family):
    publisher = start(tmp_path, family, initializer_range=0.1)
    terms = {"temperature": 0.6, "top_k": 7, "top_p": 0.8, "outlives_epoch": True}
    sampled = sampled_turn(publisher, habits=(ANSWERED, *[HONEST] * 4), groups=1, **terms)
    ran = verified(cli, sampled.site)
    assert "followed" in long_words(sampled.rows(ran.report, HONEST))
    assert ran.check("sampling.binding")["status"] == "pass"
    (used,) = ran.report["sampling"]["samplers"]
    assert (used["temperature"], used["top_k"], used["top_p"], used["vocabulary"]) == (0.6, 7, 0.8, 261)


def test_another_model_with_the_right_uniforms_does_not_follow(cli, tmp_path):
    other = start(tmp_path / "other", seed=5)
    sampled = sampled_turn(start(tmp_path), habits=[HONEST] * 8, model=other.folder(other.head))
    ran = verified(cli, sampled.site)
    assert long_words(ran.report["sampling"]["rows"]) == {"not followed"}
    assert ran.report["sampling"]["pools"][0]["likeness"] == "unlike"
    assert "none does" in ran.check("sampling.draws")["detail"]


def test_a_model_that_rounding_sways_does_not_make_an_honest_miner_stray(cli, tmp_path, monkeypatch):
    publisher = start(tmp_path, "llama", initializer_range=1.0)
    sampled = sampled_turn(publisher, habits=[HONEST] * 16, groups=2)
    rows = verified(cli, sampled.site).report["sampling"]["rows"]
    swayed = [row for row in rows if row["swayed"]]
    assert swayed and {row["finding"] for row in swayed} == {"unclear"}

    monkeypatch.setattr(measuring.Figures, "with_noise", lambda each, *_: each)
    unmeasured = findings(verified(cli, sampled.site).report)
    assert {unmeasured[row["row"]][0] for row in swayed} == {"not followed"}


def test_a_model_so_noisy_that_honest_scores_near_chance_accuses_nobody(cli, tmp_path, monkeypatch):
    publisher = start(tmp_path, "llama", seed=1, initializer_range=1.0, num_hidden_layers=8)
    site = sampled_turn(publisher, habits=[HONEST] * 16, groups=2).site
    # Few scores fall under the real line, and which do differs by processor.
    line = median(row["score"] for row in verified(cli, site).report["sampling"]["rows"] if row["swayed"])
    monkeypatch.setattr(figures, "ABOVE_CHANCE", line)
    section = verified(cli, site).report["sampling"]
    assert any(row["swayed"] and row["score"] < line for row in section["rows"])
    assert section["counts"]["not followed"] <= 1
    assert "unlike" not in [pool["likeness"] for pool in section["pools"]]


def test_a_replay_gives_the_same_findings_and_runs_again_only_the_rows_that_it_cut(cli, mixed, monkeypatch):
    run_alone = []
    score = Engine.score

    def noting(engine, model, rows, readout, label):
        if readout.sampler and engine.settings.precision == "fp32":
            run_alone.extend(rows)
        return score(engine, model, rows, readout, label)

    monkeypatch.setattr(Engine, "score", noting)
    ran = cli("turn", 1, "--source", mixed.site, "--json")
    records = load(turn_file(mixed.site, 1))["training"]["trajectories"]
    assert 0 < len(run_alone) == sum(record["loss_tokens"] < record["tokens"] for record in records) < len(records)
    assert ran.code == 0
    assert findings(ran.report) == findings(verified(cli, mixed.site).report)
    assert all(check["advice"] for check in ran.report["checks"] if check["id"].startswith("sampling."))


def test_a_sample_bounds_the_work_and_says_what_it_left(cli, mixed):
    whole = findings(verified(cli, mixed.site).report)
    report = verified(cli, mixed.site, "--sample", 5, "--seed", 3).report
    assert len(findings(report)) == 5 and findings(report).items() <= whole.items()
    assert (report["sampling"]["seed"], "5 of 24 rollouts" in report["scope"]) == (3, True)
    assert any("19 rollouts" in line for line in report["not_checked"])
    replayed = cli("turn", 1, "--source", mixed.site, "--sample", 5, "--seed", 3, "--json").report
    assert findings(replayed) == findings(report)
    verified(cli, mixed.site, "--sample", 0).assert_refused("--sample")


def test_many_small_chunks_and_bf16_give_the_same_words(cli, mixed, monkeypatch):
    whole = verified(cli, mixed.site).report
    monkeypatch.setattr(measuring, "TOKENS_AT_ONCE", 500)
    assert findings(verified(cli, mixed.site).report) == findings(whole)
    narrow = verified(cli, mixed.site, "--precision", "bf16").report
    assert long_words(mixed.rows(narrow, HONEST)) == {"followed"}
    assert long_words(mixed.rows(narrow, FREE)) == {"not followed"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpu_gives_the_words_that_a_cpu_does(cli, mixed):
    def words(report):
        return [row["finding"] for row in report["sampling"]["rows"]]

    expected = words(verified(cli, mixed.site).report)
    assert words(verified(cli, mixed.site, "--device", "cuda").report) == expected
    assert words(cli("turn", 1, "--source", mixed.site, "--device", "cuda", "--json").report) == expected


def as_later_epoch(site):
    """The site as it stands once epoch 1 has passed."""
    edit(site / "mining.json", "training.epoch_index", 2)
    edit(site / "mining.json", "current_url", DELETE)


def test_an_assumed_harness_is_confirmed_by_any_rollout_that_follows(cli, mixed, site):
    as_later_epoch(site)
    ran = verified(cli, site)
    assert findings(ran.report) == findings(verified(cli, mixed.site).report)
    assert [ran.check(f"sampling.{name}")["status"] for name in ("groups", "binding")] == ["pass", "skipped"]
    assert (ran.code, verified(cli, site, "--require", "sampling.binding").code) == (0, 3)


@pytest.mark.parametrize("why", ["assumed", "version", "not at hand"])
def test_uniforms_that_may_be_wrong_leave_every_rollout_unclear(cli, site, why):
    edit(site / "mining.json", "current_url", DELETE)
    edit(site / "mining.json", "sampling_contract.calibration.harness_sha256", other_hex)
    if why == "assumed":
        edit(site / "mining.json", "training.epoch_index", 2)
    elif why == "not at hand":
        edit(site / "mining.json", "epoch", lambda name: f"second-{name}")
    else:
        edit(site / "mining.json", "sampling_contract.version", "another-v2")
    ran = verified(cli, site)
    assert (ran.code, why in ran.check("sampling.draws")["detail"]) == (3, True)
    assert {(word, len(strays)) for word, strays in findings(ran.report).values()} == {("unclear", 0)}
    assert not ran.report["sampling"]["passages"]
    assert cli("turn", 1, "--source", site).code == 0


def test_assumed_settings_make_no_honest_rollout_stray(cli, tmp_path):
    sampled = sampled_turn(start(tmp_path), habits=[HONEST] * 8, groups=1, temperature=0.6, top_k=7, top_p=0.8)
    edit(sampled.site / "mining.json", "current_url", DELETE)
    edit(sampled.site / "mining.json", "training.sampling.top_p", DELETE)
    ran = verified(cli, sampled.site)
    assert (ran.code, ran.report["sampling"]["counts"]["not followed"]) == (3, 0)
    assert "settings are assumed" in ran.check("sampling.draws")["detail"]


def test_a_rollout_that_names_no_binding_is_held_to_the_others(cli, mixed, tmp_path, monkeypatch):
    stamp = Contract.stamp

    def stamp_first_alone(contract, document):
        stamp(contract, document)
        for rollout in document["batch"]["rollouts"][1:]:
            del rollout["turns"][0]["behavior_sampling"]["binding_sha256"]

    monkeypatch.setattr(Contract, "stamp", stamp_first_alone)
    publisher = start(tmp_path)
    publish(publisher, 1, mixed.tasks, mixed.publisher.contract)
    assert findings(verified(cli, publisher.site).report) == findings(verified(cli, mixed.site).report)


def test_a_fault_while_describing_does_not_cost_the_replay(cli, mixed, monkeypatch):
    def fail(*_):
        raise SourceError("the scores were removed")

    monkeypatch.setattr(measuring.Reader, "figures", fail)
    ran = cli("turn", 1, "--source", mixed.site, "--sample", 2, "--json")
    assert (ran.code, ran.check("sampling.draws")["detail"]) == (0, "the scores were removed")


def test_without_any_harness_the_text_alone_is_tested(cli, site):
    (site / "mining.json").unlink()
    ran = verified(cli, site)
    assert ran.check("sampling.likeness")["status"] in ("pass", "warn")
    assert not ran.report["sampling"]["contract"]
    assert any("no manifest at hand has a sampling contract" in line for line in ran.report["not_checked"])


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("sampling_contract", 7),
        ("sampling_contract.calibration", []),
        ("sampling_contract.calibration.harness_sha256", "x"),
        ("group_contract.min_success", "one"),
        ("training.sampling", "warm"),
        ("training.sampling.top_k", -1),
        ("training.sampling.temperature", None),
        ("current_url", "/k1.json"),
    ],
)
def test_what_only_sampling_reads_never_moves_a_turns_verdict(cli, site, path, value):
    (site / "open/opening.json").write_text("{")
    edit(site / "mining.json", path, value)
    assert verified(cli, site).code in (0, 3)
    expected = cli("turn", 1, "--source", site, "--depth", "weights").code
    assert cli("turn", 1, "--source", site, "--sample", 4).code == expected


def test_a_missing_head_or_an_edited_document_is_inconclusive_and_no_mismatch(cli, site, tmp_path):
    head = shutil.move(checkpoint(site, 1), tmp_path / "head")
    ran = verified(cli, site)
    assert (ran.code, ran.report["sampling"], ran.check("sampling.groups")["status"]) == (3, None, "pass")
    assert "--head" in ran.check("sampling.draws")["detail"]
    assert verified(cli, site, "--head", head).code == 0
    edit(next(site.glob("k1/turns/1/docs/*")), "batch.rollouts.0.turns.0.output.3", lambda token: token ^ 1)
    assert verified(cli, site, "--head", head).code == 3


def test_the_page_marks_each_stray_and_text_stays_text(cli, tmp_path):
    publisher = start(tmp_path)
    sampled = sampled_turn(publisher, habits=(Habit(ending="<script>alert(1)</script>"), *[HONEST] * 5), groups=1)
    page = tmp_path / "page.html"
    report = verified(cli, sampled.site, "--html", page).report
    strays = report["sampling"]["rows"][0]["strays"]
    tokens = sampled.tasks[0].replies[0].tokens
    expected = [(str(place), publisher.tokenizer.decode([tokens[place]], False)) for place in strays]
    marks = re.findall(r'<mark title="token (\d+)">(.*?)</mark>', page.read_text())
    assert len(marks) > 5 and [(place, html.unescape(text)) for place, text in marks] == expected
    assert "<script>" not in page.read_text()
    assert "&lt;script&gt;" in re.sub("</?mark[^>]*>", "", page.read_text())


def test_the_terminal_gives_no_verdict_word_and_lists_the_strays(cli, mixed):
    out = cli("verify", "sampling", "latest", "--source", mixed.site).out
    assert (
        re.match(r" DESCRIBED +sampling of turn 1: \d+ followed, .*\d+ not followed", out) and "CONSISTENT" not in out
    )
    assert re.search(r"^\d+ +not followed +\d+ ", out, re.MULTILINE)


def test_rollouts_too_short_to_tell_are_no_pass(cli, tmp_path):
    publisher = start(tmp_path)
    contract = publisher.contract_of(1, 6, 4)
    tasks = sample(publisher, contract, [HONEST] * 4, 1).tasks
    publish(publisher, 1, tasks, contract, replace(RULES, cap=6, overlong_start=5))
    ran = verified(cli, publisher.site)
    assert (ran.code, ran.report["sampling"]["counts"]["unclear"]) == (3, 4)
    as_later_epoch(publisher.site)
    assert "too short" in verified(cli, publisher.site).check("sampling.draws")["detail"]


@needs_shared
def test_the_shared_site_is_described_as_its_truth_says(cli, tmp_path):
    site = writable_copy(SHARED / "sites/sampled", tmp_path / "site")
    (site / "checkpoints").symlink_to(SHARED / "sites/native/checkpoints")
    for epoch, truths in load(site / "truth.json")["turns"].items():
        ran = verified(cli, site, epoch=epoch)
        assert ran.code == 0
        for truth, row in zip(truths, ran.report["sampling"]["rows"], strict=True):
            if truth["kind"] == "honest":
                assert (row["finding"] != "not followed", row["strays"]) == (True, [])
            elif truth["kind"] in ("free", "greedy"):
                assert row["finding"] == "not followed"
            else:
                assert row["strays"]
    assert {ran.check(f"sampling.{name}")["status"] for name in ("groups", "receipts", "binding")} == {"pass"}
