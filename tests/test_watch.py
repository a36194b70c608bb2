"""`replay watch`: what is due, what is a finding, and what each does to the exit code."""

import json
import shlex
import shutil
import time
from dataclasses import replace

import pytest

from replay.audit import audit
from replay.sources.site import Site
from replay.store.files import locked
from replay.store.store import Store
from replay.watch import announce, auditing, desk, rota, schedule
from replay.watch.visit import LOCK_NAME
from simulator import histories, lies
from simulator.publisher import LIVELY, start
from simulator.rounds import histories as round_histories
from simulator.rounds.histories import PLAIN
from simulator.rounds.lies import LIES
from simulator.rounds.plans import Plan, entrants
from simulator.rounds.run import Run
from simulator.wire import hashed
from tests.helpers import DELETE, edit, load, lora_round_file, other_hex, plus, turn_file
from tests.watching import ATOM, Watch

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
    monkeypatch.setattr(rota, "FILES_A_VISIT", 2)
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
    monkeypatch.setattr(rota, "OVERDUE_A_VISIT", 6)
    wait_days(1)
    today = asked()
    wait_days(1)
    assert len(today) < len(today | asked()) == 8


def test_one_edit_brings_all_records_to_be_compared_and_many_share_a_finding(remote, turns, monkeypatch):
    monkeypatch.setattr(rota, "FILES_A_VISIT", 0)
    remote.expect(0)
    for epoch in (1, 2, 4, 5, 8):
        turn_file(turns, epoch).unlink()
    (finding,) = remote.expect(3, "deletion").announced
    assert (finding["title"], len(finding["details"])) == ("5 turns: 5 audited records were deleted", 5)


def test_an_edit_that_the_ledger_comes_upon_is_found_on_that_visit(remote, turns, monkeypatch):
    monkeypatch.setattr(rota, "FILES_A_VISIT", 0)
    remote.expect(0)
    edit(turn_file(turns, 3), "decision.decided_at", 1)
    remote.expect(0)
    edit(turns / "gate.json", "note", "news")
    assert remote.expect(3, "edit").announced[0]["subjects"] == ["steps/turn-3"]


@pytest.mark.parametrize("is_large", [False, True])
def test_a_batch_that_is_replaced_or_deleted_is_found(remote, turns, monkeypatch, is_large):
    remote.expect(0)
    if is_large:
        monkeypatch.setattr(rota, "BYTES_A_VISIT", 1)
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


def test_a_record_that_never_answers_holds_up_no_other(remote, server, turns):
    remote.expect(0)
    server.fault = lambda request: request.name == "/k1/turns/1/turn.json" and request.reply(500)
    remote.expect(2, "unreadable")
    remote.acknowledge()
    assert "some files cannot be read" in remote.expect(0).report["scope"]
    assert remote.page("index").text.startswith("incomplete")
    turn_file(turns, 4).unlink()
    remote.expect(3, "deletion")


@pytest.mark.parametrize("part", ["/docs/", "/turn.json"])
def test_a_refusal_is_no_deletion_and_the_record_is_still_watched(remote, server, turns, part):
    remote.expect(0)
    server.fault = lambda request: part in request.name and request.reply(403)
    remote.expect(2, "unreadable")
    server.fault = lambda request: False
    next(path for path in turns.glob("k1/turns/2/**/*.json") if part in str(path)).unlink()
    remote.expect(3, "deletion")


def test_a_site_that_refuses_its_turns_is_not_merely_late(remote, server):
    server.fault = lambda request: request.name.endswith("turn.json") and request.reply(403)
    assert remote.expect(2, "unreadable").counts == {"turns": {"undecided": 5, "awaited": 3}}


def test_a_manifest_alone_is_no_pass(watch, turns):
    for name in ("gate.json", "k1.json", "gate/index.json", "k1/turns/index.json"):
        (turns / name).unlink()
    watch.expect(2, "unreadable")


