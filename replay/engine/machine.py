"""The machine that a replay runs on: its cores, its free memory, and torch set up to be repeatable."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from replay.engine import limits
from replay.engine.settings import Settings, local_ranks
from replay.errors import InputError
from replay.models import fused, products

DEFAULT_MEMORY_SHARE = 0.8
GPU_MEMORY_SHARE = 0.95
"""No page cache and no other program needs the rest."""
HOST_SPILL_SHARE = 0.6
"""Of the host's free memory: what a GPU's replay may fill before it goes to disk."""
ALIGNMENT_BYTES = 64
"""As torch aligns its own tensors. A product's last bits can depend on it."""
FIRST_GPU_WITH_BF16 = (8, 0)
"""Ampere's compute capability."""
KERNEL_CACHE_SIZES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "1"}
"""oneDNN keeps a kernel for each shape of product, and torch keeps more in each thread. Both keep 1,024 by default,
which bf16 products of varied lengths fill with a gigabyte that no memory plan counts. Each is read at first use."""
LIBRARY_VARIABLES = ("MKL_ENABLE_INSTRUCTIONS", "MKL_CBWR", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA")


def prototype(settings: Settings) -> Tensor:
    """An empty tensor with the replay's number type and device. bf16 is held in fp32 and rounded where it counts."""
    device = torch.device(settings.device)
    if settings.on_gpu and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device: torch {torch.__version__} sees no {settings.device}; use --device cpu")
    return torch.empty(0, dtype=torch.float64 if settings.precision == "fp64" else torch.float32, device=device)


def large_tensor(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uninitialised. Unlike torch, numpy asks the system for huge pages, which are quicker to fill."""
    if device.type != "cpu":
        return torch.empty(size, dtype=dtype, device=device)
    raw = torch.from_numpy(np.empty(size * dtype.itemsize + ALIGNMENT_BYTES, np.uint8))
    return raw[-raw.data_ptr() % ALIGNMENT_BYTES :][: size * dtype.itemsize].view(dtype)


def thread_count(settings: Settings) -> int:
    return 1 if settings.on_gpu else settings.cpu_threads


def has_native_bf16(settings: Settings) -> bool:
    """Whether the device has instructions for bf16 products. Without them, rounded fp32 products are faster."""
    if settings.on_gpu:
        return torch.cuda.get_device_capability(prototype(settings).device) >= FIRST_GPU_WITH_BF16
    capabilities = products.cpu_capabilities()
    return torch.backends.mkldnn.is_available() and any(map(capabilities.get, ("amx_bf16", "avx512_bf16")))


def multiplies_in_bf16(settings: Settings) -> bool:
    return settings.precision == "bf16" and has_native_bf16(settings)


def host_spill_bytes(settings: Settings) -> int:
    """Room on the host for what does not fit on a GPU."""
    return int(HOST_SPILL_SHARE * limits.free_memory()) // local_ranks() if settings.on_gpu else 0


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
    return max(0, int((available + reusable) * (GPU_MEMORY_SHARE if settings.on_gpu else DEFAULT_MEMORY_SHARE)))


def free_host_bytes(settings: Settings) -> int:
    """The same for work in numpy. With a GPU, --max-memory is about that alone."""
    return host_spill_bytes(settings) if settings.on_gpu else free_bytes(settings)


def describe(settings: Settings) -> dict[str, str]:
    """All that can change a replay's bytes, besides its inputs."""
    uses_onednn = products.prefers_onednn() and not settings.on_gpu and settings.precision != "fp64"
    description = {
        "torch": str(torch.__version__),
        "machine": platform.machine(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "device": torch.cuda.get_device_name(settings.device) if settings.on_gpu else "cpu",
        "precision": settings.precision,
        "fp32_products": "oneDNN" if uses_onednn else "torch's default",
        "bf16_products": "native" if has_native_bf16(settings) else "rounded fp32",
        **_delta_rule(settings),
    }
    return description | {name: os.environ[name] for name in LIBRARY_VARIABLES if name in os.environ}


def _delta_rule(settings: Settings) -> dict[str, str]:
    """The kernel of this precision. fla's notes are given in every precision, since a bf16 pass may follow."""
    notes = fused.choose(settings.device).notes if settings.on_gpu else {}
    return {"delta_rule": "fla" if fused.applies(settings.precision == "bf16", settings.on_gpu) else "own", **notes}


def prepare_thread() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


@contextmanager
def repeatable(settings: Settings) -> Iterator[None]:
    """One thread for each kernel, full fp32 sums and, on a GPU, deterministic algorithms.

    TF32 is off, except in a GPU's bf16 replay. It holds any bf16 value exactly and sums in fp32, so there it puts
    attention and the delta rule on tensor cores too.
    """
    deterministic_mode: Any = torch.utils.deterministic
    threads = torch.get_num_threads()
    deterministic = torch.are_deterministic_algorithms_enabled()
    fills = deterministic_mode.fill_uninitialized_memory
    torch.set_num_threads(1)
    for name, size in KERNEL_CACHE_SIZES.items():
        os.environ.setdefault(name, size)
    if settings.on_gpu:
        deterministic_mode.fill_uninitialized_memory = False  # It would cost a kernel for each new tensor.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        with _fp32_products(allows_tf32=settings.on_gpu and settings.precision == "bf16"), _full_bf16_sums():
            yield
    finally:
        torch.set_num_threads(threads)
        if settings.on_gpu:
            torch.use_deterministic_algorithms(deterministic)
            deterministic_mode.fill_uninitialized_memory = fills


@contextmanager
def _full_bf16_sums() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    was_allowed = matmul.allow_bf16_reduced_precision_reduction
    matmul.allow_bf16_reduced_precision_reduction = False
    try:
        yield
    finally:
        matmul.allow_bf16_reduced_precision_reduction = was_allowed


@contextmanager
def _fp32_products(*, allows_tf32: bool) -> Iterator[None]:
    """torch has an old switch and a new one for each backend, and refuses to read the old one if they disagree."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    old_switch = "highest"
    with suppress(RuntimeError):
        old_switch = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if allows_tf32 else "highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(old_switch)
        for backend, precision in zip(backends, precisions, strict=True):
            # A backend that only followed torch.backends.fp32_precision must go on following it.
            backend.fp32_precision = "none"
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision
