"""How a batch becomes a step, as small independent rules. No value has a default that a turn could get wrong."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Overlong:
    """A penalty that grows linearly from `start` tokens to `end`, which is also the output cap."""

    start: int
    end: int
    penalty: float


@dataclass(frozen=True)
class Derail:
    """A capped, losing rollout is cut `tail` tokens after its log-probs first collapse."""

    window: int
    threshold: float
    tail: int


@dataclass(frozen=True)
class Support:
    """The policy term is renormalised over the tokens that the sampler could have drawn."""

    temperature: float
    top_k: int
    top_p: float


@dataclass(frozen=True)
class Objective:
    loss_scale: float
    kl: float
    clip_ratio: float
    dual_clip: float
    support: Support | None = None
    centering: str = "mean"
    advantage_clip: float | None = None
    token_mean: bool = False


@dataclass(frozen=True)
class MinerStep:
    """A miner's own sizing of the step."""

    lr_multiplier: float = 1.0
    step_mult: float = 1.0
    clamp_mode: str = "per_tensor"
    norm_cap: float = 1.0
    scales: Mapping[str, float] = field(default_factory=dict)
    """By lm_head, embed, attn, mlp, early and late. An absent one is 1."""


@dataclass(frozen=True)
class Update:
    lr: float
    eps: float
    weight_decay: float
    tensor_cap: float
    norm_cap: float
    max_gradient_norm: float
    master: bool = False
    direction: bool = False
    freeze: tuple[str, ...] = ()
    miner: MinerStep | None = None


@dataclass(frozen=True)
class Packing:
    token_budget: int
    max_rows: int
    ranks: int


@dataclass(frozen=True)
class Recipe:
    overlong: Overlong
    derail: Derail | None
    objective: Objective
    update: Update
    reference_id: str | None
    """The KL reference. None when there is no KL term."""
