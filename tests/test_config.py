"""config.json, read as transformers reads it."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

from replay.checkpoints.folders import open_folder
from replay.errors import InputError
from replay.models.config import read_architecture
from replay.models.layout import OUTPUT, model_tensors
from replay.progress import Progress
from replay.store.files import write_json

SMALL = {
    "model_type": "qwen2",
    "vocab_size": 8,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"vocab_size": None}, "vocab_size is None; this release needs a whole number"),
        ({"hidden_size": True}, "hidden_size is True; this release needs a whole number"),
        ({"num_key_value_heads": 0}, "num_key_value_heads is 0; this release needs a whole number"),
        ({"num_hidden_layers": 10**400}, "num_hidden_layers is 1000.*from 1 to 4096"),
        ({"rms_norm_eps": "1e-6"}, "rms_norm_eps is '1e-6'; this release needs a positive number"),
        ({"rope_theta": 10**400}, "rope_theta is 1000.*a positive number"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'; this release needs 'silu'"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_scaling.type is 'yarn'; this release needs default, linear"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing; this release needs a positive"),
        ({"rope_parameters": [1]}, "rope_parameters is not an object"),
        ({"model_type": "qwen3_5", "text_config": SMALL}, "text_config.linear_num_key_heads is missing"),
    ],
)
def test_a_refusal_names_the_file_the_field_and_the_need(changes, words):
    with pytest.raises(InputError, match=f"^config.json: {words}"):
        read_architecture(SMALL | changes, "config.json")


@pytest.mark.parametrize(
    "window",
    [
        {},
        {"max_window_layers": 2},
        {"max_window_layers": 1},
        {"max_window_layers": 0, "sliding_window": None},
        {"max_window_layers": 0, "layer_types": ["full_attention"] * 2},
        {"layer_types": ["full_attention", "sliding_attention"]},
    ],
)
def test_a_sliding_window_is_refused_only_if_a_layer_slides(window):
    config = SMALL | {"use_sliding_window": True} | window
    if "sliding_attention" in transformers.AutoConfig.for_model(**config).layer_types:
        with pytest.raises(InputError, match="sliding"):
            read_architecture(config, "config.json")
    else:
        assert read_architecture(config, "config.json") == read_architecture(SMALL, "config.json")


@pytest.mark.parametrize(
    "config", [{"text_config": {"tie_word_embeddings": True}}, {"tie_word_embeddings": True, "text_config": {}}]
)
def test_only_the_top_level_ties_two_stored_matrices(tmp_path, config):
    write_json(tmp_path / "config.json", config)
    names = ("model.language_model.embed_tokens.weight", OUTPUT)
    save_file({name: torch.ones(2, 2) for name in names}, tmp_path / "model.safetensors")
    is_tied = OUTPUT not in model_tensors(open_folder(tmp_path, Progress()))
    assert is_tied == transformers.Qwen3_5Config(**config).tie_word_embeddings
