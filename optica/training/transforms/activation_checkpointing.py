"""Activation checkpointing: a block saves only its inputs, and recomputes in the backward pass."""

from optica.model.block import Block
from optica.model.softmax_attention import SoftmaxAttention
from optica.model.transformer import OpticaTransformer


def apply_activation_checkpointing(
    model: OpticaTransformer, block_count: int | None = None
) -> None:
    """Enable activation checkpointing on `block_count` blocks, or on all if it is None.

    Linear attention blocks are chosen before softmax blocks, which take longer to recompute. Within
    each kind, earlier blocks come first, since the backward pass frees their activations last.
    """
    blocks = [module for module in model.modules() if isinstance(module, Block)]
    blocks.sort(key=lambda block: isinstance(block.attn1, SoftmaxAttention))
    for block in blocks[:block_count]:
        block.activation_checkpointing = True
