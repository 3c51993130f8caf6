"""The transformer block. Attribute names are those of the stored tensors."""

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from optica.config.model import ModelConfig
from optica.model.attention import CrossAttention, LinearAttention
from optica.model.context import ForwardContext
from optica.model.embeddings import EmbeddedPrompts
from optica.model.feed_forward import FeedForward
from optica.model.inference import select_residual_op
from optica.model.softmax_attention import SoftmaxAttention
from optica.ops.dual_branch import Modulation, ResidualUpdate


class Block(nn.Module):
    """Self attention, cross attention and a feed-forward layer, for training and for streaming.

    Attributes:
        activation_checkpointing: Whether to save only the block's inputs, and recompute its
            activations in the backward pass.
    """

    def __init__(self, config: ModelConfig, layer_index: int) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.activation_checkpointing = False
        is_softmax = layer_index in config.softmax_layers
        attention_class = SoftmaxAttention if is_softmax else LinearAttention
        self.attn1 = attention_class(config, is_first_block=layer_index == 0)
        self.attn2 = CrossAttention(config)
        self.ff = FeedForward(config)
        self.scale_shift_table = create_modulation_table(6, config.hidden_size)

    def forward(
        self,
        x: Tensor,
        update: ResidualUpdate | None,
        modulation: Tensor,
        prompts: EmbeddedPrompts,
        context: ForwardContext,
    ) -> tuple[Tensor, ResidualUpdate]:
        """Apply the previous block's `update` to the residual stream, and then this block.

        A block returns its last update instead of adding it, so that the addition, latent fusion
        and the next block's norm are one kernel.

        Args:
            x: (B, P, T, D), the residual stream.
            update: The previous block's last update. None in the first block.
            modulation: (B, P, 6, D), from the timestep embedding.

        Returns:
            The residual stream, and the feed-forward update that has yet to be added to it.
        """
        if self.activation_checkpointing:
            inputs = (x, update, modulation, prompts, context)
            return checkpoint(self._apply_layers, *inputs, use_reentrant=False)
        return self._apply_layers(x, update, modulation, prompts, context)

    def _apply_layers(
        self,
        x: Tensor,
        update: ResidualUpdate | None,
        modulation: Tensor,
        prompts: EmbeddedPrompts,
        context: ForwardContext,
    ) -> tuple[Tensor, ResidualUpdate]:
        modulation = self.scale_shift_table + modulation
        shift1, scale1, gate1, shift2, scale2, gate2 = modulation.unbind(2)
        latent_fusion = None if update is None else context.layout.latent_fusion
        add_and_norm = select_residual_op(self, context)

        x, layer_input = add_and_norm(
            x, update, latent_fusion, Modulation(shift1, scale1, self.eps)
        )
        update = ResidualUpdate(self.attn1(layer_input, context), gate1)

        x, layer_input = add_and_norm(x, update, None, None)  # cross attention has no norm
        update = ResidualUpdate(self.attn2(layer_input, prompts, context))

        x, layer_input = add_and_norm(x, update, None, Modulation(shift2, scale2, self.eps))
        return x, ResidualUpdate(self.ff(layer_input, context), gate2)


def create_modulation_table(vector_count: int, hidden_size: int) -> nn.Parameter:
    """Return learned adaLN offsets, initialized with a standard deviation of hidden_size^-0.5."""
    bound = (3 / hidden_size) ** 0.5
    return nn.Parameter(torch.empty(vector_count, hidden_size).uniform_(-bound, bound))
