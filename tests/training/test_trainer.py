"""The trainer in one process: convergence, batches, the optimizer and process-wide state."""

import warnings
from dataclasses import replace

import pytest
import torch

from optica.config.parsing import apply_overrides
from optica.config.recipe import OptimizerConfig
from optica.data.synthetic import SyntheticSource
from optica.encoders.text import HashTextEncoder
from optica.encoders.vae import IdentityVAE
from optica.recipes.encoders import RecipeEncoders
from optica.training.dataloader import TrainingDataLoader
from optica.training.objectives.flow_matching import BatchBuilder
from optica.training.optimizer import TrainingOptimizer, get_lr_multiplier, orthogonalize_matrices
from tests.utils.training_runs import QUICK_RECIPE, run_training
from tests.utils.video_fixtures import load_step_samples


@pytest.mark.slow
@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("muon_learning_rate", [0.01, None])
def test_loss_decreases(muon_learning_rate, device_type, tmp_path):
    overrides = {"steps": 100, "optimizer": {"muon_learning_rate": muon_learning_rate}}
    metrics = run_training(tmp_path, apply_overrides(QUICK_RECIPE, overrides), device=device_type)
    assert [line["step"] for line in metrics] == list(range(1, 101))
    losses = [line["loss"] for line in metrics]
    assert sum(losses[-3:]) < 0.6 * sum(losses[:3])


@pytest.mark.slow
def test_gradient_accumulation_and_activation_checkpointing_preserve_results(tmp_path):
    low_memory_recipe = replace(QUICK_RECIPE, micro_batch_size=2, checkpoint_blocks=True)
    baseline = run_training(tmp_path / "baseline")
    low_memory = run_training(tmp_path / "low-memory", low_memory_recipe)
    reseeded = run_training(tmp_path / "reseeded", replace(QUICK_RECIPE, seed=1))
    for name in ("loss", "gradient_norm"):
        expected = pytest.approx([line[name] for line in baseline], rel=1e-3)
        assert [line[name] for line in low_memory] == expected
        assert [line[name] for line in reseeded] != expected


def test_training_restores_warning_filters(tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected_filters = list(warnings.filters)
        run_training(tmp_path, replace(QUICK_RECIPE, steps=1))
        assert warnings.filters == expected_filters
    assert not [warning for warning in caught if "torch.distributed" in str(warning.message)]


def test_batches_depend_only_on_step():
    recipe = replace(QUICK_RECIPE, windows=(2, 4), batch_size=50)
    source = SyntheticSource((16, 16), IdentityVAE.compression)
    loader = TrainingDataLoader(
        recipe, source, RecipeEncoders(IdentityVAE(), HashTextEncoder(), None)
    )
    builder = BatchBuilder(recipe, HashTextEncoder().encode(""), torch.device("cpu"))

    def build_step_batch(step_index):
        return builder.build_batch(load_step_samples(loader, step_index))

    out_of_order_batch = build_step_batch(2)
    batches = [build_step_batch(step_index) for step_index in range(3)]
    torch.testing.assert_close(out_of_order_batch, batches[2], rtol=0, atol=0)
    assert batches[0].clean.shape[:3] == (100, 3, 2)
    assert batches[1].clean.shape[:3] == (50, 3, 4)
    first_noise_values = torch.cat([batch.noise[:, 0, 0, 0, 0] for batch in batches])
    assert len(first_noise_values.unique()) == 250
    dropped_prompt_count = sum((batch.text_mask.sum(1) == 1).sum() for batch in batches)
    assert 10 <= dropped_prompt_count <= 40


def test_gradient_clipping_scales_to_max_norm_and_returns_unclipped_norm():
    parameters = {name: torch.nn.Parameter(torch.zeros(1)) for name in "ab"}
    parameters["a"].grad = torch.tensor([3.0])
    parameters["b"].grad = torch.tensor([4.0])
    optimizer = TrainingOptimizer(parameters, OptimizerConfig(max_gradient_norm=0.5), total_steps=1)
    assert optimizer.clip_gradients() == 5
    assert [p.grad.item() for p in parameters.values()] == pytest.approx([0.3, 0.4])


def test_learning_rate_warms_up_and_decays():
    config = OptimizerConfig(warmup_steps=2, decay_share=0.5)
    multipliers = [get_lr_multiplier(config, step_index, 8) for step_index in range(8)]
    assert multipliers == [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]


def test_learning_rate_does_not_decay_by_default():
    assert get_lr_multiplier(OptimizerConfig(), 9999, 10_000) == 1


@pytest.mark.parametrize("shape", [(2, 16, 40), (2, 40, 16)])
def test_orthogonalization_preserves_singular_vectors(shape):
    matrices = torch.randn(shape)
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    singular_values = u.mT @ orthogonalize_matrices(matrices) @ vh.mT
    assert (singular_values - torch.eye(16)).abs().max() < 0.35
