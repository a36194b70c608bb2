"""A LoRA round's training, ours beside transformers and peft: python -m benchmarks.training

The model is the 9B at one eighth of its width, and the batch its own samples. Each contestant runs in its own process
and does the pre-pass and every update in fp32. Ours also checks the rest of the round and compares the adapters. Times
leave out imports, and are the best of several rounds.
"""

import argparse
import json
import random
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import synthetic
from benchmarks.measuring import Measured, measured
from simulator.rounds.arithmetic import Arithmetic
from simulator.rounds.params import LIVE_SUPPORT, NO_KL_RULE, ROOMY_ADMISSION
from simulator.wire import Json, write

PEER = "transformers + peft"
CHECKPOINTING = "transformers + peft, checkpointing"
OURS = "ours"
ONE_REPLAY = "ours, one replay"
ONE_BF16_REPLAY = "ours, one replay in bf16"
ROWS_PER_UPDATE = 2
GROUP = 4
# The longest row of each group, by turns. A row averages 850 tokens.
GROUP_LENGTHS = (2000, 500, 1000, 500, 1000, 500, 1000, 500)
SHORTEST_SHARE = 0.9
CAPS: Json = {"max_output_tokens": 2048, "max_context_tokens": 4096}
PARAMS = ROOMY_ADMISSION | NO_KL_RULE | CAPS
RECIPE = LIVE_SUPPORT | {f"train_{key}": value for key, value in CAPS.items()}
NOTES_FILE = "round.json"


