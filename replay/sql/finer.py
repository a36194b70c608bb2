"""FINER-SQL's reward and votes.

Its sandbox sends rows as JSON objects ("records" here), which its reward loads into a pandas frame
before comparing them. Both steps lose information, so results can match there that BIRD tells
apart. The losses are reproduced on purpose, without pandas.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from replay.sql.metrics import Row

MAX_ROWS = 10_000
"""FINER-SQL's sandbox returns no more rows than this."""
REASONING_THRESHOLD = 100
"""Its format reward wants more characters than this between the think tags."""
VOTE_KEY_LENGTH = 200
"""Its vote tells results apart by this many leading characters."""

# Its total reward: 1 for the format, plus 1 for SQL that runs or 2 for SQL that matches.
BAD_FORMAT_REWARD = 0.0
FAILED_SQL_REWARD = 1.0
WRONG_ROWS_REWARD = 2.0
MATCH_REWARD = 3.0

Record = Mapping[str, Any]
"""A row as a JSON object, from column name to value."""

_INFINITIES = (math.inf, -math.inf)
_NUMBER = re.compile(r"\s*([-+]?\d+(?:\.\d+)?)%?\s*")
"""What its vote takes for a number: 0% is one, and .0 and 0. are not."""


@dataclass(frozen=True)
class AtomicBonus:
    """What a query with the wrong rows earns for sharing atomic operations with the gold.

    The bonus is e J + (1 - e) beta J^g for an overlap J from 0 to 1, so its range does not depend
    on g. The defaults are those that FINER-SQL trains with.
    """

    e: float = 0.05
    beta: float = 0.79

    @property
    def maximum(self) -> float:
        """The bonus at J = 1."""
        return self.e + (1 - self.e) * self.beta


class Answer(NamedTuple):
    """What the reward takes from a completion."""

    sql: str
    well_formed: bool
    """Without this, the completion earns nothing."""


class Ballot(NamedTuple):
    """One candidate's part in a vote."""

    is_ok: bool
    key: str | None
    """The `vote_key` of its rows, or None if it has no row list."""


def extract_answer(completion: str) -> Answer:
    """The SQL that follows the reasoning, and whether the completion has the required format."""
    if "</think>" not in completion:
        return Answer("", well_formed=False)
    sql = completion.rpartition("</think>")[2].strip()
    preamble, _, rest = completion.partition("<think>")
    reasoning, closing_tag, _ = rest.partition("</think>")
    well_formed = (
        completion.count("<think>") == completion.count("</think>") == 1
        and bool(closing_tag)
        and not preamble.strip()
        and len(reasoning.strip()) > REASONING_THRESHOLD
        and bool(sql)
    )
    return Answer(sql, well_formed)


def would_run(sql: str) -> bool:
    """Whether FINER-SQL's sandbox runs this prediction. It answers ok to any other, unseen.

    Its golds are run whatever they start with.
    """
    return sql.strip().lower().startswith(("select", "with", "explain"))


def as_records(columns: Sequence[str], rows: Sequence[Row]) -> list[Record]:
    """Rows as JSON objects. Of two columns with one name, the last survives.

    Raises UnicodeDecodeError for a blob that is not text.
    """
    return [dict(zip(columns, map(_json_value, row), strict=True)) for row in rows]


def _json_value(cell: Any) -> Any:
    if isinstance(cell, bytes):
        return cell.decode()
    if cell in _INFINITIES:
        return None
    return cell


def value_set(records: Sequence[Record]) -> set[Row]:
    """The rows as they come out of the frame. Two results match if these sets are equal."""
    names = dict.fromkeys(name for record in records for name in record)
    columns = [[record.get(name) for record in records] for name in names]
    column_types = [set(map(type, column)) for column in columns]

    # pandas makes floats of a frame of numbers that holds a float,
    # and of a column of numbers that holds a float or a NULL.
    is_numeric_frame = all(types <= {int, float} for types in column_types)
    is_float_frame = is_numeric_frame and any(float in types for types in column_types)
    converted = []
    for column, types in zip(columns, column_types, strict=True):
        is_float_column = types <= {int, float, type(None)} and types != {int}
        converted.append(_frame_cells(column, as_floats=is_float_frame or is_float_column))
    return set(zip(*converted, strict=True))


def _frame_cells(column: list[Any], *, as_floats: bool) -> list[Any]:
    """NULL becomes the empty string, and so does NaN, which alone differs from itself."""
    if as_floats:
        return ["" if cell is None or cell != cell else float(cell) for cell in column]
    return ["" if cell is None or cell != cell else cell for cell in column]


def reward_range(*, well_formed: bool, ran: bool, matches: bool, bonus: AtomicBonus) -> tuple[float, float]:
    """The least and the most that a completion can have earned.

    The memory reward is taken as off, as in both of the authors' training scripts.
    """
    if not well_formed:
        return BAD_FORMAT_REWARD, BAD_FORMAT_REWARD
    if matches:
        return MATCH_REWARD, MATCH_REWARD
    if ran:
        return WRONG_ROWS_REWARD, WRONG_ROWS_REWARD + bonus.maximum
    return FAILED_SQL_REWARD, FAILED_SQL_REWARD


def vote_key(records: Sequence[Record]) -> str:
    """The text by which candidates are grouped. It ignores the order of rows and of columns."""
    rows = set()
    for record in records:
        cells = sorted("" if cell is None else str(cell) for cell in record.values())
        rows.add("|".join(cells))
    return ";".join(sorted(rows))[:VOTE_KEY_LENGTH]


def vote(ballots: Sequence[Ballot], rule: str) -> int | None:
    """The index of the winning candidate, which is the first of the winning group, or None.

    Under "majority" the largest group wins, and the earliest on a tie. Under "vav" a result that
    is blank or all zeros can win only if there is no other, and a tie goes to the greatest key.
    """
    groups: dict[str | None, list[int]] = {}
    for index, (is_ok, key) in enumerate(ballots):
        if is_ok:
            groups.setdefault(key, []).append(index)
    if not groups:
        return None
    if rule == "majority":
        return max(groups.values(), key=len)[0]

    with_row_list = [key for key in groups if key is not None]
    if not with_row_list:
        return None
    informative = [key for key in with_row_list if key.replace(";", "").strip() and not _is_all_zeros(key)]
    winning_key = max(informative or with_row_list, key=lambda key: (len(groups[key]), key))
    return groups[winning_key][0]


def _is_all_zeros(key: str) -> bool:
    """Only the rows that are a single number count, and there must be one."""
    numbers = [float(match[1]) for match in map(_NUMBER.fullmatch, key.split(";")) if match]
    return bool(numbers) and not any(numbers)


def pass_at(k: int, correct: int, candidates: int) -> float:
    """The chance that k candidates drawn without replacement hold a correct one."""
    k = min(k, candidates)
    return 1 - math.comb(candidates - correct, k) / math.comb(candidates, k)
