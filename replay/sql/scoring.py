"""One system's grades, from the results of its queries."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from replay.sql import finer, metrics
from replay.sql.gold import Question
from replay.sql.judge import Judged
from replay.sql.predictions import Prediction, System
from replay.sql.running import Work

VOTES = ("vav", "majority")
DIFFICULTIES = ("simple", "moderate", "challenging")
_REASONS = {
    "ok": "wrong rows",
    "error": "SQL error",
    "refused": "refused",
    "timeout": "timeout",
    "limit": "over a limit",
}
BLANK_DATABASE = "financial"
"""Where the official evaluator runs a value that is not text, and its gold too."""


def reward_input(prediction: Prediction, place: int) -> tuple[str, bool]:
    """What FINER-SQL's reward would run, and whether the format holds. Bare SQL is taken to have had its reasoning."""
    text = prediction.completions[place] if prediction.completions else prediction.candidates[place] or ""
    return finer.extract(text) if prediction.completions or "</think>" in text else (text.strip(), bool(text.strip()))


@dataclass(frozen=True)
class Graded:
    label: int | str
    question: Question
    prediction: Prediction
    work: Work
    chosen: int | None
    """The candidate that counts: the only one, or the winner of the vote."""

    def official(self, place: int | None) -> Judged:
        sql = None if place is None else self.prediction.candidates[place]
        if sql is None and place is not None and self.question.db_id != BLANK_DATABASE:
            return Judged("absent")
        return self.work.official.get(sql or "") or Judged("absent")

    def as_finer(self, place: int) -> Judged:
        return self.work.finer.get(reward_input(self.prediction, place)[0]) or Judged("error")

    def winner(self, rule: str) -> int | None:
        ballots = [self.work.finer.get((sql or "").strip()) if sql else None for sql in self.prediction.candidates]
        return finer.vote([(bool(b and b.status == "ok"), b.vote_key if b else None) for b in ballots], rule)

    @property
    def result(self) -> Judged:
        return self.official(self.chosen)

    @property
    def reason(self) -> str:
        if self.work.gold.status != "ok":
            return "broken gold"
        return "correct" if self.result.matches else _REASONS.get(self.result.status, "no prediction")

    @property
    def flags(self) -> list[str]:
        gold = self.work.gold
        flags = {
            "gold fails": gold.status != "ok",
            "gold is empty": gold.status == "ok" and gold.is_empty,
            "gold reads the clock": metrics.reads_the_clock(self.question.sql),
            "gold depends on row order": self.work.depends_on_order,
            "matches only as sets": self.result.only_as_sets,
        }
        return [flag for flag, applies in flags.items() if applies]

    @property
    def may_differ_elsewhere(self) -> bool:
        """On another day, a faster machine or another SQLite."""
        sqls = (self.question.sql, *(sql or "" for sql in self.prediction.candidates))
        slow = {self.work.gold.status, self.result.status} & {"timeout", "limit"}
        has_ties = self.work.depends_on_order and all("limit" in sql.lower() for sql in sqls)
        return bool(slow) or (self.result.status == "ok" and (has_ties or any(map(metrics.reads_the_clock, sqls))))


def grade(system: System, questions: Sequence[Question], works: Sequence[Work], rule: str) -> list[Graded]:
    graded = []
    for place, (question, prediction, work) in enumerate(zip(questions, system.predictions, works, strict=True)):
        label = place if question.id is None else question.id
        chosen = Graded(label, question, prediction, work, None).winner(rule) if system.is_sampled else 0
        graded.append(Graded(label, question, prediction, work, chosen))
    return graded


def totals(graded: Sequence[Graded]) -> dict[str, Any]:
    correct = sum(each.result.matches for each in graded)
    return {
        "questions": len(graded),
        "correct": correct,
        "accuracy": 100 * correct / len(graded) if graded else None,
        "soft_f1": 100 * fmean(each.result.soft_f1 for each in graded) if graded else None,
    }


def section(graded: Sequence[Graded]) -> dict[str, Any]:
    stated = [each.question.difficulty for each in graded]
    classes = dict.fromkeys([*DIFFICULTIES, *stated]) if any(stated) else {}
    return totals(graded) | {
        "correct": [int(each.result.matches) for each in graded],
        "by_difficulty": [
            {"difficulty": name or "unlabelled"} | totals([each for each in graded if each.question.difficulty == name])
            for name in classes
        ],
        "reasons": dict(Counter(each.reason for each in graded).most_common()),
        "questions": [
            {"id": each.label, "reason": each.reason, "detail": each.work.gold.detail or each.result.detail}
            | {"soft_f1": each.result.soft_f1, "flags": each.flags}
            for each in graded
        ],
    }


def sampling_section(graded: Sequence[Graded]) -> dict[str, Any]:
    tallies = [[each.official(place).matches for place in range(len(each.prediction.candidates))] for each in graded]
    most = max(map(len, tallies))
    sizes = sorted({k for k in (1, 5, 10, most) if k <= most})
    return {
        "pass_at_k": {str(k): 100 * fmean(finer.pass_at(k, sum(each), len(each)) for each in tallies) for k in sizes},
        "votes": {rule: 100 * fmean(each.official(each.winner(rule)).matches for each in graded) for rule in VOTES},
    }


def finer_section(graded: Sequence[Graded], atomic: finer.Atomic) -> dict[str, Any]:
    def reward(each: Graded, place: int) -> list[float]:
        result, well_formed = each.as_finer(place), reward_input(each.prediction, place)[1]
        return list(finer.reward_range(well_formed, result.status == "ok", result.matches, atomic))

    matches = [each.chosen is not None and each.as_finer(each.chosen).matches for each in graded]
    every = [[reward(each, place) for place in range(len(each.prediction.candidates))] for each in graded]
    return {
        "correct": list(map(int, matches)),
        "accuracy": 100 * fmean(matches),
        "rewards": [ranges[each.chosen or 0] for each, ranges in zip(graded, every, strict=True)],
        "candidate_rewards": every,
        "disagreements": [
            each.label for each, match in zip(graded, matches, strict=True) if match != each.result.matches
        ],
    }
