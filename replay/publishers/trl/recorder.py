"""`replay.record_trl`: hooks on a GRPOTrainer that write each chosen optimizer step to a folder.

Only the trainer object is touched, never its class. Its methods are wrapped when training begins, so that the recorder
stands outside any subclass or patch and sees what they really do, and they are put back when it ends.
"""

import functools
import math
import secrets
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from torch import Tensor

from replay.errors import InputError
from replay.publishers.trl import snapshots
from replay.publishers.trl.capture import Capture
from replay.publishers.trl.format import (
    GRADIENT,
    MOMENTS_AFTER,
    MOMENTS_BEFORE,
    REFERENCE_ADAPTER,
    WEIGHTS_AFTER,
    WEIGHTS_BEFORE,
)
from replay.publishers.trl.step import obstacles
from replay.publishers.trl.writer import Share, Writer
from replay.store.files import free_disk
from replay.wording import brief, count, join_truncated, size

T = TypeVar("T")
DATA_PARALLEL = ("NO", "MULTI_CPU", "MULTI_GPU", "MULTI_XPU", "MULTI_NPU")
"""accelerate's kinds of run in which every process holds whole weights and the whole gradient."""
INSTALLED = "grpo_replay_recorder"
COPIES_AT_START = 3
"""The weights and two moments. They are linked to the step before, if that was recorded."""
COPIES_AT_END = 4
"""The gradient, the weights and two moments."""


