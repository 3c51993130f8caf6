"""A block's softmax self-attention layer."""

import torch
from torch import Tensor

from optica.model import unfused
from optica.model.attention import SelfAttention
from optica.model.context import ForwardContext
from optica.model.history import AttendedKV
from optica.model.projections import Consumer, Qkv, project_qkv
from optica.ops.fp8_attention import fp8_attention
from optica.ops.nested import list_tensors
from optica.ops.precision import GemmOperand, UnscaledProduct
from optica.ops.qk_norm_rope import softmax_inputs, softmax_inputs_scaled
from optica.ops.quantized_kv import QuantizedKV, quantize_kv
from optica.ops.rope import Rope
from optica.ops.sdpa import compute_attention


class SoftmaxAttention(SelfAttention):
    """Softmax attention, whose history is the keys and values of the earlier chunks.

    An FP8 KV cache selects FP8 attention.
    """

    def forward(self, x: GemmOperand, context: ForwardContext) -> Tensor:
        """Attend within `x`, (B, P, T, D), and to the history, writing to the KV cache if any."""
        kv_buffer = context.history.get_kv_buffer()
        if isinstance(kv_buffer, QuantizedKV):
            q, k, v = self._compute_qkv(x, context, kv_buffer=None)
            quantize_kv(k, v, kv_buffer)
        else:
            q, k, v = self._compute_qkv(x, context, kv_buffer)

        queries = q.split(list(context.layout.segment_table.lengths), 1)
        attended_kv = context.history.get_attended_kv(k, v)
        outputs = [self._attend(query, kv) for query, kv in zip(queries, attended_kv, strict=True)]
        output = torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]
        return self._project_output(output.reshape(q.shape), context)

    def _compute_qkv(
        self, x: GemmOperand, context: ForwardContext, kv_buffer: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Project `x`, normalize and rotate q and k, and write k and v to `kv_buffer` if given."""
        rope = context.layout.rope
        if not context.is_modified(self.norm_q, self.norm_k):
            consumer = self._build_consumer(rope, has_kv_buffer=kv_buffer is not None)
            return self._call_softmax_inputs(
                project_qkv(self, x, context, consumer), rope, kv_buffer
            )

        q, k, v = project_qkv(self, x, context, consumer=None)
        q = unfused.apply_rope(self.norm_q(q), rope)
        k = unfused.apply_rope(self.norm_k(k), rope)
        if kv_buffer is not None:
            kv_buffer[0].copy_(k)
            kv_buffer[1].copy_(v)
        return q, k, v

    def _build_consumer(self, rope: Rope, has_kv_buffer: bool) -> Consumer:
        def compute_keys(qkv: Qkv) -> Tensor:
            q = list_tensors(qkv)[0]
            scratch_buffer = q.new_empty(2, *q.shape) if has_kv_buffer else None
            return self._call_softmax_inputs(qkv, rope, scratch_buffer)[1]

        return Consumer(("softmax_inputs", rope.slot_count, has_kv_buffer), compute_keys)

    def _call_softmax_inputs(
        self, qkv: Qkv, rope: Rope, kv_buffer: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        op = softmax_inputs_scaled if isinstance(qkv[0], UnscaledProduct) else softmax_inputs
        return op(*qkv, self.norm_q.weight, self.norm_k.weight, rope, kv_buffer)

    def _attend(self, query: Tensor, kv: AttendedKV) -> Tensor:
        """Attend from one segment's `query`, (B, positions, T, D), and return (B, tokens, H, d)."""
        if isinstance(kv, QuantizedKV):
            return self.split_heads(fp8_attention(query, kv))
        return compute_attention(*map(self.split_heads, (query, *kv)))
