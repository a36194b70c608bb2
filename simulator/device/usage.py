"""What the pretend device has been asked to do, and the memory that it holds."""

import threading
from collections import Counter
from typing import NamedTuple

import torch

BLOCK_BYTES = 512
"""CUDA's caching allocator rounds every request up to a multiple of this."""


class Route(NamedTuple):
    """How a copy crossed between the host and the device."""

    to_device: bool
    pinned: bool
    non_blocking: bool
    stream: int
    """Its `stream_id`. The default stream's is 0."""


class Usage:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.launches: Counter[str] = Counter()
        """By operator. One that CUDA runs as several kernels, such as a sort, counts once."""
        self.flops: Counter[torch.dtype] = Counter()
        """Of matrix products, by their operands' type."""
        self.copied: Counter[Route] = Counter()
        """Bytes, as the device holds them."""
        self.live_bytes = 0
        self.peak_bytes = 0
        # Reentrant, since the collector can free a tensor on a thread that holds it.
        self._lock = threading.RLock()

    @property
    def bytes_to_device(self) -> int:
        return sum(size for route, size in self.copied.items() if route.to_device)

    @property
    def bytes_to_host(self) -> int:
        return self.copied.total() - self.bytes_to_device

    def launch(self, operator: str) -> None:
        with self._lock:
            self.launches[operator] += 1

    def multiply(self, dtype: torch.dtype, flops: int) -> None:
        with self._lock:
            self.flops[dtype] += flops

    def copy(self, route: Route, size: int) -> None:
        with self._lock:
            self.copied[route] += size

    def take(self, size: int) -> None:
        with self._lock:
            if self.live_bytes + size > self.capacity:
                raise torch.OutOfMemoryError(
                    f"CUDA out of memory. Tried to allocate {size:,} bytes, "
                    f"with {self.live_bytes:,} of {self.capacity:,} in use"
                )
            self.live_bytes += size
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def release(self, size: int) -> None:
        with self._lock:
            self.live_bytes -= size


class Allocation:
    """Device memory that a tensor shares with its views. It is released with the last of them."""

    __slots__ = ("_size", "_usage")

    def __init__(self, usage: Usage, size: int) -> None:
        self._usage = usage
        self._size = 0
        self.grow_to(size)

    def grow_to(self, size: int) -> None:
        size += -size % BLOCK_BYTES
        if size > self._size:
            self._usage.take(size - self._size)
            self._size = size

    def __del__(self) -> None:
        self._usage.release(self._size)
