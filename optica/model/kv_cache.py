"""The KV cache of a video, and the sliding window that bounds its size.

Besides softmax attention's keys and values, the cache holds linear attention's states and the
temporal conv's states, whose sizes do not depend on the length of the video. This module allocates
and evicts them. The KV cache update of each layer is in `history.StreamingHistory`.
"""

import math
from collections import deque
from itertools import cycle
from typing import NamedTuple, override

import torch
from torch import Tensor

from optica.config.model import ModelConfig
from optica.model.context import FoldedConstants, ForwardContext, ForwardMode, LayerModifications
from optica.model.history import LayerCache, StreamingHistory, narrow_kv_positions
from optica.model.layout import CONV_STATE_LENGTH, PassLayout
from optica.ops.nested import list_tensors, map_tensors
from optica.ops.precision import upcast_to_float32
from optica.ops.quantized_kv import QuantizedKV, quantize_kv
from optica.ops.rope import Rope

_ANCHOR_RING_INDEX = 0


class AttentionWindow(NamedTuple):
    """A limit on the history, which is met by evicting the oldest chunks.

    Attributes:
        position_count: The maximum number of positions in a chunk and its history together.
        anchor: Whether to retain the first chunk as an attention sink, directly before the oldest
            other chunk.
    """

    position_count: int
    anchor: bool = False

    @staticmethod
    def get_min_position_count(chunk_size: int, first_chunk_length: int, anchor: bool) -> int:
        """Return the smallest window that holds a chunk and all that its temporal conv reads."""
        recent_count = chunk_size * (1 + math.ceil(CONV_STATE_LENGTH / chunk_size))
        if anchor:
            return first_chunk_length + recent_count
        return max(first_chunk_length + chunk_size, recent_count)


def compute_kv_cache_bytes(
    config: ModelConfig,
    *,
    batch_size: int,
    position_count: int,
    token_count: int,
    dtype: torch.dtype,
    fp8: bool = False,
) -> int:
    """Return the size of the keys and values that `KVCache` allocates for these arguments."""
    shape = _get_kv_shape(config, batch_size, position_count, token_count)
    if fp8:
        block_bytes = QuantizedKV.compute_bytes(shape[1:], config.num_attention_heads, dtype)
    else:
        block_bytes = math.prod(shape) * dtype.itemsize
    return len(set(config.softmax_layers)) * block_bytes


def _get_kv_shape(
    config: ModelConfig, batch_size: int, position_count: int, token_count: int
) -> tuple[int, ...]:
    """Return the shape of one softmax block's keys and values."""
    capacity = position_count
    if config.free_branch:  # its chunk is written after the conditioned branch's
        capacity += min(config.chunk_size or 0, position_count)
    return 2, batch_size, capacity, token_count, config.hidden_size


def _allocate_kv(
    config: ModelConfig, shape: tuple[int, ...], like: Tensor, fp8: bool
) -> Tensor | QuantizedKV:
    if fp8:
        return QuantizedKV.allocate_empty(
            shape[1:], config.num_attention_heads, like.dtype, like.device
        )
    return like.new_empty(shape)


