"""The words of a report on predictions, from its `sql` and `gate` sections.

A headline is quoted alone. So it says if the figures are those of a subset, and if a difference
between systems is not significant.
"""

from typing import Any

from replay.explain import how_often
from replay.sql import versions
from replay.sql.comparison import SIGNIFICANCE
from replay.sql.request import Request
from replay.sql.scoring import CONFIDENCE
from replay.wording import count

Section = dict[str, Any]

_SCOPE = "run against the gold and databases whose hashes the report gives"


def headline(sql: Section, gate: Section | None, questions: int, claimed: str | None) -> str:
    """The report's subject. The gold has so many `questions`."""
    systems = sql.get("systems", ())
    if gate:
        text = _two_systems(gate["systems"], gate["correct"], gate["sign_test_p"])
        graded = gate["questions"]
    elif systems:
        text = _ranking(systems, sql["pairs"])
        graded = systems[0]["questions"]
    else:
        text = sql["label"]
        graded = len(sql["questions"])
    if graded < questions:
        text += f", on a subset: {graded:,} of {count(questions, 'question')}"
    if claimed and systems:
        # The verdict stands before this, and must not seem to fall on another system.
        return f"the claim of {claimed} for {sql['label']}. Apart from that, {text}"
    return text


def _two_systems(labels: list[str], correct: list[int], p_value: float) -> str:
    figures = f"({correct[0]:,} against {correct[1]:,} correct, p = {p_value:.3g})"
    if p_value >= SIGNIFICANCE:
        return f"{labels[0]} against {labels[1]}: the difference is not significant {figures}"
    return f"{labels[0]} is significantly {'better' if correct[0] > correct[1] else 'worse'} than {labels[1]} {figures}"


def _ranking(systems: list[Section], pairs: list[Section]) -> str:
    if len(pairs) == 1:
        return _two_systems([each["label"] for each in systems], [each["correct"] for each in systems], pairs[0]["p"])
    leaders = [each for each in systems if each["rank"] == 1]
    start = count(len(systems), "system")
    if len(leaders) > 1:
        return f"{start}: {len(leaders)} tie for first"
    (leader,) = leaders
    others = len(systems) - 1
    close = others - len(leader["better_than"])
    if close:
        return (
            f"{start}: {leader['label']} is first, but its lead is not significant over {close} of the other {others}"
        )
    return f"{start}: {leader['label']} is significantly better than every other"


def scope(sql: Section) -> str:
    """What the verdict covers."""
    if subset := sql["subset"]:
        return f"predictions for only {subset['answered']:,} of {count(subset['of'], 'question')}, {_SCOPE}"
    return f"these predictions, {_SCOPE}"


def summary(sql: Section, gate: Section | None, request: Request) -> list[str]:
    """A line for each part of the report."""
    lines = [_accuracy(sql)]
    if subset := sql["subset"]:
        low, high = subset["whole_set_accuracy"]
        lines.append(
            f"That is not the score of the whole set: with {count(subset['of'] - subset['answered'], 'question')} "
            f"unanswered, that could be anything from {low:.2f}% to {high:.2f}%."
        )
    if "votes" in sql:
        figures = [f"pass@{k} {percent:.2f}%" for k, percent in sql["pass_at_k"].items()]
        figures += [f"{name} {percent:.2f}%" for name, percent in sql["votes"].items()]
        lines.append(f"The accuracy is that of the {request.vote} vote; {', '.join(figures)}.")
    if "rollouts" in sql:
        lines.append(_rollouts(sql["rollouts"]))
    if "finer" in sql:
        lines += _finer(sql["finer"], request, is_voted="votes" in sql)
    if gate:
        lines += _gate(gate, request)
    return lines


def _accuracy(sql: Section) -> str:
    start = (
        f"The first file, {sql['label']}, in detail: execution accuracy" if "systems" in sql else "Execution accuracy"
    )
    where = f" on its subset of {count(len(sql['questions']), 'question')}" if sql["subset"] else ""
    low, high = sql["interval"]
    reasons = ", ".join(f"{number:,} {reason}" for reason, number in sql["reasons"].items())
    return (
        f"{start} {sql['accuracy']:.2f}%{where} ({CONFIDENCE:.0%} interval {low:.1f} to {high:.1f}), "
        f"Soft-F1 {sql['soft_f1']:.2f}: {reasons}. The queries ran on {versions.OUR_NAME}."
    )


def _rollouts(rollouts: Section) -> str:
    text = (
        f"Correct: {rollouts['correct']:,} of {count(rollouts['rollouts'], 'rollout')} ({rollouts['accuracy']:.2f}%)."
    )
    if rollouts["logged_reward"] is None:
        return text
    return f"{text} Their mean reward was logged as {rollouts['logged_reward']:.3f}."


def _finer(finer: Section, request: Request, *, is_voted: bool) -> list[str]:
    disputed = finer["disagreements"]
    agreement = "agrees with BIRD's on every question"
    if disputed:
        agreement = f"disagrees with BIRD's on {count(len(disputed), 'question')} ({request.listed(disputed)})"
    matches = f"FINER-SQL's rule matches {finer['accuracy']:.2f}%, and {agreement}."
    least, most = finer["mean_reward"]
    with_bonus = len(finer["rewards"]) - finer["exact_rewards"]
    mean = "Its mean reward for the voted answers" if is_voted else "Its mean reward"
    if not with_bonus:
        return [matches, f"{mean} is exactly {least:.3f}."]
    reward = (
        f"{mean}, from format and execution, is exactly {least:.3f}. The atomic bonus, paid for "
        f"{count(with_bonus, 'answer')} with the wrong rows, brings that to at most {most:.3f}."
    )
    return [matches, reward]


def _gate(gate: Section, request: Request) -> list[str]:
    label, other = gate["systems"]
    gained, lost = (f"{len(ids):,} ({request.listed(ids) or 'none'})" for ids in (gate["gained"], gate["lost"]))
    finding = "significant" if gate["significant"] else "not significant"
    side = "above" if gate["decision"] == "green" else "not above"
    return [
        f"Against {other}, {label} gained {gained} and lost {lost}. The exact two-sided sign test gives "
        f"p = {gate['sign_test_p']:.3g}, which is {finding} at {SIGNIFICANCE:g}.",
        f"Affine's paired gate would say {gate['decision'].upper()}: z = {gate['z']:.2f} is {side} --z-min "
        f"{gate['z_min']:g}, a bar that a system which is no better clears {how_often(gate['null_pass_rate'])}.",
    ]
