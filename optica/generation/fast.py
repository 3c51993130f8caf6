"""The approximations that `fast=True` selects for a model and a device, and their overrides.

An argument that is None is unset: `fast` decides it. Any other value is used as it is. The
`resolve` functions read only configs, and the meta device stands for a Hopper GPU, so that the cost
counter sees the same choice as a pipeline does.
"""

import logging
from dataclasses import dataclass

import torch

from optica.config.generation import FixedStepSchedule, ReuseConfig, SamplingConfig
from optica.config.model import ModelConfig
from optica.encoders.vae import TINY_VAE_NAME, IdentityVAE
from optica.errors import ConfigError
from optica.ops import launch
from optica.ops.backend import get_backend
from optica.ops.fp8 import get_fp8_requirements
from optica.utils.filesystem import PathLike

STORED_VAE_NAME = "stored"  # the value of `vae` that selects the pipeline's own

# A narrower model is bound by kernel launches, to which quantization adds.
_MIN_FP8_HIDDEN_SIZE = 1024
_FP8_ATTENTION_HEAD_DIMS = range(16, 129, 16)
_BIDIRECTIONAL_STEP_CACHE = 0.1  # the threshold that NVIDIA uses for SANA-Video
# On the bundled model, this beats fewer steps at equal cost only on a schedule at least this long.
_CAUSAL_STEP_CACHE = 0.025
_MIN_CAUSAL_STEP_COUNT = 50

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LoadSettings:
    """The resolved arguments of `OpticaPipeline.from_pretrained` that `fast` can set."""

    vae: PathLike  # `STORED_VAE_NAME`, or an argument of `load_vae`
    vae_dtype: torch.dtype
    fp8: bool
    fp8_attention: bool
    offload_weights: bool


def resolve_load_settings(
    config: ModelConfig,
    device: torch.device,
    dtype: torch.dtype,
    *,
    fast: bool,
    has_wan_latents: bool,
    vae: PathLike | None = None,
    vae_dtype: torch.dtype | None = None,
    fp8: bool | None = None,
    fp8_attention: bool | None = None,
    offload_weights: bool | None = None,
) -> LoadSettings:
    """Decide each argument that is None.

    Args:
        config: The transformer's config.
        device: The device that the pipeline runs on.
        dtype: The transformer's dtype.
        fast: Whether to select the approximations that suit these. Otherwise none is selected.
        has_wan_latents: Whether the model generates Wan2.1's latents.
        vae, vae_dtype, fp8, fp8_attention, offload_weights: As in `from_pretrained`.

    Raises:
        ConfigError: `offload_weights` is set, and `fp8` is not.
    """
    is_gpu = device.type in ("cuda", "meta")
    use_fp8 = fast and is_gpu and _is_fp8_faster(config, device, dtype)
    if vae is None:
        vae = TINY_VAE_NAME if fast and has_wan_latents else STORED_VAE_NAME
    if vae_dtype is None:
        has_vae_weights = config.in_channels != IdentityVAE.channels
        vae_dtype = torch.bfloat16 if fast and is_gpu and has_vae_weights else torch.float32
    if fp8 is None:
        fp8 = use_fp8
    if fp8_attention is None:
        fp8_attention = use_fp8 and _is_fp8_attention_faster(config, device)
    if offload_weights is None:
        offload_weights = use_fp8 and fp8
    if offload_weights and not fp8:
        raise ConfigError(
            "offload_weights requires fp8: the weights can stay in host memory only while the "
            "GEMMs read their FP8 copies"
        )
    return LoadSettings(
        vae=vae,
        vae_dtype=vae_dtype,
        fp8=fp8,
        fp8_attention=fp8_attention,
        offload_weights=offload_weights,
    )


def resolve_step_settings(
    config: ModelConfig,
    sampling: SamplingConfig,
    *,
    fast: bool,
    step_cache: float | FixedStepSchedule | None = None,
    guidance_reuse: float | None = None,
) -> ReuseConfig:
    """Decide each argument that is None. In the result, a field that has no effect is None.

    Args:
        config: The transformer's config.
        sampling: The request's solver settings.
        fast: Whether to select a step cache that suits these. It never selects guidance reuse,
            which is worse than taking fewer steps on the models where it has been measured.
        step_cache: A threshold, or 0 for no cache.
        guidance_reuse: A fraction of the steps, or 1 for no reuse.

    Raises:
        ConfigError: A value is out of range, or the sampler cannot use it.
    """
    ReuseConfig(step_cache, guidance_reuse).check_sampler(sampling)
    if fast and step_cache is None:
        step_cache = _select_step_cache(config, sampling)
    if guidance_reuse == 1 or sampling.guidance == 1:
        guidance_reuse = None
    return ReuseConfig(step_cache or None, guidance_reuse)


def log_fast_settings(load_settings: LoadSettings, step_settings: ReuseConfig) -> None:
    """Log, at the INFO level, each setting that is not the exact default."""
    descriptions = []
    if load_settings.vae != STORED_VAE_NAME:
        descriptions.append(f"vae={load_settings.vae}")
    if load_settings.vae_dtype != torch.float32:
        descriptions.append(f"vae_dtype={str(load_settings.vae_dtype).removeprefix('torch.')}")
    flag_names = ("fp8", "fp8_attention", "offload_weights")
    descriptions += [name for name in flag_names if getattr(load_settings, name)]
    for name, value in step_settings.to_pipeline_kwargs().items():
        descriptions.append(f"{name}={value}")
    if descriptions:
        log.info("fast generation uses %s", ", ".join(descriptions))
    else:
        log.info("fast generation has no approximation that suits this model, sampler and device")


def _select_step_cache(config: ModelConfig, sampling: SamplingConfig) -> float | None:
    if sampling.sigmas:  # a distilled model has no redundant steps
        return None
    if config.chunk_size is None:
        return _BIDIRECTIONAL_STEP_CACHE
    return _CAUSAL_STEP_CACHE if sampling.steps >= _MIN_CAUSAL_STEP_COUNT else None


def _is_fp8_faster(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the FP8 kernels run. Their references are slower than a bf16 GEMM."""
    widths = (config.hidden_size, config.feed_forward_size)
    return (
        dtype == torch.bfloat16
        and config.hidden_size >= _MIN_FP8_HIDDEN_SIZE
        and all(is_met for width in widths for is_met in get_fp8_requirements(width).values())
        and get_backend() in ("auto", "kernels")
        and launch.get_unavailable_reason(device, launch.ADA) is None
    )


def _is_fp8_attention_faster(config: ModelConfig, device: torch.device) -> bool:
    """Return whether the kernel runs with TMA loads. Without them, on Ada, bf16 is faster."""
    return (
        bool(config.softmax_layers)
        and config.attention_head_dim in _FP8_ATTENTION_HEAD_DIMS
        and launch.get_unavailable_reason(device, launch.HOPPER) is None
    )