class KVCache:
    """The history of every block, allocated once for a video of `position_count` positions.

    Args:
        batch_size: The number of batch rows, one for each sample and prompt.
        token_count: The number of tokens in a position.
        like: A tensor with the dtype and the device of the activations.
        fp8: Whether to store softmax attention's keys and values in FP8, which also makes those
            blocks attend in FP8.
    """

    def __init__(
        self,
        config: ModelConfig,
        batch_size: int,
        position_count: int,
        token_count: int,
        like: Tensor,
        *,
        fp8: bool = False,
    ) -> None:
        self.cached_position_count = 0
        softmax_layers = set(config.softmax_layers)
        head_dim = config.attention_head_dim
        state_shape = (batch_size, 1, config.num_attention_heads, head_dim + 1, head_dim)
        self._linear_states = like.new_zeros(
            config.num_layers - len(softmax_layers),
            *state_shape,
            dtype=torch.promote_types(like.dtype, torch.float32),
        )
        kv_shape = _get_kv_shape(config, batch_size, position_count, token_count)
        self._kv_tensors = [_allocate_kv(config, kv_shape, like, fp8) for _ in softmax_layers]
        self._state_accumulators = self._create_state_accumulators()

        linear_tensors = zip(self._linear_states, self._state_accumulators, strict=True)
        softmax_tensors = iter(self._kv_tensors)
        conv_state_shape = (batch_size, CONV_STATE_LENGTH, token_count, config.hidden_size)
        self.layer_caches = []
        for layer_index in range(config.num_layers):
            if layer_index in softmax_layers:
                attention = accumulator = next(softmax_tensors)
            else:
                attention, accumulator = next(linear_tensors)
            conv_state = like.new_zeros(conv_state_shape)
            self.layer_caches.append(LayerCache(attention, conv_state, accumulator))

    def create_contexts(
        self,
        layout: PassLayout,
        *,
        row_count: int,
        mode: ForwardMode,
        constants: FoldedConstants,
        modifications: LayerModifications,
    ) -> list[ForwardContext]:
        """Return each block's context, for a streaming pass on the first `row_count` batch rows."""
        return [
            ForwardContext(
                layout,
                StreamingHistory(layout, self._select_first_rows(layer_cache, row_count)),
                mode=mode,
                constants=constants,
                modifications=modifications,
            )
            for layer_cache in self.layer_caches
        ]

    def clear(self) -> None:
        """Start a new video. Only the linear states are read before they are written again."""
        self.cached_position_count = 0
        self._linear_states.zero_()

    def advance(self, finished_chunk: range, next_chunk_length: int) -> None:
        """Commit the clean pass of `finished_chunk`, and make room for the next chunk."""
        self.cached_position_count += len(finished_chunk)

    def _create_state_accumulators(self) -> Tensor:
        return self._linear_states

    def _select_first_rows(self, layer_cache: LayerCache, row_count: int) -> LayerCache:
        """Return views of a block's tensors. Only stacked keys and values have the batch second."""

        def select_rows(tensor: Tensor) -> Tensor:
            is_stacked_kv = any(tensor is kv for kv in self._kv_tensors)
            return tensor.narrow(1 if is_stacked_kv else 0, 0, row_count)

        return map_tensors(layer_cache, select_rows)


