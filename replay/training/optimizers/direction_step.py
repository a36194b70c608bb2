"""The direction step: each tensor moves along its own gradient, as far as the sign step would have moved it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from replay.bf16 import Array
from replay.training.optimizers.capped import CappedStep, Norms

_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_PARTS = {"embed_tokens": "embed", ".self_attn.": "attn", ".linear_attn.": "attn", ".mlp.": "mlp"}


@dataclass(frozen=True)
class Sizing:
    """Settings that resize the step."""

    lr_multiplier: float = 1.0
    step_mult: float = 1.0
    clamp_mode: str = "per_tensor"
    """per_tensor, global_norm or both."""
    norm_cap: float = 1.0
    scales: Mapping[str, float] = field(default_factory=dict)
    """By lm_head, embed, attn, mlp, early and late. An absent one is 1."""


@dataclass(frozen=True)
class DirectionStep(CappedStep):
    sizing: Sizing | None = None

    is_linear: ClassVar[bool] = True

    def heading(self, w: Array, g: Array, decayed: bool) -> Array:
        return g

    def factor(self, norms: Norms, scale: float, cap_scale: float) -> float:
        if not norms.gradient:
            return 0.0
        return cap_scale * self.step_size(norms, scale) / norms.gradient

    def value_range(self, w: Array, decayed: bool) -> None:
        """One weight may take all of its tensor's step."""

    def scales(self, names: Iterable[str]) -> dict[str, float]:
        scales = super().scales(names)
        if self.sizing is None:
            return scales
        layers = {name: int(match[1]) for name in scales if (match := _LAYER.search(name))}
        depth = 1 + max(layers.values(), default=0)
        for name in scales:
            scales[name] *= self.sizing.scales.get(_part_of(name), 1.0)
            if name in layers:
                half = "early" if layers[name] < depth // 2 else "late"
                scales[name] *= self.sizing.scales.get(half, 1.0)
        return scales

    def step_size(self, norms: Norms, scale: float) -> float:
        sizing = self.sizing
        if sizing is None:
            return super().step_size(norms, scale)
        if sizing.clamp_mode == "global_norm":
            return sizing.step_mult * sizing.lr_multiplier * scale * norms.step
        cap = self.cap(norms)
        return sizing.step_mult * min(sizing.lr_multiplier * scale * min(norms.step, cap), cap)

    @property
    def overall_cap(self) -> float:
        if self.sizing is None or self.sizing.clamp_mode == "per_tensor":
            return self.norm_cap
        return min(self.norm_cap, self.sizing.norm_cap)


def _part_of(name: str) -> str:
    if name.startswith("lm_head"):
        return "lm_head"
    return next((part for mark, part in _PARTS.items() if mark in name), "")
