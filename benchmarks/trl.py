"""Honest and buggy runs of TRL, audited: `python -m benchmarks.trl [--seeds N] [--only honest|bugs]`.

It uses whichever TRL is installed, and prints the tables of docs/trl.md.
"""

import argparse
import importlib.metadata
import os
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import replay
from simulator import grpo, grpo_runs

FAMILIES = ("qwen3", "llama", "qwen2")


def _model(folder: Path, seed: int) -> Path:
    """Each seed has another family, tying and depth."""
    place = folder / f"model-{seed}"
    if not place.exists():
        grpo.make_model(place, FAMILIES[seed % 3], seed, tied=bool(seed % 2), num_hidden_layers=2 + 2 * (seed % 3))
    return place


def honest(folder: Path, seeds: int) -> None:
    is_newest = not importlib.metadata.version("trl").startswith("0.")
    runs = grpo_runs.HONEST if is_newest else grpo_runs.ON_EVERY_VERSION
    verdicts: Counter[str] = Counter()
    print("| Run | Verdicts | Gradient's largest gap | Of what is allowed |\n|---|---|---|---|")
    for number, (name, run) in enumerate(runs.items()):
        reports = []
        for seed in range(seeds):
            seeded = replace(run, settings=run.settings | {"seed": seed})
            reports.append(replay.audit_step(grpo.record(_model(folder, seed), folder / f"h{number}-{seed}", seeded)))
        own = Counter(report.verdict.value for report in reports)
        verdicts += own
        gradients = [step["gradient"] for each in reports for step in each.sections["steps"] if step["gradient"]]
        gap, excess = (max(each[key] for each in gradients) for key in ("gap", "excess"))
        print(f"| {name} | {_tally(own)} | {gap:.1e} | {excess:.2f} |", flush=True)
        for check in (check for report in reports for check in report.checks if check.status != "pass"):
            print(f"  {check.id}: {check.detail}")
    print(f"\nIn all: {_tally(verdicts)}.\n")


def bugs(folder: Path, seeds: int) -> None:
    print("| Bug | Stage | Named | Explained |\n|---|---|---|---|")
    for number, (name, bug) in enumerate(grpo_runs.BUGS.items()):
        named = explained = 0
        for seed in range(seeds):
            run = grpo.GrpoRun(bug.settings | {"seed": seed})
            report = replay.audit_step(grpo.record(_model(folder, seed), folder / f"b{number}-{seed}", run, bug.plant))
            wrong = next((step for step in report.sections["steps"] if step["verdict"] == "mismatch"), None)
            if wrong and wrong["step"]["first_wrong_stage"] == bug.stage:
                named += 1
                explained += any(bug.words in each["detail"] for each in wrong["checks"] if each["status"] == "fail")
        print(f"| {name} | `{bug.stage}` | {named} of {seeds} | {explained} |", flush=True)


def _tally(verdicts: Counter[str]) -> str:
    return ", ".join(f"{times} {verdict}" for verdict, times in verdicts.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", choices=("honest", "bugs"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ["REPLAY_CACHE"] = f"{name}/store"
        if arguments.only != "bugs":
            honest(Path(name), arguments.seeds)
        if arguments.only != "honest":
            bugs(Path(name), arguments.seeds)


if __name__ == "__main__":
    main()