def test_a_step_loses_its_pass_and_its_page_when_its_file_is_spoilt(watch, turns):
    watch.expect(0)
    (turns / "gate/index.json").unlink()
    edit(turn_file(turns, 3), "training", "x")
    assert watch.expect(2, "edit", "undecided", "unreadable").counts == {"turns": {"passed": 7, "undecided": 1}}
    assert load(watch.out / "steps/turn-3.json")["verdict"] == "inconclusive"


def test_a_shallower_run_leaves_a_deeper_mismatch(cli, tmp_path, wait_days):
    run = start(tmp_path / "run", "llama")
    run.publish(1, run.trainer(LIVELY, sizes=(4,)), lie=lies.planted("down_proj"))
    watch = Watch(cli, tmp_path, run.site)
    watch.expect(1, "mismatch")
    pages = watch.step_files()
    edit(run.site / "gate.json", "note", "news")
    wait_days(1)
    watch.expect(1, flags=("--depth", "documents"))
    assert watch.step_files() == pages
    edit(turn_file(run.site, 1), "decision.decided_at", 1)
    assert watch.expect(1, "edit", flags=("--depth", "documents")).counts == {"turns": {"mismatch": 1}}


def test_a_depth_is_not_claimed_for_steps_that_have_not_reached_it(watch, monkeypatch):
    watch.expect(0, flags=("--depth", "documents"))
    monkeypatch.setattr(desk.Desk, "is_out_of_time", property(lambda self: len(self.audited) >= 3))
    assert watch.expect(0).counts == {"turns": {"passed": 3, "queued": 5}}
    assert "3 of 8 steps passed at depth weights" in watch.page("index").text


def test_dropping_a_lying_row_does_not_close_its_mismatch(watch, turns, store_root):
    edit(turns / "gate.json", "entries.1.commitment", other_hex)
    watch.visit()
    edit(turns / "gate.json", "entries.1", DELETE)
    shutil.rmtree(store_root)
    assert watch.visit().counts["turns"]["mismatch"] == 1


def test_leaving_a_misgraded_reply_out_of_its_list_is_an_edit_and_closes_nothing(cli, tmp_path):
    run = Run(tmp_path / "run")
    for plan in (*PLAIN[:3], replace(PLAIN[3], lie=LIES["reply-misgraded"])):
        run.publish(plan)
    watch = Watch(cli, tmp_path, run.site)
    watch.expect(1, "mismatch")
    file = run.site / "public/rollouts/gate/r000004/meta.json"
    (head,) = [each for each in load(file)["files"] if each["role"] == "head"]
    sums = {"rows": head["rows"], "bytes": head["bytes"], "sha256": hashed(json.dumps({head["key"]: head["sha256"]}))}
    file.write_text(json.dumps(load(file) | sums | {"files": [head]}))
    visited = watch.expect(1, "edit")
    assert "after a mismatch was found there (finding 1)" in visited.announced[0]["title"]
    assert load(watch.out / "steps/round-r000004.json")["verdict"] == "consistent"
    assert visited.counts["rounds"]["mismatch"] == 1


def test_a_rewritten_outcome_is_an_edit_even_if_the_store_is_lost(rounds, rounds_site, store_root):
    rounds.expect(0)
    shutil.rmtree(store_root)
    edit(lora_round_file(rounds_site, 6), "round_seed", "0" * 64)
    assert "edit" in rounds.visit().kinds


def test_naming_a_far_round_does_not_make_the_others_old(rounds, rounds_site):
    rounds.expect(0)
    edit(rounds_site / "public/pull_index.json", "files", lambda files: [*files, "public/rounds/r000900/round.json"])
    lora_round_file(rounds_site, 3).unlink()
    assert "deletion" in rounds.visit().kinds + rounds.visit().kinds


def test_a_doubt_on_the_ledger_that_is_gone_by_the_next_visit_is_never_announced(rounds, rounds_site):
    chain = rounds_site / "public/head_chain.json"
    whole = chain.read_bytes()
    edit(chain, "head_version_id", other_hex)
    rounds.expect(3)
    chain.write_bytes(whole)
    rounds.expect(0)


