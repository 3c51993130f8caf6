"""The built-in recipes, and the variants of the paper's ablation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from optica.config.generation import SamplingConfig, VideoShape
from optica.config.model import ModelConfig
from optica.config.recipe import (
    DEFAULT_IMAGE_CONDITIONING_PROBABILITY,
    ClipConfig,
    OptimizerConfig,
    Recipe,
)

DEFAULT_RECIPE_NAME = "optica-480p"  # equal to `Recipe()`, and the default `base` of a YAML file

_TINY = Recipe(
    model=ModelConfig(
        num_layers=4,
        num_attention_heads=4,
        attention_head_dim=32,
        mlp_ratio=2.0,
        in_channels=3,
        out_channels=3,
        patch_size=(1, 8, 8),
        caption_channels=64,
        temporal_patch=2,
        chunk_size=1,
        softmax_layers=(1, 3),
        rope_theta=(100.0, 20.0, 20.0),
        key_floor=0.1,
        residual_head=True,
    ),
    vae="pixels",
    text_encoder="words",
    video=VideoShape(frames=32, height=64, width=64),
    clips=ClipConfig(
        frames=512
    ),  # so that a few videos get similar weights, whatever their lengths
    sampling=SamplingConfig(steps=10, guidance=1.0, shift=10.0),
    optimizer=OptimizerConfig(
        learning_rate=2e-3,
        muon_learning_rate=2e-3,
        betas=(0.9, 0.98),
        weight_decay=0.05,
        max_gradient_norm=0.1,
        warmup_steps=50,
        decay_share=0.85,
    ),
    scenes=True,
    steps=9_000,
    batch_size=1,
    micro_batch_size=None,
    windows=(8, 8, 8, 32),
    sigma_shift=8.0,
    sigma_spread=1.5,
    checkpoint_blocks=False,
    stored_dtype="float16",
    validation_size=16,
    sample_every=1000,
)

# A patch has fewer values than the hidden size, or a velocity model could not reproduce its noise.
_LANES = replace(
    _TINY,
    model=replace(_TINY.model, num_attention_heads=2, patch_size=(1, 4, 4), temporal_patch=1),
    video=VideoShape(frames=20, height=24, width=24, fps=8),
    sampling=SamplingConfig(steps=10, guidance=1.0, shift=3.0),
    optimizer=replace(_TINY.optimizer, learning_rate=4e-3, muon_learning_rate=4e-3),
    scenes="lanes",
    steps=2_400,
    windows=(1, 4, 1, 20),  # single frames substitute for the paper's pretrained image model
    sigma_shift=5.0,
    sigma_spread=1.0,
    sample_every=None,
)

_OPTICA_256P = Recipe(
    model=ModelConfig(chunk_size=1),
    video=VideoShape(height=192, width=336),
    sampling=SamplingConfig(guidance=6.5),
    steps=54_700,
)
_OPTICA_256P_VIDEO_VAE = replace(
    _OPTICA_256P,
    model=replace(_OPTICA_256P.model, temporal_patch=1, first_chunk_size=1),
    vae_mode="video",
    video=replace(_OPTICA_256P.video, frames=81),
)

# The ablation variants, as overrides of a CRP model's config.
_X0_OVERRIDES = {"free_branch": False, "residual_head": False}
_CAUSAL_OVERRIDES = _X0_OVERRIDES | {"prediction_type": "velocity"}
_SINGLE_CHUNK_OVERRIDES = {"chunk_size": None, "first_chunk_size": None, "temporal_conv": "centred"}
# Each of these removes a component of CRP, and retains the base model's `residual_head`.
COMPONENT_ABLATIONS: dict[str, Mapping[str, Any]] = {
    "no-fusion": {"latent_fusion": False},
    "no-compose": {"compose": False},
    "no-both": {"latent_fusion": False, "compose": False},
    "no-stop-gradient": {"stop_gradient": False},
}
ABLATION_VARIANTS: dict[str, Mapping[str, Any]] = {
    "bidirectional": _CAUSAL_OVERRIDES | _SINGLE_CHUNK_OVERRIDES,
    "causal": _CAUSAL_OVERRIDES,
    "x0": _X0_OVERRIDES,
    "crp": {"residual_head": False},
    "crp-head": {"residual_head": True},
    **COMPONENT_ABLATIONS,
}


def _build_ablation_recipe(base: Recipe, variant: str) -> Recipe:
    """Return the recipe of one row in the paper's ablation tables, which train on 4M clips."""
    return replace(base, model=replace(base.model, **ABLATION_VARIANTS[variant]), steps=31_250)


ABLATION_RECIPES = {
    **{
        f"ablation-{variant}": _build_ablation_recipe(_OPTICA_256P_VIDEO_VAE, variant)
        for variant in ABLATION_VARIANTS
        if variant != "crp-head"
    },
    "ablation-image-vae": _build_ablation_recipe(_OPTICA_256P, "crp"),
}

# The align and adapt stages share one dataset, to which a video contributes one frame per second.
_IMAGE_SHAPE = VideoShape(frames=1, height=256, width=256, fps=1)
_IMAGE_CLIPS = ClipConfig(frames=16)
_FINETUNE = Recipe(stage="tune", optimizer=OptimizerConfig(learning_rate=1e-5), steps=3_900)
_SMALL_FINETUNE = replace(
    _TINY,
    stage="tune",
    optimizer=replace(_TINY.optimizer, learning_rate=5e-4, muon_learning_rate=5e-4),
    steps=1_500,
)

RECIPES = {
    "tiny": _TINY,
    "small": replace(
        _TINY,
        video=VideoShape(frames=32, height=48, width=80),
        sampling=replace(_TINY.sampling, guidance=1.5),
        scenes=False,
        steps=3_500,
    ),
    "lanes": _LANES,
    "align": Recipe(
        stage="align",
        video=_IMAGE_SHAPE,
        clips=_IMAGE_CLIPS,
        optimizer=OptimizerConfig(learning_rate=1e-3, warmup_steps=20, decay_share=0.5),
        steps=2_000,
        micro_batch_size=None,
        save_every=2_000,
        sample_every=None,
    ),
    "adapt": Recipe(
        stage="adapt", video=_IMAGE_SHAPE, clips=_IMAGE_CLIPS, steps=7_800, micro_batch_size=32
    ),
    "optica-256p": _OPTICA_256P,
    "optica-256p-video-vae": _OPTICA_256P_VIDEO_VAE,
    DEFAULT_RECIPE_NAME: Recipe(),
    "optica-finetune": _FINETUNE,
    "lora": Recipe(
        stage="tune",
        lora_rank=32,
        optimizer=OptimizerConfig(learning_rate=2e-4, warmup_steps=50),
        steps=1_000,
        batch_size=4,
        save_every=100,
        validate_every=100,
        validation_size=16,
        sample_every=250,
    ),
    "image-to-video": replace(_FINETUNE, image_share=DEFAULT_IMAGE_CONDITIONING_PROBABILITY),
    "image-to-video-small": replace(
        _SMALL_FINETUNE, image_share=DEFAULT_IMAGE_CONDITIONING_PROBABILITY
    ),
    "distill": replace(_FINETUNE, stage="distill", batch_size=32, steps=4_000),
    "distill-small": replace(_SMALL_FINETUNE, stage="distill", steps=800),
    **ABLATION_RECIPES,
}
