"""What an entry's batch takes from the pool: rewards that must be the official grade, and text that it recites."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from replay.findings import Findings, check
from replay.publishers import grading
from replay.publishers.affine_lora.batch.entered import EntryBatch
from replay.publishers.affine_lora.batch.limits import SHARE_ROUNDING
from replay.publishers.affine_lora.batch.rows import StageRows
from replay.publishers.affine_lora.batch.settings import KeptBatch
from replay.publishers.affine_lora.gate.judging import RECITATION
from replay.publishers.affine_lora.pool import Pool, Task
from replay.publishers.affine_lora.replies.graders import NO_LIBRARY, Grader
from replay.publishers.affine_lora.replies.lenient import Grade, Question
from replay.trust import Basis, nothing_to_check
from replay.wording import brief, count

GRAM_WORDS = 10
_WORD = re.compile(r"\\[a-z]+|\w+")


@dataclass(frozen=True)
class Rewarded:
    """An output for a known task."""

    where: str
    task: Task
    reward: float
    question: Question | None
    """None for an output at the cap, whose grade is 0."""
    is_strict: bool

    @property
    def complaint(self) -> str:
        """For one whose reward is not its grade."""
        box = f"it boxes {brief(self.question.box or 'nothing', 30)}" if self.question else "it is at the token cap"
        answer = f"the answer of {brief(self.task.id)} is {brief(self.task.answer, 30)}"
        return f"has reward {self.reward:g}, but {box}, and {answer}"


class Grading:
    """The official grades of a batch's outputs. Each distinct answer is graded once, under however many readings."""

    def __init__(self, batch: EntryBatch, grader: Grader) -> None:
        self._batch = batch
        self._grader = grader
        self._grades: dict[Question, Grade] = {}

    def of(self, stages: list[StageRows]) -> list[tuple[Rewarded, Grade]]:
        files, grades = self._batch.files, self._grades
        cap = files.params()["max_output_tokens"]
        at_cap = (row.target.output_tokens >= cap for stage in stages for row in stage.rows)
        rows = list(_rewarded(self._batch.kept(), files.tasks, at_cap))
        grades.update(self._grader.grade(row.question for row in rows if row.question and row.question not in grades))
        return [(row, grades[row.question] if row.question else Grade("F")) for row in rows]


@check("batch.rewards")
def check_rewards(found: Findings, batch: EntryBatch, grader: Grader) -> str:
    """An output for a known task has its official grade as its reward. Any other prompt may carry any reward."""
    kept, params, tasks = batch.kept(), batch.files.params(), batch.files.tasks
    known = sum(bool(tasks.matching(group.prompt)) for group in kept.groups)
    unknown = [group.where for group in kept.groups if group.rewards is None and not tasks.matching(group.prompt)]
    snapshot = batch.files.snapshot.or_none()
    active = snapshot.hint("tasks", {}) if snapshot else {}
    has_every_body = bool(active) and active.keys() <= tasks.by_id.keys()
    # A task may have been withdrawn since, so not finding one never accuses.
    remedy = "" if has_every_body else "; give the missing bodies with --tasks"
    if unknown:
        found.note(Basis.INFERENCE, f"{kept.name}: {unknown[0]} is an SFT row for no task that we have{remedy}")
    if known < params.get("min_pool_prompt_frac", 0) * len(kept.groups) - SHARE_ROUNDING:
        found.note(Basis.INFERENCE, f"{kept.name}: only {known:,} of its prompts are tasks that we have{remedy}")
    if not known:
        raise nothing_to_check(f"none of its prompts is a task that we have, and others may carry any reward{remedy}")

    graded = Grading(batch, grader).of

    def compare(faults: Findings, stages: list[StageRows]) -> None:
        for row, grade in graded(stages):
            if grade.letter and (fault := _fault(row, grade, params["reward_tolerance"])):
                if grade.doubt is None and row.task.id in active and not tasks.is_users(row.task):
                    faults.note(Basis.RECORD, f"{kept.name}: {fault}")
                else:
                    doubt = grade.doubt or "the task may not have been known then, or may have had another answer"
                    faults.note(Basis.INFERENCE, f"{kept.name}: {fault}; {doubt}")

    batch.under_any_reading(found, compare)
    results = [grade for _, grade in graded(batch.rows())]
    unchecked = Counter(grade.doubt for grade in results if grade.letter is None)
    for reason, rewards in unchecked.items():
        text = f"{rewards:,} of {count(len(results), 'reward')} were not checked: {reason}"
        found.note(Basis.ODDITY if reason == NO_LIBRARY else Basis.UNREAD, text)
    compared = len(results) - unchecked.total()
    if not compared:
        raise nothing_to_check("no reward could be checked")
    others = len(kept.groups) - known
    rest = f"; {count(others, 'other prompt')} may carry any reward" if others else ""
    return f"{count(compared, 'output')} for {count(known, 'known task')} have their official grades{rest}"


