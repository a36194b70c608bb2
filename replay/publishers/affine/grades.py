"""`verify grades`: a native turn's answers, graded again."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replay import jsontext
from replay.audit.options import Options, given_places
from replay.document import Document
from replay.errors import InputError, require_extra
from replay.findings import Attempt, Findings, check
from replay.hashing import sha256
from replay.isolation import Worker, WorkerLostError, map_isolated
from replay.progress import Progress
from replay.publishers.affine import grading, real_run
from replay.publishers.affine.provenance import with_source
from replay.publishers.affine.publisher import AffinePublisher
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.native import OUTCOMES, NativeTask
from replay.publishers.affine.turn.native_checks import document_hashes, grades
from replay.report import Report
from replay.sources.site import Fetched
from replay.trust import Basis
from replay.wording import brief, count

MAX_WORKERS = 4


@dataclass(frozen=True)
class Answer:
    task: int
    result: Document
    reference: str
    is_its_problem: bool
    """The tasks file's problem appears in the prompt."""
    strict: str | None
    last_box: str | None


@dataclass(frozen=True)
class Regraded:
    answer: Answer
    outcome: str
    """correct, wrong, unresolved, timeout or error."""
    right_but_for_format: bool

    @property
    def published(self) -> str:
        stated = self.answer.result["classification"]
        return OUTCOMES.get(stated, stated)


def _entry(pool: Document, index: int, prompt: str) -> tuple[str, bool]:
    """A task's id is its position. A file that is cut or reordered is read by its idx fields."""
    entries = pool.data
    places = [index] * (0 <= index < len(entries)) + [
        at for at, each in enumerate(entries) if _data(each).get("idx") == index
    ]
    if not places:
        raise InputError(f"{pool.name}: has no task {index}; give the pool's whole tasks file")
    fitting = [at for at in places if str(_data(entries[at]).get("problem") or "\0").strip() in prompt]
    at = (fitting or places[-1:])[0]
    if type(answer := _data(entries[at]).get("answer")) not in (str, int, float):
        raise pool.malformed(f"[{at}].data.answer", answer, "the answer as text")
    return str(answer), bool(fitting)


def _data(entry: Any) -> dict[str, Any]:
    data = entry.get("data", entry) if isinstance(entry, dict) else None
    return data if isinstance(data, dict) else {}


def _answers(task: NativeTask, pool: Document, tokenizer: Any) -> list[Answer]:
    index = task.selected["index"]
    answers = []
    reference, fits = _entry(pool, index, tokenizer.decode(task.tokens[0][0].tolist(), skip_special_tokens=False))
    for result, (_, output) in zip(task.results, task.tokens, strict=False):
        text, is_sound = grading.finished_text(tokenizer, output.tolist())
        finished = result.get("stop_reason") != "budget"
        strict = grading.strict_answer(text) if is_sound else None
        answers.append(Answer(index, result, reference, fits, strict, grading.last_box(text) if finished else None))
    return answers


def _regrade(answers: list[Answer], seconds: float, progress: Progress) -> list[Regraded]:
    def compare(worker: Worker, pair: tuple[str, str]) -> str:
        progress.advance(1)
        try:
            return {True: "correct", False: "wrong", None: "error"}[worker.call("equal", *pair, seconds=seconds)]
        except WorkerLostError as lost:
            return "timeout" if lost.timed_out else "error"

    pairs = list({(each.reference, box): None for each in answers if (box := each.strict or each.last_box)})
    progress.start("Grading", len(pairs))
    workers = min(MAX_WORKERS, Options().settings.cpu_threads)
    outcomes: dict[Any, str] = dict(zip(pairs, map_isolated(compare, pairs, grading.Comparer, workers), strict=True))
    return [
        Regraded(
            each,
            outcomes.get((each.reference, each.strict), "unresolved"),
            each.strict is None and outcomes.get((each.reference, each.last_box)) == "correct",
        )
        for each in answers
    ]


@check("grades.regraded")
def _compare(found: Findings, regraded: Attempt[list[Regraded]], is_other_pool: bool) -> str:
    confirmed = {each.answer.task for each in regraded() if each.outcome == each.published == "correct"}
    for each in regraded():
        answer = each.answer
        where = answer.result.where("classification")
        if each.outcome in ("timeout", "error"):
            found.note(Basis.UNREAD, f"{where}: our grader ended in a {each.outcome}, which is not a wrong answer")
        elif each.published not in OUTCOMES.values():
            found.note(Basis.ODDITY, f"{where} is {brief(each.published)}; we grade it {each.outcome}")
        elif each.outcome != each.published:
            boxed = f"task {answer.task}: boxed {brief(answer.strict)}, reference {brief(answer.reference)}"
            text = f"{where} expected {each.outcome}, found {each.published} ({boxed})"
            rests_on_the_file = "unresolved" not in (each.outcome, each.published)
            if rests_on_the_file and answer.task not in confirmed and (is_other_pool or not answer.is_its_problem):
                found.note(Basis.INFERENCE, f"{text}; the tasks file may not be this turn's")
            else:
                found.note(Basis.RECORD, text)
    return f"all {count(len(regraded()), 'grade')} are confirmed"


def audit_grades(
    publisher: AffinePublisher, epoch: int, tasks: Path, head: str | None, seconds: float, progress: Progress
) -> Report:
    """Regrade each answer of a native turn against the tasks file, with `seconds` for each."""
    require_extra("math_verify", "grades")
    if not 0 < seconds < 1e6:
        raise InputError("--timeout: give a number of seconds above 0")
    turn = publisher.turn(epoch)
    file = Fetched.parse(str(tasks), jsontext.read_file(tasks))
    if turn.is_free_file:
        raise InputError(f"turn {epoch} is a free file, whose rewards are the miner's own; give a native turn")
    if not isinstance(file.data, list):
        raise InputError(f"{tasks}: the top level is not a list of tasks; give the pool's tasks file")
    inputs = TurnInputs(publisher, epoch, turn, Options(given=given_places(head=head)))
    pool = Document(file.name, file.data)

    def regrade() -> list[Regraded]:
        answers = [each for task in inputs.tasks() for each in _answers(task, pool, inputs.encoder().tokenizer)]
        return _regrade(answers, seconds, progress)

    regraded = Attempt(regrade)
    is_other_pool = inputs.is_real and sha256(file.raw) != real_run.TASKS_SHA256
    checks = (document_hashes(inputs), grades(inputs), _compare(regraded, is_other_pool))
    rows = regraded.or_none() or []
    lost_to_format = sum(each.right_but_for_format for each in rows)
    section = {
        "rows": [{"task": row.answer.task, "published": row.published, "regraded": row.outcome} for row in rows],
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
