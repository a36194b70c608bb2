"""What one pass over a real-size turn asks of a GPU, counted on the pretend device: python -m benchmarks.launches

The pass is the reference's scores, then forward and backward. The gradient is not read back, and no step is taken.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.hollow import WEIGHTS, Traffic, hollow_files, sparse_checkpoint
from benchmarks.synthetic import NINE_B
from replay.commands.shared import parse_size
from replay.engine import limits
from replay.engine.engine import Engine
from replay.engine.job import Term
from replay.engine.settings import PRECISIONS, Settings
from replay.models.model import Model
from replay.progress import Progress
from replay.store.store import Store
from replay.training.losses.grpo import ClippedRatio, GrpoLoss, GrpoObjective
from replay.training.rows import Row, TokenRow
from replay.wording import size
from simulator.device import Usage, pretend_device

ROLLOUTS = 72
TOKENS = 250_000
PROMPT_TOKENS = 128
LENGTH_SPREAD = 0.7
"""The deviation of a length's logarithm. Rollouts then have about 500 to 10,000 tokens."""
TOP_OPERATORS = 12
LOSS = GrpoLoss(ClippedRatio(0.2, 0.2), beta=0.01)


def turn_lengths(rollouts: int) -> list[int]:
    """Varied lengths in no order, whose mean is the whole turn's."""
    shares = np.random.default_rng(0).lognormal(sigma=LENGTH_SPREAD, size=rollouts)
    ends = np.rint(np.cumsum(shares) / shares.sum() * TOKENS * rollouts / ROLLOUTS).astype(int)
    return np.diff(ends, prepend=0).tolist()


def one_pass(head: Model, reference: Model, lengths: Sequence[int], settings: Settings, store: Store) -> None:
    random, vocabulary = np.random.default_rng(0), head.layout.architecture.vocabulary
    rows = [TokenRow(random.integers(vocabulary, size=length), min(PROMPT_TOKENS, length // 2)) for length in lengths]
    engine = Engine(settings, store, Progress())
    scores = engine.score(reference, rows, LOSS.readout, "Scoring the reference")
    terms = [
        Term(GrpoObjective(LOSS, Row(row, advantage=(-1.0) ** number, reference_K=scored.logp_K)), 1 / len(rows))
        for number, (row, scored) in enumerate(zip(rows, scores, strict=True))
    ]
    with engine.gradient(head, frozenset(head.tensors), terms, LOSS.readout):
        engine.loaded.clear()


def figures(usage: Usage, traffic: Traffic, models: dict[str, Model]) -> list[str]:
    launches, flops, on_disk = usage.launches.total(), usage.flops.total(), traffic.written.total()
    pinned = sum(copied for route, copied in usage.copied.items() if route.to_device and route.pinned)
    lines = [f"Kernel launches: {launches:,}"]
    for name, count in usage.launches.most_common(TOP_OPERATORS):
        lines.append(f"  {name:<24}{count:>12,}{count / launches:>7.1%}")
    lines.append(f"Matrix work: {flops / 1e15:.2f} PFLOP, {usage.flops[torch.bfloat16] / flops:.1%} of it in bf16")
    for name, model in models.items():
        read = traffic.read[Path(model.origin) / WEIGHTS]
        weights = sum(tensor.nbytes for tensor in model.tensors.values())
        lines.append(f"Weights of the {name}: read {read / weights:.2f} times ({size(read)})")
    return [
        *lines,
        f"Peak on the device: {size(usage.peak_bytes)} of {size(usage.capacity)}",
        f"Copied to the device: {size(usage.bytes_to_device)}, {pinned / usage.bytes_to_device:.1%} from pinned memory",
        f"Spilled to the host and kept there: {size(max(0, usage.bytes_to_host - on_disk))}, with the scores",
        f"Spilled to the disk: {size(on_disk)}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=PRECISIONS, default="bf16")
    parser.add_argument("--device-memory", default="80GB")
    parser.add_argument("--host-memory", default="128GB", help="what the engine is told is free; little is used")
    parser.add_argument("--rollouts", type=int, default=ROLLOUTS, help="fewer, of the same mean length")
    arguments = parser.parse_args()
    capacity = parse_size(arguments.device_memory, "--device-memory") or 0
    host_bytes = parse_size(arguments.host_memory, "--host-memory")
    lengths = turn_lengths(arguments.rollouts)
    print(
        f"{len(lengths)} rollouts of {min(lengths):,} to {max(lengths):,} tokens, {sum(lengths):,} in all", flush=True
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        models = {role: Model.of(sparse_checkpoint(folder / role, NINE_B)) for role in ("head", "reference")}
        settings, store = Settings(arguments.precision, "cuda"), Store(folder / "store")
        with (
            patch.object(limits, "free_memory", lambda: host_bytes),
            hollow_files(folder) as traffic,
            pretend_device(capacity, shapes_only=True) as usage,
        ):
            one_pass(models["head"], models["reference"], lengths, settings, store)
    print(*figures(usage, traffic, models), sep="\n")


if __name__ == "__main__":
    main()
