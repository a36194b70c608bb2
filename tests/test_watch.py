"""`replay watch`: what is due, what is a finding, and what each does to the exit code."""

import json
import shutil
import time

import pytest

from replay.audit import audit
from replay.store.files import locked
from replay.watch import announce, auditing, desk, records, schedule
from replay.watch.visit import LOCK_NAME
from simulator import histories
from tests.helpers import DELETE, edit, load, lora_round_file, other_hex, plus, turn_file
from tests.watching import Watch

DAY_SECONDS = 24 * 3600


@pytest.fixture(scope="session")
def eight_turns(tmp_path_factory):
    """Turns 3 and 6 are GREEN."""
    return histories.long_run(tmp_path_factory.mktemp("eight"), 8).site


@pytest.fixture
def turns(eight_turns, tmp_path):
    return shutil.copytree(eight_turns, tmp_path / "turns site")


@pytest.fixture
def watch(cli, turns, tmp_path):
    return Watch(cli, tmp_path, turns)


@pytest.fixture
def server(serve, turns):
    return serve(turns)


@pytest.fixture
def remote(cli, server, tmp_path):
    return Watch(cli, tmp_path, server.url)


@pytest.fixture
def rounds(cli, rounds_site, tmp_path):
    return Watch(cli, tmp_path, rounds_site, "--depth", "documents")


@pytest.fixture
def wait_days(monkeypatch):
    def wait(days):
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + days * DAY_SECONDS)

    return wait


@pytest.fixture
def audits(monkeypatch):
    """The subject of each step that is audited."""
    subjects = []

    def noting(step, *rest):
        subjects.append(step.subject)
        return audit.audit_step(step, *rest)

    monkeypatch.setattr("replay.watch.track.audit_step", noting)
    return subjects


def falsify(site, epoch):
    """Returns the honest file."""
    honest = turn_file(site, epoch).read_bytes()
    edit(turn_file(site, epoch), "training.objective_loss", plus(0.5))
    return honest


def test_a_visit_with_nothing_new_audits_nothing_and_leaves_every_steps_page(remote, server, turns, audits, cli):
    remote.expect(0)
    pages = remote.step_files()
    assert len(pages) == 16
    audits.clear()
    edit(turns / "mining.json", "generated_at", 1234.5)
    stored = sorted(path.name for path in (turns.parent / "store/objects").rglob("*"))
    assert remote.expect(0).audited == {}
    assert (audits, remote.step_files()) == ([], pages)
    assert sorted(path.name for path in (turns.parent / "store/objects").rglob("*")) == stored
    ran = cli(*remote.arguments("--once"))
    assert ran.out.split()[:3] == ["UP", "TO", "DATE"]
    assert "inconclusive" not in ran.out.lower()


def test_records_take_turns_and_a_day_brings_all_of_them(remote, server, turns, monkeypatch, wait_days):
    monkeypatch.setattr(records, "FILES_A_VISIT", 2)
    remote.expect(0)

    def asked():
        server.requests.clear()
        remote.expect(0)
        return {each.name for each in server.requests if each.name.endswith("turn.json")}

    first = asked()
    assert {f"/k1/turns/{epoch}/turn.json" for epoch in (6, 7, 8)} <= first
    assert len(first) <= 5
    wait_days(1)
    assert len(asked()) == 8


def test_one_edit_brings_all_records_to_be_compared_and_many_share_a_finding(remote, turns, monkeypatch):
    monkeypatch.setattr(records, "FILES_A_VISIT", 0)
    remote.expect(0)
    for epoch in (1, 2, 4, 5, 8):
        turn_file(turns, epoch).unlink()
    (finding,) = remote.expect(3, "deletion").announced
    assert (finding["title"], len(finding["details"])) == ("5 turns: 5 records were deleted after the audit", 5)


def test_an_edit_that_the_ledger_comes_upon_is_found_on_that_visit(remote, turns, monkeypatch):
    monkeypatch.setattr(records, "FILES_A_VISIT", 0)
    remote.expect(0)
    edit(turn_file(turns, 3), "decision.decided_at", 1)
    remote.expect(0)
    edit(turns / "gate.json", "note", "news")
    assert remote.expect(3, "edit").announced[0]["subjects"] == ["steps/turn-3"]


