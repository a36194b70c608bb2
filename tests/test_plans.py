"""Plans of many updates against a plain loop in torch, transformers and peft."""

import shutil
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from replay.checkpoints.folders import open_folder
from replay.checkpoints.tensors import StoredTensor
from replay.engine import contexts, divergence, job, machine, tiles
from replay.engine.course import Course
from replay.engine.engine import Engine
from replay.engine.logits import _largest
from replay.engine.settings import Settings
from replay.errors import InputError
from replay.models import linear_attention
from replay.models.model import Model
from replay.progress import Progress
from replay.store.store import Store
from replay.training.derail import Derail
from replay.training.losses.dual_clip import DualClipLoss, DualClipObjective, Support
from replay.training.losses.support_and_sft import SupportAndSft
from replay.training.optimizers.adamw import AdamW
from replay.training.plan import Lora, Plan, Stage
from replay.training.rows import Readout, Row, Scores
from simulator.models import load_with_transformers, make_checkpoint
from tests.test_models import SMALL_TILES, random_row

TARGETS = ["q_proj", "o_proj", "up_proj", "down_proj", "in_proj_qkv", "out_proj"]
MINIBATCHES = [[(0, 0.5), (1, 0.5)], [(3, 0.5), (2, 0.5)], [(1, 0.5), (2, 0.5)], [(0, 0.5), (3, 0.5)]]
ROWS = [Row(random_row(length, 3), advantage) for length, advantage in ((20, 1.0), (140, -1.0), (33, -0.5), (9, 2.0))]
MIXED = [ROWS[0], replace(ROWS[1], capped=True), ROWS[2], replace(ROWS[3], is_imitated=True)]
PPO = SupportAndSft(0.2, 1.25, Support(0.9, top_k=250, top_p=0.97), Derail(window=32, threshold=-3, tail=40), 0.5)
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
            for row, old in zip(stage.rows, olds, strict=True):
                if row.capped:
                    assert policy_logp(model, row, None)[:32].mean() < -3
                    old[32 + 40 :] = -torch.inf
        for minibatch in stage.minibatches:
            total = 0
            for number, weight in minibatch:
                if stage.rows[number].is_imitated:
                    total = total - weight * stage.loss.sft_weight * policy_logp(model, stage.rows[number], None).mean()
                    continue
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


def replayed(plan, model, settings=Settings(forced_tiling=SMALL_TILES), *, stop=None, progress=Progress()):
    with Course.opened(Engine(settings, Store(), progress), plan, model, {}) as course:
        course.run_to(stop or plan.updates)
        return course.point.history.losses, {name: each.values() for name, each in course.point.weights.items()}


def assert_same_bytes(first, second):
    assert list(first[0]) == list(second[0])
    assert all(np.array_equal(values, second[1][name]) for name, values in first[1].items())


def assert_same_training(found, model, parameters, stages):
    before = {name: each.detach().clone() for name, each in parameters.items()}
    losses, stopped = plain_training(model, list(parameters.values()), stages)
    assert found[0] == pytest.approx(losses, rel=1e-3, abs=1e-5)
    assert found[1].keys() == parameters.keys()
    for name, parameter in parameters.items():
        expected = parameter.detach().numpy().ravel()
        assert np.linalg.norm(found[1][name] - expected) < 2e-3 * (parameter - before[name]).norm(), name
    return stopped


def adapted(tmp_path, seed=0, targets=TARGETS, tied=False):
    """One adapter on one base, in peft and in our engine."""
    folder = make_checkpoint(tmp_path / "base", "qwen3_5_text", tied=tied, initializer_range=0.1)
    torch.manual_seed(seed)
    model = get_peft_model(load_with_transformers(folder, torch.float32)[0], LoraConfig(r=4, target_modules=targets))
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