def test_a_wrong_payee_is_announced_once_although_the_list_moves(cli, tmp_path):
    watch = Watch(cli, tmp_path, tmp_path / "run/site", "--depth", "documents")
    run = round_histories.plain(tmp_path / "run", "wrong-payout")
    watch.expect(1, "mismatch")
    watch.acknowledge()
    listed = load(run.site / "mining.json")["paid_kings"]
    for fate in ("wins", "weak"):
        run.publish(Plan(entrants(fate, "weak"), lie=LIES["wrong-payout"]))
        watch.expect(0)
    assert load(run.site / "mining.json")["paid_kings"] != listed


def test_a_deletion_is_dated_by_the_source_and_not_by_the_stores_copy(cli, rounds_site, serve, tmp_path, wait_days):
    url = serve(rounds_site).url
    first = Watch(cli, tmp_path / "first", url, "--depth", "documents").expect(0)
    (rounds_site / "public/rounds/r000001/batch.json").unlink()
    wait_days(5)
    later = Watch(cli, tmp_path, url, "--depth", "documents")
    (finding,) = later.visit().announced + later.visit().announced
    assert f" at {first.report['watch']['visited_at'][:10]}" in finding["details"][0]


def test_a_finding_can_be_reproduced_from_the_store_after_the_site_has_changed(remote, turns, cli, wait_days):
    honest = falsify(turns, 4)
    (mismatch,) = remote.expect(1, "mismatch").announced
    wait_days(1)
    turn_file(turns, 4).write_bytes(honest)
    (edited,) = remote.expect(3, "edit").announced
    assert cli(*shlex.split(mismatch["command"])[1:]).code == 0
    for finding in (mismatch, edited):
        assert cli(*shlex.split(finding["archived_command"])[1:]).code == 1
    assert remote.feed()[0].findtext(f"{ATOM}summary").startswith("No longer holds")


def test_quiet_prints_only_what_needs_attention(watch, turns, cli):
    ran = cli(*watch.arguments("--once", "--quiet"))
    assert (ran.code, ran.out, ran.err) == (0, "", "")
    turn_file(turns, 1).unlink()
    assert "deleted" in cli(*watch.arguments("--once", "--quiet")).out


def test_the_turns_key_is_the_last_one_archived_however_many_manifests_of_rounds_follow(
    cli, turns, server, rounds_site
):
    archive = Site(server.url, Store())
    last, of_rounds = load(turns / "mining.json"), load(rounds_site / "mining.json")
    manifests = [last | {"authority": "ab" * 32}, last, *(of_rounds | {"generated_at": each} for each in range(70))]
    for manifest in manifests:
        (turns / "mining.json").write_text(json.dumps(manifest))
        archive.fetch("/mining.json", 10**7, rolling=True)
    report = cli("turn", 8, "--source", server.url, "--depth", "documents", "--json").report
    assert (report["verdict"], report["source"]["authority"]) == ("consistent", last["authority"])


def test_rounds_that_could_not_be_fetched_still_make_the_old_ones_expire(cli, serve, tmp_path, monkeypatch):
    monkeypatch.setattr("replay.publishers.affine_lora.watching.KEPT_ROUNDS", 4)
    run = Run(tmp_path / "run")
    server = serve(run.site)
    watch = Watch(cli, tmp_path, server.url, "--depth", "documents")
    for _ in range(2):
        run.publish(Plan(entrants("weak"), replies=False))
    watch.expect(0)
    for _ in range(2):
        run.publish(Plan(entrants("weak"), replies=False))
    lora_round_file(run.site, 1).unlink()
    server.fault = lambda request: request.name.endswith(("3/round.json", "4/round.json")) and request.reply(500)
    watch.expect(2, "unreadable")
    server.fault = lambda request: False
    assert watch.expect(0).counts == {"rounds": {"passed": 4}}


