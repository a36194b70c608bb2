"""Predictions paired with their questions, so that none is ever shifted or dropped.

The official evaluator pairs by file order alone. We use ids and question texts where the files
have them, and refuse to guess when these contradict the order. A file with fewer entries than the
gold is a subset, and then each entry must name its question.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from replay.errors import InputError
from replay.sql.gold import Question
from replay.sql.lookup import Lookup, single_spaced
from replay.sql.predictions import Prediction, System, bare_query
from replay.wording import brief, count

MAX_KEY_DIGITS = 17
"""A longer key is taken for a name, not for a question's number."""
NEARLY_ALL = 0.9
"""A share that allows for a few corrected golds, or for a few missing answers."""
_KEEP_ONE = "keep one entry for each question, with any candidates as a list under predicted_sqls"

Labels = Sequence[str | None]
"""A key, an id or a text for each question, or None where the file gives none."""


def align(system: System, questions: list[Question], gold_name: str) -> None:
    """Put the system's predictions in the order of the questions and note their positions, or raise InputError."""
    lookup = Lookup(questions, gold_name)
    if system.is_log:
        positions = _find_each(system, lookup)
    elif len(system.predictions) == len(questions):
        positions = _positions_in_whole(system, lookup)
    else:
        positions = _positions_in_subset(system, lookup)
        system.is_standard = False  # Neither evaluator reads a subset.

    by_position: dict[int, list[Prediction]] = {}
    for position, prediction in zip(positions, system.predictions, strict=True):
        _require_same_question(prediction, position, lookup, has_id=system.keys_are_ids and lookup.has_ids)
        by_position.setdefault(position, []).append(prediction)
    system.positions = sorted(by_position)
    system.predictions = [_merged(by_position[position]) for position in system.positions]
    _note_foreign_questions(system, lookup)
    _note_copy_of_gold(system, questions)


def _require_distinct_keys(system: System, lookup: Lookup) -> None:
    """A key may come only as often as the gold has that id."""
    allowed = Counter(lookup.ids)
    seen: Counter[str] = Counter()
    for prediction in system.predictions:
        if prediction.key is None:
            continue
        seen[prediction.key] += 1
        if seen[prediction.key] > max(1, allowed[prediction.key]):
            raise InputError(f"{prediction.where} repeats the id {brief(prediction.key)!r}; {_KEEP_ONE}")


def _require_same_question(prediction: Prediction, position: int, lookup: Lookup, *, has_id: bool) -> None:
    """An id outweighs a prompt, which may quote examples, and a gold, which may since have been corrected."""
    question = lookup.questions[position]
    quoted, quote = lookup.quoted_by(prediction)
    if quoted and position not in quoted and (quote == "text" or not has_id):
        raise InputError(
            f"{prediction.where} is for another question than the gold's at that place; give the same questions"
        )
    if prediction.db_id not in (None, question.db_id):
        raise InputError(
            f"{prediction.where} names database {brief(prediction.db_id)!r}, "
            f"but its gold is on {question.db_id!r}; check that the files have the same order and ids"
        )


def _merged(rollouts: list[Prediction]) -> Prediction:
    """The entries for one question, as the candidates of one prediction."""
    return replace(
        rollouts[0],
        candidates=tuple(sql for each in rollouts for sql in each.candidates),
        completions=tuple(text for each in rollouts for text in each.completions),
        logged=tuple(logged for each in rollouts for logged in each.logged),
    )


def _note_foreign_questions(system: System, lookup: Lookup) -> None:
    """Another split has the same ids. A few questions may be reworded, and any may have its evidence added."""
    if system.is_standard:
        return  # Its author's evaluator pairs by order, whatever the texts.
    stated = [single_spaced(each.question) for each in system.predictions]
    expected = [lookup.texts[position] for position in system.positions]
    are_same = [text in own for own, text in zip(stated, expected, strict=True) if own and text]
    if 2 * sum(are_same) < len(are_same):
        system.infer(f"most of its questions are not those of {lookup.gold_name}; check that it is the right gold")


def _note_copy_of_gold(system: System, questions: list[Question]) -> None:
    pairs = zip(system.predictions, system.positions, strict=True)
    copies = sum(
        [bare_query(sql or "") for sql in prediction.candidates] == [bare_query(questions[position].sql)]
        for prediction, position in pairs
    )
    if copies <= NEARLY_ALL * len(system.positions):
        return
    which = "every prediction" if copies == len(system.positions) else "nearly every prediction"
    note = f"{which} is its gold, word for word; check that it is the right file and --sql-field"
    if system.may_be_gold:
        system.infer(note, doubt="other queries than these copies of the golds")
    else:
        system.notes.append(note)


def _find_each(system: System, lookup: Lookup) -> list[int]:
    """The position of each entry's question, by what the entry says of it."""
    positions = []
    taken: set[int] = set()
    clues = set()
    for prediction in system.predictions:
        fitting, clue = lookup.find(prediction, key_is_id=system.keys_are_ids)
        free = fitting if system.is_log else [position for position in fitting if position not in taken]
        if not free:
            raise InputError(f"{prediction.where} is for the same question as an earlier entry; {_KEEP_ONE}")
        positions.append(free[0])
        taken.add(free[0])
        clues.add(clue)
    if "prompt" in clues:
        system.infer("paired by the question whose text stands in each prompt")
    if "key" in clues and _could_be_positions(system, lookup, positions):
        system.infer(
            f"its keys are taken for the question ids of {lookup.gold_name}, but could also be positions; "
            "if they are, give the gold of just these questions"
        )
    return positions


