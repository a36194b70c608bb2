"""`replay step` on real runs of TRL: honest ones pass, and each planted bug is named at its stage."""

import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers
import trl

import replay
from replay.document import Document
from replay.publishers.trl import schedule
from simulator import grpo
from simulator.grpo import LORA, GrpoRun
from simulator.grpo_runs import BUGS, FP32, HONEST, KL, MOVING, OFF_POLICY, alters_batch, around, on_event, rolls
from tests.helpers import edit, failed, step_checks, troubles, undecided

FULLY_JUDGED = {"advantages": "pass", "loss": "pass", "gradient": "pass", "optimizer": "pass", "continuity": "pass"}
ONE_STEP = {"max_steps": 1}
ON_TWO_LAYERS = {"defaults", "FINER-SQL's settings", "LoRA with KL"}
SEEN_LATER = {
    "never sampling again",
    "beta halved",
    "KL left out, with no reference scored",
    "KL left out of the loss alone",
    "the reference follows the policy",
    "epsilon_high ignored",
    "old log-probs dropped",
    "KL detached",
    "gradient never cleared",
    "the schedule never advances",
    "moments reset after each step",
    "a weight edited between steps",
}
"""The bugs that need a second step to show. The others must be named from the first."""


def assert_passes(folder, **options):
    report = replay.audit_step(folder, **options)
    assert (report.verdict, troubles(report)) == ("consistent", [])
    return report


def first_mismatch(report):
    return next(step for step in report.sections["steps"] if step["verdict"] == "mismatch")


def details(step, status="fail"):
    return " ".join(check["detail"] for check in step["checks"] if check["status"] == status)


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_run_passes_every_stage(record, trl_model, two_layer_model, name):
    report = assert_passes(record(HONEST[name], model=two_layer_model if name in ON_TWO_LAYERS else trl_model))
    first, *later = (step["step"]["stages"] for step in report.sections["steps"])
    assert first == FULLY_JUDGED | {"continuity": "skipped"}
    assert later == [FULLY_JUDGED] * len(later)


def test_an_fp32_run_needs_no_measure_of_noise(record):
    for step in assert_passes(record(FP32 | OFF_POLICY)).sections["steps"]:
        assert (step["gradient"]["gap"] < 1e-5, step["gradient"]["noise"]) == (True, None)


@pytest.mark.parametrize(
    ("family", "overrides", "lora"),
    [("llama", {"tied": True, "pad_token_id": 49}, None), ("qwen3_5_text", {}, None), ("qwen3_5", {}, LORA)],
)
def test_other_models(record, tmp_path, family, overrides, lora):
    model = grpo.make_model(tmp_path / "model", family, **overrides)
    assert_passes(record(GrpoRun(FP32 | KL | {"learning_rate": 1e-3}, lora), model=model))


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_a_mismatch_at_its_stage(record, trl_model, two_layer_model, name):
    bug = BUGS[name]
    settings = bug.settings if name in SEEN_LATER else bug.settings | ONE_STEP
    needs_two_layers = "beta" in settings or name == "one tensor gets no gradient"
    report = replay.audit_step(record(settings, bug.plant, model=two_layer_model if needs_two_layers else trl_model))
    step = first_mismatch(report)
    assert (report.exit_code, step["step"]["first_wrong_stage"]) == (1, bug.stage)
    assert bug.words in details(step)
    assert [stage for stage, status in step["step"]["stages"].items() if status == "fail"] == [bug.stage]


def hides_its_logprobs(trainer):
    """As a subclass does that runs the model by itself: the recorder then sees only the loss."""
    hidden = trainer._get_per_token_logps_and_entropies

    def loss(original, *arguments):
        seen = trainer._get_per_token_logps_and_entropies
        trainer._get_per_token_logps_and_entropies = hidden
        result = original(*arguments)
        trainer._get_per_token_logps_and_entropies = seen
        return result

    around(trainer, "_compute_loss", loss)


@pytest.mark.parametrize("settings", [KL | MOVING, FP32 | OFF_POLICY, OFF_POLICY | {"loss_type": "cispo"}])
def test_without_the_trainers_logprobs_the_loss_is_judged_within_noise(record, settings):
    report = assert_passes(record(settings, hides_its_logprobs))
    assert {check["status"] for _, check in step_checks(report) if check["id"] == "loss.logprobs"} == {"skipped"}


@pytest.mark.parametrize("name", ["bnpo in place of dapo", "KL left out, with no reference scored", "no temperature"])
def test_and_large_bugs_are_still_caught_without_them(record, two_layer_model, name):
    bug = BUGS[name]
    settings = bug.settings | {"learning_rate": 3e-3}
    folder = record(settings, lambda each: [bug.plant(each), hides_its_logprobs(each)], model=two_layer_model)
    assert replay.audit_step(folder).verdict == "mismatch"


