"""Keeping rounds: the archive, exports, expiring links, and the change of protocol."""

import gzip
import shutil
import threading

import pytest

import replay
from replay.archive.audit import Archiver
from replay.progress import Progress
from replay.publishers.affine_lora.protocol import Rounds
from replay.publishers.source import SiteChoice
from replay.sources.http import Http
from replay.store.store import Store
from simulator.rounds import histories
from simulator.rounds.run import Run
from simulator.wire import folder_hashes, named
from tests.helpers import DELETE, edit, failed, load, lora_round_file, undecided
from tests.round_edits import WON, take_down


def verdicts(source, rounds, **options):
    return [replay.audit_round(number, source, depth="weights", **options).verdict for number in rounds]


def stored_masters(run):
    masters = {
        each: named(folder_hashes(run.master_folder(each))) for each in ("genesis", "r000001", "r000003", "r000004")
    }
    return [each for each, master in masters.items() if Store().has_bundle(master)]


def test_an_archive_gives_the_sites_verdicts_once_the_site_is_gone(cli, rounds_site, serve, tmp_path, monkeypatch):
    url = serve(rounds_site).url
    ran = cli("archive", "--source", url, "--export", tmp_path / "export", "--json")
    assert (ran.code, [check["id"] for check in ran.report["checks"] if check["status"] != "pass"]) == (0, [])
    shutil.rmtree(rounds_site)
    assert verdicts(url, (2, 4), offline=True) == ["consistent"] * 2
    assert cli("verify", "ledger", "--source", url, "--offline").code == 0

    for name, source in (("folder", tmp_path / "export"), ("served", serve(tmp_path / "export").url)):
        monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / name))
        report = replay.audit_round(4, source, depth="weights", require=["fold.weights", "grades.regraded"])
        assert (report.verdict, undecided(report)) == ("consistent", set())
        assert cli("verify", "ledger", "--source", source).code == 0
    assert not [path for path in (tmp_path / "export").rglob("*.json") if b"X-Amz-Signature" in path.read_bytes()]


def test_an_export_can_itself_be_archived_and_exported(cli, rounds_site, tmp_path, monkeypatch):
    assert cli("archive", "--source", rounds_site, "--export", tmp_path / "first").code == 0
    monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / "second store"))
    assert cli("archive", "--source", tmp_path / "first", "--export", tmp_path / "second").code == 0
    monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / "third store"))
    assert verdicts(tmp_path / "second", (4,)) == ["consistent"]


def test_later_heads_cost_only_their_adapters(cli, serve, tmp_path):
    server = serve(tmp_path / "run/site")
    fetched = []

    def archive(run):
        server.requests.clear()
        assert cli("archive", "--source", server.url).code == 0
        fetched.append({request.name for request in server.requests if request.name.startswith("/signed/")})
        assert len({request.name for request in server.requests if request.name.endswith(".jsonl.gz")}) <= 6

    run = histories.plain(tmp_path / "run", after_round=archive)
    assert [len(names) for names in fetched[1:6]] == [0, 3, 3, 0, 0]
    assert stored_masters(run) == ["genesis"]
    assert cli("head", "--out", tmp_path / "head", "--source", server.url, "--offline").code == 0
    assert folder_hashes(tmp_path / "head") == folder_hashes(run.head_folder("r000004"))


def test_a_new_checkpoint_is_fetched_when_its_own_adapter_was_never_linked(cli, tmp_path):
    run = histories.plain(
        tmp_path / "run", checkpoint_every=2, after_round=lambda run: cli("archive", "--source", run.site)
    )
    assert stored_masters(run) == ["genesis", "r000003"]
    assert verdicts(run.site, (1, 3, 4), offline=True) == ["consistent", "inconclusive", "consistent"]


def test_params_and_reverted_adapters_outlive_the_site(cli, tmp_path, monkeypatch):
    def archive(run):
        cli("archive", "--source", run.site, "--export", run.site.parent / "export")

    old, reverted = (
        build(tmp_path / build.__name__, after_round=archive) for build in (histories.old_gates, histories.reverted)
    )
    monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / "empty"))
    for run, number in ((old, 1), (reverted, 4)):
        assert verdicts(run.site, [number]) == ["inconclusive"]
        assert verdicts(run.site.parent / "export", [number]) == ["consistent"]


