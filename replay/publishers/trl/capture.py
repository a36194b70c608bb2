"""What one process of a trainer sees of a batch: rewards, each micro-batch's inputs, log-probs, slopes and loss.

Each `around_` method wraps one of the trainer's own: it calls it with the same arguments, and returns its result.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from replay.hashing import digest
from replay.publishers.trl.format import BATCH_INPUTS, LOGPS, LOSS, SLOPES

TAG = "grpo_replay_rows"
"""Rides through TRL's shuffle with each row, so that a row can be joined to its rewards whatever its tokens."""
KEPT_GENERATIONS = 8
"""An honest step needs only the last. The others let a stale buffer be named."""


@dataclass
class Sampled:
    """This process's share of one batch of rollouts. The rewards are every process's."""

    step: int
    rewards: list[list[float]]
    lengths: list[int]
    truncated: list[bool]
    prompt_sha256: list[str]
    completion_sha256: list[str]


@dataclass
class LossCall:
    """One micro-batch."""

    tensors: dict[str, Tensor]
    other_inputs: list[str]
    """Inputs that a record does not hold."""
    generation: int | None = None
    rows: list[int] = field(default_factory=list)


def _copy(value: Any) -> Tensor:
    return torch.as_tensor(value).detach().to("cpu", copy=True)


class Capture:
    def __init__(self, trainer: Any, is_recording: Callable[[], bool], on_first_loss: Callable[[], None]) -> None:
        self._trainer = trainer
        self._is_recording = is_recording
        self._on_first_loss = on_first_loss
        self.generations: dict[int, Sampled] = {}
        self.micro_batches: list[LossCall] = []
        self._generated = 0
        self._scorings: list[tuple[Tensor, list[list[int]]]] = []
        self._prompts: list[list[int]] = []
        self._forward_passes: list[Tensor] | None = None

    def end_step(self) -> None:
        """Forget the step, and all but the latest generations."""
        self.micro_batches = []
        self.generations = dict(list(self.generations.items())[-KEPT_GENERATIONS:])

    def around_sampling(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._prompts += [[int(token) for token in each] for each in result[0]]
        return result

    def around_rewards(self, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        rewards = original(*args, **kwargs)
        completions = args[3] if len(args) > 3 else kwargs.get("completion_ids_list", [])
        self._scorings.append((_copy(rewards), [[int(token) for token in each] for each in completions]))
        return rewards

    def around_generation(self, original: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        is_training = self._trainer.model.training
        self._scorings = []
        self._prompts = []
        batch = original(*args, **kwargs)
        if not is_training:
            return batch
        self._generated += 1
        # A subclass that samples twice, or drops or reorders rows, leaves its rows without rewards.
        if len(self._scorings) == 1 and self._joins(batch, *self._scorings[0]):
            rewards, completions = self._scorings[0]
            stops = self._stop_tokens()
            self.generations[self._generated] = Sampled(
                step=self._trainer.state.global_step + 1,
                rewards=rewards.double().tolist(),
                lengths=[len(each) for each in completions],
                truncated=[not stops.intersection(each[-1:]) for each in completions],
                prompt_sha256=list(map(digest, self._prompts_of(batch))),
                completion_sha256=list(map(digest, completions)),
            )
            first = self._trainer.accelerator.process_index * len(completions)
            tags = [(self._generated, first + row) for row in range(len(completions))]
            batch[TAG] = torch.tensor(tags, device=batch["completion_ids"].device)
        return batch

    def _joins(self, batch: dict[str, Any], rewards: Tensor, completions: list[list[int]]) -> bool:
        rows = batch["completion_ids"].tolist()
        if len(rows) != len(completions) or len(rewards) != len(rows) * self._trainer.accelerator.num_processes:
            return False
        return all(row[: len(each)] == each for row, each in zip(rows, completions, strict=True))

    def _prompts_of(self, batch: dict[str, Any]) -> list[list[int]]:
        """As the sampler got them or, if a subclass samples by itself, as the batch holds them."""
        if len(self._prompts) == len(batch["prompt_ids"]):
            return self._prompts
        return [ids[mask != 0].tolist() for ids, mask in zip(batch["prompt_ids"], batch["prompt_mask"], strict=True)]

    def _stop_tokens(self) -> set[int]:
        processor = self._trainer.processing_class
        tokenizer = getattr(processor, "tokenizer", processor)
        return {tokenizer.eos_token_id, tokenizer.pad_token_id, *getattr(self._trainer, "eos_token_ids", ())}

    def around_logps(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._forward_passes is not None and result[0].requires_grad:
            self._forward_passes.append(result[0])
        return result

    def around_loss(
        self, original: Callable[..., Tensor], model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Tensor:
        tags = inputs.pop(TAG, None)
        try:
            if not (self._trainer.model.training and torch.is_grad_enabled() and self._is_recording()):
                return original(model, inputs, *args, **kwargs)
            if not self.micro_batches:
                self._on_first_loss()
            micro_batch = self._read_inputs(inputs, tags)
            self._forward_passes = []
            loss = original(model, inputs, *args, **kwargs)
            micro_batch.tensors[LOSS] = _copy(loss)
            self._watch_logps(micro_batch, self._forward_passes)
            self.micro_batches.append(micro_batch)
            return loss
        finally:
            self._forward_passes = None
            if tags is not None:
                inputs[TAG] = tags  # The next iteration is handed the same dict.

    def _read_inputs(self, inputs: dict[str, Any], tags: Tensor | None) -> LossCall:
        given = {key: value for key, value in inputs.items() if value is not None}
        micro_batch = LossCall(
            tensors={key: _copy(value) for key, value in given.items() if key in BATCH_INPUTS},
            other_inputs=sorted(str(key) for key in given if key not in BATCH_INPUTS),
        )
        if tags is not None and len(tags) == len(inputs["completion_ids"]):
            generations, rows = zip(*tags.tolist(), strict=True)
            if len(set(generations)) == 1 and generations[0] in self.generations:
                micro_batch.generation = generations[0]
                micro_batch.rows = list(rows)
        return micro_batch

    def _watch_logps(self, micro_batch: LossCall, forward_passes: list[Tensor]) -> None:
        """The log-probs count as the loss's own only if there is one set, and the backward pass goes through it."""
        if len(forward_passes) != 1 or forward_passes[0].shape != micro_batch.tensors["completion_ids"].shape:
            return
        logps = _copy(forward_passes[0])

        def keep(slopes: Tensor) -> None:
            micro_batch.tensors[LOGPS] = logps
            micro_batch.tensors[SLOPES] = _copy(slopes)

        forward_passes[0].register_hook(keep)