def test_a_trainer_that_scores_its_reference_by_itself_is_not_accused(record):
    def plant(trainer):
        kept = {}

        def prepare(original, batch):
            inputs = dict(original(batch))
            kept["ref_per_token_logps"] = inputs.pop("ref_per_token_logps")
            return inputs

        around(trainer, "_prepare_inputs", prepare)
        around(trainer, "_compute_loss", lambda original, model, inputs: original(model, inputs | kept))

    assert_passes(record(KL, plant))


def scales(key, factor):
    return alters_batch(lambda batch: batch[key].mul_(factor))


def rescores_old_logprobs(trainer):
    def prepare(original, batch):
        inputs = original(batch)
        return inputs | {"old_per_token_logps": inputs["old_per_token_logps"] - 0.01 * trainer.state.global_step}

    around(trainer, "_prepare_inputs", prepare)


def repeats_a_micro_batch(trainer):
    around(trainer, "_prepare_inputs", lambda original, batch: [original(batch), trainer._buffered_inputs[0]][1])


def skips_a_micro_batch(trainer):
    def train(original, *arguments):
        if trainer._step % 2 == 0:
            return original(*arguments)
        trainer._step += 1
        return torch.zeros(())

    around(trainer, "training_step", train)


def edits_moments(key, event):
    def action(trainer):
        for state in trainer.optimizer.state.values():
            state[key].mul_(2)

    return on_event(event, action)


def uses(optimizer_class):
    def plant(trainer):
        def create(*_):
            trainer.optimizer = optimizer_class(trainer.model.parameters(), lr=1e-3, weight_decay=0.1)
            return trainer.optimizer

        trainer.create_optimizer = create

    return plant


@pytest.mark.parametrize(
    ("settings", "plant", "check_id", "words"),
    [
        ({}, scales("advantages", 3), "advantages.values", "a factor of 3"),
        ({}, alters_batch(lambda batch: batch["completion_mask"].fill_(1)), "loss.batch", "padding counted"),
        ({}, rolls("prompt_ids"), "loss.batch", "not the one that was sampled from"),
        (
            {},
            alters_batch(lambda batch: batch["prompt_mask"].fill_(1)),
            "loss.batch",
            "sampled from; explained by padding",
        ),
        ({}, skips_a_micro_batch, "loss.batch", "process 0 expected 2, found 1"),
        ({}, repeats_a_micro_batch, "loss.batch", "1 use in a step"),
        ({"num_iterations": 2}, scales("old_per_token_logps", 1.1), "loss.old_logprobs", "token"),
        ({"num_iterations": 2}, rescores_old_logprobs, "continuity.batch", "old log-probs changed"),
        ({}, edits_moments("exp_avg_sq", "on_optimizer_step"), "optimizer.moments", "exp_avg_sq expected"),
        ({}, edits_moments("step", "on_optimizer_step"), "optimizer.moments", "count of updates"),
        ({}, edits_moments("exp_avg", "on_step_end"), "continuity.moments", "exp_avg["),
        ({"learning_rate": 1e-3, "weight_decay": 0.1}, uses(torch.optim.Adam), "optimizer.weights", "plain Adam"),
        ({}, uses(torch.optim.SGD), "optimizer.settings", "found SGD"),
        (
            {},
            lambda each: around(each.accelerator, "backward", lambda f, x: f(x * torch.nan)),
            "gradient.slopes",
            "nan",
        ),
    ],
)
def test_each_check_can_fail(record, settings, plant, check_id, words):
    steps = 2 if check_id.startswith("continuity.") else 1
    report = replay.audit_step(record(settings | {"max_steps": steps}, plant))
    assert any(check["id"] == check_id and words in check["detail"] for _, check in troubles(report)), troubles(report)
    assert report.verdict == "mismatch"


def logs_more(trainer):
    """The gradient's norm after each micro-batch, and a second loss with no gradient."""

    def probe(original, model, inputs, *rest):
        result = original(model, inputs, *rest)
        trainer.accelerator.clip_grad_norm_(model.parameters(), float("inf"))
        with torch.no_grad():
            trainer.compute_loss(model, trainer._buffered_inputs[0])
        return result

    around(trainer, "training_step", probe)


def freezes_a_layer(trainer):
    on_event("on_step_end", lambda _: trainer.model.model.layers[0].requires_grad_(False))(trainer)


