"""Batches, prompt embeddings and output types, on the bundled model."""

import pytest
import torch

from optica.errors import InputError
from tests.utils.common import compute_relative_error

SHORT_GUIDED_VIDEO = {"num_frames": 4, "num_inference_steps": 2, "guidance_scale": 2}


def test_batch_matches_individual_videos(bundled_pipeline):
    prompts = ["ball", "a red square " * 67]
    negatives = ["", "blue"]
    kwargs = {"output_type": "latent", **SHORT_GUIDED_VIDEO}
    batch = bundled_pipeline(
        prompts, negative_prompt=negatives, num_videos_per_prompt=2, seed=3, **kwargs
    )
    assert len(batch.frames) == 4
    for index, actual in enumerate(batch.frames):
        expected = bundled_pipeline(
            prompts[index // 2], negative_prompt=negatives[index // 2], seed=3 + index, **kwargs
        )
        assert compute_relative_error(actual, expected.frames[0]) < 1e-4


@pytest.mark.parametrize(
    "prompt, kwargs, expected_shape",
    [
        ("ball", {}, (1, 64, 64, 3)),
        (["ball"], {}, (1, 1, 64, 64, 3)),
        ("ball", {"num_videos_per_prompt": 2, "output_type": "pt"}, (2, 1, 3, 64, 64)),
        ("ball", {"output_type": "latent"}, (3, 2, 64, 64)),
    ],
)
def test_stream_has_batch_axis_only_for_batch(prompt, kwargs, expected_shape, bundled_pipeline):
    first_chunk = next(bundled_pipeline.stream(prompt, **kwargs, **SHORT_GUIDED_VIDEO))
    assert first_chunk.shape == expected_shape


def test_prompt_embeds_match_text_prompts(bundled_pipeline):
    prompts = ["a red ball", "box"]
    embeds, mask, negative_embeds, negative_mask = bundled_pipeline.encode_prompt(
        prompts, negative_prompt="blue"
    )
    actual = bundled_pipeline(
        prompt_embeds=embeds.masked_fill(~mask[..., None], torch.nan),  # padding must be ignored
        prompt_attention_mask=mask.long(),
        negative_prompt_embeds=negative_embeds,
        negative_prompt_attention_mask=negative_mask,
        seed=0,
        **SHORT_GUIDED_VIDEO,
    )
    expected = bundled_pipeline(prompts, negative_prompt="blue", seed=0, **SHORT_GUIDED_VIDEO)
    assert torch.equal(actual.frames, expected.frames)


@pytest.mark.parametrize(
    "kwargs, message",
    [
        ({}, "either prompt or prompt_embeds is required"),
        ({"prompt": []}, "must be a str or a list"),
        ({"prompt": ["a", 3]}, "must be a str or a list"),
        (
            {"prompt": "a", "negative_prompt": ["b", "c"]},
            r"negative_prompt must have one entry, or one for each prompt \(1\), not 2",
        ),
        ({"prompt": ["a", "b"], "seed": [1]}, "2 videos requires 2 seeds or generators, not 1"),
        (
            {"prompt": "a", "num_videos_per_prompt": 0},
            "num_videos_per_prompt must be from 1 to 4,096",
        ),
        ({"prompt": "a", "num_videos_per_prompt": 10**9}, "from 1 to 4,096, not 1000000000"),
        ({"prompt": "a" * 100_001}, "the length of prompt must be from 0 to 100,000"),
        ({"prompt": "a", "generator": 3}, "generator must be a torch.Generator .* not 3"),
        ({"prompt": "a", "output_type": "gif"}, "output_type must be"),
        ({"prompt": "a", "latents": torch.ones(1, 3, 4, 64, 64)}, r"must be \(1, 3, 32, 64, 64\)"),
        ({"prompt": "a", "prompt_embeds": torch.ones(1, 2, 64)}, "not both"),
        ({"prompt_embeds": torch.ones(1, 2, 64)}, "requires prompt_attention_mask"),
        ({"prompt": "a", "prompt_attention_mask": torch.ones(1, 2)}, "requires prompt_embeds"),
        (
            {"prompt_embeds": torch.ones(1, 2, 8), "prompt_attention_mask": torch.ones(1, 2)},
            r"must be \(1, length, 64\) with a \(1, length\) mask, not \(1, 2, 8\)",
        ),
    ],
)
def test_stream_rejects_invalid_prompt_argument(kwargs, message, bundled_pipeline):
    with pytest.raises(InputError, match=message):
        bundled_pipeline.stream(**kwargs)
