#include "emulator/fiber.h"

#include <cstdint>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes) void()
#endif

namespace mpkc::emulator {

#if defined(__x86_64__)

// Saves the six callee-saved registers on this stack, and restores them from the other.
extern "C" void mpkc_switch_stacks(void** save, void* restore);
asm(R"(
  .text
  .globl mpkc_switch_stacks
  .hidden mpkc_switch_stacks
  .type mpkc_switch_stacks, @function
mpkc_switch_stacks:
  .irp name, rbx, rbp, r12, r13, r14, r15
  pushq %\name
  .endr
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbp, rbx
  popq %\name
  .endr
  ret
  .size mpkc_switch_stacks, . - mpkc_switch_stacks
)");

void Fiber::prepare(char* stack, size_t bytes, void (*entry)()) {
  ASAN_UNPOISON_MEMORY_REGION(stack, bytes);  // The frames of an earlier launch never returned.
  // The frame has six registers, the return address, and a slot that aligns the stack as a call would.
  uintptr_t* frame = reinterpret_cast<uintptr_t*>(stack + bytes) - 8;
  for (int i = 0; i < 8; ++i) frame[i] = i == 6 ? reinterpret_cast<uintptr_t>(entry) : 0;
  stack_pointer_ = frame;
}

void Fiber::switch_to(Fiber& other) { mpkc_switch_stacks(&stack_pointer_, other.stack_pointer_); }

#else  // This fallback is slower, because swapcontext saves the signal mask.

void Fiber::prepare(char* stack, size_t bytes, void (*entry)()) {
  ASAN_UNPOISON_MEMORY_REGION(stack, bytes);
  getcontext(&context_);
  context_.uc_stack.ss_sp = stack;
  context_.uc_stack.ss_size = bytes;
  context_.uc_link = nullptr;
  makecontext(&context_, entry, 0);
}

void Fiber::switch_to(Fiber& other) { swapcontext(&context_, &other.context_); }

#endif

}  // namespace mpkc::emulator
