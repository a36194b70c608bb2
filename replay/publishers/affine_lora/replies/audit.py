"""`verify grades ROUND`: the published replies, graded again."""

import random
import secrets
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from replay.audit.step import OwnFindings
from replay.errors import InputError
from replay.findings import CANNOT_RUN, Findings, check
from replay.progress import Progress
from replay.publishers.affine_lora import ids
from replay.publishers.affine_lora.gate.audit import RoundFiles
from replay.publishers.affine_lora.gate.decision import require_run
from replay.publishers.affine_lora.publisher import replies_link
from replay.publishers.affine_lora.replies import files as reply_files
from replay.publishers.affine_lora.replies.files import Reply
from replay.publishers.affine_lora.replies.graders import DEFAULT_SECONDS, NO_LIBRARY, Grader
from replay.publishers.affine_lora.replies.lenient import Grade
from replay.publishers.protocol import Request
from replay.report import Report
from replay.trust import Basis, CannotRunError, nothing_to_check
from replay.wording import brief, count, sentence

MAX_ROWS_LISTED = 200


@dataclass(frozen=True)
class Regrading:
    grader: Grader
    sample: int | None = None
    seed: int = 0
    is_main_check: bool = True
    """If it is not, replies that are not served, or a grader that is not installed, do not stand in the way."""

    @classmethod
    def of(cls, request: Request, progress: Progress) -> "Regrading":
        """For `verify grades`."""
        seconds = DEFAULT_SECONDS if request.timeout is None else request.timeout
        if not 0 < seconds < 1e6:
            raise InputError("--timeout: give a number of seconds above 0")
        if request.sample is not None and request.sample < 1:
            raise InputError("--sample: give a number of replies from 1 up")
        grader = Grader(request.threads or 1, progress, seconds)
        return cls(grader, request.sample, secrets.randbits(32) if request.seed is None else request.seed)


@dataclass
class _Tally:
    replies: list[Reply] = field(default_factory=list)
    published: Counter[str] = field(default_factory=Counter)
    """The letters of the replies that were compared."""
    differing: list[dict[str, Any]] = field(default_factory=list)


def regrade(files: RoundFiles, how: Regrading) -> OwnFindings:
    tally = _Tally()
    checks = [_check_files(files, how, tally), _check_golds(files, tally), _check_grades(files, how, tally)]
    section = {
        "replies": len(tally.replies),
        "regraded": tally.published.total(),
        "letters": dict(tally.published),
        "differing": tally.differing[:MAX_ROWS_LISTED],
        "seed": how.seed if how.sample else None,
    }
    summary = [sentence(checks[-1].detail)] if checks[-1].status == "pass" else []
    return OwnFindings(checks, summary=summary, sections={"grades": section})


def audit_grades(files: RoundFiles, how: Regrading) -> Report:
    own = regrade(files, how)
    grades = own.sections["grades"]
    extent = f"{grades['regraded']:,} of {count(grades['replies'], 'published reply')} at hand"
    unsampled = ["the grades of the replies outside the sample"] if how.sample else []
    report = Report(
        subject=f"grades of round {files.record.id}",
        scope=f"{extent}, under the lenient grader",
        checks=tuple(own.checks),
        summary=tuple(own.summary),
        not_checked=(
            "that the models named wrote these replies: use `verify sampling`",
            "grades that have no reply, such as a retest's",
            *unsampled,
        ),
        sections={"round": files.record.id, **own.sections},
    )
    return files.publisher.with_source(report)


@check("grades.files")
def _check_files(found: Findings, files: RoundFiles, how: Regrading, tally: _Tally) -> str:
    """Each file has its hash, and each row has the task and the letter that the round gives it."""
    publisher, record = files.publisher, files.record
    require_run(record)
    meta = reply_files.read_meta(publisher, record)
    if meta is None:
        why = "early rounds have no replies, and a later one's may be late or lost"
        raise publisher.lacks(replies_link(record.id), why, excused=not how.is_main_check)
    with found.allow_missing():
        reply_files.check_meta(found, meta, record)
    listed = reply_files.listed_files(meta)
    how.grader.progress.start("Reading replies", len(listed))
    read = 0
    for file in listed:
        try:
            replies = reply_files.read_replies(found, publisher, record, reply_files.link_of(file), file)
            tally.replies += replies
            read += bool(replies)
        except CANNOT_RUN as error:
            found.note(Basis.UNREAD, str(error))
        how.grader.progress.advance(1)
    if not tally.replies:
        raise CannotRunError("no reply could be read", excused=not how.is_main_check)
    return f"{count(len(tally.replies), 'reply')} in {count(read, 'file')} have the round's tasks and letters"


