"""Small random checkpoints of each architecture, as transformers saves them."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

FAMILIES = ("qwen3_5", "qwen3_5_text", "llama", "qwen2", "qwen3")
SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
VOCABULARY = 272


def byte_tokenizer() -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    return tokenizer


def _build(family: str, tied: bool, overrides: dict[str, Any]) -> Any:
    import transformers

    text: dict[str, Any] = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "tie_word_embeddings": tied,
    }
    if family.startswith("qwen3_5"):
        text |= {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 8,
            "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [1, 1, 0]},
        }
    text |= overrides
    if family != "qwen3_5":
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **text))
    vision = {
        "depth": 1,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_heads": 2,
        "patch_size": 2,
        "num_position_embeddings": 4,
        "out_hidden_size": text["hidden_size"],
    }
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, tie_word_embeddings=tied)
    return transformers.Qwen3_5ForConditionalGeneration(config)


def make_checkpoint(
    folder: Path, family: str, seed: int = 0, *, tied: bool = False, drift: float = 0.0, **overrides: Any
) -> Path:
    """`drift` moves every weight by that share of noise, which makes a KL reference for the same seed."""
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(seed)
    model = _build(family, tied, overrides)
    with torch.no_grad():
        # Norms and biases start at 0 or 1 and decays near total, which would hide a wrong use of any of them.
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-4, 1)
            elif parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            elif "conv1d" in name:
                parameter.normal_(std=0.4)
        for parameter in model.parameters():
            parameter.mul_(1 + drift * torch.randn_like(parameter))
    tokenizer = byte_tokenizer()
    model.generation_config.eos_token_id = [tokenizer.token_to_id(SPECIAL_TOKENS[i]) for i in (2, 0)]
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size=max(2**17, model.num_parameters()))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _widened_linear(module: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    """What a bf16 kernel computes, summing in fp32, at nine times its speed on a processor without bf16."""
    bias = None if module.bias is None else module.bias.float()
    return torch.nn.functional.linear(x.float(), module.weight.float(), bias).bfloat16()


def load_with_transformers(folder: Path, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    """The model, and its trained parameters under their names in the checkpoint."""
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    multimodal = transformers.AutoConfig.from_pretrained(folder).model_type == "qwen3_5"
    loader = transformers.Qwen3_5ForConditionalGeneration if multimodal else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(folder, dtype=dtype).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and dtype == torch.bfloat16:
            module.forward = partial(_widened_linear, module)  # type: ignore[method-assign]
    return model, _trained_parameters(model, folder)


def _trained_parameters(model: Any, folder: Path) -> dict[str, Any]:
    """Whatever a backward pass from text can reach, which is all but the vision tower."""
    stored: set[str] = set()
    for shard in folder.glob("*.safetensors"):
        with safe_open(shard, "pt") as file:
            stored.update(file.keys())
    trained = {}
    for name, parameter in model.named_parameters():
        if not name.startswith("model.visual."):
            # transformers saves a Qwen3.5 text model under the names that it has in the multimodal one.
            trained[name if name in stored else name.replace("model.", "model.language_model.", 1)] = parameter
    return trained
