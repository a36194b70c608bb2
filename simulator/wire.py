"""Hashes, signatures and files, written apart from the product's own so that a test of one is a test of both."""

import base64
import hashlib
import json
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

Json = dict[str, Any]


def hashed(data: bytes | str) -> str:
    return hashlib.sha256(data.encode() if isinstance(data, str) else data).hexdigest()


def compact(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":")).encode()


def named(value: Any) -> str:
    return hashed(compact(value))


def write(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(value if isinstance(value, bytes) else json.dumps(value, sort_keys=True, indent=1).encode())


def folder_hashes(folder: Path) -> dict[str, str]:
    return {path.name: hashed(path.read_bytes()) for path in sorted(folder.iterdir())}


class Signer:
    def __init__(self, seed: str) -> None:
        self._key = Ed25519PrivateKey.from_private_bytes(bytes.fromhex(hashed(seed)))
        self.public = self._key.public_key().public_bytes_raw().hex()

    def envelope(self, payload: Json) -> Json:
        signature = base64.b64encode(self._key.sign(compact(payload))).decode()
        return {"payload": payload, "signer": self.public, "signature": signature}

    def hex_envelope(self, payload: Json) -> Json:
        return {"payload": payload, "pubkey": self.public, "signature_hex": self._key.sign(compact(payload)).hex()}
