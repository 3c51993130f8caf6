"""The built-in synthetic datasets, which the recipe field `scenes` selects, as training sources."""

from pathlib import Path

import numpy as np
from torch import Tensor

from optica.config.encoding import FrameSize, VAECompression
from optica.data.bounce import Bounce
from optica.data.buckets import AspectBucket
from optica.data.lanes import Lanes
from optica.data.sources import RawSample, SampleSource, SampleSpec
from optica.utils.filesystem import read_json

SceneClass = type[Bounce] | type[Lanes]
# The keys are the values of the recipe field `scenes`.
_SCENE_CLASSES: dict[bool | str, SceneClass] = {True: Bounce, "lanes": Lanes}


def get_scene_class(scenes: bool | str) -> SceneClass:
    """Return the class that a recipe's `scenes` value selects. False also selects `Bounce`."""
    return _SCENE_CLASSES[scenes or True]


def detect_synthetic_dataset(pipeline_directory: Path) -> bool | str:
    """Return the `scenes` value of the dataset that a pipeline was trained on, or False if none.

    The dataset is identified by the vocabulary of the pipeline's text encoder.
    """
    text_encoder_config = read_json(pipeline_directory / "text_encoder" / "config.json")
    vocabulary = set(text_encoder_config.get("vocabulary") or ())
    for scenes, scene_class in _SCENE_CLASSES.items():
        if set(scene_class.VOCABULARY) == vocabulary:
            return scenes
    return False


def sample_synthetic_clip(
    scene_class: SceneClass, frame_count: int, size: FrameSize, rng: np.random.Generator
) -> tuple[Tensor, str]:
    """Sample a scene, and return its uint8 (F, H, W, 3) frames and a caption."""
    scene = scene_class.sample_scene(rng)
    return scene.render_frames(frame_count, *size), scene.sample_caption(rng)


class SyntheticSource(SampleSource):
    """An infinite source, in which the seed and the sample index determine the scene."""

    def __init__(
        self, size: FrameSize, compression: VAECompression, scene_class: SceneClass = Bounce
    ) -> None:
        self.buckets = [AspectBucket(size, clip_indices=range(1))]
        self._compression = compression
        self._scene_class = scene_class

    def iterate_captions(self) -> tuple[str, ...]:
        """Return each word that can occur in a caption, since the captions are not enumerable."""
        return self._scene_class.VOCABULARY

    def read_sample(self, spec: SampleSpec) -> RawSample:
        """Render the scene of `spec`."""
        rng = np.random.default_rng([spec.seed, spec.sample_index])
        frame_count = self._compression.count_pixel_frames(spec.latent_frame_count)
        frames, caption = sample_synthetic_clip(
            self._scene_class, frame_count, spec.bucket.size, rng
        )
        return RawSample(frames=frames, caption=caption, name=f"scene {spec.sample_index}")
