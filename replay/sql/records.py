"""Predictions as objects, one for each question or for each rollout.

No standard names their fields, so we know the usual names, in any case and with any separator.
Such a file is often the gold's own entries with one field added. So where two fields could be the
prediction, the user must choose: grading the gold against itself would score 100.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from replay.errors import InputError
from replay.sql import completions, query_lines
from replay.sql.gold import required_text, text_or_none
from replay.sql.predictions import Logged, Prediction, System, bare_query, unpack
from replay.store.files import plain_name
from replay.wording import brief, count, join_truncated

Record = dict[str, Any]

_CANDIDATES = "predicted_sqls"
_COMPLETION = "completion"
_PREDICTED = (
    _CANDIDATES,
    "predicted_sql",
    "pred_sql",
    "predict_sql",
    "generated_sql",
    "prediction",
    "predicted",
    "pred",
)
_EITHER = ("sql", "query")
"""These name a gold as often as a prediction."""
_GOLD = ("ground_truth_sql", "groundtruth_sqls", "gold_sql", "gt_sql", "gold")
_ID = "question_id"
_KEYS = (_ID, "sample_id", "qid", "id", "idx", "index")
_ROLLOUT_KEYS = (_ID, "sample_id")
"""In a trainer's log, the others may as well number the rollouts."""
_PROMPT = ("prompt", "messages")
_ADVANTAGE = ("advantage", "advantages")
_REWARD = ("reward_fn", "total_reward", "reward")
"""FINER-SQL's function, after which TRL names the column, and then the usual names of a total."""
_NEVER_THE_PREDICTION = (*_GOLD, *_PROMPT, _COMPLETION, "full_completions", "question", "evidence")
_NAMED_AS_GOLD = re.compile(r"gold|truth|^gt|reference|target|label")
_NAMES_SHOWN = 12
MAX_LOGGED = 1e15
"""Far beyond any step or reward. It keeps out NaN and infinity, and their sums finite."""


@dataclass(frozen=True)
class _Fields:
    """The file's own name for each thing that we read, or None if it has none."""

    sql: str
    key: str | None
    db_id: str | None
    question: str | None
    prompt: str | None
    completion: str | None
    gold: str | None
    step: str | None
    reward: str | None


def has_query_field(record: Record, sql_fields: Sequence[str]) -> bool:
    """Whether an object is one prediction, and not a table of them by key."""
    fields = _among(record, (*sql_fields, *_PREDICTED, *_EITHER, _COMPLETION))
    return any(not isinstance(record[field], dict) for field in fields)


def read(
    entries: Sequence[tuple[str, Record]], name: str, sql_fields: Sequence[str], keys: Sequence[str] | None = None
) -> System:
    """The objects of a file, each after its place there. `keys` are those that it files them under."""
    records = [record for _, record in entries]
    names = list(dict.fromkeys(field for record in records for field in record))
    is_log = bool(_among(names, _ADVANTAGE))
    sql_field = _chosen_field(names, sql_fields, name) if sql_fields else _usual_field(names, records, name)
    fields = _Fields(
        sql=sql_field,
        key=_first(names, _ROLLOUT_KEYS if is_log else _KEYS, name),
        db_id=_first(names, ["db_id"], name),
        question=_first(names, ["question"], name),
        prompt=_first(names, _PROMPT, name),
        completion=_first(names, [_COMPLETION], name),
        gold=_first(names, _GOLD, name),
        step=_first(names, ["step", "global_step"], name),
        reward=_first(names, _REWARD, name),
    )
    has_candidates = bool(_among([sql_field], [_CANDIDATES]))
    system = System(name, [], is_sampled=is_log or has_candidates, is_log=is_log, has_agreed_order=has_candidates)
    system.keys_are_ids = fields.key is not None and bool(_among([fields.key], [_ID]))
    system.is_standard = has_candidates
    system.may_be_gold = bool(_among([sql_field], (*_EITHER, _COMPLETION)))
    for place, (where, record) in enumerate(entries):
        answer = _candidates(record, sql_field, where) if has_candidates else _one_query(record, fields, where)
        prediction = _labelled(answer, record, fields)
        if keys and not system.keys_are_ids:
            prediction = replace(prediction, key=keys[place])
        if is_log:
            prediction = replace(prediction, logged=(_logged(record, fields),) * len(prediction.candidates))
        system.predictions.append(prediction)
    _note_inferences(system, fields, names)
    if not sql_fields and (rivals := _fields_with_other_queries(names, records, sql_field)):
        note = f"{sql_field!r} is graded, but there are other queries in {_listed(rivals)}; choose with --sql-field"
        system.infer(note, doubt=f"the queries in {_listed(rivals, ' or ')}")
    return system


