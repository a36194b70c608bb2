"""Our layers against transformers, one rollout at a time."""

import numpy as np
import pytest
import torch

from replay.checkpoints.folders import open_folder
from replay.engine.engine import Engine
from replay.engine.job import Term
from replay.engine.settings import Settings, Tiling
from replay.models.model import Model
from replay.progress import Progress
from replay.store.store import Store
from replay.training.losses.dual_clip import DualClipLoss, DualClipObjective
from replay.training.rows import Readout, TokenRow
from simulator.models import FAMILIES, VOCABULARY, load_with_transformers, make_checkpoint

PLAIN = DualClipLoss(clip_ratio=0.2, dual_clip=3.0)
SMALL_TILES = Tiling(tokens=128, vocabulary_rows=100, gradient_values=2048, attention_block=48)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CASES = [(family, tied, {}) for family in FAMILIES for tied in (False, True)] + [
    ("llama", False, {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE}),
    ("qwen3", False, {"attention_bias": True, "num_key_value_heads": 4}),
    ("qwen2", False, {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    ("qwen3_5_text", False, {"linear_num_key_heads": 4, "linear_conv_kernel_dim": 2}),
]


def random_row(length, prompt_length=1):
    """A row that runs `length` positions."""
    return TokenRow(np.random.default_rng(length).integers(0, VOCABULARY, length + 1), prompt_length)


def oracle(model, parameters, row):
    tokens = torch.from_numpy(row.tokens)
    model.zero_grad()
    logits = model(tokens[None, :-1], use_cache=False).logits[0, row.prompt_length - 1 :]
    logp = logits.float().log_softmax(-1).gather(1, tokens[row.prompt_length :, None])[:, 0]
    (-logp.mean()).backward()
    return logp.detach().numpy(), {name: each.grad.float().numpy().ravel() for name, each in parameters.items()}


def ours(folder, row, settings):
    model = Model.of(open_folder(folder, Progress()))
    engine = Engine(settings, Store(), Progress())
    terms = [Term(DualClipObjective(PLAIN, row, advantage=1.0), weight=1.0)]
    with engine.gradient(model, frozenset(model.tensors), terms, Readout()) as (gradient, scores):
        return scores[0].logp_K, {name: gradient.read(name, 0, each.size) for name, each in model.tensors.items()}


def assert_matches(found, expected):
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-4, atol=1e-6)
    floor = 1e-6 * max(np.linalg.norm(gradient) for gradient in expected[1].values())
    for name, gradient in expected[1].items():
        assert np.linalg.norm(found[1][name] - gradient) <= 1e-4 * np.linalg.norm(gradient) + floor, name


@pytest.mark.parametrize(("family", "tied", "overrides"), CASES)
def test_logprobs_and_every_gradient_match_transformers(tmp_path, family, tied, overrides):
    folder = make_checkpoint(tmp_path / "model", family, tied=tied, initializer_range=0.1, **overrides)
    model, parameters = load_with_transformers(folder, torch.float32)
    for row in [*(random_row(length) for length in (1, 63, 64, 65, 300)), random_row(257, prompt_length=140)]:
        expected = oracle(model, parameters, row)
        assert_matches(ours(folder, row, Settings()), expected)
        assert_matches(ours(folder, row, Settings(forced_tiling=SMALL_TILES, threads=2)), expected)


def test_fp64_matches_transformers(tmp_path):
    folder = make_checkpoint(tmp_path / "model", "qwen3_5")
    row = random_row(200)
    found = ours(folder, row, Settings(precision="fp64", forced_tiling=SMALL_TILES))
    assert found[0].dtype == np.float64
    assert_matches(found, oracle(*load_with_transformers(folder, torch.float32), row))


@pytest.mark.parametrize("family", ["qwen3_5", "llama"])
def test_bf16_is_about_as_noisy_as_transformers_in_bf16(tmp_path, family):
    folder = make_checkpoint(tmp_path / "model", family)
    row = random_row(200)
    exact = ours(folder, row, Settings())[1]
    theirs = oracle(*load_with_transformers(folder, torch.bfloat16), row)[1]
    rounded = ours(folder, row, Settings(precision="bf16"))[1]
    ours_off, theirs_off = (
        np.hypot.reduce([np.linalg.norm(g[n] - exact[n]) for n in theirs]) for g in (rounded, theirs)
    )
    assert 0.6 < ours_off / theirs_off < 1.5
