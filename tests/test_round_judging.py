"""A round's params, draw, scores, winner and retest, against a simulated publisher."""

import json
import shutil
from dataclasses import replace

import pytest

from replay.publishers.affine_lora.gate import scoring
from replay.publishers.affine_lora.gate.draws import SEALED_KEYS
from replay.trust import Verdict
from simulator.rounds import histories
from simulator.rounds.outcomes import Box
from simulator.rounds.params import params_hash
from simulator.rounds.plans import Plan, entrants
from simulator.wire import named
from tests.helpers import DELETE, change, edit, failed, load, lora_round_file, other_hex, plus, times
from tests.round_edits import (
    NULL,
    WON,
    accused_rounds,
    assert_accuses,
    assert_all_pass,
    assert_doubts,
    assert_passes,
    assert_warns,
    documents,
    edit_manifest,
    edit_round,
    gate,
    ledger,
    played,
    rotation_file,
    saved_params,
    snapshot_file,
    without_weights,
)

OTHER_ID = "ab" * 32


def swapped(values):
    return [values[1], values[0], *values[2:]]


def cut_to(tasks):
    return lambda strings: [string[:tasks].ljust(len(string), "-") for string in strings]


def reseal_snapshot(site, number, path, value):
    """The round names an edited snapshot, by its right id."""
    data = load(snapshot_file(site, number))
    change(data, path, value)
    name = "irt-" + named({key: data[key] for key in (*SEALED_KEYS, "rotation")})
    (site / f"public/irt/{name}.json").write_text(json.dumps(data | {"snapshot_id": name}))
    edit_round(site, number, {"irt_snapshot_id": name, "draw.snapshot_id": name})


def with_params(site, number, **values):
    """The manifest shows other params, and the round names them."""
    params = load(site / "mining.json")["params"] | values
    edit_manifest(site, {"params": params, "params_hash": params_hash(params)})
    edit_round(site, number, {"params_hash": params_hash(params)})


@pytest.fixture
def rounds_site(rounds_run, tmp_path):
    return without_weights(rounds_run, tmp_path)


@pytest.fixture(scope="module")
def old_run(tmp_path_factory):
    seen = []
    folder = tmp_path_factory.mktemp("old")
    run = histories.old_gates(folder, after_round=lambda run: seen.append(run.params))
    return run, saved_params(folder, *seen)


@pytest.fixture
def old_site(old_run, tmp_path):
    return shutil.copytree(old_run[0].site, tmp_path / "old site")


def test_the_honest_history_passes(rounds_run):
    assert_all_pass(rounds_run)


def test_a_round_with_a_retest_runs_every_check(rounds_run):
    report = gate(rounds_run.site, 4, block_hash=rounds_run.block_hashes["r000004"])
    names = "seed snapshot scores draw anchors anchor_choice extent decision confirmation vetoes"
    expected = {"recipe.attested", "round.listed", *(f"gate.{name}" for name in names.split())}
    assert {check.id: check.status for check in report.checks} == dict.fromkeys(expected, "pass")


@pytest.mark.parametrize(
    ("lie", "accused"),
    [
        ("draw-rigged", {3: {"gate.draw"}}),
        ("masses-rigged", {3: {"gate.snapshot"}}),
        ("wrong-winner", {3: {"gate.decision"}}),
        ("false-confirmation", {0: {"ledger.confirmations"}, 4: {"gate.confirmation"}}),
    ],
)
def test_a_lie_is_caught_in_its_own_round_only(tmp_path, lie, accused):
    assert accused_rounds(histories.plain(tmp_path, lie)) == accused


def test_picked_anchors_are_a_doubt_since_the_guards_ledger_is_private(tmp_path):
    run = histories.plain(tmp_path, "anchors-picked")
    assert_doubts(gate(run.site, 3), "gate.anchor_choice", "2 tasks that the seed does not draw")
    assert_passes(gate(run.site, 4))


