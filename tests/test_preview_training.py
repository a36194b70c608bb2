"""`replay preview --depth full` under the LoRA protocol, and what a preview leaves behind."""

import shutil

import pytest
from safetensors.numpy import load_file

from replay.audit.adapter.retraining import Replay
from simulator.rounds.admission import admit
from simulator.rounds.plans import Plan, entrants
from simulator.rounds.run import Run
from tests.helpers import SHARED, edit, load, lora_round_file, needs_shared, turn_file, writable_copy
from tests.previews import ADMITTED, REFUSED, announce, outcome
from tests.previews import preview as preview
from tests.round_batches import batch_file
from tests.server import Request
from tests.test_round_batches import flat, group, output

FULL = "--depth", "full"
SECRET = "a secret of the miner's"


def winner_of(site, number):
    return next(entry for entry in load(lora_round_file(site, number))["entries"] if entry["status"] == "winner")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """`while_open` is the site before round 2 closes. Its support is narrow enough to leave tokens out."""
    folder = tmp_path_factory.mktemp("preview")
    run = Run(folder, params={"recipe": {"support_top_k": 200}}, measures_kl=True)
    run.publish(Plan(entrants("wins"), batch_format="v3"))
    staged = Plan(entrants("wins"), batch_format="v4")
    run.open_round(staged)
    run.while_open = shutil.copytree(run.site, folder / "while open")
    run.publish(staged)
    return run


def test_a_winners_batch_gives_its_rounds_norm_kl_and_adapter(run, preview, tmp_path):
    winner, out = winner_of(run.site, 1), tmp_path / "adapter"
    ran = preview(batch_file(run.site).read_bytes(), run.site, "--at", 1, "--out", out)
    section, report = ran.report["preview"], load(run.adapter_folder("r000001") / "train_report.json")
    assert outcome(ran) == ADMITTED
    assert section["step_norm"] == section["published_step_norm"] == pytest.approx(winner["step_norm"])
    assert section["step_norm"] < section["norm_before_cap"] == pytest.approx(winner["norm_before_cap"], rel=1e-3)
    # So small a KL comes from the few weights that the fold rounds otherwise, and so differs by processor.
    assert section["kl"]["measured"][0]["kl_tok"] == pytest.approx(winner["kl_tok"], rel=0.5)
    assert sum(row.get("counted_tokens", 0) for row in section["rows"]) == report["trained_tokens"]
    assert 0 < section["outside_tokens"] < section["scored_tokens"]
    assert load(out / "adapter_config.json") == load(run.adapter_folder("r000001") / "adapter_config.json")
    ours, theirs = (load_file(each / "adapter_model.safetensors") for each in (out, run.adapter_folder("r000001")))
    assert ours.keys() == theirs.keys()
    assert sum(((ours[name] - theirs[name]) ** 2).sum() for name in ours if "lora_B" in name) < 1e-3 * sum(
        (theirs[name] ** 2).sum() for name in ours if "lora_B" in name
    )


def test_the_site_as_it_stood_gives_the_norm_too_and_a_stop_loses_nothing(run, preview, monkeypatch, store_root):
    batch, finish = batch_file(run.site, 2).read_bytes(), Replay.adapter

    def stop(replay):
        finish(replay)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Replay, "adapter", stop)
        assert preview(batch, run.while_open, *FULL).code == 130
    (stopped,) = (store_root / "scratch").iterdir()
    noted = {where: row for file in (stopped / "support").iterdir() for where, row in load(file).items()}
    section = preview(batch, run.while_open, *FULL).report["preview"]
    assert (section["at"], section["published_step_norm"]) == ("r000002", None)
    assert section["step_norm"] == pytest.approx(winner_of(run.site, 2)["step_norm"], rel=1e-3)
    assert section["outside_tokens"] == sum(outside for _, outside, _ in noted.values())
    assert "the head in r000001" in section["kl"]["replies"]
    assert not stopped.exists()


@pytest.mark.parametrize(
    ("params", "check_id", "words"),
    [
        ({"min_kl_tok": 0.2}, "preview.kl", "under the floor of 0.2"),
        ({"max_kl_tok": 1e-12}, "preview.kl", "over the ceiling of 1e-12"),
        ({"min_step_norm": 100}, "preview.step", "under min_step_norm"),
    ],
)
def test_an_adapter_outside_the_bars_is_admitted_with_a_warning(run, preview, tmp_path, params, check_id, words):
    site = shutil.copytree(run.site, tmp_path / "site", ignore=shutil.ignore_patterns("rollouts"))
    announce(run, site, **params)
    ran = preview(flat(lora_lr=1e-3, rank=8), site, *FULL)
    assert outcome(ran) == ADMITTED
    assert (ran.check(check_id)["status"], words in ran.check(check_id)["detail"]) == ("warn", True)
    assert "batch's own outputs" in ran.report["preview"]["kl"]["replies"]
    assert any("seed is not known" in line for line in ran.report["summary"])


