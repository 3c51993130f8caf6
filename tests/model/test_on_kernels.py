"""Complete models in bf16 with every op forced onto its kernel, against the reference ops."""

import copy
import functools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from optica import OpticaPipeline
from optica.flow.loss import compute_flow_losses
from optica.model.sana_config import LONGSANA_CLASS, SANA_VIDEO_CLASS, convert_sana_config
from optica.ops.backend import use_backend
from optica.ops.checks import GRADIENT_FACTOR, compare
from optica.ops.launch import ADA, get_unavailable_reason
from tests.utils.common import (
    HAS_GPU,
    compute_relative_error,
    create_random_inputs,
    create_random_model,
    run_guided_rollout,
)

ODD_GRID = (3, 7)  # no kernel's tile size divides its token count


def format_config_changes(changes):
    return ",".join(f"{key}={value}" for key, value in changes.items())


parametrize_training_configs = pytest.mark.parametrize(
    "config_changes",
    [
        {"attention_head_dim": 112, "residual_head": True},
        {"attention_head_dim": 64, "chunk_size": 1, "temporal_patch": 1, "stop_gradient": False},
        {"attention_head_dim": 32, "free_branch": False, "temporal_conv": "centred"},
        {"attention_head_dim": 32, "chunk_size": None, "attention_bias": True},
    ],
    ids=format_config_changes,
)


def create_device_inputs(model, device, **options):
    inputs = create_random_inputs(model.config, **options)
    return {key: value.to(device) for key, value in inputs.items()}


def run_forward(model, inputs):
    return model(**inputs).final


def assert_matches_reference(model, run_model, device, **input_options):
    """Compare `run_model(model, inputs)` on the kernels with the bf16 and float64 references."""
    inputs = create_device_inputs(model, device, batch_size=1, **input_options)
    model = model.to(device, torch.bfloat16)
    with use_backend("reference"):
        reference = run_model(model, inputs)
        exact = run_model(copy.deepcopy(model).double(), inputs)
    compare(run_model(model, inputs), reference, exact)


def compute_gradients(model, inputs, autocast=True):
    model.zero_grad()
    with torch.enable_grad():
        with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
            prediction = model(**inputs)
        losses = compute_flow_losses(model.config, prediction, inputs["clean"], inputs["noisy"])
        sum(loss.mean() for loss in losses.values()).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def enable_activation_checkpointing(model):
    for block in model.transformer_blocks:
        block.activation_checkpointing = True


@pytest.mark.parametrize(
    "config_changes",
    [
        {"attention_head_dim": 112},
        {"attention_head_dim": 64, "chunk_size": 1, "temporal_patch": 1, "residual_head": True},
        {"attention_head_dim": 32, "free_branch": False, "temporal_conv": "centred"},
    ],
    ids=lambda changes: f"head_dim={changes['attention_head_dim']}",
)
@pytest.mark.parametrize("run_model", [run_forward, run_guided_rollout], ids=["forward", "rollout"])
def test_kernels_match_reference(config_changes, run_model, device):
    model = create_random_model(**config_changes)
    assert_matches_reference(model, run_model, device, grid=ODD_GRID)


def run_distilled_rollout(model, inputs):
    generator = torch.Generator().manual_seed(0)
    return run_guided_rollout(model, inputs, sigmas=(1, 0.7), guidance=1, generator=generator)


@pytest.mark.parametrize(
    "class_name, config_changes, run_model",
    [
        (SANA_VIDEO_CLASS, {}, run_guided_rollout),
        (LONGSANA_CLASS, {"chunk_size": 2}, run_distilled_rollout),
    ],
    ids=["sana_video", "longsana"],
)
def test_kernels_match_reference_with_sana_config(class_name, config_changes, run_model, device):
    sana_config = {"in_channels": 4, "attention_head_dim": 112, "mlp_ratio": 3.0}
    model = create_random_model(**convert_sana_config(sana_config, class_name) | config_changes)
    assert_matches_reference(model, run_model, device, position_count=7, grid=ODD_GRID)