def test_params_are_found_in_manifests_that_an_earlier_release_saved(serve, tmp_path):
    server = serve(tmp_path / "run/site")
    histories.old_gates(
        tmp_path / "run", after_round=lambda _: SiteChoice(server.url).site().read("/mining.json", rolling=True)
    )
    assert replay.audit_round(1, server.url, depth="documents").verdict == "consistent"


def test_links_are_renewed_as_they_expire(cli, serve, tmp_path):
    run = histories.plain(tmp_path / "run")
    server = serve(run.site)
    first = run.link_token
    renewing = threading.Lock()

    def expire_midway(request):
        with renewing:  # No link is refused before the new ones are published.
            if request.name.startswith("/signed/") and not request.is_probe and run.link_token == first:
                run.renew_links()
            is_expired = request.name.startswith("/signed/") and run.link_token not in request.path
        return is_expired and request.reply(403)

    server.fault = expire_midway
    ran = cli("archive", "--source", server.url, "--json")
    assert (ran.code, run.link_token != first, stored_masters(run)) == (0, True, ["genesis"])
    assert first not in ran.out + ran.err


def test_links_that_stay_dead_are_never_a_pass_or_an_accusation(cli, rounds_site, serve):
    server = serve(rounds_site)
    server.fault = lambda request: request.name.startswith("/signed/") and request.reply(403)
    ran = cli("archive", "--source", server.url, "--json")
    assert (ran.code, ran.check("archive.adapters")["undecided"], ran.check("archive.weights")["undecided"]) == (
        3,
        True,
        True,
    )
    report = replay.audit_round(4, server.url, depth="weights")
    assert (report.verdict, {"adapter.files", "fold.weights"} <= undecided(report)) == ("inconclusive", True)


@pytest.mark.parametrize(
    ("kind", "check_id"), [("chain_loras", "archive.adapters"), ("checkpoints", "archive.weights")]
)
def test_served_weights_without_their_hash_accuse_but_a_damaged_folder_does_not(
    cli, rounds_site, serve, kind, check_id
):
    linked = load(rounds_site / "public/read_links.json")[kind][0]
    url = next(file["url"] for file in linked.get("master", linked)["files"] if file["name"].endswith("safetensors"))
    file = rounds_site / url.partition("?")[0].lstrip("/")
    file.write_bytes(file.read_bytes()[:-1] + b"\x07")
    assert cli("archive", "--source", rounds_site, "--json").check(check_id)["undecided"]
    assert cli("archive", "--source", serve(rounds_site).url, "--json").check(check_id)["status"] == "fail"


def test_a_rotted_master_is_fetched_again(cli, rounds_run, rounds_site, serve):
    url = serve(rounds_site).url
    cli("archive", "--source", url)
    sha = next(iter(folder_hashes(rounds_run.master_folder("genesis")).values()))
    Store().whole_path(sha).write_bytes(b"rot")
    ran = cli("archive", "--source", url, "--json")
    assert (ran.code, "was damaged" in ran.check("archive.weights")["detail"], Store().is_sound(sha)) == (0, True, True)


def test_old_rounds_may_vanish_but_an_edit_is_reported(cli, rounds_site):
    cli("archive", "--source", rounds_site)
    shutil.rmtree(lora_round_file(rounds_site, 1).parent)
    edit(lora_round_file(rounds_site, 2), "note", "rewritten")
    section = cli("archive", "--source", rounds_site, "--json").report["archive"]
    assert (section["vanished"], section["changed"]) == ([], ["/public/rounds/r000002/round.json"])
    assert verdicts(rounds_site, [1]) == ["consistent"]
    report = replay.audit_round(2, rounds_site, depth="documents", offline=True)
    assert "changed after it was published" in report.check("source.files").detail


def test_a_watch_does_not_read_settled_rounds_again(rounds_site, serve, monkeypatch):
    monkeypatch.setattr("replay.archive.audit.RECHECKS", 0)
    server = serve(rounds_site)
    archiver, opened = Archiver(Progress()), Rounds().archive()
    archiver.visit(opened(SiteChoice(server.url)))
    server.requests.clear()
    archiver.visit(opened(SiteChoice(server.url)))
    names = {request.name for request in server.requests}
    assert not archiver.has_news
    assert not [name for name in names if name.startswith("/signed/") or name.endswith((".gz", "batch.json"))]
    assert "/public/rounds/r000002/round.json" not in names


