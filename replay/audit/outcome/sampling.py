"""Whether the head sampled a step's batch, read from the pass that replays the step. It is only ever advice."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from replay.audit.authorship import Claim
from replay.audit.sampling.report import describe
from replay.audit.sampling.tested import Tested
from replay.audit.step import Outcome, OwnFindings, PublishedStep
from replay.errors import InputError, SourceError
from replay.findings import Attempt
from replay.training.sampler import Places, Sampler
from replay.trust import CannotRunError, as_advice

if TYPE_CHECKING:
    from replay.audit.outcome.replayed import Replayed


class BatchSampling:
    """An outcome's authorship has one claim with one corpus, whose rows are the plan's."""

    def __init__(self, step: PublishedStep[Outcome]) -> None:
        self._authorship = step.authorship() if step.authorship else None

    @property
    def sampler(self) -> Sampler | None:
        """What the replay's first pass must read."""
        corpora = self._authorship.claims[0].corpora.or_none() if self._authorship else None
        return corpora[0].sampler if corpora else None

    def describe(self, replayed: "Attempt[Replayed]", seed: int) -> OwnFindings:
        if self._authorship is None:
            return OwnFindings()
        described = describe(self._authorship, partial(_test, replayed), seed)
        return replace(described, checks=as_advice(described.checks))


def _test(replayed: "Attempt[Replayed]", claim: Claim) -> Sequence[Tested]:
    """Advice must not cost the user a finished replay."""
    replay = replayed()
    try:
        return _read_from(replay, claim)
    except (InputError, SourceError) as error:
        raise CannotRunError(str(error)) from None


def _read_from(replay: "Replayed", claim: Claim) -> Sequence[Tested]:
    """The replay stops at a derail's cut, so a row that has one is run again, whole."""
    from replay.audit.sampling.measuring import Reader

    (corpus,) = claim.corpora()
    scored = replay.replays.scored()
    texts = list(corpus.read(scored.rows))
    known = {
        text.row: Places(scores.places_K4[: len(text.tokens.targets)])
        for text, scores in zip(texts, scored.scores, strict=True)
        if len(scores.places_K4) >= len(text.tokens.targets)
    }
    reader = Reader(replay.replays.engines[0], replay.model, corpus.sampler)
    return [Tested(claim, corpus, reader.figures(texts, "Reading the rollouts that were cut", known))]
