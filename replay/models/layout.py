"""Which tensors an architecture has, and the proof that a checkpoint holds exactly those."""

from dataclasses import dataclass, replace

import numpy as np

from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.selection import CONFIG_FILE, loose_json
from replay.checkpoints.tensors import WEIGHT_TYPES, StoredTensor, Tensors, spans
from replay.errors import InputError
from replay.models.config import Architecture, is_tied, may_be_tied
from replay.wording import brief, join_truncated

MULTIMODAL_PREFIX = "model.language_model."
EMBEDDING = "embed_tokens.weight"
OUTPUT = "lm_head.weight"
VISION_PREFIX = "model.visual."

Shapes = dict[str, tuple[int, ...]]


def is_never_loaded(name: str) -> bool:
    """Stock files hold these, and transformers passes over them: the draft head, and old rotary tables."""
    return name.startswith("mtp.") or name.endswith("rotary_emb.inv_freq")


def is_unused(name: str) -> bool:
    """Whether a tensor plays no part in scoring text."""
    return is_never_loaded(name) or name.startswith(VISION_PREFIX)


def tied_matrix(checkpoint: Checkpoint) -> StoredTensor | None:
    """The matrix that is both embedding and output, if transformers ties them. It leaves two that differ untied."""
    if CONFIG_FILE not in checkpoint.files:
        return None
    config = loose_json(checkpoint.folder / CONFIG_FILE)
    tensors = checkpoint.tensors
    embedding = next(
        (tensor for name, tensor in tensors.items() if name.endswith(EMBEDDING) and not is_unused(name)), None
    )
    output = tensors.get(OUTPUT)
    if embedding is None or output is None:
        return (embedding or output) if may_be_tied(config) else None
    if not is_tied(config) or embedding.shape != output.shape:
        return None
    is_copy = all(np.array_equal(embedding.values(*span), output.values(*span)) for span in spans(output.size))
    return embedding if is_copy else None


def tied_original(checkpoint: Checkpoint) -> str | None:
    """The embedding's name, if the checkpoint is tied and yet stores the same values as its output matrix too."""
    matrix = tied_matrix(checkpoint) if OUTPUT in checkpoint.tensors else None
    return matrix.name if matrix and matrix.name != OUTPUT else None


def model_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """The weights that text reaches, each once."""
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not is_unused(name)}
    for tensor in tensors.values():
        if tensor.dtype not in WEIGHT_TYPES:
            raise InputError(f"{tensor.path}: {brief(tensor.name)} is {tensor.dtype}; give BF16, F16 or F32 weights")
    if tied_original(checkpoint):
        del tensors[OUTPUT]
    return tensors


def _linear(name: str, outputs: int, inputs: int, bias: bool = False) -> Shapes:
    return {f"{name}.weight": (outputs, inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def layer_shapes(model: Architecture, layer: int) -> Shapes:
    hidden, attention, delta = model.hidden, model.attention, model.delta
    shapes: Shapes = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    shapes |= _linear("mlp.gate_proj", model.mlp, hidden, model.mlp_bias)
    shapes |= _linear("mlp.up_proj", model.mlp, hidden, model.mlp_bias)
    shapes |= _linear("mlp.down_proj", hidden, model.mlp, model.mlp_bias)
    if delta and model.is_linear[layer]:
        widths = {"qkv": delta.channels, "z": delta.values, "b": delta.value_heads, "a": delta.value_heads}
        for part, width in widths.items():
            shapes |= _linear(f"linear_attn.in_proj_{part}", width, hidden)
        return shapes | {
            "linear_attn.conv1d.weight": (delta.channels, 1, delta.kernel),
            "linear_attn.A_log": (delta.value_heads,),
            "linear_attn.dt_bias": (delta.value_heads,),
            "linear_attn.norm.weight": (delta.value_size,),
            "linear_attn.out_proj.weight": (hidden, delta.values),
        }
    queries, keys = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
    shapes |= _linear("self_attn.q_proj", queries * (2 if attention.gated else 1), hidden, attention.qkv_bias)
    shapes |= _linear("self_attn.k_proj", keys, hidden, attention.qkv_bias)
    shapes |= _linear("self_attn.v_proj", keys, hidden, attention.qkv_bias)
    shapes |= _linear("self_attn.o_proj", hidden, queries, attention.out_bias)
    if attention.qk_norm:
        shapes |= {f"self_attn.{part}_norm.weight": (attention.head_size,) for part in "qk"}
    return shapes


@dataclass(frozen=True)
class Layout:
    architecture: Architecture
    prefix: str = "model."
    stores_only_output: bool = False
    """A tied matrix may be stored under either of its names."""

    @property
    def embedding(self) -> str:
        return OUTPUT if self.stores_only_output else self.prefix + EMBEDDING

    @property
    def final_norm(self) -> str:
        return f"{self.prefix}norm.weight"

    @property
    def output(self) -> str:
        return self.embedding if self.architecture.tied else OUTPUT

    def layer_prefix(self, layer: int) -> str:
        return f"{self.prefix}layers.{layer}."

    def shapes(self) -> Shapes:
        model = self.architecture
        shapes: Shapes = {self.embedding: (model.vocabulary, model.hidden)}
        for layer in range(len(model.is_linear)):
            shapes |= {self.layer_prefix(layer) + name: shape for name, shape in layer_shapes(model, layer).items()}
        return shapes | {self.final_norm: (model.hidden,), self.output: (model.vocabulary, model.hidden)}


def fit_layout(architecture: Architecture, tensors: Tensors, origin: str) -> Layout:
    """The layout of these weights. Raises InputError unless they are exactly the architecture's."""
    prefix = MULTIMODAL_PREFIX if any(name.startswith(MULTIMODAL_PREFIX) for name in tensors) else "model."
    has_embedding = prefix + EMBEDDING in tensors
    if has_embedding and OUTPUT in tensors:
        # transformers too leaves two matrices untied when they differ, whatever the config says.
        architecture = replace(architecture, tied=False)
    layout = Layout(
        architecture, prefix, stores_only_output=architecture.tied and not has_embedding and OUTPUT in tensors
    )
    shapes = layout.shapes()
    remedy = "give a checkpoint that matches its config.json"
    if missing := [name for name in shapes if name not in tensors]:
        raise InputError(f"{origin}: missing tensor {join_truncated(missing, 3)}; {remedy}")
    for name, tensor in tensors.items():
        if name not in shapes:
            raise InputError(f"{tensor.path}: extra tensor {brief(name, 120)}, which no layer uses; {remedy}")
        if tensor.shape != shapes[name]:
            raise InputError(
                f"{tensor.path}: {name} has shape {list(tensor.shape)}, not {list(shapes[name])}; {remedy}"
            )
    return layout
