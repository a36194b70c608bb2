"""The winner's batch, at each stage of its reading. Each is done once, for all the checks that need it."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from replay.findings import Attempt, Findings
from replay.hashing import sha256
from replay.progress import Progress
from replay.publishers.affine_lora.batch import tokens
from replay.publishers.affine_lora.batch.file import Batch, given_batch, published_batch, read_batch
from replay.publishers.affine_lora.batch.rows import StageRows, rows_of
from replay.publishers.affine_lora.batch.settings import KeptBatch, keep
from replay.publishers.affine_lora.batch.tokens import Reading
from replay.publishers.affine_lora.gate.audit import RoundFiles
from replay.publishers.affine_lora.record import Entry
from replay.publishers.affine_lora.weights import Weights
from replay.trust import Basis, CannotRunError, Finding, nothing_to_check

LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class WinningBatch:
    def __init__(self, files: RoundFiles, weights: Weights, given: Path | None, progress: Progress) -> None:
        self.files = files
        self.size = 0
        self.hash_findings: list[Finding] = []
        self._weights = weights
        self._given = given
        self._progress = progress
        self.winner = Attempt(self._winner)
        self.stated = Attempt(self._read)
        self.kept = Attempt(self._keep)
        self._readings = Attempt(self._count)

    def _winner(self) -> Entry:
        winner = self.files.record.winner
        if winner is None:
            raise nothing_to_check("this round has no winner")
        return winner

    def _read(self) -> Batch:
        """The bytes are let go once they are parsed."""
        files, sha = self.files, self.winner().row["batch_sha256"]
        if self._given:
            copy = given_batch(self._given, sha)
            files.publisher.site.inputs[copy.name] = sha256(copy.raw)
        else:
            copy = published_batch(files.publisher, files.record.id, sha, "give the miner's copy with --batch")
        self.hash_findings = copy.findings
        self.size = len(copy.raw)
        return read_batch(copy.parsed(), copy.name)

    def _keep(self) -> KeptBatch:
        return keep(self.stated(), self.files.params())

    def _count(self) -> list[Callable[[], Reading]]:
        groups = self.kept().groups
        prompts = [group.prompt for group in groups]
        outputs = [output for group in groups for output in group.outputs]
        if any(not text.isascii() and LONE_SURROGATE.search(text) for text in (*prompts, *outputs)):
            raise CannotRunError("the batch holds text that is not Unicode, so it has no tokens")
        raw = self._weights.needed_side_file(self.files.record["head_version_id"], "tokenizer.json")
        return tokens.readings(raw, prompts, outputs, self._progress, self.files.params().system_turns)

    def rows(self) -> list[StageRows]:
        """Under the likeliest reading."""
        return rows_of(self.kept(), self._readings()[0](), self.files.params())

    def under_any_reading(self, found: Findings, rule: Callable[[Findings, list[StageRows]], None]) -> None:
        """Apply a rule to the rows. What another reading of the tokens would excuse is only a doubt."""

        def applied(reading: Callable[[], Reading]) -> Findings:
            result = Findings()
            rule(result, rows_of(self.kept(), reading(), self.files.params()))
            return result

        likeliest, *others = (partial(applied, reading) for reading in self._readings())
        result = likeliest()
        if result.contradictions:
            for other, reading in zip(others, self._readings()[1:], strict=True):
                if not other().contradictions:
                    text = f"{result.contradictions[0]}, unless the trainer used {reading().name}"
                    found.note(Basis.INFERENCE, text)
                    return
        found.take(result)
