"""The queue: each miner gets one turn, in order of registration, unless the operator grants one."""

from bisect import bisect_right

from replay.document import Document
from replay.findings import Findings, check
from replay.publishers.affine.ledger.history import Epoch, History, describe_span, warn_of
from replay.publishers.affine.publisher import K1
from replay.trust import Basis, basis_of_difference, nothing_to_check
from replay.wording import join_truncated

_OWNER_UID = 0
"""The publisher leaves this uid out of the queue."""

_IDENTITIES_BY_RULE: dict[str, list[tuple[str, ...]]] = {
    "registration-once": [("uid", "hotkey", "reg_block")],
    "hotkey-once": [("hotkey",)],
    "hotkey-registration-once": [("hotkey",), ("uid", "reg_block")],
}
"""Under each `queue_rule`, two rows are one miner's if they agree on all keys of any identity."""
_FIRST_RULE = "fewest-turns"
"""It allows any number of turns."""
_IDENTITIES = {keys for identities in _IDENTITIES_BY_RULE.values() for keys in identities}
_EARLIER_KEPT = 8
"""Of one miner's turns. More would only make a longer message, at a cost that grows with their square."""

_Identity = tuple[tuple[str, ...], tuple[object, ...]]
"""Some keys of a row, and their values."""


@check("ledger.turns")
def check_one_turn_each(found: Findings, history: History) -> str:
    """No miner had a second turn, except by a grant or after a first that was never scored."""
    file = history.require_k1()
    turns = history.k1_turns
    served = [epoch.rows[K1] for epoch in turns]
    with found.allow_missing():
        served += file.each("queue.served", optional=True)
    epochs_of = _epochs_by_identity(served)
    granted = []
    retried = []
    unknown = []
    for epoch in turns:
        row = epoch.rows[K1]
        with found.allow_missing():
            if row.get("uid") == _OWNER_UID:
                found.equal(row.where("uid"), "any but the owner's", _OWNER_UID, basis=_basis(row))
            rule = row.get("queue_rule") or file.get("queue.queue_rule") or row["queue_rule"]
            earlier = _earlier_turns(epoch, epochs_of, rule)
            if rule not in _IDENTITIES_BY_RULE and rule != _FIRST_RULE:
                unknown.append(epoch)
            elif row.get("queue_position", 0) < 0:  # How the publisher marks a grant.
                granted.append(epoch)
            elif earlier and all(_is_listed_unscored(history, number) for number in earlier):
                retried.append(epoch)
            elif earlier:
                _note_second_turn(found, history, row, rule, earlier)

    explanation = "a turn granted by the operator, which goes first and may be a second one"
    warn_of(found, granted, note="grant", explanation=explanation)
    explanation = "a second turn, after a first that was never scored"
    warn_of(found, retried, note="second turn", explanation=explanation)
    warn_of(found, unknown, note="unknown rule", explanation="the queue_rule is not one that we know")
    has_rule = any(
        epoch.in_index(K1, "queue_rule", file.hint("queue.queue_rule")) in _IDENTITIES_BY_RULE for epoch in turns
    )
    if not has_rule or len({row.hint("epoch_index") for row in served}) < 2:
        raise nothing_to_check("there are not two turns to compare under a rule of one turn each")
    return f"no miner had a second turn, over {describe_span(turns)}"


def _basis(row: Document) -> Basis:
    return basis_of_difference(in_summary=True, is_outcome=True, is_stale=row.is_stale)


def _note_second_turn(found: Findings, history: History, row: Document, rule: str, earlier: list[int]) -> None:
    basis = _basis(row)
    # Without its row, the first turn may have been one that was never scored. Without a position, this may be a grant.
    if not any(number in history.epochs for number in earlier) or not row.has("queue_position"):
        basis = Basis.UNEXPLAINED
    found.note(
        basis,
        f"{row.where('hotkey')} expected a miner not yet served under {rule}, "
        f"found uid {row.get('uid')}, served at epoch {join_truncated(earlier)} "
        f"and now at {row['epoch_index']} with no grant",
    )


def _identity(row: Document, keys: tuple[str, ...]) -> _Identity | None:
    values = tuple(row.hint(key) for key in keys)
    return None if None in values else (keys, values)


def _epochs_by_identity(served: list[Document]) -> dict[_Identity, list[int]]:
    """The first epochs at which each miner was served."""
    epochs: dict[_Identity, set[int]] = {}
    for row in served:
        number = row.hint("epoch_index")
        for keys in _IDENTITIES:
            identity = _identity(row, keys)
            if identity and number is not None:
                epochs.setdefault(identity, set()).add(number)
    return {identity: sorted(numbers)[:_EARLIER_KEPT] for identity, numbers in epochs.items()}


def _earlier_turns(epoch: Epoch, epochs_of: dict[_Identity, list[int]], rule: str) -> list[int]:
    """The epochs before this one at which its miner was served."""
    identities = [_identity(epoch.rows[K1], keys) for keys in _IDENTITIES_BY_RULE.get(rule, ())]
    served = {number for identity in identities if identity for number in epochs_of[identity]}
    return sorted(number for number in served if number < epoch.number)


def _is_listed_unscored(history: History, number: int) -> bool:
    return number in history.epochs and history.epochs[number].get("z") is None


@check("ledger.queue", advice=True)
def check_order(found: Findings, history: History) -> str:
    """Turns and waiting seats are in order of registration.

    Readiness is not public, and stale seats go to the back, so an odd order is never more than a
    warning.
    """
    file = history.require_k1()
    queued = [epoch for epoch in history.k1_turns if _states_its_place(epoch.rows[K1])]
    registrations = [(epoch.rows[K1]["reg_block"], epoch.in_index(K1, "uid", 0)) for epoch in queued]
    jumped = []
    for epoch, passed_over in zip(queued, _smaller_ones_after(registrations), strict=True):
        if passed_over > epoch.rows[K1]["queue_position"]:
            jumped.append(epoch)
    explanation = "more earlier registrations were waiting than its queue position allows"
    warn_of(found, jumped, note="out of order", explanation=explanation)

    waiting = [
        (seat.get("registration_block") or 0, seat.get("uid") or 0)
        for seat in file.hint("queue.next", ())
        if (seat.get("position") or 0) >= 0 and not seat.get("grant")
    ]
    if waiting != sorted(waiting):
        found.note(
            Basis.ODDITY, f"{file.where('queue.next')} is not in order of registration; stale seats go to the back"
        )
    if not queued:
        raise nothing_to_check("no turn states its place in the queue")
    return f"the turns fit the order of registration, over {describe_span(queued)}"


def _smaller_ones_after(registrations: list[tuple[int, int]]) -> list[int]:
    """For each registration, how many distinct earlier ones come after it in the list."""
    # Negated and ascending, so that a queue in order only ever appends.
    later: list[tuple[int, int]] = []
    counts = []
    for block, uid in reversed(registrations):
        negated = (-block, -uid)
        place = bisect_right(later, negated)
        counts.append(len(later) - place)
        if later[place - 1 : place] != [negated]:
            later.insert(place, negated)
    return counts[::-1]


def _states_its_place(row: Document) -> bool:
    """Whether a turn came from a queue ordered by registration, and says from where in it."""
    position = row.hint("queue_position")
    if position is None or position < 0:
        return False
    return row.hint("reg_block") is not None and row.hint("queue_rule") in _IDENTITIES_BY_RULE
