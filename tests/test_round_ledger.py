"""`verify ledger` on a history of rounds: the chain, the kings and their pay."""

import random
import shutil
from dataclasses import replace

import pytest

from replay.publishers.affine_lora.ledger.pay import paid_bounds, paid_bounds_in_doubt
from replay.publishers.affine_lora.ledger.reign import King
from simulator.rounds import histories
from simulator.rounds.plans import Entrant, Plan
from simulator.rounds.run import Run
from tests.helpers import DELETE, edit, load, lora_round_file, plus
from tests.round_edits import (
    NULL,
    WON,
    accused_rounds,
    assert_accuses,
    assert_doubts,
    assert_passes,
    assert_warns,
    chain_file,
    documents,
    edit_manifest,
    edit_round,
    head_file,
    ledger,
    played,
    saved_params,
    take_down,
    without_weights,
)

OTHER_ID = "ab" * 32
CHECKS = "manifest chain rounds lineage history confirmations kings pay listed"


@pytest.fixture
def rounds_site(rounds_run, tmp_path):
    return without_weights(rounds_run, tmp_path)


def crown(site, number):
    """The manifest pays that round's winner, ahead of the other kings."""
    record = load(lora_round_file(site, number))
    winner = next(entry for entry in record["entries"] if entry["status"] == "winner")
    paid = {"uid": winner["uid"], "round_id": record["round_id"]}
    king = paid | {"hotkey": winner["hotkey"], "z": winner["z"]}
    edit_manifest(site, {"kings": lambda rows: [king, *rows], "paid_kings": lambda rows: [paid, *rows]})


def test_the_honest_ledger_passes_every_check(rounds_run, cli):
    ran = cli("verify", "ledger", "--source", rounds_run.site, "--json")
    report = ran.report
    assert ran.code == 0
    assert [(check["id"], check["status"]) for check in report["checks"]] == [
        (f"ledger.{name}", "pass") for name in CHECKS.split()
    ]
    retests = ["confirmed", None, "unconfirmed", "confirmed", None, None]
    assert [row["retest"] for row in report["round_timeline"]] == retests
    assert "The manifest pays UIDs 140, 111." in report["summary"]
    assert "failed their retests: r000003" in report["summary"][-1]


def test_a_saved_manifest_is_audited_in_place_of_the_sites(rounds_site, cli, tmp_path):
    saved = shutil.copyfile(rounds_site / "mining.json", tmp_path / "saved.json")
    edit(saved, "paid_kings.0.uid", 9)
    ran = cli("verify", "ledger", saved, "--source", rounds_site, "--json")
    assert (ran.code, ran.check("ledger.pay")["status"]) == (1, "fail")


@pytest.mark.parametrize(("name", "words"), [("v3", "turns or rounds"), ("turns", "mining.json")])
def test_the_protocol_named_holds_for_a_saved_file_too(rounds_site, cli, name, words):
    saved = rounds_site / "mining.json"
    cli("verify", "ledger", saved, "--protocol", name, "--source", rounds_site).assert_refused(words)


def test_a_manifest_of_another_run_is_refused(rounds_site, cli, tmp_path):
    other = Run(tmp_path / "other", seed=7)
    other.publish(WON)
    cli("verify", "ledger", other.site / "mining.json", "--source", rounds_site).assert_refused(
        "round_seed", "--source"
    )


def test_the_oldest_rounds_are_missed_if_the_manifest_lists_them(rounds_site, cli):
    shutil.rmtree(lora_round_file(rounds_site, 1).parent)
    assert_doubts(ledger(rounds_site), "ledger.rounds", "no file can be had of r000001")
    report = cli("verify", "ledger", "--uid", 111, "--source", rounds_site, "--json").report
    assert report["summary"][0] == "UID 111 entered r000001 (winner)."


def test_a_retest_whose_result_is_lost_is_not_told_as_failed(rounds_site):
    assert "UID 111 passed its retest" in " ".join(documents(rounds_site, 1).summary)
    edit_manifest(rounds_site, {"history.1.confirmation.confirmed": DELETE})
    assert "its retest" not in " ".join(documents(rounds_site, 1).summary)


def test_pay_to_an_unconfirmed_winner_is_the_ledgers_fault_and_no_rounds(tmp_path):
    assert accused_rounds(histories.plain(tmp_path, "wrong-payout")) == {0: {"ledger.kings", "ledger.pay"}}


