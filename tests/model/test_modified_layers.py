"""Wrapped and hooked layers, against an unmodified model with the equivalent weights."""

import copy
import functools
import random

import peft
import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint

from optica import OpticaPipeline, OpticaTransformer
from optica.generation.denoiser import DenoiserPool
from optica.ops.backend import use_backend
from tests.generation.test_cuda_graphs import generate_latents
from tests.utils.common import (
    compute_relative_error,
    create_random_config_case,
    create_random_inputs,
    create_random_model,
    run_guided_rollout,
)
from tests.utils.layer_modifiers import (
    MODIFIERS,
    add_forward_hook,
    add_wrapper,
    create_float64_case,
    get_gain,
    list_weighted_layers,
    scale_parameters,
)

TOLERANCE = 1e-9  # in float64
CONTAINER_NAMES = [
    "time_embed",
    *(
        f"transformer_blocks.{index}{suffix}"
        for index in range(2)
        for suffix in ("", ".attn1", ".attn1.to_out", ".attn2", ".attn2.to_out", ".ff")
    ),
]


def run_every_mode(model, inputs):
    """Return the outputs of inference, of FP8 inference and of training, and a gradient."""
    noisy = inputs["noisy"].clone().requires_grad_()
    prediction = model(**inputs | {"noisy": noisy}).final
    (gradient,) = torch.autograd.grad(prediction.square().sum(), noisy)
    videos = [run_guided_rollout(model, inputs, steps=1, fp8=fp8) for fp8 in (False, True)]
    return torch.stack([*videos, prediction.detach(), gradient])


@functools.cache
def compute_expected(scaled_layer_name=None):
    """Run every mode of the float64 case, with the parameters of one layer or of none scaled."""
    model, inputs = create_float64_case()
    if scaled_layer_name is not None:
        scale_parameters(model, scaled_layer_name)
    return run_every_mode(model, inputs)


@pytest.mark.slow
@pytest.mark.parametrize("modify", MODIFIERS)
def test_each_modified_layer_equals_scaled_weights(modify):
    names = list_weighted_layers(create_float64_case()[0])
    assert len(names) == 43
    # A layer takes the same path however it is modified, so the other modifiers share the layers.
    if modify not in (add_wrapper, add_forward_hook):
        names = names[MODIFIERS.index(modify) % 4 :: 4]
    errors = {}
    for name in names:
        model, inputs = create_float64_case()
        modify(model, name)
        expected = compute_expected(name)
        assert compute_relative_error(expected, compute_expected()) > 1e-4, name
        errors[name] = compute_relative_error(run_every_mode(model, inputs), expected)
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_random_modifications_equal_scaled_weights(seed):
    rng = random.Random(seed)
    model, inputs = create_random_config_case(seed)
    scaled_model = copy.deepcopy(model)
    for name in rng.sample(list_weighted_layers(model), 20):
        modify = rng.choice(MODIFIERS)
        modify(model, name)
        scale_parameters(scaled_model, name)
    expected = run_every_mode(scaled_model, inputs)
    assert compute_relative_error(run_every_mode(model, inputs), expected) < TOLERANCE
    with use_backend("plain"):
        assert compute_relative_error(run_every_mode(model, inputs), expected) < TOLERANCE


@pytest.mark.parametrize("modify", MODIFIERS)
def test_layer_modified_after_first_video_equals_scaled_weights(modify):
    model, _ = create_float64_case()
    scaled_model = copy.deepcopy(model)
    pool = DenoiserPool()
    generate_latents(model, pool)
    modify(model, "transformer_blocks.1.attn2.to_v")
    scale_parameters(scaled_model, "transformer_blocks.1.attn2.to_v")
    actual = generate_latents(model, pool)
    expected = generate_latents(scaled_model, DenoiserPool())
    assert compute_relative_error(actual, expected) < TOLERANCE


def test_hooked_layers_equal_scaled_weights_with_sliding_window():
    model, _ = create_float64_case()
    inputs = create_random_inputs(model.config, position_count=7)
    scaled_model = copy.deepcopy(model)
    for name in list_weighted_layers(model):
        add_forward_hook(model, name)
        scale_parameters(scaled_model, name)
    actual = run_guided_rollout(model, inputs, window=4, anchor=True)
    expected = run_guided_rollout(scaled_model, inputs, window=4, anchor=True)
    assert compute_relative_error(actual, expected) < TOLERANCE


def test_nonlinear_global_hook_matches_baseline():
    model, inputs = create_float64_case()
    names_by_layer = {layer: name for name, layer in model.named_modules()}
    called_names = set()

    def distort_output(layer, _, output):
        called_names.add(names_by_layer[layer])
        return output + 0.1 * output.cos() if torch.is_tensor(output) else None

    with register_module_forward_hook(distort_output):
        actual = run_every_mode(model, inputs)
        assert called_names >= set(list_weighted_layers(model))
        with use_backend("plain"):
            expected = run_every_mode(model, inputs)
    assert compute_relative_error(actual, expected) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTAINER_NAMES)
def test_hook_on_container_matches_baseline(name):
    """The hook differs by batch row, although block 0 otherwise assumes that rows are equal."""

    def scale_rows(_, args):
        x, *other_args = args
        row_indices = torch.arange(len(x)).view(-1, *[1] * (x.ndim - 1))
        return x * (1 + 0.1 * row_indices), *other_args

    model, inputs = create_float64_case()
    model.get_submodule(name).register_forward_pre_hook(scale_rows)
    actual = run_every_mode(model, inputs)
    assert compute_relative_error(actual, compute_expected()) > 1e-6
    with use_backend("plain"):
        expected = run_every_mode(model, inputs)
    assert compute_relative_error(actual, expected) < TOLERANCE


