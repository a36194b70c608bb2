"""Why a candidate lost, as far as what is public shows. It describes, and never names a cause."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Any

from replay.explain.figures import points
from replay.explain.noise import FALSE_ALARM_RATE, Change, Kind, Reading, with_noise
from replay.explain.shortfalls import Shortfall
from replay.report import Report
from replay.wording import brief, join_truncated

SECTION = "explanations"
TOPICS = ("doubt", "margin", "answers", "batch", "others", "to try", "unknown")
"""Of an explanation's notes, in the order in which they are read."""

_LIKELY = 0.8
"""The chance of passing for which the gain needed is given: four times in five."""
_LONGEST_REASON = 160
_RUN_NOISE_UNKNOWN = "This gate does not measure an error that a whole run shares, which could add to the noise."
_NO_CAUSE = "Nothing public shows what in the batch caused the result."


@dataclass
class Defeat:
    """What a publisher knows of one defeat. Each list of text holds whole sentences."""

    subject: str
    """Such as `turn 215 lost`, to follow the word `Why`."""
    shortfalls: list[Shortfall] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    basis: str = ""
    """What the changes were measured on, as a phrase."""
    has_run_noise: bool = False
    """Their errors allow for what all tasks of one run share."""
    margin: list[str] = field(default_factory=list)
    """To follow the shortfalls."""
    batch: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    """How it compares with those that won."""
    to_try: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    """What is private or missing."""

    def as_data(self) -> dict[str, Any]:
        """One member of the report's `explanations`."""
        changes = with_noise(self.changes)
        answers = _answers(changes)
        if not self.has_run_noise and any(each.reading is Reading.BEYOND for each in changes):
            answers.append(_RUN_NOISE_UNKNOWN)
        notes = {
            "margin": [*(each.sentence() for each in self.shortfalls), *self.margin],
            "answers": answers,
            "batch": self.batch,
            "others": self.others,
            "to try": [*(each.remedy for each in self.shortfalls if each.remedy), *self.to_try],
            "unknown": [*self.unknown, _NO_CAUSE] if changes else self.unknown,
        }
        return {
            "subject": self.subject,
            "notes": {topic: " ".join(sentences) for topic, sentences in notes.items() if sentences},
            "shortfalls": [each.as_data() for each in self.shortfalls],
            "changes": [_change_as_data(each) for each in changes],
            "basis": self.basis,
            "false_alarm_rate": FALSE_ALARM_RATE,
        }


def gain_to_aim_for(bar: float, se: float) -> str:
    """The true gain that a test as noisy as this one would usually let through."""
    gain = (bar + NormalDist().inv_cdf(_LIKELY)) * se
    return f"A true gain of {points(gain)} points would clear this bar {_LIKELY:.0%} of the time."


def quoted_reason(reason: str | None) -> str:
    """The publisher's own words, marked as such."""
    return f'The publisher says: "{brief(reason, _LONGEST_REASON)}".' if reason else "The publisher gives no reason."


def _change_as_data(change: Change) -> dict[str, Any]:
    head, candidate = change.head_count, change.candidate_count
    return {
        "kind": change.kind.value,
        "measure": change.measure,
        "head": change.head,
        "candidate": change.candidate,
        "head_count": list(head) if head else None,
        "candidate_count": list(candidate) if candidate else None,
        "tasks": change.tasks,
        "change": change.change,
        "se": change.se,
        "noise": change.noise,
        "reading": change.reading.value,
    }


def _answers(changes: Sequence[Change]) -> list[str]:
    """The gate's own measure first, then the rest by their reading."""
    sentences = [_main_sentence(each) for each in changes if each.is_main]
    rest = [each for each in changes if not each.is_main and each.kind is not Kind.RIVAL]
    if beyond := [f"{_name(each)} ({points(each.change)})" for each in rest if each.reading is Reading.BEYOND]:
        sentences.append(f"Changes beyond noise: {', '.join(beyond)}.")
    for reading, opening in ((Reading.WITHIN, "Changes within noise"), (Reading.UNTESTED, "Not testable")):
        if names := [_name(each) for each in rest if each.reading is reading]:
            sentences.append(f"{opening}: {', '.join(names)}.")
    for rival in (each for each in changes if each.kind is Kind.RIVAL and each.noise is not None):
        sentences.append(f"The gap to {rival.measure} is {rival.reading.value}.")
    return sentences


def _main_sentence(main: Change) -> str:
    gain = f"{points(main.change)} points"
    if main.reading is Reading.BEYOND:
        return f"It did {'better' if main.change > 0 else 'worse'} than the head ({gain}), by more than noise."
    if main.reading is Reading.WITHIN:
        return f"Its difference from the head ({gain}) may be only noise."
    return f"Its difference from the head ({gain}) cannot be tested for noise."


def _name(change: Change) -> str:
    return change.measure if change.kind is Kind.ANSWERS else f"on {change.measure}"


def heeding_checks(report: Report) -> Report:
    """The report without the figures of its explanations if a check failed, and with a caution if one doubts."""
    explanations = report.sections.get(SECTION)
    if not explanations:
        return report
    failed = [each.id for each in report.checks if each.status == "fail"]
    doubted = [each.id for each in report.checks if each.status == "warn" and each.undecided]
    if failed:
        text = f"Not explained, since the audit found a contradiction: see {join_truncated(failed, 3)}."
        explanations = [_with_doubt(Defeat(each["subject"]).as_data(), text) for each in explanations]
    elif doubted:
        text = f"A check is in doubt, which may bear on what follows: see {join_truncated(doubted, 3)}."
        explanations = [_with_doubt(each, text) for each in explanations]
    return replace(report, sections=report.sections | {SECTION: explanations})


def _with_doubt(explanation: dict[str, Any], text: str) -> dict[str, Any]:
    return explanation | {"notes": {"doubt": text, **explanation["notes"]}}
