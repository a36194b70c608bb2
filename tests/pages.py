"""Reports made up for the tests of the HTML pages."""

import math

from replay.report import Report
from replay.trust import Check

TENSOR = "model.language_model.layers.{}.{}.weight"
KINDS = ("mlp.down_proj", "post_attention_layernorm", "linear_attn.in_proj_qkv")
HASH = "0123456789abcdef" * 4
FAILURE = f"{TENSOR.format(2, KINDS[0])}[4, 166] expected -7.36117363e-06, found 0.0932617188"
PASSED = Check("a.check", "pass", "fine")


def report_of(*checks, summary=(), **sections):
    return Report("turn 1", "all", checks or (PASSED,), summary, sections=sections)


def tensors(*names):
    figures = {"moved": 100, "differing": 3, "agreement": 0.97, "update_cosine": 0.9}
    return {"tensors": dict.fromkeys(names, figures)}


def gate(z, z_min=1.0, differences=((-1.0, 3), (0.0, 518), (0.25, 194))):
    return {"z": z, "z_min": z_min, "gain": z / 100, "differences": differences}


def entry(uid, status, delta):
    return {"uid": uid, "status": status, "published_status": status, "delta": delta, "se": 0.04243, "why": ""}


def crowded_report():
    """Every chart and kind of table at the real run's size, among long names, flags and figures."""
    names = [TENSOR.format(layer, kind) for layer in range(32) for kind in KINDS]
    rows = [{"row": row, "weight": 1.0, "interval": [0.9, 1.1], "testable": True} for row in range(910)]
    for row in (0, 1, 400, 909):
        rows[row] |= {"weight": 0.0, "interval": [-0.1, 0.1], "kind": "dropped"}
    figures = {"losses": [math.cos(update) / 1e4 for update in range(40)], "gradient_norms": [2.0] * 40}
    training = {"updates": 40, "replayed": 40, "stage_starts": [0, 10], "published": figures, "edited": []}
    agreement = {"cosine": 0.99, "distance": 0.1, "noise": 0.1}
    training |= agreement | {"replays": [{"precision": "fp32"} | figures], "modules": dict.fromkeys(names, agreement)}
    turn = {"epoch": 280, "uid": 100, "decision": "green", "z": -2.868, "cap": 0.06722, "head": HASH, "candidate": HASH}
    return report_of(
        Check("weights.bounds", "fail", FAILURE),
        Check("recipe.attested", "warn", f"/k1/turns/216/docs/{HASH}.json differs; run `replay turn 216 --depth full`"),
        summary=tuple(f"{'a ' * shift}use --block-hash at 2026-11-28T05:50:00Z, to 1e-08" for shift in range(24)),
        attribution={"rows": rows},
        weights=tensors(*names, "lm_head.weight", "model.visual.blocks.26.attn.qkv.weight"),
        gate=gate(-12.34, differences=[(step / 24, 1234) for step in range(-24, 25)])
        | {"entries": [entry(150, "winner", 0.09425), entry(251, "no_decision", -0.1621)]},
        training=training,
        timeline=[turn | {"note": FAILURE}, turn],
        inputs={f"/checkpoints/{HASH}.json": HASH},
        recipe={"lr": {"value": 5e-07, "origin": "/k1/turns/600/turn.json: training.optimizer.sgd.sgd_lr"}},
    )
