"""`verify sql`: predictions graded again, a claimed score tested, and two systems gated."""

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
from replay.findings import CannotRunError, Findings, check
from replay.hashing import file_sha256, sha256
from replay.paired import Thresholds, paired_z, sign_test
from replay.progress import Progress
from replay.report import Check, Report
from replay.sources.site import Fetched
from replay.sql import predictions, scoring
from replay.sql.finer import Atomic
from replay.sql.gold import Question, find_database, parse_gold
from replay.sql.predictions import System
from replay.sql.running import Pool, Work, run_all
from replay.sql.scoring import Graded
from replay.wording import brief, count, join_truncated


@dataclass(frozen=True)
class Request:
    files: Sequence[Path]
    gold: Path | None
    databases: Path
    against: Path | None = None
    claimed: str | None = None
    rule: str = "bird"
    vote: str = "vav"
    z_min: float = 0.0
    atomic: Atomic = Atomic()
    pool: Pool = Pool()

    def __post_init__(self) -> None:
        for flag, value, known in (("--rule", self.rule, ("bird", "finer")), ("--vote", self.vote, scoring.VOTES)):
            if value not in known:
                raise InputError(f"{flag}: {brief(value)!r} is not known; use {' or '.join(known)}")
        if self.claimed is not None and not re.fullmatch(r"(100(\.0*)?|\d\d?(\.\d*)?)%?", self.claimed):
            raise InputError(f"--claimed: {brief(self.claimed)!r} is not a percentage; write it as 67.80")
        if not math.isfinite(self.z_min) or not (0 <= self.atomic.e <= 1 and 0 <= self.atomic.b <= 1):
            raise InputError("--z-min must be a number, and --atomic-e and --atomic-beta from 0 to 1")


def _read(request: Request, inputs: dict[str, str]) -> tuple[list[System], list[Question]]:
    def read(path: Path) -> bytes:
        inputs[str(path)] = sha256(raw := jsontext.read_file(path, jsontext.MAX_BATCH_BYTES))
        return raw

    paths = [*request.files, *filter(None, [request.against])]
    systems = [predictions.read_system(Fetched.parse(str(p), read(p), jsontext.MAX_BATCH_BYTES)) for p in paths]
    gold = request.gold
    questions = parse_gold(read(gold), str(gold)) if gold else predictions.own_gold(systems[0])
    if gold is None:
        systems[0].notes.append(
            f"{systems[0].name}: graded against its own golds, which are self-declared; give --gold"
        )
    for system in systems:
        predictions.align(system, questions, str(gold or systems[0].name))
        predictions.require_same_keys(systems[0], system)
    return systems, questions


def _plan(request: Request, systems: list[System], questions: list[Question], inputs: dict[str, str]) -> list[Work]:
    """One entry for each question. Questions with the same gold share theirs."""
    databases = {}
    for db_id in dict.fromkeys(question.db_id for question in questions):
        if (path := find_database(request.databases, db_id)) is None:
            raise InputError(f"{request.databases}: has no {db_id}/{db_id}.sqlite; give --databases the folder with it")
        databases[db_id], inputs[str(path)] = path, file_sha256(path)
    shared: dict[tuple[str, str], Work] = {}
    works = [shared.setdefault((q.db_id, q.sql), Work(databases[q.db_id], q.sql)) for q in questions]
    for system in systems:
        for work, prediction in zip(works, system.predictions, strict=True):
            sqls = [sql or "" for sql in prediction.candidates]
            work.official |= dict.fromkeys([*sqls, *[""] * system.is_sampled])
            if system.is_sampled:
                work.finer |= dict.fromkeys(sql.strip() for sql in sqls)
            if request.rule == "finer":
                work.finer |= dict.fromkeys(scoring.reward_input(prediction, place)[0] for place in range(len(sqls)))
    return works


@check("sql.graded")
def _graded(found: Findings, graded: list[Graded]) -> str:
    if all(each.reason == "broken gold" for each in graded):
        raise CannotRunError(f"no gold runs ({graded[0].work.gold.detail}); check --databases")
    return f"{count(len(graded), 'question')} were graded"


@check("sql.inputs")
def _inputs(found: Findings, systems: list[System]) -> str:
    found.warnings += [note for system in systems for note in system.notes]
    return "every prediction is paired with its question"


@check("sql.fragile")
def _fragile(found: Findings, graded: list[Graded]) -> str:
    flagged: dict[str, list[object]] = {}
    for each in graded:
        for flag in each.flags:
            flagged.setdefault(flag, []).append(each.label)
    found.warnings += [
        ", ".join(f"{flag}: {len(ids):,} ({join_truncated(ids, 3)})" for flag, ids in flagged.items())
    ] * bool(flagged)
    return "no gold is empty, fails, reads the clock or depends on row order"


def _other_figures(sql: dict[str, Any]) -> dict[str, float]:
    figures = {"the Soft-F1": sql["soft_f1"], "FINER-SQL's rule": sql.get("finer", {}).get("accuracy")}
    figures |= {f"pass@{k}": value for k, value in sql.get("pass_at_k", {}).items()}
    figures |= {f"the {rule} vote": value for rule, value in sql.get("votes", {}).items()}
    return {name: value for name, value in figures.items() if value is not None}


