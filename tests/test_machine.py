"""The process and the machine that a replay finds itself in."""

import numpy as np
import pytest
import torch

from replay.engine import estimate, launch, limits, machine
from replay.engine.settings import Settings
from replay.errors import InputError
from simulator.models import make_checkpoint
from tests.test_models import ours, random_row

BACKENDS = (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
pytestmark = pytest.mark.all_cores


def precisions():
    return [backend.fp32_precision for backend in BACKENDS]


@pytest.fixture
def restored_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    for backend in BACKENDS:
        backend.fp32_precision = "none"


@pytest.fixture(scope="module")
def model_and_row(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("machine") / "model", "llama")
    return folder, random_row(40)


@pytest.mark.parametrize(
    "switch_on",
    [
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: torch.set_float32_matmul_precision("medium"),
    ],
)
def test_a_process_with_tf32_on_gets_the_same_bytes_and_keeps_its_setting(model_and_row, restored_precision, switch_on):
    expected = ours(*model_and_row, Settings())[1]
    switch_on()
    before = precisions()
    with machine.repeatable(Settings()):
        assert (precisions()[1:], torch.backends.cuda.matmul.allow_tf32) == (["ieee", "ieee"], False)
    found = ours(*model_and_row, Settings())[1]
    assert all(np.array_equal(found[name], expected[name]) for name in expected)
    assert precisions() == before


@pytest.mark.parametrize(
    ("own", "files", "memory", "cpus"),
    [
        ("0::/", {"memory.max": "1000", "cpu.max": "150000 100000"}, 1000, 2),
        ("0::/a/b", {"a/memory.max": "1000", "a/b/memory.max": "max", "a/b/cpu.max": "50000 100000"}, 1000, 1),
        ("0::/a", {"a/memory.max": "max", "a/cpu.max": "max 100000"}, None, None),
        (
            "4:memory:/job\n3:cpu,cpuacct:/unmounted",
            {"memory/job/memory.limit_in_bytes": "9", "cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"},
            9,
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None, None),
    ],
)
def test_limits_of_control_groups(tmp_path, monkeypatch, own, files, memory, cpus):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "OWN_CGROUPS", tmp_path / "own")
    assert (limits.memory_limit(), limits.cpu_quota()) == (memory, cpus)
    assert (machine.free_bytes(Settings()) == 0) == (memory is not None)
    assert cpus is None or Settings().cpu_threads <= cpus


def test_a_gpus_budget_leaves_out_the_hosts_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 7)
    assert machine.held_bytes(Settings(device="cuda")) == 7


def test_ranks_never_share_a_gpu(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert launch.rank_settings(Settings(device="cuda")).device == "cuda:1"
    with pytest.raises(InputError, match="2 ranks on one GPU"):
        launch.rank_settings(Settings(device="cuda:0"))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    assert launch.rank_settings(Settings(device="cuda:3")).device == "cuda:3"


def test_the_doctor_says_when_memory_is_short(cli, site, monkeypatch):
    monkeypatch.setattr(estimate, "measure", lambda *_: estimate.Speeds(*[1e9] * 6))
    ran = cli("doctor", 1, "--source", site, "--max-memory", "1MB", "--json")
    assert (ran.code, ran.check("doctor.memory")["undecided"], ran.check("doctor.disk")["status"]) == (3, True, "pass")
    assert ran.report["doctor"]["least_memory_bytes"] > ran.report["doctor"]["memory_budget_bytes"]
