"""Plans of many updates against a plain loop in torch, transformers and peft."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from replay.checkpoints.folders import open_folder
from replay.checkpoints.tensors import StoredTensor
from replay.engine import tiles
from replay.engine.engine import Engine
from replay.engine.run import Run, Start
from replay.engine.settings import Settings
from replay.errors import InputError
from replay.models.model import Model
from replay.progress import Progress
from replay.store.store import Store
from replay.training.losses.dual_clip import DualClipLoss, DualClipObjective, Support
from replay.training.optimizers.adamw import AdamW
from replay.training.plan import Lora, Plan, Stage, Weights
from replay.training.rows import Readout, Row, Scores
from simulator.models import load_with_transformers, make_checkpoint
from tests.test_models import SMALL_TILES, random_row

TARGETS = ["q_proj", "o_proj", "up_proj", "down_proj", "in_proj_qkv", "out_proj"]
MINIBATCHES = [[(0, 0.5), (1, 0.5)], [(3, 0.5), (2, 0.5)], [(1, 0.5), (2, 0.5)], [(0, 0.5), (3, 0.5)]]
ROWS = [Row(random_row(length, 3), advantage) for length, advantage in ((20, 1.0), (140, -1.0), (33, -0.5), (9, 2.0))]
PPO = DualClipLoss(clip_ratio=0.2, dual_clip=1.25, keeps_old_policy=True)
ADAM = AdamW(lr=1e-2, eps=1e-4, weight_decay=0.1, max_gradient_norm=0.5)


def policy_logp(model, row, support):
    tokens = torch.from_numpy(row.tokens.tokens)
    logits = model(tokens[None, :-1], use_cache=False).logits[0, row.tokens.prompt_length - 1 :].float()
    if support:
        logits = logits / support.temperature
        top, ids = logits.detach().topk(support.top_k)
        is_kept = top.softmax(-1).cumsum(-1) - top.softmax(-1) < support.top_p
        logits = logits.masked_fill(~torch.zeros_like(logits, dtype=torch.bool).scatter(1, ids, is_kept), -torch.inf)
    return logits.log_softmax(-1).gather(1, tokens[row.tokens.prompt_length :, None])[:, 0]


def plain_training(model, parameters, stages):
    """The losses, and how many tokens each side of the clip stopped."""
    losses, stopped = [], Counter()
    for stage in stages:
        adam, support = stage.optimizer, stage.loss.support
        optimizer = torch.optim.AdamW(parameters, adam.lr, eps=adam.eps, weight_decay=adam.weight_decay)
        with torch.no_grad():
            olds = [policy_logp(model, row, support) for row in stage.rows]
        for minibatch in stage.minibatches:
            total = 0
            for number, weight in minibatch:
                advantage, old = stage.rows[number].advantage, olds[number]
                logp = policy_logp(model, stage.rows[number], support)
                counts = old.isfinite() & logp.isfinite()
                ratio = (logp[counts] - old[counts]).exp()
                loss = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
                if advantage < 0:
                    loss = loss.clamp(max=-advantage * stage.loss.dual_clip)
                    stopped.update(low=int((ratio < 0.8).sum()), dual=int((ratio > stage.loss.dual_clip).sum()))
                else:
                    stopped.update(high=int((ratio > 1.2).sum()))
                total = total + weight * loss.sum() / old.isfinite().sum()
            optimizer.zero_grad()
            total.backward()
            torch.nn.utils.clip_grad_norm_(parameters, adam.max_gradient_norm)
            optimizer.step()
            losses.append(total.item())
    return losses, stopped


def replayed(plan, model, settings=Settings(tiling=SMALL_TILES)):
    with ExitStack() as stack:
        losses = []
        for update in Run(Engine(settings, Store(), Progress()), plan, Start(model)).updates(stack):
            losses.append(update.scored.objective_loss)
        return losses, {name: update.step.result(name, 0, each.size)[0] for name, each in update.step.weights.items()}


def assert_same_training(found, model, parameters, stages):
    before = {name: each.detach().clone() for name, each in parameters.items()}
    losses, stopped = plain_training(model, list(parameters.values()), stages)
    assert found[0] == pytest.approx(losses, rel=1e-3, abs=1e-5)
    assert found[1].keys() == parameters.keys()
    for name, parameter in parameters.items():
        expected = parameter.detach().numpy().ravel()
        assert np.linalg.norm(found[1][name] - expected) < 2e-3 * (parameter - before[name]).norm(), name
    return stopped


def adapted(tmp_path, seed=0):
    """One adapter on one base, in peft and in our engine."""
    folder = make_checkpoint(tmp_path / "base", "qwen3_5_text", initializer_range=0.1)
    torch.manual_seed(seed)
    model = get_peft_model(load_with_transformers(folder, torch.float32)[0], LoraConfig(r=4, target_modules=TARGETS))
    factors = {
        name.removeprefix("base_model.model.").replace(".default", ""): each
        for name, each in model.named_parameters()
        if each.requires_grad
    }
    with torch.no_grad():
        for factor in factors.values():
            factor.normal_(std=0.05)
    (adapter := tmp_path / f"adapter-{seed}").mkdir()
    save_file({name: each.detach() for name, each in factors.items()}, adapter / "adapter.safetensors")
    scales = {name.rpartition(".lora_")[0]: 8 / 4 for name in factors}
    base = Model.of(open_folder(folder, Progress()))
    return model, factors, base.with_adapter(open_folder(adapter, Progress()).tensors, scales)


@pytest.mark.parametrize("support", [None, Support(temperature=0.9, top_k=250, top_p=0.97)])
def test_lora_over_two_stages_of_clipped_updates(tmp_path, support):
    theirs, factors, model = adapted(tmp_path)
    stage = Stage(ROWS, replace(PPO, support=support), ADAM, MINIBATCHES)
    stages = [stage, replace(stage, optimizer=replace(ADAM, lr=3e-3), minibatches=MINIBATCHES[:2])]
    stopped = assert_same_training(replayed(Plan(Lora(), stages), model), theirs, factors, stages)
    assert min(stopped[side] for side in ("low", "high", "dual")) > 0


@pytest.mark.parametrize("advantage", [1.5, -0.7, 0.0])
def test_the_clip_and_the_dual_clip_at_every_ratio(advantage):
    """Against verl's formula under autograd, on each side of every corner."""
    ratios = torch.tensor([1e-12, 0.1, 0.79, 0.81, 1, 1.19, 1.21, 2.9, 3.1, 50, 1e12], dtype=torch.float64)
    logp = torch.linspace(-30, -28, len(ratios), dtype=torch.float64, requires_grad=True)
    old = logp.detach() - ratios.log()
    ratio = (logp - old).clamp(-20, 20).exp()
    losses = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2))
    if advantage < 0:
        losses = losses.clamp(max=-advantage * 3)
    (0.25 * losses.mean()).backward()
    rule = DualClipLoss(clip_ratio=0.2, dual_clip=3.0)
    tokens = random_row(len(ratios) + 1, 1)
    no_top = np.empty((len(ratios), 0))
    found = DualClipObjective(rule, tokens, advantage, old_K=old.numpy())(
        Scores(logp.detach().numpy(), no_top, no_top), 0.25
    )
    assert found.loss == pytest.approx(0.25 * losses.mean().item(), rel=1e-12)
    np.testing.assert_allclose(found.dlogp_K, logp.grad.numpy(), rtol=1e-12)


