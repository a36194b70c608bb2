"""Signed envelopes: plain Ed25519 over the canonical payload, with the signature in base64."""

import base64
from collections.abc import Callable, Mapping
from typing import Any

from replay.hashing import canonical


def _from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def signature_fault(
    envelope: Mapping[str, Any], authority: str, decode: Callable[[str], bytes] = _from_base64
) -> str | None:
    """Why the envelope is not the authority's, or None if it is."""
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    if envelope["signer"] != authority:
        return f"signer expected {authority}, found {envelope['signer']}"
    try:
        signature = decode(envelope["signature"])
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(authority))
        key.verify(signature, canonical(envelope["payload"]))
    except (InvalidSignature, TypeError, ValueError):
        return f"expected a signature of this payload by {authority[:12]}, found one that does not verify"
    return None
