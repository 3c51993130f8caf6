// Per-token reductions, for the kernels that see only some of a token's channels: RMSNorm scales
// and FP8 quantization. Both are memory-bound.
#include "fp8.cuh"

namespace optica {
namespace {

struct RmsScalesParams {
  const bf16* x;
  float* scales;
  int num_tokens, hidden_size, token_stride;
  float eps;
  const float *row_scales, *column_scales, *v_row_scales;  // only with SCALED
};

constexpr int NUM_WARPS = 8;

DEVICE float compute_inverse_rms(float square_sum, int hidden_size, float eps) {
  return rsqrtf(__fdividef(square_sum, hidden_size) + eps);
}

// One warp processes one token.
template <bool SCALED>
__global__ void __launch_bounds__(NUM_WARPS* WARP_SIZE) rms_scales_kernel(RmsScalesParams params) {
  const int lane = threadIdx.x % WARP_SIZE;
  const int64_t token = blockIdx.x * NUM_WARPS + threadIdx.x / WARP_SIZE;
  if (token >= params.num_tokens) return;
  const float row_scale = SCALED ? params.row_scales[token] : 1.f;
  float square_sum = 0;
#pragma unroll 4
  for (int channel = lane * VECTOR_SIZE; channel < params.hidden_size;
       channel += WARP_SIZE * VECTOR_SIZE) {
    Vector x = load_vector(params.x + token * params.token_stride + channel);
    if constexpr (SCALED) x = x * load_vector(params.column_scales + channel);
    square_sum += x.sum_squares();
  }
  square_sum = warp_reduce(square_sum) * row_scale * row_scale;
  if (lane != 0) return;
  const float scale = row_scale * compute_inverse_rms(square_sum, params.hidden_size, params.eps);
  if constexpr (SCALED) {
    reinterpret_cast<float2*>(params.scales)[token] = {scale * params.v_row_scales[token], scale};
  } else {
    params.scales[token] = scale;
  }
}

template <bool SCALED>
void launch_rms_scales(const RmsScalesParams& params, void* stream) {
  launch_kernel(rms_scales_kernel<SCALED>, dim3(ceil_div(params.num_tokens, NUM_WARPS)),
                NUM_WARPS * WARP_SIZE, 0, stream, params);
}

struct PartialSumParams {
  const float* square_sums;
  float* scales;
  int num_tokens, num_partial_sums, hidden_size;
  float eps;
};

// One thread processes one token.
__global__ void __launch_bounds__(NUM_WARPS* WARP_SIZE)
    partial_sums_kernel(PartialSumParams params) {
  const int token = blockIdx.x * blockDim.x + threadIdx.x;
  if (token >= params.num_tokens) return;
  float square_sum = 0;
  for (int64_t i = 0; i < params.num_partial_sums; i++) {
    square_sum += params.square_sums[i * params.num_tokens + token];
  }
  params.scales[token] = compute_inverse_rms(square_sum, params.hidden_size, params.eps);
}

struct QuantizeParams {
  const bf16* x;
  fp8* values;
  float* scales;
  int hidden_size;
};

// One block processes one token. Each thread has two vectors, which make one 16-byte FP8 store.
__global__ void __launch_bounds__(MAX_TOKEN_THREADS) quantize_kernel(QuantizeParams params) {
  const int channel = threadIdx.x * 2 * VECTOR_SIZE;
  const int64_t offset = int64_t{blockIdx.x} * params.hidden_size + channel;
  Vector low = {};
  Vector high = {};
  if (channel < params.hidden_size) {
    low = load_vector(params.x + offset);
    high = load_vector(params.x + offset + VECTOR_SIZE);
  }
  float amax[1] = {fmaxf(compute_amax(low), compute_amax(high))};
  block_reduce(amax, reinterpret_cast<float*>(get_shared_memory()), MaxOp{});
  if (channel == 0) params.scales[blockIdx.x] = compute_scale(amax[0]);
  if (channel < params.hidden_size) {
    store_words(params.values + offset, quantize_vector(low, amax[0]),
                quantize_vector(high, amax[0]));
  }
}

}  // namespace

void rms_scales(const bf16* x, float* scales, int num_tokens, int hidden_size, int token_stride,
                float eps, void* stream) {
  launch_rms_scales<false>({x, scales, num_tokens, hidden_size, token_stride, eps}, stream);
}

void rms_scales_from_sums(const float* square_sums, float* scales, int num_tokens,
                          int num_partial_sums, int hidden_size, float eps, void* stream) {
  constexpr int NUM_THREADS = NUM_WARPS * WARP_SIZE;
  const PartialSumParams params{square_sums, scales, num_tokens, num_partial_sums, hidden_size,
                                eps};
  launch_kernel(partial_sums_kernel, dim3(ceil_div(num_tokens, NUM_THREADS)), NUM_THREADS, 0,
                stream, params);
}

void rms_scales_scaled(const bf16* k, const float* k_row_scales, const float* k_column_scales,
                       const float* v_row_scales, float* scales, int num_tokens, int hidden_size,
                       int token_stride, float eps, void* stream) {
  const RmsScalesParams params{k, scales, num_tokens, hidden_size, token_stride, eps,
                               k_row_scales, k_column_scales, v_row_scales};
  launch_rms_scales<true>(params, stream);
}

void quantize(const bf16* x, fp8* values, float* scales, int num_tokens, int hidden_size,
              void* stream) {
  launch_kernel(quantize_kernel, dim3(num_tokens), get_threads_per_token(hidden_size / 2),
                MAX_TOKEN_WARPS * sizeof(float), stream,
                QuantizeParams{x, values, scales, hidden_size});
}

}  // namespace optica
