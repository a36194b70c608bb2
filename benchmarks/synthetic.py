"""Sites with the real model's proportions and random weights, for timing `replay turn` itself."""

import json
import os
import random
from pathlib import Path
from typing import Any

from replay.engine.synthetic import narrowed, write_shard
from replay.hashing import digest, file_sha256
from replay.models.config import read_architecture
from replay.models.layout import MULTIMODAL_PREFIX, Layout, Shapes
from simulator import dispatch, report
from simulator.batches import Reply, Task
from simulator.indexes import miner_key
from simulator.trainer import Rules, Trainer
from simulator.wire import Signer, write

NINE_B: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": False,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
EIGHTH = narrowed(NINE_B, 512, 4, 4096)
LENGTHS = (512, 2048, 4096, 8192)
RULES = Rules(cap=32768, overlong_start=30000)
EPOCH, PROMPT = 1, 16


def vision_shapes(width: int = 1152, mlp: int = 4304) -> Shapes:
    def part(name: str, *shape: int) -> Shapes:
        return {f"model.visual.{name}.weight": shape, f"model.visual.{name}.bias": shape[:1]}

    shapes: Shapes = {"model.visual.pos_embed.weight": (2304, width)} | part("patch_embed.proj", width, 3, 2, 16, 16)
    for at in (f"blocks.{block}" for block in range(27)):
        shapes |= part(f"{at}.norm1", width) | part(f"{at}.norm2", width) | part(f"{at}.attn.qkv", 3 * width, width)
        shapes |= part(f"{at}.attn.proj", width, width) | part(f"{at}.mlp.linear_fc1", mlp, width)
        shapes |= part(f"{at}.mlp.linear_fc2", width, mlp)
    shapes |= part("merger.norm", width) | part("merger.linear_fc1", 4 * width, 4 * width)
    return shapes | part("merger.linear_fc2", 4096, 4 * width)


def mirror(site: Path, draft: Path, files: dict[str, str] | None = None) -> Path:
    files = files or {path.name: file_sha256(path) for path in draft.iterdir()}
    write(site / f"checkpoints/{digest(files)}.json", {"id": digest(files), "files": files})
    return draft.rename(site / "checkpoints" / digest(files))


def write_checkpoint(site: Path, text: dict[str, Any], *, vision: bool = False, shards: int = 1) -> Path:
    config = {"model_type": "qwen3_5", "text_config": text} if vision else text
    layout = Layout(read_architecture(config, "config"), MULTIMODAL_PREFIX if vision else "model.")
    shapes = list((layout.shapes() | (vision_shapes() if vision else {})).items())
    write(site / "draft/config.json", config)
    for shard in range(shards):
        name = "model.safetensors" if shards == 1 else f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        write_shard(site / "draft" / name, dict(shapes[shard::shards]), shard)
    return mirror(site, site / "draft")


def twin(site: Path, head: Path) -> Path:
    """Another checkpoint with the same weight files, linked: a KL reference that costs a whole pass and no disk."""
    files = json.loads(head.with_suffix(".json").read_text())["files"]
    write(site / "draft/generation_config.json", {})
    for name in files:
        os.link(head / name, site / "draft" / name)
    return mirror(
        site, site / "draft", files | {"generation_config.json": file_sha256(site / "draft/generation_config.json")}
    )


def tasks_of(lengths: list[int], vocabulary: int) -> list[Task]:
    rng, tasks = random.Random(0), []
    for index in range(0, len(lengths), 4):
        replies = [
            Reply(
                "", rng.choices(range(vocabulary), k=length - PROMPT), ("wrong", "correct")[n % 2], n % 2 * 1.0, False
            )
            for n, length in enumerate(lengths[index : index + 4])
        ]
        tasks.append(Task(index, str(index), rng.choices(range(vocabulary), k=PROMPT), replies))
    return tasks


def publish_untrained(
    site: Path,
    head: Path,
    reference: Path,
    tasks: list[Task],
    sgd: dict[str, Any] | None = None,
    candidate: Path | None = None,
    admitted: dispatch.Admitted | None = None,
) -> None:
    """A turn that no trainer ran, so it states no log-probs or norms: it can be replayed, but not confirmed.

    `admitted` stands in for the tasks' plain native documents.
    """
    trainer = Trainer(head, reference, tasks, RULES)
    records = [{"loss": 0.0, "loss_tokens": len(row.reply.tokens)} for row in trainer.rows]
    vars(trainer)["honest"] = records, {}
    header = {"epoch": f"e{EPOCH}", "checkpoint": head.name}
    admitted = admitted or dispatch.native(tasks, EPOCH, header, Signer("benchmark"), miner_key(1))
    training = report.training(trainer, admitted.groups, reference.name, {"norm": None, "sgd": sgd or {}})
    del training["objective_loss"], training["microbatch"]
    files = json.loads(candidate.with_suffix(".json").read_text())["files"] if candidate else {"withheld": "0" * 64}
    turn = admitted.fields | {"schema": "sn120-k1-transparency-v1", "epoch": EPOCH, "decision": {"decision": "red"}}
    turn |= {
        "training": training | {"input_checkpoint": head.name},
        "candidate": {"id": digest(files), "files_sha256": files},
    }
    for path, content in (admitted.files | {f"k1/turns/{EPOCH}/turn.json": json.dumps(turn).encode()}).items():
        write(site / path, content)
