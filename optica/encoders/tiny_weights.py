"""The tiny autoencoder's weights in their released layout: download, validation and storage."""

import math
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor

from optica.encoders.tiny_vae import BLOCKS_PER_STAGE, LATENT_CHANNELS, StateDict
from optica.errors import CheckpointError, format_names
from optica.utils.device import create_generator
from optica.utils.filesystem import write_json
from optica.utils.hub import HubKwargs, resolve_model_directory
from optica.utils.safetensors_io import (
    DIFFUSERS_WEIGHTS_NAME,
    check_tensor_shapes,
    open_safetensors,
    read_headers,
    save_tensors,
)

RELEASED_REPOSITORY = "lightx2v/Autoencoders"
RELEASED_FILE = "taew2_1.safetensors"
# As a glob, the name is downloaded in one request, without a search for shards and variants.
RELEASED_FILE_PATTERN = f"{RELEASED_FILE}*"
CLASS_NAME = "TinyAutoencoder"  # stored in pipelines, so it must not change
CONFIG = {"_class_name": CLASS_NAME}  # the architecture is fixed

_MAX_LISTED_TENSORS = 5
# The (out_channels, in_channels) of each conv outside the memory blocks.
_CONVS_WITH_BIAS = {
    "encoder.0": (64, 3),
    "encoder.17": (LATENT_CHANNELS, 64),
    "decoder.1": (256, LATENT_CHANNELS),
    "decoder.22": (3, 64),
}
_CONVS_WITHOUT_BIAS = {
    "encoder.3": (64, 64),
    "encoder.8": (64, 64),
    "encoder.13": (64, 64),
    "decoder.8": (128, 256),
    "decoder.14": (64, 128),
    "decoder.20": (64, 64),
}
_POINTWISE_CONVS = {
    "encoder.2.conv": (64, 128),
    "encoder.7.conv": (64, 128),
    "encoder.12.conv": (64, 64),
    "decoder.7.conv": (256, 256),
    "decoder.13.conv": (256, 128),
    "decoder.19.conv": (128, 64),
}
# The network, the first layer index and the width of each stage of memory blocks.
_STAGES = (
    ("encoder", 4, 64),
    ("encoder", 9, 64),
    ("encoder", 14, 64),
    ("decoder", 3, 256),
    ("decoder", 9, 128),
    ("decoder", 15, 64),
)


def download_released_weights(**hub_kwargs: Unpack[HubKwargs]) -> Path:
    """Return the path of taew2_1.safetensors in the hub's cache, after downloading it if needed."""
    hint = (
        f"To load the tiny VAE without the hub, pass the path of {RELEASED_FILE} instead of "
        f"'tiny', as in --vae ./{RELEASED_FILE}"
    )
    try:
        root = resolve_model_directory(RELEASED_REPOSITORY, [RELEASED_FILE_PATTERN], **hub_kwargs)
    except CheckpointError as error:
        raise CheckpointError(f"{str(error).rstrip('.')}. {hint}") from error
    if not (root / RELEASED_FILE).is_file():
        raise CheckpointError(f"{root} has no {RELEASED_FILE}. {hint}")
    return root / RELEASED_FILE


def read_weights(weights_path: Path) -> dict[str, Tensor]:
    """Read the weights, in their stored dtypes.

    Raises:
        CheckpointError: A tensor is missing, unused, misshapen, quantized or not finite.
    """
    headers = read_headers(weights_path)
    expected = create_random_weights("meta")
    if expected.keys().isdisjoint(headers):
        raise CheckpointError(
            f"{weights_path} is not a tiny VAE in the layout of {RELEASED_FILE}. For a diffusers "
            "VAE, pass its directory"
        )
    shapes = {name: header.shape for name, header in headers.items()}
    check_tensor_shapes(weights_path, shapes, expected)
    weights: dict[str, Tensor] = {}
    for path in {header.path for header in headers.values()}:
        with open_safetensors(path) as file:
            # The copies do not depend on the file, which a later save may replace.
            weights |= {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    # A fused ReLU could hide the NaN that such a weight produces.
    invalid_names = sorted(name for name, weight in weights.items() if not weight.isfinite().all())
    if invalid_names:
        names = format_names(invalid_names, _MAX_LISTED_TENSORS)
        raise CheckpointError(f"{weights_path} has NaN or infinite values in {names}")
    return weights


def save_weights(weights: StateDict, output_directory: Path) -> None:
    """Write the config and the weights, under the file names that every stored VAE has."""
    write_json(output_directory / "config.json", CONFIG)
    save_tensors(dict(weights), output_directory / DIFFUSERS_WEIGHTS_NAME)


def create_random_weights(device: torch.device | str = "cpu", seed: int = 0) -> dict[str, Tensor]:
    """Sample fp32 weights for benchmarks and tests, with which activations keep their scale."""
    generator = create_generator(torch.device(device), seed)
    weights = {}
    for name, shape in _list_tensor_shapes().items():
        std = math.prod(shape[1:]) ** -0.5 if name.endswith(".weight") else 0.1
        weights[name] = torch.empty(shape, dtype=torch.float32, device=device)
        if not weights[name].is_meta:
            weights[name].normal_(std=std, generator=generator)
    return weights


def _list_tensor_shapes() -> dict[str, tuple[int, ...]]:
    convs_with_bias = dict(_CONVS_WITH_BIAS)
    for network, first_index, width in _STAGES:
        for index in range(first_index, first_index + BLOCKS_PER_STAGE):
            convs_with_bias[f"{network}.{index}.conv.0"] = (width, 2 * width)
            convs_with_bias[f"{network}.{index}.conv.2"] = (width, width)
            convs_with_bias[f"{network}.{index}.conv.4"] = (width, width)
    shapes: dict[str, tuple[int, ...]] = {}
    for name, channels in (convs_with_bias | _CONVS_WITHOUT_BIAS).items():
        shapes[f"{name}.weight"] = (*channels, 3, 3)
    for name, channels in _POINTWISE_CONVS.items():
        shapes[f"{name}.weight"] = (*channels, 1, 1)
    for name, (out_channels, _) in convs_with_bias.items():
        shapes[f"{name}.bias"] = (out_channels,)
    return shapes
