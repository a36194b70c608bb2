"""Checkpoints of random weights, written a chunk at a time, for measuring speed at any size."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from replay import bf16
from replay.checkpoints.tensors import CHUNK, spans
from replay.checkpoints.writing import shard_header
from replay.models.layout import Shapes


def write_shard(path: Path, shapes: Shapes, seed: int = 0) -> None:
    """Values come from one pool of random numbers at shifting offsets, so that writing runs at disk speed."""
    random = np.random.default_rng(seed)
    pool = bf16.narrow(0.02 * random.standard_normal(4 * CHUNK, np.float32))
    with path.open("wb") as file:
        file.write(shard_header(shapes, "BF16", width=2))
        for name, shape in shapes.items():
            for start, stop in spans(math.prod(shape)):
                bits = pool[random.integers(3 * CHUNK) :][: stop - start]
                file.write((bf16.narrow(1 + bf16.widen(bits)) if name.endswith("norm.weight") else bits).data)


def narrowed(config: Mapping[str, Any], width: int, depth: int, vocabulary: int) -> dict[str, Any]:
    """A model of the same proportions, at most about this wide and deep, with heads of the same size."""
    text = {"model_type": "qwen3_5_text", **config["text_config"]} if config.get("text_config") else dict(config)
    factor = max(1, text["hidden_size"] // width)
    if not text["model_type"].startswith("qwen3"):
        text["head_dim"] = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
    for many, few in (
        ("num_attention_heads", "num_key_value_heads"),
        ("linear_num_value_heads", "linear_num_key_heads"),
    ):
        if text.get(many):
            text[few] = max(1, (text.get(few) or text[many]) // factor)
            text[many] = text[few] * max(1, text[many] // factor // text[few])
    text |= {key: max(1, text[key] // factor) for key in ("hidden_size", "intermediate_size")}
    text |= {
        "num_hidden_layers": min(depth, text["num_hidden_layers"]),
        "vocab_size": min(vocabulary, text["vocab_size"]),
    }
    return text | {"layer_types": (text.get("layer_types") or [])[:depth] or None}
