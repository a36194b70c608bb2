"""The ways in which an honest trainer may compute."""

from dataclasses import dataclass
from typing import Literal

# The same sums as transformers' 64, in about half the time on short rows.
SHORT_ROW_CHUNK = 16


@dataclass(frozen=True)
class Arithmetic:
    """`rounding` is one of:

    - `fp32`: nothing is narrowed.
    - `bf16`: the publisher's. The model is bf16, and the fp32 factors are narrowed for each product.
    - `other bf16`: the model is bf16 with eager attention, and the adapter's path stays in fp32, as peft has it.

    `coarseness` is the relative gap between the values that a convolution or a layer's projection may output; bf16's
    own is 0.004 to 0.008. `gradient_noise` is the size of the Gaussian noise on each tensor's gradient, over the size
    of that gradient. A `delta_rule_chunk` of None leaves transformers' own.
    """

    rounding: Literal["fp32", "bf16", "other bf16"] = "fp32"
    coarseness: float = 0.0
    gradient_noise: float = 0.0
    delta_rule_chunk: int | None = SHORT_ROW_CHUNK
    checkpointing: bool = False


FP32 = Arithmetic("fp32")
BF16 = Arithmetic("bf16")
OTHER_BF16 = Arithmetic("other bf16")
