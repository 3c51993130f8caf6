"""The simple synthetic dataset: one colored shape that bounces off the edges of the frame.

A shape moves on a line through the center, so that the caption's direction is visible in a single
frame. It starts at a random speed and converges to a fixed one, so that a model learns to correct
the speed in its history. With unconstrained paths at constant speed, small models ignore the
direction, drift and stop moving.
"""

from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

COLORS = {
    "red": (230, 40, 40),
    "green": (40, 200, 60),
    "blue": (40, 90, 240),
    "yellow": (245, 210, 30),
    "purple": (170, 50, 220),
    "cyan": (30, 210, 220),
}
# At the ends of the pixel range, where decoding clips half of a small model's flicker.
BACKGROUNDS = {"black": (0, 0, 0), "white": (255, 255, 255)}
SHAPES = {"ball": ("ball", "circle", "disc"), "square": ("square", "box")}  # with their synonyms
MOTIONS = {"horizontally": (1, 0), "vertically": (0, 1), "diagonally": (1, 1)}  # as (x, y)
_VERBS = ("bounces", "bouncing", "moves", "moving")
_CAPTION_PART_KEEP_PROBABILITY = 0.9

# Both are fractions of the frame's shorter side.
_RADIUS_BY_SHAPE = {"ball": 0.19, "square": 0.17}
_SOFT_EDGE_WIDTH = 4 / 64

_CROSSING_FRAMES = 10  # the frames from one edge to the other, at full speed
_SETTLING_FRAMES = 2  # the time constant with which the speed converges


@dataclass(frozen=True)
class Bounce:
    """A scene of one bouncing shape. The class name is part of the evaluation cache's key.

    Attributes:
        color: A key of `COLORS`.
        shape: A key of `SHAPES`.
        motion: A key of `MOTIONS`.
        background: A key of `BACKGROUNDS`.
        phase: The initial position, as a fraction of one round trip.
        initial_speed: The initial speed, as a fraction of the full speed.
    """

    color: str
    shape: str
    motion: str
    background: str
    phase: float
    initial_speed: float

    VOCABULARY = (
        *COLORS,
        *BACKGROUNDS,
        *MOTIONS,
        *chain(*SHAPES.values()),
        *_VERBS,
        "on",
        "a",
        "background",
    )

    @classmethod
    def sample_scene(cls, rng: np.random.Generator) -> "Bounce":
        """Sample each attribute uniformly."""
        return cls(
            color=str(rng.choice(list(COLORS))),
            shape=str(rng.choice(list(SHAPES))),
            motion=str(rng.choice(list(MOTIONS))),
            background=str(rng.choice(list(BACKGROUNDS))),
            phase=rng.random(),
            initial_speed=rng.random(),
        )

    def render_frames(self, frame_count: int, height: int, width: int) -> Tensor:
        """Return the first frames of the scene, as uint8 (frame_count, height, width, 3)."""
        shorter_side = min(height, width)
        radius = _RADIUS_BY_SHAPE[self.shape] * shorter_side
        displacement = self._compute_displacement(frame_count)

        def compute_axis_distance(length: int, direction: int) -> Tensor:
            shape_center = length / 2 + direction * displacement * (length / 2 - radius)
            return (torch.arange(length) + 0.5 - shape_center[:, None]).abs()

        x_direction, y_direction = MOTIONS[self.motion]
        x = compute_axis_distance(width, x_direction)[:, None, :]
        y = compute_axis_distance(height, y_direction)[:, :, None]
        distance = torch.hypot(x, y) if self.shape == "ball" else torch.maximum(x, y)
        alpha = ((radius - distance) / (_SOFT_EDGE_WIDTH * shorter_side) + 0.5).clamp(0, 1)
        background = torch.tensor(BACKGROUNDS[self.background]).float()
        color = torch.tensor(COLORS[self.color]).float()
        return background.lerp(color, alpha[..., None]).round().to(torch.uint8)

    def sample_caption(self, rng: np.random.Generator) -> str:
        """Sample a caption. Parts are dropped at random, so that a model learns to choose them."""
        parts = (
            "a",
            self.color,
            rng.choice(SHAPES[self.shape]),
            rng.choice(_VERBS),
            self.motion,
            f"on {self.background}" if rng.random() < 0.5 else f"on a {self.background} background",
        )
        return join_with_dropout(parts, rng)

    def _compute_displacement(self, frame_count: int) -> Tensor:
        """Return the shape's position in each frame, from -1 at one edge to 1 at the other."""
        time = torch.arange(frame_count)
        settled_fraction = 1 - torch.exp(-time / _SETTLING_FRAMES)
        lag = (1 - self.initial_speed) * _SETTLING_FRAMES * settled_fraction
        crossing_count = 2 * self.phase + (time - lag) / _CROSSING_FRAMES
        return 2 * (crossing_count % 2 - 1).abs() - 1


def join_with_dropout(parts: tuple[str, ...], rng: np.random.Generator) -> str:
    """Join the parts of a synthetic caption, each of which is dropped independently."""
    return " ".join(part for part in parts if rng.random() < _CAPTION_PART_KEEP_PROBABILITY)