@pytest.mark.parametrize(
    ("edits", "expect", "name", "words"),
    [
        ({"params_hash": OTHER_ID}, assert_warns, "manifest", "params_hash"),
        ({"head.head.applied_at": plus(1)}, assert_warns, "manifest", "the id of"),
        ({"head.base_files.*": DELETE}, assert_warns, "manifest", "base_files"),
        ({"head.head.version_id": OTHER_ID}, assert_doubts, "manifest", "but r000006 ended on"),
        ({"head": DELETE}, assert_doubts, "manifest", "head is missing"),
        ({"history.0.winner_uid": 110}, assert_accuses, "history", "r000001"),
        ({"history.0.entries.0.z": plus(1)}, assert_warns, "history", "r000001"),
        ({"history": []}, assert_doubts, "pay", "lacks r000001"),
        ({"history": lambda rows: rows[:4]}, assert_doubts, "pay", "lacks r000005"),
        ({"history.2.round_id": DELETE}, assert_doubts, "kings", "cannot be read"),
        ({"kings.0.uid": 142}, assert_accuses, "kings", "uid expected 140"),
        ({"kings.0.hotkey": "5Other"}, assert_accuses, "kings", "hotkey"),
        ({"kings.0.round_id": "r000002"}, assert_accuses, "kings", "installed no winner"),
        ({"kings.0": DELETE}, assert_accuses, "kings", "kings expected UID 140"),
        ({"kings": lambda rows: [rows[1], rows[0], *rows[2:]]}, assert_accuses, "kings", "kings expected UID 140"),
        ({"kings.0.z": plus(0.1)}, assert_warns, "kings", ".z"),
        ({"kings.3.round_id": "by decree"}, assert_doubts, "kings", "names no round"),
        ({"kings.0.round_id": ""}, assert_doubts, "kings", "blank"),
        ({"kings": []}, assert_doubts, "kings", "is empty"),
        ({"paid_kings.0.uid": 142}, assert_accuses, "pay", "found UID 142"),
        ({"paid_kings.1": DELETE}, assert_accuses, "pay", "expected UID 140 (r000004), UID 111"),
        ({"paid_kings": lambda rows: rows[::-1]}, assert_accuses, "pay", "found UID 111"),
        ({"paid_kings": lambda rows: [*rows, {"uid": 23, "round_id": "v1-e881"}]}, assert_doubts, "pay", "unless"),
        ({"paid_kings": []}, assert_doubts, "pay", "is empty"),
        ({"paid_kings.1": DELETE, "params.a_new_rule": 1}, assert_doubts, "pay", "found UID 140"),
        ({"null_prune_from_round": "soon"}, assert_doubts, "pay", "names no round"),
        ({"null_prune_from_round": "r000001"}, assert_doubts, "pay", "null_prune_from_round expected r000002"),
        ({"confirmations.rows.1.paid": True}, assert_accuses, "listed", "paid expected False"),
        ({"confirmations.rows.0.uid": 142}, assert_accuses, "listed", "uid expected 140"),
        ({"confirmations.rows.0.confirmation_z": plus(0.1)}, assert_warns, "listed", "confirmation_z"),
        ({"confirmations.rows.0.round_id": "r000000"}, assert_doubts, "listed", "round_id"),
    ],
)
def test_the_manifest_is_held_to_the_rounds(rounds_site, edits, expect, name, words):
    edit_manifest(rounds_site, edits)
    expect(ledger(rounds_site), f"ledger.{name}", words)


def test_a_wrong_digest_of_the_manifest_only_warns(rounds_site):
    edit(rounds_site / "mining.json", "netuid", 1)
    assert_warns(ledger(rounds_site), "ledger.manifest", "snapshot_digest")


def test_a_head_that_no_round_led_to_is_accused(rounds_site, tmp_path):
    elsewhere = played(tmp_path / "elsewhere", WON)
    edit_manifest(rounds_site, {"head": load(elsewhere.site / "mining.json")["head"]})
    assert_accuses(ledger(rounds_site), "ledger.manifest", "but r000006 ended on")
    edit_manifest(rounds_site, {"phase": "APPLY"})
    assert_doubts(ledger(rounds_site), "ledger.manifest", "but r000006 ended on")


def reverts(**values):
    return [{"from_version_id": OTHER_ID, "to_version_id": OTHER_ID, "reverted_version_ids": []} | values]


