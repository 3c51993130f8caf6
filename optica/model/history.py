"""A block's access to earlier chunks, in training (teacher forcing) and in streaming (KV cache).

Only three layers read the past: linear attention, softmax attention and the temporal conv.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, override

import torch
from torch import Tensor

from optica.model.layout import CONV_STATE_LENGTH, Branch, PassLayout
from optica.ops.quantized_kv import QuantizedKV

# The keys and values that one segment attends to: two (B, positions, T, D) tensors, or in FP8.
AttendedKV = tuple[Tensor, Tensor] | QuantizedKV


class History(Protocol):
    """The earlier chunks of one block, in one forward pass."""

    def get_past_states(self, states: Tensor) -> Tensor | None:
        """Return linear attention's summed earlier states.

        Args:
            states: (B, S, H, d + 1, d), the state of each segment of this pass.
        """

    def update_linear_state(self, states: Tensor) -> None:
        """Add the `states` of a clean pass to the history, after `get_past_states` is consumed."""

    def get_kv_buffer(self) -> Tensor | QuantizedKV | None:
        """Return the buffer that this pass's keys and values must fill: (2, B, P, T, D), or FP8."""

    def get_attended_kv(self, k: Tensor, v: Tensor) -> list[AttendedKV]:
        """Return the keys and values that each segment attends to."""

    def get_conv_state(self) -> Tensor | None:
        """Return the temporal conv's state from before this pass, (B, CONV_STATE_LENGTH, T, D)."""

    def update_conv_state(self, x: Tensor) -> None:
        """In a clean pass, replace the conv state with the last positions of `x`.

        Call this after the result of `get_conv_state` is consumed.
        """


class TeacherForcingHistory(History):
    """The history is the clean branch of the same pass. No state outlives the pass."""

    def __init__(self, layout: PassLayout) -> None:
        self.layout = layout

    @override
    def get_past_states(self, states: Tensor) -> Tensor | None:
        clean_count = sum(segment.branch is Branch.CLEAN for segment in self.layout.segments)
        return states[:, :clean_count].cumsum(1) if clean_count else None

    @override
    def update_linear_state(self, states: Tensor) -> None:
        pass

    @override
    def get_kv_buffer(self) -> None:
        return None

    @override
    def get_attended_kv(self, k: Tensor, v: Tensor) -> list[AttendedKV]:
        return list(zip(self._prepend_history(k), self._prepend_history(v), strict=True))

    @override
    def get_conv_state(self) -> None:
        return None

    @override
    def update_conv_state(self, x: Tensor) -> None:
        pass

    def _prepend_history(self, x: Tensor) -> list[Tensor]:
        """Split `x` into segments, and prepend to each the clean positions that it attends to."""
        # One split, because the backward pass of each slice would zero-fill a full-size tensor.
        chunks = x.split(list(self.layout.segment_table.lengths), 1)
        # The clean branch up to each position. Each prefix extends the previous one, so that the
        # backward pass takes few launches.
        clean_prefixes: dict[int, Tensor] = {}
        results: list[Tensor] = []
        for segment, chunk in zip(self.layout.segments, chunks, strict=True):
            attended = chunk
            if segment.has_history:
                attended = torch.cat([clean_prefixes[segment.positions.start], chunk], 1)
            if segment.branch is Branch.CLEAN:
                clean_prefixes[segment.positions.stop] = attended
            results.append(attended)
        return results


class LayerCache(NamedTuple):
    """One block's tensors in the KV cache.

    Attributes:
        attention: Linear attention's state, (B, 1, H, d + 1, d), or softmax attention's keys and
            values, (2, B, capacity, T, D) or in FP8.
        conv_state: (B, CONV_STATE_LENGTH, T, D).
        state_accumulator: The tensor to which a clean pass adds its linear attention state. It is
            `attention`, unless there is a sliding window.
    """

    attention: Tensor | QuantizedKV
    conv_state: Tensor
    state_accumulator: Tensor | QuantizedKV


def narrow_kv_positions[KV: (Tensor, QuantizedKV, Tensor | QuantizedKV)](
    kv: KV, start: int, length: int
) -> KV:
    """Return a view of `length` positions from `start`, in a softmax block's keys and values."""
    if isinstance(kv, QuantizedKV):
        return kv.narrow_positions(start, length)
    return kv.narrow(2, start, length)


@dataclass
class StreamingHistory(History):
    """The history of one chunk is the block's KV cache, which a clean pass extends.

    Every pass writes its keys and values directly after the cached ones, so the first segment reads
    both as one view. The clean pass runs last, so its keys and values are the ones that remain.
    """

    layout: PassLayout
    cache: LayerCache

    @override
    def get_past_states(self, states: Tensor) -> Tensor:
        assert isinstance(self.cache.attention, Tensor)
        return self.cache.attention

    @override
    def update_linear_state(self, states: Tensor) -> None:
        if self.layout.segments[0].branch is Branch.CLEAN:
            assert isinstance(self.cache.state_accumulator, Tensor)
            self.cache.state_accumulator.add_(states)

    @override
    def get_kv_buffer(self) -> Tensor | QuantizedKV:
        cached_count = self.layout.segments[0].positions.start
        return narrow_kv_positions(self.cache.attention, cached_count, self.layout.rope.slot_count)

    @override
    def get_attended_kv(self, k: Tensor, v: Tensor) -> list[AttendedKV]:
        cached_count = self.layout.segments[0].positions.start
        attended_kv: list[AttendedKV] = []
        for segment in self.layout.segments:
            segment_start = cached_count + segment.first_slot
            start = 0 if segment.has_history else segment_start
            stop = segment_start + len(segment.positions)
            kv = narrow_kv_positions(self.cache.attention, start, stop - start)
            attended_kv.append(kv if isinstance(kv, QuantizedKV) else (kv[0], kv[1]))
        return attended_kv

    @override
    def get_conv_state(self) -> Tensor:
        return self.cache.conv_state

    @override
    def update_conv_state(self, x: Tensor) -> None:
        if self.layout.segments[0].branch is Branch.CLEAN:
            self.cache.conv_state.copy_(x[:, -CONV_STATE_LENGTH:])
