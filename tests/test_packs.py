"""Short rollouts that share products, gradients formed at probes alone, bf16 products, and reading ahead."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from replay.checkpoints.folders import open_folder
from replay.engine import addends, job, machine, stream
from replay.engine.accumulator import Probes
from replay.engine.engine import Engine
from replay.engine.job import Term
from replay.engine.loading import Loader
from replay.engine.settings import Settings, Tiling
from replay.engine.tiles import packed_rows
from replay.errors import InputError
from replay.models.model import Model
from replay.progress import Progress
from replay.store.store import Store
from replay.training.losses.dual_clip import DualClipObjective
from replay.training.rows import Readout
from simulator.models import load_with_transformers, make_checkpoint
from tests.test_models import PLAIN, SMALL_TILES, oracle, random_row

TILING = replace(SMALL_TILES, delta_chunk=16)
ROWS = [random_row(*shape) for shape in ((20, 5), (3, 1), (40, 30), (150, 140), (30, 1), (17, 2), (25, 9), (33, 4))]
ADVANTAGES = [1, -1, 2, 1, 1, 0, -2, 1]
TERMS = [Term(DualClipObjective(PLAIN, row, float(each)), 1.0) for row, each in zip(ROWS, ADVANTAGES, strict=True)]
ACTIVE = np.flatnonzero(ADVANTAGES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("packs") / "model", "qwen3_5_text", tied=True, attention_bias=True)


@pytest.fixture(scope="module")
def model(folder):
    return Model.of(open_folder(folder, Progress()))


@pytest.fixture(scope="module")
def probes(model):
    random = np.random.default_rng(0)
    positions = {name: np.unique(random.integers(each.size, size=30)) for name, each in model.tensors.items()}
    return Probes(positions, range(len(ROWS)))


def engine(**options):
    return Engine(Settings(forced_tiling=TILING, **options), Store(), Progress())


def by_row(model, probes, **options):
    """Each tensor's gradient at its probes, for each row that has one."""
    with engine(**options).gradient(model, frozenset(probes.positions), TERMS, Readout(), probes) as (gradient, _):
        return {name: gradient.unit_gradients(name, ACTIVE) for name in probes.positions}


def distance(found, expected):
    return np.hypot.reduce([np.linalg.norm(found[name] - expected[name]) for name in expected])


def test_consecutive_short_rows_share_a_pack_if_they_train_alike():
    assert packed_rows(ROWS, TILING) == [range(3), range(3, 4), range(4, 7), range(7, 8)]
    trains = [term.has_gradient for term in TERMS]
    assert packed_rows(ROWS, TILING, trains) == [range(3), range(3, 4), range(4, 5), range(5, 6), range(6, 8)]
    assert packed_rows([ROWS[0], ROWS[1].cut(0), ROWS[0]], Tiling()) == [range(1), range(1, 2), range(2, 3)]


def test_each_packed_rows_scores_and_gradient_are_those_of_transformers_on_it_alone(folder, model, probes):
    theirs = load_with_transformers(folder, torch.float32)
    expected = [oracle(*theirs, row) for row in ROWS]
    for scores, (logp_K, _) in zip(engine().score(model, ROWS, Readout(), ""), expected, strict=True):
        np.testing.assert_allclose(scores.logp_K, logp_K, rtol=1e-4, atol=1e-6)
    for name, found_UP in by_row(model, probes).items():
        expected_UP = np.stack([ADVANTAGES[row] * expected[row][1][name][probes.positions[name]] for row in ACTIVE])
        np.testing.assert_allclose(found_UP, expected_UP, atol=1e-4 * np.abs(expected_UP).max() + 1e-9, err_msg=name)


@pytest.mark.parametrize("alone", [False, True])
def test_threads_and_memory_change_no_byte_of_a_pack(model, probes, alone):
    probes = replace(probes, alone=alone)
    expected = by_row(model, probes, threads=1, precision="bf16")
    for options in ({"threads": 3}, {"threads": 2, "max_memory": 10**6}):
        assert distance(by_row(model, probes, precision="bf16", **options), expected) == 0


def test_a_pack_that_lost_one_rows_scores_is_run_again_whole(model, store_root, monkeypatch):
    expected = engine().score(model, ROWS, Readout(), "")
    next(store_root.glob("scores/*/*-1")).unlink()
    sizes, run = [], job.Job.run
    monkeypatch.setattr(job.Job, "run", lambda self, *rest: sizes.append(self.pack_sizes) or run(self, *rest))
    found = engine().score(model, ROWS, Readout(), "")
    engine().score(model, ROWS[1:4], Readout(), "")
    assert sizes == [[3], [2]]
    assert all(np.array_equal(a.logp_K, b.logp_K) for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("gather_cost", [0, 10**9], ids=["gathered", "from whole products"])
def test_a_gradient_at_probes_alone_is_the_whole_gradients(model, probes, monkeypatch, gather_cost):
    monkeypatch.setattr(addends, "GATHER_COST", gather_cost)
    monkeypatch.setattr(addends, "GATHERED_VALUES", 200)
    expected = by_row(model, probes)
    for left_out in ("nothing", "embed", "layers.0."):
        some = {name: at for name, at in probes.positions.items() if left_out not in name}
        for name, found_UP in by_row(model, replace(probes, positions=some, alone=True)).items():
            np.testing.assert_allclose(found_UP, expected[name], atol=1e-4 * np.abs(found_UP).max(), err_msg=name)


@pytest.mark.parametrize("alone", [False, True])
def test_native_bf16_products_are_as_noisy_as_rounded_fp32_ones(model, probes, monkeypatch, alone):
    exact, found = by_row(model, probes), {}
    for is_native in (False, True):
        monkeypatch.setattr(machine, "has_native_bf16", lambda _, is_native=is_native: is_native)
        matrix = Loader(model, Settings("bf16")).ready(torch.ones(2, 2))
        assert matrix.dtype == (torch.bfloat16 if is_native else torch.float32)
        assert (machine.describe(Settings())["bf16_products"] == "native") == is_native
        found[is_native] = distance(by_row(model, replace(probes, alone=alone), precision="bf16"), exact)
    assert 0.7 < found[True] / found[False] < 1.4


def test_the_next_block_is_read_while_a_layer_works_and_its_fault_reaches_the_caller(model, monkeypatch):
    fetch, layer, was_asked_for = Loader.fetch, stream.decoder_layer, threading.Event()

    def failing(self, piece):
        if "layers.1." in piece.tensor:
            was_asked_for.set()
            raise InputError("cut short")
        return fetch(self, piece)

    def waiting(*arguments, **options):
        assert was_asked_for.wait(60)
        return layer(*arguments, **options)

    monkeypatch.setattr(Loader, "fetch", failing)
    monkeypatch.setattr(stream, "decoder_layer", waiting)
    with pytest.raises(InputError, match="cut short"):
        engine(threads=1, max_memory=10**6).score(model, ROWS, Readout(), "")
