"""The step cache and guidance reuse, against a reference with no KV cache and no batches."""

import math

import pytest
import torch

from optica import rollout
from optica.config.generation import FixedStepSchedule, SamplingConfig
from optica.errors import ConfigError
from optica.flow.schedule import get_sampling_sigmas
from optica.flow.solver import solve_dpm
from optica.flow.step_cache import StepCache
from optica.generation.denoiser import Denoiser, DenoiserPool
from optica.generation.events import StepQueued, iterate_chunk_latents
from optica.generation.noise import split_into_chunks
from optica.generation.rollout import RolloutRequest, iterate_rollout_events
from optica.generation.timeline import Timeline
from optica.model.transformer import OpticaTransformer
from optica.ops.backend import use_backend
from optica.profiling.cost_counter import count_call_costs
from tests.cuda_emulator.cuda_graphs import ForbidHostSyncMode
from tests.generation.helpers import NARROW_MLP_RATIO, CallCounter
from tests.utils.common import (
    SMALL_CONFIG,
    compute_relative_error,
    convert_latents_to_float64,
    create_random_inputs,
    create_random_model,
    run_guided_rollout,
)

STEP_COUNT = 11  # of which the first 3 are the warmup
GUIDANCE = 3
SHIFT = 1


def create_case(position_count=2, **config_changes):
    """Return a float64 model, and inputs for two videos that skip different steps."""
    torch.manual_seed(0)
    config_changes = {"chunk_size": 1, "mlp_ratio": NARROW_MLP_RATIO} | config_changes
    model = create_random_model(**config_changes).double()
    inputs = convert_latents_to_float64(create_random_inputs(model.config, position_count))
    inputs["noisy"][1] *= 4
    return model, inputs


def start_events(model, inputs, *, sampling=None, get_new_embeddings=None, on_step=None, **options):
    """Return the events of a rollout with the negative prompts of `run_guided_rollout`."""
    noise = inputs["noisy"]
    prompts = model.unpad_text(inputs["text"], inputs["text_mask"], len(noise))
    request = RolloutRequest.build(
        model,
        noise.shape,
        lambda: prompts,
        lambda: [-prompt[:1] for prompt in prompts],
        sampling or SamplingConfig(STEP_COUNT, GUIDANCE, SHIFT),
        **options,
    )
    return iterate_rollout_events(
        request,
        split_into_chunks(noise, request.timeline),
        DenoiserPool(),
        on_step=on_step,
        get_new_embeddings=get_new_embeddings,
    )


def run_rollout(model, inputs, **options):
    """Return the latents and the `StepQueued` events of `start_events`."""
    events = list(start_events(model, inputs, **options))
    steps = [event for event in events if isinstance(event, StepQueued)]
    return torch.cat(list(iterate_chunk_latents(iter(events))), dim=2), steps


class ReferencePredictor:
    """EasyCache and guidance reuse for one chunk of one video, with scalars on the host."""

    def __init__(self, model, history, text, threshold, guided_step_count):
        self.model = model
        self.history = history
        self.text = text
        self.threshold = threshold
        self.guided_step_count = guided_step_count
        self.inputs = []
        self.computed = []  # (input, velocity) of each computed step
        self.decisions = []
        self.error = 0

    def predict_velocity(self, noisy, sigma, text):
        video = torch.cat([self.history, noisy], dim=2)
        position_count = video.shape[2] // self.model.config.temporal_patch
        sigmas = video.new_full((1, position_count), math.floor(1000 * sigma) / 1000)
        output = self.model(video, sigmas, text, torch.ones(text.shape[:2]), clean=video).final
        output = output[:, :, self.history.shape[2] :]
        return (noisy - output) / sigma if self.model.config.prediction_type == "x0" else output

    def __call__(self, noisy, sigma):
        step = len(self.inputs)
        self.inputs.append(noisy)
        if 3 <= step < STEP_COUNT - 1:
            (old_input, old_output), (last_input, last_output) = self.computed[-2:]
            rate = (last_output - old_output).abs().mean() / (last_input - old_input).abs().mean()
            self.error += rate * (noisy - self.inputs[-2]).abs().mean() / last_output.abs().mean()
            if self.error < self.threshold:
                self.decisions.append(False)
                return noisy - sigma * (noisy + last_output - last_input)
        self.decisions.append(True)
        self.error = 0
        conditional = self.predict_velocity(noisy, sigma, self.text)
        if step < self.guided_step_count:
            self.difference = conditional - self.predict_velocity(noisy, sigma, -self.text[:, :1])
        velocity = conditional + (GUIDANCE - 1) * self.difference
        self.computed.append((noisy, velocity))
        return noisy - sigma * velocity


