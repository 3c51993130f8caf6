"""Distillation, and training with image conditioning."""

import signal
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from optica import OpticaPipeline
from optica.config.generation import SamplingConfig
from optica.config.recipe import Recipe
from optica.data.sources import EncodedSample, SampleSpec
from optica.errors import ShutdownRequested
from optica.flow.loss import add_noise
from optica.generation.serialization import BUNDLED_MODEL
from optica.recipes.loading import load_recipe
from optica.training.memory_planner import TrainingCostModel
from optica.training.objectives import flow_matching
from optica.training.objectives.distillation import (
    DistillationObjective,
    get_student_sampling,
    get_teacher_sigmas,
)
from optica.training.objectives.flow_matching import BatchBuilder, FlowMatchingObjective
from tests.utils.common import (
    SMALL_CONFIG,
    compute_relative_error,
    create_random_inputs,
    create_random_model,
    run_guided_rollout,
)
from tests.utils.training_runs import (
    QUICK_RECIPE,
    assert_runs_identical,
    call_at_step,
    read_losses,
    run_on_ranks,
    run_training,
)

CPU = torch.device("cpu")
TEACHER_RECIPE = replace(QUICK_RECIPE, image_share=0.5, sampling=SamplingConfig(4, 2.0, 3.0))


def create_samples(sample_count=2, position_count=5, is_image_conditioned=False):
    frame_count = 2 * position_count
    samples = []
    for sample_index in range(sample_count):
        spec = SampleSpec(
            seed=0,
            sample_index=sample_index,
            bucket=None,
            clip_index=0,
            latent_frame_count=frame_count,
            is_image_conditioned=is_image_conditioned,
        )
        samples.append((spec, EncodedSample(torch.randn(4, frame_count, 2, 2), torch.randn(3, 12))))
    return samples


@pytest.mark.parametrize(
    "is_image_conditioned, chunk_lengths, final_frame_count",
    [(False, [2, 2, 1], 6), (True, [2, 2], 8)],
)
def test_batch_has_one_sigma_per_chunk_and_loss_on_each_denoised_frame(
    is_image_conditioned, chunk_lengths, final_frame_count
):
    recipe = Recipe(SMALL_CONFIG)
    empty_prompt = torch.ones(1, 12)
    samples = create_samples(is_image_conditioned=is_image_conditioned)
    batch = BatchBuilder(recipe, empty_prompt, CPU).build_batch(samples)
    _, run_lengths = batch.sigma[0].unique_consecutive(return_counts=True)
    assert run_lengths.tolist() == chunk_lengths
    if is_image_conditioned:
        _, first_sample = samples[0]
        frames = torch.cat([batch.image, batch.clean], dim=2)
        assert torch.equal(frames[0], first_sample.latents[:, 1:])
    output = FlowMatchingObjective(recipe, empty_prompt, CPU)(create_random_model(), samples)
    frame_counts = {name: losses.shape[1] for name, losses in output.values.items()}
    assert frame_counts == {"loss_free": 2 * sum(chunk_lengths), "loss_final": final_frame_count}


@pytest.mark.parametrize(
    "overrides, expected",
    [
        ({}, 0.25),
        ({"image_share": 0}, 0),
        ({"video": {"frames": 1}}, 0),
        ({"model": {"chunk_size": None}}, 0),
    ],
)
def test_image_share_is_inherited_where_supported(overrides, expected):
    assert load_recipe("lora", {"init": str(BUNDLED_MODEL), **overrides}).image_share == expected


@pytest.mark.slow
def test_distillation_flops_include_no_grad_passes():
    def count_flops(stage, guidance_scale):
        config = replace(Recipe().model, num_layers=2, softmax_layers=(1,))
        recipe = Recipe(config, stage=stage, sampling=SamplingConfig(8, guidance_scale))
        return TrainingCostModel(recipe, world_size=1).count_sample_flops((16, 60, 104))

    tune_flops = count_flops("tune", 1)
    unguided_flops = count_flops("distill", 1)
    guided_flops = count_flops("distill", 2)
    # A forward pass is a third of a step. Distillation adds the teacher's, the student's and that
    # of the student's free branch. Guidance adds one more of the teacher's.
    assert 1.7 < unguided_flops / tune_flops < 2
    assert 0.25 < (guided_flops - unguided_flops) / tune_flops < 0.36


def test_student_sigmas_are_subset_of_teacher_sigmas():
    recipe = Recipe(sampling=SamplingConfig(50, 9.5, 7))
    teacher_sigmas = get_teacher_sigmas(recipe)
    student_sampling = get_student_sampling(recipe)
    assert len(teacher_sigmas) == 53
    assert student_sampling.sigmas == tuple(teacher_sigmas[:52:13])
    assert student_sampling.steps == 4
    assert student_sampling.guidance == 1


def take_euler_step(x, x0, sigma, next_sigma):
    return x0 + (x - x0) * next_sigma / sigma if next_sigma < sigma else x


@pytest.mark.parametrize("sigma_index", [0, 2, 4, 5])
@pytest.mark.parametrize("prediction_type", ["x0", "velocity"])
@torch.no_grad()
def test_target_matches_guided_teacher_step_then_student_step(prediction_type, sigma_index):
    teacher = create_random_model(prediction_type=prediction_type)
    student = create_random_model(prediction_type=prediction_type)
    recipe = Recipe(teacher.config, sampling=SamplingConfig(6, 3.0, 2.0), student_steps=2)
    empty_prompt = torch.randn(1, 12)
    sigmas = get_teacher_sigmas(recipe)
    sigma = sigmas[sigma_index]
    next_sigma = sigmas[sigma_index + 1]
    end_sigma = sigmas[3 if sigma_index < 3 else 6]
    batch = BatchBuilder(recipe, empty_prompt, CPU).build_batch(create_samples(1, 4))
    batch = batch._replace(sigma=torch.full((1, 4), sigma))
    noisy = add_noise(batch.clean, batch.noise, batch.sigma)
    objective = DistillationObjective(recipe, empty_prompt, teacher)
    targets = objective.compute_targets(student, batch, noisy)

    def predict_x0(model, x, sigma, text, branch):
        rounded_sigma = torch.full((1, 4), round(sigma, 3))
        prediction = model(x, rounded_sigma, text, torch.ones(text.shape[:2]), clean=batch.clean)
        output = getattr(prediction, branch)
        return output if prediction_type == "x0" else x - sigma * output

    for branch in ("free", "final"):
        conditional = predict_x0(teacher, noisy, sigma, batch.text, branch)
        unconditional = predict_x0(teacher, noisy, sigma, empty_prompt[None], branch)
        x = take_euler_step(noisy, 3 * conditional - 2 * unconditional, sigma, next_sigma)
        student_x0 = predict_x0(student, x, next_sigma, batch.text, branch)
        expected = take_euler_step(x, student_x0, next_sigma, end_sigma)
        actual = take_euler_step(noisy, getattr(targets, branch), sigma, end_sigma)
        assert compute_relative_error(actual, expected) < 1e-5


def test_distillation_loss_in_bf16_matches_fp32(monkeypatch):
    teacher = create_random_model()
    student = create_random_model()
    samples = create_samples()
    objective = DistillationObjective(Recipe(SMALL_CONFIG), torch.ones(1, 12), teacher)
    expected = objective(student, samples).compute_total_loss()
    monkeypatch.setattr(flow_matching, "AUTOCAST_DEVICES", {"cpu"})
    teacher.bfloat16()
    actual = objective(student, samples).compute_total_loss()
    assert 0 < compute_relative_error(actual, expected) < 0.05


