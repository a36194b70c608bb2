"""A real pretrained model, from the Hub or its cache."""

import pytest

import replay
from simulator import smollm
from simulator.trainer import Rules
from simulator.twin import TwinTrainer


def test_a_turn_on_smollm2_replays_as_exact(tmp_path):
    try:
        run = smollm.start(tmp_path)
    except OSError as error:
        pytest.skip(f"{smollm.REPOSITORY} cannot be had: {error}")
    rules = Rules(cap=12, overlong_start=8)
    turn = run.publish(1, run.trainer(rules, tasks=smollm.sample_batch(run, 0, 1, 3, rules.cap), kind=TwinTrainer))
    assert turn["training"]["trajectories"][0]["actor_logprob_mean"] > -6
    report = replay.audit_turn(1, run.site, head=f"hf://{smollm.REPOSITORY}", offline=True)
    assert (report.verdict, report.sections["weights"]["moved"] > 10_000) == ("exact", True)