@pytest.mark.parametrize("is_large", [False, True])
def test_a_batch_that_is_replaced_or_deleted_is_found(remote, turns, monkeypatch, is_large):
    remote.expect(0)
    if is_large:
        monkeypatch.setattr(records, "BYTES_A_VISIT", 1)
    first, second = (next(turns.glob(f"k1/turns/{epoch}/docs/*")) for epoch in (1, 2))
    first.write_bytes(first.read_bytes() + b"\n")
    second.unlink()
    visited = remote.visit()
    assert visited.kinds == ["deletion", "edit"]
    assert {each["subjects"][0] for each in visited.announced} == {"steps/turn-1", "steps/turn-2"}


def test_a_deletion_no_longer_holds_once_the_file_is_back(watch, turns):
    watch.expect(0)
    raw = turn_file(turns, 2).read_bytes()
    turn_file(turns, 2).unlink()
    watch.expect(3, "deletion")
    turn_file(turns, 2).write_bytes(raw)
    assert "Finding 1 no longer holds" in watch.expect(0).report["summary"][-1]


def test_one_wrong_reply_of_the_network_is_no_edit_or_deletion(remote, server):
    remote.expect(0)
    faults = {"/k1/turns/1/turn.json": (404, b""), "/k1/turns/2/turn.json": (200, b'{"epoch": 2}')}
    server.fault = lambda request: request.name in faults and request.reply(*faults.pop(request.name))
    remote.expect(0)
    assert not faults


def test_a_record_that_cannot_be_fetched_is_no_deletion_and_no_pass(remote, server):
    remote.expect(0)
    server.fault = lambda request: request.name == "/k1/turns/1/turn.json" and request.reply(200, b"<html>busy</html>")
    remote.expect(2, "unreadable")
    remote.expect(2)
    server.fault = lambda request: False
    remote.expect(0)


def test_a_mismatch_that_is_corrected_closes_and_its_evidence_stays(watch, turns):
    honest = falsify(turns, 4)
    watch.expect(1, "mismatch")
    turn_file(turns, 4).write_bytes(honest)
    assert watch.expect(3, "edit").counts == {"turns": {"passed": 8}}
    watch.expect(0)
    assert load(watch.out / "findings/1.json")["report"]["verdict"] == "mismatch"
    assert load(watch.out / "steps/turn-4.json")["verdict"] == "consistent"


@pytest.mark.parametrize("loses_store", [False, True])
def test_taking_down_the_file_does_not_close_its_mismatch(watch, turns, store_root, loses_store):
    falsify(turns, 4)
    watch.expect(1, "mismatch")
    turn_file(turns, 4).unlink()
    if loses_store:
        shutil.rmtree(store_root)
    assert watch.expect(1, "deletion").counts["turns"]["mismatch"] == 1
    watch.expect(1)


def test_deleting_the_field_does_not_close_its_mismatch(watch, turns):
    falsify(turns, 4)
    watch.expect(1, "mismatch")
    edit(turn_file(turns, 4), "training.objective_loss", DELETE)
    assert watch.visit().code == 1
    watch.expect(1)


def test_an_acknowledgement_does_not_cover_a_further_fault(watch, turns):
    def pay(epoch):
        row = load(turns / "k1.json")["turns"][epoch - 1]
        payee = {"uid": row["uid"], "hotkey": row["hotkey"], "green_epoch": epoch, "still_registered": False}
        edit(turns / "k1.json", "payees", lambda payees: [payee, *payees])

    watch.expect(0)
    pay(1)
    watch.expect(1, "mismatch")
    assert "Acknowledged finding 1" in watch.acknowledge("1").out
    edit(turns / "gate.json", "note", "news")
    assert "every mismatch is acknowledged" in watch.expect(0).report["scope"]
    assert "acknowledged" in watch.page("index").text
    assert watch.page("index").text.startswith("mismatch")
    pay(2)
    watch.expect(1, "mismatch")


