"""A head as transformers runs it in a given arithmetic, with peft's LoRA layers or another head's weights in place.

Shapes: T target tokens, V vocabulary, R rank, I and O a module's inputs and outputs.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from simulator.models import load_with_transformers
from simulator.rounds.arithmetic import Arithmetic
from simulator.rounds.jobs import Job

# For each module, named as in the checkpoint: A [R, I] and B [O, R].
Factors = dict[str, tuple[Tensor, Tensor]]
ADAPTER_NAME = "default"


def _narrowed_linear(factor: torch.nn.Linear, x: Tensor) -> Tensor:
    """A bf16 product with an fp32 factor. Its gradient passes through bf16 on the way back."""
    return torch.nn.functional.linear(x.float(), factor.weight.bfloat16().float()).bfloat16()


def _coarsen(gap: float, _module: Any, _inputs: Any, output: Tensor) -> Tensor:
    """Round each magnitude to a whole power of 1 + gap. The gradient passes straight through."""
    wide = output.float()
    step = math.log1p(gap)
    exact = wide.detach()
    coarse = exact.sign() * ((exact.abs().log() / step).round() * step).exp()
    return (wide + (coarse - exact)).to(output.dtype)


class Network:
    """The frozen model. `linears` has its text modules by their names in the checkpoint, in transformers' order."""

    def __init__(self, folder: Path, arithmetic: Arithmetic) -> None:
        self.arithmetic = arithmetic
        dtype = torch.float32 if arithmetic.rounding == "fp32" else torch.bfloat16
        self.model, parameters = load_with_transformers(folder, dtype)
        self.model.requires_grad_(False)
        names = {id(parameter): name.removesuffix(".weight") for name, parameter in parameters.items()}
        self.linears: dict[str, Any] = {}
        for module in self.model.modules():
            if isinstance(module, torch.nn.Linear) and id(module.weight) in names:
                self.linears[names[id(module.weight)]] = module
            self._set_arithmetic(module)
        if arithmetic.rounding == "other bf16":
            self.model.set_attn_implementation("eager")
        if arithmetic.checkpointing:
            self.model.train().gradient_checkpointing_enable({"use_reentrant": False})

    def _set_arithmetic(self, module: Any) -> None:
        chunk = self.arithmetic.delta_rule_chunk
        if chunk and hasattr(module, "chunk_gated_delta_rule"):
            module.chunk_gated_delta_rule = partial(module.chunk_gated_delta_rule, chunk_size=chunk)
        is_product = isinstance(module, torch.nn.Linear | torch.nn.Conv1d)
        if self.arithmetic.coarseness and is_product and module is not self.model.lm_head:
            module.register_forward_hook(partial(_coarsen, self.arithmetic.coarseness))

    def logits(self, prompt: tuple[int, ...], target: tuple[int, ...]) -> Tensor:
        """[T, V] in fp32: those from which each target token is scored."""
        tokens = torch.tensor([prompt + target[:-1]])
        return self.model(input_ids=tokens, use_cache=False, logits_to_keep=len(target)).logits[0].float()

    @contextmanager
    def adapted(self, job: Job) -> Iterator[Factors]:
        """Within this the model has the job's LoRA layers, at their seeded start. Yields their parameters."""
        import peft

        config = peft.LoraConfig(r=job.rank, lora_alpha=job.alpha, target_modules=list(job.targets))
        with torch.random.fork_rng(devices=[]):
            wrapped = peft.get_peft_model(self.model, config)
        try:
            yield self._seeded_start(job)
        finally:
            wrapped.unload()

    def _seeded_start(self, job: Job) -> Factors:
        names = {linear: name for name, linear in self.linears.items()}
        rng = torch.Generator().manual_seed(job.seed)
        factors = {}
        for layer in self.model.modules():
            if not hasattr(layer, "lora_A"):
                continue
            down, up = layer.lora_A[ADAPTER_NAME], layer.lora_B[ADAPTER_NAME]
            bound = 1 / math.sqrt(layer.in_features)
            down.weight.data = (torch.rand(job.rank, layer.in_features, generator=rng) * 2 - 1) * bound
            factors[names[layer.base_layer]] = (down.weight, up.weight)
            if self.arithmetic.rounding == "bf16":
                layer.cast_input_dtype_enabled = False
                down.forward = partial(_narrowed_linear, down)
                up.forward = partial(_narrowed_linear, up)
        return factors

    @contextmanager
    def holding(self, weights: dict[str, Tensor]) -> Iterator[None]:
        """Within this the named modules have these weights in place of their own."""
        own = {name: self.linears[name].weight.data for name in weights}
        try:
            for name, weight_OI in weights.items():
                self.linears[name].weight.data = weight_OI.to(own[name].dtype)
            yield
        finally:
            for name, weight_OI in own.items():
                self.linears[name].weight.data = weight_OI


_networks: dict[tuple[str, Arithmetic], Network] = {}


def network_of(head_folder: Path, base_hash: str, arithmetic: Arithmetic) -> Network:
    """Each head is loaded once in a process for each arithmetic."""
    if (base_hash, arithmetic) not in _networks:
        _networks[base_hash, arithmetic] = Network(head_folder, arithmetic)
    return _networks[base_hash, arithmetic]
