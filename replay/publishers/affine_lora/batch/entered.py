"""One entry's batch, at each stage of its reading. Each is done once, for all the checks that need it.

It is the winner's, unless the user gives the file of an entry that lost.
"""

from collections.abc import Callable
from pathlib import Path

from replay.errors import InputError
from replay.findings import Attempt, Findings
from replay.hashing import sha256
from replay.progress import Progress
from replay.publishers.affine_lora.batch import tokens
from replay.publishers.affine_lora.batch.file import BatchBytes, given_batch, published_batch, read_batch
from replay.publishers.affine_lora.batch.rows import StageRows, rows_of
from replay.publishers.affine_lora.batch.settings import KeptBatch, keep
from replay.publishers.affine_lora.batch.tokens import Reading
from replay.publishers.affine_lora.gate.audit import RoundFiles
from replay.publishers.affine_lora.record import Entry
from replay.publishers.affine_lora.weights import Weights
from replay.publishers.batch_shape import LONE_SURROGATE, Batch
from replay.trust import Basis, CannotRunError, Finding, nothing_to_check

NEVER_TRAINED = (None, "skip", "not_trained", "duplicate", "no_decision")
"""The statuses of an entry that may never have reached the trainer."""


class EntryBatch:
    def __init__(self, files: RoundFiles, weights: Weights, given: Path | None, progress: Progress) -> None:
        self.files = files
        self.size = 0
        self.hash_findings: list[Finding] = []
        self._weights = weights
        self._progress = progress
        self._given: BatchBytes | None = None
        self.loser: Entry | None = None
        if given:
            self._take_given(given)
        self.entry = Attempt(self._entry)
        self.stated = Attempt(self._read)
        self.kept = Attempt(self._keep)
        self.readings = Attempt(self._count)
        self.encoder = Attempt(lambda: tokens.Encoder(tokens.with_marks_as_letters(self._tokenizer()), progress))

    def _take_given(self, path: Path) -> None:
        record = self.files.record
        entries = [entry for entry in record.known_entries if entry.row.hint("batch_sha256")]
        if not entries:
            raise InputError(
                f"{path}: no entry of {record.id} has a batch_sha256 to hold it against; leave out --batch"
            )
        hashes = {entry.row["batch_sha256"] for entry in entries}
        self._given = given_batch(path, hashes, f"the file of an entry of {record.id}")
        sha = self.files.publisher.site.inputs[self._given.name] = sha256(self._given.raw)
        own = [entry for entry in entries if entry.row["batch_sha256"] == sha]
        if all(entry.row.hint("status") != "winner" for entry in own):
            self.loser = own[0]

    def _entry(self) -> Entry:
        entry = self.loser or self.files.record.winner
        if entry is None:
            raise nothing_to_check("this round has no winner")
        return entry

    @property
    def whose(self) -> str:
        """For messages."""
        return f"{self.loser.name}'s" if self.loser else "the winner's"

    @property
    def was_trained(self) -> bool:
        row = self.entry().row
        return row.has("step_norm") or row.hint("status") not in NEVER_TRAINED

    def _read(self) -> Batch:
        """The bytes are let go once they are parsed."""
        files, sha = self.files, self.entry().row["batch_sha256"]
        copy, self._given = self._given, None
        copy = copy or published_batch(files.publisher, files.record.id, sha, "give the miner's copy with --batch")
        self.hash_findings = copy.findings
        self.size = len(copy.raw)
        return read_batch(copy.parsed(), copy.name)

    def _keep(self) -> KeptBatch:
        return keep(self.stated(), self.files.params())

    def _count(self) -> list[Callable[[], Reading]]:
        prompts, outputs = self._texts()
        if any(not text.isascii() and LONE_SURROGATE.search(text) for text in (*prompts, *outputs)):
            raise CannotRunError("the batch holds text that is not Unicode, so it has no tokens")
        return tokens.readings(self._tokenizer(), prompts, outputs, self._progress, self.files.params().system_turns)

    def _texts(self) -> tuple[list[str], list[str]]:
        """The kept prompts and outputs."""
        groups = self.kept().groups
        return [group.prompt for group in groups], [output for group in groups for output in group.outputs]

    def _tokenizer(self) -> bytes:
        return self._weights.needed_side_file(self.files.record["head_version_id"], "tokenizer.json")

    def rows(self) -> list[StageRows]:
        """Under the likeliest reading."""
        return rows_of(self.kept(), self.readings()[0](), self.files.params())

    def excusing_reading(self, is_broken: Callable[[list[StageRows]], bool]) -> str | None:
        """A less likely reading of the tokens under which a rule holds, if there is one."""
        for read in self.readings()[1:]:
            if not is_broken(rows_of(self.kept(), read(), self.files.params())):
                return read().name
        return None

    def under_any_reading(self, found: Findings, rule: Callable[[Findings, list[StageRows]], None]) -> None:
        """Apply a rule to the rows. What another reading of the tokens would excuse is only a doubt."""

        def applied(stages: list[StageRows]) -> Findings:
            result = Findings()
            rule(result, stages)
            return result

        result = applied(self.rows())
        if result.contradictions and (other := self.excusing_reading(lambda rows: bool(applied(rows).contradictions))):
            found.note(Basis.INFERENCE, f"{result.contradictions[0]}, unless the trainer used {other}")
        else:
            found.take(result)
