"""The heads: each one's manifest, and the folds and reverts that lead from one to the next.

A win makes two heads. The stacked one is the old weights and an adapter, and its manifest is often not published.
The folded one has the new weights. A step of the chain goes from one folded head to the next.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from replay.document import Document
from replay.errors import InputError
from replay.publishers.affine_lora.publisher import CHAIN, RoundsPublisher, embedded, head_link

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "train_report.json")
EXACT_KERNEL = "fixed-order-v1"
MAX_STACKED = 64
"""The most adapters that are followed from a folded head back to the one before."""


class Chain:
    def __init__(self, publisher: RoundsPublisher) -> None:
        self.publisher = publisher

    @cached_property
    def file(self) -> Document | None:
        """head_chain.json. A publisher that uploads every head has none."""
        return self.publisher.side_file("lora-chain", CHAIN, rolling=True)

    @cached_property
    def steps(self) -> list[Document]:
        """The folds that the present head descends from, oldest first."""
        listing = self.file or self._tail
        steps = (
            self.publisher.site.unless_unreadable(CHAIN, lambda: listing.rows("lora-chain", "steps")) if listing else []
        )
        return steps or []

    @property
    def _tail(self) -> Document | None:
        manifest = self.publisher.manifest
        if manifest is None or not manifest.hint("head_chain"):
            return None
        part = manifest.part("head_chain")
        return self.publisher.site.unless_unreadable(part.where(), lambda: embedded(Document, "lora-chain", part))

    @cached_property
    def reverts(self) -> list[Document]:
        """Raises MissingFieldError if the list is malformed."""
        return self.file.each("reverts", optional=True) if self.file else []

    def is_reverted(self, version_id: str) -> bool:
        return any(version_id in revert.get("reverted_version_ids", []) for revert in self.reverts)

    def manifest(self, version_id: str) -> Document | None:
        return self.publisher.side_file("lora-head", head_link(version_id))

    def ids_of(self, version_id: str) -> Document | None:
        """Where a head's `base_hash` and `base_fp32_master_digest` stand."""
        if manifest := self.manifest(version_id):
            return manifest.part("head")
        if self.file and self.file.hint("genesis.version_id") == version_id:
            return self.file.part("genesis")
        return self._by_result.get(version_id)

    @cached_property
    def _by_result(self) -> dict[str, Document]:
        return {step.hint("version_id"): step for step in self.steps}

    @cached_property
    def listed_heads(self) -> set[str]:
        """The ids of genesis and of each listed fold."""
        genesis = self.file.hint("genesis.version_id") if self.file else None
        return set(filter(None, [genesis, *self._by_result]))

    @cached_property
    def _by_round(self) -> dict[str, list[Document]]:
        steps: dict[str, list[Document]] = {}
        for step in self.steps:
            for adapter in step.hint("loras", []):
                steps.setdefault(adapter.get("round_id"), []).append(step)
        return steps

    def steps_with(self, round_id: str) -> list[Document]:
        """The listed folds that take in an adapter of this round."""
        return self._by_round.get(round_id, [])

    def step_making(self, version_id: str) -> Document | None:
        """The fold that made a head: as listed, as an archive once saw it, or as the heads' own manifests show it."""
        if version_id in self._by_result:
            return self._by_result[version_id]
        manifest = self.manifest(version_id)
        if manifest is None or not manifest.hint("head.parent_version_id") or not manifest.hint("head.folded"):
            return None
        for copy in self.publisher.archived("lora-chain", CHAIN, manifest.hint("head.applied_at", 0)):
            with suppress(InputError):
                for step in copy.rows("lora-chain", "steps", copy.places_by("steps", "version_id").get(version_id, [])):
                    return step
        return self._step_from_manifests(manifest)

    def _step_from_manifests(self, folded: Document) -> Document | None:
        """Manifests do not name the kernel."""
        stacked = self.manifest(folded["head.parent_version_id"])
        if stacked is None or not stacked.get("head.loras"):
            return None
        below: Document | None = stacked
        for _ in range(MAX_STACKED):
            if below is None or below["head.folded"]:
                break
            start = below["head.parent_version_id"]
            below = self.manifest(start) if len(below["head.loras"]) > 1 else None
        files = stacked.get("lora_files", {})
        step = {
            "version_id": folded["head.version_id"],
            "stacked_version_id": stacked["head.version_id"],
            "from_version_id": start,
            "loras": [adapter | {"files": files.get(adapter.get("lora_hash"))} for adapter in stacked["head.loras"]],
        }
        return Document(stacked.name, step, "head.")

    def steps_back_from(self, version_id: str) -> Iterator[Document]:
        """The fold that made a head, then the one that made its parent, and so on as far as is known."""
        seen = set()
        while version_id not in seen and (step := self.step_making(version_id)):
            seen.add(version_id)
            yield step
            version_id = step["from_version_id"]

    def checkpoints(self) -> list[Document]:
        """The heads whose weights were uploaded, newest first."""
        heads = [*([self.file.part("genesis")] if self.file else []), *self.steps]
        return [head for head in reversed(heads) if head.hint("checkpoint")]
