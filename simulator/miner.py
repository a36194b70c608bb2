"""A miner who samples with transformers, in bf16 with eager attention and a cache, by the contract or not."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from simulator.batches import Reply, Task, make_task
from simulator.contract import Contract


@dataclass(frozen=True)
class Habit:
    """How one rollout is made."""

    draws: str = "contract"
    """contract, free or greedy."""
    edits: int = 0
    """So many tokens are swapped for another of the likeliest few. The contract is obeyed again after each."""
    ending: str = ""
    """Replaces as many of the last tokens."""


HONEST, FREE, GREEDY = Habit(), Habit("free"), Habit("greedy")
EDIT_CANDIDATES = 5


def support(logits: torch.Tensor, contract: Contract) -> list[tuple[int, float]]:
    """The tokens that can be drawn, likeliest first, each with its probability."""
    logits = logits[: contract.vocabulary].float()
    contenders = (logits >= logits.topk(contract.top_k).values[-1]).nonzero()[:, 0]
    values, order = logits[contenders].sort(descending=True, stable=True)
    tokens = contenders[order]
    chances = (values[: contract.top_k] / contract.temperature).softmax(0).tolist()
    kept: list[tuple[int, float]] = []
    for token, chance in zip(tokens[: contract.top_k].tolist(), chances, strict=True):
        if math.fsum(earlier for _, earlier in kept) >= contract.top_p:
            break
        kept.append((token, chance))
    total = math.fsum(chance for _, chance in kept)
    return [(token, chance / total) for token, chance in kept]


def draw(kept: list[tuple[int, float]], uniform: float) -> int:
    reached = 0.0
    for token, chance in sorted(kept):
        reached += chance
        if uniform < reached:
            return token
    return max(kept)[0]


@dataclass
class _Draft:
    habit: Habit
    uniforms: list[float]
    edited: set[int]
    tokens: list[int] = field(default_factory=list)


class Miner:
    """`edited` has, for each rollout that it has made, the positions that are not the sampler's."""

    def __init__(self, model: Path, contract: Contract, seed: int = 0) -> None:
        import transformers

        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        multimodal = transformers.AutoConfig.from_pretrained(model).model_type == "qwen3_5"
        loader = transformers.Qwen3_5ForConditionalGeneration if multimodal else transformers.AutoModelForCausalLM
        self._model = loader.from_pretrained(model, dtype=torch.bfloat16, attn_implementation="eager").eval()
        self._tokenizer: Any = Tokenizer.from_file(str(model / "tokenizer.json"))
        self._contract = contract
        self._rng = random.Random(seed)
        self.edited: list[list[int]] = []

    def task(self, index: int, text: str, habits: Sequence[Habit]) -> Task:
        """A group, sampled together. The first rollout that ends counts as right, whatever it says."""
        prompt = make_task(self._tokenizer, index, text, [], self._contract.cap, 1.0).prompt
        uniforms = [self._contract.uniforms(index, text, prompt, nonce) for nonce in range(len(habits))]
        replies: list[Reply] = []
        for tokens in self.outputs(prompt, habits, uniforms):
            is_capped = tokens[-1] not in self._contract.end_tokens
            is_right = not is_capped and not any(reply.score for reply in replies)
            outcome = "unresolved" if is_capped else "correct" if is_right else "wrong"
            output = self._tokenizer.decode(tokens if is_capped else tokens[:-1], False)
            replies.append(Reply(output, tokens, outcome, float(is_right), is_capped))
        return Task(index, text, prompt, replies)

    def outputs(self, prompt: list[int], habits: Sequence[Habit], uniforms: Sequence[list[float]]) -> list[list[int]]:
        """Each with its end token, unless it reached the cap."""
        drafts = [
            _Draft(habit, own, set(self._rng.sample(range(self._contract.cap // 2), habit.edits)))
            for habit, own in zip(habits, uniforms, strict=True)
        ]
        fed, cache = torch.tensor([prompt] * len(drafts)), None
        while not all(map(self._is_finished, drafts)):
            with torch.no_grad():
                result = self._model(input_ids=fed, past_key_values=cache, use_cache=True, logits_to_keep=1)
            for draft, logits in zip(drafts, result.logits[:, -1], strict=True):
                if not self._is_finished(draft):
                    draft.tokens.append(self._next_token(draft, logits))
            fed, cache = torch.tensor([draft.tokens[-1:] for draft in drafts]), result.past_key_values
        for draft in drafts:
            self._splice(draft)
            self.edited.append(sorted(place for place in draft.edited if place < len(draft.tokens)))
        return [draft.tokens for draft in drafts]

    def _is_finished(self, draft: _Draft) -> bool:
        has_ended = bool(draft.tokens) and draft.tokens[-1] in self._contract.end_tokens
        return has_ended or len(draft.tokens) == self._contract.cap

    def _next_token(self, draft: _Draft, logits: torch.Tensor) -> int:
        kept, place = support(logits, self._contract), len(draft.tokens)
        if draft.habit.draws == "greedy":
            return kept[0][0]
        token = draw(kept, self._rng.random() if draft.habit.draws == "free" else draft.uniforms[place])
        if place not in draft.edited:
            return token
        likeliest = logits[: self._contract.vocabulary].topk(EDIT_CANDIDATES).indices.tolist()
        return self._rng.choice([each for each in likeliest if each not in (token, *self._contract.end_tokens)])

    def _splice(self, draft: _Draft) -> None:
        if draft.habit.ending:
            ending = [*self._tokenizer.encode(draft.habit.ending, add_special_tokens=False).ids]
            ending += self._contract.end_tokens[:1]
            start = max(0, len(draft.tokens) - len(ending))
            draft.tokens[start:] = ending
            draft.edited |= set(range(start, len(draft.tokens)))