def _note_inferences(system: System, fields: _Fields, names: list[str]) -> None:
    unrewarded = sum(logged.reward is None for each in system.predictions for logged in each.logged)
    if fields.reward and unrewarded:
        system.notes.append(f"{count(unrewarded, 'rollout')} with no number for a reward, and left out of the mean")
    if fields.sql == fields.completion:
        note = "each query is taken from its completion: after </think>, and within any answer tags or fence"
        system.infer(note, doubt="another way to take the query from a completion")
    if {"pred", "gold", "res"} <= set(names):
        note = "FINER-SQL's eval_result file collapses white space, which can change a query; grade the predictions"
        system.infer(note, doubt="the queries before their white space was collapsed")


def _plain(field: str) -> str:
    return re.sub(r"[\W_]+", "", field).lower()


def _among(names: Iterable[str], known: Iterable[str]) -> list[str]:
    """The file's names that are spellings of known ones."""
    wanted = set(map(_plain, known))
    return [field for field in names if _plain(field) in wanted]


def _first(names: list[str], known: Sequence[str], file_name: str) -> str | None:
    """The file's spelling of the first known name that it has."""
    for each in known:
        spellings = _among(names, [each])
        if len(spellings) > 1:
            raise InputError(f"{file_name}: has both {_listed(spellings[:2], ' and ')}; keep one spelling")
        if spellings:
            return spellings[0]
    return None


def _listed(names: Sequence[str], separator: str = ", ") -> str:
    return join_truncated((repr(brief(field, limit=30)) for field in names), _NAMES_SHOWN, separator)


def _chosen_field(names: list[str], sql_fields: Sequence[str], file_name: str) -> str:
    for field in sql_fields:
        if field in names:
            return field
    raise InputError(
        f"{file_name}: has no field {_listed(sql_fields, ' or ')}; give --sql-field one of {_listed(names)}"
    )


def _usual_field(names: list[str], records: list[Record], file_name: str) -> str:
    choices = _among(names, [_CANDIDATES]) or _among(names, _PREDICTED)
    if not choices:
        choices = _among(names, _EITHER)
        completion = _first(names, [_COMPLETION], file_name)
        # A completion is a gold in a set for fine-tuning, but never in a log of rollouts.
        if choices or (completion and not _among(names, _ADVANTAGE)):
            others = [field for field in names if field not in choices]
            choices += [field for field in others if _may_hold_the_prediction(field, records)]
        if completion and not (choices and all(_repeats(record, choices[0], completion) for record in records)):
            choices.append(completion)
    if not choices:
        raise InputError(f"{file_name}: no field is known to hold the query; give --sql-field one of {_listed(names)}")
    if len(choices) > 1:
        raise InputError(f"{file_name}: the prediction could be {_listed(choices, ' or ')}; choose with --sql-field")
    return choices[0]


