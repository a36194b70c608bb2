"""From an epoch's public randomness to the uniform that each token must be drawn with."""

import hashlib
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from replay.bf16 import Array
from replay.document import Document
from replay.hashing import digest

CONTRACT_VERSION = "forced-inverse-cdf-complete-group-mimo-v1"
"""The one that this module follows."""
COPIED = (
    "epoch",
    "run_id",
    "group_contract",
    "environments",
    "environment_revision",
    "model_runtime_revision",
    "harness_source_hash",
)
"""The fields of an opening that a context holds as they are."""
_LIFETIME = "head-bound-draws-v1"
_MANTISSA_BITS = 53


@dataclass(frozen=True)
class Binding:
    """What a miner's documents must name, given the opening."""

    context_sha256: str
    draws_sha256: str
    """The same, unless draws may outlive their epoch."""
    scope_sha256: str

    @classmethod
    def of(cls, payload: Document, miner: str) -> "Binding":
        """Raises MissingFieldError if the opening's payload lacks a field of the context."""
        context = _context(payload, miner)
        scope = {
            "version": "complete-group-commitment-v1",
            "epoch": payload["epoch"],
            "checkpoint": payload["checkpoint.id"],
            "source": payload["source_bundle.sha256"],
            "miner": miner,
            "sampling_context_sha256": digest(context),
            "group_transport_policy": payload["group_transport_policy"],
        }
        of_draws = context | {"epoch": _LIFETIME} if "batch_lifetime" in context else context
        return cls(digest(context), digest(of_draws), digest(scope))

    def group_id(self, env_id: str, index: int) -> str:
        return digest({"scope": self.scope_sha256, "env_id": env_id, "index": index})


def _context(payload: Document, miner: str) -> dict[str, Any]:
    checkpoint = {"id": payload["checkpoint.id"], "files": payload["checkpoint.files"]}
    context = {key: payload[key] for key in COPIED} | {
        "contract": payload["sampling_contract"],
        "miner": miner,
        "checkpoint": checkpoint["id"],
        "source_bundle_sha256": payload["source_bundle.sha256"],
        "required_client_features": sorted(payload["required_client_features"]),
        "token_geometry": {key: value for key, value in payload["group_transport_policy"].items() if key != "version"},
        "checkpoint_descriptor_sha256": digest(checkpoint),
        "backend_profile_sha256": digest(payload["backend_profile"]),
        "runtime_profile_sha256": digest(payload.get("runtime_profile", {})),
        "mimo_runtime_sha256": digest(payload["mimo_runtime"]),
    }
    if payload.has("mimo_answer_projection"):
        context["mimo_answer_projection"] = payload["mimo_answer_projection"]
    if payload.has("batch_lifetime_policy"):
        context["batch_lifetime"] = _LIFETIME
    return context


@dataclass(frozen=True)
class Stream:
    """One rollout's uniforms, named by the fields that are hashed."""

    binding_sha256: str
    environment: str
    environment_version: str
    task_hash: str
    index: int
    attempt: int
    prompt_sha256: str
    harness_sha256: str

    @property
    def key(self) -> str:
        return digest({"domain": "affine-complete-group-token-draw-v1", "turn": 0, **asdict(self)})

    def uniforms(self, tokens: int) -> Array:
        """One for each output token, the end token included."""
        key = bytes.fromhex(self.key)
        words = b"".join(hashlib.sha256(key + place.to_bytes(8, "big")).digest()[:8] for place in range(tokens))
        return (np.frombuffer(words, ">u8") >> (64 - _MANTISSA_BITS)) / 2.0**_MANTISSA_BITS
