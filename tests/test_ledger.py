import cProfile
import json
import pstats

import pytest

from simulator.histories import write_long_history
from tests.helpers import edit, ledger_report, load, other_hex, plus


@pytest.fixture
def ledger(cli, site):
    return lambda *more: cli("verify", "ledger", *more, "--source", site, "--json")


def everywhere(site, epoch, key, value):
    for file, rows in (("gate.json", "entries"), ("gate/index.json", "entries"), ("k1.json", "turns")):
        edit(site / file, f"{rows}.{epoch - 1}.{key}", value)


def test_an_honest_history_passes_with_a_timeline(cli, ledger, site):
    report = ledger().report
    assert report["verdict"] == "consistent"
    assert [row["decision"][0] for row in report["timeline"]] == list("grggrg")
    assert "6 epochs from 1 to 6" in ledger().check("ledger.lineage")["detail"]
    assert "Timeline" in cli("verify", "ledger", site / "gate.json").out


@pytest.mark.parametrize(
    ("file", "path", "value", "check_id", "status"),
    [
        ("gate/index.json", "entries.0.paired_z", plus(0.5), "ledger.agreement", "warn"),
        ("gate/index.json", "entries.0.candidate", other_hex, "ledger.agreement", "fail"),
        ("gate/index.json", "entries.0.commitment", other_hex, "ledger.agreement", "fail"),
        ("k1/turns/index.json", "turns.1.uid", 77, "ledger.miners", "fail"),
        ("k1/turns/4/turn.json", "turn.hotkey", other_hex, "ledger.miners", "fail"),
        ("k1.json", "turns.1.verdict", "green", "ledger.agreement", "fail"),
        ("gate.json", "counts.total", plus(1), "ledger.agreement", "warn"),
        ("gate.json", "entries.0.thresholds.z_min", 50.0, "ledger.verdicts", "fail"),
        ("gate.json", "entries.1.verdict", "promoted", "ledger.verdicts", "fail"),
        ("k1.json", "payees.0.green_epoch", 5, "ledger.payees", "fail"),
        ("k1.json", "payees.0.uid", 77, "ledger.payees", "fail"),
        ("k1.json", "score_sha256", other_hex, "ledger.shares", "fail"),
        ("k1.json", "payees.0.still_registered", False, "ledger.shares", "fail"),
        ("k1.json", "payees", lambda payees: payees[1:], "ledger.payees", "warn"),
        ("k1.json", "turns.4.reg_block", 1, "ledger.queue", "warn"),
        ("k1.json", "turns.4.queue_position", -1, "ledger.turns", "warn"),
        (
            "k1.json",
            "turns.1",
            lambda row: row | {"verdict": "green", "regate": {"by": "op"}},
            "ledger.agreement",
            "warn",
        ),
        ("k1.json", "turns.3.h_pass", 0.0, "ledger.scores", "warn"),
    ],
)
def test_each_check_notices(ledger, site, file, path, value, check_id, status):
    edit(site / file, path, value)
    assert ledger().check(check_id)["status"] == status


def test_a_second_turn_needs_a_grant(ledger, site):
    edit(site / "k1.json", "turns.4.hotkey", load(site / "k1.json")["turns"][1]["hotkey"])
    assert ledger().check("ledger.turns")["status"] == "fail"
    edit(site / "k1.json", "turns.4.queue_position", -1)
    assert ledger().code == 0


@pytest.mark.parametrize(("whose", "key", "code"), [(2, "candidate", 1), (1, "head", 0), (None, None, 3)])
def test_a_head_from_a_red_a_rollback_or_nowhere(ledger, site, whose, key, code):
    everywhere(site, 6, "head", load(site / "k1.json")["turns"][whose - 1][key] if whose else "ab" * 32)
    assert (ledger().code, ledger().check("ledger.lineage")["status"]) == (code, "fail" if code == 1 else "warn")


def test_a_reused_probe_and_a_deleted_reveal_are_warnings(ledger, site):
    (site / "gate/reveal/index.json").write_text(json.dumps({"reveals": [{"epoch": epoch} for epoch in (1, 2, 3)]}))
    assert ledger().check("ledger.reveals")["status"] == "pass"
    edit(site / "gate/reveal/2.json", "head_per_task", load(site / "gate/reveal/1.json")["candidate_per_task"])
    (site / "gate/reveal/3.json").unlink()
    detail = ledger().check("ledger.reveals")["detail"]
    assert "epoch 2: the head's grades are an earlier candidate's" in detail
    assert "epoch 3: the reveal is listed but deleted" in detail
    edit(site / "gate/reveal/1.json", "candidate", other_hex)
    assert ledger().check("ledger.reveals")["status"] == "fail"


def test_archived_rows_fill_in_what_the_files_have_dropped(cli, ledger, site):
    originals = {
        file: (site / file).read_bytes() for file in ("k1.json", "gate/index.json", "gate.json", "k1/turns/index.json")
    }

    def drop_third():
        for file in originals:
            edit(site / file, "entries" if "gate" in file else "turns", lambda rows: rows[:2] + rows[3:])
        edit(site / "gate.json", "counts.total", 5)

    drop_third()
    assert "epochs 3 have no row" in ledger().check("ledger.gaps")["detail"]
    for file, raw in originals.items():
        (site / file).write_bytes(raw)
    cli("archive", "--source", site)
    drop_third()
    assert (ledger().code, ledger().report["coverage"]["/k1.json"]) == (0, [1, 2, 3, 4, 5, 6])


def test_the_lora_protocol_is_named(cli, ledger, site):
    edit(site / "mining.json", "schema", "sn120-v2-public-1")
    assert "use `replay round`; the last turn is epoch 6" in ledger().check("source.files")["detail"]
    cli("turn", 7, "--source", site).assert_refused("sn120-v2-public-1", "6")


def test_a_stale_archived_row_does_not_accuse_a_payee(cli, ledger, site):
    whole = (site / "k1.json").read_bytes()
    edit(site / "k1.json", "turns.0", lambda row: row | {"verdict": "pending", "z": None})
    cli("archive", "--source", site)
    (site / "k1.json").write_bytes(whole)
    edit(site / "k1.json", "turns", lambda rows: rows[1:])
    assert ledger().code == 0


def test_a_head_that_was_later_rejudged_is_no_fault(cli, site, tmp_path):
    edit(site / "k1.json", "turns.0", lambda row: row | {"verdict": "red", "signed_verdict": "green"})
    ran = cli("verify", "ledger", (site / "k1.json").rename(tmp_path / "saved.json"), "--json")
    assert ran.check("ledger.lineage")["status"] == "pass"


@pytest.mark.parametrize(
    ("file", "path", "value", "check_id"),
    [
        ("gate.json", "entries", lambda rows: rows[1:], "ledger.verdicts"),
        ("gate.json", "entries.1.thresholds.z_min", -50.0, "ledger.verdicts"),
        ("k1.json", "turns.1.queue_rule", None, "ledger.turns"),
        ("k1.json", "payees", [], "ledger.shares"),
    ],
)
def test_what_is_deleted_or_unexplained_buys_no_pass(ledger, site, file, path, value, check_id):
    edit(site / file, path, value)
    assert ledger().check(check_id)["undecided"]


@pytest.mark.measures_work
def test_ten_times_the_rows_take_ten_times_the_calls(tmp_path):
    def calls(turns):
        write_long_history(site := tmp_path / str(turns), turns)
        with cProfile.Profile() as profile:
            assert ledger_report(site).verdict == "consistent"
        return pstats.Stats(profile).total_calls

    assert calls(150) < 10.5 * calls(15)
