"""Pay: the miners of the newest GREENs are the payees, and those still registered share equally."""

import json

import base58

from replay.document import Document
from replay.findings import Findings, check
from replay.hashing import sha256
from replay.publishers.affine import real_run
from replay.publishers.affine.gate.records import TOLERANCE
from replay.publishers.affine.ledger.history import Epoch, History, describe_span, warn_of
from replay.publishers.affine.publisher import K1
from replay.trust import DOUBTING, Basis, CannotRunError
from replay.wording import count, join_truncated

MAX_PAYEES = 10
"""The publisher's rule. A payee who has left is dropped afterwards, and is not replaced."""

_SS58_PUBLIC_KEY = slice(1, 33)
"""A decoded address is one byte of prefix, the key, and a checksum."""
_MAX_ADDRESS_LENGTH = 64
"""Longer than any address. Decoding base58 takes quadratic time."""


@check("ledger.payees")
def check_payees(found: Findings, history: History) -> str:
    """The payees of k1.json are the newest GREENs, one for each uid."""
    file = history.require_k1()
    turns = history.k1_turns
    due = _greens_due(turns)
    payees = file.each("payees")
    paid = [payee["green_epoch"] for payee in payees]
    newest_first = sorted(set(paid), reverse=True)[:MAX_PAYEES]
    found.equal(file.where("payees") + " (epochs, newest first)", newest_first, paid)
    uids = {payee["uid"] for payee in payees}
    found.equal(file.where("payees") + " (distinct uids)", len(payees), len(uids))

    # An archived row may be stale, and only k1.json shows overrides. So only the file's own rows
    # can accuse it.
    own_rows = {row.get("epoch_index") for row in file.each("turns")}
    unseen = []
    for payee, number in zip(payees, paid, strict=True):
        verdict = history.epochs[number].verdict if number in history.epochs else None
        predates_rows = bool(turns) and number < turns[0].number
        if number in due:
            row = due[number].rows[K1]
            found.field(payee, "uid", row["uid"])
            found.field(payee, "hotkey", row["hotkey"])
            if number in own_rows and row.get("z") is not None:
                found.optional(payee, "z", row["z"], TOLERANCE)
        elif number in own_rows or verdict == "red":
            expected = f"one of {join_truncated(due, limit=MAX_PAYEES) or 'no epoch'}"
            basis = Basis.RECORD if number in own_rows else Basis.INFERENCE
            found.equal(payee.where("green_epoch"), expected, number, basis=basis)
        elif verdict == "pending" or (predates_rows and len(due) < MAX_PAYEES):
            unseen.append(number)
        else:
            found.note(Basis.INFERENCE, f"{payee.where('green_epoch')} is {number}, for which no GREEN turn is listed")

    unpaid = [epoch for number, epoch in due.items() if number not in paid]
    explanation = "GREEN but not a payee, which is right only if the hotkey has left its uid"
    warn_of(found, unpaid, note="unpaid", explanation=explanation)

    older = ""
    if unseen:
        older = f"; epochs {join_truncated(unseen, limit=MAX_PAYEES)} are older than the rows"
    if not due:
        raise CannotRunError(f"no GREEN turn is among the rows{older}", excused=True)
    confirmed = count(len(payees) - len(unseen), "payee")
    return f"{confirmed} are the newest GREENs of {describe_span(turns)}{older}"


def _greens_due(turns: list[Epoch]) -> dict[int, Epoch]:
    """Each uid's newest GREEN, up to the limit: by epoch, newest first."""
    by_uid: dict[int, Epoch] = {}
    for epoch in reversed(turns):
        verdict = epoch.in_index(K1, "verdict")
        if verdict == "pending":
            verdict = epoch.verdict
        if verdict == "green" and len(by_uid) < MAX_PAYEES:
            by_uid.setdefault(epoch.rows[K1]["uid"], epoch)
    return {epoch.number: epoch for epoch in by_uid.values()}


@check("ledger.shares")
def check_shares(found: Findings, history: History) -> str:
    """`score_sha256` is the hash of equal shares for the payees that are still registered."""
    file = history.require_k1()
    is_floored = file.get("floor.floor_applied")
    paid = [payee for payee in file.each("payees") if payee.get("still_registered", True)]
    if not paid:
        has_green = any(epoch.verdict == "green" for epoch in history.k1_turns)
        reason = "with no payee, frozen scores from before the turns are used"
        raise CannotRunError(reason, excused=is_floored or not has_green)

    share = 1 / len(paid)
    scores = {"m": [[_public_key(payee), share] for payee in paid]}
    basis = Basis.INFERENCE if _were_shares_scaled(history, file) or is_floored else Basis.RECORD
    found.field(file, "score_sha256", sha256(json.dumps(scores)), basis=basis)
    for payee in paid:
        found.optional(payee, "share", share, TOLERANCE, basis)
    if found.texts(*DOUBTING):
        found.note(Basis.INFERENCE, "shares were scaled or floored at that time")
    return f"score_sha256 is that of {count(len(paid), 'equal share')} of {share:.4g}"


def _public_key(payee: Document) -> str:
    """The key inside a payee's hotkey, in hex."""
    hotkey = payee["hotkey"]
    try:
        decoded = base58.b58decode(hotkey[:_MAX_ADDRESS_LENGTH])
    except ValueError:
        raise payee.malformed("hotkey", hotkey, "an SS58 address") from None
    return decoded[_SS58_PUBLIC_KEY].hex()


def _were_shares_scaled(history: History, file: Document) -> bool:
    """Whether this k1.json may be from the days when the real run scaled its shares."""
    start, end = real_run.SCALED_SHARES
    if not start <= file.get("generated_at", 0) < end:
        return False
    return history.publisher is None or history.publisher.is_real_run()
