"""One system's score, from the grades of its queries.

Nothing runs here. A `GradedQuestion` looks its grades up in a finished `GoldTask`, and the
`*_section` functions sum the questions into the report's `sql` section.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from replay.paired import wilson_interval
from replay.sql import finer, query_text
from replay.sql.gold import Question
from replay.sql.judge import Grade
from replay.sql.predictions import Prediction, System
from replay.sql.running import GoldTask

CONFIDENCE = 0.95
"""Of every interval."""
VOTES = ("vav", "majority")
DIFFICULTIES = ("simple", "moderate", "challenging")
"""BIRD's classes, in the order of its report."""
PASS_AT_SIZES = (1, 5, 10)
"""The values of k that are reported, beside the number of candidates itself."""
BLANK_DATABASE = "financial"
"""Where the official evaluator runs a value that is not text, and its gold too."""

_REASON_BY_STATUS = {
    "ok": "wrong rows",
    "error": "SQL error",
    "refused": "refused",
    "timeout": "timeout",
    "limit": "over a limit",
    "absent": "no prediction",
}
_ABSENT = Grade("absent")


def reward_input(prediction: Prediction, candidate: int) -> finer.Answer:
    """What FINER-SQL's reward would take from a candidate.

    Bare SQL is taken to have had its reasoning, and so to be well formed.
    """
    if prediction.completions:
        return finer.extract_answer(prediction.completions[candidate])
    text = prediction.candidates[candidate] or ""
    if "</think>" in text:
        return finer.extract_answer(text)
    sql = text.strip()
    return finer.Answer(sql, well_formed=bool(sql))


def label_of(question: Question, position: int) -> int | str:
    """The question's id, or else its position."""
    return position if question.id is None else question.id


@dataclass(frozen=True)
class GradedQuestion:
    """A question with one system's prediction. Candidates are named by their index."""

    position: int
    """The question's place in the gold."""
    question: Question
    prediction: Prediction
    task: GoldTask
    chosen: int | None
    """The candidate that counts: the only one, or the winner of the vote if there is one."""

    @property
    def label(self) -> int | str:
        """How the report names the question."""
        return label_of(self.question, self.position)

    @property
    def candidates(self) -> range:
        """The index of each candidate."""
        return range(len(self.prediction.candidates))

    def official_grade(self, candidate: int | None) -> Grade:
        """A candidate's grade by BIRD's rule. None, a vote with no winner, stands for blank SQL."""
        sql = "" if candidate is None else self.prediction.candidates[candidate]
        if sql is None and self.question.db_id != BLANK_DATABASE:
            return _ABSENT
        return self.task.official.get(sql or "") or _ABSENT

    def finer_grade(self, candidate: int) -> Grade:
        """A candidate's grade by the rule of FINER-SQL's reward."""
        answer = reward_input(self.prediction, candidate)
        return self.task.finer.get(answer.sql) or Grade("error")

    def reward_range(self, candidate: int, bonus: finer.AtomicBonus) -> tuple[float, float]:
        """The least and the most that FINER-SQL's reward can have paid for a candidate."""
        grade = self.finer_grade(candidate)
        return finer.reward_range(
            well_formed=reward_input(self.prediction, candidate).well_formed,
            ran=grade.status == "ok",
            matches=grade.matches,
            bonus=bonus,
        )

    def winner(self, vote: str) -> int | None:
        """The candidate that wins under one of `VOTES`."""
        ballots = []
        for sql in self.prediction.candidates:
            grade = self.task.finer.get(sql.strip()) if sql else None
            if grade is None:
                ballots.append(finer.Ballot(is_ok=False, key=None))
            else:
                ballots.append(finer.Ballot(is_ok=grade.status == "ok", key=grade.vote_key))
        return finer.vote(ballots, vote)

    @property
    def sql(self) -> str:
        """The query that counts, which is blank if there is none."""
        return "" if self.chosen is None else self.prediction.candidates[self.chosen] or ""

    @property
    def grade(self) -> Grade:
        """The grade that counts: the chosen candidate's, by BIRD's rule."""
        return self.official_grade(self.chosen)

    @property
    def has_broken_gold(self) -> bool:
        """Whether the gold did not run to its end, so that no prediction can be correct."""
        return self.task.gold.status != "ok"

    @property
    def reason(self) -> str:
        """Why the question scored as it did, in the report's words."""
        if self.has_broken_gold:
            return "broken gold"
        if self.grade.matches:
            return "correct"
        if self.grade.status == "ok" and not self.sql.strip():
            return _REASON_BY_STATUS["absent"]
        return _REASON_BY_STATUS[self.grade.status]

    @property
    def detail(self) -> str:
        """The error, or how the rows differ. It is blank for a correct answer."""
        if self.has_broken_gold:
            return self.task.gold.detail
        if self.reason == _REASON_BY_STATUS["absent"]:
            return "no candidate won the vote" if self.chosen is None else "it is blank, or not text"
        return self.grade.difference.text if self.grade.difference else self.grade.detail

    @property
    def flags(self) -> list[str]:
        """What makes the grade fragile."""
        flags = {
            "gold fails": self.has_broken_gold,
            "gold is empty": not self.has_broken_gold and self.task.gold.is_empty,
            "gold reads the clock": query_text.reads_the_clock(self.question.sql),
            "gold depends on row order": self.task.depends_on_order,
            "matches only as sets": self.grade.only_as_sets,
        }
        return [flag for flag, applies in flags.items() if applies]


