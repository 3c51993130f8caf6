// Definitions shared by the gated conv's forward and backward kernels. A lane processes two
// channels at once, as a float2.
#pragma once
#include "common.cuh"

namespace optica {

constexpr int STRIP_WIDTH = 8;  // output columns that one warp computes

// Returns SiLU(x), given half_x = x / 2.
DEVICE float silu_from_half(float half_x) { return half_x * fast_tanh(half_x) + half_x; }

DEVICE float2 load_pair(const bf16* source) {
  return unpack_bf16(*reinterpret_cast<const uint32_t*>(source));
}

// The partial sums of the two incomplete output rows of a 3x3 conv, at one column.
struct ColumnSums {
  float2 previous_row, current_row;
};

struct ConvFilter {
  float2 half_bias, conv_bias, weights[3][3];

  // Consumes three adjacent inputs of the next row, and returns the output of the row above it.
  DEVICE float2 advance_row(ColumnSums& sums, const float2* inputs) const {
    const float2 output = add_row(sums.previous_row, 2, inputs);
    sums = {add_row(sums.current_row, 1, inputs), add_row(conv_bias, 0, inputs)};
    return output;
  }

  DEVICE float2 add_row(float2 sum, int kernel_row, const float2* inputs) const {
#pragma unroll
    for (int i = 0; i < 3; i++) sum = sum + weights[kernel_row][i] * inputs[i];
    return sum;
  }
};

}  // namespace optica