@pytest.mark.parametrize("targets", [TARGETS, ["down_proj"], ["v_proj"]], ids=" ".join)
def test_lora_over_two_stages_of_clipped_updates(tmp_path, targets):
    """The backward pass ends in the first mixer, in the first MLP, or above the first layer."""
    theirs, factors, model = adapted(tmp_path, targets=targets)
    stage = Stage(MIXED, PPO, ADAM, MINIBATCHES)
    stages = [stage, replace(stage, optimizer=replace(ADAM, lr=3e-3), minibatches=MINIBATCHES[:2])]
    stopped = assert_same_training(replayed(Plan(Lora(), stages), model), theirs, factors, stages)
    assert min(stopped[side] for side in ("low", "high", "dual")) > 0 or targets != TARGETS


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


def test_an_update_in_which_no_token_counts_does_not_advance_the_optimizer(tmp_path):
    model = adapted(tmp_path)[2]
    loss = replace(PPO, support=Support(temperature=1, top_k=40, top_p=0.9))
    short = [Row(random_row(1 + length, 1 + length), 1.0) for length in range(8)]
    scores = Engine(Settings(), Store(), Progress()).score(model, [row.tokens for row in short], loss.readout, "")
    unlikely = next(row for row, each in zip(short, scores, strict=True) if row.tokens.targets not in each.top_ids_KN)
    with_empty, without = (
        replayed(Plan(Lora(), [Stage([ROWS[1], unlikely], loss, ADAM, [[(row, 1.0)] for row in order])]), model)
        for order in ([0, 1, 0, 1], [0, 0])
    )
    assert_same_bytes(with_empty, ([without[0][0], 0, without[0][1], 0], without[1]))
    # A first update learns that it is empty only from its own forward pass. A decay would show that Adam had moved.
    _, after = replayed(Plan(Lora(), [Stage([unlikely], loss, ADAM, [[(0, 1.0)]])]), model)
    assert all(np.array_equal(values, model.tensors[name].values()) for name, values in after.items())


@pytest.mark.parametrize("tied", [False, True])
def test_frozen_weights_are_read_once_and_get_no_gradient(tmp_path, monkeypatch, tied):
    model = adapted(tmp_path, tied=tied)[2]
    monkeypatch.setattr(machine, "has_native_bf16", lambda _: False)  # Then both precisions hold weights alike.
    reads, summed = Counter(), set()
    bits, add = StoredTensor.bits, contexts.Accumulator.add
    monkeypatch.setattr(StoredTensor, "bits", lambda self, *span: reads.update([(self, span)]) or bits(self, *span))
    monkeypatch.delattr(StoredTensor, "row_bits")
    monkeypatch.setattr(
        contexts.Accumulator, "add", lambda self, name, *rest: summed.add(name) or add(self, name, *rest)
    )
    plan = Plan(Lora(), [Stage(ROWS, PPO, ADAM, MINIBATCHES[:2])] * 2)
    engine = Engine(Settings(), Store(), Progress())
    for each in (engine, engine.in_precision("bf16")):
        with Course.opened(each, plan, model, {}) as course:
            course.run_to(plan.updates)
    assert {times for (tensor, _), times in reads.items() if "lora" not in tensor.name} == {1}
    assert summed
    assert all("lora" in name for name in summed)


TWO_STAGES = Plan(Lora(), [Stage(MIXED, PPO, ADAM, MINIBATCHES[:3]), Stage(ROWS, PPO, ADAM, MINIBATCHES[:3])])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_threads_memory_and_interruptions_change_no_byte(tmp_path, monkeypatch, precision):
    model = adapted(tmp_path)[2]
    roomy = replayed(TWO_STAGES, model, Settings(precision, threads=1))

    class Interrupting(Progress):
        """It lets each run go a little further than the last."""

        calls, allowed = count(), 0

        def advance(self, amount):
            if next(self.calls) >= self.allowed:
                raise KeyboardInterrupt

    monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / "another store"))
    tight = Settings(precision, threads=3, max_memory=10**6)
    for stops in count():
        Interrupting.calls, Interrupting.allowed = count(), 3 + 7 * stops
        with suppress(KeyboardInterrupt):
            assert_same_bytes(replayed(TWO_STAGES, model, tight, progress=Interrupting()), roomy)
            break
    assert stops > 2


