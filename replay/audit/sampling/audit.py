"""`verify sampling`: one forward pass over a step's text, by each model that is said to have sampled it."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import cast

from replay.audit.adaptation import Adaptation, Route
from replay.audit.adapter.models import Models
from replay.audit.adapter.opening import Opener, download_bytes
from replay.audit.authorship import Author, Authorship, Claim
from replay.audit.disk import Disk, disk_needed, require_disk
from replay.audit.inputs import StepCheckpoints
from replay.audit.options import Options
from replay.audit.sampling.measuring import Reader
from replay.audit.sampling.report import describe
from replay.audit.sampling.tested import Tested
from replay.audit.step import AnyEvidence, Outcome, PublishedStep, Role
from replay.audit.subsets import SEED_BITS, drawn_rows
from replay.engine import machine
from replay.engine.engine import Engine
from replay.errors import HashMismatchError, InputError, SourceError
from replay.folding.adapter import InvalidFoldError
from replay.models.model import Model
from replay.progress import Progress
from replay.report import Report
from replay.trust import CannotRunError


def audit_sampling(step: PublishedStep[AnyEvidence], options: Options, progress: Progress) -> Report:
    """With `options.sample`, so many texts of each corpus."""
    assert step.authorship is not None
    authorship = step.authorship()
    machine.prototype(options.settings)  # Refuses a missing GPU before anything is downloaded.
    seed = secrets.randbits(SEED_BITS) if options.seed is None else options.seed
    engine = Engine(options.settings, step.store, progress)
    with ExitStack() as stack:
        authors = _Authors(step, authorship, options, engine, stack)

        def test(claim: Claim) -> Sequence[Tested]:
            corpora = claim.corpora()
            tested = []
            with authors.model(claim.author) as model:
                for corpus in corpora:
                    texts = corpus.read(drawn_rows(corpus.size, options.sample, seed))
                    figures = Reader(engine, model, corpus.sampler).figures(texts, f"Reading {corpus.name}")
                    tested.append(Tested(claim, corpus, figures))
            return tested

        described = describe(authorship, test, seed)
    sections = {**described.sections, "environment": machine.describe(options.settings)}
    report = Report(
        subject=f"sampling of {step.subject}",
        scope=described.scope,
        checks=tuple(described.checks),
        summary=tuple(described.summary),
        not_checked=tuple(described.not_checked),
        sections=sections | {"inputs": authors.inputs},
    )
    return step.with_source(report)


class _Authors:
    """The models, each fetched and hashed only once some text needs it."""

    def __init__(
        self,
        step: PublishedStep[AnyEvidence],
        authorship: Authorship,
        options: Options,
        engine: Engine,
        stack: ExitStack,
    ) -> None:
        self._step = step
        self._training = authorship.training
        self._options = options
        self._stack = stack
        self._engine = engine
        self._opener = Opener(stack, engine.progress)
        self.inputs: dict[str, str] = {}
        """The id of each set of weights that was run."""

    @contextmanager
    def model(self, author: Author) -> Iterator[Model]:
        """Raises CannotRunError if it cannot be had."""
        if isinstance(self._step.evidence, Outcome):
            yield self._published_head(cast(PublishedStep[Outcome], self._step))
        elif author is Author.HEAD:
            yield self._folded_head()
        else:
            with self._adapted_head(cast(Adaptation, self._step.evidence)) as model:
                yield model

    def _published_head(self, step: PublishedStep[Outcome]) -> Model:
        checkpoints = StepCheckpoints(step, self._options, self._engine.progress, self._stack)
        no_backward_pass = Options("weights", settings=self._options.settings)
        require_disk(disk_needed(step.evidence, checkpoints, [Role.HEAD], no_backward_pass), self._step.store)
        head = checkpoints.get(Role.HEAD)
        self.inputs[Role.HEAD.value] = head.id
        return Model.of(head)

    @cached_property
    def _models(self) -> Models:
        assert self._training is not None
        return Models(self._training, self._opener, self._options.settings.cpu_threads, self._stack)

    def _folded_head(self) -> Model:
        assert self._training is not None
        wanted = self._training.head()
        if Role.HEAD.value not in self.inputs:
            weights = wanted.weights
            sources = [weights.master, *weights.adapters] if isinstance(weights, Route) else [weights]
            require_disk(Disk(download_bytes(sources)), self._step.store)
        head = self._models.head()
        self.inputs[Role.HEAD.value] = wanted.head.id
        return head

    @contextmanager
    def _adapted_head(self, evidence: Adaptation) -> Iterator[Model]:
        assert self._training is not None and evidence.adapter is not None
        source = evidence.adapter.source()
        if lack := self._training.route.error:
            raise CannotRunError(f"the adapter is folded into the head's fp32 master, and {lack}; give --master")
        try:
            adapter = self._opener.low_rank(source)
        except (HashMismatchError, SourceError, InputError, InvalidFoldError) as error:
            raise CannotRunError(f"the adapter cannot be read: {error}") from None
        self.inputs["adapter"] = self._opener.checked(source).id
        with self._models.candidate(adapter, self._engine) as model:
            yield model
