"""What is fixed of a LoRA's training before any model runs: its seeded start, and the order of its rows."""

import math
import random
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from replay.bf16 import Array

MODULE_ORDER = (
    *("out_proj", "in_proj_qkv", "in_proj_z"),
    *("q_proj", "k_proj", "v_proj", "o_proj"),
    *("gate_proj", "up_proj", "down_proj"),
)
"""Within a layer, as transformers declares them. A trainer that walks the model draws each A in this order."""

_MANTISSA_BITS = 24
_MODULE = re.compile(r"(?:^|\.)layers\.(\d+)\.\w+\.(\w+)\.weight$")


def adapted_weights(shapes: Mapping[str, tuple[int, ...]], targets: Collection[str]) -> list[str]:
    """Those of a text model's weights that get an adapter, in the order of the draw."""
    places = {}
    for name in shapes:
        match = _MODULE.search(name)
        if match and match[2] in targets and match[2] in MODULE_ORDER:
            places[name] = (int(match[1]), MODULE_ORDER.index(match[2]))
    return sorted(places, key=places.__getitem__)


def layer_of(weight: str) -> int:
    """Of a weight that can have an adapter."""
    match = _MODULE.search(weight)
    assert match is not None
    return int(match[1])


def seeded_start(seed: int, rank: int, input_widths: Sequence[int]) -> Iterator[Array]:
    """Each module's first A, uniform within 1 / sqrt(inputs), as `torch.rand` draws it on a CPU.

    torch and numpy share the Mersenne Twister, and torch seeds it with the low 32 bits.
    """
    generator = np.random.RandomState(seed & 0xFFFFFFFF)
    for inputs in input_widths:
        words = generator.randint(0, 2**32, (rank, inputs), np.uint32)
        uniform = (words & (2**_MANTISSA_BITS - 1)).astype(np.float32) / np.float32(2**_MANTISSA_BITS)
        yield (uniform * 2 - 1) * np.float32(1 / math.sqrt(inputs))


def dealt_passes(seed: int, lengths: Sequence[int], minibatches: int) -> Iterator[list[list[int]]]:
    """Pass after pass, the rows of each update: sorted longest first, shuffled, dealt like cards, and sorted again."""

    def longest_first(rows: Iterable[int]) -> list[int]:
        return sorted(rows, key=lambda row: -lengths[row])

    generator = random.Random(seed)
    while True:
        order = longest_first(range(len(lengths)))
        generator.shuffle(order)
        yield [longest_first(order[update::minibatches]) for update in range(min(minibatches, len(order)))]
