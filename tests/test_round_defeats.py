"""The explanation of an entry that lost, in each way that one can."""

from unittest import mock

import pytest

import replay
from replay.explain.shortfalls import Shortfall
from replay.publishers.affine_lora.defeat.answers import Comparison
from replay.publishers.affine_lora.gate.judging import Ground, Judging
from replay.publishers.affine_lora.record import Draw
from simulator.rounds import histories
from simulator.rounds.plans import Plan, entrants
from tests.defeats import assert_decides_nothing, changes, explanation, notes, shortfalls
from tests.helpers import SHARED, load, lora_round_file, needs_shared, plus
from tests.round_edits import assert_renders, documents, edit_manifest, edit_round, gate, played, without_weights


@pytest.fixture
def site(rounds_run, tmp_path):
    return without_weights(rounds_run, tmp_path)


def entry_of(run, number, uid):
    return next(entry for entry in run.rounds[number - 1]["entries"] if entry["uid"] == uid)


@pytest.mark.parametrize(
    ("number", "uid", "rule", "key", "words"),
    [
        (2, 120, "gain", "delta", "To clear the bar"),
        (3, 130, "rival", "delta", "To beat the winner"),
        (1, 110, "anchor_z", "anchor_z", "Its gain was enough to win"),
        (2, 121, "min_kl_tok", "kl_tok", "had to be at least"),
        (3, 131, "max_kl_tok", "kl_tok", "Its gain was enough to win"),
        (2, 122, "cap_allowance", "cap_rate", "points over"),
        (4, 142, "cover", None, "answers with a grade"),
        (5, 151, None, None, 'says: "training targets reproduce'),
        (4, 141, None, None, "like the entry of UID 140, at a similarity of 1"),
        (6, 160, None, None, "No model was run"),
    ],
)
def test_each_fate_has_its_margin(rounds_run, number, uid, rule, key, words):
    report = gate(rounds_run.site, number, uid=uid)
    assert words in notes(report)["margin"]
    assert (rule in shortfalls(report)) if rule else not shortfalls(report)
    if key:
        assert shortfalls(report)[rule]["value"] == pytest.approx(entry_of(rounds_run, number, uid)[key])
    assert_renders(report)


def test_the_changes_are_the_gates_own_and_leave_out_the_anchors(rounds_run):
    record, entry = rounds_run.rounds[1], entry_of(rounds_run, 2, 122)
    report = documents(rounds_run.site, 2, hotkey=entry["hotkey"])
    found = changes(report)
    assert found["correct"]["change"] == pytest.approx(entry["delta"])
    assert found["easy tasks"]["change"] == pytest.approx(entry["anchor_delta"])
    hits, answers = found["capped"]["head_count"]
    assert hits / answers == pytest.approx(record["null_cap_rate"])
    assert found["capped"]["candidate_count"] == [round(entry["cap_rate"] * entry["n_tasks"]), entry["n_tasks"]]
    assert sum(each["change"] for each in found.values() if each["kind"] == "answers") == pytest.approx(0)
    assert ("private" in notes(report)["unknown"], "token cap" in notes(report)["to try"]) == (True, True)
    weak = entry_of(rounds_run, 2, 120)
    assert shortfalls(gate(rounds_run.site, 2, uid=120))["gain"]["limit"] == pytest.approx(1.5 * weak["se"])


def test_the_gain_by_environment_is_weighted_and_stops_where_the_entry_did():
    tasks = ["math:1", "dapo:1", "math:2", "math:3", "dapo:2", "dapo:3"]
    draw = Draw(tasks, [3.0, 1.0, 1.0, 1.0, 4.0, 9.0], anchor_ids=["math:3"])
    found = Comparison(draw, new=["PFCFP-"], old=["FPPPFP", "FFPPPP"]).changes()
    gains = {each.measure: each.change for each in found if each.kind != "answers"}
    assert gains == pytest.approx({"math": (3 - 1) / 4, "dapo": (-0.5 + 4 * 0.5) / 5, "easy tasks": -1})


def test_the_gap_to_the_winner_is_tested_too(rounds_run):
    report = gate(rounds_run.site, 3, uid=130)
    gap = entry_of(rounds_run, 3, 130)["delta"] - entry_of(rounds_run, 3, 132)["delta"]
    assert changes(report)["UID 132"]["change"] == pytest.approx(gap)
    assert "The gap to UID 132 is" in notes(report)["answers"]


def test_a_winner_that_was_not_confirmed_is_told_in_both_rounds(rounds_run):
    stated, hotkey = rounds_run.rounds[3]["confirmation"], entry_of(rounds_run, 3, 132)["hotkey"]
    won, retested = (gate(rounds_run.site, number, hotkey=hotkey) for number in (3, 4))
    for report in (won, retested):
        assert explanation(report)["subject"] == "UID 132 was not confirmed"
        assert changes(report)["correct"]["change"] == pytest.approx(stated["delta"])
        assert shortfalls(report)["gain"]["limit"] == pytest.approx(0.5 * stated["se"])
    assert ("wrong" in changes(won), "wrong" in changes(retested)) == (False, True)
    assert "name r000004" in notes(won)["unknown"]
    assert "explanations" not in gate(rounds_run.site, 4, uid=132, hotkey="5Another").sections


