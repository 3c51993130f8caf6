// The main loop of every kernel that multiplies tokens by a linear attention state. A block loads
// its state once, and rounds the matrix to bf16 as the tensor core operand. Each warp then
// processes its own tiles of 16 tokens, with no block barrier.
#pragma once
#include "linear_attention.cuh"

namespace optica {

struct StateGemmParams {
  const bf16* inputs[2];  // q or k, and in a backward pass d_out or v
  const bf16* weight;
  const Segment* segment_table;
  const float *states, *history;
  bf16* out;
  Rope rope;
  int num_slots, num_segments, num_histories;
  int input_stride, out_stride;  // between tokens
  const float* column_scales;    // of the first input, or null
};

inline StateGemmParams make_gemm_params(const bf16* x, const bf16* y, const bf16* weight,
                                        const float* rope_table, const int* segment_table,
                                        const float* states, const float* history, bf16* out,
                                        AttentionShape shape, SplitConfig split,
                                        int num_histories = 0) {
  const int hidden_size = shape.num_heads * shape.head_dim;
  return {{x, y}, weight, reinterpret_cast<const Segment*>(segment_table), states, history, out,
          Rope(rope_table, shape), shape.num_slots, split.num_segments, num_histories,
          hidden_size, hidden_size, nullptr};
}

// The RMSNorm weight and the key sum of two adjacent channels.
struct alignas(16) PairConstants {
  float2 weight, key_sum;
};

template <int D>
struct SharedState {
  bf16 matrix[D * D];  // (value channel, key channel)
  PairConstants pair_constants[D / 2];
};

template <int D, int NUM_WARPS, int NUM_INPUTS>
struct GemmSharedStorage {
  SharedState<D> state;
  // Double-buffered. The outputs overwrite the first input.
  bf16 tiles[NUM_WARPS][2][NUM_INPUTS][FRAGMENT_SIZE * D];
};

// One lane's MMA accumulator fragments for a tile. In each vector it has one RoPE pair of two
// tokens: token lane / 4 in half 0, and token lane / 4 + 8 in half 1.
template <int D>
struct Accumulator {
  float values[SwizzledTile<D>::NUM_VECTORS][4] = {};

  DEVICE float2 get_pair(int vector, int half) const {
    return {values[vector][2 * half], values[vector][2 * half + 1]};
  }

  DEVICE void set_pair(int vector, int half, float2 pair) {
    values[vector][2 * half] = pair.x;
    values[vector][2 * half + 1] = pair.y;
  }
};

DEVICE float2 relu(float2 pair) { return {relu(pair.x), relu(pair.y)}; }

// One warp's view of one tile of the inputs x and y. Tokens from `end_token` on are zeros.
template <int D>
struct WarpTile {
  static constexpr int NUM_VECTORS = SwizzledTile<D>::NUM_VECTORS;

  SharedState<D>& state;
  const Rope& rope;
  SwizzledTile<D> x, y;
  int lane, first_token, end_token;
  TokenCoord coords[2] = {rope.get_coord(get_token(0)), rope.get_coord(get_token(1))};

  DEVICE bool is_valid(int half) const { return first_token + lane / 4 + 8 * half < end_token; }

  DEVICE int get_token(int half) const {
    return min(first_token + lane / 4 + 8 * half, end_token - 1);
  }

  DEVICE PairConstants get_constants(int vector) const {
    return state.pair_constants[vector * PAIRS_PER_VECTOR + lane % 4];
  }

  DEVICE float2 load_cos_sin(int vector, int half) const {
    return rope.load_cos_sin(coords[half], vector * PAIRS_PER_VECTOR + lane % 4, D);
  }

  // Word i is this lane's pair of `vector + i / 2`, in half i % 2.
  DEVICE void load_fragment(uint32_t (&words)[4], SwizzledTile<D> tile, int vector) const {
    load_matrices(words, tile.get_address(lane % 16, vector + lane / 16));
  }

  // Calls function(vector, half, pair) for each of this lane's pairs in `tile`.
  template <class Function>
  DEVICE void for_each_pair(SwizzledTile<D> tile, Function function) const {
#pragma unroll
    for (int vector = 0; vector < NUM_VECTORS; vector += 2) {
      uint32_t words[4];
      load_fragment(words, tile, vector);
#pragma unroll
      for (int i = 0; i < 4; i++) function(vector + i / 2, i % 2, unpack_bf16(words[i]));
    }
  }

