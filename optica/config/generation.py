"""Generation settings: the video shape, the sampler, and a pipeline's stored defaults."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Real
from typing import Any, Self

from optica.config.encoding import FrameSize, VAECompression, find_nearest_size
from optica.config.fields import define_field
from optica.config.model import ModelConfig
from optica.errors import ConfigError, check_multiple, check_range

MAX_FRAME_COUNT = 2**40  # so that the size of a video's latents fits 64 bits
MAX_SIDE = 16_384
MAX_PIXELS = 8192 * 4352  # per frame, as in H.264's highest level
MAX_FPS = 1000
MAX_VIDEO_BATCH_SIZE = 4096
MAX_SAMPLING_STEPS = 10_000
MAX_GUIDANCE = 1000
MAX_STEP_CACHE_THRESHOLD = 10
SHIFT_RANGE = (0.001, 1000)  # outside it, fp32 cannot distinguish the first sigmas


@dataclass(frozen=True)
class SamplingConfig:
    """The settings of the denoising loop."""

    steps: int = define_field(50, "Denoising steps per chunk.", flags=("--num-inference-steps",))
    guidance: float = define_field(
        9.5, "Classifier-free guidance scale. 1 disables guidance.", flags=("--guidance-scale",)
    )
    shift: float = define_field(
        7.0, "Flow shift of the sampling schedule. A higher value spends more steps at high noise."
    )
    sigmas: tuple[float, ...] = define_field(
        (),
        "Noise levels of a distilled model, in decreasing order. They replace the DPM-Solver++ "
        "schedule: each step predicts x0, and adds noise at the next level.",
    )
    fresh_noise: bool = define_field(
        True,
        "With `sigmas`, whether each step samples new noise. If false, it reuses the noise that "
        "the step started with.",
    )

    def __post_init__(self) -> None:
        check_range("steps", self.steps, 1, MAX_SAMPLING_STEPS)
        check_range("guidance", self.guidance, 0, MAX_GUIDANCE)
        check_range("shift", self.shift, *SHIFT_RANGE)
        check_range("the number of sigmas", len(self.sigmas), 0, MAX_SAMPLING_STEPS)
        if not self.sigmas:
            return
        is_decreasing = all(sigma > following for sigma, following in pairwise((*self.sigmas, 0)))
        if not is_decreasing or self.sigmas[0] > 1:
            raise ConfigError(
                f"sigmas must decrease strictly from at most 1 to above 0, not {self.sigmas}"
            )
        if self.steps > len(self.sigmas):
            raise ConfigError(
                f"steps must be at most {len(self.sigmas)}, not {self.steps}: "
                f"this model is distilled for {len(self.sigmas)} steps"
            )


def count_warmup_steps(step_count: int) -> int:
    """Return how many of a chunk's first steps the step cache never skips.

    That is a fifth of them, and at least the two from which it measures its first rate of change.
    """
    return max(2, math.ceil(step_count / 5))


@dataclass(frozen=True)
class FixedStepSchedule:
    """A step cache's decisions, fixed in advance, for benchmarks. It replaces the threshold.

    With random weights the estimates are meaningless, and meta tensors have none. On a real device
    each step still computes its estimate and synchronizes, so that a timing includes that cost.

    Attributes:
        computed_step_count: The steps of a chunk that run a pass: those of the warmup, and the
            others evenly spaced up to the last.
    """

    computed_step_count: int

    def list_computed_steps(self, step_count: int) -> list[int]:
        """Return the indices of the computed steps, among `step_count`."""
        warmup_count = min(count_warmup_steps(step_count), step_count - 1)
        check_range("computed_step_count", self.computed_step_count, warmup_count + 1, step_count)
        later_count = self.computed_step_count - warmup_count
        stride = (step_count - warmup_count) / later_count
        offsets = (round(index * stride) for index in range(1, later_count + 1))
        return [*range(warmup_count), *(warmup_count - 1 + offset for offset in offsets)]


@dataclass(frozen=True)
class ReuseConfig:
    """The approximations that reuse earlier steps of a chunk. They are not stored with a model.

    Attributes:
        step_cache: The step cache's threshold. None or 0 computes every step.
        guidance_reuse: The fraction of the steps that run the negative prompts. None or 1 means
            all of them, and 0 only the first.
    """

    step_cache: float | FixedStepSchedule | None = None
    guidance_reuse: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.step_cache, FixedStepSchedule):
            _check_optional_number("step_cache", self.step_cache, MAX_STEP_CACHE_THRESHOLD)
        _check_optional_number("guidance_reuse", self.guidance_reuse, 1)

    def check_sampler(self, sampling: SamplingConfig) -> None:
        """Raise a ConfigError unless the step cache can be used with `sampling`."""
        if self.step_cache and sampling.sigmas and sampling.fresh_noise:
            raise ConfigError(
                f"step_cache must be omitted or 0, not {self.step_cache}: this distilled model "
                "samples new noise at each step, which a cached prediction would not remove"
            )
        if isinstance(self.step_cache, FixedStepSchedule):
            self.step_cache.list_computed_steps(sampling.steps)

    def to_pipeline_kwargs(self) -> dict[str, Any]:
        """Return the fields that are not None, which are arguments of an `OpticaPipeline` call."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def count_guided_steps(self, sampling: SamplingConfig) -> int:
        """Return how many of a chunk's first steps may run the negative prompts."""
        if sampling.guidance == 1:
            return 0
        if self.guidance_reuse is None:
            return sampling.steps
        return max(1, round(self.guidance_reuse * sampling.steps))


