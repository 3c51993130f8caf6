"""FP8 attention and its KV cache format, beyond the checks that test_kernels.py gives every op."""

import logging

import pytest
import torch

from optica.errors import KernelError
from optica.ops import autotune, launch, sdpa
from optica.ops import fp8_attention as fp8_attention_module
from optica.ops.backend import use_backend
from optica.ops.checks import check_kernel, compare
from optica.ops.flash_attention import launch_flash_attention
from optica.ops.fp8_attention import BFLOAT16_VARIANT, fp8_attention
from optica.ops.op import make_sample_inputs
from optica.ops.quantized_kv import QuantizedKV, launch_dequantize_kv, quantize_kv
from optica.ops.sample_inputs import STEP_480P, OpShape
from optica.profiling.cost_counter import count_call_costs
from tests.utils.common import compute_relative_error

# Two blocks of scales, of which the second is incomplete and is not a multiple of 16 tokens.
TWO_BLOCK_SHAPE = OpShape(grid=(9, 17), num_heads=1, head_dim=32)


def skip_without(capability, device):
    if reason := launch.get_unavailable_reason(device, capability):
        pytest.skip(reason)


@pytest.fixture
def fp8_device(device):
    skip_without(launch.ADA, device)
    return device


def quantize_on_reference(k, v, num_heads=1):
    return quantize_kv.reference(
        k, v, QuantizedKV.allocate_empty(k.shape, num_heads, k.dtype, k.device)
    )


