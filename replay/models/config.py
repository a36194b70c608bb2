"""config.json read into the few numbers that our layers need. A setting that we do not implement is refused."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from replay.models.fields import Section

FAMILIES = ("qwen3_5", "qwen3_5_text", "llama", "qwen2", "qwen3")
MAX_LAYERS = 4096
MAX_HEAD_SIZE = 2**16

Whole = Annotated[int, Meta(ge=1, le=2**31, description=f"a whole number from 1 to {2**31}")]
Depth = Annotated[int, Meta(ge=1, le=MAX_LAYERS, description=f"a whole number from 1 to {MAX_LAYERS}")]
HeadSize = Annotated[int, Meta(ge=1, le=MAX_HEAD_SIZE, description=f"a whole number from 1 to {MAX_HEAD_SIZE}")]
Positive = Annotated[float, Meta(gt=0, lt=1e30, description="a positive number")]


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


class _Text(Struct):
    """The language model's settings. A default of 0 stands for one that depends on the rest."""

    vocab_size: Whole
    hidden_size: Whole
    intermediate_size: Whole
    num_hidden_layers: Depth
    num_attention_heads: Whole
    num_key_value_heads: Whole = 0
    head_dim: HeadSize = 0
    hidden_act: Annotated[Literal["silu"], Meta(description="'silu'")] = "silu"
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 1e4
    partial_rotary_factor: Positive = 0
    layer_types: Any = None
    attn_output_gate: Any = None
    attention_bias: Any = False
    mlp_bias: Any = False
    pad_token_id: Any = None


class _Hybrid(Struct):
    full_attention_interval: Whole = 4


class _Window(Struct):
    max_window_layers: Annotated[int, Meta(description="a whole number")] = 28


class _Delta(Struct):
    linear_num_key_heads: Whole
    linear_num_value_heads: Whole
    linear_key_head_dim: Whole
    linear_value_head_dim: Whole
    linear_conv_kernel_dim: Whole


class _Rope(Struct):
    rope_theta: Positive = 0
    partial_rotary_factor: Positive = 0


class _LinearRope(Struct):
    factor: Positive


class _Llama3Rope(Struct):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Positive


def is_tied(config: Mapping[str, Any]) -> bool:
    """Whether the output matrix is the embedding. transformers asks the top level only."""
    return bool(config.get("tie_word_embeddings"))


def may_be_tied(config: Mapping[str, Any]) -> bool:
    """Whether one stored matrix can serve as both. Loaded as a text model, a checkpoint is tied by its text_config."""
    text = config.get("text_config")
    if config.get("tie_word_embeddings") is None and isinstance(text, dict):
        return is_tied(text)
    return is_tied(config)


def read_architecture(config: dict[str, Any], file: str) -> Architecture:
    """Raises InputError, naming the field, for a model that our layers do not implement."""
    top = Section(config, file)
    family = top.get("model_type")
    if family not in FAMILIES:
        raise top.refuse("model_type", "one of the architectures " + ", ".join(FAMILIES))
    section = top.inner("text_config") if family == "qwen3_5" else top
    text = section.read(_Text)
    hybrid = family.startswith("qwen3_5")
    if text.attn_output_gate not in (None, hybrid):
        raise section.refuse("attn_output_gate", repr(hybrid))
    if family in ("qwen2", "qwen3"):
        _refuse_sliding(section, text)
    is_linear = _layer_kinds(section, text, hybrid)
    return Architecture(
        vocabulary=text.vocab_size,
        hidden=text.hidden_size,
        mlp=text.intermediate_size,
        mlp_bias=family == "llama" and bool(text.mlp_bias),
        eps=text.rms_norm_eps,
        zero_centred_norm=hybrid,
        tied=may_be_tied(config),
        is_linear=is_linear,
        attention=_attention(section, text, family, hybrid),
        delta=_delta(section) if any(is_linear) else None,
        pad_token=_pad_token(text),
    )


def _pad_token(text: _Text) -> int | None:
    """A negative id counts from the end, as in torch's Embedding."""
    token = text.pad_token_id
    return token % text.vocab_size if type(token) is int and -text.vocab_size <= token < text.vocab_size else None