def _texts_in(value: Any) -> Iterator[str]:
    """Every string of a value, however deep it lies."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(member)


def _may_hold_the_prediction(field: str, records: list[Record]) -> bool:
    """Whether a query stands anywhere in a field or, if it is a conversation, in a reply that ends it."""
    values = [record.get(field) for record in records]
    if _among([field], _PROMPT):
        values = [completions.text_of(value[-1:], "assistant") for value in values if isinstance(value, list)]
    elif _among([field], _NEVER_THE_PREDICTION):
        return False
    return any(map(query_lines.mentions_a_query, _texts_in(values)))


def _fields_with_other_queries(names: list[str], records: list[Record], sql_field: str) -> list[str]:
    """A pipeline may keep a draft under a usual name, and its final query under one of its own."""
    known = _among(names, (sql_field, *_EITHER, *_NEVER_THE_PREDICTION))
    others = [field for field in names if field not in known and not _NAMED_AS_GOLD.search(_plain(field))]
    return [field for field in others if any(_is_another_query(record, field, sql_field) for record in records)]


def _is_another_query(record: Record, field: str, sql_field: str) -> bool:
    text = record.get(field)
    if not isinstance(text, str) or not query_lines.is_surely_a_query(text):
        return False
    graded = text_or_none(record.get(sql_field))
    return graded is None or bare_query(completions.query_in(text)) != bare_query(completions.query_in(graded))


def _repeats(record: Record, field: str, completion: str) -> bool:
    """Whether a field only repeats a part of the completion, and so is no gold."""
    whole = completions.text_of(record.get(completion), "assistant") or ""
    return (text_or_none(record.get(field)) or "").strip() in whole


def _required(record: Record, field: str, where: str, remedy: str) -> Any:
    if field not in record:
        raise InputError(f"{where} has no {brief(field)!r}; {remedy}")
    return record[field]


def _one_query(record: Record, fields: _Fields, where: str) -> Prediction:
    value = _required(record, fields.sql, where, "write null for a missing answer")
    completion = completions.text_of(record.get(fields.completion or ""), "assistant")
    if fields.sql == fields.completion:
        prediction = Prediction(where, candidates=(completions.query_in(completion) if completion else None,))
    else:
        prediction = unpack(value, where)
    return replace(prediction, completions=(completion or "",)) if fields.completion else prediction


def _candidates(record: Record, field: str, where: str) -> Prediction:
    """An entry of FINER-SQL's predicted_sqls.json."""
    candidates = record.get(field)
    if not isinstance(candidates, list):
        raise InputError(f"{where}.{field} is {brief(repr(candidates), limit=40)}, expected a list; check the file")
    outputs = record.get("full_completions")
    if not isinstance(outputs, list) or len(outputs) != len(candidates):
        outputs = []
    queries = tuple(map(text_or_none, candidates)) or (None,)
    return Prediction(where, candidates=queries, completions=tuple(map(str, outputs)))


def _labelled(prediction: Prediction, record: Record, fields: _Fields) -> Prediction:
    """The prediction with all that the object says of its question."""
    where = prediction.where
    db_id = prediction.db_id
    if fields.db_id and record.get(fields.db_id) is not None:
        db_id = plain_name(required_text(record, fields.db_id, where).strip(), f"{where}.{fields.db_id}")
        if prediction.db_id not in (None, db_id):
            raise InputError(f"{where} names both {db_id!r} and {brief(prediction.db_id)!r} as its database; keep one")
    gold = record.get(fields.gold or "")
    if isinstance(gold, list) and gold:
        gold = gold[0]  # FINER-SQL compares only the first.
    return replace(
        prediction,
        db_id=db_id,
        key=_key(record, fields.key, where) if fields.key else None,
        question=text_or_none(record.get(fields.question or "")),
        prompt=completions.text_of(record.get(fields.prompt or ""), "user"),
        gold=text_or_none(gold),
    )


def _key(record: Record, field: str, where: str) -> str:
    value = _required(record, field, where, "give one to every entry")
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # A data frame makes floats of a column that once had a gap.
    if type(value) not in (int, str) or not str(value).strip():
        raise InputError(
            f"{where}.{field} is {brief(repr(value), limit=40)}; give every entry a whole number or a name"
        )
    return str(value).strip()


def _logged(record: Record, fields: _Fields) -> Logged:
    step = _number(record.get(fields.step or ""))
    is_whole = step is not None and step.is_integer()
    return Logged(int(step or 0) if is_whole else None, _number(record.get(fields.reward or "")))


def _number(value: Any) -> float | None:
    """A number, even if it was written as text. TRL logs NaN where a reward function gave None."""
    if type(value) not in (int, float, str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if abs(number) < MAX_LOGGED else None
