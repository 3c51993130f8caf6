"""A block's feed-forward layer. Attribute names are those of the stored tensors."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from optica.config.model import ModelConfig
from optica.model import baseline, inference, projections, unfused
from optica.model.context import ForwardContext
from optica.ops.gated_conv import gated_conv, gated_conv_scaled
from optica.ops.precision import GemmOperand, UnscaledProduct
from optica.ops.temporal_conv import temporal_conv


class FeedForward(nn.Module):
    """A gated inverted-bottleneck conv in space, followed by a residual conv in time.

    The conv modules hold the weights in their stored shapes, and the fused ops read those weights.
    A conv module is called only if it is modified.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        inner_size = config.feed_forward_size
        expanded_size = 2 * inner_size  # a value and a gate
        self.conv_inverted = nn.Conv2d(hidden_size, expanded_size, 1)
        self.conv_depth = nn.Conv2d(
            expanded_size, expanded_size, 3, padding=1, groups=expanded_size
        )
        self.conv_point = nn.Conv2d(inner_size, hidden_size, 1, bias=False)
        self.conv_temp = nn.Conv2d(hidden_size, hidden_size, (3, 1), bias=False)
        nn.init.zeros_(self.conv_temp.weight)

    def forward(self, x: GemmOperand, context: ForwardContext) -> Tensor:
        """Map `x`, (B, P, T, D), to the same shape. A clean pass updates the conv state."""
        gated = self._apply_gated_conv(x, context)
        if inference.can_fold_output_convs(self, context):
            return inference.apply_folded_output_convs(self, gated, context)
        conv_point = self.conv_point
        if context.is_modified(conv_point):
            projected = unfused.call_spatial_conv(conv_point, gated, context.layout.grid)
        else:
            projected = inference.apply_pointwise_weight(conv_point, gated, context)
        return self._add_temporal_conv(projected, context)

    def _apply_gated_conv(self, x: GemmOperand, context: ForwardContext) -> Tensor:
        """Apply conv_inverted, SiLU, conv_depth and the gate."""
        grid = context.layout.grid
        conv_inverted = self.conv_inverted
        conv_depth = self.conv_depth
        if not context.is_modified(conv_inverted, conv_depth):
            assert conv_inverted.bias is not None
            consume = partial(self._call_gated_conv, deferred_bias=conv_inverted.bias, grid=grid)
            consumer = projections.Consumer(("gated_conv", grid, conv_depth.in_channels), consume)
            return consume(projections.apply_expanding_conv(conv_inverted, x, context, consumer))

        if context.is_modified(conv_inverted):
            assert isinstance(x, Tensor)
            expanded = unfused.call_spatial_conv(conv_inverted, x, grid)
            deferred_bias = expanded.new_zeros(expanded.shape[3])
        else:
            assert conv_inverted.bias is not None
            expanded = inference.apply_pointwise_weight(conv_inverted, x, context)
            deferred_bias = conv_inverted.bias

        if context.is_modified(conv_depth):
            activated = F.silu(expanded + deferred_bias.to(expanded.dtype))
            value, gate = unfused.call_spatial_conv(conv_depth, activated, grid).chunk(2, dim=-1)
            return value * F.silu(gate)
        return self._call_gated_conv(expanded, deferred_bias, grid)

    def _call_gated_conv(
        self, expanded: Tensor | UnscaledProduct, deferred_bias: Tensor, grid: tuple[int, int]
    ) -> Tensor:
        conv = self.conv_depth
        assert conv.bias is not None
        if isinstance(expanded, UnscaledProduct):
            return gated_conv_scaled(expanded, deferred_bias, conv.weight, conv.bias, grid)
        return gated_conv(expanded, deferred_bias, conv.weight, conv.bias, grid)

    def _add_temporal_conv(self, x: Tensor, context: ForwardContext) -> Tensor:
        """Return x + conv_temp(x), and update the conv state."""
        conv = self.conv_temp
        if not context.can_optimize(conv):
            return baseline.add_dense_temporal_conv(conv, x, context)
        conv_state = context.history.get_conv_state()
        if context.is_inference:
            output = inference.add_folded_temporal_conv(conv, x, conv_state, context)
        else:
            weight = inference.pack_temporal_weight(conv)
            add_shortcut = True
            output = temporal_conv(x, weight, conv_state, context.layout.tap_table, add_shortcut)
        # In a clean pass, the output extends past the slots. Those positions are the conv state.
        context.history.update_conv_state(output)
        return output[:, : x.shape[1]]
