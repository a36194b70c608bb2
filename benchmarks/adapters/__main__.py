"""Honest and cheating LoRA trainers against `replay round`, with detection and false-alarm counts.

python -m benchmarks.adapters                            # 15 honest rounds of each length, and every other kind on 5
python -m benchmarks.adapters --keep DIR --updates 1 8   # what DIR holds is not trained or replayed again

Each trial is a site of one round, trained in bf16 by transformers and peft. DIR/trials.jsonl gets a line for each
trial that this run audits.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks.adapters.auditing import audited
from benchmarks.adapters.cases import Case
from benchmarks.adapters.models import pretrained
from benchmarks.adapters.publishing import HONEST, KINDS, NOTES_FILE, Bench, trial_folder
from benchmarks.adapters.table import calibrations, table
from simulator.wire import Json

LOG_FILE = "trials.jsonl"


def _publish(root: Path, case: Case, kinds: list[str]) -> None:
    began = time.process_time()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(root, case, pretrained(root / "models", case.family), Path(scratch))
        for kind in kinds:
            bench.publish(kind)
    print(f"{case.name}: published {len(kinds)} in {time.process_time() - began:.1f} s", file=sys.stderr, flush=True)


def perform(root: Path, audits: bool, case: Case, kinds: list[str]) -> list[Json]:
    """Publish those trials of one case that `root` lacks, and audit them all."""
    torch.set_num_threads(1)
    folders = {kind: trial_folder(root, case, kind) for kind in kinds}
    if missing := [kind for kind in kinds if not (folders[kind] / NOTES_FILE).exists()]:
        _publish(root, case, missing)
    if not audits:
        return [json.loads((folder / NOTES_FILE).read_bytes()) for folder in folders.values()]
    trials = [audited(folder) for folder in folders.values()]
    with (root / LOG_FILE).open("a") as log:
        log.write("".join(f"{json.dumps(trial)}\n" for trial in trials))
    return trials


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the sites and stores here, and reuse them")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=15, help="how many honest rounds of each length")
    parser.add_argument("--lie-seeds", type=int, default=5, help="how many of them also get every other trainer")
    parser.add_argument("--updates", type=int, nargs="+", default=[1, 8, 32, 128], help="the lengths")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes, of one thread each")
    parser.add_argument("--publish-only", action="store_true", help="train and publish, and audit nothing")
    return parser.parse_args()


def main() -> None:
    arguments = _arguments()
    torch.set_num_threads(1)
    planned = {
        Case(updates, arguments.first_seed + number): list(KINDS) if number < arguments.lie_seeds else [HONEST]
        for updates in sorted(arguments.updates)
        for number in range(arguments.seeds)
    }
    audits = not arguments.publish_only
    with tempfile.TemporaryDirectory() as temporary:
        root = (arguments.keep or Path(temporary)).resolve()
        for family in sorted({case.family for case in planned}):
            pretrained(root / "models", family)
        if audits:
            (root / LOG_FILE).unlink(missing_ok=True)
        with ProcessPoolExecutor(arguments.jobs) as pool:
            done = pool.map(partial(perform, root, audits), planned, planned.values())
            trials = [trial for of_case in done for trial in of_case]
    print("\n".join(table(trials) if audits else calibrations(trials)))


if __name__ == "__main__":
    main()
