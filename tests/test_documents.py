"""Depth `documents`: change one field and watch the audit."""

import json
import re
import shutil

import pytest

import replay
from replay.publishers.affine import real_run
from tests.helpers import DELETE, edit, failed, load, other_hex, plus, python, times, turn_file, undecided

ROW, SGD, SETTINGS = "training.trajectories.1.", "training.optimizer.sgd.", "training.config.settings."


def audit(site, epoch, **options):
    return replay.audit_turn(epoch, site, depth="documents", **options)


@pytest.mark.parametrize("epoch", [1, 2, 3, 4, 6])
def test_honest_turns_pass(site, epoch):
    assert audit(site, epoch).verdict == "consistent"


@pytest.mark.parametrize(
    ("epoch", "path", "value", "check_id"),
    [
        (1, "dispatch.header.checkpoint", other_hex, "turn.identity"),
        (2, "promoted", True, "turn.identity"),
        (1, "candidate.files_sha256.*", other_hex, "candidate.id"),
        (1, "dispatch.selected.0.document.sha256", other_hex, "documents.hashes"),
        (1, "dispatch.selected.0.native_grades.results.0.output_sha256", other_hex, "documents.grades"),
        (1, "task_indices.0", plus(-1), "documents.selection"),
        (1, "training.data_sha256", other_hex, "batch.hashes"),
        (1, ROW + "tokens", plus(1), "rollouts.records"),
        (1, ROW + "loss_tokens", plus(-1), "rollouts.lengths"),
        (1, "training.trajectories.0.derail_index", 9, "rollouts.lengths"),
        (1, ROW + "reward", plus(0.01), "rollouts.rewards"),
        (1, ROW + "advantage", plus(1e-5), "rollouts.advantages"),
        (1, ROW + "k3_kl_mean", plus(0.01), "rollouts.losses"),
        (1, "training.objective_loss", plus(1e-5), "rollouts.losses"),
        (1, "training.microbatch.rank_tokens.0", plus(1), "training.plan"),
        (1, "training.sampled_tokens", plus(1), "training.totals"),
        (1, SGD + "cap_scale", 0.5, "training.step"),
        (6, SGD + "sgd_lr", times(2), "recipe.attested"),
        (6, "decision.z_min", 0.5, "recipe.attested"),
        (4, "training.train_params.step_mult", 4, "recipe.attested"),
        (4, "training.train_params.knobs", {"lr_scale_mlp": 3.0}, "recipe.attested"),
        (4, "training.train_params.kl_applied", 0.0, "recipe.attested"),
        (4, "dispatch.train.kl", 0.5, "dispatch.signature"),
        (4, "turn.uid", plus(1), "dispatch.signature"),
        (4, "turn.file_bytes", plus(1), "documents.hashes"),
        (4, "dispatch.selected.0.rollouts", plus(1), "documents.selection"),
    ],
)
def test_each_check_fails_on_its_lie(site, epoch, path, value, check_id):
    edit(turn_file(site, epoch), path, value)
    report = audit(site, epoch)
    assert check_id in failed(report)
    assert "expected" in report.check(check_id).detail


@pytest.mark.parametrize("path", ["training.trajectories", ROW + "advantage", "training.data_sha256", SGD + "sgd_lr"])
def test_a_deleted_field_buys_no_pass(site, path):
    edit(turn_file(site, 1), path, DELETE)
    assert audit(site, 1).verdict == "inconclusive"


def test_a_green_turn_cannot_drop_its_signature(site):
    edit(turn_file(site, 4), "dispatch.signature", DELETE)
    assert "dispatch.signature" in undecided(audit(site, 4))


def test_a_pinned_authority_is_enforced(site, run_of_every_era):
    assert audit(site, 4, authority="0X" + run_of_every_era.signer.public.upper()).verdict == "consistent"
    assert failed(audit(site, 4, authority="ab" * 32)) == {"dispatch.signature"}


def test_an_unknown_recipe_names_itself(site):
    edit(turn_file(site, 1), SGD + "version", "v999-muon")
    report = audit(site, 1)
    assert report.verdict == "inconclusive"
    assert "v999-muon" in report.check("recipe.attested").detail


def test_the_recipe_comes_from_the_turn_and_not_its_stale_settings(site):
    lr = audit(site, 1).sections["recipe"]["lr"]
    assert lr == {"value": 2e-5, "origin": "/k1/turns/1/turn.json: training.optimizer.sgd.sgd_lr"}
    assert audit(site, 1).check("recipe.attested").status == "warn"
    assert audit(site, 6).check("recipe.attested").status == "pass"


def test_differing_from_our_table_alone_is_inconclusive(site, monkeypatch):
    edit(site / "mining.json", "run_id", real_run.RUN_ID)
    monkeypatch.setattr(real_run, "values_at", lambda epoch: {"lr": 5e-7})
    report = audit(site, 1)
    assert (report.verdict, undecided(report)) == ("inconclusive", {"recipe.attested"})


def test_unstated_values_come_from_the_table_and_can_be_overridden(site, monkeypatch):
    edit(site / "mining.json", "run_id", real_run.RUN_ID)
    edit(turn_file(site, 1), SETTINGS + "overlong_soft_start", 10)
    monkeypatch.setattr(real_run, "UNSTATED_FROM_EPOCH", 1)
    monkeypatch.setattr(real_run, "values_at", lambda epoch: {"overlong_start": 48, "overlong_end": 64})
    report = audit(site, 1)
    assert (report.verdict, report.sections["recipe"]["overlong_start"]["origin"]) == ("consistent", real_run.TABLE)
    assert audit(site, 1, overrides={"overlong_start": 20}).verdict == "inconclusive"


def test_a_reindented_document_is_the_same_content(site):
    file = next(site.glob("k1/turns/1/docs/*"))
    file.write_text(json.dumps(load(file), indent=2))
    report = audit(site, 1)
    assert report.verdict == "consistent"
    assert "same content, other bytes" in report.check("documents.hashes").detail


def test_an_edited_batch_fails_and_a_missing_one_is_inconclusive(site):
    edit(file := site / "k1/turns/4/batch.json", "groups.0.rollouts.0.reward", 5)
    assert failed(audit(site, 4)) == {"documents.hashes"}
    file.unlink()
    assert audit(site, 4).verdict == "inconclusive"


def test_tokens_that_do_not_rebuild_are_a_doubt(site):
    report = audit(site, 4, overrides={"overlong_end": 65})
    assert (failed(report), report.check("documents.tokens").undecided) == (set(), True)


def test_only_the_tokenizer_is_fetched_and_it_may_be_absent(site, serve):
    server = serve(site)
    assert audit(server.url, 4).check("documents.tokens").status == "pass"
    fetched = {request.name.split("/")[-1] for request in server.requests if re.match("/checkpoints/.*/", request.name)}
    assert fetched == {"tokenizer.json"}
    shutil.rmtree(site / "checkpoints")
    shutil.rmtree(site.parent / "store")
    report = audit(site, 4)
    assert (report.verdict, report.check("documents.tokens").status) == ("consistent", "skipped")
    assert audit(site, 4, require=["documents.tokens"]).verdict == "inconclusive"


def test_documents_and_gates_do_not_import_torch(site):
    code = f"""
import sys
from replay.commands.main import replay_app, run
for words in ("turn 4 --depth documents", "turn 1 --depth weights", "verify gate-reveal 1"):
    assert run(replay_app, "replay", [*words.split(), "--source", {str(site)!r}]) == 0
assert "torch" not in sys.modules
"""
    assert python("-c", code).returncode == 0
