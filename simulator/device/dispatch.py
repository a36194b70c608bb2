"""Every torch operator passes through here, to be run on the host, run on the device, or copied between them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from simulator.device import kernels
from simulator.device.host import LARGE_BYTES, AddressRanges, untouched_zeros
from simulator.device.operators import Arguments, Operator, Options, operator_of, tensors_in
from simulator.device.streams import current_stream
from simulator.device.tensor import INTERNAL, DeviceTensor
from simulator.device.usage import Route, Usage

SHAPED_AFTER_A_TENSOR = ("new_", "_like")
"""In the names of factories that take a tensor's type or shape, and can make theirs on another device."""
BLANK = {"empty", "zeros", "empty_like", "zeros_like", "new_empty", "new_zeros"}


class Dispatcher(TorchDispatchMode):
    def __init__(self, usage: Usage, shapes_only: bool) -> None:
        super().__init__()
        self.usage = usage
        self.pinned = AddressRanges()
        self._untouched = AddressRanges()
        self._shapes_only = shapes_only
        self._kernel = kernels.OnShapes() if shapes_only else kernels.on_values

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch imports its compiler, and switches it off around every operator."""
        return False

    @contextmanager
    def active(self) -> Iterator[None]:
        """In this thread. `with self` would also set flags that all threads share."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Arguments = (), kwargs: Options | None = None) -> Any:
        operator, kwargs = operator_of(func), kwargs or {}
        target = kwargs.get("device")
        reads_device = DeviceTensor in types
        if operator.composite_key is not None and (reads_device or target == INTERNAL):
            with self.active():
                return func._op_dk(operator.composite_key, *args, **kwargs)
        if not (reads_device if target is None else target == INTERNAL):
            if reads_device and operator.name == "_to_copy":
                return self._brought_to_host(args[0], kwargs)
            return self._on_host(operator, args, kwargs, reads_device)
        if operator.name == "_to_copy" and not reads_device:
            there = torch.empty_like(args[0], dtype=kwargs.get("dtype"), device="meta", **_memory_format(kwargs))
            return self._copy_across(self._allocated_like(there), args[0], kwargs.get("non_blocking", False))
        if operator.name == "copy" and type(args[0]) is not type(args[1]) and isinstance(args[1], Tensor):
            return self._copy_across(*args, **kwargs)
        if operator.name == "_local_scalar_dense":
            return self._brought_to_host(args[0], {}).item()
        return self._on_device(operator, args, kwargs)

    def _on_device(self, operator: Operator, args: Arguments, kwargs: Options) -> Any:
        if operator.is_view:
            return kernels.placed(self._kernel(operator, args, kwargs), self.usage, args[0].allocation)
        if kwargs.get("pin_memory"):
            raise RuntimeError("Only dense CPU tensors can be pinned")
        tensors = list(tensors_in([*args, *kwargs.values()]))
        if any(type(each) is not DeviceTensor for each in tensors) and not _is_factory(operator):
            operator.require_one_device(args, kwargs)
            for indices in operator.host_indices(args):
                self._count_copy(indices, indices.nbytes, to_device=True, non_blocking=False)
        if operator.is_product:
            operator.product_type(args, kwargs)
            self.usage.multiply(operator.factors(args)[0].dtype, operator.flops(args))
        results = self._kernel(operator, args, kwargs)
        each_result = results if isinstance(results, list | tuple) else [results]
        if operator.has_kernel and any(getattr(each, "size", 1) for each in each_result):
            self.usage.launch(operator.name)
        written: list[Any] = operator.written(args, kwargs)
        if not written or results is None:
            return kernels.placed(results, self.usage, None)
        for tensor, result in zip(written, each_result, strict=True):
            if tensor.form != result.form:
                tensor.reform(result.form)
        return written[0] if len(written) == 1 else tuple(written)

    def _on_host(self, operator: Operator, args: Arguments, kwargs: Options, reads_device: bool) -> Any:
        pins = kwargs.get("pin_memory")
        if pins:
            kwargs = {**kwargs, "pin_memory": False}
        if reads_device:
            args = [torch.empty_strided(*args[0].form[:2], dtype=args[0].dtype, device="meta"), *args[1:]]
        if self._shapes_only and operator.name in BLANK and _is_for_host(args, kwargs):
            result = self._blank(operator.overload(*args, **{**kwargs, "device": "meta"}))
        else:
            result = operator.overload(*args, **kwargs)
        return self.pinned.add(result) if pins else result

    def _blank(self, like: Tensor) -> Tensor:
        if self._shapes_only and like.nbytes >= LARGE_BYTES and like.is_contiguous():
            return self._untouched.add(untouched_zeros(like))
        return torch.zeros_like(like, device="cpu")

    def _allocated_like(self, meta: Tensor) -> Tensor:
        result = kernels.Result(meta if self._shapes_only else torch.empty_like(meta, device="cpu"))
        return kernels.placed(result, self.usage, None)

    def _brought_to_host(self, source: DeviceTensor, kwargs: Options) -> Tensor:
        """CUDA pins the result of a copy that does not block."""
        twin = torch.empty_strided(source.form.shape, source.form.strides, dtype=source.dtype, device="meta")
        here = self._blank(torch.empty_like(twin, dtype=kwargs.get("dtype"), **_memory_format(kwargs)))
        non_blocking = kwargs.get("non_blocking", False)
        if non_blocking or kwargs.get("pin_memory"):
            self.pinned.add(here)
        return self._copy_across(here, source, non_blocking)

    def _copy_across(self, destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        to_device = isinstance(destination, DeviceTensor)
        here, there = (source, destination) if to_device else (destination, source)
        if not self._shapes_only:
            kernels.contents_of(destination).copy_(kernels.contents_of(source))
        elif source.shape != destination.shape:
            torch.empty(source.shape, device="meta").expand(destination.shape)  # Raises if they do not fit.
        # A large buffer from `_blank` is zeros unless the host wrote to it, and zeroing it would take real memory.
        if self._shapes_only and not to_device and not (here.nbytes >= LARGE_BYTES and here in self._untouched):
            here.zero_()
        self._count_copy(here, there.nbytes, to_device=to_device, non_blocking=non_blocking)
        return destination

    def _count_copy(self, here: Tensor, size: int, *, to_device: bool, non_blocking: bool) -> None:
        if size:
            self.usage.copy(Route(to_device, here in self.pinned, non_blocking, current_stream().stream_id), size)


def _is_factory(operator: Operator) -> bool:
    return any(part in operator.name for part in SHAPED_AFTER_A_TENSOR)


def _is_for_host(args: Arguments, kwargs: Options) -> bool:
    device = kwargs.get("device") or getattr(args[0], "device", None)
    return device is None or device.type == "cpu"


def _memory_format(kwargs: Options) -> dict[str, Any]:
    return {"memory_format": kwargs.get("memory_format") or torch.preserve_format}


@contextmanager
def in_every_thread(dispatcher: Dispatcher) -> Iterator[None]:
    """A dispatch mode belongs to one thread, so each new thread enters it for itself."""
    start = threading.Thread.start

    def start_dispatching(thread: threading.Thread) -> None:
        run = thread.run

        def run_dispatching() -> None:
            try:
                with dispatcher.active():
                    run()
            finally:
                del thread.run

        thread.run = run_dispatching  # type: ignore[method-assign]
        start(thread)

    with patch.object(threading.Thread, "start", start_dispatching), dispatcher.active():
        yield
