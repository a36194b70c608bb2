"""Texts taken through a model, for their figures."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from replay.audit.authorship import Text
from replay.audit.sampling.figures import NOISY_SWAYED_SHARE, Figures, Following, swayed_share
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
            figures += self._with_noise([Figures.of(text, places[text.row]) for text in chunk], places)
        return figures

    def _with_noise(self, figures: list[Figures], places: Mapping[int, Places]) -> list[Figures]:
        """Those that plainly used the uniforms are run again, and if they show a noisy model, all that did not follow.

        If no text follows, the one that comes nearest stands in for them.
        """
        in_second = self.engine.in_precision(self.engine.settings.second_precision)

        def measure(some: Sequence[Figures]) -> dict[Figures, Figures]:
            second = self._places(in_second, [each.text for each in some], "Measuring the noise")
            return {each: each.with_noise(places[each.text.row], second[each.text.row]) for each in some}

        accused = [each for each in figures if each.following is Following.NOT_FOLLOWED]
        suspects = [each for each in accused if each.may_be_noise]
        if not suspects and not any(each.following is Following.FOLLOWED for each in figures):
            suspects = sorted(accused, key=lambda each: each.score or 0)[-1:]
        measured = measure(suspects)
        if swayed_share([*measured.values()]) > NOISY_SWAYED_SHARE:
            measured |= measure([each for each in accused if each not in measured])
            share = swayed_share([*measured.values()])
            measured = {each: with_noise.at_least_swayed(share) for each, with_noise in measured.items()}
        return [measured.get(each, each) for each in figures]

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
