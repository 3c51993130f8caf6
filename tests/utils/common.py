"""Small random models, their inputs, and the helpers that every test package uses.

This module imports only torch and pytest, since it also runs on GPU validation machines.
"""

import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from optica import ModelConfig, OpticaTransformer, rollout
from optica.ops.launch import get_unavailable_reason
from optica.ops.registry import format_pass_name, list_op_passes

HAS_GPU = torch.cuda.is_available()
FIXTURES_DIRECTORY = Path(__file__).parents[1] / "fixtures"
TORCHRUN_TIMEOUT_SECONDS = 200

SMALL_CONFIG = ModelConfig(
    num_layers=2,
    num_attention_heads=2,
    attention_head_dim=16,
    in_channels=4,
    out_channels=4,
    caption_channels=12,
    temporal_patch=2,
    chunk_size=2,
    softmax_layers=(1,),
)


def create_random_model(**config_changes):
    """Build a small model with no zero or identity weights, so that every path carries a signal."""
    model = OpticaTransformer(replace(SMALL_CONFIG, **config_changes))
    with torch.no_grad():
        for parameter in model.parameters():
            std = 0.1 if parameter.ndim == 1 else 0.5 * parameter[0].numel() ** -0.5
            parameter.add_(torch.randn_like(parameter), alpha=std)
    return model


def create_random_inputs(config, position_count=5, batch_size=2, grid=(2, 3), text_length=6):
    """Return the keyword arguments of a forward pass. Odd rows' prompts are 3 tokens shorter."""
    frame_count = position_count * config.temporal_patch
    shape = (batch_size, config.in_channels, frame_count, 2 * grid[0], 2 * grid[1])
    text_lengths = text_length - 3 * (torch.arange(batch_size) % 2)
    return {
        "noisy": torch.randn(shape),
        "sigma": torch.rand(batch_size, position_count),
        "text": torch.randn(batch_size, text_length, config.caption_channels),
        "text_mask": torch.arange(text_length) < text_lengths[:, None],
        "clean": torch.randn(shape),
    }


def convert_latents_to_float64(inputs):
    """Return `inputs` with the latents in float64."""
    return inputs | {key: inputs[key].double() for key in ("noisy", "clean")}


def create_random_config_case(seed):
    """Return a float64 model whose config is sampled from `seed`, and inputs for it."""
    rng = random.Random(seed)
    chunk_size = [1, 1, 2, 4, None][seed % 5]
    model = create_random_model(
        chunk_size=chunk_size,
        first_chunk_size=None if chunk_size is None else rng.choice([None, 1, 3]),
        temporal_patch=rng.choice([1, 2, 3]),
        softmax_layers=rng.choice([(0,), (1,)]),
        temporal_conv=rng.choice(["causal", "centred"]),
        attention_bias=rng.random() < 0.5,
        free_branch=rng.random() < 0.7,
        stop_gradient=rng.random() < 0.5,
    ).double()
    # The text lengths lie on both sides of the head dimension, 16, at which the folding changes.
    inputs = create_random_inputs(
        model.config, position_count=rng.randint(4, 7), text_length=rng.choice([4, 16, 18, 70])
    )
    return model, convert_latents_to_float64(inputs)


def run_guided_rollout(model, inputs, **options):
    """Generate latents with classifier-free guidance and a one-token negative prompt."""
    text = inputs["text"]
    mask = inputs["text_mask"]
    options = {"steps": 2, "guidance": 3} | options
    chunks = rollout(model, inputs["noisy"], text, mask, -text[:, :1], mask[:, :1], **options)
    return torch.cat(list(chunks), dim=2)


def compute_relative_error(actual, expected):
    """Return the relative L2 error. It is NaN if either has a NaN, which fails every `<`."""
    assert actual.shape == expected.shape
    actual = actual.double().cpu()
    expected = expected.double().cpu()
    return ((actual - expected).norm() / expected.norm()).item()


def require_tool(name):
    """Skip the test if the program `name` is missing. In CI, where all must run, fail instead."""
    if not shutil.which(name):
        assert not os.environ.get("OPTICA_TEST_EVERYTHING"), f"{name} is not on PATH"
        pytest.skip(f"{name} is not on PATH")


def parametrize_op_passes(ops):
    """Parametrize `op` and `gradients` over each op's forward pass and any backward pass."""
    cases = []
    for op, gradients in list_op_passes():
        if op not in ops:
            continue
        reason = get_unavailable_reason(torch.device("cuda"), op.capability) if HAS_GPU else None
        needs_newer_gpu = "FP8" in str(reason) or "Hopper" in str(reason)
        skip_on_older_gpu = pytest.mark.skipif(needs_newer_gpu, reason=str(reason))
        case_id = format_pass_name(op, gradients)
        cases.append(pytest.param(op, gradients, id=case_id, marks=skip_on_older_gpu))
    return pytest.mark.parametrize("op, gradients", cases)


def run_torchrun(*arguments):
    """Run `torchrun` with two ranks in the repository root, and raise if it fails."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    subprocess.run(
        [*launcher, "--nproc-per-node=2", *arguments],
        cwd=FIXTURES_DIRECTORY.parents[1],
        check=True,
        timeout=TORCHRUN_TIMEOUT_SECONDS,
    )