def test_a_winner_that_was_left_untested_or_not_installed(site):
    untested = {"n_tasks": 0, "confirmed": False, "paid": False, "payout_status": "unpaid", "reason": "no_decision: x"}
    edit_round(site, 2, {"confirmation": lambda stated: stated | untested})
    assert notes(gate(site, 1, uid=111))["margin"] == 'It was not retested. The publisher says: "no_decision: x".'
    edit_round(site, 1, {"outcome": "abandoned"})
    assert "abandoned before" in notes(gate(site, 1, uid=111))["margin"]


def test_a_confirmed_winner_and_an_unnamed_loser_have_no_explanation(site):
    for number, options in ((1, {"uid": 111}), (2, {"uid": 111}), (2, {})):
        assert "explanations" not in gate(site, number, **options).sections
    edit_manifest(site, {"history": lambda rows: rows[4:]})
    assert "Any retest of it is in r000004" in gate(site, 3, uid=132).summary[1]


def test_a_gain_on_too_few_tasks_is_not_called_enough(rounds_run, monkeypatch):
    objections, too_few = Judging._objections, Ground("too few tasks", Shortfall("tasks", 50, 100))

    def with_too_few(judging, entry, scores):
        return [too_few] if entry.row["uid"] == 131 else objections(judging, entry, scores)

    monkeypatch.setattr(Judging, "_objections", with_too_few)
    margin = notes(gate(rounds_run.site, 3, uid=131))["margin"]
    assert ("50 short" in margin, "enough to win" in margin) == (True, False)


def test_a_refused_entry_has_the_publishers_reason(tmp_path):
    run = played(tmp_path, Plan(entrants("not_trained", "weak")))
    told = notes(gate(run.site, 1, uid=110))
    assert (entry_of(run, 1, 110)["reason"] in told["margin"], "no outcomes" in told["unknown"]) == (True, True)


def test_older_rounds_say_what_they_lack(tmp_path):
    run = histories.old_gates(tmp_path, family="llama")
    report = gate(run.site, 1, uid=112)
    assert (list(changes(report)), shortfalls(report)) == (["correct"], {})
    assert all(words in notes(report)["unknown"] for words in ("could not apply", "outcomes are not published"))
    assert "dropped early" in notes(gate(run.site, 2, uid=121))["margin"]


def test_a_contradicted_round_explains_nothing(site):
    edit_round(site, 2, {"entries.0.delta": plus(0.1)})
    for report in (gate(site, 2, uid=120), documents(site, 2, uid=120)):
        assert (report.verdict, list(notes(report)), changes(report)) == ("mismatch", ["doubt"], {})


def test_no_field_that_it_reads_moves_a_check(site):
    def wanted(path):
        return path[0] in ("duplicate_clusters", "confirmation") or path[-1] in ("reason", "norm_before_cap")

    def without_explaining():
        nothing = {name: mock.Mock(return_value=None) for name in ("entry_defeat", "retest_defeat")}
        return mock.patch.multiple("replay.publishers.affine_lora.gate.audit", **nothing)

    edit_round(site, 4, {"entries.1.uid": 132, "entry_outcomes": lambda rows: [r for r in rows if r["uid"] != 141]})
    assert len(gate(site, 4, uid=132).sections["explanations"]) == 2
    assert_decides_nothing(lora_round_file(site, 4), wanted, lambda: gate(site, 4, uid=132), without_explaining, 7)


def test_with_no_round_named_the_miners_newest_is_taken(cli, rounds_run):
    ran = cli("verify", "gate-reveal", "--uid", 122, "--source", rounds_run.site)
    assert ("round r000002" in ran.out, "Why UID 122 did not win" in ran.out) == (True, True)
    cli("verify", "gate-reveal", "--uid", 7, "--source", rounds_run.site).assert_refused("no entry", "verify ledger")
    cli("turn", "--uid", 122, "--source", rounds_run.site).assert_refused("replay round")


@needs_shared
def test_every_loser_of_the_reference_site_is_explained():
    site = SHARED / "sites/v2"
    for number in range(1, 8):
        for entry in load(lora_round_file(site, number))["entries"]:
            if entry.get("status") != "winner":
                report = replay.verify_gate(f"r{number:06d}", site, hotkey=entry["hotkey"])
                assert notes(report)["margin"]
                assert report.checks == gate(site, number).checks


def test_replay_round_finds_a_miners_newest_round(cli, site):
    report = cli("round", "--uid", 120, "--depth", "documents", "--source", site, "--json").report
    assert (report["round"], "UID 120" in report["explanations"][0]["subject"]) == ("r000002", True)
    cli("round", "--uid", 999, "--source", site).assert_refused("no entry")
