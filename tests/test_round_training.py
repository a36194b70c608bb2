"""Depth `full` of a round: honest trainers, the lies that only a replay shows, and the ways to run one."""

import json
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from replay.audit.adapter import agreement, doctor
from replay.engine.course import Course
from replay.publishers.affine_lora.batch.tokens import chat_prompt
from replay.publishers.affine_lora.params import Params
from replay.store.store import Store
from simulator.models import byte_tokenizer, load_with_transformers, make_checkpoint
from simulator.rounds import histories
from simulator.rounds.arithmetic import BF16, OTHER_BF16, Arithmetic
from simulator.rounds.batches import own_groups
from simulator.rounds.run import Run
from simulator.rounds.training_lies import BOverwritten, LrScaled, OtherRows, RowDropped
from tests.helpers import failed, undecided
from tests.round_batches import WON, assert_check, audit, lie_with, one_round
from tests.round_batches import standing as standing_of
from tests.round_edits import assert_renders

R1 = "r000001"
LLAMA = {"family": "llama"}
EIGHT_UPDATES = {"batch": {"groups": own_groups(4, seed=0, size=2)}, "train": {"lora_lr": 5e-4, "minibatches": 8}}


def full(site, number=1, **options):
    return audit(site, number, "full", **options)


def products(folder):
    tensors = load_file(folder / "adapter_model.safetensors")
    names = sorted(name for name in tensors if "lora_B" in name)
    return torch.cat([(tensors[name] @ tensors[name.replace("lora_B", "lora_A")]).flatten() for name in names]).double()


def take_down(run, *files):
    lost = {file.read_bytes() for file in files}
    for served in (run.site / "signed").iterdir():
        if served.read_bytes() in lost:
            served.unlink()


def on_other_rows(folder, **options):
    run = Run(folder, **LLAMA | options)
    run.publish(
        replace(WON, lie=OtherRows(R1, run.rows_of(own_groups(8, seed=1))), batch={"groups": own_groups(1, seed=0)})
    )
    return run


@pytest.mark.parametrize("number", [1, 3, 4], ids=["v2", "v3, with a derail and a cap", "v4, with SFT"])
def test_an_fp32_trainer_is_replayed_almost_exactly(rounds_run, tmp_path, number):
    report = full(rounds_run.site, number, out=tmp_path / "out")
    assert report.verdict == "consistent"
    assert_check(report, "replay.kl", "pass", "clear of the KL's floor")
    published = rounds_run.adapter_folder(f"r00000{number}")
    ours, theirs = products(tmp_path / "out"), products(published)
    assert (ours - theirs).norm() < 0.01 * theirs.norm()
    assert report.sections["training"]["distance"] == pytest.approx(
        float((ours - theirs).norm() / ours.norm()), abs=1e-5
    )
    assert (tmp_path / "out/adapter_config.json").read_bytes() == (published / "adapter_config.json").read_bytes()
    stated, replayed = (
        json.loads((published / "train_report.json").read_bytes()),
        report.sections["training"]["replays"][0],
    )
    assert replayed["losses"] == pytest.approx(stated["losses"], abs=1e-4)
    assert replayed["gradient_norms"] == pytest.approx(stated["grad_norms"], rel=1e-3)
    assert_renders(report)


def test_a_deferred_winner_is_replayed_on_the_head_that_it_was_trained_on(tmp_path):
    run = Run(tmp_path, params={"merge_after_confirm": True}, **LLAMA)
    for plan in histories.DEFERRED[:3]:
        run.publish(replace(plan, replies=False, train={"lora_lr": 1e-2} if plan.batch_format == "v2" else {}))
    report = full(run.site, 2)
    assert (report.verdict, report.sections["weights"]["update_cosine"] > 0.9999) == ("consistent", True)


