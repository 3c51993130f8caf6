// 3D rotary position embedding (RoPE), from the cos/sin table that optica/ops/rope.py builds.
#pragma once
#include "common.cuh"

namespace optica {

// Division of 0 <= n < 2^31 by a fixed divisor, as a multiplication and a shift.
struct FastDivisor {
  int value;
  int shift = 0;
  uint32_t multiplier;

  explicit FastDivisor(int divisor) : value(divisor) {
    while ((int64_t{1} << shift) < divisor) shift++;
    multiplier = (((uint64_t{1} << shift) - divisor) << 32) / divisor + 1;
  }

  DEVICE int divide(int n) const { return (__umulhi(n, multiplier) + n) >> shift; }
};

struct TokenCoord {
  int slot, row, column;
};

struct Rope {
  const float2* table;  // (index along the pair's axis, pair): cos and sin
  FastDivisor tokens_per_slot;
  FastDivisor grid_columns;

  Rope(const float* table, AttentionShape shape)
      : table(reinterpret_cast<const float2*>(table)),
        tokens_per_slot(shape.grid_rows * shape.grid_columns),
        grid_columns(shape.grid_columns) {}

  // `token` is an index into the slots x tokens of one batch entry.
  DEVICE TokenCoord get_coord(int token) const {
    const int slot = tokens_per_slot.divide(token);
    const int token_in_slot = token - slot * tokens_per_slot.value;
    const int row = grid_columns.divide(token_in_slot);
    return {slot, row, token_in_slot - row * grid_columns.value};
  }

  // A head's channel pairs encode time first, then the row, then the column.
  DEVICE float2 load_cos_sin(TokenCoord coord, int pair, int head_dim) const {
    const int num_pairs = head_dim / 2;
    const int spatial_pairs = head_dim / 6;
    const int time_pairs = num_pairs - 2 * spatial_pairs;
    const int index = pair < time_pairs                   ? coord.slot
                      : pair < time_pairs + spatial_pairs ? coord.row : coord.column;
    return __ldg(table + (index * num_pairs + pair));
  }
};

DEVICE float2 rotate_pair(float2 pair, float2 cos_sin) {
  return {pair.x * cos_sin.x - pair.y * cos_sin.y, pair.x * cos_sin.y + pair.y * cos_sin.x};
}

DEVICE float2 rotate_pair_inverse(float2 pair, float2 cos_sin) {
  return rotate_pair(pair, {cos_sin.x, -cos_sin.y});
}

}  // namespace optica
