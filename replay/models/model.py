"""A model ready to run: its layout, where each weight is stored, and any LoRA adapter on top."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.tensors import Tensors
from replay.errors import InputError
from replay.hashing import digest
from replay.models.config import read_architecture
from replay.models.layout import Layout, fit_layout, model_tensors
from replay.wording import brief

DOWN, UP = "lora_A.weight", "lora_B.weight"
"""An adapter's two factors, under the name of the projection that they adapt."""
_FACTOR = re.compile(r"(.+)\.lora_[AB]\.weight")


def adapted_module(name: str) -> str | None:
    """The projection that a LoRA factor belongs to, or None if the tensor is not a factor."""
    match = _FACTOR.fullmatch(name)
    return match[1] if match else None


@dataclass(frozen=True, eq=False)
class Model:
    layout: Layout
    tensors: Tensors
    """Every weight of the layout, and any adapter's factors."""
    origin: str
    """Where it came from, for messages."""
    adapter_scales: Mapping[str, float] = field(default_factory=dict)
    """For each adapted projection, what multiplies B A x."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Model":
        """A checkpoint as transformers would load it."""
        origin = str(checkpoint.folder)
        architecture = read_architecture(checkpoint.json("config.json"), str(checkpoint.folder / "config.json"))
        tensors = model_tensors(checkpoint)
        return cls(fit_layout(architecture, tensors, origin), tensors, origin)

    @cached_property
    def key(self) -> str:
        """Names all that decides the model's outputs, so that no cache can serve another model's."""
        content = {name: [each.file_sha256, each.offset, each.held_as] for name, each in self.tensors.items()}
        return digest([repr(self.layout), content, dict(self.adapter_scales)])

    def with_tensors(self, tensors: Tensors) -> "Model":
        """The same model with some tensors replaced."""
        return replace(self, tensors={**self.tensors, **tensors})

    def with_adapter(self, factors: Tensors, scales: Mapping[str, float]) -> "Model":
        """The model with a LoRA adapter on some of its layers' projections."""
        for module in scales:
            self._require_fit(module, factors)
        return replace(self.with_tensors(factors), adapter_scales=scales)

    def without_adapter(self) -> "Model":
        tensors = {name: tensor for name, tensor in self.tensors.items() if not adapted_module(name)}
        return replace(self, tensors=tensors, adapter_scales={})

    def _require_fit(self, module: str, factors: Tensors) -> None:
        weight = self.tensors.get(f"{module}.weight")
        down = factors.get(f"{module}.{DOWN}")
        up = factors.get(f"{module}.{UP}")
        is_projection = module.startswith(f"{self.layout.prefix}layers.") and weight and len(weight.shape) == 2
        if is_projection and weight and down and up and down.shape:
            outputs, inputs = weight.shape
            rank = down.shape[0]
            if rank and (down.shape, up.shape) == ((rank, inputs), (outputs, rank)):
                return
        raise InputError(
            f"{self.origin}: the adapter's factors for {brief(module, 120)} fit none of its projections; "
            "give the model that the adapter was made for"
        )
