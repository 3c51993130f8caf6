"""`Trainer.train_step` on the kernels. It needs only torch, so that GPU validation can run it."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from optica import ModelConfig
from optica.config.generation import VideoShape
from optica.config.recipe import OptimizerConfig, Recipe
from optica.data.buckets import AspectBucket
from optica.data.sources import EncodedSample
from optica.distributed.fsdp import apply_fsdp
from optica.encoders.vae import IdentityVAE
from optica.ops.backend import use_backend
from optica.recipes.encoders import RecipeEncoders
from optica.training import trainer as trainer_module
from optica.training.checkpoint.run_manifest import RunManifest
from optica.training.dataloader import TrainingDataLoader
from optica.training.memory_planner import TEXT_TOKEN_COUNT, TrainingCostModel
from optica.training.model_setup import build_model
from optica.training.objectives import flow_matching
from optica.training.options import TrainerOptions
from optica.training.training_data import TrainingData
from optica.training.transforms.activation_checkpointing import apply_activation_checkpointing
from optica.training.transforms.float8 import apply_float8
from tests.utils.common import create_random_model

HIGH_LR_CONFIG = OptimizerConfig(learning_rate=2e-3, muon_learning_rate=2e-3, warmup_steps=1)


@pytest.fixture
def train_on_one_clip(tmp_path, monkeypatch):
    """A function that trains a given model on one random clip, and returns each step's loss."""
    monkeypatch.setattr(RunManifest, "write", lambda *_: None)  # recipe.yaml would need PyYAML
    monkeypatch.setattr(TrainingData, "compute_fingerprints", lambda _: {})
    monkeypatch.setattr(trainer_module, "check_disk_space", lambda *_: None)

    def train_model(model, recipe, latent_shape=(8, 4, 6), token_count=3):
        generator = torch.Generator().manual_seed(0)
        latents = torch.randn(model.config.in_channels, *latent_shape, generator=generator)
        text = torch.randn(token_count, model.config.caption_channels, generator=generator)
        source = SimpleNamespace(
            buckets=[AspectBucket(latent_shape[1:], range(1))],
            read_sample=lambda _: EncodedSample(latents, text),
        )
        text_encoder = SimpleNamespace(encode=lambda *_, **__: text[:1])
        encoders = RecipeEncoders(IdentityVAE(), text_encoder, None)
        recipe = replace(recipe, checkpoint_blocks=False)  # the model is already configured
        data = TrainingData(recipe, encoders, source, TrainingDataLoader(recipe, source, encoders))
        monkeypatch.setattr(trainer_module, "build_model", lambda *_: model)
        trainer = trainer_module.Trainer(data, tmp_path, model.device, TrainerOptions())
        with torch.enable_grad():
            return [trainer.train_step()["loss"] for _ in range(recipe.steps)]

    return train_model


@pytest.fixture
def single_rank_group(device):
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module .* returned a view")
def test_bf16_losses_match_fp32_on_each_backend(
    device, single_rank_group, train_on_one_clip, monkeypatch
):
    initial_model = create_random_model(attention_head_dim=32).to(device)
    recipe = Recipe(
        initial_model.config, video=VideoShape(8), optimizer=HIGH_LR_CONFIG, steps=12, batch_size=2
    )

    def compute_losses(backend, use_bf16, use_fsdp=False):
        monkeypatch.setattr(flow_matching, "AUTOCAST_DEVICES", {device.type} if use_bf16 else set())
        model = copy.deepcopy(initial_model)
        if use_fsdp:
            apply_activation_checkpointing(model, 1)
            apply_fsdp([*model.transformer_blocks, model], 1, 1, torch.bfloat16, device)
        with use_backend(backend):
            return train_on_one_clip(model, replace(recipe, steps=2 if use_fsdp else 12))

    expected = compute_losses("reference", use_bf16=False)
    reference_losses = compute_losses("reference", use_bf16=True)
    kernel_losses = compute_losses("kernels", use_bf16=True)
    fsdp_losses = compute_losses("kernels", use_bf16=True, use_fsdp=True)
    assert expected[-1] < 0.8 * expected[0]
    assert reference_losses != expected
    assert kernel_losses != reference_losses
    assert reference_losses == pytest.approx(expected, rel=0.02)
    assert kernel_losses == pytest.approx(expected, rel=0.02)
    assert fsdp_losses == pytest.approx(expected[:2], rel=0.02)


@pytest.mark.gpu
def test_compiled_fp8_losses_match_bf16(train_on_one_clip):
    pytest.importorskip("torchao")
    bf16_model = create_random_model(attention_head_dim=32, mlp_ratio=2.0).cuda()
    recipe = Recipe(
        bf16_model.config, video=VideoShape(8), optimizer=HIGH_LR_CONFIG, steps=6, batch_size=2
    )
    fp8_model = copy.deepcopy(bf16_model)
    apply_float8(fp8_model, fp8_model.device)
    apply_activation_checkpointing(fp8_model, 1)
    expected = train_on_one_clip(bf16_model, recipe)
    actual = train_on_one_clip(fp8_model, recipe)
    assert actual != expected
    assert actual == pytest.approx(expected, rel=0.05)


@pytest.mark.gpu
def test_estimated_memory_matches_gpu_peak_at_480p(train_on_one_clip):
    latent_shape = (80, 60, 104)
    config = ModelConfig(num_layers=4, softmax_layers=(3,))
    recipe = Recipe(config, steps=2, batch_size=2, prompt_dropout=0)
    gpu = torch.device("cuda")
    initial_bytes = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model = build_model(recipe, gpu, world_size=1, checkpointed_block_count=2)
    train_on_one_clip(model, recipe, latent_shape, TEXT_TOKEN_COUNT)
    cost_model = TrainingCostModel.for_device(gpu, recipe, world_size=1)
    expected = cost_model.estimate_memory(latent_shape, checkpointed_block_count=2).total
    assert torch.cuda.max_memory_allocated() - initial_bytes == pytest.approx(expected, rel=0.1)