ACCUSATIONS = [
    (4, {"recipe_id": other_hex}, "recipe.attested", "recipe_id"),
    (4, {"draw.snapshot_id": other_hex}, "gate.snapshot", "draw.snapshot_id"),
    (4, {"pool.active_sha": other_hex}, "gate.snapshot", "pool.active_sha"),
    *[(4, {f"entries.0.{key}": plus(1e-6)}, "gate.scores", key) for key in ("delta", "se", "z", "cap_rate")],
    *[(4, {f"entries.0.{key}": plus(1e-6)}, "gate.scores", key) for key in ("pass_rate", "anchor_z")],
    (4, {"entries.0.n_tasks": 60}, "gate.scores", "n_tasks expected 48"),
    (4, {"null_pass_rate": plus(0.01)}, "gate.scores", "null_pass_rate"),
    (4, {"entry_outcomes.0.uid": plus(1)}, "gate.scores", "entry_outcomes[0].uid"),
    (4, {"winner_outcomes.0": lambda text: text.replace("P", "F", 1)}, "gate.scores", "winner_outcomes is not"),
    (4, {"entries.0.kl_tok": times(2), "entry_outcomes.0.kl_tok": times(2)}, "gate.scores", "x kl_tokens"),
    (3, {"draw.round_seed": other_hex}, "gate.draw", "draw.round_seed"),
    (3, {"draw.task_ids": lambda tasks: tasks[::-1]}, "gate.draw", "not in the order"),
    (3, {"draw.task_ids": lambda tasks: [*tasks[:-2], *tasks[:2]]}, "gate.draw", "a task twice"),
    (3, {"draw.weights": lambda weights: [each * 1.001 for each in weights]}, "gate.draw", "the weight of"),
    (3, {"draw.weights": lambda weights: [each * 1.001 for each in weights]}, "gate.anchors", "an anchor's"),
    (4, {"confirmation.excluded_training_prompts": 0}, "gate.draw", "that the seed"),
    (3, {"anchors.ids.0": "sum:0"}, "gate.anchors", "anchors.ids[0]"),
    (3, {"anchors.ids": swapped, "draw.anchor_ids": swapped}, "gate.anchors", "not in the order"),
    (3, {"draw.task_ids": lambda tasks: tasks[1:] + tasks[:1]}, "gate.anchors", "where the seed puts them"),
    (4, {"entry_outcomes.0.outcomes": cut_to(45), "winner_outcomes": cut_to(45)}, "gate.extent", "on 45 tasks"),
    (4, {"winner_uid": 142}, "gate.decision", "winner_uid expected 140"),
    (4, {"outcome": "null"}, "gate.decision", "but winner_uid is 140"),
    (2, {"outcome": "no_decision"}, "gate.decision", "outcome expected null"),
    (1, {"entries.0.anchor_check": "passed"}, "gate.decision", "anchor_check expected vetoed"),
    (1, {"entries.0.status": "winner"}, "gate.decision", "failing easy tasks"),
    (2, {"entries.2.status": "winner"}, "gate.decision", "hit the token cap"),
    (2, {"entries.1.status": "lost"}, "gate.decision", "expected null_update"),
    (3, {"entries.1.status": "winner"}, "gate.decision", "over the ceiling"),
    (4, {"entries.2.status": "lost"}, "gate.decision", "replies had a grade"),
    (5, {"entries.0.status": "winner"}, "gate.decision", "expected lost, found winner"),
    (5, {"entries.1.reason": "we prefer the head"}, "gate.decision", "expected winner, found lost"),
    *[(4, {f"confirmation.{key}": plus(1)}, "gate.confirmation", key) for key in ("delta", "z", "n_tasks")],
    (4, {"confirmation.old_head_pass_rate": plus(0.1)}, "gate.confirmation", "old_head_pass_rate"),
    (4, {"confirmation.paid": True}, "gate.confirmation", "paid expected False"),
    (4, {"confirmation.payout_status": "paid"}, "gate.confirmation", "payout_status"),
    (4, {"confirmation.merged": True}, "gate.confirmation", "merged is true"),
    (4, {"confirmation.pending_uid": 130}, "gate.confirmation", "pending_uid"),
    (4, {"confirmation.new_version_id": OTHER_ID}, "gate.confirmation", "new_version_id"),
    (4, {"confirmation.parent_version_id": OTHER_ID}, "gate.confirmation", "parent_version_id"),
]
UNCONFIRMED = {"confirmation.confirmed": False, "confirmation.paid": False, "confirmation.payout_status": "unpaid"}
UNTESTED = UNCONFIRMED | {"confirmation.n_tasks": 0}
ACCUSATIONS.append((5, UNCONFIRMED, "gate.confirmation", "confirmed expected True"))


