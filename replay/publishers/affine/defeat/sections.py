"""A turn's batch and the explanation of its RED, as sections of a report."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from replay.explain.defeat import SECTION, Defeat, gain_to_aim_for, quoted_reason
from replay.explain.figures import number
from replay.explain.noise import Kind
from replay.findings import Attempt
from replay.publishers.affine.defeat import answers, batch
from replay.publishers.affine.defeat.batch import Rollout, Totals
from replay.publishers.affine.defeat.margin import Margin, margin_of
from replay.publishers.affine.gate.records import GateAudit, Records
from replay.publishers.affine.gate.scoring import Grades
from replay.wording import count

if TYPE_CHECKING:
    from replay.publishers.affine.turn.inputs import TurnInputs


def sections_of_turn(inputs: "TurnInputs", records: Records, audit: GateAudit) -> dict[str, Any]:
    """For `replay turn`, where the miner's own file may stand in for the withheld records."""
    rollouts = batch.published_rollouts(inputs.turn)
    if not rollouts and inputs.options.batch:
        rollouts = Attempt(lambda: _rollouts_of_file(inputs)).or_none() or []
    sections = sections_of_gate(records, audit, rollouts)
    sections["batch"] |= {"groups": batch.groups_of(rollouts), "rollouts": rollouts}
    return sections


def sections_of_gate(records: Records, audit: GateAudit, rollouts: Sequence[Rollout] = ()) -> dict[str, Any]:
    """The batch's totals if there is a turn.json, and an explanation if the decision was RED."""
    sections: dict[str, Any] = {}
    totals = None
    if records.turn:
        rollouts = rollouts or batch.published_rollouts(records.turn)
        totals = Totals.of(records.turn, rollouts)
        sections["batch"] = {"free_file": records.turn.is_free_file, "totals": asdict(totals)}
    if records.first("decision") == "red":
        defeat = _judged_defeat(records, audit)
        _add_batch(defeat, totals)
        if records.turn and not rollouts:
            defeat.unknown.append(f"Its rollouts are {'withheld' if records.turn.is_withheld else 'missing'}.")
        sections[SECTION] = [defeat.as_data()]
    return sections


def _rollouts_of_file(inputs: "TurnInputs") -> list[Rollout]:
    rollouts: list[Rollout] = []
    weighting = inputs.recipe().weighting
    for place, (group, rewards) in enumerate(zip(inputs.groups(), inputs.rewards(), strict=True)):
        for row, reward, advantage in zip(group.rows, rewards, weighting.advantages(rewards), strict=True):
            rollouts.append(
                {"row": len(rollouts), "group": place, "outcome": row.outcome, "tokens": row.length}
                | {"capped": row.capped, "reward": reward, "advantage": number(advantage)}
                | {"kept_tokens": None, "outside_tokens": None}
            )
    return rollouts


def _judged_defeat(records: Records, audit: GateAudit) -> Defeat:
    defeat = Defeat(f"turn {records.epoch} lost", has_run_noise=records.is_of_a_round)
    reason = quoted_reason("; ".join(records.first("reasons") or ()))
    if records.was_not_judged:
        defeat.margin.append(f"It was never judged, so this RED says nothing of the batch. {reason}")
        return defeat
    margin = margin_of(records, audit.decision)
    defeat.shortfalls = margin.shortfalls
    if not margin.shortfalls:
        defeat.margin.append(f"No public figure misses a public threshold. {reason}")
    elif margin.bar is not None and margin.se and margin.shortfalls[0].rule == "gain":
        defeat.to_try.append(gain_to_aim_for(margin.bar, margin.se))
    if audit.grades:
        _add_graded_answers(defeat, audit.grades, margin)
    else:
        _add_stated_answers(defeat, records)
    return defeat


def _add_graded_answers(defeat: Defeat, grades: Grades, margin: Margin) -> None:
    defeat.changes = answers.changes_in_cells(grades)
    is_weighted = len(set(grades.weights.values())) > 1
    defeat.basis = f"on {count(len(grades.weights), 'paired task')}" + (
        ", weighted as by the gate" if is_weighted else ""
    )
    samples = {grades.candidate[task].n for task in grades.weights}
    for shortfall in margin.shortfalls:
        # Only then is every answer worth the same.
        if shortfall.rule == "gain" and len(margin.shortfalls) == 1 and not is_weighted and len(samples) == 1:
            answered = len(grades.weights) * min(samples)
            lacking = math.floor(round(shortfall.gap * answered, 6)) + 1
            defeat.margin.append(f"That is about {count(lacking, 'correct answer')} of {answered:,}.")
    if defeat.changes and not {"wrong", "unresolved"} <= {each.measure for each in defeat.changes}:
        defeat.unknown.append("The cells do not all tell wrong answers from unresolved ones.")


def _add_stated_answers(defeat: Defeat, records: Records) -> None:
    defeat.changes = [*answers.stated_changes(records), *answers.changes_by_environment(records)]
    defeat.basis = "by the publisher's figures"
    lacking = ["wrong", "unresolved"]
    if all(each.measure != "capped" for each in defeat.changes):
        lacking.append("capped")
    kinds = f"{', '.join(lacking[:-1])} and {lacking[-1]}"
    defeat.unknown.append(f"The gate's grades are withheld or missing, so the change in {kinds} answers is not known.")
    if records.round and records.round.has("drawn_ids") and all(c.kind is not Kind.ENVIRONMENT for c in defeat.changes):
        defeat.unknown.append("No gain by environment is stated.")


def _add_batch(defeat: Defeat, totals: Totals | None) -> None:
    if totals is None:
        defeat.unknown.append("There is no turn.json at hand, so nothing is known of the batch.")
        return
    defeat.batch = totals.sentences()
    defeat.to_try += totals.remedies()