@pytest.mark.parametrize(
    "squeezed", [{}, {"stash_bytes": 0, "keep_bytes": 0}], ids=["resident", "spilled and run again"]
)
def test_threads_that_run_ahead_into_the_next_layer_change_no_byte(tmp_path, monkeypatch, squeezed):
    model = adapted(tmp_path)[2]
    plan = Plan(Lora(), TWO_STAGES.stages[:1])
    alone = replayed(plan, model, Settings(threads=1, forced_tiling=SMALL_TILES))
    plan_memory, overlaps = job.plan_memory, set()

    def planned(*arguments, **options):
        memory = replace(plan_memory(*arguments, **options), **squeezed)
        overlaps.add(memory.overlaps_layers)
        return memory

    monkeypatch.setattr(job, "plan_memory", planned)
    monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / "another store"))
    assert_same_bytes(replayed(plan, model, Settings(threads=3, forced_tiling=SMALL_TILES)), alone)
    assert overlaps == {True}


@pytest.mark.parametrize("damaged", ["5/weights", "5/exp_avg_sq", "5/point", "3/weights", "scores-1/*"])
def test_a_damaged_resume_point_is_passed_over(tmp_path, store_root, damaged):
    model = adapted(tmp_path)[2]
    plan = Plan(
        Lora(),
        [
            replace(stage, rows=[replace(row, tokens=row.tokens.cut(6)) for row in stage.rows])
            for stage in TWO_STAGES.stages
        ],
    )
    replayed(plan, model, stop=5)
    (folder,) = (store_root / "replays").iterdir()
    copy = shutil.copytree(folder, tmp_path / "stopped")
    whole = replayed(plan, model)
    assert sorted(path.name for path in folder.iterdir()) == ["6"]
    shutil.rmtree(folder)
    copy.rename(folder)
    files = list(folder.glob(damaged))
    assert files
    for file in files:
        file.write_bytes(file.read_bytes()[:-5] + b"12345")
    assert_same_bytes(replayed(plan, model), whole)


def test_the_time_left_is_that_of_all_the_updates_that_are_left(tmp_path):
    model = adapted(tmp_path)[2]
    replayed(TWO_STAGES, model, stop=2)
    starts, amounts = [], []
    progress = Progress()
    progress.start, progress.advance = lambda *work: starts.append(work), amounts.append
    replayed(TWO_STAGES, model, progress=progress)
    assert starts == [("Replaying 4 updates in fp32", pytest.approx(sum(amounts)))]
    assert max(amounts) < sum(amounts) / 10


def test_a_trainer_whose_convolution_is_narrow_is_followed_there(tmp_path):
    """In bf16 alone, and with the very bits of a convolution that sums in fp32 and gives bf16 to torch's SiLU.

    torch's own bf16 convolution is no oracle: on a processor without bf16, its backward pass rounds each partial sum.
    """
    torch.manual_seed(0)
    x, kernel, dy = (torch.randn(*shape).bfloat16() for shape in ((50, 16), (16, 1, 4), (50, 16)))
    x.requires_grad_()
    sums = torch.nn.functional.conv1d(x.float().T[None], kernel.float(), padding=3, groups=16)[0, :, :50]
    y = torch.nn.functional.silu(sums.bfloat16()).T
    y.backward(dy)

    def agreement(is_narrow):
        arithmetic = contexts.Arithmetic(SMALL_TILES, True, is_narrow, multiplies_in_bf16=False)
        use = contexts.BlockInUse(
            None,
            arithmetic,
            None,
            None,
            {"linear_attn.conv1d.weight": kernel.float()},
        )
        tile = tiles.Tile(0, 0, 0, 50, random_row(51, 1).cut(50))
        ours, back = linear_attention._convolve(contexts.TileContext(use, tile), x.detach().float())
        return min((ours == y).float().mean(), (back(dy.float()) == x.grad).float().mean())

    assert agreement(True) > 0.98
    assert agreement(False) < 0.9
    model = adapted(tmp_path)[2]
    plan = Plan(Lora(), [Stage(ROWS, PPO, ADAM, [[(0, 1.0)]])])
    for precision, differs in (("bf16", True), ("fp32", False)):
        first, second = (replayed(plan, model, Settings(precision, narrow_convolution=on))[1] for on in (True, False))
        assert any(not np.array_equal(values, second[name]) for name, values in first.items()) == differs


