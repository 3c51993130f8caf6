"""LoRA, the EMA of the weights, and FP8 training."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from peft.tuners import lora as peft_lora
from torch import nn

from optica import OpticaPipeline, OpticaTransformer
from optica.data.dataset import PreparedDataset
from optica.errors import ConfigError
from optica.generation.serialization import BUNDLED_MODEL
from optica.recipes.loading import load_recipe
from optica.training.checkpoint.train_state import export_state_dict, get_named_parameters
from optica.training.model_setup import build_model
from optica.training.optimizer import ExponentialMovingAverage
from optica.training.options import TrainerOptions
from optica.training.trainer import create_trainer
from optica.training.transforms.float8 import (
    Float8Linear,
    Float8PointwiseConv2d,
    apply_float8,
    compile_static_shapes,
)
from optica.training.transforms.fused_lora import FusedLoraConv2d, FusedLoraLinear
from optica.training.transforms.lora import apply_lora
from tests.utils.common import compute_relative_error, create_random_inputs, create_random_model
from tests.utils.layer_modifiers import (
    MODIFIERS,
    create_float64_case,
    list_weighted_layers,
    scale_parameters,
)
from tests.utils.training_runs import (
    QUICK_RECIPE,
    assert_runs_identical,
    load_exported_weights,
    load_latest_checkpoint,
    read_losses,
    run_on_ranks,
    run_training,
)
from tests.utils.video_fixtures import (
    load_step_samples,
    make_data_loader,
    make_panning_frames,
    save_video,
)

CPU = torch.device("cpu")
EIGHT_STEP_RECIPE = replace(QUICK_RECIPE, steps=8, checkpoint_blocks=True)


@torch.no_grad()
def test_merged_lora_weights_match_adapters():
    model = create_random_model()
    inputs = create_random_inputs(model.config)
    base_output = model(**inputs).final
    apply_lora(model, rank=3)
    assert torch.equal(model(**inputs).final, base_output)

    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    layer = model.transformer_blocks[0].attn2.to_q
    x = torch.randn(2, 3, 32)
    assert compute_relative_error(layer(x), peft_lora.Linear.forward(layer, x)) < 1e-6
    adapted_output = model(**inputs).final
    assert compute_relative_error(base_output, adapted_output) > 0.05

    parameters = get_named_parameters(model)
    disabled_ema = ExponentialMovingAverage(parameters, decay=None)
    for _ in range(2):  # the second export shows that the first left the model unchanged
        state_dict = export_state_dict(parameters, disabled_ema)
        merged_model = OpticaTransformer.from_state_dict(model.config, state_dict)
        assert compute_relative_error(merged_model(**inputs).final, adapted_output) < 1e-5


@pytest.mark.parametrize(
    "modify_layer",
    [
        lambda layer: None,
        lambda layer: layer.enable_adapters(False),
        lambda layer: layer.set_scale("default", 0.5),
        lambda layer: layer.merge(),
        lambda layer: layer.lora_A["default"].register_forward_hook(lambda _, x, y: 2 * y),
        lambda layer: layer.base_layer.register_forward_hook(lambda _, x, y: 2 * y),
    ],
    ids=["unchanged", "disabled", "scaled", "merged", "hooked factor", "hooked base"],
)
def test_fused_lora_matches_peft_forward(modify_layer):
    model, inputs = create_float64_case()
    apply_lora(model, rank=3)
    layers = [layer for layer in model.modules() if hasattr(layer, "lora_A")]
    for layer in layers:
        nn.init.normal_(layer.lora_B["default"].weight, std=0.1)
        modify_layer(layer)
    actual = model(**inputs).final
    peft_classes = {FusedLoraLinear: peft_lora.Linear, FusedLoraConv2d: peft_lora.Conv2d}
    for layer in layers:
        layer.__class__ = peft_classes[type(layer)]
    assert compute_relative_error(actual, model(**inputs).final) < 1e-9


def test_lora_and_fp8_are_visible_module_swaps():
    recipe = replace(QUICK_RECIPE, lora_rank=2, fp8=True)
    model = build_model(recipe, CPU, world_size=1, checkpointed_block_count=None)
    assert not any("forward" in vars(module) for module in model.modules())
    for layer_class in (FusedLoraLinear, FusedLoraConv2d, Float8Linear, Float8PointwiseConv2d):
        assert layer_class.__name__ in str(model)
    conv = model.transformer_blocks[0].ff.conv_point
    assert type(conv.base_layer) is Float8PointwiseConv2d
    assert type(conv.lora_A["default"]) is nn.Conv2d
    assert type(conv.lora_B["default"]) is nn.Conv2d


@pytest.mark.slow
def test_lora_run_updates_only_block_gemms_and_resumes(tmp_path):
    overrides = {
        "init": str(BUNDLED_MODEL),
        "scenes": True,
        "steps": 3,
        "video": vars(QUICK_RECIPE.video),
    }
    recipe = load_recipe("lora", overrides)
    run_directory = tmp_path / "uninterrupted"
    run_training(run_directory, recipe)
    run_training(tmp_path / "resumed", replace(recipe, steps=1))
    run_training(tmp_path / "resumed", recipe)
    assert_runs_identical(run_directory, tmp_path / "resumed")

    base_model = OpticaPipeline.from_pretrained().transformer
    tuned_model = OpticaPipeline.from_pretrained(run_directory / "model").transformer
    assert tuned_model.config == base_model.config
    base_weights = base_model.state_dict()
    updates = {name: x - base_weights[name] for name, x in tuned_model.state_dict().items()}
    changed_names = [name for name, update in updates.items() if update.any()]
    assert len(changed_names) == 4 * 10
    assert all(name.startswith("transformer_blocks") for name in changed_names)
    update = updates[changed_names[0]].cpu()
    assert torch.linalg.matrix_rank(update, rtol=1e-3) <= recipe.lora_rank < len(update)

    checkpoint = load_latest_checkpoint(run_directory)
    moment_names = [name for name in checkpoint if name.startswith("exp_avg/")]
    assert len(moment_names) == 80
    assert all(name.endswith((".lora_A", ".lora_B")) for name in moment_names)


def test_ema_is_bias_corrected_average_of_weights(tmp_path):
    weights_by_step = []
    recipe = replace(QUICK_RECIPE, ema_decay=0.5)
    with create_trainer(recipe, tmp_path, CPU, TrainerOptions()) as trainer:
        weight = trainer.model.proj_out.weight
        trainer.train(on_step=lambda _: weights_by_step.append(weight.detach().clone()))
    terms = zip((1, 2, 4, 8), weights_by_step, strict=True)
    expected = sum(coefficient * weight for coefficient, weight in terms) / 15
    exported_weight = load_exported_weights(tmp_path)["proj_out.weight"]
    assert compute_relative_error(exported_weight, expected) < 1e-6
    assert compute_relative_error(weights_by_step[-1], expected) > 0.01


def compute_output_and_gradients(model, inputs):
    output = model(**inputs).final
    output.square().mean().backward()
    return output, torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def test_fp8_rounds_outputs_and_gradients():
    fp32_model = create_random_model(mlp_ratio=2.0)
    fp8_model = copy.deepcopy(fp32_model)
    inputs = create_random_inputs(fp32_model.config)
    apply_float8(fp8_model, CPU)
    output, gradients = compute_output_and_gradients(fp8_model, inputs)
    expected_output, expected_gradients = compute_output_and_gradients(fp32_model, inputs)
    assert 1e-3 < compute_relative_error(output, expected_output) < 0.1
    assert 1e-3 < compute_relative_error(gradients, expected_gradients) < 0.15
    assert fp8_model.state_dict().keys() == fp32_model.state_dict().keys()


def test_fp8_rejects_unaligned_sizes():
    with pytest.raises(ConfigError, match="multiples of 16, not 32 and 72"):
        apply_float8(create_random_model(mlp_ratio=2.25), CPU)


@pytest.mark.parametrize("modify_layer", MODIFIERS)
def test_fp8_preserves_layer_modifications(modify_layer):
    scaled_model = create_random_model(mlp_ratio=2.0)
    modified_model = copy.deepcopy(scaled_model)
    inputs = create_random_inputs(scaled_model.config)
    unmodified_output = scaled_model(**inputs).final
    for name in list_weighted_layers(scaled_model):
        if name.endswith(("to_out.0", "conv_point")):
            modify_layer(modified_model, name)
            scale_parameters(scaled_model, name)
    apply_float8(modified_model, CPU)
    expected = scaled_model(**inputs).final
    assert compute_relative_error(modified_model(**inputs).final, expected) < 0.1
    assert compute_relative_error(unmodified_output, expected) > 0.1


def test_static_compilation_raises_recompile_limit_only_during_calls():
    graphs = []

    def record_graph(graph, _example_inputs):
        graphs.append(graph)
        return graph

    def apply_linear(x, weight, bias):
        return F.linear(x, weight, bias)

    default_limit = torch._dynamo.config.recompile_limit
    compiled_linear = compile_static_shapes(apply_linear, backend=record_graph)
    shape_count = default_limit + 2
    for row_count in range(1, shape_count + 1):
        compiled_linear(torch.ones(row_count, 2), torch.ones(2, 2), None)
    assert len(graphs) == shape_count
    assert torch._dynamo.config.recompile_limit == default_limit


@pytest.mark.parametrize(
    "world_size",
    [pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.distributed)],
)
def test_fp8_losses_match_fp32(world_size, tmp_path):
    run_training(tmp_path / "fp32", EIGHT_STEP_RECIPE)
    fp8_recipe = replace(EIGHT_STEP_RECIPE, fp8=True)
    if world_size == 1:
        run_training(tmp_path / "fp8", fp8_recipe)
    else:
        run_on_ranks(world_size, tmp_path / "fp8", fp8_recipe)
    losses = read_losses(tmp_path / "fp8")
    expected = read_losses(tmp_path / "fp32")
    assert losses != expected
    assert losses == pytest.approx(expected, rel=0.02)


@pytest.mark.slow
def test_fine_tuning_adds_new_caption_words_to_vocabulary(run_cli, tmp_path):
    save_video(tmp_path / "videos" / "a.mp4", make_panning_frames(0, 12), "a red zebra")
    flags = f"--init {BUNDLED_MODEL} --video.frames 8"
    result = run_cli(f"prepare videos --out data --recipe lora {flags}")
    assert result.exit_code == 0
    assert "does not know" not in result.stderr
    _, sample = load_step_samples(make_data_loader(PreparedDataset(tmp_path / "data")), 0)[0]
    assert run_cli(f"train lora --data data --output run --steps 1 {flags}").exit_code == 0
    text_encoder = OpticaPipeline.from_pretrained("run/model").text_encoder
    assert len(sample.text_embedding) == 4
    assert torch.equal(sample.text_embedding, text_encoder.encode("a red zebra"))
