"""What is timed, each in a process of its own. Imports are left out of the time."""

import importlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import replay
from benchmarks.speed.sites import Case, Sites
from benchmarks.synthetic import EPOCH, RULES
from simulator import optimizer
from simulator.trainer import Trainer

Result = dict[str, Any]
SMALL_BUDGET = 13 * 10**8


def _audit(sites: Sites, case: Case, device: str, *, is_green: bool, max_memory: int | None = None) -> Result:
    for module in ("replay.audit.outcome.replayed", "replay.publishers.affine.turn.step"):
        importlib.import_module(module)
    began = time.perf_counter()
    report = replay.audit_turn(EPOCH, sites.green if is_green else sites.withheld, device=device, max_memory=max_memory)
    seconds = time.perf_counter() - began
    if is_green:
        statuses = {report.check(name).status for name in ("weights.agreement", "weights.attribution")}
        assert (report.verdict.value, statuses) == ("consistent", {"pass"}), report.to_dict()["checks"]
    return {"seconds": seconds, "norm": report.sections["replay"]["preclip_gradient_norm"]}


def _transformers(sites: Sites, case: Case, device: str, *, checkpointing: bool = False) -> Result:
    importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    torch.set_default_device(device)
    began = time.perf_counter()
    trainer = Trainer(sites.head, sites.reference, case.tasks(), RULES)
    if checkpointing:
        trainer.models[0].train().gradient_checkpointing_enable()
    weights = {name: each.detach() for name, each in trainer.models[1].items()}
    new, figures = optimizer.step(weights, trainer.honest[1], RULES)
    assert all(each.bfloat16().isfinite().all() for each in new.values())
    return {"seconds": time.perf_counter() - began, "norm": figures["norm"]}


CONTESTANTS: dict[str, Callable[[Sites, Case, str], Result]] = {
    "verdict": partial(_audit, is_green=True),
    "one pass": partial(_audit, is_green=False),
    "transformers": _transformers,
    "verdict in 1.3 GB": partial(_audit, is_green=True, max_memory=SMALL_BUDGET),
    "transformers, checkpointing": partial(_transformers, checkpointing=True),
}
