"""The KL of a round's winner, and a miner's own entry that lost."""

import json
import shutil

import pytest

from replay.audit.adaptation import KlClaim
from replay.audit.adapter.kl import Measured, compare_kl
from replay.findings import Findings
from replay.trust import Basis
from simulator.rounds.plans import Entrant, Plan
from simulator.rounds.run import Run
from simulator.rounds.training_lies import KlMisreported, LrScaled
from tests.helpers import edit, failed, undecided
from tests.round_batches import REPLIES, assert_check, audit, one_round, read_rows, republish_rows
from tests.round_edits import assert_renders, edit_round

R1 = "r000001"
MEASURED = {"family": "llama", "measures_kl": True}
BRISK = {"lora_lr": 1e-2}


def full(site, number=1, **options):
    return audit(site, number, "full", **options)


@pytest.fixture(scope="module")
def contest(tmp_path_factory):
    """A winner, an honest loser, one vetoed on a false KL, one trained at another rate, and one never trained."""
    run = Run(tmp_path_factory.mktemp("contest"), **MEASURED)
    entries = (
        Entrant("wins"),
        Entrant("weak", trained=True),
        Entrant("kl_ceiling", trained=True, lie=KlMisreported(R1, 1e4)),
        Entrant("weak", trained=True, lie=LrScaled(R1, 0.5)),
        Entrant("not_trained"),
    )
    run.publish(Plan(entries, train=BRISK))
    run.publish(Plan((Entrant("weak", trained=True),), train=BRISK))
    return run


def test_the_winners_kl_is_the_published_one_in_every_figure(contest):
    (ours,) = full(contest.site).sections["kl"]["measured"]
    keys = ("kl_tok", "kl_seq", "kl_seq_se", "kl_k", "kl_tokens")
    assert [ours[key] for key in keys] == pytest.approx(
        [contest.rounds[0]["entries"][0][key] for key in keys], rel=0.01
    )


@pytest.mark.parametrize(
    ("factor", "params", "standing", "words"),
    [
        (0.1, {}, "fail", "is published as"),
        (0.1, {"eval_merged": False}, "doubt", "folded before they were measured"),
        (1000, {"min_kl_tok": 0.02, "max_kl_tok": 100}, "doubt", "ours is under the floor of 0.02"),
    ],
)
def test_a_false_kl(tmp_path, factor, params, standing, words):
    options = MEASURED | {"params": params}
    report = full(one_round(tmp_path, options=options, lie=KlMisreported(R1, factor), train=BRISK, replies=True).site)
    assert_check(report, "replay.kl", standing, words)
    assert failed(report) | undecided(report) == {"replay.kl"}


@pytest.mark.parametrize(
    ("published", "ours", "basis"),
    [
        (0.0101, [0.01], None),
        (0.017, [0.01, 0.012], None),
        (0.03, [0.01, 0.012], Basis.NOISE),
        (0.005, [0.01, 0.012], Basis.NOISE),
        (0.002, [0.01, 0.012], Basis.RECORD),
        (0.24, [0.33, 0.331], Basis.RECORD),
        (0.24, [0.26, 0.261], Basis.ODDITY),
        (0.0015, [0.001, 0.0013], Basis.ODDITY),
    ],
)
def test_rounding_can_explain_a_higher_kl_and_never_a_much_lower_one(published, ours, basis):
    claim = KlClaim([None], published, published, floor=0.0014, reply_floor=0, ceiling=0.25, doubt=None)
    measures = [lambda at=at: Measured("fp32", [ours[at]], 1) for at in (0, 1)]
    found = Findings()
    assert len(compare_kl(found, claim, measures, is_own_adapter=True)[1]) == len(ours)
    assert [each.basis for each in found.all] == ([basis] if basis else [])


def test_replies_that_are_gone_or_differ_never_accuse_the_kl(contest, tmp_path):
    site = shutil.copytree(contest.site, tmp_path / "site")
    rows = read_rows(site)
    republish_rows(site, [row | {"completion_text": row["completion_text"] and "\\boxed{1}"} for row in rows])
    assert full(site).check("replay.kl").status != "fail"
    republish_rows(site, rows[:1])
    assert_check(full(site), "replay.kl", "unread", "task_pos")
    (site / REPLIES / "winner.jsonl.gz").unlink()
    assert_check(full(site), "replay.kl", "pass")
    (site / REPLIES / "entries/0.jsonl.gz").unlink()
    report = full(site)
    assert_check(report, "replay.kl", "skipped", "not served")
    assert (report.verdict, "KL" in report.scope) == ("consistent", False)


