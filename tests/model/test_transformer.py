"""The transformer's forward pass: causality, branches, gradients and input validation."""

from dataclasses import replace

import pytest
import torch

from optica import ModelConfig, OpticaTransformer
from optica.errors import ConfigError
from optica.flow.loss import compute_flow_losses
from tests.utils.common import (
    SMALL_CONFIG,
    compute_relative_error,
    create_random_inputs,
    create_random_model,
)

FIRST_CHUNK_FRAME_COUNT = SMALL_CONFIG.chunk_size * SMALL_CONFIG.temporal_patch


@pytest.fixture
def model():
    return create_random_model()


@pytest.fixture
def inputs():
    return create_random_inputs(SMALL_CONFIG)


def copy_with_config(model, **config_changes):
    new_model = OpticaTransformer(replace(model.config, **config_changes))
    new_model.load_state_dict(model.state_dict())
    return new_model


def test_default_config_has_published_parameter_count():
    model = OpticaTransformer.create_on_meta(ModelConfig())
    assert sum(parameter.numel() for parameter in model.parameters()) == 1_945_982_144


@pytest.mark.parametrize("chunk_size", [1, 2, 4])
@pytest.mark.parametrize("temporal_conv", ["causal", "centred"])
def test_prediction_is_chunk_causal(chunk_size, temporal_conv):
    model = create_random_model(chunk_size=chunk_size, temporal_conv=temporal_conv)
    inputs = create_random_inputs(model.config, position_count=3 * chunk_size)
    noisy = inputs["noisy"].requires_grad_()
    clean = inputs["clean"].requires_grad_()
    prediction = model(**inputs)

    def find_dependencies(output, latents):
        """Return the indices of the chunks of `latents` that chunk 1 of `output` depends on."""
        middle_chunk = output.chunk(3, dim=2)[1]
        (gradient,) = torch.autograd.grad(middle_chunk.sum(), latents, retain_graph=True)
        return [index for index, chunk in enumerate(gradient.chunk(3, dim=2)) if chunk.any()]

    assert find_dependencies(prediction.final, clean) == [0]
    assert find_dependencies(prediction.free, clean) == []
    assert find_dependencies(prediction.final, noisy) == [1]
    assert find_dependencies(prediction.free, noisy) == [1]


def test_prediction_without_clean_latents_equals_free_branch(model, inputs):
    inputs_without_history = inputs | {"clean": None}
    prediction = model(**inputs_without_history)
    assert torch.equal(prediction.free, prediction.final)
    assert compute_relative_error(prediction.final, model(**inputs).free) < 1e-5
    causal_prediction = copy_with_config(model, free_branch=False)(**inputs_without_history)
    assert causal_prediction.free is None
    assert compute_relative_error(causal_prediction.final, prediction.final) < 1e-5


def test_compose_adds_free_output_after_first_chunk(model, inputs):
    free, final = model(**inputs)
    uncomposed = copy_with_config(model, compose=False)(**inputs).final
    first_frames = slice(FIRST_CHUNK_FRAME_COUNT)
    later_frames = slice(FIRST_CHUNK_FRAME_COUNT, None)
    assert torch.equal(uncomposed[:, :, first_frames], free[:, :, first_frames])
    composed = uncomposed + free
    assert compute_relative_error(composed[:, :, later_frames], final[:, :, later_frames]) < 1e-5


def test_disabling_compose_and_latent_fusion_gives_causal_baseline(model, inputs):
    unlinked = copy_with_config(model, compose=False, latent_fusion=False)(**inputs).final
    causal_baseline = copy_with_config(model, free_branch=False)(**inputs).final
    with_fusion = copy_with_config(model, compose=False)(**inputs).final
    assert compute_relative_error(unlinked, causal_baseline) < 1e-5
    assert compute_relative_error(unlinked, with_fusion) > 0.01


