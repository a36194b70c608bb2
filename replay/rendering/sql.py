"""The tables and cases of a report's `sql` section, as plain text for the terminal and the page to draw."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from replay.wording import count

Section = dict[str, Any]

TAB_WIDTH = 4


@dataclass(frozen=True)
class Listing:
    """A table with its caption."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    prose: Sequence[str] = ()
    """The columns that may wrap. The others hold figures, which must not."""
    note: str = ""


@dataclass(frozen=True)
class Answer:
    """One system's query for a question, and how it fared."""

    system: str
    reason: str
    remarks: str
    lines: list[str]
    differences: list[Listing]


@dataclass(frozen=True)
class Case:
    """A question with its gold and its answers."""

    label: str
    origin: str
    """Its database and difficulty."""
    question: str
    evidence: str
    gold_lines: list[str]
    answers: list[Answer]


@dataclass(frozen=True)
class SqlView:
    """What the page shows."""

    label: str
    ranked: list[Section]
    ranking: Listing | None
    pairs: Listing | None
    breakdowns: list[Listing]
    shown: list[Case]
    failures: list[Case]


def sql_view(sql: Section | None) -> SqlView | None:
    """None for a report of another kind."""
    if not sql:
        return None
    return SqlView(
        label=sql["label"],
        ranked=_ranked(sql),
        ranking=ranking(sql),
        pairs=pairs(sql),
        breakdowns=list(breakdowns(sql)),
        shown=[case_of(entry) for entry in sql["shown"]],
        failures=[case_of(entry) for entry in sql["failures"]],
    )


def _figure(value: float | None, decimals: int = 2) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def _score_columns(sql: Section) -> list[str]:
    return ["correct", "accuracy", f"{sql['confidence']:.0%} interval", "Soft-F1"]


def _scores(totals: Section) -> list[str]:
    interval = "-".join(_figure(end, 1) for end in totals["interval"] or [None])
    return [f"{totals['correct']:,}", _figure(totals["accuracy"]), interval, _figure(totals["soft_f1"])]


def _ranked(sql: Section) -> list[Section]:
    return sorted(sql.get("systems", ()), key=lambda system: system["rank"])


def _of_subject(title: str, sql: Section) -> str:
    """A table of the first file alone must not be taken for one of all systems, or of the whole set."""
    if "systems" in sql:
        title += f": {sql['label']}"
    return f"{title} (subset)" if sql["subset"] else title


def ranking(sql: Section) -> Listing | None:
    """The systems, best first."""
    systems = _ranked(sql)
    if not systems:
        return None
    questions = count(systems[0]["questions"], "question")
    is_cut = sql["subset"] or any(each["answered"] > each["questions"] for each in systems)
    return Listing(
        f"Systems, on only the {questions} that all answer" if is_cut else f"Systems, on {questions}",
        ["#", "system", *_score_columns(sql), "beats"],
        [[str(each["rank"]), each["label"], *_scores(each), str(len(each["better_than"]))] for each in systems],
        prose=["system"],
        note="Beats: how many others it is significantly better than. Intervals are Wilson's.",
    )


def pairs(sql: Section) -> Listing | None:
    """Every two systems, those with the leader first. The headline has all there is to say of a single pair."""
    tests = sql.get("pairs", ())
    if len(tests) < 2:
        return None
    rows = []
    for test in tests:
        split = f"{test['only_higher']:,}-{test['only_lower']:,}"
        finding = "yes" if test["significant"] else "no"
        rows.append([test["higher"], test["lower"], split, f"{test['p']:.2g}", f"{test['adjusted_p']:.2g}", finding])
    return Listing(
        f"Pairs: {sum(test['significant'] for test in tests):,} of {len(tests):,} differ significantly",
        ["higher", "lower", "won-lost", "p", "Holm's p", "significant"],
        rows,
        prose=["higher", "lower"],
        note=(
            "Exact sign tests on the questions that only one of the two gets right. "
            f"Holm's p allows for testing every pair, and is significant below {sql['significance']:g}."
        ),
    )


def breakdowns(sql: Section) -> Iterator[Listing]:
    """The first file's score by difficulty, and by training step."""
    if sql["by_difficulty"]:
        rows = [[each["difficulty"], f"{each['questions']:,}", *_scores(each)] for each in sql["by_difficulty"]]
        columns = ["difficulty", "questions", *_score_columns(sql)]
        yield Listing(_of_subject("By difficulty", sql), columns, rows, prose=["difficulty"])
    if steps := sql.get("rollouts", {}).get("by_step"):
        rows = []
        for each in steps:
            counts = [str(each["step"]), f"{each['rollouts']:,}", f"{each['correct']:,}"]
            rows.append([*counts, _figure(each["accuracy"]), _figure(each["logged_reward"], 3)])
        yield Listing(_of_subject("By step", sql), ["step", "rollouts", "correct", "accuracy", "logged reward"], rows)


def questions(sql: Section, *, only_failed: bool) -> Listing:
    """A line for each question of the first file."""
    rows = []
    for each in sql["questions"]:
        if not only_failed or each["reason"] != "correct":
            rows.append([str(each["id"]), each["reason"], "; ".join(filter(None, [each["detail"], *each["flags"]]))])
    return Listing(
        _of_subject("Failed questions" if only_failed else "Questions", sql),
        ["id", "result", "detail"],
        rows,
        prose=["detail"],
        note="--show ID gives a question, its gold, the prediction and the rows that differ.",
    )


def case_of(entry: Section) -> Case:
    """An entry of `failures` or `shown`."""
    return Case(
        label=str(entry["id"]),
        origin=", ".join(filter(None, [entry["db_id"], entry["difficulty"]])),
        question=" ".join((entry["question"] or "").split()),
        evidence=" ".join((entry["evidence"] or "").split()),
        gold_lines=_lines(entry["gold"]),
        answers=[_answer(answer) for answer in entry["answers"]],
    )


def _lines(sql: str) -> list[str]:
    return sql.strip(" \t\r\n").replace("\r\n", "\n").expandtabs(TAB_WIDTH).split("\n")


def _answer(answer: Section) -> Answer:
    remarks = [answer["detail"], *answer["flags"]]
    if answer["candidates"] > 1:
        remarks.append(f"{answer['correct_candidates']:,} of its {answer['candidates']:,} candidates correct")
    differences = []
    for side, row in (answer["rows"] or {}).items():
        if row["unmatched"]:
            title = f"Only in the {side}: {row['unmatched']:,} of its {count(row['distinct_rows'], 'row')}"
            is_cut = row["unmatched"] > len(row["first_unmatched"])
            note = f"These are the first {len(row['first_unmatched'])}." if is_cut else ""
            differences.append(Listing(title, row["columns"], row["first_unmatched"], row["columns"], note))
    lines = _lines(answer["sql"]) if answer["sql"].strip() else []
    return Answer(answer["system"], answer["reason"], "; ".join(filter(None, remarks)), lines, differences)
