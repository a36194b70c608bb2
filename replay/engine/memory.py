"""The memory plan: what stays resident, what is made again and what goes to disk. It never changes a result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from replay.engine.blocks import Block, Blocks
from replay.engine.settings import Settings, Tiling
from replay.models.config import Architecture
from replay.models.costs import carried_values, kept_values

USABLE_SHARE = 0.85
GPU_USABLE_SHARE = 0.92
"""The rest is left for the allocator's slack."""
RESIDENT_SHARE = 0.6
GPU_RESIDENT_SHARE = 0.95
"""A GPU runs a tile again far sooner than its bus brings the weights again, so activations get little."""
FILE_WIDTH = 2
"""The bytes of a bf16 weight."""
STREAMED_WAVE_TOKENS = 16384
"""A wave this long hides the cost of streaming every weight and gradient once, so it is worth spilling for."""
MAX_WAVE_TOKENS = 65536
RESIDENT_WAVE_TOKENS = 4096
"""For each thread. Longer waves would only touch more memory, as nothing is streamed."""


class Home(Enum):
    """Where a block's gradient waits between sweeps."""

    DEVICE = auto()
    HOST = auto()
    """Of a GPU."""
    DISK = auto()


@dataclass(frozen=True)
class MemoryPlan:
    threads: int
    resident_weights: frozenset[str]
    resident_gradients: frozenset[str]
    stash_bytes: int
    """For boundary activations. More go to the host, and then to disk."""
    keep_bytes: int
    """For pullbacks. A tile that gets none is run forward again."""
    wave_tokens: int
    least_bytes: int
    """What one thread needs when everything else is on disk."""
    overlaps_layers: bool
    """With every layer loaded, a thread goes on to the next one while the others finish this."""
    host_gradients: frozenset[str]
    host_stash_bytes: int

    def home(self, block: Block) -> Home:
        if block.key in self.resident_gradients:
            return Home.DEVICE
        return Home.HOST if block.key in self.host_gradients else Home.DISK


def _fill(sizes: Mapping[str, int], room: float) -> tuple[frozenset[str], int]:
    """The blocks that fit in the room, taken in order, and the bytes that they take."""
    chosen = set()
    used = 0
    for key, size in sizes.items():
        if used + size <= room:
            chosen.add(key)
            used += size
    return frozenset(chosen), used


def boundary_values(model: Architecture, layers: range, tiling: Tiling, training: bool) -> int:
    """What a wave holds between layers, for each token."""
    carried = [carried_values(model, layer, tiling.tokens) for layer in layers]
    held = model.hidden * (len(layers) + 3) + sum(carried) if training else 2 * model.hidden
    return held + max(carried, default=0)


def plan_memory(
    model: Architecture,
    blocks: Blocks,
    settings: Settings,
    *,
    free_bytes: int,
    threads: int,
    longest_row: int,
    training: bool,
    rank: int = 0,
    ranks: int = 1,
    host_bytes: int = 0,
    gradient_values: Callable[[Block], int] = lambda block: block.gradient_size,
    held_bytes: Callable[[Block], int] | None = None,
    keeps_embedding: bool = False,
) -> MemoryPlan:
    """`held_bytes` is what a resident block's weights take. By default they are those of a bf16 checkpoint."""
    width, tiling, layers = settings.value_bytes, settings.tiling(model.hidden), blocks.layers_of(rank, ranks)
    tile = min(tiling.tokens, longest_row)
    owned = blocks.owned(rank, ranks)
    held_width = FILE_WIDTH if settings.on_gpu else width
    weight_bytes = {block.key: held_bytes(block) if held_bytes else block.size * held_width for block in owned}
    gradient_bytes = {block.key: gradient_values(block) * width if training else 0 for block in owned}
    # One block's weights and gradient, and the bytes of the next on their way in.
    streaming = max((block.size * width + gradient_bytes[block.key] for block in owned), default=0)
    streaming += FILE_WIDTH * max((block.size for block in owned), default=0)
    kept_by_layer = [kept_values(model, layer, tiling.delta_chunk) for layer in range(len(model.is_linear))]
    logits = min(model.vocabulary, tiling.vocabulary_rows)
    scores = 3 * model.attention.heads * min(tile, tiling.attention_block) ** 2
    per_thread = width * max(2 * tile * max(kept_by_layer) + scores, 3 * tile * logits)
    usable = int(free_bytes * (GPU_USABLE_SHARE if settings.on_gpu else USABLE_SHARE))
    threads = max(1, min(threads, (usable - streaming) // per_thread))
    spare = max(0, usable - streaming - threads * per_thread)

    room = spare * (GPU_RESIDENT_SHARE if settings.on_gpu else RESIDENT_SHARE)
    gradients, used = _fill(gradient_bytes, room)
    embedding = {block.key: weight_bytes.pop(block.key) for block in owned if block in blocks.embedding}
    weights, more = _fill(weight_bytes, room - used)
    streams_weights = len(weights) < len(weight_bytes)
    if keeps_embedding and not streams_weights and used + more + sum(embedding.values()) <= room:
        weights = weights.union(embedding)
        more += sum(embedding.values())
    spare -= used + more
    host_gradients, parked = _fill(
        {key: size for key, size in gradient_bytes.items() if key not in gradients}, host_bytes
    )

    is_resident = not streams_weights and len(gradients) == len(owned)
    overlaps_layers = is_resident and threads > 1
    boundary = width * boundary_values(model, layers, tiling, training)
    if overlaps_layers and not training:
        boundary += width * sum(carried_values(model, layer, tiling.tokens) for layer in layers)
    kept = width * (sum(kept_by_layer[layer] for layer in layers) + model.vocabulary) if training else 0
    if is_resident:
        wave = min(spare // (boundary + kept), max(RESIDENT_WAVE_TOKENS, tiling.tokens) * threads * ranks)
    else:
        wave = min(max(spare // boundary, STREAMED_WAVE_TOKENS), MAX_WAVE_TOKENS)
    stash = min(spare, max(wave, longest_row) * boundary)
    return MemoryPlan(
        threads=threads,
        resident_weights=weights,
        resident_gradients=gradients,
        stash_bytes=stash,
        keep_bytes=spare - stash,
        wave_tokens=max(wave, 1),
        least_bytes=streaming + per_thread,
        overlaps_layers=overlaps_layers,
        host_gradients=host_gradients,
        host_stash_bytes=host_bytes - parked,
    )


def waves(lengths: Sequence[int], first: int, tokens: int) -> list[range]:
    """Consecutive rows from `first`, up to `tokens` at a time. A longer row is a wave of its own."""
    found, start, total = [], first, 0
    for row in range(first, len(lengths)):
        if total and total + lengths[row] > tokens:
            found.append(range(start, row))
            start, total = row, 0
        total += lengths[row]
    return [*found, range(start, len(lengths))] if total else found
