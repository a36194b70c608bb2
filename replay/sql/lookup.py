"""The question that a prediction names: by its id, its text, a prompt that holds the text, or its gold."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from functools import cached_property

from replay.errors import InputError
from replay.sql.gold import Question
from replay.sql.predictions import Prediction
from replay.wording import brief, join_truncated

_WORD = re.compile(r"\w+")


def single_spaced(text: str | None) -> str | None:
    """Text as it is compared, so that wrapping and padding change nothing."""
    return None if text is None else " ".join(text.split())


def _positions_by(labels: Iterable[Hashable]) -> dict[Hashable, list[int]]:
    positions = defaultdict(list)
    for position, label in enumerate(labels):
        if label:
            positions[label].append(position)
    return dict(positions)


class Lookup:
    """The questions of a gold file, by everything that can name one. A question is given by its position."""

    def __init__(self, questions: list[Question], gold_name: str) -> None:
        self.questions = questions
        self.gold_name = gold_name
        self.ids = [None if each.id is None else str(each.id) for each in questions]
        self.texts = [single_spaced(each.text) for each in questions]
        self.has_ids = None not in self.ids
        self._by_id = _positions_by(self.ids)
        self._by_text = _positions_by(self.texts)
        self._by_gold = _positions_by((each.db_id, single_spaced(each.sql)) for each in questions)
        self._by_prompt: dict[str, list[int]] = {}

    def quoted_by(self, prediction: Prediction) -> tuple[list[int], str]:
        """The questions that a prediction quotes, if any, and whether by their "text", a "prompt" or their "gold"."""
        if positions := self._by_text.get(single_spaced(prediction.question)):
            return positions, "text"
        if prediction.prompt and (positions := self._in_prompt(prediction.prompt)):
            return positions, "prompt"
        return self._by_gold.get((prediction.db_id, single_spaced(prediction.gold)), []), "gold"

    def find(self, prediction: Prediction, *, key_is_id: bool) -> tuple[list[int], str]:
        """The prediction's question and what named it. There are several only if the gold repeats one question.

        Raises InputError if it names none, or could be for different ones.
        """
        positions, clue = self._by_id.get(prediction.key, []), "id"
        if not (key_is_id and self.has_ids):
            quoted, quote = self.quoted_by(prediction)
            positions, clue = (quoted, quote) if quoted else (positions, "key")
        if not positions:
            raise InputError(self._why_unknown(prediction))
        return self._settled(positions, prediction), clue

    def _settled(self, positions: list[int], prediction: Prediction) -> list[int]:
        """Of several questions, those that fit all else that the prediction says."""
        text = single_spaced(prediction.question)
        positions = [each for each in positions if self.questions[each].db_id == prediction.db_id] or positions
        positions = [each for each in positions if text and self.texts[each] == text] or positions
        positions = [each for each in positions if prediction.key and self.ids[each] == prediction.key] or positions
        if len({(self.questions[each].db_id, self.questions[each].sql) for each in positions}) > 1:
            named = join_truncated(brief(self.ids[each] or each) for each in positions)
            raise InputError(
                f"{prediction.where} fits {len(positions):,} questions of {self.gold_name} ({named}); "
                "give each entry and each question its own question_id"
            )
        return positions

    def _why_unknown(self, prediction: Prediction) -> str:
        where = prediction.where
        if not self._by_id and not self._by_text:
            return f"{where}: {self.gold_name} has no ids or texts by which to find its question; give --gold dev.json"
        if prediction.key is not None:
            return (
                f"{where}: {brief(prediction.key)!r} is not a question_id of {self.gold_name}; "
                "key it by the gold's ids, or give the gold that it answers"
            )
        return (
            f"{where} quotes no question of {self.gold_name}; give it a question_id, or give the gold that it answers"
        )

    def _in_prompt(self, prompt: str) -> list[int]:
        """The questions whose text stands in a prompt, and not merely within a longer question's."""
        if prompt not in self._by_prompt:
            spaced = single_spaced(prompt) or ""
            likely = [text for word in set(_WORD.findall(spaced)) for text in self._texts_by_rarest_word.get(word, ())]
            held = [text for text in likely if text in spaced]
            whole = [text for text in held if not any(text != other and text in other for other in held)]
            self._by_prompt[prompt] = sorted(position for text in whole for position in self._by_text[text])
        return self._by_prompt[prompt]

    @cached_property
    def _texts_by_rarest_word(self) -> dict[str, list[str]]:
        """So that thousands of long prompts are not each searched for thousands of questions."""
        words = {text: _WORD.findall(text) for text in self.texts if text}
        uses = Counter(word for each in words.values() for word in each)
        texts = defaultdict(list)
        for text, each in words.items():
            if each:
                texts[min(each, key=uses.__getitem__)].append(text)
        return dict(texts)
