"""A block's attention layers. Attribute names are those of the stored tensors."""

from typing import Any

import torch
from torch import Tensor, nn

from optica.config.model import ModelConfig
from optica.model import inference, unfused
from optica.model.context import ForwardContext
from optica.model.embeddings import EmbeddedPrompts, RMSNorm
from optica.model.folded_cross_attention import (
    apply_folded_cross_attention,
    can_fold_cross_attention,
)
from optica.model.projections import Consumer, Qkv, project_qkv
from optica.ops.linear_attention import (
    linear_output,
    linear_output_scaled,
    linear_state,
    linear_state_scaled,
)
from optica.ops.nested import needs_gradients
from optica.ops.precision import GemmOperand, UnscaledProduct
from optica.ops.sdpa import run_sdpa


class Attention(nn.Module):
    """The projections and the QK norms that every attention layer has."""

    def __init__(self, config: ModelConfig, qkv_bias: bool) -> None:
        super().__init__()
        self.config = config
        hidden_size = config.hidden_size
        self.to_q = nn.Linear(hidden_size, hidden_size, qkv_bias)
        self.to_k = nn.Linear(hidden_size, hidden_size, qkv_bias)
        self.to_v = nn.Linear(hidden_size, hidden_size, qkv_bias)
        self.norm_q = RMSNorm(hidden_size)
        self.norm_k = RMSNorm(hidden_size)
        self.to_out = nn.Sequential(nn.Linear(hidden_size, hidden_size))

    def split_heads(self, x: Tensor) -> Tensor:
        """Reshape (B, ..., D) to (B, tokens, H, d)."""
        config = self.config
        return x.reshape(len(x), -1, config.num_attention_heads, config.attention_head_dim)

    def _project_output(self, x: Tensor, context: ForwardContext) -> Tensor:
        if context.is_modified(self.to_out):
            return self.to_out(x)
        return inference.apply_linear(self.to_out[0], x, context)


class SelfAttention(Attention):
    """Attention within a chunk, and from the chunk to its history."""

    def __init__(self, config: ModelConfig, is_first_block: bool) -> None:
        super().__init__(config, config.attention_bias)
        self.is_first_block = is_first_block


class LinearAttention(SelfAttention):
    """ReLU linear attention, whose history is one summed state for each head."""

    def forward(self, x: GemmOperand, context: ForwardContext) -> Tensor:
        """Attend within `x`, (B, P, T, D), and to the past states, which a clean pass updates."""
        consumer = None
        if context.is_inference and not context.is_modified(self.norm_q, self.norm_k):
            consumer = self._build_consumer(context)
        q, k, v = project_qkv(self, x, context, consumer)
        states = self._compute_states(k, v, context)
        past_states = context.history.get_past_states(states)
        output = self._apply_states(q, states, past_states, context)
        context.history.update_linear_state(states)
        return self._project_output(output, context)

    def _build_consumer(self, context: ForwardContext) -> Consumer:
        def attend_without_history(qkv: Qkv) -> Tensor:
            q, k, v = qkv
            return self._apply_states(q, self._compute_states(k, v, context), None, context)

        layout = context.layout
        sizes = (self.config.attention_head_dim, layout.segment_table.lengths)
        return Consumer(("linear_attention", *sizes), attend_without_history, accepts_key_rms=True)

    def _compute_states(self, k: Any, v: Any, context: ForwardContext) -> Tensor:
        layout = context.layout
        key_floor = self.config.key_floor
        if context.is_modified(self.norm_k):
            return unfused.compute_linear_states(self.norm_k(k), v, layout, key_floor)
        op = linear_state_scaled if isinstance(k, UnscaledProduct) else linear_state
        return op(k, v, self.norm_k.weight, layout.rope, layout.segment_table, key_floor)

    def _apply_states(
        self, q: Any, states: Tensor, past_states: Tensor | None, context: ForwardContext
    ) -> Tensor:
        weight: Tensor
        if context.is_modified(self.norm_q):
            # linear_output applies only the weight, so a weight of ones leaves the norm's result.
            weight = q.new_ones(q.shape[3])
            q = self.norm_q(q)
        else:
            weight = self.norm_q.weight
        op = linear_output_scaled if isinstance(q, UnscaledProduct) else linear_output
        layout = context.layout
        return op(q, weight, layout.rope, layout.segment_table, states, past_states)


class CrossAttention(Attention):
    """Softmax attention from the video tokens to the text."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, qkv_bias=True)

    def forward(self, x: GemmOperand, prompts: EmbeddedPrompts, context: ForwardContext) -> Tensor:
        """Attend from each row of `x`, (B, P, T, D), to that row's prompt."""
        if can_fold_cross_attention(self, prompts, context):
            return apply_folded_cross_attention(self, x, prompts, context)
        q = self.norm_q(inference.apply_linear(self.to_q, x, context))
        k = self.norm_k(self.to_k(prompts.tokens))
        v = self.to_v(prompts.tokens)

        if len(set(prompts.lengths)) == 1:  # always true of the baseline's padded prompts
            output = self._attend_to_text(q, k, v, prompts.mask)
        else:
            text_tensors = (k, v) if prompts.mask is None else (k, v, prompts.mask)
            rows = [tensor.split(prompts.lengths) for tensor in text_tensors]
            output = torch.cat(list(map(self._attend_to_text, q.split(1), *rows)))
        return self._project_output(output.reshape(q.shape), context)

    def _attend_to_text(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """Attend from `q`, (B, P, T, D), to prompts of equal length: `k` and `v` are (B x L, D)."""
        # Attention's backward kernel has a thread block for each batch row, head and tile of keys,
        # so one row with a short prompt would leave most of a GPU idle. When gradients are needed,
        # each slot becomes a batch row.
        repeat_count = q.shape[1] if needs_gradients((q, k, v)) else 1

        def repeat_rows(text: Tensor) -> Tensor:
            return text.view(len(q), 1, -1).expand(-1, repeat_count, -1).flatten(0, 1)

        mask = None if mask is None else repeat_rows(mask)
        keys = self.split_heads(repeat_rows(k))
        values = self.split_heads(repeat_rows(v))
        return run_sdpa(self.split_heads(q.reshape(len(keys), -1)), keys, values, mask)
