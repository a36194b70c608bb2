"""What CUDA makes of each of torch's operators: whether it launches a kernel, and which arguments it refuses."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from simulator.device.tensor import REPORTED, DeviceTensor

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "resize"}
UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
MADE_OF_OTHERS = {"constant_pad_nd", "logsumexp", "repeat", "select_backward", "slice_backward"}
"""Composites that torch hands over whole, and that have no kernel of their own."""
INDEXING = {"index", "index_put", "_index_put_impl"}
"""They copy indices from the host themselves."""
TAKE_A_HOST_SCALAR = {"fill", "masked_fill", "index_fill", "where", *INDEXING}
"""As pointwise operators do."""
LEFT_FACTOR = {"mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1, "addmv": 1}
"""For each product, its place among the arguments. The right factor follows it."""

Arguments = Sequence[Any]
Options = Mapping[str, Any]


class Operator:
    def __init__(self, overload: Any) -> None:
        schema = overload._schema
        self.overload = overload
        self.name: str = schema.name.partition("::")[2].removesuffix("_")
        self.is_pointwise = torch.Tag.pointwise in overload.tags
        self.is_product = self.name in LEFT_FACTOR
        self.is_view = overload.is_view or self.name in UNMARKED_VIEWS
        self.has_kernel = not (self.is_view or self.name in ALLOCATIONS or torch.Tag.inplace_view in overload.tags)
        self.composite_key = _composite_key(overload, self.name)
        self._written = [
            (place, argument.name)
            for place, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]

    def written(self, args: Arguments, kwargs: Options) -> list[Tensor]:
        """The arguments that it changes in place."""
        if not self._written:
            return []
        return list(
            tensors_in([args[place] if place < len(args) else kwargs.get(name) for place, name in self._written])
        )

    def host_indices(self, args: Arguments) -> list[Tensor]:
        if self.name not in INDEXING or not isinstance(args[0], DeviceTensor):
            return []
        return [each for each in tensors_in(args[1]) if not isinstance(each, DeviceTensor)]

    def require_one_device(self, args: Arguments, kwargs: Options) -> None:
        indices, written = self.host_indices(args), self.written(args, kwargs)
        takes_scalar = self.is_pointwise or self.name in TAKE_A_HOST_SCALAR
        for tensor in tensors_in([*args, *kwargs.values()]):
            if isinstance(tensor, DeviceTensor) or any(tensor is each for each in indices):
                continue
            if not takes_scalar or tensor.dim() or any(tensor is each for each in written):
                raise RuntimeError(
                    f"{self.overload}: Expected all tensors to be on the same device, "
                    f"but found at least two devices, {REPORTED} and {tensor.device}!"
                )

    def factors(self, args: Arguments) -> tuple[Tensor, Tensor]:
        return args[LEFT_FACTOR[self.name]], args[LEFT_FACTOR[self.name] + 1]

    def product_type(self, args: Arguments, kwargs: Options) -> torch.dtype:
        """That of a product's result. Raises for a mix of types that cuBLAS is not given."""
        left, right = self.factors(args)
        asked = kwargs.get("out_dtype") or next((each for each in args if isinstance(each, torch.dtype)), left.dtype)
        can_widen = left.dtype in (torch.bfloat16, torch.float16) and asked == torch.float32
        if (
            right.dtype != left.dtype
            or not (asked == left.dtype or can_widen)
            or args[0].dtype not in (left.dtype, asked)
            or any(each.dtype != asked for each in self.written(args, kwargs))
        ):
            found = ", ".join(str(each.dtype) for each in tensors_in([*args, *kwargs.values()]))
            raise RuntimeError(f"{self.overload}: expected operands to have the same dtype, but got {found}")
        if not (left.dtype.is_floating_point or left.dtype.is_complex):
            raise NotImplementedError(f"{self.overload}: not implemented on CUDA for {left.dtype}")
        return asked

    def flops(self, args: Arguments) -> int:
        left, right = self.factors(args)
        return 2 * math.prod(left.shape) * (right.shape[-1] if right.dim() > 1 else 1)


operator_of = cache(Operator)


def _composite_key(overload: Any, name: str) -> DispatchKey | None:
    """Where to find the code that runs an operator as other operators, if CUDA would."""
    if name in MADE_OF_OTHERS:
        keys = [DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeExplicitAutogradNonFunctional]
    else:
        keys = [DispatchKey.CompositeImplicitAutograd]
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if has_kernel(overload.name(), DispatchKey.CPU):
        return None
    return next((key for key in keys if has_kernel(overload.name(), key)), None)


def tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
