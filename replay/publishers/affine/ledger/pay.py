"""Who got a turn, and who is paid."""

import json

import base58

from replay.document import Document
from replay.findings import CannotRunError, Findings, check
from replay.hashing import sha256
from replay.publishers.affine import real_run
from replay.publishers.affine.ledger.history import Epoch, History, covering
from replay.publishers.affine.ledger.verdicts import warn_of
from replay.publishers.affine.publisher import K1
from replay.wording import count, join_truncated

MAX_PAYEES = 10
_SERVED_BY: dict[str, list[tuple[str, ...]]] = {
    "registration-once": [("uid", "hotkey", "reg_block")],
    "hotkey-once": [("hotkey",)],
    "hotkey-registration-once": [("hotkey",), ("uid", "reg_block")],
}


def _k1(history: History) -> tuple[Document, list[Epoch]]:
    if K1 not in history.files:
        raise CannotRunError("k1.json was not read", excused=history.publisher is None)
    return history.files[K1], [
        epoch for epoch in history.turns if epoch.of(K1, "status", "turn") == "turn" and K1 in epoch.rows
    ]


@check("ledger.turns")
def one_turn_each(found: Findings, history: History) -> str:
    file, turns = _k1(history)
    served = [*file.each("queue.served", optional=True), *(epoch.rows[K1] for epoch in turns)]
    granted, retried = [], []
    for epoch in turns:
        row = epoch.rows[K1]
        if row.get("uid") == 0:
            found.equal(row.where("uid"), "any but the owner's", 0)
        rule = row.get("queue_rule", file.get("queue.queue_rule"))
        if rule is None:
            found.gaps.append(f"{row.where('queue_rule')} is missing")
        keys = [key for key in _SERVED_BY.get(rule, ()) if None not in map(row.get, key)]
        same = (each for each in served if any(all(each.get(part) == row[part] for part in key) for key in keys))
        earlier = sorted({number for each in same if (number := each.get("epoch_index", epoch.number)) < epoch.number})
        if row.get("queue_position", 0) < 0:
            granted.append(epoch)
        elif earlier and all(
            number in history.epochs and history.epochs[number].get("z") is None for number in earlier
        ):
            retried.append(epoch)
        elif earlier:
            # Without its row, the first turn may have been one that was never scored.
            (found.failures if any(number in history.epochs for number in earlier) else found.doubts).append(
                f"{row.where('hotkey')} expected a miner not yet served under {rule}, "
                f"found uid {row.get('uid')}, served at epoch {join_truncated(earlier)} and now at {epoch.number} with no grant"
            )
    warn_of(found, granted, "grant", "a turn granted by the operator, which goes first and may be a second one")
    warn_of(found, retried, "second turn", "a second turn, after a first that was never scored")
    return f"no miner had a second turn, over {covering(turns)}"


@check("ledger.queue")
def queue_order(found: Findings, history: History) -> str:
    """Readiness is not public, and stale seats go to the back, so an odd order is never more than a warning."""
    file, turns = _k1(history)
    rows = [(e, e.rows[K1]) for e in turns if e.of(K1, "queue_position", -1) >= 0 and e.of(K1, "reg_block") is not None]
    rows = [(epoch, row) for epoch, row in rows if row.get("queue_rule") in _SERVED_BY]
    places = [(row["reg_block"], row.get("uid", 0)) for _, row in rows]
    jumped = [
        epoch
        for index, (epoch, row) in enumerate(rows)
        if len({later for later in places[index + 1 :] if later < places[index]}) > row["queue_position"]
    ]
    warn_of(found, jumped, "out of order", "more earlier registrations were waiting than its queue position allows")
    waiting = [
        each
        for each in file.each("queue.next", optional=True)
        if each.get("position", 0) >= 0 and not each.get("grant")
    ]
    order = [(each.get("registration_block", 0), each.get("uid", 0)) for each in waiting]
    if order != sorted(order):
        found.warnings.append(f"{file.where('queue.next')} is not in order of registration; stale seats go to the back")
    if not rows:
        raise CannotRunError("no turn states its place in the queue", excused=True)
    return f"the turns fit the order of registration, over {covering(epoch for epoch, _ in rows)}"


