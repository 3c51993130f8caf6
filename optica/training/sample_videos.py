"""Sample videos during training, from the same prompts and noise at every step."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

import optica.data
from optica.distributed.context import DistributedContext
from optica.encoders import load_vae
from optica.generation.pipeline import OpticaPipeline
from optica.model.transformer import OpticaTransformer
from optica.training.training_data import TrainingData
from optica.utils.device import get_default_dtype

_DEFAULT_PROMPT_COUNT = 2

log = logging.getLogger(__name__)


def select_sample_prompts(data: TrainingData, distributed: DistributedContext) -> dict[int, str]:
    """Return this rank's sample prompts, by their index among all of them.

    The prompts are the recipe's `sample_prompts`, or else the captions of the run's first samples.
    """
    prompts = list(data.recipe.sample_prompts)
    if not prompts:
        batches = map(data.dataloader.get_batch_specs, itertools.count())
        specs = itertools.islice(itertools.chain.from_iterable(batches), _DEFAULT_PROMPT_COUNT)
        prompts = [data.source.read_sample(spec).caption for spec in specs]
    indices = range(distributed.rank, len(prompts), distributed.world_size)
    return {index: prompts[index] for index in indices}


def write_sample_videos(
    data: TrainingData,
    state_dict: dict[str, Tensor],
    prompts_by_index: dict[int, str],
    path_prefix: Path,
    device: torch.device,
    on_step: Callable[[], None],
) -> None:
    """Write `<path_prefix>-<index>.mp4` for each prompt, and the prompt to a .txt beside it.

    Running out of GPU memory skips the videos with a warning, so that training continues.

    Args:
        data: Gives the recipe and the encoders.
        state_dict: The weights to generate with, from `export_state_dict`.
        prompts_by_index: The prompts. Each one's index is its seed.
        path_prefix: The directory and the start of the file names.
        device: The device to generate on.
        on_step: Called at each denoising step. It may raise to stop generation.
    """
    # A CUDA graph has a private memory pool, and cannot reuse blocks that training left cached.
    torch.cuda.empty_cache()
    try:
        pipeline = _build_pipeline_on_device(data, state_dict, device)
        for index, prompt in prompts_by_index.items():
            video_path = path_prefix.with_name(f"{path_prefix.name}-{index}.mp4")
            frames = pipeline.stream(prompt, seed=index, on_step=on_step)
            optica.data.write_video(video_path, frames, data.recipe.video.fps)
            video_path.with_suffix(".txt").write_text(prompt + "\n", encoding="utf-8")
        pipeline.release()
    except torch.OutOfMemoryError:
        log.warning("skipped the sample videos %s-*.mp4: %s is out of memory", path_prefix, device)


def _build_pipeline_on_device(
    data: TrainingData, state_dict: dict[str, Tensor], device: torch.device
) -> OpticaPipeline:
    recipe = data.recipe
    model = OpticaTransformer.from_state_dict(recipe.model, state_dict)
    model.to(device, get_default_dtype(device))
    # The run's own VAE is on the CPU if its dataset has cached latents.
    vae = load_vae(recipe.vae, getattr(torch, recipe.vae_dtype), device, recipe.vae_mode)
    return replace(data.build_pipeline(model), vae=vae)
