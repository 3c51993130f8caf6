"""Frame sizes, VAE compression factors and prompt preprocessing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from optica.config.fields import define_field
from optica.errors import check_range

VAEMode = Literal["image", "video"]
VAEDtype = Literal["float32", "bfloat16"]
FrameSize = tuple[int, int]  # (height, width) in pixels

MAX_TEXT_TOKENS = 131_072
MAX_PROMPT_CHARACTERS = 100_000


def find_nearest_size(sizes: Sequence[FrameSize], aspect_ratio: float) -> FrameSize:
    """Return the size that crops the least from a frame whose width / height is `aspect_ratio`."""

    def compute_log_distance(size: FrameSize) -> float:
        height, width = size
        return abs(math.log(width / height / aspect_ratio))

    return min(sizes, key=compute_log_distance)


class VAECompression(NamedTuple):
    """The downsampling factors of a VAE."""

    spatial_factor: int  # pixels per latent, along each side
    temporal_factor: int = 1  # frames per latent frame, except that the first encodes one frame

    @property
    def mode(self) -> VAEMode:
        """Whether frames are encoded independently ("image") or jointly ("video")."""
        return "image" if self.temporal_factor == 1 else "video"

    def count_latent_frames(self, frame_count: int) -> int:
        """Return the number of latent frames that `frame_count` frames encode to, rounded down."""
        return (frame_count - 1) // self.temporal_factor + 1

    def count_pixel_frames(self, latent_frame_count: int) -> int:
        """Return the number of frames that `latent_frame_count` latent frames decode to."""
        return (latent_frame_count - 1) * self.temporal_factor + 1


WAN_VIDEO_COMPRESSION = VAECompression(spatial_factor=8, temporal_factor=4)


@dataclass(frozen=True)
class PromptConfig:
    """Prompt preprocessing before the text encoder. It is stored under the key `wording`."""

    instruction: str = define_field(
        "",
        "Instruction that the text encoder reads before the prompt. Its own hidden states are "
        "dropped.",
    )
    motion_score: int | None = define_field(
        None,
        "Appended as `motion score: N.` to a prompt that has no motion score, but not to a "
        "negative prompt. Null appends nothing.",
    )
    lower_case: bool = define_field(False, "Convert prompts to lower case.")
    max_tokens: int = define_field(
        512,
        "Maximum prompt length in tokens. A longer prompt is truncated, with a warning.",
        flags=("--max-sequence-length",),
    )

    def __post_init__(self) -> None:
        check_range("max_tokens", self.max_tokens, 2, MAX_TEXT_TOKENS)
        check_range("the length of instruction", len(self.instruction), 0, MAX_PROMPT_CHARACTERS)

    def preprocess_prompt(self, prompt: str, is_negative: bool) -> str:
        """Apply `motion_score` and `lower_case`. The text encoder adds `instruction` itself."""
        has_motion_score = "motion score" in prompt.lower()
        if self.motion_score is not None and not is_negative and not has_motion_score:
            prompt = f"{prompt.strip()} motion score: {self.motion_score}."
        return prompt.lower().strip() if self.lower_case else prompt