def test_a_site_that_changed_its_protocol_keeps_both(cli, site, rounds_site, tmp_path, monkeypatch):
    cli("archive", "--source", site)
    shutil.copytree(rounds_site, site, dirs_exist_ok=True)
    assert cli("archive", "--source", site, "--export", tmp_path / "export").code == 0
    monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / "empty"))
    source = ("--source", tmp_path / "export", "--json")
    assert cli("turn", 3, "--depth", "weights", *source).code == 0
    assert cli("round", 3, "--depth", "weights", *source).code == 0
    subjects = [cli("verify", "gate-reveal", target, *source).report["subject"] for target in (3, "r000003", "latest")]
    assert ("round" in subjects[0], "r000003" in subjects[1], "r000006" in subjects[2]) == (False, True, True)
    assert "round_timeline" in cli("verify", "ledger", *source).report
    assert "timeline" in cli("verify", "ledger", "--protocol", "turns", *source).report


def test_a_lie_in_a_stale_cache_is_not_blamed_on_the_publisher(rounds_site, serve, tmp_path):
    lying = histories.plain(tmp_path / "lying", "wrong-winner").site
    server = serve(rounds_site)
    link = "public/rounds/r000003/round.json"
    server.fault = lambda request: request.path == f"/{link}" and request.reply(200, (lying / link).read_bytes())
    assert failed(replay.audit_round(3, server.url, depth="documents")) == set()


def watch_of(server):
    archiver, opened = Archiver(Progress()), Rounds().archive()
    return lambda: archiver.visit(opened(SiteChoice(server.url)))


def test_a_watch_comes_round_to_every_file_however_many_are_pinned(rounds_site, serve, monkeypatch):
    monkeypatch.setattr("replay.archive.audit.RECHECKS", 20)
    visit = watch_of(serve(rounds_site))
    visit()
    edit(lora_round_file(rounds_site, 2), "note", "rewritten")
    assert [visit() for _ in range(4)][-1].sections["archive"]["changed"] == ["/public/rounds/r000002/round.json"]


@pytest.mark.parametrize("answer", [(404, b""), (200, b"<html>busy</html>")])
def test_replies_that_come_late_are_still_saved(rounds_site, serve, answer):
    server = serve(rounds_site)
    visit = watch_of(server)
    server.fault = lambda request: request.name.endswith("r000001/meta.json") and request.reply(*answer)
    assert visit().check("archive.files").status != "pass"
    server.fault = lambda request: False
    visit()
    assert replay.audit_round(1, server.url, depth="weights", offline=True).check("grades.regraded").status == "pass"


def test_ordinary_expiry_is_no_fault_on_a_site_that_refuses_what_it_lacks(cli, rounds_site, serve):
    server = serve(rounds_site)
    server.fault = lambda request: request.content is None and request.reply(403)
    assert cli("archive", "--source", server.url).code == 0
    gone = "public/pool/rotation/r000001.json"
    (rounds_site / gone).unlink()
    edit(rounds_site / "public/pull_index.json", "files", lambda files: [each for each in files if each != gone])
    assert cli("archive", "--source", server.url).code == 0


@pytest.mark.parametrize(("path", "value"), [("id", DELETE), ("files.0.size", "12"), ("id", "0" * 64)])
def test_a_linked_adapter_is_saved_whatever_else_its_entry_lacks(cli, rounds_site, serve, tmp_path, path, value):
    edit(rounds_site / "public/read_links.json", f"chain_loras.1.{path}", value)
    url = serve(rounds_site).url
    cli("archive", "--source", url)
    assert cli("head", "--out", tmp_path / "head", "--source", url, "--offline").code == 0


def test_the_head_is_not_called_safe_while_an_adapter_is_unsaved(cli, rounds_site, serve):
    url = load(rounds_site / "public/read_links.json")["chain_loras"][1]["files"][1]["url"]
    server = serve(rounds_site)
    server.fault = lambda request: request.path == url and not request.is_probe and request.reply(403)
    assert cli("archive", "--source", server.url, "--json").check("archive.weights")["undecided"]


def test_an_unreadable_manifest_does_not_send_rounds_to_the_first_protocol(cli, rounds_site, serve):
    server = serve(rounds_site)
    server.fault = lambda request: request.name == "/mining.json" and request.reply(200, b"<html>busy</html>")
    for command in (["gate-reveal", 3], ["ledger"]):
        ran = cli("verify", *command, "--source", server.url, "--json")
        assert (ran.code, "mining.json" in ran.check("source.files")["detail"]) == (3, True)
    cli("verify", "ledger", "--protocol", "turns", "--source", server.url).assert_refused("mining.json")