@pytest.mark.parametrize("has_master", [True, False])
def test_whole_weights_train_through_their_master_or_their_own_type(tmp_path, has_master):
    folder = make_checkpoint(tmp_path / "model", "llama", tied=True, initializer_range=0.1)
    theirs, parameters = load_with_transformers(folder, torch.float32)
    frozen = frozenset(name for name in parameters if "layers.0." in name)
    trained = {name: each for name, each in parameters.items() if name not in frozen}
    adam = replace(ADAM, lr=2e-5)
    plan = Plan(Weights(frozen, has_master), [Stage(ROWS, replace(PPO, keeps_old_policy=False), adam, MINIBATCHES)])
    _, found = replayed(plan, Model.of(open_folder(folder, Progress())))
    masters = {name: each.detach().clone() for name, each in trained.items()}
    optimizer = torch.optim.AdamW(masters.values(), adam.lr, eps=adam.eps, weight_decay=adam.weight_decay)
    for minibatch in MINIBATCHES:
        theirs.zero_grad()
        for name, master in masters.items():
            trained[name].data.copy_(master.bfloat16())
            if not has_master:
                master.copy_(master.bfloat16())
        sum(
            -weight * ROWS[row].advantage * policy_logp(theirs, ROWS[row], None).mean() for row, weight in minibatch
        ).backward()
        for name, master in masters.items():
            master.grad = trained[name].grad
        torch.nn.utils.clip_grad_norm_(masters.values(), adam.max_gradient_norm)
        optimizer.step()
    assert found.keys() == masters.keys()
    for name, master in masters.items():
        assert np.median(np.abs(found[name] - master.numpy().ravel())) < 0.01 * adam.lr, name


