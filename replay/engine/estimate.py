"""How long a replay will take: a few seconds of the real engine on a narrowed model, scaled by the work."""

import hashlib
import json
import math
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
from replay.engine.job import Term
from replay.engine.memory import Home, MemoryPlan, plan_memory, waves
from replay.engine.settings import Settings
from replay.engine.step import Step
from replay.models.config import Architecture, read_architecture
from replay.models.costs import forward_flops, kept_values
from replay.models.layout import Layout
from replay.models.model import Model
from replay.progress import Progress
from replay.store.store import Store
from replay.training.losses.dual_clip import DualClipLoss, DualClipObjective
from replay.training.optimizers.sign_step import SignStep
from replay.training.rows import Readout, TokenRow

PROBE_BYTES = 2**26
PROBE_TOKENS = 1024
"""For each thread."""
MAX_PROBE_ROWS = 32
PROBE_LOSS = DualClipLoss(clip_ratio=0.2, dual_clip=3.0)
PROBE_OPTIMIZER = SignStep(lr=5e-7, eps=1e-8, weight_decay=0.01, tensor_cap=2e-5, norm_cap=1, max_gradient_norm=1)
SPILL_COST = 1.5
"""A spilled gradient is written in each wave, and read back in about half that time."""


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
    """Time each kind of work on random weights of the model's proportions."""
    small = synthetic.narrowed(config, width=4096 if settings.on_gpu else 512, depth=4, vocabulary=4096)
    architecture = read_architecture(small, "config.json")
    random = np.random.default_rng(0)
    length = min(typical_length, PROBE_TOKENS)
    number = min(MAX_PROBE_ROWS, math.ceil(PROBE_TOKENS * machine.thread_count(settings) / length))
    rows = [TokenRow(random.integers(0, architecture.vocabulary, length + 1), 1) for _ in range(2 * number)]
    data = random.bytes(PROBE_BYTES)
    with store.workspace() as folder:
        (folder / "config.json").write_text(json.dumps(small))
        synthetic.write_shard(folder / "model.safetensors", Layout(architecture).shapes())
        model = Model.of(open_folder(folder, Progress()))
        engine = Engine(replace(settings, max_memory=None), Store(folder / "store"), Progress())
        engine.score(model, rows[number:], Readout(), "Warming up")
        forward = _seconds(lambda: engine.score(model, rows[:number], Readout(), "Measuring"))
        terms = [Term(DualClipObjective(PROBE_LOSS, row, advantage=1.0), weight=1.0) for row in rows[:number]]
        began = time.perf_counter()
        with engine.gradient(model, frozenset(model.tensors), terms, Readout()) as (gradient, _):
            training = time.perf_counter() - began
            step = _seconds(lambda: Step(model.tensors, gradient.read, PROBE_OPTIMIZER, threads=settings.cpu_threads))
        disk = _disk_seconds(folder / "probe", data)
    flops = forward_flops(architecture, [length] * number)
    return Speeds(
        forward=flops / forward,
        training=3 * flops / training,
        step=sum(tensor.size for tensor in model.tensors.values()) / step,
        widening=PROBE_BYTES / 2 / _seconds(lambda: bf16.widen(np.frombuffer(data, "<u2"))),
        hashing=PROBE_BYTES / _seconds(lambda: hashlib.sha256(data)),
        disk=PROBE_BYTES / disk,
    )


def memory_plan(
    model: Architecture, lengths: Sequence[int], settings: Settings, *, training: bool, has_adapter: bool = False
) -> MemoryPlan:
    """With an adapter, the model's own weights have no gradient."""
    return plan_memory(
        model,
        Blocks.of_layout(Layout(model), settings.tiling(model.hidden), trains=not has_adapter),
        settings,
        free_bytes=machine.free_bytes(settings),
        threads=machine.thread_count(settings),
        longest_row=max(lengths),
        training=training,
        host_bytes=machine.host_spill_bytes(settings),
    )


def streamed_weights(model: Architecture, settings: Settings, plan: MemoryPlan) -> int:
    """How many are read again in each wave."""
    blocks = Blocks.of_layout(Layout(model), settings.tiling(model.hidden))
    streamed = [block for block in blocks.owned() if block.key not in plan.resident_weights]
    return sum(block.size for block in streamed if block not in blocks.embedding)


def kept_tokens(model: Architecture, settings: Settings, plan: MemoryPlan) -> float:
    """Of a wave: those whose activations there is room for."""
    chunk = settings.tiling(model.hidden).delta_chunk
    values_per_token = sum(kept_values(model, layer, chunk) for layer in range(len(model.is_linear)))
    return plan.keep_bytes / (settings.value_bytes * values_per_token)


def pass_seconds(
    model: Architecture, lengths: Sequence[int], settings: Settings, speeds: Speeds, *, training: bool
) -> float:
    """How long one pass over rows of these lengths takes, with all weights training or with none."""
    plan = memory_plan(model, lengths, settings, training=training)
    blocks = Blocks.of_layout(Layout(model), settings.tiling(model.hidden))
    flops = forward_flops(model, lengths)
    planned = waves(lengths, 0, plan.wave_tokens)
    idle_threads = machine.thread_count(settings) / plan.threads
    loading = len(planned) * streamed_weights(model, settings, plan) / speeds.widening
    if not training:
        return loading + flops / speeds.forward * idle_threads
    kept = sum(min(kept_tokens(model, settings, plan), sum(lengths[row] for row in wave)) for wave in planned)
    run_again = 1 - kept / sum(lengths)
    computing = 3 * flops / speeds.training + run_again * flops / speeds.forward
    spilled = sum(block.size for block in blocks.owned() if plan.home(block) is Home.DISK)
    spilling = len(planned) * SPILL_COST * spilled * settings.value_bytes / speeds.disk
    return 2 * loading + computing * idle_threads + spilling