def test_an_archive_gives_the_rules_as_they_stood(run, serve, preview, cli):
    server = serve(run.while_open)
    assert cli("archive", "--source", server.url).code == 0
    server.folder = run.site
    batch = batch_file(run.site, 2).read_bytes()
    assert preview(batch, server.url, "--as-of", "2100-01-01").report["preview"]["at"] == "r000002"
    assert preview(batch, server.url).report["preview"]["at"] is None


def test_a_refused_batch_is_not_trained_on(run, preview, tmp_path):
    ran = preview(flat(rank=7), run.site, "--out", tmp_path / "adapter")
    assert (outcome(ran), ran.check("preview.step")["status"]) == (REFUSED, "skipped")
    assert not (tmp_path / "adapter").exists()


def test_the_simulators_own_batches_pass_its_validator(run):
    for number in (1, 2):
        raw, hotkey = batch_file(run.site, number).read_bytes(), winner_of(run.site, number)["hotkey"]
        assert admit(raw, hotkey, run.params, run.pool).broken == set()


@pytest.mark.parametrize("protocol", ["rounds", "turns"])
def test_the_batch_is_not_sent_stored_or_exported(request, protocol, serve, preview, cli, store_root, tmp_path):
    site = request.getfixturevalue("run" if protocol == "rounds" else "run_of_every_era").site
    batch = flat(group(SECRET + output(1), SECRET + output(2), prompt=SECRET)) | {"version": "affine-batch-v2"}
    server, lines = serve(site), []
    parse = Request.parse_request

    def overheard(handler):
        is_parsed = parse(handler)
        lines.append((handler.command, f"{handler.path} {handler.headers}"))
        return is_parsed

    request.getfixturevalue("monkeypatch").setattr(Request, "parse_request", overheard)
    ran = preview(batch, server.url, *FULL)
    assert (outcome(ran), ran.report["preview"]["step_norm"] > 0) == (ADMITTED, True)
    sha = ran.report["inputs"][str(tmp_path / "my batch.json")]
    assert lines
    for method, text in lines:
        assert method in ("GET", "HEAD")
        assert not any(word in text.lower() for word in ("content-length", "transfer-encoding", "secret", sha[:12]))
    assert not [path for area in ("scratch", "scores", "replays", "checkouts") for path in store_root.glob(f"{area}/*")]
    assert outcome(preview(batch, server.url, "--offline")) == ADMITTED
    cli("archive", "--source", server.url, "--offline", "--export", tmp_path / "export")
    assert (tmp_path / "export/mining.json").is_file()
    for file in filter(lambda path: path.is_file(), (*store_root.rglob("*"), *(tmp_path / "export").rglob("*"))):
        assert sha not in file.name
        assert not any(text.encode() in file.read_bytes() for text in (SECRET, sha))


@needs_shared
def test_the_shared_round_gives_its_norm_as_it_stood_while_open(preview, tmp_path):
    site = writable_copy(SHARED / "sites/v2", tmp_path / "site")
    record, winner = load(lora_round_file(site, 2)), winner_of(site, 2)
    batch = batch_file(site, 2).read_bytes()
    known = ("round_id", "head_version_id", "params_hash", "round_seed", "irt_snapshot_id")
    entries = [{key: entry[key] for key in ("queue_pos", "hotkey", "batch_sha256")} for entry in record["entries"]]
    edit(site / "mining.json", "round", {key: record[key] for key in known} | {"entries": entries})
    edit(site / "mining.json", "head", load(site / f"public/heads/{record['head_version_id']}.json"))
    shutil.rmtree(site / "public/rounds")
    ran = preview(batch, site, *FULL)
    assert outcome(ran) == ADMITTED
    assert ran.report["preview"]["step_norm"] == pytest.approx(winner["step_norm"], rel=1e-4)


@needs_shared
def test_the_shared_turn_gives_its_norm_on_the_site_that_still_names_its_head(preview):
    site = SHARED / "sites/later"
    ran = preview((site / "k1/turns/602/batch.json").read_bytes(), site, *FULL)
    turn = load(turn_file(site, 602))
    assert (outcome(ran), ran.report["preview"]["rollouts"]) == (ADMITTED, turn["turn"]["rollouts"])
    norm = turn["training"]["train_params"]["step"]["raw_update_norm"]
    assert ran.report["preview"]["step_norm"] == pytest.approx(norm, rel=1e-3)
