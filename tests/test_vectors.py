"""The publisher's test vectors."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from replay import bf16
from replay.audit.outcome import masters
from replay.checkpoints.folders import open_folder
from replay.checkpoints.tensors import StoredTensor
from replay.engine.step import Step
from replay.hashing import digest
from replay.paired import Thresholds
from replay.progress import Progress
from replay.publishers.affine.gate import draws, era_c_maths, era_d, eras_a_b
from replay.publishers.affine.gate.cells import Cell
from replay.publishers.affine.turn import packing
from replay.publishers.affine.turn.rewards import Overlong, Weighting
from replay.training.derail import Derail, kept_tokens
from replay.training.losses.dual_clip import DualClipLoss, DualClipObjective, Support
from replay.training.optimizers.direction_step import DirectionStep
from replay.training.optimizers.sign_step import SignStep
from replay.training.rows import Scores, TokenRow
from tests.helpers import SHARED, load, needs_shared

pytestmark = needs_shared


def vector(kind, name):
    return load(SHARED / f"spec/vectors-{kind}.json")[name]


def cells(table):
    return {task: Cell(**cell) for task, cell in table.items()}


def test_advantages():
    case = vector("step", "advantage")
    found = [Overlong(6000, 8192, 0.5).reward(correct, length) for correct, length in case["correct_len"]]
    assert found == case["reward"]
    assert Weighting(0.5635).advantages(found) == pytest.approx(case["advantage"], abs=1e-7)


def test_derail():
    rule = Derail(32, -3.0, 64)
    for case in vector("step", "derail"):
        logp = np.concatenate([np.full(length, value, np.float32) for value, length in case["runs"]])
        index = rule.index(logp)
        assert [kept_tokens(len(logp), index, rule), index] == case["keep_index"]


def test_plan():
    for case in vector("step", "plan"):
        plan = packing.pack(case["lengths"], packing.Packing(case["budget"], case["max_rows"], case["world"]))
        assert (plan, packing.rank_tokens(plan, case["lengths"])) == (case["assign"], case["rank_tokens"])


def test_loss_and_support():
    case = vector("step", "loss")
    row = DualClipObjective(
        DualClipLoss(0.2, 3.0, kl=0.02), TokenRow(np.zeros(5, int), 1), case["A"], np.float32(case["ref"])
    )
    loss = row(Scores(np.float32(case["cur"]), np.empty((4, 0)), np.empty((4, 0))), 0.5635 / case["N"])
    assert loss.loss == pytest.approx(case["loss"], rel=1e-6)
    assert loss.dlogp_K == pytest.approx(case["dL_dcur"], rel=1e-6)
    case = vector("step", "support")
    logq = Support(1.0, 20, 0.95).logq(np.float32([case["logits"]]))[0]
    assert np.isfinite(logq).tolist() == case["keep"]
    assert logq[:3] == pytest.approx(case["logq"], rel=1e-6)


@pytest.mark.parametrize("rule", ["sign", "normgrad"])
def test_step_and_digests(tmp_path, rule):
    case = vector("step", "step")
    given = case["tensors"]
    save_file(
        {n: torch.tensor(t["W"]).bfloat16().view(t["shape"]) for n, t in given.items()}, tmp_path / "a.safetensors"
    )
    tensors = open_folder(tmp_path, Progress()).tensors
    update = (DirectionStep if rule == "normgrad" else SignStep)(5e-7, 1e-8, 0.01, 2e-5, 1.0, 1.0)
    step = Step(tensors, lambda name, *_: np.float32(given[name]["grad"]), update)
    assert (step.preclip_norm, step.clip) == (case["preclip"], case["clip"])
    assert step.rule.raw_norm == pytest.approx(case["raw_update_norm"], rel=1e-12)
    for name, tensor in tensors.items():
        new, _ = step.result(name, 0, tensor.size)
        assert new.tolist() == given[name][f"{rule}_master"]
        assert [f"{bits:04x}" for bits in bf16.narrow(new)] == given[name][f"{rule}_bits"]
    for key, read in (("bf16_digest", StoredTensor.bits), ("fp32_digest", StoredTensor.values)):
        assert digest({n: masters.tensor_sha256(t, read) for n, t in tensors.items()}) == vector("step", key)


def test_draws_and_seeds():
    for case in vector("gate", "draw"):
        ids = draws.draw(case["seed"], case["pool"], case["n"])
        assert (len(ids), sum(ids), draws.commitment(case["seed"], ids)) == (
            case["count"],
            case["sum"],
            case["commitment"],
        )
    case = vector("gate", "seeds")
    seed, plan = case["seed"], draws.plan_seed(case["seed"])
    assert case == {
        "seed": seed,
        "plan": plan,
        "round_suffix": draws.round_suffix(seed),
        **{f"req_17_{j}": draws.request_seed(plan, "affine_math", 17, j) for j in (0, 3)},
        **{f"block{block}": draws.block_seed(seed, block) for block in (0, 1)},
        "standing_suffix": draws.standing_suffix(seed),
    }


def test_paired_decisions():
    for case in vector("gate", "decide"):
        out, tasks = case["out"], [task for task in case["sample"] if task not in case["batch"]]
        thresholds = Thresholds(out["z_min"], out["z_inclusive"], out["cap_max"], out["min_tasks"])
        decision = eras_a_b.decide(tasks, cells(case["head"]), cells(case["cand"]), thresholds)
        assert (decision.colour, decision.reasons, decision.figures) == (
            out["decision"],
            out["reasons"],
            out["evaluated"],
        )


def test_weighted_decisions():
    case = vector("gate", "ivw")
    selection, blocks = cells(case["sel"]), [cells(block) for block in case["blocks"].values()]
    kept = era_c_maths.kept_tasks(selection, range(1, 7))
    assert (kept, era_c_maths.merge(blocks, kept)) == (case["kept"], cells(case["merged"]))
    assert era_c_maths.run_sigma(selection, blocks, kept) == pytest.approx(case["run_sigma"], rel=1e-12)
    for sigma, out in case["out"].items():
        sizes = {
            "kept": 4,
            "set_size": 6,
            "blocks": 3,
            "sigma": float(sigma),
            "thresholds": Thresholds(1.0, False, 0.2, 1),
        }
        decision = era_c_maths.decide(kept, selection, cells(case["merged"]), cells(case["cand"]), **sizes)
        assert decision.reasons == out["reasons"]
        assert decision.figures == pytest.approx({key: out["evaluated"][key] for key in decision.figures}, rel=1e-12)


def test_prior_draw():
    case = vector("gate", "prior")
    seed = era_d.draw_seed(case["secret"], case["block"], case["block_hash"])
    assert (seed, era_d.secret_commitment(case["secret"])) == (case["seed"], case["secret_commitment"])
    ids = sorted(task for env in ("math", "dapo") for i in range(30) if era_d.lot(seed, task := f"{env}:{i}") < 0.1)
    assert (ids, era_d.draw_commitment(seed, ids)) == (case["ids"], case["draw_commitment"])
    assert (era_d.candidate_plan_seed(seed, 500), era_d.head_plan_seed(seed, 0)) == (
        case["cand_seed_500"],
        case["plan0"],
    )
