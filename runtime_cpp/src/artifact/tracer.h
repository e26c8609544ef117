// The tracer is the host's side of device/worker/trace.cuh.
#pragma once

#include <mutex>
#include <utility>

#include "src/error.h"
#include "src/platform/platform.h"

namespace mpkc {

static_assert(sizeof(TaskTimes) == sizeof(mpkc_task_times));

class Tracer {
 public:
  explicit Tracer(size_t tasks) : tasks_(tasks) {}

  void request(uint32_t step) {
    const std::lock_guard lock(mutex_);
    if (!times_) {
      times_ = platform::allocate(bytes());
      platform::fill(times_.get(), 0, bytes(), nullptr);
      platform::synchronize(nullptr);
    }
    step_ = step + 1;
  }

  // This is called for each launch. A request for a trace applies to one launch.
  void describe(Launch& launch, platform::Stream stream) {
    const std::lock_guard lock(mutex_);
    launch.trace_step = std::exchange(step_, 0);
    launch.trace = reinterpret_cast<TaskTimes*>(times_.get());
    if (launch.trace_step) platform::fill(times_.get(), 0, bytes(), stream);
  }

  void read(mpkc_task_times* to, size_t count) {
    const std::lock_guard lock(mutex_);
    if (!times_) fail(MPKC_INVALID_ARGUMENT, "no trace has been asked for");
    if (count != tasks_) fail(MPKC_INVALID_ARGUMENT, "graph.bin has ", tasks_, " tasks, not ", count);
    platform::download(to, times_.get(), bytes(), nullptr);
  }

 private:
  uint64_t bytes() const { return tasks_ * sizeof(TaskTimes); }

  const size_t tasks_;
  std::mutex mutex_;
  platform::Memory times_;
  uint32_t step_ = 0;
};

}  // namespace mpkc
