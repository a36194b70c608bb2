"""A run on a real pretrained model, with rollouts that the model samples itself."""

import random
import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from simulator import optimizer
from simulator.batches import POOL, Task, make_task
from simulator.models import load_with_transformers
from simulator.publisher import Publisher

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ("config.json", "generation_config.json", "tokenizer.json", "model.safetensors")
TOPICS = ("triangles", "prime numbers", "fractions", "rivers", "chess", "bread", "planets", "bicycles", "music", "owls")


def download(head: Path, repository: str = REPOSITORY) -> Path:
    """Copy the model's files to a new folder."""
    cached = Path(snapshot_download(repository, allow_patterns=list(FILES)))
    head.mkdir(parents=True)
    for name in FILES:
        shutil.copyfile(cached / name, head / name)
    return head


def start(folder: Path) -> Publisher:
    """The head is the model itself, and the KL reference the same with 1% of noise."""
    head = download(folder / "head")
    rng = torch.Generator().manual_seed(0)
    tensors = optimizer.read_tensors(head).items()
    drifted = {name: (w * (1 + 0.01 * torch.randn(w.shape, generator=rng))).bfloat16() for name, w in tensors}
    optimizer.write_like(head, drifted, folder / "reference")
    return Publisher(folder / "site", head, folder / "reference")


def sample_batch(publisher: Publisher, seed: int, groups: int, size: int, cap: int) -> list[Task]:
    """Replies are cut to varied lengths. Which ones count as correct is random."""
    model, _ = load_with_transformers(publisher.folder(publisher.head), torch.float32)
    rng, tokenizer, tasks = random.Random(seed), publisher.tokenizer, []
    torch.manual_seed(seed)
    for index, topic in zip(rng.sample(range(POOL), groups), rng.sample(TOPICS, groups), strict=True):
        text = f"Tell me about {topic}."
        prompt = torch.tensor([make_task(tokenizer, index, text, [], cap, 1.0).prompt] * size)
        sampled = model.generate(prompt, do_sample=True, top_k=20, top_p=0.95, max_new_tokens=cap, min_new_tokens=cap)
        replies = [tokenizer.decode(row[prompt.shape[1] :][: rng.randint(cap // 3, cap)]) for row in sampled.tolist()]
        answers = [(reply, nonce == 0 or (nonce > 1 and rng.random() < 0.5)) for nonce, reply in enumerate(replies)]
        tasks.append(make_task(tokenizer, index, text, answers, cap, 1.0))
    return tasks