@torch.no_grad()
def run_reference(model, inputs, index, threshold, guided_step_count):
    """Return the latents of video `index` alone, and whether each of its steps was computed."""
    text = inputs["text"][index, inputs["text_mask"][index]][None]
    noise = inputs["noisy"][index : index + 1]
    history = noise[:, :, :0]
    decisions = []
    for chunk in model.config.list_chunks(inputs["sigma"].shape[1]):
        predictor = ReferencePredictor(model, history, text, threshold, guided_step_count)
        chunk_noise = noise[:, :, history.shape[2] : chunk.stop * model.config.temporal_patch]
        *_, clean = solve_dpm(predictor, chunk_noise, get_sampling_sigmas(STEP_COUNT, SHIFT))
        history = torch.cat([history, clean], dim=2)
        decisions += predictor.decisions
    return history, decisions


@pytest.mark.slow
@pytest.mark.parametrize(
    "chunk_size, prediction_type, backend",
    [(1, "x0", "auto"), (1, "velocity", "plain"), (None, "velocity", "auto")],
)
def test_each_video_of_batch_matches_reference(chunk_size, prediction_type, backend):
    model, inputs = create_case(chunk_size=chunk_size, prediction_type=prediction_type)
    with use_backend(backend):
        latents, steps = run_rollout(model, inputs, step_cache=0.25, guidance_reuse=0.6)
    for index in range(2):
        expected, decisions = run_reference(model, inputs, index, 0.25, guided_step_count=7)
        assert [step.is_computed[index] for step in steps] == decisions
        assert compute_relative_error(latents[index : index + 1], expected) < 1e-9
    # One video is skipped and the other is not, in a guided pass and in an unguided one.
    assert {step.is_guided for step in steps if sum(step.is_computed) == 1} == {False, True}


@pytest.mark.parametrize("guidance_reuse, guided_step_count", [(0, 1), (0.5, 6)])
def test_guidance_reuse_alone_matches_reference(guidance_reuse, guided_step_count):
    model, inputs = create_case()
    latents, _ = run_rollout(model, inputs, guidance_reuse=guidance_reuse)
    expected, _ = run_reference(model, inputs, 1, 0, guided_step_count)
    assert compute_relative_error(latents[1:], expected) < 1e-9


@pytest.mark.parametrize(
    "options",
    [
        {"step_cache": 0, "guidance_reuse": 1},
        {"step_cache": 1e-9},
        {"step_cache": 10, "steps": 1},
        {"step_cache": 10, "steps": 3},  # the warmup and the last step
        {"guidance_reuse": 0, "guidance": 1},
    ],
)
def test_settings_that_reuse_nothing_give_identical_video(options):
    model, inputs = create_case()
    options = {"steps": 4} | options
    exact_options = options | {"step_cache": None, "guidance_reuse": None}
    expected = run_guided_rollout(model, inputs, **exact_options)
    assert torch.equal(run_guided_rollout(model, inputs, **options), expected)


def test_passes_omit_negative_rows_and_skipped_steps_but_no_callback_or_clean_pass():
    model, inputs = create_case()
    row_counts = []
    model.transformer_blocks[0].register_forward_pre_hook(
        lambda _, args: row_counts.append(len(args[0]))
    )
    on_step = CallCounter()
    run_rollout(model, inputs, step_cache=10, guidance_reuse=0.5, on_step=on_step)
    chunk_row_counts = [4, 4, 4, 2]  # the warmup, and the last step
    assert row_counts == [*chunk_row_counts, 4, *chunk_row_counts]
    assert on_step.count == 2 * STEP_COUNT


@pytest.mark.parametrize("fp8_attention", [False, True])
def test_prompts_only_pass_follows_prompt_changes_and_window(fp8_attention):
    model, _ = create_case()
    inputs = convert_latents_to_float64(create_random_inputs(model.config, position_count=6))
    original_predict = Denoiser.predict
    errors = []

    def predict_and_compare(self, chunk, noisy, sigma, *, prompts_only=False):
        prediction = original_predict(self, chunk, noisy, sigma, prompts_only=prompts_only)
        if prompts_only:
            expected = original_predict(self, chunk, noisy, sigma)[:2]
            errors.append(compute_relative_error(prediction, expected))
        return prediction

    def get_new_embeddings(position):
        """Change the bucket at position 2, and return to the first with other prompts."""
        return list(torch.randn(2, 20 if position == 2 else 5, 12))

    timeline = Timeline.from_position_count(model.config, 6).with_window(4, anchor=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Denoiser, "predict", predict_and_compare)
        run_rollout(
            model,
            inputs,
            sampling=SamplingConfig(2, GUIDANCE),
            guidance_reuse=0.5,
            fp8_attention=fp8_attention,
            timeline=timeline,
            get_new_embeddings=get_new_embeddings,
        )
    assert len(errors) == 6
    assert all(error < 1e-12 for error in errors)


