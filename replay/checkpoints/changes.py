"""Where two versions of a tensor hold other bits. A step changes few weights, so most need no decoding."""

import math
from dataclasses import dataclass

import numpy as np

from replay.bf16 import Array, sum_of_squares
from replay.checkpoints.tensors import StoredTensor

WORD = np.dtype(np.uint64)
PIECE_BYTES = 2**20
"""Read from each version at a time. The two pieces stay in cache; smaller ones leave threads waiting for the GIL."""
FP32_RUN = 4096
"""Squares are summed in fp32 over runs this long, and the runs in doubles."""
UPPER_HALF = np.uint32(0xFFFF0000)


def rough_sum_of_squares(values: Array) -> float:
    """To about 1e-7, and ten times as fast as in doubles. It depends on the processor, so it must decide no bits."""
    whole = len(values) - len(values) % FP32_RUN
    runs = values[:whole].reshape(-1, FP32_RUN)
    with np.errstate(all="ignore"):
        total = float(np.vecdot(runs, runs).sum(dtype=np.float64))
    return total + sum_of_squares(values[whole:]) if whole < len(values) else total


def changed_positions(old: Array, *versions: Array) -> Array:
    """The positions, ascending, at which any version's bits are not the old ones."""
    changed = versions[0] != old
    for version in versions[1:]:
        changed |= version != old
    return np.flatnonzero(changed)


class TooManyChangesError(Exception):
    """The caller asked for a span to be given up once this much of it had changed."""


@dataclass(frozen=True)
class ChangedBits:
    """Of a span of one tensor."""

    at: Array
    """Ascending, from the start of the span."""
    old_bits: Array
    new_bits: Array
    old_size: float
    """The rough sum of squares of all the span's old values, changed or not."""

    @classmethod
    def between(
        cls, old: StoredTensor, new: StoredTensor, start: int, stop: int, most: float = math.inf
    ) -> "ChangedBits":
        """For two tensors of one shape and one of the weight types, and a span that is not empty.

        Raises TooManyChangesError as soon as the changed words hold more than `most` weights.
        """
        bits_type = np.dtype(f"<u{old.width}")
        per_word = WORD.itemsize // old.width
        buffers = np.empty((2, PIECE_BYTES // old.width), bits_type)
        pieces = zip(old.pieces(start, stop, buffers[0]), new.pieces(start, stop, buffers[1]), strict=True)
        found = []
        held = 0
        old_size = 0.0
        for number, (piece, _) in enumerate(pieces):
            # Zeros fill a last word. They are alike in both versions, and add nothing to a sum.
            padded = len(piece) + -len(piece) % per_word
            buffers[:, len(piece) : padded] = 0
            pair = buffers[:, :padded]
            words = pair.view(WORD)
            (at,) = (words[0] != words[1]).nonzero()
            held += len(at) * per_word
            if held > most:
                raise TooManyChangesError
            found.append((number * buffers.shape[1] + at * per_word, words[0].take(at), words[1].take(at)))
            old_size += _size_of_first(pair, old)
        word_starts, old_words, new_words = map(np.concatenate, zip(*found, strict=True))
        old_bits = old_words.view(bits_type)
        new_bits = new_words.view(bits_type)
        (kept,) = (old_bits != new_bits).nonzero()
        word = kept // per_word
        at = word_starts.take(word) + (kept - word * per_word)
        return cls(at, old_bits.take(kept), new_bits.take(kept), old_size)


def _size_of_first(pair: Array, tensor: StoredTensor) -> float:
    """The rough sum of squares of the first of two rows of a tensor's bits. Both rows are overwritten."""
    if tensor.dtype != "BF16" or tensor.held_as:
        return rough_sum_of_squares(tensor.decode(pair[0]))
    # 32 bits hold two bf16 values, and each is an fp32 once it is alone in the upper half.
    halves = pair.view(np.uint32)
    np.left_shift(halves[0], 16, out=halves[1])
    halves[0] &= UPPER_HALF
    return rough_sum_of_squares(halves.view(np.float32).ravel())
