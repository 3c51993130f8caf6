"""Causal video diffusion by Conditional Residual Prediction."""

from typing import TYPE_CHECKING

from optica.utils.lazy_import import create_lazy_getattr

if TYPE_CHECKING:
    from optica.config.model import ModelConfig
    from optica.encoders.vae_loading import load_vae
    from optica.generation.pipeline import OpticaPipeline
    from optica.generation.rollout import rollout
    from optica.model.transformer import OpticaTransformer

__version__ = "0.6.0"
__all__ = ["ModelConfig", "OpticaPipeline", "OpticaTransformer", "load_vae", "rollout"]

# These are imported on first use, so that `optica --help` does not import torch.
__getattr__ = create_lazy_getattr(
    __name__,
    {
        "ModelConfig": "config.model",
        "OpticaPipeline": "generation.pipeline",
        "OpticaTransformer": "model.transformer",
        "load_vae": "encoders.vae_loading",
        "rollout": "generation.rollout",
    },
)
