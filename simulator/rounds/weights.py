"""The tiny model's bf16 head and fp32 master, and the fold that moves both."""

import json
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save
from torch import Tensor

from simulator.models import make_checkpoint
from simulator.rounds.adapters import Adapter
from simulator.rounds.conduct import Lie
from simulator.rounds.filesets import FileSet
from simulator.wire import compact

Float32s = NDArray[np.float32]
KERNEL = "fixed-order-v1"
MASTER_PART_BYTES = 60_000
SHARDS = ("model-00001-of-00002", "model-00002-of-00002")
METADATA = {"format": "pt"}
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
LINEAR_ATTENTION_SIZES = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ '<|im_start|>' ~ turn['role'] ~ '\\n' ~ turn['content'] ~ '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class Weights:
    """`tensors` is the master's content, and `shards` names the tensors of each of the head's shards."""

    tensors: dict[str, Tensor]
    shards: dict[str, list[str]]
    base: FileSet
    master: FileSet


def has_linear_attention(family: str) -> bool:
    return family.startswith("qwen3_5")


def _shard_files(
    tensors: dict[str, Tensor], shards: dict[str, list[str]], metadata: dict[str, str] | None
) -> dict[str, bytes]:
    return {
        f"{shard}.safetensors": save({name: tensors[name] for name in names}, metadata)
        for shard, names in shards.items()
    }


def _master_files(tensors: dict[str, Tensor], shards: dict[str, list[str]]) -> FileSet:
    contents = {}
    for shard, names in shards.items():
        parts: list[dict[str, Tensor]] = [{}]
        for name in sorted(names):
            filled = sum(tensor.nbytes for tensor in parts[-1].values())
            if filled and filled + tensors[name].nbytes > MASTER_PART_BYTES:
                parts.append({})
            parts[-1][name] = tensors[name]
        for index, part in enumerate(parts):
            contents[f"{shard}.part{index:02d}.safetensors"] = save(part, METADATA)
    return FileSet(contents)


@cache
def genesis_weights(family: str) -> Weights:
    """A random model in two shards. They have no metadata, so the first fold changes even an untouched one."""
    sizes = SIZES | LINEAR_ATTENTION_SIZES if has_linear_attention(family) else SIZES
    with tempfile.TemporaryDirectory() as scratch, torch.random.fork_rng(devices=[]):
        folder = make_checkpoint(Path(scratch), family, 0, tied=False, drift=0.0, **sizes)
        head = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        contents = {path.name: path.read_bytes() for path in folder.glob("*.json")}
    names = sorted(head)
    middle = len(names) // 4
    shards = {SHARDS[0]: names[:middle], SHARDS[1]: names[middle:]}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in head.values())},
        "weight_map": {name: f"{shard}.safetensors" for shard, members in shards.items() for name in members},
    }
    contents["model.safetensors.index.json"] = json.dumps(index, indent=2).encode()
    contents["chat_template.jinja"] = CHAT_TEMPLATE.encode()
    contents["tokenizer_config.json"] = compact({"tokenizer_class": "Qwen2Tokenizer"})
    master = {name: tensor.float() for name, tensor in head.items()}
    return Weights(master, shards, FileSet(contents | _shard_files(head, shards, None)), _master_files(master, shards))


def fma(left: Float32s, right: Float32s, addend: Float32s) -> Float32s:
    """left * right + addend with one rounding.

    The product is exact in float64. The sum is rounded to odd there, with its error from two-sum, and a value that
    was rounded to odd with two bits to spare rounds to fp32 as the exact one would.
    """
    product = left.astype(np.float64) * right.astype(np.float64)
    wide = addend.astype(np.float64)
    total = product + wide
    wide_part = total - product
    error = (product - (total - wide_part)) + (wide - wide_part)
    must_move = (error != 0) & (total.view(np.int64) % 2 == 0)
    odd = np.where(must_move, np.nextafter(total, np.copysign(np.inf, error)), total)
    return odd.astype(np.float32)


def fixed_order_product(b_OR: Float32s, a_RI: Float32s) -> Float32s:
    product_OI = np.zeros((b_OR.shape[0], a_RI.shape[1]), np.float32)
    for k in range(a_RI.shape[0]):
        product_OI = fma(b_OR[:, k, None], a_RI[None, k], product_OI)
    return product_OI


def fold(parent: Weights, adapter: Adapter, lie: Lie) -> Weights:
    """Add the adapter to the master, and round that to make the head."""
    master = dict(parent.tensors)
    scale = np.float32(adapter.alpha / adapter.rank)
    for module, (a_RI, b_OR) in adapter.factors.items():
        change_OI = scale * fixed_order_product(b_OR.numpy(), a_RI.numpy())
        master[f"{module}.weight"] = master[f"{module}.weight"] + torch.from_numpy(change_OI)
    master = lie.master(master)
    head = lie.head({name: tensor.bfloat16() for name, tensor in master.items()})
    contents = lie.head_files(parent.base.contents | _shard_files(head, parent.shards, METADATA))
    return Weights(master, parent.shards, FileSet(contents), _master_files(master, parent.shards))