def test_a_rewritten_list_of_replies_reads_the_same_offline_and_from_an_export(cli, rounds_site, tmp_path):
    meta = rounds_site / "public/rollouts/gate/r000004/meta.json"
    whole = meta.read_bytes()
    edit(meta, "files", lambda files: files[:1])
    cli("archive", "--source", rounds_site)
    meta.write_bytes(whole)
    cli("archive", "--source", rounds_site, "--export", tmp_path / "export")
    ways = ([rounds_site], [rounds_site, "--offline"], [tmp_path / "export"])
    counts = {cli("verify", "grades", 4, "--json", "--source", *way).report["grades"]["replies"] for way in ways}
    assert counts == {load(meta)["rows"]}


def test_an_export_has_the_heads_small_files_even_without_its_shards(cli, rounds_site, serve, tmp_path, monkeypatch):
    files = load(rounds_site / "public/read_links.json")["checkpoints"][0]["base"]["files"]
    server = serve(rounds_site)
    cli("head", "--out", tmp_path / "first", "--source", server.url)
    shards = {file["url"] for file in files if file["name"].endswith(".safetensors")}
    server.fault = lambda request: request.path in shards and request.reply(404)
    assert cli("archive", "--source", server.url, "--export", tmp_path / "export").code == 0
    monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / "empty"))
    assert cli("head", "--out", tmp_path / "second", "--source", tmp_path / "export").code == 0


@pytest.mark.parametrize("how", ["from elsewhere", "in the same place", "over a damaged marker"])
def test_another_runs_export_is_not_written_over(cli, rounds_site, tmp_path, monkeypatch, how):
    export = tmp_path / "export"
    assert cli("archive", "--source", rounds_site, "--export", export).code == 0
    before = load(lora_round_file(export, 2))
    run = Run(tmp_path / "other", seed=7)
    run.publish(WON)
    other = run.site
    if how == "in the same place":
        shutil.rmtree(rounds_site)
        other = shutil.copytree(other, rounds_site)
    if how == "over a damaged marker":
        (export / "archive.json").write_text('{"format"')
    monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / "another store"))
    cli("archive", "--source", other, "--export", export).assert_refused("new folder")
    assert load(lora_round_file(export, 2)) == before


@pytest.mark.parametrize("lists_the_edit", [False, True])
def test_an_export_keeps_the_only_original_of_an_edited_file(cli, site, tmp_path, monkeypatch, lists_the_edit):
    export = tmp_path / "export"
    assert cli("archive", "--source", site, "--export", export).code == 0
    reveal = next(site.rglob("gate/reveal/*.json"))
    original = reveal.read_bytes()
    edit(reveal, "note", "added")
    if lists_the_edit:
        assert cli("archive", "--source", site, "--export", export).code == 0
    monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / "another store"))
    cli("archive", "--source", site, "--export", export).assert_refused(reveal.name, "would be lost")
    assert (export / reveal.relative_to(site)).read_bytes() == original


@pytest.mark.parametrize("text", ['{"my": "notes"}', '{"format": "grpo-replay-archive", "version": 2}'])
def test_an_archive_json_that_we_did_not_write_is_left_alone(cli, site, tmp_path, text):
    marker = tmp_path / "export/archive.json"
    marker.parent.mkdir()
    marker.write_text(text)
    cli("archive", "--source", site, "--export", marker.parent).assert_refused("archive.json", "new folder")
    assert marker.read_text() == text


def test_exporting_again_mends_a_half_copied_export(cli, rounds_site, tmp_path):
    export = tmp_path / "export"
    assert cli("archive", "--source", rounds_site, "--export", export).code == 0
    for file in (export / "archive.json", lora_round_file(export, 4), *export.rglob("r000004/winner.jsonl.gz")):
        file.write_bytes(file.read_bytes()[:100])
    assert cli("archive", "--source", rounds_site, "--export", export).code == 0
    assert verdicts(export, (4,)) == ["consistent"]


def test_a_folders_damage_is_not_put_down_to_the_server_that_an_export_follows(cli, rounds_site, serve, tmp_path):
    export, replies = tmp_path / "export", rounds_site / "public/rollouts/gate/r000004"
    (replies / "winner.jsonl.gz").write_bytes(gzip.compress(b"{}"))
    cli("archive", "--source", rounds_site, "--export", export)
    shutil.rmtree(replies)
    assert cli("archive", "--source", serve(rounds_site).url, "--export", export).code != 2
    assert verdicts(export, (4,)) == ["inconclusive"]


