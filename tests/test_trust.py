"""The rules of trust, each on the kinds of input that once broke it. Rule 2 has a file of its own."""

import json
import shutil
from dataclasses import replace

import pytest

import replay
from replay.store.store import Store
from simulator import indexes, lies
from simulator.publisher import LIVELY, start
from simulator.wire import compact, hashed, named, write
from tests.helpers import (
    DELETE,
    checkpoint,
    edit,
    failed,
    ledger_report,
    load,
    other_hex,
    plus,
    republish,
    round_file,
    turn_file,
    undecided,
)

SGD = "training.optimizer.sgd."


def audit(site, epoch, depth="documents", **options):
    return replay.audit_turn(epoch, site, depth=depth, **options)


def once(name, answer):
    """A server's fault that strikes the first request for one file."""
    waiting = [answer]
    return lambda request: request.name == name and waiting and waiting.pop()(request)


def one_digit_wrong(request):
    data = json.loads(request.content)
    data["training"]["sampled_tokens"] += 1
    return request.reply(200, json.dumps(data).encode())


def json_error(request):
    return request.reply(200, b'{"error": "rate limited"}')


def challenge(request):
    return request.reply(403, b"<!DOCTYPE html>One moment", cf_mitigated="challenge")


# Rule 1: be sure of the bytes.


@pytest.mark.parametrize("fault", [one_digit_wrong, json_error])
@pytest.mark.parametrize("first_command", [("archive",), ("turn", 1, "--depth", "documents")])
def test_one_bad_answer_neither_accuses_nor_is_kept(cli, site, serve, fault, first_command):
    server = serve(site)
    server.fault = once("/k1/turns/1/turn.json", fault)
    assert cli(*first_command, "--source", server.url).code == 0
    versions = Store().history.versions(f"{server.url}/k1/turns/1/turn.json")
    assert [version.sha256 for version in versions] == [hashed(turn_file(site, 1).read_bytes())]
    assert audit(server.url, 1, offline=True).verdict == "consistent"


@pytest.mark.parametrize(
    "command", [("turn", 1, "--depth", "documents"), ("verify", "gate-reveal", 1), ("verify", "ledger")]
)
def test_a_stale_cache_does_not_accuse(cli, site, serve, command):
    server = serve(site)
    fresh = (site / "gate/index.json").read_bytes()
    edit(site / "gate/index.json", "entries.0.candidate", other_hex)
    assert cli(*command, "--source", server.url).code == 1
    server.fault = lambda r: r.name == "/gate/index.json" and "Cache-Control" in r.headers and r.reply(200, fresh)
    assert cli(*command, "--source", server.url).code == 0


def test_a_mismatch_that_cannot_be_fetched_again_is_a_doubt(site, serve):
    server = serve(site)
    edit(turn_file(site, 1), "training.objective_loss", plus(1))
    assert audit(server.url, 1).verdict == "mismatch"
    server.fault = lambda request: (
        "Cache-Control" in request.headers and "turn.json" in request.name and request.reply(500)
    )
    report = audit(server.url, 1)
    assert (report.verdict, "second fetch" in report.check("rollouts.losses").detail) == ("inconclusive", True)


def test_an_error_page_that_an_earlier_release_stored_is_passed_over(cli, site, serve, tmp_path):
    url = serve(site).url
    Store().history.record(f"{url}/k1/turns/1/turn.json", Store().put(b'{"error": "rate limited"}'))
    cli("archive", "--source", url, "--export", tmp_path / "mirror")
    assert audit(url, 1, offline=True).verdict == "consistent"
    assert turn_file(tmp_path / "mirror", 1).read_bytes() == turn_file(site, 1).read_bytes()


@pytest.mark.parametrize("refusal", [challenge, lambda request: request.reply(403)])
def test_a_listed_reveal_that_is_refused_was_not_deleted(cli, site, serve, refusal):
    write(site / "gate/reveal/index.json", {"reveals": [{"epoch": 2}]})
    server = serve(site)
    server.fault = lambda request: request.name == "/gate/reveal/2.json" and refusal(request)
    for command in (("verify", "ledger"), ("turn", 2, "--depth", "documents"), ("archive",)):
        assert cli(*command, "--source", server.url).code == 3, command


@pytest.mark.parametrize("damage", [lambda raw: raw.replace(b"\n", b"\r\n"), lambda raw: raw[:-9]])
def test_a_damaged_checkpoint_in_a_folder_is_the_copys_fault(site, damage):
    file = checkpoint(site, 1) / "config.json"
    file.write_bytes(damage(file.read_bytes()))
    report = audit(site, 1, "weights")
    assert (report.verdict, "config.json" in report.check("checkpoints.hashes").detail) == ("inconclusive", True)


