"""Settings of the processor and of torch that would change a fold's bits, held still and then put back."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_SUBNORMAL = np.array([1], np.uint32).view(np.float32)
_FULL_PRECISIONS = ("none", "ieee")


def _flushes_subnormals() -> bool:
    with np.errstate(all="ignore"):
        return not (_SUBNORMAL + _SUBNORMAL).view(np.uint32)[0]


@contextmanager
def keeping_subnormals() -> Iterator[None]:
    """`torch.set_flush_denormal` holds for numpy too, and a thread inherits it from the one that starts it."""
    if not _flushes_subnormals():
        yield
        return
    import torch

    torch.set_flush_denormal(False)
    try:
        yield
    finally:
        torch.set_flush_denormal(True)


class _FullPrecision:
    """The precision of torch's CPU products is one setting for all threads, so the last to leave puts it back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._callers_precision = "none"

    @contextmanager
    def held(self, backend: Any) -> Iterator[None]:
        with self._lock:
            if self._users == 0:
                self._callers_precision = backend.fp32_precision
                if self._callers_precision not in _FULL_PRECISIONS:
                    backend.fp32_precision = "ieee"
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0 and self._callers_precision not in _FULL_PRECISIONS:
                    self._put_back(backend)

    def _put_back(self, backend: Any) -> None:
        # A backend that only followed torch.backends.fp32_precision must go on following it.
        backend.fp32_precision = "none"
        if backend.fp32_precision != self._callers_precision:
            backend.fp32_precision = self._callers_precision


_FULL_PRECISION = _FullPrecision()


@contextmanager
def plain_torch() -> Iterator[None]:
    """One thread for each kernel, and products in full fp32. Threads started inside have both as well."""
    import torch

    backends: Any = torch.backends
    threads = torch.get_num_threads()
    if threads != 1:
        torch.set_num_threads(1)
    try:
        with _FULL_PRECISION.held(backends.mkldnn.matmul):
            yield
    finally:
        if threads != 1:
            torch.set_num_threads(threads)
