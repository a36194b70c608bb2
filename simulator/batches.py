"""Made-up rollouts on a toy task: task i asks for i plus 7."""

import random
import string
from dataclasses import dataclass
from typing import Any

from simulator.wire import Json

POOL = 400


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: list[int]
    """With the end token, unless it was capped."""
    outcome: str
    score: float
    capped: bool


@dataclass(frozen=True)
class Task:
    index: int
    text: str
    prompt: list[int]
    replies: list[Reply]


def tasks_file() -> list[Json]:
    return [{"data": {"idx": i, "problem": f"Add 7 to {i}.", "answer": str(i + 7)}} for i in range(POOL)]


def make_task(
    tokenizer: Any, index: int, text: str, answers: list[tuple[str, bool]], cap: int, top_score: float
) -> Task:
    replies = []
    for answer, is_correct in answers:
        ids = tokenizer.encode(answer, add_special_tokens=False).ids
        if len(ids) >= cap:
            replies.append(Reply(tokenizer.decode(ids[:cap], False), ids[:cap], "unresolved", 0.0, True))
        else:
            ids.append(tokenizer.token_to_id("<|im_end|>"))
            replies.append(Reply(answer, ids, "correct" if is_correct else "wrong", top_score * is_correct, False))
    prompt = f"<|im_start|>user\n{text}<|im_end|><|im_start|>assistant\n"
    return Task(index, text, tokenizer.encode(prompt, add_special_tokens=False).ids, replies)


def make_batch(tokenizer: Any, seed: int, sizes: list[int], cap: int, top_score: float = 1.0) -> list[Task]:
    """Each group has a right and a wrong answer, and about one reply in eight runs into the cap."""
    rng, tasks = random.Random(seed), []
    for index, size in zip(rng.sample(range(POOL), len(sizes)), sizes, strict=True):
        answers = []
        for nonce in range(size):
            is_correct = nonce == 0 or (nonce > 1 and rng.random() < 0.5)
            length = cap if nonce > 1 and rng.random() < 0.15 else rng.randint(cap // 8, cap - 16)
            thought = "".join(rng.choices(rng.sample(string.ascii_letters, 20) + [" "] * 4, k=length))
            answers.append((f"<think>{thought}</think>\\boxed{{{index + 7 + (not is_correct)}}}", is_correct))
        tasks.append(make_task(tokenizer, index, f"Add 7 to {index}.", answers, cap, top_score))
    return tasks