def test_a_row_that_changes_audits_its_step_again(watch, turns):
    watch.expect(0)
    edit(turns / "gate.json", "entries.1.commitment", other_hex)
    assert watch.visit().audited == {"steps/turn-2": "mismatch"}


def test_rows_that_drop_out_of_an_index_are_no_news_for_their_steps(watch, turns, audits):
    watch.expect(0)
    audits.clear()
    edit(turns / "k1/turns/index.json", "turns", lambda rows: rows[4:])
    assert watch.expect(0).counts == {"turns": {"passed": 8}}
    assert audits == []


@pytest.mark.parametrize("path, value", [("training.trajectories", DELETE), ("training", "x")])
def test_a_step_that_lacks_a_field_or_is_malformed_is_not_counted_apart(watch, turns, path, value):
    honest = turn_file(turns, 3).read_bytes()
    edit(turn_file(turns, 3), path, value)
    assert watch.expect(3, "undecided").counts["turns"]["undecided"] == 1
    watch.expect(3)
    turn_file(turns, 3).write_bytes(honest)
    watch.expect(3, "edit")
    watch.expect(0)


def test_a_red_that_is_paid_has_not_earned_its_excuse(cli, site, tmp_path):
    watch = Watch(cli, tmp_path, site, "--depth", "documents")
    edit(site / "k1.json", "payees.0.green_epoch", 5)
    visited = watch.visit()
    assert "withheld" not in visited.counts["turns"]
    assert visited.code


def test_a_reveal_that_never_comes_is_a_finding_after_three_days(watch, turns, wait_days):
    for epoch in (3, 6):
        (turns / f"gate/reveal/{epoch}.json").unlink()
    assert watch.expect(0).counts["turns"]["awaited"] == 2
    wait_days(4)
    visited = watch.expect(3, "undecided")
    assert visited.announced[0]["subjects"] == ["steps/turn-6"]
    # Turn 3 was old when the watch began.
    assert visited.counts["turns"] == {"passed": 6, "awaited": 1, "unobtainable": 1}


@pytest.mark.parametrize("is_served", [False, True])
def test_weights_that_come_later_are_audited_then(cli, turns, serve, tmp_path, is_served):
    watch = Watch(cli, tmp_path, serve(turns).url if is_served else turns)
    head = turns / "checkpoints" / load(turn_file(turns, 1))["training"]["input_checkpoint"]
    aside = head.rename(tmp_path / "aside")
    assert watch.expect(0).counts["turns"]["unobtainable"] == 3
    aside.rename(head)
    assert watch.expect(0).counts == {"turns": {"passed": 8}}


def test_an_adapter_whose_link_was_dead_is_audited_once_it_answers(cli, rounds_site, serve, tmp_path):
    server = serve(rounds_site)
    watch = Watch(cli, tmp_path, server.url)
    dead = load(rounds_site / "public/read_links.json")["chain_loras"][-1]["files"]
    names = {file["url"].partition("?")[0] for file in dead if file["name"].endswith("safetensors")}
    server.fault = lambda request: request.name in names and request.reply(404)
    assert watch.expect(0).audited["steps/round-r000004"] == "unobtainable"
    server.fault = lambda request: False
    assert watch.expect(0).audited == {"steps/round-r000004": "passed"}


def test_what_is_unsettled_is_tried_again_in_time_and_keeps_its_page(watch, turns, audits, wait_days, monkeypatch):
    falsify(turns, 1)
    watch.expect(1, "mismatch")
    pages = watch.step_files()
    audits.clear()
    watch.expect(1)
    assert audits == []
    wait_days(1)
    watch.expect(1)
    assert audits == ["turn 1"]
    monkeypatch.setattr(schedule, "__version__", "a later release")
    watch.expect(1)
    assert (audits, watch.step_files()) == (["turn 1"] * 2, pages)


def test_a_deeper_run_audits_again_and_a_shallower_one_does_not(watch, store_root):
    watch.expect(0, flags=("--depth", "documents"))
    assert not (store_root / "bundles").exists()
    assert len(watch.expect(0).audited) == 8
    assert len(list((store_root / "bundles").iterdir())) == 4
    assert watch.expect(0, flags=("--depth", "documents")).audited == {}


