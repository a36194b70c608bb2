"""A sample of the noise clears an honest turn cheaply, and never decides anything else."""

import shutil
from collections import namedtuple
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import replay
from replay.audit.outcome import agreement, replayed
from replay.audit.outcome.comparison import Comparison
from replay.audit.outcome.noise_estimate import NoiseEstimate
from replay.audit.outcome.noise_sample import SampledGradients, draw_units
from replay.checkpoints.tally import Tally
from replay.engine import job
from replay.engine.accumulator import Probes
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
    done, run = [], job.Job.run
    monkeypatch.setattr(job.Job, "run", lambda self, *rest: done.append(self) or run(self, *rest))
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
    assert replay.audit_turn(1, site, seed=1).verdict == "consistent"
    assert [each.label for each in jobs] == [*ONE_PASS, "Sampling the noise"]
    edit(turn_file(site, 1), "training.trajectories.2.actor_logprob_mean", plus(0.2))
    assert failed(replay.audit_turn(1, site, seed=1)) == {"replay.logprobs"}
    assert (jobs[-1].label, len(jobs[-1].rows), jobs[-1].settings.precision) == ("Scoring the head", 24, "bf16")


def test_an_audit_starts_without_room_for_a_second_gradient(cli, trainer, tmp_path, monkeypatch):
    site = published(trainer, tmp_path)
    needs = cli("doctor", 1, "--source", site, "--json").report
    assert any("only for a whole second replay" in line for line in needs["summary"])
    free = namedtuple("Usage", "free")(needs["doctor"]["disk_bytes"] - 1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: free)
    assert replay.audit_turn(1, site, seed=1).verdict == "consistent"


def drawn(lengths, seed=0, advantages=None, group=8):
    rows = [
        SimpleNamespace(group=n // group, advantage=advantages[n] if advantages else 1) for n in range(len(lengths))
    ]
    objectives = [SimpleNamespace(tokens=SimpleNamespace(tokens=range(length))) for length in lengths]
    scored = SimpleNamespace(terms=[SimpleNamespace(objective=each, has_gradient=True) for each in objectives])
    return draw_units([range(n, n + 1) for n in range(len(lengths))], rows, scored, seed)


def test_the_draw_follows_the_auditors_seed_and_keeps_to_its_share():
    draws = [drawn([100] * 72, seed) for seed in range(20)]
    assert all(len(rows) == 12 and len({row // 8 for row in rows}) == 2 for rows in draws)
    assert len({row for rows in draws for row in rows}) > 60
    assert len(drawn([100] * 1000)) == 50
    assert drawn([512, 2048, 4096, 8192]) == [0, 1]
    assert drawn([100, 90, 100]) == [1]
    assert drawn([100]) == []
    assert set(drawn([100] * 72, advantages=[0] * 64 + [1] * 8)) == set(range(64, 72))


class Noted:
    def __init__(self, x_UP):
        self.x_UP, self.probes = x_UP, Probes({"w": np.arange(x_UP.shape[1])}, range(len(x_UP)))

    def unit_gradients(self, name, units, run):
        return self.x_UP[units][:, run]


def estimated_over_true(x_UP, gaps_UP, places):
    second = Noted((x_UP + gaps_UP)[places])
    sample = SampledGradients(Noted(x_UP), second, np.arange(len(x_UP)), np.array(places), (x_UP**2).sum(axis=1))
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
    assert agreement.is_cleared(Comparison(theirs), estimate) == is_cleared
