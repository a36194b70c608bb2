"""The two ways to run an operator on the pretend device: on CPU values, or on shapes alone."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from simulator.device.operators import Arguments, Operator, Options, tensors_in
from simulator.device.tensor import INTERNAL, DeviceTensor, Layout
from simulator.device.usage import Allocation, Usage

NARROW_TYPES = (torch.bfloat16, torch.float16)


class Result:
    """A tensor that an operator gave."""

    __slots__ = ("contents", "form", "size")

    def __init__(self, tensor: Tensor) -> None:
        self.form = Layout.of(tensor)
        self.size = self.form.span * tensor.element_size()
        self.contents = None if tensor.is_meta else tensor


def on_values(operator: Operator, args: Arguments, kwargs: Options) -> Any:
    """What the operator returns, with a `Result` for each tensor."""
    cpu_args, cpu_kwargs = _moved(args, kwargs, contents_of, "cpu")
    if operator.is_product:
        return Result(_product(operator, cpu_args, cpu_kwargs))
    return _each_tensor(operator.overload(*cpu_args, **cpu_kwargs), Result)


class OnShapes:
    """As `on_values`. A meta kernel can take a millisecond, so each is run once for each form of its arguments."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def __call__(self, operator: Operator, args: Arguments, kwargs: Options) -> Any:
        key = operator, _signature(args, operator.is_pointwise), *kwargs, _signature(kwargs.values(), False)
        if key not in self._known:
            meta_args, meta_kwargs = _moved(args, kwargs, _meta_twin, "meta")
            run = _product if operator.is_product else _plain
            self._known[key] = _each_tensor(run(operator, meta_args, meta_kwargs), Result)
        return self._known[key]


def placed(results: Any, usage: Usage, shared: Allocation | None) -> Any:
    """Results as device tensors, each in new memory unless they are views of `shared`."""
    if type(results) is Result:
        return DeviceTensor(results.form, shared or Allocation(usage, results.size), results.contents)
    if isinstance(results, list | tuple):
        return type(results)([placed(each, usage, shared) for each in results])
    return results


def contents_of(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DeviceTensor):
        return tensor
    if tensor.contents is None:
        raise RuntimeError("a tensor from a device of shapes only has no values; clear the cache that kept it")
    return tensor.contents


def _plain(operator: Operator, args: Arguments, kwargs: Options) -> Any:
    return operator.overload(*args, **kwargs)


def _product(operator: Operator, args: Arguments, kwargs: Options) -> Tensor:
    """Narrow factors are summed in fp32 and rounded once, as on tensor cores. The CPU has no `out_dtype`."""
    if operator.factors(args)[0].dtype not in NARROW_TYPES:
        return _plain(operator, args, kwargs)
    operands = [each.float() for each in tensors_in(args)]
    scales = {name: kwargs[name] for name in ("alpha", "beta") if name in kwargs}
    product = getattr(torch, operator.name)(*operands, **scales)
    for out in operator.written(args, kwargs):
        return (out if out.shape == product.shape else out.resize_(product.shape)).copy_(product)
    return product.to(operator.product_type(args, kwargs))


def _meta_twin(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, DeviceTensor) and not tensor.dim():
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _moved(
    args: Arguments, kwargs: Options, move: Callable[[Tensor], Tensor], device: str
) -> tuple[Arguments, Options]:
    moved = {name: _each_tensor(value, move) for name, value in kwargs.items()}
    if moved.get("device") == INTERNAL:
        moved["device"] = torch.device(device)
    return _each_tensor(args, move), moved


def _each_tensor(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_each_tensor(each, change) for each in value])
    return change(value) if isinstance(value, Tensor) else value


def _signature(values: Any, is_pointwise: bool) -> Hashable:
    """All that can decide a result's layout. The numbers given to a pointwise operator count only by their type."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is DeviceTensor:
            parts.append(value.form)
        elif kind is list or kind is tuple:
            parts.append(_signature(value, False))
        elif kind is int or kind is float or kind is bool:
            parts.append(kind if is_pointwise else (kind, value))
        elif isinstance(value, Tensor):
            parts.append(("host", Layout.of(value)))
        else:
            parts.append(value)
    return tuple(parts)