@pytest.mark.parametrize(
    ("path", "value", "expect", "words"),
    [
        ("steps", lambda steps: [*steps, steps[-1]], assert_accuses, "folds in r000004 2 times"),
        ("steps", lambda steps: steps[::-1], assert_accuses, "from_version_id"),
        ("steps.0.base_hash", OTHER_ID, assert_accuses, "base_hash"),
        ("steps.1", DELETE, assert_doubts, "from_version_id"),
        ("head_version_id", OTHER_ID, assert_doubts, "head_version_id"),
        ("steps.0.loras.0.round_id", "r000000", assert_doubts, "round_id"),
        ("reverts", reverts(), assert_doubts, "is no head of the chain"),
        ("genesis", DELETE, assert_doubts, "genesis.version_id is missing"),
    ],
)
def test_the_chain_is_held_to_itself(rounds_site, path, value, expect, words):
    edit(chain_file(rounds_site), path, value)
    expect(ledger(rounds_site), "ledger.chain", words)


def test_a_reverted_head_must_leave_the_chain(rounds_site):
    step = load(chain_file(rounds_site))["steps"][0]
    listed = reverts(to_version_id=step["from_version_id"], reverted_version_ids=[step["version_id"]])
    edit(chain_file(rounds_site), "reverts", listed)
    assert_doubts(ledger(rounds_site), "ledger.chain", "still in the chain")


def test_an_edited_genesis_is_accused(rounds_run, rounds_site):
    edit(head_file(rounds_site, rounds_run.rounds[0]["head_version_id"]), "head.applied_at", plus(1))
    assert_accuses(ledger(rounds_site), "ledger.chain", "the id of")


@pytest.mark.parametrize(
    ("number", "edits", "expect", "name", "words"),
    [
        (3, {"new_head_version_id": None}, assert_doubts, "chain", "neither its round nor the next names"),
        (6, {"head_version_id": OTHER_ID}, assert_accuses, "lineage", "r000006"),
        (2, {"confirmation.z": plus(1)}, assert_accuses, "confirmations", "r000002"),
        (2, {"null_outcomes.*": lambda strings: strings[1:]}, assert_doubts, "confirmations", "1 of the head's 2"),
        (5, {"params_hash": OTHER_ID}, assert_doubts, "confirmations", "the bars are unknown"),
        (5, {"confirmation": DELETE}, assert_doubts, "kings", "its retest is unknown"),
        (4, {"outcome": ""}, assert_doubts, "pay", "does not know"),
        (5, {"outcome": "nil"}, assert_doubts, "pay", "does not know"),
    ],
)
def test_each_round_is_held_to_the_rest(rounds_site, number, edits, expect, name, words):
    edit_round(rounds_site, number, edits)
    expect(ledger(rounds_site), f"ledger.{name}", words)


def test_unknown_bars_of_a_retest_that_made_no_king_are_only_named(rounds_site):
    edit_round(rounds_site, 4, {"params_hash": OTHER_ID})
    report = ledger(rounds_site)
    assert_passes(report)
    assert "r000004, whose params nobody saved" in report.not_checked[-1]


def test_the_newest_file_may_be_late_but_none_may_be_missing_in_the_middle(rounds_site):
    lora_round_file(rounds_site, 6).unlink()
    assert_warns(ledger(rounds_site), "ledger.rounds", "r000006 is listed")
    lora_round_file(rounds_site, 2).unlink()
    assert_doubts(ledger(rounds_site), "ledger.rounds", "no file can be had of r000002")


def test_without_a_manifest_nobodys_pay_is_known(rounds_site):
    for file in ("mining.json", "public/mining.json"):
        (rounds_site / file).unlink()
    assert_doubts(ledger(rounds_site), "ledger.pay", "only the manifest says who is paid")


def test_rounds_taken_down_leave_their_kings_unproved(rounds_site):
    take_down(rounds_site, 2)
    report = ledger(rounds_site)
    assert_doubts(report, "ledger.kings", "UID 111 (r000001) is a king, but that round is not among")
    assert report.check("ledger.lineage").status == "pass"
    edit_manifest(rounds_site, {"paid_kings.0.uid": 142})
    assert_accuses(ledger(rounds_site), "ledger.pay", "found UID 142")


def test_rounds_taken_down_before_every_king_do_no_harm(tmp_path):
    run = played(tmp_path, NULL, WON, WON, WON, kings_window=2, null_prune_from_round=None)
    take_down(run.site, 1)
    assert_passes(ledger(run.site))


def test_a_king_whose_retest_was_undecided_is_a_doubt(tmp_path):
    run = played(tmp_path, WON, replace(NULL, retest="no_decision"))
    crown(run.site, 1)
    edit_manifest(run.site, {"confirmations.rows.0.paid": True})
    assert_doubts(ledger(run.site), "ledger.kings", "its retest is no decision")


