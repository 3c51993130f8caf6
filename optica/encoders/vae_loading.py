"""Locating and loading a VAE by name, and reading its properties without its weights."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack, get_args

import torch

from optica.config.encoding import WAN_VIDEO_COMPRESSION, VAECompression, VAEMode
from optica.encoders import tiny_weights, wan_vae
from optica.encoders.vae import (
    CLASS_NAMES,
    IDENTITY_VAE_CLASS_NAME,
    IDENTITY_VAE_NAME,
    MODEL_FILES,
    PIPELINE_FILES,
    TINY_VAE_NAME,
    VAE,
    WAN_CLASS_NAME,
    IdentityVAE,
    PretrainedVAE,
    TinyVAE,
    get_tiny_compression,
    read_compression,
)
from optica.errors import (
    CheckpointError,
    ConfigError,
)
from optica.utils.filesystem import PathLike, read_json, to_local_path
from optica.utils.hub import HubKwargs, resolve_model_directory
from optica.utils.safetensors_io import (
    DIFFUSERS_WEIGHTS_NAME,
    check_dtype,
)

_CONFIG_FILES = ("config.json", "vae/config.json")
_LATENT_SPACE_KEYS = (
    *("latent_channels", "z_dim", "temperal_downsample"),
    *("scaling_factor", "shift_factor", "latents_mean", "latents_std"),
)
_AUTOENCODER_KL_DEFAULTS = {"latent_channels": 4, "scaling_factor": 0.18215}  # diffusers'


def load_vae(
    name: PathLike,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    mode: VAEMode = "image",
    **hub_kwargs: Unpack[HubKwargs],
) -> VAE:
    """Load a VAE for inference.

    Its `encode` maps uint8 frames, (F, H, W, 3), to normalized fp32 latents, (C, f, h, w), and its
    `decode` maps them back to frames on the CPU.

    Args:
        name: "tiny" downloads taew2_1.safetensors, the tiny autoencoder for Wan2.1's latents.
            "pixels" is the identity. Otherwise the path of a file in taew2_1's layout, or a
            directory or hub id that holds taew2_1.safetensors, a diffusers VAE or a pipeline.
        dtype: The dtype of the weights and the activations.
        device: The device that the VAE runs on.
        mode: "image" encodes each frame independently. "video" also compresses time, takes 1 more
            than a multiple of 4 frames, and requires Wan2.1's VAE or the tiny one.
        **hub_kwargs: As in `OpticaPipeline.from_pretrained`.

    Raises:
        CheckpointError: The VAE cannot be found, or its tensors do not match its architecture.
        ConfigError: The VAE does not have this `mode`.
    """
    check_dtype("dtype", dtype)
    if mode not in get_args(VAEMode):
        raise ConfigError(f"mode must be one of {', '.join(get_args(VAEMode))}, not {mode!r}")
    if name == TINY_VAE_NAME:
        name = tiny_weights.download_released_weights(**hub_kwargs)
    path, class_name = _locate_vae(name, [*MODEL_FILES, *PIPELINE_FILES], hub_kwargs)
    if class_name == tiny_weights.CLASS_NAME:
        weights = tiny_weights.read_weights(_get_tiny_weights_path(path))
        return TinyVAE(weights, dtype=dtype, device=torch.device(device), mode=mode)
    if class_name != IDENTITY_VAE_CLASS_NAME:
        return PretrainedVAE(path, dtype=dtype, device=torch.device(device), mode=mode)
    if mode != "image":
        raise ConfigError(f"only Wan2.1's VAE has a video mode, and this is {IDENTITY_VAE_NAME}")
    return IdentityVAE()


def get_vae_compression(name: PathLike, mode: VAEMode) -> VAECompression:
    """Return the compression of `load_vae(name, mode=mode)`, without downloading a large file."""
    path, class_name = _locate_vae(name)
    if class_name == tiny_weights.CLASS_NAME:
        return get_tiny_compression(mode)
    if name == IDENTITY_VAE_NAME:
        return load_vae(name, mode=mode).compression
    return read_compression(path, mode)


def list_vae_modes(name: PathLike) -> list[VAEMode]:
    """Return the modes that `load_vae` accepts for `name`, without downloading a large file."""
    _, class_name = _locate_vae(name)
    has_video_mode = class_name in (WAN_CLASS_NAME, tiny_weights.CLASS_NAME)
    return ["image", "video"] if has_video_mode else ["image"]


def is_tiny_vae(name: PathLike) -> bool:
    """Return whether `load_vae(name)` would be a `TinyVAE`, without loading it."""
    _, class_name = _locate_vae(name)
    return class_name == tiny_weights.CLASS_NAME


def has_wan_latents(name: PathLike) -> bool:
    """Return whether a VAE is in Wan2.1's latent space, so that the tiny one can replace it.

    Only the config is read: its class, its compression and its latent statistics.

    Args:
        name: As in `load_vae`. A pipeline's directory needs only vae/config.json.
    """
    path, class_name = _locate_vae(name)
    if class_name != WAN_CLASS_NAME:
        return class_name == tiny_weights.CLASS_NAME
    if read_compression(path, "video") != WAN_VIDEO_COMPRESSION:
        return False
    return wan_vae.has_released_statistics(read_json(path / "config.json"))


def read_latent_space(name: PathLike, **hub_kwargs: Unpack[HubKwargs]) -> str:
    """Describe a VAE's latents from its config. VAEs with different descriptions are incompatible.

    Two VAEs that were trained separately from one config have the same description.
    """
    path, class_name = _locate_vae(name, hub_kwargs=hub_kwargs)
    if class_name == IDENTITY_VAE_CLASS_NAME:
        return "pixels"
    if class_name == tiny_weights.CLASS_NAME or has_wan_latents(path):
        return "Wan2.1's latents"
    spatial_factor = read_compression(path, "image").spatial_factor
    config = read_json(path / "config.json")
    if class_name == "AutoencoderKL":
        config = _AUTOENCODER_KL_DEFAULTS | config
    values = [f"{key}={config[key]}" for key in _LATENT_SPACE_KEYS if config.get(key)]
    return f"{class_name} latents ({', '.join([f'{spatial_factor}x downsampling', *values])})"


def is_tiny_replacement(name: PathLike, other_name: PathLike) -> bool:
    """Return whether one of two VAEs is a tiny one, and the other is in its latent space."""
    names = (name, other_name)
    return any(map(is_tiny_vae, names)) and all(map(has_wan_latents, names))


def _locate_vae(
    name: PathLike,
    file_patterns: Sequence[str] = _CONFIG_FILES,
    hub_kwargs: HubKwargs | None = None,
) -> tuple[Path, str | None]:
    """Return the VAE's directory, or else a tiny VAE's only file, and its class name.

    A built-in name downloads nothing, and its path is meaningless.
    """
    if name == IDENTITY_VAE_NAME:
        return Path(), IDENTITY_VAE_CLASS_NAME
    if name == TINY_VAE_NAME:
        return Path(), tiny_weights.CLASS_NAME
    local_path = to_local_path(name)
    if local_path.is_file():
        if local_path.suffix not in (".safetensors", ""):  # the hub's cached blobs have no suffix
            raise CheckpointError(
                f"{name} is a file: pass the model's directory, or the tiny VAE's safetensors file"
            )
        return local_path, tiny_weights.CLASS_NAME
    if local_path.suffix == ".safetensors" and not local_path.exists():
        raise CheckpointError(f"{name} does not exist")

    patterns = [*file_patterns, tiny_weights.RELEASED_FILE_PATTERN]
    directory = resolve_model_directory(name, patterns, **(hub_kwargs or {}))
    if (directory / "vae").is_dir():
        directory = directory / "vae"
    config_path = directory / "config.json"
    released_path = directory / tiny_weights.RELEASED_FILE
    if released_path.is_file() and not config_path.is_file():
        return released_path, tiny_weights.CLASS_NAME
    class_name = read_json(config_path).get("_class_name")
    if released_path.is_file() and class_name not in CLASS_NAMES:  # the config is not a VAE's
        return released_path, tiny_weights.CLASS_NAME
    return directory, class_name


def _get_tiny_weights_path(path: Path) -> Path:
    """Return `path` if it is a file. Otherwise validate the saved config in that directory."""
    if path.is_file():
        return path
    config_path = path / "config.json"
    unknown_keys = sorted(read_json(config_path).keys() - tiny_weights.CONFIG.keys())
    if unknown_keys:
        raise CheckpointError(
            f"{config_path} has unknown keys: {', '.join(unknown_keys):.200}. "
            f"A {tiny_weights.CLASS_NAME} has only _class_name"
        )
    return path / DIFFUSERS_WEIGHTS_NAME