def _could_be_positions(system: System, lookup: Lookup, positions: list[int]) -> bool:
    """Whether the keys could count through another selection of questions, or name other places in this one."""
    keys = [each.key for each in system.predictions]
    if not all(map(_is_number, keys)):
        return False
    numbers = [int(str(key)) for key in keys]
    first = min(1, *numbers)
    count_from_start = len(set(numbers)) >= NEARLY_ALL * (max(numbers) - first + 1)
    # Each is held to its question's database, so a shift would show where one ends and the next begins.
    names_databases = len({each.db_id for each in system.predictions} - {None}) > 1
    if count_from_start:
        return not names_databases
    return max(numbers) < len(lookup.questions) and numbers != positions


def _positions_in_subset(system: System, lookup: Lookup) -> list[int]:
    _require_distinct_keys(system, lookup)
    held = count(len(system.predictions), "prediction")
    counts = f"{system.name}: {held}, but {lookup.gold_name} has {count(len(lookup.questions), 'question')}"
    if len(system.predictions) > len(lookup.questions):
        raise InputError(f"{counts}; give files of the same questions")
    if not any(each.key or each.question or each.prompt or each.gold for each in system.predictions):
        raise InputError(f"{counts}; write null for a missing answer, or key a subset by question_id")
    try:
        return _find_each(system, lookup)
    except InputError as error:
        raise InputError(f"{counts}, so it is a subset, and {str(error).removeprefix(f'{system.name}: ')}") from None


def _positions_in_whole(system: System, lookup: Lookup) -> list[int]:
    """The position of each prediction's question: by id, by text, or by the keys' own order."""
    keys = [each.key for each in system.predictions]
    texts = [single_spaced(each.question) for each in system.predictions]
    by_text = _match_labels(texts, lookup.texts)
    if by_text is None:
        _require_distinct_keys(system, lookup)
    if system.keys_are_ids and lookup.has_ids:
        positions = _match_labels(keys, lookup.ids) or _find_each(system, lookup)
    elif matched := by_text or _match_labels(keys, lookup.ids):
        positions = matched
    elif not system.has_agreed_order and all(lookup.quoted_by(each)[0] for each in system.predictions):
        positions = _find_each(system, lookup)
    else:
        positions = _positions_by_key_number(system, keys, lookup.ids)
    if positions != sorted(positions):
        system.infer("shuffled, so paired by key; the official evaluator pairs by file order")
    return positions


def _match_labels(labels: list[Any], gold_labels: list[Any]) -> list[int] | None:
    """The position of each label among the gold's, if both sides carry the same ones."""
    if None in labels or None in gold_labels or sorted(labels) != sorted(gold_labels):
        return None
    positions: dict[str, deque[int]] = {}
    for position, label in enumerate(gold_labels):
        positions.setdefault(label, deque()).append(position)
    return [positions[label].popleft() for label in labels]


def _is_number(key: str | None) -> bool:
    return key is not None and key.isdecimal() and len(key) <= MAX_KEY_DIGITS


def _positions_by_key_number(system: System, keys: Labels, gold_ids: Labels) -> list[int]:
    """For keys that are not the gold's ids, and so can only give an order."""
    file_order = list(range(len(keys)))
    if None in keys:
        if not system.has_agreed_order:
            system.infer(
                "its entries have no question_id and no question of the gold's, so they are paired in file order"
            )
        return file_order
    are_numbers = all(map(_is_number, keys))
    numbers = [int(str(key)) for key in keys] if are_numbers else []
    are_consecutive = are_numbers and max(numbers) - min(numbers) + 1 == len(set(numbers)) == len(numbers)
    count_from_zero = are_consecutive and min(numbers) == 0
    if _mostly_shared(keys, gold_ids) and not count_from_zero:
        known_keys = set(keys)
        absent = next(each for each in gold_ids if each not in known_keys)
        raise InputError(f"{system.name}: its keys are question ids, but {absent} is missing; give the same questions")
    if not are_numbers:
        system.infer("its keys are not numbers, so they are paired in file order")
        return file_order
    if numbers == sorted(numbers):
        if not are_consecutive and not system.has_agreed_order:
            system.infer("its ids are not the gold's and have gaps, so they are paired in file order")
        return file_order
    if not are_consecutive:
        raise InputError(
            f"{system.name}: its keys are shuffled and are not the gold's ids; put them in the gold's order"
        )
    first = min(numbers)
    return [number - first for number in numbers]


def _mostly_shared(labels: Labels, other_labels: Labels) -> bool:
    """Whether two lists of one length have more than half of their labels in common."""
    return 2 * len(set(labels) & set(other_labels)) > len(labels)


def require_same_keys(first: System, other: System) -> None:
    """Refuse two aligned systems whose keys show that one is shifted against the other.

    Files of the same questions that share most keys number them alike, so they must share all.
    """
    first_keys = [each.key for each in first.predictions]
    other_keys = [each.key for each in other.predictions]
    if None in first_keys or None in other_keys or first.positions != other.positions:
        return
    if first.is_sampled != other.is_sampled or first.keys_are_ids != other.keys_are_ids:
        return
    if not _mostly_shared(first_keys, other_keys):
        return
    for key, prediction in zip(first_keys, other.predictions, strict=True):
        if prediction.key != key:
            raise InputError(
                f"{prediction.where} stands beside key {key!r} of {first.name}; give files of the same questions"
            )
