"""The harder synthetic dataset: three shapes in separate horizontal lanes, on a scrolling pattern.

A caption gives the colors and the pattern. The color of each lane, and every shape, position and
speed, can be inferred only from earlier frames. Positions are integers on a grid and shapes never
overlap, so the valid frames are few enough for an exhaustive search.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from optica.data.bounce import COLORS, join_with_dropout

LANE_COUNT = 3
GRID_SIZE = 24  # cells along each side of the frame. Horizontal positions wrap around
PATTERN_PERIOD = 4  # in cells
PATTERNS = ("stripes", "slants", "checks")
SHAPES = ("ball", "square")
_SHAPE_SPEEDS = (-2, -1, 1, 2)  # in cells per frame
_PATTERN_SPEEDS = (-1, 1)
_RADIUS_BY_SHAPE = {"ball": 3.3, "square": 3.0}  # in cells
_PATTERN_MEAN = 110  # an 8-bit gray value
_PATTERN_AMPLITUDE = 50


@dataclass(frozen=True)
class Lanes:
    """A scene of one moving shape per lane. The class name is part of the evaluation cache's key.

    Attributes:
        pattern: One of `PATTERNS`.
        shift: The pattern's initial horizontal offset, in cells.
        pattern_speed: The pattern's horizontal speed, in cells per frame.
        shapes: The (color, shape, initial position, speed) of each lane, from the top.
    """

    pattern: str
    shift: int
    pattern_speed: int
    shapes: tuple[tuple[str, str, int, int], ...]

    VOCABULARY = (*COLORS, *PATTERNS, "shapes", "on")

    @classmethod
    def sample_scene(cls, rng: np.random.Generator) -> "Lanes":
        """Sample each attribute uniformly, with a different color in each lane."""
        colors = rng.choice(list(COLORS), LANE_COUNT, replace=False).tolist()
        shape_names = rng.choice(SHAPES, LANE_COUNT).tolist()
        positions = rng.integers(GRID_SIZE, size=LANE_COUNT).tolist()
        speeds = rng.choice(_SHAPE_SPEEDS, LANE_COUNT).tolist()
        shift = int(rng.integers(PATTERN_PERIOD))
        pattern_speed = int(rng.choice(_PATTERN_SPEEDS))
        pattern = str(rng.choice(PATTERNS))
        shapes = tuple(zip(colors, shape_names, positions, speeds, strict=True))
        return cls(pattern=pattern, shift=shift, pattern_speed=pattern_speed, shapes=shapes)

    def render_frames(self, frame_count: int, height: int, width: int) -> Tensor:
        """Return the first frames of the scene, as uint8 (frame_count, height, width, 3)."""
        time = torch.arange(frame_count)
        shifts = self.shift + self.pattern_speed * time
        frames = render_background(self.pattern, shifts, height, width)
        for lane, (color, shape, position, speed) in enumerate(self.shapes):
            alpha = render_shape_alpha(shape, lane, position + speed * time, height, width)
            frames = frames.lerp(torch.tensor(COLORS[color]).float(), alpha)
        return frames.round().to(torch.uint8)

    def sample_caption(self, rng: np.random.Generator) -> str:
        """Sample a caption. Its colors are sorted, so their order does not reveal the lanes."""
        colors = sorted(color for color, *_ in self.shapes)
        return join_with_dropout((*colors, "shapes", f"on {self.pattern}"), rng)


def render_background(pattern: str, shifts: Tensor, height: int, width: int) -> Tensor:
    """Return the float gray values (N, height, width, 1) of `pattern` at N `shifts`, in cells."""
    radians_per_cell = 2 * math.pi / PATTERN_PERIOD
    y = (radians_per_cell * _get_pixel_centers(height))[:, None]
    x = radians_per_cell * _get_pixel_centers(width)
    x = x - radians_per_cell * (shifts[:, None, None] % PATTERN_PERIOD)
    wave_by_pattern = {
        "stripes": x.sin().expand(-1, height, -1),
        "slants": (x + y).sin(),
        "checks": x.sin() * y.sin(),
    }
    return (_PATTERN_MEAN + _PATTERN_AMPLITUDE * wave_by_pattern[pattern])[..., None]


def render_shape_alpha(shape: str, lane: int, positions: Tensor, height: int, width: int) -> Tensor:
    """Return the alpha (N, height, width, 1) of `shape` at N `positions`: 0 outside `lane`."""
    y = (_get_pixel_centers(height) - (lane + 0.5) * GRID_SIZE / LANE_COUNT).abs()[:, None]
    x_offset = _get_pixel_centers(width) - positions[:, None, None]
    x = ((x_offset + GRID_SIZE / 2) % GRID_SIZE - GRID_SIZE / 2).abs()
    distance = torch.hypot(x, y) if shape == "ball" else torch.maximum(x, y)
    return (_RADIUS_BY_SHAPE[shape] - distance + 0.5).clamp(0, 1)[..., None]


def get_lane_row_mask(lane: int, height: int) -> Tensor:
    """Return a bool (height,) mask of the pixel rows in `lane`."""
    return _get_pixel_centers(height) // (GRID_SIZE / LANE_COUNT) == lane


def _get_pixel_centers(pixel_count: int) -> Tensor:
    """Return the coordinates, in cells, of the pixel centers along one side."""
    return (torch.arange(pixel_count) + 0.5) * GRID_SIZE / pixel_count
