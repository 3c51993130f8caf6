// Replaces csrc/ptx.cuh, so that a C++ compiler builds the unmodified kernel sources for the CPU.
// It also rejects accesses and launches that a GPU would, and any bank conflict in an ldmatrix.
#pragma once
#include <cmath>

#include "scheduler.h"

#define DEVICE inline
#define __device__
#define __global__
#define __host__
#define __launch_bounds__(...)

// With CUDA's alignments, so that UndefinedBehaviorSanitizer detects a misaligned access.
struct alignas(8) float2 {
  float x, y;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

using std::min;

inline float __uint_as_float(uint32_t bits) { return cuda_emulator::bits_to_float(bits); }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline float2 __ldg(const float2* source) { return *source; }

inline void __syncthreads() {
  cuda_emulator::suspend_thread(cuda_emulator::ThreadState::AT_BARRIER);
}

inline void __syncwarp() { cuda_emulator::join_collective([](void* const*) {}, nullptr); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  struct ShuffleOperands {
    T in, out;
    int mask;
  } shuffle{value, 0, mask};
  auto exchange_values = [](void* const* operands) {
    for (int lane = 0; lane < cuda_emulator::NUM_LANES; lane++) {
      ShuffleOperands& receiver = *static_cast<ShuffleOperands*>(operands[lane]);
      receiver.out = static_cast<ShuffleOperands*>(operands[lane ^ receiver.mask])->in;
    }
  };
  cuda_emulator::join_collective(exchange_values, &shuffle);
  return shuffle.out;
}

namespace cuda_emulator {

// Checks that `pointer` is the address of an aligned 16-byte vector in shared memory.
inline bool check_shared_vector(const void* pointer) {
  const size_t offset = static_cast<const char*>(pointer) - shared_begin;
  return check_condition(offset % 16 == 0, "a shared memory address is misaligned") &&
         check_condition(offset < shared_bytes && offset + 16 <= shared_bytes,
                         "a shared memory address is out of bounds");
}

template <bool TRANSPOSED>
void run_checked_ldmatrix(void* const* operands) {
  LdmatrixOperands* lanes[NUM_LANES];
  unsigned bank_masks[4] = {};  // for each matrix, the groups of four banks that hold its rows
  for (int lane = 0; lane < NUM_LANES; lane++) {
    lanes[lane] = static_cast<LdmatrixOperands*>(operands[lane]);
    if (!check_shared_vector(lanes[lane]->row)) return;
    bank_masks[lane / 8] |= 1 << (reinterpret_cast<uintptr_t>(lanes[lane]->row) / 16 % 8);
  }
  for (unsigned mask : bank_masks) check_condition(mask == 0xff, "an ldmatrix has a bank conflict");
  emulate_ldmatrix(lanes, TRANSPOSED);
}

}  // namespace cuda_emulator

namespace optica {

inline char* get_shared_memory() { return cuda_emulator::shared_begin; }

// The destination holds NaN until the wait, which exposes a read that races with the copy.
inline void copy_async(void* shared, const void* global, bool valid) {
  if (!cuda_emulator::check_shared_vector(shared)) return;
  cuda_emulator::check_condition(reinterpret_cast<uintptr_t>(global) % 16 == 0,
                                 "the source of a cp.async is misaligned");
  std::memset(shared, 0xff, 16);
  cuda_emulator::Thread& thread = cuda_emulator::get_current_thread();
  thread.copies.push_back({shared, valid ? global : nullptr, thread.num_committed_groups});
}

inline void commit_copies() { cuda_emulator::get_current_thread().num_committed_groups++; }

template <int PENDING>
void wait_copies() {
  static const char zeros[16] = {};
  cuda_emulator::Thread& thread = cuda_emulator::get_current_thread();
  while (!thread.copies.empty()) {
    const cuda_emulator::PendingCopy& copy = thread.copies.front();
    if (copy.group >= thread.num_committed_groups - PENDING) return;
    std::memcpy(copy.destination, copy.source ? copy.source : zeros, 16);
    thread.copies.pop_front();
  }
}

inline void load_matrices(uint32_t (&words)[4], const void* row) {
  cuda_emulator::LdmatrixOperands operands{words, static_cast<const uint16_t*>(row)};
  cuda_emulator::join_collective(cuda_emulator::run_checked_ldmatrix<false>, &operands);
}

inline void load_matrices_transposed(uint32_t (&words)[4], const void* row) {
  cuda_emulator::LdmatrixOperands operands{words, static_cast<const uint16_t*>(row)};
  cuda_emulator::join_collective(cuda_emulator::run_checked_ldmatrix<true>, &operands);
}

inline void mma_m16n8k16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  cuda_emulator::MmaOperands operands{c, a, {b0, b1}};
  auto run_mma = [](void* const* lanes) {
    cuda_emulator::emulate_mma(reinterpret_cast<cuda_emulator::MmaOperands* const*>(lanes));
  };
  cuda_emulator::join_collective(run_mma, &operands);
}

// Returns the bits of `value`, rounded to nearest even so that the low `num_dropped` are zero.
inline uint32_t round_mantissa(float value, int num_dropped) {
  if (std::isnan(value)) return 0x7fff0000;
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  const uint32_t rounding_bias = (1 << (num_dropped - 1)) - 1 + (bits >> num_dropped & 1);
  return (bits + rounding_bias) >> num_dropped << num_dropped;
}

inline uint32_t pack_bf16(float2 pair) {
  return round_mantissa(pair.x, 16) >> 16 | round_mantissa(pair.y, 16);
}

inline uint32_t pack_fp8(float2 pair) {
  auto encode_e4m3 = [](float value) -> uint32_t {
    if (std::isnan(value)) return 0x7f;
    const float magnitude = std::min(std::fabs(value), 448.f);
    const int exponent = magnitude < 0x1p-6f ? -6 : std::ilogb(magnitude);
    // In units of 1/8, so at least 8 for a normal number.
    const int significand = std::nearbyint(std::ldexp(magnitude, 3 - exponent));
    return std::signbit(value) << 7 | ((exponent + 6) * 8 + significand);
  };
  return encode_e4m3(pair.x) | encode_e4m3(pair.y) << 8;
}

inline float relu(float x) { return x < 0 ? 0 : x; }

// Only as accurate as tanh.approx: a relative error of up to 2^-11.
inline float fast_tanh(float x) {
  return cuda_emulator::bits_to_float(round_mantissa(std::tanh(x), 13));
}

// Applies the limits of an sm_89 SM, except for registers, which only nvcc's output determines.
template <class Params>
int query_occupancy(void (*)(Params), int num_threads, int shared_bytes) {
  constexpr int MAX_BLOCKS = 24;
  constexpr int MAX_THREADS = 1536;
  constexpr int RESERVED_BYTES_PER_BLOCK = 1024;
  constexpr int SM_SHARED_BYTES = cuda_emulator::MAX_SHARED_BYTES + RESERVED_BYTES_PER_BLOCK;
  return std::min({MAX_BLOCKS, MAX_THREADS / num_threads,
                   SM_SHARED_BYTES / (shared_bytes + RESERVED_BYTES_PER_BLOCK)});
}

template <class Params>
void launch_kernel(void (*kernel)(Params), dim3 grid, int num_threads, int shared_bytes, void*,
                   const Params& params) {
  cuda_emulator::run_grid(grid, num_threads, shared_bytes, [&] { kernel(params); });
}

}  // namespace optica
