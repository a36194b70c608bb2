"""Each rule and knob against the simulator's trainer and optimizer, which import nothing of the product."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import replay
from replay import bf16
from replay.checkpoints.folders import open_folder
from replay.engine.step import Step
from replay.progress import Progress
from replay.training.optimizers.sign_step import SignStep
from simulator import optimizer
from simulator.lies import Lie
from simulator.publisher import LIVELY, Publisher, start
from simulator.trainer import Rules
from tests.helpers import failed

DIRECTION = replace(LIVELY, step="direction")
KNOBS = [
    {"lr": 1e-5},
    {"lr": 8e-5},
    {"kl": 0.5},
    {"step_mult": 3},
    {"adam_eps": 1e-3},
    {"weight_decay": 30.0, "clamp_mode": "global_norm"},
    {"clamp_mode": "global_norm", "lr": 8e-5},
    {"clamp_mode": "both", "global_norm_cap": 1e-3},
    {"adv_center": "none"},
    {"adv_center": "group_norm"},
    {"adv_clip": 0.3},
    {"loss_agg": "token_mean"},
    *({f"lr_scale_{part}": 0.25} for part in ("lm_head", "embed", "attn", "mlp", "early")),
    {"lr_scale_late": 0.0},
]
RULES = [replace(DIRECTION, miner=knobs) for knobs in KNOBS] + [
    replace(DIRECTION, support=(0.7, 100, 0.5)),
    replace(DIRECTION, freeze=("embed_tokens", "layers.0.")),
    replace(DIRECTION, norm_cap=1e-3),
    replace(DIRECTION, step="master"),
]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    run = start(tmp_path_factory.mktemp("plain"), "llama")
    trainer = run.trainer(DIRECTION, sizes=(5, 1, 3))
    return trainer, run.publish(1, trainer, free_file=True)


@pytest.mark.parametrize("rules", RULES, ids=lambda rules: str(rules.miner or RULES.index(rules)))
def test_each_setting_changes_the_step_and_is_replayed(tmp_path, plain, rules):
    trainer, default = plain
    run = Publisher(tmp_path / "site", trainer.head, trainer.reference)
    turn = run.publish(1, run.trainer(rules, tasks=trainer.tasks), free_file=True)
    assert turn["candidate"]["id"] != default["candidate"]["id"]
    report = replay.audit_turn(1, run.site)
    assert report.exit_code == 0, [check for check in report.checks if check.status != "pass"]
    assert report.sections["weights"]["differing"] <= 5


@pytest.mark.parametrize("norm_cap", [1.0, 1e-4])
def test_the_step_is_adamw_plus_the_caps(tmp_path, norm_cap):
    torch.manual_seed(0)
    shapes = {"big.weight": ((600, 500), 0.05), "small.weight": ((300, 200), 2e-3), "a.bias": ((900,), 1e-3)}
    old = {name: (torch.randn(shape) * scale).bfloat16() for name, (shape, scale) in shapes.items()}
    gradient = {name: torch.randn(w.shape) * 10 ** torch.empty(w.shape).uniform_(-9, 0) for name, w in old.items()}
    parameters = {name: w.double().requires_grad_() for name, w in old.items()}
    for name, parameter in parameters.items():
        parameter.grad = gradient[name].double()
    torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0)
    groups = [{"params": [p], "weight_decay": 0.01 * (p.ndim > 1)} for p in parameters.values()]
    torch.optim.AdamW(groups, lr=5e-7, eps=1e-8).step()
    moves = {name: p.detach() - old[name].double() for name, p in parameters.items()}
    moves = {n: d * min(1, 2e-5 * (1 - 1e-6) * old[n].double().norm() / d.norm()) for n, d in moves.items()}
    shrink = min(1, norm_cap / torch.cat([d.flatten() for d in moves.values()]).norm())
    save_file(old, tmp_path / "model.safetensors")
    tensors = open_folder(tmp_path, Progress()).tensors
    step = Step(
        tensors, lambda name, a, b: gradient[name].numpy().ravel()[a:b], SignStep(5e-7, 1e-8, 0.01, 2e-5, norm_cap, 1.0)
    )
    assert sum(factor < max(step.rule.factors.values()) for factor in step.rule.factors.values()) == 2
    assert (step.rule.raw_norm > norm_cap) == (norm_cap < 1)
    for name, tensor in tensors.items():
        expected = (old[name].double() + shrink * moves[name]).float().bfloat16().float().numpy().ravel()
        assert (expected != tensor.values()).any()
        np.testing.assert_array_equal(bf16.widen(bf16.narrow(step.result(name, 0, tensor.size)[0])), expected)


@pytest.mark.parametrize("rules", [Rules(), LIVELY, Rules(tensor_cap=1.0), Rules(norm_cap=1e-5)])
@pytest.mark.parametrize("name", ["layers.0.up.weight", "layers.0.up.bias"])
def test_the_sign_steps_range_holds_every_step_and_is_no_wider(rules, name):
    torch.manual_seed(0)
    w = (torch.randn(200, 100) * 10 ** torch.empty(200, 100).uniform_(-7, 0)).bfloat16().float()
    step = SignStep(rules.lr, 1e-8, 0.01, rules.tensor_cap, rules.norm_cap, 1.0)
    lowest, highest = step.value_range(w.numpy(), decayed=name.endswith("weight"))

    def stepped(gradient, rules):
        return optimizer.step({name: w}, {name: gradient}, rules)[0][name].numpy()

    scattered = torch.randn(w.shape) * 10 ** torch.empty(w.shape).uniform_(-12, 3)
    for gradient in (scattered, scattered.sign(), torch.zeros(w.shape)):
        new = stepped(gradient, rules)
        assert ((lowest <= new) & (new <= highest)).all()
    uncapped = replace(rules, tensor_cap=1.0, norm_cap=1.0, max_gradient_norm=1e9)
    np.testing.assert_array_equal(lowest, stepped(torch.ones(w.shape), uncapped))
    np.testing.assert_array_equal(highest, stepped(-torch.ones(w.shape), uncapped))


ZEROS = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def run_with_zeros(tmp_path, plain):
    """Its head has one tensor that is all zero."""
    trainer = plain[0]
    zeros = torch.zeros_like(optimizer.read_tensors(trainer.head)[ZEROS])
    optimizer.write_like(trainer.head, {ZEROS: zeros}, tmp_path / "head")
    return Publisher(tmp_path / "site", tmp_path / "head", trainer.reference)


@pytest.mark.parametrize("knobs", [{}, {"step_mult": 3}, {"lr": 8e-5, "clamp_mode": "both"}], ids=str)
def test_a_tensor_of_zeros_has_no_cap(run_with_zeros, knobs):
    run = run_with_zeros
    run.publish(1, run.trainer(replace(DIRECTION, miner=knobs)), free_file=True)
    assert run.master[ZEROS].any()
    report = replay.audit_turn(1, run.site)
    assert report.exit_code == 0, [check for check in report.checks if check.status != "pass"]
    assert report.sections["weights"]["differing"] <= 20


def test_a_trainer_that_caps_a_tensor_of_zeros_at_nothing_is_not_accused(run_with_zeros):
    run = run_with_zeros
    caps_at_nothing = Lie(rules=lambda rules: replace(rules, freeze=(ZEROS,)), hides_norm=False)
    run.publish(1, run.trainer(replace(DIRECTION, miner={"step_mult": 3})), free_file=True, lie=caps_at_nothing)
    assert not run.master[ZEROS].any()
    report = replay.audit_turn(1, run.site)
    assert (report.verdict, failed(report)) == ("inconclusive", set())
