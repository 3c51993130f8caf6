"""The real clips that models are compared with: synthetic scenes, or a dataset's videos."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Protocol

import numpy as np
from torch import Tensor

from optica.config.encoding import WAN_VIDEO_COMPRESSION, FrameSize
from optica.config.generation import VideoShape
from optica.data.clip_table import StoredClip
from optica.data.dataset import PreparedDataset
from optica.data.sources import RawSample, read_clip_frames
from optica.data.synthetic import SceneClass, sample_synthetic_clip
from optica.errors import ConfigError, DataError
from optica.utils.rng import RngStream

MAX_SCENE_CLIP_COUNT = 100_000  # a dataset's clips are limited by its size
# Bounds the search, so that a large dataset of clips that are too short is rejected quickly.
_MAX_CANDIDATES_PER_CLIP = 50


class ReferenceClips(Protocol):
    """A seeded sequence of clips. A larger `count` does not change the first ones."""

    count: int
    name: str  # for the report
    identity: str  # part of the result cache's key. With the seed, it determines every clip

    def read(self, clip_index: int, shape: VideoShape) -> RawSample:
        """Return a clip's uint8 (F, H, W, 3) frames at `shape`, its caption and its name."""

    def iterate_single_frames(self, frame_count: int, size: FrameSize) -> Iterator[Tensor]:
        """Yield uint8 (1, H, W, 3) frames, from other clips than `read`'s if there are enough."""


class SceneClips(ReferenceClips):
    """Clips of a built-in synthetic scene. They are independent of training's, for any seed."""

    def __init__(self, scene_class: SceneClass, count: int, seed: int) -> None:
        """Define the sequence. Clips are rendered when they are read.

        Args:
            scene_class: `optica.data.bounce.Bounce` or `optica.data.lanes.Lanes`.
            count: The number of clips, at most 100,000.
            seed: Selects the scenes and their captions.
        """
        if count > MAX_SCENE_CLIP_COUNT:
            raise ConfigError(
                f"--clips must be at most {MAX_SCENE_CLIP_COUNT:,} for built-in scenes, "
                f"not {count:,}"
            )
        self.scene_class = scene_class
        self.count = count
        self.name = f"the built-in scenes `{scene_class.__name__.lower()}`"
        self.identity = self.name
        self._seed = seed

    def read(self, clip_index: int, shape: VideoShape) -> RawSample:
        """Render one clip.

        Args:
            clip_index: From 0 to `count - 1`.
            shape: The frame count, height and width, such as `pipe.defaults.video`.

        Returns:
            A sample with `frames`, which are uint8 (F, H, W, 3), `caption` and `name`.
        """
        rng = np.random.default_rng([self._seed, clip_index, RngStream.EVALUATION])
        frames, caption = sample_synthetic_clip(self.scene_class, shape.frames, shape.size, rng)
        return RawSample(frames, caption, f"scene {clip_index}")

    def iterate_single_frames(self, frame_count: int, size: FrameSize) -> Iterator[Tensor]:
        """Yield the uint8 (1, H, W, 3) first frame of each of `frame_count` other scenes."""
        rng = np.random.default_rng(RngStream.EVALUATION)
        for _ in range(frame_count):
            frames, _ = sample_synthetic_clip(self.scene_class, 1, size, rng)
            yield frames


class DatasetClips(ReferenceClips):
    """Random clips of a prepared dataset, each from its start and with its longest caption.

    The pixels are decoded from the original videos, and not from the cached latents.
    """

    def __init__(
        self, dataset_directory: Path, count: int, seed: int, frame_count: int, fps: int
    ) -> None:
        """Select up to `count` clips that have at least `frame_count` frames at `fps`."""
        dataset = PreparedDataset(dataset_directory)
        if dataset.summary.fps != fps:
            raise DataError(
                f"{dataset_directory} was prepared at {dataset.summary.fps} fps, and the model "
                f"generates {fps} fps: prepare it with the model's recipe"
            )
        dataset.check_videos_exist()
        self._dataset = dataset
        rng = np.random.default_rng([seed, RngStream.EVALUATION])
        self._shuffled_indices = rng.permutation(len(dataset))
        candidate_indices = self._shuffled_indices[: _MAX_CANDIDATES_PER_CLIP * count].tolist()
        candidates = (dataset[index] for index in candidate_indices)
        long_clips = (clip for clip in candidates if self._count_pixel_frames(clip) >= frame_count)
        self._clips = list(islice(long_clips, count))
        self.count = len(self._clips)
        self.name = str(dataset_directory)
        self.identity = f"{dataset.read_fingerprint()} of at least {frame_count} frames"
        if self.count < 2:
            raise DataError(
                f"a standard error requires 2 clips of {frame_count} frames, and "
                f"{dataset_directory} has {self.count}: prepare more videos, or lower --num-frames"
            )

    def read(self, clip_index: int, shape: VideoShape) -> RawSample:
        """Return a clip's first uint8 (F, H, W, 3) frames at `shape`, its caption and its name."""
        clip = self._clips[clip_index]
        frames = read_clip_frames(
            self._dataset, clip, shape.size, start_index=0, frame_count=shape.frames
        )
        return RawSample(frames, clip.captions[-1].text, self._dataset.format_clip_name(clip))

    def iterate_single_frames(self, frame_count: int, size: FrameSize) -> Iterator[Tensor]:
        """Yield one random uint8 (1, H, W, 3) frame of each clip, from the end of the shuffle."""
        rng = np.random.default_rng(RngStream.EVALUATION)
        for index in np.resize(self._shuffled_indices[::-1], frame_count).tolist():
            clip = self._dataset[index]
            start_index = int(rng.integers(self._count_pixel_frames(clip)))
            yield read_clip_frames(
                self._dataset, clip, size, start_index=start_index, frame_count=1
            )

    def _count_pixel_frames(self, clip: StoredClip) -> int:
        encoding = self._dataset.manifest.encoding
        if self._dataset.has_latents and encoding and encoding.vae_mode == "video":
            return WAN_VIDEO_COMPRESSION.count_pixel_frames(clip.frames)
        return clip.frames
