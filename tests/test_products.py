"""fp32 products by oneDNN: when it is chosen, that it gives the same results, and that its kernels do not pile up."""

import os

import numpy as np
import pytest
import torch

from replay.checkpoints.folders import open_folder
from replay.engine import machine
from replay.engine.engine import Engine
from replay.engine.settings import Settings
from replay.models import products
from replay.models.model import Model
from replay.progress import Progress
from replay.store.store import Store
from replay.training.rows import Readout
from simulator.models import make_checkpoint
from tests.helpers import python
from tests.test_packs import TERMS, TILING

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")

LAYOUTS = {
    "plain": lambda values: values,
    "transposed": lambda values: values.mT.contiguous().mT,
    "with gaps": lambda values: torch.cat([values, values], -1)[..., : values.shape[-1]],
}
MANY_SHAPES = """
import torch
from replay.engine import machine
from replay.engine.settings import Settings

with machine.repeatable(Settings()):
    for rows in (33, 33, *range(34, 134), 33):
        torch.ones(rows, 40).bfloat16() @ torch.ones(40, 48).bfloat16()
"""


def use_onednn(monkeypatch):
    """For products of any size, on any processor. Returns a list that grows with each one."""
    calls, by_onednn = [], products._by_onednn
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(products, "LEAST_MULTIPLICATIONS", 1)
    monkeypatch.setattr(products, "SIDE_STEP", 2)
    monkeypatch.setattr(products, "PADDING_STEP", 4)
    monkeypatch.setattr(products, "_by_onednn", lambda *factors: calls.append(1) or by_onednn(*factors))
    return calls


@pytest.mark.parametrize(("m", "k", "n"), [(36, 50, 70), (37, 50, 70), (36, 49, 70), (37, 49, 69)])
@pytest.mark.parametrize("batch", [(), (1,), (3,)])
@pytest.mark.parametrize("right_layout", LAYOUTS)
@pytest.mark.parametrize("left_layout", LAYOUTS)
def test_any_layout_gives_the_product(monkeypatch, left_layout, right_layout, batch, m, k, n):
    calls, random = use_onednn(monkeypatch), np.random.default_rng(0)
    a, b, c = (random.standard_normal((*batch, *shape), np.float32) for shape in ((m, k), (k, n), (m, n)))
    left, right = LAYOUTS[left_layout](torch.tensor(a)), LAYOUTS[right_layout](torch.tensor(b))
    expected, total = a.astype(float) @ b, LAYOUTS["with gaps"](torch.tensor(c))
    found = products.multiply(left, right)
    np.testing.assert_allclose(found, expected, atol=5e-5)
    assert found.is_contiguous()
    assert found.untyped_storage().nbytes() == found.nbytes
    products.multiply_add(total, left, right)
    np.testing.assert_allclose(total, c + expected, atol=5e-5)
    assert len(calls) == 2 * np.prod(batch)


def test_onednn_meets_only_large_products_and_few_shapes(monkeypatch):
    shapes, linear = set(), torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(
        torch.ops.mkldnn, "_linear_pointwise", lambda x, *rest: shapes.add(tuple(x.shape)) or linear(x, *rest)
    )
    for m, k in ((64, 128), (260, 640), (401, 576), (470, 576), (511, 576), (512, 511)):
        products.multiply(torch.ones(m, k), torch.ones(k, 512))
    assert shapes == {(512, 576), (512, 512)}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_onednn_never_meets_a_matrix_with_gaps(monkeypatch, layout):
    use_onednn(monkeypatch)
    weights = []
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda x, weight, *_: weights.append(weight) or x)
    products.multiply(torch.ones(6, 4), LAYOUTS[layout](torch.ones(4, 4)))
    assert weights[0].is_contiguous() or weights[0].T.is_contiguous()


@pytest.mark.parametrize(
    ("name", "capability", "variable", "is_chosen"),
    [
        ("AMD EPYC", "AVX512", None, True),
        ("AMD EPYC", "AVX2", None, False),
        ("Intel Xeon", "AVX512", None, False),
        ("AMD EPYC", "AVX512", "ONEDNN_DEFAULT_FPMATH_MODE", False),
        ("AMD EPYC", "AVX512", "DNNL_DEFAULT_FPMATH_MODE", False),
    ],
)
def test_the_processor_decides_and_the_report_says_so(monkeypatch, name, capability, variable, is_chosen):
    monkeypatch.setattr(products, "prefers_onednn", products.prefers_onednn.__wrapped__)
    monkeypatch.setattr(products, "cpu_capabilities", lambda: {"cpu_name": name})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    if variable:
        monkeypatch.setenv(variable, "BF16")
    assert (machine.describe(Settings())["fp32_products"] == "oneDNN") == is_chosen
    assert machine.describe(Settings("fp64"))["fp32_products"] != "oneDNN"


def test_a_gradient_is_the_same_and_keeps_its_bytes(monkeypatch, tmp_path):
    model = Model.of(open_folder(make_checkpoint(tmp_path / "model", "qwen3_5_text"), Progress()))

    def gradient(**options):
        engine = Engine(Settings(forced_tiling=TILING, **options), Store(), Progress())
        with engine.gradient(model, frozenset(model.tensors), TERMS, Readout()) as (found, _):
            return np.concatenate([found.read(name, 0, tensor.size) for name, tensor in model.tensors.items()])

    exact = gradient(precision="fp64")
    calls = use_onednn(monkeypatch)
    assert np.array_equal(gradient(precision="fp64"), exact)
    assert not calls
    found = gradient(threads=1)
    assert calls
    assert np.linalg.norm(found - exact) < 1e-5 * np.linalg.norm(exact)
    assert np.array_equal(gradient(threads=3), found)
    assert np.array_equal(gradient(threads=2, max_memory=10**6), found)


@pytest.mark.skipif(not machine.has_native_bf16(Settings()), reason="this processor has no bf16 products")
@pytest.mark.parametrize("capacity", [None, "1024"], ids=["ours", "the user's"])
def test_kernels_of_past_shapes_are_let_go(capacity):
    env = {name: value for name, value in os.environ.items() if name not in machine.KERNEL_CACHE_SIZES}
    env |= {"ONEDNN_VERBOSE": "profile_create"} | (
        dict.fromkeys(machine.KERNEL_CACHE_SIZES, capacity) if capacity else {}
    )
    lines = python("-c", MANY_SHAPES, env=env).stdout.splitlines()
    compiled = [line for line in lines if "cache_miss" in line and ",33x40:40x48" in line]
    assert len(compiled) == (1 if capacity else 2)