@pytest.mark.parametrize(("number", "uid"), [(1, 111), (2, 120)], ids=["beside a winner", "in a null round"])
def test_a_loser_checks_their_own_entry(contest, tmp_path, number, uid):
    resaved = tmp_path / "mine.json"
    resaved.write_text(json.dumps(json.loads(contest.batch_file(f"r00000{number}", uid).read_bytes()), indent=2))
    report = full(contest.site, number, batch=resaved, out=tmp_path / "out")
    assert (report.verdict, report.subject) == ("consistent", f"UID {uid}'s entry in round r00000{number}")
    for check_id in ("batch.hash", "batch.admission", "replay.step_norm", "replay.kl"):
        assert_check(report, check_id, "pass")
    assert report.summary[0].startswith(f"UID {uid} lost")
    assert not any(each.id.startswith(("adapter.", "fold.")) for each in report.checks)
    assert (tmp_path / "out/adapter_model.safetensors").is_file()
    assert_renders(report)


@pytest.mark.parametrize(
    ("uid", "check_id", "words"),
    [(112, "replay.kl", "published one is over the ceiling"), (113, "replay.step_norm", "")],
)
def test_a_losers_false_figure_is_doubted_since_its_adapter_is_private(contest, uid, check_id, words):
    report = full(contest.site, batch=contest.batch_file(R1, uid))
    assert_check(report, check_id, "doubt", words)
    assert (report.verdict, "adapter is private" in report.check(check_id).detail) == ("inconclusive", True)
    assert ("the veto on this entry decided" in report.scope) == (uid == 112)


def test_an_entry_that_was_never_trained_is_not_replayed_and_a_deleted_norm_buys_no_pass(contest, tmp_path):
    report = full(contest.site, batch=contest.batch_file(R1, 114))
    assert_check(report, "replay.step_norm", "skipped", "never trained")
    assert (report.scope.startswith("the documents alone"), "training" in report.sections) == (True, False)
    site = shutil.copytree(contest.site, tmp_path / "site")
    edit_round(site, 1, {"entries.1.step_norm": None, "entries.1.norm_before_cap": None})
    assert_check(full(site, batch=contest.batch_file(R1, 111)), "replay.step_norm", "unread", "missing")


def test_a_veto_for_recitation_that_the_batch_does_not_bear_out_is_doubted(tmp_path):
    run = Run(tmp_path, family="llama")
    run.publish(Plan((Entrant("recitation_veto"),), replies=False))
    report = audit(run.site, 1, "documents", batch=run.batch_file(R1, 110))
    assert_check(report, "batch.recitation", "doubt", "was vetoed for reciting")


def test_a_file_of_no_entry_is_the_users_slip(cli, contest, tmp_path):
    command = ("round", 1, "--source", contest.site, "--batch")
    cli(*command, contest.batch_file("r000002", 120)).assert_refused("SHA-256 expected", "as it was submitted")
    mine = contest.batch_file(R1, 111)
    cli(*command, mine, "--adapter", contest.adapter_folder(R1)).assert_refused("UID 111's")
    cli("fixture", "record", 1, tmp_path / "fixture", "--source", contest.site, "--batch", mine).assert_refused(
        "losing"
    )
    cli(*command, mine, "--uid", 112).assert_refused("not that of UID 112")
    (tmp_path / "cut.json").write_bytes(mine.read_bytes()[:-9])
    cli(*command, tmp_path / "cut.json").assert_refused("cut.json", "JSON")


def test_a_list_that_denies_the_winners_replies_does_not_excuse_its_kl(contest, tmp_path):
    site = shutil.copytree(contest.site, tmp_path / "site")
    edit(site / REPLIES / "meta.json", "files", lambda files: [each | {"rows": 0} for each in files])
    assert_check(full(site), "replay.kl", "pass")
    edit(site / REPLIES / "meta.json", "files", lambda files: files[:1])
    assert_check(full(site), "replay.kl", "unread", "lists no reply of the winner's")


def test_a_kl_for_each_reply_must_be_ours_too():
    claim = KlClaim([None], per_token=0.01, per_reply=50, floor=0, reply_floor=5, ceiling=0.25, doubt=None)
    compare_kl(found := Findings(), claim, [lambda: Measured("fp32", [0.5], 50)] * 2, is_own_adapter=True)
    assert [each.basis for each in found.all] == [Basis.NOISE]


def test_a_norm_that_is_only_the_cap_tests_nothing(tmp_path):
    run = Run(tmp_path, family="llama")
    run.publish(Plan((Entrant("weak", trained=True),), train={"global_norm_cap": 0.01}, replies=False))
    mine = run.batch_file(R1, 110)
    assert_check(full(run.site, batch=mine), "replay.step_norm", "pass")
    edit_round(run.site, 1, {"entries.0.step_norm": 0.005})
    assert_check(full(run.site, batch=mine), "replay.step_norm", "doubt", "should be 0.01")
    edit_round(run.site, 1, {"entries.0.step_norm": 0.01, "entries.0.norm_before_cap": None})
    assert_check(full(run.site, batch=mine), "replay.step_norm", "unread", "own cap")
