"""config.json read into the few numbers that our layers need. A setting that we do not implement is refused."""

import math
from dataclasses import dataclass
from typing import Any

from replay.errors import InputError
from replay.wording import brief

FAMILIES = ("qwen3_5", "qwen3_5_text", "llama", "qwen2", "qwen3")
MAX_LAYERS = 4096
MAX_HEAD_SIZE = 2**16


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_size: int
    frequencies: tuple[float, ...]
    """One for each rotated pair of a head's dimensions."""
    gated: bool
    qk_norm: bool
    qkv_bias: bool
    out_bias: bool


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    kernel: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.value_heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.keys + self.values


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    hidden: int
    mlp: int
    mlp_bias: bool
    eps: float
    zero_centred_norm: bool
    """Qwen3.5 multiplies by 1 + weight."""
    tied: bool
    is_linear: tuple[bool, ...]
    """For each layer, whether it mixes by the delta rule rather than by attention."""
    attention: AttentionShape
    delta: DeltaShape | None
    pad_token: int | None = None
    """Its row of the embedding gets no gradient from the lookup, though it does as a tied output."""


class _Fields:
    def __init__(self, values: Any, file: str, prefix: str = "") -> None:
        if not isinstance(values, dict):
            raise InputError(f"{file}: {prefix.rstrip('.')} is not an object; give an unedited checkpoint")
        self.values, self.file, self.prefix = values, file, prefix

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def inner(self, key: str) -> "_Fields":
        return _Fields(self.get(key, {}), self.file, f"{self.prefix}{key}.")

    def refuse(self, key: str, wanted: str) -> InputError:
        found = brief(repr(self.values[key])) if key in self.values else "missing"
        return InputError(f"{self.file}: {self.prefix}{key} is {found}; this release needs {wanted}")

    def whole(self, key: str, default: int | None = None, most: int = 2**31) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= most:
            raise self.refuse(key, f"a whole number from 1 to {most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e30:
            raise self.refuse(key, "a positive number")
        return float(value)

    def only(self, key: str, allowed: Any) -> None:
        if self.get(key, allowed) != allowed:
            raise self.refuse(key, repr(allowed))


def is_tied(config: dict[str, Any]) -> bool:
    """Whether the output matrix is the embedding. It needs no architecture that we know."""
    text = config.get("text_config")
    stated = config.get("tie_word_embeddings")
    if stated is None and isinstance(text, dict):
        stated = text.get("tie_word_embeddings")
    return bool(stated)


def read_architecture(config: dict[str, Any], file: str) -> Architecture:
    top = _Fields(config, file)
    family = top.get("model_type")
    if family not in FAMILIES:
        raise top.refuse("model_type", "one of the architectures " + ", ".join(FAMILIES))
    text = top.inner("text_config") if family == "qwen3_5" else top
    hybrid = family.startswith("qwen3_5")
    text.only("hidden_act", "silu")
    text.only("use_sliding_window", False)
    text.only("attn_output_gate", hybrid)
    is_linear = _layer_kinds(text, hybrid)
    return Architecture(
        vocabulary=text.whole("vocab_size"),
        hidden=text.whole("hidden_size"),
        mlp=text.whole("intermediate_size"),
        mlp_bias=family == "llama" and bool(text.get("mlp_bias")),
        eps=text.number("rms_norm_eps", 1e-6),
        zero_centred_norm=hybrid,
        tied=is_tied(config),
        is_linear=is_linear,
        attention=_attention(text, family, hybrid),
        delta=_delta(text) if any(is_linear) else None,
        pad_token=_pad_token(text),
    )


def _pad_token(text: _Fields) -> int | None:
    """A negative id counts from the end, as in torch's Embedding."""
    vocabulary = text.whole("vocab_size")
    token = text.get("pad_token_id")
    return token % vocabulary if type(token) is int and -vocabulary <= token < vocabulary else None


def _layer_kinds(text: _Fields, hybrid: bool) -> tuple[bool, ...]:
    depth = text.whole("num_hidden_layers", most=MAX_LAYERS)
    kinds = text.get("layer_types")
    if kinds is None:
        interval = text.whole("full_attention_interval", 4) if hybrid else 1
        return tuple((layer + 1) % interval != 0 for layer in range(depth))
    allowed = ["full_attention", "linear_attention"] if hybrid else ["full_attention"]
    if not isinstance(kinds, list) or len(kinds) != depth or any(kind not in allowed for kind in kinds):
        raise text.refuse("layer_types", f"{depth} entries, each {' or '.join(allowed)}")
    return tuple(kind == "linear_attention" for kind in kinds)


def _attention(text: _Fields, family: str, hybrid: bool) -> AttentionShape:
    heads = text.whole("num_attention_heads")
    kv_heads = text.whole("num_key_value_heads", heads)
    if heads % kv_heads:
        raise text.refuse("num_key_value_heads", f"a divisor of {heads}")
    usual = 256 if hybrid else 128 if family == "qwen3" else text.whole("hidden_size") // heads
    head_size = text.whole("head_dim", usual, MAX_HEAD_SIZE)
    bias = family != "qwen2" and bool(text.get("attention_bias"))
    frequencies = _frequencies(text, head_size, hybrid)
    qk_norm = hybrid or family == "qwen3"
    return AttentionShape(heads, kv_heads, head_size, frequencies, hybrid, qk_norm, bias or family == "qwen2", bias)


def _frequencies(text: _Fields, head_size: int, hybrid: bool) -> tuple[float, ...]:
    """Multimodal rotary sections need no handling: for text, all three position axes are equal."""
    rope = text.inner("rope_scaling" if text.get("rope_scaling") else "rope_parameters")
    theta = rope.number("rope_theta", text.number("rope_theta", 1e4))
    share = rope.number("partial_rotary_factor", text.number("partial_rotary_factor", 0.25 if hybrid else 1.0))
    rotated = int(head_size * share)
    if rotated > head_size or rotated % 2 or (share != 1 and not hybrid):
        raise text.refuse("partial_rotary_factor", "an even part of each head, and all of it outside Qwen3.5")
    plain = [theta ** (-index / rotated) for index in range(0, rotated, 2)]
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return tuple(plain)
    if kind == "linear":
        return tuple(frequency / rope.number("factor") for frequency in plain)
    if kind == "llama3":
        return tuple(_llama3_frequency(frequency, rope) for frequency in plain)
    raise rope.refuse("rope_type", "default, linear or llama3")


def _llama3_frequency(frequency: float, rope: _Fields) -> float:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.refuse("high_freq_factor", "more than low_freq_factor")
    turns = rope.number("original_max_position_embeddings") * frequency / (2 * math.pi)
    unscaled = min(max((turns - low) / (high - low), 0.0), 1.0)
    return frequency * (unscaled + (1 - unscaled) / rope.number("factor"))


def _delta(text: _Fields) -> DeltaShape:
    keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    shape = DeltaShape(*(text.whole(f"linear_{key}") for key in keys))
    if shape.value_heads % shape.key_heads:
        raise text.refuse("linear_num_value_heads", f"a multiple of {shape.key_heads}")
    return shape
