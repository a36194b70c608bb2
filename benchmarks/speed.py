"""Ours beside transformers and beside the limit, on the 9B at one eighth of its width: python -m benchmarks.speed

Each contestant runs in its own process and does the reference pass, the loss, the gradient and the step. Times leave
out imports, and are the best of several rounds. The limit is the matrix work at the measured fp32 matmul rate.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import synthetic
from benchmarks.measuring import measured
from benchmarks.synthetic import EIGHTH, EPOCH, LENGTHS
from replay.models.config import read_architecture
from replay.models.costs import forward_flops

CONTESTANTS = ("ours", "ours in 1.3 GB", "transformers", "transformers, checkpointing")


def matmul_rate(device: str) -> float:
    a, best = torch.randn(size := 8192 if device != "cpu" else 2048, size, device=device), 0.0
    for _ in range(8):
        began = time.perf_counter()
        float((a @ a)[0, 0])
        best = max(best, 2 * size**3 / (time.perf_counter() - began))
    return best


def ours(site: Path, device: str, max_memory: int | None) -> dict[str, Any]:
    import replay.audit.outcome.replayed
    import replay.publishers.affine.turn.step

    began = time.perf_counter()
    report = replay.audit_turn(EPOCH, site, device=device, max_memory=max_memory)
    return {"seconds": time.perf_counter() - began, "norm": report.sections["replay"]["preclip_gradient_norm"]}


def peer(site: Path, device: str, checkpointing: bool) -> dict[str, Any]:
    from transformers import Qwen3_5ForCausalLM  # noqa: F401 (its import is not timed)

    from simulator import optimizer
    from simulator.trainer import Trainer

    head = next(path for path in sorted((site / "checkpoints").iterdir()) if path.is_dir())
    torch.set_default_device(device)
    began = time.perf_counter()
    trainer = Trainer(head, head, synthetic.tasks_of(list(LENGTHS), EIGHTH["vocab_size"]), synthetic.RULES)
    if checkpointing:
        trainer.models[0].train().gradient_checkpointing_enable()
    weights = {name: each.detach() for name, each in trainer.models[1].items()}
    new, figures = optimizer.step(weights, trainer.honest[1], synthetic.RULES)
    assert all(each.bfloat16().isfinite().all() for each in new.values())
    return {"seconds": time.perf_counter() - began, "norm": figures["norm"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", type=int, default=len(CONTESTANTS), help="the first N contestants")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        name, site = arguments.child[0], Path(arguments.child[1])
        result = (
            ours(site, arguments.device, 13 * 10**8 if "GB" in name else None)
            if "ours" in name
            else peer(site, arguments.device, "," in name)
        )
        print(json.dumps(result))
        return
    with tempfile.TemporaryDirectory() as temporary:
        site = Path(temporary) / "site"
        head = synthetic.write_checkpoint(site, EIGHTH)
        synthetic.publish_untrained(
            site, head, synthetic.twin(site, head), synthetic.tasks_of(list(LENGTHS), EIGHTH["vocab_size"])
        )
        runs: dict[str, list[Any]] = {name: [] for name in CONTESTANTS[: arguments.only]}
        rate = 0.0
        for _ in range(arguments.rounds):
            rate = max(rate, matmul_rate(arguments.device))
            for name in runs:
                runs[name].append(
                    measured(
                        ["-m", "benchmarks.speed", "--device", arguments.device, "--child", name, site], Path(temporary)
                    )
                )
        doctor = measured(
            ["cli.py", "doctor", EPOCH, "--source", site, "--device", arguments.device, "--json"], Path(temporary)
        )
    limit = 4 * forward_flops(read_architecture(EIGHTH, "config"), LENGTHS) / rate
    print(f"The limit is {limit:.1f} s, at {rate / 1e9:.0f} GFLOP/s.\n")
    print("| | Seconds | Share of the limit | Peak GB | Gradient norm |\n|---|---|---|---|---|")
    for name, each in runs.items():
        seconds, peak = min(run.output["seconds"] for run in each), max(run.peak_bytes for run in each)
        print(f"| {name} | {seconds:.1f} | {limit / seconds:.0%} | {peak / 1e9:.2f} | {each[0].output['norm']:.6f} |")
    ratio = doctor.output["doctor"]["seconds"] / min(run.output["seconds"] for run in runs["ours"])
    print(f"\n`replay doctor` said {ratio:.2f} times our real time.")


if __name__ == "__main__":
    main()
