"""The publisher's update rules on whole tensors, and its checkpoint writer."""

import json
import math
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from simulator.trainer import Rules, Tensors
from simulator.wire import Json, hashed, named


def length(tensor: Tensor) -> float:
    return float(tensor.double().norm())


def _miner_scale(name: str, depth: int, miner: Json) -> float:
    marks = {"lm_head": "^lm_head", "embed": "embed_tokens", "attn": r"\.(self|linear)_attn\.", "mlp": r"\.mlp\."}
    group = next((group for group, mark in marks.items() if re.search(mark, name)), None)
    layer = re.search(r"layers\.(\d+)\.", name)
    half = layer and ("early" if int(layer[1]) < depth // 2 else "late")
    return miner.get(f"lr_scale_{group}", 1.0) * miner.get(f"lr_scale_{half}", 1.0)


def step(weights: Tensors, gradient: Tensors, rules: Rules) -> tuple[Tensors, Json]:
    """New fp32 weights, and the step's figures."""
    miner, norm = dict(rules.miner), torch.tensor([length(g) for g in gradient.values()]).double().norm().float()
    clip = (rules.max_gradient_norm / (norm + 1e-6)).clamp(max=1)
    depth = 1 + max(int(match[1]) for name in weights if (match := re.search(r"layers\.(\d+)\.", name)))
    moves, default, sizes, mode = {}, {}, {}, miner.get("clamp_mode", "per_tensor")
    for name, w in weights.items():
        if any(part in name for part in rules.freeze):
            continue
        g = gradient[name] * clip
        u = g / (g.abs() + miner.get("adam_eps", 1e-8))
        d = rules.lr * (u + miner.get("weight_decay", 0.01) * w if w.ndim >= 2 and not name.endswith("bias") else u)
        cap, moves[name] = rules.tensor_cap * (1 - 1e-6) * length(w), g if rules.step == "direction" else d
        default[name] = min(length(d), cap) if cap else length(d)
        scale = miner.get("lr", rules.lr) / rules.lr * _miner_scale(name, depth, miner)
        size = scale * length(d) if mode == "global_norm" else min(scale * default[name], cap or math.inf)
        sizes[name] = miner.get("step_mult", 1) * size
    raw, limit = math.hypot(*sizes.values()), 1.0 if mode == "per_tensor" else miner.get("global_norm_cap", 1.0)
    shrink = min(1.0, min(limit, rules.norm_cap) / raw) if raw else 1.0
    factors = {name: shrink * size / length(moves[name]) for name, size in sizes.items() if length(moves[name])}
    new = weights | {name: weights[name] - factor * moves[name] for name, factor in factors.items()}
    default_raw = math.hypot(*default.values())
    default_shrink = min(1.0, rules.norm_cap / default_raw) if default_raw else 1.0
    sgd = {"raw_update_norm": default_raw, "cap_scale": default_shrink, "cap_fired": default_shrink < 1}
    return new, {"norm": float(norm), "sgd": sgd, "miner": {"raw_update_norm": raw, "cap_scale": shrink}}


def read_tensors(folder: Path) -> Tensors:
    return {name: tensor for shard in sorted(folder.glob("*.safetensors")) for name, tensor in load_file(shard).items()}


def _raw(tensor: Tensor) -> bytes:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def tensor_digest(tensors: Tensors) -> str:
    return named({name: hashed(_raw(tensor)) for name, tensor in tensors.items()})


def write_like(template: Path, tensors: Tensors, out: Path) -> None:
    shutil.copytree(template, out, copy_function=shutil.copyfile)
    for shard in out.glob("*.safetensors"):
        with shard.open("r+b") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            for name, entry in json.loads(file.read(header_bytes)).items():
                if name in tensors:
                    file.seek(8 + header_bytes + entry["data_offsets"][0])
                    file.write(_raw(tensors[name]))
