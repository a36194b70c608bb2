"""What an epoch asked of its miner's sampler: by its own opening or manifest, or else by what other epochs asked."""

from functools import cached_property
from typing import Any

from replay.audit.authorship import stated_sampler
from replay.document import Document
from replay.findings import Attempt
from replay.hashing import digest
from replay.publishers.affine import real_run
from replay.publishers.affine.publisher import MANIFEST
from replay.publishers.affine.sampling.hashes import CONTRACT_VERSION
from replay.publishers.affine.sampling.openings import Openings, as_terms
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.training.sampler import Sampler
from replay.wording import brief

_HARNESS = "sampling_contract.calibration.harness_sha256"
_SETTINGS = ("temperature", "top_k", "top_p")


class Terms:
    def __init__(self, inputs: TurnInputs) -> None:
        self._inputs = inputs
        self.opening = Attempt(lambda: Openings(inputs.publisher).of(inputs.turn, inputs.epoch))

    @cached_property
    def _own(self) -> list[Document]:
        """The epoch's opening, then its manifests."""
        inputs = self._inputs
        opening = None if inputs.turn.is_free_file else self.opening.or_none()
        manifests = [as_terms(each.name, each.data) for each in inputs.publisher.manifests_of(inputs.epoch)]
        return [opening.payload, *manifests] if opening else manifests

    @cached_property
    def _borrowed(self) -> list[Document]:
        """Our table, for the real run. For another, the manifests of its other epochs, the nearest first."""
        inputs = self._inputs
        if inputs.is_real:
            return [Document(real_run.TABLE, real_run.SAMPLING_TERMS)]
        held = [inputs.publisher.manifest, *(copy for _, copy in inputs.publisher.archived("manifest", MANIFEST))]
        manifests = [each for each in held if each and each.hint("training.epoch_index") not in (None, inputs.epoch)]
        manifests.sort(key=lambda each: abs(each["training.epoch_index"] - inputs.epoch))
        return [as_terms(f"the manifest of epoch {each['training.epoch_index']}", each.data) for each in manifests]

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
            return f"the epoch's own manifest was not archived, so its harness is assumed from {holder.name}"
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

    def sampler(self, env_id: str | None, tokenizer_size: Attempt[int]) -> tuple[Sampler, str]:
        """With its origin. Raises CannotRunError for settings that we cannot follow."""
        vocabulary = self.announced("group_transport_policy.vocab_size")
        vocabulary = vocabulary or (real_run.TOKENIZER_SIZE if self._inputs.is_real else tokenizer_size.or_none())
        recipe = self._inputs.recipe.or_none()
        support = recipe.loss.support if recipe and self._inputs.turn.is_free_file else None
        if support:
            origin = "the support in the turn's recipe"
            return stated_sampler(support.temperature, support.top_k, support.top_p, origin, vocabulary), origin
        usual = Document(f"assumed, from {real_run.TABLE}", real_run.SAMPLING_TERMS)
        holders = [self.harness_of(env_id), *(each.part("training.sampling") for each in (*self._own, *self._borrowed))]
        stated = (each for each in holders if each and not each.lacking(*_SETTINGS))
        holder = next(stated, usual.part("training.sampling"))
        temperature, top_k, top_p = map(holder.hint, _SETTINGS)
        return stated_sampler(temperature, top_k, top_p, holder.where(), vocabulary), holder.where()
