"""A report's `sampling` section as tables, and as the passages that a page marks."""

from collections.abc import Iterator
from typing import Any

from replay.rendering.grid import Grid, cell

_ORDER = ("not followed", "unclear", "followed")


def finding_in_brief(section: dict[str, Any] | None) -> str:
    """For a headline, which may be quoted alone."""
    if not section:
        return ""
    if section["contract"]:
        return ", ".join(f"{number:,} {word}" for word, number in section["counts"].items() if number)
    found = {pool["likeness"] for pool in section["pools"] if pool["is_claimed"]}
    if "unlike" in found:
        return f"{'some' if 'like' in found else 'the'} text is unlike its model"
    return "its model could have written what was tested" if "like" in found else ""


def sampling_grids(section: dict[str, Any] | None) -> Iterator[Grid]:
    """Only what stands out. The JSON has every row."""
    if not section:
        return
    rows = [row for row in section["rows"] if row["strays"] and section["contract"]]
    if rows:
        rows.sort(key=lambda row: _ORDER.index(row["finding"]))
        columns = "row", "finding", "tokens", "score (chance: 0)", "strays", "first strays"
        yield Grid(
            "Rollouts with stray tokens",
            columns,
            [*map(_row, rows)],
        )
    groups = [pool for pool in section["pools"] if pool["is_group"]]
    pools = [pool for pool in groups if pool["likeness"] == "unlike"]
    if 0 < len(pools) < len(groups):
        yield Grid(
            "Groups unlike their model", ("group", "tokens", "outside the support", "mean rank"), [*map(_pool, pools)]
        )


def _row(row: dict[str, Any]) -> list[str]:
    score = "-" if row["score"] is None else f"{row['score']:z.2f}"
    first = ", ".join(map(str, row["strays"][:3]))
    return [cell(row["row"]), row["finding"], cell(row["tokens"]), score, cell(len(row["strays"])), first]


def _pool(pool: dict[str, Any]) -> list[str]:
    return [pool["name"], cell(pool["tokens"]), f"{pool['outside_share']:.2%}", f"{pool['mean_rank']:.3f}"]


def passages_view(section: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Each passage with its row's figures, the furthest from the contract first."""
    if not section:
        return []
    rows = {(row["of"], row["row"]): row for row in section["rows"]}
    passages = [rows[each["of"], each["row"]] | each for each in section["passages"]]
    return sorted(passages, key=lambda each: _ORDER.index(each["finding"]))
