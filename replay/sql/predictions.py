"""Prediction files in four layouts, paired with their questions so that none is ever shifted or dropped."""

from dataclasses import dataclass, field
from typing import Any

from replay.errors import InputError
from replay.sources.site import Fetched
from replay.sql.gold import Question, text_field
from replay.store.files import plain_name
from replay.wording import brief, count

SEPARATOR = "\t----- bird -----\t"


@dataclass(frozen=True)
class Prediction:
    where: str
    candidates: tuple[str | None, ...]
    """None for a value that is not text."""
    db_id: str | None = None
    key: str | None = None
    question: str | None = None
    completions: tuple[str, ...] = ()
    gold: str | None = None


@dataclass
class System:
    name: str
    predictions: list[Prediction]
    is_sampled: bool = False
    """FINER-SQL's predicted_sqls.json, with many candidates for each question."""
    notes: list[str] = field(default_factory=list)
    was_reordered: bool = False


def _packed(value: Any, where: str, key: str | None = None, question: Any = None) -> Prediction:
    question = question if isinstance(question, str) else None
    if not isinstance(value, str):
        return Prediction(where, (None,), None, key, question)
    sql, *rest = value.split(SEPARATOR)
    if len(rest) > 1 or (not rest and SEPARATOR.strip() in value):
        raise InputError(f"{where} has a damaged or repeated separator; write SQL, {SEPARATOR!r} and the database id")
    return Prediction(where, (sql,), rest[0].strip() if rest else None, key, question)


def _sampled(entry: dict[str, Any], where: str) -> Prediction:
    candidates, completions = entry.get("predicted_sqls"), entry.get("full_completions")
    if not isinstance(candidates, list):
        raise InputError(f"{where}.predicted_sqls is {brief(repr(candidates), 40)}, expected a list; check the file")
    has_completions = isinstance(completions, list) and len(completions) == len(candidates)
    return Prediction(
        where,
        tuple(each if isinstance(each, str) else None for each in candidates) or (None,),
        plain_name(text_field(entry, "db_id", where), f"{where}.db_id"),
        str(entry["sample_id"]) if "sample_id" in entry else None,
        entry["question"] if isinstance(entry.get("question"), str) else None,
        tuple(map(str, completions or ())) if has_completions else (),
        entry["ground_truth_sql"] if isinstance(entry.get("ground_truth_sql"), str) else None,
    )


def read_system(file: Fetched) -> System:
    data, name = file.data, file.name
    if isinstance(data, dict) and data:
        system = System(name, [_packed(value, f"{name}: {brief(key)!r}", key) for key, value in data.items()])
    elif isinstance(data, list) and data and all(isinstance(entry, dict) for entry in data):
        system = System(name, [_sampled(entry, f"{name}: [{i}]") for i, entry in enumerate(data)], is_sampled=True)
    elif isinstance(data, list) and data and all(isinstance(entry, list) and len(entry) == 2 for entry in data):
        system = System(name, [_packed(value, f"{name}: [{i}]", None, text) for i, (text, value) in enumerate(data)])
    else:
        raise InputError(f"{name}: not a BIRD or FINER-SQL prediction file; give an object of SQL strings, or a list")
    texts = [sql for each in system.predictions for sql in each.candidates]
    if all(sql is None for sql in texts):
        raise InputError(
            f"{name}: no value in it is text, so there is no SQL to grade; check that it is the right file"
        )
    oddities = {
        "not text, and scored as blank": sum(sql is None for sql in texts),
        "fenced in ```, which the official evaluator does not strip": sum("```" in (sql or "") for sql in texts),
        "with a no-break space, which SQLite does not take for a space": sum("\xa0" in (sql or "") for sql in texts),
        "without the separator, and read whole as SQL": sum(
            p.db_id is None and p.candidates != (None,) for p in system.predictions
        ),
    }
    system.notes += [f"{name}: {count(number, 'prediction')} {what}" for what, number in oddities.items() if number]
    return system


