"""`verify grades`: a native turn's answers, graded again."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.audit.options import Options, given_places
from replay.errors import InputError, require_extra
from replay.findings import Attempt, Findings, check
from replay.hashing import sha256
from replay.isolation import Job, Lost, run_isolated
from replay.progress import Progress
from replay.publishers import grading
from replay.publishers.affine import real_run
from replay.publishers.affine.provenance import with_source
from replay.publishers.affine.publisher import AffinePublisher
from replay.publishers.affine.task_pool import Reference, TaskPool
from replay.publishers.affine.turn.groups import has_content
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.native import OUTCOMES, NativeTask, Submitted
from replay.publishers.affine.turn.native_checks import document_hashes, grades
from replay.publishers.grading import Comparison
from replay.report import Report
from replay.sources.site import Fetched
from replay.trust import Basis, CannotRunError, accuses
from replay.wording import brief, count

MAX_WORKERS = 4


@dataclass(frozen=True)
class Answer:
    """One rollout's reply, beside its published grade and its task's reference."""

    task: int
    where: str
    published: str
    reference: Reference
    strict: str | None
    """Its box, unless it breaks the format."""
    last_box: str | None


@dataclass(frozen=True)
class Regraded:
    """An answer with our grade of it."""

    answer: Answer
    outcome: str
    """correct, wrong, unresolved, timeout or error."""
    right_but_for_format: bool


@dataclass
class _Batch:
    """The answers that can be graded, and why the others cannot."""

    answers: list[Answer] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    pool_errors: list[InputError] = field(default_factory=list)
    """One for each task that the tasks file has no answer to."""


def _read_batch(inputs: TurnInputs, pool: TaskPool) -> _Batch:
    batch = _Batch()
    for submitted in inputs.submitted():
        tokenizer = inputs.encoder().tokenizer
        try:
            _read_task(_pinned_task(submitted), pool, tokenizer, batch)
        except (InputError, CannotRunError) as error:
            batch.unread.append(str(error))
    return batch


def _pinned_task(submitted: Submitted) -> NativeTask:
    sha = submitted.selected["document.sha256"]
    if sha256(submitted.file.raw) != sha and not has_content(submitted.file, sha):
        raise CannotRunError(f"{submitted.file.name} is not the document that was graded")
    return NativeTask(submitted)


def _read_task(task: NativeTask, pool: TaskPool, tokenizer: Any, batch: _Batch) -> None:
    results = task.results
    if not results or len(results) != len(task.tokens):
        sizes = f"{count(len(results), 'grade')} for {count(len(task.tokens), 'rollout')}"
        raise CannotRunError(f"{task.grades.where('results')} has {sizes}")
    index = task.selected["index"]
    prompt, _ = task.tokens[0]
    try:
        reference = pool.reference(index, tokenizer.decode(prompt.tolist(), skip_special_tokens=False))
    except InputError as error:
        batch.pool_errors.append(error)
        return

    for result, (_, output) in zip(results, task.tokens, strict=True):
        try:
            stated = result["classification"]
        except InputError as error:
            batch.unread.append(str(error))
            continue
        text, is_sound = grading.finished_text(tokenizer, output.tolist())
        has_finished = result.get("stop_reason") != "budget"
        answer = Answer(
            task=index,
            where=result.where("classification"),
            published=OUTCOMES.get(stated, stated),
            reference=reference,
            strict=grading.strict_answer(text) if is_sound else None,
            last_box=grading.last_box(text) if has_finished else None,
        )
        batch.answers.append(answer)


def _regrade(answers: list[Answer], seconds: float, progress: Progress, threads: int | None) -> list[Regraded]:
    boxes = [(each.reference.answer, each.strict or each.last_box or "") for each in answers]
    pairs = [(reference, box) for reference, box in dict.fromkeys(boxes) if box]
    jobs = [Job(partial(grading.compare, *pair), seconds) for pair in pairs]
    progress.start("Grading", len(jobs))
    workers = min(MAX_WORKERS, threads or Options().settings.cpu_threads)
    results = run_isolated(jobs, workers, grading.load_library, partial(progress.advance, 1))
    result_by_pair = dict(zip(pairs, results, strict=True))
    return [_regraded(answer, result_by_pair.get(pair)) for answer, pair in zip(answers, boxes, strict=True)]


def _regraded(answer: Answer, result: Comparison | Lost | None) -> Regraded:
    if answer.strict is None or result is None:
        return Regraded(answer, "unresolved", right_but_for_format=result == Comparison("correct"))
    if isinstance(result, Lost):
        outcome = "timeout" if result.timed_out else "error"
    elif result.hides_error and answer.published != result.outcome:
        outcome = "error"
    else:
        outcome = result.outcome
    return Regraded(answer, outcome, right_but_for_format=False)


@check("grades.regraded")
def _compare(found: Findings, batch: Attempt[_Batch], rows: list[Regraded], is_other_pool: bool) -> str:
    found.note(Basis.UNREAD, *batch().unread, *map(str, batch().pool_errors))
    confirmed = {row.answer.task for row in rows if row.outcome == row.answer.published == "correct"}
    compared = 0
    for row in rows:
        answer = row.answer
        if answer.published not in OUTCOMES.values():
            found.note(Basis.ODDITY, f"{answer.where} is {brief(answer.published)}; we grade it {row.outcome}")
        elif row.outcome in ("timeout", "error"):
            found.note(Basis.UNREAD, f"{answer.where}: our grader gave no verdict ({row.outcome})")
        else:
            _compare_row(found, row, is_confirmed=answer.task in confirmed, is_other_pool=is_other_pool)
            compared += 1
    if not compared:
        # The checks of the documents pass without any regrading, so this one must stand in the way.
        raise CannotRunError("no published grade could be compared with ours")
    return f"we confirm {count(compared, 'grade')}"


def _compare_row(found: Findings, row: Regraded, *, is_confirmed: bool, is_other_pool: bool) -> None:
    """A task's reference is confirmed once we and the publisher agree that some answer to it is correct."""
    answer = row.answer
    rests_on_the_file = not is_confirmed and "unresolved" not in (row.outcome, answer.published)
    is_other_problem = not answer.reference.is_its_problem
    if row.outcome == answer.published:
        if rests_on_the_file and is_other_problem:
            # Nearly any answer is wrong for another problem, so that confirms nothing.
            found.note(Basis.UNREAD, f"task {answer.task}: the tasks file's problem is not the one in the prompt")
        return
    boxed = f"task {answer.task}: boxed {brief(answer.strict)}, reference {brief(answer.reference.answer)}"
    text = f"{answer.where} expected {row.outcome}, found {answer.published} ({boxed})"
    if rests_on_the_file and (is_other_pool or is_other_problem):
        found.note(Basis.INFERENCE, f"{text}; the tasks file may not be this turn's")
    else:
        found.note(Basis.RECORD, text)


