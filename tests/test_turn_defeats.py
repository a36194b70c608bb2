"""The explanation of a RED, in every era of the gate."""

import shutil
from dataclasses import replace
from unittest import mock

import pytest

import replay
from simulator import histories
from simulator.publisher import LIVELY, start
from tests.defeats import assert_decides_nothing, changes, explanation, notes, shortfalls
from tests.helpers import DELETE, SHARED, edit, load, needs_shared, plus, round_file, turn_file

ERA_A, ERA_C, ERA_C_DELETED = 2, 3, 4
"""The REDs of `reds`. Those of `site` are 2, of era B, and 5, of era D."""


def documents(epoch, site, **options):
    return replay.audit_turn(epoch, site, depth="documents", **options)


@pytest.fixture(scope="module")
def reds(tmp_path_factory):
    run = start(tmp_path_factory.mktemp("reds"), "llama")
    run.publish(1, run.trainer(LIVELY, sizes=(4,)))
    trainer = run.trainer(replace(LIVELY, step="master"), seed=1, sizes=(4, 4))
    run.publish(ERA_A, trainer, green=False)
    run.publish(ERA_C, trainer, era="C", green=False, judging="revealed")
    run.publish(ERA_C_DELETED, trainer, era="C", green=False)
    return run.site


def total(cells, key):
    return sum(cell[key] for cell in cells.values())


@pytest.mark.parametrize("era", "AB")
def test_a_red_with_a_reveal_counts_each_grade(reds, run_of_every_era, era):
    site = reds if era == "A" else run_of_every_era.site
    reveal = load(site / "gate/reveal/2.json")
    head, candidate = reveal["head_per_task"], reveal["candidate_per_task"]
    paired = {task: head[task] for task in candidate}
    report = documents(2, site)
    for measure, key in {"correct": "c", "wrong": "w", "unresolved": "u", "capped": "b"}.items():
        found = changes(report)[measure]
        assert found["head_count"] == [total(head, key), total(head, "n")]
        assert found["candidate_count"] == [total(candidate, key), total(candidate, "n")]
        assert found["change"] == pytest.approx((total(candidate, key) - total(paired, key)) / total(paired, "n"))
    lacking = total(paired, "c") - total(candidate, "c") + 1
    assert f"about {lacking} correct answers of {total(candidate, 'n')}" in notes(report)["margin"]
    assert all(words in notes(report)["answers"] for words in ("worse than the head", "a whole run shares"))
    assert f"({total(paired, 'b') / total(paired, 'n'):.1%} of the head's)" in " ".join(report.summary)
    assert explanation(replay.verify_gate(2, site)) == explanation(report)


def test_era_c_is_weighted_as_its_gate_and_allows_for_run_noise(reds):
    file = load(round_file(reds, ERA_C))
    stated = file["turns"][0]["evaluated"]
    report = replay.verify_gate(ERA_C, reds)
    gain = changes(report)["correct"]
    assert gain["change"] == pytest.approx(stated["gain"])
    assert (gain["reading"], "a whole run shares" in notes(report)["answers"]) == ("beyond noise", False)
    assert gain["se"] >= stated["gain"] / stated["z"] * (1 - 1e-9)
    assert shortfalls(report)["gain"]["limit"] == pytest.approx(stated["gain"] / stated["z"])
    baseline = file["baseline"]["merged_per_task"]
    assert changes(report)["wrong"]["head_count"] == [total(baseline, "w"), total(baseline, "n")]
    selection = file["baseline"]["blocks"]["0"]["per_task"]
    assert report.sections["gate"]["head_cap_rate"] == total(selection, "b") / total(selection, "n")


def test_without_grades_the_error_is_the_one_that_z_implies(reds):
    stated = load(turn_file(reds, ERA_C_DELETED))["decision"]["evaluated"]
    report = replay.verify_gate(ERA_C_DELETED, reds)
    assert list(changes(report)) == ["correct"]
    assert shortfalls(report)["gain"]["gap"] == pytest.approx(stated["gain"] / stated["z"] - stated["gain"])
    assert "wrong, unresolved and capped answers is not known" in notes(report)["unknown"]


