// Definitions shared by the linear attention kernels. A block processes one split of the tokens of
// one head of one segment of one batch entry. The head is the grid's x dimension, so blocks that
// run concurrently read adjacent memory.
#pragma once
#include <string>
#include <type_traits>

#include "rope.cuh"

namespace optica {

constexpr int FRAGMENT_SIZE = 16;  // rows and columns of a tensor core operand

// Unpadded rows of D bf16 in shared memory. The vectors of each row are swizzled, so that ldmatrix,
// which reads the same vector of eight consecutive rows, has no bank conflict.
template <int D>
struct SwizzledTile {
  static_assert(D % FRAGMENT_SIZE == 0, "head_dim must be a multiple of 16");
  static constexpr int NUM_VECTORS = D / VECTOR_SIZE;
  static constexpr int PERIOD = NUM_VECTORS % 8 == 0 ? 8 : NUM_VECTORS % 4 == 0 ? 4 : 2;

  bf16* data;

  DEVICE bf16* get_address(int row, int vector) const {
    // Only the low bits are swizzled, so the rest of an address is a compile-time constant.
    const int low_bits = (vector ^ (unsigned(row) / (8 / PERIOD))) & (PERIOD - 1);
    return data + row * D + ((vector & -PERIOD) + low_bits) * VECTOR_SIZE;
  }
};

struct Segment {
  int first_slot, num_slots;
  int history_index;  // negative if the segment has no history
};

// Indices into the slots x tokens of one batch entry.
struct TokenRange {
  int begin, end;
};

// Returns this block's split of a segment, which may be empty. Only the last tile can be partial.
DEVICE TokenRange get_block_token_range(Segment segment, int tokens_per_slot, int tile_size) {
  const int first_token = segment.first_slot * tokens_per_slot;
  const int num_tokens = segment.num_slots * tokens_per_slot;
  const int tokens_per_split = ceil_div(ceil_div(num_tokens, tile_size), gridDim.y) * tile_size;
  const int begin = min(num_tokens, int(blockIdx.y) * tokens_per_split);
  return {first_token + begin, first_token + min(num_tokens, begin + tokens_per_split)};
}

inline dim3 make_grid(AttentionShape shape, SplitConfig split) {
  return dim3(shape.num_heads, split.num_splits, shape.batch_size * split.num_segments);
}

template <class Function>
auto dispatch_head_dim(int head_dim, Function function) {
  switch (head_dim) {
    case 32: return function(std::integral_constant<int, 32>{});
    case 64: return function(std::integral_constant<int, 64>{});
    case 112: return function(std::integral_constant<int, 112>{});
    default:
      throw std::invalid_argument("head_dim must be 32, 64 or 112, got " +
                                  std::to_string(head_dim));
  }
}

}  // namespace optica