  // With a = relu(weight x), adds matrix R a to `accumulator`, and this lane's partial sum of
  // key_sum . a to `dots`.
  DEVICE void multiply_state_by_x(Accumulator<D>& accumulator, float (&dots)[2]) const {
#pragma unroll
    for (int vector = 0; vector < NUM_VECTORS; vector += 2) {
      uint32_t words[4];
      uint32_t state_words[4];
      load_fragment(words, x, vector);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const PairConstants constants = get_constants(vector + i / 2);
        const float2 activation = relu(unpack_bf16(words[i]) * constants.weight);
        dots[i % 2] = add_dot(dots[i % 2], activation, constants.key_sum);
        words[i] = pack_bf16(rotate_pair(activation, load_cos_sin(vector + i / 2, i % 2)));
      }
#pragma unroll
      for (int j = 0; j < NUM_VECTORS; j += 2) {
        const SwizzledTile<D> state_rows{state.matrix + j * 8 * D};
        load_matrices(state_words,
                      state_rows.get_address(lane / 16 * 8 + lane % 8, vector + lane / 8 % 2));
        mma_m16n8k16(accumulator.values[j], words, state_words[0], state_words[1]);
        mma_m16n8k16(accumulator.values[j + 1], words, state_words[2], state_words[3]);
      }
    }
  }

  // Adds matrix^T y to `accumulator`.
  DEVICE void multiply_transposed_state_by_y(Accumulator<D>& accumulator) const {
#pragma unroll
    for (int vector = 0; vector < NUM_VECTORS; vector += 2) {
      uint32_t words[4];
      uint32_t state_words[4];
      load_fragment(words, y, vector);
      const SwizzledTile<D> state_rows{state.matrix + vector * 8 * D};
#pragma unroll
      for (int j = 0; j < NUM_VECTORS; j += 2) {
        load_matrices_transposed(state_words, state_rows.get_address(lane % 16, j + lane / 16));
        mma_m16n8k16(accumulator.values[j], words, state_words[0], state_words[1]);
        mma_m16n8k16(accumulator.values[j + 1], words, state_words[2], state_words[3]);
      }
    }
  }
};

// Loads the sum of the segment's state and its history's state into shared memory.
template <int D>
DEVICE void load_state(const StateGemmParams& params, Segment segment, int batch_index,
                       SharedState<D>& state) {
  constexpr int NUM_VECTORS = SwizzledTile<D>::NUM_VECTORS;
  const int head = blockIdx.x;
  const int num_heads = gridDim.x;
  const float* const segment_state =
      params.states + (int64_t{blockIdx.z} * num_heads + head) * (D + 1) * D;
  const float* history_state = nullptr;
  if (params.history && segment.history_index >= 0) {
    const int64_t index = int64_t{batch_index} * params.num_histories + segment.history_index;
    history_state = params.history + (index * num_heads + head) * (D + 1) * D;
  }
  // Without a history, the second load is redundant but valid. That avoids a branch between the
  // loads of an unrolled iteration, so they are in flight together.
  const float* const second_source = history_state ? history_state : segment_state;
  auto load_sum = [&](int i) {
    Vector sum = load_vector(segment_state + i * VECTOR_SIZE);
    const Vector addend = load_vector(second_source + i * VECTOR_SIZE);
#pragma unroll
    for (int c = 0; c < VECTOR_SIZE; c++) sum[c] += history_state ? addend[c] : 0.f;
    return sum;
  };
  constexpr int UNROLL = 5;
#pragma unroll 1
  for (int first = threadIdx.x; first < D * NUM_VECTORS; first += UNROLL * blockDim.x) {
    uint4 words[UNROLL];
#pragma unroll
    for (int j = 0; j < UNROLL; j++) {
      words[j] = pack_bf16(load_sum(min(first + j * int(blockDim.x), D * NUM_VECTORS - 1)));
    }
#pragma unroll
    for (int j = 0; j < UNROLL; j++) {
      const int i = first + j * blockDim.x;
      if (i < D * NUM_VECTORS) {
        store_words(SwizzledTile<D>{state.matrix}.get_address(i / NUM_VECTORS, i % NUM_VECTORS),
                    words[j]);
      }
    }
  }
  // The last threads load the key sum, because they have the fewest iterations in the loop above.
  const int vector = blockDim.x - 1 - threadIdx.x;
  if (vector >= NUM_VECTORS) return;
  const Vector key_sum = load_sum(D * NUM_VECTORS + vector);
  const int channel = head * D + vector * VECTOR_SIZE;
  Vector weight = load_vector(params.weight + channel);
  if (params.column_scales) weight = weight * load_vector(params.column_scales + channel);
#pragma unroll
  for (int p = 0; p < PAIRS_PER_VECTOR; p++) {
    state.pair_constants[vector * PAIRS_PER_VECTOR + p] = {weight.get_pair(p), key_sum.get_pair(p)};
  }
}