@pytest.mark.parametrize(("number", "edits", "check_id", "words"), ACCUSATIONS)
def test_a_record_that_contradicts_itself_is_accused(rounds_site, number, edits, check_id, words):
    edit_round(rounds_site, number, edits)
    assert_accuses(gate(rounds_site, number), check_id, words)


UNSCORED = {f"entries.0.{key}": DELETE for key in ("delta", "se", "z")}
DOUBTS = [
    (4, {"params_hash": OTHER_ID}, "recipe.attested", "the bars are unknown"),
    (4, {"irt_snapshot_id": "uniform-ab"}, "gate.snapshot", "not published"),
    (4, {"irt_snapshot_id": f"irt-{OTHER_ID}"}, "gate.draw", "newest 200 snapshots"),
    (4, {"entries.0.delta": DELETE}, "gate.scores", "entries[0].delta is missing"),
    (3, {"entry_outcomes": DELETE}, "gate.scores", "the outcomes of UID 130 are missing"),
    (3, {"entries.2": DELETE}, "gate.scores", "is not among the entries"),
    (5, {"entries": []}, "gate.decision", "is not among the entries"),
    (4, {"null_outcomes.box-1": ["P" * 60]}, "gate.scores", "2 boxes"),
    (4, {"null_outcomes.*": lambda strings: strings[:1]}, "gate.extent", "the head's samples"),
    (3, {"null_outcomes.*": lambda strings: strings[1:]}, "gate.scores", "only 1 of the head's 2 samples"),
    (4, {"parent_outcomes": lambda strings: strings[:1]}, "gate.confirmation", "fewer samples"),
    (4, {"round_seed": ""}, "gate.draw", "is blank"),
    (4, {"draw.task_ids.0": ""}, "gate.draw", "task_ids[0]"),
    (4, {"draw.weights.0": 0}, "gate.scores", "a number above 0"),
    (4, {"confirmation.excluded_training_prompts": plus(1)}, "gate.draw", "--tasks"),
    (4, {"confirmation": DELETE}, "gate.draw", "the draw may depend on it"),
    (4, {"confirmation": DELETE, "parent_outcomes": DELETE}, "gate.confirmation", "a winner was waiting"),
    (4, {"draw.anchor_ids": []}, "gate.anchors", "draw.anchor_ids expected 12"),
    (4, {"anchors.ids.0": DELETE}, "gate.anchors", "anchors.ids expected 12"),
    (4, {"draw.anchor_ids": DELETE, "anchors": DELETE}, "gate.scores", "more than n_tasks"),
    (3, {"stopped_at_limit": False}, "gate.extent", "did not stop early"),
    (3, {"entries.0.eliminated_at_look": 7, "entries.1.eliminated_at_look": 0}, "gate.extent", "do not have"),
    (4, {"outcome": "postponed"}, "gate.decision", "does not know"),
    (3, {"entries.0.status": "benched", "entry_outcomes.0.status": "benched"}, "gate.decision", "does not know"),
    (3, UNSCORED | {"entries.0.status": "skip", "entry_outcomes.0.status": "skip"}, "gate.decision", "eligible"),
    (5, {"entries.1.reason": ""}, "gate.decision", "may have held a veto"),
    (6, {"outcome": "null"}, "gate.decision", "outcome expected no_decision"),
    (6, {"winner_uid": 160}, "gate.decision", "neither a draw nor outcomes"),
    (5, {"confirmation.n_tasks": 0}, "gate.confirmation", "on no task"),
    (5, UNTESTED, "gate.confirmation", "does not say why"),
    (5, UNTESTED | {"confirmation.reason": "no_decision: no"}, "gate.confirmation", "both models ran"),
    (5, UNCONFIRMED | {"confirmation.reason": "failed: KL"}, "gate.confirmation", "confirmed expected True"),
    (5, {"confirmation.pending_round_id": "r000000"}, "gate.confirmation", "pending_round_id"),
]


