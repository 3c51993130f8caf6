"""The synthetic datasets are deterministic, and their vocabularies are exact."""

import numpy as np
import pytest
import torch

from optica.config.encoding import VAECompression
from optica.data.bounce import Bounce
from optica.data.lanes import Lanes
from optica.data.sources import SampleSpec
from optica.data.synthetic import SyntheticSource


@pytest.mark.parametrize("scene_class", [Bounce, Lanes])
def test_sample_depends_only_on_seed_and_index(scene_class):
    source = SyntheticSource((24, 32), VAECompression(8, temporal_factor=4), scene_class)
    spec = SampleSpec(
        seed=0, sample_index=0, bucket=source.buckets[0], clip_index=0, latent_frame_count=2
    )
    sample = source.read_sample(spec)
    assert sample.frames.shape == (5, 24, 32, 3)
    for other_spec in (spec._replace(seed=1), spec._replace(sample_index=1)):
        assert not torch.equal(source.read_sample(other_spec).frames, sample.frames)
    repeated_sample = source.read_sample(spec)
    assert torch.equal(repeated_sample.frames, sample.frames)
    assert repeated_sample.caption == sample.caption


@pytest.mark.parametrize("scene_class", [Bounce, Lanes])
def test_vocabulary_equals_caption_words(scene_class):
    rng = np.random.default_rng(0)
    captions = [scene_class.sample_scene(rng).sample_caption(rng) for _ in range(200)]
    assert set(" ".join(captions).split()) == set(scene_class.VOCABULARY)