def run_exact_attention(q, k, v, num_heads=1):
    heads = (x.double().reshape(len(x), -1, num_heads, x.shape[3] // num_heads) for x in (q, k, v))
    return sdpa.run_sdpa(*heads).reshape(q.shape)


def view_bytes(kv):
    return [tensor.contiguous().view(torch.uint8) for tensor in kv]


def test_float64_reference_equals_sdpa(monkeypatch):
    monkeypatch.setattr(fp8_attention_module, "_MAX_REFERENCE_LOGITS", 10**5)
    q, k, v = torch.randn(3, 2, 2, 153, 64, dtype=torch.float64)
    actual = fp8_attention(q[:, :1], quantize_on_reference(k, v, num_heads=2))
    assert compute_relative_error(actual, run_exact_attention(q[:, :1], k, v, num_heads=2)) < 1e-12


@pytest.mark.parametrize("magnitude", [1e-6, 1, 1e6])
def test_reference_has_fp8_error_at_any_magnitude(magnitude):
    """Each of the four roundings to three mantissa bits has an RMS error of 2.7%."""
    q, k, v = torch.randn(3, 1, 2, 153, 112)
    q, k, v = q / magnitude, k * magnitude, v * magnitude
    actual = fp8_attention(q, quantize_on_reference(k, v))
    assert 0.049 < compute_relative_error(actual, run_exact_attention(q, k, v)) < 0.057


def test_quantize_kernel_equals_reference_and_writes_only_its_positions(fp8_device):
    qkv = torch.randn(2, 2, 153, 3, 96, device=fp8_device).bfloat16()
    qkv[:, 1, :128] = 0
    _, k, v = qkv.unbind(3)  # strided, as from one GEMM
    cache = QuantizedKV.allocate_empty((2, 4, 153, 96), 2, k.dtype, fp8_device)
    for tensor in cache:
        tensor.fill_(torch.nan)
    actual = quantize_kv(k, v, cache.narrow_positions(1, 2))
    expected = quantize_on_reference(k, v, num_heads=2)
    assert all(map(torch.equal, view_bytes(actual), view_bytes(expected)))
    assert all(tensor.float()[:, [0, 3]].isnan().all() for tensor in cache)
    for kernel_result, exact in zip(launch_dequantize_kv(actual), actual.dequantize(), strict=True):
        assert torch.equal(kernel_result.float(), exact)


def test_kernel_rejects_misaligned_cache(fp8_device):
    q, kv = make_sample_inputs(fp8_attention, OpShape(), fp8_device)
    shifted_keys = kv.keys.new_empty(kv.keys.numel() + 1)[1:].view(kv.keys.shape)
    with pytest.raises(KernelError, match="FP8 keys whose rows are 16-byte aligned"):
        fp8_attention.kernel(q, kv._replace(keys=shifted_keys))


@pytest.mark.parametrize("variant", fp8_attention.variants)
def test_each_query_selects_its_value_exactly(variant, fp8_device):
    """With one-hot weights nothing rounds, so any misplaced token or scale changes the result."""
    if variant != fp8_attention.variants[0]:
        skip_without(launch.HOPPER, fp8_device)
    k, v = torch.randn(2, 1, 2, 153, 64, device=fp8_device).bfloat16()
    k = k.sign()
    v[:, 0, 128:] *= 2**-10
    v[:, 1, :128] *= 2**6
    kv = quantize_on_reference(k, v)
    selected = torch.randperm(2 * 153)[:153]
    q = 64 * k.flatten(1, 2)[:, None, selected]
    with autotune.force_variant(variant):
        actual = fp8_attention.kernel(q, kv)
    expected = kv.dequantize()[1].flatten(1, 2)[:, None, selected]
    assert torch.equal(actual.float(), expected)


@pytest.mark.parametrize("token_count, head_dim", [(64, 128), (65, 16), (127, 48)])
def test_equal_negative_logits_average_the_values(token_count, head_dim, fp8_device):
    """An unmasked padding key would have a logit of zero, and take all of the weight."""
    v = torch.randn(1, 3, token_count, head_dim, device=fp8_device).bfloat16() + 1
    k = torch.ones_like(v)
    kv = quantize_on_reference(k, v)
    actual = fp8_attention.kernel(-8 * k[:, :1], kv)
    expected = kv.dequantize()[1].mean((1, 2), keepdim=True).expand_as(actual)
    torch.testing.assert_close(actual.float(), expected, rtol=2**-7, atol=0)  # one bf16 ulp


def test_kernel_applies_each_key_scale(fp8_device):
    q, kv = make_sample_inputs(fp8_attention, TWO_BLOCK_SHAPE, fp8_device)
    kv.scales[:, 0, :, 0, 0] /= 8
    kv.scales[:, 1, :, 1, 0] *= 2
    check_kernel(fp8_attention, (q, kv))


@pytest.mark.gpu
def test_long_sum_keeps_small_terms(fp8_device):
    """Accumulated on the tensor cores, the terms after the first few thousand would be dropped."""
    v = torch.full((1, 64, 1560, 112), 1.875, device=fp8_device, dtype=torch.bfloat16)
    kv = quantize_on_reference(torch.zeros_like(v), v)
    assert torch.equal(fp8_attention(v[:, :1], kv), v[:, :1])


@pytest.mark.parametrize(
    "dequantized_milliseconds, bfloat16_cache_milliseconds, expected_variant, expects_warning",
    [
        (0.9, 0.8, BFLOAT16_VARIANT, True),
        (1.1, 0.9, fp8_attention.variants[0], True),
        (1.2, 1.1, fp8_attention.variants[0], False),
    ],
)
def test_autotuning_warns_only_if_bfloat16_is_faster(
    dequantized_milliseconds,
    bfloat16_cache_milliseconds,
    expected_variant,
    expects_warning,
    fp8_device,
    monkeypatch,
    tmp_path,
    caplog,
):
    """Every tile takes 1 ms."""

    def measure_milliseconds(function, device):
        is_tile = getattr(function, "func", None) is launch_flash_attention
        return 1 if is_tile else next(bfloat16_milliseconds)

    bfloat16_milliseconds = iter([dequantized_milliseconds, bfloat16_cache_milliseconds])
    monkeypatch.setenv("OPTICA_CACHE", str(tmp_path))
    monkeypatch.setattr(autotune, "_tuned_variants", {})
    monkeypatch.setattr(autotune, "_can_time", lambda device: True)
    monkeypatch.setattr(autotune, "_get_gpu_name_and_versions", lambda device: "H100")
    monkeypatch.setattr(autotune, "_measure_milliseconds", measure_milliseconds)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)
    monkeypatch.setattr(fp8_attention_module, "compute_attention", sdpa.run_sdpa)
    fp8_attention_module._warn_once_of_slowdown.cache_clear()

    args = make_sample_inputs(fp8_attention, OpShape(num_heads=1), fp8_device)
    with use_backend("auto"), caplog.at_level(logging.WARNING):
        check_kernel(fp8_attention, args)
    assert next(iter(autotune._tuned_variants.values())) == expected_variant
    assert "incorrect" not in caplog.text
    assert ("slower than fp8_attention=False" in caplog.text) == expects_warning


def test_cost_counter_counts_one_fp8_launch():
    q, kv = make_sample_inputs(fp8_attention, STEP_480P, "meta")
    [kernel_launch] = count_call_costs(lambda: fp8_attention(q, kv)).launches
    assert kernel_launch.fp8
    assert kernel_launch.flops == 4 * 2 * 6240 * 12480 * 2240
    assert kernel_launch.bytes == 2 * q.nbytes + sum(tensor.nbytes for tensor in kv)


@pytest.mark.parametrize("query_count, key_count, head_dim", [(130, 300, 112), (5, 128, 32)])
def test_bfloat16_kernel_matches_sdpa(query_count, key_count, head_dim, device):
    skip_without(launch.HOPPER, device)
    q = torch.randn(2, query_count, 2, head_dim, device=device).bfloat16()
    cache = torch.randn(2, 2, key_count + 2, 2, head_dim, device=device).bfloat16()
    cache[:, :, [0, -1]] = torch.nan
    k, v = cache[:, :, 1:-1]
    exact = sdpa.run_sdpa(q.double(), k.double(), v.double())
    compare(sdpa.run_triton_attention(q, k, v), sdpa.run_sdpa(q, k, v), exact)


@pytest.mark.parametrize(
    "token_count, head_dim, requires_grad, expected",
    [
        (4096, 112, False, True),
        (4096, 112, True, False),
        (4095, 112, False, False),
        (4096, 72, False, False),
    ],
)
def test_bfloat16_kernel_is_a_candidate_only_where_supported(
    token_count, head_dim, requires_grad, expected
):
    q = torch.empty(1, token_count, 2, head_dim, dtype=torch.bfloat16, device="meta")
    q.requires_grad_(requires_grad)
    kernel_launches = []
    with (
        autotune.force_variant("Triton"),
        launch.observe_meta_launches(lambda *args: kernel_launches.append(args)),
    ):
        sdpa.compute_attention(q, q, q)
    assert bool(kernel_launches) == expected
