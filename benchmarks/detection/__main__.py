"""Lies against the depth that catches each, with detection and false-alarm counts.

python -m benchmarks.detection                 # small models: 100 honest turns, and every lie on 10 of them
python -m benchmarks.detection --smollm 6      # HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
import os
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.detection.trials import REWEIGHTINGS, Bench, catalogue
from simulator import lies, smollm
from simulator.publisher import start
from simulator.trainer import Rules

FAMILIES = ("qwen3_5", "llama", "qwen2", "qwen3", "qwen3_5_text")
SHAPE = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4, "head_dim": 32}
HYBRID = {"layer_types": ["linear_attention"] * 3 + ["full_attention"], "linear_value_head_dim": 32}

Trials = Iterator[tuple[str, dict[str, Any]]]


def small_models(folder: Path, seed: int, with_lies: bool) -> Trials:
    family = FAMILIES[seed % len(FAMILIES)]
    publisher = start(folder, family, seed, tied=seed % 3 == 1, **SHAPE, **(HYBRID if "3_5" in family else {}))
    bench = Bench(folder, publisher.trainer(Rules(), "bf16", seed=seed, sizes=(8,) * 9))
    yield "honest", bench.audit(lies.HONEST)
    for name, (lie, row) in catalogue(publisher, bench.trainer, seed).items() if with_lies else ():
        yield name, bench.audit(lie, row)


def real_model(folder: Path, seed: int) -> Trials:
    publisher = smollm.start(folder)
    rules = Rules(cap=32, overlong_start=24)
    bench = Bench(folder, publisher.trainer(rules, "bf16", tasks=smollm.sample_batch(publisher, seed, 9, 8, rules.cap)))
    name, row = list(REWEIGHTINGS)[seed % 3], random.Random(seed).randrange(72)
    yield name, bench.audit(lies.reweighted(row, REWEIGHTINGS[name]), row)
    if seed % 3 == 0:
        yield "honest", bench.audit(lies.HONEST)


def table(results: dict[str, list[dict[str, Any]]]) -> Iterator[str]:
    yield "| Turn | Trials | mismatch | inconclusive | consistent | Depth | Row testable | Row named | Others named |"
    yield "|---|---|---|---|---|---|---|---|---|"
    for name, trials in results.items():
        verdicts = [sum(t["verdict"] == v for t in trials) for v in ("mismatch", "inconclusive", "consistent")]
        depths = sorted({t["depth"] for t in trials if t["verdict"] != "consistent" and "honest" not in name})
        rows = [sum(t[key] for t in trials) if name in REWEIGHTINGS else "" for key in ("testable", "named")]
        cells = [name, len(trials), *verdicts, ", ".join(depths), *rows, sum(t["wrongly_named"] for t in trials)]
        yield "| " + " | ".join(map(str, cells)) + " |"
    shares = [t["testable_share"] for name in ("honest", *REWEIGHTINGS) for t in results.get(name, ())]
    yield f"\nRows testable: {sum(shares) / len(shares):.0%} on average, {min(shares):.0%} at least."
    yield f"Largest z of an honest turn's row: {max((t['largest_other_z'] for t in results['honest']), default=0):.1f}."


def run_seed(arguments: argparse.Namespace, seed: int) -> list[tuple[str, dict[str, Any]]]:
    torch.set_num_threads(1)
    results = []
    with tempfile.TemporaryDirectory() as name:
        os.environ["REPLAY_CACHE"], folder = f"{name}/store", Path(name)
        trials = real_model(folder, seed) if arguments.smollm else small_models(folder, seed, seed < arguments.lying)
        for kind, trial in trials:
            results.append((kind, trial))
            print(seed, kind, json.dumps(trial), file=sys.stderr, flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--honest", type=int, default=100)
    parser.add_argument("--lying", type=int, default=10)
    parser.add_argument("--smollm", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments, results = parser.parse_args(), defaultdict(list)
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for trials in pool.map(partial(run_seed, arguments), range(arguments.smollm or arguments.honest)):
            for kind, trial in trials:
                results[kind].append(trial)
    print("\n".join(table(results)))


if __name__ == "__main__":
    main()