def test_a_king_who_was_failed_without_a_retest_is_accused(tmp_path):
    run = played(tmp_path, WON, replace(NULL, retest="no_decision"))
    edit_round(run.site, 2, {"confirmation.reason": "failed: it recites", "params_hash": OTHER_ID})
    assert_warns(ledger(run.site), "ledger.confirmations", "on the publisher's word")
    crown(run.site, 1)
    assert_accuses(ledger(run.site), "ledger.kings", "its retest is unconfirmed")


def test_a_winner_is_not_paid_before_its_retest(tmp_path):
    run = played(tmp_path, WON)
    assert_passes(ledger(run.site))
    crown(run.site, 1)
    assert_accuses(ledger(run.site), "ledger.kings", "its retest is pending")
    edit_manifest(run.site, {"phase": "APPLY"})
    assert_doubts(ledger(run.site), "ledger.kings", "its retest is pending")


def test_an_abandoned_winner_is_no_king(tmp_path):
    run = played(tmp_path, WON, merge_after_confirm=True)
    edit_round(run.site, 1, {"outcome": "abandoned"})
    assert_passes(ledger(run.site))
    crown(run.site, 1)
    assert_doubts(ledger(run.site), "ledger.kings", "installed no winner")


def test_a_uid_that_wins_twice_has_one_place(tmp_path):
    again = Plan((Entrant("wins", 7),))
    run = played(tmp_path, again, WON, again, NULL)
    report = ledger(run.site)
    assert_passes(report)
    assert [row["uid"] for row in report.sections["pay"]["kings"]] == [7, 120, 23, 17]
    edit_manifest(run.site, {"paid_kings": lambda rows: [*rows[:2], {"uid": 7, "round_id": "r000001"}]})
    assert_accuses(ledger(run.site), "ledger.pay", "UID 7 (r000001)")


def test_winners_were_paid_at_once_before_retests_came(tmp_path):
    run = played(tmp_path, WON, NULL, confirm_next_round=None)
    before = saved_params(tmp_path, run.params)
    run.change_params(confirm_next_round=True)
    assert_passes(ledger(run.site))
    edit_manifest(run.site, {"kings.0": DELETE, "paid_kings.0": DELETE})
    assert_doubts(ledger(run.site), "ledger.kings", "seems to have been paid at once")
    assert_accuses(ledger(run.site, before), "ledger.kings", "kings expected UID 110")


def test_a_paid_king_may_be_out_of_the_head(tmp_path):
    report = ledger(histories.reverted(tmp_path).site)
    assert_passes(report)
    assert "UID 140 is paid for r000004, though its adapter is not in the head." in report.summary


def true_list(events, window):
    paid = []
    for _, king in events:
        if king:
            paid = [king] + [other for other in paid if other.uid != king.uid]
        elif len(paid) > 1:
            paid = paid[:-1]
        paid = paid[:window]
    return paid


def random_reigns(count):
    """A window, the first round that prunes, the first at hand, and each round's king or None."""
    for seed in range(count):
        rng = random.Random(seed)
        window, miners, rounds = rng.randint(1, 10), rng.randint(2, 14), rng.randint(4, 30)
        first_pruning, first, win_rate = rng.randint(1, rounds), rng.randint(1, rounds), rng.uniform(0.2, 0.8)
        events = []
        for number in range(1, rounds + 1):
            if number < first_pruning or rng.random() < win_rate:
                events.append((number, King(rng.randrange(miners), f"r{number:06d}")))
            else:
                events.append((number, None))
        yield window, first_pruning, first, events


def test_the_bounds_on_pay_hold_whatever_came_before_the_rounds_at_hand():
    for window, first_pruning, first, events in random_reigns(10000):
        paid, kings = true_list(events, window), true_list([each for each in events if each[1]], window)
        wins = [king for number, king in events if king and number >= first]
        pruning = {number for number, king in events if not king and number >= first}
        earlier = [king for king in kings if king.number < first]
        least, most = paid_bounds(earlier, wins, pruning, window, starts_whole=first_pruning >= first)
        assert (paid == kings[: len(paid)], least <= len(paid) <= most) == (True, True), (window, first, events)


@pytest.mark.parametrize("most_tried", [1, 8])
def test_the_bounds_hold_whichever_hidden_winners_were_kings(monkeypatch, most_tried):
    monkeypatch.setattr("replay.publishers.affine_lora.ledger.pay._MOST_TRIED", most_tried)
    for window, first_pruning, first, events in random_reigns(1500):
        kings = true_list([each for each in events if each[1]], window)
        winners = [king for number, king in events if king and number >= first]
        perhaps = [king for king in winners if king not in kings][::3]
        wins = [king for king in winners if king not in perhaps]
        pruning = {number for number, king in events if not king and number >= first}
        earlier = [king for king in kings if king.number < first]
        least, most = paid_bounds_in_doubt(earlier, wins, perhaps, pruning, window, starts_whole=first_pruning >= first)
        for history in (events, [each for each in events if each[1] not in perhaps[1:]]):
            assert least <= len(true_list(history, window)) <= most, (window, first, history)


