"""The checkpoints that an audit needs. Each is proved obtainable before any is downloaded."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.sources import CheckpointSource
from replay.errors import HashMismatchError, InputError, SourceError
from replay.findings import Attempt, CannotRunError, Findings, check
from replay.hashing import digest
from replay.publishers.affine.locate import find_checkpoint, listed_files
from replay.publishers.affine.turn import masters
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.store.store import DamagedObjectError

HEAD, CANDIDATE, REFERENCE, MASTER, NEW_MASTER = "head", "candidate", "reference", "master", "new master"


class Holdings:
    def __init__(self, case: TurnInputs, stack: ExitStack) -> None:
        self._case, self._stack = case, stack
        self.wrong_bytes: list[str] = []
        self.opened: dict[str, Checkpoint] = {}
        self._finders: dict[str, Callable[[], CheckpointSource]] = {
            HEAD: lambda: self._find(HEAD, case.turn.head_id),
            CANDIDATE: self._candidate,
            REFERENCE: lambda: self._find(REFERENCE, str(case.recipe().reference_id)),
            MASTER: lambda: masters.find_master(case.publisher, case.turn.head_id, case.options.given.get(MASTER)),
            NEW_MASTER: lambda: masters.find_master(case.publisher, case.turn["candidate.id"]),
        }
        self.offers = {role: Attempt(partial(self._offer, role)) for role in self._finders}
        self._checkpoints = {role: Attempt(partial(self._open, role)) for role in self._finders}

    def get(self, role: str) -> Checkpoint:
        return self._checkpoints[role]()

    def or_none(self, role: str) -> Checkpoint | None:
        return self._checkpoints[role].or_none()

    def wanted(self) -> list[str]:
        """The roles that this audit will open: those that can be had, and that some check can then use."""
        case, rule = self._case, self._case.recipe.or_none()
        if self.offers[HEAD].error:
            return []
        compares = not self.offers[CANDIDATE].error
        reference = [REFERENCE] if rule and rule.reference_id else []
        runs = case.options.depth == "full" and rule and not Attempt(case.require_tokens).error
        runs = runs and not any(self.offers[role].error for role in reference)
        roles = [HEAD] * bool(compares or runs) + [CANDIDATE] * compares + (reference if runs else [])
        if roles and rule and rule.update.master and (compares or case.options.replays):
            roles += [MASTER] * bool(Attempt(lambda: masters.is_carried(case.turn)).or_none()) + [NEW_MASTER] * compares
        return [role for role in roles if not self.offers[role].error]

    def _find(self, role: str, checkpoint_id: str, files: dict[str, str] | None = None) -> CheckpointSource:
        return find_checkpoint(self._case.publisher, checkpoint_id, self._case.options.given.get(role), files)

    def _candidate(self) -> CheckpointSource:
        turn = self._case.turn
        files = listed_files(turn, "candidate.files_sha256", None)
        return self._find(CANDIDATE, digest(files), files)

    def _offer(self, role: str) -> CheckpointSource:
        try:
            return self._finders[role]()
        except SourceError as error:
            raise self._unobtainable(role, error) from None

    def _unobtainable(self, role: str, error: SourceError) -> Exception:
        if role in self._case.options.given:
            return InputError(f"--{role}: {error}")
        if role == CANDIDATE and self._case.turn.is_red:
            return CannotRunError("a RED candidate's weights are withheld", excused=True)
        if role == NEW_MASTER:
            return CannotRunError("the candidate's fp32 master is not on offer", excused=True)
        return CannotRunError(f"no {role}: {error}; supply it with --{role}, or archive each head while it is current")

    def _open(self, role: str) -> Checkpoint:
        try:
            try:
                self.opened[role] = self.offers[role]().open(self._stack, self._case.progress)
            except DamagedObjectError:
                self.opened[role] = self._finders[role]().open(self._stack, self._case.progress)
        except HashMismatchError as error:
            if role in self._case.options.given:
                raise InputError(f"--{role}: {error}; give the right checkpoint") from None
            self.wrong_bytes.append(str(error))
            raise CannotRunError(f"the {role}'s files do not have their published hashes") from None
        except SourceError as error:
            raise self._unobtainable(role, error) from None
        return self.opened[role]


@check("checkpoints.hashes")
def file_hashes(found: Findings, holdings: Holdings, roles: list[str]) -> str:
    for role in roles:
        holdings.or_none(role)
    found.failures += holdings.wrong_bytes
    if not roles:
        holdings.offers[HEAD]()
        raise CannotRunError("no check that needs a checkpoint can run", excused=True)
    holdings.get(HEAD)
    return f"every file of the {', '.join(holdings.opened)} has its published hash"
