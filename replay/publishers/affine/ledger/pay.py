"""Pay: the miners of the newest GREENs are the payees, and those still registered share equally."""

import json

from replay.document import Document
from replay.findings import Findings, check
from replay.hashing import sha256
from replay.publishers.affine import real_run
from replay.publishers.affine.gate.records import TOLERANCE, is_rounding
from replay.publishers.affine.ledger.history import Epoch, History, describe_span, warn_of
from replay.publishers.affine.publisher import K1, LEDGER
from replay.publishers.affine.turn.miner import public_key
from replay.trust import Basis, CannotRunError, basis_of_difference, nothing_to_check
from replay.wording import count, join_truncated

MAX_PAYEES = 10
"""The publisher's rule. A payee who has left is dropped afterwards, and is not replaced."""

_KNOWN_VERDICTS = ("green", "red", "pending", "timeout-promote", "blocked")
_SHARE_TOLERANCE = 5e-3
"""A share that is shown beside a payee may be rounded."""


@check("ledger.payees")
def check_payees(found: Findings, history: History) -> str:
    """The payees of k1.json are the newest GREENs, one for each uid."""
    file = history.require_k1()
    turns = history.k1_turns
    due = _greens_due(turns)
    payees = file.each("payees")
    paid = [payee.hint("green_epoch") for payee in payees]
    _check_list(found, file, payees)

    unseen = []
    for payee in payees:
        with found.allow_missing():
            if not _check_payee(found, history, payee, due):
                unseen.append(payee["green_epoch"])

    unpaid = [epoch for number, epoch in due.items() if number not in paid]
    explanation = "GREEN but not a payee, which is right only if the hotkey has left its uid"
    warn_of(found, unpaid, note="unpaid", explanation=explanation)

    older = ""
    if unseen:
        older = f"; epochs {join_truncated(unseen, limit=MAX_PAYEES)} are older than the rows"
    if len(unseen) == len(payees):
        raise nothing_to_check(f"no paid turn is among the rows{older}")
    confirmed = count(len(payees) - len(unseen), "payee")
    return f"{confirmed} are the newest GREENs of {describe_span(turns)}{older}"


def _check_list(found: Findings, file: Document, payees: list[Document]) -> None:
    """Nobody is paid twice, and no more are paid than the rule allows."""
    where = file.where("payees")
    if len(payees) > MAX_PAYEES:
        found.equal(f"{where} (count)", f"at most {MAX_PAYEES}", len(payees), basis=Basis.OUTCOME)
    with found.allow_missing():
        uids = {payee["uid"] for payee in payees}
        found.equal(f"{where} (distinct uids)", len(payees), len(uids), basis=Basis.OUTCOME)
    with found.allow_missing():
        epochs = [payee["green_epoch"] for payee in payees]
        found.equal(f"{where} (distinct epochs)", len(payees), len(set(epochs)), basis=Basis.OUTCOME)
        found.equal(f"{where} (epochs, newest first)", sorted(epochs, reverse=True), epochs, basis=Basis.SUMMARY)


def _check_payee(found: Findings, history: History, payee: Document, due: dict[int, Epoch]) -> bool:
    """Returns False if the payee's turn is older than the rows, so that there is nothing to compare with."""
    number = payee["green_epoch"]
    epoch = history.epochs.get(number)
    row = epoch.rows.get(K1) if epoch else None
    # An archived row may be stale, and only k1.json shows overrides. So only its live rows can accuse it.
    basis = basis_of_difference(in_summary=True, is_outcome=True, is_stale=row is None or row.is_stale)
    if row and number in due:
        for key in ("uid", "hotkey"):
            with found.allow_missing():
                found.field(payee, key, row[key], basis=basis)
        z = row.hint("z")
        if z is not None and not row.is_stale and not is_rounding(payee.hint("z"), of=z):
            found.optional(payee, "z", z, TOLERANCE)
        return True

    verdict = epoch.verdict if epoch else None
    turns = history.k1_turns
    predates_rows = bool(turns) and number < turns[0].number
    is_entered = epoch is not None or LEDGER not in history.files  # The ledger keeps every entry.
    if row and not row.is_stale and row.hint("status") != "skip" and row["verdict"] not in _KNOWN_VERDICTS:
        found.note(Basis.UNEXPLAINED, f"{payee.where()} is paid for epoch {number}, whose verdict is not one we know")
    elif (row and not row.is_stale) or verdict == "red":
        expected = f"one of {join_truncated(due, limit=MAX_PAYEES) or 'no epoch'}"
        found.equal(payee.where("green_epoch"), expected, number, basis=_weakened_by_gaps(basis, epoch, turns))
    elif verdict == "pending" or (predates_rows and len(due) < MAX_PAYEES and is_entered):
        return False
    else:
        found.note(Basis.UNEXPLAINED, f"{payee.where('green_epoch')} is {number}, for which no GREEN turn is listed")
    return True


def _weakened_by_gaps(basis: Basis, epoch: Epoch | None, turns: list[Epoch]) -> Basis:
    """Whether a GREEN is too old to be paid depends on every later row's uid and verdict. Its own may lag."""
    if epoch is None or epoch.verdict in ("red", "timeout-promote", "blocked"):
        return basis
    if epoch.verdict != "green":
        return Basis.UNEXPLAINED
    later = [turn for turn in turns if turn.number >= epoch.number and turn.verdict == "green"]
    is_sure = all(turn.in_index(K1, "verdict") == "green" and turn.in_index(K1, "uid") is not None for turn in later)
    return basis if is_sure else Basis.UNEXPLAINED


def _greens_due(turns: list[Epoch]) -> dict[int, Epoch]:
    """Each uid's newest GREEN, up to the limit: by epoch, newest first."""
    by_uid: dict[object, Epoch] = {}
    for epoch in reversed(turns):
        verdict = epoch.in_index(K1, "verdict", "pending")
        if verdict == "pending":
            verdict = epoch.verdict
        if verdict == "green" and len(by_uid) < MAX_PAYEES:
            by_uid.setdefault(epoch.in_index(K1, "uid", f"of epoch {epoch.number}"), epoch)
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
        raise nothing_to_check(reason) if is_floored or not has_green else CannotRunError(reason)

    share = 1 / len(paid)
    scores = {"m": [[public_key(payee, "hotkey"), share] for payee in paid]}
    basis = Basis.OUTCOME
    why = ""
    if _were_shares_scaled(history, file) or is_floored:
        basis = Basis.INFERENCE
        why = "shares were scaled or floored at that time"
    elif silent := [payee for payee in paid if not payee.has("still_registered")]:
        basis = Basis.UNREAD
        why = f"{silent[0].where('still_registered')} is missing"
    found.field(file, "score_sha256", sha256(json.dumps(scores)), basis=basis)
    for payee in paid:
        found.optional(payee, "share", share, _SHARE_TOLERANCE, basis)
    if why and found.all:
        found.note(basis, why)
    return f"score_sha256 is that of {count(len(paid), 'equal share')} of {share:.4g}"


def _were_shares_scaled(history: History, file: Document) -> bool:
    """Whether this k1.json may be from the days when the real run scaled its shares."""
    start, end = real_run.SCALED_SHARES
    if not start <= file.get("generated_at", 0) < end:
        return False
    return history.publisher is None or history.publisher.is_real_run()
