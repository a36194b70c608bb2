"""The trainer's micro-batch plan. We only check it: our own sums do not depend on it."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Packing:
    token_budget: int
    max_rows: int
    ranks: int


def pack(sizes: Sequence[int], rule: Packing) -> list[list[list[int]]]:
    """For each rank its bins, and for each bin its rows: first fit by falling size, then to the least loaded rank."""
    bins: list[list[int]] = []
    totals: list[int] = []
    for row in sorted(range(len(sizes)), key=lambda row: -sizes[row]):
        for index, members in enumerate(bins):
            if totals[index] + sizes[row] <= rule.token_budget and len(members) < rule.max_rows:
                members.append(row)
                totals[index] += sizes[row]
                break
        else:
            bins.append([row])
            totals.append(sizes[row])
    ranks: list[list[list[int]]] = [[] for _ in range(rule.ranks)]
    loads = [0] * rule.ranks
    for total, members in sorted(zip(totals, bins, strict=True), key=lambda entry: (-entry[0], entry[1])):
        rank = loads.index(min(loads))
        ranks[rank].append(sorted(members))
        loads[rank] += total
    return ranks


def rank_tokens(plan: list[list[list[int]]], sizes: Sequence[int]) -> list[int]:
    """The load of each rank."""
    return [sum(sizes[row] for members in bins for row in members) for bins in plan]
