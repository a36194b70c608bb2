"""What a layer costs in arithmetic and memory, for the memory plan and for estimates of time. Needs no torch."""

import math
from collections.abc import Iterable
from functools import lru_cache

from replay.models.config import Architecture
from replay.models.layout import layer_shapes


@lru_cache(maxsize=256)
def layer_parameters(model: Architecture, layer: int) -> int:
    return sum(math.prod(shape) for shape in layer_shapes(model, layer).values())


def kept_values(model: Architecture, layer: int, delta_chunk: int) -> int:
    """Values that a layer's pullback holds, for each token."""
    shared = 4 * model.hidden + 2 * model.mlp
    attention, delta = model.attention, model.delta
    if delta and model.is_linear[layer]:
        states = delta.values * delta.key_size // delta_chunk
        triangles = 2 * (delta.key_heads + delta.value_heads) * delta_chunk
        return shared + 2 * delta.channels + 4 * delta.keys + 4 * delta.values + states + triangles
    return shared + (4 * attention.heads + 3 * attention.kv_heads) * attention.head_size


def carried_values(model: Architecture, layer: int, tile: int) -> int:
    """Values that a layer hands from tile to tile, for each token."""
    if model.delta and model.is_linear[layer]:
        return (model.delta.values * model.delta.key_size + model.delta.channels * model.delta.kernel) // tile + 1
    return 2 * model.attention.kv_heads * model.attention.head_size


def layer_flops(model: Architecture, layer: int, start: int, stop: int) -> float:
    """The matrix work of one forward pass over positions start..stop, with the delta rule at its cheapest."""
    per_token = 2.0 * layer_parameters(model, layer)
    if model.delta and model.is_linear[layer]:
        return (per_token + 6 * model.delta.values * model.delta.key_size) * (stop - start)
    return per_token * (stop - start) + 2.0 * model.attention.heads * model.attention.head_size * (stop**2 - start**2)


def forward_flops(model: Architecture, lengths: Iterable[int]) -> float:
    kinds = {kind: model.is_linear.index(kind) for kind in set(model.is_linear)}
    return sum(
        2.0 * model.vocabulary * model.hidden * length
        + sum(model.is_linear.count(kind) * layer_flops(model, layer, 0, length) for kind, layer in kinds.items())
        for length in lengths
    )
