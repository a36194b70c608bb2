"""`verify sql`: predictions graded again, a claimed score tested, and two systems gated.

The first prediction file is the subject of the report. Any others share its run of the golds, and
only their totals are given. The one check that can accuse is that of the claimed score, and it
does so only when nothing innocent explains the gap.
"""

import math
import re
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from replay import explain, jsontext
from replay.errors import InputError
from replay.findings import Findings, check
from replay.hashing import file_sha256, sha256
from replay.paired import Thresholds, paired_z, sign_test
from replay.progress import Progress
from replay.report import Report
from replay.sql import predictions, scoring, versions
from replay.sql.claims import check_claimed
from replay.sql.databases import DatabaseFolders
from replay.sql.finer import AtomicBonus
from replay.sql.gold import Question, parse_gold
from replay.sql.predictions import System
from replay.sql.running import GoldTask, Pool, run_all
from replay.sql.scoring import GradedQuestion
from replay.trust import Basis, CannotRunError
from replay.wording import brief, count, join_truncated

RULES = ("bird", "finer")

_PERCENTAGE = re.compile(r"(100(\.0*)?|\d\d?(\.\d*)?)%?")


@dataclass(frozen=True)
class Request:
    """The arguments of `verify sql`. Building one checks them."""

    files: Sequence[Path]
    gold: Path | None
    """None to use the golds that the first file declares."""
    databases: Sequence[Path]
    against: Path | None = None
    claimed: str | None = None
    """Kept as text, because its decimals say how it was rounded."""
    rule: str = "bird"
    vote: str = "vav"
    z_min: float = 0.0
    bonus: AtomicBonus = AtomicBonus()
    pool: Pool = Pool()

    def __post_init__(self) -> None:
        _require_choice("--rule", self.rule, RULES)
        _require_choice("--vote", self.vote, scoring.VOTES)
        if self.claimed is not None and not _PERCENTAGE.fullmatch(self.claimed):
            raise InputError(f"--claimed: {brief(self.claimed)!r} is not a percentage; write it as 67.80")
        bonus_is_in_range = 0 <= self.bonus.e <= 1 and 0 <= self.bonus.beta <= 1
        if not math.isfinite(self.z_min) or not bonus_is_in_range:
            raise InputError("--z-min must be a number, and --atomic-e and --atomic-beta from 0 to 1")


