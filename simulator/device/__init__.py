"""A pretend GPU, on which code written for CUDA runs with any build of torch.

    with pretend_device(capacity=80 * 10**9) as usage:
        replay.audit_turn(1, site, device="cuda")
    print(usage.launches.total(), usage.peak_bytes)

Its tensors report `cuda:0` and carry CPU values. It refuses what CUDA refuses, and counts what a GPU would be asked to
do. Every operator finishes before it returns, so it shows no race between streams. Nor does it show a kernel's own
sums, its workspace, or the allocator's slack.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from simulator.device.dispatch import Dispatcher, in_every_thread
from simulator.device.runtime import patched_torch
from simulator.device.usage import Route, Usage

__all__ = ["Route", "Usage", "pretend_device"]


@contextmanager
def pretend_device(capacity: int = 80 * 10**9, *, shapes_only: bool = False) -> Iterator[Usage]:
    """One GPU of `capacity` bytes, for this thread and those that start meanwhile.

    With `shapes_only`, tensors have no values and copies to the host give zeros, so work of any size can be counted.
    An operator whose result's shape depends on values, such as indexing by a mask, then fails.
    """
    dispatcher = Dispatcher(Usage(capacity), shapes_only)
    with patched_torch(dispatcher), in_every_thread(dispatcher):
        yield dispatcher.usage
