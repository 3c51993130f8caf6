"""The noise schedule, the solver, classifier-free guidance and the loss."""

import math

import pytest
import torch

from optica import ModelConfig
from optica.flow.guidance import apply_classifier_free_guidance, convert_velocity_to_x0
from optica.flow.loss import add_noise, compute_flow_losses, sample_training_sigmas
from optica.flow.schedule import get_sampling_sigmas
from optica.flow.solver import solve_dpm
from optica.model.transformer import Prediction
from tests.utils.common import compute_relative_error


@pytest.mark.parametrize("steps, shift", [(1, 7), (2, 7), (3, 3), (20, 1), (50, 7)])
def test_solver_matches_diffusers(steps, shift):
    from diffusers import DPMSolverMultistepScheduler

    def predict_x0(noisy, sigma):
        return torch.tanh(noisy) * (1 - sigma / 2)

    scheduler = DPMSolverMultistepScheduler(
        use_flow_sigmas=True, flow_shift=shift, prediction_type="sample"
    )
    scheduler.set_timesteps(steps)
    sigmas = get_sampling_sigmas(steps, shift)
    assert [math.floor(1000 * sigma) for sigma in sigmas[:-1]] == scheduler.timesteps.tolist()

    noise = torch.randn(100)
    expected = noise
    for timestep, sigma in zip(scheduler.timesteps, sigmas[:-1], strict=True):
        expected = scheduler.step(predict_x0(expected, sigma), timestep, expected).prev_sample
    *_, actual = solve_dpm(predict_x0, noise, sigmas)
    assert compute_relative_error(actual, expected) < 1e-5


def test_solver_matches_analytic_gaussian_flow():
    data_std = 2

    def compute_noisy_variance(sigma):
        return (data_std * (1 - sigma)) ** 2 + sigma**2

    def predict_x0(noisy, sigma):  # the posterior mean
        return noisy * data_std**2 * (1 - sigma) / compute_noisy_variance(sigma)

    noise = torch.randn(100)
    sigmas = get_sampling_sigmas(1000, 7)
    *_, actual = solve_dpm(predict_x0, noise, sigmas)
    expected = data_std * noise / math.sqrt(compute_noisy_variance(sigmas[0]))
    assert compute_relative_error(actual, expected) < 1e-4


def test_training_sigmas_are_shifted_logit_normal():
    generator = torch.Generator().manual_seed(0)
    logits = sample_training_sigmas(10_001, shift=3.0, logit_std=1.0, generator=generator).logit()
    assert logits.mean().item() == pytest.approx(math.log(3), abs=0.03)
    assert logits.std().item() == pytest.approx(1, abs=0.03)


def test_add_noise_uses_each_position_sigma():
    clean = torch.zeros(1, 1, 4, 1, 1)
    noisy = add_noise(clean, torch.ones_like(clean), torch.tensor([[0.25, 1]]))
    assert noisy.flatten().tolist() == [0.25, 0.25, 1, 1]


@pytest.mark.parametrize("guidance_scale, expected", [(0, 1), (1, 3), (2.5, 6)])
def test_guidance_extrapolates_from_unconditional(guidance_scale, expected):
    guided = apply_classifier_free_guidance(torch.tensor(3.0), torch.tensor(1.0), guidance_scale)
    assert guided.item() == expected


def test_velocity_conversion_inverts_add_noise():
    clean, noise = torch.randn(2, 1, 4, 2, 2, 2)
    noisy = add_noise(clean, noise, torch.tensor([[0.3]]))
    assert compute_relative_error(convert_velocity_to_x0(noise - clean, noisy, 0.3), clean) < 1e-6


def test_velocity_target_is_noise_minus_x0():
    clean, noise = torch.randn(2, 1, 4, 4, 2, 2)
    config = ModelConfig(prediction_type="velocity", free_branch=False)
    losses = compute_flow_losses(config, Prediction(free=None, final=noise - clean), clean, noise)
    assert losses.keys() == {"final"}
    assert losses["final"].tolist() == [[0] * 4]
