"""The exact scorer of the synthetic scenes: the distance to the nearest frame a prompt allows."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from itertools import permutations, product

import numpy as np
import torch
from torch import Tensor

from optica.config.encoding import FrameSize
from optica.data import lanes
from optica.data.bounce import BACKGROUNDS, COLORS, MOTIONS, SHAPES, Bounce
from optica.data.synthetic import SceneClass
from optica.encoders.text import HashTextEncoder
from optica.evaluation.scorers.protocol import FrameScorer

_ZERO_SCORE_RMSE = 0.25  # for pixel values from 0 to 1
_TRAJECTORY_POINT_COUNT = 121  # at most a third of a pixel apart in a 64-pixel frame

BounceAttributes = tuple[str, str, str, str]  # the color, shape, motion and background


class SyntheticSceneScorer(FrameScorer):
    """`1 - 4 * RMSE` to the nearest valid frame, which is found by exhaustive search."""

    name = "scene"

    def __init__(self, scene_class: SceneClass) -> None:
        self._compute_mse = _compute_bounce_mse if scene_class is Bounce else _compute_lanes_mse

    def __call__(self, frames: Tensor, prompt: str) -> Tensor:
        """Score uint8 (F, H, W, 3) frames as (F,). What `prompt` omits may have any value."""
        mse = self._compute_mse(frames, set(HashTextEncoder.split_words(prompt)))
        return (1 - mse.sqrt() / _ZERO_SCORE_RMSE).clamp(min=0)


def find_nearest_bounce_frames(
    frames: Tensor, attributes: BounceAttributes
) -> tuple[Tensor, Tensor]:
    """Match each frame with the nearest frame of a `Bounce` scene that has these attributes.

    Args:
        frames: uint8 (F, H, W, 3).
        attributes: The scene's color, shape, motion and background.

    Returns:
        Each frame's mean squared error, and its match's index along the trajectory. Both are (F,).
    """
    candidates = _render_bounce_trajectory(attributes, (frames.shape[1], frames.shape[2]))
    min_errors, trajectory_indices = _compute_squared_distances(frames, candidates).min(1)
    return min_errors / frames[0].numel(), trajectory_indices


def _compute_bounce_mse(frames: Tensor, words: set[str]) -> Tensor:
    combinations = product(
        _filter_by_prompt(COLORS, words),
        _filter_by_prompt(SHAPES, words),
        _filter_by_prompt(MOTIONS, words),
        _filter_by_prompt(BACKGROUNDS, words),
    )
    errors = [find_nearest_bounce_frames(frames, attributes)[0] for attributes in combinations]
    return torch.stack(errors).amin(0)


@functools.lru_cache(len(COLORS) * len(SHAPES) * len(MOTIONS) * len(BACKGROUNDS))
def _render_bounce_trajectory(attributes: BounceAttributes, size: FrameSize) -> Tensor:
    phases = np.linspace(0, 0.5, _TRAJECTORY_POINT_COUNT).tolist()
    return torch.cat([Bounce(*attributes, phase, 1).render_frames(1, *size) for phase in phases])


def _compute_lanes_mse(frames: Tensor, words: set[str]) -> Tensor:
    """Search each lane separately: given the background, only distinct colors couple them."""
    height, width = frames.shape[1:3]
    prompt_colors = {index for index, color in enumerate(COLORS) if color in words}
    required_count = min(len(prompt_colors), lanes.LANE_COUNT)
    color_assignments = torch.tensor(  # (assignments, lanes)
        [
            assignment
            for assignment in permutations(range(len(COLORS)), lanes.LANE_COUNT)
            if len(prompt_colors.intersection(assignment)) == required_count
        ]
    )
    backgrounds = product(_filter_by_prompt(lanes.PATTERNS, words), range(lanes.PATTERN_PERIOD))
    errors_by_background = []
    for pattern, shift in backgrounds:
        errors_by_assignment = torch.tensor(0.0)
        for lane, color_indices in enumerate(color_assignments.T):
            candidates = _render_lane_candidates(pattern, shift, lane, (height, width))
            lane_pixels = frames[:, lanes.get_lane_row_mask(lane, height)]
            errors = _compute_squared_distances(lane_pixels, candidates.flatten(0, 1))
            errors_by_color = errors.unflatten(1, candidates.shape[:2]).amin(2)
            errors_by_assignment = errors_by_assignment + errors_by_color[:, color_indices]
        errors_by_background.append(errors_by_assignment.amin(1))
    return torch.stack(errors_by_background).amin(0) / frames[0].numel()


@functools.lru_cache(len(lanes.PATTERNS) * lanes.PATTERN_PERIOD * lanes.LANE_COUNT)
def _render_lane_candidates(pattern: str, shift: int, lane: int, size: FrameSize) -> Tensor:
    """Return uint8 (colors, shapes x positions, the lane's rows, W, 3)."""
    row_mask = lanes.get_lane_row_mask(lane, size[0])
    positions = torch.arange(lanes.GRID_SIZE)
    background = lanes.render_background(pattern, torch.tensor([shift]), *size)[:, row_mask]
    alphas = [
        lanes.render_shape_alpha(shape, lane, positions, *size)[:, row_mask]
        for shape in lanes.SHAPES
    ]
    colors = torch.tensor(list(COLORS.values())).float().view(-1, 1, 1, 1, 3)
    return background.lerp(colors, torch.cat(alphas)).round().to(torch.uint8)


def _filter_by_prompt(values: Iterable[str], words: set[str]) -> Sequence[str]:
    """Return the attribute values that the prompt mentions, or all if it mentions none."""
    synonyms: Mapping[str, Sequence[str]] = SHAPES
    mentioned = [value for value in values if words.intersection(synonyms.get(value, [value]))]
    return mentioned or list(values)


def _compute_squared_distances(frames: Tensor, candidates: Tensor) -> Tensor:
    """Return the (F, N) summed squared errors between F frames and N candidates."""
    frame_vectors = frames.flatten(1) / 255
    candidate_vectors = candidates.flatten(1) / 255
    # Centering reduces fp32 cancellation. The frames' mean would make a score depend on the batch.
    center = candidate_vectors.mean(0)
    return torch.cdist(frame_vectors - center, candidate_vectors - center).square()
