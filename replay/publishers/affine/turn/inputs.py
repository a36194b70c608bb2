"""One turn's batch and recipe, each read once for all the checks that need it."""

from dataclasses import replace
from functools import cached_property

from replay import jsontext
from replay.audit.options import Options
from replay.document import Document
from replay.errors import InputError, NotFoundError, SourceError
from replay.findings import Attempt
from replay.hashing import sha256
from replay.publishers.affine import real_run
from replay.publishers.affine.publisher import AffinePublisher
from replay.publishers.affine.turn import free_file, native
from replay.publishers.affine.turn.excuse import objections_to_red
from replay.publishers.affine.turn.groups import Group, Row, has_content, read_as, read_pinned
from replay.publishers.affine.turn.recipe import build_recipe, stated_values
from replay.publishers.affine.turn.record import Turn
from replay.publishers.affine.turn.tokenizer import find_tokenizer
from replay.sources.site import Fetched
from replay.trust import CannotRunError, Excuse, is_absence


class TurnInputs:
    def __init__(self, publisher: AffinePublisher, epoch: int, turn: Turn, options: Options) -> None:
        self.publisher = publisher
        self.epoch = epoch
        self.turn = turn
        self.options = options
        if options.batch and not turn.is_free_file:
            raise InputError(f"--batch: turn {epoch} is a native turn, whose documents are public; leave the flag out")
        self.is_real = publisher.is_real_run(turn.run_id)
        self.submitted = Attempt(lambda: native.fetch_documents(publisher.site, turn))
        self.tasks = Attempt(self._tasks)
        self.file = Attempt(self._file)
        """A free file as it was found, which may not be the one that was dispatched."""
        self.unverified_file = Attempt(self._unverified_file)
        self.miner_file = Attempt(self._miner_file)
        self.encoder = Attempt(self._encoder)
        self.tokenised = Attempt(self._tokenised)
        """The groups of the file as it was found."""
        self.groups = Attempt(self._groups)
        self._objections = Attempt(lambda: objections_to_red(publisher, epoch, turn))
        miner_file = self.unverified_file.or_none() if turn.is_free_file else None
        self.values = stated_values(turn, epoch, real=self.is_real, overrides=options.overrides, miner_file=miner_file)
        self.recipe = Attempt(lambda: build_recipe(turn, self.values))

    def withheld(self, reason: str) -> Excuse:
        """The excuse for something that a RED turn does not publish."""
        return Excuse(reason, self._objections())

    def _tasks(self) -> list[native.NativeTask]:
        for each in self.submitted():
            if not has_content(each.file, each.selected["document.sha256"]):
                raise CannotRunError(f"{each.file.name} is not the file that was dispatched")
        return [native.NativeTask(each) for each in self.submitted()]

    def _file(self) -> Fetched:
        sha = self.turn["turn.file_sha256"]
        own = self.options.batch
        limit = jsontext.MAX_BATCH_BYTES
        if own:
            fetched = Fetched.parse(str(own), jsontext.read_file(own, limit), limit, last_key_wins=True)
            found = sha256(fetched.raw)
            self.publisher.site.inputs[fetched.name] = found
            if not has_content(fetched, sha):
                raise InputError(f"{own}: SHA-256 is {found}, but turn.file_sha256 is {sha}; give the file as uploaded")
            return fetched
        if self.turn.is_withheld:
            reason = "a RED turn's batch is withheld; its miner can supply it with --batch FILE"
            raise CannotRunError(reason, absent=self.withheld(reason).is_earned)
        return read_pinned(self.publisher.site, self.turn, "batch.url", self.turn.batch_path, sha, limit)

    def _unverified_file(self) -> Document:
        """The publisher's validator lets pass, in the groups that it drops, what it would refuse in the others."""
        file = self.file()
        groups = file.data.get("groups") if isinstance(file.data, dict) else None
        if isinstance(groups, list):
            read_as("batch", replace(file, data=file.data | {"groups": groups[: max(1, self.turn["turn.tasks"])]}))
            return Document(file.name, file.data)
        return read_as("batch", file)

    def _miner_file(self) -> Document:
        batch = self.unverified_file()
        if not self.has_dispatched_content and not self.rebuilds_signed_hashes:
            raise CannotRunError(f"{batch.name} is not shown to be the file that was dispatched")
        return batch

    @cached_property
    def has_dispatched_content(self) -> bool:
        """Whether the free file has its published hash, as it is or in another usual spelling."""
        return has_content(self.file(), self.turn["turn.file_sha256"])

    @property
    def rebuilds_signed_hashes(self) -> bool:
        """Whether all that was trained on of the free file is what the dispatch signed for."""
        groups = self.tokenised.or_none()
        if not groups:
            return False
        confirmed, _ = self.compare_signed_groups(groups)
        return len(confirmed) == len(groups) == len(self.turn.each("dispatch.selected", optional=True))

    def _encoder(self) -> free_file.Encoder:
        try:
            raw = find_tokenizer(self.publisher, self.turn, self.options.given.get("head"))
        except SourceError as error:
            # Past heads are not published, and below depth full their tokens are not the main question.
            is_excused = isinstance(error, NotFoundError) and self.options.depth != "full"
            raise CannotRunError(f"{error}; give --head", excused=is_excused, absent=is_absence(error)) from None
        return free_file.Encoder(raw, "the head's tokenizer.json")

    def _groups(self) -> list[Group]:
        if not self.turn.is_free_file:
            return [task.group(self.turn) for task in self.tasks()]
        batch = self.miner_file()
        if not free_file.kept_groups(self.turn, batch):
            raise CannotRunError(f"{self.turn.where('turn.tasks')} is 0, so nothing was trained")
        if self.encoder.error:
            return free_file.untokenised_groups(self.turn, batch)
        return self.tokenised()

    def _tokenised(self) -> list[Group]:
        return free_file.tokenised_groups(self.turn, self.unverified_file(), self.encoder(), self._is_capped)

    def _is_capped(self, row: int, length: int) -> bool:
        if self.is_real and length == real_run.EARLIER_CAP:
            records = self.turn.get("training.trajectories", [])
            if row < len(records):
                return records[row].get("tokens") == length
        if "overlong_end" not in self.values:
            self.recipe()  # Raises, and names the field.
        return length >= self.values["overlong_end"].value or 0 < length == self.options.overrides.get("also_capped")

    def compare_signed_groups(self, groups: list[Group]) -> tuple[list[int], list[int]]:
        """Of a free file's groups, those whose tokens rebuild the signed hash, and those whose tokens do not."""
        confirmed = []
        misread = []
        selected = Attempt(lambda: self.turn.each("dispatch.selected")).or_none() or []
        for number, (group, signed) in enumerate(zip(groups, selected, strict=False)):
            sha = signed.hint("document.sha256")
            if sha == group.admission_sha256:
                confirmed.append(number)
            elif sha is not None:
                misread.append(number)
        return confirmed, misread

    @property
    def rows(self) -> list[Row]:
        return [row for group in self.groups() for row in group.rows]

    def rewards(self) -> list[list[float]]:
        """By group."""
        overlong = self.recipe().overlong
        return [[overlong.reward(row.score, row.length) for row in group.rows] for group in self.groups()]

    @property
    def lacks_batch(self) -> bool:
        """The protocol withholds it, and the user has not supplied it."""
        return self.turn.is_withheld and not self.options.batch

    def require_tokens(self) -> None:
        """Raises unless every group has the token ids that were dispatched."""
        self.groups()
        if self.turn.is_free_file:
            self.encoder()
            _, misread = self.compare_signed_groups(self.groups())
            if misread:
                raise CannotRunError("our tokens are not those that were dispatched")

    @property
    def has_records(self) -> bool:
        return not self.turn.is_withheld or self.turn.has("training.trajectories")

    @property
    def records(self) -> list[Document]:
        """The trainer's record of each row."""
        rows = self.rows
        if not self.has_records:
            raise self.withheld("a RED turn's per-rollout records are withheld").error()
        records = self.turn.trajectories
        if len(records) != len(rows):
            raise CannotRunError(f"the turn has {len(records)} records for {len(rows)} rollouts")
        return records
