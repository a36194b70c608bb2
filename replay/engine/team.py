"""The processes that share a replay. Alone, a process is a team of one."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, distributed


class Team:
    rank = 0
    size = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def is_last(self) -> bool:
        return self.rank == self.size - 1

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        return value

    def least(self, number: int) -> int:
        """The smallest of every rank's number."""
        return number

    def finish(self) -> None:
        """Wait until every rank has done its part of the job."""

    def send(self, tensor: Tensor, rank: int) -> None:
        raise ValueError(f"a team of one has no rank {rank}")

    def receive(self, into: Tensor, rank: int) -> Tensor:
        raise ValueError(f"a team of one has no rank {rank}")


class DistributedTeam(Team):
    """Ranks pass activations to their neighbours. Everything else goes through the store, which they must share."""

    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self.is_busy = False

    def broadcast(self, value: Any) -> Any:
        box = [value]
        distributed.broadcast_object_list(box, src=0, device=torch.device("cpu"))
        self.is_busy = box[0] is not None
        return box[0]

    def least(self, number: int) -> int:
        distributed.all_reduce(box := torch.tensor([number]), distributed.ReduceOp.MIN)
        return int(box)

    def finish(self) -> None:
        self.least(0)
        self.is_busy = False

    def send(self, tensor: Tensor, rank: int) -> None:
        distributed.send(tensor.contiguous(), rank)

    def receive(self, into: Tensor, rank: int) -> Tensor:
        distributed.recv(into, rank)
        return into


CURRENT: ContextVar[Team | None] = ContextVar("team", default=None)
