// RMSNorm and RoPE of q and k, with k and v written directly into the KV cache.
// Forward and backward are memory-bound: each tensor is read once and written once.
#include "rope.cuh"

namespace optica {
namespace {

// The scales that an FP8 GEMM did not apply to its output.
struct GemmScales {
  const float *rows, *columns;

  DEVICE Vector apply_scales(const Vector& x, int64_t row, int channel) const {
    return x * load_vector(columns + channel) * rows[row];
  }
};

struct ForwardParams {
  const bf16 *q, *k, *v, *q_weight, *k_weight;
  bf16 *q_out, *k_out, *v_out;
  int64_t out_batch_stride;
  Rope rope;
  int hidden_size, head_dim, token_stride;
  float eps;
  GemmScales q_scales, k_scales, v_scales;  // only with SCALED
};

// One block processes one token.
template <bool SCALED>
__global__ void __launch_bounds__(MAX_TOKEN_THREADS) softmax_inputs_kernel(ForwardParams params) {
  const int token = blockIdx.x;
  const int batch_index = blockIdx.y;
  const int channel = threadIdx.x * VECTOR_SIZE;
  const int64_t row = int64_t{batch_index} * gridDim.x + token;
  const int64_t offset = row * params.token_stride + channel;
  const int64_t q_out_offset = row * params.hidden_size + channel;
  const int64_t cache_offset =
      batch_index * params.out_batch_stride + int64_t{token} * params.hidden_size + channel;
  const bool is_active = channel < params.hidden_size;

  Vector q = {};
  Vector k = {};
  if (is_active) {
    q = load_vector(params.q + offset);
    k = load_vector(params.k + offset);
    if constexpr (SCALED) {
      const Vector v = params.v_scales.apply_scales(load_vector(params.v + offset), row, channel);
      q = params.q_scales.apply_scales(q, row, channel);
      k = params.k_scales.apply_scales(k, row, channel);
      store_words(params.v_out + cache_offset, pack_bf16(v));
    } else if (params.v_out) {
      store_words(params.v_out + cache_offset, load_words(params.v + offset));
    }
  }
  float square_sums[2] = {q.sum_squares(), k.sum_squares()};
  block_reduce(square_sums, reinterpret_cast<float*>(get_shared_memory()));
  if (!is_active) return;

  const TokenCoord coord = params.rope.get_coord(token);
  const int first_pair = channel % params.head_dim / 2;
  float2 cos_sin[PAIRS_PER_VECTOR];
#pragma unroll
  for (int p = 0; p < PAIRS_PER_VECTOR; p++) {
    cos_sin[p] = params.rope.load_cos_sin(coord, first_pair + p, params.head_dim);
  }

  auto normalize_and_rotate = [&](Vector x, float square_sum, const bf16* weights, bf16* out) {
    const float scale = rsqrtf(__fdividef(square_sum, params.hidden_size) + params.eps);
    const Vector weight = load_vector(weights + channel);
#pragma unroll
    for (int c = 0; c < VECTOR_SIZE; c++) x[c] *= scale * weight[c];
#pragma unroll
    for (int p = 0; p < PAIRS_PER_VECTOR; p++) {
      x.set_pair(p, rotate_pair(x.get_pair(p), cos_sin[p]));
    }
    store_words(out, pack_bf16(x));
  };
  normalize_and_rotate(q, square_sums[0], params.q_weight, params.q_out + q_out_offset);
  normalize_and_rotate(k, square_sums[1], params.k_weight, params.k_out + cache_offset);
}

struct BackwardParams {
  const bf16 *x, *d_out, *weight;
  bf16* d_x;
  float* d_weight;
  Rope rope;
  int num_tokens;  // of one batch entry
  int hidden_size, head_dim;
  float eps;
};

constexpr int SCRATCH_SIZE = 2 * MAX_TOKEN_WARPS;  // floats, for one reduction of two values

// A block processes every gridDim.x-th token of one batch entry, and prefetches the next token.
__global__ void __launch_bounds__(MAX_TOKEN_THREADS, 2) backward_kernel(BackwardParams params) {
  const int channel = threadIdx.x * VECTOR_SIZE;
  const int first_pair = channel % params.head_dim / 2;
  const bool is_active = channel < params.hidden_size;
  auto get_offset = [&](int token) {
    return (int64_t{blockIdx.y} * params.num_tokens + token) * params.hidden_size + channel;
  };
  uint4 next_x = {};
  uint4 next_d_out = {};
  auto prefetch_token = [&](int token) {
    if (!is_active || token >= params.num_tokens) return;
    next_x = load_words(params.x + get_offset(token));
    next_d_out = load_words(params.d_out + get_offset(token));
  };
  const uint4 weight_words = is_active ? load_words(params.weight + channel) : uint4{};
  const float inverse_size = __fdividef(1.f, params.hidden_size);
  Vector d_weight = {};

  prefetch_token(blockIdx.x);
  // The scratch is double-buffered, so one barrier for each token is enough.
  for (int token = blockIdx.x, buffer = 0; token < params.num_tokens;
       token += gridDim.x, buffer ^= 1) {
    const Vector x = unpack_bf16(next_x);
    const Vector weight = unpack_bf16(weight_words);
    Vector grad = unpack_bf16(next_d_out);
    prefetch_token(token + gridDim.x);

    const TokenCoord coord = params.rope.get_coord(token);
    float sums[2] = {x.sum_squares(), 0};
#pragma unroll
    for (int p = 0; p < PAIRS_PER_VECTOR; p++) {
      const float2 cos_sin = params.rope.load_cos_sin(coord, first_pair + p, params.head_dim);
      grad.set_pair(p, rotate_pair_inverse(grad.get_pair(p), cos_sin));
      sums[1] = add_dot(sums[1], grad.get_pair(p) * weight.get_pair(p), x.get_pair(p));
    }
    block_reduce(sums, reinterpret_cast<float*>(get_shared_memory()) + buffer * SCRATCH_SIZE);

    const float scale = rsqrtf(sums[0] * inverse_size + params.eps);
    const float x_projection = sums[1] * inverse_size * scale * scale;
#pragma unroll
    for (int c = 0; c < VECTOR_SIZE; c++) {
      d_weight[c] += grad[c] * x[c] * scale;
      grad[c] = (grad[c] * weight[c] - x[c] * x_projection) * scale;
    }
    if (is_active) store_words(params.d_x + get_offset(token), pack_bf16(grad));
  }
  const int64_t partial_index = blockIdx.y * gridDim.x + blockIdx.x;
  if (is_active) {
    store_vector(params.d_weight + partial_index * params.hidden_size + channel, d_weight);
  }
}

template <bool SCALED>
void launch_forward(const ForwardParams& params, AttentionShape shape, void* stream) {
  const int num_tokens = shape.num_slots * shape.grid_rows * shape.grid_columns;
  const int shared_bytes = SCRATCH_SIZE * sizeof(float);
  launch_kernel(softmax_inputs_kernel<SCALED>, dim3(num_tokens, shape.batch_size),
                get_threads_per_token(params.hidden_size), shared_bytes, stream, params);
}

KernelConfig<BackwardParams> get_backward_config(int hidden_size) {
  return {backward_kernel, get_threads_per_token(hidden_size), 2 * SCRATCH_SIZE * sizeof(float)};
}

}  // namespace

void softmax_inputs(const bf16* q, const bf16* k, const bf16* v, const bf16* q_weight,
                    const bf16* k_weight, const float* rope_table, bf16* q_out, bf16* k_out,
                    bf16* v_out, int64_t out_batch_stride, AttentionShape shape, int token_stride,
                    float eps, void* stream) {
  const ForwardParams params{q, k, v, q_weight, k_weight, q_out, k_out, v_out, out_batch_stride,
                             Rope(rope_table, shape), shape.num_heads * shape.head_dim,
                             shape.head_dim, token_stride, eps};
  launch_forward<false>(params, shape, stream);
}

void softmax_inputs_scaled(const float* q_row_scales, const float* q_column_scales,
                           const float* k_row_scales, const float* k_column_scales,
                           const float* v_row_scales, const float* v_column_scales, const bf16* q,
                           const bf16* k, const bf16* v, const bf16* q_weight, const bf16* k_weight,
                           const float* rope_table, bf16* q_out, bf16* k_out, bf16* v_out,
                           int64_t out_batch_stride, AttentionShape shape, int token_stride,
                           float eps, void* stream) {
  const ForwardParams params{q, k, v, q_weight, k_weight, q_out, k_out, v_out, out_batch_stride,
                             Rope(rope_table, shape), shape.num_heads * shape.head_dim,
                             shape.head_dim, token_stride, eps, {q_row_scales, q_column_scales},
                             {k_row_scales, k_column_scales}, {v_row_scales, v_column_scales}};
  launch_forward<true>(params, shape, stream);
}

void softmax_inputs_backward(const bf16* x, const bf16* d_out, const bf16* weight,
                             const float* rope_table, bf16* d_x, float* d_weight,
                             AttentionShape shape, int num_splits, float eps, void* stream) {
  const int hidden_size = shape.num_heads * shape.head_dim;
  const int num_tokens = shape.num_slots * shape.grid_rows * shape.grid_columns;
  const BackwardParams params{x, d_out, weight, d_x, d_weight, Rope(rope_table, shape), num_tokens,
                              hidden_size, shape.head_dim, eps};
  get_backward_config(hidden_size).launch_grid(dim3(num_splits, shape.batch_size), stream, params);
}

int get_softmax_inputs_backward_occupancy(int hidden_size) {
  return get_backward_config(hidden_size).get_occupancy();
}

}  // namespace optica
