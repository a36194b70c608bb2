"""The commands on rounds: ranges, pages, `replay head`, doctor, fixtures, and the shared site's verdicts."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import replay
from replay.audit import disk
from replay.rendering.page import render_page
from replay.store.store import Store
from simulator.models import load_with_transformers
from simulator.rounds import histories
from simulator.wire import folder_hashes
from tests.helpers import DELETE, SAVED_AS, SHARED, edit, load, lora_round_file, needs_shared, writable_copy


def test_the_api_gives_the_commands_report(cli, rounds_site):
    ran = cli("round", "r000001", "--depth", "weights", "--uid", 112, "--source", rounds_site, "--json")
    report = replay.audit_round(1, rounds_site, depth="weights", uid=112)
    assert (ran.code, ran.report) == (0, json.loads(json.dumps(report.to_dict())))
    assert (report.summary[0].startswith("UID 112 lost"), ran.report["gate"]["winner_uid"]) == (True, 111)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["round"], ["ROUND is missing"]),
        (["round", "e12"], ["not a round"]),
        (["round", 7], ["still open"]),
        (["round", 99], ["r000001 to r000006"]),
        (["round", "5..2"], ["backwards"]),
        (["round", "1..2", "--uid", 3], ["for one round"]),
        (["round", "1..2", "--out", "unused"], ["for one round"]),
        (["round", 1, "--updates", 0], ["--updates", "from 1 up"]),
        (["round", 1, "--updates", 1, "--depth", "weights"], ["--updates", "depth full"]),
        (["round", 1, "--updates", 1, "--out", "unused"], ["leave out --updates"]),
        (["round", 2, "--out", "unused"], ["no winner"]),
        (["round", 1, "--device", "cuda:99"], ["sees no cuda:99"]),
        (["round", 1, "--block-hash", "0x12"], ["--block-hash", "64 hex"]),
        (["round", 2, "--adapter", "."], ["no winner"]),
        (["round", 1, "--adapter", "."], ["adapter_config.json is missing"]),
        (["round", 1, "--depth", "weights", "--master", "."], ["partNN"]),
        (["doctor", 1, "--candidate", "."], ["--candidate", "round"]),
        (["verify", "grades", 1, "--head", "."], ["--head", "round"]),
        (["round", 1, "--head", "~nobody-here"], ["home folder"]),
        (["verify", "ledger", "--protocol", "v3"], ["turns or rounds"]),
        (["round", 1, "--head", "."], ["config.json is missing"]),
        (["verify", "gate-reveal", "r000002..r000005"], ["is a range"]),
        (["turn", 1], ["replay round"]),
        (["head", "abc", "--out", "unused"], ["names no one head"]),
    ],
)
def test_wrong_usage_gets_one_line(cli, rounds_site, arguments, words):
    cli(*arguments, "--source", rounds_site).assert_refused(*words)


def test_a_malformed_task_is_named_in_the_users_file_and_only_doubted_on_the_site(cli, rounds_site, tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"id": "a", "problem": "1 + 1", "answer": 2}\n{"id": "b", "answer": "3"}')
    ran = cli("verify", "gate-reveal", 2, "--tasks", tmp_path / "tasks.jsonl", "--source", rounds_site)
    ran.assert_refused("tasks.jsonl", "[2].problem is missing")
    edit(rounds_site / "public/pool/retired_tasks.json", "0.problem", None)
    ran = cli("verify", "gate-reveal", 2, "--source", rounds_site, "--json")
    assert (ran.code, "retired_tasks.json: [0].problem" in ran.check("source.files")["detail"]) == (3, True)


def test_a_site_of_turns_has_no_rounds(cli, site, tmp_path):
    cli("round", "latest", "--source", site).assert_refused("replay turn")
    cli("head", "--out", tmp_path / "out", "--source", site).assert_refused("LoRA protocol")
    cli("verify", "gate-reveal", 1, "--uid", 3, "--source", site).assert_refused("--uid", "turn")
    cli("verify", "grades", 1, "--source", site).assert_refused("--tasks is missing")


def test_an_unknown_protocol_is_named_and_never_archived_as_done(cli, rounds_site, tmp_path):
    (tmp_path / "later").mkdir()
    (tmp_path / "later/mining.json").write_text('{"schema": "sn120-v9"}')
    cli("archive", "--source", tmp_path / "later").assert_refused("sn120-v9", "upgrade")
    edit(rounds_site / "mining.json", "schema", "sn120-v9")
    cli("archive", "--source", rounds_site).assert_refused("mining.json")
    assert cli("verify", "gate-reveal", 2, "--source", rounds_site).code == 3


def test_a_range_takes_the_worst_round_and_since_last_only_new_ones(cli, tmp_path):
    site = histories.plain(tmp_path / "run", "wrong-winner").site
    flags = ("--depth", "documents", "--source", site, "--json")
    ran = cli("round", "2..", *flags)
    assert (ran.code, [each["round"] for each in ran.report["rounds"] if each["verdict"] == "mismatch"]) == (1, [3])
    later = cli("round", "r000004..latest", *flags).report
    assert (later["counts"], [each["winner_uid"] for each in later["rounds"]]) == ({"consistent": 3}, [140, None, None])
    assert ("Round 5: a veto" in later["summary"][1], "--depth weights" in str(later["not_checked"])) == (True, True)
    assert len(cli("round", "--since-last", *flags).report["rounds"]) == 6
    assert cli("round", "--since-last", *flags).report["rounds"] == []


def test_a_range_names_the_rounds_of_which_no_reply_was_regraded(cli, rounds_site):
    shutil.rmtree(rounds_site / "public/rollouts/gate/r000002")
    ran = cli("round", "1..2", "--depth", "weights", "--source", rounds_site, "--json")
    assert (ran.code, ran.report["not_checked"][0].startswith("round 2: no reply could be regraded")) == (0, True)


def test_a_uid_that_is_no_number_is_the_callers_slip(rounds_site):
    with pytest.raises(replay.ReplayError, match="give a whole number"):
        replay.audit_round(1, rounds_site, depth="documents", uid="112")


def test_a_round_that_no_file_lists_is_still_audited(cli, rounds_site):
    (rounds_site / "public/pull_index.json").unlink()
    edit(rounds_site / "mining.json", "history", lambda rows: [rows[1], rows[3]])
    ran = cli("round", "..", "--depth", "documents", "--source", rounds_site, "--json")
    assert [each["round"] for each in ran.report["rounds"]] == [1, 2, 3, 4, 5, 6]


def test_the_page_charts_each_entry_and_keeps_published_text_as_text(cli, rounds_site, tmp_path):
    edit(lora_round_file(rounds_site, 6), "note", "<script>alert(1)</script>")
    cli("round", 6, "--source", rounds_site, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert ("<script>" in page, "&lt;script&gt;" in page) == (False, True)
    assert render_page(replay.verify_gate("r000001", rounds_site)).count("<circle") == 3


@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_files_as_people_save_them_give_the_same_verdict(cli, tmp_path, saved_as):
    kept = []
    run = histories.old_gates(
        tmp_path / "run", after_round=lambda run: kept.append((run.site / "mining.json").read_text())
    )
    (tmp_path / "saved.json").write_bytes(SAVED_AS[saved_as](kept[0]))
    file = lora_round_file(run.site, 1)
    file.write_bytes(SAVED_AS[saved_as](file.read_text()))
    assert cli("verify", "gate-reveal", file).code == 3
    assert cli("verify", "gate-reveal", file, "--params", tmp_path / "saved.json").code == 0


def test_a_head_is_rebuilt_as_the_publisher_folded_it(cli, rounds_run, rounds_site, tmp_path):
    chain = load(rounds_site / "public/head_chain.json")
    versions = {
        "latest": "r000004",
        "genesis": "genesis",
        "2": "r000001",
        chain["steps"][1]["version_id"][:10]: "r000003",
        chain["steps"][1]["stacked_version_id"]: "r000003",
    }
    for version, round_id in versions.items():
        assert cli("head", version, "--out", tmp_path / version, "--source", rounds_site).code == 0
        assert folder_hashes(tmp_path / version) == folder_hashes(rounds_run.head_folder(round_id))
    model, _ = load_with_transformers(tmp_path / "latest", torch.float32)
    assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all()
    cli("head", "--out", tmp_path / "latest", "--source", rounds_site).assert_refused("already holds files")


def test_a_head_that_does_not_rebuild_is_not_written(cli, tmp_path):
    site = histories.plain(tmp_path / "run", "fold-edited").site
    ran = cli("head", "--out", tmp_path / "out", "--source", site, "--json")
    assert (ran.code, list((tmp_path / "out").glob("*"))) == (1, [])
    assert "model-00002" in ran.check("head.rebuilt")["detail"]


def test_a_head_is_written_though_its_master_is_cut_otherwise_than_we_expect(cli, rounds_run, rounds_site, tmp_path):
    edit(rounds_site / "public/head_chain.json", "recipe.master_part_bytes", 64000)
    assert cli("head", "--out", tmp_path / "out", "--source", rounds_site).code == 0
    assert folder_hashes(tmp_path / "out") == folder_hashes(rounds_run.head_folder("r000004"))
    assert replay.audit_round(4, rounds_site, depth="weights").verdict == "inconclusive"


def test_a_step_that_lost_its_adapter_accuses_no_fold(cli, rounds_site, tmp_path):
    edit(rounds_site / "public/head_chain.json", "steps.0.loras", [])
    cli("head", "--out", tmp_path / "out", "--source", rounds_site).assert_refused("steps[0].loras is empty")
    assert replay.audit_round(1, rounds_site, depth="weights").verdict == "inconclusive"


def test_the_users_own_weights_stand_in_for_dead_links(cli, rounds_run, rounds_site, tmp_path):
    shutil.rmtree(rounds_site / "signed")
    cli("head", "--out", tmp_path / "out", "--source", rounds_site).assert_refused("cannot be")
    own = {"head": rounds_run.head_folder("r000001"), "adapter": rounds_run.adapter_folder("r000003")}
    report = replay.audit_round(3, rounds_site, depth="weights", master=rounds_run.master_folder("r000001"), **own)
    assert (report.verdict, report.check("fold.weights").status) == ("consistent", "pass")
    for wrong in ({"master": rounds_run.master_folder("r000004")}, {"adapter": rounds_run.adapter_folder("r000001")}):
        with pytest.raises(replay.ReplayError, match="give the"):
            replay.audit_round(3, rounds_site, depth="weights", **own | wrong)


def test_doctor_counts_the_download_before_any_is_spent(cli, rounds_site, serve):
    server = serve(rounds_site)
    ran = cli("doctor", 3, "--source", server.url, "--json")
    links = load(rounds_site / "public/read_links.json")
    wanted = sum(each["bytes"] for each in (links["checkpoints"][0]["master"], *links["chain_loras"][:2]))
    assert (ran.code, ran.report["doctor"]["download_bytes"], ran.report["doctor"]["seconds"] > 0) == (0, wanted, True)
    fetched = [each for each in server.requests if each.name.startswith("/signed/") and not each.is_probe]
    assert len(fetched) == len(["config.json", "tokenizer.json"])
    (rounds_site / "public/read_links.json").unlink()
    assert cli("doctor", 3, "--source", rounds_site, "--json").check("doctor.fold")["undecided"]


def test_too_little_disk_is_said_before_the_download(cli, rounds_site, serve, monkeypatch):
    monkeypatch.setattr("replay.audit.disk.free_disk", lambda _: 1000)
    url = serve(rounds_site).url
    cli("round", 1, "--depth", "weights", "--source", url).assert_refused("REPLAY_CACHE")
    assert cli("doctor", 1, "--source", url, "--json").check("doctor.disk")["undecided"]


@pytest.mark.parametrize(("area", "is_short"), [("partial", False), ("scratch", True)])
def test_a_download_counts_only_a_stopped_download_as_free(store_root, monkeypatch, area, is_short):
    monkeypatch.setattr(disk, "free_disk", lambda _: 100)
    (store_root / area).mkdir(parents=True)
    (store_root / area / "left").write_bytes(bytes(50))
    shortfall = disk.disk_shortfall(disk.Disk(download=120), Store(store_root), None)
    assert shortfall.endswith("set REPLAY_CACHE to a larger one") if is_short else shortfall is None


def test_a_fixture_pins_a_round_and_names_the_stage_that_changes(cli, rounds_site, serve, tmp_path):
    folder = tmp_path / "fixture"
    edit(lora_round_file(rounds_site, 4), "rollouts_meta", "https://bucket.invalid/meta.json?X-Amz-Signature=secret")
    assert json.loads(cli("fixture", "record", 4, folder, "--source", serve(rounds_site).url, "--json").out) == {
        "fixture": str(folder),
        "round": "r000004",
        "verdict": "consistent",
    }
    assert cli("fixture", "check", folder, "--junit", tmp_path / "junit.xml").code == 0
    assert 'name="fold"' in (tmp_path / "junit.xml").read_text()
    assert not [path for path in folder.rglob("*.json") if b"X-Amz" in path.read_bytes()]

    def first_diverged():
        ran = cli("fixture", "check", folder, "--json")
        return ran.code, ran.report["fixtures"][0]["first_diverged"]

    edit(folder / "fixture.json", "expected.fold.heads.0.files.*", "0" * 64)
    assert first_diverged() == (1, "fold")
    edit(lora_round_file(folder / "site", 4), "entries.0.z", 9.0)
    assert first_diverged() == (1, "gate")
    edit(folder / "fixture.json", "round", DELETE)
    assert cli("fixture", "check", folder).code == 2


@pytest.mark.parametrize(("lost", "words"), [("public/rollouts", "0 of its 360"), ("checkpoints", "cannot be had")])
def test_a_fixture_that_lost_files_is_neither_passed_nor_updated(cli, tmp_path, lost, words):
    folder = writable_copy(Path(__file__).parents[1] / "fixtures/round", tmp_path / "fixture")
    recorded = (folder / "fixture.json").read_bytes()
    shutil.rmtree(folder / "site" / lost)
    for flags in ([], ["--update"]):
        ran = cli("fixture", "check", folder, "--json", *flags)
        assert (ran.code, words in ran.report["fixtures"][0]["error"]) == (2, True)
    assert (folder / "fixture.json").read_bytes() == recorded


def test_a_head_that_cannot_be_rebuilt_names_the_file_at_fault(cli, rounds_site, tmp_path):
    def refusal():
        ran = cli("head", "--out", tmp_path / "head", "--source", rounds_site)
        assert ran.code != 0
        return " ".join((ran.out + ran.err).split())

    links = rounds_site / "public/read_links.json"
    stated = load(links)
    for holder in (stated, *stated.get("checkpoints", ())):
        for kind in filter(holder.get, ("base", "master")):
            (rounds_site / holder[kind]["files"][-1]["url"].partition("?")[0].lstrip("/")).unlink(missing_ok=True)
    assert "the master of head" in refusal()
    links.write_bytes(links.read_bytes()[:100])
    assert "read_links.json: not valid JSON" in refusal()


def test_params_that_a_formatter_respelled_are_named_as_the_cause(cli, rounds_site):
    manifest = rounds_site / "mining.json"
    manifest.write_text(re.sub(r"(?<=\d)\.0\b", "", manifest.read_text()))
    ran = cli("verify", "gate-reveal", 4, "--source", rounds_site, "--json")
    assert (ran.code, "lacks its own hash" in ran.check("gate.decision")["detail"]) == (3, True)


def test_a_round_whose_weights_are_gone_is_no_fixture(cli, rounds_site, tmp_path):
    shutil.rmtree(rounds_site / "signed")
    cli("fixture", "record", 4, tmp_path / "fixture", "--source", rounds_site).assert_refused("cannot be")
    assert not (tmp_path / "fixture").exists()


SHARED_VERDICTS = {
    None: {},
    "fold-edited": {5: "mismatch"},
    "row-dropped": {2: "mismatch"},
    "other-batch": {4: "mismatch"},
    "draw-rigged": {4: "mismatch"},
    "wrong-winner": {4: "mismatch"},
    "reply-misgraded": {5: "mismatch"},
    "wrong-payout": {"ledger": "mismatch"},
    "honest-deferred": {2: "inconclusive"},
    "honest-revert": {5: "inconclusive"},
}


@needs_shared
@pytest.mark.parametrize(
    ("overlay", "way"),
    [
        *((overlay, "folder") for overlay in SHARED_VERDICTS),
        *(
            ("fold-edited", "http"),
            ("honest-revert", "http"),
            ("reply-misgraded", "export"),
            ("honest-deferred", "export"),
        ),
    ],
)
def test_the_shared_site_gets_its_verdicts(cli, serve, tmp_path, monkeypatch, overlay, way):
    source = writable_copy(SHARED / "sites/v2", tmp_path / "site")
    if overlay:
        writable_copy(SHARED / "sites/tampered-v2" / overlay, source)
    if way == "http":
        source = serve(source).url
    if way == "export":
        assert cli("archive", "--source", source, "--export", tmp_path / "export").code == 0
        monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / "another store"))
        source = tmp_path / "export"
    rounds = cli("round", "..", "--source", source, "--json").report["rounds"]
    found = {each["round"]: each["verdict"] for each in rounds}
    found["ledger"] = cli("verify", "ledger", "--source", source, "--json").report["verdict"]
    expected = dict.fromkeys([*range(2, 8), "ledger"], "consistent") | {1: "inconclusive"}
    assert found == expected | SHARED_VERDICTS[overlay]
    if overlay == "row-dropped":
        assert [each["row"] for each in cli("round", 2, "--source", source, "--json").report["suspects"]] == [9]
    if overlay is None:
        assert cli("round", 2, "--source", source, "--json").report["weights"]["update_cosine"] >= 0.9999
