"""Prediction files, paired with their questions so that none is ever shifted or dropped.

A file holds one system's answers, in one of five layouts:

- BIRD's object of packed strings, each of which is SQL, `SEPARATOR` and a database id;
- the same object with bare SQL;
- FINER-SQL's list of [question, packed string];
- FINER-SQL's predicted_sqls.json, a list of objects with many candidates each;
- plain text, one query a line (`query_lines`).

The official evaluator pairs by file order alone. We use question texts and keys where the files
have them, and refuse to guess when these contradict the order.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from replay import jsontext
from replay.errors import InputError
from replay.sql import query_lines
from replay.sql.gold import Question, required_db_id, text_or_none
from replay.wording import brief, count

SEPARATOR = "\t----- bird -----\t"
MAX_KEY_DIGITS = 17
"""A longer key is taken for a name, not for a question's number."""

Labels = Sequence[str | None]
"""A key, an id or a text for each question, or None where the file gives none."""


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
    completions: tuple[str, ...] = ()
    """The model's whole output for each candidate, if the file has them all."""
    gold: str | None = None


@dataclass
class System:
    """The predictions of one file. `align` puts them in the order of the questions."""

    name: str
    predictions: list[Prediction]
    is_sampled: bool = False
    """FINER-SQL's predicted_sqls.json, with many candidates for each question."""
    notes: list[str] = field(default_factory=list)
    """Oddities, which become warnings."""
    is_pairing_inferred: bool = False
    """Another evaluator could pair this file with the questions in another way."""
    is_plain_text: bool = False


def read_system(raw: bytes, name: str, questions: list[Question] | None) -> System:
    """A prediction file in any of the five layouts, in the file's own order. Only plain text needs the questions."""
    try:
        data = jsontext.parse(raw, name, jsontext.MAX_BATCH_BYTES)
    except InputError:
        text = jsontext.decode_text(raw, name, jsontext.MAX_BATCH_BYTES)
        if query_lines.is_meant_as_json(text):
            raise
        system = _from_lines(text, name, questions)
    else:
        system = _parse_layout(data, name)
    candidates = [sql for prediction in system.predictions for sql in prediction.candidates]
    texts = [sql for sql in candidates if sql is not None]
    if not texts:
        raise InputError(
            f"{name}: no value in it is text, so there is no SQL to grade; check that it is the right file"
        )
    bare = sum(each.db_id is None and each.candidates != (None,) for each in system.predictions)
    oddities = {
        "not text, and scored as blank": len(candidates) - len(texts),
        "fenced in ```, which the official evaluator does not strip": sum("```" in sql for sql in texts),
        "with a no-break space, which SQLite does not take for a space": sum("\xa0" in sql for sql in texts),
        "without the separator, and read whole as SQL": 0 if system.is_plain_text else bare,
    }
    for oddity, number in oddities.items():
        if number:
            system.notes.append(f"{name}: {count(number, 'prediction')} {oddity}")
    return system


def _from_lines(text: str, name: str, questions: list[Question] | None) -> System:
    if questions is None:
        raise InputError(f"--gold is missing, and {name} holds only queries; give dev.json or dev_gold.sql")
    file = query_lines.read(text, name, questions)
    predictions = []
    for line in file.lines:
        prediction = _unpack(line.text, f"{name}: line {line.number}")
        predictions.append(replace(prediction, db_id=line.db_id) if line.db_id else prediction)
    return System(name, predictions, notes=file.notes, is_pairing_inferred=file.has_guessed, is_plain_text=True)


def _parse_layout(data: Any, name: str) -> System:
    if isinstance(data, dict) and data:
        predictions = [_unpack(value, f"{name}: {brief(key)!r}", key=key) for key, value in data.items()]
        return System(name, predictions)
    if isinstance(data, list) and data:
        if all(isinstance(entry, dict) for entry in data):
            predictions = [_sampled(entry, f"{name}: [{index}]") for index, entry in enumerate(data)]
            return System(name, predictions, is_sampled=True)
        if all(isinstance(entry, list) and len(entry) == 2 for entry in data):
            predictions = [
                _unpack(value, f"{name}: [{index}]", question=text_or_none(question))
                for index, (question, value) in enumerate(data)
            ]
            return System(name, predictions)
    raise InputError(f"{name}: not a BIRD or FINER-SQL prediction file; give an object of SQL strings, or a list")


def _unpack(value: Any, where: str, *, key: str | None = None, question: str | None = None) -> Prediction:
    """A packed string, bare SQL, or a value that is not text."""
    if not isinstance(value, str):
        return Prediction(where, candidates=(None,), key=key, question=question)
    sql, *rest = value.split(SEPARATOR)
    has_lost_its_tabs = not rest and SEPARATOR.strip() in value
    if len(rest) > 1 or has_lost_its_tabs:
        raise InputError(f"{where} has a damaged or repeated separator; write SQL, {SEPARATOR!r} and the database id")
    db_id = rest[0].strip() if rest else None
    return Prediction(where, candidates=(sql,), db_id=db_id, key=key, question=question)


