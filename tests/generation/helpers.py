"""Rollouts on a reusable denoiser pool, and spies on the objects that they create."""

import weakref

import torch

from optica.config.generation import SamplingConfig
from optica.generation.events import iterate_chunk_latents
from optica.generation.noise import split_into_chunks
from optica.generation.rollout import RolloutRequest, iterate_rollout_events
from optica.generation.timeline import Timeline

# On a CPU, a float64 depthwise conv loops over its channels, and dominates a small model's time.
# Tests that do not concern the feed-forward layer's width use this narrow one.
NARROW_MLP_RATIO = 0.25


def start_rollout(
    model,
    denoiser_pool,
    *,
    text_length=5,
    seed=0,
    position_count=3,
    window_length=99,
    steps=2,
    **options,
):
    """Return the events of a guided rollout of a `SMALL_CONFIG` model, with `build`'s options."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(1, 4, 2 * position_count, 4, 6, generator=generator).to(model.device)
    text = torch.randn(text_length + 1, 12, generator=generator).to(model.device)
    prompt, negative = text.split(text_length)
    timeline = Timeline.from_position_count(model.config, position_count)
    timeline = timeline.with_window(window_length, anchor=True)
    request = RolloutRequest.build(
        model,
        noise.shape,
        lambda: [prompt],
        lambda: [negative],
        SamplingConfig(steps=steps, guidance=3),
        timeline=timeline,
        **options,
    )
    return iterate_rollout_events(request, split_into_chunks(noise, timeline), denoiser_pool)


def generate_latents(model, denoiser_pool, **options):
    """Run `start_rollout` to its end, and return the video's latents."""
    events = start_rollout(model, denoiser_pool, **options)
    return torch.cat(list(iterate_chunk_latents(events)), dim=2)


def track_instances(monkeypatch, cls):
    """Return a weak set that holds each live instance of `cls` that is created from now on."""
    instances = weakref.WeakSet()
    initialize = cls.__init__

    def initialize_and_track(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        instances.add(self)

    monkeypatch.setattr(cls, "__init__", initialize_and_track)
    return instances


class CallCounter:
    """A callback, such as `on_step`, that counts its calls."""

    def __init__(self):
        self.count = 0

    def __call__(self):
        self.count += 1
