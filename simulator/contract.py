"""The sampling contract of native turns: what the opening announces, and what a miner derives from it."""

import base64
import hashlib
import struct
from dataclasses import dataclass

from simulator.wire import Json, hashed, named

ENVIRONMENT = {"env_id": "toy_sums", "environment_version": "1"}
VERSION = "forced-inverse-cdf-complete-group-mimo-v1"
LIFETIME = "head-bound-draws-v1"
EMPTY_PROOF = base64.b64encode(struct.pack(">H", 65497) + bytes(256)).decode()
"""It has a TOPLOC proof's form, and proves nothing."""


@dataclass(frozen=True)
class Contract:
    """One epoch's terms for one miner."""

    epoch: str
    run_id: str
    head_files: dict[str, str]
    miner: str
    cap: int
    vocabulary: int
    end_tokens: tuple[int, ...]
    group_size: int
    max_groups: int = 16
    temperature: float = 1.0
    top_k: int = 20
    top_p: float = 0.95
    outlives_epoch: bool = False

    @property
    def settings(self) -> Json:
        return {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p}

    @property
    def harness(self) -> Json:
        return {"version": "simulated-harness", "max_output_tokens": self.cap, **self.settings}

    @property
    def sampling_contract(self) -> Json:
        calibration = {"harness_sha256": named(self.harness)}
        return {"version": VERSION, "randomness": hashed(f"beacon of {self.epoch}"), "calibration": calibration}

    @property
    def group_contract(self) -> Json:
        quotas = {"group_size": self.group_size, "min_success": 1, "min_completed_failure": 1}
        return {"version": "simulated-groups", "outcome_policy": "simulated-unresolved-failure-v2", **quotas}

    @property
    def geometry(self) -> Json:
        return {"vocab_size": self.vocabulary, "eos_token_ids": list(self.end_tokens)}

    def opening(self) -> Json:
        """Its share of the opening's payload."""
        payload = {
            "epoch": self.epoch,
            "run_id": self.run_id,
            "max_batches": self.max_groups,
            "sampling_contract": self.sampling_contract,
            "group_contract": self.group_contract,
            "group_transport_policy": {"version": "simulated-transport", **self.geometry},
            "environments": [{"env_id": ENVIRONMENT["env_id"], "harness": self.harness}],
            "environment_revision": "first",
            "model_runtime_revision": "simulated",
            "harness_source_hash": hashed("the harness"),
            "source_bundle": {"sha256": hashed("the source")},
            "required_client_features": ["receipts", "nonces"],
            "backend_profile": {"dtype": "bfloat16"},
            "mimo_runtime": {"version": "simulated"},
        }
        return payload | ({"batch_lifetime_policy": {"version": LIFETIME}} if self.outlives_epoch else {})

    def context(self) -> Json:
        opening = self.opening()
        copied = ("epoch", "run_id", "group_contract", "environments", "environment_revision")
        context = {key: opening[key] for key in (*copied, "model_runtime_revision", "harness_source_hash")}
        context |= {
            "contract": self.sampling_contract,
            "miner": self.miner,
            "checkpoint": named(self.head_files),
            "source_bundle_sha256": hashed("the source"),
            "required_client_features": ["nonces", "receipts"],
            "token_geometry": self.geometry,
            "checkpoint_descriptor_sha256": named({"id": named(self.head_files), "files": self.head_files}),
            "backend_profile_sha256": named(opening["backend_profile"]),
            "runtime_profile_sha256": named({}),
            "mimo_runtime_sha256": named(opening["mimo_runtime"]),
        }
        return context | ({"batch_lifetime": LIFETIME} if self.outlives_epoch else {})

    @property
    def binding(self) -> str:
        """Of the draws."""
        return named(self.context() | ({"epoch": LIFETIME} if self.outlives_epoch else {}))

    def uniforms(self, index: int, text: str, prompt: list[int], nonce: int) -> list[float]:
        """One for each token up to the cap."""
        stream = {
            "domain": "affine-complete-group-token-draw-v1",
            "binding_sha256": self.binding,
            "environment": ENVIRONMENT["env_id"],
            "environment_version": ENVIRONMENT["environment_version"],
            "task_hash": hashed(text),
            "index": index,
            "attempt": nonce,
            "turn": 0,
            "prompt_sha256": named(prompt),
            "harness_sha256": named(self.harness),
        }
        key = bytes.fromhex(named(stream))
        blocks = (hashlib.sha256(key + struct.pack(">Q", place)).digest() for place in range(self.cap))
        return [(struct.unpack_from(">Q", block)[0] // 2**11) / 2**53 for block in blocks]

    def stamp(self, document: Json) -> None:
        """Add the hashes, receipts and proofs to a miner's document."""
        context = named(self.context())
        batch = document["batch"]
        scope = {
            "version": "complete-group-commitment-v1",
            "epoch": self.epoch,
            "checkpoint": named(self.head_files),
            "source": hashed("the source"),
            "miner": self.miner,
            "sampling_context_sha256": context,
            "group_transport_policy": self.opening()["group_transport_policy"],
        }
        document["scope_sha256"] = named(scope)
        document["group_id"] = named({"scope": named(scope), "env_id": batch["env_id"], "index": batch["index"]})
        batch["sampling_context_sha256"] = context
        for rollout in batch["rollouts"]:
            (turn,) = rollout["turns"]
            rollout["sampling"] = {"version": VERSION, "binding_sha256": context, "attempt": rollout["seed"]}
            turn["proofs"] = [EMPTY_PROOF] * (1 + (len(turn["output"]) + 15) // 16)
            turn["behavior_sampling"] = {
                "attempt": rollout["seed"],
                "turn": 0,
                "binding_sha256": self.binding,
                "prompt_sha256": named(turn["prompt"]),
                "output_sha256": named(turn["output"]),
                "stop_reason": turn["stop_reason"],
                "behavior_selected_logprobs": [0.0] * len(turn["output"]),
            }