@pytest.mark.parametrize("stop_gradient", [True, False])
def test_gradient_matches_finite_difference_unless_stopped(stop_gradient):
    model = create_random_model(stop_gradient=stop_gradient).double()
    inputs = create_random_inputs(SMALL_CONFIG)
    noisy = inputs["noisy"].double()
    direction = torch.randn_like(inputs["noisy"]).double()

    def compute_loss(step):
        return model(**inputs | {"noisy": noisy + step * direction}).final.square().mean()

    zero_step = torch.zeros((), dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(compute_loss(zero_step), zero_step)
    finite_difference = (compute_loss(1e-7) - compute_loss(-1e-7)) / 2e-7
    is_match = compute_relative_error(slope, finite_difference) < 1e-4
    assert is_match == (not stop_gradient)


@pytest.mark.parametrize(
    "config_changes, expected_terms",
    [
        ({"residual_head": True, "attention_bias": True}, {"free", "final"}),
        ({"free_branch": False, "prediction_type": "velocity"}, {"final"}),
        ({"chunk_size": None}, {"free"}),
    ],
)
def test_every_parameter_receives_gradient(config_changes, expected_terms, inputs):
    model = create_random_model(**config_changes)
    losses = compute_flow_losses(model.config, model(**inputs), inputs["clean"], inputs["noisy"])
    sum(loss.mean() for loss in losses.values()).backward()
    assert set(losses) == expected_terms
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None, name
        assert parameter.grad.any(), name


def test_activation_checkpointing_recomputes_only_selected_blocks(model, inputs):
    called_indices = []
    for index, block in enumerate(model.transformer_blocks):
        block.attn2.register_forward_pre_hook(lambda *_, index=index: called_indices.append(index))

    def compute_gradients():
        called_indices.clear()
        return torch.autograd.grad(model(**inputs).final.sum(), list(model.parameters()))

    expected = compute_gradients()
    assert called_indices == [0, 1]
    model.transformer_blocks[0].activation_checkpointing = True
    torch.testing.assert_close(compute_gradients(), expected, rtol=0, atol=0)
    assert called_indices == [0, 1, 0]


def test_masked_batch_equals_unpadded_single_samples(model, inputs):
    inputs["text_mask"][0, 2] = False
    expected_rows = []
    for row, mask in enumerate(inputs["text_mask"]):
        sample = {key: value[row : row + 1] for key, value in inputs.items()}
        sample["text"] = sample["text"][:, mask]
        sample["text_mask"] = sample["text_mask"][:, mask]
        expected_rows.append(model(**sample).final)
    inputs["text"][~inputs["text_mask"]] = torch.nan
    assert compute_relative_error(model(**inputs).final, torch.cat(expected_rows)) < 1e-5


@pytest.mark.parametrize(
    "key, corrupt, message",
    [
        ("noisy", lambda x: x[:, :, :9], "multiple of 2, not 9: try 8 or 10"),
        ("noisy", lambda x: x[..., :5], "latent width"),
        ("noisy", lambda x: x[:, :3], r"must be \(batch, 4"),
        ("sigma", lambda x: x[:, 0], "sigma must be"),
        ("clean", lambda x: x[:1], "clean must have"),
        ("text", lambda x: x[:1], "text must be"),
        ("text_mask", torch.zeros_like, "an unmasked token"),
    ],
)
def test_forward_rejects_invalid_input(key, corrupt, message, model, inputs):
    with pytest.raises(ConfigError, match=message):
        model(**inputs | {key: corrupt(inputs[key])})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_time_embedding_does_not_round_sigma(dtype, model):
    sigma = torch.tensor([[0.992, 0.994]])  # equal in bf16
    embedding, modulation = model.to(dtype).time_embed(sigma)
    assert embedding.dtype == torch.float32
    assert modulation.dtype == torch.float32
    assert compute_relative_error(embedding[0, 0], embedding[0, 1]) > 0.05


def test_mixed_precision_is_close_to_fp32(model, inputs):
    with torch.autocast("cpu", torch.bfloat16):
        actual = model(**inputs).final
    actual.sum().backward()
    assert actual.dtype == torch.float32
    assert compute_relative_error(actual, model(**inputs).final) < 0.03
