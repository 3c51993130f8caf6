"""A quality scorer that needs no pretrained weights, in the manner of NIQE."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from optica.evaluation.scorers.protocol import FrameScorer

FITTED_FRAME_COUNT = 256
# Regularizes the covariance. Otherwise a few similar clips would make every other frame an outlier.
_MIN_FEATURE_STD = 0.1
_DISTANCE_SCALE = 4  # the score is 1/e at this many standard deviations in every feature
_OCTAVE_COUNT = 3
_BATCH_SIZE = 4


class NaturalStatisticsScorer(FrameScorer):
    """A score that decays with the Mahalanobis distance from real frames' image statistics.

    The features describe detail, noise and color. They do not describe a frame's content.
    """

    name = "statistics"

    def __init__(self, real_frames: Iterable[Tensor]) -> None:
        """Fit a Gaussian to the features of batches of uint8 (F, H, W, 3) frames."""
        features = torch.cat([_compute_features(frames) for frames in real_frames])
        regularizer = _MIN_FEATURE_STD**2 * torch.eye(features.shape[1])
        self._mean = features.mean(0)
        self._precision = (features.T.cov() + regularizer).inverse()

    def __call__(self, frames: Tensor, prompt: str) -> Tensor:
        """Score uint8 (F, H, W, 3) frames as (F,). `prompt` is ignored."""
        features = torch.cat([_compute_features(batch) for batch in frames.split(_BATCH_SIZE)])
        offsets = features - self._mean
        distances = (offsets @ self._precision * offsets).mean(1).sqrt()
        return torch.exp(-distances / _DISTANCE_SCALE)


def _compute_features(frames: Tensor) -> Tensor:
    """Return (F, feature count). All but the last are log(1 + a magnitude in 8-bit units)."""
    pixels = frames.permute(0, 3, 1, 2).float()
    luma = pixels.mean(1, keepdim=True)
    channels = torch.cat([luma, pixels - luma], 1)  # luma, and then three chroma channels
    magnitudes = [luma.mean((1, 2, 3)), luma.std((1, 2, 3)), _compute_rms(channels[:, 1:])]
    for _ in range(_OCTAVE_COUNT):
        blurred = F.avg_pool2d(channels, 3, stride=1, padding=1, count_include_pad=False)
        detail = channels - blurred
        luma_detail = detail[:, :1].abs()
        magnitudes += [
            _compute_rms(luma_detail),
            luma_detail.mean((1, 2, 3)),
            luma_detail.flatten(1).median(1).values,
            _compute_rms(detail[:, 1:]),
        ]
        channels = F.avg_pool2d(channels, 2, ceil_mode=True)
    saturated_fraction = ((frames == 0) | (frames == 255)).float().mean((1, 2, 3))
    features = [magnitude.log1p() for magnitude in magnitudes]
    return torch.stack([*features, saturated_fraction.sqrt()], 1)


def _compute_rms(images: Tensor) -> Tensor:
    return images.square().mean((1, 2, 3)).sqrt()
