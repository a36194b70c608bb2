"""What is replaced in torch while the pretend device is there: torch.cuda, and the functions that name a device."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from simulator.device import streams
from simulator.device.dispatch import Dispatcher
from simulator.device.tensor import INTERNAL, DeviceTensor
from simulator.device.usage import Usage

NAME = "Pretend GPU"
CAPABILITY = (9, 0)
"""An H100's."""
FACTORIES = (
    *("empty", "zeros", "ones", "full", "rand", "randn", "randint"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
    *("empty_strided", "arange", "linspace", "eye", "scalar_tensor", "tril_indices", "triu_indices"),
)
METHODS = ("to", "new_empty", "new_zeros", "new_ones", "new_full")
FROM_DATA = ("tensor", "as_tensor")

Function = Callable[..., Any]


@contextmanager
def patched_torch(dispatcher: Dispatcher) -> Iterator[None]:
    functions = {name: _naming_internal(getattr(torch, name)) for name in FACTORIES}
    functions |= {name: _through_host(getattr(torch, name)) for name in FROM_DATA}
    methods = {name: _naming_internal(getattr(Tensor, name)) for name in METHODS} | _host_methods(dispatcher)
    with ExitStack() as stack:
        for owner, members in ((torch, functions), (Tensor, methods), (torch.cuda, _cuda_functions(dispatcher.usage))):
            for name, member in members.items():
                stack.enter_context(patch.object(owner, name, member))
        yield


def _cuda_functions(usage: Usage) -> dict[str, Any]:
    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: None,
        "device": lambda device: nullcontext(),
        "get_device_name": lambda device=None: NAME,
        "get_device_capability": lambda device=None: CAPABILITY,
        "is_bf16_supported": lambda including_emulation=True: True,
        "mem_get_info": lambda device=None: (usage.capacity - usage.live_bytes, usage.capacity),
        "memory_allocated": lambda device=None: usage.live_bytes,
        "memory_reserved": lambda device=None: usage.live_bytes,
        "max_memory_allocated": lambda device=None: usage.peak_bytes,
        "empty_cache": lambda: None,
        "synchronize": lambda device=None: None,
        "Event": streams.Event,
        "Stream": streams.Stream,
        "stream": streams.on_stream,
        "current_stream": streams.current_stream,
        "default_stream": lambda device=None: streams.DEFAULT_STREAM,
    }


def _host_methods(dispatcher: Dispatcher) -> dict[str, Any]:
    def is_pinned(tensor: Tensor) -> bool:
        return not isinstance(tensor, DeviceTensor) and tensor in dispatcher.pinned

    def pin_memory(tensor: Tensor) -> Tensor:
        if isinstance(tensor, DeviceTensor):
            raise RuntimeError("Only dense CPU tensors can be pinned")
        return tensor if is_pinned(tensor) else dispatcher.pinned.add(tensor.clone())

    def cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False) -> Tensor:
        named = f"cuda:{device or 0}" if isinstance(device, int | None) else device
        return tensor.to(named, non_blocking=non_blocking)

    return {"is_pinned": is_pinned, "pin_memory": pin_memory, "cuda": cuda}


def _internal(value: Any) -> Any:
    """The internal device for any name of the GPU. Other values are left alone."""
    if not isinstance(value, str | torch.device) or torch.device(value).type != "cuda":
        return value
    if torch.device(value).index:
        raise RuntimeError(f"CUDA error: invalid device ordinal ({value})")
    return INTERNAL


def _naming_internal(function: Function) -> Function:
    def renamed(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = _internal(kwargs["device"])
        return function(*map(_internal, args), **kwargs)

    return renamed


def _through_host(function: Function) -> Function:
    """torch builds these outside its dispatcher."""

    def built(data: Any, *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
        if kwargs.pop("pin_memory", False):
            return built(data, *args, device=device, **kwargs).pin_memory()
        if _internal(device) is not INTERNAL:
            return function(data, *args, device=device, **kwargs)
        requires_grad = kwargs.pop("requires_grad", False)
        tensor = function(data, *args, **kwargs).to(INTERNAL)
        return tensor.requires_grad_() if requires_grad else tensor

    return built
