"""The queue: each miner gets one turn, in order of registration, unless the operator grants one."""

from replay.document import Document
from replay.findings import Findings, check
from replay.publishers.affine.ledger.history import Epoch, History, describe_span, warn_of
from replay.publishers.affine.publisher import K1
from replay.trust import Basis, CannotRunError
from replay.wording import join_truncated

_OWNER_UID = 0
"""The publisher leaves this uid out of the queue."""

_IDENTITIES_BY_RULE: dict[str, list[tuple[str, ...]]] = {
    "registration-once": [("uid", "hotkey", "reg_block")],
    "hotkey-once": [("hotkey",)],
    "hotkey-registration-once": [("hotkey",), ("uid", "reg_block")],
}
"""Under each `queue_rule`, two rows are one miner's if they agree on all keys of any identity."""


@check("ledger.turns")
def check_one_turn_each(found: Findings, history: History) -> str:
    """No miner had a second turn, except by a grant or after a first that was never scored."""
    file = history.require_k1()
    turns = history.k1_turns
    served = [*file.each("queue.served", optional=True), *(epoch.rows[K1] for epoch in turns)]
    granted = []
    retried = []
    for epoch in turns:
        row = epoch.rows[K1]
        if row.get("uid") == _OWNER_UID:
            found.equal(row.where("uid"), "any but the owner's", _OWNER_UID)
        rule = row.get("queue_rule", file.get("queue.queue_rule"))
        if rule is None:
            found.note(Basis.UNREAD, f"{row.where('queue_rule')} is missing")

        earlier = _earlier_turns(epoch, served, rule)
        if row.get("queue_position", 0) < 0:  # How the publisher marks a grant.
            granted.append(epoch)
        elif earlier and all(_is_listed_unscored(history, number) for number in earlier):
            retried.append(epoch)
        elif earlier:
            message = (
                f"{row.where('hotkey')} expected a miner not yet served under {rule}, "
                f"found uid {row.get('uid')}, served at epoch {join_truncated(earlier)} "
                f"and now at {epoch.number} with no grant"
            )
            if any(number in history.epochs for number in earlier):
                found.note(Basis.RECORD, message)
            else:
                # Without its row, the first turn may have been one that was never scored.
                found.note(Basis.INFERENCE, message)

    explanation = "a turn granted by the operator, which goes first and may be a second one"
    warn_of(found, granted, note="grant", explanation=explanation)
    explanation = "a second turn, after a first that was never scored"
    warn_of(found, retried, note="second turn", explanation=explanation)
    return f"no miner had a second turn, over {describe_span(turns)}"


def _earlier_turns(epoch: Epoch, served: list[Document], rule: str) -> list[int]:
    """The epochs before this one at which its miner was served."""
    row = epoch.rows[K1]
    earlier = set()
    for keys in _IDENTITIES_BY_RULE.get(rule, ()):
        if any(row.get(key) is None for key in keys):
            continue
        for other in served:
            if all(other.get(key) == row[key] for key in keys):
                earlier.add(other.get("epoch_index", epoch.number))
    return sorted(number for number in earlier if number < epoch.number)


def _is_listed_unscored(history: History, number: int) -> bool:
    return number in history.epochs and history.epochs[number].get("z") is None


@check("ledger.queue")
def check_order(found: Findings, history: History) -> str:
    """Turns and waiting seats are in order of registration.

    Readiness is not public, and stale seats go to the back, so an odd order is never more than a
    warning.
    """
    file = history.require_k1()
    queued = [epoch for epoch in history.k1_turns if _states_its_place(epoch.rows[K1])]
    registrations = [(epoch.rows[K1]["reg_block"], epoch.rows[K1].get("uid", 0)) for epoch in queued]
    jumped = []
    for place, epoch in enumerate(queued):
        passed_over = {later for later in registrations[place + 1 :] if later < registrations[place]}
        if len(passed_over) > epoch.rows[K1]["queue_position"]:
            jumped.append(epoch)
    explanation = "more earlier registrations were waiting than its queue position allows"
    warn_of(found, jumped, note="out of order", explanation=explanation)

    waiting = [
        (seat.get("registration_block", 0), seat.get("uid", 0))
        for seat in file.each("queue.next", optional=True)
        if seat.get("position", 0) >= 0 and not seat.get("grant")
    ]
    if waiting != sorted(waiting):
        found.note(
            Basis.ODDITY, f"{file.where('queue.next')} is not in order of registration; stale seats go to the back"
        )
    if not queued:
        raise CannotRunError("no turn states its place in the queue", excused=True)
    return f"the turns fit the order of registration, over {describe_span(queued)}"


def _states_its_place(row: Document) -> bool:
    """Whether a turn came from a queue ordered by registration, and says from where in it."""
    position = row.get("queue_position")
    if position is None or position < 0:
        return False
    return row.get("reg_block") is not None and row.get("queue_rule") in _IDENTITIES_BY_RULE
