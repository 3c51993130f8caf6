"""The unoptimized arithmetic of OPTICA_BACKEND=plain, against which speed and results are compared.

The baseline also skips every optimization that `ForwardContext.can_optimize` guards.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optica.model.context import ForwardContext
from optica.model.inference import pack_temporal_weight
from optica.model.layout import CONV_STATE_LENGTH
from optica.model.unfused import call_temporal_conv

PADDED_TEXT_LENGTH = 512


def get_padded_text_lengths(lengths: Sequence[int]) -> list[int]:
    """Return the length to which the baseline pads each prompt, which is the same for all."""
    return [max(PADDED_TEXT_LENGTH, *lengths)] * len(lengths)


def add_dense_temporal_conv(conv: nn.Conv2d, x: Tensor, context: ForwardContext) -> Tensor:
    """Return x + conv(x) for `x` of (B, P, T, D), multiplying every tap, even by zero padding.

    A modified conv takes this path in every mode. The conv state holds the last two inputs here,
    whereas the optimized conv stores its partial outputs.
    """
    zeros = x.new_zeros(len(x), CONV_STATE_LENGTH, *x.shape[2:])
    conv_state = context.history.get_conv_state()
    # The last position is the zero padding that a tap without a source reads.
    padded = torch.cat([zeros if conv_state is None else conv_state, x, zeros[:, :1]], dim=1)
    context.history.update_conv_state(padded[:, :-1])
    source_indices = context.layout.tap_table.sources[: x.shape[1]] + CONV_STATE_LENGTH
    if context.is_modified(conv):
        return x + call_temporal_conv(conv, padded[:, source_indices])
    windows = padded.transpose(1, 2)[:, :, source_indices].flatten(3)  # (B, T, P, 3 x D)
    return x + F.linear(windows, pack_temporal_weight(conv)).transpose(1, 2)
