"""A sample of the noise clears an honest turn cheaply, and never decides anything else."""

import shutil
from collections import namedtuple
from dataclasses import replace

import numpy as np
import pytest

import replay
from replay.audit.outcome import agreement, figures, replayed
from replay.audit.outcome.comparison import Comparison
from replay.audit.outcome.noise_estimate import NoiseEstimate
from replay.audit.outcome.noise_sample import SampledGradients, draw_units, unit_energies
from replay.audit.outcome.sampling import BatchSampling
from replay.audit.step import OwnFindings
from replay.checkpoints.tally import Tally
from replay.engine import job, machine
from replay.engine.accumulator import Probes
from replay.engine.loading import Loader
from simulator import lies
from simulator.publisher import LIVELY, Publisher, start
from tests.helpers import edit, failed, plus, turn_file

ONE_PASS = ["Scoring the reference", "Replaying in fp32"]
SAMPLE = "Sampling the noise in bf16"


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    return start(tmp_path_factory.mktemp("bf16"), "llama", 3).trainer(LIVELY, "bf16", sizes=(6,) * 4)


@pytest.fixture
def jobs(monkeypatch):
    """Those of the replay. Only the test of sampling reads a rollout past its cut, once the verdict is known."""
    done, run = [], job.Job.run
    monkeypatch.setattr(job.Job, "run", lambda self, *rest: done.append(self) or run(self, *rest))
    monkeypatch.setattr(BatchSampling, "describe", lambda *_: OwnFindings())
    return done


def published(trainer, folder, **options):
    Publisher(folder / "site", trainer.head, trainer.reference).publish(1, trainer, **options)
    return folder / "site"


