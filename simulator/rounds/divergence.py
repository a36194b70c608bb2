"""The KL veto's measure: a folded and rounded candidate against its head, on the candidate's own replies.

Shapes: T reply tokens, V vocabulary.
"""

import math
import statistics
from pathlib import Path

import torch

from simulator.rounds.adapters import Adapter
from simulator.rounds.arithmetic import Arithmetic
from simulator.rounds.network import network_of
from simulator.rounds.weights import Weights, folded_modules
from simulator.wire import Json

# The tokens of a prompt and of its reply.
Exchange = tuple[tuple[int, ...], tuple[int, ...]]

_sums: dict[object, list[float]] = {}


@torch.no_grad()
def _reply_sums(
    head_folder: Path, head: Weights, adapter: Adapter, exchanges: tuple[Exchange, ...], arithmetic: Arithmetic
) -> list[float]:
    network = network_of(head_folder, head.base.id, arithmetic)
    candidate = {module: weight.bfloat16() for module, weight in folded_modules(head, adapter).items()}
    sums = []
    for prompt, reply in exchanges:
        log_head_TV = network.logits(prompt, reply).log_softmax(-1)
        with network.holding(candidate):
            log_new_TV = network.logits(prompt, reply).log_softmax(-1)
        kl_T = (log_new_TV.exp() * (log_new_TV - log_head_TV)).sum(-1)
        sums.append(kl_T.double().sum().item())
    return sums


def measure_kl(
    head_folder: Path, head: Weights, adapter: Adapter, exchanges: tuple[Exchange, ...], arithmetic: Arithmetic
) -> Json:
    """The five KL figures of an entry. The passes behind them are kept for the process."""
    key = (head.base.id, head.master.id, adapter.files.id, exchanges, arithmetic)
    if key not in _sums:
        _sums[key] = _reply_sums(head_folder, head, adapter, exchanges, arithmetic)
    sums = _sums[key]
    tokens = sum(len(reply) for _, reply in exchanges)
    deviation = statistics.stdev(sums) if len(sums) > 1 else 0.0
    return {
        "kl_tok": math.fsum(sums) / tokens,
        "kl_tokens": tokens,
        "kl_k": len(sums),
        "kl_seq": math.fsum(sums) / len(sums),
        "kl_seq_se": deviation / math.sqrt(len(sums)),
    }


def kl_fate(params: Json, figures: Json) -> str | None:
    """`kl_floor` or `kl_ceiling` if the figures break that rule."""
    if figures["kl_tok"] < params.get("min_kl_tok", 0) or figures["kl_seq"] < params.get("min_kl_seq", 0):
        return "kl_floor"
    if 0 < params.get("max_kl_tok", 0) < figures["kl_tok"]:
        return "kl_ceiling"
    return None
