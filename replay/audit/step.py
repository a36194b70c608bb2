"""A training step as its publisher describes it: the only thing that the audit knows of any publisher.

A step is a plan, the weights that it starts from, and evidence of what the trainer made of them. Any part may be
missing or withheld. It is then an `Attempt` that says why, so that only the checks which need it are skipped.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Generic, TypeVar

from replay.checkpoints.sources import CheckpointSource
from replay.errors import MissingFieldError
from replay.findings import Attempt, Findings
from replay.report import Check, Report
from replay.store.store import Store
from replay.training.losses.dual_clip import DualClipLoss
from replay.training.optimizers.capped import CappedStep
from replay.training.plan import Plan

T = TypeVar("T")
Evidence = TypeVar("Evidence", covariant=True)


@dataclass(frozen=True)
class Stated(Generic[T]):
    """A value that the publisher gives, or should have, and the file and field that it stands in."""

    value: T | None
    origin: str

    def require(self) -> T:
        if self.value is None:
            raise MissingFieldError(f"{self.origin} is missing")
        return self.value

    def or_else(self, default: T) -> T:
        return default if self.value is None else self.value

    def expect(self, found: Findings, expected: T, tolerance: float = 0.0) -> None:
        """Note a failure if it differs, and a gap if it is missing."""
        with found.allow_missing():
            found.equal(self.origin, expected, self.require(), tolerance)

    def expect_if_stated(self, found: Findings, expected: T, tolerance: float = 0.0) -> None:
        """For a value that only repeats another, so that leaving it out hides nothing."""
        if self.value is not None:
            self.expect(found, expected, tolerance)


class Role(StrEnum):
    """What a checkpoint is to a step. The user's flag for a copy of their own has the same name."""

    HEAD = "head"
    CANDIDATE = "candidate"
    REFERENCE = "reference"
    MASTER = "master"
    NEW_MASTER = "new master"


@dataclass(frozen=True)
class Listed:
    """How to get one checkpoint."""

    find: Callable[[], CheckpointSource]
    """Raises SourceError if it cannot be had."""
    excuse: str | None = None
    """Set if the protocol does not promise this checkpoint, so that its absence leaves nothing undecided."""


@dataclass(frozen=True)
class OwnFindings:
    """The results of the checks that only this publisher has: hashes, signatures, a gate."""

    checks: Sequence[Check] = ()
    scope: str = ""
    """A sentence to follow the audit's own scope."""
    summary: Sequence[str] = ()
    not_checked: Sequence[str] = ()
    sections: Mapping[str, Any] = field(default_factory=dict)
    assumption: str | None = None
    """What the plan takes on our word or the user's. A replay that rests on it can doubt, but never accuse."""


@dataclass(frozen=True)
class RowFigures:
    logprob_mean: Stated[float]
    k3_mean: Stated[float]
    outside_tokens: Stated[int]
    """Of the sampler's support."""
    logq_mean: Stated[float]
    derail_index: Stated[int]


@dataclass(frozen=True)
class UpdateFigures:
    loss: Stated[float]
    gradient_norm: Stated[float]
    """Before clipping."""
    loss_tokens: Stated[int]
    derailed_rows: Stated[int]
    raw_step_norm: Stated[float] | None
    """Before the overall cap. None where the protocol does not ask for it."""
    changed_weights: Stated[int]
    change_norm: Stated[float]
    weight_norm: Stated[float]
    master_change_norm: Stated[float]


@dataclass(frozen=True)
class Parent:
    """An earlier step that made this one's head."""

    subject: str
    master_digest: Stated[str]


@dataclass(frozen=True)
class MasterClaims:
    """Each digest is of {tensor name: SHA-256 of its bytes}."""

    is_carried: Attempt[bool]
    """False if the step started again from the head's own weights."""
    head_digest: Stated[str]
    input_digest: Stated[str]
    candidate_digest: Stated[str]
    output_digest: Stated[str]
    parents: Attempt[Sequence[Parent]]


@dataclass(frozen=True)
class Rules:
    """The part of a one-update plan that is known even when its batch is not."""

    loss: DualClipLoss
    optimizer: CappedStep
    has_master: bool


@dataclass(frozen=True)
class Outcome:
    """Evidence from a publisher that shows a step's result, and nothing of how it was reached."""

    rules: Attempt[Rules]
    checkpoints: Mapping[Role, Listed]
    candidate_id: Stated[str]
    row_lengths: Attempt[Sequence[int]]
    """For estimates of cost."""
    rows: Attempt[Sequence[RowFigures]]
    update: UpdateFigures
    master: MasterClaims
    withheld_scope: str | None = None
    """Set if the protocol withholds the batch: what is left to check."""


@dataclass(frozen=True)
class PublishedStep(Generic[Evidence]):
    subject: str
    """Such as `turn 214`."""
    key: str
    """Names the step's content."""
    plan: Attempt[Plan]
    evidence: Evidence
    own_findings: Callable[[], OwnFindings]
    store: Store
    with_source: Callable[[Report], Report] = lambda report: report
    """Adds where the files came from. It is called last, since files are fetched only as checks need them."""
