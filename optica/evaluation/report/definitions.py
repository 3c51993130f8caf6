"""The definition of each metric in the report, and the direction in which it improves."""

from typing import NamedTuple

_HIGHER = "higher is better"
_LOWER = "lower is better"
_NEAR_ONE = "1 is best"


class MetricDefinition(NamedTuple):
    """A metric's column heading, its direction and its definition."""

    name: str
    direction: str
    description: str


QUALITY = MetricDefinition(
    "Quality",
    _HIGHER,
    "The scorer's mean frame score, from 0 to 1, when the model continues its own history.",
)
TEACHER_FORCED_QUALITY = MetricDefinition(
    "With real history",
    _HIGHER,
    "The same score under teacher forcing: each chunk continues the real clip.",
)
EXPOSURE_GAP = MetricDefinition(
    "Exposure gap",
    _LOWER,
    "The score with the real history minus the score with the model's own, after the first chunk. "
    "It measures error accumulation. A model that freezes or ignores its history also gets 0, so "
    "read it together with motion and PSNR.",
)
CORRUPTION_LOSS = MetricDefinition(
    "Corruption loss",
    _LOWER,
    "The score with the real history minus the score with a corrupted real history, after the "
    "first chunk. Brightness, contrast, saturation, elastic and warp corruptions are each applied "
    "to each frame with probability 0.3.",
)
MOTION = MetricDefinition(
    "Motion",
    _NEAR_ONE,
    "The mean optical flow magnitude on edges, as a ratio to that of the real clips. Noise does "
    "not count as motion.",
)
CHANGE = MetricDefinition(
    "Change",
    _NEAR_ONE,
    "The mean absolute difference between consecutive frames, as a ratio to that of the real "
    "clips.",
)
FLICKER = MetricDefinition(
    "Flicker",
    _NEAR_ONE,
    "The difference between consecutive frames that remains after warping by the optical flow, as "
    "a ratio to that of the real clips.",
)
PSNR = MetricDefinition(
    "PSNR (dB)",
    _HIGHER,
    "The peak signal-to-noise ratio between the real clip and the teacher-forced output, after "
    "the first chunk. A low value means that the model ignores its history.",
)

VAE_PSNR = MetricDefinition(
    "Reconstruction PSNR (dB)",
    _HIGHER,
    "The peak signal-to-noise ratio between a clip and its decoded latents.",
)
VAE_FIRST_KL = MetricDefinition(
    "KL, first latent",
    _LOWER,
    "The KL divergence from N(0, I) of a Gaussian fitted to the first latent frame, in nats per "
    "dimension.",
)
VAE_LAST_KL = MetricDefinition(
    "KL, last latent",
    _LOWER,
    "The same for the last latent frame. A difference between the two means that the latent "
    "distribution depends on the position in the clip.",
)
VAE_SPREAD = MetricDefinition(
    "Spread to the last frame",
    _LOWER,
    "The RMS change of the last frame, for pixel values from 0 to 1, when noise of standard "
    "deviation 3 is added to the first latent frame. 0 means that the error does not propagate.",
)

VBENCH_TOTAL = MetricDefinition("Total", _HIGHER, "0.8 x Quality + 0.2 x Semantic.")
VBENCH_QUALITY = MetricDefinition(
    "Quality",
    _HIGHER,
    "The mean of the 7 dimensions from subject consistency to imaging quality, each normalized as "
    "on VBench's leaderboard. Dynamic degree has half weight.",
)
VBENCH_SEMANTIC = MetricDefinition(
    "Semantic",
    _HIGHER,
    "The normalized mean of the other 9 dimensions, which measure agreement with the prompt.",
)


def describe_scorer(name: str) -> str:
    """Return how the scorer with this name computes a frame's score."""
    if name == "scene":
        return "1 - 4 x RMSE to the nearest synthetic frame that the prompt allows"
    if name == "statistics":
        return (
            "how typical a frame's detail, noise and color are of real frames, as in NIQE. It does "
            "not judge content"
        )
    return "this vision-language model's expected quality rating, as in Q-Align"