def test_a_new_authority_or_requirement_audits_again(watch):
    watch.expect(0)
    assert watch.expect(3, "undecided", flags=("--require", "weights.agreement")).counts == {"turns": {"undecided": 8}}
    watch.expect(0)
    assert watch.visit("--authority", "ab" * 32).code == 1


def test_a_page_that_was_removed_is_written_again(watch):
    watch.expect(0)
    (watch.out / "steps/turn-2.html").unlink()
    assert watch.expect(0).audited == {"steps/turn-2": "passed"}


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text('{"entries": [')])
def test_an_index_that_is_gone_or_malformed_is_one_finding(watch, turns, damage):
    watch.expect(0)
    raw = (turns / "gate.json").read_bytes()
    damage(turns / "gate.json")
    watch.expect(2, "unreadable")
    watch.expect(2)
    (turns / "gate.json").write_bytes(raw)
    watch.expect(0)


def test_an_outage_in_the_middle_of_a_visit_is_one_finding_and_loses_nothing(remote, server, audits):
    server.fault = lambda request: len(audits) >= 3 and request.reply(503)
    visited = remote.expect(2, "outage")
    assert visited.counts == {"turns": {"passed": 2, "queued": 6}}
    server.fault = lambda request: False
    assert len(remote.expect(0).audited) == 6


@pytest.mark.parametrize("manifest", [{"schema": 3, "training": {}}, [], {"hello": 1}])
def test_a_manifest_that_we_do_not_know_is_never_a_pass_and_records_are_still_compared(watch, turns, manifest):
    watch.expect(0)
    (turns / "mining.json").write_text(json.dumps(manifest))
    watch.expect(2, "unknown-protocol")
    watch.acknowledge()
    watch.expect(2)
    turn_file(turns, 1).unlink()
    watch.expect(2, "deletion")


def test_a_source_that_was_never_read_can_be_corrected(cli, turns, tmp_path):
    Watch(cli, tmp_path, tmp_path / "mistyped").expect(2, "outage")
    Watch(cli, tmp_path, turns).expect(0)
    cli(*Watch(cli, tmp_path, tmp_path).arguments("--once")).assert_refused("watches file:", "--out")


def test_a_round_may_be_written_again_only_while_it_is_new_and_keeps_its_outcome(rounds, rounds_site):
    rounds.expect(0)
    edit(lora_round_file(rounds_site, 6), "note", "late")
    rounds.expect(0)
    edit(lora_round_file(rounds_site, 2), "note", "late")
    rounds.expect(3, "edit")
    edit(lora_round_file(rounds_site, 6), "round_seed", "0" * 64)
    assert "edit" in rounds.visit().kinds


def test_a_round_may_be_taken_down_only_once_it_is_old(rounds, rounds_site, monkeypatch):
    monkeypatch.setattr("replay.publishers.affine_lora.watching.KEPT_ROUNDS", 7)
    rounds.expect(0)
    shutil.rmtree(lora_round_file(rounds_site, 1).parent)
    rounds.expect(0)
    lora_round_file(rounds_site, 2).unlink()
    rounds.expect(3, "deletion")


def test_files_that_disagree_just_after_a_close_are_given_time(rounds, rounds_site, monkeypatch):
    closed_at = load(rounds_site / "mining.json")["history"][-1]["closed_at"]
    monkeypatch.setattr(time, "time", lambda: closed_at + 30)
    file = lora_round_file(rounds_site, 5)
    whole, waits = file.read_bytes(), []
    edit(file, "entries.0.delta", plus(0.1))
    monkeypatch.setattr(auditing.time, "sleep", lambda seconds: waits.append(seconds) or file.write_bytes(whole))
    rounds.expect(0)
    assert waits == [90]


