"""Depth `full`: honest noise is cleared, and lies are named."""

import shutil
from dataclasses import replace

import pytest

import replay
from replay.audit.outcome import attribution, probes, regression, replayed
from replay.checkpoints.folders import open_folder
from replay.progress import Progress
from simulator import lies
from simulator.batches import make_batch
from simulator.publisher import LIVELY, Publisher, start
from simulator.twin import TwinTrainer
from tests.helpers import edit, failed, load, plus, times, turn_file, undecided


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    return start(tmp_path_factory.mktemp("bf16"), "llama", 3).trainer(LIVELY, "bf16", sizes=(6,) * 4)


@pytest.fixture
def told(trainer, tmp_path):
    def audit(lie, **options):
        Publisher(tmp_path / "site", trainer.head, trainer.reference).publish(1, trainer, lie=lie)
        return replay.audit_turn(1, tmp_path / "site", seed=1, **options)

    return audit


@pytest.mark.parametrize("epoch", [1, 2, 3, 4, 6])
def test_an_fp32_trainer_is_replayed_almost_bit_for_bit(site, epoch):
    report = replay.audit_turn(epoch, site)
    assert report.exit_code == 0
    assert report.sections["weights"] is None if epoch == 2 else report.sections["weights"]["differing"] <= 5


def test_the_same_arithmetic_gives_exact_and_out_saves_it(tmp_path):
    run = start(tmp_path)
    turn = run.publish(1, run.trainer(LIVELY, kind=TwinTrainer))
    assert replay.audit_turn(1, run.site, out=tmp_path / "out").verdict == "exact"
    assert open_folder(tmp_path / "out", Progress()).id == turn["candidate"]["id"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_bf16_trainer_is_consistent_within_measured_noise(told, precision):
    report = told(lies.HONEST, precision=precision)
    weights = report.sections["weights"]
    assert (report.verdict, report.sections["suspects"]) == ("consistent", [])
    assert 0 < weights["unexplained"] < 2 * weights["noise"]["unexplained"]
    testable = 24 - len(report.sections["attribution"]["untestable"])
    assert f"; {testable} of 24 rollouts testable" in report.scope


@pytest.mark.parametrize(("weight", "kind"), [(0, "dropped"), (2, "doubled"), (-1, "flipped")])
def test_a_reweighted_rollout_is_named(told, weight, kind):
    report = told(lies.reweighted(7, weight))
    (suspect,) = report.sections["suspects"]
    assert (failed(report), suspect["row"], suspect["kind"]) == ({"weights.attribution"}, 7, kind)
    assert suspect["weight"] == pytest.approx(weight, abs=0.2)


def test_a_rollout_at_under_two_thirds_of_its_weight_is_doubted_from_the_most_telling_probes(told, monkeypatch):
    monkeypatch.setattr(regression, "MAX_VALUES", 24 * 4000)
    monkeypatch.setattr(probes, "READ_VALUES", 24 * 500)
    report = told(lies.reweighted(7, 0.58))
    assert (report.verdict, report.sections["suspects"]) == ("inconclusive", [])
    assert report.sections["attribution"]["doubted"] == [7]
    assert "weights.attribution" in undecided(report)


def test_a_near_exact_match_is_fitted_and_hides_no_rollout(tmp_path, monkeypatch):
    run = start(tmp_path, "llama")
    trainer = run.trainer(LIVELY)
    for site, lie in (("honest", lies.HONEST), ("lying", lies.reweighted(1, 0))):
        Publisher(tmp_path / site, trainer.head, trainer.reference).publish(1, trainer, lie=lie)
    honest = replay.audit_turn(1, tmp_path / "honest")
    assert (honest.check("weights.attribution").status, honest.sections["weights"]["noise"]) == ("pass", None)
    assert "of 12 rollouts testable" in honest.scope
    monkeypatch.setattr(attribution, "is_near_exact", lambda comparison: True)
    assert [each["row"] for each in replay.audit_turn(1, tmp_path / "lying").sections["suspects"]] == [1]


@pytest.mark.parametrize("step", ["sign", "direction"])
def test_a_trainer_with_no_noise_at_all_is_fitted_too(tmp_path, step):
    run = start(tmp_path, "qwen3_5_text")
    run.publish(1, run.trainer(replace(LIVELY, step=step), sizes=(6,) * 4), lie=lies.reweighted(9, 0))
    assert [suspect["row"] for suspect in replay.audit_turn(1, run.site).sections["suspects"]] == [9]


def test_a_large_batch_is_fitted_by_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(replayed, "MAX_UNITS", 8)
    run = start(tmp_path, "qwen2")
    run.publish(
        1, run.trainer(LIVELY, "bf16", sizes=(3,) * 8), lie=lies.Lie(lambda t: t.run(t.rows[:6] + t.rows[9:])[1])
    )
    assert [(each["row"], each["rows"]) for each in replay.audit_turn(1, run.site).sections["suspects"]] == [(6, 3)]


@pytest.mark.parametrize("master_on_offer", [True, False])
def test_attribution_under_the_direction_step(tmp_path, master_on_offer):
    run = start(tmp_path, "qwen3")
    run.publish(1, run.trainer(replace(LIVELY, step="direction"), "bf16", sizes=(4,) * 4), lie=lies.reweighted(5, 0))
    if not master_on_offer:
        shutil.rmtree(run.site / "k1/fp32-master")
    report = replay.audit_turn(1, run.site)
    assert [suspect["row"] for suspect in report.sections["suspects"]] == [5]
    assert ("master.agreement" in undecided(report)) == master_on_offer


@pytest.mark.parametrize(
    ("lie", "words"), [(lies.NO_STEP, "found none"), (lies.reversed_tensor("0.mlp.up"), "the other way")]
)
def test_a_step_that_no_noise_explains_is_a_mismatch(told, lie, words):
    check = told(lie).check("weights.agreement")
    assert check.status == "fail"
    assert words in check.detail


def test_another_batch_is_a_mismatch(told, run_of_every_era):
    report = told(lies.another_batch(make_batch(run_of_every_era.tokenizer, 99, [6] * 4, LIVELY.cap)))
    assert "unrelated" in report.check("weights.agreement").detail


@pytest.mark.parametrize(
    "lie",
    [
        lies.noisy(0.9, by_tensor=True),
        lies.noisy(0.9, by_tensor=False),
        lies.chosen_at_will(0.05),
        lies.wrong_rate(0.5),
    ],
)
def test_more_noise_than_ours_is_inconclusive_and_never_an_accusation(told, lie):
    assert told(lie).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("epoch", "path", "value", "check_id", "status"),
    [
        (1, "trajectories.2.actor_logprob_mean", plus(0.2), "replay.logprobs", "fail"),
        (1, "trajectories.2.actor_logprob_mean", plus(0.01), "replay.logprobs", "warn"),
        (1, "trajectories.2.k3_kl_mean", plus(0.05), "replay.k3", "fail"),
        (4, "trajectories.2.support_outside_tokens", plus(9), "replay.support", "warn"),
        (2, "objective_loss", plus(1e-3), "replay.loss", "warn"),
        (2, "preclip_gradient_norm", times(1.2), "replay.gradient_norm", "warn"),
        (2, "optimizer.sgd.raw_update_norm", times(0.5), "replay.step", "warn"),
    ],
)
def test_false_figures_are_caught(site, epoch, path, value, check_id, status):
    edit(turn_file(site, epoch), f"training.{path}", value)
    check = replay.audit_turn(epoch, site).check(check_id)
    assert (check.status, check.undecided) == (status, status == "warn")


