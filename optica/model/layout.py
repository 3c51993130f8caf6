"""The packing of chunks into one forward pass, and the history that each chunk attends to.

Activations are (B, P, T, D). Each of the P slots holds one position of one branch. The clean
branch's slots come first, then the conditioned branch's, then the free branch's.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from optica.config.model import ModelConfig
from optica.ops.dual_branch import LatentFusion
from optica.ops.linear_attention import SegmentTable
from optica.ops.rope import Rope
from optica.ops.temporal_conv import NO_SOURCE, TapTable

CONV_STATE_LENGTH = 2  # the number of earlier positions that the temporal conv can read
_NO_PAST_STATE = -1


class Branch(Enum):
    """A sequence of positions that goes through the blocks."""

    CLEAN = auto()  # clean latents at sigma 0, which form the history
    CONDITIONED = auto()  # noisy latents that attend to the history
    FREE = auto()  # the same noisy latents, without history


class ChunkSegment(NamedTuple):
    """One chunk of one branch."""

    branch: Branch
    positions: range
    first_slot: int
    has_history: bool


class PassLayout:
    """The slots of one forward pass, and the index tables that the ops need for them.

    Args:
        grid: The (height, width) of a position, in tokens.
        noisy_chunks: The positions of each chunk to predict.
        clean_chunks: The positions of each chunk of the clean branch. History that is not among
            them comes from the KV cache.
        use_history: If false, no chunk attends to an earlier one.
        rows_per_sample: The number of batch rows of each sample, one for each of its prompts.
    """

    def __init__(
        self,
        config: ModelConfig,
        grid: tuple[int, int],
        device: torch.device,
        *,
        noisy_chunks: Sequence[range] = (),
        clean_chunks: Sequence[range] = (),
        use_history: bool = True,
        rows_per_sample: int = 1,
    ) -> None:
        self.grid = grid
        self.rows_per_sample = rows_per_sample

        chunks_with_history = [chunk for chunk in noisy_chunks if use_history and chunk.start > 0]
        chunks_by_branch = {
            Branch.CLEAN: clean_chunks,
            Branch.CONDITIONED: chunks_with_history if config.free_branch else noisy_chunks,
            Branch.FREE: noisy_chunks if config.free_branch else [],
        }
        self.segments: list[ChunkSegment] = []
        self.slots_by_branch: dict[Branch, range] = {}
        positions: list[int] = []  # indexed by slot
        for branch, chunks in chunks_by_branch.items():
            first_slot = len(positions)
            for chunk in chunks:
                has_history = use_history and branch is not Branch.FREE and chunk.start > 0
                self.segments.append(ChunkSegment(branch, chunk, len(positions), has_history))
                positions += chunk
            self.slots_by_branch[branch] = range(first_slot, len(positions))
        # The slot counts of the (clean, conditioned, free) branches.
        self.slot_counts = tuple(len(slots) for slots in self.slots_by_branch.values())

        self.rope = Rope.from_times(
            positions, grid, config.attention_head_dim, config.rope_theta, device
        )
        self.segment_table = self._build_segment_table(clean_chunks, device)
        # A pass with only clean chunks also computes their contribution to the temporal conv of the
        # next positions, which is the conv state.
        extra_output_count = 0 if noisy_chunks else CONV_STATE_LENGTH
        tap_sources = self._list_tap_sources(config, positions, extra_output_count)
        self.tap_table = TapTable.from_sources(tap_sources, len(positions), device)

        conditioned_slots = self.slots_by_branch[Branch.CONDITIONED]
        self.latent_fusion = None
        if config.free_branch and config.latent_fusion and conditioned_slots:
            self.latent_fusion = LatentFusion(
                conditioned_slots.start, len(conditioned_slots), config.stop_gradient
            )

    def expand_to_branches(self, x: Tensor) -> Tensor:
        """Repeat the inputs of the first block for every branch and prompt.

        Both noisy branches and all of a sample's prompts start from the same noisy positions. The
        conditioned branch may lack the first chunk.

        Args:
            x: (samples, clean positions followed by noisy positions, ...).

        Returns:
            (B, P, ...).
        """
        clean_count, conditioned_count, free_count = self.slot_counts
        if conditioned_count and free_count:
            branches = [x[:, :clean_count], x[:, -conditioned_count:], x[:, clean_count:]]
        elif self.rows_per_sample == 1:
            return x
        else:
            branches = [x]
        repeated = [branch.expand(self.rows_per_sample, *branch.shape) for branch in branches]
        return torch.cat(repeated, dim=2).flatten(0, 1)

    def deduplicate_branches(self, x: Tensor) -> Tensor:
        """Invert `expand_to_branches`."""
        clean_count, conditioned_count, free_count = self.slot_counts
        x = x[: len(x) // self.rows_per_sample]
        if conditioned_count and free_count:
            return torch.cat([x[:, :clean_count], x[:, -free_count:]], dim=1)
        return x

    def _build_segment_table(
        self, clean_chunks: Sequence[range], device: torch.device
    ) -> SegmentTable:
        """Map each segment to the linear attention state that holds its history."""
        # State i is the sum up to the end of clean chunk i. The KV cache has one state, at index 0.
        state_by_position = {chunk.stop: index for index, chunk in enumerate(clean_chunks)}
        state_indices = [
            state_by_position.get(segment.positions.start, 0)
            if segment.has_history
            else _NO_PAST_STATE
            for segment in self.segments
        ]
        lengths = [len(segment.positions) for segment in self.segments]
        return SegmentTable.from_lengths(lengths, state_indices, device)

    def _list_tap_sources(
        self, config: ModelConfig, positions: list[int], extra_output_count: int
    ) -> list[list[int]]:
        """Return the slot that each tap (kernel offset) of each temporal conv output reads.

        A source of -1 or -2 is a position before the pass, and `NO_SOURCE` is zero padding.
        """
        clean_slots = {positions[slot]: slot for slot in self.slots_by_branch[Branch.CLEAN]}

        def find_source(segment: ChunkSegment, position: int) -> int:
            offset = position - segment.positions.start
            if position in segment.positions:
                return segment.first_slot + offset
            if segment.has_history and 0 <= position < segment.positions.start:
                return clean_slots.get(position, offset)
            return NO_SOURCE

        sources = []
        for segment in self.segments:
            stop = segment.positions.stop + extra_output_count
            for position in range(segment.positions.start, stop):
                offsets = config.temporal_conv_offsets
                sources.append([find_source(segment, position + offset) for offset in offsets])
        return sources
