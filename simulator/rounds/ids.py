"""Names, seeds and times that follow from a round's number or from a hash."""

import hashlib
import random

import base58

from simulator.wire import hashed

GENESIS = "genesis"
GENESIS_TIME = 1_796_000_000
ROUND_PERIOD_S = 7200
ROUND_LENGTH_S = 6600
SS58_NETWORK = b"\x2a"


def round_name(number: int) -> str:
    return f"r{number:06d}"


def opening_time(number: int) -> int:
    return GENESIS_TIME + number * ROUND_PERIOD_S


def closing_time(number: int) -> int:
    return opening_time(number) + ROUND_LENGTH_S


def hash_number(text: str) -> int:
    """All 256 bits of the text's SHA-256."""
    return int(hashed(text), 16)


def generator(*purpose: object) -> random.Random:
    """A generator of its own for each purpose, so that a change in one leaves the others as they were."""
    return random.Random(repr(purpose))


def hotkey_of(uid: int) -> str:
    """A well-formed SS58 address."""
    body = SS58_NETWORK + bytes.fromhex(hashed(f"hotkey {uid}"))
    checksum = hashlib.blake2b(b"SS58PRE" + body).digest()[:2]
    return base58.b58encode(body + checksum).decode()
