"""Regression fixtures: one step's inputs beside its trainer's result and our replay's.

The format is in docs/fixtures.md.
"""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from replay import jsontext
from replay.audit.adaptation import Adaptation
from replay.audit.audit import audit_step
from replay.audit.options import Options
from replay.audit.step import AnyEvidence, Outcome, PublishedStep
from replay.engine.settings import Settings
from replay.errors import InputError
from replay.findings import contrast
from replay.progress import Progress
from replay.report import Report
from replay.schema import validate
from replay.store.files import write_json
from replay.store.store import Store
from replay.trust import Verdict

FILE = "fixture.json"
FORMAT = "grpo-replay-fixture"
VERSIONS = (1, 2)
"""A turn's fixture is of the first, and a round's of the second."""
RELATIVE_TOLERANCE = 1e-6
ABSOLUTE_TOLERANCE = 1e-14
PUBLISHED = "published_checkpoint"
"""The candidate's id, in stage `step`. The first release did not record it."""
_CHECKS_OF = {
    "loss": ("rollouts.losses", "replay.logprobs", "replay.k3", "replay.support", "replay.derail", "replay.loss"),
    "gradient": ("replay.gradient_norm", "weights.attribution"),
    "step": ("weights.", "master.", "checkpoints.", "candidate.", "replay.step", "training.step"),
    "gate": ("gate.",),
}
"""Prefixes of check ids. Any other check belongs to the first stage."""

_TROUBLES = {"failed": "{} fails", "undecided": "is {} undecided"}
"""The keys under which a stage lists checks, and what each says of them."""

ADAPTER_STAGES = ("gate", "lineage", "batch", "adapter", "fold")
_ADAPTER_CHECKS_OF = {
    "lineage": ("head.",),
    "batch": ("batch.",),
    "adapter": ("adapter.",),
    "fold": ("fold.",),
    "training": ("replay.",),
}

Reader = Callable[[Path, Mapping[str, Any], Options, Store], PublishedStep[AnyEvidence]]
"""A publisher's reading of a fixture, from its folder and its fixture.json."""


class Copier(Protocol):
    """A publisher's side of recording a fixture."""

    @property
    def step(self) -> PublishedStep[AnyEvidence]: ...

    @property
    def identity(self) -> Mapping[str, Any]:
        """The step's number or id, under the publisher's name for that."""

    @property
    def folder_name(self) -> str:
        """For a user who gives none."""

    def copy(self, folder: Path, progress: Progress) -> dict[str, Any]:
        """Write the files and weights that the step's audit reads. Returns what its `Reader` needs in fixture.json."""


@dataclass(frozen=True)
class Result:
    report: Report
    differences: dict[str, str]
    """By stage, in order."""
    pins_candidate: bool
    stages: Sequence[str]

    @property
    def mismatch(self) -> str | None:
        """Why the step itself is a mismatch, if it is. A fixture can pin a wrong step as well as a right one."""
        failures = [each for each in self.report.checks if each.status == "fail"]
        return f"{failures[0].id}: {failures[0].detail}" if failures else None


def read_fixture(folder: Path) -> dict[str, Any]:
    stated = jsontext.load(folder / FILE)
    if not isinstance(stated, dict) or stated.get("format") != FORMAT or stated.get("version") not in VERSIONS:
        raise InputError(
            f"{folder / FILE}: not a fixture of format version 1 or 2; upgrade grpo-replay or record it again"
        )
    validate("fixture", stated, str(folder / FILE))
    return stated


def find_fixtures(paths: Iterable[Path]) -> list[Path]:
    """Every fixture's folder at or under these paths. Finding none under one of them is an error."""
    found = []
    for path in paths:
        within = [path] if path.name == FILE and path.is_file() else sorted(path.rglob(FILE))
        if not within:
            raise InputError(f"{path}: holds no {FILE}; give a folder made by `replay fixture record`")
        found += [file.parent for file in within]
    return found


def audit_fixture(folder: Path, read: Reader, settings: Settings, progress: Progress) -> tuple[Report, AnyEvidence]:
    """In a store of its own, so that no cached score can stand in for the code under test."""
    stated = read_fixture(folder)
    # A round's fixture that pins no training may lack the weights for it.
    stops_at_fold = stated["version"] != VERSIONS[0] and stated["expected"] and "training" not in stated["expected"]
    options = Options("weights" if stops_at_fold else "full", seed=0, settings=settings)
    with Store().workspace() as cache:
        step = read(folder, stated, options, Store(cache))
        return audit_step(step, options, progress), step.evidence


def check_fixture(
    folder: Path, read: Reader, settings: Settings, progress: Progress, *, update: bool = False
) -> Result:
    """Replay a fixture in fp64 and compare each stage with its record, which `update` then replaces."""
    stated = read_fixture(folder)
    report, evidence = audit_fixture(folder, read, replace(settings, precision="fp64"), progress)
    pins_candidate = True
    if isinstance(evidence, Outcome):
        found = _stages(report, evidence)
        if not report.sections["replay"] and (update or report.verdict is not Verdict.MISMATCH):
            why = next(check.detail for check in report.checks if check.id in ("replay.loss", "replay.inputs"))
            raise InputError(f"{report.subject} cannot be replayed from the fixture: {why}")
        pins_candidate = PUBLISHED in stated["expected"].get("step", {})
    else:
        found = _adapter_stages(report)
        if stated["expected"] and (update or report.verdict is not Verdict.MISMATCH):
            _require_whole(report, stated["expected"], found["gate"]["replies"])
    if update:
        write_json(folder / FILE, stated | {"expected": found})
    if not pins_candidate:
        del found["step"][PUBLISHED]
    differences = {}
    for stage in found:
        if first := next(_stage_differences(stage, stated["expected"].get(stage), found[stage], report), None):
            differences[stage] = first
    return Result(report, differences, pins_candidate or update, tuple(found))


