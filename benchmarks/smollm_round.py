"""An honest bf16 round on SmolLM2-135M-Instruct, published and audited: python -m benchmarks.smollm_round"""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path

import replay
from replay.report import Report
from simulator.rounds.smollm import Sizes, publish_round

PUBLISHED_MARK = "published"
FIGURES = ("cosine", "distance", "noise", "size")


def _print_report(report: Report) -> None:
    print(f"Verdict: {report.verdict.value}.")
    for check in report.checks:
        if check.id.startswith("replay.") or check.status in ("fail", "warn") or check.undecided:
            print(f"{check.id}, {check.status}: {check.detail}")
    training = report.sections.get("training", {})
    print(", ".join(f"{key} {training[key]:.4f}" for key in FIGURES if training.get(key) is not None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=Sizes.updates)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the site and the store here, and reuse them")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.keep or Path(temporary)) / f"{arguments.updates}-updates-seed-{arguments.seed}"
        if not (folder / PUBLISHED_MARK).exists():
            shutil.rmtree(folder, ignore_errors=True)
            began = time.perf_counter()
            publish_round(folder, seed=arguments.seed, sizes=Sizes(updates=arguments.updates))
            (folder / PUBLISHED_MARK).touch()
            print(f"Sampled, trained and published in {time.perf_counter() - began:.0f} s.", flush=True)
        os.environ["REPLAY_CACHE"] = str(folder / "auditor")
        began = time.perf_counter()
        report = replay.audit_round(1, folder / "site")
        print(f"Audited in {time.perf_counter() - began:.0f} s.")
    _print_report(report)


if __name__ == "__main__":
    main()
