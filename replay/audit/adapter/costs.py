"""What the audit of an adapter will take of disk, memory and time."""

import math
from dataclasses import dataclass, replace

from replay import jsontext
from replay.audit.adaptation import Adaptation, AdapterRecipe, Route, Training
from replay.audit.adapter.opening import download_bytes
from replay.audit.disk import BF16_BYTES, Disk, parameters, scratch_bytes
from replay.audit.options import Options
from replay.models.config import Architecture
from replay.models.costs import forward_flops
from replay.models.layout import Layout
from replay.store.store import Store
from replay.training.lora import adapted_weights

FP32_BYTES = 4
POINT_COPIES = 3
"""Each update writes and hashes the adapter and its two moments."""
ADAPTER_COPIES = 16
"""On disk at once: the start, and for each of two replays a stage's start and three points with their moments."""
SCORE_BYTES_PER_TOP_LOGIT = 12
BF16_COST = 1.1
"""A bf16 replay rounds as it goes, which makes it this much slower than one in fp32. See benchmarks/training.py."""


def disk_needed(evidence: Adaptation, options: Options) -> Disk:
    training = evidence.training if options.depth == "full" else None
    has_adapter = evidence.adapter is None or not evidence.adapter.source.error
    will_replay = training is not None and (has_adapter or options.out is not None)
    download = download_bytes(evidence.sources(with_training=will_replay))
    if not training or not will_replay or training.head.error or evidence.architecture.error:
        return Disk(download)
    return Disk(
        download, rebuilt=replay_bytes(training, evidence.architecture(), options, measures_kl=not training.kl.error)
    )


def replay_bytes(training: Training, model: Architecture, options: Options, *, measures_kl: bool) -> int:
    """Folded models, one wave's activations, the journal and the pre-pass's scores."""
    folded = isinstance(training.head().weights, Route) + measures_kl
    total = folded * BF16_BYTES * parameters(model)
    if training.schedules.error or training.schedules()[0].error:
        return total
    plan = training.schedules()[0]().plan
    rows = [(len(row.tokens.tokens), stage.loss.readout.top_k) for stage in plan.stages for row in stage.rows]
    scores = 2 * sum(length * SCORE_BYTES_PER_TOP_LOGIT * min(top_k, model.vocabulary) for length, top_k in rows)
    wave = scratch_bytes(model, [length for length, _ in rows], options.settings, gradients=0)
    return total + FP32_BYTES * ADAPTER_COPIES * _adapter_values(training.recipe(), model) + scores + wave


def _adapter_values(recipe: AdapterRecipe, model: Architecture) -> int:
    shapes = Layout(model).shapes()
    return recipe.rank * sum(sum(shapes[name]) for name in adapted_weights(shapes, recipe.targets))


@dataclass(frozen=True)
class ReplayCost:
    updates: int
    tokens: int
    """Of the updates, without their pre-pass."""
    kl_tokens: int
    first_update_seconds: float
    seconds: float
    seconds_with_noise: float
    least_memory_bytes: int
    memory_budget_bytes: int


def replay_cost(training: Training, model: Architecture, options: Options, store: Store) -> ReplayCost:
    """From a few seconds of the engine on a narrowed model."""
    from replay.engine import estimate, machine
    from replay.engine.course import UPDATE_COST

    settings = options.settings
    updates = [
        ([len(row.tokens.tokens) for row in new], [len(row.tokens.tokens) for row in own])
        for new, own in training.schedules()[0]().plan.rows_by_update()
    ][: options.updates]
    lengths = [length for _, own in updates for length in own] or [2]
    config = jsontext.parse(training.head().side_file("config.json"), "config.json")
    typical_length = sum(length * length for length in lengths) // sum(lengths)
    wide = settings if settings.precision != "bf16" else replace(settings, precision="fp32")
    speeds = estimate.measure(config, typical_length, wide, store)
    plan = estimate.memory_plan(model, lengths, settings, training=True, has_adapter=True)
    loading = estimate.streamed_weights(model, settings, plan) / speeds.widening

    def pass_seconds(rows: list[int]) -> float:
        waves = math.ceil(sum(rows) / plan.wave_tokens)
        return (
            forward_flops(model, rows) / speeds.forward * machine.thread_count(settings) / plan.threads
            + waves * loading
        )

    # Where a row's activations cannot be kept, it is run forward again.
    keeps_activations = estimate.kept_tokens(model, settings, plan) >= min(typical_length, plan.wave_tokens)
    update_cost = UPDATE_COST if keeps_activations else UPDATE_COST + 1
    point_seconds = POINT_COPIES * FP32_BYTES * (1 / speeds.hashing + 1 / speeds.disk)
    stepping = _adapter_values(training.recipe(), model) * (1 / speeds.step + point_seconds)
    by_update = [pass_seconds(new) + update_cost * pass_seconds(own) + stepping for new, own in updates] or [0.0]
    replies = [len(reply.tokens) for reply in training.kl().replies] if not training.kl.error else []
    in_fp32 = sum(by_update) + 2 * pass_seconds(replies)
    slowness = BF16_COST if settings.precision == "bf16" else 1.0
    held = machine.held_bytes(settings)
    return ReplayCost(
        updates=len(updates),
        tokens=sum(lengths),
        kl_tokens=sum(replies),
        first_update_seconds=slowness * by_update[0],
        seconds=slowness * in_fp32,
        seconds_with_noise=(1 + BF16_COST) * in_fp32,
        least_memory_bytes=held + plan.least_bytes,
        memory_budget_bytes=settings.max_memory or held + machine.free_bytes(settings),
    )
