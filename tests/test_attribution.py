"""The fit on planted coefficients, and what a fitted weight means for the verdict."""

from types import SimpleNamespace

import numpy as np
import pytest

from replay.audit.outcome import agreement
from replay.audit.outcome.attribution import Attributed, coverage, rollout_weights, suspects
from replay.audit.outcome.comparison import Comparison
from replay.audit.outcome.fitting import fit_changes
from replay.audit.outcome.probes import MAX_NOTED_VALUES, Entrants, ProbeDraw, noted_values, probes_wanted
from replay.audit.outcome.sign_fit import fit_signs
from replay.audit.step import Stated
from replay.checkpoints.tally import Tally
from replay.trust import verdict_of


def gradients(units, probes, noise, seed=0):
    """Units that share a part, in units of a noise that is this share of their sum."""
    rng = np.random.default_rng(seed)
    x_UP = rng.normal(size=(units, probes)) + rng.choice([-1, 1], (units, 1)) * rng.normal(size=probes)
    return (x_UP / (noise * np.sqrt(units))).astype(np.float32), rng.normal(size=probes)


def planted(x_UP, weights):
    weights_U = np.ones(len(x_UP))
    weights_U[list(weights)] = list(weights.values())
    return weights_U @ x_UP


def attributed(fit):
    pairs = enumerate(zip(fit.weights_U, fit.errors_U, strict=True))
    return [Attributed(range(row, row + 1), weight, error) for row, (weight, error) in pairs]


def by_signs(x_UP, fall_P):
    return attributed(fit_signs(x_UP, fall_P, np.zeros(len(fall_P))))


def named(units):
    return {unit.rows[0]: unit.weight for unit in units if unit.is_named}


@pytest.mark.parametrize("noise", [0.001, 0.02, 0.3])
@pytest.mark.parametrize("weights", [{}, {3: 0}, {3: 2}, {3: -1}, {0: 0, 7: 2, 20: -1}, dict.fromkeys(range(8), 0)])
def test_planted_weights_are_found_in_the_signs(noise, weights):
    x_UP, noise_P = gradients(32, 6000, noise)
    units = by_signs(x_UP, planted(x_UP, weights) + noise_P)
    assert named(units) == pytest.approx(weights, abs=0.3)
    assert {unit.rows[0] for unit in suspects(units)} == weights.keys()
    assert all(unit.is_testable for unit in units)


def test_fewer_wrong_signs_than_units_leave_the_units_testable():
    x_UP, noise_P = gradients(72, 3000, 0.01)
    fall_P = planted(x_UP, {}) + noise_P
    assert (np.sign(fall_P) != np.sign(x_UP.sum(axis=0))).sum() < 20
    assert coverage(by_signs(x_UP, fall_P)) == "72 of 72 rollouts testable"


def test_a_faint_unit_is_untestable_and_stray_signs_do_not_name_it():
    x_UP, noise_P = gradients(32, 4000, 0.01)
    x_UP[5] *= 1e-4
    fall_P = planted(x_UP, {}) + noise_P
    at = np.argsort(np.abs(x_UP.sum(axis=0) - 4))[0]
    x_UP[6, at] += x_UP[5, at] - 20
    x_UP[5, at] = 20
    fall_P[at] = -1
    units = by_signs(x_UP, fall_P)
    assert (named(units), units[5].is_testable) == ({}, False)


@pytest.mark.parametrize("weights", [{}, {3: 0}, {3: -1}])
def test_nearly_identical_units_are_told_apart(weights):
    x_UP, noise_P = gradients(32, 6000, 0.03)
    x_UP += np.resize(np.float32([4, -4]), (32, 1)) * gradients(1, 6000, 0.17, seed=1)[0]
    assert named(by_signs(x_UP, planted(x_UP, weights) + noise_P)) == pytest.approx(weights, abs=0.3)


def test_neither_of_two_twins_is_blamed_for_the_other():
    x_UP, noise_P = gradients(32, 6000, 0.05)
    x_UP[1] = x_UP[0]
    units = by_signs(x_UP, planted(x_UP, {0: 0}) + noise_P)
    assert (named(units), units[0].is_testable, units[1].is_testable) == ({}, False, False)


def test_noise_shared_with_our_second_precision_is_taken_out():
    x_UP, gap_P = gradients(32, 6000, 0.3)
    fall_P = planted(x_UP, {}) + gap_P
    without = fit_signs(x_UP, fall_P, np.zeros_like(gap_P))
    assert np.median(fit_signs(x_UP, fall_P, gap_P).errors_U) < np.median(without.errors_U) / 2


