// All inline PTX and CUDA runtime calls. The CUDA emulator in tests/ replaces only this header.
#pragma once
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>

#define DEVICE __device__ __forceinline__

namespace optica {

DEVICE char* get_shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

DEVICE uint32_t get_shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a 16-byte copy to shared memory. If `valid` is false it writes zeros and reads nothing.
DEVICE void copy_async(void* shared, const void* global, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(get_shared_address(shared)), "l"(global), "r"(valid ? 16 : 0)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of the groups that this thread has committed are incomplete.
template <int PENDING>
DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads four 8x8 matrices of bf16. Lane l passes the address of row l % 8 of matrix l / 8.
DEVICE void load_matrices(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(get_shared_address(row))
               : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(get_shared_address(row))
               : "memory");
}

// c (16x8, fp32) += a (16x16, bf16) b (16x8, bf16), on tensor cores.
DEVICE void mma_m16n8k16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Packs two bf16 into a word, with x in the low half. Each is rounded to nearest even.
DEVICE uint32_t pack_bf16(float2 pair) {
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pair.y), "f"(pair.x));
  return word;
}

// Packs two e4m3 into the low half of a word. Rounds to nearest even, saturates and preserves NaN.
DEVICE uint32_t pack_fp8(float2 pair) {
  return __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
}

// Propagates NaN as torch.relu does. fmaxf would not.
DEVICE float relu(float x) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  return x;
}

// One instruction, with a relative error of 2^-11.
DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears the error, which the next launch would otherwise report
  throw std::runtime_error(cudaGetErrorString(status));
}

// More than 48 KiB of dynamic shared memory needs an opt-in, without which the occupancy is 0.
template <class Params>
void allow_shared_memory(void (*kernel)(Params), int shared_bytes) {
  if (shared_bytes > 48 * 1024) {
    check_cuda(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  }
}

template <class Params>
int query_occupancy(void (*kernel)(Params), int num_threads, int shared_bytes) {
  allow_shared_memory(kernel, shared_bytes);
  int num_blocks = 0;
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&num_blocks, kernel, num_threads,
                                                           shared_bytes));
  return num_blocks;
}

template <class Params>
void launch_kernel(void (*kernel)(Params), dim3 grid, int num_threads, int shared_bytes,
                   void* stream, const Params& params) {
  allow_shared_memory(kernel, shared_bytes);
  kernel<<<grid, num_threads, shared_bytes, static_cast<cudaStream_t>(stream)>>>(params);
  check_cuda(cudaGetLastError());
}

}  // namespace optica
