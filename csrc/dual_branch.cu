// The fused step between two layers: gate, residual add, latent fusion, LayerNorm and modulation.
//
// Forward and backward are memory-bound: each tensor is read once and written once. A block that
// processes tokens of a conditioned slot first processes the same tokens of the free slot that is
// fused into it, and keeps them in registers. It has complete tokens, so it can also quantize the
// next layer's input to FP8.
#include "fp8.cuh"

namespace optica {
namespace {

// A strided (batch x slots, hidden_size) fp32 tensor.
struct SlotTensor {
  const float* data;
  int64_t stride;

  DEVICE Vector load_slot(int64_t slot, int channel) const {
    return load_vector(data + slot * stride + channel);
  }
};

struct ForwardParams {
  const bf16 *x, *update;
  SlotTensor gate, shift, scale;
  bf16* x_out;
  void* u_out;
  float* u_scales;
  int num_slots, tokens_per_slot, hidden_size, fusion_target, fusion_length;
  float eps;
};

constexpr int TOKENS_PER_BLOCK = 2;  // doubles the loads in flight, and halves the barriers
constexpr int SCRATCH_SIZE = 2 * MAX_TOKEN_WARPS;  // floats, for one reduction of two values
constexpr int REDUCTIONS_PER_SLOT = 3;

// The variance takes a second pass, because E[x^2] - E[x]^2 cancels when the mean is large.
DEVICE void normalize_and_modulate(const ForwardParams& params, int64_t slot,
                                   Vector (&u)[TOKENS_PER_BLOCK], float* scratch) {
  const int channel = threadIdx.x * VECTOR_SIZE;
  const bool is_active = channel < params.hidden_size;
  const float inverse_size = __fdividef(1.f, params.hidden_size);
  float sums[TOKENS_PER_BLOCK] = {};
  float square_sums[TOKENS_PER_BLOCK] = {};
#pragma unroll
  for (int t = 0; t < TOKENS_PER_BLOCK; t++) {
    for (float value : u[t].values) sums[t] += value;
  }
  block_reduce(sums, scratch);
#pragma unroll
  for (int t = 0; t < TOKENS_PER_BLOCK; t++) {
    for (float& value : u[t].values) value -= is_active ? sums[t] * inverse_size : 0.f;
    square_sums[t] = u[t].sum_squares();
  }
  block_reduce(square_sums, scratch + SCRATCH_SIZE);
  if (!is_active) return;

  const Vector shift = params.shift.load_slot(slot, channel);
  const Vector scale = params.scale.load_slot(slot, channel);
#pragma unroll
  for (int t = 0; t < TOKENS_PER_BLOCK; t++) {
    const float rstd = rsqrtf(square_sums[t] * inverse_size + params.eps);
#pragma unroll
    for (int c = 0; c < VECTOR_SIZE; c++) u[t][c] = u[t][c] * rstd * (1 + scale[c]) + shift[c];
  }
}

// Adjacent threads exchange values, so that each stores 16 channels of one of the two tokens.
DEVICE void store_fp8(const ForwardParams& params, int64_t slot,
                      const Vector (&u)[TOKENS_PER_BLOCK], float* scratch) {
  float amax[TOKENS_PER_BLOCK] = {compute_amax(u[0]), compute_amax(u[1])};
  block_reduce(amax, scratch, MaxOp{});
  const bool is_odd = threadIdx.x % 2;
  const uint2 first = quantize_vector(u[0], amax[0]);
  const uint2 second = quantize_vector(u[1], amax[1]);
  const uint2 sent = is_odd ? first : second;
  const uint2 received = {__shfl_xor_sync(ALL_LANES, sent.x, 1),
                          __shfl_xor_sync(ALL_LANES, sent.y, 1)};

  const int token = blockIdx.x * TOKENS_PER_BLOCK + is_odd;
  const int channel = threadIdx.x / 2 * 2 * VECTOR_SIZE;
  if (token >= params.tokens_per_slot || channel >= params.hidden_size) return;
  const int64_t index = slot * params.tokens_per_slot + token;
  store_words(static_cast<fp8*>(params.u_out) + index * params.hidden_size + channel,
              is_odd ? received : first, is_odd ? second : received);
  if (channel == 0) params.u_scales[index] = compute_scale(is_odd ? amax[1] : amax[0]);
}

// Processes the block's tokens of one slot. `residual` is added to them, and is set to their new
// value.
template <bool FP8>
DEVICE void process_slot(const ForwardParams& params, int slot_in_entry,
                         Vector (&residual)[TOKENS_PER_BLOCK], float* scratch) {
  const int channel = threadIdx.x * VECTOR_SIZE;
  const int first_token = blockIdx.x * TOKENS_PER_BLOCK;
  const int64_t slot = int64_t{blockIdx.z} * params.num_slots + slot_in_entry;
  const int64_t offset =
      (slot * params.tokens_per_slot + first_token) * params.hidden_size + channel;
  auto is_valid = [&](int t) {
    return channel < params.hidden_size && first_token + t < params.tokens_per_slot;
  };

  uint4 x[TOKENS_PER_BLOCK] = {};
  uint4 update[TOKENS_PER_BLOCK] = {};
#pragma unroll
  for (int t = 0; t < TOKENS_PER_BLOCK; t++) {
    if (is_valid(t)) x[t] = load_words(params.x + offset + t * params.hidden_size);
    if (is_valid(t) && params.update) {
      update[t] = load_words(params.update + offset + t * params.hidden_size);
    }
  }

  if (params.update && is_valid(0)) {
    const Vector gate =
        params.gate.data ? params.gate.load_slot(slot, channel) : Vector{{1, 1, 1, 1, 1, 1, 1, 1}};
#pragma unroll
    for (int t = 0; t < TOKENS_PER_BLOCK; t++) {
      const Vector x_values = unpack_bf16(x[t]);
      const Vector update_values = unpack_bf16(update[t]);
#pragma unroll
      for (int c = 0; c < VECTOR_SIZE; c++) {
        residual[t][c] += x_values[c] + gate[c] * update_values[c];
      }
      x[t] = pack_bf16(residual[t]);
      if (is_valid(t)) store_words(params.x_out + offset + t * params.hidden_size, x[t]);
    }
  }
  if (!FP8 && !params.shift.data) return;

  Vector u[TOKENS_PER_BLOCK] = {unpack_bf16(x[0]), unpack_bf16(x[1])};
  if (params.shift.data) normalize_and_modulate(params, slot, u, scratch);
  if constexpr (FP8) {
    store_fp8(params, slot, u, scratch + 2 * SCRATCH_SIZE);
  } else {
#pragma unroll
    for (int t = 0; t < TOKENS_PER_BLOCK; t++) {
      if (is_valid(t)) {
        store_words(static_cast<bf16*>(params.u_out) + offset + t * params.hidden_size,
                    pack_bf16(u[t]));
      }
    }
  }
}

// The grid's y dimension covers all slots except the fused free slots, which come last.
template <bool FP8>
__global__ void __launch_bounds__(MAX_TOKEN_THREADS, 2) dual_branch_kernel(ForwardParams params) {
  const int slot = blockIdx.y;
  const int fusion_index = slot - params.fusion_target;
  float* const scratch = reinterpret_cast<float*>(get_shared_memory());
  Vector residual[TOKENS_PER_BLOCK] = {};
  if (0 <= fusion_index && fusion_index < params.fusion_length) {
    process_slot<FP8>(params, gridDim.y + fusion_index, residual,
                      scratch + REDUCTIONS_PER_SLOT * SCRATCH_SIZE);
  }
  process_slot<FP8>(params, slot, residual, scratch);
}

struct BackwardParams {
  const bf16 *x_out, *update, *d_x_out, *d_u;
  SlotTensor gate, scale;
  bf16 *d_x, *d_update;
  float* d_modulation;
  int tokens_per_slot, hidden_size;
  float eps;
};

// A block processes every gridDim.x-th token of a slot, and prefetches the next token. The
// LayerNorm statistics are recomputed from x_out. No block has 640 threads: that launch bound
// limits a thread to 96 registers, the maximum at which two blocks of 9 warps fit on an SM.
__global__ void __launch_bounds__(640) backward_kernel(BackwardParams params) {
  const int channel = threadIdx.x * VECTOR_SIZE;
  const bool is_active = channel < params.hidden_size;
  const int64_t slot = blockIdx.z * gridDim.y + blockIdx.y;
  auto get_offset = [&](int token) {
    return (slot * params.tokens_per_slot + token) * params.hidden_size + channel;
  };
  struct {
    uint4 x, update, d_x, d_u;
  } next = {};
  auto prefetch_token = [&](int token) {
    if (!is_active || token >= params.tokens_per_slot) return;
    if (params.d_x_out) next.d_x = load_words(params.d_x_out + get_offset(token));
    if (params.gate.data) next.update = load_words(params.update + get_offset(token));
    if (params.scale.data) next.x = load_words(params.x_out + get_offset(token));
    if (params.scale.data) next.d_u = load_words(params.d_u + get_offset(token));
  };
  float* const scratch = reinterpret_cast<float*>(get_shared_memory());
  const float inverse_size = __fdividef(1.f, params.hidden_size);
  Vector d_gate = {};
  Vector d_shift = {};
  Vector d_scale = {};

  prefetch_token(blockIdx.x);
  for (int token = blockIdx.x; token < params.tokens_per_slot; token += gridDim.x) {
    const auto current = next;
    prefetch_token(token + gridDim.x);
    Vector grad = unpack_bf16(current.d_x);

    if (params.scale.data) {
      const Vector d_u = unpack_bf16(current.d_u);
      Vector x = unpack_bf16(current.x);
      // Starts as the modulation scale.
      Vector d_normalized = is_active ? params.scale.load_slot(slot, channel) : Vector{};
      float sums[2] = {};
      float moments[2] = {};
#pragma unroll
      for (int c = 0; c < VECTOR_SIZE; c++) {
        d_normalized[c] = d_u[c] * (1 + d_normalized[c]);
        sums[0] += x[c];
        sums[1] += d_normalized[c];
      }
      block_reduce(sums, scratch);
#pragma unroll
      for (int c = 0; c < VECTOR_SIZE; c++) {
        x[c] -= is_active ? sums[0] * inverse_size : 0.f;
        moments[0] += x[c] * x[c];
        moments[1] += x[c] * d_normalized[c];
      }
      block_reduce(moments, scratch + SCRATCH_SIZE);
      const float rstd = rsqrtf(moments[0] * inverse_size + params.eps);
      const float x_projection = moments[1] * inverse_size * rstd * rstd;
#pragma unroll
      for (int c = 0; c < VECTOR_SIZE; c++) {
        d_shift[c] += d_u[c];
        d_scale[c] += d_u[c] * x[c] * rstd;
        grad[c] += (d_normalized[c] - sums[1] * inverse_size - x[c] * x_projection) * rstd;
      }
      if (is_active) store_words(params.d_x + get_offset(token), pack_bf16(grad));
    }

    if (params.gate.data && is_active) {
      const Vector gate = params.gate.load_slot(slot, channel);
      const Vector update = unpack_bf16(current.update);
#pragma unroll
      for (int c = 0; c < VECTOR_SIZE; c++) {
        d_gate[c] += grad[c] * update[c];
        grad[c] *= gate[c];
      }
      store_words(params.d_update + get_offset(token), pack_bf16(grad));
    }
  }

  if (!is_active) return;
  float* const out =
      params.d_modulation + (slot * gridDim.x + blockIdx.x) * 3 * params.hidden_size + channel;
  store_vector(out, d_gate);
  store_vector(out + params.hidden_size, d_shift);
  store_vector(out + 2 * params.hidden_size, d_scale);
}

KernelConfig<BackwardParams> get_backward_config(int hidden_size) {
  return {backward_kernel, get_threads_per_token(hidden_size), 2 * SCRATCH_SIZE * sizeof(float)};
}

}  // namespace

void dual_branch_step(const bf16* x, const bf16* update, const float* gate, int64_t gate_stride,
                      const float* shift, int64_t shift_stride, const float* scale,
                      int64_t scale_stride, bf16* x_out, void* u_out, float* u_scales,
                      int batch_size, int num_slots, int tokens_per_slot, int hidden_size,
                      int fusion_target, int fusion_length, float eps, void* stream) {
  const dim3 grid(ceil_div(tokens_per_slot, TOKENS_PER_BLOCK), num_slots - fusion_length,
                  batch_size);
  const int shared_bytes = 2 * REDUCTIONS_PER_SLOT * SCRATCH_SIZE * sizeof(float);
  const ForwardParams params{x, update, {gate, gate_stride}, {shift, shift_stride},
                             {scale, scale_stride}, x_out, u_out, u_scales, num_slots,
                             tokens_per_slot, hidden_size, fusion_target, fusion_length, eps};
  launch_kernel(u_scales ? dual_branch_kernel<true> : dual_branch_kernel<false>, grid,
                get_threads_per_token(hidden_size), shared_bytes, stream, params);
}

void dual_branch_backward(const bf16* x_out, const bf16* update, const bf16* d_x_out,
                          const bf16* d_u, const float* gate, int64_t gate_stride,
                          const float* scale, int64_t scale_stride, bf16* d_x, bf16* d_update,
                          float* d_modulation, int batch_size, int num_slots, int tokens_per_slot,
                          int hidden_size, int num_splits, float eps, void* stream) {
  const dim3 grid(num_splits, num_slots, batch_size);
  const BackwardParams params{x_out, update, d_x_out, d_u, {gate, gate_stride},
                              {scale, scale_stride}, d_x, d_update, d_modulation, tokens_per_slot,
                              hidden_size, eps};
  get_backward_config(hidden_size).launch_grid(grid, stream, params);
}

int get_dual_branch_backward_occupancy(int hidden_size) {
  return get_backward_config(hidden_size).get_occupancy();
}

}  // namespace optica