@pytest.mark.parametrize(
    "spell", [lambda data: json.dumps(data, indent=2), lambda data: json.dumps(data, indent="\t", sort_keys=True)]
)
def test_a_batch_saved_again_is_a_warning_unless_its_content_changed(site, spell):
    file = site / "k1/turns/4/batch.json"
    data = load(file)
    data["groups"][0]["rollouts"][0]["reward"] = int(data["groups"][0]["rollouts"][0]["reward"])
    file.write_text(spell(data))
    report = audit(site, 4)
    assert (report.verdict, "saved again" in report.check("documents.hashes").detail) == ("consistent", True)
    edit(file, "groups.1.rollouts.0.output", plus("!"))
    assert failed(audit(site, 4)) == {"documents.hashes"}
    shutil.rmtree(site / "checkpoints")
    assert audit(site, 4).verdict == "inconclusive"


@pytest.mark.parametrize("pattern", ["4/batch.json", "1/docs/0-*"])
@pytest.mark.parametrize("content", ['{"groups": [', "{}", "<html>Sign in"])
def test_a_batch_that_is_not_one_accuses_nobody(site, pattern, content):
    next(site.glob(f"k1/turns/{pattern}")).write_text(content)
    assert audit(site, int(pattern[0])).verdict == "inconclusive"


@pytest.mark.parametrize("epoch", [1, 6])
def test_an_archive_fetches_again_what_has_rotted(cli, site, serve, epoch):
    url = serve(site).url
    cli("archive", "--source", url)
    store = Store()
    shard = next(checkpoint(site, epoch, "output_checkpoint").glob("*.safetensors"))
    sha = hashed(shard.read_bytes())
    rotten = store.whole_path([sha, *store.bases(sha)][-1])
    rotten.write_bytes(rotten.read_bytes()[:-1] + b"?")
    ran = cli("archive", "--source", url, "--json")
    assert (ran.code, "was damaged" in ran.out) == (0, True)
    assert audit(url, epoch, "weights", offline=True).verdict == "consistent"


# Which miner, and who is paid.


def test_pay_that_goes_to_another_miner_is_a_mismatch(site, run_of_every_era):
    history = [replace(epoch) for epoch in run_of_every_era.history]
    history[4].uid, history[5].uid = history[5].uid, history[4].uid
    indexes.write_indexes(site, history)
    assert failed(ledger_report(site)) == {"ledger.miners"}
    assert failed(audit(site, 6)) == {"turn.miner"}


@pytest.mark.parametrize(("file", "path"), [("k1.json", "turns.0.hotkey"), ("k1.json", "payees.3.hotkey")])
def test_each_place_that_credits_a_miner_is_read(site, file, path):
    edit(site / file, path, indexes.seat(77)["hotkey"])
    assert failed(audit(site, 1)) == {"turn.miner"}


def test_a_native_turn_is_tied_to_the_miner_of_its_documents(site):
    (site / "k1.json").unlink()
    edit(turn_file(site, 1), "turn.hotkey", indexes.seat(77)["hotkey"])
    assert "dispatch.selected[0].miner" in audit(site, 1).check("turn.miner").detail
    edit(turn_file(site, 1), "dispatch.selected", lambda rows: [row | {"miner": None} for row in rows])
    assert "/docs/" in audit(site, 1).check("turn.miner").detail


def test_a_decoy_row_does_not_turn_off_the_check_of_pay(site):
    edit(site / "k1.json", "payees.0.hotkey", indexes.seat(77)["hotkey"])
    edit(site / "k1/turns/index.json", "turns", lambda rows: [rows[-1] | {"candidate": "ab" * 32}, *rows])
    assert "turn.miner" in failed(audit(site, 6))


@pytest.mark.parametrize("rows", [[], [{"epoch_index": 0, "verdict": "green", "regate": {"by": "operator"}}]])
def test_pay_for_an_invented_epoch_does_not_pass(site, rows):
    payee = indexes.seat(77) | {"green_epoch": 0, "still_registered": False}
    edit(site / "k1.json", "payees", lambda payees: [*payees, payee])
    edit(site / "k1.json", "turns", lambda turns: [*(indexes.seat(77) | row for row in rows), *turns])
    assert ledger_report(site).verdict == "inconclusive"


