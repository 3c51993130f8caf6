"""The options of a generation job, and their validation against a model's configs."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from optica.config.encoding import VAEDtype
from optica.config.generation import MAX_FRAME_COUNT, count_positions, round_up_frame_count
from optica.data.io.video_writer import validate_output_fps, validate_output_size
from optica.encoders.fingerprint import fingerprint_pipeline
from optica.encoders.vae_loading import has_wan_latents, load_vae
from optica.errors import ConfigError
from optica.generation.fast import (
    STORED_VAE_NAME,
    LoadSettings,
    log_fast_settings,
    resolve_load_settings,
    resolve_step_settings,
)
from optica.generation.noise import check_seed
from optica.generation.pipeline import OpticaPipeline
from optica.generation.serialization import download_pipeline, read_pipeline_metadata
from optica.generation.timeline import Timeline
from optica.generation.vae_replacement import check_vae_replacement
from optica.utils.device import get_default_dtype, resolve_device
from optica.utils.filesystem import PathLike
from optica.utils.hub import HubKwargs


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """The flags that `optica generate`, `serve` and `vbench generate` share.

    A field that is None takes the model's default, or the value that `fast` selects. The fields
    that are not listed here are as in `OpticaPipeline.from_pretrained` and `OpticaPipeline.stream`.

    Attributes:
        model: A pipeline directory or a hub id. None is the bundled model.
        seconds: The duration, in place of `num_frames`. The model generates the next valid number
            of frames, and the output is trimmed to this duration.
        vae_dtype: The name of the VAE's dtype.
    """

    model: PathLike | None = None
    revision: str | None = None
    subfolder: str | None = None
    num_frames: int | None = None
    seconds: float | None = None
    height: int | None = None
    width: int | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    flow_shift: float | None = None
    negative_prompt: str = ""
    window: int | None = None
    anchor: bool = False
    seed: int = 0
    fast: bool = False
    vae: PathLike | None = None
    vae_dtype: VAEDtype | None = None
    fp8: bool | None = None
    fp8_attention: bool | None = None
    offload_weights: bool | None = None
    step_cache: float | None = None
    guidance_reuse: float | None = None
    device: str | None = None


class GenerationRequest:
    """Options that are resolved and validated from a model's configs, before any weights load.

    Attributes:
        options: The unresolved options.
        output_shape: The shape of the output, after trimming to `options.seconds`.
        sampling: The solver's settings.
        is_causal: Whether the model generates chunk by chunk, and so can stream.
        step_count: The number of denoising steps in all chunks of one text-to-video output.
        max_prefix_frame_count: An upper bound on the frames used from a conditioning video.
        pipeline_kwargs: The arguments of `OpticaPipeline.stream`, except the prompt and the seed.

    Raises:
        InputError: An option is invalid for the model, or the model's configs cannot be read.
    """

    def __init__(self, options: GenerationOptions) -> None:
        self.options = options
        metadata = read_pipeline_metadata(options.model, **self._hub_kwargs)
        self._metadata = metadata
        defaults = metadata.pipeline_config
        model_config = metadata.model_config

        output_frame_count = options.num_frames
        generated_frame_count = options.num_frames
        if options.seconds is not None:
            if options.num_frames is not None:
                raise ConfigError("pass num_frames or seconds, not both")
            output_frame_count = _convert_seconds_to_frames(options.seconds, defaults.video.fps)
            generated_frame_count = round_up_frame_count(
                output_frame_count, model_config, metadata.compression
            )
        settings = defaults.given(
            frames=generated_frame_count,
            height=options.height,
            width=options.width,
            steps=options.num_inference_steps,
            guidance=options.guidance_scale,
            shift=options.flow_shift,
        )
        shape = settings.video
        shape.check_divisibility(model_config, metadata.compression)
        check_seed(options.seed)

        self.output_shape = replace(shape, frames=output_frame_count or shape.frames)
        self.sampling = settings.sampling
        self.is_causal = model_config.chunk_size is not None
        position_count = count_positions(shape.frames, model_config, metadata.compression)
        timeline = Timeline.from_position_count(model_config, position_count)
        self.step_count = self.sampling.steps * timeline.generated_chunk_count
        trained_frame_count = defaults.get_nearest_trained_shape(shape).frames
        self.max_prefix_frame_count = max(options.window or 0, trained_frame_count)

        self._step_settings = resolve_step_settings(
            model_config,
            self.sampling,
            fast=options.fast,
            step_cache=options.step_cache,
            guidance_reuse=options.guidance_reuse,
        )

        # A batch stores these in settings.json, where the optional ones are absent unless set.
        self.pipeline_kwargs: dict[str, Any] = {
            "negative_prompt": options.negative_prompt,
            **settings.to_pipeline_kwargs(),
            **self._step_settings.to_pipeline_kwargs(),
        }
        if options.window is not None:
            self.pipeline_kwargs["window"] = options.window
        if options.anchor:
            self.pipeline_kwargs["anchor"] = True

    @cached_property
    def load_settings(self) -> LoadSettings:
        """The settings for `options.device`. The first use may download the tiny VAE."""
        options = self.options
        directory = self._metadata.directory
        device = resolve_device(options.device)
        settings = resolve_load_settings(
            self._metadata.model_config,
            device,
            get_default_dtype(device),
            fast=options.fast,
            has_wan_latents=has_wan_latents(directory),
            vae=options.vae,
            vae_dtype=None if options.vae_dtype is None else getattr(torch, options.vae_dtype),
            fp8=options.fp8,
            fp8_attention=options.fp8_attention,
            offload_weights=options.offload_weights,
        )
        settings = check_vae_replacement(
            settings, directory, self._hub_kwargs, is_explicit=options.vae is not None
        )
        if options.fast:
            log_fast_settings(settings, self._step_settings)
        return settings

    @cached_property
    def model_directory(self) -> Path:
        """The local directory of the weights. For a hub id, the first use downloads one commit."""
        uses_stored_vae = self.load_settings.vae == STORED_VAE_NAME
        return download_pipeline(self.options.model, uses_stored_vae, **self._hub_kwargs).directory

    def load_pipeline(
        self, device: torch.device, offload_text_encoder: bool = False
    ) -> OpticaPipeline:
        """Load the model on `device`. `offload_text_encoder` applies only to a GPU."""
        return OpticaPipeline.from_pretrained(
            self.model_directory,
            device=device,
            offload_text_encoder=offload_text_encoder and device.type == "cuda",
            **vars(self.load_settings),
        )

    def describe_settings(self) -> dict[str, Any]:
        """Return JSON values for all that a video depends on, except its prompt and its seed.

        A setting that release 0.5.0 did not have is absent while it is off. This reads all weights.
        """
        load_settings = self.load_settings
        uses_stored_vae = load_settings.vae == STORED_VAE_NAME
        settings = {
            "weights": fingerprint_pipeline(self.model_directory, include_vae=uses_stored_vae),
            **self.pipeline_kwargs,
            "num_frames": self.output_shape.frames,
            "fp8": load_settings.fp8,
            "vae_dtype": str(load_settings.vae_dtype).removeprefix("torch."),
        }
        if load_settings.fp8_attention:
            settings["fp8_attention"] = True
        if not uses_stored_vae:
            settings["vae"] = load_vae(load_settings.vae).identity
        return settings

    def validate_file_format(self, suffix: str) -> None:
        """Reject an output size or a frame rate that a video file with `suffix` cannot have."""
        validate_output_size(suffix, self.output_shape.height, self.output_shape.width)
        validate_output_fps(suffix, self.output_shape.fps)

    @property
    def _hub_kwargs(self) -> HubKwargs:
        return {"revision": self.options.revision, "subfolder": self.options.subfolder}


def _convert_seconds_to_frames(seconds: float, fps: int) -> int:
    if not 0 < seconds < math.inf:
        raise ConfigError(f"--seconds must be positive and finite, not {seconds}")
    # The clamp prevents an overflow, and leaves a value that the range check on frames rejects.
    return max(1, round(min(seconds * fps, MAX_FRAME_COUNT + 1)))