@pytest.mark.parametrize(("number", "edits", "check_id", "words"), DOUBTS)
def test_what_an_honest_publisher_could_explain_is_a_doubt(rounds_site, number, edits, check_id, words):
    edit_round(rounds_site, number, edits)
    assert_doubts(gate(rounds_site, number), check_id, words)


@pytest.mark.parametrize(
    ("number", "edits", "check_id", "words"),
    [
        (4, {"anchors.n": 13}, "gate.anchors", "anchors.n"),
        (3, {}, "gate.vetoes", "UID 131 would have won, but its published KL"),
        (5, {}, "gate.vetoes", "UID 151 would have won, but its batch is said to recite"),
    ],
)
def test_a_count_or_a_veto_only_warns(rounds_site, number, edits, check_id, words):
    edit_round(rounds_site, number, edits)
    assert_warns(gate(rounds_site, number), check_id, words)


@pytest.mark.parametrize(
    "edits",
    [
        {"outcome": "abandoned"},
        {"reason": "king had the highest mean pass rate"},
        {"draw.anchor_ids": DELETE},
        {"winner_outcomes": DELETE},
        {"entries": lambda rows: rows[::-1]},
        {"entries.0.z": plus(1e-12), "a_new_key": 1, "entries.0.a_new_key": 1},
    ],
)
def test_what_is_no_lie_passes(rounds_site, edits):
    edit_round(rounds_site, 4, edits)
    assert_passes(gate(rounds_site, 4))


@pytest.mark.parametrize(
    ("number", "path", "value", "expect", "words"),
    [
        (1, "winner_uid", 110, assert_accuses, "winner_uid"),
        (1, "entries.1.hotkey", "5Other", assert_accuses, "hotkey"),
        (2, "outcome", "no_decision", assert_accuses, "outcome"),
        (2, "confirmation.confirmed", False, assert_accuses, "confirmed"),
        (5, "outcome", "no_decision", assert_doubts, "outcome"),
        (2, "entries.0.queue_pos", 9, assert_doubts, "has an entry that"),
        (2, "entries.0.uid", 9, assert_warns, "uid"),
        (1, "entries.1.z", 1.83, assert_warns, ".z"),
        (2, "outcome", "nil", assert_warns, "outcome"),
    ],
)
def test_the_manifests_row_accuses_only_on_a_settled_outcome(rounds_site, number, path, value, expect, words):
    edit_manifest(rounds_site, {f"history.{number - 1}.{path}": value})
    expect(gate(rounds_site, number), "round.listed", words)


def test_the_right_block_proves_the_seed_and_a_wrong_one_is_a_doubt(rounds_run, cli):
    block = rounds_run.block_hashes["r000003"]
    command = ("verify", "gate-reveal", "r000003", "--source", rounds_run.site, "--json", "--block-hash")
    assert cli(*command, f"{OTHER_ID},{block.upper()[2:]}").check("gate.seed")["status"] == "pass"
    assert_doubts(gate(rounds_run.site, 3, block_hash=OTHER_ID), "gate.seed", "no block given yields")
    assert gate(rounds_run.site, 3).check("gate.seed").status == "skipped"
    cli(*command, "0x12").assert_refused("--block-hash", "64 hex digits")


