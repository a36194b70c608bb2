"""A model's bf16 head and fp32 master, and the fold that moves both."""

import json
import tempfile
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load, load_file, save
from torch import Tensor

from simulator.models import make_checkpoint
from simulator.rounds.adapters import Adapter
from simulator.rounds.conduct import Lie
from simulator.rounds.filesets import FileSet
from simulator.rounds.texts import read_tokenizer
from simulator.wire import compact

Float32s = NDArray[np.float32]
KERNEL = "fixed-order-v1"
TINY_PART_BYTES = 60_000
LIVE_PART_BYTES = 4 * 2**30
# A product of more values than this is left to torch, if some of its rows come out exact.
LARGEST_EXACT_PRODUCT = 2**16
CHECKED_ROWS = 4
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
    part_bytes: int

    @property
    def tokenizer(self) -> Any:
        return read_tokenizer(self.base.contents["tokenizer.json"])


def has_linear_attention(family: str) -> bool:
    return family.startswith("qwen3_5")


def _shard_files(
    tensors: dict[str, Tensor], shards: dict[str, list[str]], metadata: dict[str, str] | None
) -> dict[str, bytes]:
    return {
        f"{shard}.safetensors": save({name: tensors[name] for name in names}, metadata)
        for shard, names in shards.items()
    }


def _master_files(tensors: dict[str, Tensor], shards: dict[str, list[str]], part_bytes: int) -> FileSet:
    contents = {}
    for shard, names in shards.items():
        parts: list[dict[str, Tensor]] = [{}]
        for name in sorted(names):
            filled = sum(tensor.nbytes for tensor in parts[-1].values())
            if filled and filled + tensors[name].nbytes > part_bytes:
                parts.append({})
            parts[-1][name] = tensors[name]
        for index, part in enumerate(parts):
            contents[f"{shard}.part{index:02d}.safetensors"] = save(part, METADATA)
    return FileSet(contents)


def _genesis(
    head: dict[str, Tensor], shards: dict[str, list[str]], contents: dict[str, bytes], part_bytes: int
) -> Weights:
    master = {name: tensor.float() for name, tensor in head.items()}
    return Weights(master, shards, FileSet(contents), _master_files(master, shards, part_bytes), part_bytes)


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
    return _genesis(head, shards, contents | _shard_files(head, shards, None), TINY_PART_BYTES)


def checkpoint_weights(folder: Path) -> Weights:
    """Every file of a bf16 checkpoint, as it stands."""
    contents = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    head: dict[str, Tensor] = {}
    shards = {}
    for path in sorted(folder.glob("*.safetensors")):
        tensors = load(contents[path.name])
        shards[path.stem] = sorted(tensors)
        head |= tensors
    if "tokenizer.json" not in contents or {tensor.dtype for tensor in head.values()} != {torch.bfloat16}:
        raise ValueError(f"{folder} is no genesis: that needs a tokenizer.json, and safetensors that are all bf16")
    return _genesis(head, shards, contents, LIVE_PART_BYTES)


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


def _product(b_OR: Tensor, a_RI: Tensor) -> Tensor:
    """The fixed-order product. torch's multiply-add is several times as fast, and fused on most processors."""
    if len(b_OR) * a_RI.shape[1] > LARGEST_EXACT_PRODUCT:
        product_OI = torch.zeros(len(b_OR), a_RI.shape[1])
        for k in range(len(a_RI)):
            product_OI.addcmul_(b_OR[:, k, None], a_RI[None, k])
        rows = torch.linspace(0, len(b_OR) - 1, CHECKED_ROWS).long()
        if np.array_equal(product_OI[rows].numpy(), fixed_order_product(b_OR[rows].numpy(), a_RI.numpy())):
            return product_OI
    return torch.from_numpy(fixed_order_product(b_OR.numpy(), a_RI.numpy()))


def folded_modules(parent: Weights, adapter: Adapter) -> dict[str, Tensor]:
    """The master's new weight for each module of the adapter."""
    scale = torch.tensor(adapter.alpha / adapter.rank, dtype=torch.float32)
    return {
        module: parent.tensors[f"{module}.weight"] + scale * _product(b_OR, a_RI)
        for module, (a_RI, b_OR) in adapter.factors.items()
    }


def fold(parent: Weights, adapter: Adapter, lie: Lie) -> Weights:
    """Add the adapter to the master, and round that to make the head."""
    changed = {f"{module}.weight": weight for module, weight in folded_modules(parent, adapter).items()}
    master = lie.master(parent.tensors | changed)
    head = lie.head({name: tensor.bfloat16() for name, tensor in master.items()})
    contents = lie.head_files(parent.base.contents | _shard_files(head, parent.shards, METADATA))
    master_files = _master_files(master, parent.shards, parent.part_bytes)
    return replace(parent, tensors=master, base=FileSet(contents), master=master_files)
