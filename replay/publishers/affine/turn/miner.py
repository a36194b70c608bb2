"""The miner of a turn: the one whose batch was trained, and the one whom the summaries credit and pay."""

import base58

from replay.document import Document
from replay.findings import Findings, check
from replay.publishers.affine.gate.records import Records
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.publishers.affine.turn.record import Turn
from replay.trust import basis_of_difference, nothing_to_check

_SS58_PUBLIC_KEY = slice(1, 33)
"""A decoded address is one byte of prefix, the key, and a checksum."""
_MAX_ADDRESS_LENGTH = 64
"""Longer than any address. Decoding base58 takes quadratic time."""


def public_key(holder: Document, path: str) -> str:
    """The key inside a hotkey's SS58 address, in hex."""
    hotkey = holder[path]
    try:
        key = base58.b58decode(hotkey[:_MAX_ADDRESS_LENGTH])[_SS58_PUBLIC_KEY]
    except ValueError:
        key = b""
    if len(key) != _SS58_PUBLIC_KEY.stop - _SS58_PUBLIC_KEY.start:
        raise holder.malformed(path, hotkey, "an SS58 address")
    return key.hex()


def compare_credit(found: Findings, turn: Turn, row: Document, *, is_stale: bool = False) -> bool:
    """A row that names a miner names the turn's. Returns whether it names one."""
    basis = basis_of_difference(in_summary=True, is_outcome=True, is_stale=is_stale or row.is_stale)
    keys = [key for key in ("uid", "hotkey") if row.has(key)]
    for key in keys:
        with found.allow_missing():
            found.field(row, key, turn[f"turn.{key}"], basis=basis)
    return bool(keys)


@check("turn.miner")
def miner(found: Findings, inputs: TurnInputs, gate: Records) -> str:
    """The turn's miner made its batch, and is the one who is credited and paid.

    A free file is tied to its miner by `dispatch.signature` and `documents.selection`.
    """
    turn = inputs.turn
    rows = [(claim.document, claim.lags) for claim in gate.claims if "uid" in claim.paths]
    with found.allow_missing():
        # The pay for an epoch that was run twice is for its later run.
        if not gate.is_superseded:
            rows += [(payee, False) for payee in inputs.publisher.payees() if payee["green_epoch"] == inputs.epoch]
    witnesses = sorted({row.name for row, lags in rows if compare_credit(found, turn, row, is_stale=lags)})
    if not turn.is_free_file and _compare_documents(found, inputs):
        witnesses.insert(0, "the documents")
    if not witnesses:
        raise nothing_to_check("no other file names this turn's miner")
    return f"the turn's miner is the one in {', '.join(witnesses)}"


def _compare_documents(found: Findings, inputs: TurnInputs) -> bool:
    """Returns whether any document, or its row of the dispatch, names a miner."""
    holders = inputs.turn.each("dispatch.selected")
    for task in inputs.tasks.or_none() or ():
        holders += [task.document, task.document.part("batch")]
    named = [holder for holder in holders if holder.has("miner")]
    for holder in named:
        found.field(holder, "miner", public_key(inputs.turn, "turn.hotkey"))
    return bool(named)