def test_a_mass_edited_after_the_draw_is_accused(rounds_site):
    edit(snapshot_file(rounds_site, 3), "tasks.*.3", times(2))
    assert_accuses(gate(rounds_site, 3), "gate.snapshot", "the mass of")


@pytest.mark.parametrize("path", ["tasks.*", "heads.*", "config.draw_rule", "rotation"])
def test_a_snapshot_that_has_lost_a_field_is_a_doubt(rounds_site, path):
    edit(snapshot_file(rounds_site, 3), path, DELETE)
    assert_doubts(gate(rounds_site, 3), "gate.snapshot", "the id of")


def test_masses_under_the_early_band_rule_are_the_publishers_word(rounds_site):
    reseal_snapshot(rounds_site, 3, "config.draw_rule", DELETE)
    assert_warns(gate(rounds_site, 3), "gate.snapshot", "its word")


def test_a_mass_may_be_one_off(rounds_site):
    reseal_snapshot(rounds_site, 3, "tasks.*.3", plus(1))
    assert gate(rounds_site, 3).check("gate.snapshot").status == "pass"


def test_an_anchor_that_is_an_active_task_is_accused(rounds_site):
    anchor = load(lora_round_file(rounds_site, 3))["draw"]["anchor_ids"][0]
    reseal_snapshot(rounds_site, 3, "tasks", lambda rows: rows | {anchor: [0.0, 0.25, 1, 1]})
    assert_accuses(gate(rounds_site, 3), "gate.anchors", "are active tasks")


def test_a_rotation_file_is_excused_if_absent_but_not_if_unreadable(rounds_site):
    rotation_file(rounds_site, 4).write_text("{")
    assert_doubts(gate(rounds_site, 4), "gate.anchor_choice")
    rotation_file(rounds_site, 4).unlink()
    report = gate(rounds_site, 4)
    assert_passes(report)
    assert report.check("gate.anchor_choice").status == "skipped"


def test_a_retests_draw_needs_the_last_winners_batch(rounds_site):
    lora_round_file(rounds_site, 3).with_name("batch.json").unlink()
    assert_doubts(gate(rounds_site, 4), "gate.draw", "the last winner's training tasks")


def test_bodies_that_the_site_lacks_can_be_given(rounds_site, tmp_path):
    shards = list(rounds_site.glob("public/pool/reserve/shards/*"))
    (tmp_path / "tasks.jsonl").write_text("".join(shard.read_text() for shard in shards))
    for shard in shards:
        shard.unlink()
    assert_doubts(gate(rounds_site, 4), "gate.draw", "--tasks")
    assert_passes(gate(rounds_site, 4, tasks=tmp_path / "tasks.jsonl"))


def test_a_retest_of_a_round_with_no_winner_is_accused(rounds_site):
    confirmation = load(lora_round_file(rounds_site, 2))["confirmation"] | {"pending_round_id": "r000002"}
    edit(lora_round_file(rounds_site, 3), "confirmation", confirmation)
    assert_accuses(gate(rounds_site, 3), "gate.confirmation", "which had none")


def test_a_retest_of_an_earlier_round_is_a_doubt(rounds_site):
    edit_round(rounds_site, 4, {"confirmation.pending_round_id": "r000001"})
    report = gate(rounds_site, 4)
    assert "is not the round before" in report.check("gate.confirmation").detail
    assert "gate.confirmation" not in failed(report)


