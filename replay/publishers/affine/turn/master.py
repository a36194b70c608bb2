"""The weights that the step starts from. A carried master could hide any edit, so it is held to its lineage first."""

from collections.abc import Callable, Mapping

import numpy as np

from replay import bf16
from replay.audit.holdings import CANDIDATE, HEAD, MASTER, NEW_MASTER, Holdings
from replay.bf16 import Array
from replay.checkpoints.checkpoint import Checkpoint, StoredTensor, spans
from replay.engine.parallel import ordered_map
from replay.errors import InputError
from replay.findings import Attempt, CannotRunError, Findings, check
from replay.hashing import digest
from replay.models.layout import trainables
from replay.publishers.affine.turn import masters
from replay.publishers.affine.turn.inputs import TurnInputs
from replay.report import Check
from replay.wording import brief

Tensors = Mapping[str, StoredTensor]


class Masters:
    def __init__(self, case: TurnInputs, holdings: Holdings) -> None:
        self.case, self.holdings = case, holdings
        self._input = Attempt(lambda: _input_master(self))
        self._output = Attempt(lambda: _output_master(self))

    def checks(self) -> list[Check]:
        return [self._input(), self._output()] if self.in_use else []

    @property
    def in_use(self) -> bool:
        return not self.case.recipe.error and self.case.recipe().update.master

    def before(self) -> Tensors:
        """What the update is applied to. Never the head in a carried master's place."""
        head = self.holdings.get(HEAD)
        if not self.case.recipe().update.master or not masters.is_carried(self.case.turn):
            return trainables(head)
        master = self.holdings.get(MASTER)
        if self._input().status != "pass":
            raise CannotRunError("the fp32 master is not shown to be the one that the parent turn left")
        return master.tensors

    def after(self) -> Tensors | None:
        return self.holdings.get(NEW_MASTER).tensors if self.in_use and self._output().status == "pass" else None

    def digest(self, tensors: Tensors, read: Callable[[StoredTensor, int, int], Array]) -> str:
        progress = self.case.progress
        progress.start("Hashing tensors", sum(tensor.size for tensor in tensors.values()))

        def hashed(tensor: StoredTensor) -> tuple[str, str]:
            progress.advance(tensor.size)
            return tensor.name, masters.tensor_sha256(tensor, read)

        return digest(dict(ordered_map(hashed, tensors.values(), self.case.options.settings.cpu_threads)))


def _rounding_fault(master: Checkpoint, rounded: Tensors) -> str | None:
    wanted = {name: ("F32", tensor.shape) for name, tensor in rounded.items()}
    held = {name: (tensor.dtype, tensor.shape) for name, tensor in master.tensors.items()}
    for name in sorted(wanted.keys() | held.keys()):
        if wanted.get(name) != held.get(name):
            return f"{brief(name, 120)} expected {wanted.get(name)}, found {held.get(name)}"
        for start, stop in spans(rounded[name].size):
            values, bits = master.tensors[name].values(start, stop), rounded[name].bits(start, stop)
            if len(wrong := np.flatnonzero((bf16.narrow(values) != bits) | ~np.isfinite(values))):
                place = f"{name}{rounded[name].index(start + wrong[0])}"
                return f"{place} expected to round to {bf16.widen(bits)[wrong[0]]:.9g}, found {values[wrong[0]]:.9g}"
    return None


@check("master.input")
def _input_master(found: Findings, both: Masters) -> str:
    case, holdings, stated = both.case, both.holdings, both.case.turn.sgd.part("fp32_master")
    carried = masters.is_carried(case.turn)
    if carried:
        holdings.offers[MASTER]()
    holdings.offers[HEAD]()
    if (MASTER if carried else HEAD) not in holdings.wanted():
        raise CannotRunError("no check that needs the master can run", excused=True)
    head = trainables(holdings.get(HEAD))
    found.optional(stated, "input_bf16_sha256", both.digest(head, StoredTensor.bits))
    if not carried:
        found.optional(stated, "input_master_digest", both.digest(head, StoredTensor.values))
        return "the master is the head itself, upcast, and any stated digest is true"
    master = holdings.get(MASTER)
    actual = both.digest(master.tensors, StoredTensor.bits)
    if MASTER in case.options.given and actual != stated["input_master_digest"]:
        raise InputError(f"--master: digest expected {stated['input_master_digest']}, found {actual}; give this head's")
    found.field(stated, "input_master_digest", actual)
    if fault := _rounding_fault(master, head):
        found.failures.append(f"the master against the head: {fault}")
    parents = masters.parent_turns(case.publisher, case.turn)
    if not parents:
        raise CannotRunError("the turn that made this head is not published, so its master's digest is unknown")
    if actual not in [parent.sgd.get("fp32_master.output_master_digest") for parent in parents]:
        found.field(parents[-1].sgd, "fp32_master.output_master_digest", actual)
    return f"the master has the digest that turn {parents[-1].epoch} published, and rounds to the head"


@check("master.output")
def _output_master(found: Findings, both: Masters) -> str:
    holdings, stated = both.holdings, both.case.turn.sgd.part("fp32_master")
    holdings.offers[HEAD]()
    candidate = holdings.get(CANDIDATE).tensors
    trained = {name: candidate[name] for name in trainables(holdings.get(HEAD)) if name in candidate}
    found.optional(stated, "output_bf16_sha256", both.digest(trained, StoredTensor.bits))
    master = holdings.get(NEW_MASTER)
    found.field(stated, "output_master_digest", both.digest(master.tensors, StoredTensor.bits))
    if fault := _rounding_fault(master, trained):
        found.failures.append(f"the new master against the candidate: {fault}")
    return "the new master has the stated digest, and rounds to the candidate"