@pytest.mark.slow
def test_step_reads_at_most_one_flag_for_each_video(monkeypatch):
    model, inputs = create_case(position_count=1)
    read_sizes = []
    convert_to_list = torch.Tensor.tolist

    def record_and_convert(tensor):
        read_sizes[-1].append(tensor.nbytes)
        return convert_to_list(tensor)

    events = start_events(model, inputs, step_cache=0.25, guidance_reuse=0.2)
    for _ in range(3):  # these create both passes, whose tables are copied from the host
        next(events)
    monkeypatch.setattr(torch.Tensor, "tolist", record_and_convert)
    with ForbidHostSyncMode():
        for _ in range(3, STEP_COUNT):
            read_sizes.append([])
            next(events)
    assert read_sizes == [[2]] * 7 + [[]]


def test_distilled_euler_sampler_skips_step():
    model, inputs = create_case(position_count=1)
    sampling = SamplingConfig(4, guidance=1, sigmas=(1, 0.9, 0.7, 0.4), fresh_noise=False)
    latents, steps = run_rollout(model, inputs, sampling=sampling, step_cache=10)
    assert [any(step.is_computed) for step in steps] == [True, True, False, True]
    assert not any(step.is_guided for step in steps)
    assert latents.isfinite().all()


def test_undefined_estimate_requires_pass():
    cache = StepCache(step_count=5, policy=10)
    constant = torch.zeros(1, 1, 1, 2, 2)
    for _ in range(2):
        cache.update(constant, cache.start_step(constant))
    assert cache.start_step(constant).all()


def test_fixed_schedule_is_counted_on_meta_tensors():
    model = OpticaTransformer.create_on_meta(SMALL_CONFIG).bfloat16()
    inputs = create_random_inputs(model.config, position_count=2, batch_size=1, grid=(30, 52))
    inputs["noisy"] = inputs["noisy"].to("meta")
    steps = []

    def count_flops(**options):
        def run():
            steps[:] = run_rollout(model, inputs, sampling=SamplingConfig(5), **options)[1]

        return count_call_costs(run).flops

    full_flops = count_flops()
    cached_flops = count_flops(step_cache=FixedStepSchedule(4), guidance_reuse=0.4)
    assert [step.is_computed[0] for step in steps] == [True, True, False, True, True]
    assert cached_flops / full_flops == pytest.approx((2 + 2 * 0.5) / 5, abs=0.02)


def test_fixed_schedule_has_warmup_then_even_spacing():
    expected = [*range(10), 12, 16, 19, 22, 26, 29, 32, 36, 39, 42, 46, 49]
    assert FixedStepSchedule(22).list_computed_steps(50) == expected
    assert FixedStepSchedule(1).list_computed_steps(1) == [0]
    model, inputs = create_case(position_count=1)
    _, steps = run_rollout(model, inputs, step_cache=FixedStepSchedule(5))
    assert [index for index, step in enumerate(steps) if all(step.is_computed)] == [0, 1, 2, 6, 10]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"step_cache": -0.1}, "step_cache must be from 0 to 10, not -0.1"),
        ({"step_cache": math.nan}, "step_cache must be from 0 to 10, not nan"),
        ({"step_cache": True}, "step_cache must be a number from 0 to 10, not True"),
        ({"guidance_reuse": 25}, "guidance_reuse must be from 0 to 1, not 25"),
        ({"guidance_reuse": "0.5"}, "guidance_reuse must be a number from 0 to 1, not '0.5'"),
        ({"step_cache": 0.1, "sigmas": (1, 0.5)}, "step_cache must be omitted or 0.*new noise"),
        ({"step_cache": FixedStepSchedule(10)}, "computed_step_count must be from 11 to 50"),
    ],
)
def test_invalid_setting_is_rejected_before_first_chunk(options, message):
    model, inputs = create_case()
    with pytest.raises(ConfigError, match=message):
        rollout(model, inputs["noisy"], inputs["text"], inputs["text_mask"], guidance=1, **options)