def record(copier: Copier, read: Reader, options: Options, folder: Path, progress: Progress) -> Result:
    """Built beside its place and renamed, so that a fixture is whole or absent."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: already holds files; give a new folder, or use `replay fixture check --update`")
    step = copier.step
    audit_step(step, replace(options, depth="documents"), progress)  # So that every document is read, and copied.
    version = VERSIONS[1] if isinstance(step.evidence, Adaptation) else VERSIONS[0]
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.absolute().parent, prefix=".") as name:
        draft = Path(name) / "fixture"
        stated = copier.copy(draft, progress)
        write_json(draft / FILE, {"format": FORMAT, "version": version, **stated, "expected": {}})
        result = check_fixture(draft, read, options.settings, progress, update=True)
        draft.replace(folder)
    return result


def _require_whole(report: Report, expected: Mapping[str, Any], replies: int) -> None:
    """A check that can no longer run has lost a file. That is no divergence, and an update must not accept it."""
    recorded = [each for stage in expected.values() for each in stage.get("undecided", ())]
    for each in report.checks:
        if each.status == "skipped" and each.undecided and each.id not in recorded:
            raise InputError(f"{report.subject} cannot be audited from the fixture, so restore it: {each.detail}")
    recorded_replies = expected.get("gate", {}).get("replies")
    if isinstance(recorded_replies, int) and replies < recorded_replies:
        raise InputError(
            f"{report.subject} has {replies:,} of its {recorded_replies:,} replies left; restore the fixture"
        )


def _adapter_stages(report: Report) -> dict[str, Any]:
    gate = report.sections["gate"]
    entries = [{key: entry[key] for key in ("uid", "status", "delta", "z")} for entry in gate["entries"]]
    stages: dict[str, Any] = {stage: {} for stage in ADAPTER_STAGES}
    stages["gate"] = {"decision": gate["decision"], "winner_uid": gate["winner_uid"], "entries": entries}
    stages["gate"]["replies"] = report.sections.get("grades", {}).get("replies", 0)
    stages["adapter"] = dict(report.sections.get("adapter", {}))
    stages["fold"] = {
        "heads": [{key: fold[key] for key in ("files", "master_files")} for fold in report.sections["folds"]]
    }
    if report.sections["depth"] == "full":
        stages["training"] = _training_stage(report.sections)
    return _with_troubles(stages, report, _ADAPTER_CHECKS_OF)


def _training_stage(sections: Mapping[str, Any]) -> dict[str, Any]:
    """Of the fp64 replay alone. Losses are left out, since they nearly cancel."""
    stage = {"norm_before_cap": sections.get("replay", {}).get("norm_before_cap")}
    if "training" in sections:
        stage["gradient_norms"] = sections["training"]["replays"][0]["gradient_norms"]
    if "kl" in sections:
        stage["kl_tok"] = sections["kl"]["measured"][0]["kl_tok"]
    return stage


def _stages(report: Report, outcome: Outcome) -> dict[str, Any]:
    replayed = report.sections["replay"] or {}
    gate = report.sections["gate"]
    rows = replayed.get("rows", [])
    stages: dict[str, Any] = {
        "advantages": {"rows": [row["advantage"] for row in rows]},
        "loss": {key: [row[key] for row in rows] for key in ("logprob_mean", "k3_mean", "loss")},
        "gradient": {"norm": replayed.get("preclip_gradient_norm"), "tensors": replayed.get("tensor_gradient_norms")},
        "step": {"checkpoint": replayed.get("checkpoint"), PUBLISHED: outcome.candidate_id.value},
        "gate": {"decision": gate["decision"], "z": gate["z"]},
    }
    return _with_troubles(stages, report, _CHECKS_OF)


def _with_troubles(stages: dict[str, Any], report: Report, checks_of: Mapping[str, tuple[str, ...]]) -> dict[str, Any]:
    """Each stage, with the ids of its checks that failed or were undecided."""
    for each in stages.values():
        each |= {"failed": [], "undecided": []}
    for check in report.checks:
        if check.status == "fail" or check.undecided:
            stage = next((stage for stage, ids in checks_of.items() if check.id.startswith(ids)), next(iter(stages)))
            stages[stage]["failed" if check.status == "fail" else "undecided"].append(check.id)
    return stages


def _stage_differences(stage: str, expected: Any, found: dict[str, Any], report: Report) -> Iterator[str]:
    """Our own figures first. Then the checks that came out otherwise, whose details say what changed and how much."""
    if isinstance(expected, dict):
        yield from _differences(stage, expected | {key: found[key] for key in _TROUBLES}, found)
        for key, state in _TROUBLES.items():
            for each in report.checks:
                if each.id in found[key] and each.id not in (expected.get(key) or ()):
                    yield f"{each.id} {state.format('now')}: {each.detail}"
        for key, state in _TROUBLES.items():
            yield from (
                f"{name} {state.format('no longer')}" for name in expected.get(key) or () if name not in found[key]
            )
    yield from _differences(stage, expected, found)


def _differences(where: str, expected: Any, found: Any) -> Iterator[str]:
    if isinstance(expected, dict) and isinstance(found, dict):
        for key in sorted(expected.keys() | found.keys()):
            yield from _differences(f"{where}.{key}", expected.get(key), found.get(key))
    elif isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        for index, pair in enumerate(zip(expected, found, strict=True)):
            yield from _differences(f"{where}[{index}]", *pair)
    elif isinstance(expected, float) and isinstance(found, float):
        if not math.isclose(expected, found, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE):
            yield contrast(where, expected, found)
    elif expected != found:
        yield contrast(where, expected, found)