def test_a_green_cannot_lose_its_pay_by_being_shown_as_undecided(site):
    edit(site / "k1.json", "turns.5", lambda row: row | {"verdict": "red", "chart_status": "no_decision"})
    assert "ledger.agreement" in undecided(ledger_report(site))


@pytest.mark.parametrize(
    ("file", "path", "mark"), [("gate.json", "entries.1.superseded", True), ("k1.json", "turns.1.regate", {"by": "op"})]
)
def test_a_mark_alone_does_not_excuse_a_red_that_became_a_head(site, file, path, mark):
    candidate = load(turn_file(site, 2))["candidate"]["id"]
    for name, rows in (("gate.json", "entries"), ("gate/index.json", "entries"), ("k1.json", "turns")):
        edit(site / name, f"{rows}.5.head", candidate)
    edit(site / file, path, mark)
    assert "ledger.lineage" in failed(ledger_report(site))


# Rule 3: an excuse must be earned.


def pay_for(epoch):
    return lambda payees: [*payees, indexes.seat(epoch) | {"green_epoch": epoch}]


@pytest.mark.parametrize(
    ("file", "path", "value"),
    [
        ("k1.json", "turns.1", lambda row: row | {"verdict": "green", "regate": {"by": "operator"}}),
        ("k1.json", "payees", pay_for(2)),
        ("gate.json", "entries.1.applied", "timeout-promote"),
        ("k1.json", "turns.5.head", None),
        ("mining.json", "checkpoint", None),
        ("k1/turns/3/turn.json", "training.input_checkpoint", None),
        ("k1.json", "payees.0", lambda payee: payee | indexes.seat(2) | {"green_epoch": 99}),
        ("gate/heldout/index.json", "rounds.0.head", None),
        ("k1.json", "turns", "unreadable"),
        ("k1.json", "payees", DELETE),
    ],
)
def test_red_is_no_excuse_once_another_file_speaks_against_it(site, file, path, value):
    assert audit(site, 2, "weights").verdict == "consistent"
    edit(site / file, path, value or load(turn_file(site, 2))["candidate"]["id"])
    report = audit(site, 2, "weights")
    assert (report.verdict, "weights.bounds" in undecided(report)) == ("inconclusive", True)


def test_a_paid_red_is_not_counted_apart_in_a_range(cli, site):
    edit(site / "k1.json", "turns.4", lambda row: row | {"verdict": "green", "rejudge": {"by": "operator"}})
    ran = cli("turn", "4..6", "--source", site, "--depth", "documents", "--json")
    assert (ran.code, ran.report["counts"]) == (3, {"consistent": 2, "inconclusive": 1})


def test_a_master_needs_a_parent_whose_recipe_made_one(tmp_path):
    run = start(tmp_path, "llama")
    run.publish(1, run.trainer(replace(LIVELY, step="master"), sizes=(4,)))
    run.publish(2, run.trainer(replace(LIVELY, step="master"), sizes=(4,)))
    assert audit(run.site, 2, "weights").verdict == "consistent"
    edit(turn_file(run.site, 1), SGD + "version", "v833-fresh-adam-v1")
    report = audit(run.site, 2, "weights")
    assert {"master.input", "weights.bounds"} <= undecided(report)
    assert "turn 1 made none" in report.check("master.input").detail

    invented = load(turn_file(run.site, 1)) | {"epoch": 0}
    invented["training"]["optimizer"]["sgd"]["version"] = "v833f-fresh-adam-fp32-master-v1"
    write(turn_file(run.site, 0), invented)
    edit(run.site / f"k1/fp32-master/{invented['candidate']['id']}.json", "epoch", 0)
    assert "master.input" in undecided(audit(run.site, 2, "weights"))


@pytest.mark.parametrize(
    "emptying", [{"freeze": ("",)}, {"loss_scale": 0.0}, {"lr": 1e-30}, {"support": (1.0, 1, 1.0)}], ids=str
)
def test_an_unannounced_setting_that_empties_the_step_is_a_doubt(tmp_path, emptying):
    run = start(tmp_path, "llama")
    run.publish(1, run.trainer(replace(LIVELY, **emptying), sizes=(4,)))
    edit(run.site / "mining.json", "training.epoch_index", 2)
    report = audit(run.site, 1)
    assert (undecided(report), "nothing announced" in report.check("recipe.attested").detail) == (
        {"recipe.attested"},
        True,
    )