def test_the_saved_adapter_loads_in_peft_and_is_exact_if_it_is_the_published_one(tmp_path, monkeypatch):
    run = one_round(tmp_path / "first", options=LLAMA)
    assert full(run.site, out=tmp_path / "out").verdict == "consistent"
    base = load_with_transformers(run.head_folder("genesis"), torch.float32)[0]
    loaded = dict(PeftModel.from_pretrained(base, tmp_path / "out").named_parameters())
    ours = load_file(tmp_path / "out/adapter_model.safetensors")
    assert all(torch.equal(loaded[name.replace(".weight", ".default.weight")], each) for name, each in ours.items())
    as_ours = lie_with(
        factors=lambda factors, job: {
            name: tuple(ours[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB") for name in factors
        }
    )
    assert full(one_round(tmp_path / "second", options=LLAMA, lie=as_ours).site).verdict == "exact"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_bf16_trainer_is_within_our_own_noise(tmp_path, precision):
    report = full(one_round(tmp_path, arithmetic=BF16, batch_format="v4").site, precision=precision)
    training = report.sections["training"]
    assert (report.verdict, training["replays"][0]["precision"]) == ("consistent", precision)
    assert 0 < training["distance"] < 2.5 * training["noise"]
    assert any("singly, and found none dropped" in line for line in report.summary)


def test_beyond_eight_updates_a_pass_does_not_vouch_for_single_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(agreement, "NEAR_EXACT", 0)
    train = {"lora_lr": 5e-4, "minibatches": 2, "steps": 5}
    run = one_round(
        tmp_path, options=LLAMA, arithmetic=OTHER_BF16, batch={"groups": own_groups(1, seed=0)}, train=train
    )
    report = full(run.site)
    assert (report.verdict, any("not for single rows" in line for line in report.summary)) == ("consistent", True)


@pytest.mark.parametrize("arithmetic", [Arithmetic("bf16", gradient_noise=1.33), Arithmetic("bf16", coarseness=0.5)])
def test_a_noisy_trainer_is_doubted_and_never_accused(tmp_path, arithmetic):
    report = full(one_round(tmp_path, options=LLAMA, arithmetic=arithmetic).site)
    assert (failed(report), undecided(report)) == (set(), {"replay.training"})
    assert_check(report, "replay.training", "doubt", "a noisier trainer")


@pytest.mark.parametrize(
    ("plan", "row", "where"),
    [
        ({}, 4, "groups[2].rollouts[0]"),
        ({"arithmetic": BF16}, 1, "groups[0].rollouts[1]"),
        (
            {"batch_format": "v4", "stage_train": ({}, {"minibatches": 1, "steps": 2})},
            3,
            "stages[1].groups[0].rollouts[1]",
        ),
    ],
    ids=["fp32, after rows that are not run", "bf16", "in a second stage"],
)
def test_a_dropped_row_is_named(tmp_path, plan, row, where):
    report = full(one_round(tmp_path, options=LLAMA, lie=RowDropped(R1, row), **plan).site)
    assert_check(report, "replay.training", "fail", f"row {row} ({where}) gave the adapter no gradient")
    assert [(each["row"], abs(each["weight"]) < 0.4) for each in report.sections["suspects"]] == [(row, True)]
    assert_renders(report)


def test_a_row_is_only_doubted_if_few_tokens_carry_it(tmp_path, monkeypatch):
    monkeypatch.setattr(agreement, "LEAST_TOKENS", 1000)
    report = full(one_round(tmp_path, options=LLAMA, lie=RowDropped(R1, 1)).site)
    assert_check(report, "replay.training", "doubt", "row 1", "may have")
    assert report.sections["suspects"] == []


def test_a_dropped_row_is_not_told_from_its_twin(tmp_path):
    groups = own_groups(2, seed=0)
    groups[0]["rollouts"] *= 2
    report = full(one_round(tmp_path, options=LLAMA, lie=RowDropped(R1, 2), batch={"groups": groups}).site)
    assert_check(report, "replay.training", "fail", "which is the same")


@pytest.mark.parametrize("rows", [4, None])
def test_an_edited_tensor_is_named(tmp_path, rows):
    lie = BOverwritten(R1, "layers.1.mlp.up_proj", rows)
    report = full(one_round(tmp_path, options=LLAMA, arithmetic=BF16, lie=lie, **EIGHT_UPDATES).site)
    assert (failed(report), report.sections["training"]["edited"]) == (
        {"replay.training"},
        ["model.layers.1.mlp.up_proj.weight"],
    )


def test_another_batch_is_a_mismatch_whatever_its_report_says(tmp_path):
    report = full(on_other_rows(tmp_path).site)
    assert_check(report, "replay.first_update", "pass")
    assert_check(report, "replay.training", "fail", "not trained on this batch")


def test_an_unknown_trainer_is_only_doubted(tmp_path):
    report = full(on_other_rows(tmp_path, params={"recipe": {"code_digest": "f" * 64}}).site)
    assert_check(report, "replay.training", "doubt", "code_digest")


def test_a_lower_rate_passes_adams_bound_and_not_the_replay(tmp_path):
    report = full(one_round(tmp_path, options=LLAMA, arithmetic=BF16, lie=LrScaled(R1, 0.8), **EIGHT_UPDATES).site)
    assert (failed(report), undecided(report)) == (set(), {"replay.training"})


def test_a_trainer_whose_prompts_are_only_inferred_is_tried_both_ways(tmp_path):
    """This one's digest suggests no system turn, and it has one."""
    run = one_round(tmp_path, options=LLAMA | {"params": {"recipe": {"code_digest": "e4ae285f" + "0" * 56}}})
    assert_check(full(run.site), "replay.training", "pass", "with a system turn")


def test_the_other_reading_is_tried_before_an_accusation_even_if_no_norm_points_to_it(tmp_path, monkeypatch):
    silent = lie_with(report=lambda report: report | {"grad_norms": ["withheld"]})
    run = one_round(
        tmp_path, lie=silent, options=LLAMA | {"params": {"recipe": {"code_digest": "e4ae285f" + "0" * 56}}}
    )
    for name in ("UNRELATED_LAYER", "edits.UNRELATED"):
        monkeypatch.setattr(f"replay.audit.adapter.agreement.{name}", 0.99)
    assert_check(full(run.site), "replay.training", "pass", "with a system turn")


def test_a_reading_that_fits_worse_excuses_nothing(tmp_path):
    options = LLAMA | {"params": {"recipe": {"code_digest": "22b2d191" + "0" * 56}}}
    report = full(one_round(tmp_path, options=options, lie=RowDropped(R1, 1)).site)
    assert (report.verdict, report.sections["training"]["reading"]) == ("mismatch", "a system turn")
    assert [each["row"] for each in report.sections["suspects"]] == [1]


def test_readings_that_give_the_same_tokens_are_replayed_once(tmp_path, monkeypatch):
    monkeypatch.setattr(Params, "system_turns", (True, True))
    assert_check(full(on_other_rows(tmp_path).site), "replay.training", "fail", "not trained on this batch")


def test_a_second_audit_of_one_batch_says_that_it_waits(cli, tmp_path, monkeypatch):
    run, lock = one_round(tmp_path, options=LLAMA), Store.lock

    def taken(store, name, *, wait=True):
        if not wait and len(name) == 64:
            raise TimeoutError
        return lock(store, name, wait=wait)

    monkeypatch.setattr(Store, "lock", taken)
    ran = cli("round", 1, "--source", run.site)
    assert (ran.code, "waiting for it" in ran.err) == (0, True)


@pytest.mark.parametrize(("their_support", "standing"), [(1, "pass"), (20, "doubt")])
def test_a_batch_that_gives_us_no_gradient_accuses_nobody(tmp_path, their_support, standing):
    """A token at the edge of the support may count for the trainer alone, and is then the whole adapter."""
    wider = lie_with(job=lambda job: replace(job, objective=replace(job.objective, support_top_k=their_support)))
    report = full(one_round(tmp_path, options=LLAMA | {"params": {"recipe": {"support_top_k": 1}}}, lie=wider).site)
    assert_check(report, "replay.training", standing, "leaves B·A at 0")
    assert any("no gradient" in line for line in report.summary) == (standing == "pass")
    assert_renders(report)


def test_a_slow_stage_with_large_slopes_does_not_hide_that_one_token_could_sway_another(tmp_path):
    wider = lie_with(job=lambda job: replace(job, objective=replace(job.objective, support_top_k=20)))
    (group,) = own_groups(1, seed=0)
    imitated = {"prompt": group["prompt"], "output": group["rollouts"][0]["output"]}
    stages = [{"train": {"lora_lr": 5e-4}, "groups": [group]}, {"train": {"lora_lr": 1e-5}, "sft": [imitated]}]
    options = LLAMA | {"params": {"recipe": {"support_top_k": 1}}}
    report = full(one_round(tmp_path, options=options, lie=wider, batch={"stages": stages}).site)
    assert_check(report, "replay.training", "doubt", "one token could sway")


def head_that_recites(folder, replies):
    """A Llama that has learnt each prompt's reply by heart."""
    model, tokenizer = load_with_transformers(make_checkpoint(folder, "llama"), torch.float32)[0], byte_tokenizer()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, betas=(0.9, 0.95))
    for _ in range(150):
        optimizer.zero_grad()
        for prompt, reply in replies.items():
            asked = tokenizer.encode(chat_prompt(prompt, system_turn=True)).ids
            answer = tokenizer.encode(f"{reply}<|im_end|>").ids
            logits = model(torch.tensor([asked + answer[:-1]])).logits[0, -len(answer) :]
            torch.nn.functional.cross_entropy(logits, torch.tensor(answer), label_smoothing=1e-3).backward()
        optimizer.step()
    for shard in folder.glob("*.safetensors*"):
        shard.unlink()
    model.bfloat16().save_pretrained(folder)
    return folder


def test_a_row_known_by_heart_does_not_hide_that_one_token_could_sway_its_stage(tmp_path):
    """Its slopes in the log-probs are as large as any row's, but next to nothing of them reaches the logits."""
    motto, pick = "<think>a fox jumps over a dog</think>\n\n\\boxed{7}", "<think>any will do</think>\n\n\\boxed{%d}"
    head = head_that_recites(tmp_path / "head", {"Say the motto.": motto, "Pick a number.": pick % 1})
    rollouts = [{"output": pick % 1, "reward": 0.0}, {"output": pick % 2, "reward": 1.0}]
    stage = {
        "train": {"lora_lr": 5e-4, "minibatches": 1, "steps": 1},
        "groups": [{"prompt": "Pick a number.", "rollouts": rollouts}],
        "sft": [{"prompt": "Say the motto.", "output": motto}],
    }
    wider = lie_with(job=lambda job: replace(job, objective=replace(job.objective, support_top_k=272)))
    options = {"genesis": head, "params": {"recipe": {"support_top_k": 1, "support_top_p": 1.0}}}
    report = full(one_round(tmp_path / "run", options=options, lie=wider, batch={"stages": [stage]}).site)
    assert_check(report, "replay.training", "doubt", "one token could sway")


def test_a_row_whose_derail_cut_is_unsure_is_never_accused(tmp_path):
    """A random model's log-probs lie near minus log 272, so this threshold is within rounding of every window."""

    def outcome(threshold):
        options = LLAMA | {"params": {"recipe": {"derail_threshold": threshold, "derail_tail": 0}}}
        train = {"minibatches": 1, "steps": 1}
        run = one_round(
            tmp_path / str(threshold), options=options, lie=RowDropped(R1, 2), batch_format="v3", train=train
        )
        return standing_of(full(run.site).check("replay.training"))

    assert (outcome(-3.0), outcome(-5.5)) == ("fail", "doubt")


def test_a_range_says_which_rounds_were_replayed(cli, rounds_run):
    rounds = cli("round", "1..2", "--source", rounds_run.site, "--json").report["rounds"]
    assert [each["note"].startswith("training replayed: cosine 1.000") for each in rounds] == [True, False]


def test_gradient_norms_that_are_not_ours_only_warn(tmp_path):
    doubled = lie_with(report=lambda report: report | {"grad_norms": [2 * each for each in report["grad_norms"]]})
    report = full(one_round(tmp_path, options=LLAMA, lie=doubled, batch_format="v3").site)
    assert report.verdict == "consistent"
    for check_id in ("replay.first_update", "replay.gradient_norms"):
        assert_check(report, check_id, "warn", "50.0% from the published")


def test_a_stopped_replay_is_inconclusive_and_the_next_goes_on_to_the_same_bytes(
    cli, rounds_run, tmp_path, monkeypatch
):
    command = ("round", 4, "--source", rounds_run.site, "--json")
    run_to, targets = Course.run_to, []
    monkeypatch.setattr(Course, "run_to", lambda self, n: targets.extend(range(self.done, n)) or run_to(self, n))
    stopped = cli(*command, "--updates", 3, "--threads", 1)
    assert (stopped.code, "3 of 4 updates" in stopped.report["scope"]) == (3, True)
    assert "First update of 4: loss" in stopped.err
    assert stopped.check("replay.kl")["status"] == "pass"
    resumed = cli(*command, "--threads", 3)
    assert (resumed.code, "3 done in an earlier run" in resumed.err, targets) == (0, True, [0, 1, 2, 3])
    assert cli(*command, "--updates", 3).report["training"] == stopped.report["training"]
    assert cli("store", "prune").code == 0
    assert Store().entries("replays") == []
    assert cli(*command, "--updates", 99).report["replay"] == resumed.report["replay"]


def test_without_a_master_only_the_users_head_will_do(cli, tmp_path):
    run = one_round(tmp_path, options=LLAMA)
    take_down(run, *run.head_folder("genesis").glob("*.safetensors"), *run.master_folder("genesis").iterdir())
    assert_check(full(run.site), "replay.training", "unread", "--head")
    assert_check(full(run.site, head=run.head_folder("genesis")), "replay.training", "pass")
    cli("round", 1, "--source", run.site, "--head", run.head_folder(R1)).assert_refused("is not that of head")


def test_a_lost_adapter_is_not_replayed_unless_it_is_to_be_saved(tmp_path):
    run = one_round(tmp_path, options=LLAMA)
    take_down(run, run.adapter_folder(R1) / "adapter_model.safetensors")
    assert "training" not in full(run.site).sections
    report = full(run.site, out=tmp_path / "out")
    assert_check(report, "replay.training", "unread", "cannot be had")
    assert torch.allclose(products(tmp_path / "out"), products(run.adapter_folder(R1)), atol=2e-5)


def test_a_recipe_that_lacks_a_value_buys_no_pass(tmp_path, monkeypatch):
    run = one_round(tmp_path, options=LLAMA)
    part = Params.part
    monkeypatch.setattr(Params, "part", lambda self, path: replace(part(self, path), data={}))
    assert_check(full(run.site), "replay.training", "unread", "ppo_clip is missing")


def test_doctor_states_the_cost_and_says_when_it_needs_a_gpu(cli, rounds_run, monkeypatch):
    monkeypatch.setattr(doctor, "LONGEST_ON_A_CPU", 0)
    ran = cli("doctor", "r000003", "--source", rounds_run.site, "--json")
    figures, job = ran.report["doctor"], rounds_run.job("r000003", 132)
    assert (ran.code, figures["updates"], figures["tokens"]) == (0, 4, job.cost())
    assert figures["first_update_seconds"] < figures["seconds"] < figures["seconds_with_noise"]
    assert "needs a GPU" in ran.check("doctor.time")["detail"]
    assert not (Store().root / "replays").exists()
