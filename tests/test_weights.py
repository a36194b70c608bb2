"""Depth `weights`, and how checkpoints are found."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import replay
from replay import bf16
from replay.audit.outcome.scan import distance_to_rounding
from replay.checkpoints.tensors import StoredTensor, encode
from replay.training.optimizers.sign_step import SignStep
from simulator import lies
from simulator.optimizer import tensor_digest
from simulator.publisher import LIVELY, start
from tests.helpers import checkpoint, edit, failed, load, other_hex, plus, republish, times, turn_file, undecided

SGD = "training.optimizer.sgd."
pytestmark = pytest.mark.all_cores


def audit(site, epoch, **options):
    return replay.audit_turn(epoch, site, depth="weights", **options)


def alter_tensors(alter):
    def in_folder(folder):
        shard = sorted(folder.glob("*.safetensors"))[0]
        alter(tensors := {name: tensor.clone() for name, tensor in load_file(shard).items()})
        save_file(tensors, shard)

    return in_folder


@pytest.mark.parametrize("epoch", [1, 2, 3, 4, 6])
def test_honest_turns_pass(site, epoch):
    report = audit(site, epoch)
    assert report.verdict == "consistent"
    assert report.check("weights.bounds").status == ("skipped" if epoch == 2 else "pass")


@pytest.mark.parametrize(
    ("rules", "lie", "check_id", "named_part"),
    [
        (LIVELY, lies.planted("layers.1.mlp.up_proj"), "weights.bounds", "layers.1.mlp.up_proj.weight["),
        (LIVELY, lies.planted("visual"), "weights.frozen", "model.visual."),
        (LIVELY, lies.wrong_rate(2), "weights.bounds", "expected"),
        (replace(LIVELY, step="master"), lies.planted("lm_head"), "weights.bounds", "lm_head.weight["),
        (replace(LIVELY, step="direction"), lies.wrong_rate(1.5), "weights.bounds", "norm of its change"),
        (replace(LIVELY, freeze=("mlp",)), lies.Lie(rules=lambda _: LIVELY), "weights.frozen", "mlp"),
    ],
)
def test_a_lie_in_the_weights_is_named(tmp_path, rules, lie, check_id, named_part):
    run = start(tmp_path)
    run.publish(1, run.trainer(rules, sizes=(4,)), lie=lie)
    report = audit(run.site, 1)
    assert check_id in failed(report)
    assert named_part in report.check(check_id).detail


def test_the_direction_step_is_bounded_from_bf16_alone(tmp_path):
    run = start(tmp_path)
    run.publish(1, run.trainer(replace(LIVELY, step="direction"), sizes=(4,)), lie=lies.wrong_rate(3))
    shutil.rmtree(run.site / "k1/fp32-master")
    assert failed(audit(run.site, 1)) == {"weights.bounds"}


def test_a_candidate_equal_to_its_head_is_reported(tmp_path):
    run = start(tmp_path)
    run.publish(1, run.trainer(LIVELY, sizes=(4,)), lie=lies.NO_STEP)
    assert "equals its head" in audit(run.site, 1).check("weights.figures").detail


@pytest.mark.parametrize(
    ("alter", "check_id"),
    [
        (lambda folder: (folder / "modeling.py").write_text("pass"), "weights.files"),
        (lambda folder: edit(folder / "config.json", "text_config.rms_norm_eps", 1e-3), "weights.files"),
        (alter_tensors(lambda tensors: tensors.popitem()), "weights.tensors"),
        (alter_tensors(lambda tensors: tensors.update(extra=torch.zeros(2))), "weights.tensors"),
        (alter_tensors(lambda tensors: next(iter(tensors.values())).view(-1)[:1].fill_(torch.nan)), "weights.bounds"),
    ],
)
def test_other_edits_of_the_candidate_fail(cli, site, alter, check_id):
    republish(site, 1, alter)
    assert cli("turn", 1, "--source", site, "--json").check(check_id)["status"] == "fail"


@pytest.mark.parametrize(
    ("epoch", "path", "value", "check_id"),
    [
        (1, SGD + "projected_changed_elements", plus(1), "weights.figures"),
        (1, SGD + "update_norm_bf16", times(1.01), "weights.figures"),
        (3, SGD + "fp32_master.input_master_digest", other_hex, "master.input"),
        (4, SGD + "fp32_master.output_master_digest", other_hex, "master.output"),
    ],
)
def test_false_figures_fail(site, epoch, path, value, check_id):
    edit(turn_file(site, epoch), path, value)
    assert failed(audit(site, epoch)) == {check_id}


def test_a_master_must_be_the_one_that_its_parent_published(site):
    edit(turn_file(site, 3), SGD + "fp32_master.output_master_digest", other_hex)
    assert failed(audit(site, 4)) == {"master.input"}


def test_a_master_must_round_to_its_head(tmp_path):
    run, rules = start(tmp_path), replace(LIVELY, step="master")
    run.publish(1, run.trainer(rules, sizes=(4,)))
    run.offer_master(1, run.head, {name: w * (1.01 if "lm_head" in name else 1) for name, w in run.master.items()})
    run.publish(2, run.trainer(rules, sizes=(4,)))
    assert "to round to" in audit(run.site, 2).check("master.input").detail


def test_without_its_master_nothing_is_bounded_from_the_head(site, tmp_path):
    own = shutil.move(site / "k1/fp32-master" / checkpoint(site, 4).name, tmp_path / "master")
    report = audit(site, 4)
    assert (report.verdict, "weights.bounds" in undecided(report)) == ("inconclusive", True)
    assert audit(site, 4, master=own).verdict == "consistent"


def test_bytes_that_fail_their_hash_accuse_a_site_but_not_a_copy_of_it(site, serve):
    shard = next(checkpoint(site, 1, "output_checkpoint").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x01")
    report = audit(site, 1)
    assert (report.verdict, shard.name in report.check("checkpoints.hashes").detail) == ("inconclusive", True)
    assert failed(audit(serve(site).url, 1)) == {"checkpoints.hashes"}


def test_a_past_head_must_be_supplied(cli, site, tmp_path):
    own = shutil.move(checkpoint(site, 1), tmp_path / "blobs")
    assert "--head" in audit(site, 1).check("weights.bounds").detail
    (links := tmp_path / "snapshot").mkdir()
    for file in own.iterdir():
        (links / file.name).symlink_to(file)
    (links / "README.md").write_text("stray")
    assert audit(site, 1, head=f"{links}/").verdict == "consistent"
    cli("turn", 1, "--source", site, "--head", checkpoint(site, 4)).assert_refused("checkpoint id expected")


def test_nothing_is_downloaded_unless_it_can_be_used(site, serve):
    shutil.rmtree(
        site / "checkpoints" / load(turn_file(site, 2))["training"]["config"]["settings"]["kl_reference_checkpoint"]
    )
    server = serve(site)
    assert replay.audit_turn(2, server.url).verdict == "inconclusive"
    assert not [
        request for request in server.requests if request.name.endswith(".safetensors") and not request.is_probe
    ]


@given(st.integers(0, 2**32), st.floats(0, 1), st.booleans())
def test_every_sign_step_lies_in_its_range(seed, factor, decayed):
    random, rule = np.random.default_rng(seed), SignStep(5e-7, 1e-8, 0.01, 2e-5, 1.0, 1.0)
    w, g = (np.float32(random.standard_normal(500) * 10.0 ** random.uniform(-12, 3, 500)) for _ in range(2))
    low, high = rule.value_range(w, decayed)
    new = w - np.float32(factor) * rule.heading(w, g, decayed)
    assert ((low <= new) & (new <= high)).all()
    for dtype in ("BF16", "F16", "F32"):
        tensor = StoredTensor("w", None, dtype, w.shape, 0, 0, "")
        assert (distance_to_rounding(w, encode(new, dtype), tensor) <= np.abs(new.astype(float) - w)).all()
    assert (bf16.widen(bf16.narrow(new)) == torch.from_numpy(new).bfloat16().float().numpy()).all()


def test_the_whole_change_is_bounded_even_where_each_tensor_keeps_to_its_cap(tmp_path):
    run = start(tmp_path, "llama")
    rules = replace(LIVELY, step="direction", norm_cap=3e-3)
    run.publish(1, run.trainer(rules, sizes=(4,)), lie=lies.Lie(rules=lambda _: replace(rules, norm_cap=1.0)))
    assert audit(run.site, 1).check("weights.bounds").detail.startswith("the norm of the whole change")


def test_a_new_master_must_round_to_its_candidate(tmp_path):
    run = start(tmp_path, "llama")
    run.publish(1, run.trainer(replace(LIVELY, step="master"), sizes=(4,)))
    other = {name: w * (1.01 if "lm_head" in name else 1) for name, w in run.master.items()}
    run.offer_master(1, run.head, other)
    edit(turn_file(run.site, 1), SGD + "fp32_master.output_master_digest", tensor_digest(other))
    assert "the new master against the candidate" in audit(run.site, 1).check("master.output").detail