def test_a_retest_with_one_sample_of_the_parent_uses_the_heads_first(rounds_site):
    record = load(lora_round_file(rounds_site, 4))
    draw, [head] = record["draw"], record["null_outcomes"].values()
    positions = [place for place, task in enumerate(draw["task_ids"]) if task not in draw["anchor_ids"]]
    parent = [head[0].replace("F", "P", 3)]
    ours = scoring.estimate(draw["weights"], head[:1], parent, positions)
    figures = {"delta": ours.delta, "se": ours.se, "z": ours.z}
    figures |= {f"new{of}_pass_rate": ours.new_rate for of in ("", "_head")}
    figures |= {f"old{of}_pass_rate": ours.old_rate for of in ("", "_head")}
    edit_round(rounds_site, 4, {"parent_outcomes": parent, "confirmation": lambda stated: stated | figures})
    assert_passes(gate(rounds_site, 4))


def test_a_retest_is_held_to_the_bars_of_its_own_round(rounds_site):
    with_params(rounds_site, 2, z_bar=load(lora_round_file(rounds_site, 2))["confirmation"]["z"] + 0.01)
    assert_accuses(gate(rounds_site, 2), "gate.confirmation", "confirmed expected False")


def test_a_retest_needs_the_winning_z_to_clear_the_bar_too(rounds_site):
    edit_round(rounds_site, 1, {"entries.1.z": 0.5})
    assert_accuses(gate(rounds_site, 2), "gate.confirmation", "confirmed expected False")


@pytest.mark.parametrize(
    ("values", "expect", "check_id", "words"),
    [
        ({"z_crown": 9.5}, assert_accuses, "gate.decision", "not above the bar of 9.5"),
        ({"z_crown": 9.5, "a_new_rule": 1}, assert_doubts, "gate.decision", "does not know: a_new_rule"),
        ({"a_new_rule": 1}, assert_warns, "recipe.attested", "a_new_rule"),
        ({"crown_gate": "lottery"}, assert_doubts, "gate.decision", "lottery"),
        ({"min_scored_tasks": 37}, assert_accuses, "gate.decision", "36 tasks were scored"),
        ({"looks": [0.9, 1.0]}, assert_accuses, "gate.decision", "before the first look"),
        ({"min_step_norm": 1e3}, assert_accuses, "gate.decision", "step_norm"),
        ({"n_tasks": 47}, assert_accuses, "gate.draw", "that the seed"),
        ({"eval_chunk_tasks": 20}, assert_doubts, "gate.extent", "within a chunk"),
        ({"samples_per_task": 2}, assert_doubts, "gate.extent", "the samples of UID 130"),
        ({"kl_rollouts": 5}, assert_doubts, "gate.scores", "kl_k"),
    ],
)
def test_a_round_is_held_to_the_params_that_it_names(rounds_site, values, expect, check_id, words):
    with_params(rounds_site, 3, **values)
    expect(gate(rounds_site, 3), check_id, words)


def test_a_head_with_too_many_errors_leaves_every_entry_undecided(rounds_site):
    edit_round(rounds_site, 4, {"null_outcomes.*": lambda samples: ["E" * 30 + each[30:] for each in samples]})
    assert_accuses(gate(rounds_site, 4), "gate.decision", "of the head's replies had a grade")


def test_the_share_of_replies_that_need_a_grade_is_the_rounds_own(rounds_site):
    edit_round(rounds_site, 4, {"null_outcomes.*": lambda samples: ["E" * 3 + each[3:] for each in samples]})
    with_params(rounds_site, 4, min_cover=1.0)
    assert_accuses(gate(rounds_site, 4), "gate.decision", "replies had a grade, and 100% must")


def test_the_old_gates_pass_once_their_params_are_given(old_run):
    run, params = old_run
    assert_all_pass(run, params=params)
    report = gate(run.site, 1)
    assert_doubts(report, "gate.decision", "the bars are unknown")
    assert [report.check(each).status for each in ("gate.draw", "gate.scores")] == ["pass", "pass"]


def test_an_old_rounds_losers_are_held_to_their_own_figures(old_site):
    edit_round(old_site, 1, {"entries.2.z": plus(0.1)})
    assert_accuses(gate(old_site, 1), "gate.scores", "entries[2].z")


