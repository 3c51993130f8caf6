// Runs a grid on the CPU, one block at a time, in the order that best exposes races: a lane runs
// uninterrupted until its warp's next collective, and a warp until the block's next barrier.
// With OPTICA_EMULATOR_REVERSED set, blocks, warps and lanes run in descending order.
#pragma once
#include <algorithm>
#include <cstdio>
#include <deque>
#include <functional>
#include <stdexcept>
#include <string>

#include "fiber.h"
#include "fragments.h"

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace cuda_emulator {

// The smallest per-block limit of the supported GPUs, which is sm_89's.
constexpr size_t MAX_SHARED_BYTES = 99 * 1024;

enum class ThreadState { READY, AT_COLLECTIVE, AT_BARRIER, DONE };

using Collective = void (*)(void* const* operands);

struct PendingCopy {
  void* destination;
  const void* source;  // null for a zero fill
  int group;
};

struct Thread {
  Fiber fiber;
  ThreadState state;
  Collective collective;
  void* operand;
  std::deque<PendingCopy> copies;
  int num_committed_groups;
};

inline std::deque<Thread> threads;
inline std::function<void()> kernel_body;
inline char* shared_begin;
inline size_t shared_bytes;
inline std::string first_error;

inline Thread& get_current_thread() { return threads[threadIdx.x]; }

inline void suspend_thread(ThreadState state) {
  Thread& thread = get_current_thread();
  thread.state = state;
  thread.fiber.suspend();
}

// An exception cannot cross stacks, so an error is recorded here and thrown when the block ends.
inline bool check_condition(bool condition, const char* message) {
  if (!condition && first_error.empty()) first_error = message;
  return condition;
}

// Every lane provides its operand, and `collective` then runs once for the warp.
inline void join_collective(Collective collective, void* operand) {
  Thread& thread = get_current_thread();
  thread.collective = collective;
  thread.operand = operand;
  suspend_thread(ThreadState::AT_COLLECTIVE);
}

inline void thread_main() {
  get_current_thread().fiber.finish_switch();
  kernel_body();
  suspend_thread(ThreadState::DONE);
}

inline void run_warp_to_barrier(int warp, bool reversed) {
  Thread* lanes[NUM_LANES];
  for (int lane = 0; lane < NUM_LANES; lane++) lanes[lane] = &threads[warp * NUM_LANES + lane];
  while (true) {
    for (int i = 0; i < NUM_LANES; i++) {
      const int lane = reversed ? NUM_LANES - 1 - i : i;
      threadIdx.x = warp * NUM_LANES + lane;
      if (lanes[lane]->state == ThreadState::READY) lanes[lane]->fiber.resume();
    }
    void* operands[NUM_LANES];
    int num_waiting = 0;
    int num_matching = 0;
    for (int lane = 0; lane < NUM_LANES; lane++) {
      if (lanes[lane]->state == ThreadState::AT_COLLECTIVE) num_waiting++;
      if (lanes[lane]->collective == lanes[0]->collective) num_matching++;
      operands[lane] = lanes[lane]->operand;
    }
    if (num_waiting == 0) return;
    const bool is_converged = num_waiting == NUM_LANES && num_matching == NUM_LANES;
    if (!check_condition(is_converged, "a warp diverged at a collective")) return;
    lanes[0]->collective(operands);
    for (Thread* lane : lanes) lane->state = ThreadState::READY;
  }
}

inline void run_block(bool reversed) {
  const int num_threads = blockDim.x;
  const int num_warps = num_threads / NUM_LANES;
  std::memset(shared_begin, 0xff, shared_bytes);  // NaN in both bf16 and fp32
  for (int i = 0; i < num_threads; i++) {
    threads[i].fiber.reset(thread_main);
    threads[i].state = ThreadState::READY;
    threads[i].copies.clear();
    threads[i].num_committed_groups = 0;
  }
  while (first_error.empty()) {
    for (int i = 0; i < num_warps; i++) {
      run_warp_to_barrier(reversed ? num_warps - 1 - i : i, reversed);
    }
    int num_arrived = 0;
    for (int i = 0; i < num_threads; i++) {
      if (threads[i].state == ThreadState::AT_BARRIER) {
        threads[i].state = ThreadState::READY;
        num_arrived++;
      }
    }
    if (num_arrived == 0) return;
    check_condition(num_arrived == num_threads, "only some threads of a block reached a barrier");
  }
}

inline void check_launch_limits(dim3 grid, int num_threads, size_t num_shared_bytes) {
  const bool is_block_valid =
      num_threads % NUM_LANES == 0 && num_threads >= 1 && num_threads <= 1024;
  const bool is_grid_valid = grid.x >= 1 && grid.x <= 0x7fffffff && grid.y >= 1 &&
                             grid.y <= 65535 && grid.z >= 1 && grid.z <= 65535;
  if (is_block_valid && is_grid_valid && num_shared_bytes <= MAX_SHARED_BYTES) return;
  char message[200];
  std::snprintf(message, sizeof message,
                "a GPU would reject this launch: grid (%u, %u, %u), %d threads, %zu shared bytes",
                grid.x, grid.y, grid.z, num_threads, num_shared_bytes);
  throw std::runtime_error(message);
}

inline void run_grid(dim3 grid, int num_threads, size_t num_shared_bytes,
                     std::function<void()> body) {
  check_launch_limits(grid, num_threads, num_shared_bytes);
  while (int(threads.size()) < num_threads) threads.emplace_back();
  // The allocation has the exact size, so that AddressSanitizer detects an overrun.
  void* memory;
  if (posix_memalign(&memory, 128, std::max<size_t>(num_shared_bytes, 1))) throw std::bad_alloc();
  const std::unique_ptr<void, void (*)(void*)> owner(memory, std::free);
  shared_begin = static_cast<char*>(memory);
  shared_bytes = num_shared_bytes;
  gridDim = grid;
  blockDim = dim3(num_threads);
  kernel_body = body;
  first_error.clear();

  const bool reversed = std::getenv("OPTICA_EMULATOR_REVERSED");
  const size_t num_blocks = size_t{grid.x} * grid.y * grid.z;
  for (size_t i = 0; i < num_blocks && first_error.empty(); i++) {
    const size_t block = reversed ? num_blocks - 1 - i : i;
    blockIdx = dim3(block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y);
    run_block(reversed);
  }
  if (!first_error.empty()) throw std::runtime_error(first_error);
}

}  // namespace cuda_emulator