def test_an_empty_step_under_announced_settings_is_no_doubt(tmp_path):
    run = start(tmp_path, "llama")
    run.publish(1, run.trainer(LIVELY, sizes=(4,)), lie=lies.NO_STEP)
    assert audit(run.site, 1).check("recipe.attested").status == "pass"


# Rule 4: a pass needs a check that looked at something.


@pytest.mark.parametrize("version", ["sn120-promotion-gate-v1", "sn120-promotion-gate-ledger-v1"])
def test_a_ledger_with_nothing_to_compare_does_not_pass(cli, tmp_path, version):
    write(tmp_path / "index.json", {"version": version, "entries": [{"epoch": 1, "decision": "green", "paired_z": -5}]})
    assert cli("verify", "ledger", tmp_path / "index.json").code == 3


def test_an_empty_store_does_not_pass(cli):
    assert cli("store", "verify").code == 3


def test_a_check_with_nothing_to_look_at_is_skipped(tmp_path):
    run = start(tmp_path, "llama")
    turn = run.publish(1, run.trainer(replace(LIVELY, step="master"), sizes=(2,)))
    assert not any(row["stop"] == "max_tokens" for row in turn["training"]["trajectories"])
    for digest in ("input_bf16_sha256", "input_master_digest"):
        edit(turn_file(run.site, 1), f"{SGD}fp32_master.{digest}", DELETE)
    report = audit(run.site, 1, "full", sample=1)
    assert report.verdict == "consistent"
    assert {report.check(name).status for name in ("master.input", "replay.derail", "weights.frozen")} == {"skipped"}


def test_a_turn_that_any_file_lists_is_audited_or_reported(cli, site):
    edit(site / "k1/turns/index.json", "turns", lambda turns: turns[:-1])
    edit(turn_file(site, 6), "training.objective_loss", plus(1))
    for span in ("--since-last", "latest", "4.."):
        assert cli("turn", span, "--source", site, "--depth", "documents").code == 1, span
    turn_file(site, 6).unlink()
    ran = cli("turn", "4..6", "--source", site, "--depth", "documents", "--json")
    assert (ran.code, "lists this turn as decided" in ran.check("turn.6")["detail"]) == (2, True)


def test_a_turn_is_found_whatever_its_only_row_says(cli, site, run_of_every_era):
    indexes.write_indexes(site, run_of_every_era.history[:5])
    edit(site / "gate/index.json", "entries", lambda rows: [*rows, {"epoch": 6, "decision": "unheard of"}])
    ran = cli("turn", "--since-last", "--source", site, "--depth", "documents", "--json")
    assert [turn["epoch"] for turn in ran.report["turns"]] == [1, 2, 3, 4, 5, 6]


def test_a_gate_is_said_to_hold_only_if_it_was_shown_to(site):
    assert "the arithmetic holds" in replay.verify_gate(1, site).scope
    edit(site / "gate/reveal/1.json", "sample_seed", other_hex)
    assert "holds" not in replay.verify_gate(1, site).scope


# Rule 5: unreadable is not absent.

SIDE_FILES = ["gate/reveal/1.json", "gate/index.json", "gate.json", "k1.json", "k1/turns/index.json", "mining.json"]


@pytest.mark.parametrize("name", SIDE_FILES)
def test_an_unreadable_side_file_buys_no_pass_and_erases_no_fault(site, name):
    (site / name).write_text('{"entries": [')
    report = audit(site, 1)
    assert (report.verdict, name in report.check("source.files").detail) == ("inconclusive", True)
    edit(turn_file(site, 1), "training.objective_loss", plus(1))
    assert failed(audit(site, 1)) == {"rollouts.losses"}


def test_a_malformed_field_of_the_turn_is_refused_unless_a_fault_is_proved(cli, site):
    edit(turn_file(site, 1), "decision.evaluated.z", "high")
    cli("turn", 1, "--source", site, "--depth", "documents").assert_refused("decision.evaluated.z")
    edit(turn_file(site, 1), SGD + "projected_changed_elements", plus(1))
    assert failed(audit(site, 1, "weights")) == {"weights.figures"}


@pytest.mark.parametrize(
    ("path", "text"), [("turns.0.status", ""), ("turns.0.status", "Turn"), ("payees.3.hotkey", "")]
)
def test_blank_or_unknown_text_does_not_accuse_the_ledger(site, path, text):
    edit(site / "k1.json", path, text)
    assert failed(ledger_report(site)) == set()


