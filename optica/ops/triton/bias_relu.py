"""The Triton kernel of `optica.ops.bias_relu`."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["row_count", "rows_per_pixel"])
def bias_relu(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    row_count: tl.int32,
    rows_per_pixel: tl.int32,
    BLOCK_ROWS: tl.constexpr,
    ROW_LENGTH: tl.constexpr,
) -> None:
    """Process BLOCK_ROWS rows. It is memory-bound: each tensor is read or written once."""
    row = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    column = tl.arange(0, ROW_LENGTH)[None, :]
    offsets = row.to(tl.int64) * ROW_LENGTH + column
    mask = row < row_count
    total = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
    total += tl.load(bias + row % rows_per_pixel * ROW_LENGTH + column).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + offsets, mask, other=0.0).to(tl.float32)
    activated = tl.where(total < 0, 0.0, total)  # unlike `tl.maximum`, this propagates NaN
    tl.store(output + offsets, activated.to(tl.bfloat16), mask)
