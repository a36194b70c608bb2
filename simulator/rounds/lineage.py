"""The heads since genesis: their manifests, the chain of folds and reverts."""

from dataclasses import dataclass

from simulator.rounds.adapters import Adapter
from simulator.rounds.conduct import Lie
from simulator.rounds.ids import GENESIS, GENESIS_TIME
from simulator.rounds.weights import KERNEL, Weights, fold
from simulator.wire import Json, named

FOLD_DELAY_S = 150


@dataclass(frozen=True)
class Head:
    """`record` is the `head` of its manifest. Only a stacked head has an adapter."""

    record: Json
    weights: Weights
    adapter: Adapter | None = None

    @property
    def id(self) -> str:
        return self.record["version_id"]

    def manifest(self) -> Json:
        return {
            "head": self.record,
            "base_files": self.weights.base.hashes,
            "master_files": self.weights.master.hashes,
            "lora_files": {self.adapter.files.id: self.adapter.files.hashes} if self.adapter else {},
        }

    def summary(self) -> Json:
        return {key: self.record[key] for key in ("version_id", "round_id", "applied_at", "folded")}

    def ids(self, checkpoint: bool) -> Json:
        keys = ("version_id", "base_hash", "base_fp32_master_digest")
        return {key: self.record[key] for key in keys} | {"checkpoint": checkpoint}


@dataclass(frozen=True)
class Step:
    stacked: Head
    adapter: Adapter
    folded: Head
    checkpoint: bool

    def record(self) -> Json:
        lora = self.stacked.record["loras"][0]
        listed = {key: lora[key] for key in ("lora_hash", "round_id", "miner_uid", "rank")}
        return self.folded.ids(self.checkpoint) | {
            "from_version_id": self.stacked.record["parent_version_id"],
            "stacked_version_id": self.stacked.id,
            "round_id": lora["round_id"],
            "kernel": KERNEL,
            "loras": [listed | {"files": self.adapter.files.hashes}],
        }


def _record(parent_id: str | None, weights: Weights, loras: list[Json], round_id: str, applied_at: int) -> Json:
    sealed = {
        "parent_version_id": parent_id,
        "base_hash": weights.base.id,
        "base_fp32_master_digest": weights.master.id,
        "loras": loras,
        "folded": not loras,
        "round_id": round_id,
        "applied_at": applied_at,
    }
    return sealed | {"version_id": named(sealed)}


class Lineage:
    def __init__(self, weights: Weights, checkpoint_every: int) -> None:
        self.genesis = Head(_record(None, weights, [], GENESIS, GENESIS_TIME), weights)
        self.steps: list[Step] = []
        self._checkpoint_every = checkpoint_every
        self._reverts: list[Json] = []

    @property
    def head(self) -> Head:
        return self.steps[-1].folded if self.steps else self.genesis

    def stack(self, adapter: Adapter, origin: Json, applied_at: int) -> Head:
        """The present head with the adapter on top, not yet installed. `origin` says whose adapter it is."""
        lora = origin | {"lora_hash": adapter.files.id, "rank": adapter.rank}
        weights = self.head.weights
        return Head(_record(self.head.id, weights, [lora], origin["round_id"], applied_at), weights, adapter)

    def install(self, stacked: Head, lie: Lie) -> Head:
        """Fold a stacked head and make the result the present head."""
        assert stacked.adapter and stacked.record["parent_version_id"] == self.head.id
        weights = fold(stacked.weights, stacked.adapter, lie)
        applied_at = stacked.record["applied_at"] + FOLD_DELAY_S
        folded = Head(_record(stacked.id, weights, [], stacked.record["round_id"], applied_at), weights)
        checkpoint = (len(self.steps) + 1) % self._checkpoint_every == 0
        self.steps.append(Step(stacked, stacked.adapter, folded, checkpoint))
        return folded

    def revert(self, to_id: str, at: int, during_round: str | None = None) -> None:
        """Return to a folded ancestor. The steps after it leave the chain."""
        ancestors = [self.genesis.id, *(step.folded.id for step in self.steps)][:-1]
        if to_id not in ancestors:
            raise ValueError(f"{to_id} is not an ancestor of the head")
        kept = ancestors.index(to_id)
        revert = {
            "at": at,
            "from_version_id": self.head.id,
            "to_version_id": to_id,
            "reason": "the retest failed" if during_round else "the operator's choice",
            "reverted_version_ids": [head.id for step in self.steps[kept:] for head in (step.stacked, step.folded)],
        }
        self._reverts.append(revert | {"round_id": during_round} if during_round else revert)
        del self.steps[kept:]

    def since_checkpoint(self) -> tuple[Head, list[Step]]:
        """The newest checkpoint, and the steps from it to the head."""
        for index in reversed(range(len(self.steps))):
            if self.steps[index].checkpoint:
                return self.steps[index].folded, self.steps[index + 1 :]
        return self.genesis, self.steps

    def summaries(self) -> list[Json]:
        heads = [self.genesis, *(head for step in self.steps for head in (step.stacked, step.folded))]
        return [head.summary() for head in heads]

    def _chain_of(self, steps: list[Step]) -> Json:
        checkpoint, later = self.since_checkpoint()
        chain = {
            "schema": "sn120-head-chain-v1",
            "head_version_id": self.head.id,
            "start": checkpoint.ids(checkpoint=True) | {"steps_to_head": len(later)},
            "steps": [step.record() for step in steps],
            "stacked": None,
        }
        return chain | {"reverts": self._reverts} if self._reverts else chain

    def chain(self) -> Json:
        """head_chain.json."""
        recipe = {"master_dtype": "float32", "master_part_bytes": self.genesis.weights.part_bytes}
        return self._chain_of(self.steps) | {"genesis": self.genesis.ids(checkpoint=True), "recipe": recipe}

    def chain_tail(self) -> Json:
        """The `head_chain` of mining.json."""
        return self._chain_of(self.since_checkpoint()[1]) | {"file": "public/head_chain.json"}