def test_a_blank_payee_does_not_pass(site):
    edit(site / "k1.json", "payees.3.hotkey", "")
    assert undecided(audit(site, 1)) == {"turn.miner"}


@pytest.mark.parametrize("epoch", [1, 5])
@pytest.mark.parametrize("text", ["", "latest"])
def test_an_epoch_id_with_no_number_is_refused(cli, site, epoch, text):
    edit(turn_file(site, epoch), "dispatch.header.epoch", text)
    cli("turn", epoch, "--source", site, "--depth", "documents").assert_refused("dispatch.header.epoch")


def test_an_archive_that_warns_of_a_lost_file_says_so_first(cli, site):
    assert "read the warnings" not in cli("archive", "--source", site).out.split("\n\n")[0].replace("\n", " ")
    edit(site / "k1/turns/index.json", "turns", lambda rows: [*rows, rows[0] | {"epoch": 99}])
    assert "read the warnings" in " ".join(cli("archive", "--source", site).out.split())


def test_a_malformed_row_hides_no_other_rows_fault(site):
    edit(site / "k1.json", "turns.0.z", "high")
    assert ledger_report(site).verdict == "inconclusive"
    edit(site / "k1.json", "turns.5.head", other_hex)
    assert "ledger.agreement" in failed(ledger_report(site))


def test_a_damaged_archived_copy_is_named_and_buys_no_pass(cli, site):
    cli("archive", "--source", site)
    Store().whole_path(hashed((site / "gate/index.json").read_bytes())).write_text("{}")
    report = replay.verify_gate(1, site)
    assert (report.verdict, "damaged" in report.check("source.files").detail) == ("inconclusive", True)


def test_a_malformed_round_is_the_main_file_of_a_gate_and_a_side_file_of_a_turn(cli, site):
    edit(round_file(site, 4), "block_number", "late")
    cli("verify", "gate-reveal", 4, "--source", site).assert_refused("block_number")
    assert audit(site, 4).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("alter", "verdict"),
    [
        (lambda folder: (folder / "README.md").write_text("A model."), "consistent"),
        (lambda folder: (folder / "generation_config.json").unlink(), "inconclusive"),
        (lambda folder: edit(folder / "generation_config.json", "eos_token_id", 3), "mismatch"),
    ],
)
def test_a_candidates_side_files_are_judged_by_what_they_do(site, alter, verdict):
    republish(site, 1, alter)
    assert audit(site, 1, "weights").verdict == verdict


def test_saving_a_stock_head_drops_and_rewrites_side_files_without_being_accused(tmp_path):
    from simulator.models import make_checkpoint
    from simulator.publisher import Publisher

    head = make_checkpoint(tmp_path / "head", "llama")
    for name in ("vocab.json", "merges.txt"):
        (head / name).write_text("{}")
    run = Publisher(tmp_path / "site", head, head)
    run.publish(1, run.trainer(LIVELY, sizes=(4,)))
    republish(run.site, 1, lambda folder: [(folder / name).unlink() for name in ("vocab.json", "merges.txt")])
    assert audit(run.site, 1, "weights").verdict == "consistent"
    republish(run.site, 1, lambda folder: edit(folder / "config.json", "use_cache", False))
    assert undecided(audit(run.site, 1, "weights")) == {"weights.files"}
    republish(run.site, 1, lambda folder: edit(folder / "config.json", "rms_norm_eps", 0.1))
    assert failed(audit(run.site, 1, "weights")) == {"weights.files"}


def test_a_cut_that_is_left_out_is_still_replayed(site):
    rows = load(turn_file(site, 1))["training"]["trajectories"]
    cut = next(number for number, row in enumerate(rows) if row["loss_tokens"] < row["tokens"])
    edit(turn_file(site, 1), f"training.trajectories.{cut}.derail_index", DELETE)
    report = audit(site, 1, "full")
    assert (failed(report), undecided(report)) == (set(), {"rollouts.lengths"})
    assert report.check("weights.agreement").status == "pass"


def test_a_master_that_lacks_a_shard_accuses_nobody(tmp_path):
    run = start(tmp_path, "llama")
    run.publish(1, run.trainer(replace(LIVELY, step="master"), sizes=(4,)))
    run.offer_master(1, run.head, dict(list(run.master.items())[1:]))
    report = audit(run.site, 1, "weights")
    assert (failed(report), undecided(report)) == (set(), {"master.output"})


