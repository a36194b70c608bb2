"""Takes one GRPO step on a tiny random Llama, and publishes it in the made-up format that docs/extending.md reads.

python examples/toy_trainer.py FOLDER [--drop ROW]

It shares no code with grpo-replay. With --drop it lies: that rollout is published, and left out of the gradient.
"""

import argparse
import hashlib
import json
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

LR = 1e-3
EPS = 1e-8
VOCABULARY = 64
PROMPT_TOKENS = 4
OUTPUT_TOKENS = 12
REWARDS = (1.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)


def save(model: LlamaForCausalLM, folder: Path) -> dict[str, str]:
    """Returns the hash of each file."""
    model.save_pretrained(folder)
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.iterdir()}


def flat_weights(model: LlamaForCausalLM) -> torch.Tensor:
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def backward(model: LlamaForCausalLM, dropped: int | None) -> list[dict]:
    """One group of rollouts. Returns what is published of each."""
    prompt = torch.randint(VOCABULARY, (PROMPT_TOKENS,))
    rollouts = []
    for row, reward in enumerate(REWARDS):
        output = torch.randint(VOCABULARY, (OUTPUT_TOKENS,))
        logits = model(torch.cat([prompt, output])[None]).logits[0, PROMPT_TOKENS - 1 : -1]
        logp = logits.log_softmax(-1).gather(1, output[:, None])
        advantage = reward - sum(REWARDS) / len(REWARDS)
        if row != dropped:
            (-advantage * logp.mean() / len(REWARDS)).backward()
        rollouts.append(
            {
                "prompt": prompt.tolist(),
                "output": output.tolist(),
                "reward": reward,
                "advantage": advantage,
                "logprob": logp.mean().item(),
            }
        )
    return rollouts


def publish(folder: Path, dropped: int | None = None) -> None:
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **shape))
    files = {"before": save(model, folder / "before")}
    before = flat_weights(model)

    rollouts = backward(model, dropped)
    gradient_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.Adam(model.parameters(), LR, eps=EPS).step()
    files["after"] = save(model, folder / "after")

    change = flat_weights(model) - before
    step = {
        "lr": LR,
        "eps": EPS,
        "files": files,
        "rollouts": rollouts,
        # On the policy every ratio is 1, so PPO's loss is minus the advantage.
        "loss": -sum(each["advantage"] for each in rollouts) / len(rollouts),
        "loss_tokens": OUTPUT_TOKENS * len(rollouts),
        "gradient_norm": gradient_norm.item(),
        "changed_weights": change.count_nonzero().item(),
        "change_norm": change.norm().item(),
        "weight_norm": before.norm().item(),
    }
    (folder / "step.json").write_text(json.dumps(step))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--drop", type=int, metavar="ROW")
    arguments = parser.parse_args()
    publish(arguments.folder, arguments.drop)
