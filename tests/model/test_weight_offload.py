"""Weight offloading. A model on the meta device stands in for one on a GPU."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from optica import OpticaPipeline
from optica.generation.denoiser import DenoiserPool
from optica.generation.events import iterate_chunk_latents
from optica.model import shared_constants
from optica.model.transformer import OpticaTransformer
from optica.model.weight_offload import (
    is_offloaded_weight,
    offload_block_weights,
    release_shared_constants,
)
from optica.ops.backend import use_backend
from optica.ops.nested import list_tensors
from tests.generation.helpers import NARROW_MLP_RATIO, generate_latents, start_rollout
from tests.utils.common import create_random_inputs, create_random_model

aten = torch.ops.aten
CROSS_DEVICE_OPS = (aten.copy_.default, aten._has_compatible_shallow_copy_type.default)
OFFLOADED_LAYERS = [
    "attn1.to_q",
    "attn1.to_k",
    "attn1.to_v",
    "attn1.to_out.0",
    "attn2.to_q",
    "ff.conv_inverted",
    "ff.conv_point",
    "ff.conv_temp",
]


class SingleDeviceMode(TorchDispatchMode):
    """Rejects an op that mixes host and meta tensors, as CUDA does, and records weight uploads."""

    def __init__(self, model):
        super().__init__()
        self.uploaded_names = set()
        self._names_by_address = {
            weight.data_ptr(): name for name, weight in model.named_parameters() if weight.is_cpu
        }

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = list_tensors([args, list(kwargs.values())])
        devices = {tensor.device.type for tensor in tensors if tensor.ndim}
        assert len(devices) <= 1 or func in CROSS_DEVICE_OPS, f"{func} mixes {devices}"
        output = func(*args, **kwargs)
        if "cpu" in devices and any(tensor.is_meta for tensor in list_tensors(output)):
            addresses = self._names_by_address.keys() & {tensor.data_ptr() for tensor in tensors}
            self.uploaded_names.update(self._names_by_address[address] for address in addresses)
        return output


def create_model(**config_changes):
    return create_random_model(**{"chunk_size": 1, "mlp_ratio": NARROW_MLP_RATIO} | config_changes)


def create_meta_model(**config_changes):
    config = create_model(attention_head_dim=32, **config_changes).config
    model = OpticaTransformer.create_on_meta(config).bfloat16()
    offload_block_weights(model)
    return model


@pytest.fixture
def model():
    model = create_model()
    offload_block_weights(model)
    return model


@pytest.fixture
def computed_constants(monkeypatch):
    """The list receives the arguments of each shared constant that is computed."""
    calls = []
    initialize = shared_constants.SharedConstant.__init__

    def initialize_with_spy(self, compute, arguments, device):
        def record_and_compute(*copies):
            calls.append((compute, arguments))
            return compute(*copies)

        initialize(self, record_and_compute, arguments, device)

    monkeypatch.setattr(shared_constants.SharedConstant, "__init__", initialize_with_spy)
    return calls


def list_host_weights(model):
    return {name for name, weight in model.named_parameters() if weight.is_cpu}


def generate_fp8(model, pool=None, **options):
    return generate_latents(
        model, pool or DenoiserPool(), **{"fp8": True, "position_count": 2} | options
    )


def generate_without_offload(model, **options):
    return generate_fp8(
        OpticaTransformer.from_state_dict(model.config, model.state_dict()), **options
    )


def list_uploads(model, pool=None, **options):
    """Generate on a meta model, and return the names of the weights that were uploaded."""
    with use_backend("kernels"), SingleDeviceMode(model) as mode:
        generate_fp8(model, pool, **options)
    return mode.uploaded_names


@pytest.mark.slow
def test_single_device_mode_rejects_host_weight():
    model = create_meta_model()
    layer = model.transformer_blocks[0].attn1.to_q
    x = torch.empty(1, layer.in_features, dtype=torch.bfloat16, device="meta")
    with SingleDeviceMode(model), pytest.raises(AssertionError, match="mixes"):
        layer(x)


@pytest.mark.parametrize("chunk_size, text_length", [(1, 5), (2, 40)])
def test_weights_are_uploaded_only_for_first_video(chunk_size, text_length):
    model = create_meta_model(chunk_size=chunk_size, mlp_ratio=1.0, attention_bias=chunk_size == 2)
    expected = {
        f"transformer_blocks.{index}.{layer}.weight"
        for index in range(model.config.num_layers)
        for layer in OFFLOADED_LAYERS
    }
    pool = DenoiserPool()
    assert list_uploads(model, pool, text_length=text_length, position_count=3) == expected
    assert list_uploads(model, pool, text_length=text_length + 1, position_count=3) == set()
    assert list_host_weights(model) == expected


@pytest.mark.parametrize("is_inference", [False, True])
def test_hooked_layers_move_to_device(is_inference):
    with torch.inference_mode(is_inference):
        model = create_meta_model(mlp_ratio=1.0)
    pool = DenoiserPool()
    list_uploads(model, pool, position_count=1)
    first_block, second_block = model.transformer_blocks
    first_block.attn1.to_out.register_forward_hook(lambda *_: None)
    first_block.ff.conv_temp.register_forward_hook(lambda *_: None)
    second_block.attn2.to_q = nn.Sequential(second_block.attn2.to_q)
    list_uploads(model, pool, position_count=1)
    host_layers = {".".join(name.split(".")[1:3]) for name in list_host_weights(model)}
    assert host_layers == {"0.attn2", "1.attn1", "1.ff"}
    assert {weight.is_inference() for weight in model.parameters()} == {is_inference}


@pytest.mark.parametrize("use", ["bf16", "plain", "training"])
def test_use_without_fp8_moves_weights_to_device(use, caplog):
    model = create_meta_model()
    inputs = create_random_inputs(model.config, position_count=1)
    with use_backend("plain" if use == "plain" else "reference"), SingleDeviceMode(model):
        if use == "training":
            noisy, sigma = inputs["noisy"].to("meta"), inputs["sigma"].to("meta")
            model(noisy, sigma, inputs["text"], inputs["text_mask"])
        else:
            generate_fp8(model, fp8=use == "plain", position_count=1)
    assert list_host_weights(model) == set()
    assert model.shared_constants is None
    assert "moving the weights back to meta" in caplog.text


@pytest.mark.slow
def test_pipeline_saves_and_releases_offloaded_weights(computed_constants, tmp_path):
    pipeline = OpticaPipeline.from_pretrained(device="cpu", fp8=True, offload_weights=True)
    options = {"num_frames": 2, "height": 16, "width": 16, "num_inference_steps": 1}
    pipeline("a red ball", **options)
    constant_count = len(computed_constants)
    pipeline("a blue box", **options)
    assert len(computed_constants) == constant_count > 0

    constants = weakref.WeakSet(pipeline.transformer.shared_constants._constants.values())
    pipeline.release()
    gc.collect()
    assert len(constants) == 0

    pipeline.save_pretrained(tmp_path)
    saved_weights = OpticaTransformer.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(saved_weights, pipeline.transformer.state_dict(), rtol=0, atol=0)


def test_loading_never_uploads_offloaded_weights(model, tmp_path):
    model.save_pretrained(tmp_path)
    loaded = OpticaTransformer.from_pretrained(tmp_path, device="meta", offload_weights=True)
    assert loaded.shared_constants is not None
    for name, weight in loaded.state_dict().items():
        if is_offloaded_weight(name):  # a round trip through the meta device would lose its values
            assert torch.equal(weight, model.get_parameter(name))
        else:
            assert weight.is_meta


def test_unchanged_weights_are_quantized_once(model, computed_constants):
    pool = DenoiserPool()
    for seed, position_count in enumerate([2, 2, 1]):  # the last video needs another denoiser
        options = {"seed": seed, "position_count": position_count}
        actual = generate_fp8(model, pool, **options)
        assert torch.equal(actual, generate_without_offload(model, **options))
    assert len(computed_constants) == len(set(computed_constants)) > 0


def write_one_element(layer):
    layer.weight.detach().view(-1)[1] += 5


def merge_adapter_through_data(layer):
    layer.weight.data += 0.1 * torch.randn_like(layer.weight)


def replace_weight(layer):
    layer.weight = nn.Parameter(2 * layer.weight)


@pytest.mark.parametrize("reuses_pool", [False, True])
@pytest.mark.parametrize("change", [write_one_element, merge_adapter_through_data, replace_weight])
def test_changed_weight_is_quantized_again(
    change, reuses_pool, model, computed_constants, monkeypatch
):
    monkeypatch.setattr(shared_constants, "SAMPLED_ELEMENT_COUNT", 8)
    pool = DenoiserPool()
    original = generate_fp8(model, pool, position_count=1)
    computed_constants.clear()
    change(model.transformer_blocks[1].attn1.to_v)
    actual = generate_fp8(model, pool if reuses_pool else None, position_count=1)
    assert len(computed_constants) == 1
    assert torch.equal(actual, generate_without_offload(model, position_count=1))
    assert not torch.equal(actual, original)


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_sparse_write_through_data_needs_release_only_if_offloaded(is_offloaded, monkeypatch):
    monkeypatch.setattr(shared_constants, "SAMPLED_ELEMENT_COUNT", 8)
    model = create_model()
    pool = DenoiserPool()
    if is_offloaded:
        offload_block_weights(model)
    original = generate_fp8(model, pool, position_count=1)
    model.transformer_blocks[1].attn1.to_v.weight.data[0, 1] += 5
    assert torch.equal(generate_fp8(model, pool, position_count=1), original) == is_offloaded
    release_shared_constants(model)
    actual = generate_fp8(model, pool, position_count=1)
    assert torch.equal(actual, generate_without_offload(model, position_count=1))


def test_sample_covers_every_tap_of_conv():
    weight = torch.arange(3.0).expand(96, 96, 3)  # 27,648 elements, so a naive stride is 216
    sample = shared_constants._sample_bytes(weight).view(torch.float32)
    assert set(sample.tolist()) == {0, 1, 2}


def test_change_during_video_takes_effect_at_next_step(model):
    def generate_with_change(model):
        events = start_rollout(model, DenoiserPool(), fp8=True, position_count=1)
        next(events)
        write_one_element(model.transformer_blocks[1].ff.conv_point)
        (chunk,) = iterate_chunk_latents(events)
        return chunk

    resident_model = OpticaTransformer.from_state_dict(
        model.config, copy.deepcopy(model.state_dict())
    )
    assert torch.equal(generate_with_change(model), generate_with_change(resident_model))


def test_concurrent_videos_share_constants(model, computed_constants):
    pool = DenoiserPool()
    barrier = threading.Barrier(2)

    def generate_concurrently(seed):
        barrier.wait()
        return generate_fp8(model, pool, seed=seed)

    with ThreadPoolExecutor(2) as executor:
        videos = list(executor.map(generate_concurrently, range(2)))
    assert len(computed_constants) == len(set(computed_constants)) > 0
    for seed, video in enumerate(videos):
        assert torch.equal(video, generate_without_offload(model, seed=seed))


def test_cast_or_copied_model_gets_new_constants(model):
    generate_fp8(model, position_count=1)
    constant_count = len(model.shared_constants._constants)
    for changed_model in (copy.deepcopy(model), model.double()):
        expected = generate_without_offload(changed_model, position_count=1)
        assert torch.equal(generate_fp8(changed_model, position_count=1), expected)
        assert len(changed_model.shared_constants._constants) == constant_count
