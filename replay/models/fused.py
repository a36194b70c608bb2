"""The delta rule by flash-linear-attention's kernels, which the real trainer uses. For bf16 on a GPU only.

Some versions of fla and Triton raise in the backward pass on some GPUs, and some give wrong gradients in silence.
So the kernel is used only after it has passed a trial against our own.

Shapes: as in `delta_rule`.
"""

import importlib
import importlib.metadata
import importlib.util
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import normalize

from replay.models.context import TileContext
from replay.models.delta_rule import Gradients, delta_rule
from replay.wording import brief

TRIAL_TILES = (128, 72)
"""Their tokens. The second ends inside a chunk."""
TRIAL_KEYS = (2, 128)
"""Heads and head size."""
TRIAL_VALUE_HEADS = 4
TRIAL_VALUE_SIZES = (64, 128)
"""With the first, no mix-up of keys and values can pass. The second is Qwen3.5's, and Triton compiles for each."""
TRIAL_RESULTS = ("output", *(f"gradient of {name}" for name in ("q", "k", "v", "g", "beta")))
TOLERANCE = 2**-5
"""Of each result's norm: eight roundings to bf16. fla's reference kernel is within 0.2% of ours."""
UNUSED_NOTE = "fla_unused"
REASON_LENGTH = 160

Kernel = Callable[..., tuple[Tensor, Tensor]]
Rule = Callable[..., tuple[Tensor, Callable[[Tensor], Gradients]]]


@dataclass(frozen=True)
class Choice:
    kernel: Kernel | None = None
    """None stands for our own."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """For the report: the versions in use, or why an installed fla is not."""


_choice: Choice | None = None
_choosing = threading.Lock()


def choose(device: str = "cuda") -> Choice:
    """The first call runs the trial on this device, and its result holds for the process."""
    global _choice
    with _choosing:
        if _choice is None:
            _choice = _tried(device)
        return _choice


def applies(rounds: bool, on_gpu: bool) -> bool:
    return rounds and on_gpu and (_choice or choose()).kernel is not None


def fused_delta_rule(
    ctx: TileContext, q_TGK: Tensor, k_TGK: Tensor, v_THV: Tensor, g_TH: Tensor, beta_TH: Tensor
) -> tuple[Tensor, Callable[[Tensor], Gradients]]:
    """As `delta_rule`, with the kernel's own backward pass."""
    kernel = choose().kernel
    assert kernel is not None
    return _by_kernel(kernel, ctx, q_TGK, k_TGK, v_THV, g_TH, beta_TH)


def _by_kernel(
    kernel: Kernel, ctx: TileContext, q_TGK: Tensor, k_TGK: Tensor, v_THV: Tensor, g_TH: Tensor, beta_TH: Tensor
) -> tuple[Tensor, Callable[[Tensor], Gradients]]:
    heads, repeats = v_THV.shape[1], v_THV.shape[1] // q_TGK.shape[1]
    empty_HKV = q_TGK.new_zeros(heads, q_TGK.shape[2], v_THV.shape[2])
    state_HKV = ctx.receive("state", ctx.tile - 1) if ctx.tile else empty_HKV
    inputs = [each.detach().requires_grad_() for each in (q_TGK, k_TGK, v_THV, g_TH, beta_TH, state_HKV)]
    with torch.enable_grad():
        q, k, v, g, beta, state = (each[None] for each in inputs)
        q, k = (each.repeat_interleave(repeats, dim=2).bfloat16() for each in (q, k))
        o, final = kernel(
            q, k, v.bfloat16(), g=g, beta=beta.bfloat16(), scale=1.0, initial_state=state, output_final_state=True
        )
    if not ctx.is_last:
        ctx.send("state", final[0].detach())

    def back(do_THV: Tensor) -> Gradients:
        dfinal_HKV = empty_HKV if ctx.is_last else ctx.receive("dstate", ctx.tile + 1, consume=True)
        dq, dk, dv, dg, dbeta, dstate = torch.autograd.grad(
            [o, final], inputs, [do_THV[None].to(o.dtype), dfinal_HKV[None]]
        )
        if ctx.tile:
            ctx.send("dstate", dstate)
        return dq, dk, dv, dg, dbeta * beta_TH

    return o[0].detach().to(v_THV.dtype), back


