"""A training step as its publisher describes it: the only thing that the audit knows of any publisher.

A step is a plan, and evidence of what the trainer made of it: an `Outcome`, which is only the result, a `Trace` of
every stage, or an `Adaptation`, which is an adapter and its fold. Any part may be missing or withheld. It is then an
`Attempt` that says why, so that only the checks which need it are skipped.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Generic, TypeVar

from replay.audit.adaptation import Adaptation
from replay.audit.authorship import Authorship
from replay.bf16 import Array
from replay.checkpoints.sources import CheckpointSource
from replay.checkpoints.tensors import StoredTensor, Tensors
from replay.errors import MissingFieldError
from replay.findings import Attempt, Findings
from replay.models.model import Model
from replay.report import Report
from replay.store.store import Store
from replay.training.advantages import GroupAdvantages
from replay.training.losses.dual_clip import DualClipLoss
from replay.training.optimizers.adamw import AdamW
from replay.training.optimizers.capped import CappedStep
from replay.training.plan import Lora, Plan, Stage, Weights
from replay.training.rows import Readout, Row
from replay.trust import Check, Excuse

T = TypeVar("T")
Evidence = TypeVar("Evidence", bound="AnyEvidence", covariant=True)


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
    excuse: Excuse | None = None
    """Set if the protocol does not promise this checkpoint, so that its absence may leave nothing undecided."""


@dataclass(frozen=True)
class OwnFindings:
    """The results of the checks that only this publisher has: hashes, signatures, a gate."""

    checks: Sequence[Check] = ()
    scope: str = ""
    """A sentence to follow the audit's own scope."""
    summary: Sequence[str] = ()
    leads: bool = False
    """Whether that summary comes before the audit's own."""
    not_checked: Sequence[str] = ()
    sections: Mapping[str, Any] = field(default_factory=dict)
    assumption: str | None = None
    """What the plan takes on our word or the user's. A replay that rests on it can doubt, but never accuse."""
    objective_assumption: str | None = None
    """The same for what moves only the loss and the gradient, and so leaves the log-probs sure."""

    @property
    def is_complete(self) -> bool:
        """Whether no check lacked what it needs."""
        return not any(each.undecided and each.status == "skipped" for each in self.checks)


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


@dataclass(frozen=True, eq=False)
class TracedRow:
    """One rollout as the trainer handled it. Shapes: T columns, of which the first K are its tokens."""

    name: str
    row: Row
    """With the trainer's own advantage."""
    micro_batch: int
    logp_T: Array | None
    slope_T: Array | None
    """Of the update's loss in each log-prob."""
    is_fresh: bool
    """It was sampled from this step's own weights."""


@dataclass(frozen=True)
class TracedMicroBatch:
    name: str
    loss: float
    """Its share of the update's loss."""


@dataclass(frozen=True, eq=False)
class Rewards:
    """One batch of rollouts. Shapes: N rollouts, F reward functions."""

    rewards_NF: Array
    rule: Attempt[GroupAdvantages]
    places: Mapping[int, int]
    """For each traced row that came from it, its place among the N."""


@dataclass(frozen=True)
class TrainerState:
    """The trainables and their optimizer at one moment. A tensor with no moments has had no update."""

    weights: Tensors
    moments: Mapping[str, Sequence[StoredTensor]]
    updates_done: Mapping[str, int]


@dataclass(frozen=True)
class EarlierStep:
    """The step just before, in the same run."""

    subject: str
    gradient: Callable[[], Tensors]
    after: Callable[[], TrainerState]


@dataclass(frozen=True)
class Trace:
    """Evidence from a trainer that shows its own value at every stage, so that each can be judged apart.

    The plan's one stage has the same rows in the same order.
    """

    number: int
    settings: Mapping[str, Any]
    """Every setting and version, for telling two runs apart."""
    rows: Sequence[TracedRow]
    micro_batches: Sequence[TracedMicroBatch]
    rewards: Attempt[Sequence[Rewards]]
    kl: float
    near_misses: Callable[[], Mapping[str, Stage]]
    """Losses that trainers compute by mistake, under what to call each. They only ever explain a fault."""
    roundoff: float
    """Of the number type in which the loss was computed."""
    is_narrow: bool
    """The model's products were taken in less than fp32."""
    readout: Readout
    trainables: Weights | Lora
    model: Attempt[Model]
    model_doubt: str | None
    """Why the trainer may honestly have run another model. Checks that run ours then cannot accuse."""
    reference: Attempt[Model]
    max_gradient_norm: float
    gradient_norm: float | None
    """Before clipping."""
    norm_tolerance: float
    """How far off the trainer's own library may take that norm, as a share of it."""
    gradient: Callable[[], Tensors]
    """After clipping. A tensor that is absent had none."""
    optimizer: Attempt[AdamW]
    used_optimizers: Mapping[str, AdamW]
    """By tensor: the settings that the trainer's optimizer really held."""
    before: Callable[[], TrainerState]
    after: Callable[[], TrainerState]
    earlier: Attempt[EarlierStep]
    expected_updates: int | None
    """How many updates came before this one, if the run was never resumed."""


AnyEvidence = Outcome | Trace | Adaptation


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
    fetched_again: Callable[[], "PublishedStep[Evidence]"] | None = None
    """For a step that came over a network: the same one, from files fetched past any cache."""
    authorship: Callable[[], Authorship] | None = None
    """Which model is said to have sampled its text, where the publisher says."""