def _sampled_groups(head: Path, updates: int, shrink: int) -> list[Json]:
    """Groups of one length are sampled together, since a sampling call runs to the end of its longest row."""
    from simulator.rounds.sampling import Sampler
    from simulator.words import FIRST_WORD, spell

    sampler = Sampler(head, barred=range(FIRST_WORD))
    rng = random.Random(0)
    by_length: dict[int, dict[str, list[int]]] = {}
    for group in range(updates * ROWS_PER_UPDATE // GROUP):
        longest = GROUP_LENGTHS[group % len(GROUP_LENGTHS)] // shrink
        lengths = [rng.randint(int(SHORTEST_SHARE * longest), longest) for _ in range(GROUP)]
        by_length.setdefault(longest, {})[spell(sampler.tokenizer, [FIRST_WORD + group])] = lengths
    return [group for lengths in by_length.values() for group in sampler.groups(lengths, rng)]


def publish(folder: Path, updates: int, shrink: int) -> None:
    """Write the head, the site of a round that the peer trained on it, and last the notes on both."""
    from simulator.rounds.plans import Plan, entrants
    from simulator.rounds.run import Run
    from simulator.words import word_tokenizer

    shutil.rmtree(folder, ignore_errors=True)
    head = synthetic.write_checkpoint(folder / "random", synthetic.EIGHTH).rename(folder / "head")
    word_tokenizer(synthetic.EIGHTH["vocab_size"]).save(str(head / "tokenizer.json"))
    batch = {"train": {"minibatches": updates}, "groups": _sampled_groups(head, updates, shrink)}
    run = Run(folder, genesis=head, params=PARAMS | {"recipe": RECIPE})
    plan = Plan(entrants("wins"), replies=False, batch=batch, arithmetic=Arithmetic(delta_rule_chunk=None))
    record = run.publish(plan)
    report = json.loads((run.adapter_folder(record["round_id"]) / "train_report.json").read_bytes())
    rows = run.job(record["round_id"], record["winner_uid"]).stages[0].rows
    notes = {
        "batch": batch,
        "recipe": run.params["recipe"],
        "seed": report["seed"],
        "tokens": sum(len(row.prompt) + len(row.target) for row in rows),
        "supported_share": report["trained_tokens"] / sum(len(row.target) for row in rows),
    }
    write(folder / NOTES_FILE, notes)


def peer(folder: Path, checkpointing: bool) -> Json:
    import peft  # noqa: F401 (its import is not timed)
    from transformers import Qwen3_5ForCausalLM  # noqa: F401

    from simulator.rounds.jobs import read_job
    from simulator.rounds.texts import read_tokenizer
    from simulator.rounds.training import train

    began = time.perf_counter()
    notes = json.loads((folder / NOTES_FILE).read_bytes())
    tokenizer = read_tokenizer((folder / "head" / "tokenizer.json").read_bytes())
    job = read_job(notes["batch"], notes["recipe"], notes["seed"], tokenizer)
    train(folder / "head", "head", job, Arithmetic(delta_rule_chunk=None, checkpointing=checkpointing))
    return {"seconds": time.perf_counter() - began}


def _counting(read: Callable[..., Any], sizes: list[int]) -> Callable[..., Any]:
    """Notes the size of each read from the head. The master and the adapter's factors are fp32."""

    def counted(tensor: Any, *arguments: Any, **options: Any) -> Any:
        bits = read(tensor, *arguments, **options)
        if tensor.dtype == "BF16":
            sizes.append(bits.nbytes)
        return bits

    return counted


def ours(folder: Path, updates: int | None, precision: str) -> Json:
    import replay.audit.adapter.training
    import replay.publishers.affine_lora.step
    from replay.checkpoints.tensors import StoredTensor

    sizes: list[int] = []
    with (
        patch.object(StoredTensor, "bits", _counting(StoredTensor.bits, sizes)),
        patch.object(StoredTensor, "row_bits", _counting(StoredTensor.row_bits, sizes)),
    ):
        began = time.perf_counter()
        report = replay.audit_round(1, folder / "site", updates=updates, precision=precision)
        seconds = time.perf_counter() - began
    training = report.sections["training"]
    head_bytes = sum(shard.stat().st_size for shard in (folder / "head").glob("*.safetensors"))
    scale = training["updates"] / (updates or training["updates"])
    return {
        "seconds": scale * seconds,
        "head_reads": sum(sizes) / head_bytes,
        "cosine": training["cosine"],
        "replays": 1 if training["noise"] is None else 2,
        "verdict": report.verdict.value,
    }


def _contest(folder: Path, updates: int, rounds: int) -> dict[str, list[Measured]]:
    """Where a verdict needs two replays, the time of one is scaled from an audit that stops before the last update."""
    runs: dict[str, list[Measured]] = {}

    def run(name: str) -> Json:
        child = ["-m", "benchmarks.training", "--updates", updates, "--child", name, folder]
        runs.setdefault(name, []).append(measured(child, folder))
        return runs[name][-1].output

    for _ in range(rounds):
        run(PEER)
        run(CHECKPOINTING)
        if run(OURS)["replays"] > 1:
            run(ONE_REPLAY)
        run(ONE_BF16_REPLAY)
    return runs


def _print_results(folder: Path, updates: int, runs: dict[str, list[Measured]]) -> None:
    notes = json.loads((folder / NOTES_FILE).read_bytes())
    print(f"{updates} updates over {notes['tokens']:,} tokens; {notes['supported_share']:.0%} are in the support.\n")
    print("| | Seconds | Over the first | Peak GB | Cosine | Reads of the head |\n|---|---|---|---|---|---|")
    seconds = {name: min(run.output["seconds"] for run in each) for name, each in runs.items()}
    for name, each in runs.items():
        output = each[0].output
        peak = max(run.peak_bytes for run in each) / 1e9
        cosine = "" if output.get("cosine") is None else f"{output['cosine']:.6f}"
        reads = f"{output['head_reads']:.1f}" if "head_reads" in output else ""
        print(
            f"| {name} | {seconds[name]:.1f} | {seconds[name] / seconds[PEER]:.2f} | {peak:.2f} | {cosine} | {reads} |"
        )
    audit = runs[OURS][0].output
    needed_one = audit["replays"] == 1
    print(f"\nOurs needed {'one replay' if needed_one else 'two replays'}, and said {audit['verdict']}.")
    doctor = measured(["cli.py", "doctor", "r000001", "--source", folder / "site", "--json"], folder).output["doctor"]
    estimate = doctor["seconds" if needed_one else "seconds_with_noise"]
    print(f"`replay doctor` said {estimate / seconds[OURS]:.2f} times our real time.")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=32, help="an even number")
    parser.add_argument("--shrink", type=int, default=1, help="divide each row's length by this, for a quick try")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the site here, and reuse it")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.updates < 2 or arguments.updates % 2:
        parser.error("--updates must be even, and at least 2")
    return arguments


def main() -> None:
    arguments = _arguments()
    if arguments.child:
        name, folder = arguments.child[0], Path(arguments.child[1])
        if name in (PEER, CHECKPOINTING):
            print(json.dumps(peer(folder, checkpointing=name == CHECKPOINTING)))
        else:
            updates = None if name == OURS else arguments.updates - 1
            print(json.dumps(ours(folder, updates, "bf16" if name == ONE_BF16_REPLAY else "fp32")))
        return
    with tempfile.TemporaryDirectory() as temporary:
        root = (arguments.keep or Path(temporary)).resolve()
        folder = root / f"{arguments.updates}-updates-shrink-{arguments.shrink}"
        if not (folder / NOTES_FILE).exists():
            publish(folder, arguments.updates, arguments.shrink)
        _print_results(folder, arguments.updates, _contest(folder, arguments.updates, arguments.rounds))


if __name__ == "__main__":
    main()