@check("sql.claimed")
def _claimed(found: Findings, claimed: str | None, graded: list[Graded], sql: dict[str, Any], system: System) -> str:
    if claimed is None:
        raise CannotRunError("no score was claimed; give --claimed PERCENT", excused=True)
    value, decimals = float(claimed.rstrip("%")), len(claimed.rstrip("%").partition(".")[2])
    unit, ours, total = 10.0**-decimals, sum(sql["correct"]), len(graded)

    def fits(percent: float) -> bool:
        """Rounded or, with decimals, cut short."""
        return -unit / 2 - 1e-9 <= percent - value <= (unit - 1e-9 if decimals else 0.5)

    if not fits(sql["accuracy"]):
        if value <= 1 and abs(ours / total - value) <= unit:
            raise InputError(f"--claimed: {claimed} looks like a fraction; give a percentage, as {100 * value:g}")
        text = f"execution accuracy expected {claimed} as claimed, found {sql['accuracy']:.2f} ({ours:,} of {total:,})"
        unsure = [each.result.matches for each in graded if each.may_differ_elsewhere]
        if others := [name for name, figure in _other_figures(sql).items() if fits(figure)]:
            found.doubts.append(f"{text}; the claim fits {' and '.join(others)} instead")
        elif any(fits(100 * (ours - sum(unsure) + more) / total) for more in range(len(unsure) + 1)):
            found.doubts.append(f"{text}; {count(len(unsure), 'grade')} that hang on time or ties could explain that")
        elif system.was_reordered or all(each.reason == "broken gold" for each in graded):
            found.doubts.append(f"{text}; the claim may rest on other pairs or databases")
        else:
            found.failures.append(text)
    return f"{ours:,} of {total:,} is the claimed {claimed}"


def _gate(ours: list[Graded], theirs: list[Graded], z_min: float) -> tuple[dict[str, Any], list[str]]:
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if a.reason != "broken gold"]
    differences = [float(a.result.matches - b.result.matches) for a, b in pairs]
    gained, lost = ([a.label for (a, _), d in zip(pairs, differences, strict=True) if d == way] for way in (1, -1))
    thresholds, p = Thresholds(z_min, False, 1.0, 0), sign_test(len(gained), len(lost))
    figures = {"z": paired_z(differences), "delta": fmean(differences or [0])}
    colour = "green" if thresholds.clears(figures["z"]) else "red"
    section = explain.section(None, colour, figures | {"n": len(pairs)}, thresholds, differences)
    changes = f"Gained {len(gained):,} ({join_truncated(gained) or 'none'}) and lost {len(lost):,} ({join_truncated(lost) or 'none'})"
    lines = [
        *explain.explain(colour, figures, thresholds),
        f"{changes}; the exact two-sided sign test gives p = {p:.3g}.",
    ]
    return section | {"gained": gained, "lost": lost, "sign_test_p": p}, lines


def audit_sql(request: Request, progress: Progress) -> Report:
    inputs: dict[str, str] = {}
    systems, questions = _read(request, inputs)
    works = _plan(request, systems, questions, inputs)
    run_all(list({id(work): work for work in works}.values()), request.pool, progress)
    graded = [scoring.grade(system, questions, works, request.vote) for system in systems]
    main, sql = graded[0], scoring.section(graded[0])
    reasons = ", ".join(f"{number:,} {reason}" for reason, number in sql["reasons"].items())
    summary = [f"Execution accuracy {sql['accuracy']:.2f}%, Soft-F1 {sql['soft_f1']:.2f}: {reasons}."]
    not_checked = ["that a model wrote these predictions, and that the golds answer their questions"]
    if len(systems) > 1:
        sql["systems"] = [
            {"file": system.name} | scoring.totals(each) for system, each in zip(systems, graded, strict=True)
        ]
    if systems[0].is_sampled:
        sql |= scoring.sampling_section(main)
        figures = {f"pass@{k}": value for k, value in sql["pass_at_k"].items()} | sql["votes"]
        summary.append(
            f"That is the {request.vote} vote; " + ", ".join(f"{k} {v:.2f}%" for k, v in figures.items()) + "."
        )
    if request.rule == "finer":
        sql["finer"] = own = scoring.finer_section(main, request.atomic)
        low, high = (fmean(column) for column in zip(*own["rewards"], strict=True))
        disputed = f"{count(len(own['disagreements']), 'question')} ({join_truncated(own['disagreements']) or 'none'})"
        summary.append(
            f"FINER-SQL's rule matches {own['accuracy']:.2f}%, for a mean reward of {low:.3f} to {high:.3f}. "
            f"It disagrees with BIRD's on {disputed}."
        )
        not_checked.append("the atomic-operation bonus, which is given as a range, and the memory reward, taken as off")
    sections = {"sql": sql, "inputs": inputs, "environment": {"sqlite": sqlite3.sqlite_version}}
    if request.against:
        sections["gate"], lines = _gate(main, graded[-1], request.z_min)
        summary += lines
    checks: tuple[Check, ...] = (
        *(_graded(main), _inputs(systems), _fragile(main)),
        _claimed(request.claimed, main, sql, systems[0]),
    )
    scope = "these predictions, run against the gold and databases whose hashes the report gives"
    return Report(systems[0].name, scope, checks, tuple(summary), tuple(not_checked), sections)
