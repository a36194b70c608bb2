import json
import shutil
import time
from itertools import pairwise

import pytest

from replay.publishers.affine import copies
from replay.store.store import Store
from replay.wording import moment
from simulator.publisher import LIVELY, start
from simulator.wire import compact, named, write
from tests.helpers import edit, load, other_hex, plus, round_file, turn_file


def test_edits_are_reported_and_the_earlier_audit_still_runs_offline(cli, site, serve):
    server = serve(site)
    assert cli("archive", "--source", server.url, "--json").check("archive.authorization")["status"] == "pass"
    edit(turn_file(site, 4), "training.objective_loss", plus(1))
    (site / "gate/reveal/2.json").unlink()
    news = cli("archive", "--source", server.url, "--json").report["archive"]
    assert (news["changed"], news["vanished"]) == (["/k1/turns/4/turn.json"], ["/gate/reveal/2.json"])
    assert cli("turn", 4, "--source", server.url, "--depth", "documents").code == 1
    server.close()
    ran = cli("turn", 4, "--source", server.url, "--offline", "--json")
    assert (ran.code, ran.check("weights.agreement")["status"]) == (0, "pass")
    assert "changed after it was published" in ran.check("source.files")["detail"]
    assert cli("verify", "gate-reveal", 2, "--source", server.url, "--offline").code == 0
    later = moment(time.time() + 5)
    assert cli("turn", 4, "--source", server.url, "--as-of", later, "--depth", "documents").code == 1


@pytest.mark.parametrize("over_http", [False, True])
def test_an_export_replays_as_a_source(cli, site, serve, tmp_path, monkeypatch, over_http):
    assert cli("archive", "--source", serve(site).url if over_http else site, "--export", tmp_path / "mirror").code == 0
    assert load(tmp_path / "mirror/archive.json")["version"] == 1
    monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / "another store"))
    ran = cli("turn", "1..6", "--source", tmp_path / "mirror", "--depth", "weights", "--json")
    assert (ran.code, ran.report["counts"]) == (0, {"consistent": 5, "withheld": 1})
    assert cli("turn", 4, "--source", tmp_path / "mirror").code == 0


def test_no_presigned_query_reaches_a_report_or_an_export(cli, tmp_path, serve):
    run, query = start(tmp_path, "llama"), "?X-Amz-Signature=hush"
    run.publish(1, run.trainer(LIVELY, sizes=(4,)))
    run.sign_links(run.head, query=query)
    edit(run.site / "mining.json", "current_url", plus(query))
    edit(turn_file(run.site, 1), "dispatch.selected.0.document.url", plus(query))
    url = serve(run.site).url
    runs = [cli("archive", "--source", url, "--export", tmp_path / "mirror", "--json"), cli("store", "list", "--json")]
    runs += [cli("turn", 1, "--source", each, "--depth", "weights", "--json") for each in (url, tmp_path / "mirror")]
    assert [(ran.code, "hush" in ran.out + ran.err) for ran in runs] == [(0, False)] * 4
    assert not [path for path in (tmp_path / "mirror").rglob("*.json") if "hush" in path.read_text()]


def test_an_export_cannot_write_outside_its_folder(cli, site, tmp_path):
    for name in ("mirror", "outside"):
        (tmp_path / name).mkdir()
    (tmp_path / "mirror/notes.txt").touch()
    for target in (tmp_path / "mirror", site):
        cli("archive", "--source", site, "--export", target).assert_refused("a new folder")
    (tmp_path / "mirror/archive.json").touch()
    (tmp_path / "mirror/k1").symlink_to(tmp_path / "outside")
    cli("archive", "--source", site, "--export", tmp_path / "mirror").assert_refused("leads out")
    assert list((tmp_path / "outside").iterdir()) == []


@pytest.mark.parametrize("changed", [False, True])
def test_a_commitment_seen_before_the_decision(cli, site, changed):
    index, entry = (file := site / "gate/index.json").read_bytes(), load(site / "gate/index.json")["entries"][0]
    write(
        file,
        {"entries": [{"epoch": 1, "commitment": other_hex(entry["commitment"]) if changed else entry["commitment"]}]},
    )
    cli("archive", "--source", site)
    file.write_bytes(index)
    check = cli("verify", "gate-reveal", 1, "--source", site, "--json").check("gate.commitment")
    assert (check["status"], "before the decision" in check["detail"]) == ("fail" if changed else "pass", True)


