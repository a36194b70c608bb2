"""A tensor on the pretend device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from simulator.device.usage import Allocation

REPORTED = torch.device("cuda", 0)
INTERNAL = torch.device("meta", 1)
"""The device that torch's C++ sees, since a CPU build cannot index a tensor that it takes for CUDA's.

The index sets it apart from the meta tensors of other code.
"""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))


class DeviceTensor(Tensor):
    form: Layout
    allocation: Allocation
    contents: Tensor | None
    """A CPU tensor of the same layout, or None on a device of shapes only."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    device = REPORTED
    is_cuda = True
    is_meta = False

    @staticmethod
    def __new__(cls, form: Layout, allocation: Allocation, contents: Tensor | None) -> "DeviceTensor":
        offset = 0 if contents is None else contents.storage_offset()
        tensor = Tensor._make_wrapper_subclass(cls, form.shape, form.strides, offset, dtype=form.dtype, device=INTERNAL)
        tensor.form = form
        tensor.allocation = allocation
        tensor.contents = contents
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func}: a pretend tensor is used after its device, or by a thread that started before it")

    def reform(self, form: Layout) -> None:
        """Follow an operator that changed the shape in place, as one may do to its `out`."""
        self.allocation.grow_to(form.span * form.dtype.itemsize)
        offset = 0 if self.contents is None else int(self.contents.storage_offset())
        with torch._C._DisableTorchDispatch():
            self.resize_(offset + form.span)
            self.as_strided_(form.shape, form.strides, offset)
        self.form = form

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeviceTensor({self.form})"

    def __getitem__(self, index: Any) -> Tensor:
        return super().__getitem__(_with_host_lists(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        # torch would make a number into a meta tensor, which has no value.
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=self.dtype)
        super().__setitem__(_with_host_lists(index), value)

    def numpy(self, *, force: bool = False) -> Any:
        if force:
            return self.detach().cpu().numpy()
        raise TypeError(
            f"can't convert {REPORTED} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def new_tensor(self, data: Any, *, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:  # type: ignore[override]
        return torch.tensor(data, dtype=dtype or self.dtype, device=device or REPORTED, **options)

    def get_device(self) -> int:
        return REPORTED.index

    def record_stream(self, stream: Any) -> None:
        """Nothing is left running on any stream, so the memory need not be held back."""


def _with_host_lists(index: Any) -> Any:
    """torch would make a list or an array of indices into a meta tensor, which has no values."""
    if type(index) is tuple:
        return tuple([_with_host_lists(part) for part in index])
    if isinstance(index, list) or (hasattr(index, "__array_interface__") and index.ndim):
        return torch.tensor(index)
    return index