def _require_choice(flag: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{flag}: {brief(value)!r} is not known; use {' or '.join(choices)}")


def audit_sql(request: Request, progress: Progress) -> Report:
    """Run every gold and prediction, and report on the first file."""
    hashes: dict[str, str] = {}
    systems, questions = _read_files(request, hashes)
    databases = _find_databases(request.databases, questions, hashes)
    tasks = _plan_tasks(systems, questions, databases, request.rule)
    run_all(tasks, request.pool, progress)
    graded_systems = [scoring.grade_system(system, questions, tasks, request.vote) for system in systems]

    subject = systems[0]
    graded = graded_systems[0]
    section = scoring.official_section(graded)
    summary = [_official_summary(section)]
    not_checked = ["that a model wrote these predictions, and that the golds answer their questions"]
    if len(systems) > 1:
        section["systems"] = [
            {"file": system.name, **scoring.totals(grades)}
            for system, grades in zip(systems, graded_systems, strict=True)
        ]
    if subject.is_sampled:
        section |= scoring.sampling_section(graded)
        summary.append(_sampling_summary(section, request.vote))
    if request.rule == "finer":
        section["finer"] = scoring.finer_section(graded, request.bonus)
        summary.append(_finer_summary(section["finer"]))
        not_checked.append("the atomic-operation bonus, which is given as a range, and the memory reward, taken as off")

    sections = {"sql": section, "inputs": hashes, "environment": {"sqlite": sqlite3.sqlite_version}}
    if request.against:
        sections["gate"], gate_summary = _gate(graded, graded_systems[-1], request.z_min)
        summary += gate_summary
    return Report(
        subject=subject.name,
        scope="these predictions, run against the gold and databases whose hashes the report gives",
        checks=(
            _check_graded(graded),
            _check_inputs(systems),
            _check_fragile(graded),
            check_claimed(request.claimed, graded, section, subject),
        ),
        summary=tuple(summary),
        not_checked=tuple(not_checked),
        sections=sections,
    )


def _read_files(request: Request, hashes: dict[str, str]) -> tuple[list[System], list[Question]]:
    """The aligned systems, with that of --against last. Each file's hash is added to `hashes`."""

    def read(path: Path) -> bytes:
        raw = jsontext.read_file(path, jsontext.MAX_BATCH_BYTES)
        hashes[str(path)] = sha256(raw)
        return raw

    paths = list(request.files)
    if request.against:
        paths.append(request.against)
    contents = [read(path) for path in paths]
    given = parse_gold(read(request.gold), str(request.gold)) if request.gold else None
    systems = [predictions.read_system(raw, str(path), given) for path, raw in zip(paths, contents, strict=True)]

    subject = systems[0]
    gold_name = str(request.gold or subject.name)
    questions = given or predictions.own_gold(subject)
    if not given:
        subject.notes.append(f"{subject.name}: graded against its own golds, which are self-declared; give --gold")
    for system in systems:
        predictions.align(system, questions, gold_name)
        predictions.require_same_keys(subject, system)
    return systems, questions


def _find_databases(roots: Sequence[Path], questions: list[Question], hashes: dict[str, str]) -> dict[str, Path]:
    """The file of each database id. Each file's hash is added to `hashes`."""
    folders = DatabaseFolders(roots)
    databases = {}
    for db_id in dict.fromkeys(question.db_id for question in questions):
        path = folders.find(db_id)
        if path is None:
            raise InputError(f"{folders}: has no {db_id}/{db_id}.sqlite; give --databases the folder with it")
        databases[db_id] = path
        hashes[str(path)] = file_sha256(path)
    return databases


def _plan_tasks(
    systems: list[System], questions: list[Question], databases: dict[str, Path], rule: str
) -> list[GoldTask]:
    """A task for each question, listing what must be graded. Questions with the same gold share one."""
    task_by_gold: dict[tuple[str, str], GoldTask] = {}
    tasks = []
    for question in questions:
        gold = (question.db_id, question.sql)
        if gold not in task_by_gold:
            task_by_gold[gold] = GoldTask(databases[question.db_id], question.sql)
        tasks.append(task_by_gold[gold])

    for system in systems:
        for task, prediction in zip(tasks, system.predictions, strict=True):
            queries = [sql or "" for sql in prediction.candidates]
            task.official |= dict.fromkeys(queries)
            if system.is_sampled:
                # Votes are cast on FINER-SQL's rows, and one with no winner predicts blank SQL.
                task.finer |= dict.fromkeys(sql.strip() for sql in queries)
                task.official[""] = None
            if rule == "finer":
                for candidate in range(len(queries)):
                    task.finer[scoring.reward_input(prediction, candidate).sql] = None
    return tasks


@check("sql.graded")
def _check_graded(found: Findings, graded: list[GradedQuestion]) -> str:
    runnable = [each for each in graded if not each.has_broken_gold]
    if not runnable:
        raise CannotRunError(f"no gold runs on {versions.OUR_NAME} ({graded[0].task.gold.detail}); check --databases")
    paired = sum(each.reason != "no prediction" for each in runnable)
    if not paired:
        raise CannotRunError("no question has both a gold that runs and a prediction; check the files")
    return f"{paired:,} of {count(len(graded), 'question')} had a gold that runs and a prediction to grade"


@check("sql.inputs", advice=True)
def _check_inputs(found: Findings, systems: list[System]) -> str:
    for system in systems:
        found.note(Basis.ODDITY, *system.notes)
    return "every prediction is paired with its question"


@check("sql.fragile", advice=True)
def _check_fragile(found: Findings, graded: list[GradedQuestion]) -> str:
    labels_by_flag: dict[str, list[int | str]] = {}
    for each in graded:
        for flag in each.flags:
            labels_by_flag.setdefault(flag, []).append(each.label)
    if labels_by_flag:
        tallies = [
            f"{flag}: {len(labels):,} ({join_truncated(labels, limit=3)})" for flag, labels in labels_by_flag.items()
        ]
        found.note(Basis.ODDITY, ", ".join(tallies))
    return "no gold is empty, fails, reads the clock or depends on row order"


def _gate(
    graded: list[GradedQuestion], baseline: list[GradedQuestion], z_min: float
) -> tuple[dict[str, Any], list[str]]:
    """The paired test of a system against a baseline: the report's `gate` section, and its summary."""
    differences = []
    gained = []
    lost = []
    for new, old in zip(graded, baseline, strict=True):
        if new.has_broken_gold:
            continue
        difference = float(new.grade.matches - old.grade.matches)
        differences.append(difference)
        if difference > 0:
            gained.append(new.label)
        elif difference < 0:
            lost.append(new.label)

    # z alone decides: SQL has no token cap, and any number of questions will do.
    thresholds = Thresholds(z_min=z_min, z_inclusive=False, cap_max=1.0, min_tasks=0)
    figures = {"z": paired_z(differences), "delta": fmean(differences) if differences else 0.0}
    colour = "green" if thresholds.clears(figures["z"]) else "red"
    p_value = sign_test(len(gained), len(lost))

    section = explain.section(None, colour, figures | {"n": len(differences)}, thresholds, differences)
    section |= {"gained": gained, "lost": lost, "sign_test_p": p_value}
    changes = (
        f"Gained {len(gained):,} ({_listed(gained)}) and lost {len(lost):,} ({_listed(lost)}); "
        f"the exact two-sided sign test gives p = {p_value:.3g}."
    )
    return section, [*explain.explain(colour, figures, thresholds), changes]


def _official_summary(section: dict[str, Any]) -> str:
    reasons = ", ".join(f"{number:,} {reason}" for reason, number in section["reasons"].items())
    figures = f"Execution accuracy {section['accuracy']:.2f}%, Soft-F1 {section['soft_f1']:.2f}"
    return f"{figures}: {reasons}. The queries ran on {versions.OUR_NAME}."


def _sampling_summary(section: dict[str, Any], vote: str) -> str:
    figures = [f"pass@{k} {percent:.2f}%" for k, percent in section["pass_at_k"].items()]
    figures += [f"{name} {percent:.2f}%" for name, percent in section["votes"].items()]
    return f"That is the {vote} vote; {', '.join(figures)}."


def _finer_summary(section: dict[str, Any]) -> str:
    least = fmean(low for low, _ in section["rewards"])
    most = fmean(high for _, high in section["rewards"])
    disputed = section["disagreements"]
    return (
        f"FINER-SQL's rule matches {section['accuracy']:.2f}%, for a mean reward of {least:.3f} to {most:.3f}. "
        f"It disagrees with BIRD's on {count(len(disputed), 'question')} ({_listed(disputed)})."
    )


def _listed(labels: Sequence[int | str]) -> str:
    return join_truncated(labels) or "none"