def _sampled(entry: dict[str, Any], where: str) -> Prediction:
    """An entry of predicted_sqls.json."""
    candidates = entry.get("predicted_sqls")
    if not isinstance(candidates, list):
        shown = brief(repr(candidates), limit=40)
        raise InputError(f"{where}.predicted_sqls is {shown}, expected a list; check the file")
    completions = entry.get("full_completions")
    if not isinstance(completions, list) or len(completions) != len(candidates):
        completions = []
    return Prediction(
        where,
        candidates=tuple(map(text_or_none, candidates)) or (None,),
        db_id=required_db_id(entry, where),
        key=str(entry["sample_id"]) if "sample_id" in entry else None,
        question=text_or_none(entry.get("question")),
        completions=tuple(map(str, completions)),
        gold=text_or_none(entry.get("ground_truth_sql")),
    )


def own_gold(system: System) -> list[Question]:
    """The questions as a predicted_sqls.json declares them itself."""
    if any(each.gold is None for each in system.predictions):
        raise InputError(f"--gold is missing, and {system.name} has no ground_truth_sql; give dev.json or dev_gold.sql")
    return [
        Question(db_id=str(each.db_id), sql=str(each.gold), id=each.key, text=each.question)
        for each in system.predictions
    ]


def align(system: System, questions: list[Question], gold_name: str) -> None:
    """Put the system's predictions in the order of the questions, or raise InputError."""
    if len(system.predictions) != len(questions):
        raise InputError(
            f"{system.name}: {count(len(system.predictions), 'prediction')}, "
            f"but {gold_name} has {count(len(questions), 'question')}; give files of the same questions"
        )
    order = _order(system, questions)
    system.predictions = [system.predictions[index] for index in order]
    if order != sorted(order):
        system.is_pairing_inferred = True
        system.notes.append(f"{system.name}: shuffled, so paired by key; the official evaluator pairs by file order")
    for prediction, question in zip(system.predictions, questions, strict=True):
        if prediction.db_id not in (None, question.db_id):
            raise InputError(
                f"{prediction.where} names database {brief(prediction.db_id)!r}, "
                f"but its gold is on {question.db_id!r}; check that the files have the same order"
            )


def _order(system: System, questions: list[Question]) -> list[int]:
    """For each question, the index of its prediction: by text, by id, or by the keys' own order."""
    texts = [_single_spaced(each.question) for each in system.predictions]
    gold_texts = [_single_spaced(each.text) for each in questions]
    keys = [each.key for each in system.predictions]
    gold_ids = [None if each.id is None else str(each.id) for each in questions]
    order = _order_by_label(texts, gold_texts) or _order_by_label(keys, gold_ids)
    if order:
        return order

    known_texts = {text for text in gold_texts if text}
    for prediction, text, gold_text in zip(system.predictions, texts, gold_texts, strict=True):
        if text != gold_text and text in known_texts:
            raise InputError(
                f"{prediction.where} is for another question than the gold's at that place; give the same questions"
            )
    return _order_by_key_number(system, keys, gold_ids)


def _single_spaced(text: str | None) -> str | None:
    return None if text is None else " ".join(text.split())


def _order_by_label(labels: list[Any], gold_labels: list[Any]) -> list[int] | None:
    """The order that gives each question its prediction, if both sides carry the same labels."""
    if None in labels or None in gold_labels or sorted(labels) != sorted(gold_labels):
        return None
    indices: dict[str, deque[int]] = {}
    for index, label in enumerate(labels):
        indices.setdefault(label, deque()).append(index)
    return [indices[label].popleft() for label in gold_labels]


def _order_by_key_number(system: System, keys: Labels, gold_ids: Labels) -> list[int]:
    """The order for keys that are not the gold's ids, and so can only be positions."""
    file_order = list(range(len(keys)))
    if None in keys:
        return file_order
    if not all(key and key.isdecimal() and len(key) <= MAX_KEY_DIGITS for key in keys):
        system.notes.append(f"{system.name}: its keys are not numbers, so they are paired in file order")
        return file_order

    numbers = [int(str(key)) for key in keys]
    are_consecutive = max(numbers) - min(numbers) + 1 == len(set(numbers)) == len(numbers)
    count_from_zero = are_consecutive and min(numbers) == 0
    if _mostly_shared(keys, gold_ids) and not count_from_zero:
        known_keys = set(keys)
        absent = next(each for each in gold_ids if each not in known_keys)
        raise InputError(f"{system.name}: its keys are question ids, but {absent} is missing; give the same questions")
    if numbers != sorted(numbers) and not are_consecutive:
        raise InputError(
            f"{system.name}: its keys are shuffled and are not the gold's ids; put them in the gold's order"
        )
    return sorted(file_order, key=lambda index: numbers[index])


def _mostly_shared(labels: Labels, other_labels: Labels) -> bool:
    """Whether two lists of one length have more than half of their labels in common."""
    return 2 * len(set(labels) & set(other_labels)) > len(labels)


def require_same_keys(first: System, other: System) -> None:
    """Refuse two aligned systems whose keys show that one is shifted against the other.

    Files that share most keys number their questions alike, so they must share all of them.
    """
    first_keys = [each.key for each in first.predictions]
    other_keys = [each.key for each in other.predictions]
    if None in first_keys or None in other_keys or first.is_sampled != other.is_sampled:
        return
    if not _mostly_shared(first_keys, other_keys):
        return
    for key, prediction in zip(first_keys, other.predictions, strict=True):
        if prediction.key != key:
            raise InputError(
                f"{prediction.where} stands beside key {key!r} of {first.name}; give files of the same questions"
            )
