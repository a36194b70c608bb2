"""What one tile adds to one weight's gradient: either all of it, some rows at a time, or only its values at probes.

Shapes: T tokens, I and O a matrix's inputs and outputs, D hidden, P probes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from replay.bf16 import Array
from replay.checkpoints.tensors import spans
from replay.models.products import multiply, multiply_add

GATHER_COST = 200
"""One probe's own sum over tokens takes as long as this many weights of a whole product."""
GATHERED_VALUES = 2**17
"""On a CPU: tokens times probes gathered at once, which stay in its cache."""

Rounding = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Places:
    """Flat positions in a weight, on the host and on the replay's device."""

    on_host: Array
    flat: Tensor


class Addend(Protocol):
    def add_to(self, values: Tensor, rows: slice) -> None:
        """`values` is these rows of the gradient."""

    def at(self, places: Places) -> Tensor: ...


@dataclass(frozen=True)
class Whole:
    """A small weight's gradient, already formed."""

    gradient: Tensor

    def add_to(self, values: Tensor, rows: slice) -> None:
        values.add_(self.gradient[rows])

    def at(self, places: Places) -> Tensor:
        return self.gradient.take(places.flat)


@dataclass(frozen=True)
class Product:
    """dy.T @ x. The factors are in bf16 where the machine multiplies in that, and then need no `rounding`."""

    dy_TO: Tensor
    x_TI: Tensor
    rounding: Rounding | None

    def _formed(self, rows: slice) -> Tensor:
        product_OI = multiply(self.dy_TO[:, rows].T, self.x_TI)
        return self.rounding(product_OI) if self.rounding else product_OI

    def add_to(self, values: Tensor, rows: slice) -> None:
        if self.rounding or values.dtype != self.x_TI.dtype:
            values.add_(self._formed(rows))
        else:
            multiply_add(values, self.dy_TO[:, rows].T, self.x_TI)

    def at(self, places: Places) -> Tensor:
        tokens, inputs = self.x_TI.shape
        probes = len(places.flat)
        # Tensor cores form a whole product sooner than the launches of a gather take.
        if self.x_TI.is_cuda or probes * GATHER_COST >= inputs * self.dy_TO.shape[1]:
            return self._formed(slice(None)).take(places.flat)
        outputs_P, inputs_P = places.flat // inputs, places.flat % inputs
        sums_P = self.x_TI.new_empty(probes)
        for start, stop in spans(probes, max(1, GATHERED_VALUES // tokens)):
            dy_TP = self.dy_TO.index_select(1, outputs_P[start:stop])
            x_TP = self.x_TI.index_select(1, inputs_P[start:stop])
            wide = torch.promote_types(x_TP.dtype, torch.float32)
            sums_P[start:stop] = dy_TP.to(wide).mul_(x_TP).sum(0)
        return self.rounding(sums_P) if self.rounding else sums_P


@dataclass(frozen=True)
class Scattered:
    """An embedding's gradient: each token's dx, added to one row. Rows outside the matrix get none."""

    rows_T: Array
    dx_TD: Callable[[], Tensor]
    """It may be on disk, and most tiles have no token in most slices of a large vocabulary."""
    prototype: Tensor
    width: int

    def _add(self, values: Tensor, tokens: Array, rows: Array) -> None:
        if len(tokens):
            source, target = (torch.from_numpy(each).to(values.device) for each in (tokens, rows))
            values.index_add_(0, target, self.dx_TD()[source])

    def add_to(self, values: Tensor, rows: slice) -> None:
        tokens = np.flatnonzero((self.rows_T >= rows.start) & (self.rows_T < rows.stop))
        self._add(values, tokens, self.rows_T[tokens] - rows.start)

    def at(self, places: Places) -> Tensor:
        rows_P, columns_P = np.divmod(places.on_host, self.width)
        tokens = np.flatnonzero(np.isin(self.rows_T, rows_P))
        met, homes = np.unique(self.rows_T[tokens], return_inverse=True)
        # The last row stays 0, for the probes that no token meets.
        sums = self.prototype.new_zeros(len(met) + 1, self.width)
        self._add(sums, tokens, homes)
        homes_P = np.where(np.isin(rows_P, met), np.searchsorted(met, rows_P), len(met))
        return sums.take(torch.from_numpy(homes_P * self.width + columns_P).to(sums.device))
