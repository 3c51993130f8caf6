"""Decoding a pipeline's latents with another VAE than the one that it stores."""

import logging
from dataclasses import replace
from pathlib import Path

from optica.encoders import tiny_weights
from optica.encoders.vae import TINY_VAE_NAME
from optica.encoders.vae_loading import read_latent_space
from optica.errors import CheckpointError, ConfigError
from optica.generation.fast import STORED_VAE_NAME, LoadSettings
from optica.utils.hub import HubKwargs

log = logging.getLogger(__name__)


def select_access_kwargs(hub_kwargs: HubKwargs) -> HubKwargs:
    """Drop `revision` and `subfolder`, which apply only to the pipeline's own repository."""
    access_kwargs = hub_kwargs.copy()
    access_kwargs.pop("revision", None)
    access_kwargs.pop("subfolder", None)
    return access_kwargs


def check_vae_replacement(
    settings: LoadSettings, pipeline_directory: Path, hub_kwargs: HubKwargs, *, is_explicit: bool
) -> LoadSettings:
    """Check that `settings.vae` can replace a pipeline's VAE, and return the settings to load with.

    Args:
        settings: The result of `resolve_load_settings`.
        pipeline_directory: A directory that has at least the pipeline's configs.
        hub_kwargs: Those of the pipeline.
        is_explicit: Whether the caller named the VAE. If `fast` selected the tiny one and it cannot
            be downloaded, the stored one is used, with a warning.

    Raises:
        InputError: The VAE cannot be found, or is for other latents.
    """
    if settings.vae == STORED_VAE_NAME:
        return settings
    access_kwargs = select_access_kwargs(hub_kwargs)
    actual = read_latent_space(settings.vae, **access_kwargs)
    expected = read_latent_space(pipeline_directory)
    if actual != expected:
        raise ConfigError(
            f"vae={str(settings.vae)!r} is for other latents than the model's: it decodes "
            f"{actual}, and the model generates {expected}"
        )
    if settings.vae == TINY_VAE_NAME:
        try:
            tiny_weights.download_released_weights(**access_kwargs)
        except CheckpointError as error:
            if is_explicit:
                raise
            log.warning("fast generation keeps the model's own VAE: %s", error)
            return replace(settings, vae=STORED_VAE_NAME)
    return settings