def test_a_cut_that_the_head_does_not_call_for_is_a_mismatch(tmp_path):
    run = start(tmp_path)
    turn = run.publish(1, run.trainer(LIVELY, sizes=(8, 8)))
    assert any(row["derail_index"] for row in turn["training"]["trajectories"])
    edit(turn_file(run.site, 1), "training.config.settings.derail_threshold", -9.0)
    assert "replay.derail" in failed(replay.audit_turn(1, run.site, sample=16))


def test_a_norm_that_bf16_moves_by_over_five_percent_is_no_mismatch(tmp_path):
    run = start(tmp_path, "llama", 2, num_hidden_layers=12, initializer_range=0.6)
    turn = run.publish(1, run.trainer(replace(LIVELY, kl=0.0), "bf16", sizes=(4,)))
    report = replay.audit_turn(1, run.site)
    assert (
        abs(report.sections["replay"]["preclip_gradient_norm"] / turn["training"]["preclip_gradient_norm"] - 1) > 0.05
    )
    assert (failed(report), report.check("replay.gradient_norm").status) == (set(), "pass")
    assert "too high to judge" in report.check("weights.agreement").detail


def test_a_sample_runs_forward_only_and_states_its_chances(site):
    report = replay.audit_turn(1, site, sample=3)
    sample = report.sections["sample"]
    assert (report.verdict, report.sections["replay"], sample["chance_of_missing"]["one_row"]) == (
        "consistent",
        None,
        0.75,
    )
    edit(turn_file(site, 1), f"training.trajectories.{sample['rows'][0]}.actor_logprob_mean", plus(0.5))
    assert failed(replay.audit_turn(1, site, sample=3, seed=sample["seed"])) == {"replay.logprobs"}
    assert replay.audit_turn(1, site, sample=3).sections["sample"]["seed"] != sample["seed"]


def test_a_miner_audits_their_own_red(cli, site, run_of_every_era, tmp_path):
    assert replay.audit_turn(5, site).verdict == "inconclusive"
    (file := tmp_path / "mine.json").write_bytes(*run_of_every_era.uploads[5].values())
    report = replay.audit_turn(5, site, batch=file)
    assert report.exit_code == 0
    assert report.sections["recipe"]["miner.step_mult"] == {"value": 2, "origin": f"{file}: train.step_mult"}
    assert {report.check(name).status for name in ("replay.loss", "replay.gradient_norm", "replay.derail")} == {"pass"}
    edit(turn_file(site, 5), "training.preclip_gradient_norm", times(2))
    assert replay.audit_turn(5, site, batch=file).verdict == "inconclusive"
    cli("turn", 5, "--source", site, "--batch", site / "k1/turns/4/batch.json").assert_refused("turn.file_sha256")


def test_without_kl_no_reference_is_needed(site):
    shutil.rmtree(
        site / "checkpoints" / load(turn_file(site, 6))["training"]["config"]["settings"]["kl_reference_checkpoint"]
    )
    assert [replay.audit_turn(epoch, site).exit_code for epoch in (6, 4)] == [0, 3]
