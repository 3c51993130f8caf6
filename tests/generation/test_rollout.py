"""The sampling loop with its KV cache, against teacher-forced forward passes with no cache."""

import math
import random

import pytest
import torch

from optica import rollout
from optica.flow.schedule import get_sampling_sigmas
from optica.flow.solver import solve_dpm
from optica.generation.denoiser import DenoiserPool
from optica.generation.events import ChunkDenoised, StepQueued
from optica.model.history import StreamingHistory
from optica.ops.backend import use_backend
from tests.generation.helpers import NARROW_MLP_RATIO, start_rollout
from tests.utils.common import (
    SMALL_CONFIG,
    compute_relative_error,
    convert_latents_to_float64,
    create_random_inputs,
    create_random_model,
    run_guided_rollout,
)


def run_uncached_rollout(model, inputs, steps=2, guidance=3):
    """Reproduce `run_guided_rollout` with no cache: each step runs the full video so far."""
    config = model.config
    noise = inputs["noisy"]
    text = inputs["text"]
    mask = inputs["text_mask"]
    history = noise[:, :, :0]

    def predict_x0(noisy, sigma):
        video = torch.cat([history, noisy], dim=2)
        position_count = video.shape[2] // config.temporal_patch
        sigmas = video.new_full((len(video), position_count), math.floor(1000 * sigma) / 1000)

        def predict_last_chunk(text, mask):
            return model(video, sigmas, text, mask, clean=video).final[:, :, history.shape[2] :]

        conditional = predict_last_chunk(text, mask)
        unconditional = predict_last_chunk(-text[:, :1], mask[:, :1])
        prediction = unconditional + guidance * (conditional - unconditional)
        return prediction if config.prediction_type == "x0" else noisy - sigma * prediction

    for chunk in config.list_chunks(inputs["sigma"].shape[1]):
        chunk_noise = noise[:, :, history.shape[2] : chunk.stop * config.temporal_patch]
        *_, clean = solve_dpm(predict_x0, chunk_noise, get_sampling_sigmas(steps, 7))
        history = torch.cat([history, clean], dim=2)
    return history


def start_unguided_rollout(model, inputs):
    return rollout(model, inputs["noisy"], inputs["text"], inputs["text_mask"], steps=2, guidance=1)


@pytest.mark.parametrize("chunk_size", [None, 1, 2, 4])
@pytest.mark.parametrize("seed", range(8))
@torch.no_grad()
def test_rollout_matches_teacher_forcing(chunk_size, seed):
    rng = random.Random(f"{chunk_size} {seed}")
    switches = ("free_branch", "latent_fusion", "compose", "residual_head")
    model = create_random_model(
        mlp_ratio=NARROW_MLP_RATIO,
        chunk_size=chunk_size,
        first_chunk_size=None if chunk_size is None else rng.choice([None, 1, 3, 5]),
        temporal_patch=rng.choice([1, 2]),
        softmax_layers=rng.choice([(0,), (1,)]),
        temporal_conv=rng.choice(["causal", "centred"]),
        prediction_type=rng.choice(["x0", "velocity"]),
        **{switch: rng.random() < 0.7 for switch in switches},
    ).double()
    inputs = create_random_inputs(model.config, position_count=rng.randint(6, 10))
    inputs = convert_latents_to_float64(inputs)
    actual = run_guided_rollout(model, inputs)
    assert compute_relative_error(actual, run_uncached_rollout(model, inputs)) < 1e-9


def test_rollout_is_lazy_and_never_recomputes_history():
    model = create_random_model()
    inputs = create_random_inputs(SMALL_CONFIG, position_count=6, batch_size=1)
    pass_shapes = []  # (batch rows, positions) of each forward pass
    model.transformer_blocks[0].register_forward_pre_hook(
        lambda _, args: pass_shapes.append(args[0].shape[:2])
    )
    prompt = inputs["text"], inputs["text_mask"]
    chunks = rollout(model, inputs["noisy"], *prompt, *prompt, steps=3, guidance=2)
    assert not next(chunks).requires_grad
    assert torch.is_grad_enabled()
    assert pass_shapes == [(2, 2)] * 3  # the first chunk has only the free branch
    assert len(list(chunks)) == 2
    # Each later chunk follows one clean pass, and runs both branches.
    assert pass_shapes[3:] == [(2, 2), (2, 4), (2, 4), (2, 4)] * 2


def test_rollout_events_report_each_step_and_chunk():
    events = start_rollout(create_random_model(chunk_size=1), DenoiserPool(), position_count=2)
    assert [type(event) for event in events] == [StepQueued, StepQueued, ChunkDenoised] * 2


def test_rollout_at_guidance_1_needs_no_negative():
    model = create_random_model()
    inputs = create_random_inputs(SMALL_CONFIG)
    actual = torch.cat(list(start_unguided_rollout(model, inputs)), dim=2)
    assert compute_relative_error(actual, run_uncached_rollout(model, inputs, guidance=1)) < 1e-4


@pytest.mark.parametrize(
    "kwargs, message",
    [
        ({"guidance": 2}, "guidance=2 requires negative and negative_mask"),
        ({"guidance": 1, "window": 3}, "window must be at least 4 positions, not 3"),
    ],
)
def test_rollout_rejects_invalid_argument_before_iteration(kwargs, message):
    inputs = create_random_inputs(SMALL_CONFIG)
    with pytest.raises(ValueError, match=message):
        rollout(
            create_random_model(), inputs["noisy"], inputs["text"], inputs["text_mask"], **kwargs
        )


def test_modifying_yielded_chunk_does_not_affect_next_chunk():
    model = create_random_model()
    inputs = create_random_inputs(SMALL_CONFIG)
    expected = list(start_unguided_rollout(model, inputs))
    chunks = start_unguided_rollout(model, inputs)
    next(chunks).zero_()
    assert torch.equal(next(chunks), expected[1])


@pytest.mark.slow
def test_bf16_linear_state_still_accumulates_at_position_1100(monkeypatch):
    key_sums = []  # the state's last row, which is linear attention's denominator
    update_linear_state = StreamingHistory.update_linear_state

    def update_and_record(history, states):
        update_linear_state(history, states)
        key_sums.append(history.get_past_states(states)[0, 0, :, -1].clone())

    monkeypatch.setattr(StreamingHistory, "update_linear_state", update_and_record)
    model = create_random_model(
        num_layers=1, softmax_layers=(), chunk_size=1, temporal_patch=1
    ).bfloat16()
    inputs = create_random_inputs(model.config, position_count=1100, batch_size=1, grid=(1, 1))
    latents = run_guided_rollout(model, inputs, steps=1, guidance=1)
    assert latents.dtype == torch.float32
    assert latents.isfinite().all()
    assert key_sums[-1].dtype == torch.float32
    assert (key_sums[-1] > key_sums[-3]).all()


@pytest.mark.parametrize("window", [None, 4])
def test_fp8_attention_changes_video_slightly_except_on_plain_backend(window):
    model = create_random_model(chunk_size=1)
    inputs = create_random_inputs(model.config)

    def measure_change():
        actual = run_guided_rollout(model, inputs, window=window, fp8_attention=True)
        return compute_relative_error(actual, run_guided_rollout(model, inputs, window=window))

    assert 1e-4 < measure_change() < 0.1
    with use_backend("plain"):
        assert measure_change() == 0
