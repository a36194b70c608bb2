"""The head's score at each turn, and who the rule of pay names after it."""

from typing import Any

from replay.findings import Attempt
from replay.publishers.affine.ledger.history import History
from replay.publishers.affine.ledger.pay import MAX_PAYEES
from replay.publishers.affine.publisher import K1
from replay.publishers.standing import StepStanding, standing_section


def standing_of(history: History) -> dict[str, Any]:
    steps = []
    paid: list[int] = []
    for epoch in history.turns:
        uid = epoch.get("uid")
        if epoch.verdict == "green" and uid is not None:
            paid = [uid, *(other for other in paid if other != uid)][:MAX_PAYEES]
        steps.append(StepStanding(str(epoch.number), epoch.get("h_pass"), paid))
    payees = Attempt(lambda: history.files[K1].each("payees")).or_none() if K1 in history.files else None
    paid_now = [
        {"uid": payee.hint("uid"), "step": payee.hint("green_epoch")}
        for payee in payees or ()
        if payee.hint("still_registered", True)
    ]
    return standing_section("turn", steps, paid_now)
