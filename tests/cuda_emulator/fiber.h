// A separate stack for each CUDA thread, so that it can suspend at a barrier and resume later.
#pragma once
#include <ucontext.h>

#include <cstdlib>
#include <memory>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace cuda_emulator {

constexpr size_t STACK_BYTES = 128 * 1024;

#ifdef __x86_64__
// swapcontext makes a system call for each switch, and is 15 times slower than this.
using Context = void*;

__attribute__((naked, noinline, no_sanitize("address", "undefined"))) inline void switch_context(
    Context* /* from */, Context* /* to */) {
  asm("push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov (%rsi), %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx;"
      "pop %rcx; jmp *%rcx");
}

inline void init_context(Context* context, char* stack, void (*entry)()) {
  // Six registers to pop, the address to jump to, and a word that aligns the stack as a call would.
  void** const frame = reinterpret_cast<void**>(stack + STACK_BYTES) - 8;
  for (int i = 0; i < 8; i++) frame[i] = i == 6 ? reinterpret_cast<void*>(entry) : nullptr;
  *context = frame;
}
#else
using Context = ucontext_t;

inline void switch_context(Context* from, Context* to) { swapcontext(from, to); }

inline void init_context(Context* context, char* stack, void (*entry)()) {
  getcontext(context);
  context->uc_stack.ss_sp = stack;
  context->uc_stack.ss_size = STACK_BYTES;
  makecontext(context, entry, 0);
}
#endif

class Fiber {
 public:
  // `entry` must call finish_switch() first, and must never return.
  void reset(void (*entry)()) {
#ifdef __SANITIZE_ADDRESS__
    ASAN_UNPOISON_MEMORY_REGION(stack_.get(), STACK_BYTES);
#endif
    init_context(&context_, stack_.get(), entry);
  }

  // Runs the fiber until it suspends.
  void resume() {
#ifdef __SANITIZE_ADDRESS__
    void* fake_stack;
    __sanitizer_start_switch_fiber(&fake_stack, stack_.get(), STACK_BYTES);
    switch_context(&caller_, &context_);
    __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
#else
    switch_context(&caller_, &context_);
#endif
  }

  void suspend() {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(nullptr, caller_stack_, caller_bytes_);
#endif
    switch_context(&context_, &caller_);
    finish_switch();
  }

  void finish_switch() {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(nullptr, &caller_stack_, &caller_bytes_);
#endif
  }

 private:
  std::unique_ptr<char[]> stack_{new char[STACK_BYTES]};
  Context context_;
  Context caller_;
  const void* caller_stack_ = nullptr;
  size_t caller_bytes_ = 0;
};

}  // namespace cuda_emulator
