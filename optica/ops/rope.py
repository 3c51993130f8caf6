"""Rotary position embedding (RoPE) over time, height and width."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from optica.ops.shapes import check_rank, raise_shape_error


def count_pairs_per_axis(head_dim: int) -> tuple[int, int, int]:
    """Return how many of a head's channel pairs encode time, height and width."""
    spatial_pair_count = head_dim // 6
    time_pair_count = head_dim // 2 - 2 * spatial_pair_count
    return time_pair_count, spatial_pair_count, spatial_pair_count


@dataclass(frozen=True)
class Rope:
    """The rotations of one forward pass, in a table that fits in a GPU's L1 cache.

    `table[i, pair]` is the (cos, sin) of that channel pair at index i of the pair's axis. For a
    time pair, i is the slot. For the others, it is the row or the column of the grid.
    """

    table: Tensor  # (max(P, rows, columns), d / 2, 2) float32
    slot_count: int
    grid: tuple[int, int]

    @classmethod
    def from_times(
        cls,
        times: Sequence[int],
        grid: tuple[int, int],
        head_dim: int,
        theta: Sequence[float],
        device: torch.device,
    ) -> "Rope":
        """Build the table.

        Args:
            times: The temporal position of each slot.
            grid: The rows and columns of tokens in a slot.
            head_dim: The number of channels in a head.
            theta: The base of the frequencies for time, height and width.
            device: The device of the table.
        """
        # A float32 angle would lose the phase at a large temporal position.
        grid_positions = torch.arange(max(len(times), *grid), dtype=torch.float64, device="cpu")
        time_positions = torch.zeros_like(grid_positions)
        time_positions[: len(times)] = grid_positions.new_tensor(times)
        positions_by_axis = (time_positions, grid_positions, grid_positions)
        angles_by_axis = []
        for positions, pair_count, base in zip(
            positions_by_axis, count_pairs_per_axis(head_dim), theta, strict=True
        ):
            frequencies = base ** -(positions.new_tensor(range(pair_count)) / pair_count)
            angles_by_axis.append(torch.outer(positions, frequencies))
        angles = torch.cat(angles_by_axis, dim=1)
        table = torch.stack([angles.cos(), angles.sin()], dim=-1)
        return cls(table.float().to(device, non_blocking=True), len(times), grid)

    def copy_from(self, other: "Rope") -> None:
        """Copy the rotations of `other` in place, since CUDA graphs hold these addresses."""
        self.table.copy_(other.table)
        if "_complex_rotations" in vars(self):
            self._complex_rotations.copy_(other._complex_rotations)

    @property
    def head_dim(self) -> int:
        """The number of channels in a head."""
        return 2 * self.table.shape[1]

    def check_activation(self, name: str, x: Tensor) -> torch.Size:
        """Return the shape of `x`, which must match this table's slots, grid and head dim."""
        shape = check_rank(name, x)
        _, slot_count, token_count, width = shape
        grid_tokens = self.grid[0] * self.grid[1]
        head_dim = self.head_dim
        if slot_count != self.slot_count or token_count != grid_tokens or width % head_dim:
            expected = f"(batch, {self.slot_count}, {grid_tokens}, heads * {head_dim})"
            raise_shape_error(name, x, f"{expected} to match rope")
        return shape

    def _expand_table(self) -> Tensor:
        """Return the (cos, sin) of every token, as (P, T, 1, d / 2, 2)."""
        time, height, width = self.table.split(list(count_pairs_per_axis(self.head_dim)), dim=1)
        rows, columns = self.grid
        axes = (time[: self.slot_count, None, None], height[:rows, None], width[:columns])
        expanded_axes = [axis.expand(self.slot_count, rows, columns, -1, 2) for axis in axes]
        return torch.cat(expanded_axes, dim=3).flatten(1, 2).unsqueeze(2)

    @cached_property
    def _complex_rotations(self) -> Tensor:
        return torch.view_as_complex(self._expand_table())

    def apply_rotation(self, x: Tensor) -> Tensor:
        """Apply RoPE to `x`, which is (B, P, T, H, d) in at least float32."""
        pairs = x.unflatten(-1, (-1, 2))
        if torch.compiler.is_compiling():  # torch.compile cannot fuse complex arithmetic
            real, imaginary = pairs.unbind(-1)
            cos, sin = self._expand_table().unbind(-1)
            rotated = [real * cos - imaginary * sin, real * sin + imaginary * cos]
            return torch.stack(rotated, dim=-1).flatten(-2)
        rotated_pairs = torch.view_as_complex(pairs) * self._complex_rotations
        return torch.view_as_real(rotated_pairs).flatten(-2)
