"""Weights that never train are not copied into each step. A record pins them: where they are, and each one's hash."""

import hashlib
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from replay.checkpoints import sources
from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.folders import open_folder
from replay.checkpoints.tensors import WEIGHT_TYPES, StoredTensor, encode, spans
from replay.errors import InputError, SourceError
from replay.models.layout import EMBEDDING, OUTPUT
from replay.progress import Progress
from replay.publishers.trl.format import plain_tensor_name
from replay.sources import hub
from replay.wording import brief

Pins = Mapping[str, Mapping[str, Any]]
"""For each tensor, the `dtype` in which the trainer held it and the `sha256` of its bytes in that type."""
TEXT_EMBEDDING = f"model.{EMBEDDING}"


def open_checkpoint(place: str, progress: Progress, *, offline: bool) -> Checkpoint:
    """A Hub repository, or a folder. The Hub's cache is tried before the Hub."""
    if not place.startswith(hub.SCHEME):
        folder = Path(place).expanduser()
        if not folder.is_dir():
            raise SourceError(f"{folder}: no such folder")
        return open_folder(folder, progress)

    def fetch(*, offline: bool) -> Checkpoint:
        with ExitStack() as stack:
            return sources.from_hub(hub.HubRepository.parse(place, offline=offline), None).open(stack, progress)

    if not offline:
        with suppress(SourceError, InputError):
            cached = fetch(offline=True)
            if cached.tensors:
                return cached
    return fetch(offline=offline)


def pinned_tensors(checkpoint: Checkpoint, pins: Pins, progress: Progress) -> dict[str, StoredTensor]:
    """The checkpoint's tensors as the trainer held them. Raises SourceError if they are not the pinned ones."""
    stored = {plain_tensor_name(name): tensor for name, tensor in checkpoint.tensors.items()}
    for name, tied_to in ((TEXT_EMBEDDING, OUTPUT), (OUTPUT, TEXT_EMBEDDING)):
        if name not in stored and tied_to in stored:
            stored[name] = stored[tied_to]
    tensors = {}
    progress.start("Checking the base model", len(pins))
    for name, pin in pins.items():
        if name not in stored or stored[name].dtype not in WEIGHT_TYPES:
            raise SourceError(f"{checkpoint.folder} has no tensor {brief(name, 120)}")
        if _sha256(stored[name], pin["dtype"]) != pin["sha256"]:
            raise SourceError(f"{checkpoint.folder} holds other values for {brief(name, 120)}")
        is_exact = pin["dtype"] in ("F32", stored[name].dtype)
        tensors[name] = stored[name] if is_exact else replace(stored[name], held_as=pin["dtype"])
        progress.advance(1)
    return tensors


def _sha256(tensor: StoredTensor, dtype: str) -> str:
    hasher = hashlib.sha256()
    for span in spans(tensor.size):
        bits = tensor.bits(*span)
        hasher.update((bits if dtype == tensor.dtype else encode(tensor.decode(bits), dtype)).data)
    return hasher.hexdigest()
