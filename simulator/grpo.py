"""Real runs of TRL's GRPOTrainer on a small random model. It needs nothing of the product but `record_trl`.

`python -m simulator.grpo FOLDER MODEL RUN_AS_JSON` trains and records one, in whichever environment runs it.
The three arguments may be repeated, for several runs.
"""

import gc
import json
import logging
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

import replay
from simulator.models import byte_tokenizer, make_checkpoint

PROMPTS = ["1+1=", "Name a prime:", "What follows 41?", "2*", "SELECT count(*) FROM", "Why?", "abc", "Sum 3 and 12:"]
STOP_SHARE = 12
"""One token in this many ends a rollout, so that their lengths differ and some are cut short."""
LORA = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
SMALL = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "num_generations": 4,
    "max_completion_length": 16,
    "max_steps": 2,
    "use_cpu": True,
    "report_to": "none",
    "save_strategy": "no",
    "logging_strategy": "no",
    "disable_tqdm": True,
}
"""Besides these, a run has TRL's defaults."""


@dataclass(frozen=True)
class GrpoRun:
    settings: dict[str, Any] = field(default_factory=dict)
    lora: dict[str, Any] | None = None
    dtype: str = "float32"
    unscored: bool = False
    """Some rollouts get no reward from one function, or from either."""


def make_model(folder: Path, family: str = "qwen3", seed: int = 0, **overrides: Any) -> Path:
    """A checkpoint with the tokenizer files that TRL needs."""
    import transformers

    overrides.setdefault("initializer_range", 0.1)
    make_checkpoint(folder, family, seed, **overrides)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    tokenizer.save_pretrained(folder)
    return folder


def _rewards(unscored: bool) -> list[Callable[..., list[float | None]]]:
    def evenness(completion_ids: list[list[int]], **_: Any) -> list[float | None]:
        shares = [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]
        return [None if unscored and row % 3 == 0 else share for row, share in enumerate(shares)]

    def brevity(completion_ids: list[list[int]], **_: Any) -> list[float | None]:
        return [None if unscored and row % 6 == 0 else 1 / len(ids) for row, ids in enumerate(completion_ids)]

    return [evenness, brevity]


def make_trainer(model_folder: Path, output: Path, run: GrpoRun, trainer_class: Any = None, **arguments: Any) -> Any:
    import datasets
    import peft
    import transformers
    import trl

    transformers.logging.set_verbosity_error()
    logging.getLogger("trl").setLevel(logging.ERROR)
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(model_folder / "tokenizer.json"),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )
    # A random model would seldom stop by itself.
    bias = [[[tokenizer.eos_token_id], float(torch.tensor(len(tokenizer) / STOP_SHARE).log())]]
    loading = {"model_init_kwargs": {"dtype": run.dtype}, "generation_kwargs": {"sequence_bias": bias}}
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # transformers 4 leaves the last run's there.
    config = trl.GRPOConfig(output_dir=str(output), **SMALL | loading | run.settings)
    torch.manual_seed(config.seed)
    trainer = (trainer_class or trl.GRPOTrainer)(
        **{"model": str(model_folder)} | arguments,
        reward_funcs=_rewards(run.unscored),
        args=config,
        train_dataset=datasets.Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **run.lora) if run.lora else None,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def record(
    model_folder: Path,
    folder: Path,
    run: GrpoRun,
    plant: Callable[[Any], object] | None = None,
    steps: Iterable[int] | None = None,
) -> Path:
    """Train and record. `plant` may alter the trainer first."""
    trainer = make_trainer(model_folder, folder.with_name(f"{folder.name}-output"), run)
    if plant:
        plant(trainer)
    replay.record_trl(trainer, folder, steps)
    trainer.train()
    return folder


def _leave_process_group() -> None:
    """End gloo's threads. One that frees a tensor while Python shuts down aborts the process."""
    if torch.distributed.is_initialized():
        # The threads last as long as the group, which a finished trainer still holds through its reference cycles.
        gc.collect()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    for target, model, settings in zip(sys.argv[1::3], sys.argv[2::3], sys.argv[3::3], strict=True):
        record(Path(model), Path(target), GrpoRun(**json.loads(settings)))
    _leave_process_group()
