"""Autotuning, on a CPU with a fake timer."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from optica.errors import KernelError
from optica.ops import autotune, launch, sdpa
from optica.ops.backend import use_backend
from optica.ops.checks import check_kernel
from optica.ops.op import make_sample_inputs
from optica.ops.sample_inputs import OpShape
from optica.ops.temporal_conv import temporal_conv
from optica.ops.text_attention import text_attention
from tests.utils.common import compute_relative_error

CPU = torch.device("cpu")


@pytest.fixture
def fake_gpu(monkeypatch, tmp_path):
    """Enable autotuning, with a timer by which each variant is faster than the previous one."""
    gpu = SimpleNamespace(name="H100", timing_count=0, cache_directory=tmp_path / "cache")

    def measure_milliseconds(function, device):
        gpu.timing_count += 1
        return 1 / gpu.timing_count

    monkeypatch.setenv("OPTICA_CACHE", str(gpu.cache_directory))
    monkeypatch.setattr(autotune, "_tuned_variants", {})
    monkeypatch.setattr(autotune, "_can_time", lambda device: True)
    monkeypatch.setattr(autotune, "_get_gpu_name_and_versions", lambda device: gpu.name)
    monkeypatch.setattr(autotune, "_measure_milliseconds", measure_milliseconds)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)
    monkeypatch.setattr(sdpa, "import_flash_attn", sdpa.import_flash_attn.__wrapped__)
    return gpu


def choose_variant(**extra_variants):
    variants = {"a": lambda: torch.ones(9), "b": lambda: torch.ones(9)} | extra_variants
    return autotune.choose_variant("problem", variants, CPU)


def simulate_new_process():
    autotune._tuned_variants.clear()


def run_in_thread(function):
    with ThreadPoolExecutor(max_workers=1) as executor:
        return executor.submit(function).result()


def test_variants_are_timed_once_per_gpu_model(fake_gpu):
    assert choose_variant() == "b"
    assert choose_variant() == "b"
    assert fake_gpu.timing_count == 2

    simulate_new_process()
    assert choose_variant() == "b"
    assert fake_gpu.timing_count == 2

    simulate_new_process()
    fake_gpu.name = "H20"
    assert choose_variant() == "b"
    assert fake_gpu.timing_count == 4


def test_sticky_cuda_error_names_its_variant(fake_gpu, monkeypatch):
    def raise_cuda_error(*_):
        raise RuntimeError("illegal memory access")

    variants = {"a": lambda: torch.ones(9), "faulty": raise_cuda_error}
    gpu = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "synchronize", raise_cuda_error)
    with pytest.raises(KernelError, match=r"variant faulty .* illegal memory access"):
        autotune.choose_variant("problem", variants, gpu)

    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    assert autotune.choose_variant("problem", variants, gpu) == "a"


@pytest.mark.parametrize("content", ["", "[1]", '{"choice": "unknown"}'])
def test_corrupt_cache_file_is_replaced(fake_gpu, content):
    choose_variant()
    [cache_file] = fake_gpu.cache_directory.iterdir()
    cache_file.write_text(content)
    simulate_new_process()
    assert choose_variant() == "b"
    assert json.loads(cache_file.read_text())["choice"] == "b"


def test_unwritable_cache_is_ignored(fake_gpu):
    fake_gpu.cache_directory.write_text("a file")
    assert choose_variant() == "b"


@pytest.mark.parametrize(
    "variant",
    [lambda: torch.zeros(9), lambda: torch.full((9,), torch.nan), lambda: 1 / 0],
    ids=["incorrect", "nan", "exception"],
)
def test_faulty_variant_is_excluded(fake_gpu, variant):
    assert choose_variant(c=variant) == "b"


def test_choice_on_non_finite_inputs_is_not_cached(fake_gpu):
    assert choose_variant(a=lambda: torch.full((9,), torch.nan)) == "a"
    assert choose_variant() == "b"


def test_deterministic_algorithms_select_first_variant(fake_gpu, monkeypatch):
    choose_variant()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert choose_variant() == "a"


def test_forced_variant_does_not_affect_running_thread(fake_gpu):
    with ThreadPoolExecutor(max_workers=1) as executor:
        assert executor.submit(choose_variant).result() == "b"
        with autotune.force_variant("a"):
            assert choose_variant() == "a"
            assert executor.submit(choose_variant).result() == "b"


def test_forced_variant_applies_to_backward_on_another_thread(monkeypatch):
    block_channels = []

    def record_launch(*args, BLOCK_CHANNELS, **constants):
        block_channels.append(BLOCK_CHANNELS)

    monkeypatch.setattr(launch, "launch_triton", record_launch)
    x, *rest = make_sample_inputs(temporal_conv, OpShape(), training=True)
    with autotune.force_variant("128x256x64"):
        loss = temporal_conv.kernel(x.requires_grad_(), *rest).sum()
        run_in_thread(loss.backward)
    assert block_channels == [256, 256]


@pytest.mark.parametrize(
    "op, gradients, library",
    [(temporal_conv, True, "cuBLAS"), (text_attention, False, "SDPA")],
    ids=["cuBLAS", "SDPA"],
)
def test_library_variant_matches_reference(op, gradients, library, fake_gpu, device):
    args = make_sample_inputs(op, OpShape(text_length=128), device, training=gradients)
    with use_backend("auto"):
        check_kernel(op, args, gradients=gradients)
    assert set(autotune._tuned_variants.values()) == {library}


def test_flash_attn_is_autotuned_under_activation_checkpointing(fake_gpu, monkeypatch):
    call_shapes = []

    def flash_attn_func(q, k, v):
        call_shapes.append(q.shape)
        return sdpa.run_sdpa(q, k, v)

    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_func=flash_attn_func))
    q, k, v = (x.requires_grad_() for x in torch.randn(3, 1, 9, 2, 32).bfloat16())
    with use_backend("kernels"):
        checkpoint(sdpa.compute_attention, q, k, v, use_reentrant=False).sum().backward()
    assert len(call_shapes) == 3  # the autotuner's check, the forward pass and its recomputation
    [expected] = torch.autograd.grad(sdpa.run_sdpa(q, k, v).sum(), v)
    assert compute_relative_error(v.grad, expected) == 0


def test_broken_flash_attn_is_reported_and_excluded(fake_gpu, tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn", raising=False)
    assert sdpa.import_flash_attn()["flash_attn"] == "does not import: undefined symbol"
    assert "flash_attn" not in sdpa.get_attention_variants(is_short=True)


@pytest.mark.parametrize(
    "query_count, key_count, expected",
    [(6240, 31200, True), (6240, 300, False), (252, 5040, False)],
)
def test_cudnn_is_enabled_only_for_long_sequences(query_count, key_count, expected, monkeypatch):
    cudnn_states = []

    def record_cudnn_state(query, key, value, attn_mask):
        cudnn_states.append(torch.backends.cuda.cudnn_sdp_enabled())
        return query

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_cudnn_state)
    q = torch.empty(1, query_count, 2, 16, device="meta")
    k = torch.empty(1, key_count, 2, 16, device="meta")
    sdpa.compute_attention(q, k, k)
    assert cudnn_states == [expected]
    assert torch.backends.cuda.cudnn_sdp_enabled()
