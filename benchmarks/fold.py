"""The fold against reading and hashing the same master: python -m benchmarks.fold

The master has the 9B's tensor shapes and its share of adapted weights. It is read from the page cache if it fits
there, which is the harder case for the ratio. It times the audit's own path, from opening the weights on.
"""

import argparse
import importlib
import json
import math
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks.measuring import Measured, measured
from replay.audit.adaptation import Head, Route
from replay.audit.adapter.folds import Folding
from replay.audit.adapter.opening import Opener
from replay.checkpoints.folders import hash_files
from replay.checkpoints.sources import from_links, from_store
from replay.checkpoints.tensors import StoredTensor, spans
from replay.folding.layout import PART_BYTES, header
from replay.progress import Progress
from replay.sources.site import Site
from replay.store.files import write_json
from replay.store.store import Store

Shapes = dict[str, tuple[int, ...]]

HIDDEN = 4096
INTERMEDIATE = 12288
FULL_ATTENTION_INTERVAL = 4
MLP: Shapes = {
    "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
    "mlp.up_proj": (INTERMEDIATE, HIDDEN),
    "mlp.down_proj": (HIDDEN, INTERMEDIATE),
}
FULL_ATTENTION: Shapes = {
    "self_attn.q_proj": (2 * HIDDEN, HIDDEN),
    "self_attn.k_proj": (HIDDEN // 4, HIDDEN),
    "self_attn.v_proj": (HIDDEN // 4, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
}
LINEAR_ATTENTION: Shapes = {
    "linear_attn.in_proj_qkv": (2 * HIDDEN, HIDDEN),
    "linear_attn.in_proj_z": (HIDDEN, HIDDEN),
    "linear_attn.in_proj_a": (32, HIDDEN),
    "linear_attn.in_proj_b": (32, HIDDEN),
    "linear_attn.conv1d": (2 * HIDDEN, 1, 4),
    "linear_attn.out_proj": (HIDDEN, HIDDEN),
}
NORMS: Shapes = {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
ADAPTED_ENDINGS = tuple(f"{module}.weight" for module in MLP | FULL_ATTENTION)
"""The default seven modules."""

NINE_B_WEIGHTS = 9.41e9
NINE_B_ADAPTED = 5.30e9
"""32 MLPs and 8 layers of full attention."""
SHARDS = 4
THREADS = min(4, os.cpu_count() or 1)
"""As many as `hash_files` takes."""
REPEATS = 3
NOISE_VALUES = 2**22
"""Random values, repeated to fill each file. No step's speed depends on them."""
TARGET_RATIO = 2.0
TARGET_BYTES = 2e9


def layer_tensors() -> Iterator[tuple[str, tuple[int, ...]]]:
    for layer in count():
        attention = LINEAR_ATTENTION if layer % FULL_ATTENTION_INTERVAL else FULL_ATTENTION
        for module, shape in (NORMS | attention | MLP).items():
            yield f"model.language_model.layers.{layer}.{module}.weight", shape


def weights_in(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def adapted(shapes: Shapes) -> Shapes:
    return {name: shape for name, shape in shapes.items() if name.endswith(ADAPTED_ENDINGS)}


def master_shapes(weights: float) -> list[Shapes]:
    """Layers until the 9B's share is adapted, in even shards, and a first shard that is one embedding."""
    layers: Shapes = {}
    for name, shape in layer_tensors():
        if weights_in(adapted(layers)) >= weights * NINE_B_ADAPTED / NINE_B_WEIGHTS:
            break
        layers[name] = shape
    vocabulary = max(1, math.ceil((weights - weights_in(layers)) / HIDDEN))
    shards: list[Shapes] = [{} for _ in range(SHARDS - 1)]
    for name, shape in layers.items():
        min(shards, key=weights_in)[name] = shape
    return [{"model.language_model.embed_tokens.weight": (vocabulary, HIDDEN)}, *shards]


def write_noise(path: Path, shapes: Shapes, seed: int) -> None:
    noise = np.random.default_rng(seed).standard_normal(NOISE_VALUES, np.float32) * np.float32(0.02)
    path.parent.mkdir(exist_ok=True)
    tensors = [StoredTensor(name, path, "F32", shape, 0, 0, "") for name, shape in shapes.items()]
    with path.open("wb") as file:
        file.write(header(tensors, "F32"))
        for start, stop in spans(weights_in(shapes), NOISE_VALUES):
            file.write(noise[: stop - start].data)
        file.flush()
        os.fsync(file.fileno())


def write_inputs(folder: Path, shards: list[Shapes], adapters: int, rank: int) -> None:
    factors: Shapes = {}
    for number, shapes in enumerate(shards, 1):
        write_noise(folder / "master" / f"model-{number:05}-of-{SHARDS:05}.part00.safetensors", shapes, number)
        for name, (outputs, inputs) in adapted(shapes).items():
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{module}.lora_A.weight"] = (rank, inputs)
            factors[f"{module}.lora_B.weight"] = (outputs, rank)
    for number in range(adapters):
        adapter = folder / f"adapter-{number:03}"
        write_noise(adapter / "adapter_model.safetensors", factors, SHARDS + 1 + number)
        (adapter / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": 2 * rank}))


def publish(folder: Path) -> None:
    """Put the inputs in a store, as a download would, and note the hashes of their fold."""
    store = Store(folder / "store")
    sets = {}
    for source in [folder / "master", *sorted(folder.glob("adapter-*"))]:
        sets[source.name] = hash_files(source, [path.name for path in source.iterdir()], Progress())
        for name, sha in sets[source.name].items():
            store.whole_path(sha).parent.mkdir(parents=True, exist_ok=True)
            if not store.has(sha):
                os.link(source / name, store.whole_path(sha))
    write_json(folder / "sets.json", sets)
    with ExitStack() as stack:
        folding = Folding(route_to(folder, Head("", "", {}, {}), from_folder=False), Opener(stack, Progress()), THREADS)
        write_json(folder / "folded.json", asdict(folding.run([], list(folding.shards), exact=False)))


def route_to(folder: Path, head: Head, *, from_folder: bool) -> Route:
    store = Store(folder / "store")
    sets = json.loads((folder / "sets.json").read_bytes())
    files = sets.pop("master")
    master = from_store(store, files)
    if from_folder:
        master = from_links(Site(folder, store), "the mirror", files, {name: f"/master/{name}" for name in files})
    return Route(head, head, master, [from_store(store, each) for each in sets.values()], PART_BYTES, None)


def fold_inputs(folder: Path, task: str) -> None:
    folded = json.loads((folder / "folded.json").read_bytes())
    head = Head("", "the fold", folded["head_files"], folded["master_files"])
    with ExitStack() as stack:
        folding = Folding(route_to(folder, head, from_folder=task == "folder"), Opener(stack, Progress()), THREADS)
        if task == "exact":
            files = folding.run([], [max(folding.shards)], exact=True)
            assert files.master_files.items() <= head.master_files.items(), "the two products differ"
        else:
            assert not folding.rebuild([], head).needed_exact, "the fast product gave other bytes"


def child(task: str, folder: Path) -> None:
    """One measurement. The exact method takes the last shard only."""
    launched = time.perf_counter()
    if task in ("store", "folder"):
        importlib.import_module("torch")
    began, processor_began = time.perf_counter(), time.process_time()
    if task == "hash":
        hash_files(folder / "master", [path.name for path in (folder / "master").iterdir()], Progress())
    else:
        fold_inputs(folder, task)
    times = {"wall": time.perf_counter() - began, "processor": time.process_time() - processor_began}
    print(json.dumps(times | {"import": began - launched}))


def run(task: str, folder: Path) -> Measured:
    return measured(["-m", "benchmarks.fold", "--child", task, folder], folder)


def best(runs: list[Measured], figure: str) -> float:
    return min(each.output[figure] for each in runs)


def peak(runs: list[Measured]) -> int:
    return max(each.peak_bytes for each in runs)


def summary(runs: list[Measured], weights: int) -> str:
    wall = best(runs, "wall")
    return (
        f"{wall:.2f} s ({best(runs, 'processor'):.2f} s of processor), {4 * weights / wall / 1e9:.2f} GB/s, "
        f"{peak(runs) / 1e9:.2f} GB peak"
    )


def compare(folder: Path, shards: list[Shapes]) -> None:
    weights = sum(map(weights_in, shards))
    rounds = [[run(task, folder) for task in ("hash", "store", "folder")] for _ in range(REPEATS)]
    hashes, folds, from_folder = map(list, zip(*rounds, strict=True))
    ratio = best(folds, "wall") / best(hashes, "wall")
    processor_ratio = best(folds, "processor") / best(hashes, "processor")
    verdict = "met" if ratio <= TARGET_RATIO and peak(folds) < TARGET_BYTES else "MISSED"
    print(f"(a) read and hash: {summary(hashes, weights)}")
    print(
        f"(b) fold from the store: {summary(folds, weights)}; importing torch takes {best(folds, 'import'):.2f} s more"
    )
    print(f"(c) fold from a folder, whose master is hashed first: {summary(from_folder, weights)}")
    print(f"(b) / (a): {ratio:.2f} ({processor_ratio:.2f} in processor time)")
    print(f"(c) / (a): {best(from_folder, 'wall') / best(hashes, 'wall'):.2f}")
    print(f"Target of {TARGET_RATIO} in under {TARGET_BYTES / 1e9:.0f} GB: {verdict}", flush=True)

    exact = run("exact", folder)
    print(f"Exact, one shard: {summary([exact], weights_in(shards[-1]))}")
    hashing, folding = (best(runs, "wall") * NINE_B_WEIGHTS / weights for runs in (hashes, folds))
    exactly = exact.output["wall"] * NINE_B_ADAPTED / max(1, weights_in(adapted(shards[-1])))
    print(f"Implied for the 9B (37.6 GB): hash {hashing:.0f} s, fold {folding:.0f} s, exact fold {exactly:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4.3, help="the size of the master")
    parser.add_argument("--adapters", type=int, default=1)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        child(options.child[0], Path(options.child[1]))
        return
    shards = master_shapes(options.gigabytes * 1e9 / 4)
    weights = sum(map(weights_in, shards))
    share = sum(weights_in(adapted(shapes)) for shapes in shards) / weights
    sizes = ", ".join(f"{4 * weights_in(shapes) / 1e9:.2f}" for shapes in shards)
    print(f"A master of {4 * weights / 1e9:.2f} GB ({sizes}), {share:.0%} of it adapted")
    print(f"Adapters: {options.adapters} of rank {options.rank}. Threads: {THREADS}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder), shards, options.adapters, options.rank)
        publish(Path(folder))
        compare(Path(folder), shards)


if __name__ == "__main__":
    main()