def test_era_d_gives_each_environment_and_the_capped_totals(site):
    stated = load(turn_file(site, 5))["decision"]["evaluated"]
    report = documents(5, site)
    found = changes(report)
    for name, figures in stated["per_env"].items():
        assert (found[name]["change"], found[name]["head"]) == (figures["gain"], figures["h_pass"])
        assert found[name]["se"] ** 2 == pytest.approx(figures["se"] ** 2 + stated["sigma_run_floor"] ** 2)
    assert found["capped"]["head_count"] == [stated["h_cap_hits"], stated["h_rollouts"]]
    assert found["capped"]["reading"] == "untested"
    assert "Its rollouts are withheld" in notes(report)["unknown"]
    edit(turn_file(site, 5), "decision.evaluated.per_env", DELETE)
    assert "No gain by environment" in notes(documents(5, site))["unknown"]


def test_each_threshold_that_was_missed_has_its_distance(site):
    for name in ("gate.json", "k1.json", "gate/index.json"):
        (site / name).unlink()
    near_misses = {"c_cap_rate": 0.26, "n": 15, "cover": 0.9}
    edit(turn_file(site, 5), "decision.evaluated", lambda stated: stated | near_misses)
    report = replay.verify_gate(5, site)
    gaps = {rule: each["gap"] for rule, each in shortfalls(report).items() if rule != "gain"}
    assert gaps == pytest.approx({"cap_rate": 0.01, "tasks": 5, "cover": 0.05})
    assert changes(report)["correct"]["reading"] == "untested"


def test_a_turn_that_was_never_judged_is_not_blamed_on_its_batch(late_site):
    report = documents(histories.FAILED_CLOSED, late_site)
    assert ("never judged" in notes(report)["margin"], changes(report)) == (True, {})
    assert "the probe did not finish" in notes(report)["margin"]


def test_what_was_left_out_of_the_batch_is_told_with_its_remedy(site):
    file = turn_file(site, 5)
    edit(file, "turn.dropped_groups", 2)
    figures = {"derailed_rollouts": 3, "sampled_tokens": 500, "loss_tokens": 400}
    edit(file, "training", lambda training: training | figures)
    edit(file, "training.support_renorm.outside_tokens", 50)
    told = notes(documents(5, site))
    for words in ("2 groups dropped", "3 rollouts cut short as derailed (100 tokens)", "12% of the tokens"):
        assert words in told["batch"]
    assert ("within the caps" in told["to try"], "top-k and top-p" in told["to try"]) == (True, True)


def test_a_group_with_no_advantage_is_found_in_the_records(site):
    edit(turn_file(site, 2), "training.trajectories", lambda rows: [row | {"advantage": 0.0} for row in rows])
    assert (
        "Kept, but with no policy gradient: 3 groups with no advantage" in notes(replay.verify_gate(2, site))["batch"]
    )


def test_a_green_has_no_explanation_and_a_contradicted_red_no_figures(cli, site):
    assert "explanations" not in documents(1, site).sections
    edit(turn_file(site, 2), "training.trained_rollouts", plus(1))
    report = documents(2, site)
    assert (report.verdict, list(notes(report)), changes(report)) == ("mismatch", ["doubt"], {})
    assert "training.totals" in notes(report)["doubt"]
    assert "not to be relied on" in cli("turn", 2, "--depth", "documents", "--source", site, "--verbose").out
    edit(turn_file(site, 2), "decision.evaluated.z", plus(0.5))
    assert list(notes(replay.verify_gate(2, site))) == ["doubt"]


def test_a_doubt_is_passed_on(site):
    edit(site / "gate/reveal/2.json", "candidate_per_task", lambda cells: cells | {"9999": [4, 1, 0]})
    assert "gate.coverage" in notes(replay.verify_gate(2, site))["doubt"]


def test_cells_that_are_only_lists_leave_out_what_they_do_not_count(site):
    edit(site / "gate/reveal/2.json", "head_per_task.*", lambda cell: [cell["n"], cell["c"], cell["b"]])
    report = replay.verify_gate(2, site)
    assert (list(changes(report)), "do not all tell" in notes(report)["unknown"]) == (["correct", "capped"], True)


def test_the_batch_is_held_beside_greens_of_its_kind(site):
    greens = explanation(documents(5, site))["greens"]
    lengths = [load(turn_file(site, epoch))["training"]["sampled_tokens"] / 12 for epoch in (4, 5, 6)]
    (found,) = [each for each in greens["features"] if each["feature"] == "tokens a rollout"]
    assert (greens["epochs"], found["value"]) == ([4, 6], lengths[1])
    assert [found["lowest"], found["highest"]] == sorted(lengths[::2])


