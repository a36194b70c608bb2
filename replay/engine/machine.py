"""The machine that a replay runs on: its cores, its free memory, and torch set up to be repeatable."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import torch
from torch import Tensor

from replay.engine import limits
from replay.engine.settings import Settings, local_ranks
from replay.errors import InputError
from replay.models import fused

DEFAULT_MEMORY_SHARE = 0.8


def prototype(settings: Settings) -> Tensor:
    """An empty tensor with the replay's number type and device. bf16 is held in fp32 and rounded where it counts."""
    device = torch.device(settings.device)
    if settings.on_gpu and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device: torch {torch.__version__} sees no {settings.device}; use --device cpu")
    return torch.empty(0, dtype=torch.float64 if settings.precision == "fp64" else torch.float32, device=device)


def thread_count(settings: Settings) -> int:
    return 1 if settings.on_gpu else settings.cpu_threads


def held_bytes(settings: Settings) -> int:
    """What this process holds of the memory that the replay runs in: the GPU's, or the host's."""
    if settings.on_gpu:
        return torch.cuda.memory_allocated(settings.device)
    return psutil.Process().memory_info().rss


def free_bytes(settings: Settings, reusable: int = 0) -> int:
    """What this process may still take. --max-memory counts what it already holds, less what the caller can reuse."""
    held = held_bytes(settings)
    if settings.on_gpu:
        available = torch.cuda.mem_get_info(settings.device)[0] + torch.cuda.memory_reserved(settings.device) - held
    else:
        available = limits.free_memory() // local_ranks()
    if settings.max_memory:
        return max(0, settings.max_memory - held + reusable)
    return max(0, int((available + reusable) * DEFAULT_MEMORY_SHARE))


def describe(settings: Settings) -> dict[str, str]:
    """All that can change a replay's bytes, besides its inputs."""
    description = {
        "torch": str(torch.__version__),
        "machine": platform.machine(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "device": torch.cuda.get_device_name(settings.device) if settings.on_gpu else "cpu",
        "precision": settings.precision,
        "delta_rule": "fla" if fused.applies(settings.precision == "bf16", settings.on_gpu) else "own",
    }
    return description | {
        name: os.environ[name] for name in ("MKL_ENABLE_INSTRUCTIONS", "MKL_CBWR") if name in os.environ
    }


def prepare_thread() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


@contextmanager
def repeatable(settings: Settings) -> Iterator[None]:
    """One thread for each kernel, full fp32 products (no TF32) and, on a GPU, deterministic algorithms."""
    threads = torch.get_num_threads()
    deterministic = torch.are_deterministic_algorithms_enabled()
    torch.set_num_threads(1)
    if settings.on_gpu:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with _full_products():
            yield
    finally:
        torch.set_num_threads(threads)
        if settings.on_gpu:
            torch.use_deterministic_algorithms(deterministic)


@contextmanager
def _full_products() -> Iterator[None]:
    """torch has an old switch and a new one for each backend, and refuses to read the old one if they disagree."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    old_switch = "highest"
    with suppress(RuntimeError):
        old_switch = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(old_switch)
        for backend, precision in zip(backends, precisions, strict=True):
            # A backend that only followed torch.backends.fp32_precision must go on following it.
            backend.fp32_precision = "none"
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision
