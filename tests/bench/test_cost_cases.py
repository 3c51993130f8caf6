"""The 2B model's counted costs against their targets. No measured time is asserted."""

import dataclasses
import functools

import pytest

from optica.bench.cases.costs import build_meta_model, count_clip_cost
from optica.bench.cases.fast import get_fast_workloads
from optica.bench.runner import get_counted_cases
from optica.bench.workloads import SCALES, generate_latents
from optica.config.generation import FixedStepSchedule, ReuseConfig, SamplingConfig
from optica.ops.backend import use_backend
from optica.profiling.cost_counter import count_call_costs
from optica.profiling.gpu_monitor import PLANNING_GPUS

FULL_SCALE_CASES = get_counted_cases(SCALES["full"])
FAST_WORKLOADS = get_fast_workloads(SCALES["full"])
PLAYBACK_FPS = 16


@functools.cache
def count_case(name):
    return FULL_SCALE_CASES[f"count/{name}"]()


def project_seconds(name, gpu_name):
    return count_case(name).estimate_roofline_seconds(PLANNING_GPUS[gpu_name].peak_rates)


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend, softmax_layers, steps, options",
    [
        ("plain", (1,), 3, {}),
        ("kernels", (2, 3, 4), 3, {"fp8": True, "fp8_attention": True}),
        ("kernels", (1,), 8, {"reuse": ReuseConfig(FixedStepSchedule(5), guidance_reuse=0.25)}),
    ],
    ids=["plain", "fp8", "step cache and guidance reuse"],
)
def test_memoized_clip_cost_equals_full_trace(backend, softmax_layers, steps, options):
    video = SCALES["smoke"].videos["toy"]
    config = dataclasses.replace(video.config, num_layers=5, softmax_layers=softmax_layers)
    video = dataclasses.replace(video, config=config, frames=8)
    sampling = SamplingConfig(steps=steps)
    model = build_meta_model(video)
    with use_backend(backend):
        expected = count_call_costs(lambda: generate_latents(model, video, sampling, **options))
    actual = count_clip_cost(video, sampling, backend, **options)
    assert actual.launches == expected.launches
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    omitted_bytes = expected.peak_bytes + weight_bytes - actual.peak_bytes
    chunk_bytes = video.sample_noise(model.device)[0].nbytes
    assert omitted_bytes in (0, chunk_bytes)  # the solver's previous prediction


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, expected_flops",
    [
        ("clip/480p", 20.2e15),
        ("clip/256p", 2.57e15),
        ("4-steps/480p", 0.93e15),
        ("training/480p", 0.99e15),
        ("clip/480p/plain", 23.4e15),
    ],
)
def test_flops_match_analytic_count(name, expected_flops):
    assert count_case(name).flops == pytest.approx(expected_flops, rel=0.03)


@pytest.mark.slow
def test_image_mode_decode_flops():
    assert 0.11e15 < count_case("decode/480p").flops < 0.14e15


@pytest.mark.slow
def test_video_mode_decode_flops_are_below_diffusers_275_tflop():
    assert 250e12 < count_case("video-decode").flops < 265e12


@pytest.mark.parametrize("block", ["linear", "softmax", "linear/fp8", "softmax/fp8", "sana"])
def test_block_has_at_most_24_launches(block):
    assert 10 < len(count_case(f"block/{block}").launches) <= 24


@pytest.mark.slow
def test_block_traffic_is_below_one_third_of_diffusers():
    assert 0.1 < count_case("block/sana").bytes / count_case("block/sana/diffusers").bytes < 1 / 3


@pytest.mark.slow
def test_480p_generation_peak_memory_is_below_12_gb():
    assert 8e9 < count_case("clip/480p").peak_bytes + count_case("decode/480p").peak_bytes < 12e9


@pytest.mark.slow
def test_activation_checkpointing_adds_forward_flops_without_temporal_convs():
    flop_ratio = count_case("training/480p/recomputed").flops / count_case("training/480p").flops
    assert 1.27 < flop_ratio < 1.3


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, target_fps",
    [
        ("4-steps/480p", 70),
        ("2-steps/480p", 115),
        ("longsana/4-steps", 120),
        ("longsana/2-steps", 190),
    ],
)
def test_fast_projects_10_percent_inside_h100_fps_target(name, target_fps):
    target_seconds = FAST_WORKLOADS[name].frame_count / target_fps
    assert project_seconds(f"fast/{name}", "H100") < 0.9 * target_seconds


@pytest.mark.slow
def test_fast_sana_clip_projects_10_percent_inside_h100_target():
    assert project_seconds("fast/sana/clip", "H100") < 0.9 * 5.5


@pytest.mark.slow
def test_fast_optica_count_has_every_pass_and_tiny_decoder():
    expected_flops = count_case("4-steps/480p").flops + count_case("tiny-decode").flops
    assert count_case("fast/4-steps/480p").flops == pytest.approx(expected_flops, rel=0.01)


@pytest.mark.slow
def test_fast_sana_count_has_22_guided_steps():
    denoising_flops = count_case("fast/sana/clip").flops - count_case("tiny-video-decode").flops
    assert denoising_flops / count_case("sana/step").flops == pytest.approx(22, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["4-steps/480p", "longsana/4-steps"])
def test_fast_projects_to_real_time_on_h20_with_25_percent_to_spare(name):
    playback_seconds = FAST_WORKLOADS[name].frame_count / PLAYBACK_FPS
    assert project_seconds(f"fast/{name}", "H20") < 0.75 * playback_seconds


@pytest.mark.slow
def test_fast_longsana_peak_memory_is_below_5_gb():
    assert 2e9 < count_case("fast/longsana/4-steps").peak_bytes < 5e9  # the FP8 weights are 2 GB
