"""Honest rollouts of small random models that rounding sways far more than a trained one.

python -m benchmarks.sampling.noisy

It counts how many are called `not followed`, and how many would be if the noise were not measured.
"""

import tempfile
from pathlib import Path

from benchmarks.measuring import measured
from benchmarks.sampling.rollouts import publish
from benchmarks.synthetic import EPOCH
from simulator.miner import HONEST, Miner
from simulator.publisher import start

SEEDS = range(4)
GROUPS, GROUP_SIZE, CAP = 4, 16, 256
MODELS = ((0.3, 2), (0.6, 2), (1.0, 2), (1.0, 8))
"""The deviation of the weights, and the layers."""


def _rows(deviation: float, layers: int, seed: int) -> list[dict[str, object]]:
    with tempfile.TemporaryDirectory() as temporary:
        publisher = start(Path(temporary), "llama", seed, initializer_range=deviation, num_hidden_layers=layers)
        contract = publisher.contract_of(EPOCH, CAP, GROUP_SIZE)
        miner = Miner(publisher.folder(publisher.head), contract)
        tasks = [miner.task(index, f"Add 7 to {index}.", [HONEST] * GROUP_SIZE) for index in range(GROUPS)]
        publish(publisher, contract, tasks, as_text=False)
        command = ["cli.py", "verify", "sampling", EPOCH, "--source", publisher.site, "--json"]
        return measured(command, Path(temporary)).output["sampling"]["rows"]


def main() -> None:
    print(
        f"| Deviation, layers | Rollouts | With a stray | Would be not followed | Still not followed |\n{'|---' * 5}|"
    )
    for deviation, layers in MODELS:
        rows = [row for seed in SEEDS for row in _rows(deviation, layers, seed)]
        counts = (
            len(rows),
            sum(bool(row["strays"]) for row in rows),
            sum(row["swayed"] is not None for row in rows),
            sum(row["finding"] == "not followed" for row in rows),
        )
        print(f"| {deviation}, {layers} | {' | '.join(map(str, counts))} |", flush=True)


if __name__ == "__main__":
    main()
