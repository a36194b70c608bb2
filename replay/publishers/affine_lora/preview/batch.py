"""A submission read as an entry's batch is, but past every fault."""

from replay.document import Document
from replay.findings import Attempt
from replay.progress import Progress
from replay.publishers.affine_lora.batch.entered import EntryBatch
from replay.publishers.affine_lora.batch.settings import KeptBatch, sift
from replay.publishers.affine_lora.preview.terms import RoundTerms, entry_with
from replay.publishers.affine_lora.record import Entry
from replay.publishers.affine_lora.weights import Weights
from replay.publishers.batch_shape import TOP_KEYS, Batch, countable
from replay.publishers.submission import Submission
from replay.trust import CannotRunError


class ProposedBatch(EntryBatch):
    def __init__(self, submission: Submission, terms: RoundTerms, weights: Weights, progress: Progress) -> None:
        super().__init__(terms, weights, None, progress)
        self.submission = submission
        self.terms = terms
        self.size = submission.size
        self.listed = entry_with(terms.record, submission.sha256)
        """The round's own entry for this file, if it has one."""
        self.salvaged, self.shape_faults = submission.salvage(list(TOP_KEYS))
        self.sifted = Attempt(lambda: sift(self.salvaged, terms.params()))

    def _entry(self) -> Entry:
        return self.listed or Entry(Document(self.submission.name, {"batch_sha256": self.submission.sha256}), None)

    def _read(self) -> Batch:
        return self.salvaged

    def _keep(self) -> KeptBatch:
        kept = self.sifted().kept
        if not kept.stages:
            raise CannotRunError("no rollout is left to test")
        return kept

    def _texts(self) -> tuple[list[str], list[str]]:
        prompts, outputs = super()._texts()
        return list(map(countable, prompts)), list(map(countable, outputs))
