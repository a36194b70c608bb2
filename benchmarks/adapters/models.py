"""Two small heads, pretrained on a toy language until the sampling support leaves out most of the vocabulary."""

import random
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from simulator.models import load_with_transformers, make_checkpoint
from simulator.rounds.jobs import prompt_text
from simulator.rounds.texts import END_OF_TURN, encode
from simulator.words import FIRST_WORD, spell, word_tokenizer

# The linear attention comes second, so that the first layer's gradient passes through its convolution.
FAMILIES: dict[str, dict[str, Any]] = {"qwen3_5": {"layer_types": ["full_attention", "linear_attention"]}, "llama": {}}
VOCABULARY = 512
WORDS = range(FIRST_WORD, VOCABULARY)
PROMPT_WORDS = 3
OUTPUT_WORDS = (32, 48)
SUCCESSORS = 10
ECHO_CHANCE = 0.15
STEPS = 250
ROWS_PER_STEP = 16
LEARNING_RATE = 5e-3
NOT_SCORED = -100


class Language:
    """Each word has a few successors, in Zipf's proportions. Now and then a word of the prompt comes instead."""

    def __init__(self) -> None:
        self.tokenizer = word_tokenizer(VOCABULARY)
        self._rng = random.Random(0)
        self._successors = {word: self._rng.sample(WORDS, SUCCESSORS) for word in WORDS}
        self._shares = [1 / rank for rank in range(1, SUCCESSORS + 1)]

    def row(self) -> tuple[list[int], list[int]]:
        """A prompt's tokens and its reply's."""
        topic = self._rng.sample(WORDS, PROMPT_WORDS)
        reply = [topic[-1]]
        for _ in range(self._rng.randint(*OUTPUT_WORDS) - 1):
            if self._rng.random() < ECHO_CHANCE:
                reply.append(self._rng.choice(topic))
            else:
                reply += self._rng.choices(self._successors[reply[-1]], self._shares)
        prompt = encode(prompt_text(spell(self.tokenizer, topic)), self.tokenizer)
        return list(prompt), [*reply, *encode(END_OF_TURN, self.tokenizer)]


def _pretrain(model: Any, language: Language) -> None:
    adam = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(adam, LEARNING_RATE, total_steps=STEPS, pct_start=0.1)
    for _ in range(STEPS):
        rows = [language.row() for _ in range(ROWS_PER_STEP)]
        tokens = [torch.tensor(prompt + reply) for prompt, reply in rows]
        labels = [torch.tensor([NOT_SCORED] * len(prompt) + reply) for prompt, reply in rows]
        padded_tokens = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True)
        padded_labels = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=NOT_SCORED)
        adam.zero_grad()
        model(input_ids=padded_tokens, labels=padded_labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        schedule.step()


def pretrained(models: Path, family: str) -> Path:
    """The family's head, which is made unless `models` has it already."""
    head = models / family
    if head.exists():
        return head
    language = Language()
    with tempfile.TemporaryDirectory() as scratch:
        start = make_checkpoint(Path(scratch) / "start", family, vocab_size=VOCABULARY, **FAMILIES[family])
        model, _ = load_with_transformers(start, torch.float32)
        _pretrain(model, language)
        draft = Path(scratch) / "trained"
        model.to(torch.bfloat16).save_pretrained(draft)
        language.tokenizer.save(str(draft / "tokenizer.json"))
        shutil.copytree(draft, head)
    return head
