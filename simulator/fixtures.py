"""Writes fixtures/: `python -m simulator.fixtures`."""

import contextlib
import json
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from replay.audit.fixtures import record
from replay.audit.options import Options
from replay.progress import Progress
from replay.publishers.affine.source import Source
from replay.publishers.affine.turn.fixture import TurnCopier, read_turn
from replay.publishers.affine_lora.protocol import Rounds
from replay.publishers.protocol import Request
from replay.publishers.protocols import read_fixture
from replay.publishers.source import SiteChoice
from simulator import grpo, lies
from simulator.publisher import LIVELY, start
from simulator.rounds import histories
from simulator.rounds.run import Run
from simulator.wire import write

TARGET = Path(__file__).parent.parent / "fixtures"


def _record(site: Path, epoch: int, name: str) -> None:
    shutil.rmtree(TARGET / name, ignore_errors=True)
    record(TurnCopier(Source(site).open(), epoch, Options()), read_turn, Options(), TARGET / name, Progress())


def _record_trl(folder: Path) -> None:
    """Two steps of a real TRL run. All its weights train, so the record names no model and no path."""
    shutil.rmtree(TARGET / "trl", ignore_errors=True)
    with contextlib.chdir(folder):
        model = grpo.make_model(Path("model"), tied=True, hidden_size=16, intermediate_size=32, head_dim=4)
        shutil.copytree(grpo.record(model, Path("trl"), grpo.GrpoRun({"learning_rate": 1e-4})), TARGET / "trl")


def record_round(folder: Path) -> None:
    """The first round of a run of two. The README runs every command on this site, so it gets the second too."""
    target = TARGET / "round"
    shutil.rmtree(target, ignore_errors=True)
    sites = []

    def keep_second(run: Run) -> None:
        if len(run.rounds) == 2:
            sites.append(shutil.copytree(run.site, folder / "two rounds"))

    histories.plain(folder / "rounds", after_round=keep_second, measures_kl=True)
    copier = Rounds().copier(SiteChoice(sites[0]), "1", Options(), Request(), Progress())
    record(copier, read_fixture, Options(), target, Progress())
    shutil.copytree(sites[0] / "public", target / "site/public", dirs_exist_ok=True)
    (target / "site/public/read_links.json").unlink()
    index = json.loads((target / "site/public/pull_index.json").read_bytes())
    index["files"].remove("public/read_links.json")
    write(target / "site/public/pull_index.json", index)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        os.environ["REPLAY_CACHE"] = f"{name}/store"
        folder = Path(name)
        for title, lie in (("honest", lies.HONEST), ("rollout-dropped", lies.reweighted(13, 0.0))):
            run = start(folder / title)
            run.publish(1, run.trainer(LIVELY, "fp32" if lie is lies.HONEST else "bf16", sizes=(8,) * 4), lie=lie)
            _record(run.site, 1, title)
            # The README runs every command on this site, so it also gets the files that a turn's audit does not read.
            for path in ("k1.json", "k1/turns/index.json", "open/current.json", "open/opening.json"):
                write(TARGET / title / "site" / path, (run.site / path).read_bytes())
        run = start(folder / "later", "qwen3", tied=True)
        run.publish(2, run.trainer(replace(LIVELY, step="master")), era="C")
        _record(run.site, 2, "master")
        miner = {"kl": 0.0, "step_mult": 2, "lr_scale_mlp": 0.5}
        rules = replace(LIVELY, step="direction", support=(1.0, 200, 0.9), miner=miner)
        run.publish(3, run.trainer(rules, seed=1, sizes=(3, 5, 1, 4)), free_file=True, era="D")
        _record(run.site, 3, "free-file")
        _record_trl(folder)
        record_round(folder)


if __name__ == "__main__":
    main()
