"""The report's `preview` section, and the same in words. docs/preview.md lists its keys."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from replay.audit.preview.effect import Effect
from replay.audit.preview.proposal import Proposal
from replay.audit.preview.rules import Violation, is_admitted
from replay.wording import count, join_truncated

ROWS_NAMED = 8
_HOLDER = re.compile(r"(stages\[\d+\]\.)?(groups|sft)\[\d+\](\.rollouts\[\d+\])?")
"""The group or rollout that a field belongs to."""


def preview_section(proposal: Proposal, effect: Effect) -> dict[str, Any]:
    """What could not be found out is null."""
    numbers = {where: number for number, where in enumerate(proposal.places)}
    kept, rows, cost = proposal.kept.or_none(), proposal.rows.or_none(), proposal.cost.or_none()
    trimmed = None
    if kept:
        trimmed = {"prompts": proposal.prompts - kept.prompts, "rollouts": len(proposal.places) - kept.rollouts}
    by_holder = _rows_by_holder(numbers)
    return {
        "admitted": is_admitted(proposal.rulings),
        "rollouts": kept.rollouts if kept else None,
        "prompts": kept.prompts if kept else None,
        "protocol": proposal.terms.protocol,
        "at": proposal.terms.at,
        "head": proposal.terms.head,
        "violations": [
            _violation(ruling.check.id, violation, by_holder)
            for ruling in proposal.rulings
            for violation in ruling.violations
        ],
        "trimmed": trimmed,
        "no_signal": None if rows is None else [numbers[row.where] for row in rows if row.silence],
        "cost": cost.spent if cost else None,
        "budget": cost.budget if cost else None,
        "updates": cost.updates if cost else None,
        "published_step_norm": proposal.published_norm,
        **effect.figures,
        "rows": [{"row": numbers[row.where], **asdict(row), **effect.by_row.get(row.where, {})} for row in rows or ()],
    }


def _rows_by_holder(numbers: Mapping[str, int]) -> dict[str, list[int]]:
    """The rows under each rollout, group and stage."""
    rows: dict[str, list[int]] = {}
    for where, number in numbers.items():
        parts = where.split(".")
        for depth in range(1, len(parts) + 1):
            rows.setdefault(".".join(parts[:depth]), []).append(number)
    return rows


def _violation(rule: str, violation: Violation, by_holder: Mapping[str, list[int]]) -> dict[str, Any]:
    where = violation.where
    holder = _HOLDER.match(where)
    places = violation.involves or [holder[0] if holder else where]
    return {
        "rule": rule,
        "where": where or None,
        "rows": [number for place in places for number in by_holder.get(place, ())],
        "detail": violation.complaint,
        "refuses": violation.refuses,
    }


def summary_lines(proposal: Proposal) -> list[str]:
    """What is trimmed, what carries no signal, and the cost."""
    lines = []
    if kept := proposal.kept.or_none():
        size = f"{count(kept.rollouts, 'rollout')} on {count(kept.prompts, 'prompt')}"
        if cut := proposal.places[kept.rollouts :]:
            lines.append(f"The trim keeps {size} ({kept.caps}), and cuts {len(cut):,} more, from {cut[0]} on.")
        else:
            lines.append(f"It has {size}, and nothing is trimmed ({kept.caps}).")
    if rows := proposal.rows.or_none():
        silent = [number for number, row in enumerate(rows) if row.silence]
        causes = Counter(row.silence for row in rows if row.silence)
        why = "; ".join(f"{number:,} where {cause}" for cause, number in causes.items())
        named = f"{'row' if len(silent) == 1 else 'rows'} {join_truncated(silent, ROWS_NAMED)}"
        lines.append(f"No signal in {named} ({why})." if silent else "Every kept row carries a signal.")
    if cost := proposal.cost.or_none():
        share = f"{cost.spent / cost.budget:.1%} of the budget of {cost.budget:,}" if cost.budget else "with no budget"
        lines.append(f"It costs {count(cost.spent, cost.unit)} in {count(cost.updates, 'update')}, {share}.")
    return lines
