"""The processes that share a replay. Alone, a process is a team of one."""

from typing import Any

from torch import Tensor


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
        """The smallest of every rank's number. It is also where ranks wait for each other."""
        return number

    def send(self, tensor: Tensor, rank: int) -> None:
        raise ValueError(f"a team of one has no rank {rank}")

    def receive(self, into: Tensor, rank: int) -> Tensor:
        raise ValueError(f"a team of one has no rank {rank}")