def test_a_daily_job_neither_passes_nor_forgets_while_an_index_is_unreadable(cli, site):
    def daily():
        ran = cli("turn", "--since-last", "--source", site, "--depth", "documents", "--json")
        return ran.code, len(ran.report["turns"])

    whole = (site / "k1.json").read_bytes()
    results = []
    for content in (b"{", whole, b"{"):
        (site / "k1.json").write_bytes(content)
        results.append(daily())
    assert results == [(3, 6), (0, 6), (3, 0)]


# Rule 6: the same evidence gives the same verdict.


def test_an_export_rewrites_nothing_and_keeps_a_stale_row_stale(cli, site, serve, tmp_path, monkeypatch):
    url = serve(site).url
    cli("archive", "--source", url)
    regated = indexes.seat(2) | {"green_epoch": 2, "still_registered": False}
    edit(site / "k1.json", "payees", lambda payees: [*payees[:-1], regated, payees[-1]])
    edit(site / "k1.json", "turns", lambda rows: rows[2:])
    mirror = tmp_path / "mirror"
    cli("archive", "--source", url, "--export", mirror)
    assert (mirror / "k1.json").read_bytes() == (site / "k1.json").read_bytes()
    online = ledger_report(url)
    assert (failed(online), undecided(online)) == (set(), {"ledger.payees"})
    for name, source in (("folder", mirror), ("http", serve(mirror).url)):
        monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / name))
        assert ledger_report(source).check("ledger.payees") == online.check("ledger.payees")


def test_an_export_keeps_the_proof_that_a_commitment_was_changed(cli, site, tmp_path, monkeypatch):
    index = (site / "gate/index.json").read_bytes()
    write(site / "gate/index.json", {"entries": [{"epoch": 1, "commitment": "ab" * 32}]})
    cli("archive", "--source", site)
    write(site / "gate/index.json", index)
    source = site
    for name in ("export", "export of the export"):
        cli("archive", "--source", source, "--export", tmp_path / name)
        source = tmp_path / name
        monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / f"store of {name}"))
        assert failed(replay.verify_gate(1, source)) == {"gate.commitment"}
    monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / "last store"))
    shutil.rmtree(source / "versions")
    assert replay.verify_gate(1, source).verdict == "inconclusive"


def test_an_export_of_the_first_release_does_not_accuse_with_its_merged_rows(site):
    seen = {"/k1.json": [{"sha256": "ab" * 32, "first_seen": 1.0, "last_seen": 1.0}]}
    edit(
        site / "k1.json",
        "payees",
        lambda payees: [*payees[:-1], indexes.seat(2) | {"green_epoch": 2, "still_registered": False}, payees[-1]],
    )
    assert failed(ledger_report(site)) == {"ledger.payees"}
    write(site / "archive.json", {"format": "grpo-replay-archive", "version": 1, "source": "elsewhere", "files": seen})
    assert ledger_report(site).verdict == "inconclusive"


# The signed chain to the head, which is the root of trust.


def resigned(name, alter):
    def tamper(site, signer):
        payload = load(site / f"open/{name}.json")["payload"]
        alter(payload)
        write(site / f"open/{name}.json", compact(envelope := signer.envelope(payload)))
        if name == "opening":
            current = load(site / "open/current.json")["payload"] | {"manifest_sha256": named(envelope)}
            write(site / "open/current.json", signer.envelope(current))

    return tamper


def edited(name, path, value):
    return lambda site, _: edit(site / f"open/{name}.json", path, value)


@pytest.mark.parametrize(
    ("tamper", "words", "is_lie"),
    [
        (edited("current", "payload.checkpoint", other_hex), "does not verify", True),
        (edited("current", "signer", other_hex), "signer expected", True),
        (edited("opening", "payload.checkpoint.read_urls.*", "/elsewhere"), "does not verify", True),
        (resigned("opening", lambda payload: payload["checkpoint"]["files"].popitem()), "not the digest", True),
        (resigned("current", lambda payload: payload.update(manifest_sha256="ab" * 32)), "not the opening", False),
    ],
)
def test_a_broken_chain_leads_to_no_head(cli, site, run_of_every_era, tamper, words, is_lie):
    for listing in (site / "checkpoints").glob("*.json"):
        listing.unlink()
    head = run_of_every_era.head
    assert cli("diff", head, head, "--source", site).code == 0
    tamper(site, run_of_every_era.signer)
    cli("diff", head, head, "--source", site).assert_refused(words)
    if is_lie:
        ran = cli("archive", "--source", site, "--authority", run_of_every_era.signer.public, "--json")
        assert ran.check("archive.authorization")["status"] == "fail"