def test_an_entry_dropped_against_the_rule_is_accused(old_site):
    with_params(old_site, 2, drop_alpha=1e-12)
    assert_accuses(gate(old_site, 2), "gate.extent", "where the rule drops at")


def test_a_winner_must_beat_the_fields_median(old_site):
    with_params(old_site, 2, z_field_bar=50.0)
    assert_accuses(gate(old_site, 2), "gate.decision", "the field's median")


def test_a_failed_box_with_a_duplicate_and_duplicates_alone_are_null(tmp_path):
    run = played(tmp_path, Plan(entrants("weak", "duplicate"), failed_box=True))
    assert run.rounds[0]["outcome"] == "null"
    assert_all_pass(run)
    edit_round(run.site, 1, {"entries.0": DELETE, "round_seed": "", "n_tasks": 0, "irt_snapshot_id": ""})
    assert_passes(documents(run.site, 1, block_hash=OTHER_ID))


@pytest.mark.parametrize("how", [{"retest": "no_decision"}, {"failed_box": True}, {"stopped_at_limit": True}])
def test_a_retest_that_could_not_run_is_no_lie(tmp_path, how):
    run = played(tmp_path, WON, replace(NULL, **how))
    assert "left unconfirmed with no test" in gate(run.site, 2).check("gate.confirmation").detail
    assert_passes(documents(run.site, 2))
    assert_passes(ledger(run.site))


@pytest.mark.parametrize(
    ("number", "start", "words"),
    [
        (1, "UID 111 won", "highest gain of the eligible entries"),
        (1, "UID 110 lost", "vetoed for failing easy tasks"),
        (1, "If 3 entries", "a bar of 1.5 would crown one about 19%"),
        (2, "Nobody won", ""),
        (2, "UID 121 was left out", "under the floor of 1e-08, which only its miner can check"),
        (2, "UID 122 lost", "hit the token cap"),
        (2, "Retest: UID 111", "is confirmed"),
        (3, "UID 130 lost", "it was eligible, but UID 132 gained"),
        (4, "UID 141 was left out", "duplicate"),
        (6, "No model was run", "the box stopped answering"),
    ],
)
def test_the_summary_says_why(rounds_run, number, start, words):
    [line] = [line for line in gate(rounds_run.site, number).summary if line.startswith(start)]
    assert words in line


@pytest.mark.parametrize(("gains", "words"), [(0, "no better than the head"), (1, "is not above the bar of 1.5")])
def test_the_summary_tells_no_gain_from_too_little(tmp_path, monkeypatch, gains, words):
    def as_the_head(self, fate, head, floor):
        return [head[0].replace("F", "P", gains)]

    monkeypatch.setattr(Box, "_entry", as_the_head)
    site = played(tmp_path, Plan(entrants("weak")), null_samples_per_task=1, anchor_n=None).site
    assert words in " ".join(gate(site, 1).summary)


def test_a_deciding_veto_is_in_the_scope_and_the_data(rounds_run):
    report = gate(rounds_run.site, 5)
    assert "a veto that cannot be checked decided the round" in report.scope
    assert (report.sections["gate"]["vetoed_uid"], report.sections["gate"]["winner_uid"]) == (151, None)
    assert "veto" not in gate(rounds_run.site, 1).scope


def test_the_summary_says_who_should_have_won(rounds_site):
    edit_round(rounds_site, 3, {"entries.0.status": "winner", "entries.2.status": "lost", "entries.2.reason": "second"})
    report = gate(rounds_site, 3)
    assert report.verdict is Verdict.MISMATCH
    assert [line.split(" (")[0] for line in report.summary[:2]] == [
        "UID 132 should have won",
        "UID 130 should have lost",
    ]