def _tried(device: str) -> Choice:
    try:
        if importlib.util.find_spec("fla") is None:
            return Choice()
        kernel = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
        fault = next(filter(None, (_fault(kernel, size, device) for size in TRIAL_VALUE_SIZES)), None)
        if fault is None:
            return Choice(kernel, {"fla": _version("fla", "fla-core"), "triton": _version("triton", "triton")})
    except Exception as error:  # fla, Triton and their compilers raise errors of every kind.
        fault = f"{type(error).__name__}: {error}"
    return Choice(notes={UNUSED_NOTE: brief(" ".join(fault.split()), REASON_LENGTH)})


def _version(module: str, distribution: str) -> str:
    with suppress(ImportError, AttributeError):
        return str(importlib.import_module(module).__version__)
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(distribution)
    return "unknown"


def _fault(kernel: Kernel, value_size: int, device: str) -> str | None:
    """How the kernel fails the trial, if it does."""
    case = _trial_case(value_size)
    ours = _over_tiles(delta_rule, case, device)
    theirs, again = (_over_tiles(partial(_by_kernel, kernel), case, device) for _ in range(2))
    for name, expected, found, repeated in zip(TRIAL_RESULTS, ours, theirs, again, strict=True):
        error = float((found - expected).norm() / expected.norm())
        if not error <= TOLERANCE:  # NaN fails too.
            return f"its {name} is {error:.1%} off our own kernel's"
        if found.numpy().tobytes() != repeated.numpy().tobytes():
            return f"its {name} differs between two runs"
    return None


def _trial_case(value_size: int) -> list[Tensor]:
    """q, k, v, g, beta and the output's gradient. The decay is slow, so that the state matters across tiles."""
    tokens = sum(TRIAL_TILES)
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(tokens, *shape, generator=generator, dtype=torch.float32)

    q_TGK, k_TGK = (normalize(normal(*TRIAL_KEYS), dim=-1) for _ in range(2))
    g_TH, beta_TH = -normal(TRIAL_VALUE_HEADS).abs() / tokens, normal(TRIAL_VALUE_HEADS).sigmoid()
    v_THV, do_THV = (normal(TRIAL_VALUE_HEADS, value_size) for _ in range(2))
    case = q_TGK, k_TGK, v_THV, g_TH, beta_TH, do_THV
    return [each.bfloat16().float() for each in case]


def _over_tiles(rule: Rule, case: Sequence[Tensor], device: str) -> list[Tensor]:
    """`TRIAL_RESULTS`, on the host."""
    tiles = zip(*(each.to(device, copy=True).split(list(TRIAL_TILES)) for each in case), strict=True)
    sent: dict[tuple[str, int], Tensor] = {}
    passes = [
        (*rule(cast(TileContext, _TrialTile(number, sent)), *inputs), do_THV)
        for number, (*inputs, do_THV) in enumerate(tiles)
    ]
    last_first = [(o_THV, *back(do_THV)) for o_THV, back, do_THV in reversed(passes)]
    return [torch.cat(parts).float().cpu() for parts in zip(*reversed(last_first), strict=True)]


@dataclass(frozen=True)
class _TrialTile:
    """The part of a `TileContext` that a delta rule uses. Nothing is rounded, so ours is the exact side."""

    tile: int
    sent: dict[tuple[str, int], Tensor]
    rounds = False
    delta_chunk = 64

    @property
    def is_last(self) -> bool:
        return self.tile == len(TRIAL_TILES) - 1

    def round(self, values: Tensor) -> Tensor:
        return values

    def send(self, key: str, value: Tensor) -> None:
        self.sent[key, self.tile] = value

    def receive(self, key: str, tile: int, *, consume: bool = False) -> Tensor:
        return self.sent[key, tile]