def test_only_more_differences_than_chance_gives_are_named(site):
    for epoch in range(7, 13):
        shutil.copytree(site / "k1/turns/6", site / f"k1/turns/{epoch}")
    rows = [{"epoch": epoch, "decision": "green"} for epoch in range(7, 13)]
    edit(site / "k1/turns/index.json", "turns", lambda listed: listed[4:] + rows)
    training = load(turn_file(site, 6))["training"]
    alike = {key: training[key] for key in ("sampled_tokens", "loss_tokens", "outcome_counts")}
    edit(turn_file(site, 5), "training", lambda own: own | alike)
    assert "in 0 of" in notes(replay.verify_gate(5, site))["others"]
    edit(turn_file(site, 5), "training.trained_rollouts", 100)
    others = notes(replay.verify_gate(5, site))["others"]
    assert ("rollouts (100 against 12)" in others, "may be only chance" in others) == (True, True)


@pytest.mark.parametrize("content", ["{", "[]", '{"decision": {"decision": "green"}, "training": 7}'])
def test_a_damaged_green_turn_costs_only_the_comparison(site, content):
    before = documents(2, site)
    turn_file(site, 1).write_text(content)
    after = documents(2, site)
    assert (after.checks, after.sections["inputs"]) == (before.checks, before.sections["inputs"])
    assert 1 in explanation(before)["greens"]["epochs"]
    assert notes(after)["answers"] == notes(before)["answers"]


def test_no_field_that_it_reads_moves_a_check(site):
    def wanted(path):
        return path[:2] == ("decision", "evaluated") or path[-1] in ("outcome_counts", "loss_tokens", "dropped_groups")

    def without_explaining():
        return mock.patch("replay.publishers.affine.gate.audit.sections_of_gate", return_value={})

    assert_decides_nothing(turn_file(site, 5), wanted, lambda: replay.verify_gate(5, site), without_explaining, 3)


def test_verbose_and_the_page_list_groups_and_rollouts(cli, site, tmp_path):
    command = ("turn", 2, "--depth", "documents", "--source", site)
    short, long = cli(*command).out, cli(*command, "--verbose", "--html", tmp_path / "page.html").out
    assert ("Why turn 2 lost" in short, "Rollouts" in short) == (True, False)
    for text in (long, (tmp_path / "page.html").read_text()):
        assert all(words in text for words in ("Why turn 2 lost", "Changes in points", "Groups", "Rollouts"))
    records = load(turn_file(site, 2))["training"]["trajectories"]
    batch = cli(*command, "--json").report["batch"]
    assert [row["advantage"] for row in batch["rollouts"]] == [record["advantage"] for record in records]
    assert [group["rollouts"] for group in batch["groups"]] == [4, 4, 4]


def test_a_miners_own_file_lists_the_withheld_rollouts(run_of_every_era, site, tmp_path):
    (file := tmp_path / "mine.json").write_bytes(next(iter(run_of_every_era.uploads[5].values())))
    assert documents(5, site).sections["batch"]["rollouts"] == []
    rollouts = documents(5, site, batch=file).sections["batch"]["rollouts"]
    assert sum(row["tokens"] for row in rollouts) == load(turn_file(site, 5))["training"]["sampled_tokens"]


def test_published_text_stays_text(cli, site, tmp_path):
    name = "<b>[red]\x1b[2J"
    edit(turn_file(site, 5), "decision.evaluated.per_env", lambda stated: stated | {name: stated["dapo"]})
    ran = cli("verify", "gate-reveal", 5, "--source", site, "--html", tmp_path / "page.html")
    assert ("<b>[red]\\x1b[2J" in ran.out, "\x1b[2J" in ran.out) == (True, False)
    assert "<b>" not in (tmp_path / "page.html").read_text()


@needs_shared
def test_the_reference_reds():
    report = documents(215, SHARED / "sites/native")
    counts = {name: each["head_count"] + each["candidate_count"] for name, each in changes(report).items()}
    assert counts["unresolved"] == [615, 4000, 694, 3988]
    assert (counts["capped"][::2], counts["wrong"][::2]) == ([313, 375], [618, 658])
    assert ("72 rollouts" in notes(report)["batch"], "15 unresolved" in notes(report)["batch"]) == (True, True)

    report = documents(601, SHARED / "sites/later")
    assert [round(100 * changes(report)[name]["change"], 1) for name in ("affine_math", "dapo")] == [-4.0, -2.4]
    assert all(words in notes(report)["batch"] for words in ("1 group dropped", "4 rollouts cut", "11% of the tokens"))