def test_old_undecided_retests_do_not_soften_a_lie_that_they_cannot_affect(tmp_path):
    undecided = replace(WON, retest="no_decision")
    plans = (WON, undecided, undecided, WON, WON, WON, WON, NULL)
    site = played(tmp_path, *plans, kings_window=3, null_prune_from_round="r000008").site
    assert_passes(ledger(site))
    edit_manifest(site, {"paid_kings.1": DELETE})
    assert_accuses(ledger(site), "ledger.pay", "expected UID 170 (r000007), UID 160")


def test_deleting_a_king_whose_round_is_gone_buys_no_pass(tmp_path):
    site = played(tmp_path, WON, NULL, WON, WON, NULL, kings_window=3, null_prune_from_round=None).site
    take_down(site, 2)
    edit_manifest(site, {"kings.2": DELETE, "paid_kings.2": DELETE})
    assert_doubts(ledger(site), "ledger.kings", "a king from before r000003 may be left out")


def test_an_imported_king_has_one_place(tmp_path):
    site = played(tmp_path, WON, WON, null_prune_from_round=None).site
    assert "first protocol is the manifest's word" in ledger(site).check("ledger.pay").detail
    edit_manifest(site, dict.fromkeys(("kings", "paid_kings"), lambda rows: [*rows, rows[-1]]))
    assert_accuses(ledger(site), "ledger.pay", "UID 17 (v1-e880), UID 17 (v1-e880)")


@pytest.mark.parametrize("winners", [(None, 23), (50, None, 17, None, 23, 17)])
def test_an_imported_king_who_wins_again_is_never_accused(tmp_path, winners):
    plans = [Plan((Entrant("wins", uid),)) if uid else NULL for uid in winners]
    site = played(tmp_path, *plans, WON, null_prune_from_round="r000001").site
    assert_doubts(ledger(site), "ledger.pay", "was a king before")


def test_an_undecided_retest_does_not_excuse_paying_a_stranger(tmp_path):
    site = played(tmp_path, WON, replace(WON, retest="no_decision"), NULL).site
    assert_passes(ledger(site))
    edit_manifest(site, {"paid_kings.0.uid": 999})
    assert_accuses(ledger(site), "ledger.pay", "did not win")


@pytest.mark.parametrize(
    ("edits", "check_id"),
    [
        ({"kings.0.head_version_id": OTHER_ID}, "ledger.kings"),
        ({"confirmations.rows.1.status": "paid"}, "ledger.listed"),
        ({"confirmations.rows.1.hotkey": "5Other"}, "ledger.listed"),
        ({"confirmations.rows.0.round_id": "r000002"}, "ledger.listed"),
    ],
)
def test_the_manifest_may_not_name_another_head_miner_or_payee(rounds_site, edits, check_id):
    edit_manifest(rounds_site, edits)
    assert_accuses(ledger(rounds_site), check_id)


def test_the_chain_may_not_give_genesis_other_weights(rounds_site):
    edit(chain_file(rounds_site), "genesis.base_hash", OTHER_ID)
    assert_accuses(ledger(rounds_site), "ledger.chain", "genesis.base_hash")


def test_a_gap_older_than_the_site_keeps_is_ordinary(tmp_path, monkeypatch):
    site = played(tmp_path, NULL, NULL, WON, NULL, NULL).site
    shutil.rmtree(lora_round_file(site, 2).parent)
    assert ledger(site).check("ledger.rounds").undecided
    monkeypatch.setattr("replay.publishers.affine_lora.ledger.audit.KEPT_ROUNDS", 3)
    assert_passes(ledger(site))


def test_the_summary_finds_a_miners_rounds_and_tells_of_reverts_and_dropped_kings(cli, tmp_path):
    site = histories.reverted(tmp_path).site
    report = cli("verify", "ledger", "--uid", 132, "--source", site, "--json").report
    assert report["summary"][0] == "UID 132 entered r000003 (winner)."
    assert all(words in " ".join(report["summary"]) for words in ("operator reverted", "UIDs 23, 17 among the kings"))
    assert [row["paid"] for row in report["round_timeline"]] == [True, None, False, True, None, None]