def test_a_step_that_is_gone_does_not_pass_at_a_depth_that_it_never_had(watch, turns, store_root):
    watch.expect(0, flags=("--depth", "documents"))
    turn_file(turns, 1).unlink()
    shutil.rmtree(store_root)
    assert watch.expect(3, "deletion").counts == {"turns": {"passed": 7, "unobtainable": 1}}


def test_an_acknowledged_doubt_covers_no_other(rounds, rounds_site):
    edit(rounds_site / "public/head_chain.json", "head_version_id", other_hex)
    rounds.expect(3)
    rounds.expect(3, "undecided")
    rounds.acknowledge()
    rounds.expect(0)
    edit(rounds_site / "mining.json", "kings", "x")
    rounds.expect(3, "undecided")


def test_a_file_that_fails_again_is_announced_again(remote, server):
    remote.expect(0)
    failing = {"/k1/turns/1/turn.json", "/k1/turns/2/turn.json"}
    server.fault = lambda request: request.name in failing and request.reply(403)
    remote.expect(2, "unreadable")
    remote.acknowledge()
    failing.remove("/k1/turns/2/turn.json")
    remote.expect(0)
    failing.add("/k1/turns/2/turn.json")
    remote.expect(2, "unreadable")


def test_a_corrected_record_closes_its_mismatch_although_its_row_has_dropped_out(watch, turns):
    honest = falsify(turns, 1)
    watch.expect(1, "mismatch")
    edit(turns / "k1.json", "turns", lambda rows: rows[1:])
    turn_file(turns, 1).write_bytes(honest)
    assert watch.expect(3, "edit").counts == {"turns": {"passed": 8}}


def test_corrected_pay_closes_its_mismatch_although_the_oldest_rounds_are_gone(rounds, rounds_site, monkeypatch):
    monkeypatch.setattr("replay.publishers.affine_lora.ledger.audit.KEPT_ROUNDS", 4)
    manifest = rounds_site / "mining.json"
    for number in (1, 2):
        shutil.rmtree(lora_round_file(rounds_site, number).parent)
    edit(manifest, "history", lambda rows: rows[2:])
    edit(rounds_site / "public/pull_index.json", "files", [])
    assert "the ledger of rounds could not be checked in full" in rounds.expect(0).report["scope"]
    honest = manifest.read_bytes()
    edit(manifest, "paid_kings.0.uid", 77)
    rounds.expect(1, "mismatch")
    edit(manifest, "paid_kings.0.uid", 78)
    rounds.expect(1, "mismatch")
    manifest.write_bytes(honest)
    rounds.expect(0)


def test_a_moving_head_excuses_no_malformed_round(rounds, rounds_site):
    edit(rounds_site / "mining.json", "phase", "APPLY")
    edit(lora_round_file(rounds_site, 5), "entries", "x")
    assert "undecided" in rounds.visit().kinds


@pytest.mark.parametrize("old, new", [("{", '{"promoted": true, '), ('"promoted": false', '"promoted": 0')])
def test_an_edit_that_python_would_not_see_is_an_edit(watch, turns, old, new):
    watch.expect(0)
    file = turn_file(turns, 2)
    file.write_text(file.read_text().replace(old, new, 1))
    watch.expect(3, "edit", "undecided")


def test_a_bad_weight_file_is_one_finding_for_the_archive_and_the_steps(remote, turns):
    head = turns / "checkpoints" / load(turn_file(turns, 1))["training"]["input_checkpoint"]
    shard = next(head.glob("*.safetensors"))
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-1] + b"\x55")
    assert remote.expect(1, "mismatch").counts["turns"]["mismatch"] == 3
    # The archive does not look at old steps again, and its passing must not clear them.
    edit(turns / "gate.json", "note", "news")
    assert remote.visit().code == 1
    shard.write_bytes(whole)
    edit(turns / "gate.json", "note", "more news")
    assert remote.expect(0).counts == {"turns": {"passed": 8}}
