"""One turn gives the same bytes however it is run."""

import errno
import json
import os
import shutil
import subprocess
import sys
import time
from collections import namedtuple

import pytest
import torch

import replay
from benchmarks import synthetic
from replay.engine import accumulator, job
from replay.engine.synthetic import narrowed
from tests.helpers import ROOT, python, torchrun

TINY = narrowed(synthetic.NINE_B, 64, 4, 9000) | {
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
TINY |= {"num_attention_heads": 2, "linear_num_value_heads": 2}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
pytestmark = pytest.mark.all_cores


@pytest.fixture(scope="module")
def long_site(tmp_path_factory):
    """Rows of several tiles, and a vocabulary of two slices."""
    site = tmp_path_factory.mktemp("long") / "site"
    head = synthetic.write_checkpoint(site, TINY)
    other = synthetic.write_checkpoint(site, TINY, shards=2)
    synthetic.publish_untrained(site, head, other, synthetic.tasks_of([1100, 40, 530, 300, 90, 600], 9000))
    return site


def figures(report):
    return [report["replay"][key] for key in ("checkpoint", "objective_loss", "preclip_gradient_norm")]


def replayed(site, **options):
    return figures(replay.audit_turn(1, site, **options).to_dict())


@pytest.fixture(scope="module")
def expected(long_site, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REPLAY_CACHE", str(tmp_path_factory.mktemp("store")))
        return replayed(long_site, threads=1)


@pytest.mark.parametrize("options", [{"threads": 2}, {"threads": 3, "max_memory": 10**6}, {"max_memory": 10**11}])
def test_threads_and_memory_change_nothing(long_site, expected, store_root, options):
    assert replayed(long_site, **options) == expected
    assert list((store_root / "scratch").iterdir()) == []


def test_two_ranks_change_nothing(long_site, expected):
    ran = torchrun("cli.py", "turn", 1, "--source", long_site, "--json")
    assert figures(json.loads(ran.stdout)) == expected


@pytest.mark.parametrize("stop", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_interrupted_run_goes_on_from_its_last_wave(cli, long_site, expected, monkeypatch, stop):
    save, saves = accumulator.Accumulator.save, []

    def failing_save(self):
        if len(saves) == 22:
            raise stop
        saves.append(save(self))

    command = ("turn", 1, "--source", long_site, "--max-memory", "1MB", "--json")
    with monkeypatch.context() as patch:
        patch.setattr("replay.engine.memory.STREAMED_WAVE_TOKENS", 600)
        patch.setattr(accumulator.Accumulator, "save", failing_save)
        assert cli(*command).code == (130 if isinstance(stop, KeyboardInterrupt) else 2)
    ran = cli(*command)
    assert "Resuming: 2 of 6" in ran.err
    assert figures(ran.report) == expected


def test_a_killed_run_resumes_to_the_same_bytes(long_site, expected, store_root):
    command = [sys.executable, "cli.py", "turn", "1", "--source", long_site, "--max-memory", "1MB"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None and not list(store_root.glob("scratch/*/layer-3")):
            time.sleep(0.005)
        child.kill()
    assert child.returncode < 0
    assert replayed(long_site) == expected


def test_reference_scores_are_cached(long_site, monkeypatch):
    labels, run = [], job.Job.run
    monkeypatch.setattr(job.Job, "run", lambda self, *rest: labels.append(self.label) or run(self, *rest))
    assert replayed(long_site) == replayed(long_site)
    assert labels == ["Scoring the reference", "Replaying in fp32", "Replaying in fp32"]


def test_fp64_survives_a_change_of_processor(long_site, tmp_path):
    older = os.environ | {
        "ATEN_CPU_CAPABILITY": "default",
        "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
        "MKL_CBWR": "COMPATIBLE",
    }
    ran = python("cli.py", "turn", 1, "--source", long_site, "--precision", "fp64", "--json", env=older)
    assert json.loads(ran.stdout)["environment"]["cpu_capability"] == "DEFAULT"
    assert figures(json.loads(ran.stdout))[0] == replayed(long_site, precision="fp64")[0]


def test_too_small_a_disk_is_refused_before_any_download(cli, site, serve, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10**5))
    server = serve(site)
    cli("turn", 1, "--source", server.url).assert_refused("this audit needs", "REPLAY_CACHE")
    ran = cli("doctor", 1, "--source", server.url, "--json")
    assert (ran.code, ran.check("doctor.disk")["undecided"]) == (3, True)
    assert not [
        request for request in server.requests if request.name.endswith(".safetensors") and not request.is_probe
    ]


def test_the_doctor_states_every_need(cli, site, serve):
    needs = cli("doctor", 4, "--source", serve(site).url, "--json").report["doctor"]
    assert min(needs[key] for key in ("download_bytes", "disk_bytes", "least_memory_bytes", "seconds")) > 0
    assert cli("doctor", 5, "--source", site).code == 3
    assert "free disk" in cli("doctor").out


@needs_gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 5e-2)])
def test_cuda_repeats_itself_and_agrees_with_the_cpu(long_site, expected, precision, tolerance):
    first = replayed(long_site, device="cuda", precision=precision)
    assert first == replayed(long_site, device="cuda", precision=precision, max_memory=10**6)
    assert first[2] == pytest.approx(expected[2], rel=tolerance)


@pytest.mark.parametrize("command", ["turn", "doctor"])
def test_a_missing_gpu_is_one_line(cli, site, command):
    cli(command, 1, "--source", site, "--device", "cuda:99").assert_refused("--device")
