"""The rules that hold a proposed batch against the pool of tasks.

A prompt is known to be no task only if every active task's body is at hand. The live site lacks some.
"""

from collections.abc import Container, Iterator

from replay.audit.preview.rules import Violation
from replay.findings import Findings, check
from replay.publishers.affine_lora.batch.limits import SHARE_ROUNDING
from replay.publishers.affine_lora.batch.rewards import Grading, recited_share
from replay.publishers.affine_lora.batch.rows import StageRows
from replay.publishers.affine_lora.params import Params
from replay.publishers.affine_lora.preview.batch import ProposedBatch
from replay.publishers.affine_lora.preview.terms import entry_with
from replay.publishers.submission import among_readable, require_whole
from replay.trust import Basis, nothing_to_check
from replay.wording import count

_NOT_ACTIVE = "the task is not active, so the publisher may not grade it"


def _missing_bodies(batch: ProposedBatch) -> str | None:
    """Why a prompt that matches no body may be a task all the same."""
    files = batch.files
    if files.snapshot.error:
        return str(files.snapshot.error)
    active = files.snapshot()["tasks"]
    if missing := len(active.keys() - files.tasks.by_id.keys()):
        return f"{missing:,} of {count(len(active), 'active task')} have no body at hand; give them with --tasks"
    return next((why for link, why in files.publisher.unreadable.items() if link.startswith("/public/pool/")), None)


def task_faults(batch: ProposedBatch) -> Iterator[Violation]:
    """An SFT row needs a known task, and so does a share of all the prompts."""
    groups, tasks, lost = batch.kept().groups, batch.files.tasks, batch.salvaged.lost
    share = batch.files.params().get("min_pool_prompt_frac", 0)
    if not share and all(group.rewards is not None for group in groups):
        raise nothing_to_check("it has no SFT row, and these params let any other prompt in")
    unknown = [group for group in groups if not tasks.matching(group.prompt)]
    doubt = _missing_bodies(batch) if unknown else None
    strays = (Violation(group.where, "is an SFT row for no known task") for group in unknown if group.rewards is None)
    yield from among_readable((each.doubted(doubt) for each in strays), lost)
    yield from _inactive_sft(batch)
    known = len(groups) - len(unknown)
    if known < share * len(groups) - SHARE_ROUNDING:
        complaint = f"{known:,} of its {count(len(groups), 'prompt')} are known tasks, and {share:.1%} must be"
        yield Violation("", complaint, involves=[group.where for group in unknown]).doubted(doubt)


def _inactive_sft(batch: ProposedBatch) -> Iterator[Violation]:
    """We take a retired or a reserve task as known, but no file says that the publisher does."""
    tasks, active = batch.files.tasks, _active_ids(batch)
    for group in batch.kept().groups:
        matches = tasks.matching(group.prompt) if group.rewards is None else []
        if matches and not any(task.id in active for task in matches):
            complaint = "is an SFT row for a task that is not listed as active, which the publisher may not know"
            yield Violation(group.where, complaint, Basis.ODDITY)


def _active_ids(batch: ProposedBatch) -> Container[str]:
    snapshot = batch.files.snapshot.or_none()
    return snapshot.hint("tasks", {}) if snapshot else {}


def reward_faults(batch: ProposedBatch, grading: Grading, stages: list[StageRows], params: Params) -> list[Violation]:
    """A known task's reward is its official grade. Any other prompt may carry any reward."""
    active = _active_ids(batch)
    violations = []
    ungraded: dict[str, list[str]] = {}
    graded = grading.of(stages)
    for row, grade in graded:
        if grade.letter is None:
            ungraded.setdefault(str(grade.doubt), []).append(row.where)
        elif abs(row.reward - float(grade.letter == "P")) > params["reward_tolerance"]:
            doubt = grade.doubt or (None if row.task.id in active else _NOT_ACTIVE)
            violations.append(Violation(row.where, row.complaint).doubted(doubt))
    tasks, missing = batch.files.tasks, _missing_bodies(batch)
    for group in batch.kept().groups:
        answers = {task.answer for task in tasks.matching(group.prompt)}
        if len(answers) > 1:
            ungraded.setdefault("tasks with other answers have the same problem", []).append(group.where)
        elif not answers and missing:
            ungraded.setdefault(missing, []).append(group.where)
    for why, places in ungraded.items():
        complaint = f"the rewards of {places[0]}{_and_more(places)} were not checked: {why}"
        violations.append(Violation("", complaint, Basis.UNREAD, places))
    if not graded and not violations:
        require_whole(batch.salvaged.lost)
        raise nothing_to_check("none of its prompts is a task, and any other may carry any reward")
    return violations


def _and_more(places: list[str]) -> str:
    return f" and {len(places) - 1:,} more" if len(places) > 1 else ""


@check("preview.recitation", advice=True)
def check_recitation(found: Findings, batch: ProposedBatch) -> str:
    """Such a batch is admitted and trained on, and then cannot win."""
    files = batch.files
    if batch.kept.error or files.snapshot.error:
        raise nothing_to_check(str(batch.kept.error or files.snapshot.error))
    limit = files.params()["recite_max_share"]
    if not limit:
        raise nothing_to_check("these params have no rule against recitation")
    active, bodies = files.snapshot()["tasks"], files.tasks.by_id
    held = [bodies[task] for task in active if task in bodies]
    if not held:
        raise nothing_to_check("no active task's body is at hand; give them with --tasks")
    share = recited_share(batch.kept(), held)
    text = f"{share:.1%} of it recites the {len(held):,} of {count(len(active), 'active task')} at hand"
    if share > limit:
        found.note(Basis.ODDITY, f"{text}, over the limit of {limit:.1%}, so it would be vetoed")
    return f"{text}, within {limit:.1%}"


@check("preview.resubmission", advice=True)
def check_resubmission(found: Findings, batch: ProposedBatch) -> str:
    """Only the hashes of other entries are public, so only a file with the very same bytes is found."""
    if batch.terms.round_id:
        raise nothing_to_check("it is previewed in one round, whatever others it was in")
    history = batch.files.publisher.history
    if not history:
        raise nothing_to_check("the manifest lists no closed round")
    for record in history.values():
        if entry := entry_with(record, batch.submission.sha256):
            fate = "won with it, so it may now be a duplicate" if entry is record.known_winner else "entered it"
            found.note(Basis.ODDITY, f"in {record.id}, {entry.name} {fate}; --at {record.id} previews it there")
    return f"no entry of the last {count(len(history), 'round')} has this file's hash"
