// The gradients of linear attention's queries, values and keys. The gradient of the states is a sum
// over tokens, which linear_state computes.
//
// Each kernel reads two tensors, writes one, and runs one GEMM with a state: 37 FLOP for each byte
// at head_dim 112. Activations, rotations and denominators are recomputed from q and k.
#include "linear_state_gemm.cuh"

namespace optica {
namespace {

struct BackwardParams {
  StateGemmParams gemm;
  const float *scales, *dots;  // for each token
  float* per_head_out;         // for each head and token: an input of a later kernel
  float* d_weight;
  float eps;
};

// With two inputs, the shared memory of two blocks with more warps would not fit on an SM.
constexpr int NUM_WARPS = 4;

DEVICE int64_t get_sequence_length(const StateGemmParams& gemm) {
  return gemm.num_slots * gemm.rope.tokens_per_slot.value;
}

// Returns the offset of this block's batch entry in a (batch, slots x tokens) tensor.
DEVICE int64_t get_sequence_start(const StateGemmParams& gemm) {
  return blockIdx.z / gemm.num_segments * get_sequence_length(gemm);
}

// Returns the offset of this block's head in a (batch, heads, slots x tokens) tensor.
DEVICE int64_t get_head_start(const StateGemmParams& gemm) {
  return get_sequence_start(gemm) * gridDim.x + blockIdx.x * get_sequence_length(gemm);
}

// As in torch, a NaN input passes the gradient through.
DEVICE float2 relu_backward(float2 input, float2 grad) {
  return {input.x <= 0 ? 0.f : grad.x, input.y <= 0 ? 0.f : grad.y};
}

// One warp's partial sum of the gradient of the RMSNorm weight.
template <int D>
struct WeightGradient {
  float2 sums[SwizzledTile<D>::NUM_VECTORS] = {};

  DEVICE void add_term(int vector, float2 term) { sums[vector] = sums[vector] + term; }

  DEVICE void store_partial_sum(float* partial_sums) const {
    const int warp = threadIdx.x / WARP_SIZE;
    const int lane = threadIdx.x % WARP_SIZE;
    const int64_t partial_index = (int64_t{blockIdx.z} * gridDim.y + blockIdx.y) * NUM_WARPS + warp;
    float2* const out =
        reinterpret_cast<float2*>(partial_sums + (partial_index * gridDim.x + blockIdx.x) * D);
#pragma unroll
    for (int j = 0; j < SwizzledTile<D>::NUM_VECTORS; j++) {
      const float2 sum = {warp_reduce<8, 4>(sums[j].x), warp_reduce<8, 4>(sums[j].y)};
      if (lane < 4) out[j * PAIRS_PER_VECTOR + lane] = sum;
    }
  }
};

// With a = relu(weight q), the output is S R a / n, where n = key_sum . a. With g = R^T S^T d_out,
// the gradient of a is (g - key_sum (g . a) / n) / n, so the output itself is not needed.
template <int D>
__global__ void __launch_bounds__(NUM_WARPS* WARP_SIZE, 2) queries_kernel(BackwardParams params) {
  WeightGradient<D> d_weight;
  for_each_tile<D, NUM_WARPS, 2>(params.gemm, [&](const WarpTile<D>& tile, Accumulator<D>& grad) {
    tile.multiply_transposed_state_by_y(grad);
    float denominator[2] = {};
    float d_denominator[2] = {};
    float reciprocal[2];
    tile.for_each_pair(tile.x, [&](int j, int half, float2 q) {
      const PairConstants constants = tile.get_constants(j);
      const float2 activation = relu(q * constants.weight);
      grad.set_pair(j, half,
                    rotate_pair_inverse(grad.get_pair(j, half), tile.load_cos_sin(j, half)));
      denominator[half] = add_dot(denominator[half], activation, constants.key_sum);
      d_denominator[half] = add_dot(d_denominator[half], activation, grad.get_pair(j, half));
    });
#pragma unroll
    for (int half = 0; half < 2; half++) {
      reciprocal[half] = __fdividef(1.f, warp_reduce<4>(denominator[half]) + params.eps);
      d_denominator[half] =
          -warp_reduce<4>(d_denominator[half]) * reciprocal[half] * reciprocal[half];
      // The token's weights in the gradients of the state's matrix and of its key sum.
      float2* const factors =
          reinterpret_cast<float2*>(params.per_head_out) + get_head_start(params.gemm);
      if (tile.lane % 4 == 0 && tile.is_valid(half)) {
        factors[tile.get_token(half)] = {reciprocal[half], d_denominator[half]};
      }
    }
    // Without this, the compiler keeps the constants of the first pass in registers, and spills.
    __syncwarp();
    tile.for_each_pair(tile.x, [&](int j, int half, float2 q) {
      const PairConstants constants = tile.get_constants(j);
      const float2 d_weighted = relu_backward(
          q * constants.weight,
          grad.get_pair(j, half) * reciprocal[half] + constants.key_sum * d_denominator[half]);
      d_weight.add_term(j, d_weighted * q);
      grad.set_pair(j, half, d_weighted * constants.weight);
    });
  });
  d_weight.store_partial_sum(params.d_weight);
}

// With a = relu(RMSNorm(k)), the gradient of v is dS R a. The RMSNorm's backward pass needs the dot
// product of a and its gradient over all heads. One head's term is v . d_v + d_key_sum . a, so it
// is computed here.
template <int D>
__global__ void __launch_bounds__(NUM_WARPS* WARP_SIZE, 2) values_kernel(BackwardParams params) {
  for_each_tile<D, NUM_WARPS, 2>(params.gemm, [&](const WarpTile<D>& tile, Accumulator<D>& d_v) {
    const float* const sequence_scales = params.scales + get_sequence_start(params.gemm);
    const float scales[2] = {sequence_scales[tile.get_token(0)],
                             sequence_scales[tile.get_token(1)]};
    float dots[2] = {};
    tile.multiply_state_by_x(d_v, dots);
    tile.for_each_pair(tile.y, [&](int j, int half, float2 v) {
      dots[half] = add_dot(dots[half], v, d_v.get_pair(j, half));
      d_v.set_pair(j, half, d_v.get_pair(j, half) * scales[half]);
    });
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float dot = warp_reduce<4>(dots[half]) * scales[half];
      if (tile.lane % 4 == 0 && tile.is_valid(half)) {
        params.per_head_out[get_head_start(params.gemm) + tile.get_token(half)] = dot;
      }
    }
  });
}

// The gradient of a is R^T dS^T v + d_key_sum. It is backpropagated through the ReLU and RMSNorm.
template <int D>
__global__ void __launch_bounds__(NUM_WARPS* WARP_SIZE, 2) keys_kernel(BackwardParams params) {
  WeightGradient<D> d_weight;
  const float inverse_size = __fdividef(1.f, gridDim.x * D);
  for_each_tile<D, NUM_WARPS, 2>(params.gemm, [&](const WarpTile<D>& tile, Accumulator<D>& grad) {
    float scales[2];
    float k_projection[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int64_t token = get_sequence_start(params.gemm) + tile.get_token(half);
      scales[half] = params.scales[token];
      k_projection[half] = -params.dots[token] * inverse_size * scales[half] * scales[half];
    }
    tile.multiply_transposed_state_by_y(grad);
    tile.for_each_pair(tile.x, [&](int j, int half, float2 k) {
      const PairConstants constants = tile.get_constants(j);
      const float2 d_activation =
          rotate_pair_inverse(grad.get_pair(j, half), tile.load_cos_sin(j, half)) +
          constants.key_sum;
      const float2 d_weighted = relu_backward(k * constants.weight, d_activation * scales[half]);
      d_weight.add_term(j, d_weighted * k);
      grad.set_pair(j, half, d_weighted * constants.weight + k * k_projection[half]);
    });
  });
  d_weight.store_partial_sum(params.d_weight);
}

enum class Gradient { QUERIES, VALUES, KEYS };

KernelConfig<BackwardParams> get_config(Gradient gradient, int head_dim) {
  return dispatch_head_dim(head_dim, [&](auto constant) -> KernelConfig<BackwardParams> {
    constexpr int D = decltype(constant)::value;
    // Indexed by Gradient.
    void (*const kernels[])(BackwardParams) = {queries_kernel<D>, values_kernel<D>, keys_kernel<D>};
    return {kernels[int(gradient)], NUM_WARPS * WARP_SIZE,
            sizeof(GemmSharedStorage<D, NUM_WARPS, 2>)};
  });
}

void launch_backward(Gradient gradient, AttentionShape shape, SplitConfig split, void* stream,
                     const BackwardParams& params) {
  get_config(gradient, shape.head_dim).launch_grid(make_grid(shape, split), stream, params);
}

}  // namespace