def own_gold(system: System) -> list[Question]:
    if any(each.gold is None for each in system.predictions):
        raise InputError(f"--gold is missing, and {system.name} has no ground_truth_sql; give dev.json or dev_gold.sql")
    return [Question(str(each.db_id), str(each.gold), each.key, each.question) for each in system.predictions]


def _by_label(ours: list[Any], theirs: list[Any]) -> list[int] | None:
    """The order that gives each question its prediction, if both sides carry the same labels."""
    if None in ours or None in theirs or sorted(ours) != sorted(theirs):
        return None
    places: dict[Any, list[int]] = {}
    for place, label in enumerate(ours):
        places.setdefault(label, []).append(place)
    return [places[label].pop(0) for label in theirs]


def _order(system: System, questions: list[Question]) -> list[int]:
    predictions, as_filed = system.predictions, list(range(len(questions)))
    texts = [
        [text and " ".join(text.split()) for text in side]
        for side in ([p.question for p in predictions], [q.text for q in questions])
    ]
    keys, ids = [each.key for each in predictions], [None if each.id is None else str(each.id) for each in questions]
    if order := _by_label(*texts) or _by_label(keys, ids):
        return order
    known = set(filter(None, texts[1]))
    if stray := next((p for p, a, b in zip(predictions, *texts, strict=True) if a != b and a in known), None):
        raise InputError(
            f"{stray.where} is for another question than the gold's at that place; give the same questions"
        )
    if None in keys:
        return as_filed
    if not all(key and key.isdecimal() and len(key) < 18 for key in keys):
        system.notes.append(f"{system.name}: its keys are not numbers, so they are paired in file order")
        return as_filed
    numbers = [int(str(key)) for key in keys]
    is_a_run = max(numbers) - min(numbers) + 1 == len(set(numbers)) == len(numbers)
    if 2 * len(set(keys) & set(ids)) > len(ids) and not (is_a_run and min(numbers) == 0):
        absent = next(each for each in ids if each not in keys)
        raise InputError(f"{system.name}: its keys are question ids, but {absent} is missing; give the same questions")
    if numbers != sorted(numbers) and not is_a_run:
        raise InputError(
            f"{system.name}: its keys are shuffled and are not the gold's ids; put them in the gold's order"
        )
    return sorted(as_filed, key=numbers.__getitem__)


def align(system: System, questions: list[Question], gold_name: str) -> None:
    if len(system.predictions) != len(questions):
        lengths = (
            f"{count(len(system.predictions), 'prediction')}, but {gold_name} has {count(len(questions), 'question')}"
        )
        raise InputError(f"{system.name}: {lengths}; give files of the same questions")
    order = _order(system, questions)
    system.predictions, system.was_reordered = [system.predictions[place] for place in order], order != sorted(order)
    if system.was_reordered:
        system.notes.append(f"{system.name}: shuffled, so paired by key; the official evaluator pairs by file order")
    for prediction, question in zip(system.predictions, questions, strict=True):
        if prediction.db_id not in (None, question.db_id):
            names = f"database {brief(prediction.db_id)!r}, but its gold is on {question.db_id!r}"
            raise InputError(f"{prediction.where} names {names}; check that the files have the same order")


def require_same_keys(first: System, other: System) -> None:
    """Two files that share most keys number their questions alike, so the rest would be shifted."""
    ours, theirs = ([each.key for each in system.predictions] for system in (first, other))
    if (
        None not in ours
        and ours != theirs
        and 2 * len(set(ours) & set(theirs)) > len(ours)
        and first.is_sampled == other.is_sampled
    ):
        place = next(place for place, pair in enumerate(zip(ours, theirs, strict=True)) if pair[0] != pair[1])
        beside = f"{other.predictions[place].where} stands beside key {ours[place]!r} of {first.name}"
        raise InputError(f"{beside}; give files of the same questions")
