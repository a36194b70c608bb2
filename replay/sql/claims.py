"""A claimed score against ours. A gap accuses only when nothing innocent explains it."""

from collections import Counter
from typing import Any

from replay.errors import InputError
from replay.findings import Findings, check
from replay.sql import completions, query_text, versions
from replay.sql.judge import Grade
from replay.sql.predictions import System
from replay.sql.sandbox import OUT_OF_RESOURCES
from replay.sql.scoring import GradedQuestion
from replay.trust import Basis, CannotRunError, nothing_to_check
from replay.wording import count, join_truncated

FLOAT_SLACK = 1e-9
"""In percentage points: far above the error of a double, and far below one question's share."""

_ANOTHER_SQLITE = f"another SQLite than our {versions.OUR_NAME}"


class _Claim:
    """A claimed percentage, which is as precise as the decimals it was written with."""

    def __init__(self, text: str, graded_share: float = 1.0) -> None:
        self.graded_share = graded_share
        """Of the questions that the claim is about. The others may have gone either way."""
        number = text.rstrip("%")
        self.value = float(number)
        self.decimals = len(number.partition(".")[2])
        self.last_place = 10.0**-self.decimals

    def fits(self, percent: float) -> bool:
        """Whether this percentage of the graded questions allows the claim, rounded or, with decimals, cut short."""
        low = percent * self.graded_share
        high = low + 100 * (1 - self.graded_share)
        least_excess = -self.last_place / 2 - FLOAT_SLACK
        most_excess = self.last_place - FLOAT_SLACK if self.decimals else self.last_place / 2
        return least_excess <= high - self.value and low - self.value <= most_excess

    def is_fraction(self, share: float) -> bool:
        """Whether the claim is this share of 1, written without the factor of 100."""
        return self.value <= 1 and abs(share - self.value) <= self.last_place


@check("sql.claimed")
def check_claimed(
    found: Findings,
    claimed: str | None,
    graded: list[GradedQuestion],
    section: dict[str, Any],
    system: System,
    *,
    is_about_subset: bool,
) -> str:
    """The claimed percentage is our execution accuracy, on the whole gold unless it `is_about_subset`."""
    if claimed is None:
        raise nothing_to_check("no score was claimed; give --claimed PERCENT")
    claim = _Claim(claimed)
    correct = sum(section["correct"])
    score = f"{correct:,} of {len(graded):,}"
    if subset := section["subset"]:
        answered = f"{subset['answered']:,} of the gold's {count(subset['of'], 'question')}"
        score += f", on a subset of {answered}"
        if not is_about_subset:
            if not _is_ruled_out_by_subset(claimed, graded, section, system):
                raise CannotRunError(
                    f"the file answers only {answered}, so it cannot confirm a claim about them all; "
                    "if the claim is about these alone, add --subset"
                )
            low, high = subset["whole_set_accuracy"]
            gap = f"execution accuracy expected {claimed} as claimed, found {low:.2f} to {high:.2f}"
            found.note(Basis.RECORD, f"{gap}, however the unanswered questions went ({score})")
            return score
    if not claim.fits(section["accuracy"]):
        gap = f"execution accuracy expected {claimed} as claimed, found {section['accuracy']:.2f} ({score})"
        if claim.is_fraction(correct / len(graded)):
            raise InputError(f"--claimed: {claimed} looks like a fraction; give a percentage, as {100 * claim.value:g}")
        explanation = _innocent_explanation(claim, graded, section, system)
        if explanation:
            found.note(Basis.INFERENCE, f"{gap}; {explanation}")
        else:
            found.note(Basis.RECORD, gap)
    elif all(each.has_broken_gold for each in graded):
        raise CannotRunError("no gold runs, so any predictions would score 0")
    return f"the claimed {claimed} is our score ({score})"


def _is_ruled_out_by_subset(
    claimed: str, graded: list[GradedQuestion], section: dict[str, Any], system: System
) -> bool:
    """Whether no answers to the other questions could give the claim. Leaving one out must not excuse any score."""
    claim = _Claim(claimed, graded_share=len(graded) / section["subset"]["of"])
    may_be_a_fraction = claim.value <= 1
    if may_be_a_fraction or claim.fits(section["accuracy"]):
        return False
    return _innocent_explanation(claim, graded, section, system) is None


