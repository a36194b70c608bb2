"""One system's answers, whatever file they came in. `layouts` reads them, and `pairing` finds their questions."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from replay.errors import InputError
from replay.sql.gold import Question

SEPARATOR = "\t----- bird -----\t"
"""Between the SQL and the database id of a packed string, which is how BIRD stores a prediction."""


class Logged(NamedTuple):
    """What a trainer's log says of one rollout, beside its text."""

    step: int | None
    reward: float | None


@dataclass(frozen=True)
class Prediction:
    """One system's answer to one question."""

    where: str
    """The file and the entry, for messages."""
    candidates: tuple[str | None, ...]
    """At least one query. None stands for a value that is not text."""
    db_id: str | None = None
    key: str | None = None
    question: str | None = None
    prompt: str | None = None
    """Longer text that holds the question."""
    completions: tuple[str, ...] = ()
    """The model's whole output for each candidate, if the file has them all."""
    gold: str | None = None
    logged: tuple[Logged, ...] = ()
    """For each candidate, if the file is a trainer's log."""


@dataclass
class System:
    """The predictions of one file. `pairing.align` puts them in the order of the questions."""

    name: str
    predictions: list[Prediction]
    is_sampled: bool = False
    """It has many candidates for each question, and they vote."""
    is_log: bool = False
    """It is a trainer's log of rollouts, in which a question comes once for each."""
    keys_are_ids: bool = False
    """The file calls its keys question ids. Other keys may be ids or positions."""
    has_agreed_order: bool = True
    """Files of its layout follow the gold's order. Objects may have been written as workers finished."""
    is_standard: bool = False
    """BIRD's or FINER-SQL's own evaluator reads its layout, so we know how its author graded it."""
    may_be_gold: bool = False
    """A gold file could have the same layout, with its golds where these queries stand."""
    notes: list[str] = field(default_factory=list)
    """Oddities, which become warnings."""
    doubt: str | None = None
    """What we inferred in reading it, and its author's evaluator may have done in another way."""
    positions: list[int] = field(default_factory=list)
    """Once it is aligned, the place in the gold of each prediction's question."""

    def infer(self, note: str, doubt: str = "other pairs of predictions and questions") -> None:
        """Warn of an inference, and keep it from grounding an accusation."""
        self.notes.append(note)
        self.doubt = self.doubt or doubt


def unpack(value: Any, where: str) -> Prediction:
    """A packed string, bare SQL, or a value that is not text."""
    if not isinstance(value, str):
        return Prediction(where, candidates=(None,))
    sql, *rest = value.split(SEPARATOR)
    has_lost_its_tabs = not rest and SEPARATOR.strip() in value
    if len(rest) > 1 or has_lost_its_tabs:
        raise InputError(f"{where} has a damaged or repeated separator; write SQL, {SEPARATOR!r} and the database id")
    return Prediction(where, candidates=(sql,), db_id=rest[0].strip() if rest else None)


def bare_query(text: str) -> str:
    """A query as it is compared with another, without its spacing, last semicolon and database id."""
    return " ".join(text.partition(SEPARATOR)[0].split()).rstrip("; ")


def own_gold(system: System) -> list[Question]:
    """The questions as the file declares them itself."""
    if any(each.gold is None or each.db_id is None for each in system.predictions):
        raise InputError(
            f"--gold is missing, and {system.name} lacks a ground_truth_sql and db_id for each entry; "
            "give dev.json or dev_gold.sql"
        )
    questions = [
        Question(db_id=str(each.db_id), sql=str(each.gold), id=each.key, text=each.question)
        for each in system.predictions
    ]
    return list(dict.fromkeys(questions)) if system.is_log else questions
