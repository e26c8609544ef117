// This class tells the process that loaded a model from the children that it forks.
#pragma once

#include <pthread.h>

#include <cstdint>

#include "src/error.h"

namespace mpkc {

// A forked child has a copy of a model's memory, but not its CUDA context, and its locks may be held by threads that
// the child lacks. So the child must neither use the model nor destroy it.
class OwningProcess {
 public:
  bool is_current() const { return depth_ == fork_depth(); }

  void require_current() const {
    if (is_current()) return;
    fail(MPKC_INVALID_ARGUMENT,
         "the model was loaded before this process was forked, and works only in the parent; "
         "spawn the process instead, and load the model in it");
  }

 private:
  // Returns the number of forks between the first caller and this process. Unlike getpid, it makes no system call.
  static uint64_t fork_depth() {
    static uint64_t depth = 0;
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++depth; });
    return depth;
  }

  const uint64_t depth_ = fork_depth();
};

}  // namespace mpkc