def grade_system(
    system: System, questions: Sequence[Question], tasks: Mapping[int, GoldTask], vote: str
) -> list[GradedQuestion]:
    """Join an aligned system to its questions and to the finished task at each one's position."""
    graded = []
    for position, prediction in zip(system.positions, system.predictions, strict=True):
        each = GradedQuestion(position, questions[position], prediction, tasks[position], chosen=0)
        if system.is_sampled:
            each = replace(each, chosen=each.winner(vote))
        graded.append(each)
    return graded


def totals(graded: Sequence[GradedQuestion]) -> dict[str, Any]:
    """Counts and percentages. The percentages of no questions are None."""
    correct = sum(each.grade.matches for each in graded)
    return {
        "questions": len(graded),
        "correct": correct,
        "accuracy": 100 * correct / len(graded) if graded else None,
        "interval": [100 * end for end in wilson_interval(correct, len(graded), CONFIDENCE)] if graded else None,
        "soft_f1": 100 * fmean(each.grade.soft_f1 for each in graded) if graded else None,
    }


def official_section(graded: Sequence[GradedQuestion]) -> dict[str, Any]:
    """The figures by BIRD's rule: for each question, in total and by difficulty."""
    overall = totals(graded)
    return {
        "questions": [_question_entry(each) for each in graded],
        "correct": [int(each.grade.matches) for each in graded],
        "accuracy": overall["accuracy"],
        "interval": overall["interval"],
        "confidence": CONFIDENCE,
        "soft_f1": overall["soft_f1"],
        "by_difficulty": _by_difficulty(graded),
        "reasons": dict(Counter(each.reason for each in graded).most_common()),
    }


def _question_entry(graded: GradedQuestion) -> dict[str, Any]:
    return {
        "id": graded.label,
        "reason": graded.reason,
        "detail": graded.detail,
        "soft_f1": graded.grade.soft_f1,
        "flags": graded.flags,
    }


def _by_difficulty(graded: Sequence[GradedQuestion]) -> list[dict[str, Any]]:
    """BIRD's three classes even if empty, and then any others. Nothing if the gold labels none."""
    if not any(each.question.difficulty for each in graded):
        return []
    classes: dict[str | None, list[GradedQuestion]] = defaultdict(list, {name: [] for name in DIFFICULTIES})
    for each in graded:
        classes[each.question.difficulty].append(each)
    return [{"difficulty": name or "unlabelled", **totals(members)} for name, members in classes.items()]


def subset_section(graded: Sequence[GradedQuestion], questions: int) -> dict[str, Any]:
    """How much of the gold's `questions` a subset answers, and all that it leaves possible for the whole."""
    correct = sum(each.grade.matches for each in graded)
    unanswered = questions - len(graded)
    return {
        "answered": len(graded),
        "of": questions,
        "whole_set_accuracy": [100 * correct / questions, 100 * (correct + unanswered) / questions],
    }


def sampling_section(graded: Sequence[GradedQuestion]) -> dict[str, Any]:
    """pass@k and the accuracy of each vote, in percent, for a system with many candidates."""
    matches = [[each.official_grade(candidate).matches for candidate in each.candidates] for each in graded]
    most_candidates = max(map(len, matches))
    pass_at_k = {}
    for k in sorted({*PASS_AT_SIZES, most_candidates}):
        if k <= most_candidates:
            chances = [finer.pass_at(k, correct=sum(each), candidates=len(each)) for each in matches]
            pass_at_k[str(k)] = 100 * fmean(chances)
    votes = {}
    for vote in VOTES:
        votes[vote] = 100 * fmean(each.official_grade(each.winner(vote)).matches for each in graded)
    return {"pass_at_k": pass_at_k, "votes": votes}


def finer_section(graded: Sequence[GradedQuestion], bonus: finer.AtomicBonus) -> dict[str, Any]:
    """The matches and rewards by FINER-SQL's rule, and the questions where BIRD's disagrees."""
    matches = []
    rewards = []
    candidate_rewards = []
    disagreements = []
    for each in graded:
        is_match = each.chosen is not None and each.finer_grade(each.chosen).matches
        matches.append(int(is_match))
        if is_match != each.grade.matches:
            disagreements.append(each.label)
        ranges = [list(each.reward_range(candidate, bonus)) for candidate in each.candidates]
        candidate_rewards.append(ranges)
        rewards.append(ranges[each.chosen or 0])
    return {
        "correct": matches,
        "accuracy": 100 * fmean(matches),
        "rewards": rewards,
        "mean_reward": [fmean(low for low, _ in rewards), fmean(high for _, high in rewards)],
        "exact_rewards": sum(low == high for low, high in rewards),
        "candidate_rewards": candidate_rewards,
        "disagreements": disagreements,
    }
