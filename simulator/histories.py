"""Whole runs: one with every disagreement that the real site's honest files have, and long ones with no training."""

from dataclasses import replace
from pathlib import Path

from simulator import gates, indexes
from simulator.publisher import LIVELY, Publisher, start
from simulator.wire import compact, hashed, write

SAMPLED, RUN_TWICE, UNDECIDED, FAILED_CLOSED, PARALLEL, ODD_FILE = range(270, 276)
"""The epochs of `late_run`. They straddle the one at which the real run began to judge in rounds."""


def late_run(folder: Path) -> Publisher:
    """An honest run whose summaries disagree with its records in every way that is known."""
    run = start(folder, "llama")
    run.has_later_authorization = True
    run.publish(SAMPLED, run.trainer(LIVELY, seed=1, sizes=(4, 4)))
    run.publish(RUN_TWICE, run.trainer(LIVELY, seed=2, sizes=(4,)), era="C", green=False)
    run.publish(RUN_TWICE, run.trainer(LIVELY, seed=3, sizes=(4, 4)), era="C")
    run.leave_undecided(UNDECIDED)
    run.publish(FAILED_CLOSED, run.trainer(LIVELY, seed=4, sizes=(4,)), era="C", green=False, judging="failed closed")
    run.publish(PARALLEL, run.trainer(LIVELY, seed=5, sizes=(4,)), free_file=True, era="D", judging="in parallel")
    rescaled = replace(LIVELY, step="direction", loss_scale=0.25, miner={"kl": 0.01})
    run.publish(ODD_FILE, run.trainer(rescaled, seed=6, sizes=(3, 4)), free_file=True, era="D", odd_file=True)
    return run


def write_long_history(site: Path, turns: int, green_every: int = 3) -> None:
    """The indexes and reveals of a run of this many turns, with every row kept."""
    history = []
    head = hashed("the first head")
    for number in range(1, turns + 1):
        is_green = number % green_every == 0
        candidate = hashed(f"candidate {number}")
        gate = gates.summarised(gates.Judged(number, head, candidate, [], is_green))
        history.append(indexes.Epoch(number, number, head, gate, promoted=is_green))
        for path, reveal in gate.files.items():
            write(site / path, compact(reveal))
        head = candidate if is_green else head
    indexes.write_indexes(site, history)
    write(site / "gate/reveal/index.json", {"reveals": [{"epoch": epoch.number} for epoch in history]})


def long_run(folder: Path, turns: int, green_every: int = 3) -> Publisher:
    """Whole turns, with their batches and weights. All step along one gradient, so they are honest to depth weights."""
    run = start(folder, "llama")
    trainer = run.trainer(LIVELY, sizes=(4, 4))
    for epoch in range(1, turns + 1):
        run.publish(epoch, trainer, green=epoch % green_every == 0)
    return run
