"""VAEs. Image mode encodes each frame alone. Wan2.1's and the tiny one also have a video mode."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from optica.config.encoding import WAN_VIDEO_COMPRESSION, VAECompression, VAEMode
from optica.encoders import tiny_vae, tiny_weights, wan_vae
from optica.encoders.fingerprint import fingerprint_model, fingerprint_state_dict
from optica.encoders.host_transfer import AsyncFrameTransfer
from optica.encoders.tiny_vae import StateDict
from optica.encoders.wan_checkpoint import load_wan_checkpoint
from optica.encoders.wan_vae import ConvCache
from optica.errors import (
    CheckpointError,
    ConfigError,
    InputError,
    check_multiple,
    check_state_dict_keys,
)
from optica.utils.filesystem import read_json, write_json
from optica.utils.modified_layers import check_unmodified, record_spec
from optica.utils.safetensors_io import (
    DIFFUSERS_WEIGHTS_NAME,
    copy_model,
    find_variant,
    get_shard_index_path,
    read_headers,
)

# These strings are stored in models, datasets and runs, so they must not change.
IDENTITY_VAE_NAME = "pixels"  # in recipes, and as the VAE's identity
IDENTITY_VAE_CLASS_NAME = "Pixels"  # the `_class_name` of its config.json
TINY_VAE_NAME = "tiny"  # in recipes and in `--vae`

MODEL_FILES = ("config.json", DIFFUSERS_WEIGHTS_NAME)
PIPELINE_FILES = tuple(f"vae/{file}" for file in MODEL_FILES)
WAN_CLASS_NAME = "AutoencoderKLWan"
_DIFFUSERS_CLASS_NAMES = ("AutoencoderKL", "AutoencoderDC", WAN_CLASS_NAME)
CLASS_NAMES = (*_DIFFUSERS_CLASS_NAMES, tiny_weights.CLASS_NAME, IDENTITY_VAE_CLASS_NAME)
# Bounds the activations, which at 480p take about a gigabyte for each frame.
MAX_PIXELS_PER_PASS = 2**20
TINY_MAX_PIXELS_PER_PASS = 2**21  # its activations are smaller, and launches matter more
# The largest accepted value of each config key that ends with one of these, or of its entries.
_CONFIG_LIMITS = {
    "layers_per_block": 64,
    "num_res_blocks": 64,
    "dim_mult": 64,
    "_channels": 16_384,
    "_dim": 16_384,
}
_MAX_LEVEL_COUNT = 16
# In each class's config, the list that has an entry for each resolution level.
_LEVEL_KEYS = ("dim_mult", "block_out_channels", "encoder_block_out_channels")


class VAE(Protocol):
    """A frozen autoencoder between F frames of H x W pixels and f latent frames of h x w.

    Attributes:
        channels: The number of latent channels, C.
        compression: The spatial and the temporal downsampling factors.
    """

    channels: int
    compression: VAECompression

    @property
    def identity(self) -> str:
        """A string that is equal for VAEs that give equal latents for an image."""

    def encode(self, frames: Tensor) -> Tensor:
        """Encode uint8 `frames`, (F, H, W, 3), to normalized fp32 latents, (C, f, h, w)."""

    def decode(self, latents: Tensor) -> Tensor:
        """Decode a complete clip's `latents`, (C, f, h, w), to uint8 (F, H, W, 3) on the CPU."""
        return AsyncFrameTransfer(self.decode_on_device(latents)).wait_for_frames()

    def decode_on_device(self, latents: Tensor, conv_cache: ConvCache | None = None) -> Tensor:
        """Decode `latents`, (C, f, h, w), to (F, 3, H, W) in about [-1, 1], without synchronizing.

        Args:
            conv_cache: To decode a clip chunk by chunk, pass the same dict each time. It starts
                empty, and is updated in place.
        """

    def save(self, pipeline_directory: Path) -> None:
        """Write the vae/ subdirectory in `pipeline_directory`."""


