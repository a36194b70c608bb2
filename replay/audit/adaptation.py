"""Evidence from a trainer that publishes a LoRA adapter, and then folds it into an fp32 master of its head."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.sources import CheckpointSource
from replay.findings import Attempt
from replay.models.config import Architecture
from replay.store.store import Store
from replay.training.optimizers.adamw import AdamW
from replay.training.plan import Plan
from replay.training.rows import Row, TokenRow
from replay.trust import Check


@dataclass(frozen=True)
class AdamRun:
    """Updates that share one state of the optimizer."""

    adam: AdamW
    updates: int


@dataclass(frozen=True)
class AdapterRecipe:
    """How the adapter should have been trained."""

    seed: int
    rank: int
    alpha: float
    targets: Sequence[str]
    norm_cap: float
    """The largest norm of the whole update. Every B is scaled down to meet it, once, at the end."""
    runs: Sequence[AdamRun]

    @property
    def updates(self) -> int:
        return sum(run.updates for run in self.runs)


@dataclass(frozen=True)
class AdapterClaims:
    """What the trainer says of its adapter. Each figure is given by the place where it stands."""

    checks: Sequence[Check]
    """The publisher's own, of the adapter's side files."""
    norms: Mapping[str, float] = field(default_factory=dict)
    norm_before_cap: float | None = None
    losses: Sequence[float | None] = ()
    """One for each update, as are the next. None stands for what is not a number."""
    gradient_norms: Sequence[float | None] = ()


@dataclass(frozen=True)
class TrainedAdapter:
    source: Attempt[CheckpointSource]
    recipe: Attempt[AdapterRecipe]
    claims: Callable[[Checkpoint], AdapterClaims]
    assumption: str | None
    """Why the trainer may follow other rules than we know. The proofs can then doubt, but never accuse."""


@dataclass(frozen=True)
class Head:
    """A folded head, by the published hash of each file."""

    id: str
    name: str
    files: Mapping[str, str]
    master_files: Mapping[str, str]


@dataclass(frozen=True)
class Route:
    """How to rebuild a head: an earlier master that can be had, and the adapters that were folded in since."""

    head: Head
    start: Head
    """The head that the master belongs to."""
    master: CheckpointSource
    adapters: Sequence[CheckpointSource]
    part_bytes: int
    """The most that one file of a master holds."""
    doubt: str | None
    """Why one of those folds may honestly have other bits than ours."""


@dataclass(frozen=True)
class Fold:
    parent: Route
    adapters: Sequence[CheckpointSource]
    child: Head
    doubt: str | None
    """Why the publisher's product may honestly have other bits than ours."""


@dataclass(frozen=True)
class WantedHead:
    """A head that the user asks for, with the way to its weights."""

    head: Head
    weights: CheckpointSource | Route
    """The head's own files if they can be had, or else how to fold them."""
    side_file: Callable[[str], bytes]
    """One small file of it, by name and with its hash checked."""
    store: Store


@dataclass(frozen=True, eq=False)
class Schedule:
    """A batch as a plan, under one reading of its text."""

    reading: str
    """What that reading takes the trainer to have done."""
    plan: Plan
    row_numbers: Mapping[Row, int]
    """From 0, in file order, rows that are never run counted too."""


@dataclass(frozen=True)
class KlClaim:
    """An entry's published KL from the head, the replies that it was measured on, and the bars."""

    replies: Sequence[TokenRow]
    per_token: float
    per_reply: float
    floor: float
    reply_floor: float
    """Either floor is 0 if it is off."""
    ceiling: float
    doubt: str | None
    """Why the publisher may honestly have measured something else."""


@dataclass(frozen=True)
class Training:
    """What a replay of one entry needs."""

    recipe: Attempt[AdapterRecipe]
    head: Attempt[WantedHead]
    """The one that it was trained on, which need not be the one that it was folded into."""
    route: Attempt[Route]
    """To that head's master."""
    schedules: Attempt[Sequence[Attempt[Schedule]]]
    """The likeliest first."""
    stated_norms: Attempt[Mapping[str, float]]
    """`step_norm` and `norm_before_cap`, where they are published."""
    kl: Attempt[KlClaim]
    config: Callable[[], bytes]
    """The adapter_config.json for a replayed adapter."""
    has_narrow_convolution: bool
    assumption: str | None
    """Why the trainer may follow other rules than we know."""

    def sources(self) -> list[CheckpointSource]:
        head, route = self.head.or_none(), self.route.or_none()
        sources = [head.weights] if head and not isinstance(head.weights, Route) else []
        return [*sources, route.master, *route.adapters] if route else sources


@dataclass(frozen=True)
class Adaptation:
    adapter: TrainedAdapter | None
    """None if the step trained nothing that is published."""
    architecture: Attempt[Architecture]
    folds: Attempt[Sequence[Attempt[Fold]]]
    """Those that took in this step's adapter, or that made this step's new head."""
    training: Training | None
    """Without an adapter, it is that of an entry that lost."""

    @property
    def is_private(self) -> bool:
        return self.training is not None and self.adapter is None

    def sources(self, *, with_training: bool = False) -> list[CheckpointSource]:
        """All of its weights that can be had, each once."""
        adapter = self.adapter.source.or_none() if self.adapter else None
        sources = [adapter] if adapter else []
        for attempt in self.folds.or_none() or ():
            if fold := attempt.or_none():
                sources += [fold.parent.master, *fold.parent.adapters, *fold.adapters]
        if with_training and self.training:
            sources += self.training.sources()
        return list(dict.fromkeys(sources))
