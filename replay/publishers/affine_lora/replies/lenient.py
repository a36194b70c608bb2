"""The lenient grader: the last box, compared by math-verify as it stands or after any one rewrite.

We know the rewrites only in outline. So a grade that one of them decides, or might have decided, comes with a doubt.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from replay.publishers import grading

_BOX = "\\boxed{"
_BRACE = re.compile("[{}]")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")
_WRAPPER = re.compile(r"\\(?:text|textbf|mathrm|mbox)\s*\{([^{}]*)\}")
_SEPARATOR = re.compile(r"(?<=\d)(?:,\\!|\{,\})(?=\d{3})")
_LETTER_LIST = re.compile(r"\(?[A-Z]\)?(?:,\(?[A-Z]\)?)+")
_OPTION = re.compile(r"\\textbf\s*\{\s*\(([A-E])\)\s*\}|\\text\s*([A-E])\.")
_OPTION_END = re.compile(r"\\qquad|\$")
_LEADING_SPACE = re.compile(r"^(?:\\[ ,;:!]|\s)+")
_CHOICE = re.compile(r"\(([A-E])\)(.*)|([A-E])", re.DOTALL)
_COLUMN = re.compile(r"\\begin\{([pb]matrix)\}([^&]*)\\end\{\1\}")
_ONE_BOUND = re.compile(r"[a-zA-Z](<|>|\\le(?!q)|\\ge(?!q)|\\neq?)([^<>]+)")
_TWO_BOUNDS = re.compile(r"([^<>]+)<[a-zA-Z]<([^<>]+)")
_INTERVALS = {
    "<": r"(-\infty,{0})",
    ">": r"({0},\infty)",
    r"\le": r"(-\infty,{0}]",
    r"\ge": r"[{0},\infty)",
    r"\ne": r"(-\infty,{0})\cup({0},\infty)",
    r"\neq": r"(-\infty,{0})\cup({0},\infty)",
}
_TIMES_IDENTITY = re.compile(r"(-?\d+)(?:I|\\mathbf\{I\})")
_MATRIX = re.compile(r"\\begin\{pmatrix\}(.*)\\end\{pmatrix\}", re.DOTALL)
_COMMAND = re.compile(r"\\[a-zA-Z]+")
_LIKE_A_REWRITE = re.compile(r"\b[A-E]\b|[<>]|\\[lgn]eq?(?![a-z])|matrix|\\text|\\mbox|\\mathrm")
_REWRITTEN = "one of the grader's rewrites bears on it, and we know those only in outline"


def last_box(text: str) -> str | None:
    """The content of the last box, to its matching brace, escaped or not. None if it is absent, unclosed or blank."""
    start = text.rfind(_BOX) + len(_BOX)
    if start < len(_BOX):
        return None
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[start : brace.start()].strip() or None
    return None


@dataclass(frozen=True, slots=True)
class Question:
    """All that a finished reply's grade depends on."""

    gold: str
    box: str | None
    options: tuple[tuple[str, str], ...] = ()
    """The letters and values of a multiple-choice problem."""
    is_strict: bool = False
    """It meets the first protocol's format, in which a failed comparison is an error and not a wrong answer."""
    has_lone_brace: bool = False
    """An escaped brace in it has no partner, so where its box ends depends on whether such braces count."""

    @classmethod
    def of(cls, gold: str, text: str, problem: str) -> "Question":
        final = text.rpartition("</think>")[2]
        box = last_box(final)
        has_lone_brace = box != ((grading.last_box(final) or "").strip() or None)
        return cls(gold, box, _options(problem), grading.strict_answer(text) is not None, has_lone_brace)


@dataclass(frozen=True, slots=True)
class Grade:
    letter: str | None
    """P, F or E. None if our grader gave no verdict."""
    doubt: str | None = None
    """Why the publisher's grader may honestly give another."""
    is_lenient: bool = False
    """It passes only after a rewrite."""


def without_library(question: Question) -> Grade | None:
    """The grade of a reply with no box, or of one whole number against another. None for any other."""
    if question.has_lone_brace:
        return None
    if question.box is None:
        return Grade("F")
    if _INTEGER.fullmatch(question.gold) and _INTEGER.fullmatch(question.box):
        return Grade("P" if question.gold == question.box else "F")
    return None


