// Vectorized bf16 loads and stores, and reductions over a warp or a block.
#pragma once
#include <ptx.cuh>

#include "api.h"

namespace optica {

constexpr int WARP_SIZE = 32;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr int VECTOR_SIZE = 8;  // bf16 elements in one 16-byte access
constexpr int PAIRS_PER_VECTOR = VECTOR_SIZE / 2;

template <class T>
__host__ __device__ constexpr T ceil_div(T a, int b) {
  return (a + b - 1) / b;
}

// A kernel with its block's resources, so that its launch and its occupancy query cannot disagree.
template <class Params>
struct KernelConfig {
  void (*kernel)(Params);
  int num_threads;
  size_t shared_bytes;

  int get_occupancy() const { return query_occupancy(kernel, num_threads, shared_bytes); }

  void launch_grid(dim3 grid, void* stream, const Params& params) const {
    launch_kernel(kernel, grid, num_threads, shared_bytes, stream, params);
  }
};

DEVICE float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
DEVICE float2 operator*(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }
DEVICE float2 operator*(float2 a, float b) { return {a.x * b, a.y * b}; }
DEVICE float add_dot(float sum, float2 a, float2 b) { return sum + a.x * b.x + a.y * b.y; }

DEVICE float2 unpack_bf16(uint32_t word) {
  return {__uint_as_float(word << 16), __uint_as_float(word & 0xffff0000)};
}

// Eight consecutive channels, in fp32.
struct Vector {
  float values[VECTOR_SIZE];

  DEVICE float& operator[](int i) { return values[i]; }
  DEVICE float operator[](int i) const { return values[i]; }
  DEVICE float2 get_pair(int i) const { return {values[2 * i], values[2 * i + 1]}; }

  DEVICE void set_pair(int i, float2 pair) {
    values[2 * i] = pair.x;
    values[2 * i + 1] = pair.y;
  }

  DEVICE float sum_squares() const {
    float sum = 0;
    for (float value : values) sum += value * value;
    return sum;
  }
};

DEVICE Vector operator*(Vector a, const Vector& b) {
#pragma unroll
  for (int c = 0; c < VECTOR_SIZE; c++) a[c] *= b[c];
  return a;
}

DEVICE Vector operator*(Vector a, float b) {
  for (float& value : a.values) value *= b;
  return a;
}

DEVICE Vector unpack_bf16(uint4 words) {
  const float2 a = unpack_bf16(words.x);
  const float2 b = unpack_bf16(words.y);
  const float2 c = unpack_bf16(words.z);
  const float2 d = unpack_bf16(words.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

DEVICE uint4 pack_bf16(const Vector& vector) {
  return {pack_bf16(vector.get_pair(0)), pack_bf16(vector.get_pair(1)),
          pack_bf16(vector.get_pair(2)), pack_bf16(vector.get_pair(3))};
}

DEVICE uint4 load_words(const bf16* source) { return *reinterpret_cast<const uint4*>(source); }

DEVICE void store_words(bf16* destination, uint4 words) {
  *reinterpret_cast<uint4*>(destination) = words;
}

DEVICE Vector load_vector(const bf16* source) { return unpack_bf16(load_words(source)); }

DEVICE Vector load_vector(const float* source) {
  const float4 low = reinterpret_cast<const float4*>(source)[0];
  const float4 high = reinterpret_cast<const float4*>(source)[1];
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

DEVICE void store_vector(float* destination, const Vector& vector) {
  reinterpret_cast<float4*>(destination)[0] = {vector[0], vector[1], vector[2], vector[3]};
  reinterpret_cast<float4*>(destination)[1] = {vector[4], vector[5], vector[6], vector[7]};
}

struct SumOp {
  DEVICE float operator()(float a, float b) const { return a + b; }
};

// Reduces each group of NUM_LANES lanes that are STRIDE apart. Every lane receives the result.
template <int NUM_LANES = WARP_SIZE, int STRIDE = 1, class ReduceOp = SumOp>
DEVICE float warp_reduce(float x, ReduceOp reduce_op = {}) {
#pragma unroll
  for (int step = NUM_LANES / 2; step > 0; step /= 2) {
    x = reduce_op(x, __shfl_xor_sync(ALL_LANES, x, step * STRIDE));
  }
  return x;
}

// In a kernel whose blocks process complete tokens, each thread has one vector of the channels.
constexpr int MAX_TOKEN_THREADS = 512;
constexpr int MAX_TOKEN_WARPS = MAX_TOKEN_THREADS / WARP_SIZE;

inline int get_threads_per_token(int hidden_size) {
  return ceil_div(hidden_size, VECTOR_SIZE * WARP_SIZE) * WARP_SIZE;
}

// Reduces each of N values over the block, with 0 as the identity element. `scratch` has room for
// N x MAX_TOKEN_WARPS floats, and must not be written again before the next barrier.
template <int N, class ReduceOp = SumOp>
DEVICE void block_reduce(float (&values)[N], float* scratch, ReduceOp reduce_op = {}) {
  const int warp = threadIdx.x / WARP_SIZE;
  const int lane = threadIdx.x % WARP_SIZE;
  const int num_warps = blockDim.x / WARP_SIZE;
#pragma unroll
  for (int i = 0; i < N; i++) {
    const float partial = warp_reduce(values[i], reduce_op);
    if (lane == 0) scratch[i * MAX_TOKEN_WARPS + warp] = partial;
  }
  __syncthreads();
  const int source_warp = lane % MAX_TOKEN_WARPS;
#pragma unroll
  for (int i = 0; i < N; i++) {
    const float partial =
        source_warp < num_warps ? scratch[i * MAX_TOKEN_WARPS + source_warp] : 0.f;
    values[i] = warp_reduce<MAX_TOKEN_WARPS>(partial, reduce_op);
  }
}

}  // namespace optica
