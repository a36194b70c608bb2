"""The checkpoints that an outcome's audit needs. Each is proved obtainable before any is downloaded."""

from contextlib import ExitStack, suppress
from functools import partial

from replay.audit.options import Options
from replay.audit.step import Outcome, PublishedStep, Role
from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.sources import CheckpointSource
from replay.errors import HashMismatchError, InputError, NotFoundError, SourceError
from replay.findings import Attempt, Findings, check
from replay.progress import Progress
from replay.store.store import DamagedObjectError
from replay.trust import Basis, CannotRunError, basis_of_wrong_bytes, is_absence, nothing_to_check


class StepCheckpoints:
    def __init__(self, step: PublishedStep[Outcome], options: Options, progress: Progress, stack: ExitStack) -> None:
        self._step = step
        self._outcome = step.evidence
        self._options = options
        self._progress = progress
        self._stack = stack
        self.wrong_bytes: list[HashMismatchError] = []
        self.opened: dict[Role, Checkpoint] = {}
        self.sources = {role: Attempt(partial(self._find, role)) for role in step.evidence.checkpoints}
        self._checkpoints = {role: Attempt(partial(self._open, role)) for role in step.evidence.checkpoints}

    def get(self, role: Role) -> Checkpoint:
        """Fetch and hash a checkpoint, the first time that it is asked for."""
        return self._checkpoints[role]()

    def or_none(self, role: Role) -> Checkpoint | None:
        return self._checkpoints[role].or_none()

    def is_obtainable(self, role: Role) -> bool:
        return self.sources[role].error is None

    def wanted(self) -> list[Role]:
        """The roles that this audit will open: those that can be had, and that some check can then use."""
        rules = self._outcome.rules.or_none()
        if not self.is_obtainable(Role.HEAD):
            return []
        compares = self.is_obtainable(Role.CANDIDATE)
        reference = [Role.REFERENCE] if rules and rules.loss.kl else []
        runs = self._options.depth == "full" and not self._step.plan.error and all(map(self.is_obtainable, reference))
        if not compares and not runs:
            return []
        roles = [Role.HEAD]
        if compares:
            roles.append(Role.CANDIDATE)
        if runs:
            roles += reference
        if rules and rules.has_master and (compares or self._options.replays):
            if self._outcome.master.is_carried.or_none():
                roles.append(Role.MASTER)
            if compares:
                roles.append(Role.NEW_MASTER)
        return [role for role in roles if self.is_obtainable(role)]

    def compact_candidate(self) -> None:
        """Keep a downloaded candidate as a patch on its head. Saving space must not cost a finished audit."""
        if Role.CANDIDATE in self.opened and self.sources[Role.CANDIDATE]().download_bytes:
            head = self.opened.get(Role.HEAD)
            with suppress(OSError, SourceError):
                self._step.store.compact_bundle(self.opened[Role.CANDIDATE].id, head.id if head else "")

    def _find(self, role: Role) -> CheckpointSource:
        try:
            return self._outcome.checkpoints[role].find()
        except SourceError as error:
            raise self._unobtainable(role, error) from None

    def _unobtainable(self, role: Role, error: SourceError) -> Exception:
        if role in self._options.given:
            return InputError(f"--{role}: {error}")
        excuse = self._outcome.checkpoints[role].excuse
        # An excuse is for what is absent, not for what could not be read.
        if excuse and isinstance(error, NotFoundError):
            return excuse.error()
        remedy = f"supply it with --{role}, or archive each head while it is current"
        return CannotRunError(f"no {role}: {error}; {remedy}", absent=is_absence(error))

    def _open(self, role: Role) -> Checkpoint:
        try:
            self.opened[role] = self._fetch(role)
        except HashMismatchError as error:
            if role in self._options.given:
                raise InputError(f"--{role}: {error}; give the right checkpoint") from None
            self.wrong_bytes.append(error)
            raise CannotRunError(f"the {role}'s files do not have their published hashes") from None
        except SourceError as error:
            raise self._unobtainable(role, error) from None
        return self.opened[role]

    def _fetch(self, role: Role) -> Checkpoint:
        try:
            return self.sources[role]().open(self._stack, self._progress)
        except DamagedObjectError:
            # The store has dropped its damaged copy, so a second search leads to the source.
            return self._outcome.checkpoints[role].find().open(self._stack, self._progress)


@check("checkpoints.hashes")
def file_hashes(found: Findings, checkpoints: StepCheckpoints, roles: list[Role]) -> str:
    """Open every checkpoint that the audit will use."""
    for role in roles:
        checkpoints.or_none(role)
    for error in checkpoints.wrong_bytes:
        remedy = "; copy the file again" if error.is_copy else ""
        found.note(basis_of_wrong_bytes(in_users_copy=error.is_copy), f"{error}{remedy}")
    for role, checkpoint in checkpoints.opened.items():
        with suppress(InputError):  # The checks that read its tensors say what is wrong with them.
            found.note(Basis.ODDITY, *(f"the {role}: {oddity}" for oddity in checkpoint.oddities))
    if not roles:
        checkpoints.sources[Role.HEAD]()
        raise nothing_to_check("no check that needs a checkpoint can run")
    checkpoints.get(Role.HEAD)
    return f"every file of the {', '.join(checkpoints.opened)} has its published hash"
