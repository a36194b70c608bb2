"""Rollouts that a head samples itself, from the live support, with random rewards."""

import random
from collections.abc import Sequence
from pathlib import Path

import torch

from simulator.models import load_with_transformers
from simulator.rounds.jobs import prompt_text
from simulator.rounds.params import LIVE_SUPPORT
from simulator.rounds.texts import encode, read_tokenizer
from simulator.wire import Json


def mixed_rewards(count: int, rng: random.Random) -> list[float]:
    """Zeros and ones with at least one of each, so that every row has an advantage."""
    rewards = [0.0, 1.0, *(float(rng.random() < 0.5) for _ in range(count - 2))]
    rng.shuffle(rewards)
    return rewards


class Sampler:
    """It never samples the `barred` tokens, nor a special one: an output ends where its given length does."""

    def __init__(self, head: Path, barred: Sequence[int] = ()) -> None:
        self.tokenizer = read_tokenizer((head / "tokenizer.json").read_bytes())
        self._model, _ = load_with_transformers(head, torch.float32)
        special = [token for token, added in self.tokenizer.get_added_tokens_decoder().items() if added.special]
        self._barred = sorted({*barred, *special})

    def outputs(self, prompts: list[str], lengths: list[int], rng: random.Random) -> list[str]:
        """One output for each prompt. Prompts of one length are sampled together."""
        encoded = [encode(prompt_text(prompt), self.tokenizer) for prompt in prompts]
        outputs = [""] * len(prompts)
        for width in sorted({len(ids) for ids in encoded}):
            places = [place for place, ids in enumerate(encoded) if len(ids) == width]
            longest = max(lengths[place] for place in places)
            sampled = self._continue([encoded[place] for place in places], longest, rng.getrandbits(63))
            for place, tokens in zip(places, sampled, strict=True):
                outputs[place] = self.tokenizer.decode(tokens[: lengths[place]])
        return outputs

    def _continue(self, prompts: list[tuple[int, ...]], length: int, seed: int) -> list[list[int]]:
        tokens = torch.tensor(prompts)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            whole = self._model.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                do_sample=True,
                temperature=1.0,
                top_k=LIVE_SUPPORT["support_top_k"],
                top_p=LIVE_SUPPORT["support_top_p"],
                suppress_tokens=self._barred,
                max_new_tokens=length,
            )
        return whole[:, tokens.shape[1] :].tolist()

    def groups(self, lengths: dict[str, list[int]], rng: random.Random) -> list[Json]:
        """A batch's groups. `lengths` has, for each prompt, the length in tokens of each of its rollouts."""
        prompts = [prompt for prompt, of_prompt in lengths.items() for _ in of_prompt]
        outputs = iter(self.outputs(prompts, [length for each in lengths.values() for length in each], rng))
        groups = []
        for prompt, of_prompt in lengths.items():
            rollouts = [{"output": next(outputs), "reward": reward} for reward in mixed_rewards(len(of_prompt), rng)]
            groups.append({"prompt": prompt, "rollouts": rollouts})
        return groups