def test_a_named_miner_comes_first(rounds_run, cli):
    def first_line(*flags):
        ran = cli("verify", "gate-reveal", "r000003", "--source", rounds_run.site, "--json", *flags)
        return ran.report["summary"][0]

    assert first_line().startswith("UID 132 won")
    assert first_line("--uid", 130).startswith("UID 130 lost")
    assert first_line("--hotkey", rounds_run.rounds[2]["entries"][1]["hotkey"]).startswith("UID 131 lost")
    assert first_line("--uid", 7).startswith("UID 7 has no entry in this round")
    cli("verify", "gate-reveal", "r000003", "--source", rounds_run.site, "--uid", -1).assert_refused("--uid")


@pytest.mark.parametrize(
    "edits",
    [{"confirmation.reason": "no_decision: lost", "parent_error": "lost"}, {"confirmation.reason": "failed: its KL"}],
)
def test_a_winner_cannot_be_left_untested_for_a_reason_that_the_files_contradict(rounds_site, edits):
    unpaid = {"n_tasks": 0, "confirmed": False, "paid": False, "payout_status": "unpaid"}
    edit_round(rounds_site, 2, {"confirmation": lambda stated: stated | unpaid} | edits)
    assert_doubts(gate(rounds_site, 2), "gate.confirmation")


@pytest.mark.parametrize(("reason", "expect"), [("failed: it recites", assert_warns), ("failed: KL", assert_doubts)])
def test_a_rule_that_came_in_after_the_win_may_fail_a_winner_untested(rounds_site, reason, expect):
    edit_round(rounds_site, 4, {"params_hash": "ab" * 32})
    edit_round(rounds_site, 5, UNTESTED | {"confirmation.reason": reason})
    expect(gate(rounds_site, 5), "gate.confirmation", "on the publisher's word")


def test_a_miner_is_told_of_their_retest_in_either_round(rounds_site):
    assert "r000004 says that UID 132 failed its retest" in " ".join(gate(rounds_site, 3, uid=132).summary[:2])
    assert gate(rounds_site, 4, uid=132).summary[0].startswith("Retest: UID 132")


def test_a_retest_after_its_winner_was_reverted_can_only_doubt(rounds_site):
    stated = load(lora_round_file(rounds_site, 2))["confirmation"]
    edit_round(rounds_site, 2, {"head_version_id": stated["parent_version_id"]})
    assert_accuses(gate(rounds_site, 2), "gate.confirmation")
    revert = {"to_version_id": stated["parent_version_id"], "reverted_version_ids": [stated["new_version_id"]]}
    edit(rounds_site / "public/head_chain.json", "reverts", [revert])
    assert_doubts(gate(rounds_site, 2), "gate.confirmation", "reverted before its retest")


@pytest.mark.parametrize(("place", "status"), [(0, "duplicate"), (1, "skip")])
def test_a_status_that_the_entrys_own_figures_contradict_is_a_doubt(rounds_site, place, status):
    edit_round(rounds_site, 2, {f"{rows}.{place}.status": status for rows in ("entries", "entry_outcomes")})
    assert_doubts(gate(rounds_site, 2), "gate.decision", "yet it")


def test_a_winner_uid_that_is_not_the_crowned_entrys_accuses_without_the_params(rounds_site):
    edit_round(rounds_site, 1, {"params_hash": "ab" * 32, "winner_uid": 110})
    assert_accuses(gate(rounds_site, 1), "gate.decision", "winner_uid")


def test_a_blank_reason_matters_only_for_an_entry_that_would_have_won(rounds_site):
    edit_round(rounds_site, 3, {"entries": lambda rows: [row | {"reason": ""} for row in rows]})
    assert_passes(gate(rounds_site, 3))


def test_a_count_of_tasks_that_is_neither_the_draws_nor_the_params_accuses(rounds_site):
    edit_round(rounds_site, 1, {"n_tasks": 47})
    assert_accuses(gate(rounds_site, 1), "gate.draw", "n_tasks")