def _refuse_sliding(section: Section, text: _Text) -> None:
    """Only the layers from max_window_layers on slide, and none if the window is null or layer_types decides."""
    has_window = section.get("use_sliding_window") and section.values.get("sliding_window", True) is not None
    if has_window and text.layer_types is None and section.read(_Window).max_window_layers < text.num_hidden_layers:
        raise section.refuse("use_sliding_window", "False, or no layer that slides")


def _layer_kinds(section: Section, text: _Text, hybrid: bool) -> tuple[bool, ...]:
    depth = text.num_hidden_layers
    kinds = text.layer_types
    if kinds is None:
        interval = section.read(_Hybrid).full_attention_interval if hybrid else 1
        return tuple((layer + 1) % interval != 0 for layer in range(depth))
    allowed = ["full_attention", "linear_attention"] if hybrid else ["full_attention"]
    if not isinstance(kinds, list) or len(kinds) != depth or any(kind not in allowed for kind in kinds):
        raise section.refuse("layer_types", f"{depth} entries, each {' or '.join(allowed)}")
    return tuple(kind == "linear_attention" for kind in kinds)


def _attention(section: Section, text: _Text, family: str, hybrid: bool) -> AttentionShape:
    heads = text.num_attention_heads
    kv_heads = text.num_key_value_heads or heads
    if heads % kv_heads:
        raise section.refuse("num_key_value_heads", f"a divisor of {heads}")
    usual = 256 if hybrid else 128 if family == "qwen3" else text.hidden_size // heads
    head_size = text.head_dim or usual
    if not 0 < head_size <= MAX_HEAD_SIZE:
        raise section.refuse("head_dim", f"a whole number from 1 to {MAX_HEAD_SIZE}")
    bias = family != "qwen2" and bool(text.attention_bias)
    return AttentionShape(
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        frequencies=_frequencies(section, text, head_size, hybrid),
        gated=hybrid,
        qk_norm=hybrid or family == "qwen3",
        qkv_bias=bias or family == "qwen2",
        out_bias=bias,
    )


def _frequencies(section: Section, text: _Text, head_size: int, hybrid: bool) -> tuple[float, ...]:
    """Multimodal rotary sections need no handling: for text, all three position axes are equal."""
    scaling = section.inner("rope_scaling" if section.get("rope_scaling") else "rope_parameters")
    rope = scaling.read(_Rope)
    theta = rope.rope_theta or text.rope_theta
    share = rope.partial_rotary_factor or text.partial_rotary_factor or (0.25 if hybrid else 1.0)
    rotated = int(head_size * share)
    if rotated > head_size or rotated % 2 or (share != 1 and not hybrid):
        stated = scaling if rope.partial_rotary_factor else section
        raise stated.refuse("partial_rotary_factor", "an even part of each head, and all of it outside Qwen3.5")
    plain = [theta ** (-index / rotated) for index in range(0, rotated, 2)]
    key = "type" if scaling.get("rope_type") is None else "rope_type"
    kind = scaling.get(key)
    if kind in (None, "default"):
        return tuple(plain)
    if kind == "linear":
        factor = scaling.read(_LinearRope).factor
        return tuple(frequency / factor for frequency in plain)
    if kind != "llama3":
        raise scaling.refuse(key, "default, linear or llama3")
    llama3 = scaling.read(_Llama3Rope)
    if llama3.high_freq_factor <= llama3.low_freq_factor:
        raise scaling.refuse("high_freq_factor", "more than low_freq_factor")
    return tuple(_llama3_frequency(frequency, llama3) for frequency in plain)


def _llama3_frequency(frequency: float, rope: _Llama3Rope) -> float:
    turns = rope.original_max_position_embeddings * frequency / (2 * math.pi)
    between = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    unscaled = min(max(between, 0.0), 1.0)
    return frequency * (unscaled + (1 - unscaled) / rope.factor)


def _delta(section: Section) -> DeltaShape:
    stated = section.read(_Delta)
    if stated.linear_num_value_heads % stated.linear_num_key_heads:
        raise section.refuse("linear_num_value_heads", f"a multiple of {stated.linear_num_key_heads}")
    return DeltaShape(
        key_heads=stated.linear_num_key_heads,
        value_heads=stated.linear_num_value_heads,
        key_size=stated.linear_key_head_dim,
        value_size=stated.linear_value_head_dim,
        kernel=stated.linear_conv_kernel_dim,
    )
