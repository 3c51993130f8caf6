"""The paper's history corruptions. Each transforms a float (H, W, 3) frame in [0, 255]."""

from collections.abc import Callable, Collection

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

CORRUPTION_PROBABILITY = 0.3  # for each corruption and each frame
_COLOR_JITTER = 0.2
_MAX_WARP_FRACTION = 0.03  # the largest displacement, relative to the short side
_WARP_GRID_SIZE = (4, 4)
# The elastic transform of the imagecorruptions library, at severity 3.
_ELASTIC_GAIN = 21.25
_ELASTIC_NOISE_FRACTION = 0.005  # of the height
_ELASTIC_SIGMA_FRACTION = 0.01  # of each side


def _jitter_brightness(frame: np.ndarray, rng: Generator) -> np.ndarray:
    return _scale_about_center(frame, 0, rng)


def _jitter_contrast(frame: np.ndarray, rng: Generator) -> np.ndarray:
    return _scale_about_center(frame, float(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY).mean()), rng)


def _jitter_saturation(frame: np.ndarray, rng: Generator) -> np.ndarray:
    return _scale_about_center(frame, cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)[..., None], rng)


def _scale_about_center(
    frame: np.ndarray, center: float | np.ndarray, rng: Generator
) -> np.ndarray:
    factor = rng.uniform(1 - _COLOR_JITTER, 1 + _COLOR_JITTER)
    return (center + (frame - center) * factor).clip(0, 255)


def _apply_elastic_transform(frame: np.ndarray, rng: Generator) -> np.ndarray:
    height, width = frame.shape[:2]
    noise = rng.uniform(-1, 1, (height, width, 2)) * _ELASTIC_NOISE_FRACTION * height
    flow = cv2.GaussianBlur(
        noise,
        (0, 0),
        sigmaX=_ELASTIC_SIGMA_FRACTION * width,
        sigmaY=_ELASTIC_SIGMA_FRACTION * height,
        borderType=cv2.BORDER_REFLECT,
    )
    return warp_by_flow(frame, _ELASTIC_GAIN * flow)


def _apply_grid_warp(frame: np.ndarray, rng: Generator) -> np.ndarray:
    height, width = frame.shape[:2]
    control_points = rng.uniform(-1, 1, (*_WARP_GRID_SIZE, 2))
    flow = cv2.resize(control_points, (width, height), interpolation=cv2.INTER_CUBIC)
    max_magnitude = np.linalg.norm(flow, axis=2).max()
    return warp_by_flow(frame, flow * _MAX_WARP_FRACTION * min(height, width) / max_magnitude)


def warp_by_flow(frame: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Backward-warp an (H, W, C) frame by (H, W, 2) `flow`, which has (x, y) offsets."""
    coordinates = np.indices(frame.shape[:2])[::-1].transpose(1, 2, 0) + flow
    x, y = cv2.split(coordinates.astype(np.float32))
    return cv2.remap(frame, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


# The names are keys of report.json, and the order seeds each corruption's random numbers.
CORRUPTIONS: dict[str, Callable[[np.ndarray, Generator], np.ndarray]] = {
    "brightness": _jitter_brightness,
    "contrast": _jitter_contrast,
    "saturation": _jitter_saturation,
    "elastic": _apply_elastic_transform,
    "warp": _apply_grid_warp,
}


def corrupt_frames(frames: Tensor, seed: int, names: Collection[str] = CORRUPTIONS) -> Tensor:
    """Apply each named corruption to each frame with probability `CORRUPTION_PROBABILITY`.

    Args:
        frames: uint8 (F, H, W, 3).
        seed: Determines each corruption's effect, whichever other corruptions are selected.
        names: Keys of `CORRUPTIONS`.

    Returns:
        uint8 (F, H, W, 3).
    """
    corrupted_frames = frames.clone()
    for frame_index, frame in enumerate(frames.numpy()):
        frame = frame.astype(np.float32)
        for corruption_index, (name, corruption) in enumerate(CORRUPTIONS.items()):
            rng = np.random.default_rng([seed, frame_index, corruption_index])
            if name in names and rng.random() < CORRUPTION_PROBABILITY:
                frame = corruption(frame, rng)
        corrupted_frames[frame_index] = torch.from_numpy(frame.round())
    return corrupted_frames