def _check_optional_number(name: str, value: Any, maximum: float) -> None:
    if value is None:
        return
    # `True` would otherwise be a threshold of 1, which skips nearly every step.
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ConfigError(f"{name} must be a number from 0 to {maximum}, not {value!r}")
    check_range(name, float(value), 0, maximum)


@dataclass(frozen=True)
class VideoShape:
    """The length, size and frame rate of a video."""

    frames: int = define_field(
        80,
        "Number of frames. In a recipe it is the length of a training window, and 1 trains on "
        "images.",
        flags=("--num-frames",),
    )
    height: int = define_field(480, "Frame height in pixels.", flags=("--height",))
    width: int = define_field(832, "Frame width in pixels.", flags=("--width",))
    fps: int = define_field(
        16, "Frame rate. Training videos are resampled to it.", flags=("--fps",)
    )

    def __post_init__(self) -> None:
        check_range("frames", self.frames, 1, MAX_FRAME_COUNT)
        check_range("height", self.height, 1, MAX_SIDE)
        check_range("width", self.width, 1, MAX_SIDE)
        check_range("height x width", self.height * self.width, 1, MAX_PIXELS)
        check_range("fps", self.fps, 1, MAX_FPS)

    def __str__(self) -> str:
        return f"{self.frames} frames at {self.height}x{self.width}"

    @property
    def size(self) -> FrameSize:
        """The pair (height, width)."""
        return self.height, self.width

    def get_latent_shape(self, compression: VAECompression) -> tuple[int, int, int]:
        """Return (latent_frames, latent_height, latent_width)."""
        return (
            compression.count_latent_frames(self.frames),
            self.height // compression.spatial_factor,
            self.width // compression.spatial_factor,
        )

    def check_divisibility(self, config: ModelConfig, compression: VAECompression) -> None:
        """Raise a ConfigError, with the nearest valid values, unless it divides into tokens."""
        _, patch_height, patch_width = config.patch_size
        check_frame_count("the number of frames", self.frames, config, compression)
        check_multiple("height", self.height, compression.spatial_factor * patch_height)
        check_multiple("width", self.width, compression.spatial_factor * patch_width)


def check_frame_count(
    name: str, frame_count: int, config: ModelConfig, compression: VAECompression
) -> None:
    """Raise a ConfigError that starts with `name` unless `frame_count` fills its last position."""
    frames_per_position = compression.temporal_factor * config.temporal_patch
    # The first latent frame encodes one frame instead of `temporal_factor`.
    first_position_deficit = compression.temporal_factor - 1
    check_multiple(name, frame_count, frames_per_position, first_position_deficit)


def count_positions(frame_count: int, config: ModelConfig, compression: VAECompression) -> int:
    """Return the number of complete temporal positions in `frame_count` frames."""
    return compression.count_latent_frames(frame_count) // config.temporal_patch


def round_up_frame_count(frame_count: int, config: ModelConfig, compression: VAECompression) -> int:
    """Return the smallest frame count that the model can generate and is at least `frame_count`."""
    frames_per_position = compression.temporal_factor * config.temporal_patch
    first_position_deficit = compression.temporal_factor - 1
    position_count = math.ceil((frame_count + first_position_deficit) / frames_per_position)
    return compression.count_pixel_frames(position_count * config.temporal_patch)


@dataclass(frozen=True)
class GenerationConfig:
    """The settings of one request, or the defaults that a pipeline stores in model_index.json."""

    video: VideoShape = define_field(
        VideoShape(), "Default video shape, on which the model was trained."
    )
    sampling: SamplingConfig = define_field(SamplingConfig(), "Default sampler settings.")
    longest: int | None = define_field(
        None, "Length in frames of the longest training videos. Null means `video.frames`."
    )
    other_sizes: tuple[tuple[int, int], ...] = define_field(
        (), "Further sizes on which the model was trained, each as [height, width]."
    )
    from_image: bool = define_field(
        False, "Whether the model was trained for image-to-video, with a first frame as input."
    )

    def given(
        self,
        frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        shift: float | None = None,
    ) -> Self:
        """Return a copy in which each argument that is not None replaces the stored value.

        Args:
            frames: The number of frames.
            height: The frame height in pixels.
            width: The frame width in pixels.
            steps: The number of denoising steps per chunk.
            guidance: The classifier-free guidance scale.
            shift: The flow shift. A distilled model does not accept one.

        Raises:
            ConfigError: A value is out of range.
        """
        if shift is not None and self.sampling.sigmas:
            raise ConfigError(
                f"shift must be omitted, not {shift}: a distilled model has no shift, "
                "because its sigmas are fixed"
            )
        video_overrides = _drop_none_values(frames=frames, height=height, width=width)
        sampling_overrides = _drop_none_values(steps=steps, guidance=guidance, shift=shift)
        return replace(
            self,
            video=replace(self.video, **video_overrides),
            sampling=replace(self.sampling, **sampling_overrides),
        )

    def to_pipeline_kwargs(self) -> dict[str, Any]:
        """Return the keyword arguments with which an `OpticaPipeline` call uses these settings."""
        return {
            "num_frames": self.video.frames,
            "height": self.video.height,
            "width": self.video.width,
            "num_inference_steps": self.sampling.steps,
            "guidance_scale": self.sampling.guidance,
            "flow_shift": None if self.sampling.sigmas else self.sampling.shift,
        }

    def get_nearest_trained_shape(self, video: VideoShape) -> VideoShape:
        """Return the longest trained length, at the trained size of the nearest aspect ratio."""
        trained_sizes = (self.video.size, *self.other_sizes)
        height, width = find_nearest_size(trained_sizes, video.width / video.height)
        frame_count = self.longest or self.video.frames
        return VideoShape(frames=frame_count, height=height, width=width, fps=self.video.fps)


def _drop_none_values(**values: float | None) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
