"""A real pretrained model, from the Hub or its cache."""

import pytest

import replay
from simulator import smollm
from simulator.optimizer import length
from simulator.trainer import Rules

pytestmark = pytest.mark.all_cores


def test_a_turn_that_transformers_trained_on_smollm2_is_replayed(tmp_path):
    try:
        run = smollm.start(tmp_path)
    except OSError as error:
        pytest.skip(f"{smollm.REPOSITORY} cannot be had: {error}")
    rules = Rules(cap=12, overlong_start=8)
    trainer = run.trainer(rules, tasks=smollm.sample_batch(run, 0, 1, 3, rules.cap))
    turn = run.publish(1, trainer)
    assert turn["training"]["trajectories"][0]["actor_logprob_mean"] > -6
    report = replay.audit_turn(1, run.site, head=f"hf://{smollm.REPOSITORY}", offline=True)
    assert report.exit_code == 0, [check for check in report.checks if check.status != "pass"]
    weights = report.sections["weights"]
    assert weights["moved"] > 10_000
    assert weights["differing"] < weights["moved"] / 1000
    norms = {name: length(gradient) for name, gradient in trainer.honest[1].items()}
    assert report.sections["replay"]["tensor_gradient_norms"] == pytest.approx(norms, rel=1e-3)