void linear_queries_backward(const bf16* q, const bf16* d_out, const bf16* weight,
                             const float* rope_table, const int* segment_table, const float* states,
                             const float* history, bf16* d_q, float* factors, float* d_weight,
                             AttentionShape shape, SplitConfig split, int num_histories, float eps,
                             void* stream) {
  const StateGemmParams gemm = make_gemm_params(q, d_out, weight, rope_table, segment_table, states,
                                                history, d_q, shape, split, num_histories);
  launch_backward(Gradient::QUERIES, shape, split, stream,
                  {gemm, nullptr, nullptr, factors, d_weight, eps});
}

void linear_values_backward(const bf16* k, const bf16* v, const bf16* weight,
                            const float* rope_table, const int* segment_table,
                            const float* d_states, const float* scales, bf16* d_v, float* dots,
                            AttentionShape shape, SplitConfig split, void* stream) {
  const StateGemmParams gemm = make_gemm_params(k, v, weight, rope_table, segment_table, d_states,
                                                nullptr, d_v, shape, split);
  launch_backward(Gradient::VALUES, shape, split, stream,
                  {gemm, scales, nullptr, dots, nullptr, 0});
}

void linear_keys_backward(const bf16* k, const bf16* v, const bf16* weight, const float* rope_table,
                          const int* segment_table, const float* d_states, const float* scales,
                          const float* dots, bf16* d_k, float* d_weight, AttentionShape shape,
                          SplitConfig split, void* stream) {
  const StateGemmParams gemm = make_gemm_params(k, v, weight, rope_table, segment_table, d_states,
                                                nullptr, d_k, shape, split);
  launch_backward(Gradient::KEYS, shape, split, stream, {gemm, scales, dots, nullptr, d_weight, 0});
}

int get_linear_queries_backward_occupancy(int head_dim) {
  return get_config(Gradient::QUERIES, head_dim).get_occupancy();
}

int get_linear_values_backward_occupancy(int head_dim) {
  return get_config(Gradient::VALUES, head_dim).get_occupancy();
}

int get_linear_keys_backward_occupancy(int head_dim) {
  return get_config(Gradient::KEYS, head_dim).get_occupancy();
}

}  // namespace optica
