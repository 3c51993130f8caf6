// Linear attention's state, V^T R relu(RMSNorm(k)), and the key sum, for each segment and head.
//
// At head_dim 112 this is 56 FLOP for each byte of k and v: memory-bound on an H100, and bound by
// the tensor cores on an H20. The RMS of k covers all heads while a block sees only one, so it is
// precomputed: by rms_scales, or by the epilogue of k's GEMM.
//
// The gradient of the states is the same sum, with q in place of k and the output's gradient in
// place of v. There each token has two scales in each head: one for the matrix and one for the key
// sum.
//
// The unscaled output of an FP8 GEMM needs no further work on an element. The row scales are part
// of the token's two scales, k's column scales multiply the RMSNorm weight, and v's multiply the
// rows of the finished state.
#include "linear_attention.cuh"

namespace optica {
namespace {

enum class Scaling {
  PER_TOKEN,    // one scale for each token
  PER_HEAD,     // two scales for each token and head
  GEMM_OUTPUT,  // two scales for each token, and the column scales of k and v
};

struct StateParams {
  const bf16 *k, *v, *weight;
  const float* scales;
  const Segment* segment_table;
  float* out;  // (batch, segments, splits, heads, D + 1, D)
  Rope rope;
  int num_slots, num_segments, token_stride;
  float key_floor;
  const float *k_column_scales, *v_column_scales;  // only with Scaling::GEMM_OUTPUT
};

constexpr int TILE_SIZE = 32;  // tokens
constexpr int NUM_STAGES = 6;
constexpr int NUM_SUBTILES = TILE_SIZE / FRAGMENT_SIZE;

// A block has 2 D threads. A thread loads and activates the same vector of channels in every tile,
// so its key sums stay in registers. In the GEMM, each warp computes 16 rows of the state.
template <int D, Scaling SCALING>
__global__ void __launch_bounds__(2 * D, 2) state_kernel(StateParams params) {
  constexpr int NUM_VECTORS = SwizzledTile<D>::NUM_VECTORS;
  const int warp = threadIdx.x / WARP_SIZE;
  const int lane = threadIdx.x % WARP_SIZE;
  const int subtile_row = threadIdx.x / NUM_VECTORS;
  const int vector = threadIdx.x % NUM_VECTORS;
  const int head = blockIdx.x;
  const int channel = head * D + vector * VECTOR_SIZE;
  const TokenRange range =
      get_block_token_range(params.segment_table[blockIdx.z % params.num_segments],
                            params.rope.tokens_per_slot.value, TILE_SIZE);
  const int num_tiles = ceil_div(range.end - range.begin, TILE_SIZE);
  const int batch_index = blockIdx.z / params.num_segments;
  const int sequence_length = params.num_slots * params.rope.tokens_per_slot.value;
  const int sequence_start = batch_index * sequence_length;

  bf16* const shared = reinterpret_cast<bf16*>(get_shared_memory());
  // Subtile i of a tile starts at its token 16 i. A thread has one token in each subtile.
  auto get_keys = [&](int tile, int i) {
    return SwizzledTile<D>{shared + (tile % NUM_STAGES * 2 * TILE_SIZE + i * FRAGMENT_SIZE) * D};
  };
  auto get_values = [&](int tile, int i) {
    return SwizzledTile<D>{get_keys(tile, i).data + TILE_SIZE * D};
  };
  auto get_token = [&](int tile, int i) {
    return range.begin + tile * TILE_SIZE + i * FRAGMENT_SIZE + subtile_row;
  };
  auto get_clamped_token = [&](int tile, int i) { return min(get_token(tile, i), range.end - 1); };

  // Tokens past range.end are zero-filled, so they add nothing.
  auto prefetch_tile = [&](int tile) {
    if (tile < num_tiles) {
#pragma unroll
      for (int i = 0; i < NUM_SUBTILES; i++) {
        const int64_t offset =
            int64_t{sequence_start + get_clamped_token(tile, i)} * params.token_stride + channel;
        const bool valid = get_token(tile, i) < range.end;
        copy_async(get_keys(tile, i).get_address(subtile_row, vector), params.k + offset, valid);
        copy_async(get_values(tile, i).get_address(subtile_row, vector), params.v + offset, valid);
      }
    }
    commit_copies();
  };

  // Loaded one tile ahead. Past range.end the keys are zero, so any finite scale is correct.
  float2 scales[NUM_SUBTILES];
  auto prefetch_scales = [&](int tile) {
#pragma unroll
    for (int i = 0; i < NUM_SUBTILES; i++) {
      if constexpr (SCALING == Scaling::PER_HEAD) {
        const int64_t head_start = int64_t{batch_index * int(gridDim.x) + head} * sequence_length;
        scales[i] =
            reinterpret_cast<const float2*>(params.scales)[head_start + get_clamped_token(tile, i)];
      } else if constexpr (SCALING == Scaling::GEMM_OUTPUT) {
        const int token = sequence_start + get_clamped_token(tile, i);
        scales[i] = reinterpret_cast<const float2*>(params.scales)[token];
      } else {
        const float scale = params.scales[sequence_start + get_clamped_token(tile, i)];
        scales[i] = {scale, scale};
      }
    }
  };

  Vector key_sum;
  for (float& sum : key_sum.values) {
    sum = subtile_row == 0 ? params.key_floor * (range.end - range.begin) : 0.f;
  }
  float state[D / 8][4] = {};

#pragma unroll 1
  for (int tile = 0; tile < NUM_STAGES - 1; tile++) prefetch_tile(tile);
  prefetch_scales(0);
  for (int tile = 0; tile < num_tiles; tile++) {
    // Reloaded from L1 for each tile, because no registers are left for it.
    Vector weight = load_vector(params.weight + channel);
    if constexpr (SCALING == Scaling::GEMM_OUTPUT) {
      weight = weight * load_vector(params.k_column_scales + channel);
    }
    // A thread activates only the keys that it copied, so this needs no barrier.
    wait_copies<NUM_STAGES - 2>();
#pragma unroll
    for (int i = 0; i < NUM_SUBTILES; i++) {
      bf16* const key_address = get_keys(tile, i).get_address(subtile_row, vector);
      const TokenCoord coord = params.rope.get_coord(get_clamped_token(tile, i));
      Vector key = load_vector(key_address);
#pragma unroll
      for (int c = 0; c < VECTOR_SIZE; c++) {
        key[c] = relu(key[c] * weight[c]);
        key_sum[c] += key[c] * scales[i].y;
        key[c] *= scales[i].x;
      }
#pragma unroll
      for (int p = 0; p < PAIRS_PER_VECTOR; p++) {
        const int pair = vector * PAIRS_PER_VECTOR + p;
        key.set_pair(p, rotate_pair(key.get_pair(p), params.rope.load_cos_sin(coord, pair, D)));
      }
      store_words(key_address, pack_bf16(key));
    }
    __syncthreads();  // this tile is ready, and every warp has finished the previous one
    prefetch_tile(tile + NUM_STAGES - 1);
    prefetch_scales(tile + 1);

#pragma unroll
    for (int i = 0; i < NUM_SUBTILES; i++) {
      uint32_t v[4];
      uint32_t k[4];
      load_matrices_transposed(
          v, get_values(tile, i).get_address(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2));
#pragma unroll
      for (int j = 0; j < NUM_VECTORS; j += 2) {
        load_matrices_transposed(k, get_keys(tile, i).get_address(lane % 16, j + lane / 16));
        mma_m16n8k16(state[j], v, k[0], k[1]);
        mma_m16n8k16(state[j + 1], v, k[2], k[3]);
      }
    }
  }

  if constexpr (SCALING == Scaling::GEMM_OUTPUT) {
    const float* const scales = params.v_column_scales + head * D + warp * FRAGMENT_SIZE + lane / 4;
    const float half_scales[2] = {scales[0], scales[8]};
#pragma unroll
    for (int i = 0; i < 4 * NUM_VECTORS; i++) state[i / 4][i % 4] *= half_scales[i % 4 / 2];
  }

  const int64_t partial_index = (int64_t{blockIdx.z} * gridDim.y + blockIdx.y) * gridDim.x + head;
  float* const out = params.out + partial_index * (D + 1) * D;
  // A lane holds two columns of two rows. Adjacent lanes exchange values, so that each stores four
  // columns of one row.
  const bool is_odd = lane % 2;
  float* const out_row =
      out + (warp * FRAGMENT_SIZE + lane / 4 + is_odd * 8) * D + lane % 4 / 2 * 4;
#pragma unroll
  for (int j = 0; j < NUM_VECTORS; j++) {
    const float(&fragment)[4] = state[j];
    const float x = __shfl_xor_sync(ALL_LANES, is_odd ? fragment[0] : fragment[2], 1);
    const float y = __shfl_xor_sync(ALL_LANES, is_odd ? fragment[1] : fragment[3], 1);
    *reinterpret_cast<float4*>(out_row + j * 8) =
        is_odd ? float4{x, y, fragment[2], fragment[3]} : float4{fragment[0], fragment[1], x, y};
  }

  __syncthreads();  // the key sums reuse the shared memory of the tiles
  float* const key_sums = reinterpret_cast<float*>(shared);
  store_vector(key_sums + subtile_row * D + vector * VECTOR_SIZE, key_sum);
  __syncthreads();
  if (threadIdx.x < D) {
    float sum = 0;
    for (int i = 0; i < FRAGMENT_SIZE; i++) sum += key_sums[i * D + threadIdx.x];
    out[D * D + threadIdx.x] = sum;
  }
}

template <Scaling SCALING>
KernelConfig<StateParams> get_config(int head_dim) {
  return dispatch_head_dim(head_dim, [](auto constant) -> KernelConfig<StateParams> {
    constexpr int D = decltype(constant)::value;
    return {state_kernel<D, SCALING>, 2 * D, NUM_STAGES * 2 * TILE_SIZE * D * sizeof(bf16)};
  });
}

KernelConfig<StateParams> get_config(int head_dim, bool per_head_scales) {
  return per_head_scales ? get_config<Scaling::PER_HEAD>(head_dim)
                         : get_config<Scaling::PER_TOKEN>(head_dim);
}

}  // namespace

void linear_state(const bf16* k, const bf16* v, const bf16* weight, const float* rope_table,
                  const int* segment_table, const float* scales, float* partial_states,
                  AttentionShape shape, SplitConfig split, int token_stride, bool per_head_scales,
                  float key_floor, void* stream) {
  const StateParams params{k, v, weight, scales, reinterpret_cast<const Segment*>(segment_table),
                           partial_states, Rope(rope_table, shape), shape.num_slots,
                           split.num_segments, token_stride, key_floor};
  get_config(shape.head_dim, per_head_scales).launch_grid(make_grid(shape, split), stream, params);
}

void linear_state_scaled(const bf16* k, const bf16* v, const bf16* weight, const float* rope_table,
                         const int* segment_table, const float* scales,
                         const float* k_column_scales, const float* v_column_scales,
                         float* partial_states, AttentionShape shape, SplitConfig split,
                         int token_stride, float key_floor, void* stream) {
  const StateParams params{k, v, weight, scales, reinterpret_cast<const Segment*>(segment_table),
                           partial_states, Rope(rope_table, shape), shape.num_slots,
                           split.num_segments, token_stride, key_floor, k_column_scales,
                           v_column_scales};
  get_config<Scaling::GEMM_OUTPUT>(shape.head_dim)
      .launch_grid(make_grid(shape, split), stream, params);
}

int get_linear_state_occupancy(int head_dim, bool per_head_scales) {
  return get_config(head_dim, per_head_scales).get_occupancy();
}

int get_linear_state_scaled_occupancy(int head_dim) {
  return get_config<Scaling::GEMM_OUTPUT>(head_dim).get_occupancy();
}

}  // namespace optica
