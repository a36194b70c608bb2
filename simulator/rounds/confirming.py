"""The retest of the previous round's winner."""

from dataclasses import dataclass

from simulator.rounds import judging
from simulator.rounds.conduct import Lie
from simulator.rounds.contest import Contest
from simulator.rounds.ledger import Win
from simulator.rounds.lineage import Head
from simulator.rounds.opening import Opening
from simulator.wire import Json


@dataclass(frozen=True)
class Pending:
    """A winner that awaits its retest. If `deferred`, its stacked head is not installed yet, and `lie` waits too."""

    win: Win
    stacked: Head
    trained_on: set[str]
    deferred: bool
    lie: Lie


def _obstacle(opening: Opening) -> str | None:
    if opening.plan.failed_box:
        return "the box failed"
    if opening.plan.stopped_at_limit:
        return "the round stopped early"
    if opening.plan.retest == "no_decision":
        return "the other model could not be scored"
    return None


def _figures(result: judging.Estimate, new_rate: float, old_rate: float, count: int) -> Json:
    return vars(result) | {
        "n_tasks": count,
        "new_pass_rate": new_rate,
        "new_head_pass_rate": new_rate,
        "old_pass_rate": old_rate,
        "old_head_pass_rate": old_rate,
    }


def retest(pending: Pending, opening: Opening, contest: Contest | None) -> Json:
    """The keys that a confirming round adds to its round.json."""
    king = pending.win.king
    obstacle = _obstacle(opening)
    other = None
    confirmed = False
    figures = _figures(judging.Estimate(0.0, 0.0, 0.0), 0.0, 0.0, 0)
    reason = f"no_decision: {obstacle}"
    if contest and not obstacle:
        draw = opening.draw
        head = contest.head_outcomes
        other = contest.box.retest(head, king["z"], deferred=pending.deferred, passes=opening.plan.retest == "passes")
        new, old = (other, head) if pending.deferred else (head, other)
        positions = draw.scored_positions()
        result = judging.compare(draw, new, old, positions)
        new_rate = judging.pass_rate(draw, new, positions)
        figures = _figures(result, new_rate, judging.pass_rate(draw, old, positions), len(positions))
        confirmed = opening.lie.confirmed(judging.is_confirmed(opening.params, result, king["z"]))
        reason = "the gain held on fresh tasks" if confirmed else "the gain did not hold on fresh tasks"
    confirmation = figures | {
        "pending_round_id": king["round_id"],
        "pending_uid": king["uid"],
        "parent_version_id": pending.stacked.record["parent_version_id"],
        "new_version_id": pending.stacked.id,
        "excluded_training_prompts": len(pending.trained_on),
        "confirmed": confirmed,
        "paid": confirmed,
        "payout_status": "paid" if confirmed else "unpaid",
        "reason": reason,
    }
    if pending.deferred:
        confirmation["merged"] = confirmed
    return {"confirmation": confirmation, "parent_outcomes": other, "parent_error": obstacle}
