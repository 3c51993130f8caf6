"""The KV cache's size. tests/generation/test_window.py covers its contents."""

from dataclasses import replace

import pytest
import torch

from optica.model.kv_cache import KVCache, compute_kv_cache_bytes
from optica.ops.nested import list_tensors
from tests.utils.common import SMALL_CONFIG


@pytest.mark.parametrize(
    "config_changes",
    [
        {},
        {"softmax_layers": (0, 1)},
        {"softmax_layers": ()},
        {"free_branch": False},
        {"chunk_size": None},
        {"chunk_size": 8},
    ],
)
@pytest.mark.parametrize("fp8", [False, True])
def test_computed_size_equals_allocated_size(config_changes, fp8):
    config = replace(SMALL_CONFIG, **config_changes)
    sizes = {"batch_size": 2, "position_count": 5, "token_count": 6}
    cache = KVCache(config, **sizes, like=torch.empty(0, dtype=torch.bfloat16), fp8=fp8)
    tensors = list_tensors([cache.layer_caches[i].attention for i in config.softmax_layers])
    computed_bytes = compute_kv_cache_bytes(config, **sizes, dtype=torch.bfloat16, fp8=fp8)
    assert computed_bytes == sum(tensor.nbytes for tensor in tensors)


def test_fp8_halves_the_size_at_480p():
    config = replace(SMALL_CONFIG, num_attention_heads=20, attention_head_dim=112)
    sizes = {"batch_size": 2, "position_count": 20, "token_count": 1560, "dtype": torch.bfloat16}
    fp8_bytes = compute_kv_cache_bytes(config, **sizes, fp8=True)
    assert 0.5 < fp8_bytes / compute_kv_cache_bytes(config, **sizes) < 0.502
