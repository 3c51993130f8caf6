"""The timestep, text and patch embeddings. Attribute names are those of the stored tensors."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optica.config.model import TIMESTEP_EMBEDDING_SIZE, ModelConfig
from optica.ops.normalization import rms_norm
from optica.ops.precision import disable_autocast, upcast_to_float32

_TIMESTEP_SCALE = 1000  # the timestep at sigma 1
_MAX_PERIOD = 10000


@dataclass(frozen=True, eq=False)
class EmbeddedPrompts:
    """The embedded text of every batch row, concatenated.

    Attributes:
        tokens: (sum of lengths, D).
        lengths: The number of tokens of each row, including any padding.
        mask: (sum of lengths,), false for padding. None if the prompts were not padded.
    """

    tokens: Tensor
    lengths: list[int]
    mask: Tensor | None

    def select_first_rows(self, row_count: int) -> "EmbeddedPrompts":
        """Return the prompts of the first `row_count` batch rows, as views of these tensors."""
        lengths = self.lengths[:row_count]
        token_count = sum(lengths)
        mask = None if self.mask is None else self.mask[:token_count]
        return EmbeddedPrompts(self.tokens[:token_count], lengths, mask)


class RMSNorm(nn.Module):
    """RMSNorm over the last dimension, with a learned weight."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        """Normalize `x`, (..., hidden_size), in its own dtype."""
        with disable_autocast(x.device):  # autocast would upcast x in a separate kernel
            return rms_norm(x, self.weight)


class MLP(nn.Module):
    """Two linear layers with an activation between them."""

    def __init__(self, input_size: int, hidden_size: int, activation: nn.Module) -> None:
        super().__init__()
        self.linear_1 = nn.Linear(input_size, hidden_size)
        self.activation = activation
        self.linear_2 = nn.Linear(hidden_size, hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        """Map (..., input_size) to (..., hidden_size), in the weights' dtype."""
        dtype = next(self.parameters()).dtype  # a wrapped layer need not have a `weight`
        return self.linear_2(self.activation(self.linear_1(x.to(dtype))))


class TimeEmbedding(nn.Module):
    """A sinusoidal embedding of the noise level, and the adaLN modulation that all blocks share."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        timestep_embedder = MLP(TIMESTEP_EMBEDDING_SIZE, hidden_size, nn.SiLU())
        self.emb = nn.ModuleDict({"timestep_embedder": timestep_embedder})
        self.linear = nn.Linear(hidden_size, 6 * hidden_size)

    def forward(self, sigma: Tensor) -> tuple[Tensor, Tensor]:
        """Map `sigma`, (B, P), to the embedding (B, P, 1, D) and the modulation (B, P, 6, D)."""
        sigma = upcast_to_float32(sigma)
        frequency_count = TIMESTEP_EMBEDDING_SIZE // 2
        indices = torch.arange(frequency_count, dtype=sigma.dtype, device=sigma.device)
        frequencies = _MAX_PERIOD ** -(indices / frequency_count)
        angles = _TIMESTEP_SCALE * sigma[..., None] * frequencies
        embedding = self.emb["timestep_embedder"](torch.cat([angles.cos(), angles.sin()], dim=-1))
        modulation = self.linear(F.silu(embedding)).unflatten(-1, (6, -1))
        return upcast_to_float32(embedding).unsqueeze(2), upcast_to_float32(modulation)


def patchify_latents(latents: Tensor, config: ModelConfig) -> Tensor:
    """Rearrange (B, C, frames, height, width) to (B, positions, T, temporal_patch, patch size)."""
    _, patch_height, patch_width = config.patch_size
    batch_size, channel_count, frame_count, height, width = latents.shape
    time_shape = (frame_count // config.temporal_patch, config.temporal_patch)
    space_shape = (height // patch_height, patch_height, width // patch_width, patch_width)
    patches = latents.reshape(batch_size, channel_count, *time_shape, *space_shape)
    return patches.permute(0, 2, 4, 6, 3, 1, 5, 7).flatten(5).flatten(2, 3)


def unpatchify_latents(patches: Tensor, grid: tuple[int, int], config: ModelConfig) -> Tensor:
    """Rearrange (B, P, T x temporal_patch, patch size) to fp32 (B, C, frames, height, width)."""
    _, patch_height, patch_width = config.patch_size
    patch_shape = (config.temporal_patch, patch_height, patch_width, config.out_channels)
    patches = upcast_to_float32(patches).view(*patches.shape[:2], *grid, *patch_shape)
    return patches.permute(0, 7, 1, 4, 2, 5, 3, 6).flatten(6, 7).flatten(4, 5).flatten(2, 3)
