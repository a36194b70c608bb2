"""Which tensors an architecture has, and the proof that a checkpoint holds exactly those."""

from dataclasses import dataclass

from replay.checkpoints.checkpoint import Checkpoint
from replay.checkpoints.tensors import StoredTensor
from replay.errors import InputError
from replay.models.config import Architecture, read_architecture
from replay.wording import brief, join_truncated

VISION_PREFIX = "model.visual."
MULTIMODAL_PREFIX = "model.language_model."

Shapes = dict[str, tuple[int, ...]]


def model_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """Everything but the vision tower, which text never reaches."""
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith(VISION_PREFIX)}
    for tensor in tensors.values():
        if tensor.dtype != "BF16":
            raise InputError(f"{tensor.path}: {brief(tensor.name)} is {tensor.dtype}; the step needs BF16 weights")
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

    @property
    def embedding(self) -> str:
        return f"{self.prefix}embed_tokens.weight"

    @property
    def final_norm(self) -> str:
        return f"{self.prefix}norm.weight"

    @property
    def output(self) -> str:
        return self.embedding if self.architecture.tied else "lm_head.weight"

    def layer_prefix(self, layer: int) -> str:
        return f"{self.prefix}layers.{layer}."

    def shapes(self) -> Shapes:
        model = self.architecture
        shapes: Shapes = {self.embedding: (model.vocabulary, model.hidden)}
        for layer in range(len(model.is_linear)):
            shapes |= {self.layer_prefix(layer) + name: shape for name, shape in layer_shapes(model, layer).items()}
        return shapes | {self.final_norm: (model.hidden,), self.output: (model.vocabulary, model.hidden)}


def read_layout(checkpoint: Checkpoint) -> Layout:
    architecture = read_architecture(checkpoint.json("config.json"), str(checkpoint.folder / "config.json"))
    tensors = model_tensors(checkpoint)
    multimodal = any(name.startswith(MULTIMODAL_PREFIX) for name in tensors)
    layout = Layout(architecture, MULTIMODAL_PREFIX if multimodal else "model.")
    shapes = layout.shapes()
    remedy = "give a checkpoint that matches its config.json"
    if missing := [name for name in shapes if name not in tensors]:
        raise InputError(f"{checkpoint.folder}: missing tensor {join_truncated(missing, 3)}; {remedy}")
    for name, tensor in (tensors if multimodal else checkpoint.tensors).items():
        if name not in shapes:
            raise InputError(f"{tensor.path}: extra tensor {brief(name, 120)}, which no layer uses; {remedy}")
        if tensor.shape != shapes[name]:
            raise InputError(
                f"{tensor.path}: {name} has shape {list(tensor.shape)}, not {list(shapes[name])}; {remedy}"
            )
    return layout
