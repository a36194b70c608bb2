import gc
import json
import os
import shutil
from dataclasses import dataclass, replace
from functools import cache

import psutil
import pytest
import typer
from hypothesis import HealthCheck, settings

from replay import schema
from replay.commands.main import replay_app, run
from replay.schema import validate
from tests.server import Server

os.environ.setdefault("OMP_NUM_THREADS", "1")
# At the default of 700, importing torch and transformers walks their objects many times over.
gc.set_threshold(50_000)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """accelerate collects garbage in every run, and walking all of torch and transformers takes half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def no_waiting_for_the_disk():
    """fsync only matters in a power cut, and is a fifth of an archive's time. Child processes still call it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture(autouse=True)
def one_core(request, monkeypatch):
    """Audits default to one thread here. On tiny tensors, starting threads costs more than the work that they share."""
    if not request.node.get_closest_marker("all_cores"):
        monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: 1)


class RememberingValidator:
    """Sweeps alter one file of a site and audit it again, so most documents were found valid before."""

    def __init__(self, validator):
        self.schema = validator.schema
        self._validator = validator
        self._valid = set()

    def iter_errors(self, data):
        key = repr(data)
        if key in self._valid:
            return
        is_valid = True
        for error in self._validator.iter_errors(data):
            is_valid = False
            yield error
        if is_valid:
            self._valid.add(key)


@cache
def remembering_validator(kind, part, build=schema._validator):
    return RememberingValidator(build(kind, part))


@pytest.fixture(autouse=True)
def valid_documents_are_validated_once(request, monkeypatch):
    if not request.node.get_closest_marker("measures_work"):
        monkeypatch.setattr(schema, "_validator", remembering_validator)


@pytest.fixture(autouse=True)
def store_root(tmp_path, monkeypatch):
    """Each test has its own store, and a source that cannot be the live site."""
    monkeypatch.setenv("REPLAY_CACHE", str(tmp_path / "store"))
    monkeypatch.delenv("REPLAY_SOURCE", raising=False)
    monkeypatch.setenv("COLUMNS", "200")
    return tmp_path / "store"


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def report(self):
        report = json.loads(self.out)
        validate("report", report, "the report")
        return report

    def check(self, check_id):
        return next(check for check in self.report["checks"] if check["id"] == check_id)

    def assert_refused(self, *words):
        lines = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert (self.code, self.out, len(lines)) == (2, "", 1), self.out + self.err
        assert "a fault in grpo-replay" not in self.err
        assert all(word in lines[0] for word in words), lines[0]


built_once = cache(typer.main.get_command)
"""Typer builds every command's parser again at each call, which takes longer than many audits do."""


@pytest.fixture
def cli(capsys, monkeypatch):
    monkeypatch.setattr(typer.main, "get_command", built_once)

    def invoke(*arguments):
        capsys.readouterr()
        code = run(replay_app, "replay", [str(argument) for argument in arguments])
        return Ran(code, *capsys.readouterr())

    return invoke


@pytest.fixture
def serve(monkeypatch):
    from replay.sources import http, retries

    quick = retries.RetryPolicy(attempts=3, timeout=5, backoff=0.001)
    monkeypatch.setattr(http, "RetryPolicy", lambda: quick)
    retries.hosts.clear()
    servers = []

    def start(folder):
        servers.append(Server(folder))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture(scope="session")
def run_of_every_era(tmp_path_factory):
    """Turns 1 and 2 (RED) are native with gates A and B, 3 starts a master under gate C, and 4 to 6 are free files
    under gate D, of which 5 is RED and withheld."""
    from simulator.publisher import LIVELY, start

    publisher = start(tmp_path_factory.mktemp("run"))
    later = replace(LIVELY, step="direction", support=(1.0, 200, 0.9), miner={"kl": 0.01, "step_mult": 2})
    for epoch, rules, how in (
        (1, LIVELY, {}),
        (2, LIVELY, {"era": "B", "green": False}),
        (3, replace(LIVELY, step="master"), {"era": "C"}),
        (4, later, {"era": "D", "free_file": True}),
        (5, later, {"era": "D", "free_file": True, "green": False}),
        (6, replace(later, miner={"kl": 0.0}), {"era": "D", "free_file": True}),
    ):
        publisher.publish(epoch, publisher.trainer(rules, seed=epoch), **how)
    return publisher


@pytest.fixture(scope="session")
def trl_model(tmp_path_factory):
    """One layer, since training and auditing cost by the layer, and few of TRL's options touch the model."""
    from simulator.grpo import make_model

    shape = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 64, "head_dim": 8}
    return make_model(tmp_path_factory.mktemp("trl") / "model", **shape)


@pytest.fixture(scope="session")
def two_layer_model(tmp_path_factory):
    """It is also wider, and so leaves its KL reference faster."""
    from simulator.grpo import make_model

    return make_model(tmp_path_factory.mktemp("trl") / "model")


@pytest.fixture
def record(trl_model, tmp_path):
    """Trains with TRL for real, and returns the folder of its record."""
    from simulator import grpo

    def train(run=None, plant=None, steps=None, name="record", model=trl_model):
        run = run if isinstance(run, grpo.GrpoRun) else grpo.GrpoRun(run or {})
        return grpo.record(model, tmp_path / name, run, plant, steps)

    return train


@pytest.fixture
def site(run_of_every_era, tmp_path):
    return shutil.copytree(run_of_every_era.site, tmp_path / "site")


@pytest.fixture(scope="session")
def late_run(tmp_path_factory):
    from simulator import histories

    return histories.late_run(tmp_path_factory.mktemp("late"))


@pytest.fixture
def late_site(late_run, tmp_path):
    return shutil.copytree(late_run.site, tmp_path / "late site")


@pytest.fixture(scope="session")
def rounds_run(tmp_path_factory):
    """Six closed rounds and an open one. r000001, r000003 and r000004 have winners; r000003's fails its retest."""
    from simulator.rounds import histories

    return histories.plain(tmp_path_factory.mktemp("rounds"), measures_kl=True)


@pytest.fixture
def rounds_site(rounds_run, tmp_path):
    return shutil.copytree(rounds_run.site, tmp_path / "rounds site")
