"""flash-linear-attention is used only if it passes its trial. Plain kernels stand in for it, on the pretend GPU."""

import itertools
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

import replay
from replay.engine import machine
from replay.engine.engine import Engine
from replay.engine.settings import Settings
from replay.models import fused
from replay.progress import Progress
from replay.store.store import Store
from simulator.device import pretend_device
from tests.pretend import forgotten_tensors, untrained_site  # noqa: F401

VERSIONS = {"fla": "0.6.2", "triton": "3.7.1"}


def right(q, k, v, g, beta, scale, initial_state, **options):
    """transformers' kernel, on the host, where its many small steps cost less."""
    q, k, v, g, beta, state = (each.cpu() for each in (q, k, v, g, beta, initial_state))
    unscaled = q.float() * scale * q.shape[-1] ** 0.5
    o, final = torch_chunk_gated_delta_rule(unscaled, k, v, g, beta, initial_state=state, **options)
    return o.to("cuda", torch.bfloat16), final.to("cuda")


def with_gradient_of(name, change):
    def kernel(q, k, v, **options):
        inputs = {"q": q, "k": k, "v": v} | options
        inputs[name].register_hook(change)
        return right(**inputs)

    return kernel


def refuse(gradient):
    raise RuntimeError("Triton >= 3.4.0 on Hopper GPUs produces incorrect results.\nPlease install tilelang")


def drifting():
    calls = itertools.count()
    return with_gradient_of("g", lambda gradient: gradient * (1 + 1e-6 * next(calls)))


@pytest.fixture(autouse=True)
def no_choice_yet(monkeypatch):
    monkeypatch.setattr(fused, "_choice", None)


@pytest.fixture
def install(monkeypatch):
    """Makes a kernel fla's, and returns the list of its calls."""

    def installed(kernel):
        calls = []

        def counted(*args, **options):
            calls.append(args[0].shape)
            return kernel(*args, **options)

        contents = {name: {"__version__": version} for name, version in VERSIONS.items()}
        for name, members in (contents | {"fla.ops.gated_delta_rule": {"chunk_gated_delta_rule": counted}}).items():
            module = ModuleType(name)
            vars(module).update(members, __spec__=ModuleSpec(name, None))
            monkeypatch.setitem(sys.modules, name, module)
        return calls

    # torch's compiler, which the deterministic mode imports, must not meet the stand-in for Triton.
    torch.use_deterministic_algorithms(torch.are_deterministic_algorithms_enabled())
    return installed


def described(precision="bf16", device="cuda"):
    with pretend_device():
        description = machine.describe(Settings(precision, device))
    return {key: value for key, value in description.items() if key.startswith(("delta_rule", "fla", "triton"))}


def test_a_right_kernel_is_tried_once_and_its_versions_are_reported(install):
    calls = install(right)
    assert (described(device="cpu"), calls) == ({"delta_rule": "own"}, [])
    assert described("fp32") == {"delta_rule": "own"} | VERSIONS
    assert described("bf16") == {"delta_rule": "fla"} | VERSIONS
    assert [fused.applies(*case) for case in ((True, True), (True, False), (False, True))] == [True, False, False]
    assert len(calls) == 2 * len(fused.TRIAL_TILES) * len(fused.TRIAL_VALUE_SIZES)


FAULTS = {
    "raises in the backward pass": (with_gradient_of("k", refuse), "RuntimeError: Triton >= 3.4.0 on Hopper"),
    "a wrong gradient": (with_gradient_of("g", lambda gradient: 1.1 * gradient), "gradient of g is 10."),
    "a gradient of NaN": (with_gradient_of("v", lambda gradient: gradient * torch.nan), "gradient of v is nan"),
    "no gradient between tiles": (with_gradient_of("initial_state", torch.zeros_like), "off our own kernel's"),
    "other bytes each time": (drifting(), "gradient of g differs between two runs"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_not_used_and_one_line_says_why(install, fault):
    kernel, words = FAULTS[fault]
    install(kernel)
    description = described()
    reason = description.pop("fla_unused")
    assert (description, fused.applies(True, True)) == ({"delta_rule": "own"}, False)
    assert words in reason
    assert "\n" not in reason


def test_an_import_that_fails_is_a_reason_too(tmp_path, monkeypatch):
    (tmp_path / "fla.py").write_text("raise OSError('libcuda.so cannot be found')")
    monkeypatch.syspath_prepend(tmp_path)
    assert described() == {"delta_rule": "own", "fla_unused": "OSError: libcuda.so cannot be found"}


def test_the_text_of_a_kernels_error_names_no_cache(monkeypatch):
    model, keys = SimpleNamespace(key="", layout=SimpleNamespace(architecture=SimpleNamespace(hidden=64))), set()
    for text in ("/tmp/a/main.c", "/tmp/b/main.c"):
        monkeypatch.setattr(fused, "_choice", fused.Choice(notes={"fla_unused": text}))
        with pretend_device():
            keys.add(Engine(Settings(device="cuda"), Store(), Progress()).key(model))
    assert len(keys) == 1


def test_without_fla_there_is_nothing_to_report(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", None)
    assert described() == {"delta_rule": "own"}


@pytest.fixture(scope="module")
def long_site(tmp_path_factory):
    return untrained_site(tmp_path_factory.mktemp("long") / "site", [1100, 40])


def replayed(site):
    with pretend_device():
        return replay.audit_turn(1, site, device="cuda", precision="bf16").sections


def test_an_audit_outlives_a_faulty_kernel_and_a_right_one_hands_state_between_tiles(install, long_site, monkeypatch):
    install(with_gradient_of("k", refuse))
    own = replayed(long_site)
    monkeypatch.setattr(fused, "_choice", None)
    calls = install(right)
    theirs = replayed(long_site)
    assert [each["environment"]["delta_rule"] for each in (own, theirs)] == ["own", "fla"]
    assert max(shape[1] for shape in calls) > max(fused.TRIAL_TILES)
    assert theirs["replay"]["preclip_gradient_norm"] != own["replay"]["preclip_gradient_norm"]
    assert theirs["replay"]["tensor_gradient_norms"] == pytest.approx(own["replay"]["tensor_gradient_norms"], rel=0.05)