def read_compression(directory: Path, mode: VAEMode) -> VAECompression:
    """Validate the config of the VAE in `directory`, and return its compression in `mode`."""
    config_path = directory / "config.json"
    config = read_json(config_path)
    class_name = config.get("_class_name")
    if class_name not in CLASS_NAMES:
        raise CheckpointError(
            f"{directory} holds a {class_name}: the VAE must be one of "
            f"{', '.join(_DIFFUSERS_CLASS_NAMES)}, or {tiny_weights.RELEASED_FILE}"
        )
    if class_name == tiny_weights.CLASS_NAME:
        return get_tiny_compression(mode)
    if mode != "image" and class_name != WAN_CLASS_NAME:
        raise ConfigError(
            f"only Wan2.1's VAE has a video mode, and {directory} holds a {class_name}"
        )
    _check_config_limits(config, config_path)
    # Each level but the last halves the height and the width.
    level_count = next((len(config[key]) for key in _LEVEL_KEYS if key in config), 1)
    temporal_halving_count = sum(config["temperal_downsample"]) if mode == "video" else 0
    return VAECompression(
        spatial_factor=2 ** (level_count - 1), temporal_factor=2**temporal_halving_count
    )


def get_tiny_compression(mode: VAEMode) -> VAECompression:
    """Return the tiny VAE's compression in `mode`, which is that of Wan2.1's VAE."""
    if mode == "video":
        return WAN_VIDEO_COMPRESSION
    return VAECompression(WAN_VIDEO_COMPRESSION.spatial_factor)


def _check_config_limits(config: dict[str, Any], path: Path) -> None:
    """Reject an oversized config, since diffusers builds every layer before opening the weights."""
    for key, value in config.items():
        limit = next((n for suffix, n in _CONFIG_LIMITS.items() if key.endswith(suffix)), None)
        if limit is None or value is None:
            continue
        entries = value if isinstance(value, list) else [value]
        if len(entries) > _MAX_LEVEL_COUNT:
            raise CheckpointError(
                f"{path}: {key} must have at most {_MAX_LEVEL_COUNT} entries, not {len(entries)}"
            )
        if not all(isinstance(entry, int) and 0 <= entry <= limit for entry in entries):
            raise CheckpointError(f"{path}: {key} must be from 0 to {limit}, not {value!r:.100}")


def _describe_argument(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {tuple(value.shape)}"
    return f"a {type(value).__name__}"


def _check_frames(frames: Tensor, compression: VAECompression) -> None:
    is_uint8_tensor = isinstance(frames, Tensor) and frames.dtype == torch.uint8
    if not is_uint8_tensor or frames.ndim != 4 or frames.shape[3] != 3:
        raise InputError(
            "frames must be a uint8 tensor of shape (frames, height, width, 3), not "
            f"{_describe_argument(frames)}"
        )
    frame_count, height, width, _ = frames.shape
    stride = compression.temporal_factor
    check_multiple("the number of frames", frame_count, stride, offset=stride - 1)
    check_multiple("the frames' height", height, compression.spatial_factor)
    check_multiple("the frames' width", width, compression.spatial_factor)


def _check_latents(latents: Tensor, channels: int) -> None:
    is_4d_tensor = isinstance(latents, Tensor) and latents.ndim == 4
    if not is_4d_tensor or len(latents) != channels or latents.numel() == 0:
        raise InputError(
            f"latents must be a nonempty tensor of shape ({channels}, frames, height, width), not "
            f"{_describe_argument(latents)}"
        )


def _split_frames(frames: Tensor, first_length: int, chunk_length: int) -> Iterator[Tensor]:
    """Yield the first `first_length` frames, and then chunks of the rest. None is empty."""
    for chunk in (frames[:first_length], *frames[first_length:].split(chunk_length)):
        if len(chunk):
            yield chunk


def _normalize_frames(frames: Tensor) -> Tensor:
    """Convert uint8 (F, H, W, 3) to (F, 3, H, W) in [-1, 1]."""
    return frames.permute(0, 3, 1, 2) / 127.5 - 1


class IdentityVAE(VAE):
    """The identity VAE, whose latents are the pixels in [-1, 1]."""

    channels = 3
    compression = VAECompression(spatial_factor=1)
    identity = IDENTITY_VAE_NAME

    def encode(self, frames: Tensor) -> Tensor:
        """Convert uint8 `frames`, (F, H, W, 3), to (3, F, H, W) in [-1, 1]."""
        return _normalize_frames(frames).transpose(0, 1)

    def decode_on_device(self, latents: Tensor, conv_cache: ConvCache | None = None) -> Tensor:
        """Transpose `latents` to (F, 3, H, W)."""
        return latents.transpose(0, 1)

    def save(self, pipeline_directory: Path) -> None:
        """Write vae/config.json, which holds only the class name."""
        config = {"_class_name": IDENTITY_VAE_CLASS_NAME}
        write_json(pipeline_directory / "vae" / "config.json", config)


class _PerFrameNetwork(nn.Sequential):
    """An image VAE's encoder or decoder, with the call signature of a `WanNetwork`."""

    def __init__(self, *layers: nn.Module | None) -> None:
        super().__init__(*(layer for layer in layers if layer is not None))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor, conv_cache: ConvCache) -> Tensor:  # type: ignore[override]
        return super().forward(images)