def test_patched_linear_class_equals_scaled_weights(monkeypatch):
    scaled_model, inputs = create_float64_case()
    for name, layer in scaled_model.named_modules():
        if isinstance(layer, nn.Linear):
            scale_parameters(scaled_model, name)
    expected = run_every_mode(scaled_model, inputs)
    forward = nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: forward(self, x) * get_gain(self))
    assert compute_relative_error(run_every_mode(*create_float64_case()), expected) < TOLERANCE


def test_circular_padding_of_depthwise_conv_is_applied():
    model, inputs = create_float64_case()
    model.transformer_blocks[0].ff.conv_depth.padding_mode = "circular"
    assert compute_relative_error(run_every_mode(model, inputs), compute_expected()) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "config_class, options",
    [
        (peft.LoraConfig, {"init_lora_weights": False}),
        (peft.LoraConfig, {"init_lora_weights": False, "use_dora": True}),
        (peft.LoHaConfig, {"init_weights": False}),
    ],
    ids=["lora", "dora", "loha"],
)
def test_peft_adapters_equal_merged_weights(config_class, options, tmp_path):
    model, inputs = create_float64_case()
    # peft cannot merge into a grouped conv, and adapts a 3-D conv only with LoRA.
    targets = [
        name
        for name in list_weighted_layers(model)
        if not name.endswith(("norm_q", "norm_k", "caption_norm", "conv_depth"))
        and (config_class is peft.LoraConfig or name != "patch_embedding")
    ]
    peft_model = peft.get_peft_model(model, config_class(r=2, target_modules=targets, **options))
    actual = run_every_mode(model, inputs)
    assert compute_relative_error(actual, compute_expected()) > 0.01
    with peft_model.disable_adapter():
        assert compute_relative_error(run_every_mode(model, inputs), compute_expected()) < TOLERANCE
    peft_model.merge_and_unload().save_pretrained(tmp_path)
    merged_model = OpticaTransformer.from_pretrained(tmp_path, dtype=torch.float64)
    expected = run_every_mode(merged_model, inputs)
    assert compute_relative_error(actual, expected) < 1e-6  # peft merges in fp32


@pytest.mark.slow
@pytest.mark.parametrize("target", ["conv_point", "to_out.0"])
def test_adapter_injected_into_warm_pipeline_equals_merged_weights(target):
    def generate_frames(pipeline):
        options = {"num_frames": 8, "num_inference_steps": 2, "seed": 0, "output_type": "pt"}
        return pipeline("a red ball", **options).frames

    pipeline = OpticaPipeline.from_pretrained(device="cpu")
    merged_pipeline = OpticaPipeline.from_pretrained(device="cpu")
    original_frames = generate_frames(pipeline)
    config = peft.LoraConfig(r=4, lora_alpha=1, target_modules=[target], init_lora_weights=False)
    peft.inject_adapter_in_model(config, pipeline.transformer)
    for name, layer in pipeline.transformer.named_modules():
        if name.endswith(target):
            merged_layer = merged_pipeline.transformer.get_submodule(name)
            merged_layer.weight.data += layer.get_delta_weight("default")
    frames = generate_frames(pipeline)
    assert (frames - generate_frames(merged_pipeline)).abs().max() < 1e-3
    assert (frames - original_frames).abs().max() > 0.01


@pytest.mark.parametrize("modify", MODIFIERS)
def test_save_rejects_modified_layer_without_changing_files(modify, tmp_path):
    model = create_random_model()
    model.save_pretrained(tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    modify(model, "transformer_blocks.1.ff.conv_point")
    with pytest.raises(ValueError, match=r"cannot save.*: transformer_blocks\.1\.ff\.conv_point\."):
        model.save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_pipeline_save_rejects_peft_model(tmp_path):
    pipeline = OpticaPipeline.from_pretrained(device="cpu")
    config = peft.LoraConfig(target_modules=["to_q"])
    pipeline.transformer = peft.get_peft_model(pipeline.transformer, config)
    with pytest.raises(ValueError, match=r"cannot save.*attn1\.to_q"):
        pipeline.save_pretrained(tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


def test_save_rejects_resized_parameter(tmp_path):
    model = create_random_model()
    model.proj_out.bias = nn.Parameter(torch.zeros(3))
    with pytest.raises(ValueError, match=r"proj_out.bias \(3,\), expected \(16,\)"):
        model.save_pretrained(tmp_path)


def test_equivalent_replacements_count_as_unmodified(tmp_path):
    model = create_random_model()
    model.proj_out = nn.Linear(32, 16)
    model.caption_norm.forward = model.caption_norm.forward
    add_forward_hook(model, "patch_embedding").remove()
    first_block, second_block = model.transformer_blocks
    first_block.activation_checkpointing = True
    second_block.forward = functools.partial(checkpoint, second_block.forward, use_reentrant=False)
    model = copy.deepcopy(model)
    assert not model.find_modifications().affects_model
    model.save_pretrained(tmp_path)
    assert OpticaTransformer.from_pretrained(tmp_path).proj_out.weight.equal(model.proj_out.weight)