@pytest.mark.parametrize(
    ("settings", "plant"),
    [
        ({}, logs_more),
        (MOVING, freezes_a_layer),
        (FP32 | KL | {"learning_rate": 0.05, "temperature": 0.3, "max_steps": 3}, None),
    ],
    ids=["more logging", "freezing midway", "far from the reference"],
)
def test_harmless_additions_are_not_accused(record, two_layer_model, settings, plant):
    assert_passes(record(settings, plant, model=two_layer_model))


def test_padding_that_transformers_lets_into_linear_attention_is_named_and_not_accused(record, tmp_path):
    model = grpo.make_model(tmp_path / "model", "qwen3_5_text")
    settings = ONE_STEP | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
    report = replay.audit_step(record(settings, model=model))
    assert report.verdict == "inconclusive"
    assert all("per_device_train_batch_size=1" in check["detail"] for _, check in troubles(report))


def test_a_kl_term_too_small_to_see_is_not_passed_when_no_reference_was_scored(record):
    run = GrpoRun(KL | {"learning_rate": 1e-8}, LORA)
    report = replay.audit_step(record(run, BUGS["KL left out, with no reference scored"].plant))
    assert [step["verdict"] for step in report.sections["steps"]] == ["consistent", "inconclusive"]


def test_lost_moments_are_seen_without_the_step_before(record):
    folder = record({}, BUGS["moments reset after each step"].plant, steps=[2])
    assert failed(replay.audit_step(folder / "2")) == {"continuity.moments"}