def test_the_kl_is_transformers_over_every_slice_tile_and_wave(tmp_path, monkeypatch):
    theirs, _, model = adapted(tmp_path)
    monkeypatch.setattr(divergence, "ON_DISK_TOKENS", 170)
    monkeypatch.setattr(divergence, "LEAST_TOKENS_IN_MEMORY", 30)
    expected = []
    for row in ROWS:
        tokens = torch.from_numpy(row.tokens.tokens)[None, :-1]
        with torch.no_grad():
            new = theirs(tokens).logits[0, 2:].log_softmax(-1)
            with theirs.disable_adapter():
                expected.append(float((new.exp() * (new - theirs(tokens).logits[0, 2:].log_softmax(-1))).sum()))
    rows = [row.tokens for row in ROWS]
    found = [
        divergence.divergences(Engine(settings, Store(), Progress()), model, model.without_adapter(), rows)
        for settings in (
            Settings(threads=1, forced_tiling=SMALL_TILES),
            Settings(threads=3, max_memory=10**6, forced_tiling=SMALL_TILES),
        )
    ]
    assert found[0] == found[1] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("max_memory", "threads"), [(None, 3), (10**6, 1)])
def test_the_kl_starts_no_more_threads_than_fit_in_memory(tmp_path, monkeypatch, max_memory, threads):
    model, started, workers = adapted(tmp_path)[2], [], divergence.Workers
    monkeypatch.setattr(divergence, "Workers", lambda count, prepare: started.append(count) or workers(count, prepare))
    engine = Engine(Settings(threads=3, max_memory=max_memory, forced_tiling=SMALL_TILES), Store(), Progress())
    divergence.divergences(engine, model, model.without_adapter(), [ROWS[0].tokens])
    assert started == [threads]


@pytest.mark.parametrize("width", [272, 1280, 4096, 4100])
def test_the_largest_logits_are_topks(width):
    values = torch.randn(9, width, generator=torch.Generator().manual_seed(width))
    values[0, :: width // 16] += 10
    assert all(map(torch.equal, _largest(values, 20), values.topk(20)))
    tied = values.mul(4).round()
    top, ids = _largest(tied, 20)
    assert torch.equal(top, tied.topk(20).values)
    assert torch.equal(top, tied.gather(1, ids))
    assert all(len(set(row)) == 20 for row in ids.tolist())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_gpu_trains_an_adapter_and_measures_its_kl_as_a_cpu_does(tmp_path):
    model = adapted(tmp_path)[2]
    rows = [row.tokens for row in ROWS]
    losses, sums = {}, {}
    for device in ("cpu", "cuda"):
        settings = Settings(device=device, forced_tiling=SMALL_TILES)
        losses[device] = replayed(TWO_STAGES, model, settings)[0]
        sums[device] = divergence.divergences(
            Engine(settings, Store(), Progress()), model, model.without_adapter(), rows
        )
    assert losses["cuda"] == pytest.approx(losses["cpu"], rel=1e-3, abs=1e-4)
    assert sums["cuda"] == pytest.approx(sums["cpu"], rel=1e-4)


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
