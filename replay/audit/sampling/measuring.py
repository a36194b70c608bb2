"""Texts taken through a model, for their figures."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from replay.audit.authorship import Text
from replay.audit.sampling.figures import Figures
from replay.engine.engine import Engine
from replay.engine.run import require_known_tokens
from replay.models.model import Model
from replay.training.rows import Readout, Row
from replay.training.sampler import Places, Sampler

TOKENS_AT_ONCE = 2**22
"""Their scores are held together, at 36 bytes a token."""


@dataclass(frozen=True)
class Reader:
    """One model, read as one sampler would."""

    engine: Engine
    model: Model
    sampler: Sampler

    def figures(self, texts: Iterable[Text], label: str, known: Mapping[int, Places] | None = None) -> list[Figures]:
        """`known` has, by row, what an earlier pass gave. Only the other texts are run."""
        figures = []
        for chunk in _chunks(texts):
            places = dict(known or {})
            places |= self._places(self.engine, [text for text in chunk if text.row not in places], label)
            first = [Figures.of(text, places[text.row]) for text in chunk]
            in_second = self.engine.in_precision(self.engine.settings.second_precision)
            noise = self._places(in_second, [each.text for each in first if each.may_be_noise], "Measuring the noise")
            for each in first:
                row = each.text.row
                figures.append(each.with_noise(places[row], noise[row]) if row in noise else each)
        return figures

    def _places(self, engine: Engine, texts: Sequence[Text], label: str) -> dict[int, Places]:
        require_known_tokens(self.model, (Row(text.tokens, 0.0, text.origin) for text in texts))
        scores = engine.score(self.model, [text.tokens for text in texts], Readout(sampler=self.sampler), label)
        return {text.row: Places(each.places_K4) for text, each in zip(texts, scores, strict=True)}


def _chunks(texts: Iterable[Text]) -> Iterator[list[Text]]:
    """An empty text shows nothing, and is left out."""
    chunk: list[Text] = []
    tokens = 0
    for text in texts:
        if len(text.tokens.targets):
            chunk.append(text)
            tokens += len(text.tokens.tokens)
        if tokens >= TOKENS_AT_ONCE:
            yield chunk
            chunk, tokens = [], 0
    yield chunk
