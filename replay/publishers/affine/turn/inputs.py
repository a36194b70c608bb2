"""One turn's batch and recipe, each read once for all the checks that need it."""

from replay import jsontext
from replay.audit.options import Options
from replay.document import Document
from replay.errors import InputError, SourceError
from replay.findings import Attempt
from replay.hashing import sha256
from replay.publishers.affine import real_run
from replay.publishers.affine.publisher import AffinePublisher
from replay.publishers.affine.turn import free_file, native
from replay.publishers.affine.turn.groups import Group, Row, has_content, read_pinned
from replay.publishers.affine.turn.recipe import build_recipe, stated_values
from replay.publishers.affine.turn.record import Turn
from replay.publishers.affine.turn.tokenizer import find_tokenizer
from replay.sources.site import Fetched
from replay.trust import CannotRunError


class TurnInputs:
    def __init__(self, publisher: AffinePublisher, epoch: int, turn: Turn, options: Options) -> None:
        self.publisher = publisher
        self.epoch = epoch
        self.turn = turn
        self.options = options
        if options.batch and not turn.is_free_file:
            raise InputError(f"--batch: turn {epoch} is a native turn, whose documents are public; leave the flag out")
        self.is_real = publisher.is_real_run(turn.run_id)
        self.submitted = Attempt(self._submitted)
        self.tasks = Attempt(self._tasks)
        self.file = Attempt(self._file)
        self.miner_file = Attempt(self._miner_file)
        self.encoder = Attempt(self._encoder)
        self.groups = Attempt(self._groups)
        miner_file = self.miner_file.or_none() if turn.is_free_file else None
        self.values = stated_values(turn, real=self.is_real, overrides=options.overrides, miner_file=miner_file)
        self.recipe = Attempt(lambda: build_recipe(turn, self.values))

    def _submitted(self) -> list[native.Submitted]:
        try:
            return native.fetch_documents(self.publisher.site, self.turn)
        except SourceError as error:
            raise CannotRunError(f"the batch cannot be had: {error}") from None

    def _tasks(self) -> list[native.NativeTask]:
        for each in self.submitted():
            _require_content(each.file, each.selected["document.sha256"])
        return [native.NativeTask(each) for each in self.submitted()]

    def _file(self) -> Fetched:
        sha = self.turn["turn.file_sha256"]
        own = self.options.batch
        limit = jsontext.MAX_BATCH_BYTES
        if own:
            fetched = Fetched.parse(str(own), jsontext.read_file(own, limit), limit)
            found = sha256(fetched.raw)
            self.publisher.site.inputs[fetched.name] = found
            if found != sha and not has_content(fetched, sha):
                raise InputError(f"{own}: SHA-256 is {found}, but turn.file_sha256 is {sha}; give the file as uploaded")
            return fetched
        if self.turn.is_withheld:
            raise CannotRunError("a RED turn's batch is withheld; its miner can supply it with --batch FILE")
        try:
            link = self.publisher.site.nearest(self.turn.get("batch.url"), self.turn.batch_path)
            return read_pinned(self.publisher.site, link, sha, limit)
        except SourceError as error:
            raise CannotRunError(f"the batch cannot be had: {error}") from None

    def _miner_file(self) -> Document:
        _require_content(self.file(), self.turn["turn.file_sha256"])
        return Document.of("batch", self.file())

    def _encoder(self) -> free_file.Encoder:
        try:
            raw = find_tokenizer(self.publisher, self.turn, self.options.given.get("head"))
        except SourceError as error:
            raise CannotRunError(f"{error}; give --head", excused=self.options.depth != "full") from None
        return free_file.Encoder(raw, "the head's tokenizer.json")

    def _groups(self) -> list[Group]:
        if not self.turn.is_free_file:
            return [task.group(self.turn) for task in self.tasks()]
        batch = self.miner_file()
        if not free_file.kept_groups(self.turn, batch):
            raise CannotRunError(f"{self.turn.where('turn.tasks')} is 0, so nothing was trained")
        if self.encoder.error:
            return free_file.untokenised_groups(self.turn, batch)
        return free_file.tokenised_groups(self.turn, batch, self.encoder(), self._is_capped)

    def _is_capped(self, row: int, length: int) -> bool:
        if self.is_real and length == real_run.EARLIER_CAP:
            records = self.turn.get("training.trajectories", [])
            if row < len(records):
                return records[row].get("tokens") == length
        return length >= self.recipe().overlong.end or 0 < length == self.options.overrides.get("also_capped")

    def misread_groups(self) -> list[int]:
        """Groups of a free file that we tokenise otherwise than the signed dispatch says."""
        pairs = zip(self.groups(), self.turn.each("dispatch.selected", optional=True), strict=False)
        return [i for i, (group, signed) in enumerate(pairs) if group.admission_sha256 != signed["document.sha256"]]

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
            if self.misread_groups():
                raise CannotRunError("our tokens are not those that were dispatched")

    @property
    def has_records(self) -> bool:
        return not self.turn.is_withheld or self.turn.get("training.trajectories") is not None

    @property
    def records(self) -> list[Document]:
        """The trainer's record of each row."""
        rows = self.rows
        if not self.has_records:
            raise CannotRunError("a RED turn's per-rollout records are withheld", excused=True)
        records = self.turn.trajectories
        if len(records) != len(rows):
            raise CannotRunError(f"the turn has {len(records)} records for {len(rows)} rollouts")
        return records

    @property
    def _token_doubt(self) -> str | None:
        if not self.turn.is_free_file or self.groups.error or self.encoder.error:
            return None
        if not self.turn.get("dispatch.selected"):
            return "the hashes that would confirm our tokens are withheld"
        return None if Attempt(self.misread_groups).or_none() == [] else "our tokens are not those dispatched"

    def _assumed(self, *prefixes: str) -> str | None:
        names = sorted(name for name, each in self.values.items() if each.is_assumed and name.startswith(prefixes))
        return f"this rests on {', '.join(names)}, which the turn does not state" if names else None

    @property
    def _spread_doubt(self) -> str | None:
        inferred = not self.recipe.error and self.recipe().weighting.centering == "group_norm"
        return "the spread that group_norm divides by is our inference" if inferred else None

    @property
    def assumption(self) -> str | None:
        """What a replay takes on our own word or the user's, rather than the publisher's."""
        return self._token_doubt or self._assumed("") or self._spread_doubt

    def assumption_behind(self, check_id: str) -> str | None:
        """The same for one of `rollouts.CHECKS`, each of which rests on only some of the recipe."""
        of_recipe = {
            "rollouts.lengths": self._assumed("overlong"),
            "rollouts.rewards": self._assumed("overlong"),
            "rollouts.advantages": self._assumed("overlong") or self._spread_doubt,
            "rollouts.losses": self._assumed("kl"),
        }
        return self._token_doubt or of_recipe.get(check_id)


def _require_content(file: Fetched, sha: str) -> None:
    if sha256(file.raw) != sha and not has_content(file, sha):
        raise CannotRunError(f"{file.name} is not the file that was dispatched")
