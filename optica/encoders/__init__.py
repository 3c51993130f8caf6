"""Frozen VAEs and text encoders, behind two small protocols."""

from optica.encoders.text import TextEncoder, load_text_encoder
from optica.encoders.vae import VAE
from optica.encoders.vae_loading import load_vae

__all__ = ["VAE", "TextEncoder", "load_text_encoder", "load_vae"]
