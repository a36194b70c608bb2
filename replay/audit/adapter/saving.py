"""A replayed adapter as PEFT stores one."""

import shutil
from pathlib import Path

from safetensors.numpy import save

from replay.audit.adapter.products import Adapter
from replay.bf16 import Array
from replay.checkpoints.selection import ADAPTER_CONFIG_FILE, ADAPTER_FILE
from replay.checkpoints.tensors import read_tensors
from replay.checkpoints.writing import DRAFT, finish_draft
from replay.folding.adapter import LowRank, pair_factors
from replay.hashing import sha256
from replay.models.model import DOWN, UP
from replay.store.files import write_bytes

KEY_PREFIX = "base_model.model."


def weights_file(adapter: Adapter) -> bytes:
    """It has no metadata, so the same values give the same bytes."""
    tensors: dict[str, Array] = {}
    for name, pair in adapter.items():
        module = KEY_PREFIX + name.removesuffix(".weight")
        tensors |= {f"{module}.{DOWN}": pair.a_RI, f"{module}.{UP}": pair.b_OR}
    return save(tensors)


def save_adapter(weights: bytes, config: bytes, out: Path) -> None:
    """The folder is written whole, or not at all."""
    files = {ADAPTER_FILE: weights, ADAPTER_CONFIG_FILE: config}
    try:
        for name, raw in files.items():
            write_bytes(out / DRAFT / name, raw)
        finish_draft(out, files)
    finally:
        shutil.rmtree(out / DRAFT, ignore_errors=True)


def foldable(adapter: Adapter, scale: float, folder: Path) -> LowRank:
    """A fold reads its factors from a file, which is written into this folder."""
    raw = weights_file(adapter)
    (folder / ADAPTER_FILE).write_bytes(raw)
    return LowRank(pair_factors(read_tensors(folder / ADAPTER_FILE, sha256(raw))), scale)
