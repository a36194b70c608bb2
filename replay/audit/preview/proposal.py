"""A batch as its publisher would take it, before it is submitted: all that a preview knows of any publisher."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from replay.audit.adaptation import Training
from replay.audit.preview.rules import Ruling
from replay.audit.step import Role
from replay.checkpoints.sources import CheckpointSource
from replay.findings import Attempt
from replay.report import Report
from replay.store.store import Store
from replay.training.plan import Plan
from replay.training.rows import TokenRow
from replay.trust import Check


@dataclass(frozen=True)
class Kept:
    """What the trim leaves. It always keeps the start of the file."""

    prompts: int
    rollouts: int
    caps: str
    """For messages."""


@dataclass(frozen=True)
class CountedRow:
    """A kept rollout, in tokens."""

    where: str
    prompt_tokens: int
    output_tokens: int
    is_capped: bool
    advantage: float | None
    """None for a row that is imitated."""
    silence: str | None
    """Why it carries no signal, if it does not."""


@dataclass(frozen=True)
class Cost:
    spent: int
    unit: str
    budget: int | None
    updates: int


@dataclass(frozen=True)
class KlSample:
    """Replies to measure a candidate's KL on."""

    replies: Sequence[TokenRow]
    origin: str
    published: float | None = None
    """Set if they are the very replies that the publisher measured it on."""


@dataclass(frozen=True)
class AdapterBars:
    """What an adapter must clear before its score counts. A floor of 0 is off."""

    least_norm: float
    floor: float
    reply_floor: float
    ceiling: float


@dataclass(frozen=True)
class AdapterWork:
    """Training that makes an adapter."""

    training: Training
    bars: Attempt[AdapterBars]
    kl_sample: Attempt[KlSample]


@dataclass(frozen=True)
class StepWork:
    """One update of the model's own weights."""

    plan: Attempt[Plan]
    sources: Attempt[Mapping[Role, CheckpointSource]]
    """The head, with the KL reference and the fp32 master where the step has them."""


@dataclass(frozen=True)
class Terms:
    """What the batch is held against."""

    protocol: str
    name: str
    """Such as `round r000042`."""
    at: str | int | None
    """The round or epoch, unless it is one that is still to come."""
    head: str | None
    recipe: Mapping[str, Any]
    """For the report's section of that name."""


@dataclass(frozen=True)
class Proposal:
    name: str
    sha256: str
    terms: Terms
    rulings: Sequence[Ruling]
    advice: Sequence[Check]
    """What would not refuse the batch, but may sink it later."""
    places: Sequence[str]
    """Of every rollout in the file, in the order in which rows are numbered."""
    prompts: int
    kept: Attempt[Kept]
    rows: Attempt[Sequence[CountedRow]]
    cost: Attempt[Cost]
    work: AdapterWork | StepWork
    training_notes: Callable[[], Sequence[str]]
    """Where our training has to stand in for what is not known yet."""
    published_norm: float | None
    """Of the step that the publisher made of this very file."""
    not_checked: Sequence[str]
    store: Store
    with_source: Callable[[Report], Report]