@check("ledger.payees")
def payees(found: Findings, history: History) -> str:
    file, turns = _k1(history)
    newest: dict[int, Epoch] = {}
    for epoch in reversed(turns):
        verdict = epoch.verdict if epoch.of(K1, "verdict") == "pending" else epoch.of(K1, "verdict")
        if verdict == "green" and len(newest) < MAX_PAYEES:
            newest.setdefault(epoch.rows[K1]["uid"], epoch)
    due, stated = {epoch.number: epoch for epoch in newest.values()}, file.each("payees")
    paid = [payee["green_epoch"] for payee in stated]
    found.equal(file.where("payees") + " (epochs, newest first)", sorted(set(paid), reverse=True)[:MAX_PAYEES], paid)
    found.equal(file.where("payees") + " (distinct uids)", len(stated), len({payee["uid"] for payee in stated}))
    # An archived row may be stale, and only k1.json shows overrides. So only the file's own rows can accuse it.
    current, unseen = {row.get("epoch_index") for row in file.each("turns")}, []
    for payee, number in zip(stated, paid, strict=True):
        verdict = history.epochs[number].verdict if number in history.epochs else None
        if number in due:
            for key in ("uid", "hotkey"):
                found.field(payee, key, due[number].rows[K1][key])
            if number in current:
                found.optional(payee, "z", due[number].of(K1, "z", payee.get("z")), 1e-9)
        elif number in current or verdict == "red":
            into = None if number in current else found.doubts
            found.equal(
                payee.where("green_epoch"), f"one of {join_truncated(due, MAX_PAYEES) or 'no epoch'}", number, into=into
            )
        elif verdict == "pending" or (turns and number < turns[0].number and len(due) < MAX_PAYEES):
            unseen.append(number)
        else:
            found.doubts.append(f"{payee.where('green_epoch')} is {number}, for which no GREEN turn is listed")
    unpaid = [epoch for number, epoch in due.items() if number not in paid]
    warn_of(found, unpaid, "unpaid", "GREEN but not a payee, which is right only if the hotkey has left its uid")
    older = f"; epochs {join_truncated(unseen, MAX_PAYEES)} are older than the rows" if unseen else ""
    if not due:
        raise CannotRunError(f"no GREEN turn is among the rows{older}", excused=True)
    return f"{count(len(stated) - len(unseen), 'payee')} are the newest GREENs of {covering(turns)}{older}"


@check("ledger.shares")
def shares(found: Findings, history: History) -> str:
    file, turns = _k1(history)
    paid = [payee for payee in file.each("payees") if payee.get("still_registered", True)]
    if not paid:
        is_expected = file.get("floor.floor_applied") or not any(epoch.verdict == "green" for epoch in turns)
        raise CannotRunError("with no payee, frozen scores from before the turns are used", excused=is_expected)
    keys = []
    for payee in paid:
        try:
            keys.append(base58.b58decode(payee["hotkey"][:64])[1:33].hex())
        except ValueError:
            raise payee.malformed("hotkey", payee["hotkey"], "an SS58 address") from None
    start, end = real_run.SCALED_SHARES
    scaled = start <= file.get("generated_at", 0) < end and (
        history.publisher is None or history.publisher.is_real_run()
    )
    into = found.doubts if scaled or file.get("floor.floor_applied") else None
    found.field(file, "score_sha256", sha256(json.dumps({"m": [[key, 1 / len(keys)] for key in keys]})), into=into)
    for payee in paid:
        found.optional(payee, "share", 1 / len(keys), 1e-9, into)
    if found.doubts:
        found.doubts.append("shares were scaled or floored at that time")
    return f"score_sha256 is that of {count(len(keys), 'equal share')} of {1 / len(keys):.4g}"
