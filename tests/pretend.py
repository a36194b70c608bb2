"""For tests that use the pretend GPU."""

import sys

import pytest

from benchmarks import synthetic
from replay.engine.synthetic import narrowed

TWO_MIXERS = narrowed(synthetic.NINE_B, 64, 2, 600) | {
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "head_dim": 32,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}


def untrained_site(site, lengths):
    head = synthetic.write_checkpoint(site, TWO_MIXERS)
    reference = synthetic.write_checkpoint(site, TWO_MIXERS, shards=2)
    synthetic.publish_untrained(site, head, reference, synthetic.tasks_of(lengths, TWO_MIXERS["vocab_size"]))
    return site


def clear_tensor_caches():
    """The layers cache masks and tables by device, and every pretend device is `cuda:0`."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("replay.models.", "replay.engine.")):
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()


@pytest.fixture(autouse=True)
def forgotten_tensors():
    yield
    clear_tensor_caches()
