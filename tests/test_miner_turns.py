"""Finding a miner's turns by hotkey or UID."""

import pytest

import replay
from simulator import histories
from simulator.indexes import seat
from tests.helpers import edit, load, turn_file


def hotkey(uid):
    return seat(uid)["hotkey"]


@pytest.fixture
def turn(cli, site):
    return lambda *arguments: cli("turn", *arguments, "--depth", "documents", "--source", site, "--json")


def reseat(site, epoch, **names):
    """The turn becomes another miner's, in every file that says whose it is."""
    edit(turn_file(site, epoch), "turn", lambda stated: stated | names)
    for path in ("turns", "queue.served"):
        edit(site / "k1.json", f"{path}.{epoch - 1}", lambda row: row | names)
    edit(site / "k1/turns/index.json", f"turns.{epoch - 1}.uid", names["uid"])


def test_either_name_finds_the_turn(cli, turn, site):
    for flags in (("--uid", 2), ("--hotkey", f" {hotkey(2)} "), ("--uid", 2, "--hotkey", hotkey(2))):
        for epoch in ((), ("latest",), ("e2",)):
            assert cli("verify", "gate-reveal", *epoch, *flags, "--source", site, "--json").report["epoch"] == 2
    report = turn("--hotkey", hotkey(2)).report
    assert (report["epoch"], report["verdict"], report["miner"]["uid"]) == (2, "consistent", 2)
    assert "has no other turn" in report["summary"][0]
    assert replay.audit_turn(source=site, hotkey=hotkey(2), depth="documents").summary[0] == report["summary"][0]
    assert replay.verify_gate(source=site, uid=3).sections["epoch"] == 3


def test_the_newest_turn_is_taken_and_a_reused_uid_is_marked(turn, site):
    reseat(site, 5, uid=2)
    report = turn("--uid", 2).report
    assert (report["epoch"], "turn 2 (RED, another hotkey's)" in report["summary"][0]) == (5, True)
    assert turn("--hotkey", hotkey(2)).report["epoch"] == 2
    reseat(site, 5, uid=5, hotkey=hotkey(2))
    report = turn("--hotkey", hotkey(2)).report
    assert (report["epoch"], report["summary"][0].endswith("also has turn 2 (RED).")) == (5, True)


def test_a_range_keeps_only_the_miners_turns(turn, site):
    reseat(site, 5, uid=2)
    for span, epochs in (("1..6", [2, 5]), ("3..", [5]), ("..4", [2])):
        report = turn(span, "--uid", 2).report
        assert [each["epoch"] for each in report["turns"]] == epochs
        assert all("points short" in each["note"] for each in report["turns"])
    assert turn("5..5", "--uid", 2).check("turn.5")["detail"] == "withheld"
    turn("3..4", "--uid", 2).assert_refused("--uid", "from 3 to 4", "turns 5 (RED), 2 (RED)")


def test_a_miners_daily_job_does_not_use_up_the_whole_runs(turn):
    assert [each["epoch"] for each in turn("--since-last", "--uid", 2).report["turns"]] == [2]
    assert turn("--since-last", "--uid", 2).report["turns"] == []
    assert len(turn("--since-last").report["turns"]) == 6


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--uid", 77], ["UID 77 has no published turn"]),
        (["--hotkey", "5Nobody"], ["--hotkey", "5Nobody has no published turn"]),
        (["--uid", 2, "--hotkey", hotkey(3)], ["has no published turn"]),
        ([3, "--uid", 2], ["turn 3 is that of UID 3", "has turn 2 (RED)"]),
        ([99, "--uid", 2], ["turn 99 has no miner"]),
        (["--uid", -1], ["--uid", "0 or more"]),
        (["--hotkey", " "], ["--hotkey", "SS58"]),
        ([], ["EPOCH is missing", "--hotkey"]),
    ],
)
def test_no_such_turn_is_one_clear_line(turn, arguments, words):
    turn(*arguments).assert_refused(*words)


def test_the_gate_needs_a_target_or_a_miner_and_a_file_takes_no_miner(cli, site):
    cli("verify", "gate-reveal", "--source", site).assert_refused("is missing", "--hotkey")
    cli("verify", "gate-reveal", site / "gate/reveal/2.json", "--uid", 2).assert_refused("--uid", "a file")
    with pytest.raises(replay.ReplayError, match="EPOCH is missing"):
        replay.audit_turn(source=site)


def test_a_turn_that_was_never_decided_is_named_and_not_audited(cli, late_site):
    (row,) = [row for row in load(late_site / "k1.json")["turns"] if row["epoch_index"] == histories.UNDECIDED]
    ran = cli("turn", "--hotkey", row["hotkey"], "--source", late_site)
    ran.assert_refused("no published turn", f"turn {histories.UNDECIDED} (no decision)")


def test_the_indexes_suffice_even_for_a_turn_that_has_left_the_last_rows(serve, site):
    edit(site / "k1.json", "turns", lambda rows: rows[4:])
    edit(site / "k1.json", "payees", [])
    server = serve(site)
    assert replay.verify_gate(source=server.url, hotkey=hotkey(3)).sections["epoch"] == 3
    assert {each.name for each in server.requests if each.name.endswith("/turn.json")} == {"/k1/turns/3/turn.json"}


def test_without_k1_the_newest_turns_are_searched_and_the_rest_are_counted(turn, site, monkeypatch):
    (site / "k1.json").unlink()
    assert turn("--hotkey", hotkey(2)).report["epoch"] == 2
    monkeypatch.setattr("replay.publishers.affine.turn.lookup.MAX_TURNS_READ", 2)
    turn("--hotkey", hotkey(2)).assert_refused("the miner of 4 turns is in no index")
    assert turn(2, "--hotkey", hotkey(2)).report["epoch"] == 2


def test_a_malformed_row_of_another_turn_does_not_reach_the_audit(turn, site):
    edit(site / "k1.json", "turns.4.epoch_index", "five")
    assert turn("--uid", 1).report["checks"] == turn(1).report["checks"]


def test_an_index_that_credits_another_miner_is_caught_under_either_name(turn, site):
    edit(site / "k1.json", "turns.1.hotkey", hotkey(77))
    for name in (hotkey(77), hotkey(2)):
        assert turn(2, "--hotkey", name).check("turn.miner")["status"] == "fail"
