"""`verify sql`: predictions graded again, a claimed score tested, and systems compared.

The first prediction file is reported in full. Any others share its run of the golds, and are ranked
beside it. The one check that can accuse is that of the claimed score, and it does so only when
nothing innocent explains the gap.
"""

import sqlite3
from collections.abc import Mapping
from typing import Any

from replay.findings import Findings, check
from replay.progress import Progress
from replay.report import Report
from replay.sql import comparison, rollouts, scoring, summary, versions
from replay.sql.cases import cases_of
from replay.sql.claims import check_claimed
from replay.sql.inputs import Inputs, read_inputs
from replay.sql.predictions import System
from replay.sql.request import Request
from replay.sql.running import GoldTask, run_all
from replay.sql.scoring import GradedQuestion
from replay.trust import Basis, CannotRunError
from replay.wording import count


def audit_sql(request: Request, progress: Progress) -> Report:
    """Run every gold and prediction, and report on the first file."""
    inputs = read_inputs(request)
    tasks = _plan_tasks(inputs, request.rule)
    run_all(list(tasks.values()), request.pool, progress)
    graded_systems = {
        label: scoring.grade_system(system, inputs.questions, tasks, request.vote)
        for label, system in inputs.systems.items()
    }
    label, subject = next(iter(inputs.systems.items()))
    graded = graded_systems[label]

    section = _sql_section(request, inputs, graded_systems)
    sections = {"sql": section, "inputs": inputs.hashes, "environment": {"sqlite": sqlite3.sqlite_version}}
    gate = comparison.gate_section(graded_systems, request.z_min) if request.against else None
    if gate:
        sections["gate"] = gate
    checks = [
        _check_graded(graded),
        _check_inputs(inputs.systems, request),
        _check_fragile(graded, request),
        check_claimed(request.claimed, graded, section, subject, is_about_subset=request.is_claim_about_subset),
    ]
    if subject.is_log and request.rule == "finer":
        checks.append(rollouts.check_rewards(graded, request.bonus))
    return Report(
        subject=summary.headline(section, gate, len(inputs.questions), request.claimed),
        scope=summary.scope(section),
        checks=tuple(checks),
        summary=tuple(summary.summary(section, gate, request)),
        not_checked=_not_checked(section),
        sections=sections,
    )


def _plan_tasks(inputs: Inputs, rule: str) -> dict[int, GoldTask]:
    """What must be graded for each answered question, by its position. Those with the same gold share a task."""
    task_by_gold: dict[tuple[str, str], GoldTask] = {}
    tasks = {}
    for system in inputs.systems.values():
        for position, prediction in zip(system.positions, system.predictions, strict=True):
            question = inputs.questions[position]
            gold = (question.db_id, question.sql)
            if gold not in task_by_gold:
                task_by_gold[gold] = GoldTask(inputs.databases[question.db_id], question.sql)
            task = tasks[position] = task_by_gold[gold]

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


def _sql_section(request: Request, inputs: Inputs, systems: Mapping[str, list[GradedQuestion]]) -> dict[str, Any]:
    label, subject = next(iter(inputs.systems.items()))
    graded = systems[label]
    is_subset = len(graded) < len(inputs.questions)
    section = {"file": subject.name, "label": label, **scoring.official_section(graded)}
    section["subset"] = scoring.subset_section(graded, len(inputs.questions)) if is_subset else None
    if len(systems) > 1:
        section |= comparison.ranking_section(systems, {each: system.name for each, system in inputs.systems.items()})
    if subject.is_sampled:
        section |= scoring.sampling_section(graded)
    if subject.is_log:
        section["rollouts"] = rollouts.rollouts_section(graded)
    if request.rule == "finer":
        section["finer"] = scoring.finer_section(graded, request.bonus)

    compared = [label, list(systems)[-1]] if request.against else [label]
    failed = [each.position for each in graded if not each.grade.matches]
    section["failures"] = cases_of(failed, {each: systems[each] for each in compared})
    section["shown"] = cases_of(inputs.shown, systems)
    return section


def _not_checked(section: dict[str, Any]) -> tuple[str, ...]:
    left_out = ["that a model wrote these predictions, and that the golds answer their questions"]
    if subset := section["subset"]:
        left_out.append(f"the {count(subset['of'] - subset['answered'], 'question')} that the file does not answer")
    if "finer" in section:
        left_out.append("the atomic-operation bonus, which is given as a range, and the memory reward, taken as off")
    elif "rollouts" in section:
        left_out.append("the logged rewards; if they are FINER-SQL's, add --rule finer")
    return tuple(left_out)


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
def _check_inputs(found: Findings, systems: Mapping[str, System], request: Request) -> str:
    labels_by_note: dict[str, list[str]] = {}
    # A check shows only its first findings, and an inference matters more than an oddity.
    for label, system in sorted(systems.items(), key=lambda entry: entry[1].doubt is None):
        for note in system.notes:
            labels_by_note.setdefault(note, []).append(label)
    notes = list(labels_by_note)
    if len(systems) > 1:
        notes = [f"{request.listed(labels)}: {note}" for note, labels in labels_by_note.items()]
    if notes and request.lists_all:
        notes = ["; ".join(notes)]
    found.note(Basis.ODDITY, *notes)
    return "every prediction is paired with its question"


@check("sql.fragile", advice=True)
def _check_fragile(found: Findings, graded: list[GradedQuestion], request: Request) -> str:
    labels_by_flag: dict[str, list[int | str]] = {}
    for each in graded:
        for flag in each.flags:
            labels_by_flag.setdefault(flag, []).append(each.label)
    if labels_by_flag:
        tallies = [f"{flag}: {len(labels):,} ({request.listed(labels)})" for flag, labels in labels_by_flag.items()]
        found.note(Basis.ODDITY, ", ".join(tallies))
    return "no gold is empty, fails, reads the clock or depends on row order"
