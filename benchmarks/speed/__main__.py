"""The time to a `consistent` verdict on an honest bf16 GREEN, beside one pass, transformers and the limit.

python -m benchmarks.speed            # the 9B at one eighth of its width
python -m benchmarks.speed real       # two layers at its real width; needs 16 GB of memory and 10 GB of disk
python -m benchmarks.speed short      # 72 rollouts of 40 to 64 tokens

One pass is the reference, the loss, the gradient and the step, in fp32. A verdict also compares the weights, judges the
noise and attributes the step. The limit is one pass's matrix work at the best fp32 matmul rate seen in the whole run.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.measuring import Measured, measured
from benchmarks.speed.contestants import CONTESTANTS
from benchmarks.speed.sites import CASES, Sites
from benchmarks.synthetic import EPOCH
from replay.models.products import multiply, prefers_onednn

MAIN_CONTESTANTS = 3
TIMED_PRODUCTS = 20


def matmul_rates(device: str) -> list[float]:
    """Of some large products on all cores, each in operations a second, by the library that a replay would use."""
    size = 2048 if device == "cpu" else 8192
    matrix = torch.randn(size, size, device=device)
    product = matrix @ matrix
    float(product[0, 0])  # Reading a value waits for a GPU to finish.
    by_onednn = device == "cpu" and prefers_onednn()
    rates = []
    for _ in range(TIMED_PRODUCTS):
        began = time.perf_counter()
        product = multiply(matrix, matrix) if by_onednn else torch.mm(matrix, matrix, out=product)
        float(product[0, 0])
        rates.append(2 * size**3 / (time.perf_counter() - began))
    return rates


def _print_results(runs: dict[str, list[Measured]], limit: float, doctor_seconds: float) -> None:
    best = {name: min(run.output["seconds"] for run in each) for name, each in runs.items()}
    print("| | Seconds | Share of the limit | Peak GB | Gradient norm |\n|---|---|---|---|---|")
    for name, each in runs.items():
        peak = max(run.peak_bytes for run in each) / 1e9
        print(f"| {name} | {best[name]:.1f} | {limit / best[name]:.0%} | {peak:.2f} | {each[0].output['norm']:.6f} |")
    print()
    for other, seconds in best.items():
        if other != "verdict":
            print(f"The verdict takes {best['verdict'] / seconds:.2f} times as long as {other}.")
    print(f"`replay doctor` said {doctor_seconds / best['verdict']:.2f} times the verdict's time.")


def race(arguments: argparse.Namespace, folder: Path) -> None:
    """Run each contestant in turn, for some rounds, and measure the matmul rate between any two."""
    sites = Sites(folder / arguments.case)
    sites.publish(CASES[arguments.case])
    child = ["-m", "benchmarks.speed", arguments.case, "--device", arguments.device, "--folder", folder, "--child"]
    runs: dict[str, list[Measured]] = {name: [] for name in list(CONTESTANTS)[: arguments.only]}
    rates = matmul_rates(arguments.device)
    for _ in range(arguments.rounds):
        for name, each in runs.items():
            each.append(measured([*child, name], folder))
            rates += matmul_rates(arguments.device)
    doctor = measured(
        ["cli.py", "doctor", EPOCH, "--source", sites.green, "--device", arguments.device, "--json"], folder
    )
    limit = CASES[arguments.case].flops() / max(rates)
    print(f"The limit is {limit:.1f} s, at {max(rates) / 1e9:.0f} GFLOP/s.")
    print(f"The bare products that gave that rate averaged {statistics.harmonic_mean(rates) / max(rates):.0%} of it.\n")
    _print_results(runs, limit, doctor.output["doctor"]["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", nargs="?", choices=CASES, default="eighth")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3, help="times are the best of this many")
    parser.add_argument("--only", type=int, default=MAIN_CONTESTANTS, help=f"the first N of: {'; '.join(CONTESTANTS)}")
    parser.add_argument("--folder", type=Path, help="keeps the published turns for the next run")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        sites = Sites(arguments.folder / arguments.case)
        print(json.dumps(CONTESTANTS[arguments.child](sites, CASES[arguments.case], arguments.device)))
        return
    with tempfile.TemporaryDirectory() as temporary:
        race(arguments, (arguments.folder or Path(temporary)).resolve())


if __name__ == "__main__":
    main()
