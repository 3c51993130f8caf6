"""Cross attention for inference, with the prompts folded into constants.

Batch rows whose prompts have one padded length form a group, which is processed as one batch of
G rows. Each `layer` is a `CrossAttention`.
"""

import functools
import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from optica.model.context import ForwardContext, ForwardMode
from optica.model.embeddings import EmbeddedPrompts
from optica.model.inference import apply_linear
from optica.ops.launch import make_index_table
from optica.ops.precision import FP8, GemmOperand, slice_operand, upcast_to_float32
from optica.ops.text_attention import text_attention

# Gathering rows copies their input and their output. From this many elements in a slot, T x D, that
# is estimated to cost more than the launches that it saves, so only adjacent rows are grouped.
MAX_GATHERED_SLOT_SIZE = 2**18

# The indices of a group's batch rows, in increasing order: a range if they are adjacent.
Rows = range | tuple[int, ...]


class FoldedPrompts(NamedTuple):
    """One cross attention layer's constants for one group's prompts.

    Attributes:
        keys: (G, L, H, d), multiplied by the weight of the query's norm.
        values: (G, L, H, d), or None if they are folded into `output_weight`.
        output_weight: (G, D, H x L), each head's values times the output projection, or None. If G
            is more than 1, it includes the projection's bias.
    """

    keys: Tensor
    values: Tensor | None
    output_weight: Tensor | None


def can_fold_cross_attention(
    layer: nn.Module, prompts: EmbeddedPrompts, context: ForwardContext
) -> bool:
    """Return whether `apply_folded_cross_attention` may replace the layer's own arithmetic."""
    # A hook on the block may have substituted other prompts, for which there are no constants.
    has_constants = context.is_inference and prompts in context.constants.prompts
    return has_constants and not context.is_modified(layer)


def apply_folded_cross_attention(
    layer: Any, x: GemmOperand, prompts: EmbeddedPrompts, context: ForwardContext
) -> Tensor:
    """Apply cross attention to each row of `x`, (B, P, T, D), as cheaply as its prompt allows."""
    assert prompts.mask is not None
    constants = context.constants
    output = prompts.tokens.new_empty(x.shape)
    adjacent_only = x.shape[2:].numel() > MAX_GATHERED_SLOT_SIZE
    for rows in group_rows(tuple(prompts.lengths), adjacent_only):
        selection: slice | Tensor
        if isinstance(rows, range):
            selection = slice(rows.start, rows.stop)
            mask = _select_text(prompts.mask, prompts, rows)
        else:
            selection, mask = constants.get_or_compute(_build_index_and_mask, prompts, rows)

        if mask.shape[1] == 1:  # every query attends to that one token, so the output is a constant
            output[selection] = constants.get_or_compute(_fold_single_tokens, layer, prompts, rows)
            continue
        folded = constants.get_or_compute(_fold_prompts, layer, prompts, rows)
        group_input = slice_operand(x, functools.partial(_select_rows, selection=selection))
        q = apply_linear(layer.to_q, group_input, context)
        attended = text_attention(q, folded.keys, folded.values, mask)
        group_output = output[selection] if isinstance(rows, range) else output.new_empty(q.shape)
        _project_output(layer.to_out[0], attended, folded, context, output=group_output)
        if not isinstance(rows, range):
            output[selection] = group_output
    return output


@functools.lru_cache
def group_rows(lengths: tuple[int, ...], adjacent_only: bool) -> tuple[Rows, ...]:
    """Partition the batch rows into groups with equal `lengths`."""
    runs_by_length = defaultdict(list)
    start = 0
    for length, run in itertools.groupby(lengths):
        stop = start + len(list(run))
        runs_by_length[length].append(range(start, stop))
        start = stop
    groups: list[Rows] = []
    for runs in runs_by_length.values():
        if adjacent_only or len(runs) == 1:
            groups += runs
        else:
            groups.append(tuple(itertools.chain(*runs)))
    return tuple(groups)


def _project_output(
    projection: nn.Linear,
    attended: Tensor,
    folded: FoldedPrompts,
    context: ForwardContext,
    output: Tensor,
) -> None:
    """Write the projection of `attended`, (G, P, T, D or H x L), to `output`, (G, P, T, D)."""
    if folded.output_weight is None and context.mode is ForwardMode.INFERENCE_FP8:
        output.copy_(apply_linear(projection, attended, context))
        return
    weight = projection.weight[None] if folded.output_weight is None else folded.output_weight
    weight = weight.to(output.dtype)  # autocast skips an op that is given `out`
    if len(weight) == 1:
        bias = projection.bias.to(output.dtype)
        torch.addmm(bias, attended.flatten(0, 2), weight[0].T, out=output.flatten(0, 2))
    else:
        torch.bmm(attended.flatten(1, 2), weight.mT, out=output.flatten(1, 2))


def _select_rows(tensor: Tensor, selection: slice | Tensor) -> Tensor:
    if isinstance(selection, slice):
        return tensor[selection]
    if tensor.dtype == FP8:  # as bytes, which every torch version and device can gather
        return tensor.view(torch.uint8).index_select(0, selection).view(FP8)
    return tensor.index_select(0, selection)


def _select_text(text: Tensor, prompts: EmbeddedPrompts, rows: Rows) -> Tensor:
    """Return (G, L, ...) of the tokens or the mask of `prompts`. Adjacent rows give a view."""
    lengths = prompts.lengths
    if isinstance(rows, range):
        group_text = text[sum(lengths[: rows.start]) : sum(lengths[: rows.stop])]
        return group_text.unflatten(0, (len(rows), -1))
    text_by_row = text.split(lengths)
    return torch.stack([text_by_row[row] for row in rows])


def _build_index_and_mask(prompts: EmbeddedPrompts, rows: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    assert prompts.mask is not None
    index = make_index_table(rows, prompts.mask.device).long()
    return index, _select_text(prompts.mask, prompts, rows)


def _fold_single_tokens(layer: Any, prompts: EmbeddedPrompts, rows: Rows) -> Tensor:
    """Return the layer's output for prompts of one token, (G, 1, 1, D)."""
    return layer.to_out(layer.to_v(_select_text(prompts.tokens, prompts, rows)))[:, None]


def _fold_prompts(layer: Any, prompts: EmbeddedPrompts, rows: Rows) -> FoldedPrompts:
    tokens = _select_text(prompts.tokens, prompts, rows)
    keys = layer.norm_k(upcast_to_float32(layer.to_k(tokens))) * layer.norm_q.weight
    keys = layer.split_heads(keys.to(tokens.dtype))
    values = layer.split_heads(layer.to_v(tokens))
    _, text_length, head_count, head_dim = keys.shape
    if text_length > head_dim:
        return FoldedPrompts(keys, values, output_weight=None)
    # With no more tokens than a head has channels, the probabilities are the narrower operand.
    projection = layer.to_out[0]
    weight_by_head = projection.weight.unflatten(1, (head_count, head_dim))
    output_weight = torch.einsum("ohd,glhd->gohl", weight_by_head, values).flatten(2)
    if len(rows) > 1:
        # A batched GEMM has no bias epilogue. Each head's probabilities sum to 1, so it can add its
        # share of the bias.
        output_weight.add_(projection.bias[:, None], alpha=1 / head_count)
    return FoldedPrompts(keys, values=None, output_weight=output_weight)