def _innocent_explanation(
    claim: _Claim, graded: list[GradedQuestion], section: dict[str, Any], system: System
) -> str | None:
    """How an honest author could have come to a claim that is not our accuracy, if at all."""
    fitting = [name for name, figure in _other_figures(section, claim).items() if claim.fits(figure)]
    if fitting:
        return f"the claim fits {' and '.join(fitting)} instead"

    working_databases = {each.question.db_id for each in graded if not each.has_broken_gold}
    causes = []
    needs_of_correct: Counter[versions.Version] = Counter()
    for each in graded:
        cause = _cause_of_doubt(each)
        if cause is None and not system.is_standard and _is_wrapped(each):
            cause = "fences, tags or escapes that the author's own evaluator may remove"
        if cause is None and each.question.db_id not in working_databases:
            cause = "a database on which no gold runs"
        if cause:
            causes.append(cause)
        elif each.grade.matches:
            needs_of_correct[max(versions.needed_by(each.sql), versions.needed_by(each.question.sql))] += 1

    def could_give_claim(surely_correct: int) -> bool:
        scores = range(surely_correct, surely_correct + len(causes) + 1)
        return any(claim.fits(100 * correct / len(graded)) for correct in scores)

    correct = needs_of_correct.total()
    if could_give_claim(correct):
        named = join_truncated(cause for cause, _ in Counter(causes).most_common())
        return f"that could come from {count(len(causes), 'grade')} hanging on {named}"
    # An older SQLite fails every query that needs a later one.
    for major, minor in sorted(needs_of_correct.keys() - {versions.ANY}, reverse=True):
        correct -= needs_of_correct[major, minor]
        if could_give_claim(correct):
            return f"an SQLite older than {major}.{minor} could give that, and ours is {versions.OUR_NAME}"

    if system.doubt:
        return f"the claim may rest on {system.doubt}"
    if system.is_log:
        return "the claim may rest on one step or on an evaluation, and not on a vote of all the logged rollouts"
    return None


def _is_wrapped(graded: GradedQuestion) -> bool:
    """Whether the prediction failed, and holds what is no part of a query."""
    if graded.grade.status != "error":
        return False
    ends_in_db_id = graded.sql.rstrip().endswith(f"\t{graded.question.db_id}")
    return ends_in_db_id or completions.has_markup(graded.sql) or query_text.has_escapes(graded.sql)


def _cause_of_doubt(graded: GradedQuestion) -> str | None:
    """Why an honest run elsewhere could give this question another grade, if it could."""
    gold_sql = graded.question.sql
    if graded.has_broken_gold and "\xa0" in query_text.code_of(gold_sql):
        return "a no-break space in your copy of the gold"
    if graded.has_broken_gold:
        return _cause_of_failure(gold_sql, graded.task.gold)
    if _vote_is_open(graded):
        return "a vote with candidates that may run elsewhere"
    if graded.grade.status != "ok":
        return _cause_of_failure(graded.sql, graded.grade)
    if graded.grade.misses_by_rounding or versions.is_too_new(gold_sql) or versions.is_too_new(graded.sql):
        return _ANOTHER_SQLITE
    if graded.task.depends_on_order and "limit" in graded.sql.lower():
        return "ties"
    if query_text.reads_the_clock(gold_sql) or query_text.reads_the_clock(graded.sql):
        return "the clock"
    return None


def _cause_of_failure(sql: str, grade: Grade) -> str | None:
    """Why a query that did not finish here might have finished elsewhere, if it might."""
    if grade.status in OUT_OF_RESOURCES:
        return "our limits of time and memory"
    if grade.status == "refused":
        return "statements that only the official evaluator runs"
    if grade.status == "error" and versions.may_run_elsewhere(sql, grade.detail):
        return _ANOTHER_SQLITE
    return None


def _vote_is_open(graded: GradedQuestion) -> bool:
    """Whether the candidates whose ballots may differ elsewhere are enough to change the winner."""
    if len(graded.candidates) == 1:
        return False
    unsure = 0
    votes: Counter[str | None] = Counter()
    for candidate in graded.prediction.candidates:
        sql = (candidate or "").strip()
        grade = graded.task.finer.get(sql) if candidate else None
        if grade is None:
            continue
        if _cause_of_failure(sql, grade) or query_text.reads_the_clock(sql):
            unsure += 1
        elif grade.status == "ok":
            votes[grade.vote_key] += 1
    winner = graded.task.finer.get(graded.sql.strip())
    winning_votes = votes.pop(winner.vote_key, 0) if winner else 0
    return unsure > 0 and unsure + max(votes.values(), default=0) >= winning_votes


def _other_figures(section: dict[str, Any], claim: _Claim) -> dict[str, float]:
    """The report's other percentages, which an author might have called the accuracy."""
    figures = {"the Soft-F1": section["soft_f1"]}
    if section["subset"] and claim.graded_share == 1:
        figures["the whole set's accuracy with the other questions wrong"] = section["subset"]["whole_set_accuracy"][0]
    if "rollouts" in section:
        figures["the share of rollouts that are correct"] = section["rollouts"]["accuracy"]
    if "finer" in section:
        figures["FINER-SQL's rule"] = section["finer"]["accuracy"]
    for k, percent in section.get("pass_at_k", {}).items():
        figures[f"pass@{k}"] = percent
    for vote, percent in section.get("votes", {}).items():
        figures[f"the {vote} vote"] = percent
    return figures
