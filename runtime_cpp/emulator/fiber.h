// A fiber is a stack that can be switched to without a system call.
#pragma once

#include <cstddef>

#if !defined(__x86_64__)
#include <ucontext.h>
#endif

namespace mpkc::emulator {

class Fiber {
 public:
  // Makes the first switch to this fiber call `entry`, which must never return. A fiber that is not
  // prepared stands for the calling thread.
  void prepare(char* stack, size_t bytes, void (*entry)());
  void switch_to(Fiber& other);

 private:
#if defined(__x86_64__)
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_;
#endif
};

}  // namespace mpkc::emulator