def _rewarded(kept: KeptBatch, tasks: Pool, at_cap: Iterator[bool]) -> Iterator[Rewarded]:
    for group in kept.groups:
        matches = tasks.matching(group.prompt)
        for place, (output, reward) in enumerate(zip(group.outputs, group.rewards or [1.0], strict=True)):
            is_capped = next(at_cap)
            # Two tasks with one problem and two answers leave the grade open.
            if len({task.answer for task in matches}) == 1:
                task = matches[0]
                question = None if is_capped else Question.of(task.answer, output, task.problem)
                yield Rewarded(group.where_is(place), task, reward, question, grading.strict_answer(output) is not None)


def _fault(row: Rewarded, grade: Grade, tolerance: float) -> str | None:
    """Which of the two graders admission uses is not known, so a reward stands if either gives it."""
    allowed = {1.0 if grade.letter == "P" else 0.0}
    if grade.is_lenient or not row.is_strict:
        allowed.add(0.0)
    if any(abs(row.reward - value) <= tolerance for value in allowed):
        return None
    return f"{row.where} {row.complaint}"


def words(text: str) -> list[str]:
    """A backslash with its letters is one word."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).lower())


def _grams(split: list[str]) -> Iterator[int]:
    """The hash of each run of ten words, which takes far less memory than the words."""
    return map(hash, zip(*(split[start:] for start in range(GRAM_WORDS)), strict=False))


def _within_reach(texts: list[str], outputs: list[str]) -> Iterator[list[str]]:
    """The words of those texts that have ten in a row which the outputs use. That test is far cheaper than the runs."""
    if sum(map(len, outputs)) > sum(map(len, texts)):
        return map(words, texts)
    used = {word for output in outputs for word in words(output)}
    run = bytes([True] * GRAM_WORDS)
    return (split for split in map(words, texts) if run in bytes(map(used.__contains__, split)))


def recited_share(kept: KeptBatch, tasks: Iterable[Task]) -> float:
    """Of all the outputs' runs of words, the share that stands in a task but not in the row's own prompt."""
    outputs = [output for group in kept.groups for output in group.outputs]
    in_pool: set[int] = set()
    for split in _within_reach([f"{task.problem}\n{task.answer}" for task in tasks], outputs):
        in_pool.update(_grams(split))
    recited = total = 0
    for group in kept.groups:
        own = set(_grams(words(group.prompt)))
        for output in group.outputs:
            grams = list(_grams(words(output)))
            total += len(grams)
            recited += sum(gram not in own for gram in filter(in_pool.__contains__, grams))
    return recited / total if total else 0.0


@check("batch.recitation")
def check_recitation(found: Findings, batch: EntryBatch) -> str:
    """A veto fits the batch. The publisher skips this rule on any error, so it can only doubt."""
    kept, limit = batch.kept(), batch.files.params()["recite_max_share"]
    if not limit:
        raise nothing_to_check("these params have no rule against recitation")
    bodies = batch.files.tasks.by_id
    active = batch.files.snapshot()["tasks"]
    held = [bodies[task] for task in active if task in bodies]
    if not held:
        raise nothing_to_check("no active task's body is at hand; give them with --tasks")
    share = recited_share(kept, held)
    if share > limit:
        text = f"{share:.1%} of {kept.name} recites active tasks, over the limit of {limit:.1%}"
        if batch.loser:
            return text
        found.note(Basis.UNEXPLAINED, text)
    at_hand = f"{len(held):,} of {count(len(active), 'active task')}"
    text = f"{share:.1%} of it recites the {at_hand} at hand, within {limit:.1%}"
    if batch.loser and batch.loser.row.hint("reason", "").startswith(RECITATION):
        found.note(Basis.UNEXPLAINED, f"{batch.loser.name} was vetoed for reciting the pool, but {text}")
    return text
