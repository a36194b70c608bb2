"""Regression fixtures: one turn's inputs beside what a replay of them gave. The format is in docs/fixtures.md."""

import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.archive.mirror import Mirror
from replay.audit.holdings import MASTER, NEW_MASTER, Holdings
from replay.audit.options import Options
from replay.engine.settings import Settings
from replay.errors import InputError
from replay.findings import contrast
from replay.progress import Progress
from replay.publishers.affine.publisher import AffinePublisher
from replay.publishers.affine.source import Source
from replay.publishers.affine.turn import masters
from replay.publishers.affine.turn.audit import audit_turn
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.recipe import parse_overrides
from replay.report import Report
from replay.schema import validate
from replay.store.files import write_bytes, write_json
from replay.store.store import Store

FILE, SITE, BATCH = "fixture.json", "site", "batch.json"
FORMAT = {"format": "grpo-replay-fixture", "version": 1}
TOLERANCE = 1e-6
STAGES = ("advantages", "loss", "gradient", "step", "gate")
_CHECKS_OF = {
    "loss": ("rollouts.losses", "replay.logprobs", "replay.k3", "replay.support", "replay.derail", "replay.loss"),
    "gradient": ("replay.gradient_norm", "weights.attribution"),
    "step": ("weights.", "master.", "checkpoints.", "candidate.", "replay.step", "training.step"),
    "gate": ("gate.",),
}


@dataclass(frozen=True)
class Result:
    folder: Path
    differences: dict[str, str]
    """By stage, in order."""


def audit_fixture(folder: Path, progress: Progress, settings: Settings) -> Report:
    """In a store of its own, so that no cached score can stand in for the code under test."""
    stated = read_fixture(folder)
    batch = folder / BATCH if (folder / BATCH).exists() else None
    options = Options(batch=batch, seed=0, overrides=parse_overrides(stated.get("overrides") or {}), settings=settings)
    with Store().workspace() as cache:
        publisher = Source(folder / SITE, stated.get("authority"), offline=True).open(store=Store(cache))
        return audit_turn(publisher, stated["epoch"], options, progress)


def read_fixture(folder: Path) -> dict[str, Any]:
    stated = jsontext.load(folder / FILE)
    if not isinstance(stated, dict) or {key: stated.get(key) for key in FORMAT} != FORMAT:
        raise InputError(f"{folder / FILE}: not a fixture of format version 1; upgrade grpo-replay or record it again")
    validate("fixture", stated, str(folder / FILE))
    return stated


def _stages(report: Report) -> dict[str, Any]:
    replayed, gate = report.sections["replay"] or {}, report.sections["gate"]
    rows = replayed.get("rows", [])
    stages: dict[str, Any] = {
        "advantages": {"rows": [row["advantage"] for row in rows]},
        "loss": {key: [row[key] for row in rows] for key in ("logprob_mean", "k3_mean", "loss")},
        "gradient": {"norm": replayed.get("preclip_gradient_norm"), "tensors": replayed.get("tensor_gradient_norms")},
        "step": {"checkpoint": replayed.get("checkpoint")},
        "gate": {"decision": gate["decision"], "z": gate["z"]},
    }
    for each in stages.values():
        each |= {"failed": [], "undecided": []}
    for check in report.checks:
        if check.status == "fail" or check.undecided:
            stage = next((stage for stage, ids in _CHECKS_OF.items() if check.id.startswith(ids)), "advantages")
            stages[stage]["failed" if check.status == "fail" else "undecided"].append(check.id)
    return stages


def _differences(where: str, expected: Any, found: Any) -> Iterator[str]:
    if isinstance(expected, dict) and isinstance(found, dict):
        for key in sorted(expected.keys() | found.keys()):
            yield from _differences(f"{where}.{key}", expected.get(key), found.get(key))
    elif isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        for index, pair in enumerate(zip(expected, found, strict=True)):
            yield from _differences(f"{where}[{index}]", *pair)
    elif isinstance(expected, float) and isinstance(found, float):
        if not math.isclose(expected, found, rel_tol=TOLERANCE, abs_tol=1e-14):
            yield contrast(where, expected, found)
    elif expected != found:
        yield contrast(where, expected, found)


def check_fixture(folder: Path, progress: Progress, settings: Settings, *, update: bool = False) -> Result:
    stated, report = read_fixture(folder), audit_fixture(folder, progress, replace(settings, precision="fp64"))
    found = _stages(report)
    if not report.sections["replay"] and (update or report.verdict != "mismatch"):
        why = next(check.detail for check in report.checks if check.id in ("replay.loss", "replay.inputs"))
        raise InputError(f"turn {stated['epoch']} cannot be replayed from the fixture: {why}")
    if update:
        write_json(folder / FILE, stated | {"expected": found})
    firsts = {stage: next(_differences(stage, stated["expected"].get(stage), found[stage]), None) for stage in STAGES}
    return Result(folder, {stage: text for stage, text in firsts.items() if text})


def find_fixtures(paths: Iterable[Path]) -> list[Path]:
    found = []
    for path in paths:
        within = [path] if path.name == FILE and path.is_file() else sorted(path.rglob(FILE))
        if not within:
            raise InputError(f"{path}: holds no {FILE}; give a folder made by `replay fixture record`")
        found += [file.parent for file in within]
    return found


def record(publisher: AffinePublisher, epoch: int, options: Options, folder: Path, progress: Progress) -> None:
    """Built beside its place and renamed, so that a fixture is whole or absent."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: already holds files; give a new folder, or use `replay fixture check --update`")
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.absolute().parent, prefix=".") as name:
        draft = Path(name) / "fixture"
        _copy_inputs(publisher, epoch, options, draft, progress)
        stated = {"epoch": epoch, "authority": publisher.authority, "overrides": dict(options.overrides)}
        write_json(draft / FILE, FORMAT | stated | {"expected": {}})
        check_fixture(draft, progress, options.settings, update=True)
        draft.replace(folder)


def _copy_inputs(publisher: AffinePublisher, epoch: int, options: Options, folder: Path, progress: Progress) -> None:
    site, mirror = publisher.site, Mirror(folder / SITE)
    site.copies = {}
    audit_turn(publisher, epoch, replace(options, depth="documents"), progress)
    case = TurnInputs(publisher, epoch, turn := publisher.turn(epoch), options, progress)
    if options.batch:
        write_bytes(folder / BATCH, case.file().raw)
    with ExitStack() as stack:
        holdings = Holdings(case, stack)
        checkpoints = {role: holdings.get(role) for role in holdings.wanted()}
        parents = masters.parent_turns(publisher, turn) if MASTER in checkpoints else []
        mirror.write_copies(site.copies, turn)
        for role, checkpoint in checkpoints.items():
            if role == MASTER:
                targets = mirror.add_master(turn.head_id, checkpoint.files, parents[-1].epoch if parents else None)
            elif role == NEW_MASTER:
                targets = mirror.add_master(turn["candidate.id"], checkpoint.files, epoch)
            else:
                targets = mirror.add_checkpoint(checkpoint.id, checkpoint.files)
            for name, target in targets.items():
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(checkpoint.folder / name, target)
