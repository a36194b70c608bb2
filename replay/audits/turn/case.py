"""One turn under audit, and the inputs that its checks share."""

from replay.audits.findings import Attempt, CannotRunError
from replay.audits.turn.options import Options
from replay.errors import InputError, SourceError
from replay.hashing import sha256
from replay.progress import Progress
from replay.protocols.affine import native
from replay.protocols.affine.groups import Group, Row, as_batch, has_content
from replay.protocols.affine.publisher import Publisher
from replay.protocols.affine.recipe import build_recipe, stated_values
from replay.protocols.affine.turn import Turn
from replay.protocols.document import Document
from replay.training.batch import Batch


class Case:
    def __init__(self, publisher: Publisher, epoch: int, turn: Turn, options: Options, progress: Progress) -> None:
        self.publisher, self.epoch, self.turn, self.options, self.progress = publisher, epoch, turn, options, progress
        if options.batch and not turn.is_free_file:
            raise InputError(f"--batch: turn {epoch} is a native turn, whose documents are public; leave the flag out")
        self.is_real = publisher.is_real_run(turn.run_id)
        self.values = stated_values(turn, real=self.is_real, overrides=options.overrides)
        self.recipe = Attempt(lambda: build_recipe(turn, self.values))
        self.submitted = Attempt(self._submitted)
        self.tasks = Attempt(self._tasks)
        self.groups = Attempt(self._groups)

    def _submitted(self) -> list[native.Submitted]:
        try:
            return native.fetch_documents(self.publisher.site, self.turn)
        except SourceError as error:
            raise CannotRunError(f"the batch cannot be had: {error}") from None

    def _tasks(self) -> list[native.NativeTask]:
        for each in self.submitted():
            sha = each.selected["document.sha256"]
            if sha256(each.file.raw) != sha and not has_content(each.file, sha):
                raise CannotRunError(f"{each.file.name} is not the document that was dispatched")
        return [native.NativeTask(each) for each in self.submitted()]

    def _groups(self) -> list[Group]:
        return [task.group(self.turn) for task in self.tasks()]

    @property
    def rows(self) -> list[Row]:
        return [row for group in self.groups() for row in group.rows]

    def require_tokens(self) -> None:
        self.groups()

    @property
    def batch(self) -> Batch:
        self.require_tokens()
        return as_batch(self.groups())

    @property
    def records(self) -> list[Document]:
        """The trainer's record of each row."""
        if self.turn.is_withheld and self.turn.get("training.trajectories") is None:
            raise CannotRunError("a RED turn's per-rollout records are withheld", excused=True)
        records = self.turn.trajectories
        if len(records) != len(self.rows):
            raise CannotRunError(f"the turn has {len(records)} records for {len(self.rows)} rollouts")
        return records
