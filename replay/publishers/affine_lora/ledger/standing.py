"""The head's score in each round, and who the rule of pay names after it."""

from collections.abc import Sequence
from typing import Any

from replay.findings import Attempt
from replay.publishers.affine_lora.ledger.pay import paid_after, pruning_rounds
from replay.publishers.affine_lora.ledger.reign import Reign
from replay.publishers.affine_lora.record import Round
from replay.publishers.standing import StepStanding, standing_section


def standing_of(records: Sequence[Round], reign: Attempt[Reign]) -> dict[str, Any]:
    paid = Attempt(lambda: _paid_by_round(reign())).or_none() or {}
    steps = [StepStanding(each.id, each.hint("null_pass_rate"), paid.get(each.number, ())) for each in records]
    listed = [] if reign.error else reign().manifest.hint("paid_kings", [])
    return standing_section("round", steps, ({"uid": row.get("uid"), "step": row.get("round_id")} for row in listed))


def _paid_by_round(run: Reign) -> dict[int, list[int]]:
    """Kings from before the rounds at hand count only if no round can have dropped any of them."""
    wins = {king.number: king for king in run.wins()}
    pruning, starts_whole = pruning_rounds(run)
    paid = run.earlier_kings() if starts_whole else []
    by_round = {}
    for number in sorted(run.rounds):
        won = [wins[number]] if number in wins else []
        paid = paid_after(paid, won, pruning & {number}, run.params["kings_window"])
        by_round[number] = [king.uid for king in paid]
    return by_round