class SlidingWindowKVCache(KVCache):
    """The KV cache of a video that is longer than its attention window.

    Keys retain their absolute RoPE positions, since attention depends only on the differences. They
    are shifted to the front of the cache, so that all later chunks share a layout and CUDA graphs.
    """

    def __init__(
        self,
        config: ModelConfig,
        batch_size: int,
        window: AttentionWindow,
        token_count: int,
        like: Tensor,
        *,
        fp8: bool = False,
    ) -> None:
        super().__init__(config, batch_size, window.position_count, token_count, like, fp8=fp8)
        self._config = config
        self._window = window
        self._dtype = like.dtype
        # The anchor's linear states, followed by a ring buffer of the other chunks' states.
        # Subtracting an evicted chunk from a running sum would leave its rounding errors there.
        chunk_count = window.position_count // (config.chunk_size or 1) + 1
        self._state_ring = self._linear_states.new_zeros(
            1 + chunk_count, *self._linear_states.shape
        )
        self._recent_chunks = deque[tuple[range, int]]()  # each with its index in the ring
        self._ring_indices = cycle(range(1, len(self._state_ring)))
        # Copies of the anchor's linear states and of each softmax block's keys, as first written.
        self._anchor_states = self._linear_states.new_empty(0)
        self._anchor_keys: list[Tensor | QuantizedKV] = []

    @override
    def clear(self) -> None:
        super().clear()
        self._state_accumulators.zero_()
        self._state_ring.zero_()
        self._recent_chunks.clear()
        # The indices determine the order of summation, so every video restarts them.
        self._ring_indices = cycle(range(1, len(self._state_ring)))

    @override
    def advance(self, finished_chunk: range, next_chunk_length: int) -> None:
        super().advance(finished_chunk, next_chunk_length)
        if self._window.anchor and finished_chunk.start == 0:
            self._anchor_states = self._state_accumulators.clone()
            self._anchor_keys = [_copy_keys(kv, len(finished_chunk)) for kv in self._kv_tensors]
            ring_index = _ANCHOR_RING_INDEX
        else:
            ring_index = next(self._ring_indices)
            self._recent_chunks.append((finished_chunk, ring_index))
        self._state_ring[ring_index] = self._state_accumulators
        self._state_accumulators.zero_()
        while self.cached_position_count + next_chunk_length > self._window.position_count:
            self._evict_oldest_chunk()
        torch.sum(self._state_ring, 0, out=self._linear_states)

    @override
    def _create_state_accumulators(self) -> Tensor:
        return torch.zeros_like(self._linear_states)

    def _evict_oldest_chunk(self) -> None:
        recent_count = sum(len(chunk) for chunk, _ in self._recent_chunks)
        anchor_length = self.cached_position_count - recent_count
        evicted_chunk, ring_index = self._recent_chunks.popleft()
        self._state_ring[ring_index].zero_()
        shift = len(evicted_chunk)
        self.cached_position_count -= shift
        # Copy at most `shift` positions at a time, so that source and destination do not overlap.
        for start in range(anchor_length, self.cached_position_count, shift):
            length = min(shift, self.cached_position_count - start)
            for kv in self._kv_tensors:
                targets = list_tensors(narrow_kv_positions(kv, start, length))
                sources = list_tensors(narrow_kv_positions(kv, start + shift, length))
                for target, source in zip(targets, sources, strict=True):
                    target.copy_(source)
        if anchor_length:
            self._rotate_anchor(evicted_chunk.stop - anchor_length)

    def _rotate_anchor(self, start_position: int) -> None:
        """Apply RoPE to the anchor, so that it appears to begin at `start_position`."""
        states = self._anchor_states
        head_dim = self._config.attention_head_dim
        rope = Rope.from_times(
            [start_position], (1, 1), head_dim, self._config.rope_theta, states.device
        )
        # The last row of a state is the denominator, which is not rotated.
        rotated_numerators = rope.apply_rotation(states[..., :-1, :])
        self._state_ring[_ANCHOR_RING_INDEX, ..., :-1, :] = rotated_numerators

        def rotate_keys(keys: Tensor) -> Tensor:
            heads = upcast_to_float32(keys).unflatten(-1, (-1, head_dim))
            return rope.apply_rotation(heads).flatten(-2)

        for kv, anchor in zip(self._kv_tensors, self._anchor_keys, strict=True):
            if isinstance(kv, QuantizedKV):
                # Rotated keys are rounded a second time. The values quantize to what they were.
                assert isinstance(anchor, QuantizedKV)
                keys, values = anchor.dequantize()
                target = kv.narrow_positions(0, keys.shape[1])
                quantize_kv(rotate_keys(keys).to(self._dtype), values.to(self._dtype), target)
            else:
                assert isinstance(anchor, Tensor)
                kv[0, :, : anchor.shape[1]] = rotate_keys(anchor)


def _copy_keys(kv: Tensor | QuantizedKV, position_count: int) -> Tensor | QuantizedKV:
    """Copy the first keys, (B, position_count, T, D). FP8 keys are copied with their values."""
    first_kv = narrow_kv_positions(kv, 0, position_count)
    if isinstance(first_kv, QuantizedKV):
        return map_tensors(first_kv, torch.clone)
    return first_kv[0].clone()
