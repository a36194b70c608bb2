"""A question laid open: its text, its gold, each system's query and the rows that differ."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from replay.sql.scoring import GradedQuestion


def cases_of(positions: Iterable[int], systems: Mapping[str, Sequence[GradedQuestion]]) -> list[dict[str, Any]]:
    """The report's entry for each of these questions, with the answer of each system that has one."""
    by_position = {label: {each.position: each for each in graded} for label, graded in systems.items()}
    cases = []
    for position in positions:
        answers = {label: graded[position] for label, graded in by_position.items() if position in graded}
        first = next(iter(answers.values()))
        cases.append(
            {
                "id": first.label,
                "db_id": first.question.db_id,
                "difficulty": first.question.difficulty,
                "question": first.question.text or first.prediction.question,
                "evidence": first.question.evidence,
                "gold": first.question.sql,
                "answers": [_answer(label, graded) for label, graded in answers.items()],
            }
        )
    return cases


def _answer(label: str, graded: GradedQuestion) -> dict[str, Any]:
    difference = graded.grade.difference if graded.reason == "wrong rows" else None
    sql, detail = graded.sql, graded.detail
    if graded.chosen is None and graded.prediction.candidates[0]:
        sql = graded.prediction.candidates[0]
        detail = ": ".join(filter(None, [f"{detail}; this is the first", graded.official_grade(0).detail]))
    return {
        "system": label,
        "sql": sql,
        "reason": graded.reason,
        "detail": detail,
        "flags": graded.flags,
        "candidates": len(graded.candidates),
        "correct_candidates": sum(graded.official_grade(candidate).matches for candidate in graded.candidates),
        "rows": {"gold": asdict(difference.gold), "prediction": asdict(difference.prediction)} if difference else None,
    }