def attach(trainer: Any, folder: Path, steps: Iterable[int] | int | None) -> None:
    """Check that the trainer can be recorded, and hook its start."""
    from trl import GRPOTrainer

    if not isinstance(trainer, GRPOTrainer):
        raise InputError(f"trainer: {type(trainer).__name__} is not TRL's GRPOTrainer; give one, or a subclass")
    kind = trainer.accelerator.distributed_type.value
    is_split = getattr(getattr(trainer.accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1
    if kind not in DATA_PARALLEL or is_split:
        raise InputError(
            f"trainer: {kind} splits the model between processes, so its steps cannot be recorded; "
            "record with one process, or with plain data parallelism"
        )
    if any(each.is_file() for each in (folder, *folder.parents)):
        raise InputError(f"{folder}: not a folder; give a folder to write to")
    Recorder(trainer, folder, _chosen(steps)).install()


def _chosen(steps: Iterable[int] | int | None) -> frozenset[int] | None:
    if steps is None:
        return None
    chosen = list(steps) if isinstance(steps, Iterable) else [steps]
    if not chosen or not all(hasattr(step, "__index__") and step >= 1 for step in chosen):
        raise InputError(f"steps: {brief(repr(steps))} is not usable; steps count from 1, as steps=[1, 50]")
    return frozenset(map(int, chosen))


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Route one object's method through `around`, which is given the original first. Returns the undoing."""
    original = getattr(owner, name)
    was_own = name in vars(owner)
    setattr(owner, name, functools.wraps(original)(functools.partial(around, original)))

    def undo() -> None:
        if was_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)

    return undo


def _then(action: Callable[[], None]) -> Callable[..., Any]:
    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        action()
        return result

    return around


class Recorder:
    def __init__(self, trainer: Any, folder: Path, steps: frozenset[int] | None) -> None:
        self._trainer = trainer
        self._steps = steps
        self._writer = Writer(folder.absolute())
        self._is_writing = trainer.accelerator.is_main_process
        self._was_given_optimizer = bool(trainer.optimizer or getattr(trainer, "optimizer_cls_and_kwargs", None))
        self._parameters = snapshots.Parameters.of(trainer.model)
        self._capture = Capture(trainer, self._is_chosen, self._on_first_loss)
        self._events = ExitStack()
        self._hooks = ExitStack()
        self._run: dict[str, Any] = {}
        self._step: dict[str, Any] = {}
        self._gradient_norms: list[tuple[bool, float]] = []
        """From each call of the clip in this step: whether it had a limit, and the norm that it found."""
        self._written: list[int] = []

    def install(self) -> None:
        """Events are wrapped at the handler, so that the recorder comes after every callback, whenever it was added."""
        handler = self._trainer.callback_handler
        if earlier := vars(handler).get(INSTALLED):
            earlier.uninstall()
        vars(handler)[INSTALLED] = self
        self._events.callback(_wrap(handler, "on_train_begin", _then(self._on_train_begin)))
        self._events.callback(_wrap(handler, "on_train_end", _then(self._on_train_end)))
        copy = self._copy_bytes()
        cost = f"A step takes up to {size((COPIES_AT_START + COPIES_AT_END) * copy)} of disk"
        cost += f", or {size(COPIES_AT_END * copy)} if the one before it is recorded too"
        planned = self._planned(0, self._trainer.args.max_steps) if self._trainer.args.max_steps > 0 else self._steps
        if planned:
            cost += f": {size(self._cost(planned))} for {count(len(planned), 'step')}"
        self._say(f"recording to {self._writer.folder}. {cost}.")

    def uninstall(self) -> None:
        """A second call of `record_trl`, as from a notebook's cell, replaces the first."""
        self._hooks.close()
        self._events.close()

    def _say(self, text: str) -> None:
        if self._trainer.accelerator.is_main_process:
            print(f"grpo-replay: {text}", file=sys.stderr, flush=True)

    def _copy_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._parameters.trained.values())

    def _planned(self, done: int, total: int) -> frozenset[int]:
        return frozenset(step for step in self._steps or range(1, total + 1) if done < step <= total)

    def _cost(self, steps: frozenset[int]) -> int:
        fresh_starts = sum(step - 1 not in steps for step in steps)
        copies = COPIES_AT_END * len(steps) + COPIES_AT_START * fresh_starts
        if 1 in steps:
            copies -= COPIES_AT_START - 1  # The first step starts with no moments.
        return copies * self._copy_bytes()

    def _is_chosen(self) -> bool:
        return self._steps is None or self._trainer.state.global_step + 1 in self._steps

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A disk that fills up ends the recording, and not the run."""
        try:
            yield
        except (OSError, SafetensorError) as error:
            self._is_writing = False
            self._writer.discard_draft()
            self._say(f"recording stopped, and training goes on: {self._writer.folder}: {error}")

    def _on_train_begin(self) -> None:
        trainer = self._trainer
        self._hooks.close()
        self._parameters = snapshots.Parameters.of(trainer.model)
        capture = self._capture
        capture.end_step()
        self._gradient_norms = []
        self._written = []
        state = trainer.state
        planned = self._planned(state.global_step, state.max_steps)
        # Every process raises the first one's refusal, or the others would only see it vanish.
        if refusal := self._gather(self._refusal(planned) if self._is_writing else None)[0]:
            raise InputError(refusal)
        if beyond := sorted((self._steps or planned) - planned):
            self._say(
                f"step {join_truncated(beyond)} is not among this run's, {state.global_step + 1} to {state.max_steps}."
            )
        if self._is_writing:
            with self._writing():
                self._run = self._describe_run()
        handler = trainer.callback_handler
        for owner, name, around in (
            (trainer, "_generate", capture.around_sampling),
            (trainer, "_calculate_rewards", capture.around_rewards),
            (trainer, "_generate_and_score_completions", capture.around_generation),
            (trainer, "_get_per_token_logps_and_entropies", capture.around_logps),
            (trainer, "compute_loss", capture.around_loss),
            (trainer.accelerator, "clip_grad_norm_", self._around_clip),
            (handler, "on_pre_optimizer_step", _then(self._before_optimizer)),
            (handler, "on_optimizer_step", _then(self._after_optimizer)),
        ):
            if hasattr(owner, name):
                self._hooks.callback(_wrap(owner, name, around))

    def _refusal(self, planned: frozenset[int]) -> str | None:
        folder = self._writer.folder
        if taken := sorted(step for step in planned if (folder / str(step)).exists()):
            return f"{folder}: already holds step {join_truncated(taken)}; remove those steps, or give a new folder"
        if self._cost(planned) > free_disk(folder):
            return (
                f"{folder}: {count(len(planned), 'step')} would take {size(self._cost(planned))}, and "
                f"{size(free_disk(folder))} is free; record fewer, as steps=[1, 2], or give a folder on a larger disk"
            )
        return None

    def _describe_run(self) -> dict[str, Any]:
        trainer = self._trainer
        model = trainer.model
        config = snapshots.model_config(model)
        return {
            "run": secrets.token_hex(8),
            "resumed_after": trainer.state.global_step,
            "total_steps": trainer.state.max_steps,
            "processes": trainer.accelerator.num_processes,
            "versions": snapshots.versions(),
            "settings": snapshots.as_json(trainer.args.to_dict()),
            "extra_settings": snapshots.extra_settings(trainer.args),
            "lora": snapshots.lora_config(model),
            "runtime": {
                "trainer": type(trainer).__name__,
                "device": trainer.accelerator.device.type,
                "mixed_precision": trainer.accelerator.mixed_precision,
                "tf32": snapshots.allows_tf32(trainer.accelerator.device),
                "attention": getattr(model.config, "_attn_implementation", None),
            },
            "model": {
                "config": config,
                "frozen": self._pin(model, config, self._parameters.frozen),
                "reference": self._pin_reference(config),
            },
        }

    def _pin_reference(self, config: dict[str, Any]) -> dict[str, Any] | None:
        """Under LoRA the reference is the frozen model. A trainer that made none is held to its first weights."""
        trainer = self._trainer
        if not trainer.args.beta or (trainer.ref_model is None and snapshots.lora_config(trainer.model)):
            return None
        reference = trainer.accelerator.unwrap_model(trainer.ref_model or trainer.model)
        parameters = snapshots.Parameters.of(reference)
        pin = self._pin(reference, config, parameters.trained | parameters.frozen)
        return pin and pin | {"config": snapshots.model_config(reference)}

    def _pin(self, model: Any, config: dict[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
        if not tensors or not snapshots.can_replay(config, tensors):
            return None
        pins = snapshots.pins_of(tensors)
        source = snapshots.source_of(model, pins)
        if source is None:
            needed = size(sum(tensor.nbytes for tensor in tensors.values()))
            self._say(f"the weights that do not train are in no checkpoint, so they are saved once too ({needed}).")
            source = self._writer.copy_model(tensors, pins)
        return {"source": source, "tensors": pins}

    def _on_first_loss(self) -> None:
        if self._is_writing:
            with self._writing():
                self._writer.discard_draft()
                self._follow_freezing()
                self._writer.add(WEIGHTS_BEFORE, self._parameters.trained)
                if self._parameters.reference_adapter:
                    self._writer.add(REFERENCE_ADAPTER, self._parameters.reference_adapter)

    def _follow_freezing(self) -> None:
        """A callback may freeze or thaw weights as the run goes on."""
        model = self._trainer.model
        now = snapshots.Parameters.of(model)
        if now.trained.keys() != self._parameters.trained.keys():
            self._parameters = now
            self._run["model"]["frozen"] = self._pin(model, self._run["model"]["config"], now.frozen)

    def _around_clip(
        self, original: Callable[..., Any], parameters: Any, max_norm: float, *args: Any, **kwargs: Any
    ) -> Any:
        norm = original(parameters, max_norm, *args, **kwargs)
        if norm is not None and self._is_chosen():
            self._gradient_norms.append((math.isfinite(max_norm), float(norm)))
        return norm

    def _gradient_norm(self) -> float | None:
        """From the last real clip, else from the last call. A call with no limit is how a norm is logged."""
        clips = [norm for has_limit, norm in self._gradient_norms if has_limit]
        norms = clips or [norm for _, norm in self._gradient_norms]
        return norms[-1] if norms and math.isfinite(norms[-1]) else None

    def _before_optimizer(self) -> None:
        if not self._is_chosen():
            return
        shares: list[Share] = self._gather((self._capture.micro_batches, self._capture.generations))
        if not self._is_writing or not all(micro_batches for micro_batches, _ in shares):
            return
        optimizer = self._trainer.optimizer
        trained = self._parameters.trained
        with self._writing():
            self._writer.add(GRADIENT, {name: each.grad for name, each in trained.items() if each.grad is not None})
            self._writer.add(MOMENTS_BEFORE, snapshots.moments(optimizer, trained))
            self._step = self._writer.add_batch(shares)
            self._step["accumulated"] = getattr(self._trainer, "current_gradient_accumulation_steps", None)
            self._step["optimizer"] = {
                "class": type(getattr(optimizer, "optimizer", optimizer)).__name__,
                "supplied": self._was_given_optimizer,
                "gradient_norm": self._gradient_norm(),
                "groups": snapshots.optimizer_groups(optimizer, trained),
            }

    def _gather(self, own: T) -> list[T]:
        """Each process's value. Every one takes part, even once the first has stopped writing."""
        values = [own] * self._trainer.accelerator.num_processes
        if len(values) > 1:
            torch.distributed.all_gather_object(values, own)
        return values

    def _after_optimizer(self) -> None:
        if self._step and self._is_writing:
            number = self._trainer.state.global_step + 1
            with self._writing():
                self._writer.add(WEIGHTS_AFTER, self._parameters.trained)
                self._writer.add(MOMENTS_AFTER, snapshots.moments(self._trainer.optimizer, self._parameters.trained))
                self._writer.finish(number, self._run | self._step)
                self._written.append(number)
            if self._written == [number]:
                for reason in obstacles(self._writer.folder / str(number)):
                    self._say(f"an audit of this run will be inconclusive: {reason}.")
        self._step = {}
        self._gradient_norms = []
        self._capture.end_step()

    def _on_train_end(self) -> None:
        self._hooks.close()
        state = self._trainer.state
        wanted = self._steps or range(self._run.get("resumed_after", 0) + 1, state.global_step + 1)
        if missed := sorted(set(wanted) - set(self._written)):
            self._say(f"not recorded: step {join_truncated(missed)}. The run ended after step {state.global_step}.")
        if self._written:
            self._say(f"recorded {count(len(self._written), 'step')}. To audit: replay step {self._writer.folder}")
