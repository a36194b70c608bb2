"""What an explanation calls noise, on grades whose true difference is known."""

import itertools
import statistics
from dataclasses import replace

import pytest

from benchmarks.false_alarms import alarm_rate, as_round, as_turn
from replay.explain.noise import Change, Kind, Reading, Tally, change_of_totals, paired_change, with_noise
from replay.explain.shortfalls import Shortfall
from simulator.candidates import Trial

TRIALS = 500
ALARMS = (0.015, 0.07)
"""Around the stated 5%: above, two standard errors of this many trials; below, room for comparisons that overlap."""


def reading(change):
    return with_noise([change])[0].reading


@pytest.mark.parametrize(
    ("explain", "trial"),
    [
        (as_turn, Trial(250, 4, 4)),
        (as_turn, Trial(400, 4, 4, sameness=0.9)),
        (as_turn, Trial(250, 12, 4, weight_spread=0.3)),
        (as_round, Trial(400, 2, 1, weight_spread=0.5)),
    ],
    ids=["plain", "samples alike", "uneven samples", "weighted round"],
)
def test_a_candidate_no_different_from_the_head_raises_about_the_stated_alarms(explain, trial):
    assert ALARMS[0] <= alarm_rate(explain, trial, TRIALS) <= ALARMS[1]


def test_a_rare_grade_on_the_side_with_more_samples_is_no_alarm():
    """All 12 errors fall to the head in 38% of dealings, though their spread alone gives z = 3.5."""
    head, candidate = [Tally(task < 12, 12) for task in range(500)], [Tally(0, 1)] * 500
    assert reading(paired_change(Kind.ANSWERS, "errored", head, candidate, [1.0] * 500)) is Reading.WITHIN


def test_a_true_change_is_found():
    assert alarm_rate(as_turn, Trial(1000, 4, 4, shift=(-0.05, 0, 0, 0.05, 0)), 20) >= 0.9


def test_samples_that_repeat_one_another_add_no_certainty():
    def change(samples):
        head = [Tally(samples * (task < 70), samples) for task in range(150)]
        candidate = [Tally(samples * (task >= 70), samples) for task in range(150)]
        return paired_change(Kind.ANSWERS, "correct", head, candidate, [1.0] * 150)

    assert change(64).se == pytest.approx(change(1).se)
    assert reading(change(64)) is Reading.WITHIN


def test_one_heavy_task_moves_the_change_and_proves_nothing():
    head, candidate = [Tally(0, 4)] * 50, [Tally(4, 4), *[Tally(0, 4)] * 49]
    change = paired_change(Kind.ANSWERS, "correct", head, candidate, [49.0, *[1.0] * 49])
    assert (change.change, reading(change)) == (pytest.approx(0.5), Reading.WITHIN)


def test_the_least_variance_is_that_of_every_dealing():
    answers = [1, 1, 1, 0, 0, 0]
    dealt = [sum(pair) / 2 - (3 - sum(pair)) / 4 for pair in itertools.combinations(answers, 2)]
    change = paired_change(Kind.ANSWERS, "wrong", [Tally(2, 4)], [Tally(1, 2)], [1.0])
    assert change.se**2 == pytest.approx(statistics.pvariance(dealt))


def test_the_comparisons_share_the_false_alarm_rate():
    main = Change(Kind.ANSWERS, "correct", 0.0, 1.0)
    others = [replace(main, measure="wrong"), replace(main, kind=Kind.RIVAL, picked_from=5)]
    for changes in ([main], others, [main, *others], [main, *others, replace(main, kind=Kind.ANCHORS, tasks=3)]):
        tested = [each for each in with_noise(changes) if each.noise]
        chances = [2 * statistics.NormalDist().cdf(-each.noise) * each.picked_from for each in tested]
        assert sum(chances) == pytest.approx(0.05)


def test_totals_alone_can_show_a_change_but_never_noise():
    assert reading(change_of_totals("capped", Tally(280, 2400), Tally(190, 1600), 200)) is Reading.UNTESTED
    assert reading(change_of_totals("capped", Tally(280, 2400), Tally(560, 1600), 200)) is Reading.BEYOND
    assert reading(change_of_totals("capped", Tally(280, 2400), Tally(560, 1600), None)) is Reading.UNTESTED


@pytest.mark.parametrize(
    ("shortfall", "words"),
    [
        (Shortfall("gain", -0.03, 0.013), "above +1.3 points, and was -3.0: 4.3 points short"),
        (Shortfall("cap_rate", 0.3302, 0.33), "under 33.00%, and was 33.02%: 0.02 points over"),
        (Shortfall("tasks", 150, 1200), "at least 1,200, and was 150: 1,050 short"),
        (Shortfall("z", 0.0, 0.0), "exactly on the line"),
    ],
)
def test_a_shortfall_in_words(shortfall, words):
    assert words in shortfall.sentence()
