"""`replay round --depth documents` on a round of real size, with a small batch and with a very large one.

python -m benchmarks.rounds [--megabytes 128]

Times are of the whole command, from the start of Python, with an empty store.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from benchmarks.measuring import Measured, measured
from simulator.rounds import histories
from simulator.rounds.params import SYSTEM_TEXT
from simulator.wire import hashed, write

REPEATS = 5
ROUND = "r000002"
OUTPUT_CHARACTERS = 25_000
GROUP_SIZE = 8
ROOMY = {
    "max_batch_bytes": 2**29,
    "max_prompts": 20_000,
    "max_rollouts": 20_000,
    "max_output_tokens": 65_536,
    "max_context_tokens": 69_632,
    "max_train_token_steps": 0,
}
WIDE_CHARACTER = "\U0001d465"
"""One character beyond 16 bits makes Python hold a whole string at four bytes each, which is the worst case."""


def audit(site: Path, folder: Path) -> Measured:
    return measured(["cli.py", "round", ROUND, "--depth", "documents", "--source", site, "--json"], folder)


def swell_batch(site: Path, size: int) -> int:
    """Put a batch of that many bytes in the winner's place. The head's id then no longer fits, which costs nothing."""
    file = site / f"public/rounds/{ROUND}/batch.json"
    old = file.read_bytes()
    rng = random.Random(0)
    words = [*SYSTEM_TEXT.replace("\\", "").split(), *map(str, range(1000))]
    groups = []
    for number in range(size // (OUTPUT_CHARACTERS * GROUP_SIZE) + 1):
        rollouts = []
        for place in range(GROUP_SIZE):
            text = " ".join(rng.choices(words, k=OUTPUT_CHARACTERS // 2))[:OUTPUT_CHARACTERS]
            output = f"<think>{WIDE_CHARACTER} {text}</think>\\boxed{{{number * GROUP_SIZE + place}}}"
            rollouts.append({"output": output, "reward": float(place % 2)})
        groups.append({"prompt": f"Problem {number}", "rollouts": rollouts})
    raw = json.dumps(json.loads(old) | {"groups": groups}, ensure_ascii=False).encode()
    write(file, raw)
    for record in (site / "mining.json", file.with_name("round.json")):
        record.write_text(record.read_text().replace(hashed(old), hashed(raw)))
    return len(raw)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=128, help="of the large batch, or 0 for none")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        site = histories.real_size(folder / "small").site
        runs = [audit(site, folder) for _ in range(REPEATS)]
        seconds = sorted(run.seconds for run in runs)
        print(f"Small batch: {runs[0].output['verdict']} in {seconds[0]:.2f} s at best, {seconds[-1]:.2f} s at worst")
        if options.megabytes:
            site = histories.real_size(folder / "large", params=ROOMY).site
            size = swell_batch(site, options.megabytes * 2**20)
            run = audit(site, folder)
            print(f"Batch of {size / 1e6:.0f} MB: {run.seconds:.0f} s, {run.peak_bytes / 1e9:.2f} GB peak")
            print(next(check["detail"] for check in run.output["checks"] if check["id"] == "batch.admission"))


if __name__ == "__main__":
    main()