def without_sample(site, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(replayed, "draw_units", lambda *_: [])
        return replay.audit_turn(1, site, seed=1)


@pytest.mark.parametrize("step", ["sign", "direction", "direction without its master"])
def test_an_honest_turn_costs_one_pass_and_a_sample_that_is_near_the_measured_noise(
    trainer, tmp_path, jobs, monkeypatch, step
):
    stepping = type(trainer)(
        trainer.head, trainer.reference, trainer.tasks, replace(LIVELY, step=step.split()[0]), "bf16"
    )
    vars(stepping)["honest"] = trainer.honest
    site = published(stepping, tmp_path)
    if "without" in step:
        shutil.rmtree(site / "k1/fp32-master")
    report = replay.audit_turn(1, site, seed=1)
    assert (report.verdict, [each.label for each in jobs]) == ("consistent", [*ONE_PASS, SAMPLE])
    whole, sample = (sum(len(row.tokens) for row in each.rows) for each in jobs[1:])
    assert (sample <= whole / 5, jobs[-1].probes.alone) == (True, True)
    estimated = report.sections["weights"]["noise"]
    words = f"estimated from {len(estimated['estimated_from'])} of 24 rollouts"
    assert words in report.check("weights.agreement").detail
    assert words in report.summary[0]
    measured = without_sample(site, monkeypatch).sections["weights"]["noise"]
    assert measured["estimated_from"] is None
    assert 0.65 < estimated["differing"] / measured["differing"] < 1.25
    assert estimated["moved"] == pytest.approx(measured["moved"], rel=0.03)


@pytest.mark.parametrize("lie", [lies.reweighted(7, 0.58), lies.chosen_at_will(0.05), lies.NO_STEP])
def test_a_turn_that_is_not_cleared_gets_the_report_of_the_whole_second_replay(trainer, tmp_path, monkeypatch, lie):
    site = published(trainer, tmp_path, lie=lie)
    report, expected = replay.audit_turn(1, site, seed=1), without_sample(site, monkeypatch)
    assert report.verdict != "consistent"
    assert (report.checks, report.sections["weights"]) == (expected.checks, expected.sections["weights"])


def test_a_red_turns_figures_are_cleared_by_a_forward_pass_and_a_false_one_is_measured(trainer, tmp_path, jobs):
    site = published(trainer, tmp_path, green=False)
    report = replay.audit_turn(1, site, seed=1)
    words = f"estimated from {len(report.sections['replay']['noise_sample']['rows'])} of 24 rollouts"
    assert (report.verdict, words in report.check("replay.logprobs").detail) == ("consistent", True)
    assert any(words in line for line in report.not_checked)
    assert [each.label for each in jobs] == [*ONE_PASS, "Sampling the noise"]
    edit(turn_file(site, 1), "training.trajectories.2.actor_logprob_mean", plus(0.2))
    report = replay.audit_turn(1, site, seed=1)
    assert (failed(report), "estimated" in report.check("replay.k3").detail) == ({"replay.logprobs"}, False)
    assert (jobs[-1].label, len(jobs[-1].rows), jobs[-1].settings.precision) == ("Scoring the head", 24, "bf16")


def test_the_sample_finds_the_heads_weights_still_loaded(trainer, tmp_path, jobs, monkeypatch):
    fetch, passes = Loader.fetch, set()
    monkeypatch.setattr(machine, "has_native_bf16", lambda _: False)
    monkeypatch.setattr(Loader, "fetch", lambda self, piece: passes.add(jobs[-1].label) or fetch(self, piece))
    replay.audit_turn(1, published(trainer, tmp_path), seed=1)
    assert (passes, jobs[-1].label) == (set(ONE_PASS), SAMPLE)


def test_a_row_that_is_noisier_than_the_sample_suggests_is_scored_alone(trainer, tmp_path, jobs, monkeypatch):
    estimated = figures._estimated_mean_noise

    def with_none_for_one_row(*arguments):
        return [0 if row == 5 else noise for row, noise in enumerate(estimated(*arguments))]

    monkeypatch.setattr(figures, "_estimated_mean_noise", with_none_for_one_row)
    monkeypatch.setattr(figures, "NEAR_EXACT", 0)
    assert replay.audit_turn(1, published(trainer, tmp_path, green=False), seed=1).verdict == "consistent"
    assert [(each.label, len(each.rows)) for each in jobs[3:]] == [
        ("Scoring the reference", 1),
        ("Scoring the head", 1),
    ]


def test_an_audit_starts_without_room_for_a_second_gradient(cli, trainer, tmp_path, monkeypatch):
    site = published(trainer, tmp_path)
    needs = cli("doctor", 1, "--source", site, "--json").report
    assert any("only for a whole second replay" in line for line in needs["summary"])
    free = namedtuple("Usage", "free")(needs["doctor"]["disk_bytes"] - 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: free)
    assert replay.audit_turn(1, site, seed=1).verdict == "consistent"


@pytest.mark.parametrize("is_planted", [False, True])
def test_no_room_for_the_second_replay_loses_neither_the_first_nor_a_proven_fault(
    cli, trainer, tmp_path, monkeypatch, is_planted
):
    lie = lies.reweighted(7, 0)
    site = published(trainer, tmp_path, lie=replace(lie, edit=lies.planted("down_proj").edit) if is_planted else lie)
    with monkeypatch.context() as patch:
        patch.setattr(replayed, "disk_shortfall", lambda *_: "free some disk")
        ran = cli("turn", 1, "--source", site, "--json")
    if is_planted:
        assert (ran.code, ran.check("weights.bounds")["status"]) == (1, "fail")
    else:
        ran.assert_refused("second replay", "free some disk")
        again = cli("turn", 1, "--source", site, "--json")
        assert (again.code, "Resuming: 24 of 24" in again.err) == (1, True)


@pytest.mark.parametrize("wild", [slice(1), slice(None)], ids=["one", "all"])
def test_sampled_rollouts_that_drift_wildly_hide_no_other(trainer, tmp_path, monkeypatch, wild):
    second_units = SampledGradients.second_units

    def drifting(self, name, run):
        x_SP = second_units(self, name, run)
        x_SP[wild] *= 3
        return x_SP

    monkeypatch.setattr(SampledGradients, "second_units", drifting)
    monkeypatch.setattr(agreement, "is_cleared", lambda *_: True)
    report = replay.audit_turn(1, published(trainer, tmp_path, lie=lies.reweighted(7, 0)), seed=1)
    assert [each["row"] for each in report.sections["suspects"]] == [7]


def drawn(lengths, seed=0, energies=None):
    return draw_units(lengths, np.array(energies or lengths, float), seed)


def test_the_draw_follows_the_auditors_seed_keeps_to_its_share_and_prefers_large_gradients():
    draws = [drawn([100] * 72, seed) for seed in range(20)]
    assert {len(rows) for rows in draws} == {12}
    assert len({row for rows in draws for row in rows}) > 60
    assert len(drawn([100] * 1000)) == 50
    assert drawn([512, 2048, 4096, 8192]) == [0, 1]
    assert drawn([100, 90, 100]) == [1]
    assert drawn([100]) == drawn([100] * 9, energies=[0] * 9) == []
    assert set(drawn([100] * 72, energies=[1] * 64 + [30] * 8)) > set(range(64, 72))


class Noted:
    def __init__(self, x_UP):
        self.x_UP, self.probes = x_UP, Probes({"w": np.arange(x_UP.shape[1])}, range(len(x_UP)))

    def unit_gradients(self, name, units, run):
        return self.x_UP[units][:, run]


def estimated_over_true(x_UP, gaps_UP, places):
    second = Noted((x_UP + gaps_UP)[places])
    first, units = Noted(x_UP), np.arange(len(x_UP))
    sample = SampledGradients(first, second, units, np.array(places), unit_energies(first, units))
    return sample.scale() * np.linalg.norm(sample.gaps()["w"].gap_P) / np.linalg.norm(gaps_UP.sum(axis=0))


def test_no_odd_sample_makes_the_noise_look_much_larger_than_it_is():
    x_UP, gaps_UP = np.random.default_rng(0).normal(size=(2, 40, 4000)) * [[[1]], [[0.02]]]
    assert estimated_over_true(x_UP, gaps_UP, range(8)) == pytest.approx(1, abs=0.07)

    one_wild_unit = gaps_UP * np.where(np.arange(40) == 0, 30, 1)[:, None]
    assert estimated_over_true(x_UP, one_wild_unit, range(8)) < 1.1
    faint_sample = x_UP * np.where(np.arange(40) < 8, 0.05, 1)[:, None]
    assert estimated_over_true(faint_sample, gaps_UP, range(8)) < 1.25
    signs = np.resize([1, 1, 1, 1, -1, -1, -1, -1], (40, 1))
    twins, twins_gaps = (signs * each[0] + 0.1 * each for each in (x_UP, gaps_UP))
    assert estimated_over_true(twins, twins_gaps, range(4)) < 1.1


USUAL = Tally(100_000, 2000, 100_000, 100_000, 0.96, 1, 1, both=100_000, opposed=2000, large_gradient=50_000)
SMALL = USUAL.scaled(0.01)


@pytest.mark.parametrize(
    ("theirs", "noise", "is_cleared"),
    [
        ({"a": USUAL, "b": SMALL}, USUAL, True),
        ({"a": replace(USUAL, differing=3500)}, USUAL, False),
        ({"a": replace(USUAL, large_gradient_opposed=400)}, USUAL, False),
        ({"a": USUAL, "b": replace(SMALL, differing=150)}, USUAL, False),
        ({"a": USUAL, "b": Tally(100, 20, 100, 100, both=100, opposed=90)}, USUAL, False),
        ({"a": USUAL}, replace(USUAL, product=0.6), False),
        ({"a": USUAL}, Tally(), False),
    ],
    ids=["honest", "overall", "large gradients", "one tensor", "reversed", "too noisy", "nothing probed"],
)
def test_each_test_of_the_weights_can_withhold_a_clearing(theirs, noise, is_cleared):
    estimate = NoiseEstimate(Comparison({"a": noise}), weights_per_count=1.0, gradient_distance=0.0)
    assert (estimate.is_usable and agreement.is_cleared(Comparison(theirs), estimate)) == is_cleared