// Calls compute_tile(tile, accumulator) for each of this warp's tiles, and stores the accumulator.
template <int D, int NUM_WARPS, int NUM_INPUTS, class ComputeTile>
DEVICE void for_each_tile(const StateGemmParams& params, ComputeTile compute_tile) {
  constexpr int NUM_VECTORS = SwizzledTile<D>::NUM_VECTORS;
  constexpr int TOKEN_STRIDE = NUM_WARPS * FRAGMENT_SIZE;
  constexpr bool IS_FORWARD = NUM_INPUTS == 1;  // a backward pass has contiguous inputs
  const int warp = threadIdx.x / WARP_SIZE;
  const int lane = threadIdx.x % WARP_SIZE;
  const int batch_index = blockIdx.z / params.num_segments;
  const Segment segment = params.segment_table[blockIdx.z % params.num_segments];
  const TokenRange range =
      get_block_token_range(segment, params.rope.tokens_per_slot.value, FRAGMENT_SIZE);
  if (range.begin == range.end) return;
  const int sequence_start = batch_index * params.num_slots * params.rope.tokens_per_slot.value;

  auto& shared =
      *reinterpret_cast<GemmSharedStorage<D, NUM_WARPS, NUM_INPUTS>*>(get_shared_memory());
  auto get_tile = [&](int stage, int input) {
    return SwizzledTile<D>{shared.tiles[warp][stage][input]};
  };

  // Calls copy_vector(tile row, vector, global offset, valid) for each of this lane's vectors. A
  // lane stores from the shared addresses that it next loads into, so no barrier is needed in
  // between.
  auto for_each_vector = [&](int first_token, int stride, auto copy_vector) {
    // Only complete tokens, so that a lane's addresses have a constant stride.
    constexpr int TOKENS_PER_STEP = WARP_SIZE / NUM_VECTORS;
    // The shuffle returns its argument. It keeps the compiler from holding the addresses for both
    // strides in registers across the GEMM, which would spill.
    const int copy_lane = IS_FORWARD ? __shfl_xor_sync(ALL_LANES, lane, 0) : lane;
    if (copy_lane >= TOKENS_PER_STEP * NUM_VECTORS) return;
    const int vector = copy_lane % NUM_VECTORS;
    // The modulo does not change the value, but lets the compiler merge equal swizzles.
    const int lane_row = unsigned(copy_lane / NUM_VECTORS) % TOKENS_PER_STEP;
    const int channel = blockIdx.x * D + vector * VECTOR_SIZE;
    int64_t offset = int64_t{sequence_start + first_token + lane_row} * stride + channel;
#pragma unroll
    for (int i = 0; i < FRAGMENT_SIZE / TOKENS_PER_STEP; i++) {
      const int row = i * TOKENS_PER_STEP + lane_row;
      copy_vector(row, vector, offset, first_token + row < range.end);
      offset += TOKENS_PER_STEP * stride;
    }
  };
  auto prefetch_tile = [&](int first_token, int stage) {
    if (first_token < range.end) {
      const int stride = IS_FORWARD ? params.input_stride : params.out_stride;
      for_each_vector(first_token, stride, [&](int row, int vector, int64_t offset, bool valid) {
#pragma unroll
        for (int i = 0; i < NUM_INPUTS; i++) {
          copy_async(get_tile(stage, i).get_address(row, vector), params.inputs[i] + offset, valid);
        }
      });
    }
    commit_copies();
  };

  int first_token = range.begin + warp * FRAGMENT_SIZE;
  prefetch_tile(first_token, 0);
  load_state(params, segment, batch_index, shared.state);
  __syncthreads();

  for (int stage = 0; first_token < range.end; first_token += TOKEN_STRIDE, stage ^= 1) {
    prefetch_tile(first_token + TOKEN_STRIDE, stage ^ 1);
    wait_copies<1>();
    __syncwarp();
    const SwizzledTile<D> x = get_tile(stage, 0);
    const SwizzledTile<D> y = get_tile(stage, NUM_INPUTS - 1);
    Accumulator<D> accumulator;
    compute_tile(WarpTile<D>{shared.state, params.rope, x, y, lane, first_token, range.end},
                 accumulator);

    // The outputs are staged in the tile, so that the stores to global memory are 16 bytes wide.
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2 * NUM_VECTORS; i++) {
      const int vector = i / 2;
      const int half = i % 2;
      reinterpret_cast<uint32_t*>(x.get_address(lane / 4 + half * 8, vector))[lane % 4] =
          pack_bf16(accumulator.get_pair(vector, half));
    }
    __syncwarp();  // the outputs are in the tile
    const int stride = params.out_stride;
    for_each_vector(first_token, stride, [&](int row, int vector, int64_t offset, bool valid) {
      if (valid) store_words(params.out + offset, load_words(x.get_address(row, vector)));
    });
  }
}

}  // namespace optica
