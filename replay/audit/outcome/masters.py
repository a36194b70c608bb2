"""The weights that a step starts from. A carried master could hide any edit, so it is held to its lineage first."""

import hashlib
from collections.abc import Callable

import numpy as np

from replay.audit.inputs import StepCheckpoints
from replay.audit.options import Options
from replay.audit.step import Outcome, Role
from replay.bf16 import Array
from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.tensors import StoredTensor, Tensors, encode, spans
from replay.engine.parallel import ordered_map
from replay.errors import InputError
from replay.findings import Attempt, Findings, check
from replay.hashing import digest
from replay.models.layout import model_tensors
from replay.progress import Progress
from replay.trust import Basis, CannotRunError, Check, nothing_to_check
from replay.wording import brief

Reader = Callable[[StoredTensor, int, int], Array]


def tensor_sha256(tensor: StoredTensor, read: Reader) -> str:
    """Of its own bytes, or with `StoredTensor.values` of their upcast to fp32."""
    hasher = hashlib.sha256()
    for span in spans(tensor.size):
        hasher.update(read(tensor, *span).data)
    return hasher.hexdigest()


class Masters:
    def __init__(self, outcome: Outcome, checkpoints: StepCheckpoints, options: Options, progress: Progress) -> None:
        self.claims = outcome.master
        self.checkpoints = checkpoints
        self.options = options
        self._rules = outcome.rules
        self._progress = progress
        self._input = Attempt(lambda: _input_master(self))
        self._output = Attempt(lambda: _output_master(self))
        self.before = Attempt(self._before)
        """What the update is applied to. Never the head in a carried master's place."""

    def checks(self) -> list[Check]:
        return [self._input(), self._output()] if self.in_use else []

    @property
    def in_use(self) -> bool:
        return not self._rules.error and self._rules().has_master

    def _before(self) -> Tensors:
        head = self.checkpoints.get(Role.HEAD)
        if not self._rules().has_master or not self.claims.is_carried():
            return model_tensors(head)
        master = self.checkpoints.get(Role.MASTER)
        if self._input().status != "pass":
            raise CannotRunError("the fp32 master is not shown to be the one that the parent turn left")
        return master.tensors

    def after(self) -> Tensors | None:
        """The new master, if it is on offer and is the candidate's."""
        if self.in_use and self._output().status == "pass":
            return self.checkpoints.get(Role.NEW_MASTER).tensors
        return None

    def digest(self, tensors: Tensors, read: Reader) -> str:
        self._progress.start("Hashing tensors", sum(tensor.size for tensor in tensors.values()))

        def hashed(tensor: StoredTensor) -> tuple[str, str]:
            self._progress.advance(tensor.size)
            return tensor.name, tensor_sha256(tensor, read)

        return digest(dict(ordered_map(hashed, tensors.values(), self.options.settings.cpu_threads)))


def rounding_fault(master: Checkpoint, weights: Tensors) -> str | None:
    """The first way in which the weights are not the master's rounding."""
    wanted = {name: ("F32", tensor.shape) for name, tensor in weights.items()}
    held = {name: (tensor.dtype, tensor.shape) for name, tensor in master.tensors.items()}
    for name in sorted(wanted.keys() | held.keys()):
        if wanted.get(name) != held.get(name):
            return f"{brief(name, 120)} expected {wanted.get(name)}, found {held.get(name)}"
        tensor = weights[name]
        for start, stop in spans(tensor.size):
            values = master.tensors[name].values(start, stop)
            bits = tensor.bits(start, stop)
            wrong = np.flatnonzero((encode(values, tensor.dtype) != bits) | ~np.isfinite(values))
            if len(wrong):
                place = f"{name}{tensor.index(start + wrong[0])}"
                return f"{place} expected to round to {tensor.decode(bits)[wrong[0]]:.9g}, found {values[wrong[0]]:.9g}"
    return None


def _require_whole(master: Checkpoint, weights: Tensors) -> None:
    """No id vouches for a master's list of files, so one of its shards may just be left out."""
    if master.tensors.keys() < weights.keys():
        raise CannotRunError(f"the master's files lack {brief(min(weights.keys() - master.tensors.keys()), 120)}")


@check("master.input")
def _input_master(found: Findings, masters: Masters) -> str:
    checkpoints = masters.checkpoints
    claims = masters.claims
    carried = claims.is_carried()
    if carried:
        checkpoints.sources[Role.MASTER]()
    checkpoints.sources[Role.HEAD]()
    if (Role.MASTER if carried else Role.HEAD) not in checkpoints.wanted():
        raise nothing_to_check("no check that needs the master can run")
    if not carried and claims.head_digest.value is None and claims.input_digest.value is None:
        raise nothing_to_check("the master is the head itself, upcast, and no digest of either is stated")
    head = model_tensors(checkpoints.get(Role.HEAD))
    claims.head_digest.expect_if_stated(found, masters.digest(head, StoredTensor.bits))
    if not carried:
        claims.input_digest.expect_if_stated(found, masters.digest(head, StoredTensor.values))
        return "the master is the head itself, upcast, as its digest shows"

    master = checkpoints.get(Role.MASTER)
    if Role.MASTER not in masters.options.given:
        _require_whole(master, head)
    actual = masters.digest(master.tensors, StoredTensor.bits)
    if Role.MASTER in masters.options.given and actual != claims.input_digest.require():
        raise InputError(f"--master: digest expected {claims.input_digest.value}, found {actual}; give this head's")
    claims.input_digest.expect(found, actual)
    if fault := rounding_fault(master, head):
        found.note(Basis.RECORD, f"the master against the head: {fault}")
    parents = claims.parents()
    if actual not in [parent.master_digest.value for parent in parents]:
        parents[-1].master_digest.expect(found, actual)
    return f"the master has the digest that {parents[-1].subject} published, and rounds to the head"


@check("master.output")
def _output_master(found: Findings, masters: Masters) -> str:
    checkpoints = masters.checkpoints
    checkpoints.sources[Role.HEAD]()
    candidate = checkpoints.get(Role.CANDIDATE).tensors
    trained = {name: candidate[name] for name in model_tensors(checkpoints.get(Role.HEAD)) if name in candidate}
    masters.claims.candidate_digest.expect_if_stated(found, masters.digest(trained, StoredTensor.bits))
    master = checkpoints.get(Role.NEW_MASTER)
    _require_whole(master, trained)
    masters.claims.output_digest.expect(found, masters.digest(master.tensors, StoredTensor.bits))
    if fault := rounding_fault(master, trained):
        found.note(Basis.RECORD, f"the new master against the candidate: {fault}")
    return "the new master has the stated digest, and rounds to the candidate"
