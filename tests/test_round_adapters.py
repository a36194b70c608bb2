"""The proofs on a winner's adapter, and the verdict on its fold."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save

from replay.folding import blocks
from replay.store.store import Store
from simulator.rounds import adapters, histories, lineage, weights
from simulator.rounds.filesets import FileSet
from simulator.rounds.lies import LIES, FoldEdited, HeadEdited, LrDoubled
from simulator.rounds.run import Run
from simulator.wire import folder_hashes
from tests.helpers import DELETE, change, edit, failed, lora_round_file, plus, python, times, undecided
from tests.round_batches import WON, assert_check, audit, check_of, lie_with, one_round, standing

PROOFS = ("files", "config", "report", "first_losses", "tensors", "norm", "bound", "first_update")
UNKNOWN_TRAINER = {"params": {"recipe": {"code_digest": "f" * 64}}}
FACTOR = "base_model.model.model.language_model.layers.0.mlp.up_proj.lora_{}.weight"


def editing(path, value):
    def edited(data):
        change(data := json.loads(json.dumps(data)), path, value)
        return data

    return edited


def with_file(monkeypatch, name, alter):
    """The adapter is published, and named, with other bytes in one file. Its fold and round.json stay honest."""
    monkeypatch.setattr(adapters, "FileSet", lambda files: FileSet(files | {name: alter(files.get(name))}))


def with_field(monkeypatch, name, path, value):
    with_file(monkeypatch, name, lambda raw: json.dumps(editing(path, value)(json.loads(raw))).encode())


def with_tensors(monkeypatch, alter):
    monkeypatch.setattr(adapters, "save", lambda tensors: save(alter(dict(tensors))))


def test_each_proof_passes_on_an_honest_run(rounds_run):
    for number, first_update in ((1, "pass"), (3, "skipped"), (4, "skipped")):
        report = audit(rounds_run.site, number)
        standings = {name: standing(check_of(report, f"adapter.{name}")) for name in PROOFS}
        rest = {"first_update": first_update}
        if "has an SFT row" in check_of(report, "adapter.first_losses").detail and number == 4:
            rest["first_losses"] = "skipped"  # The shuffle follows the head's bits, which differ by processor.
        assert (report.verdict, standings) == ("consistent", dict.fromkeys(PROOFS, "pass") | rest)
        (fold,) = report.sections["folds"]
        assert fold["master_files"] == folder_hashes(rounds_run.master_folder(f"r00000{number}"))


@pytest.mark.parametrize(
    ("plan", "options"),
    [
        ({"batch_format": "v1"}, {"params": {"train_seed_scope": None}}),
        ({"train": {"lora_lr": 1e-2, "adam_eps": 1e-10}}, {}),
        ({"train": {"lora_lr": 1e-6, "adam_eps": 1e-4}}, {}),
        ({"train": {"global_norm_cap": 0.01}}, {}),
        ({}, {"params": {"recipe": {"max_grad_norm": 0.001, "global_norm_cap": None}}}),
        ({"batch_format": "v4"}, {"family": "llama"}),
    ],
    ids=["seed by batch", "large rate", "small rate", "a biting cap", "a biting clip", "llama"],
)
def test_honest_extremes_pass(tmp_path, plan, options):
    report = audit(one_round(tmp_path, options=options, **plan).site)
    assert (report.verdict, standing(check_of(report, "adapter.bound"))) == ("consistent", "pass")


@pytest.mark.parametrize(
    ("lie", "checks"),
    [
        ("wrong-seed", {"adapter.bound", "adapter.first_update"}),
        ("lr-doubled", {"adapter.bound", "adapter.first_update"}),
        ("extra-passes", {"adapter.bound"}),
        ("adapter-edited", {"adapter.bound"}),
        ("wrong-rank", {"adapter.config", "adapter.tensors", "adapter.norm"}),
        ("wrong-base", {"adapter.config"}),
        ("norm-misreported", {"adapter.norm"}),
        ("rows-misreported", {"adapter.report"}),
        ("reward-forged", {"batch.rewards"}),
        ("batch-over-budget", {"batch.admission"}),
        ("fold-edited", {"fold.weights"}),
        ("head-edited", {"fold.weights"}),
    ],
)
def test_each_lie_is_caught_in_its_own_round_only(tmp_path, lie, checks):
    """It is told of the batch that it was written for, and an honest round follows."""
    plan = histories.PLAIN[int(LIES[lie].round_id[1:]) - 1]
    run = one_round(tmp_path, lie=LIES[lie], batch_format=plan.batch_format)
    run.publish(WON)
    assert [failed(audit(run.site, number)) for number in (1, 2)] == [checks, set()]


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("r", 9, "fail"),
        ("lora_alpha", 16.0, "fail"),
        ("target_modules", ["q_proj"], "fail"),
        ("lora_dropout", 0.1, "fail"),
        ("bias", "all", "fail"),
        ("target_modules", lambda names: names[::-1], "pass"),
        ("a_new_key", 1, "pass"),
        ("r", "8", "unread"),
        ("lora_alpha", None, "unread"),
        ("target_modules", DELETE, "unread"),
        ("base_model_name_or_path", "", "unread"),
    ],
)
def test_a_false_config_accuses_and_a_malformed_one_does_not(tmp_path, monkeypatch, path, value, expected):
    with_field(monkeypatch, "adapter_config.json", path, value)
    report = audit(one_round(tmp_path).site)
    assert_check(report, "adapter.config", expected, *([] if expected == "pass" else [path]))
    assert bool(failed(report)) == (expected == "fail")


@pytest.mark.parametrize(
    ("batch_format", "path", "value", "check_id", "expected"),
    [
        ("v2", "seed", plus(1), "report", "fail"),
        ("v2", "dropped_rows", 1, "report", "fail"),
        ("v2", "truncated_rows", 1, "report", "fail"),
        ("v2", "trained_tokens", times(2), "report", "fail"),
        ("v2", "grad_norms", times(2), "report", "fail"),
        ("v2", "recipe_values.lora_lr", times(2), "report", "fail"),
        ("v2", "step_norm", times(1.00001), "report", "fail"),
        ("v4", "stages.1.seed", plus(1), "report", "fail"),
        ("v4", "stages.1.updates", plus(1), "report", "fail"),
        ("v4", "stages.0.rows", plus(1), "report", "fail"),
        ("v4", "stages.0.trained_tokens", 10**4, "report", "fail"),
        ("v4", "stages.1.recipe.sft_weight", 1.0, "report", "fail"),
        ("v4", "stages", lambda stages: stages[:1], "report", "fail"),
        ("v4", "recipe_values.stages.0.lora_lr", times(2), "report", "fail"),
        ("v4", "recipe_values.top_level_shape.alpha", 8.0, "report", "fail"),
        ("v4", "stages.0.recipe", DELETE, "report", "pass"),
        ("v4", "recipe_values", lambda values: values["top_level_shape"], "report", "pass"),
        ("v2", "seed", float, "report", "unread"),
        ("v2", "seed", 0.5, "report", "unread"),
        ("v2", "rows", DELETE, "report", "unread"),
        ("v2", "losses", None, "report", "unread"),
        ("v2", "recipe_values", DELETE, "report", "unread"),
        ("v2", "recipe_values.steps", "1", "report", "unread"),
        ("v4", "recipe_values.top_level_shape", "wide", "report", "unread"),
        ("v4", "recipe_values.stages.0", DELETE, "report", "unread"),
        ("v4", "stages.0", None, "report", "unread"),
        ("v2", "losses.0", plus(0.1), "first_losses", "warn"),
        ("v3", "losses.0", plus(0.1), "first_losses", "warn"),
        ("v2", "losses.0", None, "first_losses", "skipped"),
        ("v2", "step_norm", times(1.001), "norm", "fail"),
        ("v2", "step_norm_before_cap", times(2), "norm", "fail"),
        ("v2", "grad_norms.0", 1e-6, "first_update", "fail"),
        ("v2", "grad_norms.0", "small", "first_update", "unread"),
    ],
)
def test_a_false_report_accuses_and_a_malformed_one_does_not(
    tmp_path, monkeypatch, batch_format, path, value, check_id, expected
):
    with_field(monkeypatch, "train_report.json", path, value)
    report = audit(one_round(tmp_path, batch_format=batch_format).site)
    assert_check(report, f"adapter.{check_id}", expected)
    assert bool(failed(report)) == (expected == "fail")


@pytest.mark.parametrize("name", ["train_report.json", "adapter_config.json"])
@pytest.mark.parametrize("raw", [b"[]", b'{"r": NaN'])
def test_a_side_file_that_is_no_document_stops_only_what_needs_it(tmp_path, monkeypatch, name, raw):
    with_file(monkeypatch, name, lambda _: raw)
    report = audit(one_round(tmp_path).site)
    assert_check(report, "adapter.report" if "report" in name else "adapter.config", "unread", name)
    assert (report.verdict, standing(check_of(report, "adapter.bound"))) == ("inconclusive", "pass")


def test_a_fourth_file_only_warns(tmp_path, monkeypatch):
    with_file(monkeypatch, "README.md", lambda _: b"Hello.")
    assert_check(audit(one_round(tmp_path).site), "adapter.config", "warn", "README.md")


def test_a_first_update_of_sft_rows_has_no_loss_that_we_can_check(tmp_path):
    lie = lie_with(batch=lambda batch, _: batch | {"stages": batch["stages"][:1]})
    assert_check(audit(one_round(tmp_path, lie=lie, batch_format="v4").site), "adapter.first_losses", "skipped", "SFT")


def test_a_norm_that_nobody_states_is_undecided(tmp_path, monkeypatch):
    with_field(monkeypatch, "train_report.json", "step_norm", DELETE)
    site = one_round(tmp_path).site
    assert_check(audit(site), "adapter.norm", "pass")
    edit(lora_round_file(site, 1), "entries.0.step_norm", DELETE)
    assert_check(audit(site), "adapter.norm", "unread", "no step_norm")


def test_an_update_that_was_not_capped_is_caught(tmp_path):
    lie = lie_with(job=lambda job: replace(job, norm_cap=None))
    assert_check(
        audit(one_round(tmp_path, lie=lie, train={"global_norm_cap": 0.01}).site),
        "adapter.norm",
        "fail",
        "above the cap",
    )


def test_a_cap_does_not_hide_a_doubled_rate(tmp_path):
    site = one_round(tmp_path, lie=LrDoubled("r000001"), train={"global_norm_cap": 0.01}).site
    assert_check(audit(site), "adapter.bound", "fail", "B[")


def test_a_halved_rate_is_within_the_bound_but_shows_too_small_a_gradient(tmp_path):
    lie = lie_with(factors=lambda factors, _: {name: (a, b / 2) for name, (a, b) in factors.items()})
    report = audit(one_round(tmp_path, lie=lie).site)
    assert_check(report, "adapter.first_update", "fail", "of norm at most")
    assert failed(report) == {"adapter.first_update"}


def test_one_bit_of_a_shows_after_a_single_update(tmp_path):
    def nudged(factors, _):
        name, (a, b) = next(iter(factors.items()))
        a = a.clone()
        a.view(torch.int32)[0, 0] += 1
        return factors | {name: (a, b)}

    report = audit(one_round(tmp_path, lie=lie_with(factors=nudged)).site)
    assert_check(report, "adapter.first_update", "fail", "in 1 value")
    assert failed(report) == {"adapter.first_update"}


def without(*sides):
    return lambda tensors: {name: each for name, each in tensors.items() if name not in map(FACTOR.format, sides)}


def with_nan(tensors):
    return tensors | {FACTOR.format("B"): torch.full_like(tensors[FACTOR.format("B")], torch.nan)}


def with_foreign_module(tensors):
    return tensors | {FACTOR.format(side).replace(".0.", ".9."): tensors[FACTOR.format(side)].clone() for side in "AB"}


def in_bf16(tensors):
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("alter", "check_id", "words", "of_fold"),
    [
        (with_nan, "norm", "not finite", "is not finite at"),
        (with_nan, "bound", "is nan from", "cannot be a fold"),
        (without("B"), "files", "no lora_B", "no lora_B"),
        (in_bf16, "files", "not F32", "not F32"),
        (without("A", "B"), "tensors", "no factors for", "our fold has SHA-256"),
        (with_foreign_module, "tensors", "does not target", "which the head lacks"),
    ],
)
def test_an_adapter_that_no_trainer_makes_and_no_fold_takes(tmp_path, monkeypatch, alter, check_id, words, of_fold):
    with_tensors(monkeypatch, alter)
    report = audit(one_round(tmp_path).site)
    assert_check(report, f"adapter.{check_id}", "fail", words)
    assert_check(report, "fold.weights", "fail", of_fold)
    assert json.dumps(report.to_dict(), allow_nan=False)


def test_an_unknown_trainer_is_only_doubted(tmp_path, monkeypatch):
    assert audit(one_round(tmp_path / "honest", options=UNKNOWN_TRAINER).site).verdict == "consistent"
    report = audit(one_round(tmp_path / "rate", lie=LrDoubled("r000001"), options=UNKNOWN_TRAINER).site)
    assert (failed(report), undecided(report)) == (set(), {"adapter.bound", "adapter.first_update"})
    with_tensors(monkeypatch, in_bf16)
    report = audit(one_round(tmp_path / "type", options=UNKNOWN_TRAINER).site)
    assert (failed(report), undecided(report)) == (set(), {"adapter.files", "fold.weights"})


def test_counts_that_turn_on_the_system_turn_only_doubt(tmp_path):
    """The simulator has a system turn, which leaves the longer outputs too little room. An early trainer has none."""
    recipe = {"code_digest": "e4ae285f" * 8, "train_max_context_tokens": 250}
    lie = lie_with(batch=lambda batch, _: batch | {"groups": batch["groups"][-1:]})
    report = audit(one_round(tmp_path, lie=lie, options={"params": {"recipe": recipe}}).site)
    assert_check(report, "adapter.report", "doubt", "truncated_rows", "a system turn")
    assert failed(report) == set()


@pytest.mark.parametrize("error", [1e-5, np.nan])
def test_the_exact_product_rescues_a_fast_one_with_wrong_bits(tmp_path, monkeypatch, error):
    site, fast = one_round(tmp_path).site, blocks.fast_product
    monkeypatch.setattr(blocks, "fast_product", lambda b, a, out: np.add(fast(b, a, out), np.float32(error), out=out))
    report = audit(site)
    assert (report.verdict, report.sections["folds"][0]["product"]) == ("consistent", "exact")


@pytest.mark.parametrize("kernel", ["torch-matmul-v1", "tiled-v9", None])
def test_another_kernel_only_doubts_and_a_matching_hash_proves_itself(tmp_path, monkeypatch, kernel):
    monkeypatch.setattr(lineage, "KERNEL", kernel)
    report = audit(one_round(tmp_path / "edited", lie=FoldEdited("r000001")).site)
    assert_check(report, "fold.weights", "doubt", kernel or "not given")
    assert report.verdict == "inconclusive"
    assert_check(audit(one_round(tmp_path / "honest").site), "fold.weights", "pass")


@pytest.mark.parametrize(("lie", "later"), [(FoldEdited, "inconclusive"), (HeadEdited, "consistent")])
def test_the_round_after_an_edited_fold_is_not_accused(tmp_path, lie, later):
    run = one_round(tmp_path, lie=lie("r000001"))
    run.publish(WON)
    assert [audit(run.site, number).verdict for number in (1, 2)] == ["mismatch", later]
    assert audit(run.site, 2, master=run.master_folder("r000001")).verdict == "consistent"


def test_the_round_after_an_adapter_that_cannot_be_folded_is_not_accused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        with_tensors(patch, with_nan)
        run = one_round(tmp_path)
    run.publish(WON)
    assert_check(audit(run.site, 2), "fold.weights", "unread", "not finite")


def test_heads_that_are_all_written_another_way_only_doubt(tmp_path):
    def padded(files):
        return {name: raw + b" " * name.endswith(".safetensors") for name, raw in files.items()}

    report = audit(one_round(tmp_path, lie=lie_with(head_files=padded)).site)
    assert_check(report, "fold.weights", "doubt", "write a head as the publisher does")


def test_a_master_that_is_cut_into_other_parts_is_undecided(tmp_path):
    site = one_round(tmp_path).site
    edit(site / "public/head_chain.json", "recipe.master_part_bytes", 10_000)
    assert_check(audit(site), "fold.weights", "unread", "not laid out as we write them")


def test_a_master_with_a_file_of_no_shard_is_no_fold(tmp_path, monkeypatch):
    run, honest = Run(tmp_path), weights._master_files
    extra = {"extra.part00.safetensors": save({"extra": torch.ones(1)})}
    monkeypatch.setattr(weights, "_master_files", lambda *parts: FileSet(honest(*parts).contents | extra))
    run.publish(WON)
    assert_check(audit(run.site), "fold.weights", "fail", "adds extra.part00.safetensors")


def test_without_the_heads_manifests_the_fold_is_undecided(tmp_path):
    site = one_round(tmp_path).site
    for file in (site / "public/heads").iterdir():
        file.unlink()
    report = audit(site)
    assert (failed(report), standing(check_of(report, "fold.weights"))) == (set(), "unread")


def master_part(run):
    """The genesis master's file with a weight that the adapter changes."""
    return next(
        path for path in sorted(run.master_folder("genesis").iterdir()) if b"0.mlp.up_proj" in path.read_bytes()
    )


