"""One round on a real pretrained model, with rollouts that the model samples itself and a measured KL."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path

from simulator.rounds.arithmetic import BF16, Arithmetic
from simulator.rounds.conduct import Lie
from simulator.rounds.ids import generator
from simulator.rounds.params import LIVE_SUPPORT, ROOMY_ADMISSION
from simulator.rounds.plans import Plan, entrants
from simulator.rounds.run import Run
from simulator.rounds.sampling import Sampler
from simulator.smollm import TOPICS, download

QUESTIONS = (
    "Tell me about {}.",
    "Why do people study {}?",
    "Explain {} to a child.",
    "What is surprising about {}?",
    "Write a short story about {}.",
    "How would you teach {}?",
    "Give three facts about {}.",
    "What is the history of {}?",
)
# The model may box an answer at any point, so no share of reasoning is asked of it.
PARAMS = ROOMY_ADMISSION | {"min_reasoning_tokens": 0, "reasoning_token_share": 0.0}


@dataclass(frozen=True)
class Sizes:
    """The batch has enough whole groups for the updates. A rollout has from half of `tokens` to all of them."""

    updates: int = 8
    rows_per_update: int = 2
    group: int = 4
    tokens: int = 48
    kl_rollouts: int = 4


def publish_round(
    folder: Path,
    *,
    seed: int = 0,
    arithmetic: Arithmetic = BF16,
    sizes: Sizes = Sizes(),
    lora_lr: float = 1e-4,
    lie: Lie | None = None,
) -> Run:
    """Download the model, sample a batch and publish round 1, with its reply files. Those replies are made up."""
    head = download(folder / "genesis")
    rng = generator(seed, "smollm")
    prompts = [question.format(topic) for question, topic in product(QUESTIONS, TOPICS)]
    groups = -(-sizes.updates * sizes.rows_per_update // sizes.group)
    if groups > len(prompts):
        raise ValueError(f"there are {len(prompts)} prompts, too few for {groups} groups: make the groups larger")
    lengths = {
        prompt: [rng.randint(sizes.tokens // 2, sizes.tokens) for _ in range(sizes.group)]
        for prompt in rng.sample(prompts, groups)
    }
    batch = {"train": {"lora_lr": lora_lr, "minibatches": sizes.updates}, "groups": Sampler(head).groups(lengths, rng)}
    # Sampled text may be read back as more tokens than were sampled.
    cap = 2 * max(sizes.tokens, Sizes.tokens)
    limits = {"max_output_tokens": cap, "kl_rollouts": sizes.kl_rollouts}
    params = PARAMS | limits | {"recipe": LIVE_SUPPORT | {"train_max_output_tokens": cap}}
    run = Run(folder, seed=seed, genesis=head, params=params, measures_kl=True)
    run.publish(Plan(entrants("wins"), batch=batch, arithmetic=arithmetic, lie=lie))
    return run
