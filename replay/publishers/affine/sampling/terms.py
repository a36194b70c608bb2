"""What an epoch asked of its miner's sampler: by its own opening or manifest, or else by what other epochs asked."""

from dataclasses import asdict
from functools import cached_property
from typing import Any

from replay.document import Document
from replay.findings import Attempt
from replay.hashing import digest
from replay.publishers.affine import real_run
from replay.publishers.affine.publisher import MANIFEST
from replay.publishers.affine.sampling.hashes import CONTRACT_VERSION
from replay.publishers.affine.sampling.openings import Openings, as_terms
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.wording import brief

_HARNESS = "sampling_contract.calibration.harness_sha256"
SETTINGS = ("temperature", "top_k", "top_p")


class Terms:
    def __init__(self, inputs: TurnInputs) -> None:
        self._inputs = inputs
        self.opening = Attempt(lambda: Openings(inputs.publisher).of(inputs.turn, inputs.epoch))

    @cached_property
    def _own(self) -> list[Document]:
        """The epoch's opening, then its manifests."""
        inputs = self._inputs
        opening = None if inputs.turn.is_free_file else self.opening.or_none()
        manifests = [
            as_terms(each.name, each.data) for each in inputs.publisher.manifests_of(inputs.epoch) if self._is_own(each)
        ]
        return [opening.payload, *manifests] if opening else manifests

    def _is_own(self, manifest: Document) -> bool:
        """An epoch that is run again keeps its number, but may have another id or head."""
        turn = self._inputs.turn
        pairs = (
            (manifest.hint("epoch"), turn.hint("dispatch.header.epoch")),
            (manifest.hint("training.head.checkpoint"), turn.hint("training.input_checkpoint")),
        )
        is_same_run = all(None in pair or pair[0] == pair[1] for pair in pairs)
        return is_same_run and manifest.hint("training.epoch_index") == self._inputs.epoch

    @cached_property
    def _borrowed(self) -> list[Document]:
        """Our table, for the real run. For another, its other manifests, the nearest in epoch first."""
        inputs = self._inputs
        if inputs.is_real:
            return [Document(real_run.TABLE, real_run.SAMPLING_TERMS)]
        held = [inputs.publisher.manifest, *(copy for _, copy in inputs.publisher.archived("manifest", MANIFEST))]
        dated = [each for each in held if each and each.hint("training.epoch_index") is not None]
        dated.sort(key=lambda each: abs(each["training.epoch_index"] - inputs.epoch))
        others = (each for each in dated if not self._is_own(each))
        return [as_terms(f"a manifest of epoch {each['training.epoch_index']}", each.data) for each in others]

    @property
    def has_other_opening(self) -> bool:
        """The one at hand is of this epoch and head, but is not the one that the dispatch names."""
        opening, named = self.opening.or_none(), self._inputs.turn.hint("dispatch.header.manifest_sha256")
        return opening is not None and named not in (None, opening.sha256)

    def announced(self, path: str) -> Any:
        """A value that this very epoch gives, or None."""
        return next((each.hint(path) for each in self._own if each.hint(path) is not None), None)

    def _holder(self, path: str) -> Document | None:
        return next((each for each in (*self._own, *self._borrowed) if each.hint(path) is not None), None)

    @property
    def harness_sha256(self) -> str | None:
        holder = self._holder(_HARNESS)
        return holder[_HARNESS] if holder else None

    @property
    def uniforms_doubt(self) -> str | None:
        """Why the miner may have owed other uniforms than ours."""
        holder = self._holder(_HARNESS)
        if holder is None:
            return None
        if holder not in self._own:
            return f"the epoch's own manifest is not at hand, so its harness is assumed from {holder.name}"
        if self.has_other_opening:
            return "the opening at hand is not the one that the turn was dispatched under"
        if len({each.hint(_HARNESS) for each in self._own} - {None}) > 1:
            return "the epoch's announcements name more than one harness"
        version = holder.hint("sampling_contract.version")
        if version != CONTRACT_VERSION:
            return f"the contract's version is {brief(version)!r}, which this release does not know"
        return None

    @property
    def group_contract(self) -> Document | None:
        """The one whose digest the turn gives, whichever epoch announced it."""
        sha = self._inputs.turn.hint("training.input.contract_sha256")
        for each in (*self._own, *self._borrowed):
            contract = each.hint("group_contract")
            if contract and (digest(contract) == sha or (sha is None and each in self._own)):
                return each.part("group_contract")
        return None

    def harness_of(self, env_id: str | None) -> Document | None:
        """Only the opening spells it out."""
        opening = self.opening.or_none() if env_id else None
        if opening is None or not opening.payload.hint("environments"):
            return None
        own = (each for each in opening.payload.each("environments") if each.hint("env_id") == env_id)
        return next((each.part("harness") for each in own if each.hint("harness")), None)

    def settings(self, env_id: str | None) -> tuple[Document, str | None]:
        """What holds the sampler's settings, and why they may not be this epoch's."""
        recipe = self._inputs.recipe.or_none()
        if recipe and recipe.loss.support and self._inputs.turn.is_free_file:
            return Document("the support in the turn's recipe", asdict(recipe.loss.support)), None
        for own in (self.harness_of(env_id), *(each.part("training.sampling") for each in self._own)):
            if own and not own.lacking(*SETTINGS):
                return own, None
        usual = Document(real_run.TABLE, real_run.SAMPLING_TERMS)
        holder = next(
            each for each in (*self._borrowed, usual) if not each.part("training.sampling").lacking(*SETTINGS)
        )
        # A harness's hash covers its settings, so they are as sure as the uniforms are.
        is_of_our_harness = env_id is not None and holder.hint(_HARNESS) == self.harness_sha256
        doubt = None if is_of_our_harness else f"the sampler's settings are assumed from {holder.name}"
        return holder.part("training.sampling"), doubt
