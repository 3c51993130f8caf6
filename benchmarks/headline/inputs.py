"""The files that the jobs load: pipelines with random weights, a training recipe and a dataset."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.headline.context import JobContext
from optica import OpticaPipeline
from optica.bench import baselines, workloads
from optica.bench.case import BenchmarkConfig
from optica.bench.workloads import VideoWorkload
from optica.config.encoding import VAEMode
from optica.config.generation import GenerationConfig, SamplingConfig, VideoShape
from optica.config.recipe import Recipe
from optica.data import clip_table
from optica.data.manifest import DatasetManifest
from optica.encoders import load_text_encoder, load_vae, tiny_weights
from optica.recipes.encoders import RecipeEncoders
from optica.training.memory_planner import TEXT_TOKEN_COUNT
from optica.utils.safetensors_io import save_tensors

# These paths are relative to `JobContext.input_directory`, as are "optica" and "longsana".
TINY_VAE_FILE = tiny_weights.RELEASED_FILE
RECIPE_FILE = "recipe.yaml"
DATASET_DIRECTORY = "dataset"
PROMPT = " ".join(["word"] * workloads.PROMPT_TOKENS)


def write_inputs(context: JobContext) -> None:
    """Write the tiny VAE, the pipelines `optica` and `longsana`, a recipe and a dataset."""
    config = context.config
    directory = context.input_directory
    directory.mkdir(exist_ok=True)
    save_tensors(tiny_weights.create_random_weights(), directory / TINY_VAE_FILE)
    baselines.build_diffusers_vae(config.scale).save_pretrained(directory / "vae")
    _write_gemma(directory / "gemma", config)
    text_encoder = load_text_encoder(directory / "gemma", config.dtype, config.device)

    def write_pipeline(
        name: str, video: VideoWorkload, vae_mode: VAEMode, sampling: SamplingConfig
    ) -> OpticaPipeline:
        vae = load_vae(directory / "vae", config.dtype, config.device, vae_mode)
        model = workloads.build_random_model(video.config, config.device, config.dtype)
        frame_count = vae.compression.count_pixel_frames(video.frames)
        defaults = GenerationConfig(VideoShape(frame_count, video.height, video.width), sampling)
        pipeline = OpticaPipeline(model, vae, text_encoder, defaults)
        pipeline.save_pretrained(directory / name)
        # The trainer needs 28 GB of free disk space, so the pipelines share their text encoder.
        shutil.rmtree(directory / name / "text_encoder")
        (directory / name / "text_encoder").symlink_to(directory / "gemma")
        return pipeline

    write_pipeline("longsana", config.scale.longsana, "video", workloads.LONGSANA_SAMPLING)
    video = config.scale.primary_video
    pipeline = write_pipeline("optica", video, "image", workloads.FEW_STEP_SAMPLING)
    _write_training_inputs(directory, pipeline, video)


def _write_gemma(directory: Path, config: BenchmarkConfig) -> None:
    """Write Gemma 2 with random weights, and a tokenizer that gives one token for each word."""
    import tokenizers
    import transformers

    with config.device:
        gemma_config = transformers.Gemma2Config(**config.scale.gemma)
        gemma = transformers.AutoModel.from_config(gemma_config, dtype=config.dtype)
    gemma.save_pretrained(directory)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"word": 0, "end": 1}, "word"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    wrapper = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="end")
    wrapper.save_pretrained(directory)


def _write_training_inputs(directory: Path, pipeline: OpticaPipeline, video: VideoWorkload) -> None:
    """Write the recipe `optica-480p` at the size of `video`, and a cached dataset of one clip."""
    shape = pipeline.defaults.video
    recipe = Recipe(vae=str(directory / "vae"), text_encoder=str(directory / "gemma"), video=shape)
    recipe_fields = {
        "model": asdict(video.config),
        "video": {"frames": shape.frames, "height": shape.height, "width": shape.width},
        "stored_dtype": "bfloat16",
        "vae": recipe.vae,
        "text_encoder": recipe.text_encoder,
    }
    (directory / RECIPE_FILE).write_text(json.dumps(recipe_fields))  # JSON is valid YAML

    dataset_directory = directory / DATASET_DIRECTORY
    shard_name = f"{clip_table.SHARD_DIRECTORY}/random.safetensors"
    variant = pipeline.text_encoder.embedding_variant
    text_key = "caption/" + (clip_table.format_key_suffix(variant) if variant else "")
    tensors = {
        "clip/latents": torch.randn(
            video.frames, video.config.in_channels, *video.latent_shape[1:]
        ),
        f"{text_key}text": torch.randn(TEXT_TOKEN_COUNT, video.config.caption_channels),
    }
    (dataset_directory / clip_table.SHARD_DIRECTORY).mkdir(parents=True)
    save_tensors(
        {key: tensor.half() for key, tensor in tensors.items()}, dataset_directory / shard_name
    )
    captions = json.dumps([[PROMPT, shard_name, text_key]])
    with closing(sqlite3.connect(dataset_directory / clip_table.CLIP_TABLE_FILE)) as connection:
        connection.executescript(clip_table.CLIP_TABLE_SCHEMA)
        connection.execute(
            "INSERT INTO clips VALUES (0, 'random.mp4', 0, 0, ?, 0, ?, ?, 'clip/', ?)",
            (video.frames, shape.width / shape.height, shard_name, captions),
        )
        clip_table.store_summary(connection, shape.fps, [shape.size])
        connection.commit()
    encoders = RecipeEncoders(pipeline.vae, pipeline.text_encoder, teacher_vae=None)
    DatasetManifest("videos", encoders.get_dataset_encoding(recipe)).write(dataset_directory)