def test_an_export_keeps_its_history_when_the_store_was_lost(cli, rounds_site, tmp_path, monkeypatch):
    export = tmp_path / "export"
    assert cli("archive", "--source", rounds_site, "--export", export).code == 0
    monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / "another store"))
    take_down(rounds_site, 1)
    cli("archive", "--source", rounds_site, "--export", export)
    marker = load(export / "archive.json")
    assert "/public/rounds/r000001/round.json" in marker["files"]
    assert len({version["sha256"] for version in marker["kept"]["/mining.json"]}) == 2


@pytest.mark.parametrize("pattern", ["r000004/winner.jsonl.gz", "r000004/batch.json", "adapter_model.safetensors"])
def test_a_half_copied_export_accuses_nobody_over_http(cli, rounds_site, serve, tmp_path, monkeypatch, pattern):
    export = tmp_path / "export"
    assert cli("archive", "--source", serve(rounds_site).url, "--export", export).code == 0
    for file in export.rglob(pattern):
        file.write_bytes(file.read_bytes()[:500])
    monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / "another store"))
    url = serve(export).url
    assert verdicts(url, (4,)) == ["inconclusive"]
    cli("archive", "--source", url, "--export", tmp_path / "second")
    assert verdicts(tmp_path / "second", (4,)) == ["inconclusive"]
    (export / "archive.json").write_text('{"format"')
    monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / "third store"))
    assert verdicts(url, (4,)) == ["inconclusive"]


@pytest.mark.parametrize(
    ("status", "body", "verdict"),
    [
        (200, b"", "inconclusive"),
        (200, bytes(100), "inconclusive"),
        (503, b"", "inconclusive"),
        (200, b"<html>No such page</html>", "mismatch"),
    ],
)
def test_wrong_bytes_accuse_once_a_server_has_said_that_it_is_no_export(
    cli, rounds_site, serve, tmp_path, status, body, verdict
):
    file = rounds_site / "public/rollouts/gate/r000004/winner.jsonl.gz"
    file.write_bytes(file.read_bytes()[:500])
    server, export = serve(rounds_site), tmp_path / "export"
    server.fault = lambda request: request.name == "/archive.json" and request.reply(status, body)
    cli("archive", "--source", server.url, "--export", export)
    found = [*verdicts(server.url, (4,)), *verdicts(server.url, (4,), offline=True), *verdicts(export, (4,))]
    assert found == [verdict] * 3
    assert cli("store", "verify").code == 0
    server.fault = lambda request: False
    assert [*verdicts(server.url, (4,)), *verdicts(server.url, (4,), offline=True)] == ["mismatch"] * 2


def test_an_interrupted_wait_for_archive_json_is_no_answer(rounds_site, serve, monkeypatch):
    file = rounds_site / "public/rollouts/gate/r000004/winner.jsonl.gz"
    file.write_bytes(file.read_bytes()[:500])
    server = serve(rounds_site)
    server.fault = lambda request: request.name == "/archive.json" and request.reply(503)
    assert verdicts(server.url, (4,)) == ["inconclusive"]
    read = Http.read

    def interrupted(self, url, *arguments, **options):
        if url.endswith("/archive.json"):
            raise KeyboardInterrupt
        return read(self, url, *arguments, **options)

    monkeypatch.setattr(Http, "read", interrupted)
    with pytest.raises(KeyboardInterrupt):
        verdicts(server.url, (4,))
    assert verdicts(server.url, (4,), offline=True) == ["inconclusive"]


@pytest.mark.parametrize(("is_served", "verdict"), [(True, "mismatch"), (False, "inconclusive")])
def test_an_export_knows_whose_wrong_bytes_it_holds(cli, rounds_site, serve, tmp_path, monkeypatch, is_served, verdict):
    file = rounds_site / "public/rollouts/gate/r000004/winner.jsonl.gz"
    file.write_bytes(gzip.compress(gzip.decompress(file.read_bytes()) + b"\n"))
    source, export = serve(rounds_site).url if is_served else rounds_site, tmp_path / "export"
    cli("archive", "--source", source, "--export", export)
    found = verdicts(source, (4,), offline=True)
    monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / "another store"))
    assert [*found, *verdicts(export, (4,)), *verdicts(serve(export).url, (4,))] == [verdict] * 3