@check("grades.golds")
def _check_golds(found: Findings, files: RoundFiles, tally: _Tally) -> str:
    """Every model got the same prompt and was held to the same answer, which are the pool's."""
    first: dict[str, Reply] = {}
    for reply in tally.replies:
        if reply.gold is not None and reply.task_id:
            other = first.setdefault(reply.task_id, reply)
            found.equal(f"{reply.where}: gold_answer, which {other.file} gives too,", other.gold, reply.gold)
            if reply.prompt_hash != other.prompt_hash:
                found.note(Basis.UNEXPLAINED, f"{reply.where} has another prompt than {other.file} has for that task")
    if not first:
        raise nothing_to_check("no reply that was read has a gold answer")
    bodies = files.tasks.by_id
    for task in first.keys() & bodies.keys():
        # A task's body may have been corrected since.
        reply = first[task]
        found.equal(f"{reply.where}: gold_answer", bodies[task].answer, reply.gold, basis=Basis.UNEXPLAINED)
        if reply.problem_hash != hash(bodies[task].problem):
            found.note(Basis.ODDITY, f"{reply.where} does not have the pool's text for {brief(task)}")
    in_pool = len(first.keys() & bodies.keys())
    return f"each of {count(len(first), 'task')} has one gold, and the {in_pool:,} with a body at hand have the pool's"


@check("grades.regraded")
def _check_grades(found: Findings, files: RoundFiles, how: Regrading, tally: _Tally) -> str:
    """Each reply grades to its letter. A published E may be a timeout, so it never accuses."""
    replies = [reply for reply in tally.replies if reply.letter in ("P", "F", "C")]
    if how.sample and how.sample < len(replies):
        replies = random.Random(how.seed).sample(replies, how.sample)
    grades = how.grader.grade(reply.question for reply in replies if reply.question and not reply.is_capped)
    for reply in replies:
        grade = _grade_of(reply, grades)
        if grade.letter is None:
            is_excused = grade.doubt == NO_LIBRARY and not how.is_main_check
            text = (
                f"some replies were not regraded: {NO_LIBRARY}"
                if grade.doubt == NO_LIBRARY
                else f"{reply.where}: {grade.doubt}"
            )
            found.note(Basis.ODDITY if is_excused else Basis.UNREAD, text)
            continue
        tally.published[reply.letter] += 1
        if grade.letter != reply.letter:
            _note_difference(found, files, reply, grade, tally)
    if not tally.published:
        raise CannotRunError("no reply could be regraded", excused=not how.is_main_check)
    errors = sum(reply.letter == "E" for reply in tally.replies)
    rest = f"; {errors:,} marked as errors cannot be checked" if errors else ""
    chosen = f"a random sample (--seed {how.seed}) of " if how.sample else ""
    return f"we confirm the grades of {chosen}{tally.published.total():,} of {count(len(tally.replies), 'reply')}{rest}"


def _grade_of(reply: Reply, grades: dict[Any, Grade]) -> Grade:
    if reply.is_capped:
        return Grade("C")
    if reply.letter == "C" and reply.is_capped is None:
        return Grade(None, "it does not say why it ended")
    if reply.question is None:
        return Grade(None, "it has no text, or no gold")
    if reply.letter == "C":
        return Grade(grades[reply.question].letter or "F")
    return grades[reply.question]


def _note_difference(found: Findings, files: RoundFiles, reply: Reply, grade: Grade, tally: _Tally) -> None:
    box = reply.question.box if reply.question else None
    why = (
        "it ended at the token cap"
        if reply.is_capped
        else f"it boxes {brief(box or 'nothing', 40)} for {brief(reply.gold, 40)}"
    )
    text = f"{reply.where} is marked {reply.letter} and grades {grade.letter}: {why}"
    found.note(Basis.INFERENCE if grade.doubt else Basis.RECORD, f"{text}; {grade.doubt}" if grade.doubt else text)
    seed = files.record.hint("round_seed", "")
    tally.differing.append(
        {"file": reply.file, "task_pos": reply.task_pos, "task_id": reply.task_id, "sample": reply.sample}
        | {"published": reply.letter, "regraded": grade.letter, "box": box, "gold": reply.gold}
        | {"sampler_seed": ids.reply_seed(seed, reply.task_id, reply.sample)}
    )