@pytest.mark.parametrize(
    ("run", "name", "still_judged"),
    [
        (GrpoRun({"top_entropy_quantile": 0.5}), "top_entropy_quantile=0.5", "gradient.tensors"),
        (GrpoRun({"entropy_coef": 0.1}), "entropy_coef=0.1", "loss.logprobs"),
        (GrpoRun({"optim": "adafactor"}), "optim=adafactor", "gradient.tensors"),
        (
            GrpoRun({"lr_scheduler_type": "cosine_warmup_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}}),
            "lr_scheduler_type=cosine_warm",
            "optimizer.weights",
        ),
        (GrpoRun({"max_steps": 1}, dtype="float16"), "float16", "advantages.values"),
        (GrpoRun({}, LORA | {"lora_dropout": 0.1}), "lora_dropout=0.1", "loss.value"),
        (GrpoRun({}, LORA | {"use_dora": True}), "use_dora=True", "optimizer.weights"),
        (GrpoRun(KL | {"sync_ref_model": True, "ref_model_sync_steps": 1}), "sync_ref_model", "loss.value"),
    ],
)
def test_an_option_that_is_not_implemented_is_inconclusive_by_name(record, capsys, run, name, still_judged):
    report = replay.audit_step(
        record(replace(run, settings=run.settings | {"learning_rate": 1e-3})) / str(run.settings.get("max_steps", 2))
    )
    assert (report.verdict, report.check(still_judged).status) == ("inconclusive", "pass")
    assert all(name in report.check(check_id).detail for check_id in undecided(report))
    assert name in capsys.readouterr().err or name == "sync_ref_model"


def test_an_unknown_architecture_and_a_users_own_optimizer_are_inconclusive(trl_model, tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=272, n_embd=16, n_layer=1, n_head=2))
    optimizers = torch.optim.SGD(model.parameters(), lr=0.1), None
    trainer = grpo.make_trainer(trl_model, tmp_path, GrpoRun(), model=model, optimizers=optimizers)
    replay.record_trl(trainer, tmp_path / "record")
    trainer.train()
    report = replay.audit_step(tmp_path / "record/2")
    assert (report.verdict, report.check("loss.value").status) == ("inconclusive", "pass")
    assert "gpt2" in report.check("gradient.tensors").detail
    assert "optimizers=SGD" in report.check("optimizer.weights").detail


@pytest.mark.parametrize(("path", "value"), [("versions.trl", "2.0.0"), ("extra_settings", ["my_bonus"])])
def test_rules_that_we_do_not_know_turn_an_accusation_into_a_doubt(record, path, value):
    step = record({"max_steps": 1}, BUGS["bnpo in place of dapo"].plant) / "1"
    edit(step / "step.json", path, value)
    report = replay.audit_step(step)
    assert (report.verdict, str(value).strip("[]'") in report.check("loss.value").detail) == ("inconclusive", True)
    assert replay.audit_step(step, strict=True).verdict == "mismatch"


def rewards_nothing(trainer):
    trainer.reward_funcs = [lambda completion_ids, **_: [0.1] * len(completion_ids)] * 2


def test_a_run_with_no_signal_is_no_pass(record):
    folder = record({}, rewards_nothing)
    assert undecided(replay.audit_step(folder / "2")) == {"gradient.signal"}
    report = replay.audit_step(folder)
    assert (report.verdict, report.sections["counts"]) == ("inconclusive", {"with no signal": 2})


def test_one_step_with_no_signal_is_counted_apart(record):
    report = replay.audit_step(record({}, on_event("on_step_end", rewards_nothing)))
    assert (report.verdict, report.check("step.2").status) == ("consistent", "warn")


def test_a_step_whose_rollouts_are_all_masked(record):
    never_stops = {"generation_kwargs": {"suppress_tokens": [256, 258]}, "max_completion_length": 2}
    report = replay.audit_step(record(never_stops | KL | {"mask_truncated_completions": True}) / "2")
    assert (undecided(report), report.check("loss.value").status) == ({"gradient.signal"}, "pass")
    assert "every rollout is masked" in report.check("gradient.tensors").detail


def test_skipping_the_optimizer_on_an_empty_step_is_no_accusation(record):
    def plant(trainer):
        rewards_nothing(trainer)
        on_event("on_train_begin", lambda _: setattr(trainer.optimizer, "step", lambda: None))(trainer)

    report = replay.audit_step(record({}, plant))
    assert report.verdict == "inconclusive"
    assert any("skipping the optimizer" in check["detail"] for _, check in troubles(report))


def test_frozen_layers_and_a_model_that_is_in_no_checkpoint(two_layer_model, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(two_layer_model, dtype=torch.float32)
    model.model.layers[0].requires_grad_(False)
    model.model.layers[0].mlp.up_proj.weight.data.mul_(1.1)
    trainer = grpo.make_trainer(two_layer_model, tmp_path, GrpoRun(FP32 | KL), model=model)
    replay.record_trl(trainer, tmp_path / "record")
    trainer.train()
    tensors = assert_passes(shutil.move(tmp_path / "record", tmp_path / "moved")).sections["steps"][0]["gradient"][
        "tensors"
    ]
    assert tensors
    assert not [name for name in tensors if "layers.0." in name]


def test_a_pretrained_adapter_is_its_own_reference(trl_model, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(trl_model, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(**LORA, init_lora_weights=False))
    trainer = grpo.make_trainer(trl_model, tmp_path, GrpoRun(FP32 | KL | MOVING), model=model)
    replay.record_trl(trainer, tmp_path / "record")
    trainer.train()
    assert (tmp_path / "record/1/reference-adapter.safetensors").exists()
    assert_passes(tmp_path / "record")


def test_a_subclass_that_reorders_its_rows_loses_only_the_first_stage(trl_model, tmp_path):
    class Reversing(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return {key: value.flip(0) if value.ndim else value for key, value in batch.items()}

    trainer = grpo.make_trainer(trl_model, tmp_path, GrpoRun(), Reversing)
    replay.record_trl(trainer, tmp_path / "record")
    trainer.train()
    report = replay.audit_step(tmp_path / "record/2")
    assert (report.verdict, undecided(report)) == ("inconclusive", {"advantages.values"})


def test_shallow_depths_run_no_model_and_say_so(record, two_layer_model):
    folder = record(KL, BUGS["KL left out of the loss alone"].plant, model=two_layer_model)
    assert failed(replay.audit_step(folder / "2", depth="documents")) == {"loss.value"}
    folder = record(KL | ONE_STEP, name="honest")
    report = replay.audit_step(folder / "1", depth="weights")
    assert (report.exit_code, "the model was not run" in report.scope) == (0, True)
    assert report.sections["step"]["stages"]["gradient"] == "partial"
    assert report.sections["step"]["stages"]["optimizer"] == "pass"
    assert replay.audit_step(folder / "1", depth="documents").sections["step"]["stages"]["optimizer"] == "partial"
    assert replay.audit_step(folder / "1", depth="weights", require=["gradient.tensors"]).exit_code == 3


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ("linear", "constant", "constant_with_warmup", "cosine", "inverse_sqrt")),
        ("cosine", {"num_cycles": 1.5}),
        ("cosine_with_restarts", {"num_cycles": 3}),
        ("cosine_with_min_lr", {"min_lr": 0.02}),
        ("cosine_with_min_lr", {"min_lr_rate": 0.3}),
        ("polynomial", {"power": 2.0, "lr_end": 0.01}),
    ],
)
@pytest.mark.parametrize("warmup", [0, 3, 0.22])
def test_schedules_are_those_of_transformers(kind, options, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    theirs = transformers.get_scheduler(kind, optimizer, {0.22: 5}.get(warmup, warmup), 20, dict(options))
    stated = {"lr_scheduler_type": kind, "lr_scheduler_kwargs": options, "learning_rate": 0.1, "warmup_steps": warmup}
    for step in range(1, 21):
        assert schedule.learning_rate(Document("", stated), step, 20) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
