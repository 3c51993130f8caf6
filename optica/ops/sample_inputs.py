"""Problem sizes, and the seeded random tensors from which each op builds its sample inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from optica.ops.precision import UnscaledProduct
from optica.ops.rope import Rope
from optica.utils.device import create_generator

_FIRST_TIME = 5  # any position after 0, where RoPE's time rotation is the identity
_ROPE_THETA = (10000, 2000, 2000)


@dataclass(frozen=True)
class OpShape:
    """The sizes of a forward pass in which only the first segment has a history."""

    batch_size: int = 1
    segment_lengths: tuple[int, ...] = (1, 1)  # in slots
    grid: tuple[int, int] = (3, 7)
    num_heads: int = 2
    head_dim: int = 112
    hidden_size: int = 72  # of the feed-forward layer
    text_length: int = 16  # in tokens, of which the last three are padding

    @property
    def slot_count(self) -> int:
        """P, the number of slots."""
        return sum(self.segment_lengths)

    @property
    def token_count(self) -> int:
        """T, the number of tokens in a slot."""
        return self.grid[0] * self.grid[1]

    @property
    def width(self) -> int:
        """D, the number of channels in a token."""
        return self.num_heads * self.head_dim


# Each supported head dim, with grids that end inside a tile. The last has Optica-2B's width.
CHECKED_SHAPES = (
    OpShape(
        batch_size=2,
        segment_lengths=(3, 1, 2),
        grid=(9, 13),
        num_heads=3,
        head_dim=32,
        text_length=192,
    ),
    OpShape(segment_lengths=(2, 2), grid=(5, 13), head_dim=64, hidden_size=328, text_length=48),
    OpShape(segment_lengths=(2, 2), grid=(12, 21), num_heads=20, hidden_size=5600, text_length=64),
)
# One denoising step of Optica-2B with classifier-free guidance.
STEP_480P = OpShape(
    batch_size=2,
    segment_lengths=(4, 4),
    grid=(30, 52),
    num_heads=20,
    hidden_size=5600,
    text_length=64,
)
STEP_256P = OpShape(
    batch_size=2,
    segment_lengths=(1, 1),
    grid=(12, 21),
    num_heads=20,
    hidden_size=5600,
    text_length=64,
)


class SampleInputFactory:
    """A seeded source of random bfloat16 tensors for one `OpShape`."""

    def __init__(self, shape: OpShape, device: torch.device, seed: int, training: bool) -> None:
        self.shape = shape
        self.device = device
        self.training = training  # whether to build the arguments as a training pass does
        self._generator = create_generator(device, seed)

    def sample_normal(self, *size: int, std: float = 1, mean: float = 0) -> Tensor:
        """Sample a tensor of `size` from a normal distribution."""
        values = torch.empty(size, dtype=torch.bfloat16, device=self.device)
        return values.normal_(mean, std, generator=self._generator)

    def sample_activation(self, slot_count: int | None = None, width: int | None = None) -> Tensor:
        """Sample (B, P, T, D). Tokens differ in scale, to expose a mixed-up token statistic."""
        size = (self.shape.batch_size, slot_count or self.shape.slot_count, self.shape.token_count)
        values = self.sample_normal(*size, width or self.shape.width)
        return values.mul_(self.sample_normal(*size, 1, std=0.3).exp())

    def sample_unscaled_products(
        self, count: int, width: int | None = None
    ) -> list[UnscaledProduct]:
        """Sample `count` (B, P, T, D) column slices of an FP8 GEMM's large, unscaled output."""
        width = width or self.shape.width
        output = self.sample_activation(width=count * width).mul_(2**18)
        products = []
        for values in output.chunk(count, -1):
            row_scales = self.sample_normal(*values.shape[:3], 1, std=0.3).float().exp() / 2**7
            column_scales = self.sample_normal(width, std=0.3).float().exp() / 2**11
            products.append(UnscaledProduct(values, row_scales, column_scales))
        return products

    def sample_weight(self, in_features: int) -> Tensor:
        """Sample a (D, in_features) matrix whose rows differ in scale."""
        width = self.shape.width
        row_scales = self.sample_normal(width, 1, std=0.3).exp()
        return self.sample_normal(width, in_features, std=width**-0.5) * row_scales

    def sample_norm_weight(self, width: int | None = None) -> Tensor:
        """Sample a (D,) vector with a mean of 1."""
        return self.sample_normal(width or self.shape.width, std=0.5, mean=1)

    def build_rope(self) -> Rope:
        """Build a RoPE table in which every segment starts at the same temporal position."""
        shape = self.shape
        times = [_FIRST_TIME + time for length in shape.segment_lengths for time in range(length)]
        return Rope.from_times(times, shape.grid, shape.head_dim, _ROPE_THETA, self.device)