def test_a_doubt_on_the_ledger_waits_while_the_head_is_moving(rounds, rounds_site):
    edit(rounds_site / "public/head_chain.json", "head_version_id", other_hex)
    edit(rounds_site / "mining.json", "phase", "APPLY")
    rounds.expect(0)
    edit(rounds_site / "mining.json", "phase", "IDLE")
    assert rounds.expect(3, "undecided").announced[0]["subjects"] == ["history/round-ledger"]


def test_a_fault_of_ours_in_one_audit_stops_no_other_and_is_no_pass(watch, monkeypatch, cli):
    def failing(step, *rest):
        if step.subject == "turn 5":
            raise ZeroDivisionError("ours")
        return audit.audit_step(step, *rest)

    with monkeypatch.context() as patch:
        patch.setattr("replay.watch.track.audit_step", failing)
        ran = cli(*watch.arguments("--once", "--json"))
    assert (ran.code, ran.report["watch"]["counts"]) == (2, {"turns": {"passed": 7, "undecided": 1}})
    assert watch.expect(0).audited == {"steps/turn-5": "passed"}


@pytest.mark.parametrize("command", ["exit 7", "sleep 30"])
def test_a_finding_waits_for_a_command_that_takes_it(watch, turns, cli, monkeypatch, command):
    monkeypatch.setattr(announce, "COMMAND_SECONDS", 0.3)
    watch.expect(0)
    turn_file(turns, 1).unlink()
    ran = cli(*watch.arguments("--once", "--on-finding", command))
    assert (ran.code, "error: --on-finding" in ran.err) == (2, True)
    monkeypatch.setattr(announce, "COMMAND_SECONDS", 60)
    watch.expect(0, "deletion")
    watch.expect(0)


def test_a_watch_that_runs_on_outlives_an_outage_and_prints_only_news(remote, server, turns, cli, monkeypatch):
    def fail():
        server.fault = lambda request: request.reply(503)

    def mend():
        server.fault = lambda request: False

    def stop():
        raise KeyboardInterrupt

    events = iter([lambda: None, fail, lambda: None, mend, lambda: falsify(turns, 2), lambda: None, stop])
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: next(events)() if seconds == 77 else sleep(seconds))
    ran = cli(*remote.arguments("--interval", "77", "--json"))
    assert ran.code == 130
    assert [json.loads(line)["watch"]["exit_code"] for line in ran.out.splitlines()] == [0, 2, 0, 1]
    assert [each["kind"] for each in remote.received()] == ["outage", "edit", "mismatch"]


def test_a_long_backlog_is_broken_off_and_taken_up_at_once(watch, cli, monkeypatch, audits):
    monkeypatch.setattr(desk.Desk, "is_out_of_time", property(lambda self: len(self.audited) >= 3))

    def stop(seconds):
        raise KeyboardInterrupt

    monkeypatch.setattr(time, "sleep", stop)
    ran = cli(*watch.arguments("--json"))
    assert [len(json.loads(line)["watch"]["audited"]) for line in ran.out.splitlines()] == [3, 3, 2]
    assert audits == [f"turn {epoch}" for epoch in range(8, 0, -1)]


def test_wrong_usage_is_one_line_and_overwrites_nothing(watch, cli, turns):
    def refused(*flags):
        return cli(*watch.arguments("--once", *flags)).assert_refused

    refused("--depth", "deep")("--depth")
    refused("--interval", "0")("--interval")
    refused("--authority", "zz")("--authority")
    watch.acknowledge().assert_refused("watch.json", "--out")
    assert not watch.out.exists()
    refused("--out", turns / "mining.json")("not a folder")
    watch.out.mkdir()
    (watch.out / "index.html").write_text("mine")
    refused()("index.html", "--out")
    (watch.out / "index.html").rename(watch.out / "CNAME")
    watch.expect(0)
    assert (watch.out / "CNAME").read_text() == "mine"
    watch.acknowledge("4").assert_refused("no finding '4'")
    with locked(watch.out / LOCK_NAME):
        refused()("another `replay watch`")
    edit(watch.out / "watch.json", "version", 2)
    refused()("watch.json", "upgrade")
    (watch.out / "watch.json").write_text('{"format": "grpo-replay-watch", "ver')
    refused()("watch.json", "damaged")
