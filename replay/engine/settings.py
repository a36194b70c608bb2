"""How to run a replay. Only the precision and the kind of device can change its bytes."""

import os
from dataclasses import dataclass

from replay.engine import limits
from replay.errors import InputError

PRECISIONS = ("fp32", "fp64", "bf16")


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@dataclass(frozen=True)
class Tiling:
    """The fixed units of work. They set the order of sums, so they never depend on threads, ranks or memory."""

    tokens: int = 512
    """Of a tile. Whole rollouts that are shorter share a pack of up to this many."""
    vocabulary_rows: int = 8192
    gradient_values: int = 2**22
    """Threads take turns at a weight's gradient in pieces of this size, so that many can work on one matrix."""
    delta_chunk: int = 64
    attention_block: int = 512


WIDE_HIDDEN = 2048
WIDE_TILING = Tiling(tokens=1024)
"""A product first copies its matrix, which for a wide model comes from main memory. More tokens share that cost."""
GPU_TILING = Tiling(tokens=8192, vocabulary_rows=16384, gradient_values=2**28, delta_chunk=384, attention_block=2048)
"""A launch takes as long as a small kernel's work, and a GPU is fed by one thread, so its units are large."""


@dataclass(frozen=True)
class Settings:
    precision: str = "fp32"
    device: str = "cpu"
    threads: int | None = None
    max_memory: int | None = None
    forced_tiling: Tiling | None = None
    narrow_convolution: bool = False
    """The trainer's convolution gives bf16 before its activation, so a bf16 replay rounds there too."""

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InputError(f"--precision: {self.precision!r} is not known; use {', '.join(PRECISIONS)}")
        if self.device.partition(":")[0] not in ("cpu", "cuda") or not (self.device.partition(":")[2] or "0").isdigit():
            raise InputError(f"--device: {self.device!r} is not known; use cpu, cuda or cuda:N")
        if self.threads is not None and self.threads < 1:
            raise InputError(f"--threads: {self.threads} is too few; use 1 or more")

    def tiling(self, hidden: int) -> Tiling:
        """For a model of this width."""
        if self.forced_tiling:
            return self.forced_tiling
        if self.on_gpu:
            return GPU_TILING
        return WIDE_TILING if hidden >= WIDE_HIDDEN else Tiling()

    @property
    def second_precision(self) -> str:
        """The one that shows how far rounding moves this one's results."""
        return "fp32" if self.precision == "bf16" else "bf16"

    @property
    def value_bytes(self) -> int:
        return 8 if self.precision == "fp64" else 4

    @property
    def cpu_threads(self) -> int:
        """By default the physical cores that this process may use, shared between the machine's ranks."""
        if self.threads:
            return self.threads
        import psutil

        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        cores = min(cores, psutil.cpu_count(logical=False) or cores, limits.cpu_quota() or cores)
        return max(1, cores // local_ranks())

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"
