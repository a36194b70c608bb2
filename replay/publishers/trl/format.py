"""The names that a record's writer and its reader share."""

import re

FORMAT = {"format": "grpo-replay-step", "version": 1}
INDEX = "step.json"
BATCH = "batch.safetensors"
WEIGHTS_BEFORE = "weights-before.safetensors"
WEIGHTS_AFTER = "weights-after.safetensors"
GRADIENT = "gradient.safetensors"
MOMENTS_BEFORE = "moments-before.safetensors"
MOMENTS_AFTER = "moments-after.safetensors"
REFERENCE_ADAPTER = "reference-adapter.safetensors"

BATCH_INPUTS = (
    "prompt_ids",
    "prompt_mask",
    "completion_ids",
    "completion_mask",
    "advantages",
    "num_items_in_batch",
    "old_per_token_logps",
    "ref_per_token_logps",
)
"""What TRL hands to `compute_loss`, under its own names."""
LOGPS = "per_token_logps"
SLOPES = "per_token_logps_grad"
LOSS = "loss"
UPDATE_COUNT = "step"
"""Beside each tensor's moments, as torch keeps it."""

_WRAPPERS = re.compile(r"^(?:module\.|base_model\.model\.)+|_orig_mod\.|base_layer\.|(?<=^model\.)language_model\.")


def plain_tensor_name(name: str) -> str:
    """A tensor's name in a text-only checkpoint, without what peft, DDP, torch.compile or a vision model add."""
    return _WRAPPERS.sub("", _WRAPPERS.sub("", name))