@pytest.mark.parametrize("chunk_size, text_length", [(1, 6), (2, 40)])
def test_fp8_kernels_match_reference(chunk_size, text_length, device):
    if get_unavailable_reason(device, ADA):
        pytest.skip("this GPU has no FP8")
    model = create_random_model(attention_head_dim=32, chunk_size=chunk_size)
    run_model = functools.partial(run_guided_rollout, fp8=True)
    assert_matches_reference(model, run_model, device, grid=ODD_GRID, text_length=text_length)


def test_kernels_match_reference_with_hooked_layers(device):
    """The hooks change nothing, but the kernels then receive the unfused layers' outputs."""
    model = create_random_model(attention_head_dim=32, chunk_size=1)
    for name, layer in model.named_modules():
        if name.endswith(("norm_q", "conv_inverted", "conv_point", "patch_embedding")):
            layer.register_forward_hook(lambda *_: None)
    assert_matches_reference(model, run_guided_rollout, device, position_count=3)


def test_kernels_match_reference_with_20_layers(device):
    model = create_random_model(
        attention_head_dim=32, num_layers=20, softmax_layers=(3, 7, 11, 15, 19)
    )
    assert_matches_reference(model, run_forward, device, position_count=3)


def test_kernels_match_reference_with_bundled_pipeline(device):
    pytest.importorskip("safetensors")  # GPU validation does not require it

    def generate_frames(dtype):
        pipeline = OpticaPipeline.from_pretrained(dtype=dtype, device=device)
        options = {"num_frames": 6, "num_inference_steps": 3, "guidance_scale": 1.5, "seed": 0}
        return pipeline("a red ball on black", **options).frames.double()

    with use_backend("reference"):
        reference = generate_frames(torch.bfloat16)
        exact = generate_frames(torch.float64)
    compare(generate_frames(torch.bfloat16), reference, exact)


@parametrize_training_configs
def test_kernel_gradients_match_reference(config_changes, device):
    model = create_random_model(**config_changes).to(device)
    inputs = create_device_inputs(model, device, grid=ODD_GRID)
    with use_backend("reference"):
        reference = compute_gradients(model, inputs)
        exact = compute_gradients(copy.deepcopy(model).double(), inputs, autocast=False)
    actual = compute_gradients(model, inputs)
    for name in exact:
        compare(actual[name], reference[name], exact[name], GRADIENT_FACTOR)


@parametrize_training_configs
def test_activation_checkpointing_preserves_kernel_gradients(config_changes, device):
    model = create_random_model(**config_changes).to(device)
    inputs = create_device_inputs(model, device, position_count=3, batch_size=1)
    expected = compute_gradients(model, inputs)
    enable_activation_checkpointing(model)
    actual = compute_gradients(model, inputs)
    tolerance = 0.02 if HAS_GPU else 0  # on a GPU, SDPA's backward pass is nondeterministic
    for name in expected:
        assert compute_relative_error(actual[name], expected[name]) <= tolerance, name


def test_compiled_blocks_share_graphs_without_graph_breaks(device):
    model = create_random_model(attention_head_dim=32, num_layers=5, softmax_layers=(2, 4))
    model.to(device)
    inputs = create_device_inputs(model, device, batch_size=1)
    expected = compute_gradients(model, inputs)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    for block in model.transformer_blocks:
        block.compile(fullgraph=True, backend=counter)
    actual = compute_gradients(model, inputs)
    for name in expected:
        assert compute_relative_error(actual[name], expected[name]) < 0.02, name
    assert counter.frame_count == 3  # the first block, the linear blocks and the softmax blocks


def test_gradients_pass_through_frozen_checkpointed_blocks(device):
    """The adapt stage trains like this, on one position."""
    model = create_random_model(attention_head_dim=32).to(device)
    inputs = create_device_inputs(model, device, position_count=1, grid=ODD_GRID)
    expected = compute_gradients(model, inputs)["patch_embedding.weight"]
    model.requires_grad_(False)
    model.patch_embedding.requires_grad_(True)
    enable_activation_checkpointing(model)
    actual = compute_gradients(model, inputs)["patch_embedding.weight"]
    assert compute_relative_error(actual, expected) < 1e-6