def signed(run, path):
    return run.site / "signed" / folder_hashes(path.parent)[path.name][:24]


ROT = {
    "a value": lambda raw: raw[:-4] + b"1234",
    "to NaN": lambda raw: raw[:4096] + b"\xff" * (len(raw) - 4096),
    "a name": lambda raw: raw.replace(b"0.mlp.up_proj", b"0.mlp.up_prok"),
    "the header": lambda raw: raw.replace(b"{", b"[", 1),
}


@pytest.mark.parametrize("rot", ROT)
def test_a_rotted_master_in_the_store_never_accuses_and_is_fetched_again(tmp_path, serve, rot):
    run = one_round(tmp_path)
    url, part = serve(run.site).url, master_part(run)
    assert audit(url).verdict == "consistent"
    stored = Store().whole_path(folder_hashes(part.parent)[part.name])
    stored.chmod(0o644)
    stored.write_bytes(ROT[rot](part.read_bytes()))
    assert [audit(url).verdict for _ in range(2)] == ["inconclusive", "consistent"]


@pytest.mark.parametrize("check_id", ["adapter.files", "fold.weights"])
def test_a_damaged_file_accuses_only_as_the_site_serves_it(tmp_path, serve, check_id):
    run = one_round(tmp_path)
    adapter = run.adapter_folder("r000001") / "adapter_model.safetensors"
    file = signed(run, adapter if check_id == "adapter.files" else master_part(run))
    file.write_bytes(ROT["a value"](file.read_bytes()))
    report = audit(run.site)
    assert_check(report, check_id, "unread", "SHA-256")
    assert report.verdict == "inconclusive"
    assert_check(audit(serve(run.site).url), check_id, "fail", "SHA-256")


def test_an_adapter_that_is_gone_can_be_given(cli, tmp_path):
    run = one_round(tmp_path)
    mine = shutil.copytree(run.adapter_folder("r000001"), tmp_path / "mine")
    signed(run, mine / "adapter_model.safetensors").unlink()
    report = audit(run.site)
    assert (failed(report), undecided(report)) == (set(), {"adapter.files", "fold.weights"})
    assert audit(run.site, adapter=mine).verdict == "consistent"
    (mine / "train_report.json").write_text("{}")
    cli("round", 1, "--source", run.site, "--adapter", mine).assert_refused("adapter id expected")


def test_depth_documents_never_imports_torch(rounds_run):
    script = (
        "import sys, replay; report = replay.audit_round(4, sys.argv[1], depth='documents'); "
        "print(report.verdict, *{'torch', 'transformers'} & sys.modules.keys())"
    )
    ran = python("-c", script, rounds_run.site)
    assert ran.stdout.split() == ["consistent"], ran.stderr
