"""Lies against the depth that catches each, with detection and false-alarm counts.

python -m benchmarks.detection                 # small models: 100 honest turns, and every lie on 10 of them
python -m benchmarks.detection --large 3       # one dropped rollout among 1,000
python -m benchmarks.detection --smollm 6      # HuggingFaceTB/SmolLM2-135M-Instruct

With --log FILE each trial is appended to the file as it ends, and a trial that is already there is not run again.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from benchmarks.detection.sharing import shared_replays
from benchmarks.detection.table import Trial, table
from benchmarks.detection.trials import LIES, REWEIGHTINGS, Bench, Told, catalogue
from simulator import lies, smollm
from simulator.publisher import LIVELY, Publisher, start
from simulator.trainer import Rules

FAMILIES = ("qwen3_5", "llama", "qwen2", "qwen3", "qwen3_5_text")
GROUP = 8
HONEST = "honest"
DROPPED = "rollout dropped"
VISION = "edited vision tower"


@dataclass(frozen=True)
class Run:
    """One model and batch, and the kinds of turn to publish with them."""

    mode: str
    seed: int
    kinds: tuple[str, ...]


def _random_model(folder: Path, seed: int, layers: int, hidden: int) -> Publisher:
    family = FAMILIES[seed % len(FAMILIES)]
    shape: dict[str, object] = {
        "hidden_size": hidden,
        "intermediate_size": hidden * 8 // 3,
        "num_hidden_layers": layers,
        "head_dim": 32,
    }
    if "3_5" in family:
        shape["layer_types"] = (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4)
        shape["linear_value_head_dim"] = 32
    return start(folder, family, seed, tied=seed % 3 == 1, **shape)


def small_model(folder: Path, seed: int) -> tuple[Bench, dict[str, Told]]:
    """72 rollouts and the real step's size. Any ten seeds in a row give each family with four layers and with eight."""
    publisher = _random_model(folder, seed, layers=8 if seed % 2 else 4, hidden=192)
    trainer = publisher.trainer(Rules(), "bf16", seed=seed, sizes=(GROUP,) * 9)
    return Bench(folder, trainer), catalogue(publisher, trainer, seed)


def large_batch(folder: Path, seed: int, rollouts: int) -> tuple[Bench, dict[str, Told]]:
    """A larger step, so that a small model moves as many weights as the audit wants to probe."""
    publisher = _random_model(folder, seed, layers=4, hidden=128)
    trainer = publisher.trainer(LIVELY, "bf16", seed=seed, sizes=(GROUP,) * (rollouts // GROUP))
    return Bench(folder, trainer), catalogue(publisher, trainer, seed)


def real_model(folder: Path, seed: int) -> tuple[Bench, dict[str, Told]]:
    """72 rollouts that the model sampled itself."""
    publisher = smollm.start(folder)
    rules = Rules(cap=32, overlong_start=24)
    trainer = publisher.trainer(rules, "bf16", tasks=smollm.sample_batch(publisher, seed, 9, GROUP, rules.cap))
    row = random.Random(seed).randrange(len(trainer.rows))
    told = {kind: Told(lies.reweighted(row, weight), row) for kind, weight in REWEIGHTINGS.items()}
    return Bench(folder, trainer), told | {HONEST: Told(lies.HONEST)}


def planned(arguments: argparse.Namespace) -> list[Run]:
    """Every run that the options ask for."""
    runs = []
    for number in range(arguments.smollm or arguments.large or arguments.honest):
        seed = arguments.first_seed + number
        if arguments.smollm:
            kind = list(REWEIGHTINGS)[seed % 3]
            runs.append(Run("smollm", seed, (kind, HONEST) if seed % 3 == 0 else (kind,)))
        elif arguments.large:
            runs.append(Run(f"{arguments.rollouts} rollouts", seed, (DROPPED,)))
        elif number < arguments.lying:
            has_vision = FAMILIES[seed % len(FAMILIES)] == "qwen3_5"
            runs.append(Run("small", seed, (HONEST, *(kind for kind in LIES if has_vision or kind != VISION))))
        else:
            runs.append(Run("small", seed, (HONEST, *REWEIGHTINGS) if number < arguments.reweighted else (HONEST,)))
    return runs


def perform(build: Callable[[Path, int], tuple[Bench, dict[str, Told]]], log: Path | None, run: Run) -> list[Trial]:
    """Publish and audit each kind of turn of one run."""
    torch.set_num_threads(1)
    trials = []
    began = time.process_time()
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        os.environ["REPLAY_CACHE"] = f"{name}/store"
        bench, told = build(Path(name), run.seed)
        if run.mode == "small" and len(run.kinds) > 1:
            stack.enter_context(shared_replays(bench.trainer.rules.lr))
        for kind in run.kinds:
            trial = {"mode": run.mode, "seed": run.seed, "kind": kind} | bench.audit(told[kind])
            trials.append(trial | {"seconds": time.process_time() - began})
            began = time.process_time()
            line = json.dumps(trials[-1])
            print(line, file=sys.stderr, flush=True)
            if log:
                with log.open("a") as file:
                    file.write(f"{line}\n")
    return trials


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--honest", type=int, default=100, help="how many small models, each with an honest turn")
    parser.add_argument("--lying", type=int, default=10, help="how many of them tell every lie")
    parser.add_argument("--reweighted", type=int, default=30, help="how many of them drop, double and flip a rollout")
    parser.add_argument("--large", type=int, default=0, help="this many trials on a large batch instead")
    parser.add_argument("--rollouts", type=int, default=1000, help="in a large batch")
    parser.add_argument("--smollm", type=int, default=0, help="this many batches on the real model instead")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--log", type=Path, help="a JSON Lines file to append to, and to resume from")
    return parser.parse_args()


def main() -> None:
    arguments = _arguments()
    build: Callable[[Path, int], tuple[Bench, dict[str, Told]]] = small_model
    if arguments.smollm:
        build = real_model
    elif arguments.large:
        build = partial(large_batch, rollouts=arguments.rollouts)
    lines = arguments.log.read_text().splitlines() if arguments.log and arguments.log.exists() else []
    done = {(trial["mode"], trial["seed"], trial["kind"]): trial for trial in map(json.loads, lines)}

    runs = planned(arguments)
    left = []
    for run in runs:
        if kinds := tuple(kind for kind in run.kinds if (run.mode, run.seed, kind) not in done):
            left.append(Run(run.mode, run.seed, kinds))
    with ProcessPoolExecutor(arguments.jobs) as pool:
        for trials in pool.map(partial(perform, build, arguments.log), left):
            done |= {(trial["mode"], trial["seed"], trial["kind"]): trial for trial in trials}
    print("\n".join(table([done[run.mode, run.seed, kind] for run in runs for kind in run.kinds])))


if __name__ == "__main__":
    main()
