"""An adapter as the fold sees it: two factors for each weight that it changes, and one scale.

Only the factors' places in their file are held. Their values are read when the fold reaches their weight.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from replay.checkpoints.tensors import StoredTensor, Tensors
from replay.errors import ReplayError
from replay.wording import brief, printable

NAME_LIMIT = 160
"""Characters of a tensor's name in a message. PEFT's keys are long, and differ only near their end."""

_FACTOR_KEY = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<side>[AB])\.weight")


class InvalidFoldError(ReplayError):
    """No master can come of this adapter: it is malformed, does not fit the head, or gives a non-finite weight."""


@dataclass(frozen=True)
class Factors:
    a: StoredTensor
    """[rank, inputs]"""
    b: StoredTensor
    """[outputs, rank]"""

    @property
    def shape(self) -> tuple[int, int]:
        """That of B A, and so of the weight."""
        return self.b.shape[0], self.a.shape[1]


@dataclass(frozen=True)
class LowRank:
    factors: Mapping[str, Factors]
    """By the name of the head's tensor, `<module>.weight`."""
    scale: float
    """alpha / rank. The fold rounds it to fp32."""


def shown(name: str) -> str:
    """A tensor's name, fit for a one-line message."""
    return brief(printable(name), NAME_LIMIT)


def pair_factors(tensors: Tensors) -> dict[str, Factors]:
    """The tensors of a PEFT adapter, by the weight that they change. Raises InvalidFoldError for any other tensor."""
    sides: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in sorted(tensors.items()):
        key = _FACTOR_KEY.fullmatch(name)
        if key is None:
            raise _fault(tensor, "is not a LoRA factor (base_model.model.<module>.lora_A.weight or .lora_B.weight)")
        if tensor.dtype != "F32":
            raise _fault(tensor, f"is {tensor.dtype}, not F32")
        if len(tensor.shape) != 2 or tensor.size == 0:
            raise _fault(tensor, f"has shape {brief(list(tensor.shape))}, not that of a matrix with values")
        sides.setdefault(f"{key['module']}.weight", {})[key["side"]] = tensor
    return {weight: _paired(found) for weight, found in sides.items()}


def _paired(sides: Mapping[str, StoredTensor]) -> Factors:
    if "B" not in sides:
        raise _fault(sides["A"], "has no lora_B to pair with")
    if "A" not in sides:
        raise _fault(sides["B"], "has no lora_A to pair with")
    a, b = sides["A"], sides["B"]
    if b.shape[1] != a.shape[0]:
        raise _fault(b, f"has shape {list(b.shape)}, which does not multiply its lora_A of {list(a.shape)}")
    return Factors(a, b)


def _fault(tensor: StoredTensor, what: str) -> InvalidFoldError:
    return InvalidFoldError(f"{tensor.path.name}: {shown(tensor.name)} {what}")
