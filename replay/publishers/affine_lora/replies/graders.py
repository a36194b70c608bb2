"""Grading many answers, each distinct one once, in worker processes with a time limit."""

import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import metadata

from replay.isolation import Job, Lost, run_isolated
from replay.progress import Progress
from replay.publishers import grading
from replay.publishers.affine_lora.replies import lenient
from replay.publishers.affine_lora.replies.lenient import Grade, Question

DEFAULT_SECONDS = 30.0
PUBLISHERS_VERSIONS = {"math-verify": "0.9.0", "latex2sympy2-extended": "1.11.0", "sympy": "1.14.0"}
NO_LIBRARY = "math-verify is not installed; in a clone of grpo-replay, run: pip install '.[grades]'"
ANSWERS_FOR_A_WORKER = 20
"""A worker takes seconds to start, so few answers get few workers."""


@cache
def _other_versions() -> str | None:
    for package, wanted in PUBLISHERS_VERSIONS.items():
        if metadata.version(package) != wanted:
            return f"we grade with {package} {metadata.version(package)}, and the publisher with {wanted}"
    return None


@dataclass(frozen=True)
class Grader:
    workers: int
    progress: Progress
    seconds: float = DEFAULT_SECONDS

    def grade(self, questions: Iterable[Question]) -> dict[Question, Grade]:
        quick = {question: lenient.without_library(question) for question in questions}
        grades = {question: grade for question, grade in quick.items() if grade}
        rest = [question for question in quick if question not in grades]
        if not rest or importlib.util.find_spec("math_verify") is None:
            return grades | dict.fromkeys(rest, Grade(None, NO_LIBRARY))
        jobs = [Job(partial(lenient.grade, question), self.seconds) for question in rest]
        self.progress.start("Grading", len(jobs))
        workers = min(self.workers, 1 + len(jobs) // ANSWERS_FOR_A_WORKER)
        results = run_isolated(jobs, workers, grading.load_library, partial(self.progress.advance, 1))
        for question, result in zip(rest, results, strict=True):
            if isinstance(result, Lost):
                grades[question] = Grade(None, f"our grader {'ran out of time' if result.timed_out else 'crashed'}")
            else:
                grades[question] = replace(result, doubt=result.doubt or _other_versions())
        return grades
