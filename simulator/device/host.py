"""The host's side of the pretend device: which memory is pinned, and zeros that take no memory."""

import bisect
import mmap
import threading
import weakref

import torch
from torch import Tensor

LARGE_BYTES = 2**16
"""From this size, zeros are left to the operating system, which gives a page only when it is written."""


class AddressRanges:
    """The memory of some living tensors. A tensor made from a numpy view of one lies in it too."""

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int]] = []
        self._freed: list[tuple[int, int]] = []
        self._lock = threading.Lock()

    def add(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        addresses = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        with self._lock:
            self._forget_freed()
            bisect.insort(self._ranges, addresses)
        weakref.finalize(storage, self._freed.append, addresses)
        return tensor

    def __contains__(self, tensor: Tensor) -> bool:
        address = tensor.untyped_storage().data_ptr()
        with self._lock:
            self._forget_freed()
            place = bisect.bisect_left(self._ranges, (address + 1,))
            return place > 0 and address < self._ranges[place - 1][1]

    def _forget_freed(self) -> None:
        while self._freed:
            del self._ranges[bisect.bisect_left(self._ranges, self._freed.pop())]


def untouched_zeros(like: Tensor) -> Tensor:
    """On the host, with the shape and type of a contiguous tensor that may be anywhere."""
    pages = mmap.mmap(-1, like.nbytes, access=mmap.ACCESS_COPY)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=like.dtype).set_(storage, 0, like.shape, like.stride())