class PretrainedVAE(VAE):
    """A diffusers VAE. A latent is (posterior mean - mean) / std, with its config's statistics."""

    def __init__(
        self, directory: Path, *, dtype: torch.dtype, device: torch.device, mode: VAEMode
    ) -> None:
        self.compression = read_compression(directory, mode)
        self._directory = directory
        self._dtype = dtype
        self._device = device

        model: Any
        encoder: nn.Module
        decoder: nn.Module
        if read_json(directory / "config.json")["_class_name"] == WAN_CLASS_NAME:
            model = load_wan_checkpoint(directory)
            self.channels = model.config.z_dim
            encoder, decoder = wan_vae.build_networks(model, video_mode=mode == "video")
            if device.type == "cuda":
                wan_vae.pad_for_cudnn(encoder)
                wan_vae.pad_for_cudnn(decoder)
            mean, std = _get_latent_statistics(vars(model.config))
        else:
            model = _load_diffusers_vae(directory)
            config = model.config
            self.channels = config.latent_channels
            encoder = _PerFrameNetwork(model.encoder, getattr(model, "quant_conv", None))
            decoder = _PerFrameNetwork(getattr(model, "post_quant_conv", None), model.decoder)
            mean, std = _get_latent_statistics(config)
            mean = mean + (config.get("shift_factor") or 0)
            std = std / config.scaling_factor
        self._encoder = encoder.eval().to(device, dtype)
        self._decoder = decoder.eval().to(device, dtype)
        self._encoder_spec = record_spec(self._encoder)
        self._decoder_spec = record_spec(self._decoder)
        self._mean = mean.view(-1, 1, 1).to(device)
        self._std = std.view(-1, 1, 1).to(device)

    @cached_property
    def identity(self) -> str:
        """The fingerprint of the weights and the config."""
        return fingerprint_model(self._directory / DIFFUSERS_WEIGHTS_NAME)

    def encode(self, frames: Tensor) -> Tensor:
        """Encode `frames` in chunks. In video mode, F must be 1 more than a multiple of 4."""
        frame_count, height, width, _ = frames.shape
        stride = self.compression.temporal_factor
        check_multiple("the number of frames", frame_count, stride, offset=stride - 1)
        conv_cache = ConvCache()
        chunk_length = stride * self._count_latents_per_pass(height * width)
        moments_by_chunk = [
            self._run_network(self._encoder, _normalize_frames(chunk), conv_cache)
            for chunk in self._split_frames(frames, chunk_length, is_clip_start=True)
        ]
        posterior_mean = torch.cat(moments_by_chunk)[:, : self.channels]
        return ((posterior_mean - self._mean) / self._std).transpose(0, 1)

    def decode_on_device(self, latents: Tensor, conv_cache: ConvCache | None = None) -> Tensor:
        """Decode `latents` in chunks of at most `MAX_PIXELS_PER_PASS`, or of one latent frame."""
        if conv_cache is None:
            conv_cache = ConvCache()
        pixels_per_frame = latents[0, 0].numel() * self.compression.spatial_factor**2
        chunks = self._split_frames(
            latents.transpose(0, 1),
            chunk_length=self._count_latents_per_pass(pixels_per_frame),
            is_clip_start=not conv_cache,
        )
        images_by_chunk = [
            self._run_network(self._decoder, chunk * self._std + self._mean, conv_cache)
            for chunk in chunks
        ]
        return torch.cat(images_by_chunk)

    def save(self, pipeline_directory: Path) -> None:
        """Copy the original files to vae/. Raise an InputError if a layer has been modified."""
        check_unmodified(self._encoder, self._encoder_spec, action="save the VAE")
        check_unmodified(self._decoder, self._decoder_spec, action="save the VAE")
        copy_model(self._directory / DIFFUSERS_WEIGHTS_NAME, pipeline_directory / "vae")

    def _count_latents_per_pass(self, pixels_per_frame: int) -> int:
        return max(1, MAX_PIXELS_PER_PASS // (pixels_per_frame * self.compression.temporal_factor))

    def _split_frames(
        self, frames: Tensor, chunk_length: int, is_clip_start: bool
    ) -> Iterator[Tensor]:
        """Yield chunks on the device. In video mode, a clip's first frame is its own chunk."""
        first_length = 1 if is_clip_start and self.compression.temporal_factor > 1 else 0
        for chunk in _split_frames(frames, first_length, chunk_length):
            yield chunk.to(self._device)

    @torch.no_grad()
    def _run_network(self, network: nn.Module, x: Tensor, conv_cache: ConvCache) -> Tensor:
        return network(x.to(self._dtype, memory_format=torch.channels_last), conv_cache).float()


def _get_latent_statistics(config: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Return the mean and the standard deviation, each a scalar or (C,)."""
    mean = torch.tensor(config.get("latents_mean") or 0.0)
    return mean, torch.tensor(config.get("latents_std") or 1.0)


def _load_diffusers_vae(directory: Path) -> Any:
    import diffusers

    vae_class = getattr(diffusers, read_json(directory / "config.json")["_class_name"])
    weights_path = directory / DIFFUSERS_WEIGHTS_NAME
    variant = find_variant(weights_path)
    headers = read_headers(weights_path)
    index_path = get_shard_index_path(weights_path, variant)
    if index_path.is_file():
        # diffusers compares the model with the index, and not with the contents of the shards.
        indexed_keys = read_json(index_path).get("weight_map", {}).keys()
        check_state_dict_keys(directory, indexed_keys - headers, headers.keys() - indexed_keys)
    try:
        model, report = vae_class.from_pretrained(
            directory, variant=variant, use_safetensors=True, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise CheckpointError(f"cannot load the VAE in {directory}: {error}") from error
    check_state_dict_keys(directory, report["missing_keys"], report["unexpected_keys"])
    return model


class TinyVAE(VAE):
    """The tiny autoencoder, which approximates Wan2.1's VAE in its normalized latent space.

    Args:
        weights: The tensors of taew2_1.safetensors, on any device, including the meta device.
    """

    channels = tiny_vae.LATENT_CHANNELS

    def __init__(
        self, weights: StateDict, *, dtype: torch.dtype, device: torch.device, mode: VAEMode
    ) -> None:
        self.compression = get_tiny_compression(mode)
        self._weights = weights
        self._dtype = dtype
        self._device = device
        self._video_mode = mode == "video"

        # Folding in at least fp32 rounds each weight to `dtype` only once.
        folding_dtype = torch.promote_types(dtype, torch.float32)
        upcast_weights = {name: weight.to(folding_dtype) for name, weight in weights.items()}
        self._encoder = tiny_vae.TinyEncoder(upcast_weights, self._video_mode).to(device, dtype)
        self._decoder = tiny_vae.TinyDecoder(upcast_weights).to(device, dtype)
        self._encoder_spec = record_spec(self._encoder)
        self._decoder_spec = record_spec(self._decoder)

    @cached_property
    def identity(self) -> str:
        """The fingerprint of the weights."""
        return fingerprint_state_dict(self._weights, tiny_weights.CONFIG)

    def encode(self, frames: Tensor) -> Tensor:
        """Encode `frames` in chunks. In video mode, F must be 1 more than a multiple of 4."""
        _check_frames(frames, self.compression)
        return self._encode_in_chunks(frames, max_value=255)

    @torch.no_grad()
    def decode_on_device(self, latents: Tensor, conv_cache: ConvCache | None = None) -> Tensor:
        """Decode `latents` in chunks. If one of them is not finite, every pixel is NaN."""
        _check_latents(latents, self.channels)
        if conv_cache is None:
            conv_cache = ConvCache()
        pixels_per_frame = latents[0, 0].numel() * self.compression.spatial_factor**2
        latents = latents.to(self._device).permute(1, 2, 3, 0)
        chunks = _split_frames(
            latents.to(self._dtype),
            first_length=1 if self._video_mode and not conv_cache else 0,
            chunk_length=self._count_latents_per_pass(pixels_per_frame),
        )
        frames = torch.cat([self._run_network(self._decoder, x, conv_cache) for x in chunks])
        # The decoder's tanh would hide an infinity, and a fused ReLU might hide a NaN.
        frames = frames.float().masked_fill_(~latents.isfinite().all(), torch.nan)
        return frames.permute(0, 3, 1, 2)

    def save(self, pipeline_directory: Path) -> None:
        """Write the original tensors to vae/. Raise an InputError if a layer has been modified."""
        check_unmodified(self._encoder, self._encoder_spec, action="save the VAE")
        check_unmodified(self._decoder, self._decoder_spec, action="save the VAE")
        tiny_weights.save_weights(self._weights, pipeline_directory / "vae")

    @torch.no_grad()
    def _encode_in_chunks(self, frames: Tensor, max_value: int) -> Tensor:
        """Encode `frames`, (F, H, W, 3) of any dtype in [0, `max_value`]."""
        _, height, width, _ = frames.shape
        stride = self.compression.temporal_factor
        first_length = stride if self._video_mode else 0
        chunk_length = stride * self._count_latents_per_pass(height * width)
        conv_cache = ConvCache()
        latents_by_chunk = []
        for chunk in _split_frames(frames, first_length, chunk_length):
            pixels = chunk.to(self._device).to(self._dtype) / max_value
            if padding_count := -len(pixels) % stride:  # the last frame is repeated
                pixels = torch.cat([pixels, pixels[-1:].expand(padding_count, -1, -1, -1)])
            latents_by_chunk.append(self._run_network(self._encoder, pixels, conv_cache))
        return torch.cat(latents_by_chunk).float().permute(3, 0, 1, 2)

    def _count_latents_per_pass(self, pixels_per_frame: int) -> int:
        pixels_per_latent = pixels_per_frame * self.compression.temporal_factor
        return max(1, TINY_MAX_PIXELS_PER_PASS // pixels_per_latent)

    def _run_network(self, network: nn.Module, x: Tensor, conv_cache: ConvCache) -> Tensor:
        """Run a chunk, (F, H, W, C). In image mode, each of its frames starts a clip."""
        return network(x.contiguous(), conv_cache if self._video_mode else ConvCache())