def test_an_update_in_which_no_token_counts_does_not_advance_the_optimizer(tmp_path):
    model = adapted(tmp_path)[2]
    loss = replace(PPO, support=Support(temperature=1, top_k=40, top_p=0.9))
    unlikely = (Row(random_row(1 + length, 1 + length), 1.0) for length in range(50))
    engine = Engine(Settings(), Store(), Progress())
    scorer = Run(engine, Plan(Lora(), []), Start(model))
    rows = [ROWS[1], next(row for row in unlikely if loss.prepare([row], scorer)[0].is_empty)]
    with_empty, without = (
        replayed(Plan(Lora(), [Stage(rows, loss, ADAM, [[(row, 1.0)] for row in order])]), model)
        for order in ([0, 1, 0, 1], [0, 0])
    )
    assert with_empty[0] == [without[0][0], 0, without[0][1], 0]
    assert all(np.array_equal(values, without[1][name]) for name, values in with_empty[1].items())


def test_frozen_weights_are_read_once_and_get_no_gradient(tmp_path, monkeypatch):
    model = adapted(tmp_path)[2]
    reads, summed = Counter(), set()
    bits, add = StoredTensor.bits, tiles.Accumulator.add
    monkeypatch.setattr(StoredTensor, "bits", lambda self, *span: reads.update([(self, span)]) or bits(self, *span))
    monkeypatch.setattr(tiles.Accumulator, "add", lambda self, name, *rest: summed.add(name) or add(self, name, *rest))
    replayed(Plan(Lora(), [Stage(ROWS, PPO, ADAM, MINIBATCHES)] * 2), model)
    assert {times for (tensor, _), times in reads.items() if "lora" not in tensor.name} == {1}
    assert summed
    assert all("lora" in name for name in summed)


def test_threads_and_memory_change_no_byte_of_a_long_plan(tmp_path, store_root):
    model = adapted(tmp_path)[2]
    plan = Plan(Lora(), [Stage(ROWS, PPO, ADAM, MINIBATCHES)])
    roomy = replayed(plan, model, Settings(threads=1))
    tight = replayed(plan, model, Settings(threads=3, max_memory=10**6))
    assert roomy[0] == tight[0]
    assert all(np.array_equal(values, tight[1][name]) for name, values in roomy[1].items())
    assert [*(store_root / "scratch").iterdir(), *(store_root / "checkouts").iterdir()] == []


def test_cached_scores_are_never_another_adapters(tmp_path):
    first, second = (adapted(tmp_path, seed)[2] for seed in (0, 1))
    rescaled = replace(first, adapter_scales=dict.fromkeys(first.adapter_scales, 1.0))
    engine = Engine(Settings(), Store(), Progress())
    scores = [engine.score(each, [ROWS[0].tokens], Readout(), "")[0] for each in (first, second, rescaled)]
    scores += engine.score(first, [ROWS[0].tokens], Readout(temperature=2), "")
    assert len({each.logp_K.tobytes() for each in scores}) == 4


def test_an_adapter_of_another_model_is_refused(tmp_path):
    model = adapted(tmp_path)[2]
    other = Model.of(open_folder(make_checkpoint(tmp_path / "other", "qwen3_5_text", hidden_size=32), Progress()))
    with pytest.raises(InputError, match="fit none of its projections"):
        other.with_adapter({name: each for name, each in model.tensors.items() if "lora" in name}, model.adapter_scales)
