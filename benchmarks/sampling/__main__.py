"""What `verify sampling` says of rollouts that SmolLM2-135M-Instruct sampled in bf16 with a cache, honestly or not.

python -m benchmarks.sampling                                   # 12 groups, up to 768 tokens
python -m benchmarks.sampling --groups 1 --cap 2048 --endless   # no rollout stops at an end token
"""

import argparse
import json
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.measuring import measured
from benchmarks.sampling import rollouts
from benchmarks.sampling.rollouts import BY_BASE, GROUP, HABITS, Rollouts
from benchmarks.synthetic import EPOCH
from simulator import smollm
from simulator.publisher import Publisher

LONG = 512
AS_TEXT = ("honest", "greedy", BY_BASE, "20 edited")

Json = dict[str, Any]


def _verified(site: Path, arguments: argparse.Namespace) -> Json:
    command = ["cli.py", "verify", "sampling", EPOCH, "--source", site, "--precision", arguments.precision, "--json"]
    return measured(command, site.parent).output["sampling"]


def _line_of_draws(kind: str, rows: list[Json], edited: list[list[int]]) -> str:
    tokens, misses, room = (sum(row[key] for row in rows) for key in ("tokens", "misses", "room"))
    words = Counter(row["finding"] for row in rows)
    edits = [place in row["strays"] for row in rows for place in edited[row["row"]]]
    cells = [
        kind,
        f"{len(rows)}, {tokens:,}",
        f"{1 - misses / tokens:.1%}",
        f"{1 - misses / room:.2f}",
        f"{max(row['largest_miss'] for row in rows):.3f}",
        f"{words['followed']} / {words['unclear']} / {words['not followed']}",
        str(sum(bool(row["strays"]) for row in rows)),
        f"{sum(edits)} of {len(edits)}" if edits else "",
    ]
    return f"| {' | '.join(cells)} |"


def _print_draws(section: Json, sampled: Rollouts) -> None:
    for title, is_long in ((f"{LONG} tokens or more", True), ("Shorter", False)):
        columns = "Rollouts, tokens | Drawn by the uniform | Score | Largest miss | Followed / unclear / not"
        print(f"\n| {title} | {columns} | With a stray | Edits marked |\n{'|---' * 8}|")
        for kind in (*HABITS, BY_BASE):
            rows = [row for row in section["rows"] if sampled.kinds[row["row"]] == kind]
            if rows := [row for row in rows if (row["tokens"] >= LONG) == is_long]:
                print(_line_of_draws(kind, rows, sampled.edited), flush=True)


def _line_of_text(kind: str, section: Json) -> str:
    whole, *groups = section["pools"]
    unlike = f"{sum(each['likeness'] == 'unlike' for each in groups)} of {len(groups)}" if groups else ""
    figures = f"{whole['tokens']:,} | {whole['outside_share']:.2%} | {whole['mean_rank']:.3f}"
    return f"| {kind} | {figures} | {whole['likeness']} | {unlike} |"


def run(arguments: argparse.Namespace, folder: Path) -> None:
    """Sampling is most of the time, so it is done once for a folder."""
    head, base, saved = folder / "head", folder / "base", folder / "rollouts.json"
    for model, repository in ((head, smollm.REPOSITORY), (base, rollouts.BASE_REPOSITORY)):
        if not model.exists():
            smollm.download(model, repository)
    publisher = Publisher(folder / "site", head, head)
    contract = publisher.contract_of(EPOCH, arguments.cap, len(GROUP), max_groups=2 * arguments.groups)
    contract = replace(contract, epoch=f"seed{arguments.seed}-e{EPOCH}")
    if arguments.endless:
        contract = replace(contract, end_tokens=())
    if not saved.exists():
        rollouts.sample(head, base, contract, arguments.groups, arguments.seed).save(saved)
    sampled = Rollouts.load(saved)

    rollouts.publish(publisher, contract, sampled.tasks, as_text=False)
    section = _verified(publisher.site, arguments)
    (folder / f"sampling-{arguments.precision}.json").write_text(json.dumps(section))
    _print_draws(section, sampled)
    if arguments.no_text:
        return
    print(f"\n| As text | Tokens | Outside the support | Mean rank | Found | Groups found unlike |\n{'|---' * 6}|")
    for kind in AS_TEXT:
        if tasks := sampled.of_kind(kind):
            rollouts.publish(publisher, contract, tasks, as_text=True)
            print(_line_of_text(kind, _verified(publisher.site, arguments)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--groups", type=int, default=12)
    parser.add_argument("--cap", type=int, default=768)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--endless", action="store_true", help="sample on past any end token")
    parser.add_argument("--precision", default="fp32", help="of the verifier")
    parser.add_argument("--no-text", action="store_true", help="leave out the same rollouts as free files")
    parser.add_argument("--folder", type=Path, help="keeps the rollouts for the next run with the same options")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        run(arguments, (arguments.folder or Path(temporary)).resolve())


if __name__ == "__main__":
    main()