def test_a_step_that_does_not_follow_the_batch_has_no_fit():
    x_UP, noise_P = gradients(32, 4000, 0.1)
    assert fit_signs(x_UP, noise_P, np.zeros_like(noise_P)) is None
    assert fit_changes(x_UP, -planted(x_UP, {}), np.zeros(4000, int)) is None


@pytest.mark.parametrize("weights", [{}, {0: 0, 7: 2, 20: -1}])
def test_planted_weights_are_found_in_a_master_despite_scales_and_edits(weights):
    x_UP, noise_P = gradients(32, 3000, 0.1)
    tensor_of_P = np.arange(3000) % 3
    fall_P = (planted(x_UP, weights) + noise_P) * np.array([0.5, 1, 3])[tensor_of_P]
    fall_P[:20] = 100
    assert named(attributed(fit_changes(x_UP, fall_P, tensor_of_P))) == pytest.approx(weights, abs=0.05)


@pytest.mark.parametrize(
    ("weight", "z", "verdict"),
    [
        (-0.88, 4.4, "consistent"),
        (-0.88, 4.6, "inconclusive"),
        (-0.88, 5.9, "inconclusive"),
        (-0.88, 6.1, "mismatch"),
        (1.6, 5.0, "inconclusive"),
        (0.6, 20.0, "inconclusive"),
        (0.8, 20.0, "consistent"),
    ],
)
def test_between_noise_and_proof_a_row_is_doubted(weight, z, verdict):
    odd = Attributed(range(1, 2), weight, abs(weight - 1) / z)
    units = [Attributed(range(1), 1.0, 0.05), odd]
    check = rollout_weights(lambda: units)
    assert verdict_of([check]) == verdict
    assert ("row 1: " in check.detail) == (verdict != "consistent")
    assert odd.to_dict()["doubted"] == (verdict == "inconclusive")
    assert suspects(units) == ([odd] if verdict == "mismatch" else [])


def test_with_no_testable_row_the_check_does_not_pass():
    units = [Attributed(range(8), 1.0, 0.5), Attributed(range(8, 16), 1.2, 0.5)]
    assert rollout_weights(lambda: units).status == "skipped"
    assert coverage(units) == "0 of 16 rollouts testable, by groups"


def replay_with_support(ours, published, support="top-p"):
    """Rows of 100 tokens, with these counts outside the support."""
    scored = SimpleNamespace(losses=[SimpleNamespace(outside_tokens=each, dlogp_K=np.zeros(100)) for each in ours])
    rows = published and [SimpleNamespace(outside_tokens=Stated(each, "turn.json")) for each in published]
    return SimpleNamespace(
        rules=SimpleNamespace(loss=SimpleNamespace(support=support)),
        outcome=SimpleNamespace(rows=SimpleNamespace(or_none=lambda: rows)),
        replays=SimpleNamespace(scored=lambda: scored, second_scored=lambda: scored),
    )


@pytest.mark.parametrize(
    ("ours", "published", "differs"),
    [
        ([95, 95], [95, 95], False),
        ([95, 95], [94, 96], True),
        ([5, 5], [4, 6], False),
        ([95, 95], [95, None], True),
        ([95, 95], None, True),
        ([5, 5], [5, None], False),
    ],
)
def test_tokens_across_the_edge_of_the_support_count_only_where_few_are_inside(ours, published, differs):
    assert agreement._support_differs(replay_with_support(ours, published)) == differs
    assert not agreement._support_differs(replay_with_support(ours, published, support=None))


def test_a_small_tensor_that_wholly_differs_is_not_near_exact():
    large = Tally(moved=10**6)
    assert agreement.is_near_exact(Comparison({"a": large, "b": Tally(moved=10**4, differing=100)}))
    assert not agreement.is_near_exact(Comparison({"a": large, "b": Tally(moved=100, differing=100)}))


def test_probes_are_drawn_evenly_however_many_weights_changed():
    rng = np.random.default_rng(0)
    draw = ProbeDraw(1000)
    for tensor in "abcd":
        for start in (0, 5000):
            at = np.arange(start, start + 5000)
            draw.add(Entrants(tensor, at, -at, rng.random(5000)))
    drawn = draw.drawn().values()
    assert sum(len(at) for at, _ in drawn) == 1000
    assert all(200 < len(at) < 300 and (np.diff(at) > 0).all() and (fall == -at).all() for at, fall in drawn)


def test_probes_grow_with_the_batch_within_a_bound_on_scratch():
    assert probes_wanted(910) > 3 * probes_wanted(72)
    assert max(noted_values(rows, 10**9) for rows in (910, 2000, 10**5)) <= MAX_NOTED_VALUES
