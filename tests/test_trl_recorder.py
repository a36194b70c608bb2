"""`replay.record_trl`: what it writes, what it leaves alone, and what it refuses."""

import errno
import json
import shutil
import sys
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch

import replay
from replay.publishers.trl import snapshots
from simulator import grpo
from simulator.grpo import LORA, GrpoRun
from simulator.grpo_runs import OFF_POLICY
from tests.helpers import load, torchrun, troubles

TRAIN_THEN_NAME_THREADS = """
import contextlib, pathlib, runpy, sys, time

sys.path.insert(0, ".")
runpy.run_module("simulator.grpo", run_name="__main__")
time.sleep(0.5)  # A thread is still listed for a moment after it was joined.
names = []
for task in pathlib.Path("/proc/self").glob("task/*"):
    with contextlib.suppress(OSError):
        names.append((task / "comm").read_text())
print("threads:", names)
"""


@pytest.fixture
def trainer_of(trl_model, tmp_path):
    return lambda run=GrpoRun(), **arguments: grpo.make_trainer(trl_model, tmp_path / "output", run, **arguments)


def recorded(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("run", [GrpoRun(OFF_POLICY), GrpoRun(OFF_POLICY, LORA | {"lora_dropout": 0.1})])
def test_recording_does_not_change_the_run(trainer_of, tmp_path, run):
    plain = trainer_of(run)
    plain.train()
    random_state = torch.get_rng_state()
    watched = trainer_of(run)
    replay.record_trl(watched, tmp_path / "record")
    watched.train()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(map(torch.equal, plain.model.parameters(), watched.model.parameters()))
    assert vars(watched).keys() == vars(plain).keys()


def test_it_says_what_it_will_cost_and_writes_only_the_chosen_steps(two_layer_model, tmp_path, capsys):
    trainer = grpo.make_trainer(two_layer_model, tmp_path / "output", GrpoRun({"max_steps": 5, "num_iterations": 2}))
    replay.record_trl(trainer, tmp_path / "record", steps=[2, 4, 5, 9])
    said = float(capsys.readouterr().err.partition("too: ")[2].partition(" MB for 3 steps")[0]) * 1e6
    trainer.train()
    assert "not recorded: step 9" in capsys.readouterr().err
    assert recorded(tmp_path / "record") == ["2", "4", "5"]
    files = {path.stat().st_ino: path.stat().st_size for path in (tmp_path / "record").glob("*/*")}
    assert sum(files.values()) == pytest.approx(said, rel=0.03)
    assert replay.audit_step(tmp_path / "record").verdict == "consistent"


def test_evaluation_is_not_recorded_and_a_resumed_run_goes_on(trainer_of, tmp_path):
    import datasets

    run = GrpoRun(
        {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 2}
    )
    held_out = {"eval_dataset": datasets.Dataset.from_dict({"prompt": ["7-3=", "Hello"]})}
    first = trainer_of(run, **held_out)
    replay.record_trl(first, tmp_path / "record", steps=[1, 2])
    first.train()
    resumed = trainer_of(run, **held_out)
    replay.record_trl(resumed, tmp_path / "record")
    resumed.train(resume_from_checkpoint=str(tmp_path / "output/checkpoint-2"))
    assert recorded(tmp_path / "record") == ["1", "2", "3"]
    assert troubles(replay.audit_step(tmp_path / "record")) == []


def test_a_resumed_run_whose_schedule_starts_again_is_not_accused(trainer_of, tmp_path):
    run = GrpoRun({"max_steps": 3, "save_strategy": "steps", "save_steps": 2, "save_only_model": True})
    trainer_of(run).train()
    resumed = trainer_of(run)
    replay.record_trl(resumed, tmp_path / "record")
    resumed.train(resume_from_checkpoint=str(tmp_path / "output/checkpoint-2"))
    report = replay.audit_step(tmp_path / "record/3")
    assert (report.verdict, "resume_from_checkpoint" in report.check("optimizer.settings").detail) == (
        "inconclusive",
        True,
    )


def test_a_second_call_replaces_the_first(trainer_of, tmp_path):
    trainer = trainer_of()
    replay.record_trl(trainer, tmp_path / "first")
    replay.record_trl(trainer, tmp_path / "second")
    trainer.train()
    assert (not (tmp_path / "first").exists(), replay.audit_step(tmp_path / "second").verdict) == (True, "consistent")


def test_two_processes_are_recorded_as_one_step(trl_model, tmp_path):
    run = {"settings": OFF_POLICY | {"max_steps": 2, "num_generations": 16, "ddp_backend": "gloo", "bf16": False}}
    (tmp_path / "train.py").write_text(TRAIN_THEN_NAME_THREADS)
    ran = torchrun(tmp_path / "train.py", tmp_path / "record", trl_model, json.dumps(run))
    assert ran.returncode == 0, ran.stderr
    if sys.platform == "linux":
        # A thread of gloo's that outlives the script aborts it, but only now and then.
        assert (ran.stdout.count("threads:"), "gloo" in ran.stdout.partition("threads:")[2]) == (2, False), ran.stdout
    index = load(tmp_path / "record/2/step.json")
    assert [each["process"] for each in index["micro_batches"]] == [0, 0, 1, 1]
    assert sorted(row for each in index["micro_batches"] for row in each["rows"]) == list(range(16))
    report = replay.audit_step(tmp_path / "record")
    assert (report.verdict, report.sections["steps"][1]["gradient"]["gap"] < 1e-5) == ("consistent", True)


def test_what_cannot_be_recorded_is_refused_before_training(trainer_of, tmp_path, monkeypatch):
    trainer = trainer_of()
    (tmp_path / "file").touch()
    for arguments, words in (
        ((object(), tmp_path), "not TRL's GRPOTrainer"),
        ((trainer, tmp_path, [0]), "steps count from 1"),
        ((trainer, tmp_path, "12"), "steps count from 1"),
        ((trainer, tmp_path / "file/record"), "not a folder"),
    ):
        with pytest.raises(replay.ReplayError, match=words):
            replay.record_trl(*arguments)
    with monkeypatch.context() as patch, pytest.raises(replay.ReplayError, match="FSDP splits the model"):
        patch.setattr(type(trainer.accelerator), "distributed_type", SimpleNamespace(value="FSDP"))
        replay.record_trl(trainer, tmp_path)
    replay.record_trl(trainer, tmp_path / "record")
    with monkeypatch.context() as patch, pytest.raises(replay.ReplayError, match="record fewer"):
        patch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10**5))
        trainer.train()
    (tmp_path / "record/2").mkdir(parents=True)
    with pytest.raises(replay.ReplayError, match="already holds step 2"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_full_disk_ends_the_recording_and_not_the_run(trainer_of, tmp_path, monkeypatch, capsys):
    save, saved = snapshots.save, []

    def failing(path, tensors):
        if len(saved) == 8:
            raise OSError(errno.ENOSPC, "No space left on device")
        saved.append(save(path, tensors))

    monkeypatch.setattr(snapshots, "save", failing)
    trainer = trainer_of(GrpoRun({"max_steps": 3}))
    replay.record_trl(trainer, tmp_path / "record")
    assert trainer.train().global_step == 3
    assert "No space left" in capsys.readouterr().err
    assert recorded(tmp_path / "record") == ["1"]


def test_a_record_holds_no_secret(record):
    secrets = {"hub_token": "hf_first", "model_init_kwargs": {"token": "hf_second"}, "max_steps": 1}
    text = (record(secrets) / "1/step.json").read_text()
    assert ("hf_first" in text, "hf_second" in text, "model_init_kwargs" in text) == (False, False, True)