def grade(question: Question) -> Grade:
    """With math-verify, and no time limit: run it in a worker."""
    import math_verify

    if not math_verify.parse(f"{_BOX}{question.gold}}}", parsing_timeout=None):
        return Grade("E", "math-verify cannot parse the gold")
    doubt = "where its box ends depends on an escaped brace" if question.has_lone_brace else None
    if question.box is None:
        return Grade("F", doubt)
    try:
        if grading.are_equal(question.gold, question.box, raise_on_error=True):
            return Grade("P", doubt)
    except Exception:  # sympy raises anything.
        doubt = "math-verify fails on it"
        if question.is_strict:
            return Grade("E", doubt)
    rewrites = list(_rewrites(question.gold, question.box, dict(question.options)))
    is_complex = "i" in question.gold and "i" in question.box
    if any(_holds(*pair) for pair in rewrites) or (is_complex and _are_equal_as_complex(question.gold, question.box)):
        return Grade("P", doubt or _REWRITTEN, is_lenient=True)
    # Making text plain is the one rewrite that we know exactly.
    plain_pair = plain(question.gold), plain(question.box)
    is_open = any(pair != plain_pair for pair in rewrites) or _may_be_rewritten(*plain_pair)
    return Grade("F", doubt or (_REWRITTEN if is_open else None))


def _may_be_rewritten(gold: str, box: str) -> bool:
    """Whether it looks like a case for a rewrite, although none of ours applied."""
    is_complex = all("i" in _COMMAND.sub("", side) for side in (gold, box))
    return is_complex or any(_LIKE_A_REWRITE.search(side) for side in (gold, box))


def _holds(gold: str, answer: str) -> bool:
    with suppress(Exception):
        return gold == answer or grading.are_equal(gold, answer, raise_on_error=True)
    return False


def plain(text: str) -> str:
    """Without text wrappers, digit separators or the sizes of fractions."""
    text = _SEPARATOR.sub("", _WRAPPER.sub(r"\1", text))
    return text.replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac").strip()


def _rewrites(gold: str, box: str, options: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Each other pair of a gold and an answer to compare."""
    plain_gold, answer = plain(gold), plain(box)
    if (plain_gold, answer) != (gold.strip(), box):
        yield plain_gold, answer
    letters = [_letter_set(side) for side in (plain_gold, answer)]
    if letters[0] and letters[0] == letters[1]:
        yield letters[0], letters[0]
    if options and (choice := _CHOICE.fullmatch(answer)):
        value = _LEADING_SPACE.sub("", choice[2] or "") or options.get(choice[1] or choice[3])
        if value:
            yield gold, value
    tuples = _as_tuple(gold), _as_tuple(box)
    if tuples != (gold, box):
        yield tuples
    squeezed = "".join(answer.split())
    if bound := _ONE_BOUND.fullmatch(squeezed):
        yield gold, _INTERVALS[bound[1]].format(bound[2])
    elif bounds := _TWO_BOUNDS.fullmatch(squeezed):
        yield gold, f"({bounds[1]},{bounds[2]})"
    multiple, matrix = _TIMES_IDENTITY.fullmatch(squeezed), _MATRIX.fullmatch(gold.strip())
    if multiple and matrix:
        size = range(len(_matrix_rows(matrix[1])))
        rows = (" & ".join(multiple[1] if row == column else "0" for column in size) for row in size)
        yield gold, "\\begin{pmatrix}" + " \\\\ ".join(rows) + "\\end{pmatrix}"


def _letter_set(text: str) -> str | None:
    squeezed = "".join(text.split())
    return ",".join(sorted(set(re.findall("[A-Z]", squeezed)))) if _LETTER_LIST.fullmatch(squeezed) else None


def _options(problem: str) -> tuple[tuple[str, str], ...]:
    marks = list(_OPTION.finditer(problem))
    options = []
    for mark, following in zip(marks, [*marks[1:], None], strict=False):
        text = _OPTION_END.split(problem[mark.end() : following.start() if following else None])[0]
        options.append((mark[1] or mark[2], _LEADING_SPACE.sub("", text).strip()))
    return tuple(options)


def _matrix_rows(body: str) -> list[str]:
    return [row.strip() for row in body.split("\\\\") if row.strip()]


def _as_tuple(text: str) -> str:
    column = _COLUMN.fullmatch(text.strip())
    return f"({', '.join(_matrix_rows(column[2]))})" if column else text


def _are_equal_as_complex(gold: str, box: str) -> bool:
    import sympy
    from latex2sympy2_extended import latex2sympy

    with suppress(Exception):
        sides = [latex2sympy(plain(side)) for side in (gold, box)]
        sides = [side.subs({each: sympy.I for each in side.free_symbols if each.name == "i"}) for side in sides]
        return bool(sympy.simplify(sympy.expand(sides[0] - sides[1])) == 0)
    return False
