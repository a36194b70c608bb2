"""Why a round's winner was not confirmed by the next round's retest."""

from replay.explain.defeat import Defeat, quoted_reason
from replay.explain.figures import number, rate, whole
from replay.explain.noise import CORRECT, Change, Kind
from replay.explain.shortfalls import Shortfall, of_the_bar
from replay.findings import Attempt
from replay.publishers.affine_lora.defeat.answers import Comparison
from replay.publishers.affine_lora.gate.confirmation import retest_bar, retest_outcomes
from replay.publishers.affine_lora.gate.scoring import TIE
from replay.publishers.affine_lora.params import Params
from replay.publishers.affine_lora.publisher import RoundsPublisher
from replay.publishers.affine_lora.record import Entry, Round
from replay.publishers.miner import NamedMiner


def _last_winner(publisher: RoundsPublisher, record: Round) -> Entry | None:
    before = publisher.any_record(record.number - 1)
    return before.known_winner if before else None


def is_retest_of(miner: NamedMiner, publisher: RoundsPublisher, record: Round) -> bool:
    """Whether this round retests the miner. A retest names only the UID, so the hotkey is the last winner's."""
    uid = record.hint("confirmation.pending_uid")
    if uid is None or not miner.is_named:
        return False
    winner = _last_winner(publisher, record)
    return miner.matches(uid, winner.row.hint("hotkey") if winner and winner.row.hint("uid") == uid else None)


def retest_defeat(
    publisher: RoundsPublisher, record: Round, params: Params | None, *, is_checked: bool
) -> Defeat | None:
    """In the round that holds the retest. Its outcomes are read only if they were found to give its figures."""
    winner = _last_winner(publisher, record)
    defeat = stated_retest_defeat(record, params, number(winner.row.hint("z")) if winner else None)
    if defeat and defeat.changes and is_checked:
        comparison = Comparison(record.draw, *retest_outcomes(record))
        defeat.changes, defeat.basis = comparison.changes(), comparison.basis
    return defeat


def stated_retest_defeat(record: Round, params: Params | None, winning_z: float | None) -> Defeat | None:
    """From a round's `confirmation` alone. None unless that says that the winner was not confirmed."""
    stated = record.part("confirmation")
    if stated.hint("confirmed") is not False:
        return None
    defeat = Defeat(f"UID {stated.hint('pending_uid', '?')} was not confirmed")
    tasks, gain = whole(stated.hint("n_tasks")), number(stated.hint("delta"), -1, 1)
    if not tasks or gain is None:
        opening = "It was not retested." if tasks == 0 else "The retest's figures are missing."
        defeat.margin = [opening, quoted_reason(stated.hint("reason"))]
        return defeat

    se = rate(stated.hint("se")) or None
    rates = rate(stated.hint("old_pass_rate")), rate(stated.hint("new_pass_rate"))
    defeat.changes = [Change(Kind.ANSWERS, CORRECT, gain, se, tasks, *rates)]
    defeat.basis = "by the publisher's figures"
    bars = Attempt(lambda: [retest_bar(params)] if params else []).or_none()
    if bars:
        defeat.shortfalls = _shortfalls(gain, se, number(stated.hint("z")), winning_z, bars[0])
    else:
        defeat.unknown.append(f"The bars of {record.id} are not at hand.")
    if not defeat.shortfalls:
        defeat.margin.append(quoted_reason(stated.hint("reason")))
    defeat.margin.append(f"This is the retest, on {record.id}'s fresh tasks, against the head without its adapter.")
    return defeat


def _shortfalls(
    gain: float, se: float | None, z: float | None, winning_z: float | None, bar: float | None
) -> list[Shortfall]:
    """`bar` is None where a positive gain is enough."""
    if bar is None:
        return [Shortfall("gain", gain, 0.0)] if gain <= TIE else []
    shortfalls = []
    if z is not None and z <= bar:
        shortfalls.append(of_the_bar(z, bar, gain, se))
    if winning_z is not None and winning_z <= bar:
        shortfalls.append(Shortfall("winning_z", winning_z, bar))
    return shortfalls
