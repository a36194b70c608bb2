"""Weights that a candidate carries and transformers does not load. No bound covers them, yet another loader may."""

from dataclasses import dataclass

from replay.checkpoints.checkpoint import Checkpoint, tensor_kind
from replay.checkpoints.tensors import StoredTensor, first_difference, read_tensors
from replay.errors import InputError
from replay.wording import brief


@dataclass(frozen=True)
class UnreadWeights:
    unchecked: list[str]
    """Weights that are new with the candidate. Nothing is known of them."""
    harmless: list[str]
    """What the head carried too, what equals the loaded copy, and what nothing can load."""


def unread_weights(head: Checkpoint, candidate: Checkpoint) -> UnreadWeights:
    """A sentence for each file and each copy of a tensor that the candidate's model does not use."""
    found = UnreadWeights([], [])
    for name in candidate.unread:
        text = f"the candidate holds {brief(name)}, which transformers does not load"
        if name in head.unread and head.files[name] == candidate.files[name]:
            found.harmless.append(f"{text}; the head has the same file")
        elif _is_unloadable(candidate, name):
            found.harmless.append(f"{text}; it is not a safetensors file")
        else:
            found.unchecked.append(f"{text} and no bound covers")
    inherited: dict[str, list[StoredTensor]] = {}
    for copy in head.shadowed:
        inherited.setdefault(copy.name, []).append(copy)
    for copy in candidate.shadowed:
        text = f"the candidate's {brief(copy.path.name)} holds a second {brief(copy.name, 120)}"
        known = [candidate.tensors[copy.name], *inherited.get(copy.name, [])]
        if any(_is_same(copy, other) for other in known):
            found.harmless.append(f"{text}, with no new values")
        else:
            found.unchecked.append(f"{text}, which transformers does not load and no bound covers")
    return found


def _is_unloadable(checkpoint: Checkpoint, name: str) -> bool:
    """Only for the sidecars of macOS: any other file that we cannot parse, a laxer loader might."""
    if not name.startswith("._"):
        return False
    try:
        read_tensors(checkpoint.folder / name, checkpoint.files[name])
    except InputError:
        return True
    return False


def _is_same(first: StoredTensor, second: StoredTensor) -> bool:
    return tensor_kind(first) == tensor_kind(second) and first_difference(first, second) is None
