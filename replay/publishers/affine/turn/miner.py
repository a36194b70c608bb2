"""The miner of a turn: the one whose batch was trained, and the one whom the summaries credit and pay."""

from collections.abc import Iterable

import base58

from replay.document import Document
from replay.findings import Findings, check
from replay.publishers.affine.gate.records import Records
from replay.publishers.affine.publisher import K1, AffinePublisher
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


def payees_of(publisher: AffinePublisher, epoch: int) -> list[Document]:
    """Those whom k1.json pays for an epoch. Raises MissingFieldError if its list of payees is malformed."""
    k1 = publisher.rolling(K1.kind, K1.link)
    payees = k1.each("payees", optional=True) if k1 else []
    return [payee for payee in payees if payee["green_epoch"] == epoch]


def compare_credit(found: Findings, turn: Turn, rows: Iterable[Document]) -> set[str]:
    """Each row that names a miner names the turn's. Returns the files that were compared."""
    compared = set()
    for row in rows:
        basis = basis_of_difference(in_summary=True, is_outcome=True, is_stale=row.is_stale)
        for key in ("uid", "hotkey"):
            if row.has(key):
                with found.allow_missing():
                    found.field(row, key, turn[f"turn.{key}"], basis=basis)
                    compared.add(row.name)
    return compared


@check("turn.miner")
def miner(found: Findings, inputs: TurnInputs, gate: Records) -> str:
    """The turn's miner made its batch, and is the one who is credited and paid.

    A free file is tied to its miner by `dispatch.signature` and `documents.selection`.
    """
    turn = inputs.turn
    rows = [claim.document for claim in gate.claims if "uid" in claim.paths]
    with found.allow_missing():
        # The pay for an epoch that was run twice is for its later run.
        if not any("uid" in claim.paths for claim in gate.other_runs):
            rows += payees_of(inputs.publisher, inputs.epoch)
    witnesses = sorted(compare_credit(found, turn, rows))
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