def test_student_sampler_is_first_order_and_deterministic():
    model = create_random_model()
    inputs = create_random_inputs(model.config, position_count=2, batch_size=1, grid=(1, 1))
    expected = inputs["noisy"]
    with torch.no_grad():
        for sigma, next_sigma in pairwise((1.0, 0.8, 0.5, 0)):
            x0 = model(
                expected, torch.full((1, 2), sigma), inputs["text"], inputs["text_mask"]
            ).final
            expected = x0.lerp(expected, next_sigma / sigma)
    actual = run_guided_rollout(
        model, inputs, steps=3, guidance=1, sigmas=(1.0, 0.8, 0.5), fresh_noise=False
    )
    assert compute_relative_error(actual, expected) < 1e-5


@pytest.mark.slow
def test_student_runs_20_times_fewer_passes_than_guided_teacher():
    model = create_random_model()
    inputs = create_random_inputs(model.config, position_count=20, batch_size=1, grid=(1, 1))

    def count_batch_rows(**sampling):
        batch_sizes = []
        first_block = model.transformer_blocks[0]
        with first_block.register_forward_pre_hook(
            lambda _, args: batch_sizes.append(len(args[0]))
        ):
            run_guided_rollout(model, inputs, **sampling)
        return sum(batch_sizes)

    student_sigmas = get_student_sampling(Recipe()).sigmas
    student_row_count = count_batch_rows(steps=4, guidance=1, sigmas=student_sigmas)
    assert 0 < 20 * student_row_count <= count_batch_rows(steps=50)


@pytest.fixture(scope="module")
def teacher_directory(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("teacher") / "run"
    run_training(run_directory, TEACHER_RECIPE)
    return run_directory / "model"


def test_distill_command_stores_student_sampler(teacher_directory, run_cli):
    flags = "--steps 2 --student-steps 2 --windows [] --device cpu"
    command = f"distill {teacher_directory} --output student {flags}"
    assert run_cli(command).exit_code == 0
    defaults = OpticaPipeline.from_pretrained("student/model").defaults
    assert defaults.from_image
    assert defaults.sampling.guidance == 1
    assert defaults.sampling.steps == 2
    assert defaults.sampling.sigmas == pytest.approx((1, 0.75), abs=1e-3)
    assert run_cli("generate red --model student/model").exit_code == 0
    assert "has completed its 2 steps" in run_cli(command).stdout
    assert "distilled already" in run_cli("distill student/model --output again").stderr


def test_distill_command_rejects_init_flag(run_cli):
    assert "pass the model as MODEL" in run_cli("distill --init model --output run").stderr


def test_distill_command_needs_data_for_model_of_other_dataset(teacher_directory, run_cli):
    pipeline = OpticaPipeline.from_pretrained(teacher_directory)
    pipeline.text_encoder.vocabulary = {"cat"}
    pipeline.save_pretrained("cats")
    assert "needs --data" in run_cli("distill cats --output student").stderr


@pytest.fixture(scope="module")
def student_recipe(teacher_directory):
    return replace(TEACHER_RECIPE, init=str(teacher_directory), stage="distill", save_every=2)


@pytest.fixture(scope="module")
def uninterrupted_run(student_recipe, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("student")
    run_training(run_directory, student_recipe)
    return run_directory


@pytest.mark.distributed
def test_distillation_on_two_ranks_matches_single_process(
    student_recipe, uninterrupted_run, tmp_path
):
    run_on_ranks(2, tmp_path / "run", student_recipe)
    assert read_losses(tmp_path / "run") == pytest.approx(read_losses(uninterrupted_run), rel=1e-3)


@pytest.mark.slow
def test_resumed_distillation_is_bitwise_identical(student_recipe, uninterrupted_run, tmp_path):
    send_sigterm = call_at_step(2, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(ShutdownRequested):
        run_training(tmp_path, student_recipe, send_sigterm)
    run_training(tmp_path, student_recipe)
    assert_runs_identical(uninterrupted_run, tmp_path)
