"""`verify ledger` on a history and on one ten times as long, with a reveal for every turn.

python -m benchmarks.ledger [--turns 1000]
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from replay.progress import Progress
from replay.publishers.affine.ledger.audit import audit_ledger
from replay.publishers.affine.source import Source
from replay.trust import Verdict
from simulator.histories import write_long_history

REPEATS = 3


def seconds(site: Path) -> float:
    """Processor time of the audit alone. The program's start would only flatter the ratio."""
    began = time.process_time()
    report = audit_ledger(Source(site), None, Progress())
    assert report.verdict is Verdict.CONSISTENT, report.checks
    return time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=1000)
    turns = parser.parse_args().turns
    with tempfile.TemporaryDirectory() as name:
        os.environ["REPLAY_CACHE"] = f"{name}/store"
        sites = {size: Path(name) / str(size) for size in (turns, 10 * turns)}
        for size, site in sites.items():
            write_long_history(site, size)
        timings = [[seconds(site) for site in sites.values()] for _ in range(REPEATS)]
    short, long = map(min, zip(*timings, strict=True))
    print(f"{turns:,} turns: {short:.2f} s; {10 * turns:,} turns: {long:.2f} s; ratio {long / short:.2f}")


if __name__ == "__main__":
    main()
