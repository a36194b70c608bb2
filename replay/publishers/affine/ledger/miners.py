"""Miners: whoever is credited with a turn, and paid for it, must be the miner whose batch it trained."""

from replay.document import Document
from replay.findings import Findings, check
from replay.publishers.affine.gate import claims
from replay.publishers.affine.ledger.history import Epoch, History
from replay.publishers.affine.ledger.pay import MAX_PAYEES
from replay.publishers.affine.publisher import K1
from replay.publishers.affine.turn.miner import compare_credit
from replay.publishers.affine.turn.record import Turn
from replay.trust import Basis, nothing_to_check
from replay.wording import count, join_truncated


@check("ledger.miners")
def check_miners(found: Findings, history: History) -> str:
    """The indexes name the same miner for each turn, and each payee is the miner in that turn's own file."""
    repeated = [epoch for epoch in history.turns if epoch.records.count_files_stating("uid") > 1]
    for epoch in repeated:
        epoch.records.require_agreement(found, ("uid",))
    confirmed = _compare_payees_with_turns(found, history)
    if not repeated and not confirmed:
        raise nothing_to_check("no second file names the miner of any turn")
    return f"the indexes name the same miner in {count(len(repeated), 'turn')}; {count(confirmed, 'payee')} trained"


def _compare_payees_with_turns(found: Findings, history: History) -> int:
    """Returns how many paid turns could be read."""
    if history.publisher is None or K1 not in history.files:
        return 0
    confirmed = 0
    unpublished = []
    with found.allow_missing():
        for payee in history.files[K1].each("payees", optional=True)[:MAX_PAYEES]:
            with found.allow_missing():
                number = payee["green_epoch"]
                turn = history.publisher.side_turn(number)
                if turn is None:
                    unpublished.append(number)
                    continue
                _compare_with_turn(found, payee, turn, history.epochs.get(number))
                confirmed += 1
    if unpublished:
        shown = join_truncated(unpublished, MAX_PAYEES)
        found.note(Basis.ODDITY, f"no turn.json shows whose batch was paid for at epochs {shown}")
    return confirmed


def _compare_with_turn(found: Findings, payee: Document, turn: Turn, epoch: Epoch | None) -> None:
    own = claims.of_turn(turn)
    other_runs = epoch.records.other_runs if epoch else []
    if own.get("candidate") and any(claim.get("candidate") == own.get("candidate") for claim in other_runs):
        found.note(Basis.UNEXPLAINED, f"{payee.where()} is paid for a run that replaced the one in {turn.name}")
        return
    compare_credit(found, turn, payee)
    if epoch and own.get("decision") and not epoch.is_overridden:
        epoch.records.require_equal(found, {"decision": own.get("decision")})
