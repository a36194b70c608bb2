"""How a replay grows with the batch and the model: python -m benchmarks.scale PART"""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import replay
from benchmarks import synthetic
from benchmarks.measuring import Measured, measured
from benchmarks.synthetic import EIGHTH, EPOCH, NINE_B
from replay import bf16
from replay.audit.outcome.regression import regression_of
from replay.audit.outcome.sign_fit import fit_signs
from replay.checkpoints.folders import open_folder
from replay.checkpoints.tensors import spans
from replay.checkpoints.writing import rewrite
from replay.engine.synthetic import narrowed
from replay.hashing import file_sha256
from replay.progress import Progress
from replay.store.store import Store
from simulator.publisher import LIVELY, start


def run(site: Path, command: str, *flags: str) -> Measured:
    return measured(["cli.py", command, EPOCH, "--source", site, "--json", *flags], site.parent)


def replayed(site: Path, head: Path, reference: Path, lengths: list[int], vocabulary: int, budget: str) -> Measured:
    synthetic.publish_untrained(site, head, reference, synthetic.tasks_of(lengths, vocabulary))
    result = run(site, "turn", "--max-memory", budget)
    assert result.output["replay"]["checkpoint"]
    figures = (
        f"{result.seconds:.0f} s, {result.peak_bytes / 1e9:.2f} GB peak, {result.scratch_bytes / 1e9:.3f} GB scratch"
    )
    print(f"{len(lengths):,} rollouts, {sum(lengths):,} tokens, in {budget}: {figures}", flush=True)
    return result


def rollouts(site: Path) -> None:
    head = synthetic.write_checkpoint(site, EIGHTH)
    reference = synthetic.twin(site, head)
    few, many = (replayed(site, head, reference, [512, 1024, 2048, 4096] * n, 4096, "500MB") for n in (3, 30))
    ratios = (
        f"{getattr(many, name) / max(getattr(few, name), 1):.2f}" for name in ("seconds", "peak_bytes", "scratch_bytes")
    )
    print("Ten times the rollouts: time x{}, peak memory x{}, scratch x{}".format(*ratios))


def extremes(site: Path) -> None:
    head = synthetic.write_checkpoint(site, EIGHTH)
    reference = synthetic.twin(site, head)
    for lengths in ([32768, 64], [32] * 2000):
        replayed(site, head, reference, lengths, 4096, "1GB")


def full_size(site: Path) -> None:
    head = synthetic.write_checkpoint(site, NINE_B, vision=True, shards=10)
    reference, tensors = synthetic.twin(site, head), open_folder(head, Progress()).tensors.values()
    print(f"{len(tensors)} tensors, {sum(tensor.size for tensor in tensors):,} parameters")
    for name, lengths in (("a 72-rollout turn of 250,000 tokens", [3472] * 72), ("the short turn", [256] * 4)):
        synthetic.publish_untrained(site, head, reference, synthetic.tasks_of(lengths, NINE_B["vocab_size"]))
        print(f"doctor, for {name}: {run(site, 'doctor', '--max-memory', '8GB').output['doctor']}", flush=True)
    replayed(site, head, reference, [256] * 4, NINE_B["vocab_size"], "8GB")


def weights(site: Path) -> None:
    """Depth `weights`, and the store's patch, on two checkpoints of 2.2 GB that differ by one sign step.

    They have ten shards, as the real model does.
    """
    head = open_folder(synthetic.write_checkpoint(site, narrowed(NINE_B, 2048, 16, 65536), shards=10), Progress())
    signs, sums = np.random.default_rng(0).choice(np.array([-3e-7, 3e-7], np.float32), 2**18), np.zeros(3)

    def step(old_bits: bf16.Array) -> bf16.Array:
        old = bf16.widen(old_bits)
        new = bf16.narrow(old + signs[: len(old)])
        squares = (bf16.sum_of_squares(each) for each in (bf16.widen(new) - old, old))
        sums[:] += [int(np.count_nonzero(new != old_bits)), *squares]
        return new

    files = rewrite(head, lambda tensor: (step(tensor.bits(*span)) for span in spans(tensor.size)), site / "draft")
    candidate = synthetic.mirror(site, site / "draft", files)
    sgd = {
        "projected_changed_elements": int(sums[0]),
        "update_norm_bf16": sums[1] ** 0.5,
        "weight_norm_live": sums[2] ** 0.5,
    }
    synthetic.publish_untrained(site, head.folder, head.folder, synthetic.tasks_of([32] * 4, 100), sgd, candidate)
    paths = [folder / name for folder in (head.folder, candidate) for name in files]
    paths.sort(key=lambda path: -path.stat().st_size)

    def hashing_seconds() -> float:
        began = time.perf_counter()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(file_sha256, paths))
        return time.perf_counter() - began

    # The files are flushed and in the page cache for both, and the two take turns, so that both meet the same load.
    os.sync()
    hashing_seconds()
    rounds = [(hashing_seconds(), run(site, "turn", "--depth", "weights")) for _ in range(3)]
    hashing = min(seconds for seconds, _ in rounds)
    result = min((result for _, result in rounds), key=lambda result: result.seconds)
    passed = {check["id"] for check in result.output["checks"] if check["status"] == "pass"}
    assert passed >= {"weights.files", "weights.tensors", "weights.bounds", "weights.figures"}
    size = sum(tensor.nbytes for tensor in head.tensors.values())
    print(
        f"Two of {size / 1e9:.1f} GB: hashing on all cores {hashing:.1f} s, depth weights {result.seconds:.1f} s",
        end=" ",
    )
    print(f"(x{result.seconds / hashing:.2f}), peak {result.peak_bytes / 1e9:.2f} GB")
    store = Store(site.parent / "store")
    for folder, listed in ((head.folder, head.files), (candidate, files)):
        for name, sha in listed.items():
            store.put_file(folder / name, sha)
        store.put_bundle(listed)
        shutil.rmtree(folder)
    store.compact_bundle(candidate.name, head.id)
    patched = sum(path.stat().st_size for path in (store.root / "patches").iterdir())
    print(
        f"With {2 * sums[0] / size:.2%} of the weights changed, the second head costs {patched / size:.2%} of the first"
    )


def attribution(site: Path) -> None:
    """The fit's share of the processor time, in the audit of a bf16 turn."""
    fit_seconds: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            began = time.process_time()
            result = function(*arguments, **keywords)
            fit_seconds.append(time.process_time() - began)
            return result

        return call

    for groups, shape in ((9, {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}), (250, {})):
        publisher = start(site / str(groups), "llama", **shape)
        publisher.publish(EPOCH, publisher.trainer(LIVELY, "bf16", sizes=(8,) * groups))
        fit_seconds.clear()
        with (
            patch.multiple(
                "replay.audit.outcome.attribution", regression_of=timed(regression_of), fit_signs=timed(fit_signs)
            ),
            patch.dict(os.environ, REPLAY_CACHE=str(site / f"store-{groups}")),
        ):
            began, report = time.process_time(), replay.audit_turn(EPOCH, publisher.site, threads=1)
            seconds = time.process_time() - began
        print(f"{8 * groups:,} rollouts: the fit took {sum(fit_seconds):.1f} s of the audit's {seconds:.1f} s")
        print(report.check("weights.attribution").detail, flush=True)


def main() -> None:
    parts = {
        "rollouts": rollouts,
        "extremes": extremes,
        "full-size": full_size,
        "weights": weights,
        "attribution": attribution,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--folder", help="where the temporary files go; full-size needs 60 GB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        parts[arguments.part](Path(folder) / "site")


if __name__ == "__main__":
    main()