def audit_grades(
    publisher: AffinePublisher,
    epoch: int,
    tasks: Path,
    head: str | None,
    seconds: float,
    progress: Progress,
    threads: int | None = None,
) -> Report:
    """Regrade each answer of a native turn against the tasks file, with `seconds` for each."""
    require_extra("math_verify", "grades")
    if not 0 < seconds < 1e6:
        raise InputError("--timeout: give a number of seconds above 0")
    turn = publisher.turn(epoch)
    file = Fetched.parse(str(tasks), jsontext.read_file(tasks))
    if turn.is_free_file:
        raise InputError(f"turn {epoch} is a free file, whose rewards are the miner's own; give a native turn")
    pool = TaskPool(file)
    inputs = TurnInputs(publisher, epoch, turn, Options(given=given_places(head=head)))
    batch = Attempt(partial(_read_batch, inputs, pool))
    read = batch.or_none() or _Batch()
    rows = _regrade(read.answers, seconds, progress, threads)

    is_other_pool = inputs.is_real and sha256(file.raw) != real_run.TASKS_SHA256
    checks = (document_hashes(inputs), grades(inputs), _compare(batch, rows, is_other_pool))
    if read.pool_errors and not rows and not accuses(checks):
        raise read.pool_errors[0]
    lost_to_format = sum(each.right_but_for_format for each in rows)
    section = {
        "rows": [{"task": row.answer.task, "published": row.answer.published, "regraded": row.outcome} for row in rows],
        "right_but_for_format": lost_to_format,
    }
    report = Report(
        subject=f"grades of turn {epoch}",
        scope="the batch's answers under the strict grader, against the tasks file that you gave",
        checks=checks,
        summary=_summary(rows, lost_to_format),
        not_checked=("the gate's grades: its answers are never published",),
        sections={"epoch": epoch, "grades": section, "inputs": {file.name: sha256(file.raw)}},
    )
    return with_source(report, publisher)


def _summary(rows: list[Regraded], lost_to_format: int) -> tuple[str, ...]:
    lines = []
    if rows:
        outcomes = Counter(each.outcome for each in rows).most_common()
        lines.append(", ".join(f"{number:,} {outcome}" for outcome, number in outcomes) + ".")
    if lost_to_format:
        lines.append(f"The format rules alone cost {count(lost_to_format, 'right answer')}.")
    return tuple(lines)
