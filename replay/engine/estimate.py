"""How long a replay will take: a few seconds of the real engine on a narrowed model, scaled by the work."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from replay import bf16
from replay.checkpoints.folders import open_folder
from replay.engine import machine, synthetic
from replay.engine.blocks import Blocks
from replay.engine.engine import Engine
from replay.engine.memory import MemoryPlan, plan_memory, waves
from replay.engine.settings import Settings
from replay.engine.step import Step
from replay.models.config import Architecture, read_architecture
from replay.models.costs import forward_flops, kept_values
from replay.models.layout import Layout, trainables
from replay.progress import Progress
from replay.store.store import Store
from replay.training.batch import TokenRow
from replay.training.objective import RowObjective
from replay.training.recipe import Objective, Update

PROBE_BYTES = 2**26
PROBE_TOKENS = 1024
"""For each thread."""


@dataclass(frozen=True)
class Speeds:
    forward: float
    """Matrix operations a second, as are the next."""
    training: float
    step: float
    """Weights a second."""
    widening: float
    hashing: float
    """Bytes a second, as is the next."""
    disk: float


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _disk_seconds(path: Path, data: bytes) -> float:
    def write() -> None:
        with path.open("wb") as file:
            file.write(data)
            os.fsync(file.fileno())

    return _seconds(write)


def measure(config: Mapping[str, Any], typical_length: int, settings: Settings, store: Store) -> Speeds:
    small = synthetic.narrowed(config, 4096 if settings.on_gpu else 512, 4, 4096)
    model, random = read_architecture(small, "config.json"), np.random.default_rng(0)
    length = min(typical_length, PROBE_TOKENS)
    number = min(32, -(-PROBE_TOKENS * machine.thread_count(settings) // length))
    rows = [TokenRow(random.integers(0, model.vocabulary, length + 1), 1) for _ in range(2 * number)]
    with store.workspace() as folder:
        (folder / "config.json").write_text(json.dumps(small))
        synthetic.write_shard(folder / "model.safetensors", Layout(model).shapes())
        checkpoint = open_folder(folder, Progress())
        engine = Engine(replace(settings, max_memory=None), Store(folder / "store"), Progress())
        engine.score(checkpoint, rows[number:], "Warming up")
        forward = _seconds(lambda: engine.score(checkpoint, rows[:number], "Measuring"))
        began, tensors = time.perf_counter(), trainables(checkpoint)
        objectives = [RowObjective(row, Objective(1.0, 0.0, 0.2, 3.0), 1.0, 1.0, None) for row in rows[:number]]
        with engine.gradient(checkpoint, objectives) as (gradient, _):
            training = time.perf_counter() - began
            step = _seconds(
                lambda: Step(tensors, gradient.read, Update(5e-7, 1e-8, 0.01, 2e-5, 1, 1), settings.cpu_threads)
            )
        data = random.bytes(PROBE_BYTES)
        disk = _disk_seconds(folder / "probe", data)
    flops, weights = forward_flops(model, [length] * number), sum(tensor.size for tensor in tensors.values())
    widening, hashing = _seconds(lambda: bf16.widen(np.frombuffer(data, "<u2"))), _seconds(lambda: hashlib.sha256(data))
    return Speeds(
        flops / forward,
        3 * flops / training,
        weights / step,
        PROBE_BYTES / 2 / widening,
        PROBE_BYTES / hashing,
        PROBE_BYTES / disk,
    )


def memory_plan(model: Architecture, lengths: Sequence[int], settings: Settings, *, training: bool) -> MemoryPlan:
    return plan_memory(
        model,
        Blocks.of(Layout(model), settings.tiling),
        settings,
        free_bytes=machine.free_bytes(settings),
        threads=machine.thread_count(settings),
        longest_row=max(lengths),
        training=training,
    )


def pass_seconds(
    model: Architecture, lengths: Sequence[int], settings: Settings, speeds: Speeds, *, training: bool
) -> float:
    plan, blocks = memory_plan(model, lengths, settings, training=training), Blocks.of(Layout(model), settings.tiling)
    flops, planned = forward_flops(model, lengths), waves(lengths, 0, plan.wave_tokens)
    streamed = sum(b.size for b in blocks.owned() if b.key not in plan.resident_weights and b not in blocks.embedding)
    seconds = len(planned) * streamed * (1 + training) / speeds.widening
    if not training:
        return seconds + flops / speeds.forward * machine.thread_count(settings) / plan.threads
    per_token = settings.value_bytes * sum(kept_values(model, layer) for layer in range(len(model.is_linear)))
    kept = sum(min(plan.keep_bytes / per_token, sum(lengths[row] for row in wave)) for wave in planned) / sum(lengths)
    computing = 3 * flops / speeds.training + (1 - kept) * flops / speeds.forward
    spilled = settings.value_bytes * sum(b.size for b in blocks.owned() if b.key not in plan.resident_gradients)
    return (
        seconds + computing * machine.thread_count(settings) / plan.threads + len(planned) * 1.5 * spilled / speeds.disk
    )