def test_an_open_rounds_secret_commitment_cannot_be_changed(cli, site):
    stated = load(round_file(site, 4))
    write(
        site / "gate/heldout/current.json",
        {key: stated[key] for key in ("schema", "round_id")} | {"commitment": "ab" * 32},
    )
    cli("archive", "--source", site)
    assert cli("verify", "gate-reveal", 4, "--source", site, "--json").check("gate.commitment")["status"] == "fail"


def test_a_head_that_was_not_authorized_fails(cli, site, run_of_every_era):
    signer, payload = run_of_every_era.signer, load(site / "open/opening.json")["payload"]
    payload["mimo_checkpoint_authorization"]["payload"]["checkpoint"]["id"] = "ab" * 32
    write(site / "open/opening.json", compact(opening := signer.envelope(payload)))
    write(
        site / "open/current.json",
        signer.envelope({"manifest_url": "/open/opening.json", "manifest_sha256": named(opening)}),
    )
    assert cli("archive", "--source", site, "--json").check("archive.authorization")["status"] == "fail"


@pytest.mark.parametrize(("over_http", "status"), [(True, "fail"), (False, "skipped")])
def test_wrong_bytes_and_unreadable_files_are_reported(cli, site, serve, run_of_every_era, over_http, status):
    (site / "checkpoints" / run_of_every_era.head / "config.json").write_text("{}")
    (site / "gate/reveal/1.json").write_text("<html>502</html>")
    for other in (site / "checkpoints").glob("*.json"):
        if other.stem != run_of_every_era.head:
            shutil.rmtree(other.with_suffix(""))
    ran = cli("archive", "--source", serve(site).url if over_http else site, "--json")
    statuses = [ran.check(f"archive.{name}")["status"] for name in ("head", "checkpoints", "files")]
    assert statuses == [status, status, "skipped"]


def test_watching_keeps_each_head_while_it_is_current(cli, tmp_path, serve, monkeypatch):
    run, heads = start(tmp_path, "llama"), []

    def next_turn(_=None):
        if len(heads) == 3:
            raise KeyboardInterrupt
        run.publish(len(heads) + 1, run.trainer(sizes=(4,), seed=len(heads)))
        heads.append(run.head)

    next_turn()
    monkeypatch.setattr("replay.commands.archive.time", type("Clock", (), {"sleep": next_turn}))
    ran = cli("archive", "--watch", "--source", serve(run.site).url, "--json")
    assert (ran.code, [json.loads(line)["verdict"] for line in ran.out.splitlines()]) == (130, ["consistent"] * 3)
    assert all(map(Store().has_bundle, heads))
    assert all(Store().bases(sha) for name, sha in Store().bundle(heads[2]).items() if name.endswith(".safetensors"))


def test_a_refusal_is_a_gap_and_not_a_deletion(cli, site, serve):
    server = serve(site)
    cli("archive", "--source", server.url)
    server.fault = lambda request: "/reveal/" in request.name and request.reply(403)
    ran = cli("archive", "--source", server.url, "--json")
    assert (ran.code, ran.report["archive"]["vanished"]) == (3, [])


def test_a_malformed_edit_is_kept_as_evidence(cli, site):
    cli("archive", "--source", site)
    (site / "gate/reveal/1.json").write_text('{"epoch": NaN}')
    assert cli("archive", "--source", site, "--json").report["archive"]["changed"] == ["/gate/reveal/1.json"]
    assert cli("verify", "gate-reveal", 1, "--source", site, "--offline").code == 0


def test_an_export_keeps_each_epochs_manifest(cli, site, tmp_path):
    cli("archive", "--source", site)
    edit(site / "mining.json", "training.epoch_index", 7)
    cli("archive", "--source", site, "--export", tmp_path / "mirror")
    ran = cli("verify", "gate-reveal", 6, "--source", tmp_path / "mirror", "--json")
    assert ran.check("recipe.attested")["status"] == "pass"


def test_a_long_watch_is_read_sparingly_and_loses_no_epoch():
    looked_at = set()
    chosen = copies.choose(20_000, lambda place: looked_at.add(place) or place // 20, 777)
    assert set(range(777 * 20, 778 * 20)) <= set(chosen)
    assert max(b // 20 - a // 20 for a, b in pairwise(chosen)) <= 50
    assert len(looked_at | set(chosen)) < 100
    assert copies.newest_epoch({"entries": [{"epoch": 3}, {"epoch": 9}, 7], "training": {"epoch_index": 5}}) == 9
